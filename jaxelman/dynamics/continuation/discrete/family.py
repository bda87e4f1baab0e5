"""The user's `build`, traced: a network and its inputs as a function of parameters."""

import functools
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ....batching.batches import Batch
from ....batching.compiling.closures import Closure
from ....core.checks import float_dtype, require_single
from ....core.fields import replace
from ....core.internals import is_reentrant
from ....models.base import AbstractNetwork
from ....models.delayed import AbstractDelayedNetwork
from ....models.traced import trace_network
from ...arguments import as_network, state_size
from ...system import PeriodicSystem, State, flat_step
from ...widening import CannotWiden, widened
from ..arguments import trace_build
from ..families import Build, Values
from .corrector import Parameters, Step

_CHECKS_KEPT = 64


def call_build(build: Build, values: Values) -> Batch:
    """The `network` and its `inputs`, checked, with no code of the user's left in them."""
    built = build(**values)
    if any(isinstance(part, AbstractDelayedNetwork) for part in (built, *_parts(built))):
        raise TypeError("build returned a delayed network, but a discrete one was expected")
    if len(_parts(built)) != 2:
        raise TypeError(
            f"build returned a {type(built).__name__}, but (network, inputs) was expected"
        )
    network = as_network(built[0])
    inputs = network.as_inputs(built[1], float_dtype(network, built[1]))
    require_single("what build returned", network.batch_shape or inputs.shape[:-2])
    return Batch.of(network=(trace_network(network, inputs), None), inputs=(inputs, 2))


def _parts(built: object) -> tuple:
    return tuple(built) if isinstance(built, tuple | list) else ()


def as_rows(tree: PyTree, axes: int) -> Float[Array | np.ndarray, "..."]:
    """States or outputs as vectors, after the first `axes` of their arrays."""
    leaves = [x.reshape(*x.shape[:axes], math.prod(x.shape[axes:])) for x in jax.tree.leaves(tree)]
    return (np if isinstance(leaves[0], np.ndarray) else jnp).concatenate(leaves, -1)


class DiscreteFamily(eqx.Module):
    """Networks and inputs, by a vector of the varied parameters and a dict of the fixed ones.

    If it `is_wide`, the networks are float32, but `step` takes and computes float64.
    """

    closure: Closure
    fixed: tuple[str, ...] = eqx.field(static=True)  # sorted, as the closure takes them
    is_wide: bool = eqx.field(static=True, default=False)

    @classmethod
    def trace(cls, build: Build, varied: Values, fixed: Values) -> Self:
        closure = trace_build(functools.partial(call_build, build), varied, fixed)
        return cls(closure, tuple(sorted(fixed)))

    @property
    def types(self) -> tuple[AbstractNetwork, jax.ShapeDtypeStruct]:
        """A network and its inputs, with shapes in place of their arrays."""
        types = self.closure.result_shapes.unpack()
        return types["network"], types["inputs"]

    @property
    def size(self) -> int:
        return state_size(self.types[0])

    @property
    def is_reentrant(self) -> bool:
        """Whether threads may run its steps at once."""
        leaves, structure = jax.tree.flatten(self)
        return _is_reentrant(
            structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        )

    @property
    def working_dtype(self) -> np.dtype:
        return np.dtype(float) if self.is_wide else self.types[1].dtype

    def can_widen(self, fixed: Values) -> bool:
        """Whether it is float32, and all operations of its step have a float64 form."""
        if self.closure.argument_shapes[0].dtype == float or self.is_wide:
            return False
        one = {name: np.ravel(values)[:1] for name, values in fixed.items()}
        state, p = np.zeros((self.size, 1)), np.zeros((*self.closure.argument_shapes[0].shape, 1))
        try:
            with jax.enable_x64(True):
                jax.eval_shape(replace(self, is_wide=True).step(one), state, p, np.int32(0))
        except CannotWiden:
            return False
        return True

    def member(self, p: Float[Array, " varied"], fixed: Values) -> Batch:
        return self.closure(p.astype(self.closure.argument_shapes[0].dtype), dict(fixed))

    def step(self, fixed: Values) -> Step:
        """Step k of a tile, whose `fixed` values have lanes.

        It builds the networks too. Mapped over k it does so once, but it must not be scanned.
        """
        return functools.partial(
            widened(DiscreteFamily._step) if self.is_wide else DiscreteFamily._step, self, fixed
        )

    def _step(self, fixed: Values, state: State, p: Parameters, k: Array) -> State:
        system = PeriodicSystem.of(**jax.vmap(self.member, -1, -1)(p, fixed).unpack())
        return system.step(state, system.input_at(k % system.period))[0]

    def record(
        self, cycle: Float[Array, "period n"], p: Float[Array, " varied"], fixed: Values
    ) -> tuple[PyTree, PyTree, Float[Array, ""]]:
        """One orbit's states in the network's own structure, its outputs and its residual."""
        network, inputs = self.member(p, fixed).unpack().values()
        inputs = inputs[np.arange(len(cycle)) % len(inputs)]
        following, outputs = jax.vmap(lambda *at: flat_step(network, *at))(cycle, inputs)
        residual = abs(following - jnp.roll(cycle, -1, 0)).max()
        return network.unflatten_state(cycle), outputs, jax.lax.stop_gradient(residual)


@functools.lru_cache(_CHECKS_KEPT)
def _is_reentrant(structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> bool:
    family: DiscreteFamily = structure.unflatten(types)
    cycle = jax.ShapeDtypeStruct((1, family.size), family.types[1].dtype)
    cycle, p, *fixed = (
        jax.ShapeDtypeStruct((2, *one.shape), one.dtype)
        for one in (cycle, *family.closure.argument_shapes)
    )
    two_members = jax.jit(jax.vmap(DiscreteFamily.record, (None, 0, 0, 0)))
    return is_reentrant(
        two_members.lower(family, cycle, p, dict(zip(family.fixed, fixed, strict=True)))
    )
