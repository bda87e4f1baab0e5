"""Random Elman networks, and the optimistix solver that the benchmarks compare with."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import jaxelman as je

ALPHA, INPUTS, MILD, STRONG, RESIDUAL = 0.3, 2, 0.5, 3.0, 1e-11


class Ensemble(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    u: np.ndarray

    @classmethod
    def draw(cls, n, period, count, gain):
        random = np.random.default_rng([n, period])
        A = random.normal(size=(count, n, n)) * gain / np.sqrt(n)
        B = random.normal(size=(count, n, INPUTS))
        return cls(A, B, random.normal(size=(period, INPUTS)))

    def head(self, count):
        return Ensemble(self.A[:count], self.B[:count], self.u)

    def on_device(self):
        return jax.device_put(self)

    def networks(self, alpha=ALPHA):
        return je.Elman.from_weights(self.A, self.B, alpha=alpha)

    def solved(self, states, alpha=ALPHA):
        """Which members' states close to within RESIDUAL, by NumPy's own arithmetic."""
        states = np.asarray(states)
        following = alpha * states + np.tanh(states @ self.A.mT + self.u @ self.B.mT)
        return abs(following - np.roll(states, -1, 1)).max((1, 2)) < RESIDUAL


def period_map(A, B, u, state, alpha=ALPHA):
    return jax.lax.scan(lambda s, u: (alpha * s + jnp.tanh(A @ s + B @ u), s), state, u)


def optimistix_orbit(A, B, u, alpha=ALPHA):
    """Newton shooting from rest, for one network."""
    solution = optimistix.root_find(
        lambda state, weights: period_map(*weights, state, alpha)[0] - state,
        optimistix.Newton(rtol=RESIDUAL, atol=RESIDUAL),
        jnp.zeros(len(A)),
        (A, B, u),
        max_steps=30,
        throw=False,
    )
    return period_map(A, B, u, solution.value, alpha)[1]


@jax.jit
def optimistix_orbits(A, B, u, alpha=ALPHA):
    return jax.vmap(optimistix_orbit, (0, 0, None, None))(A, B, u, alpha)
