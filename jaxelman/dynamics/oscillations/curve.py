"""A closed curve as a Fourier series, and its values at equally spaced nodes.

The functions here take NumPy's arrays or JAX's. The solver uses the first and its derivative the
second.
"""

import bisect
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float

Coefficients = Complex[Any, "*batch harmonics n"]
NodeValues = Float[Any, "*batch nodes n"]

# An odd number of nodes has no Nyquist mode, which cannot be shifted. Small factors suit the FFT.
_NODE_COUNTS = sorted(
    count
    for a, b, c in np.ndindex(14, 4, 3)
    if 9 <= (count := 3**a * 5**b * 7**c) <= 2**22  # fmt: skip
)


def namespace(*arrays: object) -> Any:
    """`jax.numpy` if any array is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def usable_harmonics(least: float) -> int:
    """The next highest harmonic that the nodes can have."""
    index = bisect.bisect_left(_NODE_COUNTS, 2 * least + 1)
    return _NODE_COUNTS[min(index, len(_NODE_COUNTS) - 1)] // 2


def to_coefficients(values: NodeValues) -> Coefficients:
    """The series through an odd number of nodes."""
    xp, count = namespace(values), values.shape[-2]
    factors = np.full((count // 2 + 1, 1), 2 / count, values.dtype)
    factors[0] /= 2
    return xp.fft.rfft(values, axis=-2) * factors


def to_nodes(coefficients: Coefficients) -> NodeValues:
    """The series' values at as many nodes as determine it."""
    xp, highest = namespace(coefficients), coefficients.shape[-2] - 1
    count = 2 * highest + 1
    factors = np.full((highest + 1, 1), count / 2, coefficients.real.dtype)
    factors[0] *= 2
    return xp.fft.irfft(coefficients * factors, count, axis=-2)


def with_highest(coefficients: Coefficients, highest: int) -> Complex[Any, "*batch _ n"]:
    """The series cut off after this harmonic, or padded with zeros up to it."""
    xp, (*batch, count, n) = namespace(coefficients), coefficients.shape
    zeros = xp.zeros((*batch, max(highest + 1 - count, 0), n), coefficients.dtype)
    return xp.concatenate([coefficients[..., : highest + 1, :], zeros], -2)


def sum_series(
    coefficients: Coefficients, turns: Float[Any, "*#batch times"]
) -> Float[Any, "*batch times n"]:
    """The series' values after so many periods."""
    xp = namespace(coefficients, turns)
    orders = np.arange(coefficients.shape[-2], dtype=turns.dtype)
    angles = 2 * math.pi * ((turns % 1)[..., None] * orders % 1)
    return xp.cos(angles) @ coefficients.real - xp.sin(angles) @ coefficients.imag


class Curve(NamedTuple):
    """`x(t) = Re Σ_h coefficients[h] exp(i h frequency t)`."""

    coefficients: Complex[Any, "harmonics n"]
    frequency: Any  # a number, or JAX's array of one

    @classmethod
    def through(
        cls, turns: Float[np.ndarray, " samples"], states: Float[np.ndarray, "samples n"], w: float
    ) -> Self:
        """The curve of frequency `w` that joins states at any phases by straight lines."""
        count = 2 * usable_harmonics(len(turns) / 2) + 1
        order = np.argsort(turns % 1)
        order = np.r_[order[-1], order, order[0]]
        known = turns[order] % 1 + np.r_[-1, np.zeros(len(turns)), 1]
        places = np.interp(np.arange(count) / count, known, np.arange(len(known)))
        before = np.minimum(places.astype(int), len(known) - 2)
        left, right = states[order[before]], states[order[before + 1]]
        return cls(to_coefficients(left + (places - before)[:, None] * (right - left)), w)

    @classmethod
    def interpolating(cls, states: Float[np.ndarray, "samples n"], frequency: float) -> Self:
        """The smoothest curve through any number of states at equal steps of one period."""
        coefficients = 2 * np.fft.rfft(np.asarray(states, float), axis=0) / len(states)
        coefficients[0] /= 2
        if len(states) % 2 == 0:
            coefficients[-1] /= 2
        return cls(coefficients, frequency)

    @property
    def period(self) -> Any:
        return 2 * math.pi / self.frequency

    @property
    def highest(self) -> int:
        return len(self.coefficients) - 1

    @property
    def orders(self) -> Float[np.ndarray, " harmonics"]:
        return np.arange(self.highest + 1, dtype=self.coefficients.real.dtype)

    @property
    def nodes(self) -> NodeValues:
        """The states at `node_times`."""
        return to_nodes(self.coefficients)

    @property
    def node_times(self) -> Float[Any, " nodes"]:
        count = 2 * self.highest + 1
        return np.arange(count, dtype=self.orders.dtype) / count * self.period

    @property
    def swing(self) -> Float[np.ndarray, " n"]:
        """The amplitude of a sine with the same variance, for each entry."""
        return np.linalg.norm(self.coefficients[1:], axis=0)

    def at(self, times: Float[np.ndarray, " times"]) -> Float[np.ndarray, "times n"]:
        return sum_series(self.coefficients, times / self.period)

    def velocity(self) -> Self:
        rates = 1j * self.frequency * self.orders[:, None]
        return self._replace(coefficients=rates * self.coefficients)

    def shifted(self, time: float) -> Self:
        """The curve `x(t + time)`."""
        turns = np.exp(1j * self.frequency * time * self.orders[:, None])
        return self._replace(coefficients=turns * self.coefficients)

    def resolved_to(self, highest: int) -> Self:
        return self._replace(coefficients=with_highest(self.coefficients, highest))

    def harmonics_needed(self, allowed: Float[np.ndarray, " n"]) -> int:
        """The highest harmonic that leaves out no more than this of each entry, as an amplitude."""
        tails = np.cumsum(np.square(abs(self.coefficients[::-1] / allowed)).max(1))
        return max(int((tails > 1).sum()) - 1, 0)
