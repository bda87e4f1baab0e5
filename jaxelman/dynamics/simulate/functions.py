"""A user's function as data, so that batching and differentiation reach what it closes over."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jaxtyping import Array, Float, Int

from ...batching.tiles import in_each_lane
from ...core.fields import member_field


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function. Equal programs share their compiled code, whatever they were made from."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    fingerprint: tuple


class Function(eqx.Module):
    """A function that returns one value for each neuron, after any batch axes.

    Attributes:
        captured: The arrays and numbers that it closes over.
        row: Which of the function's rows belongs to each member, if it returns a batch.
    """

    program: _Program = eqx.field(static=True)
    captured: tuple[Array | np.ndarray, ...]
    row: Int[Array, "*batch"] = member_field(0)

    @classmethod
    def trace(
        cls, name: str, function: Callable, argument: tuple[int, ...], size: int, dtype: np.dtype
    ) -> Self:
        """Trace `function` on an argument of the given shape, as it behaves right now."""

        def checked(value: Array) -> Array:
            result = jnp.asarray(function(value))
            if result.dtype.kind == "c" or result.shape[-1:] not in ((), (size,)):
                found = f"{result.dtype} values of shape {result.shape}"
                raise ValueError(f"{name} returns {found}, but real (..., {size}) were expected")
            return jnp.broadcast_to(result, (*result.shape[:-1], size)).astype(dtype)

        try:
            closed = jax.make_jaxpr(checked)(jax.ShapeDtypeStruct(argument, dtype))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{name} cannot be traced; write it with jax.numpy, and jnp.where in place of if"
            ) from error
        jaxpr, numbers = _without_literals(closed.jaxpr)
        batch = closed.out_avals[0].shape[:-1]
        program = _Program(jaxpr, (str(jaxpr), *_hidden_constants(jaxpr)))
        captured = tuple(
            c if isinstance(c, jax.Array) else np.asarray(c) for c in (*closed.consts, *numbers)
        )
        return cls(program, captured, np.arange(np.prod(batch), dtype=np.int32).reshape(batch))

    def __call__(self, arguments: Float[Array, "nodes ... #lanes"]) -> Array:
        """Evaluate a tile, whose arrays end in an axis of lanes, at each of the arguments."""

        def one(argument: Array, row: Array, *captured: Array) -> Array:
            (rows,) = jaxpr_as_fun(ClosedJaxpr(self.program.jaxpr, captured))(argument)
            return rows if rows.ndim == 1 else rows.reshape(-1, rows.shape[-1])[row]

        lanes = max(array.shape[-1] for array in (arguments, self.row, *self.captured))
        return jax.vmap(lambda at: in_each_lane(one, lanes, at, self.row, *self.captured))(
            arguments
        )


def _without_literals(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """Turn the floats in a program into constants, so that a new amplitude compiles nothing."""
    numbers = {}

    def lift(atom: Any) -> Any:
        aval: Any = atom.aval
        if not (isinstance(atom, Literal) and jnp.issubdtype(aval.dtype, jnp.floating)):
            return atom
        variable = Var(aval.update(weak_type=False))
        numbers[variable] = np.asarray(atom.val, aval.dtype)
        return variable

    equations = [old.replace(invars=[*map(lift, old.invars)]) for old in jaxpr.eqns]
    lifted = jaxpr.replace(constvars=[*jaxpr.constvars, *numbers], eqns=equations)
    return lifted, list(numbers.values())


def _hidden_constants(jaxpr: Any) -> Iterator[bytes]:
    """The values that the text of a program leaves out: those inside the functions it calls."""
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, ClosedJaxpr | Jaxpr):
                yield from (np.asarray(value).tobytes() for value in getattr(inner, "consts", ()))
                yield from _hidden_constants(getattr(inner, "jaxpr", inner))
