"""Time `continuation` beside AUTO-07p and JAX: python -m benchmarks.continuation [TABLE ...]"""

import itertools
import json
import os
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je

from . import auto
from .timing import best_times, print_header, print_row, run_tables, seconds

jax.config.update("jax_enable_x64", True)

REFERENCES = Path(__file__).parents[1] / "tests/dynamics/continuation/references.json"
CASES = json.loads(REFERENCES.read_text())["cases"]
STEPS = 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001
RIVALS = "AUTO's step", "× AUTO", "JAX's step", "× plain JAX"
# The rivals are tuned and timed on this many branches of a batch.
SAMPLED = 6


class Problem:
    """The first branch of a reference case, at one value of its other parameter or at many."""

    def __init__(self, name, factors=1.0):
        self.case = CASES[name]
        branch = self.case["branches"][0]
        self.varied, self.ends = branch["parameter"], branch["range"]
        self.at = {name: value * factors for name, value in branch["fixed"].items()}
        self.A, self.B, self.b, self.u = (np.array(self.case[key]) for key in "ABbu")
        self.size = f"{len(self.A)}, {len(self.u)}"

    def build(self, g, a):
        network = je.Elman.from_weights(g * self.A, self.B, None, self.case["alpha"], self.b)
        return network, a * self.u

    def follow(self):
        """The public call, with the events of every branch read."""
        result = je.continuation(self.build, {self.varied: self.ends}, self.at)
        branches = result.flat if isinstance(result, je.Branches) else [result]
        return branches, [branch.bifurcations for branch in branches]

    def by_auto(self, branch, step):
        values = {name: column[0] for name, column in branch.parameters.items()}
        start = branch.solutions.states[0, 0]
        events, taken = auto.follow(self.case, self.varied, self.ends, values, start, step)
        kinds = [point.kind for point in branch.bifurcations]
        return [value for _, value in events] if [
            kind for kind, _ in events
        ] == kinds else [], taken

    def by_plain_jax(self, branch, step):
        start = np.append(branch.solutions.states[0, 0], self.ends[0])
        call = partial(self.plain_jax, start, {n: branch.parameters[n][0] for n in self.at}, step)
        events = np.asarray(call())
        return events[np.isfinite(events)], seconds(call)

    def at_largest_step(self, rival, branches):
        """The largest step at which a rival finds our events within 1e-6, and its mean time."""

        def time_if_right(branch, step):
            ours = [point.parameters[self.varied] for point in branch.bifurcations]
            theirs, taken = rival(branch, step)
            is_right = len(theirs) == len(ours) and np.allclose(theirs, ours, rtol=0, atol=1e-6)
            return taken if is_right else None

        for step in STEPS:
            times = [*itertools.takewhile(bool, (time_if_right(b, step) for b in branches))]
            if len(times) == len(branches):
                return step, np.mean(times)
        return "none", np.nan

    @partial(jax.jit, static_argnums=0)
    def plain_jax(self, z, fixed, step):
        """Pseudo-arclength on the period map in fixed steps, and bisection for the events."""
        last = jnp.zeros_like(z).at[-1].set(1)

        def defect(z):
            values = fixed | {self.varied: z[-1]}

            def advance(s, u):
                field = values["g"] * (self.A @ s) + values["a"] * (self.B @ u) + self.b
                return self.case["alpha"] * s + jnp.tanh(field), None

            return jax.lax.scan(advance, z[:-1], self.u)[0] - z[:-1]

        def correct(z, tangent):
            def newton(z, _):
                matrix = jnp.vstack([jax.jacfwd(defect)(z), tangent])
                return z - jnp.linalg.solve(matrix, jnp.append(defect(z), 0)), matrix

            z, (*_, matrix) = jax.lax.scan(newton, z, length=4)
            unstable = (abs(jnp.linalg.eigvals(matrix[:-1, :-1]) + 1) > 1).sum()
            return z, jnp.linalg.solve(matrix, last), unstable

        def take_step(carry):
            z, tangent, unstable, events, count = carry
            new, heading, now = correct(z + step * tangent, tangent)

            def halve(carry, width):
                point, _, there = correct(z + (carry + width) * tangent, tangent)
                return jnp.where(there == unstable, carry + width, carry), point[-1]

            def bisect():
                value = jax.lax.scan(halve, 0.0, step / 2 ** jnp.arange(1, 25))[1][-1]
                return events.at[jnp.isfinite(events).sum()].set(value)

            events = jax.lax.cond(now != unstable, bisect, lambda: events)
            return new, heading / jnp.linalg.norm(heading), now, events, count + 1

        def goes_on(carry):
            value, count = carry[0][-1], carry[4]
            return (self.ends[0] <= value) & (value < self.ends[1]) & (count < auto.MOST_POINTS)

        return jax.lax.while_loop(goes_on, take_step, (z, last, 0, jnp.full(32, jnp.nan), 0))[3]


def rivals(problem, branches, ours):
    """Each rival's step, and its time over ours."""
    for rival in problem.by_auto, problem.by_plain_jax:
        step, theirs = problem.at_largest_step(rival, branches)
        yield from (step, theirs / ours if np.isfinite(theirs) else "")


def single():
    print_header("One branch", "case", "n, N", "events", "points", "ms", *RIVALS)
    for name in "four folds", "pitchfork", "sharp turns", "large":
        problem = Problem(name)
        (branch,), (events,) = problem.follow()
        ours = best_times({"ours": problem.follow})["ours"]
        sizes = problem.size, len(events), len(branch)
        print_row(name, *sizes, 1e3 * ours, *rivals(problem, [branch], ours))


def batch():
    print_header("Batches", "case", "n, N", "branches", "ms each", *RIVALS)
    for name, count in ("four folds", 1000), ("sharp turns", 250):
        problem = Problem(name, np.linspace(0.8, 1.2, count))
        branches, _ = problem.follow()
        ours = seconds(problem.follow) / count
        sample = [branches[i] for i in np.linspace(0, count - 1, SAMPLED).astype(int)]
        figures = rivals(problem, sample, ours * os.cpu_count())
        print_row(name, problem.size, count, 1e3 * ours, *figures)


if __name__ == "__main__":
    run_tables(single, batch)
