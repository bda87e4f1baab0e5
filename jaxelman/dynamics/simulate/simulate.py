"""Simulate a delayed network."""

import copy
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ...batching.batches import Batch, take_members
from ...core.checks import as_array, as_count, float_dtype, is_concrete, require
from ...core.results import Result, warn_of_failures
from ...models.activations import as_activations
from ...models.delayed import AbstractDelayedNetwork, per_neuron, require_delayed
from .control import Settings
from .derivatives import solve_differentiably
from .functions import Function
from .job import solve
from .past import Past
from .tile import Mode

_DEFAULT_TOLERANCES = {"float64": (1e-6, 1e-7), "float32": (1e-5, 1e-5)}
_LEAST_CAPACITY, _MOST_CAPACITY = 8, 2**22


class Run(eqx.Module):
    """What `simulate` returns. Index it to pick members of a batch.

    Attributes:
        ts: The output times.
        ys: The state at each of them. A member that failed holds NaN, or `fill`.
        success: Whether each member reached the end within the tolerance.
        result: Why not, if not.
        steps: How many steps each member took. Neighbours in a batch take theirs together.
        past: What a later call needs to continue the run, if it is resumable.
    """

    ts: Float[Array, " times"]
    ys: Float[Array, "*batch times n"]
    success: Bool[Array, "*batch"]
    result: Result
    steps: Int[Array, "*batch"]
    past: Past | None

    def __getitem__(self, index: Any) -> "Run":
        return take_members(self, self.success.shape, index, shared=("ts",))

    def __repr__(self) -> str:
        if not (isinstance(self.ys, jax.Array | np.ndarray) and is_concrete(self)):
            return f"Run(ys={self.ys})"
        *batch, times, size = self.ys.shape
        members = f" for a batch of shape {tuple(batch)}" if batch else ""
        return (
            f"Run of {size} neurons{members} to t = {np.max(self.ts):g}: {times} outputs, "
            f"{np.max(self.steps)} steps, {self.result}"
        )


def simulate(
    network: AbstractDelayedNetwork,
    history: Any,
    ts: Any,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    inputs: Any = None,
    *,
    switch_times: Any = None,
    initial_state: Any = None,
    resumable: bool | None = None,
    step: ArrayLike | None = None,
    max_step: ArrayLike | None = None,
    max_steps: int = 10_000_000,
    capacity: int | None = None,
    fill: ArrayLike = np.nan,
) -> Run:
    """Integrate a delayed network from time 0, or from the end of an earlier run.

    Leading axes of the network's arrays, the history, the initial state and the inputs are batch
    axes. Derivatives, forward and reverse, reach all of them, the times, and whatever a function
    closes over.

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        history: The state up to time 0: a constant (..., n), or a JAX function of one time t <= 0.
            Or a resumable `Run`, to continue it.
        ts: The output times, in increasing order. The last one ends the run.
        rtol: The relative tolerance: 1e-6 by default, or 1e-5 in float32.
        atol: The absolute tolerance: 1e-7 by default, or 1e-5 in float32.
        inputs: A JAX function of one time t, or a constant (..., n). With `switch_times` an array
            is (..., len(switch_times) + 1, n): the values before, between and after the switches.
        switch_times: When the inputs jump or bend, in increasing order. Steps end there.
        initial_state: The state at the start, if it jumps away from the history.
        resumable: Keep what is needed to continue the run. A continued run does so by default.
        step: A fixed step, which turns error control off.
        max_step: The longest step. Set it if the inputs have narrow pulses at unstated times.
        max_steps: The most steps that a member may need.
        capacity: How many steps the history buffer holds. They must span the longest delay. By
            default it grows as needed, to 65,536 steps, or to 4,096 under `jit` and `vmap`.
        fill: What a failed member holds in place of NaN. Pass 0.0 for use in a loss.

    Returns:
        A `Run`, with `ys` of shape (..., len(ts), n).
    """
    require_delayed(network)
    dtype = float_dtype(network, history, initial_state, inputs)
    settings = _as_settings(ts, switch_times, rtol, atol, step, max_step, max_steps, fill, dtype)
    batch = _as_batch(network, history, initial_state, inputs, settings, dtype)
    resumable = isinstance(history, Run) if resumable is None else bool(resumable)
    least = history.past.capacity if isinstance(history, Run) and history.past else 0
    mode = Mode(_as_capacity(capacity), least, resumable, network.delays.shape[-2:] == (1, 1))
    outcome = (solve if is_concrete(batch.arrays) else solve_differentiably)(mode, batch)
    ys, past, success, code, steps, _ = outcome
    run = Run(settings.ts, ys, success, Result(code), steps, past)
    warn_of_failures("simulate", run.result)
    return run


def _as_settings(
    ts: Any,
    switch_times: Any,
    rtol: Any,
    atol: Any,
    step: Any,
    max_step: Any,
    max_steps: int,
    fill: Any,
    dtype: np.dtype,
) -> Settings:
    ts = _as_times("ts", ts, dtype)
    if not ts.size:
        raise ValueError("ts is empty, but at least one time was expected")
    numbers = rtol, atol, step, max_step, as_count("max_steps", max_steps), fill
    # Checking these and moving them to the device would cost as much as a short run.
    is_plain = all(isinstance(number, int | float | None) for number in numbers)
    settings = (_known_settings if is_plain else _checked_settings)(*numbers, dtype)
    if switch_times is None:
        return settings._replace(ts=ts)
    return settings._replace(ts=ts, switch_times=_as_times("switch_times", switch_times, dtype))


def _checked_settings(
    rtol: Any, atol: Any, step: Any, max_step: Any, max_steps: int, fill: Any, dtype: np.dtype
) -> Settings:
    """The settings, with no times as yet."""
    default_rtol, default_atol = _DEFAULT_TOLERANCES[dtype.name]
    rtol = _as_number("rtol", default_rtol if rtol is None else rtol, dtype)
    atol = _as_number("atol", default_atol if atol is None else atol, dtype)
    if is_concrete((rtol, atol)) and not np.any([rtol, atol]):
        raise ValueError("rtol and atol are both 0, but one must be positive")
    if step is not None and max_step is not None:
        raise ValueError("step and max_step are both given, but a fixed step needs no limit")
    step, max_step = (
        None if value is None else _as_number(name, value, dtype, positive=True)
        for name, value in (("step", step), ("max_step", max_step))
    )
    if np.ndim(fill):
        raise ValueError(f"fill has shape {np.shape(fill)}, but one number was expected")
    with jax.ensure_compile_time_eval():
        most = jax.device_put(np.int32(min(max_steps, 2**31 - 1)))
        none = jax.device_put(np.zeros(0, dtype))
        return Settings(none, none, rtol, atol, step, max_step, most, jnp.asarray(fill, dtype))


_known_settings = functools.lru_cache(64)(_checked_settings)


def _as_number(name: str, value: Any, dtype: np.dtype, positive: bool = False) -> Array:
    number = as_array(name, value, (), dtype)
    if number.ndim:
        raise ValueError(f"{name} has shape {number.shape}, but one number was expected")
    if positive:
        require(name, number, lambda number: number > 0, "positive")
    require(name, number, lambda number: number >= 0, "zero or more")
    return number


def _as_times(name: str, value: Any, dtype: np.dtype) -> Float[Array, " times"]:
    times = as_array(name, value, (), dtype)
    if times.ndim != 1:
        raise ValueError(f"{name} has shape {times.shape}, but a list of times was expected")
    require(
        name,
        times,
        lambda t: np.append(True, t[1:] >= t[:-1])[: len(t)],
        "no earlier than the time before it: sort the times",
    )
    return times


def _as_capacity(capacity: int | None) -> int | None:
    if capacity is None:
        return None
    capacity = as_count("capacity", capacity)
    if capacity > _MOST_CAPACITY:
        raise ValueError(f"capacity is {capacity}, but it must be at most {_MOST_CAPACITY}")
    return max(_LEAST_CAPACITY, 1 << (capacity - 1).bit_length())


def _as_batch(
    network: AbstractDelayedNetwork,
    history: Any,
    initial_state: Any,
    inputs: Any,
    settings: Settings,
    dtype: np.dtype,
) -> Batch:
    size = network.size
    if network.W.dtype != dtype:
        network = _cast(network, dtype)
    activation = None
    if not network.activation.is_built_in:
        activation = Function.trace("activation", network.activation, (size,), size, dtype)
        network = copy.copy(network)
        vars(network).update(activation=as_activations("activation", "identity", size))
    history = _as_history(history, settings.ts, size, dtype)
    inputs = _as_inputs(inputs, settings.switch_times, size, dtype)
    if initial_state is not None:
        initial_state = _as_state("initial_state", initial_state, size, dtype)
    batch = Batch.of(
        settings=(settings, None),
        network=(network, None),
        activation=(activation, None),
        history=(history, None if isinstance(history, eqx.Module) else 1),
        initial_state=(initial_state, 1),
        inputs=(inputs, None if isinstance(inputs, eqx.Module) else 1),
    )
    if batch.size == 0:
        raise ValueError(f"the batch has shape {batch.shape}, but at least one member was expected")
    return batch


def _cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree
    )


def _as_state(name: str, value: Any, size: int, dtype: np.dtype) -> Float[Array, "*batch n"]:
    """A number stands for all neurons. An array must have a value for each."""
    return (
        per_neuron(name, value, size, dtype)
        if jnp.isscalar(value)
        else as_array(name, value, (size,), dtype)
    )


def _as_history(history: Any, ts: Array, size: int, dtype: np.dtype) -> Array | Function | Past:
    if isinstance(history, Run):
        return _as_past(history, ts, size, dtype)
    require("ts", ts, lambda ts: ts >= 0, "0 or later")
    if callable(history):
        return Function.trace("history", history, (), size, dtype)
    return _as_state("history", history, size, dtype)


def _as_past(run: Run, ts: Array, size: int, dtype: np.dtype) -> Past:
    past = run.past
    if past is None:
        raise ValueError("history is a run that cannot be continued; make it with resumable=True")
    if past.state.shape[-1] != size:
        raise ValueError(
            f"history is a run of {past.state.shape[-1]} neurons, but the network has {size}"
        )
    if is_concrete(run.ts):
        end = np.asarray(run.ts).max()
        slack = 1 - 4 * np.finfo(dtype).eps
        require("ts", ts, lambda ts: ts >= end * slack, f"{end} or later, where the run ended")
    return past if past.state.dtype == dtype else _cast(past, dtype)


def _as_inputs(
    inputs: Any, switch_times: Array, size: int, dtype: np.dtype
) -> Array | Function | None:
    if inputs is None:
        return None
    if callable(inputs):
        return Function.trace("inputs", inputs, (), size, dtype)
    if not switch_times.size:
        return _as_state("inputs", inputs, size, dtype)
    values = as_array("inputs", inputs, (len(switch_times) + 1, size), dtype)
    switch_times = jax.lax.stop_gradient(switch_times)

    def held(t: Array) -> Array:
        return values[..., jnp.searchsorted(switch_times, t, "right", method="scan_unrolled"), :]

    return Function.trace("inputs", held, (), size, dtype)
