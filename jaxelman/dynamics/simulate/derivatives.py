"""Forward and reverse derivatives of one solve, at no cost to a plain run.

A diffrax loop of unknown length allows one mode or the other. So the derivative is a primitive of
its own, linear in the tangents, which runs the forward-mode loop unless JAX transposes it.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ...batching.batches import Batch
from ...core.checks import is_concrete
from ...core.results import Reason
from .job import capacities, solve, solve_in_tiles
from .tile import Mode, Outcome


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_differentiably(mode: Mode, batch: Batch) -> Outcome:
    """`solve`, with derivatives. Those of a member that failed are zero."""
    return solve(mode, batch)


@functools.partial(solve_differentiably.defjvp, symbolic_zeros=True)
def _(mode: Mode, primals: tuple[Batch], tangents: Any) -> tuple[Outcome, Outcome]:
    primals, tangents = jax.tree.map(jnp.asarray, primals), jax.tree.leaves(tangents)
    moving = tuple(not isinstance(tangent, SymbolicZero) for tangent in tangents)
    ever_moving = tuple(map(bool, np.logical_or(moving, mode.moving or False)))
    mode = mode._replace(moving=ever_moving)
    outcome = solve_differentiably(mode, *primals)

    if is_concrete(outcome.capacity):
        sizes = (int(np.max(np.asarray(outcome.capacity))),)
    elif outcome.past is not None:
        sizes = (outcome.past.capacity,)
    else:
        sizes = capacities(mode)[:2]
    points, structure = jax.tree.flatten((*primals, outcome.code, outcome.capacity))
    inputs = compress(tangents, moving)
    types = tuple(_type_of(leaf) for leaf in jax.tree.leaves(outcome) if eqx.is_inexact_array(leaf))
    derivative = _Derivative(mode, sizes, structure, (*moving, False, False), types)
    outputs = iter(_linear.bind(*points, *inputs, linear_map=derivative, transposed=False))
    return outcome, jax.tree.map(
        lambda leaf: next(outputs) if eqx.is_inexact_array(leaf) else zero_from_primal(leaf, True),
        outcome,
    )


def _type_of(array: Any) -> ShapedArray:
    return ShapedArray(array.shape, array.dtype)


class _Derivative(NamedTuple):
    """The derivative of a solve's float outputs in its moving arrays, at a point given later."""

    mode: Mode
    sizes: tuple[int, ...]
    structure: Any
    moving: tuple[bool, ...]
    output_types: tuple[ShapedArray, ...]

    @property
    def point_count(self) -> int:
        return len(self.moving)

    def result_types(self, transposed: bool, points: Sequence) -> Sequence[ShapedArray]:
        """Tracing `apply` would tell them too, but takes seconds for a mode that is never run."""
        return [*map(_type_of, compress(points, self.moving))] if transposed else self.output_types

    def apply(self, transposed: bool, points: Sequence[Array], vectors: Sequence[Array]) -> list:
        *_, code, needed = self.structure.unflatten(points)
        active = code == Reason.success
        moving = list(compress(points, self.moving))

        def outputs(capacity: int, *moved: Array) -> list[Array]:
            supply = iter(moved)
            pairs = zip(points, self.moving, strict=True)
            batch, *_ = self.structure.unflatten(next(supply) if m else p for p, m in pairs)
            mode = self.mode._replace(capacity=capacity, reversible=transposed)
            outcome = solve_in_tiles(mode, batch, active)
            # Should a member fail only now, its derivative must not pass for zero.
            sound = jnp.where(active & (outcome.code != Reason.success), jnp.nan, 1)
            ys = outcome.ys * sound[..., None, None].astype(outcome.ys.dtype)
            return list(filter(eqx.is_inexact_array, jax.tree.leaves(outcome._replace(ys=ys))))

        def run(capacity: int) -> list[Array]:
            function = functools.partial(outputs, capacity)
            if transposed:
                return list(jax.vjp(function, *moving)[1](list(vectors)))
            return jax.jvp(function, moving, list(vectors))[1]

        # Under vmap a plain switch would run every branch.
        index = eqxi.unvmap_max((needed.max() > np.array(self.sizes[:-1], np.int32)).sum())
        return jax.lax.switch(index, [functools.partial(run, size) for size in self.sizes])


class _Mapped(NamedTuple):
    """A linear map under vmap. `mapped` says which points have a first axis; all vectors do."""

    inner: Any
    mapped: tuple[bool, ...]
    size: int

    @property
    def point_count(self) -> int:
        return len(self.mapped)

    def result_types(self, transposed: bool, points: Sequence) -> Sequence[ShapedArray]:
        pairs = zip(points, self.mapped, strict=True)
        rows = [ShapedArray(point.shape[mapped:], point.dtype) for point, mapped in pairs]
        types = self.inner.result_types(transposed, rows)
        return [ShapedArray((self.size, *row.shape), row.dtype) for row in types]

    def apply(self, transposed: bool, points: Sequence[Array], vectors: Sequence[Array]) -> list:
        axes = [0 if mapped else None for mapped in self.mapped]
        return jax.vmap(functools.partial(self.inner.apply, transposed), (axes, 0))(
            list(points), list(vectors)
        )


@functools.partial(jax.jit, static_argnames=("linear_map", "transposed"))
def _apply(*arguments: Array, linear_map: Any, transposed: bool) -> list[Array]:
    count = linear_map.point_count
    return linear_map.apply(transposed, arguments[:count], arguments[count:])


def _shapes(*avals: Any, linear_map: Any, transposed: bool) -> list:
    return list(linear_map.result_types(transposed, avals[: linear_map.point_count]))


def _transpose(cotangents: list, *arguments: Any, linear_map: Any, transposed: bool) -> list:
    count = linear_map.point_count
    vectors = map(ad.instantiate_zeros, cotangents)
    results = _linear.bind(
        *arguments[:count], *vectors, linear_map=linear_map, transposed=not transposed
    )
    pairs = zip(arguments[count:], results, strict=True)
    return [None] * count + [new if ad.is_undefined_primal(old) else None for old, new in pairs]


def _batch(
    arguments: Sequence[Array], axes: Sequence, *, linear_map: Any, transposed: bool
) -> tuple:
    count = linear_map.point_count
    size = next(a.shape[axis] for a, axis in zip(arguments, axes, strict=True) if axis is not None)
    arguments = [
        array if index < count and axis is None else batching.bdim_at_front(array, axis, size)
        for index, (array, axis) in enumerate(zip(arguments, axes, strict=True))
    ]
    mapped = _Mapped(linear_map, tuple(axis is not None for axis in axes[:count]), size)
    results = _linear.bind(*arguments, linear_map=mapped, transposed=transposed)
    return results, [0] * len(results)


def _second_order(arguments: Sequence[Array], tangents: Sequence, **parameters: Any) -> tuple:
    if parameters["transposed"]:
        raise NotImplementedError("simulate's second derivatives need jax.jacfwd(jax.jacfwd(...))")
    is_moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    moving, still = eqx.partition(list(arguments), is_moving)
    directions = eqx.filter(list(tangents), is_moving, is_leaf=lambda t: isinstance(t, ad.Zero))
    return jax.jvp(
        lambda moved: _apply(*eqx.combine(moved, still), **parameters), [moving], [directions]
    )


_linear = Primitive("simulate_derivative")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(_shapes)
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _second_order
batching.primitive_batchers[_linear] = _batch
