"""Compile a part of a program only once a run needs it.

A fallback that training hardly ever reaches can take several times longer to compile than all the
rest. On a single CPU device the program calls back to Python for it instead. A program that is
exported must stand alone, so it holds the fallback itself.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

from ...core.contexts import standard_modes
from ...core.internals import is_exporting, spare_cpu
from ..hardware.target import on_cpu
from .callbacks import call_back
from .programs import program, signature


def update_on_demand(update: Callable, job: Hashable, given: PyTree, record: PyTree) -> PyTree:
    """`update(job, given, record)`, which returns a record of the same shapes.

    It can be neither differentiated nor mapped.
    """
    if not on_cpu() or jax.device_count() > 1:
        return update(job, given, record)
    arrays, structure = jax.tree.flatten((given, record))
    results, returned = jax.tree.flatten(record)
    results = _on_demand.bind(
        *arrays,
        update=update,
        job=job,
        structure=structure,
        count=len(results),
        x64=jax.enable_x64.value,
    )
    return returned.unflatten(results)


@standard_modes
def _apply(
    *arrays: Array, update: Callable, job: Hashable, structure: Any, count: int, x64: bool
) -> list[Array]:
    arguments = structure.unflatten(arrays)
    with jax.enable_x64(x64):
        return jax.tree.leaves(program(update, (job,), signature(arguments))(*arguments))


def _call_back(*arrays: Array, **settings: Any) -> list[Array]:
    def evaluate(*copies: np.ndarray) -> list[Array]:
        return _apply(*jax.device_put(copies, spare_cpu()), **settings)

    record = arrays[len(arrays) - settings["count"] :]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in record]
    return call_back(evaluate, shapes, settings["x64"], *arrays)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **settings: Any) -> Any:
    types: Any = context.avals_in
    has_keys = any(jnp.issubdtype(each.dtype, jax.dtypes.prng_key) for each in types)
    apply = _apply if is_exporting(context) or has_keys else _call_back  # NumPy has no keys
    return mlir.lower_fun(apply, multiple_results=True)(context, *operands, **settings)


_on_demand = Primitive("update_on_demand")
_on_demand.multiple_results = True
_on_demand.def_impl(_apply)
_on_demand.def_abstract_eval(lambda *arrays, count, **_: arrays[len(arrays) - count :])
mlir.register_lowering(_on_demand, _lower)
