"""When a cycle counts as closed. Each entry of the state is judged on its own scale.

An entry's scale is its own size, or what reaches it from the other entries, `|J| |s|`, if that is
more: their rounding leaves it no more exact than that. This is the componentwise backward error of
Oettli and Prager (1964), with `|J| |s|` estimated by products with vectors of mixed signs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..batching.linalg import peak
from .system import Lanes, State

# Entries within this factor of the largest share its tolerance, as an estimated scale can be small
# by chance. So a network whose entries are alike needs no more steps than under one tolerance.
_ALIKE = 8
# After the first product, a scale is raised only if it is too small by this factor. That carries
# rounding along a chain of entries, but does not let an unstable loop inflate its own scales.
_FAR_TOO_SMALL = 32
# In a larger state some entry is likely to be unlucky with the first product's signs.
_FEW_ENTRIES = 4
GOLDEN_ANGLE = 2.399963  # its multiples give a pattern that no structure of a network shares


class Tolerance(NamedTuple):
    """A residual may be `atol + rtol * scale` in each entry."""

    rtol: float
    atol: float

    def at(self, size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The residual allowed on the scale `size`."""
        return self.atol + self.rtol * size

    def emphasis(self, scales: State, size: Lanes) -> State:
        """The weight of each entry in the maximum norm. It is 1, or more for a small entry.

        A residual is small enough if `peak(emphasis * residual) <= at(size)`, where `size` is the
        state's largest entry. The `scales` come from `entry_scales`.
        """
        own = self.at(jnp.minimum(_ALIKE * scales, size))
        most = jnp.finfo(scales.dtype).eps ** -2  # for an entry of 0, if `atol` is 0 too
        return jnp.where(own < self.at(size), jnp.minimum(self.at(size) / own, most), 1)


def entry_scales(push: Callable[[State], State], sizes: State) -> State:
    """The scale of each entry, given their sizes and a step's Jacobian as the product `push`."""
    n = len(sizes)
    places = np.arange(1, n + 1, dtype=sizes.dtype)[:, None]

    def unfinished(carry: tuple) -> Array:
        count, _, raised = carry
        return (count < 1 + (n > _FEW_ENTRIES)) | (raised & (count < n))

    def spread(carry: tuple) -> tuple:
        count, scales, _ = carry
        angles = GOLDEN_ANGLE * places * (places + count.astype(sizes.dtype))
        reached = abs(push(jnp.where(jnp.sin(angles) < 0, -scales, scales)))
        reached = jnp.minimum(reached, largest)
        far = reached > _FAR_TOO_SMALL * scales
        is_raised = far | ((count == 0) & (reached > scales))
        return count + 1, jnp.where(is_raised, reached, scales), far.any()

    largest = peak(sizes)
    return jax.lax.while_loop(unfinished, spread, (jnp.int32(0), sizes, jnp.bool(False)))[1]


def as_units(scales: State) -> State:
    """Positive units for the entries of a tangent. An entry with no scale takes the least one."""
    known = scales > jnp.finfo(scales.dtype).eps ** 2 * peak(scales)
    least = jnp.where(known, scales, jnp.inf).min(0)
    units = jnp.where(known, scales, least)
    return jnp.where(jnp.isfinite(units), units, 1)
