"""How much work a traced function is, counted from its program without compiling it.

XLA's own cost analysis needs a lowered program, and counts the body of a loop only once.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jaxtyping import PyTree

from ..batches import Batch

# These take about as long as so many multiplications, for each entry of their result.
_SLOW_OPERATIONS: dict[str, int] = dict.fromkeys(
    "tanh logistic exp expm1 log log1p sin cos tan atan atan2 pow erf erf_inv random_bits".split(),
    12,
)
_FACTORISATIONS = "lu", "cholesky", "qr", "geqrf", "eig", "eigh", "svd", "schur"
_FACTORISATION_OPERATIONS = 20  # times n³: the iterative ones, at LAPACK's pace for small matrices
_GUESSED_TRIPS = 8  # of a `while_loop`
_CALLBACK_OPERATIONS = 2**20  # a call into Python takes about 0.1 ms
_STEPS_KEPT = 128


class Workload(NamedTuple):
    flops: float
    is_guess: bool  # it holds a callback, or a loop whose length is known only as it runs
    bytes: int = 0  # of all its arrays, and so more than it holds at any one time


def workload(jaxpr: Jaxpr) -> Workload:
    """Roughly the operations of one evaluation."""
    parts = [*map(_of_equation, jaxpr.eqns)]
    results = [variable.aval for equation in jaxpr.eqns for variable in equation.outvars]
    return Workload(
        sum(part.flops for part in parts),
        any(part.is_guess for part in parts),
        sum(part.bytes for part in parts) + sum(map(_bytes, results)),
    )


def step_flops(batch: Batch) -> int:
    """The operations in one step of one member's `network`, under a row of its `inputs`."""
    pairs = zip(batch.arrays, batch.ranks, strict=True)
    types = tuple((array.shape[array.ndim - rank :], array.dtype) for array, rank in pairs)
    return _step_flops(batch.ranks, batch.skeleton, types)


@functools.lru_cache(_STEPS_KEPT)
def _step_flops(ranks: tuple[int, ...], skeleton: Hashable, types: tuple) -> int:
    def step(member: Batch) -> PyTree:
        given = member.unpack()
        network, inputs = given["network"], given["inputs"]
        state = jax.tree.map(lambda rest: jnp.asarray(rest, inputs.dtype), network.rest_state)
        return network.step(state, jnp.zeros(inputs.shape[1:], inputs.dtype))

    member = Batch([jax.ShapeDtypeStruct(*each) for each in types], ranks, skeleton)
    return max(int(workload(jax.make_jaxpr(step)(member).jaxpr).flops), 1)


def _of_equation(equation: JaxprEqn) -> Workload:
    name, parameters = equation.primitive.name, equation.params
    if name.endswith("callback"):
        return Workload(_CALLBACK_OPERATIONS, True)
    inner = [
        workload(value.jaxpr if isinstance(value, ClosedJaxpr) else value)
        for value in jax.tree.leaves(parameters)
        if isinstance(value, ClosedJaxpr | Jaxpr)
    ]
    if inner:
        trips = _GUESSED_TRIPS if name == "while" else parameters.get("length", 1)
        is_guess = name == "while" or any(part.is_guess for part in inner)
        return Workload(
            trips * sum(part.flops for part in inner), is_guess, sum(part.bytes for part in inner)
        )
    shapes = [_shape(atom) for atom in (*equation.outvars, *equation.invars)]
    if name == "dot_general":
        (contracted, _), _ = parameters["dimension_numbers"]
        terms = math.prod(shapes[1][axis] for axis in contracted)
        return Workload(2 * terms * math.prod(shapes[0]), False)
    if name in _FACTORISATIONS:
        return Workload(_FACTORISATION_OPERATIONS * math.prod(shapes[-1]) * shapes[-1][-1], False)
    # Indexing touches only what it picks.
    touched = shapes[:1] if name in ("gather", "slice", "dynamic_slice") else shapes
    return Workload(_SLOW_OPERATIONS.get(name, 1) * max(map(math.prod, touched), default=0), False)


def _bytes(aval: Any) -> int:
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
