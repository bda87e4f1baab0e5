import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.batches import Batch, take_networks
from jaxelman.core.fields import member_field


class Model(eqx.Module):
    function: object
    table: np.ndarray
    weight: np.ndarray = member_field(2)


def batch_of(weights, vectors):
    rng = np.random.default_rng(0)
    model = Model(abs, rng.normal(size=(7, 2)), rng.normal(size=(*weights, 2, 3)))
    return Batch.of(model=(model, None), x=(rng.normal(size=(*vectors, 3)), 1))


@pytest.mark.parametrize(
    "weights, vectors", [((), ()), ((4,), ()), ((4, 1), (5,)), ((1,), (1, 1)), ((0,), (1,))]
)
def test_members_broadcast_as_in_numpy(weights, vectors):
    def member(model, x):
        assert model.weight.shape == (2, 3) and x.shape == (3,) and model.table.shape == (7, 2)
        return model.function(model.weight @ x) + model.table[0]

    batch = batch_of(weights, vectors)
    model, x = batch.unpack().values()
    expected = abs(np.einsum("...ij,...j->...i", model.weight, x)) + model.table[0]
    assert batch.shape == expected.shape[:-1] and batch.size == expected.size // 2
    assert_allclose(jax.jit(lambda batch: batch.map(member))(batch), expected)


def test_axes_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"model.weight has \(4,\), x has \(5,\)"):
        batch_of((4,), (5,))


def test_networks_are_picked_along_their_broadcast_axes():
    class Pair(eqx.Module):
        shared: np.ndarray = member_field(1)
        row: np.ndarray = member_field(1)
        column: np.ndarray = member_field(0)

    pairs = Pair(np.ones(2), np.arange(6).reshape(3, 1, 2), np.arange(4))
    traced = jax.jit(take_networks)(pairs, (2, 1))
    for one in take_networks(pairs, (-1, 1)), traced:
        assert [leaf.tolist() for leaf in jax.tree.leaves(one)] == [[1, 1], [4, 5], 1]
    assert take_networks(pairs, np.s_[:2, 3]).column.tolist() == [3, 3]
    with pytest.raises(TypeError, match="one network"):
        take_networks(traced, 0)


def test_only_arrays_are_leaves():
    assert [leaf.shape for leaf in jax.tree.leaves(batch_of((), ()))] == [(7, 2), (2, 3), (3,)]
