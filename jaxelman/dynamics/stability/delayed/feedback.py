"""The links of a delayed network that lie on a feedback loop.

The others make the linearised equations block triangular, and so change no exponent. But a long
delay among them would keep old and large values in a tangent, whose rounding hides its decay.

The loops are the strongly connected components. Neurons of one component have the same ancestors
and descendants, so a link is cut if the greatest label among either differs at its two ends. This
is repeated until none is cut. With scattered labels that takes a few rounds.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ...simulate.equations import Links

Ends = Int[Array, "senders rows"]


def feedback_links(links: Links, size: int) -> Links:
    """The same links of one member, with zero weights for those on no loop."""
    senders, receivers = jnp.broadcast_arrays(*links.ends)
    labels = jnp.asarray(np.random.default_rng(0).permutation(size), jnp.int32)

    def cut(kept: Bool[Array, "senders rows"]) -> Bool[Array, "senders rows"]:
        def agree(source: Ends, target: Ends) -> Bool[Array, "senders rows"]:
            greatest = _until_unchanged(
                lambda known: known.at[target].max(jnp.where(kept, known[source], 0)), labels
            )
            return greatest[source] == greatest[target]

        return kept & agree(senders, receivers) & agree(receivers, senders)

    kept = _until_unchanged(cut, links.weights[..., 0] != 0)[..., None]
    present = kept.any(keepdims=True) if links.share_a_delay else kept
    changed = jnp.where(kept, links.weights, 0), links.present & present
    return eqx.tree_at(lambda links: (links.weights, links.present), links, changed)


def _until_unchanged(function: Callable[[Array], Array], start: Array) -> Array:
    def again(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        following = function(carry[0])
        return following, (following != carry[0]).any()

    return jax.lax.while_loop(lambda carry: carry[1], again, (start, jnp.bool(True)))[0]
