import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column, ensemble, neuron, residual, run_periods
from tests.proofs.examples import INPUTS, A, B, example_1b

quietly = pytest.mark.filterwarnings("ignore::jaxelman.NumericalWarning")


@quietly
@pytest.mark.parametrize(
    "n, period, alpha", [(3, 3, 0.0), pytest.param(4, 8, 0.5, marks=pytest.mark.thorough)]
)
def test_strong_gains_reach_the_orbit_of_the_run_from_rest(n, period, alpha):
    A, B, u = ensemble(n, period, 2003, gain=3)
    orbit = je.periodic_orbit(je.Elman.from_weights(A, B, alpha=alpha), u)
    states, success = np.asarray(orbit.states), np.asarray(orbit.success)
    simulated, end = run_periods(A, B, u, alpha, 3000 // period)
    settles = abs(end - simulated[:, 0]).max(1) < 1e-11
    assert 0.3 < settles.mean() < 0.95
    assert (abs(states - simulated).max((1, 2))[settles] < 1e-7).mean() >= 0.995
    assert np.asarray(orbit.settled)[settles].mean() >= 0.995
    assert success.mean() >= 0.995
    assert residual(A, B, u, alpha, states)[success].max() < 1e-11
    assert np.isnan(states[~success]).all()


@pytest.mark.parametrize(
    "period, first, log_multiplier",
    [(4, -0.019999333, 2.7716), (16, -0.041252338, 11.0750), (64, -0.049326386, 44.2828)],
)
def test_a_guess_finds_an_unstable_orbit(period, first, log_multiplier):
    u = 0.05 * np.cos(2 * np.pi * np.arange(period) / period)[:, None]
    orbit = je.periodic_orbit(neuron(2), u, guess=[0.0])
    spectrum = je.floquet(neuron(2), u, orbit)
    assert_allclose(orbit.states[0, 0], first, atol=1e-9)
    assert_allclose(spectrum.exponents[0] * period, log_multiplier, atol=1e-4)
    assert not spectrum.stable and not orbit.settled


def test_a_guessed_cycle_finds_a_long_saddle(monkeypatch):
    # So little memory makes the elimination work in segments, the last one padded.
    monkeypatch.setattr("jaxelman.dynamics.orbits.cyclic._MAX_KEPT_BYTES", 0)
    random = np.random.default_rng(1)
    A, planted = np.array([[2.5, 0.4], [0.3, 0.2]]), random.uniform(-0.3, 0.3, (1003, 2))
    u = np.arctanh(np.roll(planted, -1, 0)) - planted @ A.T
    draft = planted + 0.02 * random.normal(size=planted.shape)
    orbit = je.periodic_orbit(je.Elman.from_weights(A, np.eye(2)), u, cycle=draft)
    assert_allclose(orbit.states, planted, atol=1e-12)


def test_a_start_chooses_the_basin():
    orbit = je.periodic_orbit(neuron(2), column(0), start=column(-0.01, 0.01))
    assert_allclose(orbit.states[:, 0, 0], [-0.9575040240772687, 0.9575040240772687], atol=1e-11)
    assert orbit.settled.all()


@quietly
def test_a_slow_passage_is_not_an_orbit():
    u, start = 0.532839975353552 + 1e-8, column(-(0.5**0.5), -(0.5**0.5))
    near = je.periodic_orbit(neuron(2), column(u), guess=start)
    assert not np.any(near.success & (near.states[:, 0, 0] < 0))
    state = je.periodic_orbit(neuron(2), column(u), start=start).states[0, 0, 0]
    assert state > 0.9 and abs(np.tanh(2 * state + u) - state) < 1e-12


def test_a_linear_output_loop_is_exact_even_if_unstable_and_reports_a11():
    loops = np.array([0.3, 2.0, 0.75, -1.25])  # with gamma, the last two give 1 and -1
    network = je.OHFElman.from_weights([[0.5]], [[1.0]], [[2.0]], loops[:, None, None], gamma=0.25)
    u = column(0.4, -0.4)
    with pytest.warns(je.NumericalWarning, match="2 of 4 failed.*A11"):
        orbit = je.periodic_orbit(network, u)
    assert list(orbit.result == je.Reason.singular) == [False, False, True, True]
    s = run_periods(np.array([[0.5]]), np.ones((1, 1)), u, 0, 100)[0][:, 0]
    for member, factor in enumerate(loops[:2] + 0.25):
        r = np.linalg.solve([[-factor, 1], [1, -factor]], 2 * s[::-1])
        assert_allclose(orbit.states[member], np.stack([s, r], 1), atol=1e-12)


def test_a_drift_is_no_orbit():
    integrator = je.Elman.from_weights([[[1.0]], [[0.5]]], [[1.0]], activation="identity")
    with pytest.warns(je.NumericalWarning, match="1 of 2 failed"):
        orbit = je.periodic_orbit(integrator, column(1), fill=0.0)
    assert_allclose(orbit.states[:, 0, 0], [0, 2], atol=1e-11)
    assert list(orbit.success) == [False, True]


def test_float32_does_not_depend_on_the_batch(float32):
    weights = ensemble(3, 3, 10_000, gain=0.5)[0]
    weights[4321] = A
    crowd = je.Elman.from_weights(weights, B, alpha=0.5, activation="sigmoid")
    alone, among = (je.periodic_orbit(network, INPUTS) for network in (example_1b(), crowd))
    assert among.success.all() and among.states.dtype == np.float32
    assert_allclose(among[4321].states, alone.states, atol=1e-5)
    assert_allclose(alone.states[-1], [1.8399920, 1.6146242, 1.3689764], atol=1e-5)


def test_a_few_members_that_never_settle_are_solved_in_their_places():
    weights, flipping = np.full(20_001, 0.5), [0, 10_000, 10_001, 20_000]
    weights[flipping] = -2, -3, -4, -5
    orbit = je.periodic_orbit(neuron(weights), column(0.1))
    states = np.asarray(orbit.states)[:, 0, 0]
    assert_allclose(np.tanh(weights * states + 0.1), states, atol=1e-12)
    assert list(np.flatnonzero(~orbit.settled)) == flipping


def test_batch_axes_broadcast_and_agree_with_vmap():
    A, B, u = ensemble(2, 2, 3, gain=0.5)
    alphas, inputs = np.array([0.0, 0.4]), np.stack([u, 2 * u, -u])

    def states(A, alpha, u):
        return je.periodic_orbit(je.Elman.from_weights(A, B[0], alpha=alpha), u).states

    expected = [
        [run_periods(a, B[0], u, alpha, 300)[0] for a, u in zip(A, inputs, strict=True)]
        for alpha in alphas
    ]
    mapped = jax.jit(jax.vmap(jax.vmap(states, (0, None, 0)), (None, 0, None)))
    assert_allclose(states(A, alphas[:, None], inputs), expected, atol=1e-11)
    assert_allclose(mapped(A, alphas, inputs), expected, atol=1e-11)


def test_an_empty_selection_gives_empty_results():
    networks, u = neuron([0.5, 0.6])[np.zeros(2, bool)], column(0.1, 0.2)
    orbit = je.periodic_orbit(networks, u)
    assert orbit.states.shape == networks(u)[0].shape == (0, 2, 1)
    assert (
        je.floquet(networks, u, orbit).exponents.shape == je.lyapunov(networks, u).shape == (0, 1)
    )
    assert je.leading_exponent(networks, u, orbit).shape == je.contraction(networks).shape == (0,)
    assert "states (0, 2, 1)" in repr(orbit)


def test_one_orbit_cannot_be_indexed_and_takes_any_limit_of_periods():
    orbit = je.periodic_orbit(neuron(0.5), column(0.1), max_periods=10**12)
    assert orbit.success
    with pytest.raises(TypeError, match="one result, with no batch"):
        _states, _outputs = orbit


def test_a_large_network_with_a_long_period(float32):
    A, B, u = ensemble(256, 8192, 1, gain=0.5)
    orbit = je.periodic_orbit(je.Elman.from_weights(A[0], B[0], alpha=0.3), u)
    assert residual(A[0], B[0], u, 0.3, np.asarray(orbit.states, float)) < 1e-5


def test_a_traced_nan_is_a_result_code():
    code = jax.jit(lambda u: je.periodic_orbit(neuron(0.5), u).result.code)(column(jnp.nan))
    assert code == je.Reason.invalid


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"inputs": [[1.0, 2.0]]}, "inputs has shape"),
        ({"inputs": [[np.nan]]}, r"inputs\[0, 0\] is nan"),
        ({"guess": [0.0, 0.0]}, "guess has shape"),
        ({"cycle": [[0.0], [0.0]]}, "cycle has shape"),
        ({"guess": [0.0], "cycle": [[0.0]]}, "guess and cycle"),
        ({"guess": [0.0], "settled_only": True}, "takes start, not guess"),
        ({"rtol": -1}, "rtol is -1"),
        ({"max_periods": 0}, "max_periods is 0"),
        ({"inputs": np.zeros((3, 1, 1))}, "do not broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        je.periodic_orbit(neuron([0.5, 0.6]), **{"inputs": [[0.0]], **arguments})


def test_a_search_can_give_up_where_the_run_does_not_settle():
    network = je.Elman.from_weights([[[0.5]], [[-1]], [[2]]], [[1]], activation="identity")
    with pytest.warns(je.NumericalWarning, match="2 of 3 failed"):
        orbit = je.periodic_orbit(network, column(1), settled_only=True)
    assert [*map(int, orbit.result)] == [0, je.Reason.not_converged, je.Reason.diverged]
    assert_allclose(orbit.states[:, 0, 0], [2, np.nan, np.nan])
