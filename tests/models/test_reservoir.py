import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxelman as je

RNG = np.random.default_rng(0)
W, W_IN, READOUT = 0.2 * RNG.normal(size=(5, 5)), RNG.normal(size=(5, 2)), RNG.normal(size=(3, 5))
LEAK, BIAS, INPUTS = RNG.uniform(0.2, 1, 5), RNG.normal(size=5), RNG.normal(size=(7, 2))


def plain_states(W=W):
    h, states = np.zeros(5), []
    for u in INPUTS:
        h = (1 - LEAK) * h + LEAK * np.tanh(W @ h + W_IN @ u + BIAS)
        states.append(h)
    return np.array(states)


@pytest.mark.parametrize("activation", ["tanh", lambda z: jnp.tanh(z)])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix])
def test_a_run_follows_the_equations(convert, activation):
    net = je.Reservoir.from_weights(convert(W), convert(W_IN), LEAK, BIAS, None, activation)
    np.testing.assert_allclose(net(INPUTS)[0], plain_states())
    np.testing.assert_allclose(net.states(INPUTS)[1:], plain_states()[:-1])


def test_the_readout_the_graph_and_a_tile_agree_with_them():
    net = je.Reservoir.from_weights(W, W_IN, LEAK, BIAS, (READOUT, [1, 2, 3]))
    for form in (net, net.as_layered()):
        outputs, state = form(INPUTS)
        np.testing.assert_allclose(outputs, plain_states() @ READOUT.T + [1, 2, 3])
        np.testing.assert_allclose(state, plain_states()[-1])
    gains = np.linspace(0, 1, 64)[:, None, None]
    tile = je.Reservoir.from_weights(
        gains * je.SparseMatrix(scipy.sparse.coo_array(W)), W_IN, LEAK, BIAS
    )
    np.testing.assert_allclose(tile(INPUTS)[0][21], plain_states(W / 3))


def test_it_equals_reservoirpy():
    nodes = pytest.importorskip("reservoirpy.nodes")
    theirs = nodes.Reservoir(50, lr=0.3, sr=0.9, seed=0)
    wanted = theirs.run(INPUTS)
    ours = je.Reservoir.from_weights(theirs.W, theirs.Win, theirs.lr, theirs.bias)
    np.testing.assert_allclose(ours(INPUTS)[0], wanted, atol=1e-14)


def test_the_echo_state_property_and_an_orbit_are_proved(float32):
    rotation = np.linalg.qr(W)[0]
    net = je.Reservoir.from_weights(0.9 * rotation, W_IN, leak=0.3)
    proof = je.certify(net)
    assert proof.exists and proof.unique and proof.contraction < 0.7 + 0.3 * 0.9 + 1e-3
    assert je.certify_orbit(net, INPUTS, je.periodic_orbit(net, INPUTS)).exists
    assert not je.certify(je.Reservoir.from_weights([[1.5]], [[1.0]], leak=0.1)).unique


@pytest.mark.parametrize("size, density", [(30, 0.1), (600, 0.01)])
def test_a_draw_has_its_radius_density_and_scale(size, density):
    keys = jax.random.split(jax.random.key(0))
    nets = je.Reservoir(2, size, [[0.5], [1.2]], density, input_scale=0.1, key=keys)
    assert nets.batch_shape == (2, 2) and 0.09 < abs(nets.W_in).max() <= 0.1
    assert isinstance(nets.W, je.SparseMatrix) == (size == 600)
    one, alone = nets[1, 1], je.Reservoir(2, size, 1.2, density, key=keys[1])
    np.testing.assert_array_equal(np.asarray(one.W), np.asarray(alone.W))
    assert np.mean(np.asarray(one.W) != 0) == pytest.approx(density)
    assert abs(np.linalg.eigvals(np.asarray(one.W))).max() == pytest.approx(1.2, rel=1e-4)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"leak": 0}, "leak"),
        ({"leak": [0.5, 0.5]}, "leak has shape"),
        ({"W": W[:3]}, "square"),
        ({"W_in": scipy.sparse.csr_array(W_IN.T)}, "W_in has shape"),
        ({"readout": READOUT.T}, "readout has shape"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        je.Reservoir.from_weights(**{"W": W, "W_in": W_IN} | changes)


def test_clipping_changes_only_the_leaks_that_are_out_of_range():
    net = je.Reservoir.from_weights(W, W_IN)
    leak = (
        eqx.tree_at(lambda net: net.leak, net, np.array([1, 0.5, 1.5, 0, -1])).clip_factors().leak
    )
    assert leak[:3].tolist() == [1, 0.5, 1] and np.all((0 < leak[3:]) & (leak[3:] < 1e-6))
