"""Find one member's oscillation: the one near a guess, or the one that a run reaches.

A run is made longer and longer. Each time, Newton's method starts from the curves that its end
suggests. A solution counts only if it is stable and the run is on it or closing in on it. A run
that rests, or that symmetry holds on an unstable curve, is perturbed once.
"""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from ...batching.compiling.closures import Closure
from ...batching.host import report_progress
from ...core.results import Reason
from .collocation import Collocation, Linearisation
from .curve import Curve
from .drafts import aliased, distance, drafts
from .exponents import curve_exponents
from .multipliers import first_mesh, log_multipliers
from .newton import Resolution, SolvedCurve, solve_curve
from .runs import GOLDEN, AbstractRuns, DelayRuns, MapRuns, Recording, RunStart

# As shares of the swing: the accuracy of a draft or of a user's samples, and the worst misfit of a
# draft from the end of a run and from its beginning.
DRAFT_ACCURACY, _WORST_AT_END, _WORST_AT_BEGINNING = 1e-3, 0.05, 0.3
# A run is on a curve within the first distance. It closes in if it is within the second, and has
# its distance fall to the share that follows.
_ON_CURVE, _NEAR_CURVE, _CLOSING_IN = 2e-3, 0.2, 0.7
_MOST_DRAFTS = 3
_PERTURBATION = 1e-3  # of each entry's size


class StableOrNot(NamedTuple):
    """A curve with its leading exponents, per step or unit of time."""

    solved: SolvedCurve
    exponents: Complex[np.ndarray, " _"]


class WaveSearch:
    """The searches for one member.

    Attributes:
        count: How many multipliers are wanted.
    """

    def __init__(self, collocation: Collocation, limits: Resolution, count: int):
        self.collocation, self.limits, self.count = collocation, limits, count
        self.is_discrete = collocation.coupling is None
        self.input_period = collocation.input_period

    def near_curve(self, guess: Curve, accuracy: float) -> StableOrNot | Reason:
        solved = self._solve(guess, accuracy)
        return solved if isinstance(solved, Reason) else self._with_stability(solved)

    def near_state(self, state: np.ndarray | Closure) -> StableOrNot | Reason:
        """A run from near an unstable curve follows it for a while, so try its beginnings."""
        recording = self._runs(state).beginning(RunStart(1, np.zeros(self.collocation.size)))
        if isinstance(recording, Reason):
            return recording
        times, found = recording.times, Reason.no_oscillation
        span = 2 * self.input_period or np.ptp(times) / 64
        while span < 2 * np.ptp(times):
            part = recording.part(times <= times[0] + max(span, times[min(7, len(times) - 1)]))
            worst = math.inf if self.input_period else _WORST_AT_BEGINNING
            for draft, misfit in islice(
                drafts(part, self.is_discrete, self.input_period, worst), 1
            ):
                found = self.near_curve(draft, np.clip(misfit, DRAFT_ACCURACY, _WORST_AT_END))
                if not isinstance(found, Reason):
                    return found
            span *= 2
        return found

    def reached_from(self, state: np.ndarray | Closure) -> StableOrNot | Reason:
        runs, size = self._runs(state), self.collocation.size
        start, is_perturbed, rest = RunStart(1, np.zeros(size)), False, None
        # Unequal entries take a symmetric network off its diagonal.
        pattern = _PERTURBATION * (1 - np.arange(size) * GOLDEN % 1 / 2)
        lengths, failure = list(runs.lengths), None
        while True:
            report_progress(f"running to {lengths[0]:g}")
            recording, is_last = runs.ending(start, lengths[0]), len(lengths) == 1
            if isinstance(recording, Reason):
                return recording
            if not self.input_period and (recording.range <= recording.noise).all():
                if not is_perturbed:
                    rest, is_perturbed = recording.states[-1], True
                    size_of_entries = np.where(abs(rest) > 100 * recording.noise, abs(rest), 1)
                    start = RunStart(
                        0, rest + np.maximum(pattern * size_of_entries, 30 * recording.noise)
                    )
                    continue
                if is_last or rest is None or _has_left_start(recording, rest, start):
                    return Reason.at_rest
            elif not self.input_period and runs.whole_period(recording):
                return Reason.locked
            else:
                found, is_on_unstable = self._closed_in_on(recording, is_last)
                if isinstance(found, StableOrNot):
                    return found
                failure = found
                if is_on_unstable and not is_perturbed:
                    start, is_perturbed = RunStart(1, pattern * recording.units), True
                    continue
                if found == Reason.not_resolved or runs.whole_period(recording):
                    return Reason.locked if runs.whole_period(recording) else found
            if is_last:
                return self._diagnose(runs, start, recording, failure)
            lengths.pop(0)

    def _runs(self, state: np.ndarray | Closure) -> AbstractRuns:
        if isinstance(state, np.ndarray) and self.is_discrete:
            return MapRuns(self.collocation, state)
        return DelayRuns(self.collocation, state)

    def _closed_in_on(
        self, recording: Recording, is_last: bool
    ) -> tuple[StableOrNot | Reason, bool]:
        """The stable curve that the run reaches, and whether it lies on an unstable one."""
        failure, is_on_unstable = Reason.no_closed_curve, False
        candidates = drafts(recording, self.is_discrete, self.input_period, _WORST_AT_END)
        for draft, misfit in islice(candidates, _MOST_DRAFTS):
            solved = self._solve(draft, max(4 * misfit, DRAFT_ACCURACY))
            if isinstance(solved, Reason):
                if (
                    solved == Reason.not_resolved
                    and self._distances(recording, draft)[1] < _ON_CURVE
                ):
                    failure = solved
                continue
            early, late = self._distances(recording, solved.curve)
            closes_in = late < early if is_last else late < _CLOSING_IN * early < _NEAR_CURVE
            if not (late < _ON_CURVE or closes_in):
                continue
            found = self._with_stability(solved)
            if isinstance(found, Reason) or found.exponents[0].real < 0:
                return found, False
            is_on_unstable |= late < _ON_CURVE
        return failure, is_on_unstable

    def _distances(self, recording: Recording, curve: Curve) -> tuple[float, float]:
        """From the curve to the first and to the last part of a record."""
        times, units = recording.times, recording.units
        span = np.clip(curve.period, np.ptp(times) / 8, np.ptp(times) / 2)
        early, late = (
            distance(recording.part(rows), curve, units, not self.input_period)
            for rows in (times <= times[0] + span, times >= times[-1] - span)
        )
        return early, late

    def _diagnose(
        self, runs: AbstractRuns, start: RunStart, recording: Recording, failure: Reason | None
    ) -> Reason:
        if runs.is_chaotic(start, recording):
            return Reason.chaotic
        return Reason.no_closed_curve

    def _solve(self, guess: Curve, accuracy: float) -> SolvedCurve | Reason:
        """The curve near the guess, with its least period and its phase at time 0 fixed."""
        solved = solve_curve(self.collocation, guess, accuracy, self.limits)
        if isinstance(solved, Reason):
            return solved
        least = self._with_least_period(solved.linear)
        if least is not None:
            solved = solve_curve(self.collocation, least, self.collocation.rtol, self.limits)
        if isinstance(solved, Reason) or self.input_period:
            return solved
        return with_phase_fixed(solved)

    def _with_least_period(self, linear: Linearisation) -> Curve | None:
        """The same curve gone round once, or None if that is what it is."""
        coefficients, frequency = linear.curve
        sizes = abs(coefficients / linear.units).max(1)
        present = np.flatnonzero(sizes > 10 * self.collocation.rtol)
        multiple = round(linear.curve.period / self.input_period) if self.input_period else 0
        laps = max(math.gcd(multiple, *present.tolist()), 1)
        coefficients, frequency = coefficients[::laps], laps * frequency
        if self.is_discrete and not self.input_period and frequency > np.pi:
            is_mirrored = math.remainder(frequency, 2 * np.pi) < 0
            return Curve(coefficients.conj() if is_mirrored else coefficients, aliased(frequency))
        return Curve(coefficients, frequency) if laps > 1 else None

    def _with_stability(self, solved: SolvedCurve) -> StableOrNot | Reason:
        collocation, curve, linear = self.collocation, solved.curve, solved.linear
        if self.is_discrete:
            return StableOrNot(solved, curve_exponents(collocation, curve, linear.units, 1) + 0j)
        elements = first_mesh(collocation, curve, abs(linear.slopes).max(0))
        logs = log_multipliers(collocation, curve, elements, self.count)[0]
        exponents = np.real(logs) / curve.period + 1j * (np.imag(logs) / curve.period)
        return StableOrNot(solved, exponents) if len(logs) else Reason.not_resolved


def with_phase_fixed(solved: SolvedCurve) -> SolvedCurve:
    """A self-sustained curve, shifted so that its `phase_anchor` has the phase 0."""
    harmonic, entry = phase_anchor(solved.linear)
    curve = solved.curve
    shift = -float(np.angle(curve.coefficients[harmonic, entry])) / (harmonic * curve.frequency)
    outputs = Curve(solved.outputs, curve.frequency).shifted(shift).coefficients
    linear = Linearisation(solved.linear.collocation, curve.shifted(shift), solved.linear.units)
    return SolvedCurve(linear, solved.error, np.asarray(outputs))


def phase_anchor(linear: Linearisation) -> tuple[int, int]:
    """The harmonic and the entry whose phase is 0: the lowest, then the first, of some size."""
    sizes = abs(linear.curve.coefficients[1:] / linear.units)
    harmonic = int(np.argmax(sizes.max(1) > 1e-3 * sizes.max()))
    return harmonic + 1, int(np.argmax(sizes[harmonic] > 0.01 * sizes[harmonic].max()))


def _has_left_start(recording: Recording, rest: np.ndarray, start: RunStart) -> bool:
    """Whether a perturbed run has come back to its rest, or has gone well beyond its start."""
    gone = (abs(recording.states[-1] - rest) / (start.offset - rest)).max()
    return not 1 / 4 < gone < 4
