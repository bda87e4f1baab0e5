"""Closure conversion: a user's function as a program and the values that it closes over.

`jax.jit` knows a function by its identity. It would compile again for each new lambda, and would
keep the old value of a global that has changed. So we trace the function on every call, and know it
by what it does. Its arrays, tracers and floats become data, which `vmap` and `grad` can reach.
Unlike `jax.closure_convert`, this also takes out the values that are not being differentiated.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jaxtyping import Array, PyTree

from ...core.fields import member_field
from ...core.internals import literals_as_constants, varying_axes, without_varying_types
from ..hardware.shards import with_own_types

_CUSTOM_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"


@dataclasses.dataclass(frozen=True)
class Program:
    """What a function does. Equal programs share compiled code, whatever they were traced from."""

    fingerprint: Hashable = dataclasses.field(repr=False, hash=False)
    short_hash: int  # `jit` hashes its static arguments on every call
    returned: Any  # a PyTreeDef, which JAX gives no type that a checker can read
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)


class Closure(eqx.Module):
    """A traced function. Call it on arguments of the shapes and dtypes that it was traced for.

    Attributes:
        program: Its operations.
        captured: The arrays and floats that it closed over. All members of a batch share them.
    """

    program: Program = eqx.field(static=True)
    captured: tuple[Array | np.ndarray, ...] = member_field(None)

    @classmethod
    def trace(cls, function: Callable[..., PyTree], *arguments: PyTree) -> Self:
        """Trace `function` as it behaves right now, on arrays or `jax.ShapeDtypeStruct`s."""
        closure = cls._trace(function, *arguments)
        if not any(map(varying_axes, closure.captured)):
            return closure
        # `shards.py` takes these types away, and an inner `jit` would keep them.
        with without_varying_types(), jax.disable_jit():
            return cls._trace(function, *arguments)

    @classmethod
    def _trace(cls, function: Callable[..., PyTree], *arguments: PyTree) -> Self:
        # JAX remembers the trace of a function that it has seen, so give it a new one.
        traced, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(
            *arguments
        )
        jaxpr, floats = literals_as_constants(traced.jaxpr)
        fingerprint = _describe(jaxpr), _describe_rules(jaxpr)
        program = Program(fingerprint, hash(fingerprint), jax.tree.structure(shapes), jaxpr)
        values = *traced.consts, *floats
        # A tracer may stand for a Python float, which has no shape once it is unwrapped.
        arrays = (jnp.asarray(v) if isinstance(v, jax.Array) else np.asarray(v) for v in values)
        return cls(program, tuple(arrays))

    def __call__(self, *arguments: PyTree) -> PyTree:
        jaxpr, count = self.program.jaxpr, len(self.captured)

        def evaluate(*values: Array | np.ndarray) -> list[Array]:
            return jaxpr_as_fun(ClosedJaxpr(jaxpr, values[:count]))(*values[count:])

        if jax.sharding.get_abstract_mesh().manual_axes:
            evaluate = with_own_types(evaluate, [v.aval for v in (*jaxpr.constvars, *jaxpr.invars)])
        return self.program.returned.unflatten(
            evaluate(*self.captured, *jax.tree.leaves(arguments))
        )

    @property
    def argument_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and dtype of each array that it takes."""
        # From JAX 0.12 on, a program's constants count among its arguments.
        jaxpr = self.program.jaxpr
        return _shapes([*jaxpr.constvars, *jaxpr.invars][len(self.captured) :])

    @property
    def result_shapes(self) -> PyTree[jax.ShapeDtypeStruct]:
        """The shape and dtype of each array that it returns."""
        return self.program.returned.unflatten(_shapes(self.program.jaxpr.outvars))

    def digest(self) -> str:
        """A hash of the program and its values that is the same in another process."""
        text = repr((self.program.fingerprint, self.program.returned, *map(_value, self.captured)))
        return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", text).encode()).hexdigest()


def _describe(jaxpr: Jaxpr) -> tuple:
    """A program as nested tuples. Its printed form is slower, and leaves out inner constants."""
    numbers: dict[object, int] = {}

    def atom(item: Any) -> Hashable:
        if isinstance(item, Literal):
            return _value(item.val), str(item.aval)
        return numbers.setdefault(item, len(numbers))

    given = tuple((atom(item), str(item.aval)) for item in (*jaxpr.constvars, *jaxpr.invars))
    equations = tuple(
        (
            equation.primitive.name,
            tuple(map(atom, (*equation.invars, *equation.outvars))),
            _describe_parameters(equation),
        )
        for equation in jaxpr.eqns
    )
    return given, equations, tuple(map(atom, jaxpr.outvars))


def _describe_parameters(equation: JaxprEqn) -> tuple:
    parameters = equation.params
    if equation.primitive.name in _CUSTOM_RULES:
        # Their rules are wrapped anew in every trace. `_describe_rules` tells those apart.
        parameters = {name: value for name, value in parameters.items() if _is_jaxpr(value)}
    return tuple((name, _describe_parameter(value)) for name, value in sorted(parameters.items()))


def _describe_parameter(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    if _is_jaxpr(value):
        constants = tuple(map(_value, getattr(value, "consts", ())))
        return _describe(getattr(value, "jaxpr", value)), constants  # pyright: ignore
    return value


def _describe_rules(jaxpr: Jaxpr) -> tuple | None:
    """The program's derivative, if it has custom rules: they can close over values too."""
    names = {equation.primitive.name for equation in _all_equations(jaxpr)}
    if not names & {"custom_jvp_call", "custom_vjp_call"}:
        return None

    def derivative(*values: Array) -> PyTree:
        moving, fixed = eqx.partition(list(values), eqx.is_inexact_array)

        def evaluate(moving: list) -> list:
            values, count = eqx.combine(moving, fixed), len(jaxpr.constvars)
            results = jaxpr_as_fun(ClosedJaxpr(jaxpr, values[:count]))(*values[count:])
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        if "custom_vjp_call" in names:
            results, pull_back = jax.vjp(evaluate, moving)
            return pull_back(results)
        return jax.jvp(evaluate, (moving,), (moving,))

    try:
        traced = jax.make_jaxpr(derivative)(*_shapes([*jaxpr.constvars, *jaxpr.invars]))
    except (NotImplementedError, TypeError, ValueError):
        return None  # it has no derivative, so none can go stale
    return _describe(traced.jaxpr), tuple(map(_value, traced.consts))


def _all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in filter(_is_jaxpr, jax.tree.leaves(equation.params)):
            yield from _all_equations(getattr(inner, "jaxpr", inner))


def _is_jaxpr(value: object) -> bool:
    return isinstance(value, ClosedJaxpr | Jaxpr)


def _shapes(variables: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(item.aval.shape, item.aval.dtype) for item in variables]


def _value(array: Any) -> Hashable:
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
