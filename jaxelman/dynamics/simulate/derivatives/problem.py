"""What forward and reverse mode both need to know of a tile."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ....core.results import Reason
from ..arguments import RunArguments
from ..tile import RunMode, RunTile


class TileProblem(NamedTuple):
    """A tile's run, as a function of the arguments that have a tangent.

    Attributes:
        mode: The static choices.
        moved: Those arguments.
        still: The others.
        moving: Which arguments the steps must be small enough for.
        may_grow: Whether a larger ring will be tried.
    """

    mode: RunMode
    moved: RunArguments
    still: RunArguments
    moving: RunArguments
    may_grow: bool

    def tile(self, moved: RunArguments, with_copies: bool = True) -> RunTile:
        return RunTile(self.mode, eqx.combine(moved, self.still), self.moving, with_copies)

    def crowded(self, code: Int[Array, " doubled"]) -> Bool[Array, " lanes"]:
        """The members that get a larger ring, as they or their perturbed copies need one."""
        return (code == Reason.capacity_exceeded).reshape(2, -1).any(0) & self.may_grow

    def counted(
        self, vector: Float[Array, "*shape lanes"], code: Int[Array, " doubled"]
    ) -> Float[Array, "*shape lanes"]:
        """A tangent or cotangent of an output, with zeros for the members that this pass omits.

        Should a member fail only now, its derivative must not pass for zero.
        """
        wanted = self.still.wanted
        vector = jnp.where(code[: len(wanted)] == Reason.success, vector, jnp.nan)
        return jnp.where(wanted & ~self.crowded(code), vector, 0)
