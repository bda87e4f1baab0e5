"""Each call beside plain NumPy, on states whose entries differ in scale by up to 1e8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.dynamics.attractors.regimes import follow
from tests.dynamics.cases import ensemble, float64_is_thorough, in_units, jacobians, run_periods


def cases():
    """Each is a network, and the same one's weights, orbit and exponents in units of 1."""
    weights, inputs, u = ensemble(4, 3, 12, gain=0.6, seed=1)
    for seed, (A, B) in enumerate(zip(weights, inputs, strict=True)):
        if seed % 3 == 0:
            A = np.tril(A)
        if seed % 2:  # the smallest entry is slow, and no other moves it
            A[0], B[0] = [0.98, 0, 0, 0], B[0] / 100
        units = 10.0 ** np.sort(np.random.default_rng(seed).uniform(-4, 4, 4))
        states = run_periods(A, B, u, 0, 1000)[0]
        first, second, third = jacobians(A, B, u, 0, states)
        exponents = np.log(abs(np.linalg.eigvals(third @ second @ first))) / 3
        yield in_units(A, B, units), (A, B, u), units, states, np.sort(exponents)[::-1]


@pytest.mark.optimised
@float64_is_thorough
def test_orbits_and_their_exponents(precision):
    error = 1e-3 if precision == np.float32 else 1e-9
    for network, (_, _, u), units, states, exponents in cases():
        orbit = je.periodic_orbit(network, u)
        assert orbit.settled
        assert_allclose(orbit.states / units, states, atol=error * abs(states).max(0).min())
        near = je.periodic_orbit(network, u, cycle=1.01 * units * states)
        assert_allclose(near.states / units, states, atol=error * abs(states).max(0).min())
        assert_allclose(je.floquet(network, u, orbit).exponents, exponents, atol=error)
        assert_allclose(je.leading_exponent(network, u, orbit), exponents[0], atol=error)
        assert_allclose(je.lyapunov(network, u), exponents, atol=2e-3)
        assert_allclose(follow(network, u).exponent, exponents[0], atol=max(error, 1e-5))


@float64_is_thorough
def test_gradients(precision):
    @jax.jit
    @jax.grad
    def slope(u, A, B, units):
        return (je.periodic_orbit(in_units(A, B, units), u).states / units).sum()

    for _, (A, B, u), units, _, _ in cases():
        ahead, behind = (run_periods(A, B, u + shift, 0, 1000)[0].sum() for shift in (1e-6, -1e-6))
        found = slope(u, A, B, units).sum()
        assert_allclose(found, (ahead - behind) / 2e-6, 1e-3 if precision == np.float32 else 1e-6)


def test_a_large_output_does_not_hide_a_slow_neuron(float32):
    network = je.OHFElman.from_weights([[0.98]], [[0.01]], [[1.0]], [[0.5]], output_bias=1e5)
    u = np.array([[1.0], [0.0]])
    expected = run_periods(np.array([[0.98]]), np.array([[0.01]]), u, 0, 2000)[0]
    assert_allclose(je.periodic_orbit(network, u).states[:, :1], expected, rtol=1e-4)


def test_a_large_entry_does_not_merge_orbits(float32):
    def step(state, u):
        return jnp.stack([0.5 * state[0] + 150, 0.1 * jnp.tanh(20 * state[1])]), state

    orbits = je.find_orbits(je.from_step(step, np.zeros(2)), [[0.0]])
    assert list(orbits.stable) == [True, True, False]
    ends = [orbit.states[0] for orbit in orbits]
    assert_allclose(ends, [[300, -0.0957504], [300, 0.0957504], [300, 0]], rtol=1e-5, atol=1e-9)
    assert_allclose(orbits.shares, [0.5, 0.5, 0], atol=0.05)
