"""Sums of shifted and scaled copies of one activation, with the ranges that follow from its own."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from ..intervals.arithmetic import Floats, Interval, quietly

if TYPE_CHECKING:
    from .activations import Activation


@dataclasses.dataclass(frozen=True)
class WeightedSum:
    """`offset + Σ scale * base(gain * x + shift)`, with a `(scale, gain, shift)` in each term.

    Its ranges hold for all numbers within a relative `rounding` of these.
    """

    base: "Activation"
    terms: tuple[tuple[float, float, float], ...]
    offset: float
    rounding: float = 0.0

    @property
    @quietly()
    def bounds(self) -> tuple[float, float]:
        # From the base's fixed bounds: its ranges may close over values that change later.
        extent = self._add_up([Interval(*np.array(self.base.bounds))] * len(self.terms))
        return np.fmax(extent.low, -np.inf), np.fmin(extent.high, np.inf)

    def function(self, x: Floats) -> Floats:
        total = self.offset
        for scale, gain, shift in self.terms:
            total = total + scale * self.base.function(gain * x + shift)
        return total

    def value_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        total = self._add_up([self.base.values(z) for z in self._arguments(low, high)])
        return total.low, total.high

    def slope_range(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        total, rises, falls = Interval.of(0), True, True
        for (scale, gain, _), z in zip(self.terms, self._arguments(low, high), strict=True):
            slopes = self.base.slopes(z)
            total = total + slopes * self._typed(gain) * self._typed(scale)
            sign = np.sign(scale) * np.sign(gain)
            rises = rises & (slopes.low >= 0 if sign >= 0 else slopes.high <= 0)
            falls = falls & (slopes.high <= 0 if sign >= 0 else slopes.low >= 0)
        # Outward rounding carries an end at 0 across it, which would hide that the sum is monotone.
        return (
            np.where(rises, np.fmax(total.low, 0), total.low),
            np.where(falls, np.fmin(total.high, 0), total.high),
        )

    def _typed(self, number: float) -> Interval:
        return Interval.relative(number, self.rounding)

    def _arguments(self, low: Floats, high: Floats) -> list[Interval]:
        z = Interval(low, high)
        return [z * self._typed(gain) + self._typed(shift) for _, gain, shift in self.terms]

    def _add_up(self, values: list[Interval]) -> Interval:
        total = self._typed(self.offset)
        for (scale, _, _), value in zip(self.terms, values, strict=True):
            total = total + value * self._typed(scale)
        return total

    def name(self) -> str:
        def times(factor: float, text: str) -> str:
            return text if factor == 1 else f"{factor:g} {text}"

        def plus(number: float) -> str:
            return f" + {number:g}" if number else ""

        base = f"[{self.base}]" if self.base.recipe else str(self.base)
        terms = (
            times(scale, f"{base}({times(gain, 'x')}{plus(shift)})")
            for scale, gain, shift in self.terms
        )
        return (" + ".join(terms) + plus(self.offset)).replace("+ -", "- ")
