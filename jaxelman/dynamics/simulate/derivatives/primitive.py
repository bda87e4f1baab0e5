"""Forward and reverse derivatives of one solve, at no cost to a plain run.

A loop of unknown length cannot be transposed. So the derivative is a primitive of its own, linear
in the tangents, which runs `forward.py` unless JAX transposes it, and `reverse.py` if it does.
Either way it differentiates the solver's own steps ("discretise, then optimise").
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from ....batching.batches import Batch
from ....core.contexts import standard_modes
from ..job import solve
from ..tile import RunMode, RunOutcome
from .passes import differentiate


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_modes
def solve_differentiably(mode: RunMode, batch: Batch) -> RunOutcome:
    """`solve`, with derivatives. Those of a member that failed are zero."""
    return solve(mode, batch)


@functools.partial(solve_differentiably.defjvp, symbolic_zeros=True)
@standard_modes
def _(mode: RunMode, primals: tuple[Batch], tangents: PyTree) -> tuple[RunOutcome, RunOutcome]:
    (batch,), tangents = jax.tree.map(jnp.asarray, primals), jax.tree.leaves(tangents)
    moving = tuple(not isinstance(tangent, SymbolicZero) for tangent in tangents)
    ever_moving = tuple(map(bool, np.logical_or(moving, mode.moving or False)))
    # The values are those of a plain run. But a ring must have the steps of its derivative.
    if mode.resumable:
        mode = mode._replace(moving=ever_moving)
    outcome = solve_differentiably(mode, batch)
    if outcome.past is not None:
        mode = mode._replace(capacity=outcome.past.capacity)

    points, structure = jax.tree.flatten((batch, outcome.code, outcome.capacity))
    floats, layout = jax.tree.flatten(eqx.filter(outcome, eqx.is_inexact_array))
    types = tuple(map(_type_of, floats))
    derivative = _Derivative(mode._replace(moving=ever_moving), structure, moving, layout, types)
    inputs = compress(tangents, moving)
    outputs = iter(_linear.bind(*points, *inputs, derivative=derivative, transposed=False))
    return outcome, jax.tree.map(
        lambda leaf: next(outputs) if eqx.is_inexact_array(leaf) else zero_from_primal(leaf, True),
        outcome,
    )


def _type_of(array: Array | ShapedArray) -> ShapedArray:
    return ShapedArray(array.shape, array.dtype)


class _Derivative(NamedTuple):
    """The derivative of a solve's float outputs in its moving arrays, at a point given later.

    Attributes:
        mode: The static choices.
        point: The structure of the batch, with each member's code and the ring that it needed.
        moving: Which of the batch's arrays have a tangent.
        outputs: The structure of the outcome's floats.
        output_types: Their shapes and dtypes.
    """

    mode: RunMode
    point: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    moving: tuple[bool, ...]
    outputs: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    output_types: tuple[ShapedArray, ...]


@standard_modes
def _apply(*given: object, derivative: _Derivative, transposed: bool) -> list[Array]:
    count, arguments = derivative.point.num_leaves, [*map(jnp.asarray, given)]
    batch, code, needed = derivative.point.unflatten(arguments[:count])
    vectors = derivative.outputs.unflatten(arguments[count:]) if transposed else arguments[count:]
    results = differentiate(derivative.mode, derivative.moving, batch, code, needed, vectors)
    return jax.tree.leaves(results)


def _shapes(*avals: ShapedArray, derivative: _Derivative, transposed: bool) -> list:
    """Tracing `_apply` would tell them too, but takes seconds for a mode that is never run."""
    inputs = map(_type_of, compress(avals, derivative.moving))
    return list(inputs if transposed else derivative.output_types)


def _transpose(
    cotangents: list, *arguments: object, derivative: _Derivative, transposed: bool
) -> list:
    count = derivative.point.num_leaves
    vectors = map(ad.instantiate_zeros, cotangents)
    results = _linear.bind(
        *arguments[:count], *vectors, derivative=derivative, transposed=not transposed
    )
    pairs = zip(arguments[count:], results, strict=True)
    return [None] * count + [new if ad.is_undefined_primal(old) else None for old, new in pairs]


def _batch(
    arguments: Sequence, axes: Sequence, *, derivative: _Derivative, transposed: bool
) -> tuple:
    """Make the mapped axis the first axis of the batch, so that its members share tiles."""
    count = derivative.point.num_leaves
    size = next(a.shape[axis] for a, axis in zip(arguments, axes, strict=True) if axis is not None)
    inputs, vectors = np.flatnonzero(derivative.moving), np.arange(count, len(arguments))
    mapped = np.array([axis is not None for axis in axes])
    mapped[count - 2 : count] = True  # each member's code and ring
    if transposed:
        mapped[inputs] = mapped[vectors] = True
    else:  # an array and its tangent have one shape
        mapped[inputs] = mapped[vectors] = mapped[inputs] | mapped[vectors]
    arguments = [
        batching.bdim_at_front(array, axis, size) if is_mapped else array
        for array, axis, is_mapped in zip(arguments, axes, mapped, strict=True)
    ]
    shapes = [arguments[index].shape for index in inputs]

    batch, code, _ = derivative.point.unflatten(arguments[:count])
    for index, own in enumerate(batch.shapes):
        if mapped[index]:
            missing = range(1, 1 + code.ndim - len(own))
            arguments[index] = jnp.expand_dims(arguments[index], missing)
    if not transposed:
        for index, vector in zip(inputs, vectors, strict=True):
            arguments[vector] = arguments[vector].reshape(arguments[index].shape)
    types = tuple(ShapedArray((size, *row.shape), row.dtype) for row in derivative.output_types)
    derivative = derivative._replace(output_types=types)
    results = _linear.bind(*arguments, derivative=derivative, transposed=transposed)
    if transposed:
        results = [*map(jnp.reshape, results, shapes)]
    return results, [0] * len(results)


def _second_order(
    arguments: Sequence, tangents: Sequence, *, derivative: _Derivative, transposed: bool
) -> tuple:
    if transposed:
        raise NotImplementedError(
            "a reverse-mode derivative of simulate cannot be differentiated again, as jax.hessian "
            "would; use jax.jacfwd(jax.jacfwd(...))"
        )
    is_moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    moving, still = eqx.partition(list(arguments), is_moving)
    directions = eqx.filter(list(tangents), is_moving, is_leaf=lambda t: isinstance(t, ad.Zero))
    return jax.jvp(
        lambda moved: _apply(*eqx.combine(moved, still), derivative=derivative, transposed=False),
        [moving],
        [directions],
    )


_linear = Primitive("simulate_derivative")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(_shapes)
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _second_order
batching.primitive_batchers[_linear] = _batch
