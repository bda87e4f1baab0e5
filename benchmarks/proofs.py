"""Time the proofs for gated cells and large reservoirs, and the lists of orbits proved complete.

python -m benchmarks.proofs [gated] [reservoir] [lists]
"""

import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je

from .roots import train
from .timing import in_new_process, peak_bytes, pin_to_one_core, print_header, print_row, run_tables

RANDOM_NETWORKS = 20


def timed(function, *arguments, **options):
    """The result, and the processor time of all threads."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def settled(network, inputs):
    """The states of the last period of a long run."""
    states = network.states(np.tile(inputs, (2 + 1000 // len(inputs), 1)))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[-len(inputs) :], states)


def gated():
    print_header(
        "certify_orbit on trained gated networks",
        *("network", "N", "attracting", "error bound", "basin", "factor", "seconds"),
    )
    for kind, size, periods in ((eqx.nn.GRUCell, 32, (64, 1000)), (eqx.nn.LSTMCell, 64, (64,))):
        cell, readout = (
            kind(1, size, key=jax.random.key(0)),
            eqx.nn.Linear(size, 1, key=jax.random.key(1)),
        )
        network = train(0, je.from_cell(cell, readout), 200)
        for period in periods:
            inputs = np.random.default_rng(period).normal(size=(period, 1))
            proof, seconds = timed(je.certify_orbit, network, inputs, settled(network, inputs))
            numbers = proof.error_bound, proof.basin_radius, proof.contraction, seconds
            print_row(f"{kind.__name__[:-4]}, {size} units", period, proof.attracting, *numbers)


def reservoir_row(kind):
    rng = np.random.default_rng(0)
    W, W_in = 0.9 * rng.normal(size=(500, 500)) / 500**0.5, 0.5 * rng.normal(size=(500, 1))
    network = je.Elman.from_weights(W / 2, W_in, alpha=0.5)
    if kind == "Reservoir":
        network = je.Reservoir.from_weights(W, W_in, leak=0.5)
    inputs = rng.normal(size=(16, 1))
    proof, seconds = timed(je.certify_orbit, network, inputs, settled(network, inputs))
    return (
        kind,
        proof.attracting,
        proof.error_bound,
        proof.basin_radius,
        seconds,
        peak_bytes() / 1e6,
    )


def reservoir():
    print_header(
        "certify_orbit on 500 units, with N = 16",
        *("network", "attracting", "error bound", "basin", "seconds", "peak MB"),
    )
    for kind in ("Elman", "Reservoir"):
        print_row(*in_new_process(reservoir_row, kind))


def lists():
    print_header(
        "find_orbits(prove=True); a first call of each shape includes its compilation",
        *("network", "orbits", "stable", "complete", "seconds"),
    )
    henon = je.from_step(
        lambda s, u: (jnp.stack([1 - 1.4 * s[0] ** 2 + s[1], 0.3 * s[0]]), s), [0, 0]
    )
    bistable = je.Elman.from_weights(2 * np.eye(5), np.ones((5, 1)))
    for name, arguments, region in (
        ("Hénon map, periods 1 to 13", (henon, [0], range(1, 14)), (-2, 2)),
        ("5 bistable units, N = 3", (bistable, [0.1, 0, -0.1]), None),
    ):
        orbits, seconds = timed(je.find_orbits, *arguments, prove=True, region=region)
        print_row(name, len(orbits), orbits.stable.sum(), orbits.complete, seconds)

    rows = []
    for rng in map(np.random.default_rng, range(RANDOM_NETWORKS)):
        network = je.Elman.from_weights(3**0.5 * rng.normal(size=(3, 3)), rng.normal(size=(3, 1)))
        orbits, seconds = timed(je.find_orbits, network, rng.normal(size=8), prove=True)
        rows.append((len(orbits), orbits.stable.sum(), orbits.complete, seconds))
    counts, stable, complete, seconds = np.array(rows).T
    print_row(
        f"{RANDOM_NETWORKS} networks of 3 neurons, gain 3, N = 8",
        *(f"{column.min():.0f} to {column.max():.0f}" for column in (counts, stable)),
        f"{complete.sum():.0f} of {RANDOM_NETWORKS}",
        f"median {np.median(seconds):.2g}, worst {seconds.max():.2g}",
    )


if __name__ == "__main__":
    pin_to_one_core()
    # A new process starts from its parent's peak memory, so that table comes first.
    run_tables(reservoir, gated, lists)
