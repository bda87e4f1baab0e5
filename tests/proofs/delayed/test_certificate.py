import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from jaxelman.proofs.delayed.boxes import certify_box
from tests import mam_reference as reference
from tests.mam_reference import paper_mam, strong_pairs
from tests.proofs.examples import opaque

RATES = [0.702116690838, 0.513732561201, 0.487794573046, 0.582472260501]
STABLE_POINTS = reference.POINTS[[0, 2, 6, 8]]


def close(found, expected, tolerance=2e-9):
    return np.shape(found) == np.shape(expected) and np.allclose(found, expected, 0, tolerance)


@pytest.fixture(scope="module")
def proof():
    return je.certify(paper_mam())


def test_the_papers_conclusion(proof):
    assert (proof.equilibria, proof.stable_equilibria, proof.complete) == (9, 4, True)
    assert (proof.paper.equilibria, proof.paper.stable_equilibria) == (9, 4)
    assert [label for label, c in proof.conditions.items() if c.holds] == ["H1", "H2", "H3", "H4"]
    assert proof.exists and not proof.unique
    assert close(proof.decay_rate, RATES) and np.all(proof.decay_rate <= np.add(RATES, 1e-12))
    assert close(proof.boxes.points, STABLE_POINTS)
    assert str(proof).startswith("MAM: exactly 9 equilibria, 4 proved stable for all delays")


def test_envelopes_and_crossings(proof):
    first, second = proof.paper.pairs
    assert close(proof.paper.delta, [2.6, 3.9, 3.8, 2.6, 5.4])
    assert (first.neurons, second.neurons) == ((0, 2), (1, 3))
    assert close([first.gains, first.offsets], [[-3, -2], [0.8, 0.6]])
    assert close([second.gains, second.offsets], [[2, 3], [0.6, 0.9]])
    x, low, high = first.h_curves
    assert close([low, high], [-3 * np.tanh(x) - 0.8, -3 * np.tanh(x) + 0.8])
    y, low, high = second.g_curves
    assert close([low, high], [3 * np.tanh(y) - 0.9, 3 * np.tanh(y) + 0.9])
    left_halves = (
        [
            [-2.59786251222, 3.76694195961],
            [-1.28858425967, 1.77626590685],
            [-0.51983187445, 0.63271072599],
        ],
        [
            [-3.86696742082, -2.59824989257],
            [-1.65168138974, -1.25817597535],
            [-0.68296812156, -0.58689119606],
        ],
    )
    for pair, left in zip(proof.paper.pairs, map(np.array, left_halves), strict=True):
        crossings = np.r_[left, -left[::-1]].reshape(3, 2, 2)
        assert close(pair.crossings, crossings) and close(pair.boxes, np.sort(crossings.mT))


def test_witnesses_meet_the_papers_inequalities(proof):
    (x1, y1), (x2, y2) = proof.paper.pairs[0].witnesses
    assert x1 < x2 and -3 * np.tanh(x1) - 0.8 > y1 and -2 * np.tanh(y1) + 0.6 < x1
    assert -3 * np.tanh(x2) + 0.8 < y2 and -2 * np.tanh(y2) - 0.6 > x2
    (x1, y1), (x2, y2) = proof.paper.pairs[1].witnesses
    assert x1 < x2 and 2 * np.tanh(x1) + 0.6 < y1 and 3 * np.tanh(y1) + 0.9 < x1
    assert 2 * np.tanh(x2) - 0.6 > y2 and 3 * np.tanh(y2) - 0.9 > x2


def test_slopes_margins_and_rates(proof):
    paper, margins = proof.paper, proof.conditions["H4"].margins
    assert close(paper.lipschitz, [0.2625393308, 0.13679551116, 0.10831237354, 0.27654689836, 1])
    assert close(margins, [0.5004111834, 0.0270343555, 0.0439842520, 0.5476471784, 0.0790103750])
    rows = [0.2843152011, 0.0134890793, 0.0230887230, 0.2719840776, 0.0346088215]
    assert close(paper.row_rates, rows) and close(paper.rate, 0.0134890793)
    assert close([paper.spectral_radius, paper.m_matrix_rate], [0.6911519583, 0.1562131871])


def test_shrinking_step_by_step(proof):
    corners = proof.boxes.low, proof.boxes.high
    once = certify_box(paper_mam(), *corners, shrinks=1)
    assert close(
        [once.limit_low, once.limit_high], [reference.SHRUNK_LOW, reference.SHRUNK_HIGH], 1e-8
    )
    assert close(once.spectral_radius, [0.2114814151, 0.3758785285, 0.4512696069, 0.3350544764])
    assert close(once.decay_rate, [0.5623415395, 0.3843964016, 0.3433818319, 0.4033952209])
    final = [0.1184362219, 0.2476308782, 0.2956123604, 0.1802636642]
    assert close(proof.boxes.spectral_radius, final)


@pytest.mark.parametrize(
    "fields, pairs", [((1, 1), 1), ((3, 1), 1), ((1, 2, 2), 1), ((2, 3, 1, 2, 1), 3)]
)
def test_unequal_and_odd_fields_with_either_sign(fields, pairs):
    proof = je.certify(strong_pairs(fields, seed=sum(fields)))
    assert all(condition.holds for condition in proof.conditions.values())
    assert (proof.paper.equilibria, proof.paper.stable_equilibria) == (3**pairs, 2**pairs)
    assert (proof.equilibria, len(proof.decay_rate), proof.complete) == (3**pairs, 2**pairs, True)


@pytest.mark.parametrize("seed", range(16))
def test_the_papers_counts_never_exceed_the_true_ones(seed):
    network = strong_pairs((2, 2, 1), seed, noise=0.02 * seed, strength=1.2 + seed % 4 * 0.6)
    proof, found = je.certify(network), je.equilibria(network)
    assert found.complete and proof.paper.equilibria <= proof.equilibria == len(found)
    assert proof.paper.stable_equilibria <= proof.stable_equilibria == len(proof.decay_rate)
    assert proof.stable_equilibria == found.stable_for_all_delays.sum()
    for box in map(proof.boxes.__getitem__, range(proof.stable_equilibria)):
        assert np.all((box.low <= found.points) & (found.points <= box.high), -1).sum() == 1
        assert 0 < box.decay_rate <= -je.characteristic_roots(network, box.points, 1).roots[0].real


@pytest.mark.parametrize("seed", range(4))
def test_simulation_cannot_refute_a_box(seed):
    rng = np.random.default_rng(seed)
    network = paper_mam(1.0 - 0.25 * seed, delays=rng.uniform(0.3, 3, (5, 5)))
    if seed % 2:
        network = je.DelayedNetwork.from_weights(network.W, network.delays, bias=network.bias)
    boxes = je.certify(network).boxes
    assert len(boxes.stable)
    boxes = boxes[np.arange(32) % len(boxes.stable)]
    histories = np.where(rng.random((32, 5)) < 0.5, boxes.low, boxes.high)
    ts = np.linspace(0, 60, 121)
    runs = np.asarray(je.simulate(network, histories, ts, rtol=1e-8, atol=1e-8).ys)
    assert np.all((boxes.low[:, None] - 1e-6 <= runs) & (runs <= boxes.high[:, None] + 1e-6))
    errors = abs(runs - boxes.points[:, None]).max(-1)
    assert np.all(errors[:, -1] <= 3 * errors[:, 70] * np.exp(-25 * boxes.decay_rate) + 1e-6)


def test_more_equilibria_than_the_paper_counts():
    two_steps = je.Activation.from_named("tanh", gain=4, shift=[-4, 4], scale=0.5)
    proof = je.certify(je.MAM.from_weights([[0, 2], [2, 0]], 1, (1, 1), 1, 0.05, two_steps))
    assert (proof.paper.equilibria, proof.paper.stable_equilibria) == (3, 2)
    assert (proof.equilibria, proof.stable_equilibria) == (5, 3)


def test_failed_hypotheses_say_how_far_they_are():
    weak = je.certify(paper_mam(0.2))
    assert not weak.conditions["H2"].holds and np.all(weak.conditions["H2"].margins < 0)
    assert weak.unique and (weak.equilibria, weak.stable_equilibria) == (1, 1)
    opposed = je.certify(je.MAM.from_weights([[0, 3], [-3, 0]], 1, (1, 1)))
    assert not opposed.conditions["H2"].holds and "have the same sign" in str(opposed)
    assert (opposed.equilibria, opposed.stable_equilibria, opposed.unique) == (1, 0, False)
    unbounded = je.certify(paper_mam(0.2, activation="relu"))
    assert "not known to be bounded" in unbounded.conditions["H1"].note and unbounded.unique


def test_nothing_is_proved_without_bounds_or_with_an_invalid_delay():
    unknown = je.certify(paper_mam(activation=opaque(jnp.tanh)))
    invalid = je.certify(eqx.tree_at(lambda mam: mam.delays, paper_mam(), -reference.DELAYS))
    for proof, reason in ((unknown, "no known bounds"), (invalid, "negative")):
        assert (proof.equilibria, proof.stable_equilibria, proof.decay_rate.size) == (0, 0, 0)
        assert not any(c.holds for c in proof.conditions.values()) and reason in str(proof)


def test_links_that_cancel_at_rest_do_not_cancel_in_the_test():
    network = je.DelayedNetwork.from_synapses([(0, 0, 3.0, 0.1), (0, 0, -3.0, 2.0)])
    assert not je.characteristic_roots(network, [0]).stable
    proof = je.certify(network)
    assert (proof.equilibria, proof.stable_equilibria, proof.unique) == (1, 0, False)
    assert not certify_box(network, -0.1, 0.1).invariant


def test_boxes_around_points():
    boxes = certify_box(paper_mam(), around=reference.POINTS)
    assert boxes.stable.tolist() == [count == 0 for count in reference.UNSTABLE_ROOTS]
    assert (
        close(boxes.decay_rate[boxes.stable], RATES) and not boxes.decay_rate[~boxes.stable].any()
    )
    rough = certify_box(paper_mam(), around=STABLE_POINTS[0].round())
    assert rough.stable and close(rough.points, STABLE_POINTS[0])
    assert np.all(
        (rough.low <= STABLE_POINTS[0].round()) & (STABLE_POINTS[0].round() <= rough.high)
    )
    whole = certify_box(paper_mam(), -6, 6)
    assert whole.invariant and not whole.stable and "not proved" in str(whole)
    with pytest.raises(TypeError, match="both corners"):
        certify_box(paper_mam(), low=0)


def test_a_stored_pattern_of_192_neurons():
    patterns = np.sign(np.random.default_rng(0).normal(size=(3, 64, 12)))
    readers = np.linalg.pinv(patterns)
    blocks = [[2 * (k != p) * patterns[k] @ readers[p] for p in range(3)] for k in range(3)]
    memory, stored = je.MAM.from_weights(np.block(blocks), 1, (64,) * 3), patterns[..., 0].ravel()
    box = certify_box(memory, around=stored)
    assert box.stable and box.decay_rate > 0.9 and np.array_equal(np.sign(box.points), stored)


def test_a_batch_in_float32(float32):
    proofs = je.certify(paper_mam(np.reshape([0.2, 1], (2, 1, 1))))
    assert proofs.equilibria.tolist() == [1, 9] and proofs.conditions["H2"].holds.tolist() == [0, 1]
    assert close(proofs[1].decay_rate, RATES, 2e-6) and np.all(proofs[1].decay_rate < RATES)
