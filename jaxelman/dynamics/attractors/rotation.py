"""The frequency of a discrete network's quasiperiodic run.

Some mixtures of the state are recorded, and all that repeats with the input or after a few of its
periods is taken out. A weighted Birkhoff average (Das, Saiki, Sander and Yorke, 2017) then gives
the strongest line of the spectrum, and the record is lengthened until its halves agree on it. That
line may be a harmonic, so the fundamental is found by folding, as in `oscillations/drafts.py`.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.devices import Indices, MemberArrays, map_members
from ...batching.hardware.threads import stop_if_cancelled
from ...models.base import AbstractNetwork
from ..oscillations.drafts import (
    Signal,
    aliased,
    folded,
    fundamentals,
    power_spectrum,
    refined_frequency,
)
from ..oscillations.exponents import first_vectors
from ..system import flat_step
from ..tolerance import as_units

# Records are made of stretches of whole periods, so that one program serves all lengths.
_STRETCH_STEPS, _STRETCHES = 2048, (1, 4, 16, 64)
_LEAST_PERIODS, _CHANNELS = 16, 3
# By these angles the phases of two estimates may part over a record, and over the last one.
_AGREEMENT, _LAST_AGREEMENT = 2e-3, 1.0
_MOST_CURVES = 32  # that a run may visit in turn, as after a subharmonic orbit has lost stability
_WORST_FOLD = 0.2  # the greatest misfit of a fold that shows a curve, as a share of the swing
# A weak line has at least this share of the strongest one's power, and keeps this angle.
_FAINTEST, _WEAK_AGREEMENT = 1e-8, 0.1


def rotation_frequencies(
    build: Callable[[MemberArrays], tuple[AbstractNetwork, Array]],
    batch: Batch,
    members: Indices,
    ends: Float[np.ndarray, "members 2 n"],
    period: int,
    width: int,
) -> Float[np.ndarray, " members"]:
    """In radians a step, from 0 to π, or NaN if the longest record cannot tell.

    Args:
        build: Makes one member's network and inputs of its arrays.
        batch: The arrays of all members.
        members: Flat indices into it.
        ends: Each one's state on its attractor, and the scales of that state's entries.
        period: The input's.
        width: How many members are run at a time.
    """
    periods = math.ceil(_STRETCH_STEPS / period)
    lengths = [count for count in _STRETCHES if count * periods >= _LEAST_PERIODS]
    lengths = lengths or [_STRETCHES[-1]]

    def record(stretches: int, arrays: MemberArrays, end: Array) -> list[Array]:
        network, inputs = build(arrays)
        parts = []
        for _ in range(stretches):
            stop_if_cancelled()
            end, part = _stretch(periods, network, inputs, end)
            parts.append(part)
        return parts

    frequencies = np.full(len(members), np.nan)
    for stretches in lengths:
        agreement = _LAST_AGREEMENT if stretches == lengths[-1] else _AGREEMENT
        waiting = np.flatnonzero(np.isnan(frequencies))
        for first in range(0, len(waiting), width):
            piece = waiting[first : first + width]
            padded = np.resize(piece, width)
            run = functools.partial(record, stretches)
            parts = map_members(run, batch, members[padded], ends[padded])
            for place, signal in zip(piece, np.concatenate(parts, 1), strict=False):
                frequencies[place] = _frequency(signal.astype(float), period, agreement)
    return frequencies


@bounded_jit(static=1)
def _stretch(
    periods: int, network: AbstractNetwork, inputs: Array, end: Float[Array, "2 n"]
) -> tuple[Float[Array, "2 n"], Float[Array, "steps channels"]]:
    state, scales = end
    mixing = first_vectors(len(state), min(len(state), _CHANNELS)).astype(state.dtype)
    mixing = mixing / as_units(scales[:, None])

    def step(state: Array, u: Array) -> tuple[Array, Array]:
        return flat_step(network, state, u)[0], (state[:, None] * mixing).sum(0)

    state, signal = jax.lax.scan(step, state, jnp.tile(inputs, (periods, 1)))
    return jnp.stack([state, scales]), signal


@np.errstate(all="ignore")  # a record that overflows or rests is NaN, and passes no test
def _frequency(signal: Signal, period: int, agreement: float) -> float:
    """That of one record, or NaN if it is too short."""
    count, most = len(signal), _MOST_CURVES * period
    points = _quick_length(count)
    while 2 * period <= count:
        laps = signal[: count - count % period].reshape(-1, period, signal.shape[1])
        laps = laps - laps.mean(0)
        own = laps.reshape(-1, signal.shape[1])
        peak = 2 * np.pi * power_spectrum(own, points).argmax() / points
        early, line = (aliased(refined_frequency(half, peak)) for half in np.array_split(own, 2))
        if not abs(line - early) * count < agreement:
            break
        turns = line * np.arange(period, most + 1, period) / (2 * np.pi)
        is_whole = abs(turns - np.rint(turns)) * count < _AGREEMENT * most
        if not is_whole.any():
            return _fundamental(laps, aliased(refined_frequency(own, line)))
        if is_whole[0]:
            break
        period *= 1 + int(is_whole.argmax())
    return math.nan


def _fundamental(laps: Float[np.ndarray, "laps period channels"], line: float) -> float:
    """The frequency of which `line` is a harmonic. If the run is on no curve, `line` itself."""
    times, period = np.arange(len(laps)), laps.shape[1]
    section = laps[:, 0] / np.sqrt(np.square(laps[:, 0]).sum(1).mean())
    angle = own_angle = aliased(line * period)
    rivals = _lines_among([*fundamentals(own_angle)][1:], section)
    worst = _WORST_FOLD
    for trial, misfit in folded(times, section, [own_angle, *rivals] if rivals else []):
        if misfit < worst:
            angle, worst = trial, misfit / 2
    if angle == own_angle:
        return line
    # One state a period hides whole turns. The steps in between show how many are the strongest.
    turned = np.tensordot(np.exp(-1j * angle * times), laps, 1)
    turned *= np.exp(-1j * angle / period * np.arange(period))[:, None]
    turns = np.square(abs(np.fft.fft(turned, axis=0))).sum(1).argmax()
    return aliased((angle + 2 * np.pi * turns) / period)


def _lines_among(frequencies: list[float], signal: Signal) -> list[float]:
    """Those that the spectrum has. Near a resonance, a short record folds well at others too."""
    count = len(signal)
    points = _quick_length(count)
    power = power_spectrum(signal, points)
    places = np.rint(np.array(frequencies) * points / (2 * np.pi)).astype(int)
    around = np.pad(power, 2, "reflect")[places[:, None] + np.arange(5)]
    is_peak = (abs(around.argmax(1) - 2) <= 1) & (around[:, 2] > _FAINTEST * power.max())
    return [
        frequency
        for frequency in itertools.compress(frequencies, is_peak)
        if abs(refined_frequency(signal, frequency) - frequency) * count < _WEAK_AGREEMENT
    ]


def _quick_length(count: int) -> int:
    """An even length for the FFT with small factors only, and at least `count`."""
    unit = 2 ** max(count.bit_length() - 3, 1)
    return unit * math.ceil(count / unit)
