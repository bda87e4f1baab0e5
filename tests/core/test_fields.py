import collections

import equinox as eqx
import jax
import numpy as np
import pytest

from jaxelman.core.fields import Declaration, declarations, member_field, trainable


class Inner(eqx.Module):
    plain: np.ndarray
    delays: np.ndarray = member_field(2, "delays")


class Model(eqx.Module):
    inner: list[Inner]
    count: np.ndarray
    alphas: dict[str, np.ndarray] = member_field(0, "alpha")
    frozen: tuple = member_field(1, "never")


MODEL = Model([Inner(np.ones(2), np.ones((2, 2)))], np.arange(2), {"h": np.ones(())}, (np.ones(2),))


def test_each_leaf_takes_the_nearest_declaration():
    ranks = [found.rank for found in declarations({"model": MODEL}, Declaration(7))]
    assert ranks == [7, 2, 7, 0, 1]


@pytest.mark.parametrize("alpha", [False, True])
@pytest.mark.parametrize("delays", [False, True])
def test_only_weights_are_trained_unless_asked(alpha, delays):
    chosen = trainable(MODEL, alpha=alpha, delays=delays)
    assert jax.tree.leaves(chosen) == [True, delays, False, alpha, False]


def test_the_filter_partitions_any_tree():
    tree = (MODEL, {"scale": np.ones(3), "function": abs, "number": 1.0})
    params, rest = eqx.partition(tree, trainable(tree))
    assert [leaf.shape for leaf in jax.tree.leaves(params)] == [(2,), (3,)]
    assert eqx.tree_equal(eqx.combine(params, rest), tree)


@pytest.mark.parametrize(
    "hold",
    [
        collections.namedtuple("Pair", "model"),
        lambda model: collections.OrderedDict(model=model),
        lambda model: jax.tree_util.Partial(print, model),
    ],
)
def test_a_model_in_any_container_keeps_its_fixed_arrays(hold):
    assert jax.tree.leaves(trainable(hold(MODEL))) == [True, False, False, False, False]
    assert {found.rank for found in declarations(hold(MODEL), Declaration(7))} == {7}
