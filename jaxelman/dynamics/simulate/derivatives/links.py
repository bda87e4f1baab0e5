"""The transposed synapses: from a step's moments to the cotangents of senders, weights and delays.

A piece is the integral of what a neuron sends in a step, as coefficients c_k of p^1 to p^POWERS.
The step adds Σ W_ij c_kj m_ikj to the linearised loss, where m are the moments of `future.py`. A
longer delay postpones each change df_j, so its cotangent is -W_ij ∫ a_i(t + delay_ij) df_j(t).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ....batching.sparse import take
from ....core.fields import replace
from ..collocation import mix
from ..equations import TileEquations
from ..sparse_links import SparseLinks
from .future import POWERS

_TO_SLOPE = np.diag(np.arange(2.0, POWERS + 1), 1)  # from a piece to its derivative in p


class LinkArrays(NamedTuple):
    """The weights and the delays if they move, or their cotangents."""

    weights: Float[Array, "n senders #lanes"] | None
    delays: Float[Array, "#n #senders lanes"] | None


class TransposedLinks:
    """A tile's links, receivers first. One beyond the ring's reach sends only the baseline."""

    def __init__(self, equations: TileEquations):
        links, reach = equations.links, equations.reach.max()
        self.weights = jnp.where(links.delays <= reach, links.weights, 0).swapaxes(0, 1)
        self.delays = jnp.where(links.delays <= reach, links.delays, reach).swapaxes(0, 1)
        self.links, self.lanes = replace(links, weights=self.weights), len(equations.reach)
        self.receivers = jnp.arange(len(equations.decay), dtype=np.int32)

    def arrays(self, weights_move: bool, delays_move: bool) -> LinkArrays:
        """Each lane gets its own, as a sum over the lanes is slow outside a matrix product."""
        weights, delays = (
            jnp.broadcast_to(array, (*array.shape[:-1], self.lanes))
            for array in (self.weights, self.delays)
        )
        if self.links.share_a_delay:
            weights = self.weights
        return LinkArrays(weights if weights_move else None, delays if delays_move else None)

    def to_senders(self, values: Float[Array, "n k #senders lanes"]) -> Float[Array, "k n lanes"]:
        """Weigh a value on each link, and add up over the links that leave each neuron."""
        size, rows, _, lanes = values.shape
        layers = self.links.weigh(values).reshape(rows, -1, size, lanes)
        return jnp.asarray(sum(layers.swapaxes(0, 1)))

    def with_step(self, sums: LinkArrays, moments: Array, piece: Array, width: Array) -> LinkArrays:
        """Add a step's share to the cotangents."""
        if sums.weights is not None:
            share = self._on_links(moments, piece, sums.weights.shape[-1])
            sums = sums._replace(weights=sums.weights + share)
        return self.with_changes(sums, moments, mix(_TO_SLOPE, piece) * (2 / width))

    def with_changes(
        self,
        sums: LinkArrays,
        cotangents: Float[Array, "rows k #senders lanes"],
        changes: Float[Array, "k n lanes"],
    ) -> LinkArrays:
        """Add the share of some changes in what is sent, given the cotangents that they meet."""
        if sums.delays is None:
            return sums
        if self.links.share_a_delay:
            share = (self.to_senders(cotangents) * changes).sum((0, 1))
        else:
            share = self.weights * self._on_links(cotangents, changes, self.lanes)
        return sums._replace(delays=sums.delays - share)

    def _on_links(self, values: Array, of_neurons: Array, lanes: int) -> Array:
        """Σ_k values[i, k, j] of_neurons[k, j] for each link, in each lane or over all."""
        size, senders, _ = self.weights.shape
        rows = jnp.tile(of_neurons, (1, senders // size, 1))
        if lanes < self.lanes:
            return jnp.einsum("ikl,kjl->ij", values[:, :, 0], rows, precision="highest")[..., None]
        return jnp.asarray(sum(values[:, k] * row for k, row in enumerate(rows)))


class TransposedSparseLinks(TransposedLinks):
    """Moments are by stored row if links have delays of their own, and otherwise by neuron."""

    def __init__(self, equations: TileEquations, links: SparseLinks):
        super().__init__(equations)
        self.sparse, self.senders = links, links.senders.T
        if not links.share_a_delay:
            self.receivers = links.receivers

    def to_senders(self, values: Float[Array, "_ k #senders lanes"]) -> Float[Array, "k n lanes"]:
        terms = (self.weights[:, None] * self._by_stored_row(values)).swapaxes(1, 2)
        sums = jnp.zeros((self.sparse.size, *terms.shape[2:]), terms.dtype).at[self.senders]
        return sums.add(terms, mode="promise_in_bounds", wrap_negative_indices=False).swapaxes(0, 1)

    def _on_links(self, values: Array, of_neurons: Array, lanes: int) -> Array:
        values = self._by_stored_row(values)
        terms = (values[:, k] * take(row, self.senders) for k, row in enumerate(of_neurons))
        total = jnp.asarray(sum(terms))
        return total.sum(-1, keepdims=True) if lanes < self.lanes else total

    def _by_stored_row(self, values: Array) -> Array:
        return take(values, self.sparse.receivers) if self.sparse.share_a_delay else values


def transposed_links(equations: TileEquations) -> TransposedLinks:
    if isinstance(equations.links, SparseLinks):
        return TransposedSparseLinks(equations, equations.links)
    return TransposedLinks(equations)
