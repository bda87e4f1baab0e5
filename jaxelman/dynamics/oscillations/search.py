"""The oscillation near a guess, with its least period, a fixed phase and its stability."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from ...core.results import Reason
from .collocation import Collocation, Linearisation
from .curve import Curve
from .drafts import aliased
from .exponents import curve_exponents
from .multipliers import first_mesh, log_multipliers
from .newton import Resolution, SolvedCurve, solve_curve

DRAFT_ACCURACY = 1e-3  # of a curve through samples, as a share of its swing


class Solution(NamedTuple):
    """A curve with its leading exponents, per step or unit of time."""

    solved: SolvedCurve
    exponents: Complex[np.ndarray, " _"]

    @property
    def curve(self) -> Curve:
        return self.solved.curve


class CurveSearch:
    """The curves of one member.

    Attributes:
        count: How many multipliers are wanted.
    """

    def __init__(self, collocation: Collocation, limits: Resolution, count: int):
        self.collocation, self.limits, self.count = collocation, limits, count
        self.size, self.input_period = collocation.size, collocation.input_period
        self.is_discrete = collocation.coupling is None

    def near(self, guess: Curve, accuracy: float) -> Solution | Reason:
        solved = self.solve(guess, accuracy)
        return solved if isinstance(solved, Reason) else self.with_stability(solved)

    def solve(self, guess: Curve, accuracy: float) -> SolvedCurve | Reason:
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

    def with_stability(self, solved: SolvedCurve) -> Solution | Reason:
        collocation, curve, linear = self.collocation, solved.curve, solved.linear
        if self.is_discrete:
            return Solution(solved, curve_exponents(collocation, curve, linear.units, 1) + 0j)
        elements = first_mesh(collocation, curve, abs(linear.slopes).max(0))
        logs = log_multipliers(collocation, curve, elements, self.count)[0]
        exponents = np.real(logs) / curve.period + 1j * (np.imag(logs) / curve.period)
        return Solution(solved, exponents) if len(logs) else Reason.not_resolved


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
