"""JAX's primitives, written as operations on flat arrays.

A primitive that only moves entries is run once by JAX, on the entries' numbers. So its indices are
read exactly as in a run, with their clamping and filling.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from .listing import Listing, NoEnclosure, Symbol, Value, numbered
from .operations import Entrywise, Extremum, MatrixProduct, Operation, Sum
from .patterns import simplified
from .rules import RULES
from .selections import select

Handler = Callable[..., Value | list[Value]]  # of the listing, the equation and the operands

# Two operands that combine as one of these names says, in a reduction or a scatter.
_COMBINATIONS: dict[str, Operation] = {
    **{name: Entrywise(name) for name in ("add", "sub", "mul", "and", "or")},
    "sum": Entrywise("add"),
    "prod": Entrywise("mul"),
    "max": Extremum(True),
    "min": Extremum(False),
}
# How many of a moving primitive's first operands are data, or None for all. The rest are indices.
_MOVES = {
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice"]),
    **dict.fromkeys(["split", "squeeze", "stack", "tile", "transpose", "unstack"]),
    **{"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2},
}
_IDENTITIES = "copy", "stop_gradient", "name", "device_put", "optimization_barrier"
# These are evaluated by JAX, if they make constants from whole numbers or from nothing.
_ON_WHOLE_NUMBERS = "iota", "xor", "platform_index", "argmax", "argmin", "sort"


def lower_primitive(listing: Listing, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """The results of an equation that holds no function."""
    name, results = equation.primitive.name, [_aval(variable) for variable in equation.outvars]
    if name in _IDENTITIES:
        return operands
    if name not in _HANDLERS and name not in _ON_WHOLE_NUMBERS:
        raise NoEnclosure(f"the primitive {name}")
    given = [_aval(variable).dtype for variable in equation.invars]
    if not all(_is_float(dtype) or _is_whole(dtype) for dtype in [*given, results[0].dtype]):
        raise NoEnclosure(f"the primitive {name} on numbers that are not real")
    if not any(result.size for result in results):
        return [np.zeros(result.shape, result.dtype) for result in results]
    is_exact = all(map(_is_whole, given)) and (name == "iota" or _is_whole(results[0].dtype))
    if is_exact and all(isinstance(operand, np.ndarray) for operand in operands):
        return _run(equation, operands)
    if name not in _HANDLERS:
        raise NoEnclosure(f"the primitive {name}")
    is_logical = results[0].dtype == np.bool_ and name in _LOGICAL
    if _is_whole(results[0].dtype) and not (is_logical or name in _KEEPS_WHOLE_NUMBERS):
        raise NoEnclosure(f"the primitive {name} on whole numbers that vary")  # they may overflow
    lowered = _HANDLERS[name](listing, equation, *operands)
    return lowered if isinstance(lowered, list) else [lowered]


def _aval(variable: Any) -> Any:
    return variable.aval


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_whole(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jnp.bool_)


def _run(equation: JaxprEqn, operands: list, **changes: object) -> list:
    with jax.ensure_compile_time_eval():
        results = equation.primitive.bind(*operands, **equation.params | changes)
    return [np.asarray(x) for x in (results if equation.primitive.multiple_results else [results])]


def _fixed_index(equation: JaxprEqn, index: Value) -> np.ndarray:
    if isinstance(index, Symbol):
        raise NoEnclosure(f"the primitive {equation.primitive.name} with an index that varies")
    return index


def _move(listing: Listing, equation: JaxprEqn, *operands: Value) -> list[Value]:
    count = _MOVES[equation.primitive.name] or len(operands)
    sources, numbers, end, changes = list(operands[:count]), [], 0, {}
    for source in sources:
        numbers.append((end + numbered(source.shape)).astype(np.int32))
        end += numbers[-1].size
    if "fill_value" in equation.params:
        fill, changes = equation.params["fill_value"], {"fill_value": end}
        sources.append(np.asarray(np.nan if fill is None else fill))
    indices = [_fixed_index(equation, index) for index in operands[count:]]
    return [listing.take(sources, index) for index in _run(equation, numbers + indices, **changes)]


def _scatter(
    listing: Listing, equation: JaxprEqn, array: Value, index: Value, updates: Value
) -> Value:
    """Each round applies one of the updates that land on each entry."""
    index = _fixed_index(equation, index)
    name, entries = equation.primitive.name, numbered(array.shape)
    if name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise NoEnclosure("the primitive scatter with a function, as in .at[].apply")
    combination, waiting = _COMBINATIONS.get(name.removeprefix("scatter-")), numbered(updates.shape)
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    while True:
        with jax.ensure_compile_time_eval():
            blank, offered = np.full(array.shape, -1, np.int32), waiting.astype(np.int32)
            landed = np.asarray(jax.lax.scatter_max(blank, index, offered, numbers, mode=mode))
        is_hit = landed >= 0
        if not is_hit.any():
            return array
        new = listing.take([updates], landed[is_hit])
        if combination is not None:
            new = listing.entrywise(combination, listing.take([array], entries[is_hit]), new)
        elif (waiting < 0).any():
            raise NoEnclosure("the primitive scatter with two values for one entry")
        places = entries.copy()
        places[is_hit] = entries.size + np.arange(is_hit.sum())
        array = listing.take([array, new], places)
        waiting = np.where(np.isin(waiting, landed), -1, waiting)


def _convert(listing: Listing, equation: JaxprEqn, x: Value) -> Value:
    old, new = _aval(equation.invars[0]).dtype, np.dtype(equation.params["new_dtype"])
    if new == np.bool_:
        return listing.entrywise("ne", x, np.zeros(()))
    if _is_float(new) and isinstance(x, np.ndarray):
        return x.astype(new)
    # To keep fewer digits than float32 is to quantise, which exact arithmetic would ignore.
    if np.can_cast(old, new) or (_is_float(new) and new.itemsize >= 4):
        return x
    raise NoEnclosure(f"the primitive convert_element_type from {old} to {new}")


def _apply_rule(listing: Listing, equation: JaxprEqn, *operands: Value) -> Value:
    return simplified(listing, listing.entrywise(equation.primitive.name, *operands))


def _power(listing: Listing, _: JaxprEqn, base: Value, exponent: Value) -> Value:
    values = np.unique(exponent) if isinstance(exponent, np.ndarray) else []
    if len(values) != 1 or not float(values[0]).is_integer():
        return listing.entrywise("pow", base, exponent)
    whole = listing.entrywise(Entrywise("integer_pow", int(values[0])), base)
    return listing.broadcast(whole, np.broadcast_shapes(base.shape, exponent.shape))


def _remainder(listing: Listing, _: JaxprEqn, x: Value, y: Value) -> Value:
    quotient = listing.entrywise("trunc", listing.entrywise("div", x, y))
    return listing.entrywise("sub", x, listing.entrywise("mul", quotient, y))


def _clamp(listing: Listing, _: JaxprEqn, low: Value, x: Value, high: Value) -> Value:
    return listing.entrywise(Extremum(False), listing.entrywise(Extremum(True), x, low), high)


def _dot(listing: Listing, equation: JaxprEqn, left: Value, right: Value) -> Value:
    summed, stacked = equation.params["dimension_numbers"]
    operands, result = (left, right), _aval(equation.outvars[0])
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *stacked[side])]
        for side, x in enumerate(operands)
    ]
    # A constant matrix goes first, where it multiplies all regions at once.
    i, j = (1, 0) if isinstance(right, np.ndarray) else (0, 1)
    groups = (i, stacked[i]), (i, free[i]), (i, summed[i]), (j, free[j])
    sizes = [math.prod(operands[side].shape[axis] for axis in axes) for side, axes in groups]
    stack, rows, terms, columns = sizes
    if not terms:
        return np.zeros(result.shape)
    first = listing.dense(operands[i], [*stacked[i], *free[i], *summed[i]])
    second = listing.dense(operands[j], [*stacked[j], *summed[j], *free[j]])
    if first == second and result.size == 1:  # a sum of squares, which is never negative
        product = listing.emit(Sum(terms), [listing.emit(Entrywise("square"), [first])], 1)
    else:
        product = listing.emit(MatrixProduct(*sizes), (first, second), result.size)
    order = numbered((stack, rows, columns)).transpose(0, 1 + i, 1 + j)
    return listing.take([Symbol(product, (result.size,))], order.reshape(result.shape))


def _reduce(listing: Listing, equation: JaxprEqn, x: Value) -> Value:
    axes, result = equation.params["axes"], _aval(equation.outvars[0])
    name, order = equation.primitive.name, [*axes, *sorted({*range(len(x.shape))} - {*axes})]
    rows = numbered(x.shape).transpose(order).reshape(-1, *result.shape)
    if not len(rows):
        return _run(equation, [np.zeros(x.shape, result.dtype)])[0]
    if name == "reduce_sum":
        total = listing.emit(Sum(len(rows)), [listing.dense(x, order)], result.size)
        return Symbol(total, result.shape)
    # Combine the first half of the rows with the last, and carry over an odd one between them.
    combination = _COMBINATIONS[name.removeprefix("reduce_")]
    while half := len(rows) // 2:
        pairs = (listing.take([x], part) for part in (rows[:half], rows[-half:]))
        parts = listing.entrywise(combination, *pairs), listing.take([x], rows[half:-half])
        rows = numbered((len(rows) - half, *result.shape))
        x = listing.take(parts, rows)
    return listing.take([x], rows[0, ...])


def _accumulate(listing: Listing, equation: JaxprEqn, x: Value) -> Value:
    """A running sum, or the like, by doubling how far back each entry reaches."""
    combination = _COMBINATIONS[equation.primitive.name.removeprefix("cum")]
    entries, reach = numbered(x.shape), 1
    rows = np.moveaxis(entries, equation.params["axis"], 0)[
        :: -1 if equation.params["reverse"] else 1
    ]
    while reach < len(rows):
        pairs = (listing.take([x], part) for part in (rows[:-reach], rows[reach:]))
        combined, places = listing.entrywise(combination, *pairs), entries.flatten()
        places[rows[reach:]] = entries.size + numbered(combined.shape)
        x, reach = listing.take([x, combined], places.reshape(x.shape)), 2 * reach
    return x


def _combine(listing: Listing, equation: JaxprEqn, *operands: Value) -> Value:
    return listing.entrywise(_COMBINATIONS[equation.primitive.name], *operands)


def _integer_power(listing: Listing, equation: JaxprEqn, x: Value) -> Value:
    return listing.entrywise(Entrywise("integer_pow", equation.params["y"]), x)


def _reversed_test(name: str, listing: Listing, _: JaxprEqn, x: Value, y: Value) -> Value:
    return listing.entrywise(name, y, x)


_HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(RULES, _apply_rule),
    **dict.fromkeys(_MOVES, _move),
    **dict.fromkeys(["max", "min"], _combine),
    **{f"reduce_{name}": _reduce for name in ("sum", "prod", "max", "min", "and", "or")},
    **{f"cum{name}": _accumulate for name in ("sum", "prod", "max", "min")},
    **{f"scatter{name}": _scatter for name in ("", "-add", "-sub", "-mul", "-max", "-min")},
    "add_any": lambda listing, _, x, y: listing.entrywise("add", x, y),
    "clamp": _clamp,
    "convert_element_type": _convert,
    "dot_general": _dot,
    "empty": lambda _, equation: np.full(equation.params["shape"], np.nan),
    "integer_pow": _integer_power,
    "le": functools.partial(_reversed_test, "ge"),
    "lt": functools.partial(_reversed_test, "gt"),
    "pow": _power,
    "rem": _remainder,
    "select_n": lambda listing, _, which, *cases: select(listing, which, cases),
}
_KEEPS_WHOLE_NUMBERS = {*_MOVES, "clamp", "convert_element_type", "max", "min", "select_n"}
_LOGICAL = "gt ge lt le eq ne is_finite and or not reduce_and reduce_or".split()
