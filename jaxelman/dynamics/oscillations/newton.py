"""Newton's method for a closed curve, at a resolution that adapts to the error between the nodes.

A self-sustained curve has its frequency as one more unknown, and the integral phase condition of
Doedel (1981) as one more equation: a step must not slide along the curve.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from ...core.results import Reason
from .bordered import BorderedSystem
from .collocation import Collocation, Entries, Linearisation
from .curve import Curve, to_coefficients, usable_harmonics

# A curve with corners converges so slowly that, by default, this error is accepted for it once it
# has so many unknowns.
ROUGH, _CHEAP_UNKNOWNS = 1e-4, 4096
# Nodes are too few if the upper half of their harmonics holds this share of a function's power.
_COARSE_SHARE = 1e-5
_MOST_ITERATIONS, _DAMPINGS = 40, 0.5 ** np.arange(7)
# An entry that the guess overrates is measured against no less than this share of that swing.
_LEAST_SHARE_OF_GUESS = 1e-3
# Each refinement multiplies the harmonics by at least the first and at most the second.
_LEAST_REFINEMENT, _MOST_REFINEMENT = 1.25, 4
# If refining by a factor f gains less than f to this power, the curve has corners.
_SLOWEST_SMOOTH_ORDER = 3.5
# The numbers that the slopes or the links of all nodes may take: a gigabyte.
MOST_ENTRIES = 2**27
_MOST_UNKNOWNS = 2**20


class Resolution(NamedTuple):
    """The limits of refinement.

    Attributes:
        most_harmonics: The highest that a curve may have.
        accepts_rough: Whether a curve with corners may miss the tolerance, up to `ROUGH`.
    """

    most_harmonics: int
    accepts_rough: bool


class SolvedCurve(NamedTuple):
    """A curve that meets the equations, with its error and the harmonics of its outputs."""

    linear: Linearisation
    error: float
    outputs: Complex[np.ndarray, "harmonics m"]

    @property
    def curve(self) -> Curve:
        return self.linear.curve


def most_harmonics(size: int) -> int:
    """What fits in memory, for a state of this size. The error is measured at twice as many."""
    return min(MOST_ENTRIES // (4 * size**2), _MOST_UNKNOWNS // (2 * size))


@np.errstate(all="ignore")  # a step that overflows is rejected
def solve_curve(
    collocation: Collocation,
    guess: Curve,
    accuracy: float,
    limits: Resolution,
    correct: Callable[[Linearisation, float, Entries], Linearisation | None] | None = None,
) -> SolvedCurve | Reason:
    """The curve near a guess, whose harmonics below `accuracy` times its swing mean nothing.

    `correct` takes the place of `_correct`. It may move to the equations of a nearby network.
    """
    rtol, correct = collocation.rtol, correct or _correct
    # An entry that hardly moves has noise for harmonics.
    noise = collocation.epsilon * abs(guess.coefficients).sum(0) + np.finfo(float).tiny ** 0.25
    highest = guess.harmonics_needed(max(accuracy, rtol / 16) * guess.swing + noise)
    highest = min(usable_harmonics(highest), limits.most_harmonics)
    linear = Linearisation(collocation, guess.resolved_to(highest))
    least_units = _LEAST_SHARE_OF_GUESS * linear.units
    # The first resolution only has to show how many harmonics are needed.
    goal, last, has_failed = max(accuracy / 10, rtol), _Reached(0, 1.0), False
    while True:
        corrected, is_full = correct(linear, goal, least_units), highest >= limits.most_harmonics
        if corrected is None:
            # Too few nodes may have no solution near a sharp curve.
            is_coarse = _is_coarse(linear)
            if is_full or (has_failed and not is_coarse):
                return Reason.not_resolved if is_coarse else Reason.no_oscillation
            wanted, has_failed = 3 * highest, not is_coarse
        else:
            linear, (error, outputs) = corrected, corrected.between_nodes()
            now = _Reached(highest, error)
            is_dear = is_full or linear.states.size > _CHEAP_UNKNOWNS
            is_excused = limits.accepts_rough and is_dear and now.is_slow_after(last)
            if goal == rtol and error <= (max(rtol, ROUGH) if is_excused else rtol):
                return SolvedCurve(linear, error, outputs)
            if (goal == rtol and is_full) or not np.isfinite(error):
                return Reason.not_resolved
            wanted, goal, last = now.harmonics_for(rtol, last), rtol, now
        highest = min(usable_harmonics(wanted), limits.most_harmonics)
        linear = Linearisation(linear.collocation, linear.curve.resolved_to(highest), least_units)


class _Reached(NamedTuple):
    """The error of a solution with harmonics up to `highest`."""

    highest: int
    error: float

    def gain_over(self, last: "_Reached") -> float:
        return math.log(last.error / self.error) if 0 < self.error < last.error else 0.0

    def is_slow_after(self, last: "_Reached") -> bool:
        """Whether the error falls only like a low power of the harmonics, as corners make it."""
        if not self.highest > last.highest > 0:
            return False
        return self.gain_over(last) < _SLOWEST_SMOOTH_ORDER * math.log(self.highest / last.highest)

    def harmonics_for(self, rtol: float, last: "_Reached") -> float:
        """On a smooth curve each further harmonic divides the error by the same number."""
        if self.error <= rtol:
            return self.highest
        gain_of_each = max(self.gain_over(last), 1e-9) / max(self.highest - last.highest, 1)
        wanted = self.highest + math.log(2 * self.error / rtol) / gain_of_each
        return min(max(wanted, _LEAST_REFINEMENT * self.highest), _MOST_REFINEMENT * self.highest)


def _is_coarse(linear: Linearisation) -> bool:
    """Whether the nodes miss a steep flank of the network's own function."""
    powers = np.square(abs(to_coefficients(linear.response.values)[1:]))
    return bool(powers[len(powers) // 2 :].sum() > _COARSE_SHARE * powers.sum())


def phase_system(linear: Linearisation) -> BorderedSystem:
    """The linearised equations, with the frequency and the phase condition if there is no input."""
    if linear.collocation.is_forced:
        no_borders = np.zeros((0, *linear.states.shape))
        return BorderedSystem(linear, no_borders, no_borders)
    along = linear.curve.velocity().nodes / np.square(linear.units)
    return BorderedSystem(linear, linear.by_frequency[None], along[None])


def step_tolerance(peak: float, goal: float) -> float:
    """Solve as exactly as the next residual can be, which is about the square of this `peak`."""
    return min(max(peak, goal / (peak or 1) / 10, 1e-8), 1e-2) / 10


def _correct(linear: Linearisation, goal: float, least_units: Entries) -> Linearisation | None:
    """Damped Newton steps at one resolution, until the next would be smaller than `goal`."""
    collocation = linear.collocation
    for _ in range(_MOST_ITERATIONS):
        curve, units = linear.curve, linear.units
        size = np.linalg.norm(linear.residual / units)
        peak = abs(linear.residual / units).max()
        if not np.isfinite(size) or _has_collapsed(linear, least_units):
            return None
        if (abs(linear.residual) <= linear.rounding / 16).all():
            return linear
        extra = np.zeros(int(not collocation.is_forced))
        step, extra = phase_system(linear).solve(linear.residual, extra, step_tolerance(peak, goal))
        length = max(abs(step / units).max(), abs(extra.sum()) / curve.frequency)
        if not np.isfinite(length):
            return None
        change, is_rounding = to_coefficients(step), (abs(linear.residual) <= linear.rounding).all()
        for damping in _DAMPINGS:
            frequency = curve.frequency - damping * extra.sum()
            if not frequency > 0:
                continue
            moved = Curve(curve.coefficients - damping * change, frequency)
            trial = Linearisation(collocation, moved, least_units)
            ratio = np.linalg.norm(trial.residual / units) / size
            if ratio < 1 - damping / 4:
                break
            if is_rounding or length < goal:
                return linear
        else:
            return linear if length < ROUGH else None
        linear = trial
        if damping == 1 and length * ratio < goal / 4 and peak * ratio < goal / 4:
            return None if _has_collapsed(linear, least_units) else linear
    return None


def _has_collapsed(linear: Linearisation, least_units: Entries) -> bool:
    """Whether a self-sustained curve has shrunk to a point, which meets the equations too."""
    least = np.maximum(least_units, 16 * linear.rounding)
    return not linear.collocation.is_forced and bool((linear.curve.swing < least).all())
