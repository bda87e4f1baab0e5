"""`estimate_state` on runs whose start is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.compiling.programs import program
from jaxelman.studies.optimise import jobs

RNG = np.random.default_rng(0)
NET = je.OHFElman.from_weights(
    [[0.6, -0.7, 0.2], [0.7, 0.5, -0.3], [0.1, 0.6, 0.4]],
    [[1.0], [0.3], [-0.5]],
    C=[[1.0, 0.5, 0.0], [0.0, -0.4, 0.8]],
    D=[[0.3, 0.2], [-0.2, 0.1]],
    alpha=0.2,
    gamma=0.3,
)
INPUTS = RNG.normal(size=(3, 20, 1))
STARTS = RNG.uniform(-1, 1, (3, 5))


@pytest.mark.parametrize("amplitude", [1.0, 1e-3, 0.0])
def test_exact_data_gives_the_exact_state_however_weak_the_input(amplitude):
    outputs, _ = NET(amplitude * INPUTS, STARTS)
    assert_allclose(je.estimate_state(NET, amplitude * INPUTS, outputs), STARTS, atol=1e-8)


def test_noise_does_not_throw_the_state_far():
    clean, _ = NET(INPUTS, STARTS)
    noisy = clean + 0.05 * np.random.default_rng(1).normal(size=clean.shape)
    state = je.estimate_state(NET, INPUTS, noisy)
    assert abs(state).max() < 3
    assert np.std(NET(INPUTS, state)[0] - clean) < 0.03 < np.std(NET(INPUTS)[0] - clean) / 3


def test_a_linear_network_has_the_least_squares_state_and_its_derivative():
    A, C = np.array([[0.8, -0.5], [0.5, 0.8]]), np.array([[1.0, 0.0]])
    observe = np.vstack([C @ np.linalg.matrix_power(A, k + 1) for k in range(8)])
    net = je.Elman.from_weights(A, np.zeros((2, 1)), C, activation="identity")

    def first_entry(outputs):
        return je.estimate_state(net, np.zeros(8), outputs)[0]

    value, slope = jax.jit(jax.value_and_grad(first_entry))(observe @ np.array([0.7, -0.4]))
    assert_allclose(value, 0.7, atol=1e-10)
    assert_allclose(slope, np.linalg.pinv(observe)[0], atol=1e-8)


def test_a_pytree_state_keeps_its_structure_in_float32(float32):
    def step(state, u):
        position, speed = state["position"] + state["speed"], 0.9 * state["speed"] + u[0]
        return {"position": position, "speed": speed}, position

    net = je.from_step(step, {"position": 0.0, "speed": 0.0})
    outputs, _ = net(INPUTS[0], {"position": 300.0, "speed": -2.0})
    state = je.estimate_state(net, INPUTS[0, :, 0], outputs)
    assert state["speed"].dtype == jnp.float32
    assert_allclose([state["position"], state["speed"]], [300, -2], rtol=1e-3)


def test_states_of_mixed_scale_in_slices_by_one_program(float32, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "SLICE_FLOPS", 1)
    rng, inputs, programs = np.random.default_rng(2), INPUTS[0, :10], []
    for _ in range(4):
        poles, scales = rng.uniform(0.5, 0.9, 2), 10 ** rng.uniform(-4, 4, 2)
        start = state = scales * rng.uniform(1, 2, 2)
        outputs = [state := poles * state + scales * u for u in inputs]
        net = je.from_step(lambda s, u, a=poles, b=scales: (a * s + b * u,) * 2, [0.0, 0.0])
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            found = je.estimate_state(net, inputs, outputs, progress=True)
        assert_allclose(found, start, rtol=1e-4)
        programs.append(program.cache_info().misses)
    assert len(set(programs)) == 1 and "estimating" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (np.zeros((19, 2)), "20 rows and outputs has 19"),
        (np.zeros((20, 3)), r"outputs has shape \(20, 3\)"),
        (np.full((20, 2), np.nan), r"outputs\[0, 0\] is nan"),
        (np.zeros((2, 20, 2)), "do not broadcast"),
    ],
)
def test_bad_records_are_named(outputs, message):
    with pytest.raises(ValueError, match=message):
        je.estimate_state(NET, INPUTS, outputs)
