"""The nonlinearities x = f(z) of all steps of a cycle, on boxes of shape (K, steps × width)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float

from ...intervals.arithmetic import Interval, above
from ...intervals.branch_and_prune import Points
from ...intervals.jaxprs.enclosure import FunctionEnclosure
from ...intervals.jaxprs.separation import Separation
from ...intervals.krawczyk import Lines, apply, between_lines

Result = TypeVar("Result")

# Each end of a side is moved inwards to within this many bisections of the side's length.
_TRIMMING_BISECTIONS = 4


@dataclasses.dataclass(frozen=True)
class NonlinearPart:
    parts: Separation
    inputs: Interval

    @property
    def functions(self) -> list[FunctionEnclosure]:
        return [each for each in (self.parts.curves, self.parts.products) if each is not None]

    @property
    def width(self) -> int:
        """The number of arguments at one step."""
        return self.functions[0].size

    def step_values(self, z: Interval, u: Interval) -> Interval:
        """f of single steps, with a row of arguments and inputs for each."""
        return Interval.concatenate([function.values(z, u) for function in self.functions], -1)

    def values(self, boxes: Interval) -> Interval:
        return self._at_each_step(self.step_values, boxes).reshape(len(boxes), -1)

    def bends(self, boxes: Interval) -> Float[np.ndarray, "K steps m width"]:
        """Roughly how far each side takes each value from a straight line."""
        found = [self._at_each_step(function.slopes, boxes) for function in self.functions]
        values, slopes = (Interval.concatenate([*each], 1) for each in zip(*found, strict=True))
        radii = boxes.radius.reshape(-1, 1, self.width)
        bends = np.fmin(slopes.radius * radii, values.radius[..., None])
        return bends.reshape(len(boxes), len(self.inputs), -1, self.width)

    def trimmed(self, boxes: Interval, allowed: Interval) -> Interval:
        """Cut off the ends of each side on which a curve takes none of the `allowed` values."""
        if (curves := self.parts.curves) is None:
            return boxes
        sides = boxes.reshape(-1, self.width)
        allowed = allowed.reshape(len(sides), -1)[:, : len(self.parts.reads)]
        ends = np.stack([sides.low, sides.high])
        ruled_out, kept = ends, ends[::-1]
        for _ in range(_TRIMMING_BISECTIONS):
            middle = ruled_out / 2 + kept / 2
            pieces = Interval(np.minimum(ruled_out, middle), np.maximum(ruled_out, middle))
            values = self._at_each_step(curves.values, pieces).reshape(2, *allowed.shape)
            is_out = self._any_reader(values.apart_from(allowed))
            ruled_out, kept = np.where(is_out, middle, ruled_out), np.where(is_out, kept, middle)
        return Interval(*ruled_out).reshape(*boxes.shape)

    def lines(self, centre: Points, radius: Points) -> Lines:
        """A chord for each curve, and the mean value form for each product."""
        count, length, width = len(centre), len(self.inputs), self.width
        centre, radius, found = centre.reshape(-1, width), radius.reshape(-1, width), []
        if (curves := self.parts.curves) is not None:
            values = functools.partial(self._by_curve, curves.values)
            slopes = functools.partial(self._by_curve, curves.slopes_of_entries)
            reads = self.parts.reads
            chord, intercept, stray = between_lines(
                values, slopes, centre[:, reads], radius[:, reads]
            )
            found.append((chord[..., None] * self._readers, intercept, stray * radius[:, reads]))
        if (products := self.parts.products) is not None:
            ranges = self._at_each_step(products.slopes, Interval.around(centre, radius))[1]
            stray = above(apply(ranges.radius, radius), width)
            at_centre = self._at_each_step(products.values, Interval.of(centre))
            found.append((ranges.centre, at_centre.widened(stray), stray))
        slopes, intercepts, strays = zip(*found, strict=True)
        slopes = np.concatenate(slopes, 1)
        whole, k = np.zeros((count, length, slopes.shape[1], length, width)), np.arange(length)
        whole[:, k, :, k] = slopes.reshape(count, length, -1, width).swapaxes(0, 1)
        return Lines(
            lambda matrix: matrix @ whole.reshape(count, -1, length * width),
            Interval.concatenate([*intercepts], 1).reshape(count, -1),
            apply(abs(slopes), radius).reshape(count, -1),
            np.concatenate(strays, 1).reshape(count, -1),
        )

    @functools.cached_property
    def _readers(self) -> Float[np.ndarray, "curves width"]:
        """1 where a curve reads an argument."""
        return np.eye(self.width)[self.parts.reads]

    def _any_reader(self, flags: np.ndarray) -> Bool[np.ndarray, "..."]:
        return flags @ self._readers > 0

    def _by_curve(self, function: Callable[..., Interval], own: Interval) -> Interval:
        """Call a function of the curves, given each curve's own argument."""
        z = Interval.of(np.zeros((*own.shape[:-1], self.width))).copy()
        z[..., self.parts.reads] = own
        return self._at_each_step(function, z).reshape(*own.shape)

    def _at_each_step(
        self, function: Callable[[Interval, Interval], Result], z: Interval
    ) -> Result:
        """Call a function of one step's arguments and input, with each step of a box as a row."""
        rows = z.reshape(-1, self.width)
        return function(rows, self.inputs.tile(len(rows) // len(self.inputs), 1))
