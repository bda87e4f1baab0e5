"""Reservoirs against reservoirpy and plain JAX, and a long delayed ring.

Run `python -m benchmarks.reservoirs`, or name parts: `runs`, `batch` or `ring`.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCSR
from reservoirpy import nodes

import jaxelman as je

from .timing import (
    best_times,
    in_new_process,
    peak_bytes,
    pin_to_one_core,
    print_header,
    print_row,
    run_tables,
    seconds,
)

LEAK = 0.3
# Units, density and steps. reservoirpy's default density is 0.1.
RUNS = (100, 0.1, 5000), (1000, 0.1, 1000), (10_000, 0.001, 500), (10_000, 0.1, 20)


def weights(size, density, rng):
    """W has a spectral radius near 0.9, and each link is there by chance."""
    W = scipy.sparse.random_array((size, size), density=density, format="csr", rng=rng)
    W.data = 0.9 * rng.normal(size=W.nnz) / np.sqrt(size * density)
    return W, rng.uniform(-1, 1, (size, 1))


@jax.jit
def plain_run(W, W_in, inputs):
    def step(h, u):
        h = (1 - LEAK) * h + LEAK * jnp.tanh(W @ h + W_in @ u)
        return h, h

    return jax.lax.scan(step, jnp.zeros(len(W_in)), inputs)[1]


def compare_runs(size, density, steps, rng):
    (W, W_in), inputs = weights(size, density, rng), rng.normal(size=(steps, 1))
    ours, theirs = je.Reservoir.from_weights(W, W_in, LEAK), nodes.Reservoir(W=W, Win=W_in, lr=LEAK)
    assert abs(theirs.run(inputs) - ours(inputs)[0]).max() < 1e-4
    is_sparse = size > 1000  # the quicker choice for plain JAX
    plain = BCSR.from_scipy_sparse(W) if is_sparse else jnp.asarray(np.asarray(ours.W))
    calls = {
        "ours": lambda: ours(inputs),
        "theirs": lambda: theirs.run(inputs),
        "plain": lambda: plain_run(plain, W_in, inputs),
    }
    times = best_times(calls, budget=1.0, clock=time.process_time)
    ratios = times["theirs"] / times["ours"], times["plain"] / times["ours"]
    print_row(size, density, 1e6 * times["ours"] / steps, *ratios)


def runs():
    print_header("One run", "Units", "Density", "µs a step", "× reservoirpy", "× plain JAX")
    for case in RUNS:
        compare_runs(*case, np.random.default_rng(0))


def batch():
    rng = np.random.default_rng(0)
    pairs, inputs = [weights(100, 0.1, rng) for _ in range(100)], rng.uniform(-1, 1, (2000, 1))
    targets = np.roll(inputs, 3, 0) * inputs
    W, W_in = np.array([W.toarray() for W, _ in pairs]), np.array([W_in for _, W_in in pairs])

    def ours(W):
        nets = je.fit_readout(je.Reservoir.from_weights(W, W_in, LEAK), inputs, targets)
        return nets(inputs)[0]

    def theirs():
        for W, W_in in pairs:
            reservoir, readout = nodes.Reservoir(W=W, Win=W_in, lr=LEAK), nodes.Ridge(1e-6)
            readout.fit(reservoir.run(inputs), targets, warmup=100)
            reservoir.reset()
            yield readout.run(reservoir.run(inputs))

    assert abs(ours(W)[0] - next(theirs()))[100:].max() < 1e-2
    calls = {
        "one array": lambda: ours(W),
        "a list of SciPy matrices": lambda: ours([W for W, _ in pairs]),
    }
    times = best_times(calls | {"theirs": lambda: list(theirs())}, 3, clock=time.process_time)
    title = "100 reservoirs of 100 units: train on 2,000 steps, and run"
    print_header(title, "Weights", "Seconds", "× reservoirpy")
    for name in calls:
        print_row(name, times[name], times["theirs"] / times[name])


def time_ring(size):
    rng = np.random.default_rng(0)
    links = [(i, (i + 1) % size, -2.0, rng.uniform(0.5, 1.5)) for i in range(size)]
    history, ts = rng.normal(size=size), np.linspace(0, 5, 51)

    def run():
        return je.simulate(je.DelayedNetwork.from_synapses(links), history, ts).ys

    return seconds(run, time.process_time), seconds(run, time.process_time), peak_bytes() / 1e9


def ring():
    print_header(
        "A delayed ring, to t = 5", "Neurons", "First call, s", "Later calls, s", "Peak memory, GB"
    )
    for size in (5000, 50_000):
        print_row(size, *in_new_process(time_ring, size))


if __name__ == "__main__":
    pin_to_one_core()
    run_tables(ring, runs, batch)
