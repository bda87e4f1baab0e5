"""Whether a delayed network that keeps swinging is chaotic, and if not, its frequency.

The end of its run is recorded at equal steps, and its period is the least lag after which the
record repeats. That counts once a run of twice the length gives the same. Only runs that do not
repeat get the far dearer test for a positive Lyapunov exponent.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ...batching.hardware.devices import Indices
from ..oscillations.drafts import Signal, returns, signal_of, strongest_frequency
from ..oscillations.runs import GOLDEN, Recording

# A record has as many times as the runs that found the swings, and so needs no new program. A
# sharp or fast wave gets more of them.
TIMES, _REFINEMENT = 768, 8
_SAMPLES_A_SCALE = 64
_PROBES = 64  # of those times lie between the others, and show what equal steps would miss
# In swings: the second difference of a sine with 36 samples a period, and how far a probe lies
# from the line between its neighbours with 19.
_COARSE, _ALIASED = 0.03, 0.01
# A record repeats if it differs by less than this share of its swing, and that of its second
# difference, which bounds the error of interpolation.
_MISFIT, _MISFIT_OF_BEND = 1e-3, 0.2
_AGREEMENT = 2e-5  # between the frequencies of two runs
# A shorter lag at which a record nearly repeats must keep this share of its misfit from run to run.
# Otherwise the run is closing in on a shorter cycle from alternate sides.
_NEARLY, _KEPT = 0.3, 0.7
_RUNS_BEFORE_TEST = 3
# A record grows to about this many turns. In a longer one, any two rhythms nearly repeat.
_MOST_TURNS = 48


class _Reading(NamedTuple):
    """What one record shows. The frequency is NaN if it does not repeat."""

    frequency: float = math.nan
    near_miss: float = math.inf  # the least misfit at a shorter lag

    @classmethod
    def of(cls, signal: Signal, spacing: float, allowed: float) -> Self:
        frequencies, misfits = np.reshape([*returns(signal, spacing)], (-1, 2)).T
        if not (repeats := misfits < allowed).any():
            return cls()
        first = repeats.argmax()
        # Each further return counts more periods, and so gives more digits.
        frequency = frequencies[first]
        for later in frequencies[repeats][1:]:
            periods = frequency / later
            if abs(periods - round(periods)) < 1 / 16:
                frequency = round(periods) * later
        return cls(frequency, misfits[:first].min(initial=math.inf))

    def confirms(self, earlier: "_Reading", agreement: float) -> bool:
        persists = self.near_miss > min(_NEARLY, _KEPT * earlier.near_miss)
        return persists and abs(self.frequency / earlier.frequency - 1) < agreement


class Swing:
    """What is known of one member's swing, and which record it needs next.

    Attributes:
        frequency: The best estimate so far: of the record's period, or else of its strongest line.
    """

    def __init__(self, scale: float, length: float, last: float, noise: Float[np.ndarray, " n"]):
        """For a run that was found to swing after `length`, and that may go on until `last`."""
        self.noise, self.last, self.was_tested = noise, max(length, last), False
        self.length, self.count, self.runs = min(length, self.last / 2), TIMES, 0
        self.spacing = 2.0 ** math.ceil(math.log2(scale / _SAMPLES_A_SCALE))
        while not self._fits(self.spacing):
            self.spacing /= 2
        self.widest, self.reading = math.inf, _Reading()
        self.frequency, self.is_periodic, self.is_over = math.nan, False, False

    @property
    def plan(self) -> tuple[float, float, int]:
        """The length, the spacing and the number of times of the next record."""
        return self.length, self.spacing, self.count

    @np.errstate(all="ignore")  # a flat stretch has no parabola, and is no return
    def update(self, times: np.ndarray, is_probe: np.ndarray, states: np.ndarray) -> None:
        """Take in that record."""
        if not np.isfinite(states).all():
            self.is_over = True
            return
        whole = signal_of(Recording(times, states.astype(float), self.noise))
        signal, probes = whole[~is_probe], np.flatnonzero(is_probe)
        before, after = whole[probes - 1], whole[probes + 1]
        shares = (times[probes] - times[probes - 1])[:, None] / self.spacing
        gaps = np.linalg.norm(whole[probes] - before - shares * (after - before), axis=1)
        bends = np.linalg.norm(np.diff(signal, 2, axis=0), axis=1)
        bend, is_aliased = math.sqrt(np.square(bends).mean()), np.median(gaps) > _ALIASED

        is_rough = is_aliased or (bend > _COARSE and self.count == TIMES)
        # Up to this length, a finer record's times and those of its probes are exact.
        longest = 2 * self.spacing / _REFINEMENT / (8 * float(np.finfo(states.dtype).eps))
        if is_rough and self.length <= longest:
            self.count, self.spacing = _REFINEMENT * TIMES, self.spacing / _REFINEMENT
            self.last = min(self.last, longest)
            self.widest = self.spacing if is_aliased else self.widest
            return
        if not is_aliased:
            reading = _Reading.of(signal, self.spacing, _MISFIT + _MISFIT_OF_BEND * bend)
            # An edge between two samples is placed only to a fraction of their spacing.
            agreement = _AGREEMENT + bends.max() / len(signal)
            self.is_periodic, self.reading = reading.confirms(self.reading, agreement), reading
            self.frequency = reading.frequency
            if math.isnan(reading.frequency):
                self.frequency = strongest_frequency(signal) / self.spacing
        self.runs, self.is_over = self.runs + 1, self.is_periodic or self.length >= self.last
        self.length = min(2 * self.length, self.last)
        wider = 2 * self.spacing
        is_short = self.frequency * self.count * self.spacing < 2 * np.pi * _MOST_TURNS
        may_widen = is_short and wider <= self.widest and self._fits(wider)
        if may_widen and math.isnan(self.reading.frequency):
            self.spacing = wider  # the period may be longer than the record

    def shows_chaos(self, test: Callable[[float], bool]) -> bool:
        """Apply a test over some least duration, if one is due."""
        never_repeats = self.runs >= _RUNS_BEFORE_TEST and math.isnan(self.reading.frequency)
        if self.is_periodic or not (self.is_over or (never_repeats and not self.was_tested)):
            return False
        was_tested, self.was_tested = self.was_tested, True
        # Weak chaos shows only in a test that is as long as the last run.
        return (not was_tested and test(0)) or (self.is_over and test(self.length))

    def _fits(self, spacing: float) -> bool:
        return self.count * spacing <= self.length / 2


def follow_swings(
    swings: dict[int, Swing],
    record: Callable[[Indices, np.ndarray], np.ndarray],
    is_chaotic: Callable[[int, float], bool],
) -> Iterator[tuple[Indices, np.ndarray, np.ndarray]]:
    """Yield some members at a time, with whether they are chaotic, and their frequencies.

    Args:
        swings: By member.
        record: Runs as many of some members as it likes, from the first, and gives their states at
            some times.
        is_chaotic: Tests one member, over at least some duration.
    """
    waiting = dict(swings)
    while waiting:
        plan = min(swing.plan for swing in waiting.values())
        group = [member for member, swing in waiting.items() if swing.plan == plan]
        times, is_probe = _times(*plan)
        finished = {}
        for member, states in zip(group, record(np.array(group), times), strict=False):
            swing = waiting[member]
            swing.update(times, is_probe, states)
            if swing.shows_chaos(functools.partial(is_chaotic, member)):
                finished[member] = True, math.nan
            elif swing.is_over:
                finished[member] = False, swing.frequency
        for member in finished:
            del waiting[member]
        if finished:
            chaotic, frequencies = map(np.array, zip(*finished.values(), strict=True))
            yield np.array([*finished]), chaotic, frequencies


def _times(length: float, spacing: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The times of a record in rising order, and which of them are probes."""
    equal = np.arange(count - _PROBES)
    # Eighths of the spacing are exact in float32, and no fast wave falls in step with all of them.
    eighths = 1 + np.floor(7 * (np.arange(_PROBES) * GOLDEN % 1))
    probes = equal[:: len(equal) // _PROBES] + eighths / 8
    places = np.sort(np.concatenate([equal, probes]))
    return spacing * (length // spacing - len(equal) + 1 + places), places % 1 > 0
