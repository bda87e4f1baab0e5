import itertools

import equinox as eqx
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.optimize

import jaxelman as je
from jaxelman.dynamics.equilibria.equations import Equations
from jaxelman.intervals.arithmetic import Interval, quietly
from tests.mam_reference import POINTS, UNSTABLE_ROOTS, paper_mam, strong_pairs
from tests.proofs.examples import opaque

from_weights = je.DelayedNetwork.from_weights


def nearest(points, targets):
    return abs(points - np.asarray(targets)[:, None]).max(-1).argmin(-1)


def test_the_papers_nine_equilibria():
    found = je.equilibria(paper_mam())
    order = nearest(found.points, POINTS)
    assert found.complete and len(found) == 9 and found.proved.all()
    assert np.allclose(found.points[order], POINTS, rtol=0, atol=1e-10)
    assert found.stable[order].tolist() == [count == 0 for count in UNSTABLE_ROOTS]
    assert np.array_equal(found.stable, found.stable_for_all_delays)
    assert (found.high - found.low).max() < 1e-11
    assert str(found).startswith("9 equilibria, 4 stable (proved to be all)")


def test_eight_strong_pairs():
    found = je.equilibria(strong_pairs((8, 8), seed=0))
    assert (len(found), found.stable.sum(), found.complete) == (3**8, 2**8, True)
    assert "undecided" not in found.evidence


@pytest.mark.parametrize("seed", range(12))
def test_no_equilibrium_is_missed_and_enclosures_hold_precise_ones(seed):
    rng = np.random.default_rng(seed)
    W, bias, decay = 2 * rng.normal(size=(3, 3)), rng.normal(size=3) * 0.3, rng.uniform(0.5, 2, 3)
    W += 3 * np.eye(3) * (seed % 2)
    network = from_weights(W, rng.uniform(0, 3, (3, 3)), decay, bias, ["tanh", "sigmoid", "tanh"])
    found = je.equilibria(network)
    assert found.complete

    def residual(x, tanh=np.tanh):
        return decay * x - W @ [tanh(x[0]), (1 + tanh(x[1] / 2)) / 2, tanh(x[2])] - bias

    for start in rng.normal(size=(60, 3)) * rng.uniform(0, 4, (60, 1)):
        x = scipy.optimize.root(residual, start, tol=1e-13).x
        assert abs(residual(x)).max() > 1e-10 or abs(found.points - x).max(-1).min() < 1e-7
    with mpmath.workdps(40):
        for low, point, high in zip(found.low, found.points, found.high, strict=True):
            precise = mpmath.findroot(
                lambda *x: list(residual(np.array(x), mpmath.tanh)), list(point)
            )
            assert all(a <= x <= b for a, x, b in zip(low, precise, high, strict=True))
    assert np.array_equal(found.stable, je.characteristic_roots(network, found.points, 1).stable)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu", "saturating"])
def test_krawczyk_keeps_a_planted_equilibrium(activation):
    rng = np.random.default_rng(0)
    for _ in range(10):
        W, point = 2 * rng.normal(size=(3, 3)), rng.normal(size=3)
        network = from_weights(W, 1, activation=activation)
        network = eqx.tree_at(lambda n: n.bias, network, point - W @ network.activation(point))
        radius = 10 ** rng.uniform(-4, 0.7, (500, 1)) * rng.uniform(0.1, 1, (500, 3))
        with quietly():
            boxes, _ = Equations.of(network).krawczyk(
                point + radius * rng.uniform(-1, 1, (500, 3)), radius
            )
            assert not boxes.apart_from(Interval.around(point, 1e-11)).any()


@pytest.mark.parametrize("seed", range(10))
def test_piecewise_linear_networks_agree_with_a_solve_on_every_piece(seed):
    rng = np.random.default_rng(seed)
    W, bias, expected = rng.normal(size=(4, 4)) + 2 * np.eye(4), rng.normal(size=4) / 2, []
    for piece in map(np.array, itertools.product((-1, 0, 1), repeat=4)):
        x = np.linalg.solve(np.eye(4) - W * (piece == 0), W @ piece + bias)
        expected += [x] * np.array_equal(np.sign(x) * (abs(x) > 1), piece)
    found = je.equilibria(from_weights(W, 0.5, bias=bias, activation="saturating"))
    assert found.complete and len(found) == len(expected)
    assert np.allclose(found.points[nearest(found.points, expected)], expected, rtol=0, atol=1e-9)


def test_stability_that_depends_on_the_delay():
    # x' = -x - 2 x(t - delay) loses stability at 2π / (3 √3) = 1.2092.
    found = je.equilibria(from_weights([[-2.0]], np.reshape([1.2, 1.22], (2, 1, 1))))
    assert found.stable.tolist() == [[True], [False]] and (found.evidence == "roots").all()
    assert not found.stable_for_all_delays.any()


def test_a_users_activation_with_and_without_facts():
    expected = np.array([[4.9999999242, 4.3333331315], [3.6441841301, -0.1860413779]])
    expected = np.r_[expected, [[3.0001281198, -2.3327547887], [0.1475896619, -3.0464044475]]]
    expected = np.r_[-expected, [[0, 0]], expected[::-1]]
    named = je.Activation.from_named("tanh", gain=2)
    for activation, known in (
        (named, True),
        (named.function, True),
        (opaque(named.function), False),
    ):
        found = je.equilibria(from_weights([[4, 1], [3, 10]], 10, [1, 3], activation=activation))
        assert np.allclose(found.points, expected, rtol=0, atol=1e-9)
        assert np.flatnonzero(found.stable).tolist() == [0, 2, 6, 8]
        assert found.complete == known and np.all(found.proved == known)
    assert "no known bounds" in found.reason


def test_a_degenerate_equilibrium_is_listed_but_not_proved():
    found = je.equilibria(from_weights([[1.0]], 1))
    assert not found.complete and "degenerate" in found.reason
    assert len(found) == 1 and abs(found.points).max() < 1e-4
    assert not found.proved.any() and not found.stable.any()


@pytest.mark.parametrize("offset, count", [(1e-8, 1), (-1e-8, 3)])
def test_either_side_of_a_fold(offset, count):
    found = je.equilibria(from_weights([[2.0]], 1, bias=0.532839975353552 + offset))
    assert found.complete and len(found) == count


def test_a_spent_budget_returns_what_was_found(capsys):
    found = je.equilibria(strong_pairs((3, 3), seed=1), max_boxes=10, progress=True)
    assert not found.complete and found.boxes_examined == 10 and "max_boxes" in found.reason
    assert found.proved.all() and 8 < len(found) <= 27 and found.stable.sum() == 8
    assert "equilibria" in capsys.readouterr().err


def test_unbounded_activations():
    rivals = je.equilibria(from_weights([[0, -2], [-2, 0]], 1, bias=1, activation="relu"))
    assert rivals.complete and np.allclose(rivals.points, [[-1, 1], [1 / 3, 1 / 3], [1, -1]])
    at_kink = je.equilibria(from_weights([[0, 0.5], [0.5, 0]], 1, activation="relu"))
    assert at_kink.complete and at_kink.stable.tolist() == [True]
    linear = je.equilibria(from_weights([[-1.0]], 1, decay=0, bias=1e6, activation="identity"))
    assert linear.complete and np.allclose(linear.points, 1e6) and linear.stable.all()


def test_a_region_limits_the_claim():
    runaway = from_weights([[2.0]], 1, bias=-1, activation="relu")
    everywhere, inside = je.equilibria(runaway), je.equilibria(runaway, region=(0, 5))
    assert np.allclose(everywhere.points, [[-1], [1]]) and not everywhere.complete
    assert np.allclose(inside.points, [[1]]) and inside.complete
    nowhere = je.equilibria(paper_mam(), region=(7, 8))
    assert nowhere.points.shape == (0, 5) and nowhere.complete


def test_links_between_one_pair_add_up():
    found = je.equilibria(je.DelayedNetwork.from_synapses([(0, 0, 3.0, 1.0), (0, 0, -1.0, 0.1)]))
    assert found.complete and np.allclose(found.points.ravel(), [-1.915008048, 0, 1.915008048])


def test_float32_enclosures_hold_the_typed_networks_equilibrium(float32):
    found = je.equilibria(from_weights([[0.1]], 1, bias=1, activation="identity"))
    assert found.low <= 1 / 0.9 <= found.high < found.low + 2e-6
    assert found.points == pytest.approx(1 / (1 - float(np.float32(0.1))), abs=1e-14)


def test_bad_arguments():
    with pytest.raises(TypeError, match="DelayedNetwork"):
        je.equilibria(je.Elman.from_weights([[1]], [[1]]))
    with pytest.raises(ValueError, match="low corner of region"):
        je.equilibria(paper_mam(), region=(1, 0))
    with pytest.raises(ValueError, match="not finite"):
        je.equilibria(eqx.tree_at(lambda mam: mam.bias, paper_mam(), jnp.full(5, jnp.nan)))


@pytest.mark.parametrize("with_facts", [True, False])
@pytest.mark.parametrize("size, place", [(1e-13, 0), (1e-6, 0), (1e6, 0), (1, 1e5)])
def test_each_entry_is_judged_on_its_own_scale(size, place, with_facts):
    # Beside a neuron at 3e5, (y - place) / size is a root of y = 2 tanh y.
    scaled = je.Activation.from_named("tanh", 1 / size, -place / size, size)
    activation = ["tanh", scaled if with_facts else opaque(scaled.function)]
    found = je.equilibria(from_weights([[0.5, 0], [0, 2]], 1, 1, [3e5, place], activation))
    assert found.complete == with_facts and found.stable.tolist() == [True, False, True]
    assert np.allclose((found.points[:, 1] - place) / size, [-1.915008048, 0, 1.915008048])


def test_close_equilibria_without_facts_stay_apart():
    # x = (1 + d) tanh x has the roots 0 and about ±√(3 d).
    found = je.equilibria(from_weights([[1 + 3e-10]], 1, activation=opaque(jnp.tanh)))
    assert np.allclose(found.points.ravel(), [-3e-5, 0, 3e-5], rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_rescaling_neurons_changes_no_count(seed, precision):
    rng = np.random.default_rng(seed)
    W, bias = rng.normal(size=(3, 3)) / 2 + 2.5 * np.eye(3), rng.normal(size=3) / 3
    units, rates = 10 ** rng.uniform(-6, 6, 3), 10 ** rng.uniform(-2, 2, 3)
    kinds = [je.Activation.from_named("tanh", gain=1 / unit) for unit in units]
    scaled = from_weights((rates * units)[:, None] * W, 1, rates, rates * units * bias, kinds)
    plain, found = je.equilibria(from_weights(W, 1, bias=bias)), je.equilibria(scaled)
    assert found.complete and plain.complete and len(found) == len(plain)
    x = found.points / units
    assert abs(x - np.tanh(x) @ W.T - bias).max() < 1e-5
    assert je.certify(scaled).stable_equilibria == plain.stable_for_all_delays.sum()
