"""The history buffer: a ring of the latest steps, which holds the running integral of f(x).

A receiver reads differences of that integral, not values of f. A jump or a kink that falls
between two of its nodes therefore counts in full, and so does the derivative in the delay. The
running total is a compensated sum (Kahan, 1965).
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...batching.hardware.target import on_cpu
from ...batching.sparse import take
from ...core.fields import member_field
from .collocation import DEGREE, TO_INTEGRAL, horner, mix

COEFFICIENTS = DEGREE + 2
ROWS = COEFFICIENTS + 1
# From values at the nodes to a step's rows, and to one more: the integral over the whole step.
_TO_ROWS = np.vstack([TO_INTEGRAL, np.zeros(DEGREE + 1), TO_INTEGRAL.sum(0)])


class Past(eqx.Module):
    """The end of a run that can be continued. Its fields are the solver's own.

    The steps of its ring are in order, oldest first. In a `Run` the batch axes come first, and in a
    tile the lanes come last. See `Ring` and `TileEquations` for one member's shapes.
    """

    time: Float[Array, "..."] = member_field(0)
    state: Float[Array, "..."] = member_field(1)
    starts: Float[Array, "..."] = member_field(1)
    widths: Float[Array, "..."] = member_field(1)
    count: Int[Array, "..."] = member_field(0)
    has_constant_history: Bool[Array, "..."] = member_field(0)
    pieces: Float[Array, "..."] = member_field(3)
    total: Float[Array, "..."] = member_field(2)
    baseline: Float[Array, "..."] = member_field(1)
    code: Int[Array, "..."] = member_field(0)

    @property
    def capacity(self) -> int:
        return self.starts.shape[-1]

    def __repr__(self) -> str:
        return f"Past(capacity={self.capacity})"


class Ring(eqx.Module):
    """The latest steps of a tile. Step k lies in slot k modulo the capacity, a power of two.

    Attributes:
        starts: When each step starts.
        widths: How long it is.
        pieces: For each step and neuron, the integral of f(x) - baseline as a polynomial, and then
            the large part of its constant term. Keeping that apart saves the digits of a long run.
        total: The integral up to the end of the last step, as a large and a small part.
        count: How many steps have been written.
        depth: The age of the oldest step that is still needed. The latest has age 0.
    """

    starts: Float[Array, " capacity"]
    widths: Float[Array, " capacity"]
    pieces: Float[Array, "capacity n rows lanes"]
    total: Float[Array, "2 n lanes"]
    count: Int[Array, ""]
    depth: Int[Array, ""]

    @classmethod
    def empty(cls, capacity: int, start: Array, state: Float[Array, "n lanes"]) -> Self:
        size, lanes = state.shape
        return cls(
            jnp.full(capacity, start),
            jnp.ones(capacity, state.dtype),
            jnp.zeros((capacity, size, ROWS, lanes), state.dtype),
            jnp.zeros((2, size, lanes), state.dtype),
            jnp.int32(0),
            jnp.int32(0),
        )

    @classmethod
    def restore(cls, capacity: int, past: Past, lanes: int) -> Self:
        """The ring of a past whose arrays end in an axis of lanes, which share their steps."""

        def widen(array: Array) -> Array:
            return jnp.broadcast_to(array, (*array.shape[:-1], lanes))

        def pad(array: Array) -> Array:
            return jnp.pad(array, [(0, capacity - len(array))] + [(0, 0)] * (array.ndim - 1))

        starts, widths = pad(past.starts[:, 0]), pad(past.widths[:, 0])
        pieces, count = widen(pad(past.pieces)), past.count[0]
        return cls(starts, widths, pieces, widen(past.total), count, jnp.maximum(count - 1, 0))

    def in_order(self) -> Self:
        """The same steps, with the oldest in slot 0."""
        capacity = len(self.starts)
        kept = jnp.minimum(self.count, capacity)
        slots = self.slot(kept - 1 - jnp.arange(capacity, dtype=jnp.int32))
        starts, widths, pieces = (take(a, slots) for a in (self.starts, self.widths, self.pieces))
        return type(self)(starts, widths, pieces, self.total, kept, self.depth)

    def append(self, start: Array, width: Array, values: Float[Array, "nodes n lanes"]) -> Self:
        """Add a step, given f(x) - baseline at its nodes."""
        large, small = self.total
        rows = width * mix(_TO_ROWS, values)
        row = jnp.arange(ROWS)[:, None, None]
        piece = rows[:-1] + jnp.where(row == 0, small, jnp.where(row == ROWS - 1, large, 0))
        piece = piece.swapaxes(0, 1)
        gain = small + rows[-1]
        grown = large + gain
        slot = self.count & (len(self.starts) - 1)
        starts, widths, pieces = (
            jax.lax.dynamic_update_index_in_dim(array, new, slot, 0, allow_negative_indices=False)
            for array, new in ((self.starts, start), (self.widths, width), (self.pieces, piece))
        )
        total = jnp.where(row[:2] == 0, grown, gain - (grown - large))
        depth = jnp.minimum(self.depth + (self.count > 0), len(self.starts) - 1)
        return type(self)(starts, widths, pieces, total, self.count + 1, depth)

    def forget(self, now: Array, reach: Array) -> Self:
        """Give up the steps that ended more than `reach` before `now`."""
        if not on_cpu():
            return eqx.tree_at(lambda ring: ring.depth, self, self._age(now, -reach))
        depth = jax.lax.while_loop(
            lambda depth: (depth > 0) & (self.start(depth - 1) - now <= -reach),
            lambda depth: depth - 1,
            self.depth,
        )
        return eqx.tree_at(lambda ring: ring.depth, self, depth)

    def slot(self, age: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return (jnp.maximum(self.count - 1, 0) - age) & (len(self.starts) - 1)

    def start(self, age: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        return take(self.starts, self.slot(age))

    def locate(
        self, now: Array, offsets: Float[Array, "*shape"]
    ) -> tuple[Int[Array, "*shape"], Float[Array, "*shape"]]:
        """The slots of the times `now + offsets`, and their positions within those steps.

        Times after `now` read as `now`. Those that were forgotten read as the earliest one left.
        """
        earliest = self.start(self.depth) - now
        # Not `clip`, which halves the derivative at its limits.
        offsets = jnp.where(offsets > 0, 0, jnp.where(offsets < earliest, earliest, offsets))
        slots = self.slot(self._age(now, offsets))
        elapsed = offsets - (take(self.starts, slots) - now)
        return slots, elapsed * (2 / take(self.widths, slots)) - 1

    def read(
        self, neuron: Array, slots: Array, positions: Array, whole_rows: bool
    ) -> Float[Array, "*shape lanes"]:
        """The integrals of `neuron` at located times, whose last axis is for lanes, or has size 1.

        They are measured from near the present, so only their differences have a meaning.
        """
        _, size, _, lanes = self.pieces.shape
        piece = slots * size + neuron
        shared = piece.shape[-1] == 1
        whole = take(self.pieces.reshape(-1, ROWS, lanes), piece[..., 0]) if whole_rows else None

        def row(index: int) -> Array:
            if not shared:
                lane = jnp.arange(lanes, dtype=piece.dtype)
                return take(self.pieces.ravel(), (piece * ROWS + index) * lanes + lane)
            if whole is not None:
                return whole[..., index, :]
            return take(self.pieces.reshape(-1, lanes), piece[..., 0] * ROWS + index)

        present = take(self.total[0], neuron[..., 0])
        return (row(COEFFICIENTS) - present) + horner(row, COEFFICIENTS, positions)

    def _age(self, now: Array, offsets: Array) -> Array:
        """The age of the step that holds each time, by bisection."""

        def refine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            stride, age = carry
            older = age + stride
            is_older = (older <= self.depth) & (self.start(older - 1) - now > offsets)
            return stride >> 1, jnp.where(is_older, older, age)

        ages = jnp.zeros(offsets.shape, jnp.int32)
        if not on_cpu():  # all the halvings that any depth could need, which then fuse
            carry = jnp.int32(len(self.starts) // 2), ages
            for _ in range(len(self.starts).bit_length() - 1):
                carry = refine(carry)
            return carry[1]
        # The largest power of two within the depth.
        stride = jnp.int32(1) << (31 - jax.lax.clz(jnp.maximum(self.depth, 1)))
        return jax.lax.while_loop(lambda carry: carry[0] > 0, refine, (stride, ages))[1]
