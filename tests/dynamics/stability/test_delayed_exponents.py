import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import lambertw

import jaxelman as je
from jaxelman.dynamics.stability.delayed.exponents import detect_chaos
from tests.dynamics.stability import chaotic_networks as chaotic

network = je.DelayedNetwork.from_weights
# Of the cycle of x' = -x - 2 tanh x(t - 2), from its period and multipliers by collocation.
CYCLE = np.log([1, 0.2820293, 0.0284647, 0.0284647]) / 5.4707468


def roots(weight, delay, decay, count=4):
    """The leading real parts for x' = -decay x + weight x(t - delay)."""
    branches = lambertw(weight * delay * np.exp(decay * delay), np.arange(-count, count + 1))
    return np.sort(branches.real / delay - decay)[::-1][:count]


def test_single_neurons_give_their_roots_and_multipliers(float32):
    gone = [-np.inf] * 3
    cases = [  # weight, delay, decay, history
        ((-0.5, 1, 1, 0.5), roots(-0.5, 1, 1)),
        ((-2, 2, 1, 0), roots(-2, 2, 1)),  # it rests where that is unstable
        ((-1, 1, 0, 0.5), roots(-1, 1, 0)),
        ((0.5, 0.01, 1, 0.5), roots(0.5, 0.01, 1)),
        ((0.5, 100, 1, 0.5), roots(0.5, 100, 1)),
        ((-0.5, 0, 1, 0.5), [-1.5, *gone]),
        ((0, 1, 1, 0.5), [-1, *gone]),
        ((-2, 2, 1, 0.5), CYCLE),
        ((-2, 2, 1, 1e-10), CYCLE),
        ((-20, 0.2, 10, 0.5), 10 * CYCLE),
    ]
    weight, delay, decay, history = np.array([case for case, _ in cases]).T[..., None]
    networks = network(weight[..., None], delay[..., None], decay)
    found = je.lyapunov(networks, history, duration=1000)
    assert found.dtype == np.float32
    assert_allclose(found, [expected for _, expected in cases], rtol=3e-4, atol=3e-4)


def test_mackey_glass(float32):
    found = je.lyapunov(chaotic.mackey_glass(), 0.9)
    reference = chaotic.MACKEY_GLASS
    assert (abs(found - np.array(reference.exponents)) < reference.allowed(4096 * 17)).all()


@pytest.mark.thorough
def test_a_chaotic_mam(float32):
    found = je.lyapunov(chaotic.mam(), 0.1, duration=1e4, count=4)
    assert (abs(found - np.array(chaotic.MAM.exponents)) < chaotic.MAM.allowed(1e4)).all()


@pytest.mark.thorough
def test_units_time_scales_and_links_on_no_loop_under_jit_and_vmap(float32):
    def exponents(W, delays, decay, unit):
        units = jnp.array([1, unit])
        net = network(W * units[:, None], delays, decay, activation=lambda x: jnp.tanh(x / units))
        return je.lyapunov(net, 0.5 * units, duration=500, count=2, fill=7.0)

    ring = [[0, -1], [0.5, 0]], [[0, 1], [2, 0]], [1, 0.5]
    slaved = [[0, -1], [500, 0]], [[0, 1], [0, 0]], [1, 1000]

    def of_rest(*arrays):
        return je.characteristic_roots(network(*arrays), [0, 0]).roots.real[:2]

    cases = [
        ((*ring, 1), of_rest(*ring)),
        ((*ring, 1e-6), of_rest(*ring)),
        ((*slaved, 1), of_rest(*slaved)),
        (([[0, 0], [1, 0]], [[0, 0], [100, 0]], [1, 2], 1), [-1, -2]),
        (([[-2, 0], [1, 0]], [[2, 0], [200, 0]], [1, 1], 1e3), CYCLE[:2]),
        (([[0, 1], [-1, 0]], [[0, 0], [0, 0]], [0.1, 0.3], 1), [-0.2, -0.2]),
        ((ring[0], [[0, -1], [2, 0]], ring[2], 1), [7, 7]),  # a negative delay
    ]
    arrays = (jnp.array(each, float) for each in zip(*(case for case, _ in cases), strict=True))
    found = jax.jit(jax.vmap(exponents))(*arrays)
    assert_allclose(found, [expected for _, expected in cases], atol=5e-4)


@pytest.mark.thorough
def test_kinks_jumps_and_divergence(float32):
    kinds = np.eye(3)[[0, 0, 1, 2], :, None]

    def activation(x):
        return (kinds * jnp.stack([jax.nn.relu(x), jnp.clip(x, -1, 1), jnp.sign(x)])).sum(1)

    networks = network(np.reshape([0.5, 2, -2, -2], (4, 1, 1)), 2.0, activation=activation)
    with pytest.warns(je.NumericalWarning, match="1 diverged.*1 tolerance_not_met"):
        found = je.lyapunov(networks, 0.5, duration=1000, count=1)
    # The first decays to the kink, from above. A jump has no slope that tangents could follow.
    assert_allclose(found[:, 0], [roots(0.5, 2, 1)[0], np.nan, 0, np.nan], atol=1e-3)


@pytest.mark.thorough
def test_inputs_and_a_continued_run(float32):
    # With no delay the exponent is the mean of the slope of x', which `simulate` can take.
    neuron, frequencies = network([[-2.0]], 0.0), jnp.array([[1], [16]]) * 2 * np.pi

    def inputs(t):
        return frequencies * jnp.cos(frequencies * t)

    run = je.simulate(neuron, 0.5, 20 + np.arange(512) / 512, inputs=inputs, resumable=True)
    expected = (-1 - 2 / np.cosh(run.ys) ** 2).mean(1)
    assert_allclose(je.lyapunov(neuron, run, inputs=inputs, duration=200, count=1), expected, 1e-3)


@pytest.mark.thorough
def test_sparse_weights_a_constant_input_and_a_history_in_time():
    rng = np.random.default_rng(0)
    W = scipy.sparse.random_array((70, 70), density=0.05, rng=rng, data_sampler=rng.normal) / 3
    delays, inputs = rng.uniform(0, 2, (70, 70)), rng.normal(size=70) / 2
    rest = np.zeros(70)
    for _ in range(200):
        rest = W @ np.tanh(rest) + inputs
    expected = je.characteristic_roots(network(W.toarray(), delays), rest).roots.real[:3]
    found = je.lyapunov(network(W, delays), jnp.cos, inputs=inputs, duration=1000, count=3)
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.thorough
def test_chaos_is_told_from_a_cycle_and_from_an_unstable_rest(float32):
    networks = chaotic.mackey_glass(np.reshape([10, 16, 17, 30, 17], (5, 1, 1)))
    found = detect_chaos(networks, [[0.9]] * 4 + [[0.0]])
    assert found.is_chaotic.tolist() == [False, False, True, True, False]
    assert_allclose(found.exponent[-1], roots(0.2, 17, 0.1)[0], rtol=1e-3)


def test_bad_arguments_and_derivatives_are_refused():
    neuron, discrete = network([[-2.0]], 2.0), je.Elman.from_weights([[0.5]], [[1.0]])
    for call, error, message in [
        (lambda: je.lyapunov(neuron), TypeError, "history is missing"),
        (lambda: je.lyapunov(neuron, 0.5, 100), TypeError, "periods is not for"),
        (lambda: je.lyapunov(neuron, 0.5, duration=0), ValueError, "duration is 0"),
        (lambda: je.lyapunov(neuron, 0.5, count=1000), ValueError, "at most 256"),
        (lambda: je.lyapunov(discrete, [[1.0]], duration=5), TypeError, "duration is not for"),
        (lambda: je.lyapunov(discrete), TypeError, "needs its inputs"),
        (lambda: jax.grad(lambda x: je.lyapunov(neuron, x)[0])(0.5), TypeError, "no derivative"),
    ]:
        with pytest.raises(error, match=message):
            call()
