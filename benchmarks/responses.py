"""Branches of oscillations, and frequency responses: python -m benchmarks.responses"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je
from tests.dynamics.oscillations.cases import REFERENCES, reference_arguments

from .timing import best_times, pin_to_one_core, print_header, print_row, run_tables

# The range of each branch, and the CPU seconds that DDE-BIFTOOL took for each cycle with its
# multipliers, on another machine.
BRANCHES = {
    "B1_one_neuron": ({"tau": (0.5, 6.2)}, 0.204),
    "B5_mackey_glass_cycles": ({"tau": (2, 14.2)}, 0.233),
    "B2_mam_stable_cycle": ({"g": (0.3, 1.6)}, 0.302),
    "B4_forced_mam": ({"a": (0, 1.6)}, 0.438),
    "B8_large": ({"g": (0.3, 1.25)}, 1.742),
}
BURN_IN_ERROR = 1e-6


def cpu_seconds(function):
    return best_times({"": function}, 3, clock=time.process_time)[""]


def reference_branch(case, ranges):
    """The call that follows it: from the Hopf point, or from the unforced equilibrium."""

    def build(g=1.0, tau=1.0, a=0.0):
        built = reference_arguments(case, g, tau, a)
        return built if "input" in case else built[0]

    if "input" in case:
        at = {"g": 1.6, "a": 0.0}
        rest = je.oscillation(*build(**at), guess=np.zeros((2, len(case["W"]))))
        return functools.partial(je.continuation, build, ranges, at, guess=rest)
    hopf = je.continuation(build, ranges, guess=float(case["activation"] != "tanh")).bifurcations[0]
    return functools.partial(je.continuation, build, ranges, start=hopf)


def cycles():
    columns = "points", "events", "ms a point", "× DDE-BIFTOOL, recorded"
    print_header("Branches of cycles", "case", "n", "precision", *columns)
    for name, (ranges, recorded) in BRANCHES.items():
        for precision in "float64", "float32":
            with jax.enable_x64(precision == "float64"):
                follow = reference_branch(REFERENCES[name], ranges)
                branch = follow()
                each = cpu_seconds(follow) / len(branch)
            counts = len(REFERENCES[name]["W"]), precision, len(branch), len(branch.bifurcations)
            print_row(name[3:].replace("_", " "), *counts, 1e3 * each, recorded / each)


def spring(damping):
    def step(state, u):
        x, v = state
        v = (1 - damping) * v - 0.25 * x - 0.1 * x**3 + u[0]
        return jnp.stack([x + v, v]), x[None]

    return je.from_step(step, jnp.zeros(2))


def elman(n):
    random = np.random.default_rng(0)
    A = random.normal(size=(n, n))
    return je.Elman.from_weights(
        0.9 * A / abs(np.linalg.eigvals(A)).max(), random.normal(size=(n, 1))
    )


def burn_in(network, amplitude, frequencies, steps):
    """The first harmonic of output 0, by a windowed Fourier sum over each run's second half."""
    times = jnp.arange(steps)
    window = jnp.sin(2 * jnp.pi * times / steps) ** 4 * (times >= steps // 2)

    def first_harmonic(frequency):
        def advance(state, t):
            state, output = network.step(state, amplitude * jnp.cos(frequency * t)[None])
            return state, output[0]

        outputs = jax.lax.scan(advance, network.rest_state, times)[1]
        return 2 * (window * outputs) @ jnp.exp(-1j * frequency * times) / window.sum()

    return jax.vmap(first_harmonic)(frequencies)


def against_burn_in(network, amplitude, branch):
    """The shortest burn-in that finds most of what a long one does, its time and that share."""
    exact, frequencies = branch.solutions.harmonics[:, 1, 0], branch.parameters["frequency"]
    compiled, shares = jax.jit(functools.partial(burn_in, network, amplitude), static_argnums=1), {}
    run = functools.partial(compiled, frequencies)
    for steps in (4**power for power in range(4, 10)):
        errors = abs(run(steps) - exact)
        shares[steps] = float((errors < BURN_IN_ERROR * abs(exact).max()).mean())
        if shares[steps] >= 0.9:
            break
    steps = min(steps for steps in shares if shares[steps] >= 0.9 * max(shares.values()))
    return steps, shares[steps], cpu_seconds(functools.partial(run, steps))


def responses():
    columns = "points", "events", "s", "burn-in's steps", "share that it finds", "× burn-in"
    print_header("Frequency responses", "network", "amplitude", *columns)
    for name, network, amplitude, frequencies in [
        ("spring, damping 0.02", spring(0.02), 0.02, (0.3, 1)),
        ("spring, damping 0.0002", spring(2e-4), 1e-4, (0.3, 1)),
        ("Elman, 16 neurons", elman(16), 0.1, (0.05, 3)),
    ]:
        follow = functools.partial(je.frequency_response, network, amplitude, frequencies)
        branch = follow()
        start = time.process_time()
        follow()
        ours = time.process_time() - start
        steps, share, theirs = against_burn_in(network, amplitude, branch)
        counts = len(branch), len(branch.bifurcations)
        print_row(name, amplitude, *counts, ours, steps, share, theirs / ours)


if __name__ == "__main__":
    pin_to_one_core()
    jax.config.update("jax_enable_x64", True)
    run_tables(cycles, responses)
