"""Solve the linear part of every step around a cycle, so that the states drop out.

With each step in Lur'e form, `z = H s + E x + a` and `s' = F s + G x + b`, the states and the
arguments z of all steps are affine functions of the values x of all nonlinearities.
"""

from typing import NamedTuple, Self

import numpy as np

from ...intervals.arithmetic import Interval, above, product_above
from ...intervals.jaxprs.separation import Separation
from ...intervals.matrix_bounds import approximate_inverse, block_diagonal

# An inverse that misses by more than this belongs to a linear loop at or near resonance.
_MOST_MISS = 1e-3
# Directions that the arguments see this faintly are not worth following back.
_FAINT = 1e-8


class Affine(NamedTuple):
    """The map from x to `matrix @ x + offset`."""

    matrix: Interval
    offset: Interval

    def __call__(self, *parts: Interval) -> Interval:
        """Apply it to rows, which are given in parts."""
        return Interval.concatenate([*parts], -1) @ self.matrix.mT + self.offset


class LinearPart(NamedTuple):
    """Identities that hold on every cycle.

    The last two follow from `arguments`. They relate neighbouring steps alone, so on boxes they
    pass on what is known of one step to the next, or to the one before.

    Attributes:
        states: s from x.
        arguments: z from x.
        forwards: z from (x, z).
        backwards: x from (x, z).
    """

    states: Affine
    arguments: Affine
    forwards: Affine
    backwards: Affine

    @classmethod
    def of(cls, parts: Separation, inputs: Interval) -> Self | None:
        """None if the linear loop alone does not determine the states."""
        size, linear = parts.arguments.size, parts.linear
        offsets, matrices = linear.slopes(Interval.of(np.zeros((len(inputs), linear.size))), inputs)
        z, following, s, x = slice(-size), slice(-size, None), slice(size), slice(size, None)

        def through_state(rows: slice) -> Interval:
            return block_diagonal(matrices[:, rows, s])

        def direct(rows: slice) -> Interval:
            """The matrix on x, with the offset as its last column."""
            columns = [block_diagonal(matrices[:, rows, x]), offsets[:, rows].reshape(-1, 1)]
            return Interval.concatenate(columns, 1)

        shift = np.roll(np.eye(len(inputs) * size), size, 1)
        states = _solve(shift - through_state(following), direct(following))
        if states is None:
            return None
        arguments = through_state(z) @ states + direct(z)

        # Any matrices would give true identities. These cancel what z carries over from the last
        # step, and then solve what is left for x.
        H, F = matrices.centre[:, z, s], matrices.centre[:, following, s]
        carried = np.roll(H, -1, 0) @ F @ np.linalg.pinv(H, _FAINT)
        carry = block_diagonal(carried).roll(H.shape[1], 0)
        fresh = np.eye(len(carry)) - carry
        local = fresh @ arguments
        undo = np.linalg.pinv(local.centre[:, :-1], _FAINT)
        unexplained = np.eye(len(undo), len(undo) + 1) - undo @ local
        return cls(
            _affine(states),
            _affine(arguments),
            _affine(local, carry),
            _affine(unexplained, undo @ fresh),
        )


def _affine(on_x: Interval, *on_z: Interval) -> Affine:
    return Affine(Interval.concatenate([on_x[:, :-1], *on_z], 1), on_x[:, -1])


def _solve(matrix: Interval, right: Interval) -> Interval | None:
    """Enclose X from `X = inverse @ right + (I - inverse @ matrix) X`."""
    inverse = approximate_inverse(matrix.centre)
    miss, first = (np.eye(len(matrix)) - inverse @ matrix).magnitude, inverse @ right
    if not (miss.sum(1).max() < _MOST_MISS and np.isfinite(first.magnitude).all()):
        return None
    sizes = np.broadcast_to(2 * first.magnitude.max(0), first.shape)
    for _ in range(2):  # so that a small entry is not judged by the largest
        sizes = above(first.magnitude + product_above(miss, sizes), 1)
    return first.widened(product_above(miss, sizes))
