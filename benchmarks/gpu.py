"""Test and time the library on a GPU, within ten minutes: python -m benchmarks.gpu [--small]

It needs pytest and no network. Each part runs in a process of its own, and is ended if it runs out
of time. `--small` takes small batches and no tests, to try the command where there is no GPU.
"""

import importlib.util
import os
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je

from .ensembles import MILD, STRONG, Ensemble, optimistix_orbits, period_map
from .timing import best_times, print_header, print_row, seconds

SECONDS, TEST_SECONDS = 570, 150
CHECKED = 2000  # NumPy judges this many members' orbits
SOLVED = 0.999  # the burn-in is the shortest that solves this share


@jax.jit
def burn_in(A, B, u, periods):
    def member(A, B):
        advance = lambda _, state: period_map(A, B, u, state)[0]  # noqa: E731
        return period_map(A, B, u, jax.lax.fori_loop(0, periods, advance, jnp.zeros(len(A))))[1]

    return jax.vmap(member)(A, B)


def orbits(n, period, count):
    ensemble = Ensemble.draw(n, period, count, MILD)
    arrays, head = ensemble.on_device(), ensemble.head(CHECKED)

    def solved(call):
        return head.solved(call()[:CHECKED]).mean()

    lengths = np.unique(np.ceil(np.geomspace(1, 4096, 37)).astype(int))
    burn_ins = [partial(burn_in, *arrays, periods) for periods in lengths]
    networks = arrays.networks()
    calls = {
        "ours": lambda: je.periodic_orbit(networks, arrays.u).states,
        "burn-in": next((call for call in burn_ins if solved(call) >= SOLVED), burn_ins[-1]),
        "optimistix": partial(optimistix_orbits, *arrays),
    }
    first, times = seconds(calls["ours"]), best_times(calls, repeats=5, budget=1.0)
    rivals = (
        f"{times[name] / times['ours']:.3g}× {name} ({solved(calls[name]):.1%})"
        for name in list(calls)[1:]
    )
    notes = f"{solved(calls['ours']):.1%} solved; {', '.join(rivals)}"
    print_row(f"periodic_orbit ({n}, {period})", count, first, count / times["ours"], notes)


def alone(name, count, call):
    first = seconds(call)
    print_row(name, count, first, count / seconds(call), "")


def sweep(count):
    ensemble = Ensemble.draw(3, 3, count, STRONG)
    alone("sweep (3, 3), strong gains", count, partial(je.sweep, ensemble.networks(), ensemble.u))


def simulate(count):
    A, B, _ = Ensemble.draw(4, 1, count, STRONG)
    network = je.DelayedNetwork.from_weights(A, 1.0)
    alone("simulate, 4 neurons", count, lambda: je.simulate(network, B[..., 0], [10.0, 20.0]).ys)


# Each with its batch, the most telling first.
PARTS = [
    (partial(orbits, 3, 3), 2**22),
    (partial(orbits, 32, 64), 2**15),
    (simulate, 2**17),
    (sweep, 2**18),
    (partial(orbits, 8, 16), 2**19),
]


def run_python(arguments, limit):
    """Whether it ended well, and in time."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = ["timeout", "--kill-after=5", str(max(int(limit), 1)), sys.executable, *arguments]
    code = subprocess.run(command, env=environment).returncode
    if code:
        print(f"{' '.join(arguments)} {'ran out of time' if code == 124 else 'failed'}", flush=True)
    return not code


def main(options):
    deadline, passed = time.monotonic() + SECONDS, []
    if "--small" not in options:
        workers = (
            ["-n", "8"]
            if importlib.util.find_spec("xdist")
            else ["-o", "addopts=--import-mode=importlib -m 'not thorough'"]
        )
        passed.append(
            run_python(["-m", "pytest", "-q", *workers, "@tests/accelerator.txt"], TEST_SECONDS)
        )
    for index in range(len(PARTS)):
        arguments = ["-m", "benchmarks.gpu", str(index), *options]
        passed.append(run_python(arguments, min(deadline - time.monotonic(), SECONDS / 4)))
    return not all(passed)


def measure(index, options):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", je.NumericalWarning)
    if index == 0:
        title = f"In float64, under the {je.batching.plan_name()} plan"
        print_header(title, "call", "members", "first call, s", "members a second", "beside")
    part, count = PARTS[index]
    part(16 if "--small" in options else count)


if __name__ == "__main__":
    words = sys.argv[1:]
    sys.exit(measure(int(words[0]), words[1:]) if words and words[0].isdigit() else main(words))
