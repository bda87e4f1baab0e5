"""The equations of a tile: members that take their steps together, along a last axis of lanes."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...models.activations import Activations
from ...models.delayed import AbstractDelayedNetwork
from .collocation import horner
from .functions import Function
from .past import COEFFICIENTS, Ring, take

_SMALL_TILE = 128  # links times lanes, below which a loop's overhead exceeds its savings


class Links(eqx.Module):
    """The synapses of a tile, senders first. A sender's index modulo n is its neuron.

    Attributes:
        weights: Zero where there is no link.
        delays: Of shape (1, 1, lanes) if the links share one.
        counts: Which delays matter: those of the links that exist.
        all_at_once: Whether to gather for all senders in one operation. That is slower than a loop,
            but much faster to differentiate in reverse.
    """

    weights: Float[Array, "senders n #lanes"]
    delays: Float[Array, "#senders #n #lanes"]
    counts: Bool[Array, "#senders #n #lanes"]
    all_at_once: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, network: AbstractDelayedNetwork, active: Array, zeros_count: bool, all_at_once: bool
    ) -> Self:
        """Read a network whose arrays end in an axis of lanes.

        Args:
            network: The network.
            active: The lanes to be solved.
            zeros_count: Whether zero weights are links too, as they are for their own derivative.
            all_at_once: See the class.
        """
        allowed = network.allowed
        allowed = True if allowed is None else allowed.reshape(*network.W.shape[:2], -1)
        weights = jnp.where(allowed, network.W, 0)
        counts = ((weights != 0) | zeros_count) & active & allowed
        if network.delays.shape[:2] == (1, 1):
            counts = counts.any((0, 1), keepdims=True)
        weights, delays, counts = (jnp.swapaxes(a, 0, 1) for a in (weights, network.delays, counts))
        all_at_once |= weights[..., 0].size * len(active) < _SMALL_TILE
        return cls(weights, delays, counts, all_at_once)

    @property
    def share_a_delay(self) -> bool:
        return self.delays.shape[:2] == (1, 1)

    def offsets(self, times: Float[Array, " nodes"]) -> Float[Array, "#senders nodes #n #lanes"]:
        """When the signals that arrive at `times` were sent."""
        return times[:, None, None] - self.delays[:, None]

    def from_ring(
        self, ring: Ring, now: Array, offsets: Array, present: Float[Array, "n lanes"]
    ) -> Float[Array, "nodes n lanes"]:
        """The integral of the synaptic input, if each sender holds its `present` value from now."""

        def sent(neuron: Array, slots: Array, positions: Array, offsets: Array) -> Array:
            value = ring.read(neuron, slots, positions, self.all_at_once)
            return value + jnp.where(offsets > 0, offsets, 0) * take(present, neuron[..., 0])

        return self._receive(sent, *ring.locate(now, offsets), offsets)

    def from_step(
        self, integral: Float[Array, "k n lanes"], width: Array, offsets: Array
    ) -> Float[Array, "nodes n lanes"]:
        """The integral of the input that is both sent and received within the current step."""

        def sent(neuron: Array, offsets: Array) -> Array:
            positions = jnp.where(offsets > 0, offsets * (2 / width) - 1, -1)
            value = horner(lambda k: take(integral[k], neuron[..., 0]), COEFFICIENTS, positions)
            return jnp.where(offsets > 0, value, 0)

        return self._receive(sent, offsets)

    def total(self, values: Float[Array, "n #lanes"]) -> Float[Array, "n #lanes"]:
        """The input that senders with constant `values` give."""
        repeated = jnp.tile(values, (len(self.weights) // len(values), 1))
        return self._weigh(repeated[:, None, None])[0]

    def _receive(self, sent: Callable[..., Array], *per_link: Array) -> Array:
        """Weigh and add up `sent(neuron, *per_link)` over the senders."""
        senders, size, _ = self.weights.shape
        neurons = (jnp.arange(senders, dtype=jnp.int32) % size).reshape(-1, 1, 1, 1)
        if self.share_a_delay or self.all_at_once:
            return self._weigh(sent(neurons, *per_link))
        return _sum_over(lambda w, *link: w * sent(*link), self.weights, neurons, *per_link)

    def _weigh(self, values: Float[Array, "senders nodes #n #lanes"]) -> Array:
        if values.shape[2] == 1 and self.weights.shape[-1] == 1:
            weights = self.weights[..., 0]
            return jnp.einsum("ji,jml->mil", weights, values[:, :, 0], precision="highest")
        if self.all_at_once:
            terms = self.weights[:, None] * values
            return jnp.tensordot(jnp.ones(len(terms), terms.dtype), terms, 1, precision="highest")
        return _sum_over(jnp.multiply, self.weights, values)


def _sum_over(term: Callable[..., Array], *arrays: Array) -> Array:
    """Add up `term` over the first axis. On a CPU this is many times faster than `sum`."""
    like = jax.eval_shape(term, *(array[0] for array in arrays))

    def add(total: Array, rows: tuple[Array, ...]) -> tuple[Array, None]:
        return total + term(*rows), None

    return jax.lax.scan(add, jnp.zeros_like(like), arrays)[0]


class System(eqx.Module):
    """All that a step reads and never changes.

    Attributes:
        baseline: f(x) before the ring's first step. The ring holds only the difference from it.
        forcing: The bias, with the synaptic input of the baseline.
        origin: The time before which f(x) is the baseline: zero, or never.
        shortest: The shortest delay of the tile.
        reach: For each lane, how far back the ring must go.
        influence: For each sender, the largest magnitude of its weights.
        settled_influence: Likewise, with each weight divided by its receiver's decay.
    """

    links: Links
    decay: Float[Array, "n #lanes"]
    activation: Activations | Function
    history: Function | None
    inputs: Function | None
    baseline: Float[Array, "n #lanes"]
    forcing: Float[Array, "n #lanes"]
    origin: Float[Array, ""]
    shortest: Float[Array, ""]
    reach: Float[Array, " lanes"]
    influence: Float[Array, "n #lanes"]
    settled_influence: Float[Array, "n #lanes"]

    def __init__(
        self,
        network: AbstractDelayedNetwork,
        links: Links,
        activation: Activations | Function,
        history: Function | None,
        inputs: Function | None,
        baseline: Array,
        origin: Array,
        horizon: Array | float,
    ):
        """Links whose delay is `horizon` or more never read the ring."""
        self.links, self.decay, self.activation = links, network.decay, activation
        self.history, self.inputs, self.baseline, self.origin = history, inputs, baseline, origin
        self.forcing = network.bias + links.total(baseline)
        weights, delays, decay = jax.lax.stop_gradient((links.weights, links.delays, self.decay))
        self.shortest = jnp.where(links.counts, delays, jnp.inf).min()
        self.reach = jnp.where(links.counts & (delays < horizon), delays, 0).max((0, 1))
        layers = abs(weights).reshape(-1, len(decay), *weights.shape[1:])
        self.influence = layers.max((0, 2))
        settled = layers / jnp.maximum(decay, jnp.finfo(decay.dtype).eps)
        self.settled_influence = settled.max((0, 2))


def fire(activation: Activations | Function, x: Float[Array, "nodes n lanes"]) -> Array:
    """f(x) at each node."""
    return activation(x, axis=1) if isinstance(activation, Activations) else activation(x)
