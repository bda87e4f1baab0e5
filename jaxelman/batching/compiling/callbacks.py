"""Call Python from inside a compiled program, where it may run JAX programs of its own."""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import PyTree

from ...core.contexts import standard_modes
from ...core.internals import spare_cpu
from ..hardware.target import on_cpu


def call_on_host(
    function: Callable[..., PyTree], static: tuple[Hashable, ...], like: PyTree, *arguments: PyTree
) -> PyTree:
    """`function(*static, *arguments)` on NumPy's arrays, with a result shaped `like` this.

    It has no derivative. Under `vmap` it is called for one member after another.
    """
    arrays, structure = jax.tree.flatten(arguments)
    results, returned = jax.tree.flatten(like)
    shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    x64 = jax.enable_x64.value

    @standard_modes
    def evaluate(*buffers: object) -> list[np.ndarray]:
        # The waiting program may hold all of its device's threads, so use a device with others.
        with jax.default_device(spare_cpu()), jax.enable_x64(x64):
            given = structure.unflatten([np.asarray(buffer).copy() for buffer in buffers])
            results = jax.tree.leaves(function(*static, *given))
        return [np.asarray(r, shape.dtype) for r, shape in zip(results, shapes, strict=True)]

    def write_results(_: object, outputs: Sequence, *buffers: object) -> None:
        for output, result in zip(outputs, evaluate(*buffers), strict=True):
            np.asarray(output)[...] = result

    if on_cpu():
        # Unlike `jax.pure_callback`, this does not go by the precision of the thread that XLA calls
        # on, and does not wait for that device to take the arguments.
        results = buffer_callback(write_results, shapes, vmap_method="sequential")(*arrays)
    else:
        results = jax.pure_callback(evaluate, shapes, *arrays, vmap_method="sequential")
    return returned.unflatten(results)
