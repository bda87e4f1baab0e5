"""A network's outputs as rows of numbers, and their Jacobians for Gauss-Newton steps."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...core.checks import as_sequence
from ...models.base import AbstractNetwork, flatten_state, unroll_by_parts

Vector = Float[Array, " _"]
Run = Callable[[Vector, Vector], tuple[Vector, Vector]]  # (x, state) -> (residuals, last state)


def flat_run(
    network: AbstractNetwork, inputs: Float[Array, "time r"], state: Float[Array, " n"]
) -> tuple[Float[Array, "time m"], Float[Array, " n"]]:
    """Run one network from a flat state. Each output becomes one row."""
    outputs, end = unroll_by_parts(network, inputs, state)
    return as_rows(outputs), flatten_state(end)


def as_rows(outputs: PyTree) -> Float[Array, "time m"]:
    """Put outputs of any structure side by side."""
    return jnp.concatenate([y.reshape(len(y), -1) for y in jax.tree.leaves(outputs)], axis=1)


def as_records(
    network: AbstractNetwork, inputs: Any, outputs: Any, dtype: np.dtype
) -> tuple[Float[Array, "... time r"], Float[Array, "... time m"]]:
    """Check measured sequences against a network and each other. A vector is one channel."""
    inputs = network.as_inputs(inputs, dtype)
    outputs = as_sequence("outputs", outputs, ("time", output_size(network, inputs)), dtype)
    if inputs.shape[-2] != outputs.shape[-2]:
        raise ValueError(
            f"inputs has {inputs.shape[-2]} rows and outputs has {outputs.shape[-2]}, but the same "
            "length was expected"
        )
    return inputs, outputs


def output_size(network: AbstractNetwork, inputs: Float[Array, "... r"]) -> int:
    """The length of a row of `flat_run`."""
    if size := getattr(network, "out_size", None):
        return size
    u = jax.ShapeDtypeStruct((1, inputs.shape[-1]), inputs.dtype)
    outputs, rank = jax.eval_shape(lambda u: network(u)[0], u), len(network.batch_shape)
    return sum(math.prod(y.shape[rank:]) for y in jax.tree.leaves(outputs))


def run_jacobian(run: Run, x: Vector, state: Vector) -> tuple[Vector, Array, Array]:
    """The residuals, and the derivatives of them and of the last state.

    A derivative has a row for each entry of `x` and then of `state`.
    """
    both = jnp.concatenate([x, state])

    def along(tangent: Vector) -> tuple:
        return jax.jvp(lambda both: run(both[: len(x)], both[len(x) :]), (both,), (tangent,))

    tangents = jnp.eye(len(both), dtype=both.dtype)
    (residuals, _), (rows, ends) = jax.vmap(along, out_axes=(None, 0))(tangents)
    return residuals, rows, ends


def orbit_jacobian(run: Run, x: Vector, state: Vector) -> tuple[Vector, Float[Array, "p rows"]]:
    """The residuals on the orbit through `state`, and their derivatives as the orbit follows `x`.

    One period serves every column, where `jacfwd` of `periodic_orbit` solves for each in turn.
    """
    residuals, rows, ends = run_jacobian(run, x, state)
    p, eye = len(x), jnp.eye(len(state), dtype=state.dtype)
    # A solve with this many columns would wait for LAPACK's threads.
    shifts = ends[:p] @ jnp.linalg.inv(eye - ends[p:])
    return residuals, rows[:p] + shifts @ rows[p:]
