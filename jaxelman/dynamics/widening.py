"""Evaluate a float32 function in float64.

Calling the user's code again under `jax.enable_x64` would not do: it would draw other random
numbers, and any cast to float32 would stay. So the function is traced as it is, and each operation
of its jaxpr that a float64 value reaches is promoted. Whatever is computed from float32 values
alone, such as the weights, keeps every bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree

from ..core.internals import CALLED_FUNCTION, apply_equation, scan_layout

_WIDER = {np.dtype("float32"): np.dtype("float64"), np.dtype("complex64"): np.dtype("complex128")}
# Their parameters hold a function on float32 numbers, which the public call makes anew.
_SCATTERS: dict[str, Callable[..., Array]] = {
    "scatter-add": jax.lax.scatter_add,
    "scatter-mul": jax.lax.scatter_mul,
}
# They read the bits of a float, round it, or leave JAX.
_FIXED_PRECISION = "bitcast_convert_type", "reduce_precision", "pure_callback", "ffi_call"


class CannotWiden(NotImplementedError):
    """An operation has no float64 form that we know."""


def widened(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, for arrays of which some are float64. Call it under `jax.enable_x64`."""

    def call(*arguments: PyTree) -> PyTree:
        with jax.enable_x64(False):
            types = jax.tree.map(_as_narrow_type, arguments)
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
        results = _call(traced, *jax.tree.leaves(arguments))
        return jax.tree.structure(shapes).unflatten(map(_widen, results))

    return call


def _as_narrow_type(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype, True))


def _widen(array: Array) -> Array:
    return array.astype(_WIDER[array.dtype]) if array.dtype in _WIDER else array


def _call(function: Any, *arguments: Array) -> list[Array]:
    """The results of a jaxpr, closed or not."""
    jaxpr = getattr(function, "jaxpr", function)
    given = *getattr(function, "consts", ()), *arguments
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Array:
        dtype = atom.aval.dtype
        value = atom.val if isinstance(atom, Literal) else known[atom]
        is_wide = isinstance(value, jax.Array) and value.dtype in _WIDER.values()
        return (
            value if is_wide or not jnp.issubdtype(dtype, jnp.number) else jnp.asarray(value, dtype)
        )

    for equation in jaxpr.eqns:
        operands = [*map(read, equation.invars)]
        if any(jax.typeof(x).dtype in _WIDER.values() for x in operands):
            results = _promoted(equation, [_widen(jnp.asarray(x)) for x in operands])
        else:
            results = apply_equation(equation, *operands)
        known.update(zip(equation.outvars, results, strict=True))
    return [jnp.asarray(read(atom)) for atom in jaxpr.outvars]


def _wide_call(function: Any, *arguments: Array) -> list[Array]:
    """The branches of a choice, and the turns of a loop, must agree in their types."""
    return [*map(_widen, _call(function, *arguments))]


def _promoted(equation: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
    name, parameters = equation.primitive.name, equation.params
    if name == "custom_jvp_call" and all(x.dtype in _WIDER.values() for x in operands):
        return _with_own_derivative(equation)(*operands)
    if name in CALLED_FUNCTION:
        return _call(parameters[CALLED_FUNCTION[name]], *operands)
    if name == "cond":
        branches = [functools.partial(_wide_call, branch) for branch in parameters["branches"]]
        return jax.lax.switch(operands[0], branches, *operands[1:])
    if name == "scan":
        return _scan(equation, operands)
    if name in _SCATTERS:
        scatter = _SCATTERS[name]
        return [scatter(*operands, parameters["dimension_numbers"], mode=parameters["mode"])]
    holds_function = any(isinstance(x, ClosedJaxpr | Jaxpr) for x in jax.tree.leaves(parameters))
    if holds_function or name in _FIXED_PRECISION:
        raise CannotWiden(name)
    dtypes = {
        k: _WIDER[v] for k, v in parameters.items() if isinstance(v, np.dtype) and v in _WIDER
    }
    return apply_equation(equation.replace(params=parameters | dtypes), *operands)


def _with_own_derivative(equation: JaxprEqn) -> Callable[..., list[Array]]:
    """The rule matters at a kink: the slope of relu at 0 is 0, and that of `maximum` a half."""
    inner = equation.params[CALLED_FUNCTION[equation.primitive.name]]
    function = jax.custom_jvp(lambda *operands: _wide_call(inner, *operands))
    function.defjvp(
        widened(functools.partial(jax.jvp, functools.partial(apply_equation, equation)))
    )
    return function


def _scan(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    parameters, (constants, carried) = equation.params, scan_layout(equation)

    def turn(carry: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _wide_call(parameters["jaxpr"], *operands[:constants], *carry, *items)
        return results[:carried], results[carried:]

    carry, sequences = operands[constants:][:carried], operands[constants:][carried:]
    carry, rows = jax.lax.scan(turn, carry, sequences, parameters["length"], parameters["reverse"])
    return [*carry, *rows]
