"""Forward and reverse derivatives of one solve, at no cost to a plain run.

A diffrax loop of unknown length allows one mode or the other. So the derivative is a primitive of
its own, linear in the tangents, which runs the forward-mode loop unless JAX transposes it. Either
way it differentiates the solver's own steps ("discretise, then optimise"), and reverse mode uses
diffrax's online checkpointing.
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
from ....batching.programs import bounded_jit
from ....core.checks import is_concrete
from ....core.contexts import standard_modes
from ....core.internals import max_across_vmap
from ....core.results import Reason
from ..arguments import only
from ..job import capacities, in_tiles, solve
from ..tile import RunMode, RunOutcome


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_modes
def solve_differentiably(mode: RunMode, batch: Batch) -> RunOutcome:
    """`solve`, with derivatives. Those of a member that failed are zero."""
    return solve(mode, batch)


@functools.partial(solve_differentiably.defjvp, symbolic_zeros=True)
@standard_modes
def _(mode: RunMode, primals: tuple[Batch], tangents: PyTree) -> tuple[RunOutcome, RunOutcome]:
    primals, tangents = jax.tree.map(jnp.asarray, primals), jax.tree.leaves(tangents)
    moving = tuple(not isinstance(tangent, SymbolicZero) for tangent in tangents)
    ever_moving = tuple(map(bool, np.logical_or(moving, mode.moving or False)))
    mode = mode._replace(moving=ever_moving)
    outcome = solve_differentiably(mode, *primals)

    largest = max_across_vmap(outcome.capacity.max())
    if is_concrete(largest):
        sizes = (int(largest),)
    elif outcome.past is not None:
        sizes = (outcome.past.capacity,)
    else:
        sizes = tuple(capacities(mode, *primals, eager=False))
    points, structure = jax.tree.flatten((*primals, outcome.code, outcome.capacity))
    inputs = compress(tangents, moving)
    types = tuple(_type_of(leaf) for leaf in jax.tree.leaves(outcome) if eqx.is_inexact_array(leaf))
    mode = mode._replace(least_capacity=0)  # the sizes are chosen, so it must compile nothing
    derivative = _Derivative(mode, sizes, structure, (*moving, False, False), types)
    outputs = iter(_linear.bind(*points, *inputs, linear_map=derivative, transposed=False))
    return outcome, jax.tree.map(
        lambda leaf: next(outputs) if eqx.is_inexact_array(leaf) else zero_from_primal(leaf, True),
        outcome,
    )


def _type_of(array: Array | ShapedArray) -> ShapedArray:
    return ShapedArray(array.shape, array.dtype)


class _Derivative(NamedTuple):
    """The derivative of a solve's float outputs in its moving arrays, at a point given later."""

    mode: RunMode
    sizes: tuple[int, ...]
    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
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
            outcome = in_tiles(mode, only(batch, active)).solve_at_once(checkpoint=transposed)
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
        index = max_across_vmap((needed.max() > np.array(self.sizes[:-1], np.int32)).sum())
        return jax.lax.switch(index, [functools.partial(run, size) for size in self.sizes])


class _Mapped(NamedTuple):
    """A linear map under vmap. `mapped` says which points have a first axis; all vectors do."""

    inner: "_LinearMap"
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


_LinearMap = _Derivative | _Mapped


def _apply(*arguments: Array, linear_map: _LinearMap, transposed: bool) -> list[Array]:
    return _compiled(linear_map, transposed, arguments)


@bounded_jit(static=2)
@standard_modes
def _compiled(linear_map: _LinearMap, transposed: bool, arguments: Sequence[Array]) -> list[Array]:
    count = linear_map.point_count
    return linear_map.apply(transposed, arguments[:count], arguments[count:])


def _shapes(*avals: ShapedArray, linear_map: _LinearMap, transposed: bool) -> list:
    return list(linear_map.result_types(transposed, avals[: linear_map.point_count]))


def _transpose(
    cotangents: list, *arguments: object, linear_map: _LinearMap, transposed: bool
) -> list:
    count = linear_map.point_count
    vectors = map(ad.instantiate_zeros, cotangents)
    results = _linear.bind(
        *arguments[:count], *vectors, linear_map=linear_map, transposed=not transposed
    )
    pairs = zip(arguments[count:], results, strict=True)
    return [None] * count + [new if ad.is_undefined_primal(old) else None for old, new in pairs]


def _batch(
    arguments: Sequence[Array], axes: Sequence, *, linear_map: _LinearMap, transposed: bool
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


def _second_order(
    arguments: Sequence[Array], tangents: Sequence, *, linear_map: _LinearMap, transposed: bool
) -> tuple:
    if transposed:
        raise NotImplementedError("simulate's second derivatives need jax.jacfwd(jax.jacfwd(...))")
    is_moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    moving, still = eqx.partition(list(arguments), is_moving)
    directions = eqx.filter(list(tangents), is_moving, is_leaf=lambda t: isinstance(t, ad.Zero))
    return jax.jvp(
        lambda moved: _compiled(linear_map, False, eqx.combine(moved, still)),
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
