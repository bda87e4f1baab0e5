import dataclasses
import json
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.proofs import examples
from tests.proofs.examples import KINDS, neuron, opaque, random_network, trajectories

ROTATION = np.array([[0.6, -0.8], [0.8, 0.6]])


def close(found, expected):
    return np.allclose(found, expected, rtol=0, atol=1e-10)


def hidden(A, **options):
    return je.Elman.from_weights(A, np.ones((np.shape(A)[-1], 1)), **options)


def linear_output(D, gamma=0.5):
    return je.OHFElman.from_weights([[0.1]], [[1]], np.ones((len(D), 1)), D, 0.5, gamma)


def test_example_1a():
    proof = je.certify(examples.example_1a())
    assert proof.exists and proof.unique and proof.theorems == (1,)
    assert list(proof.conditions) == ["A1", "A2", "A3", "A4", "A5"]
    assert close(proof.conditions["A4"].margins, 0.25)
    assert close(proof.conditions["A5"].matrix, np.eye(3) - 0.25)
    assert close(proof.conditions["A5"].inverse, np.eye(3) + 1)
    assert 0.875 <= proof.contraction < 0.875 + 1e-12


def test_example_1b():
    proof = je.certify(examples.example_1b())
    margins, exact = proof.conditions["A4"].margins, [21 / 32, 47 / 64, 27 / 32]
    assert close(margins, exact) and np.all(margins <= exact)
    inverse = np.array([[13432, 1936, 960], [976, 11488, 448], [464, 256, 10624]]) / 9923
    assert close(proof.conditions["A5"].matrix, np.eye(3) - examples.A / 2)
    assert close(proof.conditions["A5"].inverse, inverse)
    assert close(proof.conditions["A5"].margins, 1 - 0.305968608618114)
    assert close([proof.contraction, proof.loops[0].one_norm_factor], [0.652984304309057, 43 / 64])


def test_example_2():
    proof = je.certify(examples.example_2(), period=3)
    A8, A9, A11 = (proof.conditions[label] for label in ("A8", "A9", "A11"))
    assert proof.theorems == (1, 2, 3) and list(proof.conditions) == [f"A{k}" for k in range(1, 12)]
    assert close(A8.margins, [7 / 27, 52 / 81, 70 / 81, 64 / 81])
    assert close(A9.matrix, np.eye(4) - 1.5 * examples.D) and close(A9.margins, 1 - 0.541353436585)
    assert close(A9.inverse[0], [2.07244791684, 0.416875920577, 0.130500288181, 0.0638850783143])
    assert close([proof.contraction, proof.loops[1].one_norm_factor], [0.69423562439, 67 / 81])
    assert close(A11.matrix[0, [0, 1, 4]], [5576 / 6561, -812 / 19683, -985 / 2187])
    assert close(
        A11.matrix[7, [0, 4, 7]], [-82997 / 4782969, -82997 / 1594323, 14294582 / 14348907]
    )
    assert close(np.linalg.det(A11.matrix), 0.562103649855)
    # Equation 60 from equations 58 and 59.
    right = [19.7492133668, 10.9967468542, 116.883090766, 112.377257873]
    right += [24.1100772944, 10.9764648063, 104.734606881, 95.8198675492]
    start = [57.5711675109, 20.1933485854, 152.323406875, 138.418285638]
    start += [39.3733384496, 13.9438220497, 109.445442514, 100.603184284]
    assert np.allclose(A11.inverse @ right, start, rtol=1e-10)


def test_a5_alone_is_enough():
    proof = je.certify(hidden([[0, 1], [1 / 8, 0]], alpha=0.5))
    assert not proof.conditions["A4"].holds and proof.conditions["A5"].holds
    assert proof.unique and proof.theorems == ()
    assert close(proof.conditions["A4"].margins, [0.75, -1])


def test_the_classical_network_is_covered_though_the_paper_excludes_it():
    proof = je.certify(neuron(0.5))
    assert proof.unique and not proof.conditions["A1"].holds and proof.theorems == ()


def test_spectral_radius_is_not_taken_for_stability():
    proof = je.certify(hidden([[4, -2], [8, -4]]))
    assert proof.exists and not proof.unique and proof.transient_steps(1e-3) == np.inf
    assert close(proof.conditions["A5"].margins, -7) and proof.conditions["A5"].inverse is None
    assert "scaled by 0.124" in str(proof) and "not proved" in str(proof)


@pytest.mark.parametrize("activation", ["tanh", "relu", "identity"])
@pytest.mark.parametrize(
    "A, alpha", [([[1.0]], 0), ([[0.25, 0.25], [0.25, 0.25]], 0.5), (ROTATION, 0)]
)
def test_the_boundary_is_not_proved(A, alpha, activation):
    proof = je.certify(hidden(A, alpha=alpha, activation=activation))
    assert not proof.unique and not proof.conditions["A5"].holds and proof.contraction >= 1
    assert proof.exists == (activation == "tanh")


@pytest.mark.parametrize(
    "network, factor",
    [
        (lambda: hidden(0.99 * ROTATION), 0.99),
        (lambda: hidden(0.9 * ROTATION * [[1, 1e3], [1e-3, 1]], activation="relu"), 0.9),
        (lambda: neuron(-1.2, alpha=0.5), 0.7),
        (lambda: hidden([[4, -2], [8, -4]], alpha=0.5, activation="identity"), 0.5),
    ],
)
def test_the_signed_test_passes_where_a5_fails(network, factor):
    proof = je.certify(network())
    assert proof.unique and not proof.conditions["A5"].holds and proof.comparison_factor > 1
    assert factor <= proof.contraction < factor + 1e-3


def test_a11_depends_on_the_period():
    flipping = linear_output([[-1.5]])  # gamma + D = -1
    odd, even, unknown = (je.certify(flipping, period) for period in (3, 4, None))
    assert odd.theorems == (1, 3) and odd.exists and not odd.unique
    for proof in (even, unknown):
        assert not proof.conditions["A11"].holds and not proof.exists and proof.theorems == (1,)
    assert "period" in unknown.conditions["A11"].note
    assert je.certify(linear_output([[3.0]]), 2000).conditions["A11"].holds
    assert je.certify(examples.example_2()).conditions["A11"].holds


@pytest.mark.parametrize("kind", KINDS)
def test_simulation_cannot_refute_a_certificate(kind):
    rng, proved = np.random.default_rng(0), 0
    for seed in range(12):
        network = random_network(kind, seed, gain=0.3 + 0.08 * seed)
        proof, size = je.certify(network), len(network.rest_state)
        starts = rng.normal(size=(64, size)) * 10 ** rng.uniform(-3, 1, (64, 1))
        runs = np.asarray(trajectories(network, rng.normal(size=(150, 1)) * (seed % 3) / 2, starts))
        gaps, rounding = abs(runs[1:] - runs[:-1]), 1e-13 * abs(runs).max()
        assert np.all(gaps[:, 1:] <= gaps[:, :-1] @ proof.comparison.T + rounding)
        distances = np.linalg.norm(gaps, axis=-1)
        for overshoot, rate in proof.transients:
            assert np.all(
                distances <= overshoot * rate ** np.arange(150) * distances[:, :1] + rounding
            )
        if proof.unique:
            proved += 1
            assert np.all(distances[:, proof.transient_steps(1e-3) :] <= 1e-3 * distances[:, :1])
    assert proved >= 4


@pytest.mark.parametrize("seed", range(10))
def test_no_sequence_of_slopes_beats_the_factor(seed):
    rng = np.random.default_rng(seed)
    A, alpha = rng.normal(size=(3, 3)), 0.3 * (seed % 3)
    factor = je.certify(hidden(A, alpha=alpha)).contraction
    jacobians = alpha * np.eye(3) + rng.integers(0, 2, (4, 500, 3, 1)) * A
    product = np.eye(3)
    for length, jacobian in enumerate(jacobians, 1):
        product = jacobian @ product
        assert abs(np.linalg.eigvals(product)).max() <= factor**length


def test_transient_steps_are_nearly_sharp_for_one_neuron():
    proof = je.certify(neuron(0.5, activation="identity"))
    assert proof.transient_steps(1e-6) == 20 and proof.transient_steps(1, start=1000) == 10
    with pytest.raises(ValueError, match="positive"):
        proof.transient_steps(0)


def test_a_graph_gets_the_certificate_of_its_class():
    network = examples.example_2()
    direct, graph = je.certify(network), je.certify(network.as_layered())
    assert graph.contraction == direct.contraction and graph.conditions["A5"].holds
    assert np.array_equal(graph.comparison, direct.comparison)


def test_feedforward_graphs_forget_at_their_context_factor():
    links = [je.Link("input", "a", 2, [[1.0]]), je.Link("a", "b", 1, [[9.0]])]
    layers = {"a": je.Layer(1, "relu", alpha=0.25), "b": je.Layer(1)}
    assert 0.25 <= je.certify(je.LayeredNetwork(1, layers, links, "b")).contraction < 0.25 + 1e-15
    stack = je.certify(je.LayeredNetwork.stack(1, [2, 1], key=jax.random.key(0)))
    assert stack.unique and stack.contraction == 0


def test_activations_without_bounds_are_not_proved():
    proof = je.certify(neuron(0.1, activation=opaque(jnp.sin)))
    assert not (proof.exists or proof.unique or proof.conditions["A2"].holds)
    assert "no known bounds, as it uses the primitive sort" in proof.reason
    jumps = je.Activation("sign", jnp.sign, bounds=(-1, 1))
    assert not je.certify(neuron(-1.0, activation=jumps)).exists
    sine = je.Activation("sin", jnp.sin, (-1, 1), lambda low, high: (-1, 1))
    assert close(je.certify(neuron(0.9, activation=sine)).contraction, 0.9)
    assert je.certify(neuron(0.5, output_activation=jnp.exp)).unique  # a readout feeds nothing back


@pytest.mark.parametrize(
    "function, steepest",
    [(jnp.sin, 1), (jax.nn.softplus, 1), (jax.nn.silu, 1.09984), (lambda x: jnp.tanh(2 * x), 2)],
)
def test_a_bare_function_needs_no_stated_facts(function, steepest, precision):
    for share in (0.99, 1.0):
        network = neuron(share / steepest, activation=function)
        assert je.certify(network).unique == (share < 1)
    assert je.contraction(network, signed=False) == pytest.approx(1, abs=0.003)


def test_an_activation_that_mixes_its_neurons_is_not_taken_for_a_curve():
    for function in (lambda x: x - x.mean(), lambda x: x * np.array([0.1, 5])):
        network = je.Elman.from_weights(3 * np.eye(2), np.ones((2, 1)), activation=function)
        assert "more than one entry" in je.certify(network).reason
        proof = je.certify_orbit(network, [[0.0]], np.zeros((1, 2)))
        assert proof.exists and not proof.attracting


def test_the_hidden_layer_is_still_reported_when_the_output_is_unknown():
    network = je.OHFElman.from_weights(
        [[0.1]], [[1]], [[1]], [[0.1]], 0.5, 0.5, output_activation=opaque(jnp.sin)
    )
    proof = je.certify(network)
    assert proof.theorems == (1,) and not proof.conditions["A7"].holds and not proof.exists


@pytest.mark.parametrize("alpha, unique", [(-3.0, True), (1.5, False), (np.nan, False)])
def test_alpha_is_clipped_as_the_network_clips_it(alpha, unique):
    proof = je.certify(eqx.tree_at(lambda net: net.alpha, neuron(0.5), jnp.asarray(alpha)))
    assert proof.unique == unique and proof.exists == np.isfinite(alpha) and str(proof)


def test_a_claim_holds_for_the_stored_float32_weights_too(float32):
    # As decimals these sum to less than 1, but their float32 values do not.
    alpha, weight = 0.6, 0.39999999
    assert Fraction(float(np.float32(alpha))) + Fraction(float(np.float32(weight))) >= 1
    assert not je.certify(neuron(weight, alpha=alpha)).unique
    assert je.certify(neuron(0.399999, alpha=alpha)).unique


def test_a_batch_gives_one_certificate_for_each_member():
    network = hidden(np.reshape([0.2, 0.7, 3], (3, 1, 1)), alpha=np.array([[0], [0.5]]))
    proofs = je.certify(eqx.tree_at(lambda net: net.A, network, network.A.at[2].set(jnp.nan)))
    assert proofs.unique.tolist() == [[True, True, False], [True, False, False]]
    assert proofs.conditions["A1"].holds.shape == (2, 3) and proofs[1][0].theorems == (1,)
    assert close(proofs[:, 0].contraction, [0.2, 0.7]) and "not finite" in proofs[0, 2].reason
    assert proofs.transient_steps(1e-3)[0, 0] == 5 and "shape (2, 3)" in str(proofs)


def test_a_certificate_is_plain_data():
    fields = dataclasses.asdict(je.certify(examples.example_2(), period=3))
    assert json.loads(json.dumps(fields, default=np.ndarray.tolist))["conditions"]["A11"]["holds"]


def test_wrapped_functions_and_traced_values_are_declined():
    wrapped = je.from_step(lambda s, u: (s / 2 + u, s), np.zeros(1))
    for call in (je.certify, je.contraction):
        with pytest.raises(TypeError, match="a proof needs the weights"):
            call(wrapped)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda net: je.certify(net).contraction)(neuron(0.5))
    with pytest.raises(ValueError, match="period"):
        je.certify(neuron(0.5), period=0)
