"""Recall the patterns of a MAM from cues, by simulating it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...batching.batches import Batch, take_members
from ...core.checks import as_array, as_count, float_dtype, is_concrete, require
from ...core.results import Result
from ...dynamics.simulate.simulate import simulate
from ...models.delayed import MAM
from .memory import as_patterns

_CUE_STRENGTH = 2.0  # the state at which a cue of 1 holds its neuron, if nothing else drives it
# Times are in units of the longest delay plus the slowest decay time.
_HOLD, _DURATION, _WATCHED = 1, 20, 2
_WATCH_SAMPLES = 8
_AT_REST = 1e-3  # the most that a settled state still moves, relative to the largest


class Recall(eqx.Module):
    """What `recall` returns. Index it to pick members of a batch.

    Attributes:
        patterns: The signs at the end, one array for each field. An undecided neuron has 0.
        settled: Whether the network had come to rest.
        index: Which stored pattern these signs are, in every field, or -1 if none.
        success: Whether it settled on a stored pattern.
        ts: The times of the samples. The cue is held until `release`.
        states: The state of all neurons at those times.
        overlaps: The mean of `activity * pattern` over all neurons, for each stored pattern.
        release: When the cue was let go.
        result: How the simulation ended.
    """

    patterns: tuple[Float[Array, "*batch _"], ...]
    settled: Bool[Array, "*batch"]
    index: Int[Array, "*batch"]
    success: Bool[Array, "*batch"]
    ts: Float[Array, " times"]
    states: Float[Array, "*batch times n"]
    overlaps: Float[Array, "*batch times P"]
    release: Float[Array, ""]
    result: Result

    def __getitem__(self, index: Any) -> "Recall":
        return take_members(self, self.index.shape, index, shared=("ts", "release"))

    @property
    def outcome(self) -> str:
        """How it ended, in words."""
        elsewhere = "no stored pattern" if self.overlaps.shape[-1] else "a pattern"
        outcomes = {
            f"settled on {'a stored pattern' if self.index.ndim else f'pattern {self.index}'}": (
                self.success
            ),
            f"settled on {elsewhere}": self.settled & ~self.success,
            "did not settle": ~self.settled,
        }
        counts = {text: int(np.sum(mask)) for text, mask in outcomes.items()}
        parts = (f"{n} {text}" if self.index.ndim else text for text, n in counts.items() if n)
        return ", ".join(parts)

    def __repr__(self) -> str:
        if not (isinstance(self.settled, jax.Array) and is_concrete(self)):
            return eqx.tree_pformat(self)
        return f"Recall({self.outcome})"


def recall(
    network: MAM,
    cues: Sequence[Any],
    *,
    patterns: Sequence[Any] | None = None,
    duration: float | None = None,
    samples: int = 61,
) -> Recall:
    """Recall every field from cues in some, by simulating the delayed network.

    The cues are the history, and are held as an input until they have reached the other fields.
    The network then runs free, so that it corrects the cued fields too.

    Args:
        network: From `memorize`, or any MAM.
        cues: For each field an array (..., n_k), or None. Use 0 for a neuron that is unknown.
        patterns: What counts as stored, as for `memorize`. A `Memory` knows its own.
        duration: How long the network runs free. The default is 20 times the sum of the longest
            delay and the slowest decay time.
        samples: How many evenly spaced times the result keeps.
    """
    if not isinstance(network, MAM):
        raise TypeError(f"network is a {type(network).__name__}, but a MAM was expected")
    require("decay", network.decay, lambda decay: decay > 0, "positive, for a cue to fade")
    if duration is not None and not 0 < duration < math.inf:
        raise ValueError(f"duration is {duration}, but it must be positive and finite")
    dtype = float_dtype(network, cues)
    if patterns is not None:
        patterns = as_patterns(patterns, dtype)
        if (sizes := tuple(part.shape[1] for part in patterns)) != network.fields:
            raise ValueError(f"patterns has fields {sizes}, but the network has {network.fields}")
    stored = getattr(network, "patterns", ()) if patterns is None else patterns
    samples = as_count("samples", samples, 2)
    cue, inputs, release, times, order = _plan(
        network, _as_cues(cues, network.fields, dtype), duration, samples
    )
    run = simulate(network, cue, times, 1e-3, 1e-4, inputs, switch_times=release[None])
    return _read(network, stored, run.ts, run.ys, order, release, run.result)


def _as_cues(cues: Sequence[Any], fields: tuple[int, ...], dtype: np.dtype) -> Batch:
    if not isinstance(cues, list | tuple) or len(cues) != len(fields):
        raise ValueError(f"cues must list an array or None for each of the {len(fields)} fields")
    if all(cue is None for cue in cues):
        raise ValueError("cues holds only None, but at least one cue was expected")
    parts = {
        f"cues[{k}]": np.zeros(size, dtype) if cue is None else cue
        for k, (cue, size) in enumerate(zip(cues, fields, strict=True))
    }
    return Batch.of(
        **{
            name: (as_array(name, part, (size,), dtype), 1)
            for (name, part), size in zip(parts.items(), fields, strict=True)
        }
    )


@functools.partial(jax.jit, static_argnames="samples")
def _plan(network: MAM, cues: Batch, duration: float | None, samples: int) -> tuple:
    """The history, the inputs, the time of release, and the sorted times with their ranks."""
    cue = cues.map(lambda **parts: jnp.concatenate(list(parts.values())))
    weights, delays = network.synapses
    lag = jnp.where(weights != 0, delays, 0).max() + 1 / network.decay.min()
    drive = _CUE_STRENGTH * cue
    release = (_HOLD * lag).astype(cue.dtype)
    end = release + (_DURATION * lag if duration is None else duration)
    # Uneven spacing, so that no oscillation can look like rest.
    back = np.sqrt(np.linspace(0, 1, _WATCH_SAMPLES + 1)[1:]).astype(cue.dtype)
    watched = jnp.maximum(end - _WATCHED * lag * back, 0)
    times = jnp.concatenate([jnp.linspace(0, end, samples, dtype=cue.dtype), watched])
    inputs = jnp.stack([drive * network.decay, 0 * drive * network.decay], axis=-2)
    return drive, inputs, release, times.sort(), times.argsort().argsort()


@jax.jit
def _read(
    network: MAM,
    stored: Sequence,
    ts: Array,
    ys: Array,
    order: Array,
    release: Array,
    result: Result,
) -> Recall:
    """Judge the end of a run."""
    kept, watched = order[:-_WATCH_SAMPLES], order[-_WATCH_SAMPLES:]
    states, last = ys[..., kept, :], ys[..., -1, :]
    slack = _AT_REST * jnp.maximum(abs(last).max(-1, keepdims=True), 1)
    settled = jnp.all(abs(ys[..., watched, :] - last[..., None, :]) <= slack[..., None], (-2, -1))
    signs = jnp.where(abs(last) <= slack, 0, jnp.sign(last))
    whole = jnp.concatenate(stored, axis=-1) if stored else jnp.zeros((0, network.size))
    whole = whole.astype(ys.dtype).T
    activity = network.activation(states, axis=-1)
    overlaps = jnp.matmul(activity, whole, precision="highest") / network.size
    matches = jnp.matmul(signs, whole, precision="highest") == network.size
    index = jnp.concatenate([~matches.any(-1, keepdims=True), matches], axis=-1).argmax(-1) - 1
    success = settled & (index >= 0)
    return Recall(
        network.split(signs), settled, index, success, ts[kept], states, overlaps, release, result
    )
