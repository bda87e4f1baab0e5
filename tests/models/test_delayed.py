import equinox as eqx
import jax
import numpy as np
import pytest

import jaxelman as je

W = np.array([[0, 0, 1.0], [0, 0, 2], [3, 4, 0]])


def test_a_shared_delay_reads_as_a_matrix():
    weights, delays = je.DelayedNetwork.from_weights(W, 0.5).synapses
    np.testing.assert_array_equal(weights, W[None])
    np.testing.assert_array_equal(delays, np.full((1, 3, 3), 0.5))


def test_a_pair_may_have_several_delays():
    network = je.DelayedNetwork.from_synapses([(0, 1, 2, 0.3), (0, 1, 1, 0.5), (1, 1, -1, 0)])
    weights, delays = network.synapses
    np.testing.assert_array_equal(weights, [[[0, 0], [2, -1]], [[0, 0], [1, 0]]])
    np.testing.assert_array_equal(delays[:, 1, 0], [0.3, 0.5])


def test_training_cannot_create_forbidden_links():
    mam = je.MAM.from_weights(W, 1.0, fields=(2, 1))
    listed = je.DelayedNetwork.from_synapses(
        [(2, 0, 1, 1), (2, 1, 2, 1), (0, 2, 3, 1), (1, 2, 4, 1)]
    )
    for network in (mam, listed):
        trained = eqx.tree_at(lambda net: net.W, network, network.W + 1)
        np.testing.assert_array_equal(trained.synapses.weights[0], W + (W != 0))


def test_delays_are_trained_only_on_request():
    mam = je.MAM((2, 3), key=jax.random.key(0))
    assert je.trainable(mam).W and not je.trainable(mam).delays
    assert je.trainable(mam, delays=True).delays


def test_neurons_are_addressed_by_field():
    mam = je.MAM((2, 3, 1), key=jax.random.key(0))
    assert mam.field(1) == slice(2, 5) and mam.field(-1) == slice(5, 6)
    assert [part.tolist() for part in mam.split(np.arange(6))] == [[0, 1], [2, 3, 4], [5]]
    assert not mam.W[mam.field(1), mam.field(1)].any() and mam.W[mam.field(0), mam.field(1)].all()


def test_leading_axes_are_a_batch():
    network = je.DelayedNetwork.from_weights(np.stack([W, W]), np.ones((4, 1, 1, 1)))
    assert network.batch_shape == (4, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: je.DelayedNetwork.from_weights(W, -W), r"delays\[0, 2\] is -1.0"),
        (lambda: je.DelayedNetwork.from_weights(W, [1, 2, 3]), r"delays has shape \(3,\)"),
        (lambda: je.DelayedNetwork.from_weights(W[:2], 1), "square"),
        (lambda: je.DelayedNetwork.from_weights(W, 1, decay=-1), "decay"),
        (lambda: je.DelayedNetwork.from_weights(W, 1, bias=[1, 2]), "bias has shape"),
        (lambda: je.DelayedNetwork.from_synapses([(0, 1, 1)]), r"synapses\[0\]"),
        (lambda: je.DelayedNetwork.from_synapses([(0, 1, 1, -1)]), "delay of synapses"),
        (lambda: je.DelayedNetwork.from_synapses([(0, 3, 1, 1)], size=2), "size is 2"),
        (lambda: je.MAM.from_weights(W, 1, fields=(1, 2)), r"W\[1, 2\].*inside a field"),
        (lambda: je.MAM.from_weights(W, 1, fields=(2, 2)), "hold 4 neurons"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
