"""Attempts at Newton's method on the whole cycle (`newton.py`), each from another draft.

A draft is a first guess for all the states of the cycle. Where a run did not settle, the drafts
come from its last state, and the first orbit that closes is kept. Where the user gave a guess, they
come from that, and the orbit nearest to it is kept.
"""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ...batching.linalg import peak
from ...batching.tiles import where_lanes
from ...core.results import Reason
from ...models.base import AbstractNetwork
from ..system import Cycle, Mask, PeriodicSystem, State
from ..tolerance import Tolerance
from .newton import NewtonIterate, close_cycle, draft_cycle, zero_overflows
from .orbit import FlatOrbit
from .settle import Settling

# Which argument of `periodic_orbit` a batch's `hint` is. With "rest" it has none.
Hint = Literal["rest", "start", "guess", "cycle"]

# The pulls of `draft_cycle`. A guessed state says nothing of the rest of its cycle. The run from it
# suits a stable orbit, and standing still an unstable one, so try both and something between.
_GUESS_PULLS = (0.0, 1.0, 0.5)


class Attempts(NamedTuple):
    """Where a member is among its attempts."""

    count: Array
    going: Array
    # An attempt that is too long for a slice is resumed from here, after `steps` steps.
    paused: NewtonIterate | None
    steps: Array


class CycleSearch(NamedTuple):
    """The settings of the attempts. They are those of an `OrbitJob`."""

    tolerance: Tolerance
    hint: Hint
    follows_run: bool
    restarts: int
    accepts_singular: bool

    def attempt(
        self,
        steps: int,
        most_steps: int,
        record: tuple[FlatOrbit, Settling, Attempts],
        network: AbstractNetwork,
        inputs: Array,
        hint: Array | None = None,
    ) -> tuple[tuple[FlatOrbit, Settling, Attempts], Mask]:
        """Take `steps` steps of each lane's present attempt, and judge those that end."""
        best, run, attempts = record
        system = PeriodicSystem.of(network, inputs)
        drafted = self.draft(system, run.state, hint, attempts.count)
        start = NewtonIterate.at(drafted)
        if attempts.paused is not None:
            start = where_lanes(attempts.steps > 0, attempts.paused, start)
        end = close_cycle(system, start, self.tolerance, steps, globalised=self.follows_run)
        taken = attempts.steps + steps
        pauses = (end.code == Reason.not_converged) & (taken < most_steps)

        valid = all_finite((network, inputs, hint))
        # The run itself had stopped moving, and only waited for this test.
        stopped = (attempts.count == 0) & (run.gap <= self.tolerance.at(peak(drafted)))
        stopped &= jnp.isfinite(peak(run.state)) & self.follows_run
        new = self._judge(system, end, valid, escaped=~jnp.isfinite(run.gap), settled=stopped)
        if hint is not None and self.hint == "guess":
            distance, least = (
                peak((orbit.states[0] - hint) * run.emphasis) for orbit in (new, best)
            )
            better = ~best.success | (distance < least)
            is_exact = distance <= self.tolerance.at(peak(hint))
            again = (attempts.count + 1 < len(_GUESS_PULLS)) & ~is_exact
        else:
            better = True
            again = ~new.success & ~stopped & (attempts.count < self.restarts) & self.follows_run
        attempts = Attempts(
            count=attempts.count + ~pauses,
            going=pauses | (again & valid),
            paused=None if attempts.paused is None else end,
            steps=jnp.where(pauses, taken, 0),
        )
        return (where_lanes(better & ~pauses, new, best), run, attempts), attempts.going

    def draft(
        self, system: PeriodicSystem, state: State, hint: Array | None, attempt: Array
    ) -> Cycle:
        """The cycle from which each lane's Newton iteration starts."""
        if hint is not None and self.hint == "cycle":
            return jnp.broadcast_to(hint, (system.period, *state.shape))
        if hint is not None and self.hint == "guess":
            pull = jnp.array(_GUESS_PULLS, state.dtype)[attempt]
            return draft_cycle(system, jnp.broadcast_to(hint, state.shape), pull)
        factors, pulls = (
            jnp.asarray(draws, state.dtype) for draws in self._restart_draws(len(state))
        )
        return draft_cycle(system, zero_overflows(state) * factors[:, attempt], pulls[attempt])

    def _restart_draws(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each attempt, factors on the run's last state and a pull. All members share them."""
        draws = np.random.default_rng(0).uniform(size=(size + 1, self.restarts + 1))
        factors, pulls = 2 * draws[:-1] - 1, draws[-1]
        factors[:, :1], pulls[:1] = 1, 0  # first the run itself
        factors[:, 1:2], pulls[1:2] = 0, 0.5  # then a run that is held near the origin
        return factors, pulls

    def _judge(
        self, system: PeriodicSystem, end: NewtonIterate, valid: Mask, escaped: Mask, settled: Mask
    ) -> FlatOrbit:
        outputs = system.step_all(end.cycle)[1]
        singular = end.code == Reason.singular
        solved = (end.code == Reason.success) | (singular & end.closed & self.accepts_singular)
        success = solved & valid & all_finite(outputs)
        code = jnp.select(
            [~valid, success, singular, escaped | solved],
            [Reason.invalid, Reason.success, Reason.singular, Reason.diverged],
            Reason.not_converged,
        )
        states, outputs = blanked((end.cycle, outputs), success)
        return FlatOrbit(
            states, outputs, end.residual, code.astype(jnp.int8), success, settled & success
        )


def all_finite(tile: PyTree) -> Mask:
    """The lanes in which every float of these arrays is finite."""
    floats = (leaf for leaf in jax.tree.leaves(tile) if eqx.is_inexact_array(leaf) and leaf.size)
    return jnp.isfinite(sum(map(peak, floats), jnp.zeros(1)))


def blanked(tile: PyTree, keep: Mask) -> PyTree:
    """With NaN, or 0 if an array has no NaN, in the lanes that are not kept."""

    def blank(leaf: Array) -> Array:
        return jnp.where(
            keep, leaf, jnp.nan if eqx.is_inexact_array(leaf) else jnp.zeros_like(leaf)
        )

    return jax.tree.map(blank, tile)
