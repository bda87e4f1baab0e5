import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxelman as je
from benchmarks.roots import train
from jaxelman.intervals.arithmetic import quietly
from jaxelman.proofs.orbits.cycle import Cycle
from tests.proofs import examples
from tests.proofs.examples import KINDS, neuron, random_network, trajectories


def settle(network, inputs, periods=200):
    run = trajectories(network, np.tile(inputs, (periods, 1)), network.rest_state[None])
    return np.asarray(run[0, -len(inputs) :])


def sphere(rng, count, size):
    directions = rng.normal(size=(count, size))
    return directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def cosine(period):
    return 0.05 * np.cos(2 * np.pi * np.arange(period) / period)[:, None]


def test_the_papers_orbit_lies_within_the_bound():
    truth = [
        ["1.890534722919889964827", "1.701654268631422305705", "1.455066329140590038429"],
        ["1.813554425617203298639", "1.582410746002063973655", "1.344860253987545536939"],
        ["1.839992025111745387294", "1.614624169353329327196", "1.368976384347503927884"],
    ]
    truth, network = np.array(truth, float), examples.example_1b()
    orbit = je.periodic_orbit(network, examples.INPUTS)
    for hint in (orbit, truth.round(3), truth + 0.05):
        proof = je.certify_orbit(network, examples.INPUTS, hint)
        error = np.linalg.norm(getattr(hint, "states", hint) - truth, axis=-1).max()
        assert proof.attracting and error <= proof.error_bound <= error + 1e-12
        assert 0.5578091188 < proof.contraction < 0.6 and proof.basin_radius > 1
    assert str(proof).startswith("An orbit of period 3 attracts")


@pytest.mark.parametrize("period", [1, 2, 4, 16, 64, 1000])
def test_unstable_orbits_are_proved_to_exist(period):
    inputs, truth = cosine(period), []
    with mpmath.workdps(50):  # backwards in time the orbit attracts
        state = mpmath.mpf(0)
        for u in np.tile(inputs[::-1, 0], 1 + 200 // period + 1):
            state = (mpmath.atanh(state) - u) / 2
            truth.append(state)
        truth = np.array(truth[::-1][:period])[:, None]
        for hint, bound in ((truth.astype(float), 1e-13), (0 * inputs, 0.051)):
            proof = je.certify_orbit(neuron(2.0), inputs, hint)
            assert proof.exists and not proof.attracting and proof.basin_radius == 0
            assert abs(truth - hint).max() <= proof.error_bound < bound


def test_a_saddle_with_a_long_period():
    rotation = np.array([[0.6, -0.8], [0.8, 0.6]])
    network = je.Elman.from_weights(rotation @ np.diag([1.5, 0.5]) @ rotation.T, np.ones((2, 1)))
    proof = je.certify_orbit(network, np.zeros((1000, 1)), np.zeros((1000, 2)))
    assert proof.exists and not proof.attracting and proof.error_bound < 1e-100


def test_an_unstable_orbit_of_a_badly_scaled_cascade():
    network = je.OHFElman.from_weights([[2.0]], [[1]], [[1e6]], [[0.2]], 0, 0.3)
    proof = je.certify_orbit(
        network, cosine(4), je.periodic_orbit(network, cosine(4), cycle=np.zeros((4, 2)))
    )
    assert proof.exists and not proof.attracting and proof.error_bound < 1e-6


@pytest.mark.parametrize("shift", [0, 1e-4, -1e-4, 1e-8])
def test_a_slow_passage_is_not_taken_for_an_orbit(shift):
    proof = je.certify_orbit(neuron(2.0), [[0.532839975353552 + 1e-8]], [[shift - np.sqrt(0.5)]])
    assert not proof.exists and not proof.attracting and proof.error_bound == np.inf
    assert "no orbit is near" in str(proof)


def test_the_basin_stops_short_of_a_neighbouring_orbit():
    # Just before the fold, a stable and an unstable fixed point lie 1.2e-3 either side of -√0.5.
    proof = je.certify_orbit(neuron(2.0), [[0.532839975353552 - 2e-6]], [[-0.70794]])
    assert proof.attracting and 0 < proof.basin_radius < 1.7e-3


def test_a_linear_resonance_has_no_orbit():
    network = neuron(1.0, activation="identity")
    assert not je.certify_orbit(network, [[1e-20]], [[0.0]]).exists


def test_an_orbit_with_twice_the_inputs_period():
    network, inputs = neuron(-2.0), np.array([[0.1], [0], [-0.1]])
    states = trajectories(network, np.tile(inputs, (2, 1)), np.array([[-0.964815572]]))[0]
    proof = je.certify_orbit(network, inputs, states)
    assert proof.attracting and proof.period == 6 and proof.error_bound < 1e-8
    assert proof.contraction**6 == pytest.approx(2.149e-5, rel=1e-3)


def test_an_orbit_on_a_kink():
    proof = je.certify_orbit(neuron(0.9, activation="relu"), [[0.0]], [[0.0]])
    assert proof.attracting and 0.9 <= proof.contraction < 0.91
    assert not je.certify_orbit(neuron(1.5, activation="relu"), [[0.0]], [[0.0]]).attracting


@pytest.mark.parametrize("kind", KINDS)
def test_simulation_cannot_refute_a_basin_or_a_bound(kind):
    rng, proved = np.random.default_rng(0), 0
    for seed in range(12):
        network, inputs = random_network(kind, seed, 0.8 + 0.2 * seed), rng.normal(size=(3, 1))
        hint = settle(network, inputs)
        hint = hint + rng.normal(size=hint.shape) * 10.0 ** -(4 + seed % 9)
        proof = je.certify_orbit(network, inputs, hint)
        if not proof.attracting:
            continue
        proved += 1
        starts = hint[0] + proof.basin_radius * sphere(rng, 64, hint.shape[1])
        runs = np.asarray(trajectories(network, np.tile(inputs, (200, 1)), starts))
        errors = np.linalg.norm(runs[:, -3:] - hint, axis=-1)
        remains = 1e3 * proof.basin_radius * proof.basin_contraction**597
        assert errors.max() <= proof.error_bound + remains + 1e-14 * abs(hint).max()
        assert proof.contraction <= proof.basin_contraction < 1
    assert proved >= 4


def test_basins_of_a_two_layer_loop_are_true_and_nearly_sharp():
    escapes = {1: 0, 4: 0}
    for seed in range(40):
        rng = np.random.default_rng(seed)
        biases, weights, inputs = rng.normal(size=(3, 3, 1)) * [[[0.5]], [[1]], [[0.1]]]
        layers = {"a": je.Layer(1, bias=biases[0]), "b": je.Layer(1, alpha=0.4, bias=biases[1])}
        links = [("input", "a", 0, 1.0), ("a", "b", 0, 1 + weights[0, 0]), ("b", "a", 1, 1.5)]
        network = je.LayeredNetwork(1, layers, [je.Link(*x[:3], [[x[3]]]) for x in links], "b")
        states = settle(network, inputs)
        proof = je.certify_orbit(network, inputs, states)
        for stretch in escapes if proof.attracting else ():
            starts = states[0] + stretch * proof.basin_radius * np.array([[-1], [1]])
            runs = trajectories(network, np.tile(inputs, (200, 1)), starts)
            escapes[stretch] += abs(np.asarray(runs)[:, -3:] - states).max() > 1e-6
    assert escapes[1] == 0 and escapes[4] > 3


@pytest.mark.parametrize("seed", range(8))
def test_a_wrong_hint_gets_a_true_bound_or_none(seed):
    rng = np.random.default_rng(seed)
    A, bias = 2 * rng.normal(size=(2, 2)) + 2 * np.eye(2), 0.3 * rng.normal(size=2)
    truth = np.tanh(je.equilibria(je.DelayedNetwork.from_weights(A, 0, bias=bias)).points)
    hints = rng.uniform(-1, 1, (10, 1, 2))
    network = je.Elman.from_weights(A, np.ones((2, 1)), hidden_bias=bias)
    proofs = je.certify_orbit(network, [[0.0]], hints)
    assert np.all(np.linalg.norm(hints - truth, axis=-1).min(-1) <= proofs.error_bound + 1e-12)


@pytest.mark.parametrize("period", [1, 2, 3, 4, 7])
def test_the_cycles_singular_value_is_bounded_from_below(period):
    rng = np.random.default_rng(period)
    jacobians, right = rng.normal(size=(period, 3, 3)), rng.normal(size=(period, 3))
    with quietly():
        cycle = Cycle(jacobians * [[1, 1, 50], [1, 1, 50], [0.02, 0.02, 1]])
        bound, solution = cycle.least_singular_value(), cycle.solve(right) / cycle.scale
    matrix = np.kron(np.roll(np.eye(period), 1, 1), np.eye(3))
    for k, jacobian in enumerate(cycle.jacobians):
        matrix[3 * k : 3 * k + 3, 3 * k : 3 * k + 3] -= jacobian
    assert 0.4 < bound / np.linalg.svd(matrix, compute_uv=False)[-1] < 1
    assert np.allclose(matrix @ solution.ravel(), (right / cycle.scale).ravel())


@pytest.mark.thorough
def test_a_trained_network_that_fails_every_global_test():
    network, rng = train(0), np.random.default_rng(0)
    assert abs(np.linalg.eigvals(network.A)).max() > 1 and not je.certify(network).unique
    for period in (64, 1000):
        inputs = rng.normal(size=(period, 1))
        states = settle(network, inputs, 2 + 500 // period)
        proof = je.certify_orbit(network, inputs, states)
        assert proof.attracting and proof.error_bound < 1e-9 and proof.basin_radius > 2e-4


def test_float32_orbits_are_measured_against_the_stored_and_the_typed_network(float32):
    weight, u, state = np.float32([0.3, 0.1, 1 / 7]).tolist()
    proof = je.certify_orbit(neuron(0.3, activation="identity"), [[0.1]], jnp.array([[1 / 7]]))
    stored, typed = u / (1 - weight), 0.1 / 0.7
    assert max(abs(stored - state), abs(typed - state)) <= proof.error_bound < 3e-8
    assert proof.attracting


def test_failed_orbits_and_unknown_activations_are_not_proved():
    failed = je.certify_orbit(neuron(0.5), [[0.0]], np.array([[[np.nan]], [[0]]]))
    assert failed.exists.tolist() == [False, True] and "not finite" in failed[0].reason
    unknown = je.certify_orbit(neuron(0.5, activation=examples.opaque(jnp.sin)), [[0.0]], [[0.0]])
    assert not unknown.exists and "the primitive sort" in unknown.reason
    scaled = neuron(0.4, activation=je.Activation.from_named("tanh", gain=2))
    assert je.certify_orbit(scaled, [[0.0]], [[0.0]]).contraction >= 0.8


def test_bad_shapes():
    with pytest.raises(ValueError, match="orbit has shape"):
        je.certify_orbit(neuron(0.5), [[0.0]], [[0.0, 0.0]])
    with pytest.raises(ValueError, match="multiple of the 2 inputs"):
        je.certify_orbit(neuron(0.5), [[0.0], [1.0]], np.zeros((3, 1)))
