"""Branches of equilibria of delayed networks: python -m benchmarks.equilibrium_branches"""

import functools
import json
import time
from pathlib import Path

import jax
import numpy as np

import jaxelman as je

from .timing import best_times, pin_to_one_core, print_header, print_row, run_tables

CASES = Path(__file__).parents[1] / "tests/dynamics/continuation/hopf_points.json"
# The CPU seconds that DDE-BIFTOOL took for each branch with its roots, on another machine.
RECORDED = {
    "one_neuron": 1.19,
    "mam_stable_cycle": 1.01,
    "mackey_glass_cycles": 1.15,
    "large": 2.28,
}


def timed(build, ranges, guess, repeats):
    follow = functools.partial(je.continuation, build, ranges, guess=guess)
    branches = []
    times = best_times({"": lambda: branches.append(follow())}, repeats, clock=time.process_time)
    return len(branches[0].bifurcations), len(branches[0]), times[""]


def network(W, delays, decay, bias, activation="tanh", *, g=1.0, tau=1.0):
    function = "tanh" if activation == "tanh" else lambda x: x / (1 + x**10)
    return je.DelayedNetwork.from_weights(g * W, tau * delays, decay, bias, function)


def references():
    print_header("Reference cases", "case", "n", "events", "points", "s", "DDE-BIFTOOL, recorded")
    for name, case in json.loads(CASES.read_text())["cases"].items():
        arrays = (np.array(case[key]) for key in ("W", "delays", "decay", "bias"))
        build = functools.partial(network, *arrays, case["activation"])
        ranges, guess = {case["parameter"]: case["range"]}, case["equilibrium_at_start"]
        print_row(name, len(guess), *timed(build, ranges, guess, 5), RECORDED[name])


def sizes():
    print_header("Growth", "case", "n", "events", "points", "s")
    build = functools.partial(network, np.array([[-2.0]]), 1.0, 1.0, 0.0)
    print_row("a delay from 0 to 300", 1, *timed(build, {"tau": (0, 300)}, None, 1))
    for n, shared in (100, True), (30, False), (60, False):
        rng = np.random.default_rng(0)
        W, delays = rng.normal(size=(n, n)) / n**0.5, rng.uniform(0.5, 2, (n, n))
        build = functools.partial(network, W, 1.0 if shared else delays, 1.0, 0.1 * W[0] * n**0.5)
        name = "one delay" if shared else "a delay for each link"
        print_row(name, n, *timed(build, {"g": (0, 2)}, None, 1))


if __name__ == "__main__":
    pin_to_one_core()
    jax.config.update("jax_enable_x64", True)
    run_tables(references, sizes)
