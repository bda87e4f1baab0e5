"""Tell a kink from a jump.

`where(a > b, q, p)` is continuous if p and q are the same expression once a is replaced by b, as
in leaky ReLU and ELU. The expressions are simplified in exact rational arithmetic. Any other
selection counts as a jump wherever it may switch.
"""

import operator
from collections.abc import Hashable, Sequence
from fractions import Fraction

import numpy as np

from .listing import Instruction, Listing, Symbol, Value, numbered
from .operations import ENTRYWISE, Entrywise, Extremum, Kink, Switch

# A number, the slot of an array that is not looked into, or an operation with its operands.
Expression = Fraction | Hashable

_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "gt", "ge")},
    "square": lambda x: x * x,
    "complement": lambda x: 1 - x,
    "mix": lambda gate, a, b: a + gate * (b - a),
}
_ZERO_AT_ZERO = "tanh sin tan sinh asinh atan atanh erf expm1 log1p".split()
_KNOWN_VALUES: dict[tuple[str, Expression], float] = {
    **{(name, 0): 0 for name in _ZERO_AT_ZERO},
    ("exp", 0): 1,
    ("cos", 0): 1,
    ("cosh", 0): 1,
    ("log", 1): 0,
    ("sqrt", 1): 1,
    ("logistic", 0): 0.5,
}


def select(listing: Listing, which: Value, cases: Sequence[Value]) -> Value:
    """`jax.lax.select_n`."""
    shape = cases[0].shape
    if isinstance(which, np.ndarray):
        chosen = np.clip(which.astype(int), 0, len(cases) - 1)
        return listing.take(cases, chosen * numbered(shape).size + numbered(shape))
    test, compared, *_ = listing.instructions[which.slot]
    if test in (Entrywise("gt"), Entrywise("ge")) and len(cases) == 2:
        (a, b), (p, q) = compared, (listing.symbol(case).slot for case in cases)
        if _cases_meet(listing.instructions, a, b, p, q):
            return Symbol(_kink(listing, a, b, p, q), shape)
    return listing.entrywise(Switch(), which, *cases)


def _kink(listing: Listing, a: int, b: int, p: int, q: int) -> int:
    """A selection that only clips becomes a maximum or a minimum, whose range is sharper."""

    def rises_with(slot: int, variable: int) -> bool:
        operation, operands, *_ = listing.instructions[slot]
        others = [listing.instructions[each].constant for each in operands if each != variable]
        is_clip = isinstance(operation, Extremum) and len(others) == 1 and others[0] is not None
        return slot == variable or is_clip

    for variable, limit, is_lower in ((a, b, True), (b, a, False)):
        lower, upper = (p, q) if is_lower else (q, p)  # for the variable below and above its limit
        if upper == limit and rises_with(lower, variable):
            return listing.emit(Extremum(False), (lower, limit))
        if lower == limit and rises_with(upper, variable):
            return listing.emit(Extremum(True), (upper, limit))
    return listing.emit(Kink(), (a, b, p, q))


def _cases_meet(instructions: list[Instruction], a: int, b: int, p: int, q: int) -> bool:
    # Replace the later of the two, on which the other cannot depend, but never a constant.
    kept, replaced = sorted((a, b), key=lambda slot: (instructions[slot].constant is None, slot))
    expressions: dict[int, Expression] = {}

    def expression(slot: int) -> Expression:
        constant = instructions[slot].constant
        if constant is not None and constant.size == 1 and np.isfinite(constant[0]):
            return Fraction(constant[0].item())
        return expressions.get(slot, ("slot", slot))

    expressions[replaced] = expression(kept)
    for slot in range(replaced + 1, max(p, q) + 1):
        operation, operands, *_ = instructions[slot]
        if isinstance(operation, ENTRYWISE) and slot != kept:
            expressions[slot] = _simplified(operation, *map(expression, operands))
    return expression(p) == expression(q)


def _simplified(operation: Hashable, *operands: Expression) -> Expression:
    numbers = [operand for operand in operands if isinstance(operand, Fraction)]
    is_numeric = len(numbers) == len(operands)
    match operation, operands:
        case Entrywise(name), _ if is_numeric and name in _ARITHMETIC:
            return Fraction(_ARITHMETIC[name](*numbers))
        case Entrywise(name), (Fraction() as x,) if (name, x) in _KNOWN_VALUES:
            return Fraction(_KNOWN_VALUES[name, x])
        case Entrywise("integer_pow", exponent), (Fraction() as x,) if exponent > 0:
            return x**exponent
        case Entrywise("div"), (Fraction() as x, Fraction() as y) if y:
            return x / y
        case (Entrywise("mul" | "div"), (0, _)) | (Entrywise("mul"), (_, 0)):
            return Fraction(0)
        case (Entrywise("add" | "sub"), (x, 0)) | (Entrywise("add"), (0, x)):
            return x
        case Entrywise("sub"), (x, y) if x == y:
            return Fraction(0)
        case Extremum(is_greater), _ if is_numeric:
            return max(numbers) if is_greater else min(numbers)
        case Extremum(), (x, y) if x == y:
            return x
        case Kink(), (Fraction() as x, Fraction() as y, below, beyond):
            return below if x < y else beyond
    return operation, operands
