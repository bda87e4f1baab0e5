"""Oscillations: cycles with their multipliers, a trained oscillator, and the growth of the cost.

Run it as `python -m benchmarks.oscillations [cycles] [trained] [growth]`. JAXELMAN_DATA names the
folder of sine_rnn32.npz.
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je
from tests.dynamics.oscillations.cases import REFERENCES, neuron, reference_arguments

from .timing import best_times, pin_to_one_core, print_header, print_row, run_tables, seconds

# DDE-BIFTOOL's CPU seconds for each cycle of a branch with its multipliers, under Octave 10.3.
RECORDED = {
    "B1_one_neuron": ("one neuron", 0.204),
    "B5_mackey_glass_cycles": ("Mackey-Glass", 0.233),
    "B2_mam_stable_cycle": ("MAM", 0.302),
    "B4_forced_mam": ("forced MAM", 0.438),
    "B8_large": ("large MAM", 1.742),
}


def cycles():
    columns = "case", "n", "error of the leading multiplier", "ms from a guess", "ms with no guess"
    print_header("Cycles", *columns, "DDE-BIFTOOL's recorded ms", "× that, from a guess")
    for name, (label, recorded) in RECORDED.items():
        size, error, times = time_cycle(REFERENCES[name])
        ratio, recorded = recorded / times[0], round(1e3 * recorded)
        print_row(label, size, f"{error:.0e}", *(1e3 * times), recorded, ratio)


def time_cycle(case):
    cycle = next(cycle for cycle in case["cycles"] if cycle["guess"] is None)
    arguments = reference_arguments(case, **cycle["at"])
    # As along a branch, the guess is the cycle of a neighbour.
    nearby = cycle["at"] | {"g": 1.02 * cycle["at"]["g"]}
    guess = je.oscillation(*reference_arguments(case, **nearby), rtol=1e-6)
    calls = {
        "guess": lambda: je.oscillation(*arguments, guess=guess, rtol=1e-6),
        "run": lambda: je.oscillation(*arguments, rtol=1e-6),
    }
    error = abs(calls["guess"]().multipliers[0] - complex(*cycle["multipliers"][0]))
    return arguments[0].size, float(error), np.array([*best_times(calls, 15).values()])


def run_period(network, u, steps):
    """The period that a user would read off a run: the mean time between its upward crossings."""
    y = network(jnp.full((steps, 1), u))[0][steps // 2 :, 0]
    y = y - y.mean()
    crosses = (y[:-1] < 0) & (y[1:] >= 0)
    times = jnp.arange(len(y) - 1) + y[:-1] / jnp.where(crosses, y[:-1] - y[1:], 1)
    first, last = times[crosses.argmax()], times[::-1][crosses[::-1].argmax()]
    return (last - first) / (crosses.sum() - 1)


def trained():
    if "JAXELMAN_DATA" not in os.environ:
        return print("The trained oscillator needs JAXELMAN_DATA.")
    weights = np.load(Path(os.environ["JAXELMAN_DATA"], "sine_rnn32.npz"))
    network = je.from_torch({name: weights[name].astype(float) for name in weights}, readout="fc")

    def period(u, rtol=None):
        return je.oscillation(network, u[None], rtol=rtol).period

    u, steps = jnp.array(0.75), 2**16
    exact = 15.673326967  # from a separate collocation code
    slope = (period(u + 1e-4) - period(u - 1e-4)) / 2e-4
    functions = {
        "`oscillation`": (period, exact),
        "with `rtol=1e-6`": (lambda u: period(u, 1e-6), exact),
        "under `jit`": (jax.jit(period), exact),
        "the period's gradient, under `jit`": (jax.jit(jax.grad(period)), slope),
        "crossings of a run, under `jit`": (
            jax.jit(lambda u: run_period(network, u, steps)),
            exact,
        ),
        "their gradient": (jax.jit(jax.grad(lambda u: run_period(network, u, steps))), slope),
    }
    times = best_times({name: lambda f=f: f(u) for name, (f, _) in functions.items()})
    print_header("A trained oscillator", "call", "ms", "relative error")
    for name, (function, expected) in functions.items():
        error = abs(function(u) / expected - 1)
        print_row(name, 1e3 * times[name], f"{error:.0e}")


def rotating(size, others):
    """Random weights whose leading eigenvalues are one complex pair, of modulus 1."""
    random = np.random.default_rng(0)
    core = others * random.normal(size=(size, size)) / np.sqrt(size)
    core[:2], core[:, :2] = 0, 0
    core[:2, :2] = [[np.cos(0.9), -np.sin(0.9)], [np.sin(0.9), np.cos(0.9)]]
    basis = np.linalg.qr(random.normal(size=(size, size)))[0]
    return basis @ core @ basis.T, random


def delayed_oscillator(size):
    W, random = rotating(size, others=0.3)
    delays, bias = random.uniform(0.5, 1.5, W.shape), random.normal(0, 0.1, size)
    return (je.DelayedNetwork.from_weights(-2.5 * W, delays, bias=bias),)


def discrete_oscillator(size):
    A, random = rotating(size, others=0.6)
    return je.Elman.from_weights(1.3 * A, random.normal(size=(size, 1))), [0.05]


def growth():
    rows = [("delayed, a delay on every link", n, delayed_oscillator(n)) for n in (5, 16, 50, 100)]
    rows += [("discrete", n, discrete_oscillator(n)) for n in (4, 16, 64, 256)]
    rows += [(f"one neuron, delay {delay}", 1, (neuron(float(delay)),)) for delay in (20, 200)]
    print_header("Growth", "network", "n", "harmonics", "first call, s", "warm, s")
    for label, size, arguments in rows:
        first = seconds(lambda arguments=arguments: je.oscillation(*arguments))
        waves = []
        warm = seconds(lambda a=arguments, waves=waves: waves.append(je.oscillation(*a)))
        assert waves[0].stable, waves[0]
        print_row(label, size, len(waves[0].harmonics) - 1, first, warm)


if __name__ == "__main__":
    pin_to_one_core()
    jax.config.update("jax_enable_x64", True)
    run_tables(cycles, trained, growth)
