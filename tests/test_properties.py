"""What must hold for any network, on seeded random ones of several kinds."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.proofs.examples import random_network

INPUTS = np.random.default_rng(0).normal(size=(5, 1))


@pytest.fixture(params=["mixed", "linear ohf", "graph"])
def networks(request):
    return [random_network(request.param, seed, gain=0.4) for seed in range(9)]


def stacked(networks):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *networks)


def test_batched_equals_looped(networks):
    looped = [je.periodic_orbit(network, INPUTS).outputs for network in networks]
    assert_allclose(je.periodic_orbit(stacked(networks), INPUTS).outputs, looped, atol=1e-9)
    simulated = [network(np.tile(INPUTS, (400, 1)))[0][-5:] for network in networks]
    assert_allclose(looped, simulated, atol=1e-9)


def test_indexing_undoes_stacking(networks):
    batch = stacked(networks)
    assert eqx.tree_equal(jax.device_get([*batch]), jax.device_get(networks))
    assert eqx.tree_equal(batch[np.arange(9) % 4 == 1], stacked(networks[1::4]))


def test_a_vector_is_one_channel(networks):
    orbit = je.periodic_orbit(networks[0], INPUTS[:, 0].tolist())
    assert eqx.tree_equal(orbit, je.periodic_orbit(networks[0], INPUTS))
    assert je.certify_orbit(networks[0], INPUTS[:, 0], orbit).exists


def test_gradients_equal_finite_differences(networks):
    def loss(params):
        return (je.periodic_orbit(eqx.combine(params, rest), INPUTS).outputs ** 2).mean()

    def moved(shift):
        return loss(jax.tree.map(lambda leaf, step: leaf + shift * step, params, direction))

    rng = np.random.default_rng(1)
    for network in networks[:3]:
        params, rest = eqx.partition(network, je.trainable(network))
        direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
        slopes = jax.tree.map(np.vdot, jax.grad(loss)(params), direction)
        assert_allclose(sum(jax.tree.leaves(slopes)), (moved(1e-6) - moved(-1e-6)) / 2e-6, 1e-5)


def test_saved_equals_loaded(networks, tmp_path):
    for network in *networks[:3], jax.device_put(stacked(networks)):
        je.save(tmp_path / "network.safetensors", network)
        assert eqx.tree_equal(je.load(tmp_path / "network.safetensors"), network)
