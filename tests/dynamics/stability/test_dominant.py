import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxelman as je

N = 520


def at_the_origin(batch_shape, size, success=True):
    """The orbit that a network with no bias has under no input."""
    zeros, success = jnp.zeros((*batch_shape, 1, size)), jnp.broadcast_to(success, batch_shape)
    return je.Orbit(zeros, zeros, zeros[..., 0, 0], success, je.Result(1 - success), success, 1)


@pytest.mark.thorough
def test_large_networks_have_the_exponents_and_gradients_of_dense_eigenvalues(float32):
    random = np.random.default_rng(0)
    crowded = 0.9 * random.normal(size=(N, N)) / np.sqrt(N)
    links = random.uniform(0.5, 1, N)
    ring = np.roll(np.diag(links), 1, 0)
    delay_line = np.diag(0.1 * (np.arange(N) == 0)) + np.eye(N, k=-1)
    matrices = jnp.asarray(np.stack([crowded, ring, delay_line, 0 * ring, np.nan * ring]))
    orbit = at_the_origin((5,), N, np.arange(5) < 4)

    def exponents(A):
        each = je.leading_exponent(je.Elman.from_weights(A, np.ones((N, 1))), [0], orbit, fill=7)
        return each.sum(), each

    gradient, found = jax.jit(jax.grad(exponents, has_aux=True))(matrices)
    values, left, right = scipy.linalg.eig(crowded, left=True)
    k = abs(values).argmax()
    expected = [np.log(abs(values[k])), np.log(links).mean(), np.log(0.1), -np.inf, 7]
    assert_allclose(found, expected, atol=2e-5)
    w, v = left[:, k].conj(), right[:, k]
    assert_allclose(gradient[0], (np.outer(w, v) / (w @ v * values[k])).real, atol=1e-4)
    assert_allclose((gradient[1] * ring).sum(0), 1 / N, rtol=0.01)
    assert_allclose(gradient[2, 0, 0], 10, rtol=1e-4)
    assert not gradient[3:].any()


def test_a_large_networks_exponent_and_gradient_form_no_jacobian():
    size, pattern = 2000, np.random.default_rng(0).choice([-1.0, 1.0], 2000)

    def exponent(gain):
        def step(state, u):
            return 0.2 * jnp.roll(state, 1) * (pattern > 0) + gain * jnp.tanh(state.mean()), state

        network = je.from_step(step, np.zeros(size))
        return je.leading_exponent(network, [0.0], at_the_origin((), size))

    lowered = jax.jit(jax.value_and_grad(exponent)).lower(0.6)
    assert not re.search(f"{size}x(1x)?{size}", lowered.as_text())
    value, slope = lowered.compile()(0.6)
    # The eigenvalue solves gain * mean((μ - S)⁻¹ 1) = 1, where S is the masked shift.
    shifted = [np.ones(size)]
    for _ in range(40):
        shifted.append(0.2 * np.roll(shifted[-1], 1) * (pattern > 0))
    terms = np.mean(shifted, 1) * np.exp(-value * np.arange(1, 42))
    assert_allclose(0.6 * terms.sum(), 1, rtol=1e-9)
    assert_allclose(slope, terms.sum() / (0.6 * terms @ np.arange(1, 42)), rtol=1e-7)
