"""The leaky echo state network of Jaeger, Lukoševičius, Popovici and Siewert (2007).

    h' = (1 - leak) h + leak f(W h + W_in u + bias);   y = readout h' + readout_bias

The readout sees the state alone, and no output is fed back.
"""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Array, Float, PRNGKeyArray

from ..batching.sparse import SparseMatrix
from ..core.checks import Numbers, as_array, as_count, as_key, float_dtype, is_concrete, require
from ..core.fields import member_field, replace
from .activations import Activations, ActivationsLike, as_activations
from .base import AbstractNetwork, Parameter, Shapes, Structure, assemble, initialise
from .layer import as_bias, fire, net_input, per_neuron
from .layered.graph import INPUT, Edge, wire
from .layered.network import LayeredNetwork
from .offers import built_in, require_built_in
from .units import Units
from .weights import (
    Weights,
    WeightsLike,
    any_sparse,
    as_square,
    as_weights,
    blank_weights,
    for_graph,
)

# A sparse link costs as much as this many dense entries: up to the size at which a dense matrix
# still fits in the cache, and beyond it.
_CACHED_LINK_COST, _LINK_COST, _CACHED_SIZE = 16, 5, 400
_ALL_EIGENVALUES = 512  # beyond this size, Arnoldi's method finds the largest sooner
# A random matrix has many eigenvalues of nearly the largest size, so ask for several.
_ARNOLDI = {"k": 8, "ncv": 96, "tol": 1e-5}


@built_in(lanes=True)
class Reservoir(AbstractNetwork):
    """A leaky echo state network, whose output is its new state or a linear readout of that.

        h' = (1 - leak) h + leak f(W h + W_in u + bias)

    The constructor draws W and W_in, with no readout. `from_weights` takes given weights, and
    `fit_readout` trains the readout.

    Args:
        in_size: The number of inputs r.
        size: The number of units n.
        spectral_radius: That of W, whose entries are Gaussian. An array makes a batch.
        density: The share of W's entries that are not zero. W is sparse where that is quicker.
        input_scale: W_in is uniform in ±input_scale. An array makes a batch.
        leak: In (0, 1], for all units or for each. A batch of leaks has shape (..., 1).
        bias: For all units or for each. Zero by default.
        activation: f, as a name, an elementwise function, or a list with one for each unit.
        key: A JAX random key, or an array of them for a batch of draws.

    Example:
        ```python
        net = je.Reservoir(1, 20, spectral_radius=0.8, leak=0.5, key=jax.random.key(0))
        assert np.isclose(abs(np.linalg.eigvals(net.W)).max(), 0.8, atol=1e-4)
        ```
    """

    W: Weights = member_field(2)
    W_in: Weights = member_field(2)
    leak: Float[Array, "*#batch n"] = member_field(1, "alpha")
    bias: Float[Array, "*#batch n"] = member_field(1)
    readout: Weights | None = member_field(2)
    readout_bias: Float[Array, "*#batch m"] | None = member_field(1)
    activation: Activations = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        in_size: int,
        size: int,
        spectral_radius: Numbers = 0.9,
        density: float = 0.1,
        input_scale: Numbers = 1.0,
        leak: Numbers = 1.0,
        bias: Numbers | None = None,
        activation: ActivationsLike = "tanh",
        *,
        key: PRNGKeyArray,
    ):
        if not 0 < density <= 1:
            raise ValueError(f"density is {density}, but it must be in (0, 1]")
        dtype = float_dtype(spectral_radius, input_scale)
        radius = as_array("spectral_radius", spectral_radius, (), dtype)
        require("spectral_radius", radius, lambda radius: radius >= 0, "zero or more")
        scale = as_array("input_scale", input_scale, (), dtype)
        W, W_in = _draw(as_count("in_size", in_size), as_count("size", size), density, key, dtype)
        W, W_in = W * radius[..., None, None], W_in * scale[..., None, None]
        initialise(self, Reservoir.from_weights(W, W_in, leak, bias, None, activation))

    @classmethod
    def from_weights(
        cls,
        W: WeightsLike,
        W_in: WeightsLike,
        leak: Numbers = 1.0,
        bias: Numbers | None = None,
        readout: WeightsLike | None = None,
        activation: ActivationsLike = "tanh",
    ) -> Self:
        """Build a reservoir from W (n, n) and W_in (n, r), dense or sparse.

        Rows receive and columns send. Any array may have leading batch axes.

        Args:
            W: From the state to the units.
            W_in: From the input to the units.
            leak: As for the constructor, and so are `bias` and `activation`.
            readout: A matrix (m, n), or a tuple of it and a bias (m,). Without it, y = h'.

        Returns:
            The network, or a batch of them.

        Example:
            ```python
            unit = je.Reservoir.from_weights([[0]], [[1]], leak=0.5, activation="identity")
            assert unit([1, 0, 0])[0].ravel().tolist() == [0.5, 0.25, 0.125]
            ```
        """
        dtype = float_dtype(W, W_in, bias, readout)
        W = as_square("W", W, dtype)
        n = W.shape[-1]
        leak = per_neuron("leak", leak, n, dtype)
        require("leak", leak, lambda leak: (0 < leak) & (leak <= 1), "in (0, 1]")
        offset = None
        if isinstance(readout, tuple) and len(readout) == 2 and len(np.shape(readout[0])) >= 2:
            readout, offset = readout
        if readout is not None:
            readout = as_weights("readout", readout, ("m", n), dtype)
            offset = as_bias("the bias of readout", offset, readout.shape[-2], dtype)
        return assemble(
            cls,
            W=W,
            W_in=as_weights("W_in", W_in, (n, "r"), dtype),
            leak=leak,
            bias=as_bias("bias", bias, n, dtype),
            readout=readout,
            readout_bias=offset,
            activation=as_activations("activation", activation, n),
        )

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        names = [name for name in ("W", "W_in", "readout") if name in shapes]
        blanks: dict[str, Any] = {name: blank_weights(name, shapes) for name in names}
        return cls.from_weights(**blanks, **structure)

    def file_structure(self) -> Structure:
        return {"activation": self.activation}

    @property
    def in_size(self) -> int:
        return self.W_in.shape[-1]

    @property
    def size(self) -> int:
        """The number of units."""
        return len(self.activation.choice)

    @property
    def out_size(self) -> int:
        return self.size if self.readout is None else self.readout.shape[-2]

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return np.zeros(self.size, self.W.dtype)

    @property
    def _holds_user_code(self) -> bool:
        return not self.activation.is_built_in

    def step(
        self, state: Float[Array, "n *#lanes"], u: Float[Array, "r *#lanes"]
    ) -> tuple[Float[Array, "n *#lanes"], Float[Array, "m *#lanes"]]:
        fired = fire(self.activation, self.bias, [(self.W_in, u), (self.W, state)])
        state = (1 - self.leak) * state + self.leak * fired
        if self.readout_bias is None:
            return state, state
        return state, net_input(self.readout_bias, [(self.readout, state)])

    def clip_factors(self) -> Self:
        """The same network, with each leak within (0, 1]. Call it after an update of the leaks."""
        least = jnp.finfo(self.leak.dtype).eps
        # jnp.clip would halve the gradient at 1, the default.
        leak = jnp.where(self.leak > 1, 1, jnp.where(self.leak > 0, self.leak, least))
        return replace(self, leak=leak)

    def unroll_by_parts(
        self, inputs: Float[Array, "time r"], state: Float[Array, " n"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
        W = self.W
        if isinstance(W, SparseMatrix) and _is_quicker_dense(self.size, W.values.size):
            W = W.todense()
        return replace(self, W=W).unroll(inputs, state)

    def as_layered(self) -> LayeredNetwork:
        """The same network with the same state, as the layers "units", "state" and "output"."""
        require_built_in("as_layered", self)
        weights = {
            (INPUT, "units", 0): for_graph(self.W_in),
            ("state", "units", 1): for_graph(self.W),
        }
        layers = {"units": self.activation, "state": as_activations("state", "identity", self.size)}
        with jax.ensure_compile_time_eval():
            leak, eye = self.leak[..., None], jnp.eye(self.size, dtype=self.leak.dtype)
            weights |= {("units", "state", 0): leak * eye, ("state", "state", 1): (1 - leak) * eye}
            biases = {"units": self.bias, "state": jnp.zeros_like(eye[0])}
        if self.readout is not None and self.readout_bias is not None:
            weights["state", "output", 0] = for_graph(self.readout)
            biases["output"] = self.readout_bias
            layers["output"] = as_activations("output", "identity", self.out_size)
        graph = wire(self.in_size, layers, map(Edge._make, weights), [*layers][-1])
        return assemble(LayeredNetwork, graph=graph, weights=weights, biases=biases, alphas={})

    @property
    def can_take_units(self) -> bool:
        return not any_sparse(self.W_in, self.readout)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        """The network that does in these units what this one does to standardised data."""
        arrays: Any = self  # all dense, as `can_take_units` says
        W_in, shift = inputs.read_by(arrays.W_in)
        readout, offset = self.readout, self.readout_bias
        if readout is not None:
            readout, offset = outputs.written_by(arrays.readout, arrays.readout_bias)
        return replace(
            self, W_in=W_in, bias=self.bias + shift, readout=readout, readout_bias=offset
        )

    def summary(self) -> str:
        return f"{type(self).__name__}: {self.in_size} in, {self.size} units, {self.out_size} out"

    def scalable_parameters(self) -> dict[str, Parameter]:
        return {
            "gain": Parameter(lambda net: [net.W]),
            "leak": Parameter(lambda net: [net.leak], scales=False, low=0, high=np.nextafter(1, 2)),
        }

    def _map_activations(self, change: Callable[[Activations], Activations]) -> Self:
        return replace(self, activation=change(self.activation))


def _is_quicker_dense(size: int, links: int) -> bool:
    return size**2 <= links * (_CACHED_LINK_COST if size <= _CACHED_SIZE else _LINK_COST)


def _draw(
    in_size: int, size: int, density: float, key: PRNGKeyArray, dtype: np.dtype
) -> tuple[Weights, Float[np.ndarray, "*batch n r"]]:
    """W of spectral radius 1 and W_in in ±1, for each key."""
    if not is_concrete(key):
        raise TypeError(
            "key is traced, but a reservoir is drawn with NumPy, outside jit and vmap; for a "
            "batch of reservoirs, pass an array of keys"
        )
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        seeds = np.asarray(jax.random.key_data(key if is_typed else as_key(key)))
    batch, links = seeds.shape[:-1], max(round(density * size), 1)
    rngs = [np.random.default_rng(seed) for seed in seeds.reshape(-1, seeds.shape[-1])]
    W_in = np.reshape([rng.uniform(-1, 1, (size, in_size)) for rng in rngs], (*batch, size, -1))
    matrices = [_unit_radius(size, links, rng) for rng in rngs]
    if _is_quicker_dense(size, size * links):
        W = np.array([matrix.toarray() for matrix in matrices], dtype)
    else:
        W = SparseMatrix(matrices)
    with jax.ensure_compile_time_eval():
        W = jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), W)
        return as_square("W", W, dtype), W_in.astype(dtype)


def _unit_radius(size: int, links: int, rng: np.random.Generator) -> scipy.sparse.csr_array:
    """Every row has the same number of links, so that draws stack and need no padding."""
    columns = np.ravel([np.sort(rng.choice(size, links, replace=False)) for _ in range(size)])
    entries = rng.normal(size=columns.size), columns, links * np.arange(size + 1)
    W = scipy.sparse.csr_array(entries, shape=(size, size))
    if size <= _ALL_EIGENVALUES:
        values = np.linalg.eigvals(W.toarray())
    else:
        start = rng.normal(size=size)
        values = scipy.sparse.linalg.eigs(W, v0=start, return_eigenvectors=False, **_ARNOLDI)
    return W / np.abs(values).max()
