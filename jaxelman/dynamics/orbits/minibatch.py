"""Settle runs that share their weights, all together, so that each step is one matrix product.

A ring buffer holds each run's last period, its track. A run ends as soon as its state agrees with
that of one period before, in the middle of a period too. Slow runs jump ahead at the end of a lap,
which is one period or a few short ones (`relaxation.py`). No Jacobian is formed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..tolerance import Tolerance, entry_scales
from .relaxation import LAP_STEPS, Jumps, Relaxation

States = Float[Array, "members n"]
Sizes = Float[Array, " members"]
Flags = Bool[Array, " members"]

# A jump breaks the track for a whole lap, so it is no gain within this many laps of the end.
_SOON = 0.75
_ROUNDINGS = 8  # a gap of this many rounding errors cannot shrink further
_SAMPLES = 6  # of the period's states; an entry is unlikely to be small in all by chance
# A run counts as settled only if no entry turns out to need this times the weight that it had.
_EMPHASIS_SLACK = 16
# The last few runs may take this many times as long as the others did. Then they go on in a tile.
_FEW, _PATIENCE = 1 / 8, 8
_MOST_STEPS = 2**27  # so that the 32-bit counters cannot overflow


class Settled(NamedTuple):
    """Each run's last period."""

    states: Float[Array, "members period n"]
    outputs: PyTree
    residual: Sizes
    found: Flags
    resume_from: States  # a state of the plain run, at the start of a period
    periods: Int[Array, ""]


class _Runs(NamedTuple):
    steps: Int[Array, ""]
    most_steps: Int[Array, ""]
    state: States
    ring: PyTree
    emphasis: States
    last_gap: Sizes  # of the last whole lap
    stalls: Int[Array, " members"]  # the laps within the tolerance in which the gap did not shrink
    ready: Flags
    was_refused: Flags  # it was ready once, but did not pass the check
    jumps: Jumps


class Minibatch(NamedTuple):
    """Runs under `step(states, k) -> (states, outputs)`, where k is the step within the period.

    Attributes:
        is_linear: Then there is only one orbit, so a jump may be of any length.
        backwards: The runs go through the period from its last step to its first.
    """

    step: Callable[[Array, Array], tuple[Array, PyTree]]
    period: int
    tolerance: Tolerance
    is_linear: bool
    backwards: bool = False

    @property
    def lap(self) -> int:
        """The length of a lap, in steps."""
        return self.period * math.ceil(LAP_STEPS / self.period)

    @property
    def looks_within_laps(self) -> bool:
        return self.period >= 2 * LAP_STEPS

    def settle(self, start: States, most_periods: int, leaves_stragglers: bool = False) -> Settled:
        """Run until all have settled. If it `leaves_stragglers`, the last few may not."""

        def run_lap(runs: _Runs) -> _Runs:
            runs = self._run_lap(runs)
            if not leaves_stragglers:
                return runs
            patience = jnp.minimum(runs.most_steps, _PATIENCE * (runs.steps + 2 * self.lap))
            few_are_left = (~runs.ready).mean() <= _FEW
            return runs._replace(most_steps=jnp.where(few_are_left, patience, runs.most_steps))

        def settle_and_verify(carry: tuple[_Runs, Flags]) -> tuple[_Runs, Flags]:
            # The scales are also taken anew whenever the run has become four times as long.
            until = 4 * carry[0].steps + 1
            runs = jax.lax.while_loop(
                lambda runs: _unfinished(runs) & (runs.steps < until), run_lap, carry[0]
            )
            return self._verify(runs)

        # Any value will do. XLA would merge two rings of zeros, and then have to copy one.
        def blank(like: jax.ShapeDtypeStruct) -> Array:
            members, *rest = like.shape
            return jnp.full((members, self.period, *rest), int(self.is_linear), like.dtype)

        zeros, no = jnp.zeros_like(start[:, 0]), jnp.zeros(len(start), bool)
        outputs = jax.eval_shape(lambda: self.step(start, jnp.int32(0))[1])
        runs = _Runs(
            steps=jnp.int32(0),
            most_steps=jnp.int32(min(most_periods * self.period, _MOST_STEPS)),
            state=start,
            ring=jax.tree.map(blank, (jax.typeof(start), outputs)),
            emphasis=jnp.ones_like(start),
            last_gap=zeros + jnp.nan,
            stalls=no.astype(jnp.int32),
            ready=no,
            was_refused=no,
            jumps=Jumps.before(start, (len(start), 1)),
        )
        runs, found = jax.lax.while_loop(
            lambda carry: _unfinished(carry[0]), settle_and_verify, (runs, no)
        )
        states, outputs = runs.ring
        resume_from = jnp.where(runs.jumps.has_jumped, runs.jumps.takeoff, runs.jumps.start)
        residual = _peak(runs.state - self._track(runs))
        return Settled(states, outputs, residual, found, resume_from, runs.steps // self.period)

    def _place(self, steps: Array) -> Array:
        """The step within the period that comes after so many."""
        k = jax.lax.rem(steps, jnp.int32(self.period))
        return self.period - 1 - k if self.backwards else k

    def _track(self, runs: _Runs) -> States:
        """The states one period before the present ones."""
        return jax.lax.dynamic_index_in_dim(runs.ring[0], self._place(runs.steps), 1, False)

    def _advance(self, runs: _Runs, until: Array) -> _Runs:
        def visit(t: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            state, ring = carry
            k = self._place(t)
            following, outputs = self.step(state, k)

            def write(whole: Array, now: Array) -> Array:
                return jax.lax.dynamic_update_index_in_dim(whole, now, k, 1)

            return following, jax.tree.map(write, ring, (state, outputs))

        start = runs.state, runs.ring
        state, ring = jax.lax.fori_loop(runs.steps, until, visit, start)
        return runs._replace(steps=until, state=state, ring=ring)

    def _run_lap(self, runs: _Runs) -> _Runs:
        """Go on to the end of the lap, or until all runs have met their tracks."""
        lap_end = (runs.steps // self.lap + 1) * self.lap
        if not self.looks_within_laps:
            return self._end_lap(self._advance(runs, lap_end))
        # In the first lap there is no track to meet yet, and just after a jump the track is broken.
        stride = jnp.where((runs.steps == 0) | runs.jumps.just_jumped.any(), self.lap, LAP_STEPS)

        def look(runs: _Runs) -> _Runs:
            runs = self._advance(runs, jnp.minimum(runs.steps + stride, lap_end))
            gap = _peak((runs.state - self._track(runs)) * runs.emphasis)
            return runs._replace(ready=runs.ready | self._is_near(runs, gap))

        runs = jax.lax.while_loop(
            lambda runs: (runs.steps < lap_end) & ~runs.ready.all(), look, runs
        )
        # The ring stays outside the branch, which would copy it.
        ring, runs = runs.ring, runs._replace(ring=None)
        runs = jax.lax.cond(runs.steps == lap_end, self._end_lap, lambda runs: runs, runs)
        return runs._replace(ring=ring)

    def _is_near(self, runs: _Runs, gap: Sizes) -> Flags:
        """Whether the geometric series of the gaps to come is within the tolerance."""
        size = _peak(runs.state)
        share = jnp.minimum(1 / runs.jumps.slowness[:, 0], 1 - gap / runs.last_gap)
        allowed = self.tolerance.at(size)
        rounding = jnp.minimum(_ROUNDINGS * jnp.finfo(size.dtype).eps * size, allowed)
        return (gap <= share * allowed) | (gap <= rounding)

    def _end_lap(self, runs: _Runs) -> _Runs:
        move = runs.state - runs.jumps.start
        gap, size = _peak(move * runs.emphasis), _peak(runs.state)
        is_within = gap <= self.tolerance.at(size)
        stalls = runs.stalls + (is_within & (gap >= runs.last_gap))
        escaped = ~jnp.isfinite(move.sum(1))
        ready = runs.ready | self._is_near(runs, gap) | (stalls > 1) | escaped
        relaxation = Relaxation(self.tolerance, self.is_linear, _peak_column, _dot_column)
        laps = relaxation.laps(runs.jumps, runs.state, runs.emphasis)
        wanted = ~ready
        if self.looks_within_laps:
            wanted &= ~self._is_near(runs, gap * (1 - 1 / laps[:, 0]) ** _SOON)
        jumps, went_back = relaxation.jump(runs.jumps, runs.state, laps, wanted[:, None])
        ready &= ~went_back[:, 0]
        return runs._replace(
            state=jumps.start, last_gap=gap, stalls=stalls, ready=ready, jumps=jumps
        )

    def _verify(self, runs: _Runs) -> tuple[_Runs, Flags]:
        """Judge each entry on its own scale. A run that was judged too leniently goes on."""
        # Always the same steps of the period, so that a settled run keeps its scales.
        samples = runs.ring[0][:, :: math.ceil(self.period / _SAMPLES)]

        def first_step(states: Array) -> Array:
            return self.step(states, jnp.int32(0))[0]

        def push(tangents: Array) -> Array:
            return jax.jvp(first_step, (samples[:, 0],), (tangents.T,))[1].T

        sizes = functools.reduce(jnp.maximum, jnp.unstack(abs(samples), axis=1))
        size = _peak(sizes)
        emphasis = self.tolerance.emphasis(entry_scales(push, sizes.T), size).T
        change = runs.state - self._track(runs)
        gap = _peak(change * emphasis)
        closed = (gap <= self.tolerance.at(size)) & jnp.isfinite(change.sum(1))
        underweight = _peak(emphasis / runs.emphasis)
        found = runs.ready & closed & ((underweight <= _EMPHASIS_SLACK) | (gap == 0))
        # A run that fails twice under the right emphasis closes only after several periods.
        has_chance = (underweight > 2) | ~runs.was_refused
        again = runs.ready & ~found & has_chance & jnp.isfinite(change.sum(1))
        runs = runs._replace(
            emphasis=emphasis,
            last_gap=jnp.where(again, jnp.nan, runs.last_gap),
            stalls=jnp.where(again, 0, runs.stalls),
            ready=runs.ready & ~again,
            was_refused=runs.was_refused | again,
        )
        return runs, found


def _unfinished(runs: _Runs) -> Bool[Array, ""]:
    return (runs.steps < runs.most_steps) & ~runs.ready.all()


def _peak(states: States) -> Sizes:
    return abs(states).max(1)


def _peak_column(states: States) -> Float[Array, "members 1"]:
    return _peak(states)[:, None]


def _dot_column(states: States, others: States) -> Float[Array, "members 1"]:
    return (states * others).sum(1, keepdims=True)
