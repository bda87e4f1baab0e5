import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).normal(size=(8, 2))
REST = {"mean": np.zeros(2), "rest": (1.0, np.zeros((2, 2)))}


def statistics(decay, state, u):
    weight, products = state["rest"]
    mean = decay * state["mean"] + u
    return {"mean": mean, "rest": (decay * weight, products + jnp.outer(u, u))}, {"y": mean.sum()}


def test_a_pytree_state_is_carried_batched_and_continued():
    network = je.from_step(jax.tree_util.Partial(statistics, 0.5), REST)
    _, state = network(np.stack([INPUTS[:4], -INPUTS[:4]]))
    outputs, state = network(INPUTS[4:], state)
    assert outputs["y"].shape == (2, 4)
    assert_allclose(state["mean"][0], 0.5 ** np.arange(7, -1, -1) @ INPUTS)
    assert_allclose(state["rest"][0], [0.5**8] * 2)
    assert_allclose(state["rest"][1][1], INPUTS.T @ INPUTS)


def test_gradients_reach_closures_and_the_arrays_of_a_step():
    def last_weight(network):
        return network(INPUTS)[1]["rest"][0]

    closed = jax.grad(lambda d: last_weight(je.from_step(lambda s, u: statistics(d, s, u), REST)))
    assert_allclose(closed(0.5), 8 * 0.5**7)
    network = je.from_step(jax.tree_util.Partial(statistics, jnp.asarray(0.5)), REST)
    params, rest = eqx.partition(network, je.trainable(network))
    gradient = jax.grad(lambda params: last_weight(eqx.combine(params, rest)))(params)
    assert_allclose(jax.tree.leaves(gradient), [8 * 0.5**7])


def test_a_step_need_not_be_hashable():
    class Delay:
        __hash__ = None

        def __call__(self, state, u):
            return u, state

    assert_allclose(je.from_step(Delay(), [0, 0])(INPUTS)[0][1:], INPUTS[:-1])


@pytest.mark.parametrize("kind", [eqx.nn.GRUCell, eqx.nn.LSTMCell])
def test_a_cell_runs_and_trains_as_in_equinox(kind):
    cell, readout = kind(2, 3, key=KEY), eqx.nn.Linear(3, 1, key=KEY)
    network = je.from_cell(cell, readout)

    def direct(parts):
        def step(state, u):
            state = parts[0](u, state)
            return state, parts[1](state if kind is eqx.nn.GRUCell else state[0])

        return jax.lax.scan(step, network.rest_state, INPUTS)[1].sum()

    expected, (in_cell, in_readout) = jax.jit(jax.value_and_grad(direct))((cell, readout))
    value, gradient = jax.jit(jax.value_and_grad(lambda net: net(INPUTS)[0].sum()))(network)
    assert_allclose(value, expected)
    assert eqx.tree_equal((gradient.cell, gradient.readout), (in_cell, in_readout), atol=1e-12)
    assert all(jax.tree.leaves(je.trainable(network)))


def test_a_flax_cell_runs_as_in_flax():
    linen = pytest.importorskip("flax.linen")
    rnn = linen.RNN(linen.LSTMCell(3, param_dtype=float))
    variables = jax.jit(rnn.init)(KEY, INPUTS)
    step = jax.tree_util.Partial(rnn.cell.apply, {"params": variables["params"]["cell"]})
    outputs, _ = je.from_step(step, (np.zeros(3), np.zeros(3)))(INPUTS)
    assert_allclose(outputs, jax.jit(rnn.apply)(variables, INPUTS), atol=1e-13)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: je.from_step(3, 0.0), "step is 3"),
        (lambda: je.from_step(max, None), "at least one array"),
        (lambda: je.from_step(lambda s, u: s, [0.0])(INPUTS), "must return a pair"),
        (lambda: je.from_step(lambda s, u: (u, u), [0.0])(INPUTS), r"\(1,\) into .* \(2,\)"),
        (lambda: je.from_step(max, REST)(INPUTS, np.zeros(7)), "state has the structure"),
        (lambda: je.from_cell(eqx.nn.Linear(2, 3, key=KEY)), "cell is a Linear"),
        (lambda: je.from_cell(eqx.nn.GRUCell(2, 3, key=KEY), "fc"), "readout is a str"),
        (
            lambda: je.from_cell(eqx.nn.GRUCell(2, 3, key=KEY), eqx.nn.Linear(2, 3, key=KEY)),
            "readout takes 2 values, but the cell has 3",
        ),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
