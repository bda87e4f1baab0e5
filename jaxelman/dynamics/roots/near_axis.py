"""The roots that decide stability: all unstable ones, and the first few stable ones.

Continuation needs them at every point of a branch, and has good guesses from the point before.
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import numpy as np

from .count import Characteristic, ContourFailure, Numbers
from .guesses import has_lambert_roots, lambert_roots
from .located import RESOLUTION, rightmost_first
from .search import RootSearch

MAX_UNSTABLE = 20_000


def roots_near_axis(
    function: Characteristic, guesses: Numbers | None, stable: int, floor: float
) -> Numbers:
    """All unstable roots and at least `stable` more, rightmost first, or a `ContourFailure`.

    No root left of `floor` is sought. If there are too few others, `floor` itself stands for them.
    """
    if not np.isfinite(function.gains).all():
        raise ContourFailure
    parts = [_of_block(block, guesses, stable, floor) for block in function.blocks()]
    roots = rightmost_first(np.concatenate([roots for roots, _ in parts]))
    roots = roots[roots.real > max(floor, *(line for _, line in parts))]
    wanted = int((roots.real > 0).sum()) + stable
    if len(roots) <= wanted:
        return np.append(roots, np.full(wanted - len(roots), floor))
    # The copies of a multiple root stay together.
    return roots[roots.real >= roots[wanted - 1].real * (1 + RESOLUTION) - function.axis_width]


def _of_block(
    function: Characteristic, guesses: Numbers | None, stable: int, floor: float
) -> tuple[Numbers, float]:
    """Roots of one factor, and a line right of which it has no others."""
    if not function.longest:
        return function.undelayed_roots(), -np.inf
    if not has_lambert_roots(function):
        search = RootSearch(function)
        search.cover_axis(guesses, stable, floor)
        return search.roots, search.complete_above
    gains = np.linalg.eigvals(function.gains.sum(0))
    # An unstable root has `|z + decay| < |gain|`, and each branch adds a turn to its phase.
    turns = np.sqrt(np.maximum(abs(gains) ** 2 - function.decay[0] ** 2, 0)) * function.longest
    turns /= 2 * np.pi
    if 2 * turns.sum() > MAX_UNSTABLE:
        raise ContourFailure
    last = int(turns.max()) + stable // 2 + 2
    roots = lambert_roots(function, gains, np.arange(-last, last + 1))
    line = np.fmax.reduce(roots[[0, -1]].real, None, initial=-np.inf)
    # Mirror the upper half, so that conjugates agree to the last digit.
    upper = roots[roots.imag > function.axis_width]
    reals = roots[abs(roots.imag) <= function.axis_width].real
    return np.concatenate([upper, upper.conj(), reals]), line
