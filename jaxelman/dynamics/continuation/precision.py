"""Follow again in float64 the branches that float32 cannot resolve.

Rounding moves a solution by `epsilon / |1 - multiplier|`, and a trained network's slow modes have
multipliers within 1e-4 of 1, or far nearer. It also moves an event whose multiplier only grazes
the circle, as where a side branch meets its parent. Such branches are computed in float64 from the
same float32 weights, and their results are rounded.

The other branches stay in float32. It is quicker, and it overlooks that the rounding of the weights
has broken a symmetry.
"""

from collections.abc import Callable

import numpy as np

from .branch import Branch
from .paths.paths import Passage
from .paths.points import Indices


def refine(branches: list[Branch], follow_wide: Callable[[Indices], list[Branch]]) -> list[Branch]:
    """The same branches, with those from `follow_wide` in place of any that are in doubt."""
    doubtful = [member for member, branch in enumerate(branches) if _is_in_doubt(branch)]
    refined = list(branches)
    if doubtful:
        for member, wide in zip(doubtful, follow_wide(np.array(doubtful)), strict=False):
            if _is_better(wide, branches[member]):
                refined[member] = wide
    return refined


def _is_in_doubt(branch: Branch) -> bool:
    is_flat = branch._paths.is_flat
    grazes = any(_is_vertex(x) or is_flat[x.event.row] for x in _passages(branch))
    is_stuck = "stalled" in branch.ends or "no_start" in branch.ends
    return (grazes or is_stuck) and branch._kind.can_widen


def _is_better(wide: Branch, narrow: Branch) -> bool:
    """Not if it fails where the other does not, or sees the gap of a rounded symmetry."""
    if not narrow.success:
        return len(wide) > 0
    return wide.success and (_meets_another(wide) or not _meets_another(narrow))


def _is_vertex(passage: Passage) -> bool:
    event, (before, after) = passage.event, passage.unstable
    return event.is_last or (event.kind == "branch_point" and before == after)


def _meets_another(branch: Branch) -> bool:
    return any(x.event.is_last or x.event.kind == "branch_point" for x in _passages(branch))


def _passages(branch: Branch) -> list[Passage]:
    return branch._paths.passages(branch._member)
