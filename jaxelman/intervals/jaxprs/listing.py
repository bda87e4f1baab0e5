"""A function as a list of operations on flat arrays, and the means to write one."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from .operations import Entrywise, Extremum, Operation, Take

# Loops are unrolled. A listing of this length takes seconds for each evaluation.
MAX_INSTRUCTIONS = 20_000


class NoEnclosure(Exception):
    """The function does something that cannot be enclosed. The message says what."""


class Instruction(NamedTuple):
    """One flat array, made from earlier ones. Without an operation it is given or constant."""

    operation: Operation | None
    operands: tuple[int, ...]
    size: int
    constant: np.ndarray | None = None


class Symbol(NamedTuple):
    """An array that the instruction in `slot` makes. If that has one entry, it fills the shape."""

    slot: int
    shape: tuple[int, ...]


# A constant stays a NumPy array for as long as no arithmetic on floats touches it.
Value = Symbol | np.ndarray


class Listing:
    """Equal instructions share a slot, so that `x * x` is seen to be a square."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._slots: dict[Hashable, int] = {}

    def argument(self, shape: tuple[int, ...]) -> Symbol:
        return Symbol(self._append(object(), Instruction(None, (), math.prod(shape))), shape)

    def symbol(self, value: Value, infinities: tuple[float, ...] = ()) -> Symbol:
        """Give a constant a slot. Any infinity but those allowed makes the entry undefined."""
        if isinstance(value, Symbol):
            return value
        entries = value.ravel()
        if jnp.issubdtype(value.dtype, jnp.floating):
            entries = entries.astype(np.float64)
            entries = np.where(np.isinf(entries) & ~np.isin(entries, infinities), np.nan, entries)
        if np.all(entries == entries[:1]) or np.isnan(entries).all():
            entries = entries[:1]
        key = entries.dtype.kind, entries.dtype.itemsize, entries.tobytes()
        return Symbol(self._append(key, Instruction(None, (), entries.size, entries)), value.shape)

    def emit(self, operation: Operation, operands: Sequence[int], size: int | None = None) -> int:
        """The slot of an operation. By default it is entrywise, and as large as its operands."""
        if size is None:
            size = max(self.instructions[slot].size for slot in operands)
        instruction = Instruction(operation, tuple(operands), size)
        return self._append(instruction, instruction)

    def entrywise(self, operation: Operation | str, *operands: Value) -> Symbol:
        """Apply an operation, or the rule of this name, to operands that broadcast."""
        operation = Entrywise(operation) if isinstance(operation, str) else operation
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        symbols = (self.symbol(operand, _harmless_infinities(operation)) for operand in operands)
        slots = [self.broadcast(symbol, shape).slot for symbol in symbols]
        return Symbol(self.emit(operation, slots), shape)

    def broadcast(self, symbol: Symbol, shape: tuple[int, ...]) -> Symbol:
        return self.symbol(self.take([symbol], np.broadcast_to(numbered(symbol.shape), shape)))

    def take(self, sources: Sequence[Value], index: np.ndarray) -> Value:
        """Pick entries from the sources, which are flattened and put end to end."""
        ends = np.cumsum([math.prod(source.shape) for source in sources])
        owners = np.searchsorted(ends, index, "right")
        index = index - np.r_[0, ends][owners]
        used = {int(owner): sources[owner] for owner in np.unique(owners)}
        constants = [source for source in used.values() if isinstance(source, np.ndarray)]
        if len(constants) == len(used):
            result = np.zeros(index.shape, np.result_type(bool, *constants))
            for owner, source in zip(used, constants, strict=True):
                result[owners == owner] = source.ravel()[np.asarray(index)[owners == owner]]
            return result
        slots, start, positions = [self.symbol(source).slot for source in used.values()], 0, index
        for owner, slot in zip(used, slots, strict=True):
            size = self.instructions[slot].size
            positions = np.where(owners == owner, start + index % size, positions)
            start += size
        flat = positions.ravel()
        return Symbol(self._pick(slots, flat[:1] if np.all(flat == flat[0]) else flat), index.shape)

    def dense(self, value: Value, axes: Sequence[int] | None = None) -> int:
        """A slot with every entry of the value, with its axes in this order."""
        index = numbered(value.shape).transpose(axes)
        symbol = self.symbol(self.take([value], index))
        return self._pick(
            [symbol.slot], np.arange(index.size) % self.instructions[symbol.slot].size
        )

    def _pick(self, slots: list[int], positions: np.ndarray) -> int:
        everything = np.arange(self.instructions[slots[0]].size)
        if len(slots) == 1 and np.array_equal(positions, everything):
            return slots[0]
        return self.emit(Take.of(positions), slots, len(positions))

    def _append(self, key: Hashable, instruction: Instruction) -> int:
        if key not in self._slots:
            if len(self.instructions) == MAX_INSTRUCTIONS:
                raise NoEnclosure(f"over {MAX_INSTRUCTIONS:,} operations, with its loops unrolled")
            self._slots[key] = len(self.instructions)
            self.instructions.append(instruction)
        return self._slots[key]


def needed_for(
    result: int, instructions: dict[int, Instruction], arguments: int
) -> dict[int, Instruction]:
    """The instructions on which a result depends, and those of the arguments, which come first."""
    needed = {result, *range(arguments)}
    for slot in reversed(instructions):
        if slot in needed:
            needed.update(instructions[slot].operands)
    return {slot: instruction for slot, instruction in instructions.items() if slot in needed}


def numbered(shape: tuple[int, ...]) -> np.ndarray:
    """The place of each entry in the flattened array."""
    return np.arange(math.prod(shape)).reshape(shape)


def _harmless_infinities(operation: Operation) -> tuple[float, ...]:
    """The infinite constants that cannot reach the result, such as the open end of a `clip`."""
    if isinstance(operation, Extremum):
        return (-np.inf,) if operation.is_greater else (np.inf,)
    is_test = isinstance(operation, Entrywise) and operation.name in ("gt", "ge", "eq", "ne")
    return (-np.inf, np.inf) if is_test else ()
