"""The blocks of a sweep's table. A store keeps one file for each block of each variable."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np


class Block(NamedTuple):
    """A box of the table, whose members are also consecutive in flat order."""

    place: tuple[int, ...]  # among the blocks
    box: tuple  # indexes the table's arrays
    members: range


class Blocks(NamedTuple):
    """Boxes of shape `box` that cover a table. Those at its edge may be smaller."""

    shape: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def within(cls, shape: tuple[int, ...], most: int) -> Self:
        """Boxes of even size with at most `most` members, which fill the last axes first."""
        box = []
        for size in reversed(shape):
            box.insert(0, math.ceil(size / math.ceil(size / most)))
            most = max(most // size, 1)
        return cls(shape, tuple(box))

    @property
    def size(self) -> int:
        return math.prod(self.box)

    def each(self) -> Iterator[Block]:
        """The blocks, in the order of their members."""
        counts = (math.ceil(size / side) for size, side in zip(self.shape, self.box, strict=True))
        first = 0
        for place in itertools.product(*map(range, counts)):
            corner = np.multiply(place, self.box).astype(int)
            ends = np.minimum(corner + self.box, self.shape).astype(int)
            count = int((ends - corner).prod())
            box = *map(slice, corner.tolist(), ends.tolist()), ...
            yield Block(place, box, range(first, first + count))
            first += count
