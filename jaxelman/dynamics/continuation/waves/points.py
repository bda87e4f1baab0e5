"""Solve for one point of a branch of oscillations, with its tangent, units and stability."""

import dataclasses
import math

import numpy as np

from ....core.results import Reason
from ...oscillations.collocation import Linearisation
from ...oscillations.curve import to_nodes, usable_harmonics
from ...oscillations.newton import ROUGH, Resolution, SolvedCurve, most_harmonics, solve_curve
from ...oscillations.search import with_phase_fixed
from ...oscillations.wave import as_oscillation
from ..paths.kinds import End
from ..paths.points import Points, length
from .corrector import Planes, PlaneSystem
from .layout import Layout, Vector
from .members import Recipe, WaveMember
from .records import WaveRecord
from .resonances import distance_to_resonance
from .stability import WaveStability, stability

# A branch ends where its curves need more harmonics. From point to point they may grow by the
# factor that follows, so that a step into the unresolvable fails soon.
_MOST_HARMONICS, _MOST_GROWTH, _LEAST_ALLOWED = 2048, 4, 64
_FEW_HARMONICS = 16  # fewer would save no time
# The unit of a frequency, in its distance from a resonance and from zero. A step is at most a
# sixteenth of a unit by default.
_UNIT_BY_RESONANCE, _UNIT_BY_FREQUENCY = 8, 6
# The relative residual of a tangent is what the follower asks, up to this.
_ROUGHEST_TANGENT = 1e-5
# Rounding moves the logarithm of a multiplier by this many epsilons, and its mesh by the other.
_NEUTRAL, _LEAST_NEUTRAL = 32, 1e-11


def _harmonics_needed(linear: Linearisation, rtol: float) -> int | None:
    """Fewer than the curve has, if the others hardly change the residual.

    Slow modes blow up the rounding in some harmonics, which would else be kept for good.
    """
    curve, needed = linear.curve, None
    while (needed or curve.highest) > _FEW_HARMONICS:
        fewer = usable_harmonics((needed or curve.highest) / 2)
        tail = to_nodes(curve.coefficients * (curve.orders > fewer)[:, None])
        if abs(linear.apply(tail) / linear.units).max() > rtol / 2:
            break
        needed = fewer
    return needed


class WavePoints:
    """The points of one member's branch.

    Attributes:
        member_type: Gives the equations at a value of the parameter.
        least_frequency: Below this, steps in a forced frequency stop shrinking with it.
        least_level: How near 1 a multiplier may be, and still surely show on which side it lies.
    """

    def __init__(
        self,
        member_type: type[WaveMember],
        recipe: Recipe,
        ends: tuple[float, float],
        layout: Layout,
        rtol: float,
    ):
        self.member_type, self.recipe, self.layout, self.rtol = member_type, recipe, layout, rtol
        self.width = ends[1] - ends[0]
        self.most_harmonics = min(most_harmonics(layout.size), _MOST_HARMONICS)
        self.least_level = float(np.cbrt(rtol / 100))
        self.least_frequency = member_type.least_frequency(ends)

    def member(self, value: float, rtol: float | None = None) -> WaveMember:
        return self.member_type(self.recipe, value, rtol or self.rtol)

    def linearise(self, z: Vector, near: WaveRecord) -> Linearisation:
        member = self.member(z[-1])
        curve = self.layout.curve(z, near.curve, member)
        return Linearisation(member, curve.resolved_to(near.curve.highest))

    def normals(self, normal: Vector, near: WaveRecord) -> np.ndarray:
        return np.array([normal] if near.phase_normal is None else [normal, near.phase_normal])

    def correct(
        self, near: WaveRecord, guess: Vector, normal: Vector, tolerance: float, patient: bool
    ) -> Points | None:
        """As `AbstractKind.correct`, for one point. Its leg and place are 0."""
        member, normals = self.member(guess[-1], near.rtol), self.normals(normal, near)
        offsets = np.append(normal @ guess, np.zeros(len(normals) - 1))
        planes = Planes(self.layout, normals, offsets, self.width, patient)
        allowed = max(_MOST_GROWTH * near.curve.highest, _LEAST_ALLOWED)
        limits = Resolution(min(allowed, self.most_harmonics), accepts_rough=True)
        curve = self.layout.curve(guess, near.curve, member)
        curve = curve.resolved_to(near.needed or curve.highest)
        solved = solve_curve(member, curve, 0.0, limits, planes.correct)
        if isinstance(solved, Reason):
            return None
        system = PlaneSystem(self.layout, solved.linear, normals)
        tolerance = np.clip(tolerance, 10 * self.rtol, max(10 * self.rtol, _ROUGHEST_TANGENT))
        tangent = system.tangent(tolerance).packed(self.layout)
        return self.as_point(solved, tangent, self.record(solved, near, patient))

    def record_of(
        self, linear: Linearisation, near: WaveRecord, known: WaveStability | None = None
    ) -> WaveRecord:
        """That of a curve which was interpolated or extrapolated."""
        return self.record(SolvedCurve(linear, *linear.between_nodes()), near, True, known)

    def record(
        self,
        solved: SolvedCurve,
        near: WaveRecord,
        is_exact: bool,
        known: WaveStability | None = None,
    ) -> WaveRecord:
        linear, curve = solved.linear, solved.curve
        member: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
        found = known or stability(linear, near.stability, is_exact)
        travel, end = near.travel.onward(linear, member.value, self.width), None
        if not member.is_forced and travel.is_slowing_down(linear):
            end = End.infinite_period
        elif 2 * curve.highest > self.most_harmonics:
            end = End.not_resolved
        elif member.coupling is None and member.frequency_slope:
            end = End.not_resolved if travel.is_breaking_up(curve.highest, self.rtol) else None
        # Curves with corners converge slowly, so their neighbours aim for less.
        rtol = self.rtol if solved.error <= self.rtol else min(10 * solved.error, ROUGH)
        needed = _harmonics_needed(linear, rtol)
        shown = solved if member.is_forced or not curve.swing.any() else with_phase_fixed(solved)
        wave = as_oscillation(member.equation, shown, found.exponents)
        return dataclasses.replace(
            near,
            curve=curve,
            travel=travel,
            rtol=rtol,
            stability=found,
            wave=wave,
            end=end,
            needed=needed,
        )

    def scale(self, linear: Linearisation, record: WaveRecord) -> Vector:
        member: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
        unit = self.width
        if member.frequency_slope:
            of_frequency = min(
                _UNIT_BY_RESONANCE * distance_to_resonance(linear),
                _UNIT_BY_FREQUENCY * max(member.frequency, self.least_frequency),
            )
            # An undamped resonance is never reached, but rounding sets a limit to the approach.
            of_frequency = max(of_frequency, member.epsilon**0.5 * member.frequency)
            unit = min(unit, of_frequency / abs(member.frequency_slope))
        of_states = 1 / record.travel.units(linear)
        return self.layout.for_each_entry(of_states, not member.is_forced, 1 / unit)

    def as_point(self, solved: SolvedCurve, tangent: Vector, record: WaveRecord) -> Points | None:
        linear, found = solved.linear, record.stability
        member: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
        if found is None or not (len(found.exponents) and np.isfinite(tangent).all()):
            return None
        z, scale = self.layout.vector(linear.curve, member.value), self.scale(linear, record)
        tangent = tangent / length(tangent * scale, self.layout.weights)
        of_states = math.sqrt(np.square(linear.rounding / record.travel.units(linear)).mean())
        grain = record.rtol / 16 + of_states / 4 + member.epsilon * abs(z[-1] * scale[-1])
        logs = found.logarithms(max(_NEUTRAL * member.epsilon, _LEAST_NEUTRAL))
        # A determinant changes its sign with the count of real multipliers beyond 1, or beyond -1.
        # Complex pairs do not change a parity.
        is_left = np.imag(logs) > math.pi / 2
        at_one, at_minus_one = (
            (-1.0) ** (side & (np.real(logs) > 0)).sum() for side in (~is_left, is_left)
        )
        signs = np.array([math.copysign(1, tangent[-1]) * at_one, at_one, at_minus_one])
        columns = 0, 0.0, z, tangent, scale, grain, record, logs, signs
        return Points._make(np.array([column]) for column in columns)
