"""Start at a bifurcation: on the branch that is born there, or on the point's own curve."""

import numpy as np

from .arguments import NoBranchError, as_values, default_value, require_within
from .bifurcation import Bifurcation
from .choice import choose_family
from .families import Build, Ranges
from .paths.explore import Departure
from .paths.kinds import AbstractKind

BIRTHS = "period_doubling", "branch_point", "hopf"


def depart_from(
    point: Bifurcation, build: Build, ranges: Ranges, at: dict[str, np.ndarray], wide: bool = False
) -> tuple[AbstractKind, Departure]:
    """The equations to follow, in float64 if `wide`, and where their legs begin."""
    if point.result.shape or not point.success:
        raise ValueError(f"start is {point}, but one bifurcation that was found was expected")
    values = _inherit(point, build, ranges, at)
    p = np.array([[values.pop(name) for name in ranges]], float)
    family = choose_family(build, ranges, values, point)
    family = family.widened() if wide else family
    fixed = {name: value[None] for name, value in values.items()}
    if len(ranges) == 1:
        _require_birth(point, ranges)
        kind, departure = family.born_at(point, p, fixed)
        if departure is None:
            raise NoBranchError(
                f"no branch was found to be born at {point}; is it a point of this build?"
            )
        return kind, departure
    family.require_curve("start", point)
    if point.varied[0] not in ranges:
        raise ValueError(f"start was found in {point.varied[0]}, so that needs a range too")
    kind, first = family.curve_through(point, p, fixed)
    if not first.rows:
        raise NoBranchError(f"no curve was found through {point}; is it a point of this build?")
    return kind, Departure.both_ways(first)


def _require_birth(point: Bifurcation, ranges: Ranges) -> None:
    if point.kind not in BIRTHS:
        raise ValueError(
            f"start is a {point.kind}, but a branch is born only at one of {', '.join(BIRTHS)}; "
            "give two ranges for the point's own curve"
        )
    if point.kind == "branch_point" and tuple(ranges) != point.varied:
        raise ValueError(f"start is a branch point in {point.varied[0]}, so that must be varied")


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
