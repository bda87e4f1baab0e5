"""`continuation`: its arguments, and the ways in which a branch starts."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import ArrayLike, PyTree

from ...batching.hardware.threads import free_cores, in_threads
from ...core.contexts import standard_modes
from ...core.progress import progress as progress_bar
from ...core.results import warn_of_failures
from ..orbits.orbit import Orbit
from .arguments import (
    NoBranchError,
    as_cycle,
    as_limits,
    as_ranges,
    as_values,
    require_untraced,
    require_within,
    trace_for_ranges,
)
from .bifurcation import Bifurcation
from .branch import Branch, Branches
from .departures import depart_from
from .discrete.critical import CycleProblem
from .discrete.cycles import Ranges
from .discrete.family import Build, Family
from .discrete.orbits import OrbitBranches
from .discrete.starts import starting_cycles
from .paths.explore import Departure
from .paths.follow import StepLimits
from .paths.kinds import AbstractKind
from .paths.paths import Paths
from .paths.points import Points

MAX_STEP, MAX_STEPS = 1 / 16, 10_000
MAX_BRANCHES = 10**6
# The legs of a chunk advance together. More entries than this would leave the cache.
_CHUNK_ENTRIES = 2**16


@standard_modes
def continuation(
    build: Build,
    ranges: Mapping[str, ArrayLike | tuple | list],
    at: Mapping[str, ArrayLike | list] | None = None,
    *,
    start: Bifurcation | PyTree | None = None,
    guess: Orbit | PyTree | None = None,
    max_step: float = MAX_STEP,
    max_steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> Branch | Branches:
    """Follow a branch of orbits in one parameter, or a curve of bifurcations in two.

    The branch is followed both ways, round folds and whatever its stability, until it leaves the
    range or closes. By default it starts on the orbit that the run from rest reaches. If that run
    does not settle, it starts on the orbit that `periodic_orbit` finds.

    Args:
        build: As for `sweep_grid`. It is called with a traced number for each parameter, and
            returns one network and one period of its input.
        ranges: `(low, high)` for the varied parameter. Two ranges need a bifurcation as `start`.
        at: The other parameters, and the varied one's first value if that is not its low end.
            Arrays give a batch of branches.
        start: A state to run from in place of rest, or a `Bifurcation`, whose parameters are
            taken over. With one range, that gives the branch born at a period doubling or a branch
            point. With two, it gives the point's own curve.
        guess: A state near `states[0]` of the orbit that you want, stable or not. An `Orbit` may
            also span several periods of the input.
        max_step: The most that a parameter changes in a step, as a share of its range.
        max_steps: The most steps in each direction.
        progress: By default a long call shows a bar on a terminal or in a notebook.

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
            kind, departure = depart_from(start, build, checked, values)
            result = Branch(_follow(kind, departure, limits, advance), 0)
    elif len(checked) == 2:
        raise ValueError("two ranges give a curve of bifurcations, so start must be a Bifurcation")
    else:
        hints = {"start": start, "guess": guess}
        hints = {name: hint for name, hint in hints.items() if hint is not None}
        result = _from_orbits(build, checked, values, hints, limits, progress)
    warn_of_failures("continuation", result.result)
    return result


def _follow(
    kind: AbstractKind, start: Departure, limits: StepLimits, advance: Callable[..., None]
) -> Paths:
    def report(here: Points) -> None:
        advance(0, f"{kind.names[-1]} = {here.z[0, -1]:.6g}")

    return Paths(kind, start, limits, report)


def _from_orbits(
    build: Build,
    ranges: Ranges,
    values: dict[str, np.ndarray],
    hints: dict[str, PyTree],
    limits: StepLimits,
    progress: bool | None,
) -> Branch | Branches:
    ((name, ends),) = ranges.items()
    first = values.get(name, np.asarray(ends[0]))
    require_within(name, first, ends)
    shape = _batch_shape({key: value.shape for key, value in values.items()})
    family, fixed = trace_for_ranges(build, ranges, values)
    hints = dict(_as_hint(family, *hint) for hint in hints.items())
    ranks = {key: 1 + (key == "cycle") for key in hints}
    shape = _batch_shape({"at": shape} | {key: hints[key].shape[: -ranks[key]] for key in hints})

    def each(array: np.ndarray, rank: int = 0) -> np.ndarray:
        core = array.shape[array.ndim - rank :]
        return np.broadcast_to(array, shape + core).reshape(-1, *core)

    p = each(first.astype(family.types[1].dtype))[:, None]
    fixed = {key: each(value) for key, value in fixed.items()}
    hints = {key: each(hint, ranks[key]) for key, hint in hints.items()}
    branches = np.empty(len(p), object)

    def follow_chunk(chunk: tuple[OrbitBranches, np.ndarray, np.ndarray]) -> int:
        kind, members, cycles = chunk
        z = np.concatenate([cycles.reshape(len(members), -1), p[members]], 1)
        paths = _follow(kind, Departure.both_ways(kind.solve(members, z)), limits, advance)
        for member in members.tolist():
            branches[member] = Branch(paths, member)
        return len(members)

    with progress_bar("continuation", len(p) if shape else None, progress) as advance:
        if "cycle" in hints:
            groups = [(np.arange(len(p)), hints["cycle"])]
        else:
            groups = starting_cycles(family, p, fixed, hints)
        for members, cycles in groups:
            kind = OrbitBranches(
                family, CycleProblem(cycles.shape[1], 1), ranges, fixed, len(members)
            )
            together = kind.in_threads and len(members) > 1
            cores = free_cores() if together else 1
            count = min(math.ceil(cycles.size / _CHUNK_ENTRIES / cores) * cores, len(members))
            chunks = [(kind, members[c::count], cycles[c::count]) for c in range(count)]
            for done in in_threads(follow_chunk, chunks, together):
                advance(done)
    if shape:
        return Branches(branches.reshape(shape))
    if not len(branches[0]):
        raise NoBranchError(
            f"no isolated orbit was found at {name} = {first:g}, so the branch has no start; try "
            "another first value in `at`, or a guess"
        )
    return branches[0]


def _batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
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


def _as_hint(family: Family, name: str, hint: PyTree) -> tuple[str, np.ndarray]:
    """A flat `start` or `guess`, or the `cycle` of an orbit."""
    if isinstance(hint, Bifurcation):
        raise TypeError("guess is a Bifurcation; pass it as start, or pass its solution")
    if isinstance(hint, Orbit):
        return "cycle", np.asarray(as_cycle(family, name, hint))
    network, inputs = family.types
    return name, np.asarray(network.as_state(name, hint, inputs.dtype))
