"""Networks with known answers, and a simulation in NumPy to compare with."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je

# For a slow test that takes the fixture `precision`. Its run in float32 is the harder one.
float64_is_thorough = pytest.mark.parametrize(
    "precision", ["float32", pytest.param("float64", marks=pytest.mark.thorough)], indirect=True
)


def neuron(weight):
    """s' = tanh(weight s + u). An array of weights makes a batch."""
    return je.Elman.from_weights(np.asarray(weight, float)[..., None, None], [[1.0]])


def column(*values):
    return np.array(values, float)[:, None]


def ensemble(n, period, count, gain, seed=0):
    """Weights A and B, and one input for all."""
    random = np.random.default_rng(seed)
    A = random.normal(size=(count, n, n)) * gain / np.sqrt(n)
    return A, random.normal(size=(count, n, 2)), random.normal(size=(period, 2))


def run_periods(A, B, u, alpha, periods, state=None):
    """The states of the last period, and the state after it."""
    state = np.zeros(A.shape[:-1]) if state is None else state
    drives = np.einsum("...ij,kj->k...i", B, u)
    for _ in range(periods):
        states = []
        for drive in drives:
            states.append(state)
            state = alpha * state + np.tanh(np.einsum("...ij,...j->...i", A, state) + drive)
    return np.stack(states, -2), state


def residual(A, B, u, alpha, states):
    following = alpha * states + np.tanh(states @ A.mT + u @ B.mT)
    return abs(following - np.roll(states, -1, -2)).max((-2, -1))


def jacobians(A, B, u, alpha, states):
    slopes = 1 - np.tanh(states @ A.mT + u @ B.mT) ** 2
    return alpha * np.eye(A.shape[-1]) + slopes[..., None] * A[..., None, :, :]


def delay_line(taps, weight=0.1):
    """A linear neuron that an input reaches through `taps` delays, and that feeds three more."""
    A = np.eye(taps + 4, k=-1)
    A[taps, taps] = weight
    return je.Elman.from_weights(A, np.eye(taps + 4, 1), activation="identity")


def in_units(A, B, units):
    """The network `s' = tanh(A s + B u)`, with entry i of its state multiplied by `units[i]`."""
    A, B, units = (jnp.asarray(part) for part in (A, B, units))
    return je.from_step(lambda s, u: (units * jnp.tanh(A @ (s / units) + B @ u), s), 0 * units)
