"""The first points of the oscillations that are born at a bifurcation.

We step off along the critical mode, and correct on the plane across it (Keller, 1977). The critical
multiplier leaves 1 as the square of the step, so a few trials find the step at which it is close to
1 but surely on one side.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, cast

import numpy as np

from ...oscillations.curve import Curve, usable_harmonics
from ..bifurcation import Bifurcation
from ..paths.explore import Departure
from ..paths.points import Points
from ..paths.switching import depart_to
from .corrector import PlaneSystem
from .layout import Vector
from .points import WavePoints
from .records import Travel, WaveRecord

if TYPE_CHECKING:
    from .branches import WaveBranches

# The first trial, as a share of the state's size. A trial differs from the one before by at most
# the factor, and may fall short of the level that it aims for by as much.
_FIRST_TRIAL, _FACTOR, _MOST_TRIALS = 0.01, 30, 12
# A mode is sought this far from its bifurcation, in `least_level`s of the range, where the
# equations are not quite singular.
_OFFSET, _INVERSE_ITERATIONS, _MODE_TOLERANCE = 0.1, 3, 1e-5


def gives_birth(name: str, turn: float) -> bool:
    """Whether a closed curve is born at an event whose mode turns by this angle in a period."""
    is_doubling = name == "period_doubling" and math.isclose(turn, math.pi, rel_tol=1e-3)
    return is_doubling or name == "branch_point"


def from_hopf(kind: "WaveBranches", point: Bifurcation, value: float) -> Departure | None:
    layout, state = kind.layout, np.asarray(point.solution.states, float)
    curve = Curve(state[None] + 0j, float(point.frequency)).resolved_to(usable_harmonics(0))  # pyright: ignore[reportArgumentType]
    mode = layout.pack(np.outer([0, 1], np.asarray(point.eigenvector)), 0, 0)
    near = WaveRecord(curve, layout.phase_normal(mode), Travel.none(layout.size), kind.rtol)
    way = mode * max(abs(state).max(), 1)
    return _depart(kind, kind.points_of(0), near, layout.vector(curve, value), [way], mode)


def from_oscillation(kind: "WaveBranches", point: Bifurcation, value: float) -> Departure | None:
    """At a period doubling or a branch point."""
    site = point._site
    near = cast(WaveRecord, site.memory)
    if point.kind == "branch_point":
        return _along_mode(kind, 0, near, value, np.asarray(site.tangent))
    # At the end of a doubled branch, the curve is known as the doubled one already.
    return _along_mode(kind, 0, near if site.is_last else _twice(near), value, None)


def is_supercritical(kind: "WaveBranches", at: Points, name: str) -> bool | None:
    """Whether what is born at a doubling or a pitchfork is stable along the critical mode."""
    member, near, value = int(at.member[0]), at.memory[0], at.z[0, -1]
    if name == "period_doubling":
        born = _along_mode(kind.with_multiple(2 * kind.multiple), member, _twice(near), value, None)
    else:
        born = _along_mode(kind, member, near, value, at.tangent[0])
    rates = [] if born is None else born.firsts.rates
    stable = {bool(row[np.nanargmin(abs(row))] < 0) for row in rates}
    return stable.pop() if len(stable) == 1 else None  # the halves of a transcritical one differ


def _twice(near: WaveRecord) -> WaveRecord:
    curve = Curve(np.kron(near.curve.coefficients, [[1], [0]])[:-1], near.curve.frequency / 2)
    return dataclasses.replace(
        near, curve=curve.resolved_to(usable_harmonics(curve.highest)), needed=None
    )


def _along_mode(
    kind: "WaveBranches", member: int, near: WaveRecord, value: float, tangent: Vector | None
) -> Departure | None:
    """Leave a branch with this tangent. With none, leave a curve that is gone round twice."""
    layout, solver, is_doubling = kind.layout, kind.points_of(member), tangent is None
    z = layout.vector(near.curve, value)
    travel = Travel(near.travel.extremes)
    near = dataclasses.replace(near, phase_normal=layout.phase_normal(z), travel=travel, end=None)

    offset = np.append(0 * z[:-1], _OFFSET * solver.least_level * solver.width)
    linear = solver.linearise(z + offset if value + offset[-1] < kind.high[0] else z - offset, near)
    scale = solver.scale(linear, near)
    metric = np.square(scale) * kind.weights
    old_way = offset if tangent is None else tangent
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
    return _depart(kind, solver, near, z, [mode] if is_doubling else [mode, -mode], metric * mode)


def _depart(
    kind: "WaveBranches",
    solver: WavePoints,
    near: WaveRecord,
    z: Vector,
    ways: list[Vector],
    normal: Vector,
) -> Departure | None:
    found = [_first_point(solver, near, z, way, np.sign(normal @ way) * normal) for way in ways]
    first = next((point for point in found if point is not None), None)
    if first is None:
        return None
    record = solver.record_of(solver.linearise(z, near), near, first.memory[0].stability)
    departure = depart_to(kind, first._replace(z=z[None]), found)
    return departure._replace(birth=departure.birth._replace(memory=np.array([record])))  # pyright: ignore[reportOptionalMemberAccess]


def _first_point(
    solver: WavePoints, near: WaveRecord, z: Vector, way: Vector, normal: Vector
) -> Points | None:
    """A piecewise linear network has a continuum up to its first kink, so there go beyond that."""
    step, best, goal, too_short, too_long = _FIRST_TRIAL, None, solver.least_level, 0.0, math.inf
    for _ in range(_MOST_TRIALS):
        point = solver.correct(near, z + step * way, normal, 0.0, patient=False)
        change = math.inf
        if point is not None:
            change = max(abs(point.z[0, -1] - z[-1]) / solver.width, abs(point.rates).min())
        if goal / _FACTOR < change < goal:
            return point
        if change < goal:
            best, too_short = best or point, step
        else:
            too_long = step
            if point is not None and too_short:
                best = point
        if too_long < 2 * too_short:
            break
        wanted = step * np.clip(np.sqrt(goal / 2 / change), 1 / _FACTOR, _FACTOR)
        step = math.sqrt(too_short * too_long) if too_short and too_long < math.inf else wanted
    return best
