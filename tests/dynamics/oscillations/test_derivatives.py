import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxelman as je
from tests.dynamics.oscillations.cases import circle_map, neuron


def central_differences(function, x, step=1e-5):
    changes = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in changes])


@pytest.mark.optimised
def test_the_period_and_the_radius_of_a_circle(float32):
    def frequency_and_radius(parameters):
        wave = je.oscillation(circle_map(*parameters))
        return jnp.array([wave.frequency, jnp.linalg.norm(wave(1.7))])

    found = jax.jit(jax.jacrev(frequency_and_radius))(jnp.array([0.09, 0.37, 0.5]))
    np.testing.assert_allclose(found, [[0.5, 1, 0.09], [1 / 0.6, 0, 0]], atol=1e-4)


def test_the_derivative_reaches_weights_delays_and_inputs():
    def loss(x):
        network = neuron(x[0], x[1], decay=x[2])
        wave = je.oscillation(network, x[3], guess=[[1], [0], [-1], [0]], period=5.0)
        return wave.period + wave(0.7)[0] + abs(wave.harmonics[2, 0])

    x = np.array([2.0, -2.0, 1.0, 0.2])
    np.testing.assert_allclose(jax.grad(loss)(x), central_differences(loss, x), rtol=1e-6)


@pytest.mark.thorough
def test_a_forced_response_has_first_and_second_derivatives_in_its_frequency():
    network = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")

    def gain(w):
        wave = je.oscillation(network, lambda t: jnp.cos(w * t), 2 * np.pi / w)
        return abs(wave.state_harmonics[1, 0])

    def exact(w):
        return 1 / abs(jnp.exp(1j * w) - 0.5)

    for derivative in jax.jacfwd, jax.hessian:
        np.testing.assert_allclose(derivative(gain)(0.8), derivative(exact)(0.8), rtol=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("mapped", [False, True])
def test_a_member_that_fails_spoils_no_shared_gradient(mapped):
    def periods(weight, delays):
        return je.oscillation(neuron(delays, weight), fill=0.0).period

    def total(weight, delays):
        return (jax.vmap(periods, (None, 0)) if mapped else periods)(weight, delays).sum()

    by_weight, by_delays = jax.jit(jax.grad(total, (0, 1)))(-2.0, jnp.array([2.0, 0.5]))
    expected = central_differences(lambda x: periods(*x), np.array([-2.0, 2.0]))
    np.testing.assert_allclose([by_weight, *by_delays], [*expected, 0], rtol=1e-6)


@pytest.mark.thorough
def test_the_exponent_has_no_derivative_that_could_pass_for_zero():
    assert np.isnan(jax.grad(lambda delay: je.oscillation(neuron(delay)).exponent)(2.0))


@pytest.mark.thorough
def test_the_delays_of_a_mam_are_trained_to_a_period(float32):
    def mam(delays):
        return je.MAM.from_weights([[0, 2], [-1.5, 0]], delays, fields=(1, 1))

    delays, optimiser = jnp.array([[0, 1.0], [1.5, 0]]), optax.sgd(0.03)

    @jax.jit
    def train(delays, state):
        gradient = jax.grad(lambda delays: (je.oscillation(mam(delays)).period - 12) ** 2)(delays)
        updates, state = optimiser.update(gradient, state)
        return delays + updates, state

    state = optimiser.init(delays)
    for _ in range(20):
        delays, state = train(delays, state)
    run = je.simulate(mam(delays), 0.1, 300 + np.array([0, 3, 12, 15.0])).ys
    np.testing.assert_allclose(run[2:], run[:2], atol=1e-3)
    assert abs(run[1] - run[0]).max() > 0.5
