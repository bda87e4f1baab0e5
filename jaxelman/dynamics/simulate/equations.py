"""The equations of a tile: members that take their steps together, along a last axis of lanes."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...batching.compiling.closures import Closure
from ...batching.hardware.target import on_cpu
from ...batching.sparse import take
from ...batching.tiles import in_each_lane
from ...core.fields import member_field
from ...models.activations import Activations
from .collocation import horner, largest
from .past import COEFFICIENTS, Past, Ring

_SMALL_TILE = 128  # links times lanes, below which a loop's overhead exceeds its savings


class UserFunction(eqx.Module):
    """A history, input or activation. It returns a value for each neuron, after any batch axes.

    Attributes:
        closure: The function, as it behaved when `simulate` was called.
        is_held: Whether it is constant between the switch times.
        row: Which of the function's rows belongs to each member, if it returns a batch.
    """

    closure: Closure
    is_held: bool = eqx.field(static=True)
    row: Int[Array | np.ndarray, "*batch"] = member_field(0)

    @classmethod
    def trace(
        cls,
        name: str,
        function: Callable,
        argument: tuple[int, ...],
        size: int,
        dtype: np.dtype,
        is_held: bool = False,
    ) -> Self:
        """Trace `function` on an argument of the given shape."""

        def checked(value: Array) -> Array:
            result = jnp.asarray(function(value))
            if result.dtype.kind == "c" or result.shape[-1:] not in ((), (size,)):
                found = f"{result.dtype} values of shape {result.shape}"
                raise ValueError(f"{name} returns {found}, but real (..., {size}) were expected")
            return jnp.broadcast_to(result, (*result.shape[:-1], size)).astype(dtype)

        try:
            closure = Closure.trace(checked, jax.ShapeDtypeStruct(argument, dtype))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{name} cannot be traced; write it with jax.numpy, and jnp.where in place of if"
            ) from error
        batch = closure.result_shapes.shape[:-1]
        return cls(closure, is_held, np.arange(np.prod(batch), dtype=np.int32).reshape(batch))

    def __call__(self, arguments: Float[Array, "nodes ..."]) -> Float[Array, "nodes n _lanes"]:
        """Evaluate a tile, whose arrays end in an axis of lanes, at each of the arguments."""

        def one(argument: Array, row: Array, closure: Closure) -> Array:
            rows = closure(argument)
            return rows if rows.ndim == 1 else rows.reshape(-1, rows.shape[-1])[row]

        lanes = max(array.shape[-1] for array in jax.tree.leaves((arguments, self)))
        return jax.vmap(lambda at: in_each_lane(one, lanes, at, self.row, self.closure))(arguments)


class Links(eqx.Module):
    """The synapses of a tile, senders first. A sender's index modulo n is its neuron.

    Attributes:
        weights: Zero where there is no link.
        delays: Of shape (1, 1, lanes) if the links share one.
        present: Which delays matter: those of the links that exist.
        all_at_once: Whether to gather for all senders in one operation. Only a small tile gains.
    """

    weights: Float[Array, "senders n #lanes"]
    delays: Float[Array, "#senders #n #lanes"]
    present: Bool[Array, "#senders #n #lanes"]
    all_at_once: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        W: Float[Array, "n senders #lanes"],
        delays: Float[Array, "#n #senders #lanes"],
        allowed: Bool[Array, "n senders #lanes"] | None,
        wanted: Bool[Array, " lanes"],
        zeros_count: bool,
    ) -> Self:
        """The `allowed` links of the `wanted` lanes. Zero weights are links if `zeros_count`."""
        weights = W if allowed is None else jnp.where(allowed, W, 0)
        present = ((weights != 0) | zeros_count) & wanted & (True if allowed is None else allowed)
        if delays.shape[:2] == (1, 1):
            present = present.any((0, 1), keepdims=True)
        weights, delays, present = (jnp.swapaxes(a, 0, 1) for a in (weights, delays, present))
        all_at_once = weights[..., 0].size * len(wanted) < _SMALL_TILE and on_cpu()
        return cls(weights, delays, present, all_at_once)

    @property
    def share_a_delay(self) -> bool:
        return self.delays.shape[:2] == (1, 1)

    @property
    def ends(self) -> tuple[Int[Array, "senders #rows"], Int[Array, " rows"]]:
        """The neuron that sends along each link, and the one that receives."""
        senders, size, _ = self.weights.shape
        return jnp.arange(senders)[:, None] % size, jnp.arange(size)

    def offsets(self, times: Float[Array, " nodes"]) -> Float[Array, "#senders nodes #n #lanes"]:
        """When the signals that arrive at `times` were sent."""
        return times[:, None, None] - self.delays[:, None]

    def from_ring(
        self, ring: Ring, now: Array, offsets: Array, latest: Float[Array, "n lanes"]
    ) -> Float[Array, "nodes n lanes"]:
        """The integral of the synaptic input, if each sender holds its `latest` value from now."""

        def sent(neuron: Array, slots: Array, positions: Array, offsets: Array) -> Array:
            value = ring.read(neuron, slots, positions, self.all_at_once)
            return value + jnp.where(offsets > 0, offsets, 0) * take(latest, neuron[..., 0])

        return self.receive(sent, *ring.locate(now, offsets), offsets)

    def from_step(
        self, integral: Float[Array, "k n lanes"], width: Array, offsets: Array
    ) -> Float[Array, "nodes n lanes"]:
        """The integral of the input that is both sent and received within the current step."""

        def sent(neuron: Array, offsets: Array) -> Array:
            positions = jnp.where(offsets > 0, offsets * (2 / width) - 1, -1)
            value = horner(lambda k: take(integral[k], neuron[..., 0]), COEFFICIENTS, positions)
            return jnp.where(offsets > 0, value, 0)

        return self.receive(sent, offsets)

    def total(self, values: Float[Array, "n #lanes"]) -> Float[Array, "n #lanes"]:
        """The input that senders with constant `values` give."""
        repeated = jnp.tile(values, (len(self.weights) // len(values), 1))
        return self.weigh(repeated[:, None, None])[0]

    def row_sums(self) -> Float[Array, "n #lanes"]:
        """The sum of each receiver's weights."""
        return self.weights.sum(0)

    def column_peaks(self, divisors: Float[Array, "n #lanes"]) -> Float[Array, "n #lanes"]:
        """Each sender's largest weight, after each is divided by its receiver's divisor."""
        layers = self.weights.reshape(-1, len(divisors), *self.weights.shape[1:])
        return (layers / divisors).max((0, 2))

    def receive(self, sent: Callable[..., Array], *per_link: Array) -> Array:
        """Weigh and add up `sent(neuron, *per_link)` over the senders."""
        senders, size, _ = self.weights.shape
        neurons = (jnp.arange(senders, dtype=jnp.int32) % size).reshape(-1, 1, 1, 1)
        if self.share_a_delay or self.all_at_once:
            return self.weigh(sent(neurons, *per_link))
        return sum_over(lambda w, *link: w * sent(*link), self.weights, neurons, *per_link)

    def weigh(self, values: Float[Array, "senders nodes #n #lanes"]) -> Array:
        """Add up what each link carries, times its weight, over the senders."""
        if values.shape[2] == 1 and self.weights.shape[-1] == 1:
            weights = self.weights[..., 0]
            return jnp.einsum("ji,jml->mil", weights, values[:, :, 0], precision="highest")
        if self.all_at_once:
            terms = self.weights[:, None] * values
            return jnp.tensordot(jnp.ones(len(terms), terms.dtype), terms, 1, precision="highest")
        return sum_over(jnp.multiply, self.weights, values)


def sum_over(term: Callable[..., Array], *arrays: Array) -> Array:
    """Add up `term` over the first axis. On a CPU this is many times faster than `sum`."""
    if not on_cpu():
        return jax.vmap(term)(*arrays).sum(0)
    like = jax.eval_shape(term, *(array[0] for array in arrays))

    def add(total: Array, rows: tuple[Array, ...]) -> tuple[Array, None]:
        return total + term(*rows), None

    return jax.lax.scan(add, jnp.zeros_like(like), arrays)[0]


class TileEquations(eqx.Module):
    """All that a step reads and never changes.

    Attributes:
        built_in: The activation, if it is built in. Otherwise it is `activation`.
        initial: x and f(x) at the start of the run.
        baseline: f(x) before the ring's first step. The ring holds only the difference from it.
        forcing: The bias, with the synaptic input of the baseline.
        origin: The time before which f(x) is the baseline: zero, or never.
        shortest: The shortest delay of the tile.
        reach: For each lane, how far back the ring must go.
        magnitudes: The links, with the absolute values of their weights.
        rate: A bound on how fast each neuron responds, if f has slope 1.
        influence: For each sender, the largest magnitude of its weights.
        settled_influence: Likewise, with each weight divided by its receiver's decay.
    """

    links: Links
    decay: Float[Array, "n #lanes"]
    built_in: Activations | None = eqx.field(static=True)
    activation: UserFunction | None
    history: UserFunction | None
    inputs: UserFunction | None
    initial: tuple[Float[Array, "n lanes"], Float[Array, "n lanes"]]
    baseline: Float[Array, "n #lanes"]
    forcing: Float[Array, "n #lanes"]
    origin: Float[Array, ""]
    shortest: Float[Array, ""]
    reach: Float[Array, " lanes"]
    magnitudes: Links
    rate: Float[Array, "n #lanes"]
    influence: Float[Array, "n #lanes"]
    settled_influence: Float[Array, "n #lanes"]

    def __init__(
        self,
        links: Links,
        decay: Array,
        bias: Array,
        *,
        activation: Activations | UserFunction | None,
        history: Array | UserFunction | Past,
        inputs: UserFunction | None,
        state: Array,
        origin: Array,
        end: Array,
        keeps_all_links: bool,
    ):
        """Unless it `keeps_all_links`, the ring omits those that send the baseline until `end`."""
        self.links, self.decay, self.inputs, self.origin = links, decay, inputs, origin
        self.built_in = activation if isinstance(activation, Activations) else None
        self.activation = activation if isinstance(activation, UserFunction) else None
        self.history = history if isinstance(history, UserFunction) else None
        self.initial = state, _activate(activation, state[None])[0]
        if isinstance(history, Past):
            self.baseline = history.baseline
        elif isinstance(history, UserFunction):
            self.baseline = self.initial[1]
        else:
            self.baseline = _activate(activation, history[None])[0]
        self.forcing = bias + links.total(self.baseline)

        links, decay = jax.lax.stop_gradient((links, decay))
        self.shortest = jnp.where(links.present, links.delays, jnp.inf).min()
        reads_ring = links.present & (keeps_all_links | (links.delays < end - origin))
        self.reach = jnp.where(reads_ring, links.delays, 0).max((0, 1))
        weights = abs(links.weights)
        self.magnitudes = eqx.tree_at(lambda links: links.weights, links, weights)
        self.rate = abs(decay) + self.magnitudes.row_sums() + 1 / (1 + end)
        self.influence = self.magnitudes.column_peaks(jnp.ones_like(decay[:, :1]))
        least_decay = jnp.finfo(decay.dtype).eps
        self.settled_influence = self.magnitudes.column_peaks(jnp.maximum(decay, least_decay))

    @property
    def inputs_may_pulse(self) -> bool:
        """Whether they can change at times that were not stated."""
        return self.inputs is not None and not self.inputs.is_held

    def activate(self, x: Float[Array, "nodes n lanes"]) -> Float[Array, "nodes n lanes"]:
        """f(x) at each node."""
        return _activate(self.built_in or self.activation, x)

    def widened_scale(
        self, scale: Float[Array, "n lanes"], x: Array, f: Array, inputs: Array | None
    ) -> Float[Array, "n lanes"]:
        """Each neuron's scale after a step: how far it has moved, or its drive could move it.

        Counting its senders keeps a neuron whose inputs cancel from being judged on their noise.
        """
        (x0, f0), x, f, inputs = jax.lax.stop_gradient((self.initial, x, f, inputs))
        scale = jnp.maximum(scale, jnp.maximum(abs(x[-1] - x0), abs(f[-1] - f0)))
        if inputs is not None:
            scale = jnp.maximum(scale, largest(inputs) / self.rate)
        return jnp.fmax(scale, self.magnitudes.total(scale) / self.rate)


def _activate(activation: Activations | UserFunction | None, x: Array) -> Array:
    assert activation is not None
    return activation(x, axis=1) if isinstance(activation, Activations) else activation(x)
