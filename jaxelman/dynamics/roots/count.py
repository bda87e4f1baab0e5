"""The characteristic function of a delayed linearisation, and counts of its roots.

    f(z) = det(diag(z + decay) - sum over synapses of gain * exp(-z * delay))

By the argument principle, the roots inside a contour number the turns of f along it. The contour is
sampled adaptively, with the first two derivatives of log f, which Jacobi's formula gives.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float

from ...batching.host import report_progress
from ...intervals.matrix_bounds import approximate_inverse, m_matrix_test, strong_components
from ..delayed_form import DelayedForm

Numbers = Complex[np.ndarray, " _"]

MOST_SAMPLES = 1_000_000
# The work allowed on one characteristic function, in rough microseconds.
_BUDGET = 6e7
# The entries of the matrices that are sampled at once: 1 MB each, which stays in the cache.
_BATCH_ENTRIES = 2**16
# Roots this near the imaginary axis, in units of their spacing, are on it for the root finder.
_AXIS_WIDTH = 1e-9
# So many of the roots nearest to the axis are asked whether rounding could put them on it.
NEAREST_TO_AXIS = 16
# A side of a contour starts with so many pieces, and one more for each radian that the longest
# delay turns along it, up to a limit.
_FIRST_PIECES, _MOST_EXTRA_PIECES = 12, 200
# A piece is kept if it is at most this many times as long as the distance to the nearest root, and
# if the change of log f along it is predicted to this error, which is far below 2π.
_LONGEST_PIECE, _LOG_ERROR = 1.2, 0.03
# Otherwise it is cut into at most this many.
_MOST_CUTS = 6


class ContourFailure(ArithmeticError):
    """A contour meets a root, or needs more samples than the budget allows."""


class Samples(NamedTuple):
    """The logarithm of the characteristic function at `z`, and its first two derivatives."""

    z: Numbers
    log: Numbers
    first: Numbers
    second: Numbers

    @property
    def peaks(self) -> Bool[np.ndarray, " _"]:
        """Where the path comes nearest to a root: `second` is about -1 / distance²."""
        nearness = np.pad(abs(self.second), 1)
        return (nearness[1:-1] >= nearness[:-2]) & (nearness[1:-1] >= nearness[2:])

    def nearest_roots(self) -> Numbers:
        """The few samples that lie nearest to roots."""
        order = np.argsort(-abs(self.second[self.peaks]))
        return self.z[self.peaks][order[:NEAREST_TO_AXIS]]


class Characteristic:
    """The characteristic function for K layers of gains and delays. It counts its own budget down.

    The gains and decays are known to a relative `rounding`.
    """

    def __init__(
        self,
        gains: Float[np.ndarray, "K n n"],
        delays: Float[np.ndarray, "K n n"],
        decay: Float[np.ndarray, " n"],
        rounding: float,
    ):
        self.gains, self.delays, self.decay = gains, np.where(gains == 0, 0, delays), decay
        self.size, self.longest, self.rounding = len(decay), float(self.delays.max()), rounding
        self._distinct_delays, which = np.unique(self.delays, return_inverse=True)
        self._delay_index = which.reshape(gains.shape)
        microseconds = 4 + 0.1 * gains.size + 5e-4 * self.size**3  # overhead, entries, LAPACK
        self.samples_left = int(_BUDGET / microseconds)

    @classmethod
    def at(cls, form: DelayedForm, slopes: Float[np.ndarray, " n"]) -> "Characteristic":
        """That of a network whose activations have these slopes."""
        return cls(form.weights * slopes, form.delays, form.decay, form.rounding)

    def blocks(self) -> list["Characteristic"]:
        """Its factors, one for each set of neurons that all reach one another.

        A link on no loop has no effect on the roots, however long its delay.
        """
        return [
            Characteristic(
                self.gains[:, i][..., i], self.delays[:, i][..., i], self.decay[i], self.rounding
            )
            for i in strong_components(abs(self.gains).sum(0) > 0)
        ]

    @functools.cached_property
    def unit(self) -> float:
        """A typical distance between roots."""
        rate = float(self.radius(0.0) + self.decay.min()) or 1.0
        return min(rate, 1 / self.longest) if self.longest else rate

    @property
    def axis_width(self) -> float:
        """Roots this near the imaginary axis count as on it."""
        return _AXIS_WIDTH * self.unit

    @property
    def rounding_width(self) -> float:
        """Rounding does not bring a root, even a double one, from this far to the axis."""
        return max(8 * self.rounding**0.5, 1e3 * _AXIS_WIDTH) * self.unit

    def height(self, left: float) -> float:
        """An imaginary part that is clearly above those of all roots to the right of `left`."""
        return 1.05 * self.radius(left) + 0.1 * self.unit

    def could_vanish(self, z: Numbers) -> Bool[np.ndarray, " _"]:
        """Whether rounding the gains and decays could put a root at each z near the axis.

        A matrix M stays regular under all changes up to E if ρ(|M⁻¹| E) < 1. E is doubled here, as
        z may be beside the point nearest to the root.
        """
        changes = 2 * self.rounding * (abs(self.gains).sum(0) + np.diag(self.decay))
        return ~m_matrix_test(abs(approximate_inverse(self.matrices(z)[0])) @ changes)[0]

    def radius(self, left: float) -> float:
        """Every root to the right of `left` lies this near one of the points `-decay`."""
        sizes = (abs(self.gains) * np.exp(-left * self.delays)).sum(0)
        return float(abs(np.linalg.eigvals(sizes)).max()) if np.isfinite(sizes).all() else np.inf

    def undelayed_roots(self) -> Numbers:
        """All the roots of a function that has no delay."""
        return np.linalg.eigvals(self.gains.sum(0) - np.diag(self.decay)).astype(complex)

    def matrices(self, z: Numbers, senders: np.ndarray | None = None) -> list[np.ndarray]:
        """The matrix at each z and its two derivatives, with the gains scaled by `senders`."""
        terms = np.exp(-z[:, None] * self._distinct_delays)[:, self._delay_index] * -self.gains
        if senders is not None:
            terms *= senders[:, None, None]
        matrices = [(terms * (-self.delays) ** order).sum(1) for order in range(3)]
        diagonal = np.s_[:, np.arange(self.size), np.arange(self.size)]
        matrices[0][diagonal] += z[:, None] + self.decay
        matrices[1][diagonal] += 1
        return matrices

    def sample(self, z: Numbers) -> Samples:
        """Evaluate log f and its derivatives, out of the budget."""
        if len(z) > self.samples_left:
            raise ContourFailure
        self.samples_left -= len(z)
        most = max(_BATCH_ENTRIES // self.gains.size, 1)
        parts = [self._sample(z[start : start + most]) for start in range(0, len(z) or 1, most)]
        return Samples(z, *np.concatenate(parts, 1))

    def _sample(self, z: Numbers) -> np.ndarray:
        report_progress("locating characteristic roots")
        matrix, derivative, second_derivative = self.matrices(z)
        sign, log_size = np.linalg.slogdet(matrix)
        inverse = approximate_inverse(matrix)
        ratio = inverse @ derivative
        first = np.trace(ratio, axis1=1, axis2=2)
        second = (inverse.mT * second_derivative - ratio.mT * ratio).sum((1, 2))
        return np.array([log_size + 1j * np.angle(sign), first, second])


def phase_change(
    function: Characteristic, corners: list[complex], most: int = MOST_SAMPLES
) -> tuple[float, Samples]:
    """How far the function's argument turns along a polygonal path, and the samples that it took.

    A step is kept when it is short beside the distance to any root, as the second derivative tells,
    and when integrating the derivatives over it gives the change of the logarithm.
    """
    path = np.array(corners, complex)
    if not np.isfinite(np.diff(path)).all():
        raise ContourFailure
    pieces = _FIRST_PIECES + np.minimum(abs(np.diff(path)) * function.longest, _MOST_EXTRA_PIECES)
    samples = function.sample(_subdivide(path, pieces.astype(int))[0])
    while True:
        z, log, first, second = samples
        step = np.diff(z)
        # The trapezoidal rule with its end correction. The logarithm is known only modulo 2πi.
        predicted = step * (first[1:] + first[:-1]) / 2 - step**2 * np.diff(second) / 12
        error = np.diff(log) - predicted
        error = error.real + 1j * np.angle(np.exp(1j * error.imag))
        length = abs(step) * np.sqrt(np.maximum(abs(second[1:]), abs(second[:-1])))
        coarse = ~((length < _LONGEST_PIECE) & (abs(error) < _LOG_ERROR))
        if not coarse.any():
            return float((predicted + error).imag.sum()), samples
        at_resolution = abs(step) < 1e-15 * (abs(z[1:]) + function.unit)
        if len(z) > most or np.any(coarse & at_resolution) or np.isnan(error).any():
            raise ContourFailure
        pieces = np.where(coarse, np.clip(length + 1, 2, _MOST_CUTS), 1)
        finer, is_new = _subdivide(z, pieces.astype(int))
        merged = np.empty((len(samples), len(finer)), complex)
        merged[:, ~is_new], merged[:, is_new] = samples, function.sample(finer[is_new])
        samples = Samples(*merged)


def count_right_of(function: Characteristic, left: float) -> tuple[int, Samples | None]:
    """The number of roots with real part above `left`, and the samples taken on that line."""
    # With a margin for the errors of the eigenvalues, and of the gains and decays themselves.
    if function.radius(left) * (1 + 1e-9 + 8 * function.rounding) < left + function.decay.min():
        return 0, None
    height = function.height(left)
    if not height * function.longest < MOST_SAMPLES / 4:  # each radian needs several samples
        raise ContourFailure
    # Above the line's top and far to the right, the diagonal dominates the matrix. So the argument
    # that a contour gathers there, from the real axis on, can be read off at the top.
    top = complex(left, height)
    diagonal = top + function.decay
    turn, samples = phase_change(function, [top, complex(left)])
    factors = np.linalg.eigvals(function.matrices(np.array([top]))[0][0] / diagonal)
    return round((np.angle(diagonal).sum() + np.angle(factors).sum() + turn) / np.pi), samples


def _subdivide(path: Numbers, pieces: np.ndarray) -> tuple[Numbers, np.ndarray]:
    """Cut each step of a path into equal pieces. Return the finer path, and its new points."""
    step = np.repeat(np.arange(len(pieces)), pieces)
    place_in_step = np.arange(len(step)) - (np.cumsum(pieces) - pieces)[step]
    starts = path[step] + np.diff(path)[step] * (place_in_step / pieces[step])
    return np.append(starts, path[-1]), np.append(place_in_step > 0, False)
