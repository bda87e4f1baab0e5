"""Interval extensions (Moore, 1966) of a JAX function and of its slopes, on the host.

The function's jaxpr is reduced to a few operations (`lowering.py`). Each is run on intervals, and
differentiated in forward mode by our own rule for its slopes (`tangents.py`), so that no result
rests on XLA's arithmetic or on a derivative that someone has overridden. The function is taken in
exact arithmetic, and each float in it stands for all numbers within a relative `rounding`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.core
import numpy as np
from jaxtyping import Array, Float

from ..arithmetic import Interval, above, length_above, quietly
from ..elementary import defined_where
from .listing import Instruction, NoEnclosure, needed_for
from .lowering import Lowering
from .operations import Kink, Switch
from .tangents import BallSpace, RowSpace, Tangent, TangentSpace


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionEnclosure:
    """A function of a vector x, and perhaps of more vectors, in which it is not differentiated.

    Arguments have the axes (regions, entries), and one with a single region is shared by all.

    Attributes:
        instructions: By slot, in order. The arguments come first.
        result: The slot of its value.
        dtypes: The precisions in which it computes.
        rounding: The relative uncertainty of its floats.
        ranges: Slots that stand for any value in an interval, and do not move with x.
    """

    instructions: dict[int, Instruction]
    result: int
    dtypes: frozenset[np.dtype]
    rounding: float = 0.0
    ranges: dict[int, Interval] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable[..., Array], *arguments: jax.ShapeDtypeStruct) -> Self:
        """Trace `function` as it behaves right now, or raise `NoEnclosure`."""
        # JAX remembers the trace of a function that it has seen, so give it a new one.
        jaxpr, lowering = jax.make_jaxpr(lambda *given: function(*given))(*arguments), Lowering()
        if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
            raise NoEnclosure("a value that is traced by jit, vmap or grad")
        listing = lowering.listing
        with quietly():
            (result,) = lowering.call(jaxpr, [listing.argument(x.shape) for x in arguments])
        if isinstance(result, NoEnclosure):
            raise result
        last = listing.dense(result)
        instructions = needed_for(last, dict(enumerate(listing.instructions)), len(arguments))
        return cls(instructions, last, frozenset(lowering.dtypes))

    @property
    def size(self) -> int:
        """The number of entries of x."""
        return self.instructions[0].size

    def with_rounding(self, rounding: float) -> Self:
        return dataclasses.replace(self, rounding=rounding)

    def values(self, *arguments: Interval) -> Interval:
        """Enclose the values on boxes. NaN means that one may be undefined."""
        return self._result(TangentSpace(), None, arguments)[0]

    def slopes(self, *arguments: Interval) -> tuple[Interval, Interval]:
        """The values, and matrices (regions, m, n) among which is S with `f(x) - f(y) = S (x - y)`.

        That holds for any x and y in one box. Where the slopes are finite, f is continuous.
        """
        values, tangent = self._result(TangentSpace(), self._identity, arguments)
        return values, Interval.around(*(np.moveaxis(part, -1, 0) for part in tangent))

    def slopes_of_entries(self, *arguments: Interval) -> Interval:
        """The slopes (regions, m) of a function whose entries each read one entry of x."""
        ones = Tangent(np.ones((self.size, 1, 1)), np.zeros((self.size, 1, 1)))
        return Interval.around(*self._result(TangentSpace(), ones, arguments)[1])[:, 0].mT

    def jacobians(self, *points: np.ndarray) -> Float[np.ndarray, "regions m n"]:
        """The Jacobians in floating point, with one side's slope at a kink."""
        tangent = self._result(RowSpace(), self._identity, [*map(Interval.of, points)])[1]
        return np.moveaxis(tangent.centre, -1, 0)

    def slopes_on_ellipsoids(
        self,
        centre: Float[np.ndarray, " n"],
        axes: Float[np.ndarray, "n n"],
        radii: Float[np.ndarray, " K"],
        *others: Interval,
    ) -> tuple[Float[np.ndarray, "m n"], Float[np.ndarray, "m K"]]:
        """Enclose the slopes in e on each set `centre + axes @ e` with `|e| <= radius`.

        Returns:
            A matrix, and for each set how far each row of the slopes strays from it in the 2-norm.
        """
        radii = np.r_[0, radii]
        boxes = Interval.around(centre, above(radii[:, None] * length_above(axes), 1))
        seed = Tangent(axes[..., None], np.zeros((len(axes), 1, 1)))
        tangent = self._result(BallSpace(radii), seed, [boxes, *others], shared=True)[1]
        return tangent.centre[..., 0], tangent.radius[:, 0, 1:]

    def with_bounded_parts_fixed(self, *arguments: Interval) -> Self:
        """Let each array that is bounded on this one box take any of its values, whatever x is.

        The function is then one of those that the result stands for, at each x of the box. Its
        slopes show how fast it can grow.
        """
        values = self._evaluate(TangentSpace(), None, arguments, keep=True)[0]
        ranges = {slot: x for slot, x in values.items() if np.isfinite(x.magnitude).all()}
        instructions = dict(self.instructions)
        # The cases of a kink need no longer meet, so it may take either.
        either = -1
        ranges[either] = Interval(np.zeros((1, 1)), np.ones((1, 1)))
        for slot, (operation, operands, size, _) in self.instructions.items():
            if isinstance(operation, Kink):
                instructions[slot] = Instruction(Switch(), (either, *operands[2:]), size)
        return dataclasses.replace(self, instructions=instructions, ranges=ranges)

    @functools.cached_property
    def _identity(self) -> Tangent:
        return Tangent(np.eye(self.size)[..., None], np.zeros((self.size, 1, 1)))

    @functools.cached_property
    def constants(self) -> dict[int, Interval]:
        """Every slot that does not depend on the arguments."""
        known = dict(self.ranges)
        for slot, (operation, operands, _, constant) in self.instructions.items():
            if slot in known:
                continue
            if constant is not None:
                is_typed = np.isfinite(constant) & (constant.dtype.kind == "f")
                typed, exact = Interval.relative(constant, self.rounding), Interval.of(constant)
                known[slot] = Interval.where(is_typed, typed, exact)[:, None]
            elif operation is not None and all(each in known for each in operands):
                known[slot] = _checked(operation.value(*(known[each] for each in operands)))
        return known

    @functools.cached_property
    def _last_uses(self) -> dict[int, int]:
        return {each: slot for slot, step in self.instructions.items() for each in step.operands}

    def _result(
        self,
        space: TangentSpace,
        seed: Tangent | None,
        arguments: Sequence[Interval],
        shared: bool = False,
    ) -> tuple[Interval, Tangent]:
        """The values as (regions, m), and their tangent. If `shared`, it has only one centre."""
        values, tangents = self._evaluate(space, seed, arguments)
        value, regions = values[self.result], max(map(len, arguments))
        # A result that does not move has no slopes, but it may still be undefined.
        still = Tangent(
            np.zeros((1, 1, 1)), np.where(value.low <= value.high, 0.0, np.nan)[:, None]
        )
        centre, radius = tangents.get(self.result, still)
        size, columns = len(value), 1 if seed is None else seed.centre.shape[1]
        centre = np.broadcast_to(centre, (size, columns, 1 if shared else regions))
        radius = np.broadcast_to(radius, (size, radius.shape[1], regions))
        value = value.rearranged(lambda end: np.broadcast_to(end, (size, regions)).T)
        return value, Tangent(centre, radius)

    @quietly()
    def _evaluate(
        self,
        space: TangentSpace,
        seed: Tangent | None,
        arguments: Sequence[Interval],
        keep: bool = False,
    ) -> tuple[dict[int, Interval], dict[int, Tangent]]:
        given = (_checked(x.rearranged(lambda end: np.ascontiguousarray(end.T))) for x in arguments)
        values = dict(enumerate(given)) | self.constants
        tangents = {} if seed is None or 0 in self.ranges else {0: seed}
        for slot, (operation, operands, size, _) in self.instructions.items():
            if operation is None or slot in self.constants:
                continue
            inputs, moving = [values[x] for x in operands], [tangents.get(x) for x in operands]
            value = _checked(operation.value(*inputs))
            if any(tangent is not None for tangent in moving):
                tangent = operation.tangent(space, value, inputs, moving)
                tangent = tangent.unbounded_where(np.isnan(value.low))
                tangents[slot] = Tangent(*(_with_entries(part, size) for part in tangent))
                value = space.narrowed(value, tangents[slot])
            values[slot] = value
            for spent in () if keep else {x for x in operands if self._last_uses[x] == slot}:
                del values[spent]
                tangents.pop(spent, None)
        return values, tangents


def _checked(value: Interval) -> Interval:
    """Make both ends NaN where one is, so that no later operation can overlook it."""
    return defined_where(value.low <= value.high, value)


def _with_entries(part: np.ndarray, size: int) -> np.ndarray:
    return part if len(part) == size else np.broadcast_to(part, (size, *part.shape[1:]))
