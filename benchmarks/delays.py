"""Time `simulate` beside JiTCDDE and tvboptim, at equal measured error.

Run `python -m benchmarks.delays [SIZE ...]`. It needs the `benchmark` extra and a C compiler.
"""

import argparse
import functools
import math
import os
import time

import jax
import numpy as np

import jaxelman as je

from .delays_peers import compile_jitcdde, compile_tvboptim
from .timing import best_times, print_header, print_row

TARGETS = 1e-4, 1e-6
BATCHES = {5: 2048, 30: 192, 150: 48}
PROBES = 3  # histories on which the error is measured


def problem(size):
    """A network with off-grid delays, its output times, and a batch of histories."""
    rng = np.random.default_rng(size)
    if size == 5:  # the MAM paper's example, with its delays moved off the grid
        example = je.read_model("mam").network
        W, bias = example.W, example.bias
    else:
        W, bias = rng.normal(size=(size, size)) * 1.5 / size**0.5, rng.normal(size=size) * 0.3
    network = je.DelayedNetwork.from_weights(W, rng.uniform(0.4, 2, W.shape), bias=bias)
    ts = np.arange(1.0, 61 if size == 5 else 21)
    return network, ts, rng.uniform(-1, 1, (BATCHES[size], size))


def timed(function, *arguments):
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def error_of(run, histories, exact):
    return max(
        float(abs(run(history) - ys).max()) for history, ys in zip(histories, exact, strict=True)
    )


def loosest(run, histories, exact, target):
    """The loosest tolerance, on a ladder of four a decade, at which `run` meets the target."""
    tolerance = 100 * target
    while True:
        pairs = zip(histories, exact, strict=True)
        errors = (abs(run(history, tolerance) - ys).max() for history, ys in pairs)
        miss = next((error / target for error in errors if error > target), None)
        if miss is None:
            return lambda history, tolerance=tolerance: run(history, tolerance)
        tolerance /= 10 ** (max(1, int(2 * math.log10(miss))) / 4)  # at most half the gap


def coarsest(arrays, ts, histories, exact, target):
    """tvboptim with about the longest step that meets the target. Its order is 2."""
    steps = 20
    while (
        error := error_of(run := compile_tvboptim(*arrays, ts, steps), histories, exact)
    ) > target:
        steps = math.ceil(1.02 * steps * math.sqrt(error / target))
    return run


def compare(size, with_jitcdde):
    network, ts, histories = problem(size)
    arrays = [np.asarray(array) for array in (network.W, network.delays, network.bias)]
    probes, cores = histories[:PROBES], os.cpu_count()

    def ours(history, tolerance):
        return je.simulate(network, history, ts, tolerance, tolerance).ys

    compiling = {"jaxelman": timed(ours, probes[0], 1e-3)[1]}
    compiling["tvboptim"] = timed(lambda: compile_tvboptim(*arrays, ts, 21)(probes[0]))[1]
    solvers = {"jaxelman": ours}
    if with_jitcdde:
        solvers["JiTCDDE"], compiling["JiTCDDE"] = timed(compile_jitcdde, *arrays, ts)
    exact = je.simulate(network, probes, ts, 1e-9, 1e-9, capacity=2048).ys
    for target in TARGETS:
        runs = {name: loosest(run, probes, exact, target) for name, run in solvers.items()}
        runs["tvboptim"] = coarsest(arrays, ts, probes, exact, target)
        calls = {
            name: lambda run=run: [run(history) for history in probes] for name, run in runs.items()
        }
        few, mapped = histories[: 2 if size > 30 else 16], jax.jit(jax.vmap(runs["tvboptim"]))
        batches = {
            "batch": functools.partial(runs["jaxelman"], histories),
            "tvboptim batch": functools.partial(mapped, few),
        }
        # Apart, since a batch flushes the caches that a single run would have warm.
        taken = best_times(calls, repeats=25) | best_times(batches)
        one = {name: 1e3 * taken[name] / PROBES for name in runs}
        peer = min(value for name, value in one.items() if name != "jaxelman")
        peer_batch = min(peer, 1e3 * taken["tvboptim batch"] / len(few)) / cores
        batch = 1e3 * taken["batch"] / len(histories)
        assert abs(runs["jaxelman"](histories)[:PROBES] - exact).max() <= target
        times = one["jaxelman"], one.get("JiTCDDE", "-"), one["tvboptim"]
        print_row(
            size,
            f"{target:.0e}",
            *times,
            peer / one["jaxelman"],
            batch,
            peer_batch,
            peer_batch / batch,
        )
    return size, compiling["jaxelman"], compiling.get("JiTCDDE", "-"), compiling["tvboptim"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[5, 30], help="of 5, 30 and 150")
    parser.add_argument("--jitcdde-up-to", type=int, default=30, help="150 compiles for minutes")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print_header(
        "Milliseconds a trajectory",
        "Neurons",
        "Error",
        "jaxelman",
        "JiTCDDE",
        "tvboptim",
        "× the faster",
        "jaxelman, in a batch",
        "Faster rival, in a batch",
        "× that",
    )
    rows = [compare(size, size <= options.jitcdde_up_to) for size in options.sizes]
    print_header("First calls", "Neurons", "jaxelman, s", "JiTCDDE, s", "tvboptim, s")
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
