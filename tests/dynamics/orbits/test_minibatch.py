"""One network with a minibatch of inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.dynamics.orbits.minibatch import Minibatch
from jaxelman.dynamics.tolerance import Tolerance
from tests.dynamics.cases import float64_is_thorough, in_units

N_STATES = 12
random = np.random.default_rng(0)
A = random.normal(size=(N_STATES, N_STATES)) / np.sqrt(N_STATES)
B, C = random.normal(size=(N_STATES, 2)), random.normal(size=(2, N_STATES))


def burn_in(A, alpha, inputs, periods, xp=np):
    """The states of the last period, by NumPy or by a scan that JAX can differentiate."""

    def step(state, u):
        return alpha * state + xp.tanh(state @ A.T + u @ B.T), state

    state, rows = xp.zeros((len(inputs), N_STATES)), xp.tile(inputs, (1, periods, 1)).swapaxes(0, 1)
    if xp is jnp:
        return jax.lax.scan(step, state, rows)[1][-inputs.shape[1] :].swapaxes(0, 1)
    states = []
    for u in rows:
        state, before = step(state, u)
        states = [*states[1 - inputs.shape[1] :], before]
    return np.stack(states, 1)


def loss(A, alpha, inputs):
    orbit = je.periodic_orbit(je.Elman.from_weights(A, B, C, alpha), inputs, fill=0.0)
    return jnp.sin(orbit.outputs).sum() + 0.1 * orbit.states[..., 0, :].sum()


def loss_by_burn_in(A, alpha, inputs, periods):
    states = burn_in(A, alpha, inputs, periods, jnp)
    return jnp.sin(jnp.tanh(states @ A.T + inputs @ B.T) @ C.T).sum() + 0.1 * states[:, 0].sum()


def assert_close(found, expected, error):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(one, other, rtol=0, atol=error * abs(other).max())


@pytest.mark.optimised
@pytest.mark.parametrize("members, period", [(5, 3), (110, 100)])
def test_the_gradient_is_that_of_a_long_burn_in(precision, members, period):
    inputs = np.random.default_rng(1).normal(size=(members, period, 2)).astype(precision)
    ours = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    for alpha in 0.2, 0.97:
        point = (0.5 * (1 - alpha) * A).astype(precision), precision.type(alpha), inputs
        with jax.enable_x64(True):
            exact = jax.value_and_grad(loss_by_burn_in, (0, 1, 2))
            expected = jax.device_get(exact(*(p.astype(float) for p in point), 2400 // period))
        assert_close(ours(*point), expected, 2e-4 if precision == np.float32 else 1e-9)


def test_forward_mode_second_order_and_vmap():
    inputs = np.random.default_rng(1).normal(size=(5, 3, 2))

    def curvature(function):
        return jax.jit(lambda A: jax.jvp(jax.value_and_grad(function), (A,), (A.T,)))(0.3 * A)

    mapped = curvature(lambda A: jax.vmap(loss, (None, None, 0))(A, 0.3, inputs).sum())
    assert_close(mapped, curvature(lambda A: loss_by_burn_in(A, 0.3, inputs, 60)), 1e-9)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_failed_member_adds_nothing_to_the_gradient(float32, mapped):
    inputs = np.random.default_rng(1).normal(size=(5, 3, 2)).astype(np.float32)
    inputs[2, 1, 0] = np.nan
    each = jax.vmap(loss, (None, None, 0)) if mapped else loss
    found = jax.jit(jax.grad(lambda A, inputs: each(A, 0.3, inputs).sum()))(0.3 * A, inputs)
    assert_close(found, jax.grad(loss_by_burn_in)(0.3 * A, 0.3, np.delete(inputs, 2, 0), 60), 1e-4)


@pytest.mark.parametrize("copies", [(), (300,)], ids=["shared", "own weights"])
@float64_is_thorough
def test_slow_runs_reach_their_own_orbits_and_the_others_get_one(precision, copies):
    # Several attractors, and some runs that never settle.
    weights, alpha = 0.2 * (A + 0.7 * np.eye(N_STATES)), 0.9
    inputs = np.random.default_rng(2).normal(size=(300, 3, 2)).astype(precision)
    network = je.Elman.from_weights(weights * np.ones((*copies, 1, 1)), B, alpha=alpha)
    orbit = jax.jit(je.periodic_orbit)(network, inputs)
    early, late = (burn_in(weights, alpha, inputs, periods) for periods in (1000, 1001))
    settles = abs(late - early).max((1, 2)) < 1e-9
    assert 0.3 < settles.mean() < 1 and orbit.success.mean() > 0.99
    assert (abs(orbit.states - late).max((1, 2))[settles] < 1e-2).mean() > 0.995
    assert np.asarray(orbit.settled)[settles].mean() > 0.995


def test_a_small_slow_entry_is_judged_on_its_own_scale(float32):
    weights, drive = 0.3 * A, B.copy()
    weights[0], drive[0] = 0.99 * np.eye(N_STATES)[0], B[0] / 200
    units, u = np.logspace(-4, 4, N_STATES), np.array([[1.0, 0], [0, 0.5]])
    state = np.zeros(N_STATES)
    for row in np.tile(u, (3000, 1)):
        state = np.tanh(weights @ state + drive @ row)
    orbit = je.periodic_orbit(in_units(weights, drive, units), u)
    assert_allclose(orbit.states[0] / units, state, rtol=1e-3)


def test_integrators_have_no_isolated_orbit(float32):
    weights = np.stack([np.eye(N_STATES), 0.3 * A])
    inputs = np.array([[[1.0, 0], [-1, 0]], np.zeros((2, 2))])

    @jax.jit
    def codes(A):
        return je.periodic_orbit(je.Elman.from_weights(A, B, activation="identity"), inputs).result

    assert (codes(weights[0]) == je.Reason.singular).all()
    assert (codes(weights[1]) == je.Reason.success).all()


def test_entries_that_are_small_by_chance_do_not_keep_runs_going():
    # Among so many entries, some are near zero wherever in the period the runs are stopped.
    drive = np.random.default_rng(3).normal(size=(64, 40, 200))
    runs = Minibatch(
        lambda states, k: (0.5 * states + jnp.asarray(drive)[:, k], None),
        period=40,
        tolerance=Tolerance(1e-12, 0.0),
        is_linear=True,
    )
    settled = jax.jit(runs.settle, static_argnums=1)(jnp.zeros((64, 200)), 50)
    assert settled.found.all() and settled.periods <= 3
    assert_allclose(settled.states[:, 0], 0.5 ** np.arange(40)[::-1] @ drive, atol=1e-10)
