"""Run a call where its arguments lie: on one device, or in shards on a mesh of devices.

Members never need each other. So each device solves its own shard under `jax.shard_map`, and no
loop waits for another device. The solvers then see plain arrays, whatever the caller's mesh.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, PyTree

from ...core.contexts import standard_modes
from ...core.internals import maps_over_shards, retyped, varying_axes
from ..batches import Batch
from ..compiling.programs import bounded_jit
from .target import platform

# Called as `solve(*options, batch)`. The arrays that it returns start with the batch axes.
Solve = Callable[..., PyTree]


def on_own_devices(solve: Solve, *arguments: Hashable | Batch) -> PyTree:
    """`solve(*options, batch)`, planned for the batch's devices and sharded as the batch is."""
    options, batch = arguments[:-1], cast(Batch, arguments[-1])
    shardings = {each for each in map(_sharding, batch.arrays) if each is not None}
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        meshes = (each.mesh for each in shardings if isinstance(each, NamedSharding))
        mesh = next((each.abstract_mesh for each in meshes if not each.empty), mesh)
    if mesh.manual_axes:
        varying = frozenset().union(*map(varying_axes, batch.arrays))
        return _within_shard(solve, options, varying, batch) if varying else solve(*options, batch)
    if not (mesh.empty or maps_over_shards()):
        return _across_mesh(solve, options, mesh, _batch_spec(batch, mesh), batch)
    for sharding in shardings:
        device = None if isinstance(sharding, NamedSharding) else next(iter(sharding.device_set))
        if device is not None and device.platform != platform() and _is_put_on(batch, sharding):
            with jax.default_device(device):
                return solve(*options, batch)
    return solve(*options, batch)


def with_own_types(program: Callable[..., list[Array]], types: list) -> Callable[..., list[Array]]:
    """Within a shard, a program that was traced outside for arguments of these types."""
    mesh = jax.sharding.get_abstract_mesh()

    # A shard refuses arrays that are typed with an explicit mesh. The checkpoint keeps them out of
    # a gradient's residuals, and the barrier keeps JAX from moving any out of a loop.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def call(*arrays: Array) -> list[Array]:
        if any(like.sharding.mesh.explicit_axes for like in types):
            arrays = jax.lax.optimization_barrier(arrays)
        pairs = zip(arrays, types, strict=True)
        results = program(*(retyped(a, like.sharding.mesh, varying_axes(a)) for a, like in pairs))
        return [retyped(result, mesh, varying_axes(result)) for result in results]

    return call


def _sharding(array: Any) -> Sharding | None:
    return (
        jax.typeof(array).sharding
        if isinstance(array, Tracer)
        else getattr(array, "sharding", None)
    )


def _is_put_on(batch: Batch, sharding: Sharding) -> bool:
    """Whether the user chose this device for some array. Otherwise JAX moves the array."""
    return any(_sharding(array) == sharding and array.committed for array in batch.arrays)


def _batch_spec(batch: Batch, mesh: AbstractMesh) -> PartitionSpec:
    """For each batch axis, the mesh axes over which the first such array is sharded."""
    shape = batch.shape
    spec: list[tuple | None] = [None] * len(shape)
    used = set()
    for array, own in zip(batch.arrays, batch.shapes, strict=True):
        given = getattr(_sharding(array), "spec", ())
        for axis, names in zip(range(len(shape) - len(own), len(shape)), given, strict=False):
            names = jax.tree.leaves(names)
            if names and spec[axis] is None and used.isdisjoint(names):
                spec[axis] = tuple(names)
                used.update(names)
    # Under `jit` an automatic mesh does not say how an array is sharded, so take the usual way.
    if not used and mesh.are_all_axes_auto and shape and shape[0] % mesh.size == 0:
        spec[0] = mesh.axis_names
    return PartitionSpec(*spec)


@bounded_jit(static=4)
@standard_modes
def _across_mesh(
    solve: Solve, options: tuple, mesh: AbstractMesh, spec: PartitionSpec, batch: Batch
) -> PyTree:
    def own_spec(own: tuple[int, ...]) -> PartitionSpec:
        names = spec[len(spec) - len(own) :]
        return PartitionSpec(
            *(name if size > 1 else None for name, size in zip(names, own, strict=True))
        )

    specs = [*map(own_spec, batch.shapes)]
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.reshard(batch.arrays, specs) if mesh.are_all_axes_explicit else batch.arrays
        return jax.shard_map(
            lambda arrays: solve(*options, batch.replace(arrays)),
            in_specs=(specs,),
            out_specs=spec,
            check_vma=False,
        )(arrays)


@bounded_jit(static=3)
@standard_modes
def _within_shard(solve: Solve, options: tuple, varying: frozenset[str], batch: Batch) -> PyTree:
    """Inside the caller's `shard_map`, which types each array by the mesh axes it varies along.

    Every loop's first state would have to be given that type, diffrax's too. So we take it off the
    arguments, and put it back on the results. A gradient recomputes what lies between, so that no
    array leaves the `shard_map` without its type.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def vary(array: Array) -> Array:
        return jax.lax.pcast(array, tuple(sorted(varying - varying_axes(array))), to="varying")

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def untyped(arrays: list[Array]) -> PyTree:
        plain = [retyped(array, mesh) for array in arrays]
        answer = solve(*options, batch.replace(plain))
        return jax.tree.map(lambda array: retyped(array, mesh, varying), answer)

    return untyped([*map(vary, batch.arrays)])
