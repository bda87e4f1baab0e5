"""Prepare a function for members that share its weights, with each product in its quickest form.

`jax.vmap` turns `W @ s` into `W @ Sᵀ`, and transposes back. On a CPU `S @ Wᵀ` is up to four times
quicker, if Wᵀ is stored by rows. Users write their steps as they like, so we rewrite the program.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, PyTree

from ...core.internals import apply_equation


def for_rows(
    function: Callable[..., PyTree], *rows: PyTree, in_loop: bool
) -> Callable[..., PyTree]:
    """The same function of one member, to be mapped over the first axis of arguments like `rows`.

    What depends only on the arrays that it closes over is computed now. If it will run `in_loop`,
    that includes transposed copies of its matrices.
    """
    one = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), rows)
    traced, results = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*one)
    jaxpr = traced.jaxpr
    variables = [*jaxpr.constvars, *jaxpr.invars]
    shared = dict(zip(variables, traced.consts, strict=False))
    operations = []
    for equation in jaxpr.eqns:
        is_shared = [isinstance(atom, Literal) or atom in shared for atom in equation.invars]
        if all(is_shared) and not equation.effects:
            _evaluate(equation, functools.partial(apply_equation, equation), shared)
        elif _is_matvec(equation, is_shared):
            operations.append((equation, _matvec(equation, is_shared.index(True), shared, in_loop)))
        else:
            operations.append((equation, functools.partial(apply_equation, equation)))

    def member(*arguments: PyTree) -> PyTree:
        own = zip(variables[len(traced.consts) :], jax.tree.leaves(arguments), strict=True)
        values = shared | dict(own)
        for equation, operation in operations:
            _evaluate(equation, operation, values)
        return jax.tree.structure(results).unflatten([_read(a, values) for a in jaxpr.outvars])

    return member


def _read(atom: Any, values: dict) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


def _evaluate(equation: JaxprEqn, operation: Callable[..., list[Array]], values: dict) -> None:
    results = operation(*(_read(atom, values) for atom in equation.invars))
    values.update(zip(equation.outvars, results, strict=True))


def _is_matvec(equation: JaxprEqn, is_shared: list[bool]) -> bool:
    """Whether it is a plain product of a shared matrix and a member's vector, in either order."""
    if equation.primitive.name != "dot_general":
        return False
    summed, batched = equation.params["dimension_numbers"]
    arrays: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    return (
        [array.ndim for array in arrays[:2]] == [2 if each else 1 for each in is_shared]
        and sum(is_shared) == len(summed[0]) == 1
        and not batched[0]
        and len({array.dtype for array in arrays}) == 1
    )


def _matvec(
    equation: JaxprEqn, side: int, shared: dict, in_loop: bool
) -> Callable[..., list[Array]]:
    """The product whose operand `side` is the matrix."""
    (axis,) = equation.params["dimension_numbers"][0][side]
    matrix = jnp.asarray(_read(equation.invars[side], shared))
    if axis == 1:  # without the barrier XLA folds the transpose into the product
        matrix = jax.lax.optimization_barrier(matrix.T) if in_loop else matrix.T
    return lambda *operands: [jnp.matmul(operands[1 - side], matrix, precision="highest")]
