import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.proofs import examples
from tests.proofs.examples import neuron, opaque, random_network


def stacked(networks):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *networks)


@jax.jit
@jax.value_and_grad
def factor(A, alpha):
    return je.contraction(je.Elman.from_weights(A, np.ones((4, 1)), alpha=alpha))


@pytest.mark.parametrize("kind", ["linear ohf", "graph"])
def test_it_agrees_with_the_proof(kind):
    networks = stacked([random_network(kind, seed, 0.2 + 0.2 * seed) for seed in range(8)])
    proofs = je.certify(networks)
    assert np.allclose(je.contraction(networks), proofs.contraction, rtol=1e-5)
    assert np.allclose(je.contraction(networks, signed=False), proofs.comparison_factor, rtol=1e-9)


def test_the_papers_example_under_vmap_in_float32(float32):
    networks = stacked([examples.example_1a(), examples.example_1b()])
    found = jax.vmap(je.contraction)(networks)
    assert found.dtype == np.float32 and np.allclose(found, [0.875, 0.652984304], atol=1e-5)


def test_a_triangular_matrix_does_not_underflow_in_float32(float32):
    network = je.Elman.from_weights(np.triu(np.full((12, 12), 3.0), 1), np.ones((12, 1)), alpha=0.5)
    value, gradient = jax.value_and_grad(lambda net: je.contraction(net, signed=False))(network)
    assert value == pytest.approx(0.5, abs=1e-4) and abs(gradient.A).max() <= 1


@pytest.mark.parametrize("signs", [False, True])
def test_the_gradient_matches_finite_differences(signs):
    A, direction = np.random.default_rng(0).normal(size=(2, 4, 4)) / 3
    A = A if signs else abs(A)
    slope = (factor(A + 1e-6 * direction, 0.3)[0] - factor(A - 1e-6 * direction, 0.3)[0]) / 2e-6
    assert np.sum(factor(A, 0.3)[1] * direction) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_gradients_are_finite_at_degenerate_weights(alpha):
    orthogonal = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    for A in (np.zeros((4, 4)), np.eye(4), np.eye(4, k=1), np.ones((4, 4)), orthogonal):
        for scale in (1e-30, 1, 1e6):
            value, gradient = factor(scale * A, alpha)
            proof = je.certify(je.Elman.from_weights(scale * A, np.ones((4, 1)), alpha=alpha))
            assert np.isfinite(gradient).all() and value == pytest.approx(
                proof.contraction, 1e-3, 1e-6
            )


def test_descent_makes_a_network_provably_contracting():
    A = np.random.default_rng(1).normal(size=(4, 4))
    assert factor(A, 0.0)[0] > 1.5
    for _ in range(60):
        value, gradient = factor(A, 0.0)
        A = A - 0.1 * gradient * (value > 0.8)
    assert je.certify(je.Elman.from_weights(A, np.ones((4, 1)))).contraction < 0.801


def test_a_users_activation_under_jit_in_float32(float32):
    network = neuron(0.4, activation=je.Activation.from_named("tanh", gain=2))
    assert jax.jit(lambda net: je.contraction(net, signed=False))(network) == pytest.approx(0.8)


def test_an_activation_without_bounds_is_refused():
    with pytest.raises(ValueError, match="no known bounds"):
        je.contraction(neuron(0.5, activation=opaque(jnp.sin)))


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_a_large_reservoir_does_as_well_as_its_spectral_norm(alpha):
    A = np.random.default_rng(0).normal(size=(260, 260))
    A *= 0.99 * (1 - alpha) / np.linalg.norm(A, 2)
    network = je.Elman.from_weights(A, np.ones((260, 1)), alpha=alpha)
    proof = je.certify(network)
    assert proof.unique and proof.contraction <= alpha + 0.99 * (1 - alpha) + 1e-8
    assert proof.contraction >= abs(np.linalg.eigvals(alpha * np.eye(260) + A)).max()
