"""A network that runs the user's code is known by what that code does at the time of the call."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.compiling.programs import program

INPUTS = np.array([[1.0], [-0.5], [0.25]])
SETTINGS = {"gain": 0.0}


def global_step(state, u):
    state = jnp.tanh(SETTINGS["gain"] * (state + u))
    return state, state


def global_activation(x):
    return jnp.tanh(SETTINGS["gain"] * x)


class Neuron(je.AbstractNetwork):
    gain: float

    @property
    def rest_state(self):
        return np.zeros(1)

    def step(self, state, u):
        state = jnp.tanh(self.gain * (state + u))
        return state, state


def with_activation(activation, weight=((1.0,),)):
    return je.Elman.from_weights(weight, [[1.0]], activation=activation)


def layered(activation):
    links = [je.Link("input", "h", 0, [[1.0]]), je.Link("h", "h", 1, [[1.0]])]
    return je.LayeredNetwork(1, {"h": je.Layer(1, activation)}, links, "h")


# Each is s' = tanh(gain (s + u)).
NEURONS = {
    "global": lambda gain: je.from_step(global_step, [0.0]),
    "lambda": lambda gain: je.from_step(lambda s, u: (jnp.tanh(gain * (s + u)),) * 2, [0.0]),
    "field": Neuron,
    "global activation": lambda gain: with_activation(global_activation),
    "lambda activation": lambda gain: layered(lambda x: jnp.tanh(gain * x)),
    "derived activation": lambda gain: with_activation(je.Activation.from_named("tanh", gain)),
}


def by_numpy(gain, weight=1.0):
    outputs = [0.0]
    for (u,) in INPUTS:
        outputs.append(np.tanh(gain * (weight * outputs[-1] + u)))
    return outputs[1:]


@pytest.mark.parametrize("name", NEURONS)
def test_a_new_float_is_used_and_compiles_nothing(name, float32, monkeypatch):
    programs = []
    for gain in 0.1, 0.5, 0.7:
        monkeypatch.setitem(SETTINGS, "gain", gain)
        assert_allclose(NEURONS[name](gain)(INPUTS)[0][:, 0], by_numpy(gain), rtol=1e-5)
        programs.append(program.cache_info().misses)
    assert len(set(programs)) == 1


def test_a_tile_of_networks_takes_a_traced_activation():
    weights = np.linspace(1, -1, 64)

    def last_outputs(gain):
        return with_activation(lambda x: jnp.tanh(gain * x), weights[:, None, None])(INPUTS)[0]

    outputs, slopes = jax.jvp(last_outputs, (0.5,), (1.0,))
    expected = [np.array([by_numpy(gain, w) for w in weights]) for gain in (0.5, 0.5001, 0.4999)]
    assert_allclose(outputs[..., 0], expected[0], atol=1e-14)
    assert_allclose(slopes[..., 0], (expected[1] - expected[2]) / 2e-4, atol=1e-6)


def test_a_key_may_be_a_leaf_or_be_closed_over():
    key = jax.random.key(0)

    def step(key, state, u):
        return state, u + jax.random.normal(key, (1,))

    for function in jax.tree_util.Partial(step, key), lambda state, u: step(key, state, u):
        outputs, _ = je.from_step(function, [0.0])(np.stack([INPUTS, INPUTS]))
        assert_allclose(outputs[1], INPUTS + jax.random.normal(key, (1,)))


def test_a_class_keeps_its_own_unroll():
    class Summing(Neuron):
        def unroll(self, inputs, state):
            return self.gain * jnp.cumsum(inputs, 0), state

    assert_allclose(Summing(2.0)(INPUTS)[0], 2 * INPUTS.cumsum(0))


def test_float32_arrays_stay_so_whatever_the_code_closes_over():
    network = with_activation(lambda x: jnp.where(x > 0, x, 0.0), np.float32([[0.5]]))
    assert network(INPUTS.astype("float32"))[0].dtype == np.float32


@pytest.mark.parametrize(
    "build",
    [
        lambda key: je.OHFElman(1, 2, 1, 0.3, 0.2, ["tanh", "relu"], key=key),
        lambda key: je.Elman(1, 2, 1, np.linspace(0, 0.9, 64), key=key),
        lambda key: je.from_torch({"weight_ih": np.ones((6, 1)), "weight_hh": np.ones((6, 2))}),
        lambda key: layered(jnp.sin),
    ],
)
def test_runs_and_gradients_work_in_the_debugging_modes(build, float32):
    def gradient():
        network = build(jax.random.key(0))
        return eqx.filter_jit(jax.grad(lambda net: net(INPUTS)[0].sum()))(network)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        strict = gradient()
    assert eqx.tree_equal(strict, gradient(), rtol=1e-6)
