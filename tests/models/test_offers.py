import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.models.offers import has_graph, is_built_in, offers, runs_user_code

KEY = jax.random.key(0)
INPUTS = np.array([[1.0], [-0.5], [0.25]])


class Leaky(je.Elman):
    def step(self, state, u):
        following, y = super().step(state, u)
        return following + 0.25 * state, y


class Doubled:
    def hidden(self, context, u):
        return 2 * super().hidden(context, u)


class Mixed(Doubled, je.Elman):
    pass


class Labelled(je.Elman):
    label: str = eqx.field(static=True, default="mine")

    def __init__(self, key):
        super().__init__(1, 2, 1, key=key)

    def __repr__(self):
        return self.label

    def energy(self, state):
        return state @ state


class Inhibited(je.DelayedNetwork):
    @property
    def effective_weights(self):
        return -abs(self.W)


def test_a_subclass_is_built_in_unless_it_overrides_what_the_equations_use():
    for network in je.Elman(1, 2, 1, key=KEY), Labelled(KEY):
        assert has_graph(network) and offers(network, "unroll_by_parts")
        assert not runs_user_code(network)
    for network in Leaky(1, 2, 1, key=KEY), Mixed(1, 2, 1, key=KEY):
        assert not (is_built_in(network) or offers(network, "unroll_by_parts"))
        assert runs_user_code(network)
        with pytest.raises(TypeError, match="overrides (step|hidden) of Elman"):
            network.as_layered()
    assert is_built_in(je.memorize([[[1, -1]], [[1]]]))
    assert not is_built_in(Inhibited(2, key=KEY))


def test_functions_of_the_user_are_told_from_built_in_ones():
    cell = eqx.nn.GRUCell(1, 2, key=KEY)
    assert not runs_user_code(je.from_cell(cell, eqx.nn.Linear(2, 1, key=KEY)))
    assert not runs_user_code(je.DelayedNetwork(2, key=KEY))
    assert runs_user_code(je.from_cell(cell, jnp.sin))
    assert runs_user_code(je.from_step(lambda state, u: (state, u), 0.0))
    assert runs_user_code(je.Elman(1, 2, 1, activation=jnp.sin, key=KEY))
    assert runs_user_code(je.DelayedNetwork(2, activation=jnp.sin, key=KEY))


@pytest.mark.parametrize("count", [1, 64])
@pytest.mark.parametrize(("cls", "leak", "gain"), [(Leaky, 0.25, 1), (Mixed, 0, 2)])
def test_a_run_follows_the_equations_of_the_subclass(cls, leak, gain, count):
    weights = np.linspace(0.5, -0.5, count)
    outputs, end = cls.from_weights(weights[:, None, None], [[1.0]])(INPUTS)
    state = np.zeros(count)
    for k, u in enumerate(INPUTS):
        x = gain * np.tanh(weights * state + u)
        state = leak * state + x
        assert_allclose(outputs[:, k, 0], x)
    assert_allclose(end[:, 0], state)


@pytest.mark.parametrize(
    "call",
    [
        lambda network: je.simulate(network, [0.5, 0.5], [1.0]),
        je.equilibria,
        lambda network: je.characteristic_roots(network, [0, 0]),
    ],
)
def test_a_delayed_subclass_with_other_equations_is_refused(call):
    with pytest.raises(TypeError, match="Inhibited overrides effective_weights"):
        call(Inhibited(2, key=KEY))
