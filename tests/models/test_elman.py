import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.batches import Batch
from jaxelman.batching.compiling.programs import program
from jaxelman.batching.unroll import piece_length
from jaxelman.models import base

RNG = np.random.default_rng(0)
A, B, C, D = (0.5 * RNG.normal(size=shape) for shape in [(3, 3), (3, 2), (2, 3), (2, 2)])
BIASES = {"hidden_bias": RNG.normal(size=3), "output_bias": RNG.normal(size=2)}
INPUTS = RNG.normal(size=(10, 2))


def by_the_equations(A, inputs, alpha, D=0 * D, gamma=0.0, f=np.tanh):
    s, r, outputs = np.zeros(3), np.zeros(2), []
    for u in inputs:
        x = f(A @ s + B @ u + BIASES["hidden_bias"])
        outputs.append(C @ x + D @ r + BIASES["output_bias"])
        s, r = alpha * s + x, gamma * r + outputs[-1]
    return np.array(outputs), np.concatenate([s, r])


def elman(A=A, alpha=0.9, **options):
    return je.Elman.from_weights(A, B, C, alpha, **BIASES, **options)


@pytest.mark.parametrize("alpha", [0.0, 0.9])
def test_elman_follows_its_equations(alpha):
    outputs, state = elman(alpha=alpha)(INPUTS)
    expected, end = by_the_equations(A, INPUTS, alpha)
    assert_allclose(outputs, expected, atol=1e-13)
    assert_allclose(state, end[:3], atol=1e-13)


def test_ohf_follows_its_equations_by_unroll_and_by_step():
    network = je.OHFElman.from_weights(A, B, C, D, 0.3, 0.4, **BIASES)
    expected, end = by_the_equations(A, INPUTS, 0.3, D, 0.4)
    for outputs, state in network(INPUTS), je.AbstractNetwork.unroll(network, INPUTS, np.zeros(5)):
        assert_allclose(outputs, expected, atol=1e-13)
        assert_allclose(state, end, atol=1e-13)
    assert_allclose(network.linear_loop, D + 0.4 * np.eye(2))


def test_timing_of_feedback():
    unit = je.Elman.from_weights([[1]], [[1]], alpha=0.5, activation="identity")
    assert unit([[1], [0], [0]])[0].ravel().tolist() == [1, 1, 1.5]


def test_a_continued_run_equals_one_run_and_no_state_leaks():
    network = elman()
    whole, end = network(INPUTS)
    first, state = network(INPUTS[:4])
    second, state = network(INPUTS[4:], state)
    assert_allclose(np.concatenate([first, second]), whole, atol=1e-14)
    assert_allclose(state, end, atol=1e-14)
    assert np.array_equal(network(INPUTS)[0], whole)


def test_one_activation_for_each_neuron():
    def mixed(z):
        return np.array([max(z[0], 0), np.sin(z[1]), np.clip(z[2], -1, 1)])

    outputs, _ = elman(activation=["relu", jnp.sin, "saturating"])(INPUTS)
    assert_allclose(outputs, by_the_equations(A, INPUTS, 0.9, f=mixed)[0], atol=1e-13)


# The three cases take the three paths: the unroll of each member, a tile, and wide steps.
@pytest.mark.parametrize(
    "gains, alphas, runs", [((2, 1, 1), (3, 1), (4,)), ((9, 1), (8,), ()), ((), (), (3000,))]
)
def test_batch_axes_broadcast(gains, alphas, runs):
    rng = np.random.default_rng(1)
    As = rng.uniform(size=gains + (1, 1)) * A
    alpha, inputs = rng.uniform(size=alphas), rng.normal(size=runs + (10, 2))
    outputs, state = elman(As, alpha)(inputs)
    shape = np.broadcast_shapes(gains, alphas, runs)
    assert outputs.shape == (*shape, 10, 2) and state.shape == (*shape, 3)
    for index in list(np.ndindex(shape))[:30]:
        expected, end = by_the_equations(
            np.broadcast_to(As, (*shape, 3, 3))[index],
            np.broadcast_to(inputs, (*shape, 10, 2))[index],
            np.broadcast_to(alpha, shape)[index],
        )
        assert_allclose(outputs[index], expected, atol=1e-12)
        assert_allclose(state[index], end[:3], atol=1e-12)


def test_answer_does_not_depend_on_the_batch_in_float32(float32):
    gains = np.linspace(1, 0, 10_000)[:, None, None]
    alone, among = elman(alpha=0.5)(INPUTS)[0], elman(gains * A, 0.5)(INPUTS)[0]
    assert alone.dtype == among.dtype == np.float32
    assert_allclose(among[0], alone, atol=1e-5)


def test_networks_can_be_built_inside_jit_and_vmap():
    outputs = jax.jit(jax.vmap(lambda gain: elman(gain * A, gain / 2)(INPUTS)[0]))(jnp.r_[1.0, 0.4])
    assert_allclose(outputs[1], by_the_equations(0.4 * A, INPUTS, 0.2)[0], atol=1e-13)


def test_a_network_can_itself_be_jitted():
    for alpha in 0.1, 0.2:
        outputs, _ = jax.jit(elman(alpha=alpha))(INPUTS)
        assert_allclose(outputs, by_the_equations(A, INPUTS, alpha)[0], atol=1e-13)


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_gradient_in_alpha_matches_differences(alpha):
    slope = jax.grad(lambda network: network(INPUTS)[0].sum())(elman(alpha=alpha)).alpha
    up, down = (by_the_equations(A, INPUTS, alpha + h)[0].sum() for h in (1e-6, -1e-6))
    assert_allclose(slope, (up - down) / 2e-6, rtol=1e-6)


def test_gradient_reaches_a_value_that_an_activation_closes_over():
    slope = jax.grad(lambda g: elman(activation=lambda z: jnp.tanh(g * z))(INPUTS)[0].sum())(0.7)
    up, down = (
        by_the_equations(A, INPUTS, 0.9, f=lambda z, g=g: np.tanh(g * z))[0].sum()
        for g in (0.7 + 1e-6, 0.7 - 1e-6)
    )
    assert_allclose(slope, (up - down) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("train_alpha", [False, True])
def test_an_ordinary_optax_loop_trains_the_weights(train_alpha):
    inputs = np.random.default_rng(2).normal(size=(60, 2))
    targets, _ = by_the_equations(0.3 * A, inputs, 0.5)
    start = je.OHFElman(2, 6, 2, alpha=0.2, gamma=0.1, key=jax.random.key(0))
    params, rest = eqx.partition(start, je.trainable(start, alpha=train_alpha))
    optimiser = optax.adamw(0.02)

    @jax.jit
    def update(params, moments):
        def loss(params):
            return jnp.mean((eqx.combine(params, rest)(inputs)[0] - targets) ** 2)

        value, gradient = jax.value_and_grad(loss)(params)
        updates, moments = optimiser.update(gradient, moments, params)
        return optax.apply_updates(params, updates).clip_factors(), moments, value

    moments, losses = optimiser.init(params), []
    for _ in range(300):
        params, moments, value = update(params, moments)
        losses.append(value)
    trained = eqx.combine(params, rest)
    assert losses[-1] < 0.01 * losses[0]
    assert (trained.alpha != 0.2) == (trained.gamma != 0.1) == train_alpha
    assert 0 <= trained.alpha < 1 and 0 <= trained.gamma < 1


@pytest.mark.parametrize("stored, used", [(-0.5, 0.0), (7.0, np.nextafter(1, 0))])
def test_alpha_out_of_range_is_clipped_on_use(stored, used):
    network = eqx.tree_at(lambda network: network.alpha, elman(), stored)
    assert_allclose(network(INPUTS)[0], by_the_equations(A, INPUTS, used)[0], atol=1e-12)
    assert network.clip_factors().alpha == used


def test_random_networks_have_their_sizes_and_zero_biases():
    network = je.Elman(2, 5, 3, alpha=0.9, key=jax.random.key(0))
    assert (network.A.shape, network.B.shape, network.C.shape) == ((5, 5), (5, 2), (3, 5))
    assert not network.hidden_bias.any() and not network.output_bias.any()
    assert abs(np.linalg.eigvals(0.9 * np.eye(5) + network.A)).max() < 1


def test_the_printout_says_that_a_vector_of_alphas_is_a_batch():
    heading = repr(elman(alpha=[0.1, 0.2, 0.3])).partition("\n")[0]
    assert heading == "A batch of 3 networks, of shape (3,). Batch axes: alpha (3,)"
    assert repr(elman()).startswith("Elman(")
    assert "alphas['hidden'] (2,)" in repr(elman(alpha=[0.1, 0.2]).as_layered())
    assert "A batch of 2" in repr(je.DelayedNetwork.from_weights(A, [[[1.0]], [[2.0]]]))


@pytest.mark.parametrize(
    "sparse",
    [
        lambda: BCOO((jnp.ones(1), jnp.zeros((1, 2), int)), shape=(500, 500)),
        lambda: scipy.sparse.eye_array(500, format="csr"),
        lambda: pytest.importorskip("torch").eye(500).to_sparse(),
    ],
)
def test_sparse_matrices_are_refused_at_once_where_arrays_are_needed(sparse):
    for build in (
        lambda W: je.Elman.from_weights([W, np.eye(500)], np.ones((500, 1))),
        lambda W: je.LayeredNetwork(500, {"h": je.Layer(500)}, [je.Link("input", "h", 0, W)], "h"),
        lambda W: je.Elman.from_weights(A, B, hidden_bias=W),
    ):
        with pytest.raises(TypeError, match="is a sparse matrix"):
            build(sparse())


def test_runs_of_mixed_scale_follow_the_equations(precision):
    rng = np.random.default_rng(1)
    for _ in range(10):
        unit, scales = 10 ** rng.uniform(-6, 6), 10 ** rng.uniform(-6, 6, 2)
        weights, alpha = 0.3 * rng.normal(size=(3, 3)), rng.uniform(0, 0.5)
        network = je.Elman.from_weights(weights, B / scales, unit * C, alpha, BIASES["hidden_bias"])
        expected = by_the_equations(weights, INPUTS, alpha)[0] - BIASES["output_bias"]
        outputs = network(scales * INPUTS)[0]
        assert outputs.dtype == precision
        assert_allclose(outputs / unit, expected, atol=100 * np.finfo(precision).eps)


def test_a_long_run_goes_in_pieces_that_an_interrupt_can_end(monkeypatch):
    monkeypatch.setattr(base, "piece_length", lambda *_: 4)
    outputs, state = elman(alpha=[0.9, 0.0])(INPUTS)
    expected, end = by_the_equations(A, INPUTS, 0.9)
    assert_allclose(outputs[0], expected, atol=1e-13)
    assert_allclose(state[0], end[:3], atol=1e-13)
    # A million steps of a thousand neurons come in pieces of a few seconds at most.
    large = je.Elman.from_weights(np.eye(1000), np.ones((1000, 1)))
    assert (
        100 < piece_length(Batch.of(network=(large, None), inputs=(np.ones((10**6, 1)), 2))) < 10**4
    )


def test_a_warm_call_compiles_nothing():
    elman()(INPUTS)
    programs = program.cache_info().misses
    elman(2 * A, 0.1)(INPUTS.tolist())
    assert program.cache_info().misses == programs


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: elman(A[:2]), r"A has shape \(2, 3\).*square"),
        (lambda: je.Elman.from_weights(A, B.T), r"B has shape \(2, 3\)"),
        (lambda: je.Elman.from_weights(A, B, C.T), r"C has shape \(3, 2\)"),
        (lambda: je.Elman.from_weights(A, B, hidden_bias=[1, 2]), "hidden_bias has shape"),
        (lambda: je.OHFElman.from_weights(A, B, C, A), r"D has shape \(3, 3\)"),
        (lambda: je.OHFElman.from_weights(A, B, C, D, gamma=-0.1), "gamma is -0.1"),
        (lambda: elman(alpha=1), r"alpha is 1.0.*\[0, 1\)"),
        (lambda: elman(A * np.nan), r"A\[0, 0\] is nan"),
        (lambda: elman(activation="tan"), "activation is 'tan'"),
        (lambda: elman(np.stack([A, A]), [0.1, 0.2, 0.3]), "do not broadcast"),
        (lambda: je.Elman(2, 0, 1, key=jax.random.key(0)), "hidden_size is 0"),
        (lambda: elman()(INPUTS.T), r"inputs has shape \(2, 10\)"),
        (lambda: elman()(INPUTS * np.inf), r"inputs\[0, 0\] is -?inf"),
        (lambda: elman()(INPUTS, np.zeros(4)), r"state has shape \(4,\)"),
        (lambda: elman()(np.zeros((4, 10, 2)), np.zeros((5, 3))), r"inputs has \(4,\), state"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
