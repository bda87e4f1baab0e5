"""Closure conversion for networks: the user's code as programs, and its values as arrays.

A network that runs code of the user's is traced at the start of each call. What comes out holds no
function or float of the user's in its structure. So a compiled program is shared by all networks
that do the same thing, and the values of this moment are the ones that it is run on.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..batching.compiling.closures import Closure
from ..batching.tiles import in_each_lane
from ..core.contexts import standard_modes
from ..core.fields import Declaration, Ranked, construct, declarations, member_field, replace
from .activations import NAMED, Activation, Activations
from .base import AbstractNetwork, Network
from .offers import built_in, is_built_in, linear_loop, offers, runs_user_code, takes_units
from .units import Units

Arrays = list[Array]
_DERIVED_LAYERS_KEPT = 256  # tracing one takes as long as ten short runs


@standard_modes
def trace_network(
    network: AbstractNetwork,
    inputs: Array | np.ndarray | jax.ShapeDtypeStruct,
    *,
    own_unroll: bool = False,
    in_units: bool = False,
) -> AbstractNetwork:
    """The same network, with the same state and batch axes, as its code behaves right now.

    Args:
        network: Any discrete network. One that runs no code of the user's is returned as it is.
        inputs: (..., r). The result is good for their dtype and their number of channels.
        own_unroll: Keep an `unroll` that the class overrides, for inputs of exactly this length.
        in_units: Keep an `in_units` that the class offers.
    """
    if not runs_user_code(network):
        return network
    if is_built_in(network) and offers(network, "_map_activations"):
        return TracedActivations.of(network, inputs.dtype)
    return TracedStep.of(network, inputs, own_unroll, in_units)


@built_in(lanes=True)
class TracedActivations(AbstractNetwork):
    """Built-in equations with the user's activations. Their fast ways of running all stay.

    Attributes:
        network: The network, with a stand-in for each layer's activations that are the user's.
        closures: Those activations in order, each as a function of its layer's vector.
    """

    network: Any  # built in, with `_map_activations` and `unroll_by_parts`
    closures: tuple[Closure, ...]
    float_dtype: np.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, network: Any, dtype: np.dtype) -> Self:
        closures = []

        def take_out(activations: Activations) -> Activations:
            if activations.is_built_in:
                return activations
            vector = jax.ShapeDtypeStruct((len(activations.choice),), dtype)
            trace = _trace_once if all(map(_is_fixed, activations.kinds)) else Closure.trace
            closures.append(trace(activations, vector))
            return _as_layer(_stand_in, activations)

        stripped = type(network)._map_activations(network, take_out)
        return construct(cls, network=stripped, closures=tuple(closures), float_dtype=dtype)

    @property
    def _holds_user_code(self) -> bool:
        return False

    @property
    def in_size(self) -> int:
        return self.network.in_size

    @property
    def rest_state(self) -> Float[np.ndarray, " n"]:
        return self.network.rest_state

    @property
    def linear_loop(self) -> Float[Array, "m m"] | None:
        return linear_loop(self.network)

    def step(
        self, state: Float[Array, "n *#lanes"], u: Float[Array, "r *#lanes"]
    ) -> tuple[Array, Array]:
        return self.bound().step(state, u)

    def unroll_by_parts(
        self, inputs: Float[Array, "time r"], state: Float[Array, " n"]
    ) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
        return self.bound().unroll_by_parts(inputs, state)

    def bound(self) -> Any:
        """The network with its activations. They hold tracers, so it must not cross a `jit`."""
        closures = iter(self.closures)

        def put_back(activations: Activations) -> Activations:
            if activations.is_built_in:
                return activations
            return _as_layer(functools.partial(_activate, next(closures)), activations)

        return self.network._map_activations(put_back)


def _is_fixed(activation: Activation) -> bool:
    """Whether it is a named function, or is derived from one by numbers that cannot change."""
    if activation.recipe is not None:
        return _is_fixed(activation.recipe[0])
    return NAMED.get(activation.name) == activation


_trace_once = functools.lru_cache(_DERIVED_LAYERS_KEPT)(Closure.trace)


def _as_layer(function: Callable[[Array], Array], like: Activations) -> Activations:
    return Activations((Activation("traced", function),), (0,) * len(like.choice))


def _stand_in(z: Array) -> Array:
    raise AssertionError("a traced activation runs only within TracedActivations")


def _activate(closure: Closure, z: Float[Array, "n *lanes"]) -> Array:
    z = z.astype(closure.argument_shapes[0].dtype)
    if z.ndim == 1:
        return closure(z)
    lanes = max(array.shape[-1] for array in (z, *closure.captured))
    return in_each_lane(Closure.__call__, lanes, closure, z)


@built_in()
class TracedStep(AbstractNetwork):
    """Any network, as its arrays and the programs that take them as their first argument.

    Attributes:
        arrays: The arrays among the network's leaves, in order, as their fields declared them.
        rest: Its rest state.
        programs: Its `step`, and whichever of `linear_loop`, `unroll` and `in_units` were traced.
    """

    arrays: tuple[Ranked, ...]
    rest: PyTree = member_field(None, "never")
    programs: dict[str, Closure] = member_field(None, "never")
    channels: int = eqx.field(static=True, kw_only=True)
    float_dtype: np.dtype = eqx.field(static=True, kw_only=True)

    @classmethod
    def of(cls, network: AbstractNetwork, inputs: Any, own_unroll: bool, in_units: bool) -> Self:
        def like(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, inputs.dtype)

        pairs = zip(jax.tree.leaves(network), declarations(network, Declaration()), strict=True)
        arrays = tuple(
            construct(Ranked, value=_in_jax_precision(leaf), **declared._asdict())
            for leaf, declared in pairs
            if eqx.is_array(leaf)
        )
        one_member = [*map(_member_type, arrays)]

        def trace(method: Callable[..., PyTree], *arguments: PyTree) -> Closure:
            def function(arrays: Arrays, *arguments: PyTree) -> PyTree:
                return method(with_arrays(network, arrays), *arguments)

            return Closure.trace(function, one_member, *arguments)

        rest, channels = jax.tree.map(_in_jax_precision, network.rest_state), inputs.shape[-1]
        state = jax.tree.map(lambda leaf: like(*np.shape(leaf)), rest)
        programs = {"step": trace(checked_step, state, like(channels))}
        if offers(network, "linear_loop"):
            programs["linear_loop"] = trace(linear_loop)
        if own_unroll and type(network).unroll is not AbstractNetwork.unroll:
            programs["unroll"] = trace(type(network).unroll, like(*inputs.shape[-2:]), state)
        if in_units and takes_units(network):
            outputs = sum(y.size for y in jax.tree.leaves(programs["step"].result_shapes[1]))
            units = (Units._make([like(size)] * 2) for size in (channels, outputs))
            programs["in_units"] = trace(_arrays_in_units, *units)
        return construct(
            cls,
            arrays=arrays,
            rest=rest,
            programs=programs,
            channels=channels,
            float_dtype=inputs.dtype,
        )

    @property
    def _holds_user_code(self) -> bool:
        return False

    @property
    def in_size(self) -> int:
        return self.channels

    @property
    def rest_state(self) -> PyTree:
        return self.rest

    @property
    def linear_loop(self) -> Float[Array, "m m"] | None:
        return self._run("linear_loop") if "linear_loop" in self.programs else None

    @property
    def can_take_units(self) -> bool:
        return "in_units" in self.programs

    def step(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, PyTree]:
        return self._run("step", state, u)

    def unroll(self, inputs: Float[Array, "time r"], state: PyTree) -> tuple[PyTree, PyTree]:
        if "unroll" in self.programs:
            return self._run("unroll", inputs, state)
        return super().unroll(inputs, state)

    def in_units(self, inputs: Units, outputs: Units) -> Self:
        converted = self._run("in_units", inputs, outputs)
        return replace(self, arrays=with_arrays(self.arrays, converted))

    def _run(self, name: str, *arguments: PyTree) -> PyTree:
        return self.programs[name](jax.tree.leaves(self.arrays), *arguments)


@built_in()
class StateRecorder(AbstractNetwork):
    """A traced network whose output at each step is the state that the step meets."""

    network: AbstractNetwork

    @property
    def _holds_user_code(self) -> bool:
        return False

    @property
    def float_dtype(self) -> np.dtype | None:
        return getattr(self.network, "float_dtype", None)

    @property
    def rest_state(self) -> PyTree:
        return self.network.rest_state

    def step(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, PyTree]:
        return self.network.step(state, u)[0], state


def with_arrays(network: Network | PyTree, arrays: Arrays) -> Network:
    """A network or another pytree, with `arrays` in place of its own arrays, in order."""
    supply = iter(arrays)
    return jax.tree.map(lambda leaf: next(supply) if eqx.is_array(leaf) else leaf, network)


def _in_jax_precision(leaf: Any) -> Any:
    """NumPy's float64 is rounded here unless JAX has it on, or JAX would warn of it later."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)


def _member_type(array: Ranked) -> jax.ShapeDtypeStruct:
    """The type of an array without its batch axes."""
    whole = jax.typeof(array.value)
    batch_axes = 0 if array.rank is None else max(whole.ndim - array.rank, 0)
    return jax.ShapeDtypeStruct(whole.shape[batch_axes:], whole.dtype, weak_type=whole.weak_type)


def checked_step(network: AbstractNetwork, state: PyTree, u: Array) -> tuple[PyTree, PyTree]:
    """A step that is checked to return a state like the one that it got."""
    following, y = network.step(state, u)
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (state, following))
    if before != after:
        raise ValueError(f"step turned a state of shape {before} into one of shape {after}")
    return jax.tree.map(lambda new: jnp.asarray(new, u.dtype), following), y


def _arrays_in_units(network: Any, inputs: Units, outputs: Units) -> Arrays:
    converted = network.in_units(inputs, outputs)
    return [leaf for leaf in jax.tree.leaves(converted) if eqx.is_array(leaf)]
