"""What the solvers know about a discrete-time network, and its unroll."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..batching.batches import Batch, take_networks
from ..batching.threads import compiler_options, is_transformed
from ..batching.tiles import tile_of
from ..core.checks import as_array, as_sequence, float_dtype
from ..core.fields import Declaration, construct, declarations
from .layer import clip_factor

# With this many states in a batch, each step is a large product already. Computing the feedforward
# parts for all time at once would only push them out of the cache.
_WIDE = 8192
# At least this many networks, with at most this many states each, run fastest as a tile.
_MANY, _NARROW = 64, 32


class AbstractNetwork(eqx.Module):
    """A network that turns a state and an input into the next state and an output.

    A subclass supplies `step` and `rest_state`. Fields declared with `member_field` may carry
    leading batch axes.
    """

    # True if `step` also works when its arguments and all arrays of the network have one more,
    # last, axis of lanes, each of the same size or of size 1. Otherwise solvers `vmap` it.
    steps_tiles: ClassVar[bool] = False

    @abc.abstractmethod
    def step(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, PyTree]:
        """Advance one network, with no batch axes, by one input. Return `(state, y)`."""

    @property
    @abc.abstractmethod
    def rest_state(self) -> PyTree:
        """The state of one network before any input."""

    @property
    def in_size(self) -> int | None:
        """The number of inputs, if the network knows it."""
        return None

    @property
    def calls_user_code(self) -> bool:
        """Whether `step` runs a function of the user's, which may close over traced values."""
        return True

    @property
    def linear_loop(self) -> Float[Array, "m m *lanes"] | None:
        """The matrix by which a linear output layer feeds its own context, if there is one."""
        return None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return Batch.of(network=(self, None)).shape

    def __getitem__(self, index: Any) -> Self:
        """Pick networks from a batch, as NumPy indexes its axes."""
        return take_networks(self, index)

    def __call__(
        self, inputs: Float[ArrayLike, "*batch time r"], state: PyTree | None = None
    ) -> tuple[PyTree, PyTree]:
        """Run the network over `inputs`, from `state` or from rest.

        Returns:
            The outputs, whose row k answers row k of `inputs`, and the state after the last row.
        """
        # Binding a module's method, or walking its fields, costs as much as a short run. So the
        # methods come from the class, and the batch is worked out only while tracing.
        leaves, structure = jax.tree.flatten(self)
        dtype = float_dtype(leaves, inputs, state)
        inputs = type(self).as_inputs(self, inputs, dtype)
        if state is not None:
            state = type(self).as_state(self, "state", state, dtype)
        arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        return _compiled_run(is_transformed())(_Packed(arrays, (structure, others)), inputs, state)

    def __hash__(self) -> int:
        # `jax.jit(network)` hashes its function, and the arrays in a network cannot be hashed.
        return id(self)

    def clip_factors(self) -> Self:
        """The same network, with each alpha and gamma stored as it is used: within [0, 1).

        Outside that range a factor has no gradient. Call this after each update that trains one.
        """
        leaves, structure = jax.tree.flatten(self)
        return structure.unflatten(
            clip_factor(leaf) if declared.training == "alpha" else leaf
            for leaf, declared in zip(leaves, declarations(self, Declaration()), strict=True)
        )

    def unroll(self, inputs: Float[Array, "time r"], state: PyTree) -> tuple[PyTree, PyTree]:
        """`__call__` for one network, with checked arguments."""
        state, outputs = jax.lax.scan(lambda state, u: self.step(state, u), state, inputs)
        return outputs, state

    def as_inputs(self, inputs: Any, dtype: np.dtype) -> Float[Array, "*batch time r"]:
        """Check and convert a sequence of inputs."""
        return as_sequence("inputs", inputs, ("time", self.in_size or "inputs"), dtype)

    def as_state(
        self, name: str, state: Any, dtype: np.dtype, axes: tuple[int, ...] = ()
    ) -> Float[Array, "*batch n"]:
        """Check a state, or an array of states with `axes`, and flatten each to a vector."""
        rest, structure = jax.tree.flatten(self.rest_state)
        try:
            given = structure.flatten_up_to(state)
        except ValueError:
            found = jax.tree.structure(state)
            raise ValueError(f"{name} is a {found}, but a {structure} was expected") from None
        leaves = [
            as_array(name, leaf, (*axes, *like.shape), dtype)
            for leaf, like in zip(given, rest, strict=True)
        ]
        if len(rest) == 1 and rest[0].ndim == 1:
            return leaves[0]
        parts = {
            f"{name}[{index}]": (leaf, like.ndim)
            for index, (leaf, like) in enumerate(zip(leaves, rest, strict=True))
        }
        return Batch.of(**parts).map(lambda **parts: flatten_state(list(parts.values())))

    def unflatten_state(self, vector: Float[Array, "*batch n"]) -> PyTree:
        """Give flat states the structure of `rest_state`."""
        rest, structure = jax.tree.flatten(self.rest_state)
        if len(rest) == 1 and rest[0].ndim == 1:
            return structure.unflatten([vector])
        pieces = jnp.split(vector, np.cumsum([like.size for like in rest])[:-1], axis=-1)
        return structure.unflatten(
            piece.reshape((*vector.shape[:-1], *like.shape))
            for piece, like in zip(pieces, rest, strict=True)
        )


Network = TypeVar("Network", bound=AbstractNetwork)


def assemble(cls: type[Network], **fields: Any) -> Network:
    """Build a network from checked fields, passing over the `__init__` that draws weights."""
    network = construct(cls, **fields)
    _ = network.batch_shape  # raises unless the batch axes broadcast
    return network


def flatten_state(state: PyTree) -> Float[Array, " n"]:
    """The state of one network as a vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(state)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Packed:
    """A network whose leaves that are not arrays, such as functions, can cross `jax.jit`."""

    arrays: list[Any]
    skeleton: Any = dataclasses.field(metadata={"static": True})


@functools.cache
def _compiled_run(is_traced: bool) -> Callable:
    return jax.jit(_run, compiler_options=None if is_traced else compiler_options())


def _run(packed: _Packed, inputs: Array, state: Array | None) -> tuple[PyTree, PyTree]:
    structure, others = packed.skeleton
    network = structure.unflatten(eqx.combine(packed.arrays, list(others)))
    if state is None:
        state = flatten_state(network.rest_state).astype(inputs.dtype)
    batch = Batch.of(network=(network, None), inputs=(inputs, 2), state=(state, 1))
    many = math.prod(network.batch_shape) == batch.size >= _MANY
    if many and network.steps_tiles and state.shape[-1] <= _NARROW:
        return _run_as_tile(batch)
    is_wide = batch.size > 1 and batch.size * state.shape[-1] >= _WIDE
    unroll = AbstractNetwork.unroll if is_wide else type(network).unroll
    return batch.map(
        lambda network, inputs, state: unroll(network, inputs, network.unflatten_state(state))
    )


def _run_as_tile(batch: Batch) -> tuple[Array, Array]:
    network, inputs, state = tile_of(batch, jnp.arange(batch.size)).values()

    def widen(array: Array) -> Array:
        return jnp.broadcast_to(array, (*array.shape[:-1], batch.size))

    def batch_first(array: Array) -> Array:
        return jnp.moveaxis(widen(array), -1, 0).reshape(batch.shape + array.shape[:-1])

    return jax.tree.map(batch_first, AbstractNetwork.unroll(network, inputs, widen(state)))
