"""The stability of an oscillation on a branch, at a cost that stays bounded at all frequencies.

Under a very slow or a very quick input the exponents, per unit of time, tend to those of the frozen
or of the averaged network, while the cost of the multipliers grows without bound. So beyond some
period we let the same curve take that period.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize
from jaxtyping import Complex

from ...oscillations.collocation import Entries, Linearisation
from ...oscillations.equations import Coupling
from ...oscillations.exponents import birkhoff_weights, curve_exponents, first_vectors
from ...oscillations.multipliers import (
    first_mesh,
    large_logarithm,
    log_multipliers,
    log_multipliers_on_mesh,
)
from ...oscillations.wave import MULTIPLIERS

# The longest period, in steps or in a delayed network's slowest times, and the highest frequency,
# in its greatest rate.
_LONGEST_PERIOD, _HIGHEST_FREQUENCY = 128, 16
# The most steps in which a discrete network's run gets round its curve. It is no whole number.
_LONGEST_RUN = 1000.618
# So many stable exponents are found, to show those that may cross next.
_LEAST_STABLE = 2
# Smaller multipliers tell nothing of an event, and may have underflowed.
_LEAST_LOGARITHM = -40.0
# The error allowed in a discrete network's exponent, over its square. Both keep the sign sure.
_ROUGH_EXPONENT, _FINE_EXPONENT = 0.1, 1e-4
# Away from events, an error of this share of the exponent that is nearest to zero is allowed too.
_SHARE_OF_EXPONENT = 0.01
# So many points in a row use a neighbour's mesh without checking it against a finer one, and ask
# Arnoldi's method for no more than this accuracy. Each check first thins the mesh by the factor.
_MOST_UNCHECKED, _ROUGH_MULTIPLIERS, _THINNING = 5, 1e-7, 0.9
# If the logarithm of a multiplier is this near zero, an event may be near, so fewer go unchecked.
_NEAR_ZERO, _MOST_UNCHECKED_NEAR_ZERO = 0.01, 2
# Leading logarithms below this need no check, and their digits may be noise.
_SUPERSTABLE = -14.0
# Arnoldi's tolerance is relative to the leading multiplier, so it is divided by that, down to this.
_LEAST_TOLERANCE = 1e-10
_GIANT = math.log(1e5)  # near a saddle, a larger multiplier hides the others
_STEPS_FOR_ANGLE, _STEPS_AT_ONCE = 4096, 256


class WaveStability(NamedTuple):
    """The leading exponents of one curve. There are none if they could not be found.

    Attributes:
        exponents: Per step or unit of time. Those of a discrete network are real.
        period: Over which they make the logarithms that the path follower watches.
        density: The elements that a delayed network's multipliers needed, over the first guess.
        age: How many points ago that was checked.
    """

    exponents: Complex[np.ndarray, " _"]
    period: float
    density: float = 1.0
    age: int = 0

    @property
    def is_near_zero(self) -> bool:
        return bool(abs(np.real(self.exponents)).min() * self.period < _NEAR_ZERO)

    def logarithms(self, neutral: float) -> Complex[np.ndarray, " _"]:
        """Of the multipliers, with angles in [0, π]. One within `neutral` of 0 counts as stable."""
        rates, angles = np.real(self.exponents) * self.period, np.imag(self.exponents) * self.period
        return np.maximum(rates - neutral, _LEAST_LOGARITHM) + 1j * abs(angles)


def stability(
    linear: Linearisation, neighbour: WaveStability | None, is_exact: bool
) -> WaveStability:
    """A neighbour on the branch tells how many exponents are wanted, and on what mesh.

    They are as exact as those of `oscillation` if that is asked for.
    """
    if neighbour is not None and not len(neighbour.exponents):
        neighbour = None
    unstable = 0 if neighbour is None else int((np.real(neighbour.exponents) > 0).sum())
    if linear.collocation.coupling is None:
        error = _FINE_EXPONENT if is_exact else _ROUGH_EXPONENT
        if not is_exact and neighbour is not None and not neighbour.is_near_zero:
            error = max(error, _SHARE_OF_EXPONENT / abs(neighbour.exponents).min())
        return _of_map(linear, unstable + _LEAST_STABLE, error)
    return _of_delayed(linear, max(MULTIPLIERS, unstable + 2 * _LEAST_STABLE), neighbour, is_exact)


def _of_delayed(
    linear: Linearisation, count: int, neighbour: WaveStability | None, is_exact: bool
) -> WaveStability:
    collocation, period = linear.collocation, bounded_period(linear)
    curve = linear.curve._replace(frequency=2 * math.pi / period)
    first = max(first_mesh(collocation, curve, abs(linear.slopes).max(0)), 1)
    density = 1.0 if neighbour is None else neighbour.density
    leading = 0.0 if neighbour is None else neighbour.logarithms(0)[0].real
    is_large = not collocation.is_forced and leading > large_logarithm(collocation)

    def per_time(logs: Complex[np.ndarray, " _"]) -> Complex[np.ndarray, " _"]:
        return np.real(logs) / period + 1j * (np.imag(logs) / period)

    if neighbour is not None:
        age, is_near = neighbour.age + 1, neighbour.is_near_zero
        most = _MOST_UNCHECKED_NEAR_ZERO if is_near else _MOST_UNCHECKED
        is_trusted = not is_exact and age <= most
        if is_trusted or is_large or leading < _SUPERSTABLE:
            elements = math.ceil(density * first)
            tolerance = max(10 * collocation.rtol, 0 if is_near else _ROUGH_MULTIPLIERS)
            tolerance = max(tolerance * math.exp(-max(leading, 0)), _LEAST_TOLERANCE)
            logs = log_multipliers_on_mesh(collocation, curve, elements, count, tolerance)
            if len(logs) and is_large and logs[0].real > _GIANT:
                return _with_leading(neighbour, logs[0].real, period)
            if len(logs) and (is_trusted or logs[0].real < _SUPERSTABLE):
                return WaveStability(per_time(logs), period, density, age)
    density = max(_THINNING * density, 1.0)
    tried = math.ceil(density * first)
    logs, elements = log_multipliers(collocation, curve, tried, count)
    return WaveStability(per_time(logs), period, density * elements / tried)


def _with_leading(neighbour: WaveStability, leading: float, period: float) -> WaveStability:
    """Beside a giant multiplier the others are noise, so keep a neighbour's."""
    logs = neighbour.exponents[np.real(neighbour.exponents) > 0] * neighbour.period
    rates = np.where(np.real(logs) == logs[0].real, leading, np.minimum(np.real(logs), leading))
    return WaveStability((rates + 1j * np.imag(logs)) / period, period, neighbour.density)


def bounded_period(linear: Linearisation) -> float:
    """The curve's period, or the nearest one whose multipliers are affordable."""
    collocation, period = linear.collocation, linear.curve.period
    if not collocation.is_forced:
        return period
    if collocation.coupling is None:
        return min(period, _LONGEST_PERIOD)
    quickest, longest_delay, slowest = time_scales(collocation.coupling, abs(linear.slopes).max(0))
    shortest = min(2 * math.pi * quickest / _HIGHEST_FREQUENCY, longest_delay)
    return min(max(period, shortest), _LONGEST_PERIOD * max(longest_delay, slowest))


def time_scales(coupling: Coupling, slopes: Entries) -> tuple[float, float, float]:
    """The response time of the quickest neuron, the longest delay, and that of the slowest."""
    weights, delays, decay = coupling
    rates = decay + abs(weights).sum(0) @ slopes
    times = 1 / rates[rates > 0] if rates.any() else np.ones(1)
    return times.min(), delays[weights != 0].max(initial=0), times.max()


def _of_map(linear: Linearisation, wanted: int, error: float) -> WaveStability:
    collocation, curve, slopes = linear.collocation, linear.curve, linear.slopes
    pace = max(curve.period / _LONGEST_RUN, 1) if collocation.is_forced else 1
    if (slopes == slopes[0]).all():  # a linear network, or a curve that is one point
        rates = np.sort(np.log(abs(np.linalg.eigvals(slopes[0]))))[::-1]
        return WaveStability(rates + 0j, bounded_period(linear))
    count = 2 ** math.ceil(math.log2(wanted + 1))  # each count compiles anew
    while True:
        rates = curve_exponents(collocation, curve, linear.units, count, error, pace)
        if len(rates) < count or not rates[-1] > 0:
            break
        count *= 2
    # The two exponents of a complex pair differ only by their errors, and must cross together.
    errors = collocation.rtol + np.minimum(
        error * np.square(rates[1:]), _SHARE_OF_EXPONENT * abs(rates[1:])
    )
    groups = np.append(0, np.cumsum(-np.diff(rates) > errors))
    rates = (np.bincount(groups, rates) / np.bincount(groups))[groups]
    return WaveStability(rates[np.isfinite(rates)] + 0j, bounded_period(linear))


def turn_of_mode(linear: Linearisation, rank: int) -> float:
    """The angle by which a discrete network's mode turns in a step. Rank 0 grows the fastest.

    It is the highest line in the spectrum of the mode's direction along a run (Laskar 1990), and
    so is known only up to whole multiples of the curve's frequency.
    """
    curve, units = linear.curve, linear.units
    basis, directions = first_vectors(len(units), rank + 1), []
    for steps in np.arange(_STEPS_FOR_ANGLE, dtype=float).reshape(-1, _STEPS_AT_ONCE):
        jacobians = linear.collocation.linearise(curve.at(steps), steps % curve.period)[1]
        for jacobian in jacobians * (units / units[:, None]):
            basis, triangle = np.linalg.qr(jacobian @ basis)
            basis *= np.copysign(1, np.diagonal(triangle))
            directions.append(basis[:, -1])
    signal = birkhoff_weights(_STEPS_FOR_ANGLE)[:, None] * np.array(directions)

    def weakness(angle: float) -> float:
        return -float(np.linalg.norm(np.exp(-1j * angle * np.arange(len(signal))) @ signal))

    spacing = 2 * math.pi / len(signal)
    peak = spacing * np.linalg.norm(np.fft.rfft(signal, axis=0), axis=1).argmax()
    line = scipy.optimize.minimize_scalar(
        lambda offset: weakness(peak + offset), bounds=(-spacing, spacing), options={"xatol": 1e-11}
    )
    return float(peak + line.x)  # pyright: ignore[reportAttributeAccessIssue]
