"""What all models share, and what the solvers know about a discrete-time network."""

import abc
import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..batching.batches import Batch, take_networks
from ..batching.compiling.programs import program, signature
from ..batching.fused import loops
from ..batching.hardware.shards import on_own_devices
from ..batching.unroll import piece_length, unroll_batch, unroll_in_pieces
from ..core.checks import as_array, as_sequence, float_dtype
from ..core.contexts import is_transformed, standard_modes
from ..core.fields import Declaration, construct, declarations, field_values
from .layer import clip_factor
from .offers import offers, runs_user_code, steps_in_lanes

# What a saved file holds besides the arrays. It is JSON, in which `Activations` may stand too.
Structure = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]  # of the saved arrays, by their paths in the model


class Parameter(NamedTuple):
    """A number that a sweep can vary in a model.

    Attributes:
        where: Picks the arrays that it acts on from the model, as for `equinox.tree_at`.
        scales: Whether a value multiplies those arrays. Otherwise it replaces them.
        low: The least value allowed.
        high: Values must stay below this one.
    """

    where: Callable[[Any], list[Array]]
    scales: bool = True
    low: float = -math.inf
    high: float = math.inf

    def apply(self, model: "Model", value: Float[ArrayLike, ""]) -> "Model":
        """One model with this parameter at `value`."""

        def changed(old: Array) -> Array:
            return old * value if self.scales else jnp.broadcast_to(value, old.shape)

        return eqx.tree_at(self.where, model, replace_fn=changed)


class AbstractModel(eqx.Module):
    """A discrete or delayed network. Fields declared with `member_field` may have batch axes."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape to which the batch axes of its arrays broadcast. It is () for one network."""
        return Batch.of(network=(self, None)).shape

    def __getitem__(self, index: Any) -> Self:
        """Pick networks from a batch, as NumPy indexes its axes."""
        return take_networks(self, index)

    def scalable_parameters(self) -> dict[str, Parameter]:
        """What `jaxelman sweep --vary` can vary in it, by name."""
        return {}

    def summary(self) -> str:
        """Its kind and sizes, for the head of a report."""
        return type(self).__name__

    def __repr__(self) -> str:
        return batch_heading(self) + eqx.tree_pformat(self)


class AbstractNetwork(AbstractModel):
    """A network that turns a state and an input into the next state and an output.

    A subclass supplies `step` and `rest_state`. Fields declared with `member_field` may carry
    leading batch axes.

    Example:
        ```python
        class Lag(je.AbstractNetwork):
            pole: jax.Array = je.member_field(0)

            @property
            def rest_state(self):
                return np.zeros(1)

            def step(self, state, u):
                return self.pole * state + u, state


        outputs, _ = Lag(jnp.array([0.5, 0.25]))([1.0, 0.0, 0.0])  # a batch of two
        assert outputs[:, 2, 0].tolist() == [0.5, 0.25]
        ```
    """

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

    def __call__(self, inputs: Any, state: PyTree | None = None) -> tuple[PyTree, PyTree]:
        """Run the network over `inputs`, from `state` or from rest.

        Args:
            inputs: (..., time, r). A vector is one channel.
            state: Like `rest_state`, with any batch axes. All batch axes broadcast.

        Returns:
            The outputs, whose row k is that for `inputs[k]`, and the state after the last row.
        """
        # Binding a module's method, or walking its fields, costs as much as a short run. So the
        # methods come from the class.
        dtype = float_dtype(self, inputs, state)
        inputs = type(self).as_inputs(self, inputs, dtype)
        if state is not None:
            state = type(self).as_state(self, "state", state, dtype)
        if not runs_user_code(self):
            return _unroll(self, inputs, state)
        from .traced import trace_network  # which builds on this class

        traced = trace_network(self, inputs, own_unroll=True)
        in_pieces = type(self).unroll is AbstractNetwork.unroll  # another is traced for one length
        return _unroll(traced, inputs, state, in_pieces)

    def states(self, inputs: Any, state: PyTree | None = None) -> PyTree:
        """The states of a run over `inputs`, from `state` or from rest.

        Args:
            inputs: (..., time, r), as for calling the network.
            state: Like `rest_state`, with any batch axes.

        Returns:
            Like the state, as (..., time, n). Row k is the state just before `inputs[k]` acts.

        Example:
            ```python
            unit = je.Elman.from_weights([[0.5]], [[1]], activation="identity")
            assert unit.states([1, 0, 0]).ravel().tolist() == [0, 1, 0.5]
            ```
        """
        from .traced import StateRecorder, trace_network  # which build on this class

        inputs = self.as_inputs(inputs, float_dtype(self, inputs, state))
        return construct(StateRecorder, network=trace_network(self, inputs))(inputs, state)[0]

    def __hash__(self) -> int:
        # `jax.jit(network)` hashes its function, and the arrays in a network cannot be hashed.
        return id(self)

    def clip_factors(self) -> Self:
        """The same network, with each alpha and gamma stored as it is used: within [0, 1).

        Outside that range a factor has no gradient, so call this after each update that trains one.
        """
        leaves, structure = jax.tree.flatten(self)
        return structure.unflatten(
            clip_factor(leaf) if declared.training == "alpha" else leaf
            for leaf, declared in zip(leaves, declarations(self, Declaration()), strict=True)
        )

    def unroll(
        self, inputs: Float[Array | np.ndarray, "time r *lanes"], state: PyTree
    ) -> tuple[PyTree, PyTree]:
        """`__call__` for one network, with checked arguments: one `step` after another."""
        state, outputs = loops.scan(lambda s, u: self.step(s, u), state, jnp.asarray(inputs))
        return outputs, state

    def as_inputs(self, inputs: Any, dtype: np.dtype) -> Float[Array, "*batch time r"]:
        """Check and convert a sequence of inputs."""
        return as_sequence("inputs", inputs, ("time", self.in_size or "inputs"), dtype)

    def as_state(
        self, name: str, state: Any, dtype: np.dtype, axes: tuple[int, ...] = ()
    ) -> Float[Array, "... n"]:
        """Check a state, or an array of states with `axes`, and flatten each to a vector."""
        rest, structure = jax.tree.flatten(self.rest_state)
        try:
            given = structure.flatten_up_to(state)
        except ValueError:
            found = jax.tree.structure(state)
            raise ValueError(
                f"{name} has the structure {found}, but the network's state has {structure}"
            ) from None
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

    def unflatten_state(self, vector: Float[Array | np.ndarray, "*batch n"]) -> PyTree:
        """Give flat states the structure of `rest_state`."""
        rest, structure = jax.tree.flatten(self.rest_state)
        if len(rest) == 1 and rest[0].ndim == 1:
            return structure.unflatten([vector])
        pieces = jnp.split(vector, np.cumsum([like.size for like in rest])[:-1], axis=-1)
        return structure.unflatten(
            piece.reshape((*vector.shape[:-1], *like.shape))
            for piece, like in zip(pieces, rest, strict=True)
        )


Model = TypeVar("Model", bound=AbstractModel)
Network = TypeVar("Network", bound=AbstractNetwork)


def assemble(cls: type[Model], **fields: Any) -> Model:
    """Build a network from checked fields, passing over the `__init__` that draws weights."""
    network = construct(cls, **fields)
    _ = network.batch_shape  # raises unless the batch axes broadcast
    return network


def initialise(model: AbstractModel, source: AbstractModel, **changes: Array) -> None:
    """Within the `__init__` of `model`, give it the fields of `source`, with some changes."""
    for name, value in (field_values(source) | changes).items():
        setattr(model, name, value)


def batch_heading(model: AbstractModel) -> str:
    """A line that says which arrays make a model a batch, or "" if it is one network."""
    batch = Batch.of()
    with contextlib.suppress(ValueError):  # a pytree of this class may hold any arrays
        batch = Batch.of(model=(model, None))
    if not batch.shape:
        return ""
    arrays = [path for path, leaf in jax.tree.leaves_with_path(model) if eqx.is_array(leaf)]
    sources = ", ".join(
        f"{jax.tree_util.keystr(path).removeprefix('.')} {shape}"
        for path, shape in zip(arrays, batch.shapes, strict=True)
        if shape
    )
    return f"A batch of {batch.size} networks, of shape {batch.shape}. Batch axes: {sources}\n"


def blank_matrix(shape: tuple[int, ...]) -> Float[np.ndarray, "rows columns"]:
    """Zeros in the shape that a saved matrix has for one member of its batch."""
    return np.zeros(shape[-2:], np.float32)


def flatten_state(state: PyTree) -> Float[Array, " n"]:
    """The state of one network as a vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(state)])


def unroll_by_steps(
    network: AbstractNetwork,
    inputs: Float[Array, "time r *#lanes"],
    state: Float[Array, "n *#lanes"],
) -> tuple[PyTree, PyTree]:
    """The outputs and the last state of one network, or of a tile, from a flat state."""
    return network.unroll(inputs, network.unflatten_state(state))


def unroll_by_parts(
    network: AbstractNetwork, inputs: Float[Array, "time r"], state: Float[Array, " n"]
) -> tuple[PyTree, PyTree]:
    """The same for one network, in the quicker way that it may offer."""
    if not offers(network, "unroll_by_parts"):
        return unroll_by_steps(network, inputs, state)
    return network.unroll_by_parts(inputs, network.unflatten_state(state))  # pyright: ignore[reportAttributeAccessIssue]


def _unroll(
    network: AbstractNetwork, inputs: Array, state: Array | None, in_pieces: bool = True
) -> tuple[PyTree, PyTree]:
    """Run a batch. With `in_pieces`, a long eager run is cut up, so that Ctrl-C can end it."""
    batch = Batch.of(inputs=(inputs, 2), network=(network, None), state=(state, 1))
    if in_pieces and not is_transformed() and inputs.shape[-2] > (length := piece_length(batch)):

        def go_on(piece: Array, last: PyTree | None) -> tuple[PyTree, PyTree]:
            start = state if last is None else _flatten_states(last, len(batch.shape))
            return _unroll(network, piece, start, False)

        return unroll_in_pieces(go_on, inputs, length, time_axis=len(batch.shape))
    return on_own_devices(_unroll_at_once, batch)


def _unroll_at_once(batch: Batch) -> tuple[PyTree, PyTree]:
    return program(_unroll_program, (), signature(batch), not is_transformed())(batch)


def _flatten_states(states: PyTree, batch_axes: int) -> Float[Array, "*batch n"]:
    leaves = jax.tree.leaves(states)
    return jnp.concatenate([leaf.reshape(*leaf.shape[:batch_axes], -1) for leaf in leaves], -1)


@standard_modes
def _unroll_program(batch: Batch) -> tuple[PyTree, PyTree]:
    inputs, network, state = batch.unpack().values()
    if state is None:
        state = flatten_state(network.rest_state).astype(inputs.dtype)
        batch = Batch.of(inputs=(inputs, 2), network=(network, None), state=(state, 1))
    return unroll_batch(batch, unroll_by_steps, unroll_by_parts, steps_in_lanes(network))
