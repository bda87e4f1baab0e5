import functools

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column, delay_line, ensemble, jacobians, neuron
from tests.proofs.examples import INPUTS, example_1b


def test_small_multipliers_survive_a_long_product():
    rotation = np.array([[0.6, -0.8], [0.8, 0.6]])
    network = je.Elman.from_weights(rotation @ np.diag([1.5, 0.5]) @ rotation.T, np.ones((2, 1)))
    u = np.zeros((100, 1))
    spectrum = je.floquet(network, u, je.periodic_orbit(network, u))
    assert_allclose(spectrum.exponents, np.log([1.5, 0.5]), atol=1e-12)
    assert_allclose(spectrum.multipliers, [1.5**100, 0.5**100], rtol=1e-10)
    assert not spectrum.stable


def test_a_batch_equals_high_precision_eigenvalues():
    A, B, u = ensemble(4, 40, 9, gain=0.7)
    network = je.Elman.from_weights(A, B, alpha=0.2)
    orbit = je.periodic_orbit(network, u)
    expected = []
    with mpmath.workdps(150):
        for factors in jacobians(A, B, u, 0.2, np.asarray(orbit.states)):
            product = mpmath.fprod(mpmath.matrix(factor.tolist()) for factor in factors[::-1])
            values = mpmath.eig(product, right=False)
            expected.append(sorted((float(mpmath.log(abs(z))) / 40 for z in values), reverse=True))
    assert_allclose(je.floquet(network, u, orbit).exponents, expected, atol=1e-9)
    assert_allclose(je.floquet(network, u, orbit)[3].exponents, expected[3], atol=1e-9)
    assert_allclose(je.leading_exponent(network, u, orbit), np.array(expected)[:, 0], atol=1e-9)


@pytest.mark.parametrize("n, period", [(128, 64), (256, 8)])
def test_a_large_network_keeps_its_smallest_multipliers(n, period):
    (A,), (B,), u = ensemble(n, period, 1, gain=0.7)
    network = je.Elman.from_weights(A, B)
    orbit = je.periodic_orbit(network, u)
    factors = jacobians(A, B, u, 0, np.asarray(orbit.states))
    exponents = je.floquet(network, u, orbit).exponents
    assert_allclose(exponents.sum(), np.linalg.slogdet(factors)[1].mean(), rtol=0, atol=1e-8)
    # The smallest multipliers are the largest of the inverse.
    inverse = np.linalg.eigvals(functools.reduce(np.matmul, np.linalg.inv(factors)))
    assert_allclose(exponents[-1], -np.log(abs(inverse).max()) / period, rtol=0, atol=1e-8)


@pytest.mark.parametrize("repeats", [1, 2])
def test_exponents_are_per_step(repeats):
    network, u = example_1b(), np.tile(INPUTS, (repeats, 1))
    expected = np.log([0.17356287239876849, 0.1414090895882032, 0.13843408553734014]) / 3
    assert_allclose(je.floquet(network, u, je.periodic_orbit(network, u)).exponents, expected)
    assert_allclose(je.lyapunov(network, u, periods=4000), expected, atol=1e-9)


def test_the_leading_exponent_serves_as_a_loss_beside_a_failed_member():
    def exponents(shift):
        network, u = neuron([0.5, 1, 0.8]), column(0)
        network = je.Elman.from_weights(network.A + shift, network.B)
        orbit = je.periodic_orbit(network, u)
        spectrum = je.floquet(network, u, orbit, fill=0.0)
        return spectrum.exponents.sum() + 2 * je.leading_exponent(network, u, orbit, fill=0.0).sum()

    # At the origin, the exponent is the logarithm of the weight.
    assert_allclose(jax.jit(jax.grad(exponents))(0.0), 3 * (1 / 0.5 + 1 / 0.8), rtol=1e-10)


def test_an_orbit_of_another_period_is_refused():
    orbit = je.periodic_orbit(example_1b(), INPUTS)
    with pytest.raises(ValueError, match="inputs has 2 rows, but the orbit's period is 3"):
        je.floquet(example_1b(), INPUTS[:2], orbit)


@pytest.mark.parametrize("period", [1, 60])
def test_a_delay_line_has_multipliers_of_zero(precision, period):
    network, u = delay_line(100), np.ones((period, 1))
    orbit = je.periodic_orbit(network, u)
    exponents = je.floquet(network, u, orbit).exponents
    assert_allclose(exponents, [np.log(0.1), *[-np.inf] * 103], rtol=1e-4)
    assert_allclose(je.leading_exponent(network, u, orbit), np.log(0.1), rtol=1e-4)


def test_a_chain_of_equal_neurons_keeps_their_multiplier(float32):
    A = 0.5 * np.eye(12) + np.eye(12, k=-1)
    network = je.Elman.from_weights(A, np.eye(12, 1), activation="identity")
    spectrum = je.floquet(network, [[1.0]], je.periodic_orbit(network, [[1.0]]))
    assert_allclose(spectrum.multipliers, 0.5, rtol=1e-5)
