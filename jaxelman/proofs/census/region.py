"""A box that holds every periodic orbit.

A periodic state is the image of another, so any box that holds all orbits may be cut down to its
own image. Where that leaves a side unbounded, as a leak does, the step's bounded parts are held
fixed. What remains obeys `|s'| <= M |s| + c`, which bounds |s| on a cycle if `I - M` is an
M-matrix.
"""

import numpy as np

from ...intervals.arithmetic import Interval
from ...intervals.jaxprs.enclosure import FunctionEnclosure
from ...intervals.matrix_bounds import solution_bound

# A box is replaced by its image for as long as some side shrinks to this share, at most so often.
_STILL_SHRINKING, _MOST_IMAGES = 0.999, 500


def bounding_region(step: FunctionEnclosure, inputs: Interval, known: Interval) -> Interval:
    """Narrow a `known` box, which may be infinite, for all inputs within the box `inputs`."""
    box = _images(step, inputs, known)
    if np.isfinite(box.magnitude).all():
        return box
    origin = Interval.of(np.zeros((1, len(box))))
    growth = step.with_bounded_parts_fixed(box[None], inputs[None])
    gains = growth.slopes(box[None] | origin, inputs[None])[1][0].magnitude
    forcing = growth.values(origin, inputs[None])[0].magnitude
    return _images(step, inputs, box & Interval.around(0, solution_bound(gains, forcing)))


def _images(step: FunctionEnclosure, inputs: Interval, box: Interval) -> Interval:
    for _ in range(_MOST_IMAGES):
        before, box = box, box & step.values(box[None], inputs[None])[0]
        width = box.high - box.low
        if np.any(width < 0) or not np.any(width < _STILL_SHRINKING * (before.high - before.low)):
            break
    return box
