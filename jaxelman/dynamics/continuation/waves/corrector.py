"""Newton's method for an oscillation together with the varied parameter, on a plane."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...oscillations.bordered import BorderedSystem
from ...oscillations.collocation import Entries, Linearisation, Nodes
from ...oscillations.curve import Curve, to_coefficients
from ...oscillations.newton import step_tolerance
from .layout import Layout, Vector
from .members import WaveMember

# A step of the path follower that needs more iterations is too long.
_MOST_ITERATIONS, _MOST_PATIENT_ITERATIONS = 8, 30
_CONTRACTION = 0.6


class Step(NamedTuple):
    """A change of all unknowns."""

    nodes: Nodes
    of_period: float  # of its logarithm
    of_parameter: float

    def packed(self, layout: Layout) -> Vector:
        return layout.pack(to_coefficients(self.nodes), self.of_period, self.of_parameter)


class PlaneSystem:
    """The equations near a curve, with `normals @ step` as further rows."""

    def __init__(self, layout: Layout, linear: Linearisation, normals: Float[np.ndarray, "_ size"]):
        member: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
        self.by_parameter = member.by_parameter(linear)
        columns = [self.by_parameter]
        if not layout.is_forced:
            columns.insert(0, -linear.curve.frequency * linear.by_frequency)
        rows = np.array([layout.as_row(normal, linear.curve.highest) for normal in normals])
        self.system = BorderedSystem(linear, np.array(columns), rows, normals[:, -len(columns) :])

    def solve(self, right: Nodes, gaps: Float[np.ndarray, " _"], tolerance: float) -> Step:
        nodes, extra = self.system.solve(right, gaps, tolerance)
        return Step(nodes, extra[:-1].sum(), extra[-1])

    def tangent(self, tolerance: float) -> Step:
        """Along the branch, to the side of the first normal."""
        borders = len(self.system.rows)
        return self.solve(0 * self.by_parameter, np.eye(borders)[0], tolerance)


@dataclasses.dataclass
class Planes:
    """The conditions `normals @ z = offsets`: the follower's, and that of the phase if any.

    Attributes:
        unit: That of the parameter.
        is_patient: Whether to go on even if the corrections do not shrink at once.
        has_failed: Then an impatient one tries no finer mesh, since a shorter step is cheaper.
    """

    layout: Layout
    normals: Float[np.ndarray, "_ size"]
    offsets: Float[np.ndarray, " _"]
    unit: float
    is_patient: bool
    has_failed: bool = False

    def correct(
        self, linear: Linearisation, goal: float, least_units: Entries
    ) -> Linearisation | None:
        """Newton steps at one resolution, until the next would be smaller than `goal`."""
        corrected = None if self.has_failed else self._iterate(linear, goal, least_units)
        self.has_failed = corrected is None and not self.is_patient
        return corrected

    def _iterate(
        self, linear: Linearisation, goal: float, least_units: Entries
    ) -> Linearisation | None:
        last_length = math.inf
        for _ in range(_MOST_PATIENT_ITERATIONS if self.is_patient else _MOST_ITERATIONS):
            member: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
            peak = abs(linear.residual / linear.units).max()
            if not np.isfinite(peak):
                return None
            system = PlaneSystem(self.layout, linear, self.normals)
            gaps = self.normals @ self.layout.vector(linear.curve, member.value) - self.offsets
            step = system.solve(linear.residual, gaps, step_tolerance(peak, goal))
            sizes = (
                abs(step.nodes / linear.units).max(),
                step.of_period,
                step.of_parameter / self.unit,
            )
            length = np.abs(sizes).max()
            if length < goal / 4:
                return linear
            if not length < _CONTRACTION * last_length:
                # The network sees its parameter rounded.
                jitter = member.epsilon * abs(member.value * system.by_parameter)
                if (abs(linear.residual) <= linear.rounding + jitter).all():
                    return linear
                if not (self.is_patient and np.isfinite(length)):
                    return None
            linear, last_length = _moved(linear, step, least_units), length
            remainder = abs(linear.residual / linear.units).max()
            if remainder * max(length, peak) < peak * goal / 4:
                return linear
        return None


def _moved(linear: Linearisation, step: Step, least_units: Entries) -> Linearisation:
    """Against the step."""
    old: WaveMember = linear.collocation  # pyright: ignore[reportAssignmentType]
    member, curve = old.at(old.value - step.of_parameter), linear.curve
    frequency = member.frequency if member.is_forced else curve.frequency * np.exp(step.of_period)
    moved = Curve(curve.coefficients - to_coefficients(step.nodes), frequency)
    return Linearisation(member, moved, least_units)
