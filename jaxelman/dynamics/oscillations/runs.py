"""Run a network, and record the end of its run finely enough to show a closed curve."""

import abc
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from ...batching.compiling.closures import Closure
from ...batching.hardware.threads import stop_if_cancelled
from ...core.results import Reason
from ..simulate.simulate import simulate
from ..stability.delayed.exponents import detect_chaos
from .collocation import Collocation, Entries
from .equations import DelayEquation, MapEquation
from .exponents import birkhoff_weights, first_vectors, growth_along

GOLDEN = (5**0.5 - 1) / 2
_LENGTHENING = 4

# A discrete network's runs, and the most of one that is recorded, in steps.
_FIRST_STEPS, _LAST_STEPS, _MOST_RECORDED, _STEPS_AT_ONCE = 2**11, 2**17, 2**14, 2**10
# In epsilons: the rounding of a run, and that of one step, which fades with the run's transient.
_STEP_NOISE, _FADING_NOISE = 64, 2
_NEARLY_STILL = 1e-3  # of an entry's size: a greater range is never taken for rounding
_LEAST_CHAOS = 1e-3  # per step: several times the error of an exponent from one record

# A delayed network's runs, in its longest delay or slowest response. The last also spans so many
# of its slowest decay.
_FIRST_RUN, _LAST_RUN, _LAST_RUN_IN_DECAYS = 32, 2048, 256
_FIRST_RUN_IN_PERIODS = 256  # of an input that is quicker than the network
_SAMPLES, _MOST_STEPS = 2048, 1_000_000
_RUN_NOISE = {"float64": 1e-5, "float32": 1e-4}  # ten times `simulate`'s tolerance
# Samples are spaced so that the state moves by this share of its range from one to the next. But
# the record spans enough delays to hold two periods of a slow wave.
_WANTED_JUMP, _LEAST_DELAYS, _MOST_ZOOM = 0.05, 6, 16


class RunStart(NamedTuple):
    """A run starts from `kept` times the user's start, plus `offset`."""

    kept: float
    offset: Entries


class Recording(NamedTuple):
    """Some states of a run.

    Attributes:
        times: In rising order. They are equally spaced, except for a forced delayed network.
        states: At those times.
        noise: An entry that moves by less than this is at rest.
    """

    times: Float[np.ndarray, " samples"]
    states: Float[np.ndarray, "samples n"]
    noise: Entries

    @property
    def range(self) -> Entries:
        return np.ptp(self.states, axis=0)

    @property
    def units(self) -> Entries:
        """Half of each entry's range, but far above its noise."""
        units = self.range / 2 + 100 * self.noise
        return np.where(units > 0, units, 1)

    def part(self, rows: slice | np.ndarray) -> "Recording":
        return Recording(self.times[rows], self.states[rows], self.noise)


class AbstractRuns(abc.ABC):
    """The runs of one member.

    Attributes:
        lengths: Of the runs to try, in rising order.
        least_scale: The size that an entry is taken to have where it rests at zero.
    """

    lengths: list[float]
    least_scale: Entries | float = 1.0

    def __init__(self, collocation: Collocation, start: np.ndarray | Closure):
        self.collocation, self.start = collocation, start
        self.input_period = collocation.input_period

    @abc.abstractmethod
    def ending(self, start: RunStart, length: float) -> Recording | Reason:
        """The end of a run."""

    @abc.abstractmethod
    def beginning(self, start: RunStart) -> Recording | Reason:
        """The beginning of the first run."""

    @abc.abstractmethod
    def is_chaotic(self, start: RunStart, recording: Recording) -> bool:
        """Whether the run that ended so has a positive Lyapunov exponent."""

    def whole_period(self, recording: Recording) -> int | None:
        """After how many steps the run repeats, if it does."""
        return None


def _lengths(first: float, last: float) -> list[float]:
    first = 2 ** math.ceil(math.log2(first))  # so that the times of a record are exact in float32
    count = max(math.ceil(math.log(last / first, _LENGTHENING) - 0.5), 1)
    return [first * _LENGTHENING**k for k in range(count + 1)]


def _steps(equation: MapEquation, state: Array, times: Array) -> tuple[Array, Array]:
    return jax.lax.scan(lambda state, t: (equation.respond(state, t).values, state), state, times)


class MapRuns(AbstractRuns):
    """Those of a discrete network."""

    def __init__(self, collocation: Collocation, start: np.ndarray):
        super().__init__(collocation, start)
        first = min(max(_FIRST_STEPS, 4 * self.input_period), _LAST_STEPS)
        self.lengths = _lengths(first, _LAST_STEPS)

    def ending(self, start: RunStart, length: float) -> Recording | Reason:
        recorded = min(length / 2, max(_MOST_RECORDED, 2 * self.input_period))
        return self._record(start, int(length - recorded), int(length))

    def beginning(self, start: RunStart) -> Recording | Reason:
        return self._record(start, 0, int(self.lengths[0]) // 2, keeps_finite_part=True)

    def _input_times(self, steps: np.ndarray) -> np.ndarray:
        """Within one period, where float32 still holds them well."""
        return (steps % (self.input_period or 1)).astype(self.collocation.dtype)

    def _record(
        self, start: RunStart, first: int, last: int, keeps_finite_part: bool = False
    ) -> Recording | Reason:
        state = (start.kept * self.start + start.offset).astype(self.collocation.dtype)  # pyright: ignore
        first, parts, greatest = first - first % _STEPS_AT_ONCE, [], np.zeros(0)
        for step in range(0, last, _STEPS_AT_ONCE):
            stop_if_cancelled()
            times = self._input_times(step + np.arange(_STEPS_AT_ONCE))
            state, states = map(np.asarray, self.collocation.call(_steps, state, times))
            if not np.isfinite(state).all() and not keeps_finite_part:
                return Reason.diverged
            greatest = greatest if step else abs(states[:2]).max(0)
            parts += [states] * (step >= first)
        states = np.concatenate(parts, dtype=float)
        states = states[: np.cumprod(np.isfinite(states).all(1)).sum()]
        if not len(states):
            return Reason.diverged
        times = first + np.arange(len(states), dtype=float)
        return Recording(times, states, self._noise(times, states, greatest))

    def _noise(self, times: np.ndarray, states: np.ndarray, beginning: Entries) -> Entries:
        """The rounding that a run keeps alive, from the sizes of the terms of its last step."""
        epsilon, end = self.collocation.epsilon, abs(states[-1])
        jacobian = self.collocation.linearise(states[-1:], self._input_times(times[-1:]))[1][0]
        jacobian = np.where(np.isfinite(jacobian), jacobian, 0)
        # An entry that fades to zero is at rest once it is far below where it began.
        size = end + abs(jacobian) @ end + epsilon**0.5 * beginning
        roundings = _STEP_NOISE
        if not self.input_period and (np.ptp(states, axis=0) <= _NEARLY_STILL * size).all():
            # Near a fixed point, the more slowly the roundings fade, the more they add up.
            margin = 1 - abs(np.linalg.eigvals(jacobian)).max()
            roundings += _FADING_NOISE / margin if margin > 0 else 0
        share = min(roundings * epsilon, _NEARLY_STILL)
        return share * size + np.finfo(self.collocation.dtype).tiny ** 0.5

    def whole_period(self, recording: Recording) -> int | None:
        states = recording.states[::-1]
        noise = recording.noise + _STEP_NOISE * self.collocation.epsilon * recording.range
        returns = np.flatnonzero((abs(states - states[0]) <= noise).all(1))
        # A run on a curve may come that close once, but not time after time.
        lag = int(returns[1]) if len(returns) > 1 else len(states)
        repeats = 4 * lag <= len(states) and np.isin(np.arange(0, len(states), lag), returns).all()
        return lag if repeats else None

    def is_chaotic(self, start: RunStart, recording: Recording) -> bool:
        times, states, _ = recording
        path = states, self._input_times(times), np.zeros((*states.shape, 0))
        vectors = first_vectors(self.collocation.size, 1)
        growth = growth_along(self.collocation, vectors, recording.units, *path)[1]
        return bool(birkhoff_weights(len(growth)) @ growth[:, 0] > _LEAST_CHAOS)


def _history(own: Array | Closure, start: RunStart) -> Array | Callable[[Array], Array]:
    if isinstance(own, Closure):
        return lambda t: start.kept * own(t) + start.offset
    return start.kept * own + start.offset


def _simulate(
    equation: DelayEquation, own: Array | Closure, start: RunStart, ts: Array, atol: Array
) -> tuple[Array, Array]:
    network, history = equation.traced.network, _history(own, start)
    run = simulate(network, history, ts, atol=atol, inputs=equation.inputs, max_steps=_MOST_STEPS)
    return run.ys, run.result.code


def _is_chaotic(equation: DelayEquation, own: Array | Closure, start: RunStart) -> Array:
    return detect_chaos(equation.traced.network, _history(own, start), equation.inputs).is_chaotic


class DelayRuns(AbstractRuns):
    """Those of a delayed network. Each record is spaced by what the one before showed."""

    def __init__(self, collocation: Collocation, start: np.ndarray | Closure):
        super().__init__(collocation, start)
        weights, delays, decay = collocation.coupling
        received = abs(weights).sum((0, 2))
        rates = np.maximum(decay, received)
        self.longest_delay = delays[weights != 0].max(initial=0)
        slowest = 1 / rates[rates > 0].min(initial=np.inf)
        scale = max(self.longest_delay, slowest, self.input_period / 4) or 1
        slowest_decay = 1 / decay[decay > 0].min(initial=np.inf)
        last = max(_LAST_RUN * scale, _LAST_RUN_IN_DECAYS * slowest_decay)
        # A quick input makes each unit of time dear, so then begin with less.
        first = np.clip(
            _FIRST_RUN_IN_PERIODS * self.input_period or np.inf, 4 * scale, _FIRST_RUN * scale
        )
        self.lengths, self.span = _lengths(first, last), math.inf
        # A neuron near zero has the scale 1, or the reach of its links if that is less.
        reach = received / decay
        self.least_scale = np.where((0 < reach) & (reach < 1), reach, 1)

    def ending(self, start: RunStart, length: float) -> Recording | Reason:
        span = min(self.span, length / 2)
        recording = self._record(start, length - span, span)
        if isinstance(recording, Recording) and not self.input_period:
            jump = abs(np.diff(recording.states, axis=0) / (2 * recording.units)).max()
            wanted = span * np.clip(_WANTED_JUMP / jump, 1 / _MOST_ZOOM, _MOST_ZOOM)
            self.span = 2 ** math.ceil(math.log2(max(wanted, _LEAST_DELAYS * self.longest_delay)))
        return recording

    def beginning(self, start: RunStart) -> Recording | Reason:
        return self._record(start, 0, self.lengths[0] / 2)

    def _record(self, start: RunStart, first: float, span: float) -> Recording | Reason:
        stop_if_cancelled()
        dtype, places = self.collocation.dtype, np.arange(1.0, _SAMPLES + 1)
        if self.input_period:  # uneven times cannot fall in step with the input
            places -= places * places * GOLDEN % 1
        ts = (first + span * places / _SAMPLES).astype(dtype)
        atol = np.asarray(_RUN_NOISE[dtype.name] / 100 * np.min(self.least_scale), dtype)
        start = self._in_own_dtype(start)
        states, code = self.collocation.call(_simulate, self.start, start, ts, atol)
        if int(code):
            return Reason(int(code))
        states = np.asarray(states, float)
        noise = _RUN_NOISE[dtype.name] * (abs(states[-1]) + self.least_scale)
        return Recording(ts.astype(float), states, noise)

    def is_chaotic(self, start: RunStart, recording: Recording) -> bool:
        return bool(self.collocation.call(_is_chaotic, self.start, self._in_own_dtype(start)))

    def _in_own_dtype(self, start: RunStart) -> RunStart:
        return jax.tree.map(lambda part: np.asarray(part, self.collocation.dtype), start)


def runs_of(collocation: Collocation, start: np.ndarray | Closure) -> AbstractRuns:
    """Those from a state, or from a history."""
    if isinstance(start, np.ndarray) and collocation.coupling is None:
        return MapRuns(collocation, start)
    return DelayRuns(collocation, start)
