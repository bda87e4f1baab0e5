"""Call Python from inside a compiled program, where it may run JAX programs of its own."""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, PyTree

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

    @standard_modes
    def evaluate(*copies: np.ndarray) -> list:
        return jax.tree.leaves(function(*static, *structure.unflatten(copies)))

    return returned.unflatten(call_back(evaluate, shapes, jax.enable_x64.value, *arrays))


def call_back(
    evaluate: Callable[..., list], shapes: list[jax.ShapeDtypeStruct], x64: bool, *arrays: Array
) -> list[Array]:
    """`evaluate` on NumPy's copies of flat arrays, in this precision."""

    def on_spare_device(*buffers: object) -> list[np.ndarray]:
        # The waiting program may hold all of its device's threads, so use a device with others.
        with jax.default_device(spare_cpu()), jax.enable_x64(x64):
            results = evaluate(*(np.asarray(buffer).copy() for buffer in buffers))
        return [np.asarray(r, shape.dtype) for r, shape in zip(results, shapes, strict=True)]

    def write_results(_: object, outputs: Sequence, *buffers: object) -> None:
        for output, result in zip(outputs, on_spare_device(*buffers), strict=True):
            np.asarray(output)[...] = result

    if on_cpu():
        # Unlike `jax.pure_callback`, this does not go by the precision of the thread that XLA calls
        # on, and does not wait for that device to take the arguments.
        return buffer_callback(write_results, shapes, vmap_method="sequential")(*arrays)
    return jax.pure_callback(on_spare_device, shapes, *arrays, vmap_method="sequential")
