"""`design_input` beside the same search through a burn-in, and how often it finds a planted input.

Run `python -m benchmarks.design`, or name one part: `speed` or `recovery`.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je
from jaxelman.batching.batches import Batch
from jaxelman.studies.design.arguments import as_problem
from jaxelman.studies.design.design import solve
from jaxelman.studies.design.problem import DesignProblem
from jaxelman.studies.design.search import Budget
from jaxelman.studies.optimise.descent import Evaluation

from .timing import best_times, print_header, print_row, run_tables

UNITS, PERIOD, CHANNELS, RESTARTS, ERROR = 16, 32, 2, 4, 1e-5
STEPS = np.int32(8000)


class BurnIn(DesignProblem):
    """The same problem, with derivatives taken through a run from rest."""

    periods: int = eqx.field(static=True)
    way: str = eqx.field(static=True)

    def evaluate(self, x, warm):
        def loss_of(x):
            inputs = jnp.tile(self.inputs(x), (self.periods, 1))
            if "scan" in self.way:
                end, outputs = jax.lax.scan(lambda s, u: self.network.step(s, u), self.rest, inputs)
            else:
                outputs, end = self.network(inputs)
            residuals = self.residuals(outputs[-PERIOD:])
            return residuals if self.second_order else residuals @ residuals, (residuals, end)

        differentiate = jax.jacfwd if "forward" in self.way else jax.jacrev
        slope, (residuals, end) = differentiate(loss_of, has_aux=True)(x)
        loss, warm = residuals @ residuals, warm._replace(state=end)
        if self.second_order:
            return Evaluation(x, loss, 2 * residuals @ slope, 2 * slope.T @ slope, warm)
        return Evaluation(x, loss, slope, None, warm)


def planted(seed, gain, alpha, drive):
    """A random tanh network, an input within [-1, 1], and its orbit."""
    rng = np.random.default_rng(seed)
    A = gain * np.linalg.qr(rng.normal(size=(UNITS, UNITS)))[0]
    B, C = drive * rng.normal(size=(UNITS, CHANNELS)), rng.normal(size=(CHANNELS, UNITS)) / 4
    network = je.Elman.from_weights(A, B, C, alpha=alpha)
    inputs = rng.uniform(-1, 1, (PERIOD, CHANNELS))
    return network, inputs, je.periodic_orbit(network, inputs)


def shortest_burn_in(network, inputs, target):
    """The fewest periods whose last leaves half of the allowed error to the optimiser."""
    outputs = network(np.tile(inputs, (400, 1)))[0].reshape(-1, *target.shape)
    return int(np.argmax(abs(outputs - target).max((1, 2)) < ERROR / 2)) + 1


def compare(optimiser, ways):
    network, inputs, orbit = planted(0, gain=0.032, alpha=0.95, drive=0.25)
    target, second_order = orbit.outputs, optimiser == "Levenberg-Marquardt"
    periods = shortest_burn_in(network, inputs, target)
    own = dataclasses.replace(as_problem(network, target)[0], second_order=second_order)
    fields = {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
    problems = {"implicit": own} | {way: BurnIn(**fields, periods=periods, way=way) for way in ways}
    budget = Budget(STEPS, jax.random.key(0), ERROR / 2 / jnp.sqrt(own.target_power))

    def solver(problem):
        batch = Batch.of(problem=(problem, None), initial=(None, 2), budget=(budget, None))
        return lambda: solve(batch, RESTARTS)

    solvers = {name: solver(problem) for name, problem in problems.items()}
    times = best_times(solvers, repeats=25)
    for name, time in times.items():
        design = solvers[name]()
        assert abs(design.orbit.outputs - target).max() < 10 * ERROR
        burn_in = "" if name == "implicit" else periods
        print_row(optimiser, name, burn_in, int(design.steps), 1e3 * time, time / times["implicit"])


def speed():
    columns = "Optimiser", "Derivatives", "Burn-in periods", "Steps", "ms", "Time over implicit"
    print_header("Beside a burn-in", *columns)
    compare("Levenberg-Marquardt", ["reverse mode, `net(inputs)`", "forward mode, scan"])
    compare("L-BFGS", ["reverse mode, `net(inputs)`"])


def recovery(seeds=20):
    columns = "Gain", "alpha", "Drive", "Recovered", "Median steps", "Most steps", "Worst error"
    print_header(f"Planted responses of {seeds} networks, with default settings", *columns)
    for family in [(0.5, 0.0, 0.5), (0.98, 0.0, 0.1), (0.032, 0.95, 0.25), (0.5, 0.5, 0.7)]:
        errors, steps = [], []
        for seed in range(seeds):
            network, _, orbit = planted(seed, *family)
            design = je.design_input(network, orbit.outputs, key=jax.random.key(seed))
            errors.append(float(abs(design.orbit.outputs - orbit.outputs).max()))
            steps.append(int(design.steps))
        found = sum(error < ERROR for error in errors)
        print_row(*family, found, int(np.median(steps)), max(steps), f"{max(errors):.0e}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    run_tables(speed, recovery)
