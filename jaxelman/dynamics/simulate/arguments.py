"""Check the arguments of `simulate`, and pack them into a batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ...batching.batches import Batch
from ...batching.sparse import SparseMatrix
from ...core.checks import Numbers, as_argument, as_array, as_count, is_concrete, require
from ...models.delayed import AbstractDelayedNetwork
from ...models.layer import per_neuron
from .control import RunSettings
from .equations import UserFunction
from .past import Past
from .sparse_links import LinkPattern

FunctionOfTime = Callable[[Array], Numbers]

_DEFAULT_TOLERANCES = {"float64": (1e-6, 1e-7), "float32": (1e-5, 1e-5)}  # rtol, atol
_LEAST_CAPACITY = 8  # the history buffer (`past.Ring`) keeps an eighth of its slots in reserve
_MOST_CAPACITY = 2**22  # 256 MB for each neuron
_MOST_REMEMBERED_TIMES = 1024  # a run with more takes far longer than moving them to the device
MOST_STEPS = 2**30  # so that the 32-bit counters cannot overflow


class RunArguments(NamedTuple):
    """What a batch holds. In a tile, every array ends in an axis of lanes.

    Attributes:
        allowed: The entries of W that count, or None if all do.
        pattern: Where the links lie, if W, `delays` and `allowed` are sparse, as stored rows.
        activation: None if it is built in.
        wanted: The members to solve.
    """

    settings: RunSettings
    W: Float[Array, "..."]
    delays: Float[Array, "..."]
    allowed: Bool[Array, "..."] | None
    pattern: LinkPattern | None
    decay: Float[Array, "..."]
    bias: Float[Array, "..."]
    activation: UserFunction | None
    history: Array | UserFunction | Past
    initial_state: Array | None
    inputs: Array | UserFunction | None
    wanted: Bool[Array, "..."]


def as_batch(
    network: AbstractDelayedNetwork,
    history: Numbers | FunctionOfTime | Past,
    initial_state: Numbers | None,
    inputs: Numbers | FunctionOfTime | None,
    settings: RunSettings,
) -> Batch:
    """The `RunArguments` of every member."""
    size, dtype = network.size, settings.ts.dtype
    activation = None
    if not network.activation.is_built_in:
        activation = UserFunction.trace("activation", network.activation, (size,), size, dtype)
    if network.W.dtype != dtype:
        network = _cast(network, dtype)
    past = _as_history(history, settings.ts, size, dtype)
    drive = _as_inputs(inputs, settings.switch_times, size, dtype)
    if initial_state is not None:
        initial_state = _as_state("initial_state", initial_state, size, dtype)
    W, delays, allowed, pattern = network.W, network.delays, network.allowed, None
    if isinstance(W, SparseMatrix):
        pattern = LinkPattern(W.columns % size, W.extra_rows)
        W, delays, allowed = W.values.mT, delays.mT, W.is_link.mT
    batch = Batch.of(
        settings=(settings, None),
        W=(W, 2),
        delays=(delays, 2),
        allowed=(allowed, 2),
        pattern=(pattern, None),
        decay=(network.decay, 1),
        bias=(network.bias, 1),
        activation=(activation, None),
        history=(past, None if isinstance(past, eqx.Module) else 1),
        initial_state=(initial_state, 1),
        inputs=(drive, None if isinstance(drive, eqx.Module) else 1),
        wanted=(np.array(True), 0),
    )
    if batch.size == 0:
        raise ValueError(f"the batch has shape {batch.shape}, but at least one member was expected")
    return batch


def with_wanted(batch: Batch, wanted: Bool[Array, "*batch"]) -> Batch:
    """The same batch, with only some members to be solved. `wanted` is its last array."""
    return batch.replace([*batch.arrays[:-1], wanted])


def as_settings(
    ts: Numbers,
    switch_times: Numbers | None,
    rtol: ArrayLike | None,
    atol: ArrayLike | None,
    step: ArrayLike | None,
    max_step: ArrayLike | None,
    max_steps: int,
    dtype: np.dtype,
) -> RunSettings:
    times = _as_times("ts", ts, dtype)
    if not times.size:
        raise ValueError("ts is empty, but at least one time was expected")
    numbers = rtol, atol, step, max_step, as_count("max_steps", max_steps)
    # Checking these and moving them to the device would cost as much as a short run.
    is_plain = all(isinstance(number, int | float | None) for number in numbers)
    check = _remembered_numbers if is_plain else _checked_numbers
    settings = check(*numbers, dtype)
    if switch_times is None:
        return settings._replace(ts=times)
    return settings._replace(ts=times, switch_times=_as_times("switch_times", switch_times, dtype))


def _checked_numbers(
    rtol: ArrayLike | None,
    atol: ArrayLike | None,
    step: ArrayLike | None,
    max_step: ArrayLike | None,
    max_steps: int,
    dtype: np.dtype,
) -> RunSettings:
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
    with jax.ensure_compile_time_eval():
        most = jax.device_put(np.int32(min(max_steps, MOST_STEPS)))
        none = jax.device_put(np.zeros(0, dtype))
    return RunSettings(none, none, rtol, atol, step, max_step, most)


_remembered_numbers: Callable[..., RunSettings] = functools.lru_cache(64)(_checked_numbers)


def _as_number(name: str, value: ArrayLike, dtype: np.dtype, positive: bool = False) -> Array:
    number = as_array(name, value, (), dtype)
    if number.ndim:
        raise ValueError(f"{name} has shape {number.shape}, but one number was expected")
    if positive:
        require(name, number, lambda number: number > 0, "positive")
    require(name, number, lambda number: number >= 0, "zero or more")
    return number


def _as_times(name: str, value: Numbers, dtype: np.dtype) -> Float[Array, " times"]:
    times = as_argument(name, value, (), dtype)
    if times.ndim != 1:
        raise ValueError(f"{name} has shape {times.shape}, but a list of times was expected")
    require(name, times, _is_in_order, "no earlier than the time before it: sort the times")
    if isinstance(times, jax.Array):
        return times
    put = _remembered_times if times.size <= _MOST_REMEMBERED_TIMES else _on_device
    return put(times.tobytes(), dtype)


def _on_device(times: bytes, dtype: np.dtype) -> Float[Array, " times"]:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.frombuffer(times, dtype))


_remembered_times = functools.lru_cache(16)(_on_device)


def _is_in_order(times: np.ndarray) -> np.ndarray:
    return times >= np.append(times[:1], times[:-1])


def as_capacity(capacity: int | None) -> int | None:
    """The size of a ring, which is a power of two."""
    if capacity is None:
        return None
    capacity = as_count("capacity", capacity)
    if capacity > _MOST_CAPACITY:
        raise ValueError(f"capacity is {capacity}, but it must be at most {_MOST_CAPACITY}")
    return max(_LEAST_CAPACITY, 1 << (capacity - 1).bit_length())


def _cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, tree
    )


def _as_state(
    name: str, value: Numbers, size: int, dtype: np.dtype
) -> Float[Array | np.ndarray, "*batch n"]:
    """A number stands for all neurons. An array must have a value for each."""
    if jnp.isscalar(value):
        return per_neuron(name, value, size, dtype)
    return as_argument(name, value, (size,), dtype)


def _as_history(
    history: Numbers | FunctionOfTime | Past, ts: Array, size: int, dtype: np.dtype
) -> Array | np.ndarray | UserFunction | Past:
    if isinstance(history, Past):
        if (found := history.state.shape[-1]) != size:
            raise ValueError(f"history is a run of {found} neurons, but the network has {size}")
        return history if history.state.dtype == dtype else _cast(history, dtype)
    require("ts", ts, lambda ts: ts >= 0, "0 or later")
    if callable(history):
        return UserFunction.trace("history", history, (), size, dtype)
    return _as_state("history", history, size, dtype)


def _as_inputs(
    inputs: Numbers | FunctionOfTime | None, switch_times: Array, size: int, dtype: np.dtype
) -> Array | np.ndarray | UserFunction | None:
    if inputs is None:
        return None
    if callable(inputs):
        return UserFunction.trace("inputs", inputs, (), size, dtype)
    if not switch_times.size:
        return _as_state("inputs", inputs, size, dtype)
    values = as_array("inputs", inputs, (len(switch_times) + 1, size), dtype)
    switch_times = jax.lax.stop_gradient(switch_times)

    def held(t: Array) -> Array:
        return values[..., jnp.searchsorted(switch_times, t, "right", method="scan_unrolled"), :]

    return UserFunction.trace("inputs", held, (), size, dtype, is_held=True)
