"""The ranges of a function that is applied to each entry of an array, such as an activation."""

import dataclasses
import functools
from typing import Self

import numpy as np

from ..arithmetic import TINY, Floats, Interval, quietly
from .enclosure import FunctionEnclosure
from .listing import NoEnclosure
from .operations import ENTRYWISE
from .tails import beyond

# The line is cut at 0, and into cells that each end half a percent further out than they start.
_POSITIVE_EDGES = np.geomspace(1e-6, 1e6, 5500)
_EDGES = np.r_[-_POSITIVE_EDGES[::-1], 0, _POSITIVE_EDGES]


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """A function of one number. A range on a wide interval is cut to that on the whole line."""

    function: FunctionEnclosure

    @classmethod
    def of(cls, function: FunctionEnclosure) -> Self:
        """Raises `NoEnclosure` unless the function does the same to each entry, on its own."""
        instructions = function.instructions
        for operation, _, size, constant in instructions.values():
            is_own = (
                isinstance(operation, ENTRYWISE) if operation else constant is None or size == 1
            )
            if not is_own or instructions[function.result].size != function.size:
                raise NoEnclosure("more than one entry at a time")
        scalar = {slot: each._replace(size=1) for slot, each in instructions.items()}
        return cls(dataclasses.replace(function, instructions=scalar))

    def value_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        z = Interval(low, high)
        values = self.function.values(z.reshape(-1, 1)).reshape(*z.shape) & self._everywhere[0]
        return values.low, values.high

    def slope_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        z = Interval(low, high).widened(TINY)  # so that a kink at an end has both its slopes
        slopes = self.function.slopes_of_entries(z.reshape(-1, 1)).reshape(*z.shape)
        slopes &= self._everywhere[1]
        return slopes.low, slopes.high

    @functools.cached_property
    @quietly()
    def _everywhere(self) -> list[Interval]:
        """The values and the slopes on the whole line, or NaN."""
        edges = np.r_[-np.inf, _EDGES, np.inf][:, None]
        cells = Interval(edges[:-1], edges[1:])
        found = [self.function.values(cells).copy(), self.function.slopes_of_entries(cells).copy()]
        for end in (0, -1):
            for ranges, tail in zip(found, beyond(self.function, _EDGES[end]), strict=True):
                ranges[end] &= tail
        return [Interval(ranges.low.min(), ranges.high.max()) for ranges in found]
