"""Time `periodic_orbit` beside its rivals: python -m benchmarks.orbits [TABLE ...]"""

import warnings
from functools import partial

import jax
import numpy as np

import jaxelman as je

from .ensembles import ALPHA, INPUTS, MILD, RESIDUAL, STRONG, Ensemble, optimistix_orbits
from .numba_orbits import compile_solver
from .timing import (
    best_times,
    in_new_process,
    peak_bytes,
    print_header,
    print_row,
    run_tables,
    seconds,
)

jax.config.update("jax_enable_x64", True)

# The batches are primes, so no tile divides them.
MILD_CASES = (3, 3, 100003), (16, 32, 5003), (32, 64, 1009)
STRONG_CASES = (3, 3, 20011), (8, 16, 2003), (32, 64, 41)
# With alpha and the gain. The last is the random row whose gradient costs the most orbits.
GRADIENT_CASES = (3, 3, 25000, ALPHA, MILD), (8, 16, 5002, ALPHA, MILD), (32, 64, 252, ALPHA, MILD)
GRADIENT_CASES += ((4, 144, 6250, 0.877, 0.069),)


def states_of(A, B, u, alpha=ALPHA):
    return je.periodic_orbit(Ensemble(A, B, u).networks(alpha), u).states


def fastest_numba(ensemble, alpha=ALPHA):
    """The Numba rival, with the number of plain periods before Newton that suits it best."""
    solve = compile_solver(ensemble.A.shape[1], INPUTS, alpha, RESIDUAL)
    sample = ensemble.head(max(len(ensemble.A) // 4, 4))
    settings = {warm: partial(solve, *sample, warm) for warm in (0, 1, 2, 3, 5, 8, 30, 100, 3000)}
    times = best_times(settings, repeats=3, budget=0.1)
    return partial(solve, *ensemble, min(times, key=times.get))


def mild():
    print_header(
        "Mild ensembles",
        *("n, N", "networks", "µs each", "solved", "× Numba", "× optimistix"),
        "× optimistix, under jit",
    )
    for n, period, count in MILD_CASES:
        ensemble = Ensemble.draw(n, period, count, MILD)
        arrays, networks = ensemble.on_device(), ensemble.networks()
        calls = {
            "eager": partial(je.periodic_orbit, networks, arrays.u),
            "jit": partial(jax.jit(je.periodic_orbit), networks, arrays.u),
            "numba": fastest_numba(ensemble),
            "optimistix": partial(optimistix_orbits, *arrays),
        }
        times = best_times(calls, repeats=9, budget=1.0)
        print_row(
            *(f"{n}, {period}", count, times["eager"] / count * 1e6),
            f"{ensemble.solved(calls['eager']().states).mean():.2%}",
            times["numba"] / times["eager"],
            *(times["optimistix"] / times[name] for name in ("eager", "jit")),
        )


def random(seed=11, rows=12):
    """Sizes, alpha and the rate of forgetting are drawn, so no row can be tuned to."""
    print_header(
        f"Random rows, seed {seed}",
        *("n, N", "alpha", "rate", "networks", "µs each", "solved"),
        *("× Numba", "× optimistix"),
    )
    draws, ratios = np.random.default_rng(seed), []
    for _ in range(rows):
        n, period = (int(np.exp(draws.uniform(*np.log(span)))) for span in ((3, 129), (1, 257)))
        # The eigenvalues of alpha + A fill a disc about alpha that reaches to `rate`.
        rate = 1 - np.exp(draws.uniform(np.log(0.01), np.log(0.5)))
        alpha = max(1 - (1 - rate) * draws.uniform(2, 4), 0)
        count = int(np.clip(1.6e7 / (n * n * (period + 16)), 17, 20011))
        ensemble = Ensemble.draw(n, period, count, rate - alpha)
        arrays = ensemble.on_device()
        calls = {
            "eager": partial(je.periodic_orbit, ensemble.networks(alpha), arrays.u),
            "numba": fastest_numba(ensemble, alpha),
            "optimistix": partial(optimistix_orbits, *arrays, alpha),
        }
        times = best_times(calls, repeats=7, budget=0.4)
        ratios.append([times[name] / times["eager"] for name in ("numba", "optimistix")])
        solved = ensemble.solved(calls["eager"]().states, alpha).mean()
        print_row(
            *(f"{n}, {period}", float(alpha), rate, count, times["eager"] / count * 1e6),
            *(f"{solved:.1%}", *ratios[-1]),
        )
    ratios = np.array(ratios)
    print_row("geometric mean", *[""] * 5, *np.exp(np.log(ratios).mean(0)))
    print_row("worst", *[""] * 5, *ratios.min(0))


def strong():
    print_header(
        "Strong gains: µs each, share solved, share of the settling networks given their own orbit",
        *("n, N", "networks", "settle", "jaxelman", "Numba", "optimistix"),
    )
    for n, period, count in STRONG_CASES:
        ensemble = Ensemble.draw(n, period, count, STRONG)
        arrays, numba = ensemble.on_device(), fastest_numba(ensemble)
        simulate = compile_solver(n, INPUTS, ALPHA, RESIDUAL, newton_steps=0)
        simulated, settles = simulate(*ensemble, 20000 // period)
        calls = {
            "jaxelman": partial(states_of, *arrays),
            "numba": lambda numba=numba: numba()[0],
            "optimistix": partial(optimistix_orbits, *arrays),
        }
        cells = []
        for name, time in best_times(calls, repeats=2, budget=1.0).items():
            states = np.asarray(calls[name]())
            same = abs(states - simulated).max((1, 2))[settles] < 1e-6
            solved = ensemble.solved(states).mean()
            microseconds = float(f"{time / count * 1e6:.3g}")
            cells.append(f"{microseconds:g}, {solved:.2%}, {same.mean():.2%}")
        print_row(f"{n}, {period}", count, f"{settles.mean():.0%}", *cells)


def gradient():
    columns = "n, N", "networks", "µs each", "time over the orbit's", "× optimistix"
    print_header("Gradient in all weights, under jit", *columns)
    for n, period, count, alpha, gain in GRADIENT_CASES:
        arguments = *Ensemble.draw(n, period, count, gain).on_device(), alpha

        def slope(states, arguments=arguments):
            loss = jax.grad(lambda *given: (states(*given) ** 2).sum(), (0, 1))
            return partial(jax.jit(loss), *arguments)

        calls = {"ours": slope(states_of), "optimistix": slope(optimistix_orbits)}
        times = best_times({**calls, "orbit": partial(jax.jit(states_of), *arguments)}, budget=1.0)
        print_row(
            *(f"{n}, {period}", count, times["ours"] / count * 1e6),
            *(times["ours"] / times["orbit"], times["optimistix"] / times["ours"]),
        )


def _single_call(n, period):
    A, B, u = Ensemble.draw(n, period, 1, MILD).on_device()
    call = partial(je.periodic_orbit, je.Elman.from_weights(A[0], B[0], alpha=ALPHA), u)
    return seconds(call), best_times({"warm": call}, repeats=200)["warm"] * 1e6


def single():
    print_header("One network", "n, N", "first call, s", "warm, µs")
    for n, period in (3, 3), (32, 64), (256, 8192):
        print_row(f"{n}, {period}", *in_new_process(_single_call, n, period))


def _peak_memory(n, period, count):
    ensemble = Ensemble.draw(n, period, 1, MILD)
    jax.block_until_ready(states_of(*ensemble))
    before = peak_bytes()
    ensemble = Ensemble.draw(n, period, count, MILD)
    networks = ensemble.networks()
    orbit = jax.block_until_ready(je.periodic_orbit(networks, ensemble.u))
    peak = peak_bytes() - before
    data = sum(leaf.nbytes for leaf in jax.tree.leaves((networks, orbit)))
    return data / 1e6, peak / data


def memory():
    print_header("Peak memory", "n, N", "networks", "inputs and results, MB", "peak, as a multiple")
    for case in (3, 3, 10**6), (32, 64, 10**4):
        print_row(f"{case[0]}, {case[1]}", case[2], *in_new_process(_peak_memory, *case))


if __name__ == "__main__":
    warnings.simplefilter("ignore", je.NumericalWarning)
    # A new process starts from its parent's peak memory, so that table comes first.
    run_tables(memory, single, random, mild, strong, gradient)
