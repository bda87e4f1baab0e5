import contextlib
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from jaxelman.batching import jobs
from tests.dynamics.cases import float64_is_thorough
from tests.dynamics.simulate.cases import (
    AT_TEN,
    HISTORY,
    assert_close,
    chain,
    end,
    linear,
    oscillator,
    pair,
    runge_kutta,
    within,
)


def random_network(seed, size=25):
    rng = np.random.default_rng(seed)
    W = rng.normal(size=(size, size)) * 1.5 / size**0.5 * (1 - np.eye(size))
    delays, decay = rng.uniform(0.02, 2, W.shape), rng.uniform(0, 3, size)
    network = je.DelayedNetwork.from_weights(W, delays, decay, rng.normal(size=size) / 3)
    return network, rng.uniform(-1, 1, size)


@pytest.mark.parametrize("tolerance", 10.0 ** -np.arange(4, 10))
def test_error_follows_the_tolerance(tolerance):
    assert_close(end(oscillator(), HISTORY, [10], tolerance, tolerance), AT_TEN, tolerance)


def test_output_grid_does_not_change_the_answer():
    ts = np.linspace(0, 10, 2001)
    ys = je.simulate(oscillator(), HISTORY, ts).ys
    assert_close(ys[-1], end(oscillator(), HISTORY, [10]), 1e-13)
    assert_close(ys, runge_kutta(oscillator(), HISTORY, 4000, 0.0025)[::2], 1e-6)


@pytest.mark.parametrize(
    ("delays", "expected"),
    [
        ((0, 0), [0.0260165287, 0.0134714151]),
        ((1e-12, 0), [0.0260165287, 0.0134714151]),
        ((0.01, 0.02), [0.0310181926, 0.0138950357]),
    ],
)
def test_zero_and_tiny_delays(delays, expected, precision):
    run = je.simulate(oscillator(*delays), HISTORY, [3])
    assert_close(run.ys[0], expected, within(precision, 1e-5, 1e-7))
    assert run.steps < 60


@pytest.mark.parametrize("absent", [1e-9, 1e6])
def test_absent_synapses_do_not_constrain_the_step(absent, precision):
    plain, other = (je.simulate(oscillator(absent=delay), HISTORY, [10]) for delay in (0, absent))
    assert_close(other.ys, plain.ys, 1e-14)
    assert other.steps == plain.steps


def test_a_run_of_no_length_returns_the_history(precision):
    assert_close(end(oscillator(), HISTORY, [0]), HISTORY, within(precision, 1e-7, 1e-15))


def test_buffer_is_read_at_the_right_step(precision):
    assert_close(end(chain(), [1, 0], [2])[1], 0.5021524982, within(precision, 1e-6, 1e-8))


@pytest.mark.parametrize("rate", [1e2, 1e4, 1e8])
def test_stiff_decay_takes_few_steps(rate, precision):
    run = je.simulate(chain(weight=rate, decay=[1, rate]), [1, 0], [5])
    expected = rate / (rate - 1) * np.exp(0.73 - 5)
    assert_close(run.ys[0, 1], expected, within(precision, 3e-5, 1e-7))
    assert run.steps < 150


@pytest.mark.parametrize("offset", [1e-6, 1e-10])
def test_leaving_an_unstable_equilibrium(offset, precision):
    history = offset * HISTORY
    expected = runge_kutta(oscillator(), history, 10_000, 0.025)[-1]
    assert abs(expected).max() > 0.5
    assert_close(end(oscillator(), history, [250]), expected, within(precision, 1e-3, 1e-4))


@pytest.mark.parametrize("start", [1e-10, 1e-25])
def test_a_tiny_start_grows_beside_a_large_one(start, precision):
    """The first neuron comes to rest, and the second oscillates with an amplitude of 1.181."""
    network, history = pair([-0.5, -2], 2), np.array([1, start])
    expected = runge_kutta(network, history, 12_000, 0.05)
    assert_close(expected[-400:, 1].max(), 1.181, 1e-3)
    assert_close(end(network, history, [600]), expected[-1], within(precision, 1e-3, 1e-4))


def test_zero_decay(precision):
    """x' = -x(t - 1) is a polynomial on each unit interval."""
    ys = end(linear(-np.eye(2), 1, decay=0), [1, 2], [3])
    assert_close(ys, [-1 / 6, -1 / 3], within(precision, 1e-6, 1e-10))


def test_a_delay_longer_than_the_run(precision):
    assert_close(end(chain(1e6), [1, 0], [300]), [0, 1], within(precision, 1e-5, 1e-7))


def test_the_buffer_grows_for_a_long_delay():
    """A fast rotation, heard 200 time units later, needs over a thousand steps of buffer."""
    links = [(0, 1, 3, 0), (1, 0, -3, 0), (0, 2, 1, 100), (0, 2, 1, 200)]
    network = je.DelayedNetwork.from_synapses(links, decay=[0, 0, 1], activation="identity")
    phases = 3 * (230 - np.array([100, 200]))
    heard = ((np.cos(phases) + 3 * np.sin(phases)) / 10).sum()
    assert_close(end(network, [1, 0, 0], [230]), [np.cos(690), np.sin(690), heard], 1e-5)


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_run():
    @jax.jit
    def run(time):
        return je.simulate(oscillator(), HISTORY, time[None], 1e-3, 1e-3, capacity=32)

    compiled = run.lower(1e2).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5
    assert compiled(1e2).success and compiled(1e5).success and compiled(1e5).steps > 50_000


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_agree_with_an_independent_solver(seed):
    network, history = random_network(seed)
    expected = runge_kutta(network, history, 4000)[::100]
    assert_close(je.simulate(network, history, np.linspace(0, 4, 41)).ys, expected, 5e-6)


@pytest.mark.optimised
@float64_is_thorough
def test_members_of_mixed_scale_agree_with_an_independent_solver(precision):
    """Each is judged on its own scale, from 1e-12 to 1e3, and all take their steps together."""
    rng, count, ts = np.random.default_rng(11), 11, np.linspace(0, 6, 7)
    scales = 10 ** np.linspace(-12, 3, count)[:, None]
    W, delays = rng.normal(size=(count, 3, 3)), rng.uniform(0.05, 2, (count, 3, 3))
    decay = 10 ** rng.uniform(-2, 1.3, (count, 3))
    bias, history, amplitude = scales * rng.normal(size=(3, count, 3))
    # The reference needs a step far shorter than the time in which tanh turns.
    history, W = np.clip(history, -1, 1), W * np.minimum(1, 1 / scales[..., None])
    networks = je.DelayedNetwork.from_weights(W, delays, decay, bias)
    run = je.simulate(networks, history, ts, inputs=lambda t: amplitude * jnp.sin(3 * t))
    for k, ys in enumerate(run.ys):
        wave = lambda t, k=k: amplitude[k] * np.sin(3 * t)  # noqa: E731
        expected = runge_kutta(networks[k], history[k], 3000, 0.002, wave)[::500]
        assert_close(ys, expected, within(precision, 1e-4, 1e-5) * abs(expected).max())


def test_six_hundred_delays_cost_about_as_many_steps_as_one():
    network, history = random_network(0)
    shared = je.DelayedNetwork.from_weights(network.W, 1.0, network.decay, network.bias)
    ts = np.linspace(0, 20, 41)
    many, one = (je.simulate(net, history, ts) for net in (network, shared))
    assert many.steps < 2 * one.steps
    assert_close(one.ys[:9], runge_kutta(shared, history, 2000, 0.002)[::250], 1e-6)


def test_a_jump_at_zero_through_many_delays():
    rng = np.random.default_rng(0)
    W, delays, ts = np.zeros((24, 24)), rng.uniform(0.1, 2, (24, 24)), np.linspace(0, 3, 41)
    W[12:, :12] = rng.normal(size=(12, 12)) / 3
    network = je.DelayedNetwork.from_weights(W, delays, activation="identity")
    run = je.simulate(network, 0, ts, initial_state=np.arange(24) < 12, capacity=2048)
    since = np.maximum(ts[:, None, None] - delays, 0)
    assert_close(run.ys[:, 12:], (W * since * np.exp(-since)).sum(2)[:, 12:], 1e-5)


def test_history_functions():
    def second(history):
        return end(chain(2.0), history, [1.5])[..., 1]

    def wave(rate):
        return lambda t: jnp.cos(rate * t) * jnp.array([1, 0])

    for rate in (1.0, 9.0):
        exact = (np.exp(-2j * rate) * (np.exp(1.5j * rate) - np.exp(-1.5)) / (1 + 1j * rate)).real
        assert_close(second(wave(rate)), exact, 1e-7)
    steps = lambda t: (t > np.array([[-1.2], [-0.7]])) * np.array([1.0, 0])  # noqa: E731
    assert_close(second(steps), 1 - np.exp([-0.7, -0.2]), 1e-6)


@pytest.mark.thorough
def test_a_continued_run_equals_one_run():
    run = HISTORY
    for piece in range(1, 21):
        run = je.simulate(oscillator(), run, [piece / 2], 1e-8, 1e-8, resumable=True)
    assert_close(run.ys[0], AT_TEN, 1e-8)
    with pytest.raises(ValueError, match="where the run ended"):
        je.simulate(oscillator(), run, [9])
    run = je.simulate(oscillator(), run, [300])
    with pytest.warns(je.NumericalWarning, match="capacity_exceeded"):
        je.simulate(oscillator(290), run, [301], capacity=256)  # it needs what was forgotten


def test_every_switch_acts():
    """The third neuron adds up the input, and the first must turn at each switch."""
    links = [(1, 0, 2, 0.1), (0, 1, -1.5, 0.3)]
    network = je.DelayedNetwork.from_synapses(links, size=3, decay=[1, 1, 0])
    ts = 0.3 * np.arange(1001)
    run = je.simulate(network, [0.5, -0.3, 0], ts, inputs=lambda t: (t // 0.3) % 2, switch_times=ts)
    assert_close(run.ys[:, 2], 0.3 * (np.arange(1001) // 2), 1e-10)
    assert (np.diff(np.sign(np.diff(run.ys[100:, 0]))) != 0).all()


def test_inputs_as_held_values_and_as_unstated_jumps():
    pulse = np.array([[0, 0], [0, 2], [0, 0]])
    exact = 2 * (np.exp(-0.5) - np.exp(-1.3))
    held = end(chain(), 0, [2], inputs=np.stack([pulse, -pulse]), switch_times=[0.7, 1.5])
    assert_close(held[:, 1], [exact, -exact], 1e-8)
    unstated = end(chain(), 0, [2], inputs=lambda t: ((t > 0.7) & (t < 1.5)) * pulse[1])
    assert_close(unstated[1], exact, 1e-5)


def test_a_fixed_step_converges_across_kinks():
    runs = [je.simulate(oscillator(), HISTORY, [10], step=step) for step in (0.5, 0.125)]
    assert [run.steps for run in runs] == [20, 80]
    coarse, fine = (abs(run.ys[0] - np.array(AT_TEN)).max() for run in runs)
    assert fine < coarse / 20 < 1e-5


@pytest.mark.parametrize(("delay", "order"), [(0, 9), (1, 9), (1.37, 6)])
def test_the_order_on_a_smooth_solution(delay, order):
    """A decaying rotation that is its own history. A delay off the grid reads between the nodes."""
    root = -0.2 + 1j
    weight = (root + 1) * np.exp(root * delay)
    network = linear([[weight.real, -weight.imag], [weight.imag, weight.real]], delay)

    def exact(t):
        return jnp.exp(root.real * t) * jnp.stack([jnp.cos(t), jnp.sin(t)])

    steps = 1.0, 0.5
    runs = [end(network, exact, [8], 1e-15, 1e-15, step=step) for step in steps]
    coarse, fine = (np.linalg.norm(ys - exact(8.0)) for ys in runs)
    assert np.log2(coarse / fine) > order - 0.1


def test_failing_members_leave_the_others_alone():
    rotation = np.array([[0, 1], [-1, 0]])
    W = np.stack([rotation, 9 * np.eye(2), 1e4 * rotation] * 20)
    network = linear(W, 0.0)
    with pytest.warns(je.NumericalWarning, match="40 of 60 failed"):
        run = je.simulate(network, [1, 0], [1, 100], max_steps=5000)
    reasons = je.Reason.success, je.Reason.diverged, je.Reason.max_steps_reached
    assert np.asarray(run.result).tolist() == list(reasons) * 20
    assert_close(run.ys[::3, 0], np.tile([np.cos(1), -np.sin(1)], (20, 1)) / np.e, 1e-7)
    assert np.isnan(run.ys[1::3]).all() and "batch of shape (60,)" in repr(run)
    picked = run[run.success]
    assert np.array_equal(picked.ys, run.ys[run.success]) and picked.ts is run.ts


def test_a_blow_up_in_finite_time_misses_the_tolerance(float32):
    """x' = x^2 from 1 ends at t = 1."""
    network = je.DelayedNetwork.from_weights([[1]], 0, decay=0, activation=jnp.square)
    assert_close(end(network, 1, [0.9]), 10, 1e-3)
    with pytest.warns(je.NumericalWarning, match="tolerance_not_met"):
        je.simulate(network, 1, [2])


def test_traced_delays_give_the_right_answer_or_a_code():
    delays = jnp.array([0.7, 7.0, 700.0, -0.1, jnp.nan])
    run = jax.jit(jax.vmap(lambda p: je.simulate(oscillator(p), HISTORY, [800.0])))(delays)
    assert (run.result[3:] == je.Reason.invalid).all() and np.isnan(run.ys[3:]).all()
    for ys, delay in zip(run.ys[:3], delays, strict=False):
        assert_close(ys[0], end(oscillator(delay), HISTORY, [800], 1e-7, 1e-7), 1e-5)


@pytest.mark.thorough
def test_a_long_run_of_one_member_shows_progress_and_hears_ctrl_c(monkeypatch):
    shares = []

    def advance(share):
        shares.append(share)
        if len(shares) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(jobs, "progress_bar", lambda *_: contextlib.nullcontext(advance))
    with pytest.raises(KeyboardInterrupt):
        je.simulate(oscillator(), HISTORY, [1e8], max_steps=10**9)
    assert 0 < min(shares) and sum(shares) < 0.01


def test_an_activation_has_its_current_values_and_a_new_float_compiles_nothing(caplog):
    def second(gain):
        network = je.DelayedNetwork.from_weights([[0, 0], [1, 0]], 5, activation=activation)
        values["gain"] = gain
        return end(network, lambda t: jnp.array([gain, 0]), [1], inputs=lambda t: gain)[1]

    def activation(x):
        return values["gain"] * x

    values = {}
    assert_close(second(2.0), 6 * (1 - np.exp(-1)), 1e-7)
    with jax.log_compiles():
        assert_close(second(3.0), 12 * (1 - np.exp(-1)), 1e-7)
    assert "Compiling" not in caplog.text


def test_float32(float32):
    ys = end(oscillator(), HISTORY, [10])
    assert ys.dtype == np.float32
    assert_close(ys, AT_TEN, 2e-5)
    assert je.simulate(oscillator(), HISTORY, [1e4]).success
    with pytest.warns(je.NumericalWarning, match="tolerance_not_met"):
        je.simulate(oscillator(), HISTORY, [10], 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": [1, 2, 3]}, r"history has shape \(3,\)"),
        ({"history": lambda t: jnp.ones(3)}, r"history returns .* \(3,\)"),
        ({"history": lambda t: np.sin(t)}, "history cannot be traced"),
        ({"history": [1, np.nan]}, r"history\[1\] is nan"),
        ({"ts": [0, 2, 1]}, r"ts\[2\] is 1.0.*sort"),
        ({"ts": [-1, 1]}, "0 or later"),
        ({"ts": []}, "ts is empty"),
        ({"ts": 3.0}, "a list of times"),
        ({"rtol": -1}, "rtol is -1"),
        ({"rtol": 0, "atol": 0}, "both 0"),
        ({"step": 0}, "step is 0"),
        ({"inputs": np.ones((2, 2)), "switch_times": [1, 2]}, "inputs has shape"),
        ({"inputs": np.ones((3, 2)), "history": np.ones((4, 2))}, "do not broadcast"),
        ({"capacity": 10**9}, "at most"),
        ({"network": None}, "a DelayedNetwork or a MAM"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        je.simulate(**{"network": oscillator(), "history": HISTORY, "ts": [1], **options})


def test_only_a_resumable_run_can_be_continued():
    with pytest.raises(ValueError, match="resumable=True"):
        je.simulate(oscillator(), je.simulate(oscillator(), HISTORY, [1]), [2])
