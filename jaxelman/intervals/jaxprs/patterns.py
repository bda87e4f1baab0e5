"""Expressions in which one array occurs twice, and which intervals would overstate term by term.

A nearly closed gate g makes `a + g (b - a)` depend on a only through `1 - g`, and the slow memory
of a GRU or a leaky unit can be proved only if that is seen.
"""

import math
from collections.abc import Iterator

from .listing import Listing, Symbol
from .operations import Entrywise

_ADD, _SUB, _MUL, _COMPLEMENT = map(Entrywise, ("add", "sub", "mul", "complement"))
_INFINITIES = [math.inf], [-math.inf]


def simplified(listing: Listing, result: Symbol) -> Symbol:
    """The same array, by a sharper rule if there is one."""
    match listing.instructions[result.slot][:2]:
        case Entrywise("mul"), (x, y) if x == y:
            slot = listing.emit(Entrywise("square"), [x])
        case Entrywise("eq" | "ne" as name), (x, y) if x == y:  # the test for NaN
            slot = listing.emit(Entrywise("is_finite"), [x])
            slot = slot if name == "eq" else listing.emit(Entrywise("not"), [slot])
        case Entrywise("eq"), (x, y) if _entries(listing, y) in _INFINITIES and not _entries(
            listing, x
        ):
            slot = listing.emit(Entrywise("not"), [listing.emit(Entrywise("is_finite"), [x])])
        case Entrywise("sub"), (x, y) if _entries(listing, x) == [1]:
            slot = listing.emit(_COMPLEMENT, [y])
        case Entrywise("add"), _ if operands := next(_mixtures(listing, result.slot), None):
            slot = listing.emit(Entrywise("mix"), operands)
        case _:
            return result
    return Symbol(slot, result.shape)


def _mixtures(listing: Listing, total: int) -> Iterator[tuple[int, int, int]]:
    """Each (g, a, b) for which a sum is `a + g (b - a)` or `(1 - g) a + g b`."""

    def operands(slot: int, operation: Entrywise) -> tuple[int, ...]:
        instruction = listing.instructions[slot]
        return instruction.operands if instruction.operation == operation else ()

    def either_order(slot: int, operation: Entrywise) -> list[tuple[int, ...]]:
        return [pair, pair[::-1]] if (pair := operands(slot, operation)) else []

    for first, second in either_order(total, _ADD):
        for gate, other in either_order(second, _MUL):
            if operands(other, _SUB)[1:] == (first,):
                yield gate, first, operands(other, _SUB)[0]
            for share, a in either_order(first, _MUL):
                if operands(share, _COMPLEMENT) == (gate,):
                    yield gate, a, other


def _entries(listing: Listing, slot: int) -> list | None:
    """The first two of a constant, which has only one if all are equal."""
    constant = listing.instructions[slot].constant
    return None if constant is None else constant[:2].tolist()
