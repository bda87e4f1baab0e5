"""Find the oscillation that a run reaches, or say what the run does instead.

The run is made longer and longer. Each time, Newton's method starts from the curves that its end
suggests. A solution counts only if it is stable, and the run is on it or is closing in on it. A run
that rests, or that a symmetry holds on an unstable curve, is perturbed once.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ...batching.compiling.closures import Closure
from ...batching.host import report_progress
from ...core.results import Reason
from .curve import Curve, usable_harmonics
from .drafts import distance, drafts
from .runs import GOLDEN, Recording, RunStart, runs_of
from .search import DRAFT_ACCURACY, CurveSearch, Solution

# The worst misfit of a draft, as a share of its swing: from the end of a run, and from the
# beginning of one that may soon leave an unstable curve.
_WORST_AT_END, _WORST_AT_BEGINNING = 0.05, 0.3
_MOST_DRAFTS, _FEWEST_SAMPLES = 3, 8
# Within the first distance a run is on a curve. Within the second it closes in, if its distance
# falls to the third's share of what it was.
_ON_CURVE, _NEAR_CURVE, _CLOSING_IN = 2e-3, 0.2, 0.7
# A perturbation is this share of each entry's size, and at least so many times its noise.
_PERTURBATION, _LEAST_PERTURBATION = 1e-3, 30
# Just past a Hopf point a swing grows too slowly to wait for. Newton's method finds the cycle only
# from outside, so it starts from these multiples of the swing.
_ENLARGEMENTS = 4, 16, 64, 256
# A smooth curve that is close to a resonance needs so many, though its run shows few phases.
_HARMONICS_UNSEEN = 120
_NEUTRAL = 4  # epsilons: an exponent so near zero may have either sign


def near_state(search: CurveSearch, state: np.ndarray | Closure) -> Solution | Reason:
    """A run from near an unstable curve follows it for a while, so try ever longer beginnings."""
    recording = runs_of(search.collocation, state).beginning(RunStart(1, np.zeros(search.size)))
    if isinstance(recording, Reason):
        return recording
    times, period, found = recording.times, search.input_period, Reason.no_oscillation
    if len(times) < _FEWEST_SAMPLES:
        return Reason.diverged
    span = max(period or np.ptp(times) / 64, times[_FEWEST_SAMPLES - 1] - times[0])
    while span < 2 * np.ptp(times):
        part = recording.part(times <= times[0] + span)
        worst = math.inf if period else _WORST_AT_BEGINNING
        for draft in islice(drafts(part, search.is_discrete, period, worst), 1):
            found = _as_fine_as(part, draft, search).near(draft, DRAFT_ACCURACY)
            if isinstance(found, Solution):
                return found
        span *= 2
    return found


def _as_fine_as(recording: Recording, draft: Curve, search: CurveSearch) -> CurveSearch:
    """The search, held to the harmonics that the phases of a discrete network's record can show.

    A run that is about to lock visits few phases. Its draft has steps, which no resolution mends.
    """
    if not search.is_discrete or search.input_period:
        return search
    turns = np.sort(recording.times / draft.period % 1)
    widest_gap = np.diff(turns, append=turns[0] + 1).max()
    shown = usable_harmonics(max(1 / widest_gap, _HARMONICS_UNSEEN))
    limits = search.limits._replace(most_harmonics=min(shown, search.limits.most_harmonics))
    return CurveSearch(search.collocation, limits, search.count)


class Pursuit:
    """The runs from one start, and what they have shown so far."""

    def __init__(self, search: CurveSearch, state: np.ndarray | Closure):
        self.search, self.runs = search, runs_of(search.collocation, state)
        self.start, self.is_perturbed = RunStart(1, np.zeros(search.size)), False
        self.rest = None  # where the unperturbed run came to rest
        # Unequal entries take a symmetric network off its diagonal.
        self.pattern = 1 - np.arange(search.size) * GOLDEN % 1 / 2

    def follow(self) -> Solution | Reason:
        lengths, earlier = list(self.runs.lengths), None
        while True:
            report_progress(f"running to {lengths[0]:g}")
            start, is_last = self.start, len(lengths) == 1
            recording = self.runs.ending(start, lengths[0])
            if isinstance(recording, Reason):
                return recording
            if (found := self._judge(recording, is_last)) is not None:
                return found
            if self.start is not start:
                continue  # the perturbed run gets the same length
            if is_last:
                return self._judge_unsettled(recording, earlier or recording)
            lengths, earlier = lengths[1:], recording

    def _judge(self, recording: Recording, is_last: bool) -> Solution | Reason | None:
        """What the run does, or None if that takes another run."""
        is_forced = bool(self.search.input_period)
        if not is_forced and (recording.range <= recording.noise).all():
            return self._judge_rest(recording, is_last)
        is_locked = self.runs.whole_period(recording) is not None
        # Under an input of whole period, a run on a curve repeats too.
        found = self._closed_in_on(recording, is_last) if is_forced or not is_locked else None
        return Reason.locked if is_locked and not isinstance(found, Solution) else found

    def _judge_rest(self, recording: Recording, is_last: bool) -> Reason | None:
        end, noise = recording.states[-1], recording.noise
        if not self.is_perturbed:
            size = np.where(abs(end) > noise / _PERTURBATION, abs(end), self.runs.least_scale)
            change = self.pattern * np.maximum(_PERTURBATION * size, _LEAST_PERTURBATION * noise)
            self.start, self.is_perturbed, self.rest = RunStart(0, end + change), True, end
            return None
        if self.rest is None or is_last:
            return Reason.at_rest
        # A run that has hardly moved may still be about to leave.
        gone = (abs(end - self.rest) / (self.start.offset - self.rest)).max()
        return None if 1 / 4 < gone < 4 else Reason.at_rest

    def _drafts(self, recording: Recording) -> Iterator[Curve]:
        found = drafts(recording, self.search.is_discrete, self.search.input_period, _WORST_AT_END)
        return islice(found, _MOST_DRAFTS)

    def _closed_in_on(self, recording: Recording, is_last: bool) -> Solution | Reason | None:
        is_on_unstable = False
        for draft in self._drafts(recording):
            search = _as_fine_as(recording, draft, self.search)
            solved = search.solve(draft, DRAFT_ACCURACY)
            if isinstance(solved, Reason):
                has_tried_all = is_last or search.limits == self.search.limits
                is_too_sharp = solved == Reason.not_resolved and has_tried_all
                if is_too_sharp and self._distances(recording, draft)[0] < _WORST_AT_END:
                    return solved
                continue
            early, late = self._distances(recording, solved.curve)
            share = 1 if is_last else _CLOSING_IN
            if late < _ON_CURVE or (late < share * early and (is_last or early < _NEAR_CURVE)):
                found = self.search.with_stability(solved)
                if isinstance(found, Reason) or self._attracts(found):
                    return found
                is_on_unstable |= late < _ON_CURVE
        if is_on_unstable and not self.is_perturbed:
            size = np.maximum(
                _PERTURBATION * recording.units, _LEAST_PERTURBATION * recording.noise
            )
            self.start, self.is_perturbed = RunStart(1, self.pattern * size), True
        return None

    def _attracts(self, found: Solution) -> bool:
        growth = found.exponents[0].real * (1 if self.search.is_discrete else found.curve.period)
        return bool(growth < _NEUTRAL * self.search.collocation.epsilon)

    def _distances(self, recording: Recording, curve: Curve) -> tuple[float, float]:
        """From the curve to the first and to the last part of a record."""
        times, units, may_slide = recording.times, recording.units, not self.search.input_period
        span = np.clip(curve.period, np.ptp(times) / 8, np.ptp(times) / 2)
        early, late = (
            recording.part(times <= times[0] + span),
            recording.part(times >= times[-1] - span),
        )
        return distance(early, curve, units, may_slide), distance(late, curve, units, may_slide)

    def _judge_unsettled(self, recording: Recording, earlier: Recording) -> Solution | Reason:
        """The verdict on a run that has not settled by its greatest length."""
        draft = None if self.search.input_period else next(self._drafts(recording), None)
        search = self.search if draft is None else _as_fine_as(recording, draft, self.search)
        if draft is not None and search.solve(draft, DRAFT_ACCURACY) == Reason.no_oscillation:
            # It goes round and round with no cycle near, so it is a slow spiral about a point.
            if (recording.range <= np.maximum(earlier.range, recording.noise)).all():
                return Reason.at_rest
            for factor in _ENLARGEMENTS:
                factors = np.r_[1, np.full(draft.highest, factor)][:, None]
                larger = draft._replace(coefficients=factors * draft.coefficients)
                found = search.near(larger, DRAFT_ACCURACY)
                if isinstance(found, Solution) and self._attracts(found):
                    return found
        is_chaotic = self.runs.is_chaotic(self.start, recording)
        return Reason.chaotic if is_chaotic else Reason.no_closed_curve
