"""First guesses at a closed curve, from the record of a run.

A delayed network's period is a lag after which its record nearly repeats. Otherwise we *fold* the
record: we sort its states by their phase at a trial frequency, and see whether they line up along
one curve. The trial frequencies are fractions of the input's, or those that have the strongest line
of the spectrum as a harmonic.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float

from .curve import Curve
from .exponents import birkhoff_weights, first_vectors
from .runs import Recording

Signal = Float[np.ndarray, "samples channels"]
Trial = tuple[float, float]  # a frequency, and how badly the record fits it

# A few random mixtures of the entries tell the states of a curve apart as well as all entries do.
_CHANNELS = 4
# The greatest multiple of the input's period, and the highest that the strongest harmonic can be.
_MOST_MULTIPLE, _HIGHEST_STRONGEST = 16, 8
_LEAST_SAMPLES_A_PERIOD = 6
_SHIFT_SAMPLES = 48
_FAINT = 1e-4  # of the swing: a draft keeps no harmonic below this


def drafts(
    recording: Recording, is_discrete: bool, input_period: float, worst: float
) -> Iterator[Curve]:
    """Curves from which the record strays by at most `worst` times its swing, shortest first.

    A longer one must fit twice as well as all before it.
    """
    times, signal = recording.times, signal_of(recording)
    if input_period:
        most = int(np.clip(np.ptp(times) / input_period / 2, 1, _MOST_MULTIPLE))
        trials = folded(times, signal, 2 * np.pi / input_period / np.arange(1, most + 1))
    elif is_discrete:
        trials = folded(times, signal, fundamentals(strongest_frequency(signal)))
    else:
        trials = returns(signal, times[1] - times[0])
    for frequency, misfit in trials:
        if misfit < worst:
            worst = misfit / 2
            yield _joined(recording, frequency, is_discrete or bool(input_period))


def signal_of(recording: Recording) -> Signal:
    signal = (recording.states - recording.states.mean(0)) / recording.units
    size = signal.shape[1]
    signal = signal @ first_vectors(size, _CHANNELS) if size > _CHANNELS else signal
    # A record that hardly moves has no swing to be measured by, and fits every frequency.
    return signal / max(np.sqrt(np.square(signal).sum(1).mean()), 0.1)


def _joined(recording: Recording, frequency: float, is_folded: bool) -> Curve:
    """The curve through the later half of a record, or through its last period."""
    times, period = recording.times, 2 * np.pi / frequency
    span = max(np.ptp(times) / 2, period) if is_folded else period
    times, states, _ = recording.part(times > times[-1] - span)
    curve = Curve.through(times / period, states, frequency)
    # Scatter about the curve fills all harmonics alike, so the upper half shows how much there is.
    scatter = np.linalg.norm(curve.coefficients[curve.highest // 2 + 1 :], axis=0)
    return curve.resolved_to(curve.harmonics_needed(3 * scatter + _FAINT * recording.units) + 1)


def folded(times: np.ndarray, signal: Signal, frequencies: Iterable[float]) -> Iterator[Trial]:
    for frequency in frequencies:
        turns = times * frequency / (2 * np.pi) % 1
        order = np.argsort(turns)
        turns, in_order = turns[order], signal[order]
        # Each state against the line through its neighbours. A whole period repeats its phases.
        shares = np.diff(turns)[:-1] / np.maximum(turns[2:] - turns[:-2], 1e-9)
        between = in_order[:-2] + shares[:, None] * (in_order[2:] - in_order[:-2])
        yield frequency, math.sqrt(np.square(in_order[1:-1] - between).sum(1).mean() / 1.5)


def strongest_frequency(signal: Signal) -> float:
    """The highest peak of the spectrum, in radians a sample."""
    points = 4 * len(signal)
    peak = 1 + power_spectrum(signal, points)[1:].argmax()
    return refined_frequency(signal, 2 * np.pi * peak / points)


def power_spectrum(signal: Signal, points: int) -> Float[np.ndarray, " _"]:
    """At the multiples of `2π / points` from 0 to π."""
    spectrum = np.fft.rfft(birkhoff_weights(len(signal)) * signal.T, points)
    return (spectrum.real**2 + spectrum.imag**2).sum(0)


def refined_frequency(signal: Signal, frequency: float) -> float:
    """That of the nearest line of the spectrum, to many digits.

    It follows from how far the phase of a weighted Birkhoff average turns from one half of the
    record to the other.
    """
    half = len(signal) // 2
    modes = birkhoff_weights(half) * np.exp(-1j * frequency * np.arange(half))
    turn = np.vdot(modes @ signal[:half], modes @ signal[half : 2 * half])
    return frequency + float(np.angle(turn * np.exp(-1j * frequency * half))) / half


def fundamentals(strongest: float) -> Iterator[float]:
    """The frequencies up to π of which it may be a harmonic. Whole steps hide any whole turns."""
    for harmonic in range(1, _HIGHEST_STRONGEST + 1):
        for turns in range(harmonic):
            if frequency := aliased((strongest + 2 * np.pi * turns) / harmonic):
                yield frequency


def aliased(frequency: float) -> float:
    """The frequency from 0 to π that whole steps cannot tell from this one."""
    return abs(math.remainder(frequency, 2 * np.pi))


def returns(signal: Signal, spacing: float) -> Iterator[Trial]:
    """The lags at which the last third of a record is closest to what came before."""
    count, length = len(signal), len(signal) // 3
    signal = signal[::-1]
    whole, last = (np.fft.rfft(part, 2 * count, axis=0) for part in (signal, signal[:length]))
    overlaps = np.fft.irfft((whole * last.conj()).sum(1))[: count - length + 1]
    sums = np.append(0, np.cumsum(np.square(signal).sum(1)))
    squares = (sums[length] + sums[length:] - sums[:-length] - 2 * overlaps) / length
    before, here, after = squares[:-2], squares[1:-1], squares[2:]
    # A parabola through each local minimum places it between the samples.
    offsets = (before - after) / (2 * (before + after - 2 * here))
    lags, least = np.arange(1, len(here) + 1) + offsets, here - (before - after) * offsets / 4
    # A true return comes after the state has been far away, and not after a mere ripple.
    has_left = np.maximum.accumulate(here) > 25 * least
    is_return = (here < before) & (here <= after) & has_left & (lags >= _LEAST_SAMPLES_A_PERIOD)
    # The parabola is no better than this.
    least = np.maximum(abs(least), (squares[1] / 8) ** 2)
    for lag, square in zip(lags[is_return], least[is_return], strict=True):
        yield 2 * np.pi / (lag * spacing), math.sqrt(square / 2)


def distance(recording: Recording, curve: Curve, units: np.ndarray, may_slide: bool) -> float:
    """How far a record is from a curve, in units, as the root mean square of its worst entry."""
    count = len(recording.times)
    # Uneven rows cannot fall in step with the curve.
    rows = (np.arange(_SHIFT_SAMPLES) ** 1.3 / _SHIFT_SAMPLES**1.3 * count).astype(int)
    times, states, _ = recording.part(rows)
    if may_slide:
        nodes, spacing = curve.nodes / units, curve.period / (2 * curve.highest + 1)
        shift = np.arange(len(nodes))[:, None] + np.rint(times / spacing).astype(int)
        squares = np.square(nodes[shift % len(nodes)] - states / units).sum((1, 2))
        times = times + spacing * squares.argmin()
        for _ in range(2):  # Gauss-Newton steps in the shift
            slopes, gaps = curve.velocity().at(times) / units, (states - curve.at(times)) / units
            times = times + (slopes * gaps).sum() / np.square(slopes).sum()
    return float(np.sqrt(np.square((states - curve.at(times)) / units).mean(0).max()))
