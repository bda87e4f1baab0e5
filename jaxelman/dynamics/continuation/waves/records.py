"""What a point of a branch of oscillations keeps, and how it shows that the branch is ending."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from ...oscillations.collocation import Entries, Linearisation
from ...oscillations.curve import Curve
from ..paths.kinds import End
from .layout import Vector
from .stability import WaveStability

# A period grows without bound if it grows by this factor while the parameter moves by less than
# this share of its range. So it does in a canard explosion too, but there the curve does not spend
# this share of its time within that share of its swing from one state.
_PERIOD_GROWTH, _STANDSTILL, _LINGERING, _NEARBY = 1.25, 1e-3, 0.25, 0.02
# Near a frequency whose period is a few whole steps, a discrete network's curve can fold without
# end. We give up once its harmonics have grown by this factor more than a change of frequency
# explains, which is e for each of so many radians, and are so many for each digit of accuracy.
_SHARPENING, _RADIANS, _HARMONICS_A_DIGIT = 2.5, 0.05, 20
# An entry this much smaller than the largest may be the noise of a linear solve.
_LEAST_UNIT = 1e-9


class Travel(NamedTuple):
    """What a leg has met so far.

    Attributes:
        extremes: The least and the greatest value of each entry of the state.
        value: Where the parameter last moved to.
        period: The shortest period since then.
        frequency: That of the last curve.
        harmonics: How many the earlier curves let one expect of it.
    """

    extremes: Float[np.ndarray, "2 n"]
    value: float = math.inf
    period: float = math.inf
    frequency: float = 0.0
    harmonics: float = math.inf

    @classmethod
    def none(cls, size: int) -> Self:
        return cls(np.tile([[np.inf], [-np.inf]], size))

    def onward(self, linear: Linearisation, value: float, width: float) -> "Travel":
        states, curve = linear.states, linear.curve
        low, high = self.extremes
        extremes = np.array([np.minimum(low, states.min(0)), np.maximum(high, states.max(0))])
        change = abs(curve.frequency - self.frequency) / min(_RADIANS, curve.frequency / 4)
        last = curve.frequency, min(curve.highest, self.harmonics * np.exp(change))
        if abs(value - self.value) > _STANDSTILL * width:
            return Travel(extremes, value, curve.period, *last)
        return Travel(extremes, self.value, min(self.period, curve.period), *last)

    def is_breaking_up(self, highest: int, rtol: float) -> bool:
        most = max(_SHARPENING * self.harmonics, -_HARMONICS_A_DIGIT * math.log10(rtol))
        return bool(highest > most)

    def units(self, linear: Linearisation) -> Entries:
        """How far each entry has moved, unless the rounding of what reaches it hides that."""
        low, high = self.extremes
        units = np.maximum(high - low, linear.rounding / linear.collocation.epsilon**0.75)
        return np.maximum(units, _LEAST_UNIT * units.max() or 1)

    def is_slowing_down(self, linear: Linearisation) -> bool:
        """Whether the period grows without bound, as near a homoclinic orbit."""
        if not linear.curve.period > _PERIOD_GROWTH * self.period:
            return False
        states = linear.states / linear.units
        slowest = states[abs(np.diff(states, axis=0)).max(1).argmin()]
        return bool((abs(states - slowest).max(1) < _NEARBY).mean() > _LINGERING)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WaveRecord:
    """The `memory` of a point.

    Attributes:
        curve: With all its harmonics, in float64.
        phase_normal: Of the plane that fixes the phase along a self-sustained branch, or None.
        rtol: The error that its neighbours aim for. It is larger if the curve has corners.
        stability: Its exponents.
        wave: The `Oscillation` that users get, once it is solved.
        end: Why a leg can go no further, or None.
        needed: The highest harmonic that its neighbours begin with. None stands for all.
    """

    curve: Curve
    phase_normal: Vector | None
    travel: Travel
    rtol: float
    stability: WaveStability | None = None
    wave: Any = None
    end: End | None = None
    needed: int | None = None
