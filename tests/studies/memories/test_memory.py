import numpy as np
import pytest

import jaxelman as je

SIZES, COUNT = (64, 64, 64), 24


def random_patterns(seed, count=COUNT, sizes=SIZES):
    rng = np.random.default_rng(seed)
    return [rng.choice([-1, 1], (count, size)) for size in sizes]


def flipped(patterns, count, seed=0):
    """Each row with exactly `count` entries flipped."""
    signs = np.where(np.arange(patterns.shape[1]) < count, -1, 1) * np.ones_like(patterns)
    return patterns * np.random.default_rng(seed).permuted(signs, axis=1)


def exact(recalled, patterns):
    return np.all(np.hstack(recalled.patterns) == np.hstack(patterns), axis=1)


@pytest.mark.parametrize("field", range(3))
def test_a_noisy_cue_in_any_field_recalls_all_fields(field):
    patterns, cues = random_patterns(field), [None] * 3
    cues[field] = flipped(patterns[field], 7)
    recalled = je.recall(je.memorize(patterns), cues)
    assert exact(recalled, patterns).all() and recalled.success.all()
    np.testing.assert_array_equal(recalled.index, np.arange(COUNT))
    assert np.all(np.diagonal(recalled.overlaps[:, -1]) > 0.99)
    assert repr(recalled[5]) == "Recall(settled on pattern 5)"
    assert len(list(recalled)) == COUNT


def test_half_a_cue_is_enough():
    patterns = random_patterns(0)
    half = patterns[0] * (np.arange(64) < 40)
    assert exact(je.recall(je.memorize(patterns), [half, None, None]), patterns).mean() > 0.9


def test_a_second_cue_tells_apart_patterns_that_share_a_part():
    patterns = random_patterns(1)
    patterns[0] = patterns[0][np.arange(COUNT) // 3]
    memory, cues = je.memorize(patterns), [flipped(part, 6) for part in patterns]
    assert exact(je.recall(memory, [cues[0], cues[1], None]), patterns).all()
    assert exact(je.recall(memory, [patterns[0], None, None]), patterns).mean() <= 1 / 3


def test_correlated_patterns_are_stored():
    rng = np.random.default_rng(0)
    patterns = [np.where(rng.random((COUNT, size)) < 0.2, 1, -1) for size in SIZES]
    recalled = je.recall(je.memorize(patterns), [flipped(patterns[0], 2), None, None])
    assert exact(recalled, patterns).all()


def test_the_hebbian_rule_sums_outer_products():
    a, b = np.array([[1, -1, 1]]), np.array([[-1, 1]])
    memory = je.memorize([a, b], rule="hebbian", gain=2.0)
    W = np.block([[np.zeros((3, 3)), a.T @ b / 2], [b.T @ a / 3, np.zeros((2, 2))]])
    np.testing.assert_allclose(memory.W, 2 * W)
    assert isinstance(memory, je.MAM) and memory.fields == (3, 2)
    # Every neuron rests at the root of x = 2 tanh(x).
    np.testing.assert_allclose(memory.certify_patterns().points, 1.915008048 * np.c_[a, b])


def test_the_hebbian_rule_holds_few_patterns():
    few = [part[np.arange(COUNT) % 4] for part in random_patterns(2)]
    memory = je.memorize([part[:4] for part in few], rule="hebbian")
    recalled = je.recall(memory, [flipped(few[0], 7), None, None])
    assert exact(recalled, few).all()

    many = random_patterns(2)
    with pytest.warns(UserWarning, match=r"hebbian weights flip a neuron in \d+ of 24"):
        memory = je.memorize(many, rule="hebbian")
    recalled = je.recall(memory, [flipped(many[0], 7), None, None])
    np.testing.assert_array_equal(recalled.index == np.arange(COUNT), exact(recalled, many))
    assert recalled.success.mean() < 0.5


def test_a_state_that_is_not_stored_is_said():
    patterns = random_patterns(0)
    cues = -patterns[0]
    cues[0] = 0
    recalled = je.recall(je.memorize(patterns), [cues, None, None])
    assert recalled.settled.all() and not recalled.success.any() and np.all(recalled.index == -1)
    assert repr(recalled) == "Recall(24 settled on no stored pattern)"
    np.testing.assert_array_equal(recalled.patterns[1], np.r_[[np.zeros(64)], -patterns[1][1:]])


def test_a_run_that_is_cut_short_has_not_settled():
    patterns = random_patterns(0)
    recalled = je.recall(je.memorize(patterns), [patterns[0], None, None], duration=1.0)
    assert not recalled.settled.any() and not recalled.success.any()


def test_an_oscillation_has_not_settled():
    mam = je.MAM.from_weights([[0, 3], [-3, 0]], 1.0, fields=(1, 1))
    assert repr(je.recall(mam, [[1], None])) == "Recall(did not settle)"
    twin = je.MAM.from_weights(abs(mam.W), 1.0, (1, 1))
    assert je.recall(twin, [[-1], None], patterns=[[[1], [-1]]] * 2).index == 1


@pytest.mark.thorough
def test_proved_patterns_are_recalled_whatever_the_delays(float32):
    sizes = 12, 20, 7, 9
    patterns = random_patterns(0, 4, sizes)
    memory = je.memorize(patterns, np.random.default_rng(0).uniform(0, 8, (48, 48)))
    boxes = memory.certify_patterns()
    assert boxes.stable.all() and np.all(boxes.decay_rate > 0)
    recalled = je.recall(memory, [None, flipped(patterns[1], 2), None, None])
    assert recalled.success.all() and exact(recalled, patterns).all()
    assert recalled.states.dtype == np.float32
    np.testing.assert_allclose(recalled.states[:, -1], boxes.points, atol=0.01)


def test_patterns_that_no_weights_can_hold_are_not_proved():
    a, b = np.array([[1], [1], [-1], [-1]]), np.array([[1], [-1], [1], [-1]])
    with pytest.warns(UserWarning, match="4 of 4"):
        memory = je.memorize([a, b, a * b])
    assert not memory.certify_patterns().stable.any()


ONES = np.ones((1, 3))


@pytest.mark.parametrize(
    "patterns, options, message",
    [
        ([ONES], {}, "two or more fields"),
        ([ONES, np.ones((2, 3))], {}, "one row for each pattern"),
        ([ONES, 0 * ONES], {}, r"patterns\[1\]\[0, 0\] is 0.0, but it must be 1 or -1"),
        ([ONES, ONES[0]], {}, r"patterns\[1\] has shape \(3,\)"),
        ([ONES, ONES], {"rule": "oja"}, "rule is 'oja'"),
        ([ONES, ONES], {"gain": 1}, "gain is 1"),
        ([ONES, ONES], {"delays": -1}, "delays is -1"),
    ],
)
def test_bad_patterns_are_named(patterns, options, message):
    with pytest.raises(ValueError, match=message):
        je.memorize(patterns, **options)


@pytest.mark.parametrize(
    "cues, options, message",
    [
        ([ONES], {}, "each of the 2 fields"),
        ([None, None], {}, "at least one cue"),
        ([None, [1, 1]], {}, r"cues\[1\] has shape \(2,\)"),
        ([np.nan * ONES, None], {}, "finite"),
        ([np.ones((2, 3)), np.ones((3, 3))], {}, "do not broadcast"),
        ([ONES, None], {"duration": 0}, "duration is 0"),
        ([ONES, None], {"patterns": [ONES, ONES[:, :2]]}, r"patterns has fields \(3, 2\)"),
    ],
)
def test_bad_cues_are_named(cues, options, message):
    with pytest.raises(ValueError, match=message):
        je.recall(je.memorize([ONES, ONES]), cues, **options)


def test_recall_follows_the_networks_own_times_and_sizes(precision):
    def recalled(delay, decay, weight):
        W = np.array([[0, 3], [weight, 0]]) * decay
        mam = je.MAM.from_weights(W, delay, (1, 1), decay, [0.5 * decay, 0])
        return je.recall(mam, [[1], None], patterns=[[[1]], [[1]]])

    for delay, decay, weight in [(300, 1, 3), (1, 1e-3, 3), (1e-3, 1e3, 3), (1, 1, 1e-5)]:
        found = recalled(float(delay), decay, weight)
        assert found.success and found.ts[-1] == pytest.approx(21 * (delay + 1 / decay), rel=1e-5)
    assert not recalled(300.0, 1, -3).settled
