"""Recall the patterns of a MAM from cues, by simulating it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ...batching.batches import Batch, take_members
from ...batching.compiling.programs import bounded_jit
from ...core.checks import as_array, as_count, float_dtype, is_concrete, require, require_type
from ...core.contexts import standard_modes
from ...core.results import Result
from ...dynamics.simulate.simulate import simulate
from ...models.delayed import Synapses, require_delayed
from ...models.mam import MAM
from .memory import FieldArrays, as_patterns

_CUE_STRENGTH = 2.0  # the state at which a cue of 1 holds its neuron, if nothing else drives it
# How long the cue is held, the network runs free, and its end is watched. The unit is one lag: the
# longest delay plus the slowest decay time.
_HOLD, _DURATION, _WATCHED = 1, 20, 2
# With long delays a run can carry a narrow pulse for many lags, which a few samples would miss.
_WATCH_SAMPLES = 32
# The most that a settled neuron still moves, relative to its size. Only signs are wanted, so the
# solver's tolerances are of that order too.
_AT_REST, _RTOL, _ATOL = 1e-3, 1e-3, 1e-4


class Recall(eqx.Module):
    """What `recall` returns. Index it to pick members of a batch.

    Attributes:
        patterns: The signs at the end, one array for each field. An undecided neuron has 0.
        settled: Whether the network had come to rest.
        index: Which stored pattern these signs are, in every field, or -1 if none.
        success: Whether it settled on a stored pattern.
        ts: The times of the samples. The cue is held until `release`.
        states: The state of all neurons at those times.
        overlaps: The mean of `activation(state) * pattern` over the neurons, for each pattern.
        release: The time at which the cue was removed.
        result: How the simulation ended.

    Example:
        ```python
        memory = je.memorize([[[1, -1]], [[1, 1, -1]]])
        recalled = je.recall(memory, [[1, -1], None])
        assert recalled.settled and recalled.index == 0
        ```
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

    def __getitem__(self, index: object) -> "Recall":
        return take_members(self, self.index.shape, index, shared=("ts", "release"))

    @property
    def outcome(self) -> str:
        """How it ended, in words."""
        is_batch, knows_patterns = self.index.ndim > 0, self.overlaps.shape[-1] > 0
        stored = "a stored pattern" if is_batch else f"pattern {self.index}"
        other = "no stored pattern" if knows_patterns else "a pattern"
        outcomes = {
            f"settled on {stored}": self.success,
            f"settled on {other}": self.settled & ~self.success,
            "did not settle": ~self.settled,
        }
        counts = {text: int(np.sum(mask)) for text, mask in outcomes.items()}
        return ", ".join(f"{n} {text}" if is_batch else text for text, n in counts.items() if n)

    def __repr__(self) -> str:
        if not (isinstance(self.settled, jax.Array) and is_concrete(self)):
            return eqx.tree_pformat(self)
        return f"Recall({self.outcome})"


@standard_modes
def recall(
    network: MAM,
    cues: Sequence[ArrayLike | Sequence | None],
    *,
    patterns: FieldArrays | None = None,
    duration: int | float | None = None,
    samples: int = 61,
    progress: bool | None = None,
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
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        The signs at the end, whether they are a stored pattern, and the run.

    Example:
        ```python
        memory = je.memorize([[[1, -1]], [[1, 1, -1]]])
        recalled = je.recall(memory, [[1, 0], None])
        assert recalled.success and recalled.patterns[1].tolist() == [1, 1, -1]
        ```
    """
    require_type("network", network, MAM)
    require_delayed(network)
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
    cued = _as_cues(cues, network.fields, dtype)
    # The activation is called outside the compiled parts, which would keep what it closes over.
    held = np.full((2, network.size), [[-_CUE_STRENGTH], [_CUE_STRENGTH]], dtype)
    activity = network.activation(jnp.asarray(held), axis=-1)
    plan = _plan(samples, network.synapses, network.decay, network.bias, activity, cued, duration)
    run = simulate(
        network,
        plan.history,
        plan.times,
        _RTOL,
        plan.atol,
        plan.inputs,
        switch_times=plan.release,
        progress=progress,
    )
    activities = network.activation(run.ys, axis=-1)
    return _read(network.fields, tuple(stored), plan, run.ys, activities, run.result)


def _as_cues(
    cues: Sequence[ArrayLike | Sequence | None], fields: tuple[int, ...], dtype: np.dtype
) -> Batch:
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


class _RecallPlan(NamedTuple):
    """The arguments of the simulation, and what is needed to read it."""

    history: Float[Array, "... n"]
    inputs: Float[Array, "... 2 n"]  # before and after the release
    release: Float[Array, "1"]
    atol: Float[Array, ""]
    times: Float[Array, " times"]  # those kept and those watched, sorted together
    ranks: Int[Array, " times"]  # where in `times` the kept ones lie, and then the watched ones
    reach: Float[Array, "... n"]  # how far each neuron's links and bias can drive it


@bounded_jit(static=1)
def _plan(
    samples: int,
    synapses: Synapses,
    decay: Float[Array, "... n"],
    bias: Float[Array, "... n"],
    cued_activity: Float[Array, "2 n"],
    cues: Batch,
    duration: ArrayLike | None,
) -> _RecallPlan:
    history = _CUE_STRENGTH * cues.map(lambda **parts: jnp.concatenate(list(parts.values())))
    dtype, (weights, delays) = history.dtype, synapses
    lag = (jnp.where(weights != 0, delays, 0).max() + 1 / decay.min()).astype(dtype)
    release = _HOLD * lag
    end = release + (_DURATION * lag if duration is None else jnp.asarray(duration, dtype))
    # Uneven spacing, so that no oscillation can look like rest.
    back = np.sqrt(np.linspace(0, 1, _WATCH_SAMPLES + 1)[1:]).astype(dtype)
    watched = jnp.maximum(end - _WATCHED * lag * back, 0)
    times = jnp.concatenate([jnp.linspace(0, end, samples, dtype=dtype), watched])
    inputs = jnp.stack([history * decay, jnp.zeros_like(history * decay)], axis=-2)

    drive = (abs(weights) * abs(cued_activity).max(0)).sum((-3, -1)) + abs(bias)
    reach = jax.lax.stop_gradient(jnp.where(drive > 0, drive / decay, 1)).astype(dtype)
    atol = _ATOL * jnp.minimum(reach.min(), 1)
    ranks = times.argsort().argsort()
    return _RecallPlan(history, inputs, release[None], atol, times.sort(), ranks, reach)


@bounded_jit(static=1)
def _read(
    fields: tuple[int, ...],
    stored: tuple[Array, ...],
    plan: _RecallPlan,
    ys: Float[Array, "*batch times n"],
    activities: Float[Array, "*batch times n"],
    result: Result,
) -> Recall:
    """Judge the end of a run."""
    kept, watched = plan.ranks[:-_WATCH_SAMPLES], plan.ranks[-_WATCH_SAMPLES:]
    last, size = ys[..., -1, :], sum(fields)
    # A neuron's size is its own. One near 0 takes that of a cue, or what its links can reach.
    slack = _AT_REST * jnp.maximum(abs(last), jnp.minimum(plan.reach, _CUE_STRENGTH))
    settled = jnp.all(
        abs(ys[..., watched, :] - last[..., None, :]) <= slack[..., None, :], (-2, -1)
    )
    signs = jnp.where(abs(last) <= slack, 0, jnp.sign(last))

    whole = jnp.concatenate(stored, axis=-1) if stored else jnp.zeros((0, size))
    whole = whole.astype(ys.dtype).T
    overlaps = jnp.matmul(activities[..., kept, :], whole, precision="highest") / size
    matches = jnp.matmul(signs, whole, precision="highest") == size
    no_match = ~matches.any(-1, keepdims=True)
    index = jnp.concatenate([no_match, matches], axis=-1).argmax(-1) - 1
    return Recall(
        patterns=tuple(jnp.split(signs, np.cumsum(fields[:-1]), axis=-1)),
        settled=settled,
        index=index,
        success=settled & (index >= 0),
        ts=plan.times[kept],
        states=ys[..., kept, :],
        overlaps=overlaps,
        release=plan.release[0],
        result=result,
    )
