import itertools
import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from matplotlib.figure import Figure

import jaxelman as je

ROOT = scipy.optimize.brentq(lambda s: np.tanh(2 * s) - s, 0.5, 1, xtol=1e-15)
BITS = np.array(list(itertools.product([-ROOT, 0, ROOT], repeat=2)))


def pair(A, activation="tanh"):
    return je.Elman.from_weights(A, np.eye(2), activation=activation)


def nearest(points, wanted):
    return abs(np.asarray(points)[None] - wanted[:, None]).max(-1).argmin(1)


def test_two_bits_have_nine_points_with_known_linearisations(precision):
    with jax.debug_nans(True):
        found = je.fixed_points(pair(2 * np.eye(2)), [0, 0])
    order, tolerance = nearest(found.points, BITS), 32 * np.finfo(precision).eps
    assert len(found) == 9 and not found.slow and not found.continuum.any()
    np.testing.assert_allclose(found.points[order], BITS, atol=tolerance)
    np.testing.assert_allclose(found.outputs[order], BITS, atol=tolerance)
    slopes = 2 * (1 - BITS**2)
    np.testing.assert_allclose(found.multipliers[order], -np.sort(-slopes), atol=tolerance)
    assert found.unstable[order].tolist() == (BITS == 0).sum(1).tolist()
    vectors = found.eigenvectors[order]
    scaled = vectors * found.multipliers[order, None]
    np.testing.assert_allclose(slopes[..., None] * vectors, scaled, atol=tolerance)
    assert str(found).startswith("9 fixed points, 4 of them stable, and 0 slow points")
    stable = found[found.unstable == 0]
    assert len(stable) == len(stable.samples) == 4 and abs(stable.points).min() > 0.9
    assert [each.unstable.item() for each in found] == found.unstable.tolist()


def test_past_a_fold_the_vanished_pair_is_a_slow_point(precision):
    found = je.fixed_points(pair(np.diag([2, 0.5])), [[0.5, 0], [0.55, 0], [0.534, 0]])
    assert [len(each) for each in found] == [3, 1, 1] and not found[0].slow
    for each, u in zip(found[1:], (0.55, 0.534), strict=True):
        s = (-np.arctanh(0.5**0.5) - u) / 2  # where the slope of tanh(2 s + u) is 1
        np.testing.assert_allclose(each.slow.points, [[s, 0]], atol=1e-4)
        np.testing.assert_allclose(each.slow.speed, [-(0.5**0.5) - s], atol=1e-6)
        np.testing.assert_allclose(each.slow.multipliers, [[1, 0.5]], atol=1e-3)
        assert each.slow.unstable.tolist() == [0]


def test_a_triple_root_is_one_isolated_point(precision):
    found = je.fixed_points(pair(np.diag([1, 0.5])), [0, 0])
    assert len(found) == 1 and not found.continuum[0] and not found.slow
    assert abs(found.points).max() < 3 * np.finfo(precision).eps ** (1 / 3)


@pytest.mark.parametrize("starts", [None, [[0.3, 0.1]]])
def test_a_line_attractor_is_named_once(float32, starts):
    along = np.array([0.6, 0.8])
    found = je.fixed_points(
        pair(0.3 * np.eye(2) + 0.7 * np.outer(along, along), "saturating"), [0, 0], starts
    )
    assert found.dimensions.tolist() == [1] and found.unstable.tolist() == [0] and not found.slow
    assert "line attractor" in str(found) and len(found.samples[0]) > 2
    np.testing.assert_allclose(found.samples[0] @ [0.8, -0.6], 0, atol=1e-5)


def test_the_ends_of_a_relu_line_attractor_belong_to_it(float32):
    found = je.fixed_points(pair([[0.5, -0.5], [-0.5, 0.5]], "relu"), [1, 1])
    assert found.dimensions.tolist() == [1] and np.ptp(found.samples[0][:, 0]) > 1.9
    np.testing.assert_allclose(found.samples[0].sum(1), 2, atol=1e-5)


def test_a_plane_a_drift_and_a_kink(float32):
    plane = je.fixed_points(pair(np.eye(2), "saturating"), [0, 0], 64)
    assert plane.dimensions.tolist() == [2]
    drift = je.fixed_points(pair(np.diag([1, 0.5]), "saturating"), [0.01, 0], 64)
    np.testing.assert_allclose(drift.points, [[1, 0]], atol=1e-6)
    assert drift.slow.dimensions.tolist() == [1]
    np.testing.assert_allclose(drift.slow.speed, 0.01, atol=1e-6)
    # clip(2 s + 1.1) - s is least at the corner s = -1.05, where it is 0.05.
    kink = je.fixed_points(pair(np.diag([2, 0.5]), "saturating"), [1.1, 0], 64)
    np.testing.assert_allclose(kink.slow.points[:, 0], [-1.05], atol=1e-3)
    np.testing.assert_allclose(kink.slow.speed, 0.05, atol=1e-2)


def test_a_ring_around_a_source_with_a_pytree_state(float32):
    def step(state, u):
        gain = 1.25 - (state["x"] ** 2 + state["y"] ** 2) / 4
        return {name: gain * value for name, value in state.items()}, {"gain": gain}

    found = je.fixed_points(je.from_step(step, {"x": 0.0, "y": 0.0}), 0.0)
    assert found.dimensions.tolist() == [1, 0] and found.unstable.tolist() == [0, 2]
    np.testing.assert_allclose(np.hypot(*found.samples[0].values()), 1, atol=1e-5)
    np.testing.assert_allclose(found.outputs["gain"], [1, 1.25], atol=1e-5)
    assert len(je.plot.fixed_points(found, Figure().subplots()).lines) >= 5


def test_entries_of_unlike_sizes_are_each_resolved(float32):
    def step(state, u):
        return jnp.stack([0.5 * state[0] + 150, 1e-3 * jnp.tanh(2e3 * state[1])]), u

    found = je.fixed_points(je.from_step(step, [0.0, 0.0]), [0.0])
    wanted = [[300, -1e-3 * ROOT], [300, 1e-3 * ROOT], [300, 0]]
    points = found.points[np.argsort(found.points[:2, 1]).tolist() + [2]]
    np.testing.assert_allclose(points, wanted, rtol=1e-5, atol=1e-9)


def test_an_lstm_rests_where_its_run_ends(float32):
    net = je.from_cell(eqx.nn.LSTMCell(1, 3, key=jax.random.key(0)))
    inputs = np.full((200, 1), 0.5)
    h, c = net.states(inputs)
    np.testing.assert_allclose(h[1:], net(inputs)[0][:-1], atol=1e-6)
    found = je.fixed_points(net, inputs[0], (h[:8], c[:8]))
    np.testing.assert_allclose(np.hstack(found.points), [np.r_[h[-1], c[-1]]], atol=1e-6)
    assert found.eigenvectors.shape == (1, 6, 6) and found.unstable.tolist() == [0]


def test_states_broadcast_like_a_run():
    nets = je.Elman.from_weights([[[0.5]], [[0.25]]], [[1.0]], activation="identity")
    states = nets.states([1, 0, 0], state=[[[0.0]], [[4.0]]])
    wanted = [[[0, 1, 0.5], [0, 1, 0.25]], [[4, 3, 1.5], [4, 2, 0.5]]]
    np.testing.assert_allclose(states[..., 0], wanted)


def test_the_plot_shows_runs_points_and_unstable_directions(float32):
    net = pair(2 * np.eye(2))
    found = je.fixed_points(net, [0, 0])
    runs = np.array([[[-3.0, 0], [3, 0]], [[0, -1], [0, 1]]])
    for projection in (None, "3d"):
        ax = je.plot.fixed_points(found, Figure().add_subplot(projection=projection), states=runs)
        assert len(ax.lines) == 2 + found.unstable.sum() + 3
    stable = next(line for line in ax.lines if line.get_label() == "stable")
    np.testing.assert_allclose(abs(np.array(stable.get_data_3d()[:2])), ROOT, atol=1e-5)
    with pytest.raises(ValueError, match="states has shape"):
        je.plot.fixed_points(found, states=np.zeros((4, 3)))


@pytest.mark.parametrize(
    "u, starts, message",
    [
        ([0, 0, 0], None, "u has shape"),
        ([0, 0], 0, "starts is 0"),
        ([0, 0], 10**6, "over the limit"),
        ([0, 0], np.zeros((4, 3)), "starts has shape"),
        ([0, 0], np.zeros((0, 2)), "number of starts"),
    ],
)
def test_bad_arguments_are_named(u, starts, message):
    with pytest.raises(ValueError, match=message):
        je.fixed_points(pair(np.eye(2)), u, starts)


@pytest.mark.thorough
@pytest.mark.skipif("JAXELMAN_DATA" not in os.environ, reason="needs the trained networks")
def test_a_trained_gru_has_its_23_points_in_float32(float32):
    weights = dict(np.load(Path(os.environ["JAXELMAN_DATA"]) / "flip_flop_gru64.npz"))
    net = je.from_torch(weights, readout="fc")
    found = je.fixed_points(net, np.zeros(3), 1024)
    assert np.bincount(found.unstable).tolist() == [7, 10, 5, 1] and not found.continuum.any()
    assert abs(found.slow.speed - 1.73e-4).min() < 1e-6  # the corner that is no fixed point
    with jax.enable_x64(True):
        exact = je.from_torch(weights, readout="fc")
        residual = jax.jit(lambda state: exact.step(state, jnp.zeros(3))[0] - state)
        for point in found.points:
            root = scipy.optimize.root(residual, point.astype(float), tol=1e-12)
            assert abs(root.fun).max() < 1e-12 and abs(root.x - point).max() < 0.02
