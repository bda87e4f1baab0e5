"""The user's `build`, traced: a delayed network as a function of parameters."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ....batching.compiling.closures import Closure
from ....batching.compiling.programs import program
from ....batching.hardware.threads import stop_if_cancelled
from ....core.checks import float_dtype, require_single
from ....models.delayed import AbstractDelayedNetwork, require_delayed
from ..arguments import trace_build
from ..families import Build, Fixed, Values
from .expansion import Expansion, Terms

# The roots of a larger network could not be counted within the budget of `roots/count.py`.
MAX_NEURONS = 512


def split_built(built: PyTree) -> tuple[AbstractDelayedNetwork, PyTree] | None:
    """The delayed network that `build` returned, and its history if any, as in `sweep_grid`."""
    parts = tuple(built) if isinstance(built, tuple | list) else (built, None)
    return parts if len(parts) == 2 and isinstance(parts[0], AbstractDelayedNetwork) else None


class DelayedFamily(eqx.Module):
    """Delayed networks, by a vector of the varied parameters and a dict of the fixed ones."""

    closure: Closure  # it returns the first four `Terms`, and the activations as a closure

    @classmethod
    def trace(cls, build: Build, varied: Values, fixed: Values) -> Self:
        def read(values: Values) -> tuple:
            network, _ = split_built(built := build(**values)) or (built, None)
            require_delayed(network)
            require_single("what build returned", network.batch_shape)
            if network.size > MAX_NEURONS:
                raise ValueError(
                    f"build returned {network.size:,} neurons, but continuation allows at most "
                    f"{MAX_NEURONS} in a delayed network"
                )
            state = jax.ShapeDtypeStruct((network.size,), float_dtype(network))
            arrays = (
                x.astype(state.dtype) for x in (*network.synapses, network.decay, network.bias)
            )
            return *arrays, Closure.trace(network.activation, state)

        return cls(trace_build(read, varied, fixed))

    @property
    def state(self) -> jax.ShapeDtypeStruct:
        """The shape and the dtype of a state."""
        return self.closure.result_shapes[3]

    def terms(self, x: Float[Array, " n"], p: Float[Array, " q"], fixed: Values) -> Terms:
        weights, delays, decay, bias, f = self.closure(
            p.astype(self.closure.argument_shapes[0].dtype), dict(fixed)
        )
        functions: list[Callable[[Array], Array]] = [lambda x: f(x).astype(x.dtype)]
        for _ in range(3):
            functions.append(_derivative(functions[-1]))
        return Terms(weights, delays, decay, bias, jnp.stack([each(x) for each in functions]))

    def expand(self, x: Float[Array, " n"], p: Float[Array, " q"], fixed: Values) -> Expansion:
        def along(change: Array) -> tuple[Terms, Terms]:
            return jax.jvp(lambda p: self.terms(x, p, fixed), (p,), (change,))

        return Expansion(x, *jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(p), dtype=p.dtype)))


def _derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


class HostFamily:
    """Expansions in NumPy's float64, from one compiled program.

    `build` must run in the user's precision: a random network would be another one in float64. So
    it gets rounded arguments, and its derivatives carry the result the rest of the way.
    """

    def __init__(self, family: DelayedFamily, fixed: Fixed):
        self.fixed, self.dtype = fixed, family.state.dtype
        # A list of arrays on the device passes through `jit` far sooner than a module does.
        leaves, structure = jax.tree.flatten(family)
        self.leaves = jax.device_put(leaves)
        self.program = program(_expand, (structure,), None, True)

    def expand(self, member: int, x: np.ndarray, p: np.ndarray) -> Expansion:
        stop_if_cancelled()
        fixed = {name: values[member] for name, values in self.fixed.items()}
        near_x, near_p = x.astype(self.dtype), p.astype(self.dtype)
        at, by = (
            Terms._make(np.asarray(array, float) for array in terms)
            for terms in self.program(self.leaves, near_x, near_p, fixed)
        )
        near = Expansion(near_x.astype(float), at, by)
        return near if self.dtype == np.float64 else moved(near, x - near_x, p - near_p)


def _expand(structure: Any, leaves: list, x: Array, p: Array, fixed: Values) -> tuple[Terms, Terms]:
    _, at, by = structure.unflatten(leaves).expand(x, p, fixed)
    # A function such as |x|^1.5 has equilibria where its higher derivatives are not finite.
    usable = (jnp.where(jnp.isfinite(f) | (np.arange(4) < 2)[:, None], f, 0) for f in (at.f, by.f))
    return at._replace(f=next(usable)), by._replace(f=next(usable))


def moved(here: Expansion, of_state: np.ndarray, of_parameters: np.ndarray) -> Expansion:
    """The expansion a short way off, to first order."""
    at = Terms._make(a + (b.T @ of_parameters).T for a, b in zip(here.at, here.by, strict=True))
    at.f[:3] += at.f[1:] * of_state
    return Expansion(here.x + of_state, at, here.by)
