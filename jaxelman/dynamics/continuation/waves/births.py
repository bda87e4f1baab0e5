"""The first points of the oscillations that are born at a bifurcation.

We step off along the critical mode, and correct on the plane across it (Keller, 1977). The critical
multiplier leaves 1 as the square of the step, so a few trials find the step at which it is close to
1 but surely on one side.
"""

import dataclasses
import math
from typing import cast

import numpy as np

from ...oscillations.curve import Curve, usable_harmonics
from ..bifurcation import Bifurcation
from ..paths.explore import Departure
from ..paths.points import Points
from ..paths.switching import depart_to
from .branches import WaveBranches
from .corrector import PlaneSystem
from .layout import Vector
from .records import Travel, WaveRecord

# The first trial, as a share of the state's size. A trial differs from the one before by at most
# the factor, and may fall short of the level that it aims for by as much.
_FIRST_TRIAL, _FACTOR, _MOST_TRIALS = 0.01, 30, 12
# A mode is sought this far from its bifurcation, in `least_level`s of the range, where the
# equations are not quite singular.
_OFFSET, _INVERSE_ITERATIONS, _MODE_TOLERANCE = 0.1, 3, 1e-5


def from_hopf(kind: WaveBranches, point: Bifurcation, value: float) -> Departure | None:
    layout, state = kind.layout, np.asarray(point.solution.states, float)
    curve = Curve(state[None] + 0j, float(point.frequency)).resolved_to(usable_harmonics(0))  # pyright: ignore[reportArgumentType]
    mode = layout.pack(np.outer([0, 1], np.asarray(point.eigenvector)), 0, 0)
    near = WaveRecord(curve, layout.phase_normal(mode), Travel.none(layout.size), kind.rtol)
    way = mode * max(abs(state).max(), 1)
    return _depart(kind, near, layout.vector(curve, value), [way], mode)


def from_oscillation(kind: WaveBranches, point: Bifurcation, value: float) -> Departure | None:
    """At a period doubling or a branch point."""
    layout, solver, near = kind.layout, kind.points_of(0), cast(WaveRecord, point._site.memory)
    is_doubling = point.kind == "period_doubling"
    if is_doubling and not point._site.is_last:  # else it is known as the doubled curve already
        coefficients = np.kron(near.curve.coefficients, [[1], [0]])[:-1]
        curve = Curve(coefficients, near.curve.frequency / 2)
        near = dataclasses.replace(near, curve=curve.resolved_to(usable_harmonics(curve.highest)))
    z = layout.vector(near.curve, value)
    travel = Travel(near.travel.extremes)
    near = dataclasses.replace(near, phase_normal=layout.phase_normal(z), travel=travel, end=None)

    offset = np.append(0 * z[:-1], _OFFSET * kind.least_level * solver.width)
    linear = solver.linearise(z + offset if value + offset[-1] < kind.high[0] else z - offset, near)
    scale = solver.scale(linear, near)
    metric = np.square(scale) * kind.weights
    old_way = offset if is_doubling else np.asarray(point._site.tangent)
    normals = solver.normals(old_way * metric, near)
    # Inverse iteration. The old branch's direction is left out by the first border.
    system = PlaneSystem(layout, linear, normals)
    nodes = np.random.default_rng(0).normal(size=linear.states.shape) * linear.units
    for _ in range(_INVERSE_ITERATIONS):
        step = system.solve(nodes, np.zeros(len(normals)), _MODE_TOLERANCE)
        nodes = step.nodes / abs(step.nodes / linear.units).max()
    mode = step.packed(layout) * (layout.is_odd if is_doubling else 1)  # pyright: ignore[reportPossiblyUnboundVariable]
    mode /= abs(mode * scale).max()
    if not np.isfinite(mode).all():
        return None
    return _depart(kind, near, z, [mode] if is_doubling else [mode, -mode], metric * mode)


def _depart(
    kind: WaveBranches, near: WaveRecord, z: Vector, ways: list[Vector], normal: Vector
) -> Departure | None:
    found = [_first_point(kind, near, z, way, np.sign(normal @ way) * normal) for way in ways]
    first = next((point for point in found if point is not None), None)
    if first is None:
        return None
    solver = kind.points_of(0)
    record = solver.record_of(solver.linearise(z, near), near, first.memory[0].stability)
    departure = depart_to(kind, first._replace(z=z[None]), found)
    return departure._replace(birth=departure.birth._replace(memory=np.array([record])))  # pyright: ignore[reportOptionalMemberAccess]


def _first_point(
    kind: WaveBranches, near: WaveRecord, z: Vector, way: Vector, normal: Vector
) -> Points | None:
    solver, step, best = kind.points_of(0), _FIRST_TRIAL, None
    for _ in range(_MOST_TRIALS):
        point = solver.correct(near, z + step * way, normal, 0.0, patient=False)
        change = math.inf
        if point is not None:
            change = max(abs(point.z[0, -1] - z[-1]) / solver.width, abs(point.rates).min())
        if change < kind.least_level:
            best = point
            if change > kind.least_level / _FACTOR:
                break
        elif best is not None:  # it jumps, as at a kink
            break
        step *= np.clip(np.sqrt(kind.least_level / 2 / change), 1 / _FACTOR, _FACTOR)
    return best
