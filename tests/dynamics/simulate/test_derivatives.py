import contextlib
import signal

import equinox as eqx
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import jaxelman as je
from jaxelman.dynamics.simulate.derivatives import passes

W = np.array([[0, 2], [-1.5, 0]])
HISTORY = np.array([0.5, -0.3])


def oscillator(p=0.7, q=1.1):
    return je.DelayedNetwork.from_weights(W, [[0.3, p], [q, 0]])


def chain(delay):
    return je.DelayedNetwork.from_weights([[0, 0], [1, 0]], delay, activation="identity")


@contextlib.contextmanager
def debugging_modes():
    with (
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        yield


def at_end(network, history, end=10):
    return je.simulate(network, history, [end], 1e-8, 1e-8).ys[0]


forward, reverse = jax.jacfwd(at_end, (0, 1)), jax.jacrev(at_end, (0, 1))


def test_both_modes_match_finite_differences_in_every_argument():
    point = oscillator(), jnp.array(HISTORY)
    flat, rebuild = jax.flatten_util.ravel_pytree(point)
    for mode in (forward, reverse):
        jacobian = mode(*point)
        np.testing.assert_allclose(jacobian[0].delays[:, 0, 1], [-3.2994, -1.3247], atol=1e-4)
        columns = np.hstack([leaf.reshape(2, -1) for leaf in jax.tree.leaves(jacobian)])
        for index, nudge in enumerate(1e-4 * np.eye(len(flat))):
            if flat[index] == 0 and index == 7:  # the delay of an absent link
                assert not columns[:, index].any()
                continue
            difference = at_end(*rebuild(flat + nudge)) - at_end(*rebuild(flat - nudge))
            np.testing.assert_allclose(columns[:, index], difference / 2e-4, atol=2e-5)


def test_derivatives_are_accurate_at_an_equilibrium():
    """The state alone would allow one huge step."""
    network = je.DelayedNetwork.from_weights(W, np.zeros((2, 2)), decay=0.1)
    _, in_history = reverse(network, jnp.zeros(2))
    np.testing.assert_allclose(in_history, expm(10 * (W - 0.1 * np.eye(2))), atol=1e-6)


def test_a_run_of_many_tapes_is_reversed_from_checkpoints():
    """On a limit cycle every step shifts the phase, so none can be lost unnoticed."""
    assert je.simulate(oscillator(), HISTORY, [1000], 1e-8, 1e-8).steps > 6 * 512
    gradient = reverse(oscillator(), jnp.array(HISTORY), 1000)[0].delays[:, 0, 1]
    above, below = (at_end(oscillator(0.7 + nudge), HISTORY, 1000) for nudge in (1e-5, -1e-5))
    np.testing.assert_allclose(gradient, (above - below) / 2e-5, rtol=1e-4)


def test_the_derivative_gets_a_larger_ring_than_its_run_needs():
    """The absent link has a long delay, and counts only in the derivative in its weight."""
    network = je.DelayedNetwork.from_weights(W, [[150, 0.7], [1.1, 0]])
    gradient = reverse(network, jnp.array(HISTORY), 160)[0].W[:, 0, 0]
    nudged = (
        eqx.tree_at(lambda net: net.W, network, network.W.at[0, 0].set(w)) for w in (1e-5, -1e-5)
    )
    above, below = (at_end(net, HISTORY, 160) for net in nudged)
    np.testing.assert_allclose(gradient, (above - below) / 2e-5, rtol=1e-4)


@pytest.mark.thorough
def test_a_long_derivative_shows_progress_and_hears_ctrl_c(monkeypatch):
    shares = []

    def advance(share):
        shares.append(share)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(passes, "progress_bar", lambda *_: contextlib.nullcontext(advance))
    with pytest.raises(KeyboardInterrupt):
        reverse(oscillator(), jnp.array(HISTORY), 15_000)
    assert shares[0] > 0


def test_a_delay_on_the_step_grid():
    def state(p):
        return je.simulate(oscillator(p), HISTORY, [10], step=0.1).ys[0]

    np.testing.assert_allclose(jax.jvp(state, (0.7,), (1.0,))[1], [-3.2994, -1.3247], atol=1e-4)


def test_derivative_in_a_delay_with_and_without_a_jump():
    def second(delay):
        return je.simulate(chain(delay), [[1, 0], [0, 0]], [2], initial_state=[1, 0]).ys[:, 0, 1]

    _, slopes = jax.jvp(second, (0.73,), (1.0,))
    np.testing.assert_allclose(slopes, [0.3566561597, 0.0758245379], atol=1e-6)


@pytest.mark.thorough
def test_derivatives_reach_what_functions_close_over():
    def second(values):
        amplitude, switch, level, end = values
        run = je.simulate(
            chain(3.0),
            lambda t: level * jnp.array([1, 0]),
            end[None],
            inputs=lambda t: (t < switch) * (1 + amplitude * jnp.sin(20 * t)),
            switch_times=switch[None],
        )
        return run.ys[0, 1]

    def exact(values):
        amplitude, switch, level, end = values
        wave = ((jnp.exp((1 + 20j) * switch) - 1) / (1 + 20j)).imag
        return level + jnp.exp(-end) * (jnp.exp(switch) - 1 + amplitude * wave - level)

    values = jnp.array([0.0, 0.8, 0.4, 2.0])
    for mode in (jax.jacfwd, jax.grad):
        np.testing.assert_allclose(mode(second)(values), jax.grad(exact)(values), atol=1e-6)


@pytest.mark.thorough
def test_derivative_in_the_time_of_a_jump_in_the_history(float32):
    """x' = -x(t - 2) loses as much as the history lasts."""
    network = je.DelayedNetwork.from_weights([[-1]], 2, decay=0, activation="identity")

    def state(p):
        return je.simulate(network, lambda t: t < -p, [2], switch_times=[-p]).ys[0, 0]

    with debugging_modes():
        np.testing.assert_allclose(jax.jvp(state, (0.7,), (1.0,)), [-1.3, 1], atol=1e-5)
        np.testing.assert_allclose(jax.grad(state)(0.7), 1, atol=1e-5)


@pytest.mark.thorough
def test_a_pulse_is_seen_under_jit_vmap_and_grad(float32):
    """It is seen though its height is zero, and no debugging mode objects."""
    network = je.DelayedNetwork.from_weights([[0]], 1)

    def state(height, start):
        def inputs(t):
            return jnp.where((t > start) & (t < start + 0.1), height, 0)

        return je.simulate(network, 0, [200], inputs=inputs, capacity=64).ys[0, 0]

    starts = np.array([197.13, 198.5], np.float32)
    with debugging_modes():
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(state)))(jnp.arange(2.0), starts)
    exact = np.exp(starts - 200) * np.expm1(0.1)
    np.testing.assert_allclose([values, slopes], [exact * [0, 1], exact], atol=2e-4)


def test_a_failed_member_does_not_spoil_the_gradient_under_jit():
    """The members come from `vmap`, and fill several tiles."""

    def second(network, delay):
        network = eqx.tree_at(lambda net: net.delays, network, delay.reshape(1, 1))
        return je.simulate(network, [1, 0], [2], fill=0.0, capacity=128).ys[0, 1]

    def loss(network, delays):
        return jax.vmap(second, (None, 0))(network, delays).sum() / 100

    delays = jnp.tile(jnp.array([0.73, -1, jnp.nan]), 100)
    value, (gradient, in_delays) = jax.jit(jax.value_and_grad(loss, (0, 1)))(chain(1.0), delays)
    np.testing.assert_allclose([value, gradient.W[1, 0]], 0.5021524982, atol=1e-7)
    np.testing.assert_allclose(100 * in_delays, [0.3566561597, 0, 0] * 100, atol=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.thorough
def test_derivatives_pass_through_a_continued_run():
    def state(p):
        first = je.simulate(oscillator(p), HISTORY, [4.3], resumable=True)
        return je.simulate(oscillator(p), first, [10], resumable=False).ys[0]

    np.testing.assert_allclose(jax.jvp(state, (0.7,), (1.0,))[1], [-3.2994, -1.3247], atol=1e-4)
    np.testing.assert_allclose(jax.grad(lambda p: state(p)[0])(0.7), -3.2994, atol=1e-4)
