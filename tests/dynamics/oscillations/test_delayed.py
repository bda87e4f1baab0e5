import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import lambertw

import jaxelman as je
from tests.dynamics.oscillations.cases import (
    REFERENCES,
    distance_to_curve,
    mackey_glass,
    neuron,
    random_mam,
    reference_arguments,
)

TOLERANCES = {"float64": 1e-8, "float32": 5e-5}
HOPF_DELAY = 2 * np.pi / 3 / np.sqrt(3)  # of `neuron`, where the frequency is √3


def check_references(name, tolerance):
    case = REFERENCES[name]
    for cycle in case["cycles"]:
        network, *forcing = reference_arguments(case, **cycle["at"])
        if cycle["guess"] is None:
            wave = je.oscillation(network, *forcing)
        else:
            forcing = forcing or (None, 1.01 * cycle["period"])
            wave = je.oscillation(network, *forcing, guess=cycle["guess"])
        assert wave.success and wave.stable == (cycle["guess"] is None)
        np.testing.assert_allclose(wave.period, cycle["period"], rtol=tolerance)
        greatest = np.asarray(wave(np.linspace(0, cycle["period"], 40_001))).max(0)
        np.testing.assert_allclose(greatest, cycle["max"], atol=10 * tolerance)
        multipliers = np.array(cycle["multipliers"]) @ [1, 1j]
        np.testing.assert_allclose(wave.multipliers[:3], multipliers, atol=tolerance)
        exponent = np.log(abs(multipliers[0])) / cycle["period"]
        np.testing.assert_allclose(wave.exponent, exponent, atol=10 * tolerance)


def test_the_stable_and_unstable_cycles_of_one_neuron(precision):
    check_references("B1_one_neuron", TOLERANCES[precision.name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", list(REFERENCES)[1:])
def test_the_other_reference_cycles(name, precision):
    check_references(name, TOLERANCES[precision.name])


def test_a_forced_linear_neuron_has_its_transfer_function_and_its_roots():
    linear = neuron(1.0, -0.5, activation="identity")
    wave = je.oscillation(linear, lambda t: jnp.cos(1.3 * t), 2 * np.pi / 1.3, guess=[[0], [0]])
    expected = np.zeros(len(wave.harmonics), complex)
    expected[1] = 1 / (1.3j + 1 + 0.5 * np.exp(-1.3j))
    np.testing.assert_allclose(wave.harmonics[:, 0], expected, atol=1e-12)
    root = lambertw(-0.5 * np.e) - 1
    np.testing.assert_allclose(wave.exponent, root.real, rtol=1e-8)


@pytest.mark.parametrize("delay", [50.0, pytest.param(300.0, marks=pytest.mark.thorough)])
def test_a_long_delay_gives_a_nearly_square_wave(delay, precision):
    wave = je.oscillation(neuron(delay))
    assert wave.stable and 2 * delay + 1 < wave.period < 2 * delay + 2
    # The equation, at times that are no nodes, with the derivative of the series.
    times = np.random.default_rng(0).uniform(0, float(wave.period), 500)
    rates = 2j * np.pi * np.arange(len(wave.harmonics)) / float(wave.period)
    velocity = (np.exp(np.outer(times, rates)) @ (rates[:, None] * np.asarray(wave.harmonics))).real
    defect = velocity + wave(times) + 2 * np.tanh(wave(times - delay))
    assert abs(defect).max() < (1e-8 if precision == "float64" else 1e-3)
    assert abs(wave(times)).max() == pytest.approx(1.91501, abs=1e-3)  # x = 2 tanh(x)


@pytest.mark.thorough
def test_a_steep_activation_nears_the_relay():
    # With f = sign the state relaxes towards ±1, and turns one delay after it crosses 0.
    wave = je.oscillation(neuron(1.0, -1.0, activation=lambda x: jnp.tanh(200 * x)))
    assert wave.stable and wave.period == pytest.approx(2 * np.log(2 * np.e - 1), rel=1e-4)


@pytest.mark.thorough
def test_a_relu_neuron_that_forgets_everything_in_each_period(precision):
    # It stays below 0 for longer than its delay, so no change but one of phase survives.
    network = neuron(2.0, -3.0, bias=1.0, activation="relu")
    wave = je.oscillation(network)
    assert wave.stable and abs(wave.multipliers).max() < 1e-7
    run = je.simulate(network, 0.0, np.linspace(50, 60, 50)).ys
    later = je.simulate(network, 0.0, np.linspace(50, 60, 50) + float(wave.period)).ys
    np.testing.assert_allclose(later, run, atol=2e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("past_hopf", [1e-2, 1e-3, 1e-4])
def test_a_cycle_just_past_its_hopf_point_is_found(past_hopf, precision):
    wave = je.oscillation(neuron(HOPF_DELAY + past_hopf))
    assert wave.stable and wave.frequency == pytest.approx(np.sqrt(3), abs=2 * past_hopf)
    # The first harmonic a lowers the gain to 2 (1 - a² / 4), whose Hopf delay this must be.
    gain = 2 * (1 - abs(wave.harmonics[1, 0]) ** 2 / 4)
    delay = np.arccos(-1 / gain) / np.sqrt(gain**2 - 1)
    assert delay - HOPF_DELAY == pytest.approx(past_hopf, rel=0.03)


@pytest.mark.parametrize(
    "delay", [0.5, pytest.param(HOPF_DELAY - 1e-4, marks=pytest.mark.thorough)]
)
def test_a_run_that_rests_points_to_equilibria(delay, precision):
    with pytest.warns(je.NumericalWarning, match="use equilibria"):
        wave = je.oscillation(neuron(delay), start=1.0)
    assert wave.result == je.Reason.at_rest and not wave.stable and np.isnan(wave(0.3)).all()


def test_a_guess_that_collapses_is_no_success():
    with pytest.warns(je.NumericalWarning):
        wave = je.oscillation(neuron(0.5), guess=[[1], [0], [-1], [0]], period=3.0)
    assert wave.result == je.Reason.no_oscillation


@pytest.mark.thorough
def test_mackey_glass_doubles_its_period_and_then_is_chaotic(precision):
    network = neuron(jnp.array([14.0, 17.0]), 0.2, decay=0.1, activation=mackey_glass)
    with pytest.warns(je.NumericalWarning, match="use lyapunov"):
        waves = je.oscillation(network, start=0.9)
    assert waves[0].stable and waves[1].result == je.Reason.chaotic
    times = 3000 + float(waves[0].period) * np.arange(17) / 8
    run = je.simulate(neuron(14.0, 0.2, decay=0.1, activation=mackey_glass), 0.9, times).ys
    assert abs(run[8:] - run[:-8]).max() < 1e-3 < 0.05 < abs(run[4:] - run[:-4]).max()


def test_a_batch_is_padded_and_survives_a_member_that_rests(float32):
    with pytest.warns(je.NumericalWarning):
        waves = je.oscillation(neuron(jnp.array([2.0, 0.5, 6.0])), fill=0.0)
    np.testing.assert_allclose(waves.period, [5.4707468, 0, 13.6787766], rtol=1e-5)
    assert waves(np.zeros((4, 5))).shape == (3, 4, 5, 1) and waves.multipliers.shape == (3, 8)
    assert waves.harmonics[0, -1] == 0 and (waves(1.0)[1] == 0).all()
    assert "2 stable" in repr(waves) and "period 5.47074" in repr(waves[0])


@pytest.mark.thorough
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_units_of_state_and_time_do_not_matter(scale, precision):
    def activation(x):
        return jnp.tanh(x / scale)

    large = je.oscillation(neuron(weight=-2 * scale, activation=activation))
    slow = je.oscillation(neuron(2 * scale, -2 / scale, decay=1 / scale))
    found = large.period, slow.period / scale, large.multipliers[0], slow.multipliers[0]
    np.testing.assert_allclose(found, [5.4707468] * 2 + [0.2820293] * 2, rtol=5e-5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxelman.NumericalWarning")
def test_random_networks_do_what_long_runs_show(precision):
    waves, times = 0, np.linspace(3000, 3100, 200)
    for seed in range(24):
        mam = random_mam(seed)
        wave = je.oscillation(mam, start=0.1)
        run = je.simulate(mam, 0.1, times, max_steps=10**6).ys
        assert (wave.result == je.Reason.at_rest) == (np.ptp(run, axis=0).max() < 1e-2)
        if wave.success:
            assert wave.stable and distance_to_curve(wave, run).max() < 1e-3
            waves += 1
    assert waves >= 8
