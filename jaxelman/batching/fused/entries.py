"""Run a traced function with each entry of its small arrays as a vector of lanes of its own.

Compilers call this scalar replacement of aggregates. On a GPU each thread computes one number of a
kernel's result. If the state is one array, the next step needs the numbers of other threads, so the
kernel must end. With a vector for each neuron, one thread holds a member's whole state in its
registers, and any number of steps can follow each other.

The axis of lanes is known by its size. Should another axis have that size, every rule here is still
right, since none moves a number along it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array

from ...core.internals import apply_equation

# An array of objects, in which the axis of lanes has size 1. Each object is a vector of lanes, or
# one number that all lanes share.
Grid = np.ndarray
Value = Grid | Array  # an array stays whole until its entries are needed

# The weights of 11 neurons. More would not fit in a thread's registers.
_MOST_ENTRIES = 128
_ELEMENTWISE = frozenset(
    """abs add add_any and asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n
    shift_right_arithmetic sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()
)
_REDUCTIONS = {
    "reduce_sum": jax.lax.add,
    "reduce_prod": jax.lax.mul,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
}
# The parameter that holds the function called. Its custom derivative, if any, is dropped.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class NotByEntries(Exception):
    """The function has an operation or an array that cannot be taken entry by entry."""


class EntryInterpreter:
    """Evaluates programs on a tile of so many lanes."""

    def __init__(self, lanes: int):
        self.lanes = lanes

    def evaluate(self, program: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        variables = [*jaxpr.constvars, *jaxpr.invars][-len(program.consts) - len(arguments) :]
        given = *map(jnp.asarray, program.consts), *arguments
        values = dict(zip(variables, given, strict=True))

        def read(atom: object) -> Value:
            if isinstance(atom, Literal):
                return jnp.asarray(atom.val, atom.aval.dtype)  # pyright: ignore
            return values[atom]  # pyright: ignore[reportArgumentType]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def split(self, value: Value) -> Grid:
        if isinstance(value, Grid):
            return value
        shape = self.grid_shape(value.shape)
        if self.lanes not in value.shape:
            return _grid(jnp.unstack(value.ravel()), shape)
        rows = jnp.moveaxis(value, value.shape.index(self.lanes), -1).reshape(
            math.prod(shape), self.lanes
        )
        return _grid(jnp.unstack(rows), shape)

    def vectors(self, value: Value) -> list[Array]:
        """The entries of an array that has lanes, each as a whole vector."""
        return [jnp.broadcast_to(entry, (self.lanes,)) for entry in self.split(value).flat]

    def from_vectors(self, vectors: Iterable[Array], shape: tuple[int, ...]) -> Grid:
        return _grid(vectors, self.grid_shape(shape))

    def join(self, value: Value, shape: tuple[int, ...]) -> Array:
        if not isinstance(value, Grid):
            return value
        if not value.size:
            raise NotByEntries
        axis = shape.index(self.lanes)
        rows = jnp.stack(self.vectors(value)).reshape(*shape[:axis], *shape[axis + 1 :], -1)
        return jnp.moveaxis(rows, -1, axis)

    def grid_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = tuple(1 if size == self.lanes else size for size in shape)
        if shape.count(self.lanes) > 1 or math.prod(sizes) > _MOST_ENTRIES:
            raise NotByEntries
        return sizes

    def _apply(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.evaluate(parameters[_CALLS[name]], operands)
        shapes = [_shape(variable) for variable in equation.outvars]
        has_lanes = [self.lanes in shape for shape in shapes]
        if name == "scan" and any(has_lanes):
            return self._scan(equation, operands)
        if shapes and all(has_lanes) and (rule := self._rule(equation)):
            grids = rule(*map(self.split, operands))
            grids = grids if equation.primitive.multiple_results else [grids]
            if [grid.shape for grid in grids] == [*map(self.grid_shape, shapes)]:
                return grids
        if any(isinstance(operand, Grid) for operand in operands):
            raise NotByEntries
        return [*apply_equation(equation, *map(jnp.asarray, operands))]

    def _rule(self, equation: JaxprEqn) -> Callable | None:
        """What an operation whose results have lanes does to grids, if that is known."""
        name, given = equation.primitive.name, equation.params
        shape = self.grid_shape(_shape(equation.outvars[0]))
        if name in _ELEMENTWISE:
            return functools.partial(_each, functools.partial(equation.primitive.bind, **given))
        if name in _REDUCTIONS:
            return functools.partial(_reduce, _REDUCTIONS[name], [*map(int, given["axes"])])
        match name:
            case "dot_general" if len({atom.aval.dtype for atom in _atoms(equation)}) == 1:
                return functools.partial(_dot, given["dimension_numbers"])
            case "broadcast_in_dim":
                new = [k for k in range(len(shape)) if k not in given["broadcast_dimensions"]]
                return lambda grid: np.broadcast_to(np.expand_dims(grid, new), shape)
            case "reshape" | "squeeze" if self._keeps_lanes_apart(equation):
                return lambda grid: grid.reshape(shape)
            case "transpose":
                return lambda grid: grid.transpose(given["permutation"])
            case "slice":
                strides = given["strides"] or [1] * len(shape)
                index = tuple(map(slice, given["start_indices"], given["limit_indices"], strides))
                return lambda grid: grid[index]
            case "pad" if all(
                min(ends) >= 0 == between for *ends, between in given["padding_config"]
            ):
                return functools.partial(_pad, [ends for *ends, _ in given["padding_config"]])
            case "concatenate":
                return lambda *grids: np.concatenate(grids, given["dimension"])
            case "stack":
                return lambda *grids: np.stack(grids, given["axis"])
            case "unstack":
                return lambda grid: [*np.moveaxis(grid, given["axis"], 0)]
            case "split":
                return lambda grid: np.split(grid, np.cumsum(given["sizes"])[:-1], given["axis"])

    def _keeps_lanes_apart(self, reshape: JaxprEqn) -> bool:
        """Whether as many entries lie before the axis of lanes in the result as in the operand."""
        shapes = [_shape(atom) for atom in _atoms(reshape)]
        is_plain = reshape.primitive.name == "squeeze" or reshape.params["dimensions"] is None
        if not (is_plain and all(self.lanes in shape for shape in shapes)):
            return False
        return len({math.prod(shape[: shape.index(self.lanes)]) for shape in shapes}) == 1

    def _scan(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Write out a short loop that returns nothing but its carry."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        ranks = [
            (len(_shape(atom)), len(aval.shape))
            for atom, aval in zip(equation.invars, body.in_avals, strict=True)
        ]
        rows = sum(outer > inner for outer, inner in ranks)
        fixed = len(operands) - rows - len(equation.outvars)
        stacks = any(
            _shape(v) != aval.shape
            for v, aval in zip(equation.outvars, body.out_avals, strict=True)
        )
        if stacks or equation.params["reverse"] or length == self.lanes or length > _MOST_ENTRIES:
            raise NotByEntries
        constants, carry = operands[:fixed], operands[fixed : len(operands) - rows]
        for k in range(length):
            now = [sequence[k] for sequence in operands[len(operands) - rows :]]
            carry = self.evaluate(body, [*constants, *carry, *now])
        return carry


def _atoms(equation: JaxprEqn) -> list:
    return [*equation.invars, *equation.outvars]


def _shape(atom: object) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # pyright: ignore[reportAttributeAccessIssue]


def _grid(entries: Iterable[Array], shape: tuple[int, ...]) -> Grid:
    return np.fromiter(entries, object, math.prod(shape)).reshape(shape)


def _each(operation: Callable[..., Array], *grids: Grid) -> Grid:
    def apply(*entries: Array) -> Array:
        lanes = max(entry.shape for entry in entries)
        return operation(*(jax.lax.broadcast(e, lanes) if e.shape < lanes else e for e in entries))

    grids = np.broadcast_arrays(*grids)
    return _grid(map(apply, *(grid.flat for grid in grids)), grids[0].shape)


def _reduce(combine: Callable[[Array, Array], Array], axes: Sequence[int], grid: Grid) -> Grid:
    if not grid.size:
        raise NotByEntries
    terms = np.moveaxis(grid, axes, range(len(axes)))
    terms = terms.reshape(-1, *terms.shape[len(axes) :])
    return functools.reduce(functools.partial(_each, combine), terms)


def _pad(widths: list, grid: Grid, filling: Grid) -> Grid:
    places = np.pad(np.arange(grid.size).reshape(grid.shape), widths, constant_values=grid.size)
    return np.append(grid, filling)[places]


def _dot(dimension_numbers: tuple, left: Grid, right: Grid) -> Grid:
    contracted, batched = dimension_numbers
    leading = len(contracted[0]) + len(batched[0])
    left, right = (
        np.moveaxis(grid, (*summed, *shared), range(leading))
        for grid, summed, shared in zip((left, right), contracted, batched, strict=True)
    )
    right_alone = tuple(range(left.ndim, left.ndim + right.ndim - leading))
    left_alone = tuple(range(leading, left.ndim))
    terms = _each(jax.lax.mul, np.expand_dims(left, right_alone), np.expand_dims(right, left_alone))
    return _reduce(jax.lax.add, range(len(contracted[0])), terms)
