"""Pulses, jumps and long runs, where the inputs or the history change at unstated times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.simulate.cases import HISTORY, assert_close, end, oscillator, pair, within


def drive(pulse=0.0, start=0.0, stop=0.0, period=1e9, square=0.0, wave=0.0, pole=0.0):
    """One program for all the inputs, so that they share a compilation."""

    def inputs(t):
        is_on = (t % period > start) & (t % period < stop)
        periodic = square * jnp.sign(jnp.sin(t)) + wave * jnp.cos(t)
        return pulse * is_on + periodic + pole / (abs(t - 1.2345678) + 1e-25)

    return inputs


def response(t, start, stop):
    """That of x' = -x to a unit pulse."""
    return np.exp(np.minimum(stop - t, 0)) - np.exp(np.minimum(start - t, 0))


@pytest.mark.optimised
def test_a_pulse_of_a_tenth_of_the_time_constant_acts_wherever_it_lies(precision):
    for start in np.random.default_rng(0).uniform(0, 900, 20):
        time = start + 1.5
        ys = end(pair(0, 1, [1, 3]), [0, 0], [time], inputs=drive(1.0, start, start + 0.1))
        assert_close(ys[0], response(time, start, start + 0.1), within(precision, 1e-4, 1e-6))


def test_every_pulse_of_a_train_acts(float32):
    """With no decay, a neuron counts them."""
    ts, inputs = np.linspace(0, 1000, 10_001), drive(1.0, 49.0, 50.0, 50.0)
    run = je.simulate(pair(0, 1, [0, 1]), [0, 0], ts, inputs=inputs)
    assert_close(run.ys[::500, 0], np.arange(21), 2e-3)


@pytest.mark.parametrize("spread", ["evenly", "around the pulse"])
def test_a_pulse_as_wide_as_the_spacing_of_the_outputs_acts(spread, float32):
    ts = np.linspace(0, 100, 10_001)
    if spread == "around the pulse":
        ts = np.concatenate([np.linspace(43, 44, 10_000), [1e4]])
    start, stop = ts[4331:4333].astype(np.float32)
    run = je.simulate(pair(0, 1, 0.01), [0, 0], ts, inputs=drive(1.0, float(start), float(stop)))
    expected = 100 * response(ts / 100, float(start) / 100, float(stop) / 100)
    assert_close(run.ys[:, 0], expected, 0.1 * expected.max())


@pytest.mark.thorough
def test_a_long_run_in_float32_takes_no_more_steps_than_in_float64(float32):
    """The times are rounded by up to 0.004. The run also takes several slices."""
    ts = np.linspace(0, 1e5, 10_001)
    run = je.simulate(pair(0, 1), [0.5, 0.5], ts, inputs=drive(wave=1.0))
    assert_close(run.ys[:, 0], (np.cos(ts) + np.sin(ts)) / 2, 4e-3)
    with jax.enable_x64(True):
        short = je.simulate(pair(0, 1), [0.5, 0.5], [1e3], inputs=drive(wave=1.0))
    assert int(run.steps) < 100 * int(short.steps)


def test_jumps_in_float32_give_the_answer_of_float64():
    def run(*tolerances):
        return end(oscillator(), HISTORY, [500], *tolerances, inputs=drive(square=1.0))

    with jax.enable_x64(False):
        single = run()
    assert_close(single, run(), 3e-4)
    with pytest.warns(je.NumericalWarning, match="max_steps_reached"):
        je.simulate(oscillator(), HISTORY, [500], 1e-14, 1e-14, drive(square=1.0), max_steps=200)


def test_a_jump_into_a_stiff_neuron_late_in_a_run(precision):
    assert_close(
        end(pair(0, 1, [1, 1e4]), [0, 0], [501], inputs=drive(1e4, 500.0, 600.0))[1], 1, 1e-5
    )


def test_a_pole_is_not_taken_for_a_jump(precision):
    with pytest.warns(je.NumericalWarning, match="tolerance_not_met"):
        je.simulate(pair(0, 1), HISTORY, [10], inputs=drive(pole=1.0))


def test_a_tiny_pulse_starts_an_oscillation(precision):
    inputs = drive(1e-12, 3.0, 4.0)
    a_quarter_period_apart = (end(pair(-2, 2), [0, 0], [t], inputs=inputs) for t in (400, 401.4))
    assert (np.hypot(*a_quarter_period_apart) > 1).all()


def test_rejected_steps_count_towards_max_steps(precision):
    def run(max_steps):
        inputs = drive(square=1.0)
        return je.simulate(oscillator(), HISTORY, [10], inputs=inputs, max_steps=max_steps)

    accepted = int(run(10_000).steps)
    with pytest.warns(je.NumericalWarning, match="max_steps_reached"):
        assert run(accepted + 5).steps < accepted


@pytest.mark.thorough
def test_max_step_holds_whatever_room_it_needs(float32):
    def run(delay):
        inputs = drive(10.0, 43.3, 43.35)
        return je.simulate(pair(-0.5, delay), [0, 0], [44, 100], inputs=inputs, max_step=0.02)

    # A traced delay cannot size the ring beforehand.
    for outcome in (run(10.0), jax.vmap(run)(jnp.array([10.0]))[0]):
        assert_close(outcome.ys[0], 0.254605, 1e-4)
        assert outcome.steps >= 5000


@pytest.mark.parametrize(("delay", "start"), [(10, -3.3), (100, -61.7), (300, -298.2)])
def test_a_pulse_in_the_history_acts(delay, start, precision):
    def history(t):
        return jnp.where((t > start) & (t < start + 0.1), 1.0, 0.0)

    rounding = 10 * np.finfo(precision).eps * delay
    assert_close(end(pair(-2, delay), history, [delay + start + 0.3]), -0.1186755, 1e-6 + rounding)
