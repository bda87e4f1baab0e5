"""Continuous-time networks with a delay on each synapse.

They are Hopfield networks (1984) with transmission delays, as in Marcus and Westervelt (1989).
"""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..batching.sparse import SparseMatrix, as_sparse, dense, from_links, is_sparse
from ..core.checks import Numbers, as_array, as_count, as_key, float_dtype, is_concrete, require
from ..core.fields import member_field
from .activations import Activations, ActivationsLike, as_activations
from .base import AbstractModel, Parameter, Shapes, Structure, assemble, blank_matrix, initialise
from .layer import per_neuron
from .offers import built_in, require_built_in
from .weights import Weights, WeightsLike, as_square, blank_weights

# `from_synapses` gives up to this many neurons plain arrays, which are simpler to work with.
_MOST_DENSE = 64
_DENSE_USES = "equilibria, characteristic_roots, certify or any other use of `synapses`"


class Synapses(NamedTuple):
    """The links of a network, in K layers. K is the most links that any one pair has.

    Entry `[k, i, j]` belongs to a link from neuron j to neuron i. Where the weight is zero there is
    no link, and the delay means nothing.
    """

    weights: Float[Array, "*#batch K n n"]
    delays: Float[Array, "*#batch K n n"]


class AbstractDelayedNetwork(AbstractModel):
    """What `DelayedNetwork` and `MAM` share. Read the links through `synapses`.

        x_i' = -decay_i x_i + sum_j W[i, j] f_j(x_j(t - delays[i, j])) + bias_i + input_i(t)

    Attributes:
        W: The weights. Rows receive and columns send. It is square unless a pair has several links,
            in which case K square layers stand side by side. It may be a `SparseMatrix`.
        delays: Shaped like W, or like the `values` of a sparse W, or (1, 1) if all links share
            one delay.
        decay: Each neuron's rate of decay.
        bias: Each neuron's constant input.
        activation: Each neuron's f.
    """

    W: Weights = member_field(2)
    delays: Float[Array, "*#batch _ _"] = member_field(2, "delays")
    decay: Float[Array, "*#batch n"] = member_field(1)
    bias: Float[Array, "*#batch n"] = member_field(1)
    activation: Activations = eqx.field(static=True, kw_only=True)

    @property
    def size(self) -> int:
        """The number of neurons."""
        return len(self.activation.choice)

    @property
    def _holds_user_code(self) -> bool:
        return not self.activation.is_built_in

    def file_structure(self) -> Structure:
        return {"activation": self.activation}

    def summary(self) -> str:
        return f"{type(self).__name__}: {self.size} neuron{'s' * (self.size > 1)}"

    def scalable_parameters(self) -> dict[str, Parameter]:
        return {
            "gain": Parameter(lambda net: [net.W]),
            "delays": Parameter(lambda net: [net.delays], low=0),
            "decay": Parameter(lambda net: [net.decay], low=0),
        }

    @property
    def allowed(self) -> Bool[Array | np.ndarray, "*#batch n Kn"] | None:
        """The entries of a dense W that count, or None if all do."""
        return None

    @property
    def effective_weights(self) -> Weights:
        """W, with zeros wherever the model allows no link, whatever training has put there."""
        allowed = self.allowed
        if isinstance(self.W, SparseMatrix) or allowed is None:
            return self.W
        return jnp.where(allowed, self.W, 0)

    @property
    def longest_delay(self) -> Float[Array, "*#batch"]:
        """The longest delay of the links whose weights are not zero."""
        W = self.effective_weights
        weights = jnp.where(W.is_link, W.values, 0) if isinstance(W, SparseMatrix) else W
        return jnp.where(weights != 0, self.delays, 0).max((-2, -1))

    def strongest_input(self, sizes: Float[Array, " n"]) -> Float[Array, " n"]:
        """The most that each neuron of one network receives, if they send values of these sizes."""
        W = self.effective_weights
        return abs(W) @ jnp.tile(sizes, W.shape[-1] // self.size)

    @property
    def synapses(self) -> Synapses:
        """The effective weights and their delays, each as K dense layers of shape (n, n)."""
        weights, delays = self.effective_weights, self.delays
        if isinstance(weights, SparseMatrix) and delays.shape[-2:] != (1, 1):
            delays = dense(_DENSE_USES, weights.with_values(delays))
        weights = dense(_DENSE_USES, weights)
        delays = jnp.broadcast_to(delays, delays.shape[:-2] + weights.shape[-2:])

        def layers(wide: Array) -> Array:
            return wide.reshape(*wide.shape[:-1], -1, self.size).swapaxes(-2, -3)

        return Synapses(layers(weights), layers(delays))

    @classmethod
    def _from_fields(
        cls,
        W: Weights,
        delays: Array,
        decay: Numbers,
        bias: Numbers,
        activation: ActivationsLike,
        **others: Any,
    ) -> Self:
        """Check all but W and the delays, and build. `__init__` draws random weights."""
        fields = _neuron_fields(decay, bias, activation, W.shape[-2], W.dtype)
        return assemble(cls, W=W, delays=delays, **fields, **others)


@built_in()
class DelayedNetwork(AbstractDelayedNetwork):
    """A network with any links, self-links included, and a delay on each.

        x_i' = -decay_i x_i + sum_j W[i, j] f_j(x_j(t - delays[i, j])) + bias_i + input_i(t)

    The constructor draws random weights. `from_weights` and `from_synapses` take given ones.

    Args:
        size: The number of neurons n.
        delays: One delay for all links, or an (n, n) matrix. Zero is allowed.
        decay: A rate of zero or more, for all neurons or for each.
        bias: A constant input, for all neurons or for each.
        activation: f, as a name, an elementwise function, or a list with one for each neuron.
        key: A JAX random key.

    Example:
        ```python
        net = je.DelayedNetwork(3, delays=2.0, key=jax.random.key(0))
        assert net.W.shape == (3, 3) and np.all(net.synapses.delays == 2)
        ```
    """

    listed: Bool[Array, "*#batch n Kn"] | None = member_field(2, "never")

    def __init__(
        self,
        size: int,
        delays: Numbers = 1.0,
        decay: Numbers = 1.0,
        bias: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
        *,
        key: PRNGKeyArray,
    ):
        W = normal_weights(as_count("size", size), key)
        initialise(self, DelayedNetwork.from_weights(W, delays, decay, bias, activation))

    @classmethod
    def from_weights(
        cls,
        W: WeightsLike,
        delays: WeightsLike,
        decay: Numbers = 1.0,
        bias: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
    ) -> Self:
        """Build a network from W (n, n), whose rows receive and whose columns send.

        Any array may have leading batch axes. A batch of shared delays has shape (..., 1, 1).
        W may be sparse, and then its delays too.

        The other arguments are the constructor's.

        Example:
            ```python
            net = je.DelayedNetwork.from_weights([[0, -2], [1, 0]], delays=[[0, 1], [3, 0]])
            assert net.size == 2 and net.delays[1, 0] == 3  # from neuron 0 to neuron 1
            ```
        """
        W = as_square("W", W, float_dtype(W, delays, decay, bias))
        return cls._from_fields(W, as_delays(delays, W), decay, bias, activation, listed=None)

    @classmethod
    def from_synapses(
        cls,
        synapses: Iterable[Sequence[Any]],
        size: int | None = None,
        decay: Numbers = 1.0,
        bias: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
    ) -> Self:
        """Build a network from a list of `(source, target, weight, delay)`.

        A pair of neurons may be listed several times. Training changes only the listed links.
        Without `size`, the highest index in the list belongs to the last neuron. W is a
        `SparseMatrix` if there are more than 64 neurons.

        Example:
            ```python
            net = je.DelayedNetwork.from_synapses([(0, 0, 3.0, 0.1), (0, 0, -1.0, 2.0)])
            assert net.synapses.weights.ravel().tolist() == [3, -1]
            ```
        """
        links = [_as_link(index, link) for index, link in enumerate(synapses)]
        least = max((max(link[:2]) + 1 for link in links), default=1)
        n = least if size is None else as_count("size", size, least)
        counts = collections.defaultdict(itertools.count)
        rows = np.array([target for _, target, *_ in links], int)
        # A pair's k-th link goes in the k-th square of W.
        squares = [next(counts[source, target]) for source, target, *_ in links]
        columns = np.array([link[0] for link in links], int) + n * np.array(squares, int)
        weights, delays = ([link[item] for link in links] for item in (2, 3))
        dtype = float_dtype(weights, delays, decay, bias)
        weights = as_array("weight of synapses", weights, (len(links),), dtype)
        delays = as_array("delay of synapses", delays, (len(links),), dtype)
        require("delay of synapses", delays, lambda delay: delay >= 0, "zero or more")
        if weights.ndim > 1 or delays.ndim > 1:
            raise ValueError("synapses holds arrays, but each weight and delay must be one number")
        shape = n, n * int(columns.max(initial=0) // n + 1)
        W, delays = (from_links(rows, columns, values, shape) for values in (weights, delays))
        if n > _MOST_DENSE:
            return cls._from_fields(W, delays.values, decay, bias, activation, listed=None)
        listed = np.zeros(shape, bool)
        listed[rows, columns] = True
        with jax.ensure_compile_time_eval():
            W, delays, listed = W.todense(), delays.todense(), jnp.asarray(listed)
        return cls._from_fields(W, delays, decay, bias, activation, listed=listed)

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        W, delays = blank_links(shapes)
        listed = np.zeros(W.shape, bool) if "listed" in shapes else None
        return cls._from_fields(W, delays, 1.0, 0.0, **structure, listed=listed)

    @property
    def allowed(self) -> Bool[Array, "*#batch n Kn"] | None:
        return self.listed


def require_delayed(network: object) -> None:
    """Raise unless the network runs the built-in delay equation, which the solvers assume."""
    if not isinstance(network, AbstractDelayedNetwork):
        found = type(network).__name__
        raise TypeError(f"network is a {found}, but a DelayedNetwork or a MAM was expected")
    require_built_in("the solver of delayed networks", network)


def normal_weights(size: int, key: PRNGKeyArray) -> Float[Array, "n n"]:
    """Normal with variance 1/n, which gives a spectral radius near 1."""
    return jax.random.normal(as_key(key), (size, size)) / math.sqrt(size)


def blank_links(shapes: Shapes) -> tuple[Any, Any]:
    """W and the delays, for `from_file_structure`."""
    W, delays = blank_weights("W", shapes), blank_matrix(shapes["delays"])
    stored = W.values.shape if isinstance(W, SparseMatrix) else W.shape
    if W.shape[1] % max(W.shape[0], 1) or delays.shape not in ((1, 1), stored):
        raise ValueError(f"W has shape {W.shape} and delays {delays.shape}, which do not agree")
    return W, delays


def _as_link(index: int, link: Sequence[Any]) -> tuple[int, int, Any, Any]:
    name = f"synapses[{index}]"
    if not hasattr(link, "__len__") or len(link) != 4:
        raise ValueError(f"{name} is {link!r}, but (source, target, weight, delay) was expected")
    source, target, weight, delay = link
    source = as_count(f"the source of {name}", source, 0)
    return source, as_count(f"the target of {name}", target, 0), weight, delay


def as_delays(value: WeightsLike, W: Weights) -> Float[Array, "*batch _ _"]:
    """Convert the argument `delays` to the layout that goes with W."""
    if is_sparse(value):
        value = as_sparse("delays", value, W.dtype)
        if value.core_shape != W.shape[-2:]:
            raise ValueError(f"delays has shape {value.shape}, but W has {W.shape}")
        require("the stored delays", value.values, lambda delays: delays >= 0, "zero or more")
        return _on_links(value, W) if isinstance(W, SparseMatrix) else value.todense()
    delays = as_array("delays", value, (), W.dtype)
    require("delays", delays, lambda delays: delays >= 0, "zero or more")
    if delays.ndim == 0:
        with jax.ensure_compile_time_eval():
            return delays.reshape(1, 1)
    if delays.shape[-2:] not in ((1, 1), W.shape[-2:]):
        raise ValueError(
            f"delays has shape {delays.shape}, but a number, (..., {W.shape[-2]}, {W.shape[-1]}) "
            "or, for a batch of shared delays, (..., 1, 1) was expected"
        )
    if isinstance(W, SparseMatrix) and delays.shape[-2:] != (1, 1):
        with jax.ensure_compile_time_eval():
            return W.entries_of(delays)
    return delays


def _on_links(delays: SparseMatrix, W: SparseMatrix) -> Float[Array, "*batch _ _"]:
    """Sparse delays, laid out like the weights. A link with no stored delay has the delay 0."""
    pattern = [(matrix.columns, matrix.extra_rows) for matrix in (delays, W)]
    if not is_concrete(pattern) or max(delays.columns.ndim, W.columns.ndim) > 2:
        raise ValueError(
            "sparse delays cannot be matched to the links of W if either is a list of matrices or "
            "has traced indices; give one delay for all links, or build each network outside jit"
        )
    with jax.ensure_compile_time_eval():
        stored, wanted = (
            np.asarray(matrix.rows, np.int64) * (W.shape[-1] + 1) + np.asarray(matrix.columns)
            for matrix in (delays, W)
        )
        order = stored.argsort(None)
        places = order[np.searchsorted(stored.ravel()[order], wanted).clip(max=stored.size - 1)]
        values = delays.values.reshape(*delays.shape[:-2], -1)[..., places]
        return jnp.where(stored.ravel()[places] == wanted, values, 0)


def _neuron_fields(
    decay: Numbers, bias: Numbers, activation: ActivationsLike, size: int, dtype: np.dtype
) -> dict[str, Any]:
    decay = per_neuron("decay", decay, size, dtype)
    require("decay", decay, lambda decay: decay >= 0, "zero or more")
    return {
        "decay": decay,
        "bias": per_neuron("bias", bias, size, dtype),
        "activation": as_activations("activation", activation, size),
    }
