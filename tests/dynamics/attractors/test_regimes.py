import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.dynamics.attractors.attractor import Regime
from jaxelman.dynamics.attractors.merging import attractor_labels
from jaxelman.dynamics.attractors.regimes import follow
from tests.dynamics.cases import delay_line, ensemble

MEMBERS = 400  # every batch of the planar maps has this size, so that they share their programs


def planar_map(state, u):
    """The logistic map, Hénon's, a neuron, or the delayed logistic map. u[1] is the parameter."""
    (x, y), (kind, p) = state, u
    maps = [
        (p * x * (1 - x), 0 * y),
        (1 - p * x * x + y, 0.3 * x),
        (jnp.tanh(p * x + 0.5), 0 * y),
        (p * x * (1 - y), x),
    ]
    return jnp.array(maps)[kind.astype(int)], x


LOGISTIC, HENON, NEURON, DELAYED_LOGISTIC = range(4)


def follow_map(kind, parameters, starts=None):
    inputs = np.stack(np.broadcast_arrays(kind, np.resize(parameters, MEMBERS)), -1)[:, None]
    start = [0, 0] if kind in (HENON, NEURON) else [0.3, 0.3]
    starts = np.resize(start if starts is None else starts, (MEMBERS, 2))
    found = follow(je.from_step(planar_map, np.zeros(2)), inputs.astype(float), starts)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(parameters)], found)


def test_slow_attraction_and_rounding_leave_the_least_period(precision):
    rates = [2.9, 2.999, 3.001, 3.402, 3.4494, 3.4496, 3.544, 3.5442, 3.5643, 3.83]
    assert list(follow_map(LOGISTIC, rates).multiple) == [1, 1, 2, 2, 2, 4, 4, 8, 8, 3]
    assert list(follow_map(HENON, [1.26, 1.014]).multiple) == [14, 4]
    assert list(follow_map(NEURON, [-1.058]).multiple) == [1]
    slow = follow_map(LOGISTIC, [3.4494])
    assert_allclose(slow.exponent, np.log(abs(4 + 2 * 3.4494 - 3.4494**2)) / 2, rtol=0.05)


@pytest.mark.optimised
@pytest.mark.parametrize("kind, low, high", [(LOGISTIC, 2.8, 4), (HENON, 0.2, 1.4)])
def test_both_precisions_agree_and_find_no_torus(kind, low, high):
    parameters = np.linspace(low, high, MEMBERS).astype(np.float32)
    double = follow_map(kind, parameters)
    with jax.enable_x64(False):
        single = follow_map(kind, parameters)
    assert ((single.regime == double.regime) & (single.multiple == double.multiple)).mean() >= 0.99
    for found in single, double:
        assert Regime.quasiperiodic not in found.regime
        assert (found.regime == Regime.unresolved).mean() < 0.01
        assert (found.exponent[found.multiple > 0] < 0).all()
        assert found.regime[-1] == Regime.chaotic
        assert_allclose(found.exponent[-1], np.log(2) if kind == LOGISTIC else 0.419, atol=0.03)


def test_near_a_bifurcation_a_regime_is_right_or_unresolved(precision):
    offsets = np.concatenate([-np.logspace(-2, -6, 40), np.logspace(-6, -2, 40)])
    for rate, before in (3, 1), (1 + np.sqrt(6), 2):
        found = follow_map(LOGISTIC, rate + offsets)
        is_right = found.multiple == np.where(offsets < 0, before, 2 * before)
        assert (is_right | (found.regime == Regime.unresolved)).all()
        assert is_right[abs(offsets) > 2e-4].all()
    # The delayed logistic map's fixed point gives way to a torus at 2.
    found = follow_map(DELAYED_LOGISTIC, 2 + offsets)
    is_right = found.regime == np.where(offsets < 0, Regime.periodic, Regime.quasiperiodic)
    assert (is_right | (found.regime == Regime.unresolved)).all()
    assert is_right[abs(offsets) > 1e-3].all()


def test_a_cycle_that_rounding_doubles_is_one_attractor(precision):
    starts = np.random.default_rng(0).uniform(-0.2, 0.2, (16, 2))
    found = follow_map(HENON, np.full(16, 1.014), starts)
    inputs = jnp.array([[HENON, 1.014]])
    assert set(attractor_labels(je.from_step(planar_map, np.zeros(2)), inputs, found).tolist()) == {
        0
    }


@pytest.mark.thorough
def test_both_precisions_agree_on_strong_networks():
    A, B, u = (part.astype(np.float32) for part in ensemble(4, 3, 1000, gain=3))
    double = follow(je.Elman.from_weights(A.astype(float), B.astype(float)), u.astype(float))
    with jax.enable_x64(False):
        single = follow(je.Elman.from_weights(A, B), u)
    assert np.mean(np.asarray(single.regime) == np.asarray(double.regime)) >= 0.99
    assert {Regime.chaotic, Regime.quasiperiodic} <= set(single.regime.tolist())


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_an_unstable_rest_is_left(float32, activation):
    # Two neurons that flip, or that grow on one side of relu's kink; and two that decay.
    A = np.array([[[-2, 0], [0, -2]] if activation == "tanh" else [[2, 0], [0, 2]], np.eye(2) / 2])
    found = follow(je.Elman.from_weights(A, np.ones((2, 1)), activation=activation), [[0.0]])
    left = Regime.subharmonic if activation == "tanh" else Regime.diverged
    assert found.regime.tolist() == [left, Regime.periodic]


def test_a_delay_line_adds_no_exponent(float32):
    found = follow(delay_line(20), [[1.0], [0.0]])
    assert found.regime == Regime.periodic
    assert_allclose(found.exponent, np.log(0.1), atol=1e-4)


def test_creeping_runs_end_in_their_own_basins(float32):
    # Two bistable units with time constants of 20,000 steps and more, and ten that follow them.
    leak = np.array([3e-5, 5e-5, *[0.5] * 10], np.float32)
    weights = np.zeros((12, 12), np.float32)
    weights[:2, :2] = 2 * np.eye(2)
    weights[2:, :2] = np.random.default_rng(0).normal(size=(10, 2))

    def step(state, u):
        return state + leak * (jnp.tanh(weights @ state + u) - state), state[:2]

    network = je.from_step(step, np.zeros(12, np.float32))
    starts = np.random.default_rng(1).uniform(-1, 1, (24, 12)).astype(np.float32)
    ends = follow(network, [[0.0]], starts)
    assert (ends.regime == Regime.periodic).all()
    # The positive root of x = tanh(2 x). Rounding stops so slow a unit within a percent of it.
    assert_allclose(ends.state[:, :2], 0.957504 * np.sign(starts[:, :2]), atol=0.01)
