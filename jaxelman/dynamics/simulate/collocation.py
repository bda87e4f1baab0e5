"""The polynomials of one step: Radau IIA collocation, with the step's start as an extra node.

The stages lie at the zeros of P_5 - P_4, where P_k is the Legendre polynomial on the step. The
method is L-stable and has order 9 (Hairer and Wanner, Solving Ordinary Differential Equations II,
section IV.5). Between the nodes its polynomial has order 6.

Arrays of values have the nodes along their first axis.
"""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import legendre, polynomial

from ...batching.hardware.target import on_cpu

DEGREE = 5
_NEXT_HIGHEST_SHARE = 0.1  # about the ratio of successive coefficients in a smooth step

# Polynomials are written in a position that runs from -1 to 1, which keeps them well conditioned.
_POSITIONS = np.append(-1, legendre.legroots([0] * (DEGREE - 1) + [-1, 1]).real)
_POSITIONS[-1] = 1
NODES = (_POSITIONS + 1) / 2

# Matrices from values at the nodes to: the coefficients of their polynomial, those of its integral
# from the start of a step of length 1, and its two highest Legendre coefficients.
_TO_POLYNOMIAL = np.linalg.inv(polynomial.polyvander(_POSITIONS, DEGREE))
TO_INTEGRAL = polynomial.polyint(_TO_POLYNOMIAL, lbnd=-1) / 2
_TO_TAIL = np.linalg.inv(legendre.legvander(_POSITIONS, DEGREE))[-2:]

# From values at the nodes to their integral up to each node.
TO_RUNNING_INTEGRAL = polynomial.polyvander(_POSITIONS, DEGREE + 1) @ TO_INTEGRAL

# The Runge-Kutta matrix A: the integrals of the stages' Lagrange polynomials up to each stage.
RADAU = (
    polynomial.polyval(
        _POSITIONS[1:],
        polynomial.polyint(
            np.linalg.inv(polynomial.polyvander(_POSITIONS[1:], DEGREE - 1)), lbnd=-1
        ),
    ).T
    / 2
)


def _resolvent_coefficients() -> tuple[np.ndarray, np.ndarray]:
    """The adjugate and the determinant of I + z A as polynomials in z (Faddeev and LeVerrier)."""
    determinant = np.poly(-RADAU).real
    adjugate = [np.eye(DEGREE)]
    for coefficient in determinant[1:-1]:
        adjugate.append(coefficient * np.eye(DEGREE) - RADAU @ adjugate[-1])
    # The step's start needs no solving: give it a row and a column of zeros.
    return np.pad(adjugate, ((0, 1), (1, 0), (1, 0))), determinant


_ADJUGATE, _DETERMINANT = _resolvent_coefficients()


def mix(matrix: np.ndarray, values: Float[Array, "k *shape"]) -> Float[Array, "m *shape"]:
    """Apply a constant matrix along the first axis."""
    if not on_cpu():  # a GPU fuses this with its neighbours, and a matrix product with nothing
        columns = matrix.T.astype(values.dtype).reshape(*matrix.T.shape, *[1] * (values.ndim - 1))
        return functools.reduce(operator.add, map(jnp.multiply, columns, values))
    return jnp.tensordot(matrix.astype(values.dtype), values, 1, precision="highest")


def horner(coefficient: Callable[[int], Array], count: int, position: Array) -> Array:
    """The polynomial whose k-th coefficient is `coefficient(k)`."""
    value = coefficient(count - 1)
    for power in reversed(range(count - 1)):
        value = value * position + coefficient(power)
    return value


def node_times(width: Float[Array, ""]) -> Float[Array, " nodes"]:
    """The times of a step's nodes, from its start."""
    return width * NODES.astype(width.dtype)


def interpolate(values: Float[Array, "nodes *shape"], fraction: Array) -> Float[Array, "*shape"]:
    """The polynomial through `values`, at a fraction of the step."""
    basis = horner(_TO_POLYNOMIAL.astype(values.dtype).__getitem__, DEGREE + 1, 2 * fraction - 1)
    return values[0] + sum(basis[k] * (values[k] - values[0]) for k in range(1, DEGREE + 1))


def largest(values: Float[Array, "nodes *shape"]) -> Float[Array, "*shape"]:
    """The largest magnitude over the nodes. Unlike `max`, this fuses with its neighbours."""
    return functools.reduce(jnp.maximum, map(abs, values))


def roughness(values: Float[Array, "nodes *shape"]) -> Float[Array, "*shape"]:
    """An estimate of how far a function strays from the polynomial through its values.

    It takes two coefficients, because either one vanishes for a kink in an unlucky place.
    """
    next_highest, highest = (
        sum(float(row[k]) * (values[k] - values[0]) for k in range(1, DEGREE + 1))
        for row in _TO_TAIL
    )
    return jnp.abs(highest) + _NEXT_HIGHEST_SHARE * jnp.abs(next_highest)


def decay_filter(z: Float[Array, "n #lanes"], transposed: bool = False) -> Callable[[Array], Array]:
    """The map from g at the nodes to y, where y = g - z ∫ y over a step of length 1, and g(0) = 0.

    It is rational in z and tends to zero as z grows, so no decay is too stiff.
    """
    # Dividing above and below by (1 + |z|)^DEGREE prevents overflow.
    unit = 1 / (1 + abs(z))
    powers = [(z * unit) ** k * unit ** (DEGREE - k) for k in range(DEGREE + 1)]

    def evaluate(coefficients: np.ndarray) -> Array:
        columns = coefficients.T.astype(z.dtype)[..., None, None]
        return jnp.asarray(sum(columns[..., k, :, :] * power for k, power in enumerate(powers)))

    inverse = evaluate(_ADJUGATE.mT if transposed else _ADJUGATE) / evaluate(_DETERMINANT)
    return lambda g: functools.reduce(
        operator.add, (inverse[node] * g[node] for node in range(1, DEGREE + 1))
    )
