"""Find equilibria: by branch and prune, and by Newton's method where that does not finish."""

from typing import NamedTuple

import numpy as np

from ...batching.host import report_progress
from ...intervals.arithmetic import Interval
from ...intervals.branch_and_prune import (
    IsolatedZeros,
    branch_and_prune,
    isolate_by_inflation,
    merge,
)
from .bounds import bounding_box
from .equations import Equations
from .newton import Rows, distinct, guess_equilibria, newton_step

# With no bound on the equilibria, the search covers this many times each neuron's usual size.
_UNBOUNDED_REACH = 100
# The operations that the default budget allows, about 10 seconds' worth, and its most boxes.
_DEFAULT_WORK, _MOST_BOXES = 5e8, 2e6


class FoundEquilibria(NamedTuple):
    """The equilibria that a search found, sorted by their coordinates.

    Attributes:
        points: In floating point.
        enclosures: Disjoint boxes with one equilibrium each, or infinite for an unproved point.
        examined: The number of boxes that it took.
        reason: Why the list may be incomplete, or "".
    """

    points: Rows
    enclosures: Interval
    examined: int
    reason: str


def default_budget(size: int) -> int:
    """A number of boxes that takes about the same time at any size."""
    work_per_box = (size + 4) ** 2 * (1 + size / 200)  # products by BLAS count from 200 neurons
    return int(min(_MOST_BOXES, _DEFAULT_WORK / work_per_box)) + 1


def find_equilibria(
    equations: Equations, region: Interval | None, max_boxes: int
) -> FoundEquilibria:
    """Search `region`, or all of space."""
    size = equations.size
    box, reason = _search_box(equations, region)
    found, examined = [], 0
    if not equations.obstacle:

        def report(examined: int) -> None:
            report_progress(f"{examined} boxes, of at most {max_boxes}", examined / max_boxes)

        search = branch_and_prune(equations, box, max_boxes, equations.batch_size, report)
        found, examined = [search.zeros], search.examined
        if search.gave_up:
            reason = "an equilibrium is degenerate, or nearly so"
        elif search.ran_out:
            reason = f"the search stopped after {examined} boxes; raise max_boxes"

    guesses = np.zeros((0, size))
    if reason:
        guesses = guess_equilibria(equations, box)
        guesses = distinct(equations, guesses, IsolatedZeros.join(found, size).enclosures)
    if not equations.obstacle:
        zeros, proved = isolate_by_inflation(equations, Interval.of(guesses))
        found.append(zeros)
        guesses = guesses[~proved]
    zeros = IsolatedZeros.join(found, size)
    firsts, told_apart = merge(zeros)
    enclosures = zeros.enclosures[firsts]
    if not (reason or told_apart):
        reason = "two equilibria could not be told apart"
    guesses = distinct(equations, guesses, enclosures)
    if region is not None:
        enclosures = enclosures[~enclosures.apart_from(region).any(-1)]
        guesses = guesses[Interval.of(guesses).within(region).all(-1)]

    points = np.concatenate([_polish(equations, enclosures), guesses])
    enclosures = Interval.concatenate([enclosures, Interval.everything(*guesses.shape)])
    # Rounded, so that noise in one coordinate does not decide the order of the next.
    order = np.lexsort((points / equations.scale).round(10).T[::-1])
    return FoundEquilibria(points[order], enclosures[order], examined, reason)


def _search_box(equations: Equations, region: Interval | None) -> tuple[Interval, str]:
    """A finite box to search, and why the equilibria are not proved to lie in it."""
    reason = equations.obstacle
    box = Interval.everything(equations.size) if reason else bounding_box(equations)
    box &= Interval.everything(equations.size) if region is None else region
    if np.isfinite(box.high - box.low).all():
        return box, reason
    if reason:
        swing = np.where(equations.swing > 0, equations.swing, equations.scale)
        usual = Interval.around(equations.bias * equations.time_constants, 1.5 * swing)
    else:
        usual = Interval.around(0, _UNBOUNDED_REACH * (1 + equations.scale))
    box = box & usual & Interval.around(0, np.finfo(float).max / 8)
    return box, reason or "no bound on the equilibria was found; give equilibria() a region"


def _polish(equations: Equations, enclosures: Interval) -> Rows:
    """The equilibria of the stored numbers, which the enclosures of all nearby ones blur."""
    parts = np.array_split(enclosures.centre, len(enclosures) // equations.batch_size + 1)
    points = np.concatenate([part - newton_step(equations, part) for part in parts])
    return np.where(Interval.of(points).within(enclosures), points, enclosures.centre)
