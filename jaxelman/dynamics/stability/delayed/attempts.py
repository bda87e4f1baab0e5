"""Average the growth of a delayed network's tangents, at a step that resolves them.

This is the QR method of `../averaging.py`, with the same faded mean. A run is checked whenever its
length has doubled, and starts again with a shorter step if it is too rough.

A very short delay or a fast decay gives exponents far below the leading ones. Resolving them for
the whole duration would be dear, and needless, as they converge as fast as they decay. So they come
from further, short runs with ever shorter steps, each from where the last one ended.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ....batching.tiles import where_lanes
from ....core.results import Reason
from ...simulate.arguments import MOST_STEPS
from ..averaging import faded
from . import resolution, tangents
from .adams import ORDER, Adams, AdamsState, Buffer, DelayedSystem, StepStatistics, Vector

# A default duration is cut to this many steps, but not to under so many time scales.
_USUAL_STEPS, _LEAST_SCALES = 2**22, 16
_TRANSIENT_DELAYS = 32  # the least default transient: a history takes many delays to be forgotten
_SHORT_RUN, _FAIR_WINDOW = 2**16, 2**13  # steps
_FIRST_CHECK, _FIRST_CHECK_DELAYS = 512, 4  # in steps and in longest delays, at least
_LEAST_INTERVALS = 256  # between orthonormalisations, so that the mean can fade
# The tangents' lengths may part by the exponential of this in an interval, of at least these steps.
_SPREAD, _LEAST_INTERVAL = 4, 4
# A tangent this rough, or that shrinks by the exponential of this in a step, is the method's own.
_SPURIOUS_ROUGHNESS, _SPURIOUS_DECAY = 0.3, 0.5
_MOST_REFINEMENT = 4096  # of the first step
# An unstable method overflows within this many steps. Later, a second overflow is the network's.
_UNSTABLE_STEPS = 4096
# A run is chaotic if a tangent grows by the exponential of this, on average and at the end alike.
_CHAOTIC_GROWTH = 10
_STEADY_SLOPE = 1e-3  # slopes that change by less, relative to their size, are an equilibrium's


class RunLengths(NamedTuple):
    """In units of time. NaN stands for the default."""

    duration: Float[Array, "..."]
    transient: Float[Array, "..."]


class DelayedSpectrum(NamedTuple):
    """What is known of a member. Exponents that are still to be found are NaN."""

    exponents: Float[Array, "*batch count"]
    is_chaotic: Bool[Array, "*batch"]
    code: Int[Array, "*batch"]


class Attempt(NamedTuple):
    """How a member is run this time."""

    step: Float[Array, ""]
    least_step: Float[Array, ""]
    restart: Vector  # the constant history of a short run, or else NaN
    has_overflowed: Bool[Array, ""]
    found: DelayedSpectrum

    @classmethod
    def blank(cls, size: int, count: int, dtype: jnp.dtype) -> Self:
        one, no = jnp.ones((), dtype), jnp.bool(False)
        found = DelayedSpectrum(jnp.full(count, jnp.nan, dtype), no, jnp.int32(Reason.success))
        return cls(one, one, jnp.full((size, 1), jnp.nan, dtype), no, found)

    @property
    def is_short(self) -> Bool[Array, ""]:
        return ~jnp.isnan(self.restart[0, 0])


class TangentWindow(NamedTuple):
    """What has been seen since the last check."""

    steps: Int[Array, ""]
    seen: StepStatistics
    # The squared roughness and size of the tangents just after they were orthonormalised. Later in
    # an interval the leading one swamps the others.
    samples: Float[Array, "2 count"]
    growth: Float[Array, " count"]

    @classmethod
    def empty(cls, like: Float[Array, "n columns"]) -> Self:
        zeros = jnp.zeros_like(like[0, 1:])
        return cls(jnp.int32(0), StepStatistics.empty(like), jnp.stack([zeros, zeros]), zeros)


class TangentRun(NamedTuple):
    """An attempt between two intervals."""

    state: AdamsState
    done: Int[Array, ""]  # steps
    interval: Int[Array, ""]
    swings: Vector  # the widest range of each neuron so far
    units: Float[Array, "n 2"]
    totals: Float[Array, " columns"]  # the weights of the mean, and then the weighted logarithms
    lost: Float[Array, " columns"]  # what rounding has dropped from `totals`
    window: TangentWindow

    @classmethod
    def at(cls, state: AdamsState) -> Self:
        x, counts = state.x, (jnp.int32(0), jnp.int32(_LEAST_INTERVAL))
        zeros, units = jnp.zeros_like(x[0]), jnp.ones((len(x), 2), x.dtype)
        return cls(
            state, *counts, jnp.zeros_like(x[:, :1]), units, zeros, zeros, TangentWindow.empty(x)
        )

    @classmethod
    def blank(cls, capacity: int, size: int, count: int, dtype: jnp.dtype) -> Self:
        buffer, x = (jnp.zeros((rows * size, count + 1), dtype) for rows in (capacity, 1))
        return cls.at(AdamsState(buffer, x, x, jnp.stack([x] * ORDER)))

    @property
    def is_finite(self) -> Bool[Array, ""]:
        sums = self.state.x, self.window.seen.size, self.window.growth
        return jnp.isfinite(sum(each.sum() for each in sums))


def first_attempt(system: DelayedSystem, lengths: RunLengths, count: int, scales: int) -> Attempt:
    """For a member whose default duration is so many of its time scales."""
    duration = jnp.nan_to_num(lengths.duration, nan=scales * resolution.time_scale(system))
    step = resolution.first_step(system, count, duration)
    step = jnp.minimum(step, duration / _FIRST_CHECK)
    blank = Attempt.blank(len(system.start), count, step.dtype)
    return blank._replace(step=step, least_step=step / _MOST_REFINEMENT)


class DelayedAverager(NamedTuple):
    """Carries out one attempt. Its lengths are in steps."""

    adams: Adams
    attempt: Attempt
    transient: Int[Array, ""]
    total: Int[Array, ""]
    room: Int[Array, ""]  # the rows of the buffer that an interval may fill
    code: Int[Array, ""]  # success, or why it cannot be run

    @classmethod
    def of(
        cls,
        system: DelayedSystem,
        lengths: RunLengths,
        attempt: Attempt,
        scales: int,
        capacity: int,
    ) -> Self:
        adams, step = Adams.of(system, attempt.step), attempt.step
        scale = resolution.time_scale(system)
        usual = jnp.clip(_USUAL_STEPS * step, _LEAST_SCALES * scale, scales * scale)
        duration = jnp.where(jnp.isnan(lengths.duration), usual, lengths.duration)
        usual = jnp.maximum(duration / 4, _TRANSIENT_DELAYS * system.longest_delay)
        transient = jnp.where(jnp.isnan(lengths.transient), usual, lengths.transient)
        short = jnp.maximum(_SHORT_RUN, _TRANSIENT_DELAYS * system.longest_delay / step)
        transient = jnp.where(attempt.is_short, short, jnp.ceil(transient / step))
        total = transient + jnp.where(attempt.is_short, short, jnp.ceil(duration / step))
        room = capacity - tangents.CHUNK - adams.rows
        code = jnp.select(
            [
                (system.code != Reason.success) | ~((duration > 0) & (transient >= 0)),
                room < capacity // 8,
                ~(total <= MOST_STEPS),
            ],
            [Reason.invalid, Reason.capacity_exceeded, Reason.max_steps_reached],
            Reason.success,
        ).astype(jnp.int32)
        transient, total = jnp.where(code == 0, jnp.stack([transient, total]), 0).astype(jnp.int32)
        return cls(adams, attempt, transient, total, room, code)

    def begun(self, run: TangentRun, is_new: Bool[Array, ""]) -> TangentRun:
        """A new run in the same buffer if `is_new`, and otherwise the same run."""
        rows = jnp.where(is_new & (self.code == Reason.success), self.adams.rows, 0)
        state = tangents.begin(self.adams, run.state.buffer, self.attempt.restart, rows)
        new, old = (_with_buffer(each, None) for each in (TangentRun.at(state), run))
        return _with_buffer(where_lanes(is_new, new, old), state.buffer)

    def next_check(self, run: TangentRun) -> Int[Array, ""]:
        """The steps after which the present window ends. The last is the run's second half."""
        ends = self.total >> jnp.arange(31, dtype=jnp.int32)
        is_ahead = (ends > run.done - run.window.steps) & (ends >= self._first_check)
        return jnp.where(is_ahead, ends, self.total).min()

    @property
    def _first_check(self) -> Int[Array, ""]:
        return jnp.maximum(_FIRST_CHECK, _FIRST_CHECK_DELAYS * self.adams.rows)

    def after_interval(self, run: TangentRun, until: Array) -> TangentRun:
        """Take some steps, and orthonormalise the tangents."""
        adams, window, dtype = self.adams, run.window, run.totals.dtype
        longest = jnp.minimum(self.room - 1, (self.total - self.transient) // _LEAST_INTERVALS + 1)
        steps = jnp.minimum(jnp.minimum(run.interval, longest), until - run.done)
        state, seen = adams.advance(run.state, run.done, steps)
        seen = StepStatistics(
            window.seen.roughness + seen.roughness,
            window.seen.size + seen.size,
            jnp.minimum(window.seen.low, seen.low),
            jnp.maximum(window.seen.high, seen.high),
        )
        swings = jnp.maximum(run.swings, (seen.high - seen.low)[:, :1])
        # Units that changed during the mean would pass for growth.
        units = jnp.where(run.done < self.transient, _units(swings, seen, run.units), run.units)
        state, logs = tangents.orthonormalised(adams, state, steps, units)

        middle = (run.done - self.transient).astype(dtype) + steps.astype(dtype) / 2
        weight = faded(middle, (self.total - self.transient).astype(dtype))
        part = weight * jnp.concatenate([steps[None].astype(dtype), logs]) - run.lost
        totals = run.totals + part

        sample = jnp.stack([adams.roughness(state.received), state.x]) / units[:, :1]
        samples = window.samples + jnp.square(sample[..., 1:]).sum(1)
        spread = jnp.maximum(logs.max(), 0) - jnp.minimum(logs.min(), 0)
        interval = jnp.fmin(
            _SPREAD * steps.astype(dtype) / spread, 2 * jnp.minimum(run.interval, longest)
        )
        return TangentRun(
            state,
            run.done + steps,
            jnp.maximum(interval.astype(jnp.int32), _LEAST_INTERVAL),
            swings,
            units,
            totals,
            (totals - run.totals) - part,  # Kahan's compensated summation
            TangentWindow(window.steps + steps, seen, samples, window.growth + logs),
        )

    def judged(self, run: TangentRun) -> tuple[Attempt, Bool[Array, ""]]:
        """At the end of a window: the attempt to go on with, and whether it is a new one.

        The member is finished once that has a failure's code, or all its exponents.
        """
        attempt, found, step = self.attempt, self.attempt.found, self.attempt.step
        wanted, is_resolved = self._wanted_step(run)
        is_over = run.done == self.total
        # The first window shows mostly the history, and the tangents that we made up.
        counts = is_over | (run.done > run.window.steps)
        wanted = jnp.where(run.is_finite, jnp.where(counts, wanted, step), step / 4)
        is_retried, is_hopeless = wanted < step, wanted < attempt.least_step
        overflowed_again = attempt.has_overflowed & (run.done > _UNSTABLE_STEPS)
        code = jnp.select(
            [self.code != 0, ~run.is_finite & (overflowed_again | is_hopeless), is_hopeless],
            [self.code, Reason.diverged, Reason.tolerance_not_met],
            Reason.success,
        ).astype(jnp.int32)
        retry = attempt._replace(
            step=wanted,
            has_overflowed=attempt.has_overflowed | ~run.is_finite,
            found=found._replace(code=code),
        )

        means = run.totals[1:] / (run.totals[0] * step)
        exponents = jnp.where(jnp.isnan(found.exponents) & is_resolved, means, found.exponents)
        is_chaotic = jnp.where(attempt.is_short, found.is_chaotic, self._is_chaotic(run, means[0]))
        is_finest = step <= resolution.finest_step(self.adams.system, len(means))
        exponents = jnp.where(jnp.isnan(exponents) & is_finest, -jnp.inf, exponents)
        shorter = Attempt(
            step / 4,
            step / _MOST_REFINEMENT,
            run.state.x[:, :1],
            jnp.bool(False),
            DelayedSpectrum(exponents, is_chaotic, code),
        )
        following = where_lanes(is_over & ~is_retried & (code == 0), shorter, retry)
        # A short run that cannot be made leaves its exponents too far down to resolve.
        is_beyond = attempt.is_short & ((code != 0) | (self.total > 2 * _USUAL_STEPS))
        rest = found._replace(
            exponents=jnp.where(jnp.isnan(found.exponents), -jnp.inf, found.exponents)
        )
        found = where_lanes(is_beyond, rest, following.found)
        return following._replace(found=found), is_over | is_retried

    def _wanted_step(self, run: TangentRun) -> tuple[Float[Array, ""], Bool[Array, " count"]]:
        """The step that the last window calls for, and which tangents are the network's own."""
        adams, window, seen = self.adams, run.window, run.window.seen
        squares = (jnp.stack(seen[:2])[..., 1:] / jnp.square(run.units[:, :1])).sum(1)
        roughness = jnp.sqrt(jnp.fmax(*(a / b for a, b in (squares, window.samples))))
        decays_at_once = window.growth < -_SPURIOUS_DECAY * window.steps
        is_spurious = ~(roughness < _SPURIOUS_ROUGHNESS) | decays_at_once
        is_resolved = jnp.cumsum(is_spurious) == 0
        worst = jnp.maximum(
            resolution.state_roughness(adams, seen, window.steps, run.done),
            jnp.where(is_resolved, roughness, 0).max(),
        )
        worst = jnp.where(is_resolved[0] & ~resolution.misses_a_jump(seen), worst, jnp.inf)
        # Roughness falls with the fifth power of the step, and more slowly at a kink.
        factor = jnp.clip((resolution.TOLERANCE / 2 / worst) ** 0.25, 0.25, 0.7)
        # A short window may have met only the roughest part of the run. A later one will tell.
        slack = jnp.where(run.done < self.total, jnp.sqrt(_FAIR_WINDOW / window.steps), 0)
        step = jnp.where(
            worst > (1 + slack) * resolution.TOLERANCE, factor * adams.step, adams.step
        )
        slope = jnp.maximum(seen.high, -seen.low)[:, 2:]
        slope = jnp.where(jnp.isfinite(slope), slope, 0)
        return resolution.within_loop_gain(adams.system, slope, step), is_resolved

    def _is_chaotic(self, run: TangentRun, exponent: Array) -> Bool[Array, ""]:
        """An unstable equilibrium has a positive exponent too, but its slopes are constant."""
        window = run.window
        low, high = window.seen.low[:, 2], window.seen.high[:, 2]
        varies = (high - low > _STEADY_SLOPE * jnp.maximum(high, -low)).any()
        growth = exponent * self.adams.step * window.steps
        return varies & (jnp.minimum(growth, window.growth[0]) > _CHAOTIC_GROWTH)


def _units(swings: Vector, seen: StepStatistics, old: Array) -> Float[Array, "n 2"]:
    """Of x and f(x) in the tangents' inner product, so that no neuron's units make it dominate."""
    eps = jnp.finfo(swings.dtype).eps
    of_x = jnp.where(swings > 0, jnp.maximum(swings / swings.max(), eps**2), 1)
    slope = jnp.maximum(seen.high, -seen.low)[:, 2:]
    return jnp.concatenate([of_x, jnp.where(slope > eps**2, of_x * slope, old[:, 1:])], 1)


def _with_buffer(run: TangentRun, buffer: Buffer | None) -> TangentRun:
    return run._replace(state=run.state._replace(buffer=buffer))
