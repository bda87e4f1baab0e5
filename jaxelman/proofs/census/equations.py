"""The equations of a whole cycle, for branch and prune.

With each step in Lur'e form (`intervals/jaxprs/separation.py`), the states drop out. What is left
is `z = W f(z) + bias`, in the arguments z of all nonlinearities at all steps. Those are the
equations of a network at rest, so the search is that of `equilibria`. It treats all steps at once,
as multiple shooting does, and so isolates orbits however unstable they are.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from ...intervals.arithmetic import TINY, Interval
from ...intervals.branch_and_prune import SHORTEST_SIDE, Points, cut_evenly
from ...intervals.jaxprs.enclosure import FunctionEnclosure
from ...intervals.jaxprs.separation import Separation
from ...intervals.krawczyk import krawczyk
from .linear_part import LinearPart
from .nonlinear_part import NonlinearPart

# With this many unknowns, one box takes a fifth of a second.
MAX_UNKNOWNS = 1024
# With more arguments than this for each entry of the state, it is quicker to cut the states.
_MOST_ARGUMENTS = 3
# The entries of the matrices of one batch of boxes.
_BATCH_ENTRIES = 2**19
# A round passes bounds on by one step. There is one for this many steps, but at least two.
_STEPS_PER_ROUND = 4
# Each step's sides count this much less than those of the step before. So cuts start in one place,
# from which narrowing spreads them, and not in several whose numbers of boxes would multiply.
_LATER_STEP = 0.8
# What one box spends on each entry of an array in the step, beside an entry of a matrix.
_WORK_PER_ENTRY = 8


@dataclasses.dataclass(frozen=True)
class CycleEquations:
    """It is a `BoxEquations`. Of the shifts of an orbit by whole periods, it may keep only one.

    Attributes:
        box: Holds the z of every cycle within the region.
        region: For the states of all steps.
        period: That of the input, in steps.
    """

    linear: LinearPart
    nonlinear: NonlinearPart
    box: Interval
    region: Interval
    period: int

    @classmethod
    def of(cls, step: FunctionEnclosure, inputs: Interval, multiple: int, region: Interval) -> Self:
        """For cycles of a `multiple` of the input's period, in a finite region."""
        period, inputs = len(inputs), inputs.tile(multiple, 1)
        most = min(_MOST_ARGUMENTS * step.size * len(inputs), MAX_UNKNOWNS)
        for parts in filter(None, (Separation.of(step), Separation.whole(step))):
            box = parts.arguments.values(region[None], inputs).reshape(-1)
            values = (parts.linear.size - step.size) * len(inputs)
            if max(len(box), values) <= most and np.isfinite(box.magnitude).all():
                if (linear := LinearPart.of(parts, inputs)) is not None:
                    return cls(
                        linear, NonlinearPart(parts, inputs), box, region.tile(len(inputs)), period
                    )
        raise ValueError(f"a cycle has over {MAX_UNKNOWNS} unknowns")

    @property
    def batch_size(self) -> int:
        return max(_BATCH_ENTRIES // (len(self.box) + 6) ** 2, 2)

    @property
    def work_per_box(self) -> float:
        """For the enclosures of each step and for the matrices, in units of some 30 ns."""
        unknowns, functions = len(self.box), self.nonlinear.functions
        entries = sum(
            each.size for f in functions for each in f.instructions.values() if each.operation
        )
        per_step = _WORK_PER_ENTRY * entries * (1 + self.nonlinear.width / 8)
        enclosures = len(self.nonlinear.inputs) * per_step * (1 + self._rounds / 4)
        return enclosures + (unknowns + 4) ** 2 * (1 + unknowns / 100)

    @property
    def period_size(self) -> int:
        """The number of unknowns in one period of the input."""
        return self.period * self.nonlinear.width

    def states(self, boxes: Interval) -> Interval:
        """Enclose the states, (K, steps, n), of the cycles in these boxes."""
        states = self.linear.states(self.nonlinear.values(boxes))
        return states.reshape(len(boxes), len(self.nonlinear.inputs), -1)

    def narrow(self, boxes: Interval) -> Interval:
        linear, starts = self.linear, np.s_[:, :: self.period_size]
        for _ in range(self._rounds):
            if not len(boxes):
                break
            x = self.nonlinear.values(boxes)
            is_outside = linear.states(x).apart_from(self.region).any(-1)
            boxes = boxes & linear.arguments(x) & linear.forwards(x, boxes)
            # Some shift of every orbit starts where its first argument is least.
            boxes.low[starts] = np.maximum(boxes.low[starts], boxes.low[:, :1])
            boxes.high[:, 0] = boxes.high[starts].min(1)
            allowed = linear.backwards(x, boxes)
            is_kept = ~(
                is_outside | (boxes.low > boxes.high).any(-1) | allowed.apart_from(x).any(-1)
            )
            boxes = boxes[is_kept]
            if len(boxes):
                boxes = self.nonlinear.trimmed(boxes, allowed[is_kept])
        return boxes[~(boxes.low > boxes.high).any(-1)]

    def krawczyk(self, centre: Points, radius: Points) -> tuple[Interval, Bool[np.ndarray, " K"]]:
        if not len(centre):
            return Interval.of(centre).copy(), np.zeros(0, bool)
        ones, lines = Interval.of(np.ones(len(self.box))), self.nonlinear.lines(centre, radius)
        return krawczyk(ones, *self.linear.arguments, lines, centre, radius)

    def halve(self, boxes: Interval, allowed: Bool[np.ndarray, "K n"]) -> Interval:
        """Cut the side that bends the equations most."""
        count, width, influence = len(boxes), self.nonlinear.width, self._influence
        # Where an effect has no bound, the lengths decide.
        bends = (np.nan_to_num(self.nonlinear.bends(boxes), posinf=0) * influence[..., None]).sum(2)
        scores = bends + np.square(boxes.radius / self._scale).reshape(bends.shape)
        scores = (scores * _LATER_STEP ** np.arange(len(influence))[:, None]).reshape(count, -1)
        sides, rows = np.where(allowed, scores, -1).argmax(-1), np.arange(count)
        steps, entries = np.divmod(sides, width)
        z, u = (
            boxes.reshape(count, -1, width)[rows, steps].tile(2, 1, 1),
            self.nonlinear.inputs[steps].tile(2, 1),
        )

        def effect(halves: Interval) -> np.ndarray:
            z[:, rows, entries] = halves
            radii = self.nonlinear.step_values(z.reshape(-1, width), u).radius.reshape(2, count, -1)
            moved = (np.where(np.isfinite(radii).all(0), radii, 0) * influence[steps]).sum(-1)
            return moved + 2 * halves.radius / self._scale[sides]

        return cut_evenly(boxes, sides, effect)

    def least_radius(self, boxes: Interval) -> Float[np.ndarray, "*batch n"]:
        share = max(SHORTEST_SIDE, self._rounding / 8)
        return share * boxes.magnitude + SHORTEST_SIDE * self._scale

    def blur(self, boxes: Interval) -> Points:
        return np.sqrt(self._rounding) * (self._scale + boxes.magnitude)

    @property
    def _rounds(self) -> int:
        return max(len(self.nonlinear.inputs) // _STEPS_PER_ROUND, 2)

    @property
    def _rounding(self) -> float:
        return self.nonlinear.parts.linear.rounding

    @functools.cached_property
    def _scale(self) -> Float[np.ndarray, " n"]:
        """The usual size of each unknown's changes."""
        return np.where(self.box.radius > np.sqrt(TINY), self.box.radius, 1)

    @functools.cached_property
    def _influence(self) -> Float[np.ndarray, "steps m"]:
        """How much the equations move with each value."""
        sizes = self.linear.arguments.matrix.magnitude / self._scale[:, None]
        return sizes.sum(0).reshape(len(self.nonlinear.inputs), -1)
