import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation.cases import kinds


def duffing_step(state, u):
    x, v = state
    v = 0.98 * v - 0.25 * x - 0.1 * x**3 + u[0]
    return jnp.stack([x + v, v]), x[None]


def duffing():
    return je.from_step(duffing_step, jnp.zeros(2))


def linear(A, B):
    return je.Elman.from_weights(A, B, activation="identity")


def test_a_stiffening_spring_jumps(precision):
    branch = je.frequency_response(duffing(), 0.02, (0.3, 1))
    atol = 2e-9 if precision == np.float64 else 1e-5
    assert branch.success and kinds(branch) == ["fold", "fold"] and branch.gap is None
    folds = [point.parameters["frequency"] for point in branch.bifurcations]
    np.testing.assert_allclose(folds, [0.682205322, 0.564600550], atol=atol, rtol=0)
    waves, expected = branch.where(frequency=0.6), [1.190354146, 1.025607954, 0.214921941]
    np.testing.assert_allclose(abs(waves.harmonics[:, 1, 0]), expected, atol=atol, rtol=0)
    assert waves.stable.tolist() == [True, False, True]
    assert np.array_equal(branch.solutions.stable, branch.unstable == 0)
    # The step shrinks areas by 0.98, and the stable responses have a complex pair.
    np.testing.assert_allclose(waves.exponent[::2], np.log(0.98) / 2, atol=2e-5)


def test_amplitudes_give_a_batch_that_compiles_nothing_and_is_drawn(caplog):
    je.frequency_response(duffing(), 0.001, (0.4, 0.5)).where(frequency=0.45)
    with jax.log_compiles():
        branches = je.frequency_response(duffing(), [1e-4, 0.01], (0.3, 1))
    assert "Compiling" not in caplog.text
    assert [*map(kinds, branches)] == [[], ["fold", "fold"]]
    gain, phase = je.plot.frequency_response(branches)
    frequencies, gains = gain.lines[0].get_data()
    z = np.exp(1j * frequencies)
    transfer = z / (z**2 - 1.73 * z + 0.98)
    np.testing.assert_allclose(gains, abs(transfer), rtol=1e-3)
    np.testing.assert_allclose(phase.lines[0].get_ydata(), np.angle(transfer, deg=True), atol=0.1)
    assert [line.get_linestyle() for line in gain.lines[1:4]] == ["-", "--", "-"]
    assert [text.get_text() for text in gain.get_legend().texts][1] == "amplitude 0.01"
    plt.close("all")


def test_a_linear_network_gives_its_transfer_function_and_its_narrow_peak():
    A = 0.9999 * np.array([[np.cos(2), -np.sin(2)], [np.sin(2), np.cos(2)]])
    B, amplitude = np.array([[1.0, 0.5], [0.0, -1.0]]), np.array([0.3, -2.0])
    branch = je.frequency_response(linear(A, B), amplitude, (0, np.pi))
    z = np.exp(1j * branch.parameters["frequency"])[:, None, None]
    expected = np.linalg.inv(z * np.eye(2) - A) @ B @ amplitude
    np.testing.assert_allclose(branch.solutions.state_harmonics[:, 1], expected, rtol=1e-7)
    assert branch.parameters["frequency"][[0, -1]].tolist() == [0, np.pi]
    assert abs(branch.parameters["frequency"] - 2).min() < 1e-4 and not branch.unstable.any()


@pytest.mark.thorough
def test_a_pole_leaves_a_gap():
    A = np.array([[np.cos(2), -np.sin(2)], [np.sin(2), np.cos(2)]])
    with pytest.warns(je.NumericalWarning):
        branch = je.frequency_response(linear(A, np.eye(2)), [1.0, 0.0], (1.4142, 2.7183))
    frequencies = branch.parameters["frequency"]
    assert not branch.success and frequencies[branch.gap - 1] < 2 < frequencies[branch.gap]
    for frequency in 1.5, 2.5:
        (wave,) = branch.where(frequency=frequency)
        expected = np.linalg.inv(np.exp(1j * frequency) * np.eye(2) - A)[:, 0]
        np.testing.assert_allclose(wave.state_harmonics[1], expected, rtol=1e-8)
    for line in je.plot.frequency_response(branch)[0].lines:
        assert len(set(line.get_xdata() > 2)) == 1
    plt.close("all")


def test_a_linear_delayed_neuron_gives_its_transfer_function(precision):
    neuron = je.DelayedNetwork.from_weights([[-0.9]], 5.0, activation="identity")
    branch = je.frequency_response(neuron, 2.0, (0, 3))
    s = 1j * branch.parameters["frequency"]
    expected = 2 / (s + 1 + 0.9 * np.exp(-5 * s))
    rtol = 1e-8 if precision == np.float64 else 1e-4
    np.testing.assert_allclose(branch.solutions.harmonics[:, 1, 0], expected, rtol=rtol)
    assert branch.success and not branch.unstable.any()


@pytest.mark.thorough
def test_a_curve_that_breaks_up_is_followed_from_both_ends(float32):
    with pytest.warns(je.NumericalWarning, match="not_resolved"):
        branch = je.frequency_response(duffing(), 0.03, (0.3, 1.2))
    lost = branch.parameters["frequency"][branch.gap - 1 : branch.gap + 1]
    np.testing.assert_allclose(lost, 2 * np.pi / 8, atol=0.01)
    assert branch.where(frequency=0.7).stable.tolist() == [True, False, True]
    assert branch.bifurcations[-1].kind == "fold" and branch.bifurcations[-1].index > branch.gap


@pytest.mark.thorough
def test_a_strongly_driven_network_agrees_with_a_long_run(float32):
    random = np.random.default_rng(0)
    A, B = 0.2 * random.normal(size=(16, 16)), random.normal(size=(16, 1))
    network, steps = je.Elman.from_weights(A, B), np.arange(500)
    branch = je.frequency_response(network, 5.0, (0.01, np.pi))
    for frequency in 0.0625, 1.0, 3.0:
        (wave,) = branch.where(frequency=frequency)
        run = network.states(5 * np.cos(frequency * steps)[:, None])
        np.testing.assert_allclose(wave(steps[400:]), run[400:], atol=1e-3)


@pytest.mark.parametrize(
    "amplitude, frequencies, message",
    [
        (1.0, (-1, 1), "0 or more"),
        (1.0, (2, 1), "empty"),
        (1.0, [1, 2, 3], r"\(low, high\)"),
        (np.nan, (1, 2), "amplitude"),
        (np.ones((2, 3)), (1, 2), "amplitude has shape"),
    ],
)
def test_bad_arguments_are_named(amplitude, frequencies, message):
    with pytest.raises(ValueError, match=message):
        je.frequency_response(linear(np.eye(2) / 2, np.eye(2)), amplitude, frequencies)
