"""A delayed network near one state and one value of its parameters.

    x' = F(x) = -decay x + A(0) f(x) + bias,    A(z) = Σ_k weights[k] exp(-z delays[k])

Its characteristic matrix is `Δ(z) = diag(z + decay) - A(z) diag(f'(x))`. The arrays are NumPy's
along a branch, and JAX's in `locate_bifurcation`.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Inexact

Vector = Inexact[Array | np.ndarray, " n"]
Root = complex | Array
Matrix = Inexact[Array | np.ndarray, "n n"]


class Terms(NamedTuple):
    """The numbers in the equation, or their derivatives by q parameters along a first axis."""

    weights: Float[Array | np.ndarray, "*q K n n"]
    delays: Float[Array | np.ndarray, "*q K n n"]
    decay: Float[Array | np.ndarray, "*q n"]
    bias: Float[Array | np.ndarray, "*q n"]
    f: Float[Array | np.ndarray, "*q 4 n"]  # the activations and their first three derivatives


class Expansion(NamedTuple):
    """The terms `at` the state x, and their derivatives `by` the varied parameters."""

    x: Vector
    at: Terms
    by: Terms

    @property
    def xp(self) -> ModuleType:
        return self.x.__array_namespace__()

    def links(self, z: Root) -> Matrix:
        """A(z)."""
        return (self.at.weights * self.xp.exp(-z * self.at.delays)).sum(0)

    def matrix(self, z: Root) -> Matrix:
        """Δ(z)."""
        return self.xp.diag(z + self.at.decay) - self.links(z) * self.at.f[1]

    def matrix_slopes(
        self, z: Root, v: Vector
    ) -> tuple[Matrix, Vector, Inexact[Array | np.ndarray, "n q"]]:
        """The derivatives of `Δ(z) v` by x, by z and by the parameters."""
        at, by, sent = self.at, self.by, self.at.f[1] * v
        turns = self.xp.exp(-z * at.delays)
        links = (at.weights * turns).sum(0)
        by_z = v + (at.weights * at.delays * turns).sum(0) @ sent
        moved_links = ((by.weights - z * at.weights * by.delays) * turns).sum(1)
        by_parameters = by.decay * v - moved_links @ sent - (by.f[:, 1] * v) @ links.T
        return -links * (at.f[2] * v), by_z, by_parameters.T

    def velocity(self) -> Vector:
        """F."""
        return self.at.weights.sum(0) @ self.at.f[0] + self.at.bias - self.at.decay * self.x

    def velocity_slopes(self) -> Float[Array | np.ndarray, "n _"]:
        """The derivatives of F by x and by the parameters."""
        at, by, total = self.at, self.by, self.at.weights.sum(0)
        moved = by.weights.sum(1) @ at.f[0] + by.f[:, 0] @ total.T + by.bias - by.decay * self.x
        return self.xp.concatenate([total * at.f[1] - self.xp.diag(at.decay), moved.T], 1)

    def relative_velocity(self) -> float | Array:
        """The largest entry of F over the sizes of its terms, to which rounding is relative."""
        at, x = self.at, abs(self.x)
        terms = abs(at.weights).sum(0) @ (abs(at.f[0]) + abs(at.f[1]) * x)
        terms += abs(at.bias) + abs(at.decay) * x
        return (abs(self.velocity()) / self.xp.where(terms > 0, terms, 1)).max()

    def units(self, typical: Vector) -> tuple[Vector, Vector]:
        """The sizes of x and of f(x), if the activations' values are at least these."""
        at, where, links = self.at, self.xp.where, abs(self.at.weights).sum(0)
        values = self.xp.maximum(abs(at.f[0]), typical)
        rates = abs(at.decay) + links @ abs(at.f[1])
        states = abs(self.x) + (links @ values + abs(at.bias)) / where(rates > 0, rates, np.inf)
        return where(states > 0, states, 1), where(values > 0, values, 1)
