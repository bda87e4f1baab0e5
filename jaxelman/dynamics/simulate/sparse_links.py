"""The synapses of a tile whose weights are sparse. `batching/sparse.py` has their layout.

Where dense links have an axis of senders and one of receivers, these have the places in a stored
row and the stored rows. All lanes of a tile have the same links.
"""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...batching.sparse import all_rows, folded, take
from ...core.fields import member_field
from .equations import Links, sum_over


class LinkPattern(eqx.Module):
    """The sending neuron at each place of the stored rows, and the receiver of each extra row."""

    senders: Int[Array, "..."] = member_field(2)
    extra_rows: Int[Array, "..."] = member_field(1)


class SparseLinks(Links):
    """`Links` that cost time and memory in proportion to their number."""

    senders: Int[Array, "places rows"]
    extra_rows: Int[Array, " extra"]

    @classmethod
    def on(cls, pattern: LinkPattern, links: Links) -> Self:
        """The links that `Links.of` made of the stored rows."""
        senders, extra_rows = pattern.senders[..., 0], pattern.extra_rows[..., 0]
        return cls(links.weights, links.delays, links.present, False, senders, extra_rows)

    @property
    def size(self) -> int:
        return self.weights.shape[1] - len(self.extra_rows)

    @property
    def receivers(self) -> Int[Array, " rows"]:
        return all_rows(self.extra_rows, self.size)

    @property
    def ends(self) -> tuple[Int[Array, "senders #rows"], Int[Array, " rows"]]:
        return self.senders, self.receivers

    def total(self, values: Float[Array, "n #lanes"]) -> Float[Array, "n #lanes"]:
        return self._product(values[:, None])[:, 0]

    def row_sums(self) -> Float[Array, "n #lanes"]:
        return folded(self.weights.sum(0), self.extra_rows)

    def column_peaks(self, divisors: Float[Array, "n #lanes"]) -> Float[Array, "n #lanes"]:
        shares = self.weights / take(divisors, self.receivers)
        return jnp.zeros_like(shares[0, : self.size]).at[self.senders].max(shares)

    def receive(self, sent: Callable[..., Array], *per_link: Array) -> Array:
        if self.share_a_delay:
            neurons = jnp.arange(self.size, dtype=jnp.int32).reshape(-1, 1, 1, 1)
            return self._product(sent(neurons, *per_link)[:, :, 0]).swapaxes(0, 1)
        neurons = self.senders[:, None, :, None]
        sums = sum_over(lambda w, *link: w * sent(*link), self.weights, neurons, *per_link)
        return folded(sums.swapaxes(0, 1), self.extra_rows).swapaxes(0, 1)

    def _product(self, values: Float[Array, "n nodes #lanes"]) -> Float[Array, "n nodes #lanes"]:
        sums = sum_over(lambda w, j: w[:, None] * take(values, j), self.weights, self.senders)
        return folded(sums, self.extra_rows)
