"""A network with sparse weights does what the same one with dense weights does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxelman as je

N, RNG = 14, np.random.default_rng(0)
W = 0.4 * RNG.normal(size=(N, N)) * (RNG.random((N, N)) < 0.15)
W[2] = 0.2 * RNG.normal(size=N)  # a hub, which takes extra rows
DELAYS = RNG.uniform(0.3, 1.5, (N, N)) * (W != 0)
B, INPUTS, HISTORY = RNG.normal(size=(N, 1)), RNG.normal(size=(5, 1)), RNG.normal(size=N)
SPARSE = scipy.sparse.csr_array(W)


def ring(size):
    return scipy.sparse.csr_array(
        (np.full(size, 0.5), (np.arange(size), np.arange(-1, size - 1) % size))
    )


@pytest.mark.thorough
def test_runs_orbits_and_their_gradients():
    def loss(net):
        return (je.periodic_orbit(net, INPUTS).outputs ** 2).sum() + net(INPUTS)[0].sum()

    sparse, dense = (je.Elman.from_weights(A, B, alpha=0.2) for A in (SPARSE, W))
    (value, found), (wanted, whole) = map(eqx.filter_value_and_grad(loss), (sparse, dense))
    np.testing.assert_allclose(value, wanted)
    on_links = sparse.A.with_values(found.A.values).todense()
    np.testing.assert_allclose(on_links, whole.A * (W != 0), atol=1e-9)
    assert je.certify(sparse).contraction == je.certify(dense).contraction


@pytest.mark.thorough
def test_a_sweep_scales_sparse_weights(float32):
    def table(matrix):
        def build(gain):
            return je.Reservoir.from_weights(gain * matrix, B, leak=0.5), INPUTS

        return je.sweep_grid(build, {"gain": np.linspace(0.1, 1, 10)})

    sparse, dense = table(BCOO.fromdense(W)), table(W)
    assert (sparse.regime == "periodic").all()
    np.testing.assert_allclose(sparse.exponent, dense.exponent, atol=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("shared", [True, False])
def test_delayed_runs(shared):
    ts, histories = np.linspace(0, 4, 5), np.array([HISTORY, -HISTORY / 2])
    sparse = je.DelayedNetwork.from_weights(
        SPARSE, 0.7 if shared else scipy.sparse.coo_array(DELAYS)
    )
    dense = je.DelayedNetwork.from_weights(W, 0.7 if shared else DELAYS)
    np.testing.assert_array_equal(sparse.synapses, dense.synapses)
    found, wanted = (je.simulate(net, histories, ts).ys for net in (sparse, dense))
    np.testing.assert_allclose(found, wanted, atol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("delays", [0.7, DELAYS], ids=["shared", "own"])
def test_delayed_gradients_match_finite_differences(delays):
    net = je.DelayedNetwork.from_weights(SPARSE, delays)
    params, rest = eqx.partition(net, je.trainable(net, delays=True))

    def loss(params):
        run = je.simulate(
            eqx.combine(params, rest), [HISTORY, -HISTORY], [3.0], rtol=1e-9, atol=1e-9
        )
        return (run.ys**2).sum()

    change = jax.tree.map(lambda leaf: 1e-5 * RNG.uniform(size=leaf.shape), params)
    ahead, behind = (
        loss(jax.tree.map(lambda x, d, s=s: x + s * d, params, change)) for s in (1, -1)
    )
    slope = sum(map(jnp.vdot, *map(jax.tree.leaves, (jax.grad(loss)(params), change))))
    np.testing.assert_allclose(slope, (ahead - behind) / 2, rtol=1e-4)


def test_a_long_ring_of_synapses_stays_sparse(float32):
    size = 5000
    links = [
        (i, (i + 1) % size, weight, 1.0 + (weight < 0)) for i in range(size) for weight in (2, -1)
    ]
    net = je.DelayedNetwork.from_synapses(links)
    assert max(leaf.size for leaf in jax.tree.leaves(net)) == len(links)
    # Until the first delay each neuron hears (2 - 1) tanh 0.5.
    wanted = np.tanh(0.5) + (0.5 - np.tanh(0.5)) * np.exp(-1)
    np.testing.assert_allclose(je.simulate(net, 0.5, [1.0]).ys, wanted, atol=1e-5)
    with pytest.raises(ValueError, match="5,000 x 10,000"):
        je.equilibria(net)


def test_a_large_network_has_orbits_and_an_exponent_but_no_proof(float32):
    size = 20_000
    net = je.Elman.from_weights(ring(size), np.ones((size, 1)), activation="identity")
    orbit = je.periodic_orbit(net, [[1.0]])
    np.testing.assert_allclose(orbit.states, 2, rtol=1e-5)
    np.testing.assert_allclose(je.lyapunov(net, [[1.0]], 40, count=1), np.log(0.5), rtol=1e-4)
    for call in (
        lambda: je.certify(net),
        lambda: je.fixed_points(net, [1.0]),
        lambda: je.floquet(net, [[1.0]], orbit),
        lambda: je.lyapunov(net, [[1.0]]),
        lambda: je.find_orbits(net, [[1.0]]),
        lambda: je.periodic_orbit(net, [[1.0]], guess=orbit.states[0]),
    ):
        with pytest.raises(ValueError, match="20,000 x 20,000"):
            call()


def test_a_sparse_mam_has_no_link_inside_a_field():
    stored_zero = scipy.sparse.coo_array(([2.0, 3.0, 0.0], ([0, 2, 0], [2, 1, 1])), shape=(3, 3))
    assert je.MAM.from_weights(stored_zero, 1.0, (2, 1)).W.is_link.sum() == 2
    with pytest.raises(ValueError, match=r"W\[2, 1\] must be 0"):
        je.MAM.from_weights(stored_zero, 1.0, (1, 2))
