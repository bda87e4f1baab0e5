"""`bifurcation_diagram`: follow a branch, and then those that are born from it, each once.

A symmetry of the network repeats branches, and we need not know it: solutions that it maps onto
each other have the same period, parameter and multipliers.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike, PyTree

from ...core.checks import as_count
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from ...core.results import warn
from .arguments import NoBranchError, as_ranges
from .bifurcation import Bifurcation
from .branch import Branch
from .continuation import MAX_STEP, MAX_STEPS, continuation
from .departures import BIRTHS
from .families import Build

# Exponents that agree this well are the same. Those far from zero are rounded more, and left out.
_SAME_EXPONENT, _LARGEST_EXPONENT = 0.02, 4
# Periods and frequencies that agree to this share are the same.
_SAME_PERIOD = 1e-3


@standard_modes
def bifurcation_diagram(
    build: Build,
    ranges: Mapping[str, ArrayLike | tuple | list],
    at: Mapping[str, ArrayLike] | None = None,
    *,
    depth: int = 3,
    start: Bifurcation | PyTree | None = None,
    guess: PyTree | None = None,
    max_step: float = MAX_STEP,
    max_steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> list[Branch]:
    """Follow a branch, and switch at its period doublings, branch points and Hopf points.

    Args:
        build: As for `continuation`.
        ranges: `(low, high)` for one parameter.
        at: As for `continuation`, but with no arrays.
        depth: How many switches may lie between the first branch and another.
        start: As for `continuation`, for the first branch.
        guess: Likewise.
        max_step: As for `continuation`.
        max_steps: As for `continuation`.
        progress: As for `continuation`.

    Returns:
        The branches, by their depth. Of those that a shift in time or a symmetry turns into each
        other, only the first is listed.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        branches = je.bifurcation_diagram(build, {"gain": (-2, 0)}, at={"drive": 0.0})
        assert [branch.solutions.period for branch in branches] == [1, 2]
        ```
    """
    depth = as_count("depth", depth, 0)
    if len(as_ranges(ranges)) != 1:
        raise ValueError("ranges names two parameters, but a diagram has one")
    if any(map(np.ndim, (at or {}).values())):
        raise ValueError("at holds an array, but a diagram is of one network; use continuation")
    options = {"max_step": max_step, "max_steps": max_steps}
    with progress_bar("bifurcation diagram", None, progress) as advance:
        first = continuation(build, ranges, at, start=start, guess=guess, **options)
        if not isinstance(first, Branch):
            raise ValueError("start or guess is a batch, but a diagram starts from one solution")
        branches, newest = [first], [first]
        # Both branches through each of these points are listed, or have been tried.
        used = [start] if isinstance(start, Bifurcation) else []
        for _ in range(depth):
            parents, newest = newest, []
            for parent in parents:
                for point in parent.bifurcations:
                    if point.kind not in BIRTHS:
                        continue
                    others = (x for b in branches if b is not parent for x in b.bifurcations)
                    if any(_are_alike(point, other) for other in (*used, *others)):
                        continue
                    used.append(point)
                    advance(1, f"{len(branches)} branches")
                    born = _other_branch(build, ranges, point, options)
                    if born is not None and not any(_repeats(born, old) for old in branches):
                        branches.append(born)
                        newest.append(born)
    return branches


def _other_branch(
    build: Build, ranges: Mapping, point: Bifurcation, options: dict
) -> Branch | None:
    try:
        if point._site.is_last:  # its own branch is the one born here
            return continuation(build, ranges, point.parameters, guess=point.solution, **options)  # pyright: ignore[reportReturnType]
        return continuation(build, ranges, start=point, **options)  # pyright: ignore[reportReturnType]
    except NoBranchError as error:
        warn(f"bifurcation_diagram: {error}")
        return None


def _are_alike(a: Bifurcation, b: Bifurcation) -> bool:
    if (a.kind, a._site.rank) != (b.kind, b._site.rank):
        return False
    first, second = (np.asarray(point.parameters[a.varied[0]]) for point in (a, b))
    apart = abs(first - second) / (a._site.width + abs(first))
    if not apart < np.finfo(first.dtype).eps ** 0.5:
        return False
    if a.kind == "hopf":  # one may end a branch of cycles, whose exponents are not comparable
        return np.allclose(a.frequency, b.frequency, _SAME_PERIOD, 0)
    same_period = np.allclose(_period(a.solution), _period(b.solution), _SAME_PERIOD, 0)
    return same_period and _agree(a._site.exponents, b._site.exponents)


def _period(solutions: PyTree) -> ArrayLike:
    return getattr(solutions, "period", 0)  # equilibria have none


def _repeats(a: Branch, b: Branch) -> bool:
    """Whether two branches have the same events and ends, in either order."""
    if (a.kind, a.closed) != (b.kind, b.closed):
        return False
    events = a.bifurcations, b.bifurcations
    if len(events[0]) != len(events[1]):
        return False
    if not all(any(_are_alike(x, y) for y in events[1]) for x in events[0]):
        return False
    if a.closed:
        return bool(events[0])
    (name,) = a.varied
    periods = [np.broadcast_to(_period(x.solutions), len(x))[[0, -1]] for x in (a, b)]
    return any(
        np.allclose(a.parameters[name][[0, -1]], b.parameters[name][order])
        and np.allclose(periods[0], periods[1][order], _SAME_PERIOD, 0)
        and _agree(a._points.exponents[[0, -1]], b._points.exponents[order])
        for order in ([0, -1], [-1, 0])
    )


def _agree(a: ArrayLike, b: ArrayLike) -> bool:
    """Whether the exponents agree, as far as both are known."""
    first, second = (np.clip(np.real(x), -_LARGEST_EXPONENT, _LARGEST_EXPONENT) for x in (a, b))
    count = min(first.shape[-1], second.shape[-1])
    return not np.any(abs(first[..., :count] - second[..., :count]) > _SAME_EXPONENT)
