import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.dynamics.attractors.rotation import _frequency


def turning(angle, gain=2.0, harmonic=0.0, flip=0.0, inputs=((0.0,),)):
    """The first two entries turn by `angle` a step. The others follow them, and the input."""
    rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])

    def step(state, u):
        x, sign = state[:2], state[2]
        third = 30 + harmonic * (x[0] ** 3 - 3 * x[0] * x[1] ** 2)
        others = jnp.stack([-flip * jnp.tanh(3 * sign), third, u[0] * (1 + x[0] / 2)])
        centred = gain * rotation @ x / jnp.sqrt(1 + x @ x)
        return jnp.concatenate([centred, others]), x

    return je.from_step(step, jnp.full(5, 0.3)), inputs


def test_the_frequency_is_the_angle_of_a_step(float32):
    cases = np.array(
        [  # angle, gain, harmonic, flip
            (1, 2, 0, 0),
            (3.1, 2, 0, 0),
            (0.011, 2, 0, 0),  # a turn takes 571 steps
            (2 * np.pi / 5 + 0.002, 2, 3, 0),  # near a resonance
            (1.3, 2, 0, 1),  # two curves, visited in turn
            (1, 0.5, 0, 0),
        ]
    )
    table = je.sweep_grid(lambda case: turning(*jnp.asarray(cases)[case]), {"case": range(6)})
    assert list(table.regime.values) == ["quasiperiodic"] * 5 + ["periodic"]
    assert table.frequency.dtype == np.float32
    assert_allclose(table.frequency, [*cases[:5, 0], np.nan], rtol=2e-6)


@pytest.mark.parametrize("period", [1, 3])
def test_a_strong_harmonic_and_the_input_do_not_hide_the_fundamental(period):
    steps = np.arange(2049)[:, None]
    signal = np.cos(3 * 1.7 * steps + [0, 1]) + 0.05 * np.cos(1.7 * steps + [2, 0])
    signal += 5 * np.cos(2 * np.pi * steps / period)
    assert_allclose(_frequency(signal, period, 1e-3), 1.7, rtol=1e-8)


@pytest.mark.thorough
def test_an_input_several_starts_and_a_parameter_of_the_same_name(float32):
    def build(frequency):
        return turning(frequency, inputs=[[1.0], [0], [-2]])

    table = je.sweep_grid(build, {"frequency": [0.4, 1.7, 2.9]}, starts=2)
    assert_allclose(table.run_frequency, table.frequency, rtol=2e-6)


@pytest.mark.thorough
def test_random_networks_agree_with_oscillation(float32):
    rng = np.random.default_rng(0)
    networks = je.Elman.from_weights(0.8 * rng.normal(size=(40, 3, 3)), np.ones((3, 1)))
    table = je.sweep(networks, [[0.1]])
    turns = table.regime.values == "quasiperiodic"
    assert turns.sum() >= 3 and (table.frequency.notnull() == turns).all()
    waves = je.oscillation(networks[turns], [0.1])
    assert_allclose(table.frequency[turns], waves.frequency, rtol=1e-5)
