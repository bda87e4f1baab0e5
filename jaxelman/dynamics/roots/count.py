"""The characteristic function of a delayed linearisation, and counts of its roots by argument.

det(diag(z + decay) - sum over synapses of gain * exp(-z * delay)) = 0
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ...intervals.matrix_bounds import approximate_inverse, strong_components
from ..equilibria.equations import Equations

Numbers = Complex[np.ndarray, " Z"]

MOST_SAMPLES = 1_000_000
# The work allowed on one characteristic function, in rough microseconds.
_BUDGET = 6e7


class ContourFailure(ArithmeticError):
    """A contour meets a root, or needs more samples than the budget allows."""


class Samples(NamedTuple):
    """The logarithm of the characteristic function at `z`, and its first two derivatives."""

    z: Numbers
    log: Numbers
    slope: Numbers
    bend: Numbers


class Characteristic:
    """The characteristic function for K layers of gains and delays. It meters its own use."""

    def __init__(
        self,
        gains: Float[np.ndarray, "K n n"],
        delays: Float[np.ndarray, "K n n"],
        decay: Float[np.ndarray, " n"],
    ):
        self.gains, self.delays, self.decay = gains, np.where(gains == 0, 0, delays), decay
        self.size, self.longest = len(decay), float(self.delays.max())
        self._distinct, which = np.unique(self.delays, return_inverse=True)
        self._which = which.reshape(gains.shape)
        self.samples_left = int(_BUDGET / (4 + 0.1 * gains.size + 5e-4 * self.size**3))

    @classmethod
    def at(cls, equations: Equations, slopes: Float[np.ndarray, " n"]) -> "Characteristic":
        return cls(equations.weights * slopes, equations.delays, equations.decay)

    def blocks(self) -> list["Characteristic"]:
        """Its factors, one for each set of neurons that all reach one another.

        A link on no loop has no effect on the roots, however long its delay.
        """
        return [
            Characteristic(self.gains[:, i][..., i], self.delays[:, i][..., i], self.decay[i])
            for i in strong_components(abs(self.gains).sum(0) > 0)
        ]

    @functools.cached_property
    def unit(self) -> float:
        """A typical distance between roots."""
        rate = self.radius(0.0) + self.decay.min() or 1.0
        return rate / max(1.0, rate * self.longest)

    @property
    def axis_width(self) -> float:
        """Roots this near the imaginary axis count as on it."""
        return 1e-9 * self.unit

    def radius(self, left: float) -> float:
        """Every root to the right of `left` lies this near one of the points `-decay`."""
        sizes = (abs(self.gains) * np.exp(-left * self.delays)).sum(0)
        return float(abs(np.linalg.eigvals(sizes)).max()) if np.isfinite(sizes).all() else np.inf

    def matrices(self, z: Numbers, senders: np.ndarray | None = None) -> list[np.ndarray]:
        """The matrix at each z and its two derivatives, with the gains scaled by `senders`."""
        terms = np.exp(-z[:, None] * self._distinct)[:, self._which] * -self.gains
        if senders is not None:
            terms *= senders[:, None, None]
        matrices = [(terms * (-self.delays) ** order).sum(1) for order in range(3)]
        diagonal = np.s_[:, np.arange(self.size), np.arange(self.size)]
        matrices[0][diagonal] += z[:, None] + self.decay
        matrices[1][diagonal] += 1
        return matrices

    def sample(self, z: Numbers) -> Samples:
        if len(z) > self.samples_left:
            raise ContourFailure
        self.samples_left -= len(z)
        most = max(2**16 // self.gains.size, 1)
        parts = [self._sample(z[start : start + most]) for start in range(0, len(z) or 1, most)]
        return Samples(z, *np.concatenate(parts, 1))

    def _sample(self, z: Numbers) -> np.ndarray:
        matrix, first, second = self.matrices(z)
        sign, size = np.linalg.slogdet(matrix)
        inverse = approximate_inverse(matrix)
        ratio = inverse @ first
        bend = (inverse.mT * second - ratio.mT * ratio).sum((1, 2))
        return np.array([size + 1j * np.angle(sign), np.trace(ratio, axis1=1, axis2=2), bend])


def phase_change(
    function: Characteristic, corners: list[complex], most: int = MOST_SAMPLES
) -> tuple[float, Samples]:
    """How far the function's argument turns along a polygonal path, and the samples that it took.

    A step is kept when it is short beside the distance to any root, as the second derivative tells,
    and when integrating the derivatives over it gives the change of the logarithm.
    """
    path = np.array(corners, complex)
    pieces = 12 + np.minimum(abs(np.diff(path)) * function.longest, 200)
    samples = function.sample(np.append(_subdivide(path, pieces.astype(int))[0], path[-1]))
    while True:
        z, log, slope, bend = samples
        step = np.diff(z)
        expected = step * (slope[1:] + slope[:-1]) / 2 - step**2 * np.diff(bend) / 12
        miss = np.diff(log) - expected
        miss = miss.real + 1j * np.angle(np.exp(1j * miss.imag))
        length = abs(step) * np.sqrt(np.maximum(abs(bend[1:]), abs(bend[:-1])))
        coarse = ~((length < 1.2) & (abs(miss) < 0.03))
        if not coarse.any():
            return float((expected + miss).imag.sum()), samples
        smallest = 1e-15 * (abs(z[1:]) + function.unit)
        if len(z) > most or np.any(coarse & (abs(step) < smallest)) or np.isnan(miss).any():
            raise ContourFailure
        finer, is_new = _subdivide(z, np.where(coarse, np.clip(length + 1, 2, 6), 1).astype(int))
        is_new = np.append(is_new, False)
        merged = np.empty((4, len(is_new)), complex)
        merged[:, ~is_new], merged[:, is_new] = samples, function.sample(finer[is_new[:-1]])
        samples = Samples(*merged)


def count_right_of(function: Characteristic, left: float) -> tuple[int, Samples | None]:
    """The number of roots with real part above `left`, and the samples taken on that line."""
    radius = function.radius(left)
    if radius * (1 + 1e-9) < left + function.decay.min():
        return 0, None
    height = 1.05 * radius + 0.1 * function.unit
    if not height * function.longest < MOST_SAMPLES / 4:
        raise ContourFailure
    # Above the line's top and far to the right, the diagonal dominates the matrix. So the argument
    # that a contour gathers there, from the real axis on, can be read off at the top.
    top = complex(left, height)
    diagonal = top + function.decay
    factors = np.linalg.eigvals(function.matrices(np.array([top]))[0][0] / diagonal)
    turn, samples = phase_change(function, [top, left])
    return round((np.angle(diagonal).sum() + np.angle(factors).sum() + turn) / np.pi), samples


def _subdivide(path: Numbers, pieces: np.ndarray) -> tuple[Numbers, np.ndarray]:
    """Cut each step into equal pieces. Return their starts, and which of those are new."""
    owner = np.repeat(np.arange(len(pieces)), pieces)
    rank = np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]
    return path[owner] + np.diff(path)[owner] * (rank / pieces[owner]), rank > 0
