import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.stability import chaotic_networks as chaotic

HOPF = 2 * np.pi / 3**1.5  # the delay at which x' = -x - 2 tanh x(t - delay) starts to oscillate
ROOT = 1.915008048  # of x = 2 tanh x

# weight, delay, decay, bias, history, regime
NEURONS = {
    "long delay": (-2, 100, 1, 0, 0.5, "oscillating"),
    "longer delay": (-2, 300, 1, 0, 0.5, "oscillating"),
    "long delay, weak": (-0.9, 120, 1, 0, 0.5, "equilibrium"),
    "slow neuron": (2e-3, 1, 1e-3, 0, 0.5, "equilibrium"),
    "fast neuron": (-2e3, 2e-3, 1e3, 0, 0.5, "oscillating"),
    "slow decay": (-2, 0.98 * HOPF, 1, 0, 0.5, "equilibrium"),
    "slow growth": (-2, 1.02 * HOPF, 1, 0, 1e-3, "oscillating"),
    "slower decay": (-2, 0.9995 * HOPF, 1, 0, 0.01, "unresolved"),
    "on an unstable focus": (-2, 2, 1, 0, 0, "oscillating"),
    "on a saddle": (2, 2, 1, 0, 0, "equilibrium"),
    "on a stable rest": (-2, 0.5, 1, 0, 0, "equilibrium"),
    "integrator": (0, 1, 0, 0, 0.5, "equilibrium"),
    "drift": (0, 1, 0, 0.1, 0.5, "diverged"),
}
# By collocation.
PERIODS = {"on an unstable focus": 5.4707468, "fast neuron": 5.4707468e-3, "long delay": 201.68353}


def sweep(cases, **options):
    weight, delay, decay, bias, history = np.array([NEURONS[name][:-1] for name in cases]).T
    networks = je.DelayedNetwork.from_weights(
        weight[:, None, None], delay[:, None, None], decay[:, None], bias[:, None]
    )
    return je.sweep(networks, history[:, None], coords={"case": [*cases]}, **options)


@pytest.mark.optimised
def test_each_run_is_as_long_as_its_network_needs(precision):
    table = sweep(NEURONS)
    assert table.regime.to_series().to_dict() == {name: row[-1] for name, row in NEURONS.items()}
    amplitudes = table.output_amplitude.sel(case=["long delay", "longer delay"])
    assert_allclose(amplitudes, ROOT, atol=1e-3)
    ends = table.end.sel(case=["slow neuron", "on a saddle", "on a stable rest", "integrator"])
    assert_allclose(ends[:, 0], [ROOT, ROOT, 0, 0.5], atol=1e-3)
    assert (table.frequency.notnull() == (table.regime == "oscillating")).all()
    periods = 2 * np.pi / table.frequency.sel(case=[*PERIODS])
    assert_allclose(periods, [*PERIODS.values()], rtol=3e-5)


def test_a_given_duration_that_is_too_short_resolves_nothing():
    table = sweep([name.replace("fast", "slow") for name in NEURONS], duration=200)
    for name, regime in table.regime.to_series().items():
        assert regime in (NEURONS[name][-1], "unresolved")
    assert table.regime.sel(case="longer delay") == "unresolved"
    assert table.regime.sel(case="on an unstable focus") == "oscillating"
    assert_allclose(table.end.sel(case="longer delay"), -2 * np.tanh(0.5), atol=1e-5)


@pytest.mark.thorough
def test_each_neuron_is_judged_on_its_own_scale(float32):
    # The first neuron rests far out. The second is the usual one, in units of `scale`.
    def build(scale, delay):
        network = je.DelayedNetwork.from_weights(
            jnp.diag(jnp.array([0, -2 * scale])),
            delay,
            bias=[1e5, 0],
            activation=lambda x: jnp.tanh(x / scale),
        )
        return network, lambda t: jnp.array([0, scale * jnp.cos(t)])

    scales = [1e-6, 1, 1e3]
    table = je.sweep_grid(
        build, {"scale": scales, "delay": [0.5, 20]}, measure=lambda *given: given[2][0]
    )
    assert table.regime.values.tolist() == [["equilibrium", "oscillating"]] * 3
    assert_allclose(table.output_amplitude[:, 1, 1] / table.scale, ROOT, rtol=2e-3)
    assert_allclose(table.measure, 1e5, rtol=1e-4)


@pytest.mark.thorough
def test_mackey_glass_doubles_its_period_and_becomes_chaotic(float32):
    # At 13.2 it nears its cycle from alternate sides, and at 13.4 the cycle has just doubled.
    delays = np.array([10, 13.2, 13.4, 16, 16.4, 17, 30])
    table = je.sweep(chaotic.mackey_glass(delays[:, None, None]), [0.9])
    assert list(table.regime.values) == ["oscillating"] * 5 + ["chaotic"] * 2
    by_collocation = [31.16544, 39.08351, 79.3865, 191.6458, 390.9299, np.nan, np.nan]
    assert_allclose(2 * np.pi / table.frequency, by_collocation, rtol=2e-5)


@pytest.mark.thorough
def test_a_chaotic_mam_and_a_given_duration(float32):
    assert je.sweep(chaotic.mam(), [[0.1] * 9], duration=300).regime == "chaotic"


@pytest.mark.thorough
def test_a_fast_wave_beside_a_slow_link_and_two_waves_at_once(float32):
    # The first neuron drives the second, or the two swing apart at unrelated frequencies.
    W = [[[-2, 0], [1, 0]], [[-2, 0], [0, -2 * 2**0.5]]]
    delays = [[[2, 0], [100, 0]], [[2, 0], [0, 2**0.5]]]
    networks = je.DelayedNetwork.from_weights(W, delays, [[1, 1], [1, 2**0.5]])
    table = je.sweep(networks, [0.5, 0.5])
    assert (table.regime == "oscillating").all()
    ratios = table.frequency.values * PERIODS["on an unstable focus"] / (2 * np.pi)
    assert_allclose(ratios[0], 1, rtol=3e-5)
    assert np.isclose(ratios[1], [1, 2**0.5], rtol=1e-3).any()
