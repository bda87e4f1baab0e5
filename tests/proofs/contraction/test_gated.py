import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from jaxelman.dynamics.system import flat_step
from tests.proofs.examples import gated


def cell(kind, seed, gain, **options):
    made = kind(1, 3, key=jax.random.key(seed), **options)
    return je.from_cell(jax.tree.map(lambda array: 2 * gain * array, made))


KINDS = {
    "GRU": lambda seed, gain: gated("GRU", 3, seed, gain, layers=2),
    "LSTM": lambda seed, gain: gated("LSTM", 3, seed, gain, layers=2),
    "projected": lambda seed, gain: gated("LSTM", 3, seed, gain, projection=2),
    "GRUCell": lambda seed, gain: cell(eqx.nn.GRUCell, seed, gain),
    "LSTMCell": lambda seed, gain: cell(eqx.nn.LSTMCell, seed, gain, use_bias=False),
}


@jax.jit
def steps_and_jacobians(network, states, inputs):
    def step(state, u):
        return flat_step(network, state, u)[0]

    return jax.vmap(step)(states, inputs), jax.vmap(jax.jacfwd(step))(states, inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_simulation_cannot_refute_the_box_or_the_factor(kind):
    rng, contracting = np.random.default_rng(0), 0
    for seed in range(12):
        network, bound = KINDS[kind](seed, 0.03 * 1.5**seed), rng.choice([0.1, 1, 3])
        proof = je.certify(network, input_bound=bound)
        assert proof.exists and proof.unique == (proof.contraction < 1)
        # Mostly corners, where a box is nearest to being left.
        shares = np.clip(3 * rng.normal(size=(2000, 1 + proof.box.shape[1])), -1, 1)
        states, inputs = shares[:, 1:] * proof.box[1], shares[:, :1] * bound
        following, jacobians = map(np.asarray, steps_and_jacobians(network, states, inputs))
        assert np.all(abs(following) <= proof.box[1] * (1 + 1e-14))
        if proof.unique:
            contracting += 1
            assert abs(np.linalg.eigvals(abs(jacobians[:200]))).max() <= proof.contraction
    assert 3 <= contracting < 12


def test_a_gru_has_one_box_for_all_inputs_and_an_lstm_one_for_each_bound(precision):
    gru, lstm = (je.certify(gated(kind, 4, 0, 3.0)) for kind in ("GRU", "LSTM"))
    assert gru.exists and lstm.exists and not (gru.unique or lstm.unique)
    assert gru.box.tolist() == [[-1] * 4, [1] * 4] and np.isinf(lstm.box[:, 4:]).all()
    assert "input_bound" in lstm.reason and "invariant box" in str(gru)
    near, far = (je.certify(gated("LSTM", 4, 0, 3.0), input_bound=u).box[1] for u in (1, 5))
    assert np.all(near <= far) and far.max() < np.inf


def test_a_weak_gru_has_one_orbit_for_every_input_but_no_common_factor():
    proof = je.certify(gated("GRU", 4, 0, 0.05))
    assert proof.unique and proof.contraction == 1 and "input_bound" in str(proof)
    assert proof.transient_steps(1e-3) == np.inf


def test_a_gated_memory_is_never_unique():
    # With its other gates at one half, the unit rests wherever h = tanh(1.5 h).
    arrays = {"weight_ih_l0": np.zeros((3, 1)), "weight_hh_l0": np.array([[0], [0], [3.0]])}
    assert not je.certify(je.from_torch(arrays), input_bound=0).unique
    arrays["weight_hh_l0"] /= 3
    proof = je.certify(je.from_torch(arrays), input_bound=0)
    assert proof.unique and proof.contraction == pytest.approx(0.75)


def test_batches_bad_bounds_and_other_equations():
    network = gated("GRU", 2, 0, 0.05)
    scales = np.array([1, 100, np.nan])[:, None, None]
    batch = eqx.tree_at(
        lambda net: net.layers[0].weight_hh, network, replace_fn=lambda w: w * scales
    )
    proofs = je.certify(batch, input_bound=[1.0])
    assert proofs.unique.tolist() == [True, False, False]
    assert proofs.exists.tolist() == [True, True, False]
    for bound in (-1, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="input_bound"):
            je.certify(network, input_bound=bound)

    class Doubling(eqx.nn.GRUCell):
        def __call__(self, u, h):
            return 2 * h

    doubling = je.from_cell(Doubling(1, 2, key=jax.random.key(0)))
    with pytest.raises(TypeError, match="cannot look inside"):
        je.certify(doubling)
    assert not je.certify_orbit(doubling, [[0.0]], jnp.zeros((1, 2))).attracting
