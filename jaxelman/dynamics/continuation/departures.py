"""Start at a bifurcation: on the branch that is born there, or on the point's own curve."""

import numpy as np
from jaxtyping import Float

from .arguments import (
    NoBranchError,
    as_cycle,
    as_values,
    default_value,
    require_within,
    trace_for_ranges,
)
from .bifurcation import Bifurcation
from .discrete.critical import KINDS, CycleProblem
from .discrete.curves import BifurcationCurves
from .discrete.cycles import AbstractCycles, Ranges
from .discrete.family import Build, Family
from .discrete.orbits import OrbitBranches
from .paths.explore import Departure
from .paths.kinds import AbstractKind
from .paths.points import Points

Solution = Float[np.ndarray, "1 size"]


def depart_from(
    point: Bifurcation, build: Build, ranges: Ranges, at: dict[str, np.ndarray]
) -> tuple[AbstractKind, Departure]:
    """The equations to follow, and where their legs begin."""
    if np.ndim(point.angle) or not point.success:
        raise ValueError(f"start is {point}, but one bifurcation that was found was expected")
    values = _inherit(point, build, ranges, at)
    family, fixed = trace_for_ranges(build, ranges, values)
    fixed = {name: value[None] for name, value in fixed.items()}
    cycle = as_cycle(family, "start", point.solution)
    z = np.append(np.asarray(cycle, float), [values[name] for name in ranges])[None]
    return (_born_branch if len(ranges) == 1 else _own_curve)(family, ranges, fixed, point, z)


def _inherit(
    point: Bifurcation, build: Build, ranges: Ranges, at: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The point's parameters, with those that it left out and that are needed now."""
    values = at | as_values(point.parameters)
    for name in at.keys() - set(point.varied):
        if at[name].ndim or not np.isclose(at[name], values[name], rtol=1e-6, atol=0):
            raise ValueError(
                f"at[{name!r}] is {at[name]}, but start fixes the parameters; move the point with "
                "locate_bifurcation first"
            )
    for name, ends in ranges.items():
        if name not in values:
            values |= as_values({name: default_value(build, name)})
        # A range may end at the very point, which is known only up to rounding.
        inside = np.clip(values[name], *ends)
        if abs(inside - values[name]) < np.finfo(inside.dtype).eps ** 0.6 * (ends[1] - ends[0]):
            values[name] = np.asarray(inside)
        require_within(name, values[name], ends)
    return values


def _near(kind: AbstractCycles, point: Bifurcation, z: Solution) -> Points:
    site = point._site
    near = kind.unsolved(np.zeros(1, int), z, np.asarray(site.memory)[None])
    return near._replace(exponents=np.asarray(site.exponents)[None])


def _critical(point: Bifurcation) -> tuple[float, int]:
    """The angle and the rank that pick its critical mode."""
    return np.asarray(point.angle).item(), np.asarray(point._site.rank).item()


def _born_branch(
    family: Family, ranges: Ranges, fixed: dict, point: Bifurcation, z: Solution
) -> tuple[OrbitBranches, Departure]:
    if point.kind not in ("period_doubling", "branch_point"):
        raise ValueError(
            f"start is a {point.kind}, but a branch of orbits is born only at a period_doubling or "
            "a branch_point; give two ranges for the point's own curve"
        )
    if point.kind == "branch_point" and tuple(ranges) != point.varied:
        raise ValueError(f"start is a branch point in {point.varied[0]}, so that must be varied")
    period = point.solution.period
    kind = OrbitBranches(family, CycleProblem(period, 1), ranges, fixed)
    mode = kind.critical_mode(_near(kind, point, z), *_critical(point))
    tangent = np.asarray(point._site.tangent)
    if point.kind == "period_doubling":
        kind = OrbitBranches(family, CycleProblem(2 * period, 1), ranges, fixed)
        z, mode, tangent = np.append(z[:, :-1], z)[None], np.concatenate([mode, -mode]), None
    near = _near(kind, point, z)
    near = near._replace(exponents=near.exponents * (kind.period // period))
    departure = kind.switch(near, mode, tangent)
    if departure is None:
        raise NoBranchError(
            f"no branch was found to be born at {point}; is it a point of this build?"
        )
    return kind, departure


def _own_curve(
    family: Family, ranges: Ranges, fixed: dict, point: Bifurcation, z: Solution
) -> tuple[BifurcationCurves, Departure]:
    if point.kind not in KINDS:
        raise ValueError(f"start is a {point.kind}, but one of {', '.join(KINDS)} was expected")
    if point.varied[0] not in ranges:
        raise ValueError(f"start was found in {point.varied[0]}, so that needs a range too")
    equations = CycleProblem(point.solution.period, 2, point.kind, [*ranges].index(point.varied[0]))
    kind = BifurcationCurves(family, equations, ranges, fixed)
    first = kind.through(_near(kind, point, z), *_critical(point))
    if not first.rows:
        raise NoBranchError(f"no curve was found through {point}; is it a point of this build?")
    return kind, Departure.both_ways(first)
