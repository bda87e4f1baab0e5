import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.compiling.programs import program
from tests.dynamics.cases import column, ensemble, jacobians, neuron, run_periods


def logistic(rate):
    return je.from_step(lambda x, u: (rate * x * (1 - x), x), jnp.full(1, 0.3)), column(0)


def state_of(network, inputs, state):
    return state[0]


def leaky(alpha):
    return je.Elman.from_weights([[0.5]], [[1.0]], alpha=alpha), [[1.0]]


def test_the_logistic_map_has_its_known_regimes():
    rates = [2.5, 2.99, 3.2, 3.5, 3.84, 3.9, 4.5]
    table = je.sweep_grid(logistic, {"rate": rates}, samples=4, measure=lambda *given: given[2][0])
    assert list(table.regime.values) == (
        ["periodic"] * 2 + ["subharmonic"] * 3 + ["chaotic", "diverged"]
    )
    assert list(table.period.values) == [1, 1, 2, 4, 3, 0, 0]
    closed_forms = [np.log(0.5), np.log(0.99), np.log(abs(4 + 2 * 3.2 - 3.2**2)) / 2]
    assert_allclose(table.exponent[:3], closed_forms, atol=1e-8)
    assert_allclose(table.exponent.sel(rate=3.9), 0.495, atol=0.03)
    two_cycle = table.sel(rate=3.2)
    assert_allclose(two_cycle.output_amplitude, np.sqrt(0.2 * 4.2) / 6.4, atol=1e-10)
    assert_allclose(two_cycle.samples.mean(), 4.2 / 6.4, atol=1e-10)
    assert_allclose(table.measure[0], 0.6, atol=1e-10)
    assert table.residual[:5].max() < 1e-12 and table.exponent[6].isnull()
    assert (table.regime == "subharmonic").sum() == 3
    assert table.period.groupby(table.regime).max().sel(regime="subharmonic") == 4
    xr.testing.assert_identical(pickle.loads(pickle.dumps(table)), table)


def test_tori_drifts_and_slow_changes_are_told_apart():
    rotation = np.array([[np.cos(1), -np.sin(1)], [np.sin(1), np.cos(1)]])

    def build(case):
        # A torus; a drift; slow growth, straight and in a spiral; a slow spiral that settles.
        A = jnp.stack([1.2 * rotation, np.eye(2), 1.004 * np.eye(2), 1.001 * rotation, rotation])
        A = A.at[4].multiply(0.9999)[case]

        def step(state, u):
            return jnp.where(case == 0, jnp.tanh(A @ state), A @ state) + u, state

        return je.from_step(step, jnp.zeros(2)), column(0.01)

    table = je.sweep_grid(build, {"case": range(5)})
    assert list(table.regime.values) == ["quasiperiodic", *["diverged"] * 3, "periodic"]
    assert_allclose(table.exponent[[0, 4]], [0, np.log(0.9999)], atol=2e-4)


@pytest.mark.thorough
def test_strong_gains_agree_with_a_long_simulation():
    A, B, u = ensemble(8, 5, 600, gain=2)
    table = je.sweep(je.Elman.from_weights(A, B, alpha=0.2), u)
    states, end = run_periods(A, B, u, 0.2, 2000)
    settles = abs(end - states[:, 0]).max(1) < 1e-9
    assert ((table.regime == "periodic") == settles).mean() >= 0.99
    assert (table.regime == "unresolved").mean() < 0.01
    assert {"subharmonic", "quasiperiodic", "chaotic"} <= set(table.regime.values)
    both = settles & (table.period.values == 5)
    monodromy = np.eye(8)
    for factor in jacobians(A, B, u, 0.2, states)[both].swapaxes(0, 1):
        monodromy = factor @ monodromy
    exponents = np.log(abs(np.linalg.eigvals(monodromy)).max(1)) / 5
    assert_allclose(table.exponent[both], exponents, atol=1e-4)
    amplitudes = np.ptp(np.tanh(states @ A.mT + u @ B.mT), axis=1) / 2
    assert_allclose(table.output_amplitude[both], amplitudes[both], atol=1e-7)


def test_a_large_network_gets_its_exponent_from_a_small_basis(float32):
    A, B, u = ensemble(20, 16, 40, gain=0.8)
    table = je.sweep(je.Elman.from_weights(A, B), u)
    monodromy = np.eye(20)
    for factor in jacobians(A, B, u, 0, run_periods(A, B, u, 0, 20)[0]).swapaxes(0, 1):
        monodromy = factor @ monodromy
    assert (table.regime == "periodic").all() and table.exponent.dtype == np.float32
    assert_allclose(
        table.exponent, np.log(abs(np.linalg.eigvals(monodromy)).max(1)) / 16, atol=1e-3
    )


def test_options_count_attractors_and_add_the_contraction():
    weights = [[[0.5, 0], [0, 0.2]], [[2, 0], [0, 0.5]], [[2, 0], [0, 2]], [[-2, 0], [0, -2]]]
    networks = [je.Elman.from_weights(A, np.ones((2, 1))) for A in [*weights, [[4, -2], [8, -4]]]]
    names = ["mild", "one", "two", "flip", "nilpotent"]
    table = je.sweep(networks, column(0), coords={"name": names}, starts=64, contraction=True)
    assert list(table.attractors.values) == [1, 2, 4, 2, 3]
    assert_allclose(table.contraction[:4], [0.5, 2, 2, 2], rtol=1e-6)
    # With no input, rest is an unstable orbit. A nudge leads to s = tanh(2 s) = 0.9575.
    assert_allclose(table.exponent.sel(name="two"), np.log(2 * (1 - 0.95750402**2)), atol=1e-5)


def test_a_changed_closure_is_not_served_from_a_cache():
    offset = np.array([0.1])

    def build(weight):
        return je.Elman.from_weights([[weight]], [[1.0]], activation="identity"), offset[None]

    def ends():
        return je.sweep_grid(build, {"weight": [0, 0.5]}, measure=lambda *given: given[2]).measure

    assert_allclose(ends(), [[0.1], [0.2]])
    offset = np.array([0.3])
    assert_allclose(ends(), [[0.3], [0.6]])


def test_a_step_is_swept_as_it_behaves_now_and_a_new_float_compiles_nothing(tmp_path, float32):
    settings = {}

    def step(key, state, u):
        return settings["gain"] * state + jax.random.normal(key, (1,)), state

    def swept(gain):
        settings["gain"] = gain
        network = je.from_step(jax.tree_util.Partial(step, jax.random.key(0)), jnp.zeros(1))
        table = je.sweep(network, np.zeros((70, 1, 1)), tmp_path / str(gain), measure=state_of)
        assert_allclose(table.exponent, np.log(gain), atol=1e-4)
        return table.measure * (1 - gain)

    drawn = float(jax.random.normal(jax.random.key(0), (1,))[0])
    assert_allclose(swept(0.1), drawn, rtol=1e-4)
    programs = program.cache_info().misses
    assert_allclose(swept(0.5), drawn, rtol=1e-4)
    assert program.cache_info().misses == programs
    # The chunks run in threads, which must draw as this one does.
    with jax.threefry_partitionable(False), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        other = float(jax.random.normal(jax.random.key(0), (1,))[0])
        assert_allclose(swept(0.25), other, rtol=1e-4)
    assert other != drawn


def test_delayed_networks_show_where_each_history_ends():
    # x' = -x + w tanh x(t - 2) rests at 0, has two resting places, or oscillates.
    networks = je.DelayedNetwork.from_weights(np.reshape([0.5, 2, -3], (3, 1, 1, 1)), 2.0)
    table = je.sweep(networks, column(-0.5, 0.5), coords={"w": [0.5, 2, -3], "start": [-0.5, 0.5]})
    assert list(table.regime.values[:, 0]) == ["equilibrium", "equilibrium", "oscillating"]
    assert_allclose(table.end[:2, :, 0], [[0, 0], [-1.915008048, 1.915008048]], atol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: je.sweep_grid(logistic, {"rate": []}), "list of values"),
        (lambda: je.sweep_grid(logistic, {"rate": [np.nan]}), "is nan"),
        (lambda: je.sweep_grid(logistic, {"rate": ["3"]}), "real numbers"),
        (lambda: je.sweep_grid(logistic, dict.fromkeys("abcd", range(999))), "members"),
        (lambda: je.sweep_grid(lambda w: neuron(1), {"w": [1]}), r"\(network, inputs\)"),
        (lambda: je.sweep_grid(lambda w: (neuron([1, 2]), [[w]]), {"w": [1]}), "one member"),
        (lambda: je.sweep_grid(leaky, {"alpha": [0, 1]}), "takes alpha from 0 to 1"),
        (lambda: je.sweep_grid(leaky, {"alpha": [0.5, -0.5]}), "takes alpha from -0.5 to 0.5"),
        (lambda: je.sweep_grid(lambda seed: np.random.default_rng(seed), {"seed": [1]}), "traced"),
        (lambda: je.sweep(neuron([1, 2]), [[0]], coords={"w": [1]}), "coords has axes"),
        (lambda: je.sweep([neuron(1), neuron([1, 2])], [[0]]), r"networks\[1\]"),
        (lambda: je.sweep(neuron(1), [[0]], starts=-1), "starts is -1"),
        (lambda: je.sweep(neuron(1), [[0]], duration=5), "for delayed networks"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
