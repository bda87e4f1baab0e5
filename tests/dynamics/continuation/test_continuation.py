import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation import cases
from tests.dynamics.continuation.cases import kinds, map_at, neuron, neuron_fold, scalar_map, values


def orbit_at(state):
    """As a guess, it spares the compilation of `periodic_orbit`."""
    cycle, found = np.reshape(state, (1, -1)), np.array(True)
    return je.Orbit(cycle, cycle, np.zeros(()), found, je.Result(np.array(0)), found, 1)


def follow_map(ends, at, x, **options):
    guess = orbit_at(at["offset"] + at["unit"] * x)
    call = je.bifurcation_diagram if "depth" in options else je.continuation
    return call(scalar_map, {"p": ends}, at, guess=guess, **options)


def test_hysteresis_from_an_inner_unstable_start(float32):
    branch = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": 1.5, "drive": 0}, guess=[0.0])
    assert branch.success and not branch.closed and kinds(branch) == ["fold", "fold"]
    np.testing.assert_allclose(values(branch, "drive"), neuron_fold(1.5) * np.array([-1, 1]), 1e-5)
    assert [point.unstable for point in branch.bifurcations] == [(0, 1), (1, 0)]
    assert sorted(branch.parameters["drive"][[0, -1]]) == [-1, 1]
    slopes = 1.5 * (1 - branch.solutions.states[:, 0, 0] ** 2)
    np.testing.assert_array_equal(branch.unstable, slopes > 1)
    assert np.flatnonzero(np.diff(branch.unstable)).tolist() == [
        point.index - 1 for point in branch.bifurcations
    ]
    three = branch.where(drive=0.999 * neuron_fold(1.5))
    assert len(three) == 3 and three.residual.max() < 1e-6 and three.settled.sum() == 2
    assert len(branch.where(drive=1)) == 1 and not branch.where(drive=2)
    assert "fold at drive = 0.2075" in repr(branch)


def test_the_curve_of_folds_has_a_cusp(float32):
    fold = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": 1.5}).bifurcations[0]
    curve = je.continuation(neuron, {"gain": (0, 2), "drive": (-1, 1)}, start=fold)
    gain, drive = curve.parameters["gain"], curve.parameters["drive"]
    np.testing.assert_allclose(abs(drive), neuron_fold(gain.astype(float)), atol=1e-6)
    (cusp,) = curve.bifurcations
    assert cusp.kind == "cusp" and np.allclose([*cusp.parameters.values()], [1, 0], atol=1e-5)
    with pytest.raises(ValueError, match="born only at"):
        je.continuation(neuron, {"drive": (-1, 1)}, start=fold)
    with pytest.raises(ValueError, match="start fixes"):
        je.continuation(neuron, {"gain": (0, 2), "drive": (-1, 1)}, {"gain": 1.2}, start=fold)


def test_a_diagram_lists_a_doubled_branch_and_a_pitchfork_once(float32):
    rest, doubled, fork = je.bifurcation_diagram(neuron, {"gain": (-2, 2)}, {"drive": 0.0})
    assert kinds(rest) == ["period_doubling", "branch_point"]
    assert all(point.supercritical is True for point in rest.bifurcations)
    assert doubled.ends == ("merged", "range") and not doubled.bifurcations + fork.bifurcations
    np.testing.assert_allclose(abs(doubled.where(gain=-2).states), [[[0.957504]] * 2], 1e-5)
    np.testing.assert_allclose(fork.where(gain=2).states.ravel(), [-0.957504, 0.957504], 1e-5)
    assert not (doubled.unstable.any() or fork.unstable.any())


def test_a_batch_and_its_dataset(float32):
    branches = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": [[0.5, 1.5], [2.0, 1.01]]})
    assert branches.shape == (2, 2) and branches.success.all() and not branches[0, 0].bifurcations
    for branch in branches.flat[1:]:
        fold = neuron_fold(float(branch.parameters["gain"][0]))
        np.testing.assert_allclose(values(branch, "drive"), [fold, -fold], atol=1e-6)
    table = branches[1][0].to_xarray()
    assert table.states.dims == ("point", "step", "state") and (table.gain == 2).all()
    np.testing.assert_array_equal(table.bifurcation_drive, values(branches[1, 0], "drive"))
    assert table.kind.values.tolist() == ["fold", "fold"] and table.supercritical.isnull().all()


def test_a_build_of_the_same_form_compiles_nothing(float32, caplog):
    def build_with(weight):
        return lambda gain, drive: (je.Elman.from_weights([[gain]], [[weight]]), [[drive]])

    je.continuation(build_with(1.0), {"drive": (-1, 1)}, {"gain": 1.5})
    with jax.log_compiles(), jax.debug_nans(True):
        branch = je.continuation(build_with(2.0), {"drive": (-2, 1)}, {"gain": 2.0})
    assert "Compiling" not in caplog.text
    assert np.isclose(values(branch, "drive")[0], neuron_fold(2.0) / 2)


@pytest.mark.parametrize(
    "unit, offset, ends",
    [(1e-9, 0.0, (-2, 2)), (1e9, 0.0, (-2, 2)), (1.0, 1e4, (-2, 2)), (1.0, 0.0, (-2e3, 3e3))],
)
@pytest.mark.parametrize("gain", [1.5, 1.001])
def test_no_units_make_it_jump_over_a_hysteresis(gain, unit, offset, ends):
    branch = follow_map(ends, map_at(cases.NEURON, gain, unit, offset), x=-1.0)
    np.testing.assert_allclose(values(branch, "p"), neuron_fold(gain) * np.array([1, -1]), 0, 1e-8)


@pytest.mark.parametrize("bias", [1e-3, 1e-6, 1e-9])
def test_it_keeps_to_its_side_of_an_imperfect_pitchfork(bias):
    at = map_at(cases.NEURON, offset=1.0, p=bias)
    del at["c"]
    guess = orbit_at(1.0)
    branch = je.continuation(scalar_map, {"c": (0, 2)}, at, guess=guess)
    assert not branch.bifurcations and branch.solutions.states[-1] > 1.95


def test_a_loop_is_followed_for_one_lap():
    loop = follow_map((-2, 2), map_at(cases.CIRCLE, p=0.3), x=0.9)
    assert loop.closed and loop.success and len(loop.where(p=0.3)) == 2
    np.testing.assert_allclose(values(loop, "p"), [1, -1], 0, 1e-9)


@pytest.mark.parametrize("excess", [0.2, 1e-6])
def test_a_bubble_is_found_however_narrow_and_is_listed_once(excess):
    rest, doubled = follow_map((-1, 1.1), map_at(cases.FLIP_BUBBLE, excess), x=0.0, depth=2)
    np.testing.assert_allclose(values(rest, "p"), np.sqrt(excess) * np.array([-1, 1]), 0, 1e-8)
    assert doubled.ends == ("merged", "merged") and kinds(doubled) == ["period_doubling"]
    np.testing.assert_allclose(abs(doubled.where(p=0).states), [[[np.sqrt(excess)]] * 2], 1e-7)


def test_the_vertex_of_a_pitchfork_is_no_fold():
    _, loop = follow_map((-1, 1.1), map_at(cases.PITCHFORK_BUBBLE, 0.25), x=0.0, depth=2)
    assert loop.closed and kinds(loop) == ["branch_point"] and not loop.unstable.any()
    assert abs(values(loop, "p")[0] - 0.5) < 1e-8


def test_a_transcritical_point_exchanges_stability():
    first, zero, doubled = follow_map((0.5, 3.5), map_at(cases.LOGISTIC, p=2.0), x=0.5, depth=1)
    np.testing.assert_allclose(values(first, "p") + values(zero, "p"), [1, 3, 1], 0, 1e-8)
    assert [point.supercritical for point in first.bifurcations] == [None, True]
    assert abs(zero.solutions.states).max() < 1e-9 and set(zero.unstable) == {0, 1}
    np.testing.assert_allclose(values(doubled, "p"), [1 + np.sqrt(6)], 0, 1e-8)


@pytest.mark.parametrize("gain, expected", [(1.5, [0.5, -0.5]), (-1.5, [-2.5, 2.5])])
def test_a_change_at_a_kink_is_reported_as_such(gain, expected):
    branch = follow_map((-4, 4), map_at(cases.CLIPPED, gain), x=-1.0)
    assert branch.success and kinds(branch) == ["kink", "kink"]
    np.testing.assert_allclose(values(branch, "p"), expected, 0, 1e-8)


def test_a_branch_that_cannot_go_on_keeps_its_points_and_holds_up_no_other():
    at = map_at(np.array([cases.POLE, cases.JUMP, cases.CIRCLE, cases.NEURON]), p=0.0)
    at["p"] = np.array([0, 0, 1.5, 0])
    guess = orbit_at(0.5)
    with pytest.warns(je.NumericalWarning, match="3 of 4 failed"):
        branches = je.continuation(scalar_map, {"p": (0, 2)}, at, guess=guess)
    reasons = [je.Reason(code).name for code in branches.result.code]
    assert reasons == ["diverged", "stalled", "not_converged", "success"]
    pole, jump, none, _ = branches
    assert not pole.bifurcations and np.isclose(pole.parameters["p"][-1], 1)
    assert np.isclose(jump.parameters["p"][-1], 0.5) and not len(none.solutions)
    with pytest.warns(je.NumericalWarning, match="max_steps"):
        assert len(follow_map((0, 1), map_at(cases.NEURON), x=0.0, max_steps=4)) == 5
    with pytest.raises(ValueError, match="no isolated orbit"):
        follow_map((1.5, 2), map_at(cases.CIRCLE), x=0.5)


@pytest.mark.parametrize(
    "build, ranges, options, message",
    [
        (neuron, {"gain": (1, 1)}, {}, "is empty"),
        (neuron, {"gain": (0, np.inf)}, {}, "finite"),
        (neuron, {"gain": np.linspace(0, 1, 5)}, {}, r"\(low, high\)"),
        (neuron, {"gian": (0, 1)}, {}, "gian"),
        (neuron, {"gain": (0, 1)}, {"at": {}}, "missing.*drive"),
        (neuron, {"gain": (0, 1)}, {"at": {"drive": 0, "gain": 2}}, "outside its range"),
        (neuron, {"gain": (0, 1)}, {"at": {"drive": [0, 1], "gain": [0, 0, 0]}}, "broadcast"),
        (neuron, {"gain": (0, 1), "drive": (0, 1)}, {}, "must be a Bifurcation"),
        (neuron, {"gain": (0, 1)}, {"guess": [0.0, 0.0]}, "guess has shape"),
        (
            lambda gain, drive: (neuron(gain, drive)[0], jnp.ones(1 + int(gain))),
            *({"gain": (0, 3)}, {}, "shapes the same"),
        ),
        (
            lambda gain, drive: (je.Elman.from_weights([[1]], [[1]], alpha=gain), [[drive]]),
            *({"gain": (0, 2)}, {}, "alpha is"),
        ),
    ],
)
def test_a_bad_argument_is_named(build, ranges, options, message):
    with pytest.raises(ValueError, match=message):
        je.continuation(build, ranges, **{"at": {"drive": 0.0}} | options)


@pytest.mark.thorough
def test_the_default_start_may_be_a_subharmonic(float32):
    branch = je.continuation(neuron, {"gain": (-2, 0)}, {"drive": 0.1})
    assert branch.solutions.period == 2 and branch.ends == ("range", "merged")
    (flip,) = branch.bifurcations
    slope = flip.parameters["gain"] * (1 - flip.solution.states[0, 0] ** 2)
    assert flip.solution.period == 1 and abs(slope + 1) < 1e-3


@pytest.mark.thorough
def test_a_large_batch_under_the_accelerators_plan(float32, accelerator):
    gains, guess = np.linspace(1.1, 2, 40), orbit_at(0.0)
    branches = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": gains, "drive": 0}, guess=guess)
    folds = [max(values(branch, "drive")) for branch in branches]
    np.testing.assert_allclose(folds, neuron_fold(gains), atol=1e-6)


@pytest.mark.thorough
def test_a_slow_mode_hides_no_window_of_instability():
    def build(p):
        weights = jnp.diag(jnp.array([0.9999, p * p - 1.0001]))
        return je.Elman.from_weights(weights, np.ones((2, 1))), [[0.0]]

    branch = je.continuation(build, {"p": (-1, 1.1)})
    np.testing.assert_allclose(values(branch, "p"), [-0.01, 0.01], 0, 1e-8)
    assert kinds(branch) == ["period_doubling"] * 2


@pytest.mark.thorough
def test_double_crossings_on_a_very_unstable_orbit(float32):
    def build(gain):
        weights = gain * np.diag([6.0, -1, -1, 0.8, 0.8])
        return je.Elman.from_weights(weights, np.ones((5, 1))), np.zeros(31)

    branch = je.continuation(build, {"gain": (0.5, 1.5)})  # the first multiplier reaches 4e29
    assert kinds(branch) == ["period_doubling"] * 2 + ["branch_point"] * 2
    np.testing.assert_allclose(values(branch, "gain"), [1, 1, 1.25, 1.25], 1e-5)
    assert branch.unstable[[0, -1]].tolist() == [1, 5]


@pytest.mark.thorough
def test_criticality_follows_the_closed_forms(float32):
    """Quadratic terms can overturn the cubic one (Kuznetsov, Elements, chapter 4)."""

    def build(p, square, cubic, angle):
        def step(state, u):
            z = state[0] + 1j * state[1]
            z = p * jnp.exp(1j * angle) * z + square * z * (z + z.conj()) + cubic * z * z * z.conj()
            flip = -0.5 * p * state[2] + square * state[2] ** 2 + cubic * state[2] ** 3
            return jnp.stack([z.real, z.imag, flip]), state

        return je.from_step(step, np.zeros(3)), [[0.0]]

    square, cubic, angle = np.random.default_rng(0).uniform([-1, -2, 0.3], [1, 2, 1.8], (16, 3)).T
    at = {"square": square, "cubic": cubic, "angle": angle}
    guess = orbit_at(np.zeros(3))
    torus, flip = zip(
        *(b.bifurcations for b in je.continuation(build, {"p": (0, 3)}, at, guess=guess)),
        strict=True,
    )
    mu = np.exp(1j * angle)
    quadratic = square**2 * np.real((1 - 2 * mu) / (mu**2 * (1 - mu)) + 0.5)
    assert [point.supercritical for point in torus] == list(cubic * np.cos(angle) < quadratic)
    assert [point.supercritical for point in flip] == list(cubic + square**2 > 0)
    np.testing.assert_allclose([point.angle for point in torus], angle, 1e-5)
