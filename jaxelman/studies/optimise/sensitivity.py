"""A network's outputs as rows of numbers, and their Jacobians for Gauss-Newton steps.

On an orbit the first state s follows the unknowns x, so as to keep `s = P(x, s)` for the period
map P. By the implicit function theorem,

    ds/dx = (I - ∂P/∂s)⁻¹ ∂P/∂x

A Jacobian here has a column for each entry of x, and then one for each entry of s.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...core.checks import as_sequence
from ...models.base import AbstractNetwork, flatten_state, unroll_by_parts
from ...models.offers import is_built_in

Vector = Float[Array, " _"]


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
    channels = output_size(network, inputs.shape[-1], dtype)
    outputs = as_sequence("outputs", outputs, ("time", channels), dtype)
    if inputs.shape[-2] != outputs.shape[-2]:
        raise ValueError(
            f"inputs has {inputs.shape[-2]} rows and outputs has {outputs.shape[-2]}, but the same "
            "length was expected"
        )
    return inputs, outputs


def output_size(network: AbstractNetwork, in_size: int, dtype: np.dtype) -> int:
    """The length of a row of `flat_run`."""
    if is_built_in(network) and (size := getattr(network, "out_size", None)):
        return size
    u = jax.ShapeDtypeStruct((1, in_size), dtype)
    outputs = jax.eval_shape(lambda u: AbstractNetwork.__call__(network, u)[0], u)
    batch_axes = len(network.batch_shape)
    return sum(math.prod(y.shape[batch_axes:]) for y in jax.tree.leaves(outputs))


def value_and_jacobian(function: Callable[[Vector], PyTree], x: Vector) -> tuple[PyTree, PyTree]:
    """`function(x)` and its Jacobian, from one pass in forward mode."""

    def twice(x: Vector) -> tuple[PyTree, PyTree]:
        value = function(x)
        return value, value

    jacobian, value = jax.jacfwd(twice, has_aux=True)(x)
    return value, jacobian


def orbit_shifts(
    period_jacobian: Float[Array, "n q"], invert: Callable[[Array], Array] = jnp.linalg.inv
) -> Float[Array, "n p"]:
    """ds/dx, from the Jacobian of the period map."""
    n, q = period_jacobian.shape
    by_unknowns, by_state = jnp.split(period_jacobian, [q - n], axis=1)
    # A solve with this many columns would wait for LAPACK's threads.
    return invert(jnp.eye(n, dtype=by_state.dtype) - by_state) @ by_unknowns


def along_orbit(
    jacobian: Float[Array, "*rows q"], shifts: Float[Array, "n p"]
) -> Float[Array, "*rows p"]:
    """A derivative in x alone, when the first state follows x by `orbit_shifts`."""
    by_unknowns, by_state = jnp.split(jacobian, [shifts.shape[1]], axis=-1)
    return by_unknowns + by_state @ shifts


def orbit_jacobian(
    run: Callable[[Vector, Vector], tuple[Vector, Vector]], x: Vector, state: Vector
) -> tuple[Vector, Float[Array, "rows p"]]:
    """The residuals on the orbit through `state`, and their Jacobian as the orbit follows `x`.

    `run(x, state)` gives the residuals of one period and its last state. That one period serves
    every column, where `jacfwd` of `periodic_orbit` solves for each in turn.
    """
    (residuals, _), (rows, period_jacobian) = value_and_jacobian(
        lambda both: run(both[: len(x)], both[len(x) :]), jnp.concatenate([x, state])
    )
    return residuals, along_orbit(rows, orbit_shifts(period_jacobian))
