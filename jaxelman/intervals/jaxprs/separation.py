"""Separate a function f(s, u) into a linear part and simple nonlinear ones: its Lur'e form.

    (z, f) = linear((s, x), u);   x = (curves(z, u), products(z, u))

Each entry of `curves` is a function of one entry of z, such as an activation with all its inner
operations. Each of `products` is one operation on several, such as a gate times a state. A search
that cuts boxes of z, and not of s, makes one nonlinearity simpler with each cut.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .enclosure import FunctionEnclosure
from .listing import Instruction, needed_for
from .operations import ENTRYWISE, Entrywise, Extremum, MatrixProduct, Sum, Switch, Take

_STATE, _INPUT = 0, 1
_ADDITIVE = [*map(Entrywise, ("add", "sub", "neg", "complement"))]
# These are defined, and have true slopes, for operands that vary on their own. A selection is not.
_PRODUCTS = *map(Entrywise, ("mul", "div", "pow", "mix")), Extremum(True), Extremum(False)


class Separation(NamedTuple):
    """The parts. `arguments` gives z from s, and entry i of `curves` reads `z[reads[i]]`."""

    linear: FunctionEnclosure
    arguments: FunctionEnclosure
    curves: FunctionEnclosure | None
    products: FunctionEnclosure | None
    reads: Int[np.ndarray, " _"]

    @classmethod
    def whole(cls, function: FunctionEnclosure) -> "Separation":
        """The form that every function has: z is s, and x is f."""
        size, result = function.size, function.instructions[function.result].size
        given = {
            _STATE: Instruction(None, (), size + result),
            _INPUT: function.instructions[_INPUT],
        }
        linear = dataclasses.replace(function, instructions=given, result=_STATE)
        same = _between(function, [_STATE], [_STATE])
        return cls(linear, same, None, function, np.zeros(0, int))

    @classmethod
    def of(cls, function: FunctionEnclosure) -> "Separation | None":
        """None if the function is linear, or selects by more than one of its numbers."""
        instructions = function.instructions
        roots = {_STATE: _STATE}  # each slot that moves, and the one of which it is a curve
        bent, products = set(), []  # the curves that are not straight, and the products
        for slot, instruction in instructions.items():
            if not (moving := [each for each in instruction.operands if each in roots]):
                continue
            operation, is_linear = instruction.operation, _is_linear(instruction, moving)
            is_bent = not is_linear or not bent.isdisjoint(moving)
            # A bias or an input is added before a curve starts, so that it is added only once.
            may_join = is_bent or all(
                _is_scalar(instructions, x) for x in instruction.operands if x not in roots
            )
            if (
                isinstance(operation, ENTRYWISE)
                and len({roots[x] for x in moving}) == 1
                and may_join
            ):
                roots[slot] = roots[moving[0]]
                bent.update([slot] * is_bent)
                continue
            roots[slot] = slot
            if not is_linear:
                if not (operation in _PRODUCTS or isinstance(operation, MatrixProduct)):
                    return None
                products.append(slot)

        read = {x for slot in roots if slot not in bent for x in instructions[slot].operands}
        curves = sorted(bent & {*read, function.result})
        factors = {x for slot in products for x in instructions[slot].operands if x in roots}
        z, x = sorted({roots[slot] for slot in curves} | factors), curves + products
        if not x:
            return None
        starts = dict(
            zip(z, np.cumsum([0, *(instructions[slot].size for slot in z)]), strict=False)
        )
        reads = [
            starts[roots[slot]]
            + np.arange(instructions[slot].size) % instructions[roots[slot]].size
            for slot in curves
        ]
        return cls(
            linear=_between(function, [_STATE, *x], [*z, function.result]),
            arguments=_between(function, [_STATE], z),
            curves=_between(function, z, curves, cut={roots[slot] for slot in curves})
            if curves
            else None,
            products=_between(function, z, products, anew=True) if products else None,
            reads=np.concatenate([np.zeros(0, int), *reads]),
        )


def _is_linear(instruction: Instruction, moving: list[int]) -> bool:
    operation, operands, *_ = instruction
    if operation == Entrywise("mul") or isinstance(operation, MatrixProduct):
        return len(moving) == 1
    if operation == Entrywise("div"):
        return operands[1] not in moving
    if isinstance(operation, Switch) or operation == Entrywise("mix"):
        return operands[0] not in moving
    return operation in _ADDITIVE or isinstance(operation, Take | Sum)


def _is_scalar(instructions: dict[int, Instruction], slot: int) -> bool:
    constant = instructions[slot].constant
    return constant is not None and constant.size == 1


def _between(
    function: FunctionEnclosure,
    sources: Sequence[int],
    targets: Sequence[int],
    cut: set[int] | None = None,
    anew: bool = False,
) -> FunctionEnclosure:
    """The function from the arrays `sources`, put end to end, to the arrays `targets`.

    Args:
        cut: The sources that are read from the argument, if not all are.
        anew: Compute a target from its operands even if it is also a source.
    """
    old = function.instructions
    sizes, first = [old[slot].size for slot in sources], max(*old, _INPUT) + 1
    new = {_STATE: Instruction(None, (), sum(sizes)), _INPUT: old[_INPUT]}
    read_from, start = {}, 0
    for slot, size in zip(sources, sizes, strict=True):
        if cut is None or slot in cut:
            read_from[slot] = first + slot
            new[first + slot] = Instruction(Take.of(start + np.arange(size)), (_STATE,), size)
        start += size
    for slot, instruction in old.items():
        if slot not in (_STATE, _INPUT):
            operands = tuple(read_from.get(each, each) for each in instruction.operands)
            new[slot] = instruction._replace(operands=operands)
    parts = tuple(slot if anew else read_from.get(slot, slot) for slot in targets)
    size = sum(old[slot].size for slot in targets)
    new[2 * first] = Instruction(Take.of(np.arange(size)), parts, size)
    return dataclasses.replace(
        function, instructions=needed_for(2 * first, new, 2), result=2 * first
    )
