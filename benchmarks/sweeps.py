"""Time `sweep` beside optimistix and Numba: python -m benchmarks.sweeps [TABLE ...]"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je

from .ensembles import ALPHA, INPUTS, MILD, STRONG, Ensemble, optimistix_orbit, period_map
from .numba_orbits import compile_solver
from .numba_regimes import PERIODIC, compile_classifier
from .timing import best_times, in_new_process, peak_bytes, print_header, print_row, run_tables

jax.config.update("jax_enable_x64", True)

MILD_CASES = (3, 3, 100003), (8, 16, 20011), (32, 64, 1009)
STRONG_CASES = (3, 3, 20011), (8, 16, 5003), (32, 64, 307)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None))
def optimistix_exponents(A, B, u):
    start = optimistix_orbit(A, B, u)[0]
    monodromy = jax.jacfwd(lambda state: period_map(A, B, u, state)[0])(start)
    return jnp.log(abs(jnp.linalg.eigvals(monodromy)).max()) / len(u)


def mild():
    print_header(
        "Mild ensembles",
        *("n, N", "networks", "µs each", "time over periodic_orbit's", "× optimistix and eigvals"),
        "exponent's error, 99th percentile",
    )
    for n, period, count in MILD_CASES:
        ensemble = Ensemble.draw(n, period, count, MILD)
        networks = ensemble.networks()
        calls = {
            "sweep": lambda: je.sweep(networks, ensemble.u).exponent.values,  # noqa: B023
            "orbit": partial(je.periodic_orbit, networks, ensemble.u),
            "optimistix": partial(optimistix_exponents, *ensemble.on_device()),
        }
        times = best_times(calls, repeats=7, budget=1.0)
        error = np.quantile(abs(calls["sweep"]() - calls["optimistix"]()), 0.99)
        print_row(
            *(f"{n}, {period}", count, times["sweep"] / count * 1e6),
            *(times["sweep"] / times["orbit"], times["optimistix"] / times["sweep"]),
            f"{error:.0e}",
        )


def strong():
    print_header(
        "Strong gains",
        *("n, N", "networks", "periodic", "chaotic", "unresolved", "µs each", "× Numba"),
        *("agrees with a long run", "Numba agrees"),
    )
    for n, period, count in STRONG_CASES:
        ensemble = Ensemble.draw(n, period, count, STRONG)
        networks = ensemble.networks()
        calls = {
            "sweep": lambda: je.sweep(networks, ensemble.u).regime.values,  # noqa: B023
            "numba": partial(compile_classifier(n, INPUTS, ALPHA), *ensemble),
        }
        times, regimes = best_times(calls, repeats=3, budget=1.5), calls["sweep"]()
        settles = compile_solver(n, INPUTS, ALPHA, newton_steps=0)(*ensemble, 50000 // period)[1]
        print_row(
            *(f"{n}, {period}", count),
            *(f"{(regimes == name).mean():.1%}" for name in ("periodic", "chaotic", "unresolved")),
            *(times["sweep"] / count * 1e6, times["numba"] / times["sweep"]),
            f"{((regimes == 'periodic') == settles).mean():.2%}",
            f"{((calls['numba']()[0] == PERIODIC) == settles).mean():.2%}",
        )


def _grid(seeds):
    def build(gain, seed):
        network = je.Elman(1, 3, 1, ALPHA, key=jax.random.key(seed))
        network = je.Elman.from_weights(gain * network.A, network.B, network.C, ALPHA)
        return network, np.array([[1.0], [0], [-1]])

    start = time.perf_counter()
    table = je.sweep_grid(build, {"seed": range(seeds), "gain": np.linspace(0, 2, 1000)})
    taken = time.perf_counter() - start
    stored = table.drop_vars("regime").nbytes + table.regime.size
    return taken, stored / 1e6, (peak_bytes() - stored) / 1e6


def grid():
    print_header("A grid of n = 3, N = 3", "networks", "seconds", "table, MB", "other memory, MB")
    for seeds in 100, 10000:
        print_row(f"{seeds * 1000:,}", *in_new_process(_grid, seeds))


if __name__ == "__main__":
    # A new process starts from its parent's peak memory, so that table comes first.
    run_tables(grid, mild, strong)
