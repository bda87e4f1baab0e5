"""`continuation`: its arguments, and the ways in which a branch starts."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ...batching.hardware.threads import in_threads
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from ...core.results import warn_of_failures
from .arguments import (
    NoBranchError,
    as_limits,
    as_ranges,
    as_values,
    require_untraced,
    require_within,
)
from .bifurcation import Bifurcation
from .branch import Branch, Branches
from .choice import choose_family
from .departures import depart_from
from .families import BranchStarts, Build, Hint, Ranges
from .paths.explore import Departure
from .paths.follow import StepLimits
from .paths.kinds import AbstractKind
from .paths.paths import Paths
from .paths.points import Indices, Points
from .precision import refine

MAX_STEP, MAX_STEPS = 1 / 16, 10_000
MAX_BRANCHES = 10**6


@standard_modes
def continuation(
    build: Build,
    ranges: Mapping[str, ArrayLike | tuple | list],
    at: Mapping[str, ArrayLike | list] | None = None,
    *,
    start: Bifurcation | PyTree | None = None,
    guess: PyTree | None = None,
    max_step: float = MAX_STEP,
    max_steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> Branch | Branches:
    """Follow a branch of solutions in one parameter, or a curve of bifurcations in two.

    The branch is followed both ways, round folds and whatever its stability, until it leaves the
    range or closes. By default it starts on the solution that the run from rest reaches. If that
    run does not settle, it starts on an orbit or an equilibrium that Newton's method finds.

    Args:
        build: It is called with a traced number for each parameter. For orbits it returns one
            discrete network and one period of its input, as for `sweep_grid`. For equilibria and
            self-sustained oscillations it returns a delayed network, and for forced oscillations
            `(network, inputs_of_t, period)`.
        ranges: `(low, high)` for the varied parameter. Two ranges need a bifurcation as `start`.
        at: The other parameters, and the varied one's first value if that is not its low end.
            Arrays give a batch of branches.
        start: A state or history to run from in place of rest, or a `Bifurcation`, whose
            parameters are taken over. With one range, that gives the branch born at a period
            doubling, a branch point or a Hopf point. With two, it gives the point's own curve.
        guess: A state near the equilibrium, or near `states[0]` of the orbit, that you want, stable
            or not. Or a solution: an `Equilibrium`, an `Oscillation`, or an `Orbit`, which may span
            several periods of the input.
        max_step: The most that a parameter changes in a step, as a share of its range.
        max_steps: The most steps in each direction.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Branch`, or `Branches` for a batch.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        (flip,) = je.continuation(build, {"gain": (-2, 0)}, at={"drive": 0.0}).bifurcations
        doubled = je.continuation(build, {"gain": (-2, 0)}, start=flip)
        assert np.allclose(abs(doubled.where(gain=-2).states), 0.957504)
        ```
    """
    checked, values, limits = as_ranges(ranges), as_values(at), as_limits(max_step, max_steps)
    if start is not None and guess is not None:
        raise ValueError("start and guess were given, but at most one was expected")
    require_untraced((start, guess))
    if isinstance(start, Bifurcation):
        with progress_bar("continuation", None, progress) as advance:
            result = _from_bifurcation(start, build, checked, values, limits, advance)
    elif len(checked) == 2:
        raise ValueError("two ranges give a curve of bifurcations, so start must be a Bifurcation")
    elif isinstance(guess, Bifurcation):
        raise TypeError("guess is a Bifurcation; pass it as start, or pass its solution")
    else:
        hint = ("start", start) if guess is None else ("guess", guess)
        result = _from_solutions(build, checked, values, hint, limits, progress)
    warn_of_failures("continuation", result.result)
    return result


def follow_branches(
    kind: AbstractKind, start: Departure, limits: StepLimits, advance: Callable[..., None]
) -> Paths:
    def report(here: Points) -> None:
        advance(0, f"{kind.names[-1]} = {here.z[0, -1]:.6g}")

    return Paths(kind, start, limits, report)


def _from_bifurcation(
    point: Bifurcation,
    build: Build,
    ranges: Ranges,
    values: dict[str, np.ndarray],
    limits: StepLimits,
    advance: Callable[..., None],
) -> Branch:
    def follow(wide: bool) -> list[Branch]:
        kind, departure = depart_from(point, build, ranges, values, wide)
        return [Branch(follow_branches(kind, departure, limits, advance), 0)]

    def follow_wide(_members: Indices | None = None) -> list[Branch]:
        with contextlib.suppress(NoBranchError):  # rounded weights may have broken its symmetry
            return follow(True)
        return []

    if point._site.is_wide and (found := follow_wide()):
        return found[0]
    return refine(follow(False), follow_wide)[0]


def _from_solutions(
    build: Build,
    ranges: Ranges,
    values: dict[str, np.ndarray],
    named_hint: tuple[str, PyTree],
    limits: StepLimits,
    progress: bool | None,
) -> Branch | Branches:
    ((name, ends),) = ranges.items()
    first = values.get(name, np.asarray(ends[0]))
    require_within(name, first, ends)
    shape = batch_shape({key: value.shape for key, value in values.items()})
    fixed = {key: value for key, value in values.items() if key != name}
    family = choose_family(build, ranges, fixed, named_hint[1])

    def each(array: np.ndarray, batch_axes: int) -> np.ndarray:
        if callable(array):  # a history, which all members share
            return array
        core = array.shape[batch_axes:]
        return np.broadcast_to(array, shape + core).reshape(math.prod(shape), *core)

    hint = None
    if named_hint[1] is not None:
        key, value, own = family.as_hint(*named_hint)
        shape = batch_shape({"at": shape, named_hint[0]: own})
        hint = Hint(key, jax.tree.map(lambda x: each(x, len(own)), value), (math.prod(shape),))
    p = each(first, first.ndim).astype(float)[:, None]
    fixed = {key: each(value, value.ndim) for key, value in fixed.items()}

    def follow_wide(members: Indices) -> list[Branch]:
        some, value = jax.tree.map(lambda x: x[members], (fixed, hint and hint.value))
        own = hint and Hint(hint.name, value, members.shape)
        starts = family.widened().starts(p[members], some, own)
        return _follow_members(starts, limits, lambda _, text="": advance(0, text))

    with progress_bar("continuation", len(p) if shape else None, progress) as advance:
        found = _follow_members(family.starts(p, fixed, hint), limits, advance)
        branches = np.fromiter(refine(found, follow_wide), object)
    if shape:
        return Branches(branches.reshape(shape))
    if not len(branches[0]):
        raise NoBranchError(
            f"no isolated {family.noun} was found at {name} = {first:g}, so the branch has no "
            "start; try another first value in `at`, or a guess"
        )
    return branches[0]


def _follow_members(
    starts: Iterable[list[BranchStarts]], limits: StepLimits, advance: Callable[..., None]
) -> list[Branch]:
    """The branches of all members, in their order."""
    branches = {}

    def follow_chunk(chunk: BranchStarts) -> int:
        paths = follow_branches(chunk.kind, Departure.both_ways(chunk.solve()), limits, advance)
        for member in chunk.members.tolist():
            branches[member] = Branch(paths, member)
        return len(chunk.members)

    for chunks in starts:
        together = len(chunks) > 1 and chunks[0].kind.in_threads
        for done in in_threads(follow_chunk, chunks, together):
            advance(done)
    return [branches[member] for member in sorted(branches)]


def batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        shape = np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"the batch axes do not broadcast: {found}") from None
    if not 0 < math.prod(shape) <= MAX_BRANCHES:
        raise ValueError(
            f"the batch has shape {shape}, but 1 to {MAX_BRANCHES:,} branches were expected"
        )
    return shape
