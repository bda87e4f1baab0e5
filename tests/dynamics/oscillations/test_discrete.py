import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxelman as je
from tests.dynamics.oscillations.cases import circle_map, distance_to_curve, neuron, rotor


def long_run(network, u, steps=20_000, state=None):
    return network.states(np.full((steps, 1), u), state)


def test_a_circle_is_found_from_its_unstable_centre(precision):
    wave = je.oscillation(circle_map(0.09, 0.37, twist=0.5))
    close = {"rtol": 1e-9 if precision == "float64" else 2e-5}
    np.testing.assert_allclose(wave.period, 2 * np.pi / 0.415, **close)
    np.testing.assert_allclose(wave.harmonics[1], [0.3], **close)
    np.testing.assert_allclose(wave(wave.period / 8), [0.3 / 2**0.5] * 2, **close)
    np.testing.assert_allclose(wave.exponent, np.log(0.82), rtol=1e-4)
    assert wave.stable and wave.multipliers is None and wave.period.dtype == precision


def test_an_unstable_circle_is_found_from_a_guess():
    def guess(t):
        return 1.1 * jnp.array([jnp.cos(0.4 * t), jnp.sin(0.4 * t)])

    wave = je.oscillation(circle_map(1.1, 0.37), guess=guess, period=2 * np.pi / 0.4)
    found = wave.frequency, wave.harmonics[1, 0], wave.exponent
    np.testing.assert_allclose(found, [0.37, np.sqrt(1.1), np.log(1.2)], rtol=1e-6)
    assert wave.success and not wave.stable


def test_each_state_of_the_curve_steps_to_the_one_a_step_later(float32):
    network = rotor(1.2, 0.9)
    wave, times = je.oscillation(network, [0.05]), np.linspace(0, 20, 77)
    following = jax.vmap(network.step, (0, None))(wave(times), jnp.array([0.05]))[0]
    np.testing.assert_allclose(following, wave(times + 1), atol=2e-5)
    assert distance_to_curve(wave, long_run(network, 0.05)[-200:]).max() < 1e-4


def test_a_whole_period_gives_the_periodic_orbit():
    network, steps = rotor(0.8, 0.9), np.arange(8)
    wave = je.oscillation(network, lambda t: jnp.sin(np.pi * t / 4), 8)
    inputs = np.sin(np.pi * steps / 4)[:, None]
    orbit = je.periodic_orbit(network, inputs)
    np.testing.assert_allclose(wave(steps), orbit.states, atol=1e-9)
    np.testing.assert_allclose(wave.outputs(steps), orbit.outputs, atol=1e-9)
    exponent = np.log(abs(je.floquet(network, inputs, orbit).multipliers[0])) / 8
    np.testing.assert_allclose(wave.exponent, exponent, rtol=1e-3)


@pytest.mark.parametrize(
    ("gain", "angle", "reason"),
    [(0.9, 0.9, "at_rest"), (2.0, np.pi / 2 + 0.01, "locked")],
)
def test_a_run_with_no_curve_says_what_it_does(gain, angle, reason, float32):
    with pytest.warns(je.NumericalWarning, match="periodic_orbit"):
        wave = je.oscillation(rotor(gain, angle))
    assert wave.result == je.Reason[reason] and np.isnan(wave.period)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxelman.NumericalWarning")
def test_chaos_a_torus_and_a_blow_up_are_no_oscillations(precision):
    def henon(s, u):
        return jnp.array([1 - 1.4 * s[0] ** 2 + s[1], 0.3 * s[0]]), s

    network = je.from_step(henon, jnp.zeros(2))
    assert je.oscillation(network).result == je.Reason.chaotic
    assert je.oscillation(network, start=[5, 5]).result == je.Reason.diverged
    unentrained = je.oscillation(rotor(1.2, 0.9), lambda t: 0.02 * jnp.cos(0.31 * t), np.pi / 0.155)
    assert unentrained.result == je.Reason.no_closed_curve


@pytest.mark.thorough
def test_the_three_responses_of_a_duffing_map(precision):
    def duffing(state, u):
        v = 0.98 * state["v"] - 0.25 * state["x"] - 0.1 * state["x"] ** 3 + u[0]
        return {"v": v, "x": state["x"] + v}, state["x"]

    network = je.from_step(duffing, {"v": 0.0, "x": 0.0})
    forcing, turns = (lambda t: 0.02 * jnp.cos(0.6 * t), 2 * np.pi / 0.6), np.arange(8) / 8
    for amplitude, phase, stable in (0.214921941, 3, 1), (1.025607954, 2, 0), (1.190354146, 0.2, 1):
        x = amplitude * np.cos(2 * np.pi * turns - phase - np.array([[0], [0.6]]))
        wave = je.oscillation(network, *forcing, guess={"v": x[0] - x[1], "x": x[0]})
        assert abs(wave.harmonics[1, 0]) == pytest.approx(amplitude, rel=2e-5)
        assert wave.stable == stable and wave([1.0, 2.0])["v"].shape == (2,)


@pytest.mark.thorough
def test_a_forced_lstm_follows_its_run(float32):
    network = je.from_cell(eqx.nn.LSTMCell(1, 6, key=jax.random.key(0)))
    wave = je.oscillation(network, lambda t: 3 * jnp.sin(2 * np.pi * t / 11.3), 11.3)
    steps = np.arange(300)
    outputs, state = network(3 * np.sin(2 * np.pi * steps / 11.3)[:, None])
    np.testing.assert_allclose(wave.outputs(steps[200:]), outputs[200:], atol=2e-5)
    np.testing.assert_allclose(wave(300), state, atol=2e-5)


@pytest.mark.skipif("JAXELMAN_DATA" not in os.environ, reason="needs the trained networks")
def test_the_periods_of_a_trained_oscillator(precision):
    weights = dict(np.load(Path(os.environ["JAXELMAN_DATA"], "sine_rnn32.npz")))
    weights = {name: array.astype(precision) for name, array in weights.items()}
    waves = je.oscillation(je.from_torch(weights, readout="fc"), [[0.4], [0.75], [1.1]])
    periods = [24.065399659, 15.673326967, 11.609653131]
    np.testing.assert_allclose(waves.period, periods, rtol=1e-9 if precision == "float64" else 2e-6)
    assert waves.stable.all()


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxelman.NumericalWarning")
def test_random_networks_do_what_long_runs_show(precision):
    waves = 0
    for seed in range(45):
        random = np.random.default_rng(seed)
        A = random.normal(size=(8, 8))
        A *= random.uniform(1, 1.6) / abs(np.linalg.eigvals(A)).max()
        network = je.Elman.from_weights(A, random.normal(size=(8, 1)))
        wave, run = je.oscillation(network, [0.05]), np.asarray(long_run(network, 0.05))[-500:]
        repeats = [abs(run[lag:] - run[:-lag]).max() < 1e-4 for lag in range(1, 200)]
        assert (wave.result == je.Reason.at_rest) == repeats[0]
        assert (wave.result == je.Reason.locked) == (any(repeats) and not repeats[0])
        if wave.success:
            assert wave.stable and distance_to_curve(wave, run[-100:]).max() < 1e-3
            waves += 1
    assert waves >= 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": jnp.cos}, "its period was expected"),
        ({"inputs": jnp.cos, "period": 5.0}, "does not repeat after the period 5"),
        ({"inputs": jnp.cos, "period": -1.0}, "positive"),
        ({"period": 5.0}, "finds its own"),
        ({"inputs": [1.0, 2.0]}, "inputs has shape"),
        ({"guess": np.ones((4, 2))}, "length of that period"),
        ({"guess": [0, 0], "start": [0, 0]}, "at most one"),
        ({"rtol": 1e-20}, "must lie from"),
        ({"max_harmonics": 10**9}, "fit in memory"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        je.oscillation(rotor(0.8, 0.9), **arguments)


def test_a_network_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="at most 256; use simulate"):
        je.oscillation(je.DelayedNetwork.from_weights(np.eye(300), 1.0))
    with pytest.raises(ValueError, match="at most 1,024"):
        je.oscillation(je.from_step(lambda s, u: (s, s), np.zeros(2000)))


def test_the_plots_show_the_curve_and_its_multipliers(float32):
    left, right = Figure().subplots(2)
    wave = je.oscillation(neuron(), guess=[[1], [0], [-1], [0]], period=5.0)
    times, values = je.plot.oscillation(wave, left, periods=2).lines[0].get_data()
    np.testing.assert_allclose([times[-1], values.max()], [2 * 5.4707468, 1.18125], rtol=1e-4)
    points = je.plot.multipliers(wave, right).collections[0].get_offsets()
    np.testing.assert_allclose(points[0], [0.28203, 0], atol=1e-4)
