"""Check the arguments of `design_input`, and gather them into a `DesignProblem`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ...batching.batches import Batch
from ...batching.compiling.closures import Closure
from ...batching.compiling.programs import bounded_jit
from ...core.checks import as_array, as_count, as_sequence, float_dtype, is_concrete, require
from ...dynamics.arguments import as_network, state_size
from ...dynamics.orbits.orbit import Orbit
from ...models.base import AbstractNetwork, flatten_state
from ...models.traced import checked_step, trace_network
from ..optimise.sensitivity import output_size
from .limits import Limits
from .problem import DesignProblem

# Levenberg-Marquardt needs far fewer steps, until its solve and its Jacobian outgrow these.
_MAX_UNKNOWNS, _MAX_JACOBIAN_ENTRIES = 1024, 16_000_000
_MOST_GUESSED_CHANNELS = 64  # each length that is tried costs a trace of the step


def as_problem(
    network: Any,
    target: Any,
    mask: Any = None,
    loss: Any = None,
    period: int | None = None,
    initial: Any = None,
    bounds: Any = None,
    power: Any = None,
    band: Any = None,
) -> tuple[DesignProblem, Array | None]:
    """The problem, and the first input to try."""
    network = as_network(network)
    if (target is None) == (loss is None):
        raise TypeError("design_input needs either a target or a loss, and not both")
    if loss is not None and (mask is not None or not callable(loss)):
        raise TypeError("loss must be a function loss(orbit, inputs), and takes no mask")
    dtype = float_dtype(network, target, initial)
    if initial is None:
        channels = network.in_size or _guess_channels(network, dtype)
    else:
        initial = as_sequence("initial", initial, ("N", network.in_size or "r"), dtype)
        channels = initial.shape[-1]
    weights, outputs = None, output_size(network, channels, dtype)
    if target is not None:
        target, weights = _as_target(target, mask, outputs, dtype)
    period = _as_period(period, target=target, initial=initial)
    unknowns, size = period * channels, state_size(network)
    entries = (unknowns + size) * period * (size + outputs)
    small = loss is None and unknowns <= _MAX_UNKNOWNS and entries <= _MAX_JACOBIAN_ENTRIES
    limits = Limits.of(bounds, power, band, (period, channels), dtype)
    u = jax.ShapeDtypeStruct((period, channels), dtype)
    problem = DesignProblem(trace_network(network, u), None, limits, small, target, weights)
    if loss is not None:
        problem = dataclasses.replace(problem, own_loss=_trace_loss(loss, problem, u))
    return problem, initial


def _trace_loss(loss: Callable, problem: DesignProblem, u: jax.ShapeDtypeStruct) -> Closure:
    def checked(orbit: Orbit, u: Array) -> Array:
        value = jnp.asarray(loss(orbit, u), u.dtype)
        if value.ndim:
            raise ValueError(f"loss returned shape {value.shape}, but one number was expected")
        return value

    batch = Batch.of(problem=(problem, None))
    one_orbit = jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape[len(batch.shape) :], like.dtype),
        jax.eval_shape(lambda batch: _any_orbits(batch), batch),
    )
    return Closure.trace(checked, one_orbit, u)


@bounded_jit()  # so that a warm call need not trace a whole period
def _any_orbits(batch: Batch) -> Orbit:
    return batch.map(lambda problem: problem.one_period(problem.limits.quietest, problem.rest)[0])


def _as_target(target: Any, mask: Any, outputs: int, dtype: np.dtype) -> tuple[Array, Any]:
    """The target with NaN where it does not count, and the weight of each entry."""
    if mask is None:
        target = as_sequence("target", target, ("N", outputs), dtype)
        return target, np.ones(target.shape[-2:], dtype)
    mask, xp = as_array("mask", mask, (), dtype), np if is_concrete((target, mask)) else jnp
    require("mask", mask, lambda mask: mask >= 0, "zero or more")
    target, mask = xp.asarray(target), xp.asarray(mask)
    if target.ndim == 1:
        target = target[:, None]
    if mask.shape == target.shape[-2:-1] and mask.shape != (outputs,):
        mask = mask[:, None]
    try:
        wide_target, mask = xp.broadcast_arrays(target, mask)
    except ValueError:
        raise ValueError(
            f"mask has shape {mask.shape}, which does not broadcast with target's {target.shape}"
        ) from None
    if wide_target.shape[-2:] != target.shape[-2:]:
        raise ValueError(f"mask has more rows or columns than target's {target.shape[-2:]}")
    target = as_array("target", xp.where(mask == 0, 0, wide_target), ("N", outputs), dtype)
    if xp is np and not mask.any((-2, -1)).all():
        raise ValueError("mask is zero everywhere, but some output must count")
    return jnp.where(mask == 0, jnp.nan, target), xp.array(mask)


def _as_period(period: int | None, **sequences: Array | None) -> int:
    told = {name: rows.shape[-2] for name, rows in sequences.items() if rows is not None}
    if period is not None:
        told["period"] = as_count("period", period)
    if not told:
        raise TypeError("with a loss in place of a target, give the period, or an initial input")
    if len(set(told.values())) > 1:
        found = " and ".join(f"{length} by {name}" for name, length in told.items())
        raise ValueError(f"the period is {found}, but these arguments must agree")
    return next(iter(told.values()))


def _guess_channels(network: AbstractNetwork, dtype: np.dtype) -> int:
    """The number of inputs of a wrapped step, which does not declare it."""

    def step(u: Array) -> Array:
        return flatten_state(checked_step(network, network.rest_state, u))

    def accepts(size: int) -> bool:
        try:
            jax.eval_shape(step, jax.ShapeDtypeStruct((size,), dtype))
        except (TypeError, ValueError, IndexError):
            return False
        return True

    most = _MOST_GUESSED_CHANNELS
    if accepts(most) and accepts(most - 1):
        # It takes any length, so see which entries it reads.
        probes = np.diag(np.full(most, np.nan, dtype))
        with jax.ensure_compile_time_eval():
            read = jnp.isnan(jax.vmap(step)(jnp.asarray(probes))).any(1)
        if is_concrete(read) and not read[-1]:
            return int(np.flatnonzero(read).max(initial=0)) + 1
    else:
        # One input comes last, since it would broadcast to any number.
        for size in [*range(2, most + 1), state_size(network), 1]:
            if accepts(size):
                return size
    raise ValueError(
        "the number of inputs r cannot be read from the network's step; pass an input of shape "
        "(period, r) as initial"
    )
