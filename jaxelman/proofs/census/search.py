"""Enclose every orbit of some periods by branch and prune, and list each once.

Each divisor of a period has its own search, which keeps the orbits whose least period it is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...batching.host import report_progress
from ...dynamics.attractors.distinct import divisors
from ...intervals.arithmetic import Interval
from ...intervals.branch_and_prune import IsolatedZeros, branch_and_prune, merge
from ...intervals.jaxprs.enclosure import FunctionEnclosure
from ...models.base import AbstractNetwork
from ..contraction.gated import gated_layers, invariant_box
from ..orbits.steps import Rows
from .equations import MAX_UNKNOWNS, CycleEquations
from .region import bounding_region

# The operations that the default budget allows, about 40 seconds' worth, and its most boxes.
_DEFAULT_WORK, _MOST_BOXES = 1.2e9, 2e6


class Census(NamedTuple):
    """The orbits that were isolated.

    Attributes:
        enclosures: For each, its states over its least period, (steps, n).
        region: The box that was searched, if one was.
        reasons: For each multiple of the input's period whose search did not finish, why not.
    """

    enclosures: list[Interval]
    region: Interval | None
    reasons: dict[int, str]

    @property
    def reason(self) -> str:
        """Why the list may be incomplete, or ""."""
        return next(iter(self.reasons.values()), "")


def take_census(
    network: AbstractNetwork,
    step: FunctionEnclosure,
    inputs: Rows,
    multiples: Sequence[int],
    region: Interval | None = None,
    max_boxes: int | None = None,
    effort: float = 1.0,
) -> Census:
    """Search `region`, or all of space. By default the budget is `effort` times the usual one."""
    multiples = sorted({divisor for multiple in multiples for divisor in divisors(multiple)})
    too_large = f"the period times the size of the state is over {MAX_UNKNOWNS:,}"
    if len(inputs) * step.size > MAX_UNKNOWNS:
        return Census([], region, dict.fromkeys(multiples, too_large))
    drive = Interval.relative(inputs, step.rounding)
    known = Interval.everything(step.size) if region is None else region
    if gated_layers(network):  # whose gates never quite close, which intervals cannot tell
        known &= invariant_box(network, abs(inputs).max(0))
    box = bounding_region(step, Interval(drive.low.min(0), drive.high.max(0)), known)
    if np.any(box.low > box.high):
        return Census([], region, {})
    if not np.isfinite(box.high - box.low).all():
        reason = "no box was found that holds every orbit; give a region"
        return Census([], region, dict.fromkeys(multiples, reason))

    census, spent = Census([], box if region is None else region, {}), 0.0
    for multiple in multiples:
        period = multiple * len(inputs)
        if period * step.size > MAX_UNKNOWNS:
            census.reasons[multiple] = too_large
            continue
        equations = CycleEquations.of(step, drive, multiple, box)
        budget = max_boxes or effort * min(_DEFAULT_WORK / equations.work_per_box, _MOST_BOXES)

        def report(
            examined: int, period: int = period, budget: float = budget, spent: float = spent
        ) -> None:
            report_progress(f"period {period}, {examined:,} boxes", spent + examined / budget)

        allowed = math.ceil(round((1 - spent) * budget, 3))
        search = branch_and_prune(equations, equations.box, allowed, equations.batch_size, report)
        spent += search.examined / budget
        orbits, told_apart = _distinct(search.zeros, multiple, equations.period_size)
        if len(orbits):
            states = equations.states(orbits)
            census.enclosures.extend(each for each in states if not each.apart_from(box).any())
        if search.gave_up:
            census.reasons[multiple] = (
                f"an orbit of period {period} is degenerate or nearly so, or the step may be "
                "discontinuous or undefined there"
            )
        elif search.ran_out:
            census.reasons[multiple] = (
                f"the search of period {period} stopped at its budget, after "
                f"{search.examined:,} boxes; raise max_boxes or narrow the region"
            )
        elif not told_apart:
            census.reasons[multiple] = f"two orbits of period {period} could not be told apart"
    return census


def _distinct(zeros: IsolatedZeros, multiple: int, period_size: int) -> tuple[Interval, bool]:
    """One shift of each cycle that repeats no sooner, and whether all others are accounted for."""
    is_least, told_apart = np.ones(len(zeros.enclosures), bool), True
    for divisor in divisors(multiple)[:-1]:
        shifted = zeros.enclosures.roll(divisor * period_size, 1)
        differs = shifted.apart_from(zeros.enclosures).any(-1)
        # A shifted cycle is a cycle, so it is the same one if it lies where there is only one.
        told_apart &= bool(np.all(differs | shifted.within(zeros.unique_in).all(-1)))
        is_least &= differs

    def all_shifts(boxes: Interval) -> Interval:
        shifts = [boxes[is_least].roll(shift * period_size, 1) for shift in range(multiple)]
        return Interval.concatenate(shifts, 1).reshape(-1, boxes.shape[1])

    shifts = IsolatedZeros(*map(all_shifts, zeros))
    firsts, are_same = merge(shifts)
    return shifts.enclosures[firsts[firsts % multiple == 0]], told_apart and are_same
