"""Decide whether a run that has closed is on an attracting orbit, and find its least period.

A run that closes proves little. Rounding puts chaos onto long unstable cycles, and keeps a small
wobble alive around a weakly stable orbit, which doubles its period. A run may also rest on an
unstable orbit. So each candidate's leading Floquet exponent is measured. If it nearly closes after
a divisor of its periods, Newton's method looks for an orbit of that shorter period, which stands in
for the candidate if it attracts and rounding explains the distance between them.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...batching.fused import loops
from ...batching.linalg import peak
from ...batching.tiles import where_lanes
from ..stability.krylov import Monodromy
from ..stability.multipliers import generic_basis
from ..stability.structure import MAX_ANALYSED, survey
from ..system import Lanes, Mask, PeriodicSystem, State
from ..tolerance import Tolerance, as_units, entry_scales
from .attractor import NEUTRAL_EXPONENT, Attractor, Regime, Stage, nudged, wobble_limit
from .windows import SHORT_RETURN

_MAX_ARNOLDI_PASSES = 32
_MAX_NEWTON_STEPS = 10
# As in `orbits/settle.py`, steps that shrink this fast show that the run is bound for the orbit.
_NEWTON_DECAY = 0.25
# If a cycle shrinks a disturbance by less than this share, closing leaves the run far from it.
_WEAK_CONTRACTION = 0.1
# Rounding can hold a run off an orbit by this many tolerances, over the share that it contracts.
_ROUNDING_MARGIN = 16
# Large enough to leave an unstable orbit within the transient, and too small to look like chaos.
_NUDGE = 1e-3
_SHORT_CHAIN = 3  # a delay line in so small a state is too short to pass for a loop


class Trial(NamedTuple):
    """Where the examination of a member's candidate stands."""

    vector: Array  # for the next Arnoldi pass
    passes: Array
    is_exact: Array  # the candidate comes from Newton's method or from settling
    was_nudged: Array
    divisor: Array  # the last one that was tried
    # While a divisor is on trial, the cycle that it would replace. Afterwards `multiple` is 0,
    # and `state` is on the divisor's orbit, or NaN if it has none.
    multiple: Array
    state: Array

    @classmethod
    def unstarted(cls, state: Array) -> Self:
        """For one member."""
        count, no = jnp.int32(0), jnp.bool(False)
        return cls(jnp.zeros_like(state), count, no, no, count, count, state)

    def ended(self) -> "Trial":
        zero = jnp.zeros_like(self.passes)
        is_exact = jnp.zeros_like(self.is_exact)
        return self._replace(passes=zero, is_exact=is_exact, divisor=zero, multiple=zero)


class Candidate(NamedTuple):
    """A member's attractor as far as it is known, with the run that it may have to go back to."""

    attractor: Attractor
    trial: Trial
    stage: Array
    run_state: Array
    run_stage: Array  # of the run's next window


class _Lap(NamedTuple):
    """What was seen on the way round a cycle."""

    amplitude: Float[Array, "m lanes"]
    scales: State
    residual: Lanes
    divisor: Int[Array, " lanes"]  # the least untried one after which it nearly closes, or 0


class Examiner(NamedTuple):
    """Examines a tile of candidates."""

    system: PeriodicSystem
    tolerance: Tolerance
    sample_periods: Int[Array, ""]  # over which the outputs of a run with no orbit are measured

    def measure(self, candidate: Candidate, start: State) -> Candidate:
        """Measure the outputs, take one Arnoldi pass, and decide what follows."""
        attractor, trial = candidate.attractor, candidate.trial
        multiple, diverged = attractor.multiple, attractor.regime == Regime.diverged
        lap = self._lap(attractor, trial.divisor)
        has_divisor = (lap.divisor > 0) & (trial.multiple == 0)
        # A cycle that may be replaced needs no exponent yet, and may be long.
        wanted = attractor._replace(multiple=jnp.where(has_divisor, 0, multiple))
        exponent, vector, is_sure = self._exponent(wanted, trial, as_units(lap.scales))
        attractor = attractor._replace(
            exponent=jnp.select([multiple > 0, diverged], [exponent, jnp.nan], attractor.exponent),
            residual=jnp.where(multiple > 0, lap.residual, jnp.nan),
            amplitude=jnp.where(diverged, jnp.nan, lap.amplitude),
            scales=lap.scales,
        )
        trial = trial._replace(vector=vector, passes=trial.passes + 1)
        candidate = candidate._replace(attractor=attractor, trial=trial)
        is_sure |= trial.passes >= _MAX_ARNOLDI_PASSES

        shorter = candidate._replace(
            attractor=attractor._replace(multiple=lap.divisor),
            trial=trial._replace(divisor=lap.divisor, multiple=multiple, state=attractor.state),
            stage=jnp.full_like(candidate.stage, Stage.newton),
        )
        decided = where_lanes(is_sure, self._decide(candidate, start), candidate)
        decided = where_lanes(has_divisor, shorter, decided)
        return where_lanes(multiple == 0, _finished(candidate, attractor.regime), decided)

    def _decide(self, candidate: Candidate, start: State) -> Candidate:
        attractor, trial = candidate.attractor, candidate.trial
        exponent, multiple, on_trial = attractor.exponent, attractor.multiple, trial.multiple > 0

        # How far the contraction would move a run from the one of two cycles towards the other, in
        # one lap and in roundings. If that is little, then rounding may be all that parts them.
        steps = jnp.maximum(multiple, trial.multiple) * self.system.period
        size = peak(attractor.scales)
        emphasis = self.tolerance.emphasis(attractor.scales, size)
        distance = peak((trial.state - attractor.state) * emphasis)
        pull = distance * -jnp.expm1(exponent * steps) / self._rounding(size, steps)
        is_wobble = ~on_trial & (trial.divisor > 0) & (abs(pull) < 1)

        is_neutral = (abs(exponent) <= NEUTRAL_EXPONENT) | is_wobble
        attracts = (exponent < 0) & ~is_neutral & ~self._rests_at_kink(candidate, start)
        regime = jnp.where(multiple == 1, Regime.periodic, Regime.subharmonic)
        ended = _finished(candidate, jnp.where(attracts, regime, Regime.unresolved))

        # A divisor on trial:
        stands_in = (attracts | is_neutral) & (pull <= _ROUNDING_MARGIN)
        replaced = where_lanes(stands_in, ended, _restored(candidate, attractor.state))

        # Any other candidate:
        is_weak = exponent * multiple * self.system.period > -_WEAK_CONTRACTION
        to_newton = candidate._replace(stage=jnp.full_like(candidate.stage, Stage.newton))
        is_the_run = (candidate.run_state == attractor.state).all(0)
        moved = nudged(attractor.state, attractor.scales, self.tolerance, _NUDGE)
        left = candidate._replace(
            run_state=jnp.where(is_the_run & ~is_neutral, moved, candidate.run_state),
            trial=trial._replace(was_nudged=jnp.ones_like(trial.was_nudged)),
        )
        # A long neutral cycle is a torus that came back by chance.
        ends = attracts | (is_neutral & is_the_run & (multiple <= SHORT_RETURN))
        judged = where_lanes(ends, ended, _rejected(left))
        judged = where_lanes(attracts & is_weak & ~trial.is_exact, to_newton, judged)
        return where_lanes(on_trial, replaced, judged)

    def _rests_at_kink(self, candidate: Candidate, start: State) -> Mask:
        """Whether a run never left its start, where the slope is one-sided, as relu's is at 0."""
        attractor, u = candidate.attractor, self.system.input_at(0)
        suspect = (attractor.state == start).all(0) & ~candidate.trial.was_nudged

        def slopes_differ() -> Mask:
            moved = nudged(attractor.state, attractor.scales, self.tolerance, _NUDGE)
            states = jnp.stack([attractor.state, moved])
            push = jax.vmap(self.system.push_vector, (0, None, None))
            here, there = push(states, moved - attractor.state, u)[1]
            return suspect & (peak(here - there) > 0.1 * peak(there))

        return jax.lax.cond(suspect.any(), slopes_differ, lambda: suspect)

    def _rounding(self, size: Lanes, steps: Array) -> Lanes:
        """The tolerance, which over a long cycle must allow for a random walk of roundings."""
        return self.tolerance.at(size) * jnp.maximum(jnp.sqrt(steps.astype(size.dtype)) / 4, 1)

    def _exponent(
        self, attractor: Attractor, trial: Trial, units: State
    ) -> tuple[Lanes, State, Mask]:
        state, n = attractor.state, len(attractor.state)
        kept = None
        if _SHORT_CHAIN < n <= MAX_ANALYSED:
            steps = jnp.maximum(attractor.multiple.max() * self.system.period, 1)
            kept = survey(self.system, state, steps)[1]
        generic = generic_basis(n, 1, 1, state.dtype)[:, 0]
        vector = jnp.where(
            trial.passes == 0, generic if kept is None else generic * kept, trial.vector
        )
        return Monodromy(self.system, state, attractor.multiple, units, kept).leading_exponent(
            vector
        )

    def _lap(self, attractor: Attractor, tried: Array) -> _Lap:
        """Go once round each cycle, or through a stretch of a run that has none."""
        first, multiple, lanes = attractor.state, attractor.multiple, len(attractor.multiple)
        is_counted = (multiple > 0) | (attractor.regime == Regime.diverged)
        periods = jnp.where(is_counted, multiple, self.sample_periods)
        near = wobble_limit(self.tolerance, peak(first))

        def step(state: State, u: Array) -> tuple[State, Array]:
            following, y = self.system.step(state, u)
            rows = [leaf.reshape(-1, lanes).astype(state.dtype) for leaf in jax.tree.leaves(y)]
            return following, jnp.concatenate([state[:0], *rows])

        def visit(carry: tuple, u: Array) -> tuple[tuple, None]:
            _, state, low, high = carry
            following, y = step(state, u)
            return (state, following, jnp.minimum(low, y), jnp.maximum(high, y)), None

        def period(count: Array, old: tuple) -> tuple:
            run, sizes, divisor = old
            run = loops.scan(visit, run, self.system.inputs)[0]
            state, done = run[1], count + 1
            divides = (divisor == 0) & (done > tried) & (done < multiple) & (multiple % done == 0)
            divisor = jnp.where(divides & (peak(state - first) <= near), done, divisor)
            return where_lanes(count < periods, (run, jnp.maximum(sizes, abs(state)), divisor), old)

        outputs = jax.eval_shape(step, first, self.system.input_at(0))[1]
        low = jnp.full(outputs.shape, jnp.inf, first.dtype)
        start = (first, first, low, -low), abs(first), jnp.zeros_like(multiple)
        run, sizes, divisor = jax.lax.fori_loop(jnp.int32(0), periods.max(), period, start)
        before, end, low, high = run
        u = self.system.input_at(-1)
        scales = entry_scales(lambda v: self.system.push_vector(before, v, u)[1], sizes)
        return _Lap((high - low) / 2, scales, peak(end - first), divisor)

    def correct(self, candidate: Candidate) -> Candidate:
        """Newton's method for an orbit of the candidate's periods, from the candidate's state."""
        attractor, trial = candidate.attractor, candidate.trial
        multiple, scales = attractor.multiple, attractor.scales
        size = peak(scales)
        emphasis, units = self.tolerance.emphasis(scales, size), as_units(scales)
        allowed = self._rounding(size, multiple * self.system.period)

        def around(state: State) -> State:
            def period(count: Array, state: State) -> State:
                return jnp.where(count < multiple, self.system.advance(state), state)

            return jax.lax.fori_loop(0, multiple.max(), period, state)

        def newton(carry: tuple) -> tuple:
            count, state, last_length, active, arrived = carry
            defect = around(state) - state
            step = Monodromy(self.system, state, multiple, units).newton_step(defect)
            length = peak(step * emphasis)
            closes = peak(defect * emphasis) <= allowed
            # Within the tolerance, steps go on for as long as they shrink at all.
            done = closes & ((length <= allowed) | (length > 0.8 * last_length))
            goes_on = active & ~done & (closes | (length < _NEWTON_DECAY * last_length))
            state = jnp.where(goes_on, state + step, state)
            return count + 1, state, length, goes_on, arrived | (active & done)

        def unfinished(carry: tuple) -> Array:
            count, _, _, active, _ = carry
            return (count < _MAX_NEWTON_STEPS) & active.any()

        start = 0, attractor.state, jnp.full_like(size, jnp.inf), multiple > 0, multiple < 0
        _, state, _, _, arrived = jax.lax.while_loop(unfinished, newton, start)
        corrected = candidate._replace(
            attractor=attractor._replace(state=state),
            trial=trial._replace(is_exact=arrived, passes=jnp.zeros_like(trial.passes)),
            stage=jnp.full_like(candidate.stage, Stage.measure),
        )
        restored = _restored(candidate, jnp.full_like(state, jnp.nan))
        failed = where_lanes(trial.multiple > 0, restored, _rejected(candidate))
        return where_lanes(arrived, corrected, failed)


def _finished(candidate: Candidate, regime: Array) -> Candidate:
    attractor, has_orbit = candidate.attractor, regime != Regime.unresolved
    attractor = attractor._replace(
        regime=regime.astype(jnp.int8),
        multiple=jnp.where(has_orbit, attractor.multiple, 0),
        residual=jnp.where(has_orbit, attractor.residual, jnp.nan),
    )
    return candidate._replace(attractor=attractor, stage=jnp.zeros_like(candidate.stage))


def _restored(candidate: Candidate, orbit: State) -> Candidate:
    """Give up a divisor, and go back to the cycle that it would have replaced."""
    trial = candidate.trial
    return candidate._replace(
        attractor=candidate.attractor._replace(multiple=trial.multiple, state=trial.state),
        trial=trial.ended()._replace(divisor=trial.divisor, state=orbit),
        stage=jnp.full_like(candidate.stage, Stage.measure),
    )


def _rejected(candidate: Candidate) -> Candidate:
    """Give up a candidate, and go back to the run."""
    attractor = candidate.attractor
    return candidate._replace(
        attractor=attractor._replace(
            multiple=jnp.zeros_like(attractor.multiple), state=candidate.run_state
        ),
        trial=candidate.trial.ended(),
        stage=candidate.run_stage,
    )
