"""Every kind of network goes through the same orbit solver."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman import Layer, LayeredNetwork, Link

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).normal(size=(3, 2))


def delayed_graph():
    layers = {"h": Layer(2, alpha=0.3), "y": Layer(1)}
    links = [Link("input", "h", 2), Link("h", "y"), Link("y", "h", 2), Link("h", "h", 1)]
    return LayeredNetwork(2, layers, links, "y", key=KEY)


def torch_lstm():
    rng = np.random.default_rng(0)
    shapes = {"weight_ih": (8, 2), "weight_hh": (8, 2), "bias_ih": (8,), "bias_hh": (8,)}
    return je.from_torch({key: 0.5 * rng.normal(size=shape) for key, shape in shapes.items()})


def last_period(network, inputs):
    return network(np.tile(inputs, (200, 1)))[0][..., -3:, :]


@pytest.mark.parametrize(
    "build, batch",
    [
        (delayed_graph, (9,)),
        (torch_lstm, (9,)),
        (lambda: je.from_cell(eqx.nn.LSTMCell(2, 2, key=KEY)), ()),
        (lambda: LayeredNetwork.stack(2, [2, 1], key=KEY), ()),
    ],
    ids=["graph", "torch", "cell", "feedforward"],
)
def test_the_orbit_is_where_a_long_run_ends(build, batch):
    network, inputs = build(), np.random.default_rng(1).normal(size=(*batch, 3, 2))
    orbit = je.periodic_orbit(network, inputs)
    assert_allclose(orbit.outputs, last_period(network, inputs), atol=1e-9)


def test_the_gradient_of_an_orbit_reaches_a_cell():
    network = je.from_cell(eqx.nn.GRUCell(2, 2, key=KEY))
    implicit = jax.jit(jax.grad(lambda net: je.periodic_orbit(net, INPUTS).outputs.sum()))(network)
    unrolled = jax.jit(jax.grad(lambda net: last_period(net, INPUTS).sum()))(network)
    assert_allclose(ravel_pytree(implicit)[0], ravel_pytree(unrolled)[0], atol=1e-8)


def test_a_linear_core_is_solved_when_unstable_and_reported_when_singular():
    loops = np.array([0.5, 2.0, 1.0])[:, None, None]
    links = [Link("input", "y", 0, [[1.0]]), Link("y", "y", 1, loops)]
    network = LayeredNetwork(1, {"y": Layer(1, "identity")}, links, "y")
    with pytest.warns(je.NumericalWarning):
        orbit = je.periodic_orbit(network, [[1.0], [-1.0]])
    assert_allclose(orbit.outputs[:2, 0, 0], [1 / 1.5, 1 / 3], atol=1e-10)
    assert orbit.result[2] == je.Reason.singular
