"""The user's part of a sweep, traced: how a member is built, and what is measured on it.

`build` and `measure` are traced into one closure at the start of each sweep. So the values of that
moment are used, both see the same network, and equal programs share their compiled code.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.closures import Closure
from ...batching.compiling.programs import program, signature
from ...batching.compiling.workload import Workload, workload
from ...batching.hardware.devices import MemberArrays
from ...core.checks import float_dtype
from ...core.internals import is_reentrant
from ...dynamics.arguments import NetworkLike, as_network, state_size
from ...dynamics.attractors.starts import random_starts
from ...dynamics.simulate.problem import InitialValueProblem
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ...models.delayed import AbstractDelayedNetwork
from ...models.traced import trace_network
from ...proofs.contraction.estimate import contraction
from .members import Drive, Network, SweepMembers
from .options import SweepOptions

Columns = dict[str, Array]
_SURVEYS_KEPT = 64


class Survey(NamedTuple):
    """What can be read from a recipe's program."""

    outputs: int
    step: Workload
    whole: Workload  # of building a member, and of its further columns
    reentrant: bool


class Recipe(eqx.Module):
    """How one member is made of its arrays.

    Attributes:
        closure: It takes those arrays and, if there are further columns, a flat state on the
            attractor. It returns the solver's arguments, which do not depend on that state, and
            those columns.
        arrays: The types of one member's arrays.
        state: The type of its flat state.
    """

    closure: Closure
    arrays: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    state: jax.ShapeDtypeStruct = eqx.field(static=True)

    @classmethod
    def trace(cls, members: SweepMembers, options: SweepOptions) -> Self:
        """Trace the user's functions as they behave right now, and check what they return."""
        states = []

        def member(arrays: MemberArrays, state: Array | None) -> tuple[Batch, Columns]:
            network, inputs = members.make(arrays)
            if isinstance(network, AbstractDelayedNetwork):
                built, further = _delayed(options, network, inputs, state)
            else:
                built, further = _discrete(options, network, inputs, state)
            states.append(_state_type(built.unpack()))
            return built, further

        # Only a first trace shows the size of the state.
        closure = Closure.trace(member, members.one, None)
        if options.measure is not None or options.samples or options.contraction:
            closure = Closure.trace(member, members.one, states[0])
        return cls(closure, tuple(members.one), states[0])

    @property
    def argument_types(self) -> dict[str, Any]:
        """`network`, `inputs` and `starts`, or for a delayed network `problem`."""
        return self.closure.result_shapes[0].unpack()

    @property
    def further_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.closure.result_shapes[1]

    def build(self, arrays: MemberArrays) -> dict[str, Any]:
        """The solver's arguments."""
        if not self.closure.program.jaxpr.eqns:  # a compiled program would only copy the arrays
            return self._built(arrays).unpack()
        return _compiled(Recipe._built, self, arrays).unpack()

    def further(self, arrays: MemberArrays, state: Float[Array, " n"]) -> Columns:
        """The columns that the options add."""
        return _compiled(Recipe._further, self, arrays, state) if self.further_types else {}

    def survey(self) -> Survey:
        leaves, structure = jax.tree.flatten(self)
        return _survey(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def digest(self) -> str:
        """A hash of the user's code and values, which is the same in another process."""
        return Closure.trace(self._essence, list(self.arrays), self.state).digest()

    def _call(self, arrays: MemberArrays, state: Array | np.ndarray) -> tuple[Batch, Columns]:
        takes_state = len(self.closure.argument_shapes) > len(arrays)
        return self.closure(arrays, state if takes_state else None)

    def _built(self, arrays: MemberArrays) -> Batch:
        return self._call(arrays, np.zeros(self.state.shape, self.state.dtype))[0]

    def _further(self, arrays: MemberArrays, state: Array) -> Columns:
        return self._call(arrays, state)[1]

    def _essence(self, arrays: MemberArrays, state: Array) -> PyTree:
        """Arrays that depend on all of the user's that a row does, with no solver in between."""
        built, further = self._call(arrays, state)
        return built.arrays, jax.tree.leaves(_step(built, state)), further


def _compiled(method: Callable, *arguments: PyTree) -> PyTree:
    return program(method, (), signature(arguments), True)(*arguments)


@functools.lru_cache(_SURVEYS_KEPT)
def _survey(structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> Survey:
    recipe: Recipe = structure.unflatten(types)
    built = recipe.closure.result_shapes[0]
    step, (_, outputs) = jax.make_jaxpr(_step, return_shape=True)(built, recipe.state)

    def pair(one: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, *one.shape), one.dtype)

    two_members = jax.tree.map(pair, (list(recipe.arrays), recipe.state))
    lowered = jax.jit(jax.vmap(Recipe._essence, (None, 0, 0))).lower(recipe, *two_members)
    return Survey(
        sum(leaf.size for leaf in jax.tree.leaves(outputs)),
        workload(step.jaxpr),
        workload(recipe.closure.program.jaxpr),
        is_reentrant(lowered),
    )


def _step(built: Batch, state: Float[Array, " n"]) -> tuple[PyTree, PyTree]:
    """What the solver evaluates again and again, and the network's outputs."""
    arguments = built.unpack()
    if (problem := arguments.get("problem")) is None:
        return flat_step(arguments["network"], state, arguments["inputs"][0])
    network = problem.network
    return (network.activation(state), network.effective_weights, problem.start), state


def _state_type(arguments: dict[str, Any]) -> jax.ShapeDtypeStruct:
    if (problem := arguments.get("problem")) is None:
        return jax.ShapeDtypeStruct((state_size(arguments["network"]),), arguments["inputs"].dtype)
    return jax.ShapeDtypeStruct(problem.start.shape, problem.start.dtype)


def _discrete(
    options: SweepOptions, network: NetworkLike, inputs: Any, state: Array | None
) -> tuple[Batch, Columns]:
    if options.duration is not None:
        raise ValueError("duration is for delayed networks; for others, set transient")
    network = as_network(network)
    inputs = network.as_inputs(inputs, float_dtype(network, inputs))
    _require_one_member(network.batch_shape or inputs.shape[:-2])
    traced, starts = trace_network(network, inputs), None
    if options.starts:
        rest = flatten_state(network.rest_state).astype(inputs.dtype)
        others = random_starts(traced, inputs, options.starts, jax.random.key(0))
        starts = network.unflatten_state(jnp.concatenate([rest[None], others]))
    built = Batch.of(network=(traced, None), inputs=(inputs, 2), starts=(starts, None))
    if state is None:
        return built, {}
    columns = {}
    if options.contraction:
        columns["contraction"] = contraction(network)  # pyright: ignore[reportArgumentType]
    if options.samples:
        columns["samples"] = _samples(traced, inputs, state, options.samples)
    own = measured(options, network, inputs, network.unflatten_state(state))
    if taken := own.keys() & columns.keys():
        refuse_names(taken)
    return built, columns | own


def _delayed(
    options: SweepOptions, network: AbstractDelayedNetwork, history: Drive, state: Array | None
) -> tuple[Batch, Columns]:
    if SweepOptions(measure=options.measure, duration=options.duration) != options:
        raise ValueError("a sweep of delayed networks has only the options duration and measure")
    _require_one_member(network.batch_shape)
    built = Batch.of(problem=(InitialValueProblem.of(network, history), None))
    history = history if callable(history) else jnp.asarray(history)
    return built, {} if state is None else measured(options, network, history, state)


def _require_one_member(axes: tuple[int, ...]) -> None:
    if axes:
        raise ValueError(f"build returned a batch of shape {axes}, but one member was expected")


def refuse_names(taken: set[str]) -> None:
    raise ValueError(f"measure returned {sorted(taken)}, which the table has; use other names")


def measured(options: SweepOptions, network: Network, inputs: Drive, state: PyTree) -> Columns:
    """The columns that the user's `measure` gives."""
    if options.measure is None:
        return {}
    values = options.measure(network, inputs, state)
    values = values if isinstance(values, Mapping) else {"measure": values}
    return {str(name): jnp.asarray(value) for name, value in values.items()}


def _samples(network: AbstractNetwork, inputs: Array, state: Array, count: int) -> Array:
    def period(state: Array, _: None) -> tuple[Array, Array]:
        state, outputs = jax.lax.scan(lambda state, u: flat_step(network, state, u), state, inputs)
        return state, flatten_state(jax.tree.map(lambda y: y[0], outputs))

    return jax.lax.scan(period, state, length=count)[1]
