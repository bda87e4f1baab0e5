import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import lambertw

import jaxelman as je
from jaxelman.dynamics.roots import count as roots_count
from jaxelman.dynamics.roots.count import Characteristic
from jaxelman.dynamics.roots.near_axis import roots_near_axis
from tests.mam_reference import POINTS, RIGHTMOST_ROOTS, UNSTABLE_ROOTS, paper_mam


def linear_roots(gains, delays, decay=1.0, count=10):
    network = je.DelayedNetwork.from_weights(gains, delays, decay, activation="identity")
    return je.characteristic_roots(network, np.zeros(len(gains)), count)


def upper(found):
    return found.roots[found.roots.imag >= 0]


def shayer_campbell(a21, self_delay=1.5):
    delays = [[self_delay, 0.2], [0.2, self_delay]]
    return je.DelayedNetwork.from_weights([[-1, 1], [a21, -1]], delays, 0.5)


def test_the_papers_nine_equilibria():
    found = je.characteristic_roots(paper_mam(), POINTS)
    assert found.unstable.tolist() == UNSTABLE_ROOTS and found.checked.all()
    assert found.stable.tolist() == [count == 0 for count in UNSTABLE_ROOTS]
    assert found.roots.shape == (9, 10)
    for member, expected in zip(found, RIGHTMOST_ROOTS, strict=True):
        assert np.allclose(upper(member)[: len(expected)], expected, rtol=0, atol=2e-8)


def test_a_hopf_point_is_neither_stable_nor_unstable():
    found = je.characteristic_roots(shayer_campbell(0.807123224967979), [0, 0])
    assert found.roots[0] == pytest.approx(0.7819651621209295j, abs=1e-12)
    assert (found.unstable, found.stable, found.checked) == (0, False, True)
    sides = [je.characteristic_roots(shayer_campbell(a21), [0, 0]) for a21 in (0.80711, 0.80713)]
    assert [(side.unstable, side.stable) for side in sides] == [(0, True), (2, False)]


def test_double_roots_are_listed_twice():
    expected = [0.0501276393 + 0.2765997117j, 0.8660254038j, -0.0459374084 + 1.4919580835j]
    expected.append(-0.0801821468 + 2.1310442571j)
    found = je.characteristic_roots(shayer_campbell(0, 9.673596609249161), [0, 0], 16)
    assert np.allclose(upper(found), np.repeat(expected, 2), rtol=0, atol=1e-7)
    assert found.unstable == 4
    first = je.characteristic_roots(shayer_campbell(0, 2.4183991523122903), [0, 0])
    assert np.allclose(upper(first)[:2], 0.8660254038j, rtol=0, atol=1e-9)


def test_the_published_saddle():
    found = je.characteristic_roots(shayer_campbell(2.3459), [0, 0])
    expected = [0.3140768624, -0.1017110944, -0.4562278409 + 1.6888996084j]
    assert np.allclose(upper(found)[:3], expected, rtol=0, atol=1e-9) and found.unstable == 1
    assert je.characteristic_roots(shayer_campbell(2.346), [0, 0]).roots[0] == pytest.approx(
        0.314164134
    )
    points = je.equilibria(shayer_campbell(2.34)).points
    assert np.allclose(points, np.outer([-1, 0, 1], [0.320108159, 0.5096324797]))
    rightmost = je.characteristic_roots(shayer_campbell(2.34), points).roots[:, 0]
    focus = -0.0146997 + 0.24676184j
    assert np.allclose(rightmost, [focus, 0.308866, focus], rtol=0, atol=1e-6)


def test_no_decay():
    assert linear_roots([[-1.0]], 1, 0).roots[0] == pytest.approx(-0.3181315052 + 1.3372357014j)


def test_saturated_equilibria_with_a_long_delay():
    network = je.DelayedNetwork.from_weights(
        [[4, 1], [3, 10]], 10, [1, 3], 0, lambda x: jnp.tanh(2 * x)
    )
    points = [[-4.9999999242, -4.3333331315], [-3.6441841301, 0.1860413779]]
    points += [[-3.0001281198, 2.3327547887], [-0.1475896619, 3.0464044475], [0, 0]]
    found = je.characteristic_roots(network, points)
    expected = [-0.99856506, 0.17064337, -0.58182025, 0.18258465, 0.21026401]
    assert np.allclose(found.roots[:, 0], expected, rtol=0, atol=1e-7) and found.checked.all()


@pytest.mark.parametrize("delay, unstable", [(50, 28), (1000, 552)])
def test_unstable_roots_are_all_counted(delay, unstable):
    # A pair crosses the axis at each delay (2π/3 + 2πk) / √3.
    assert unstable == 2 * np.ceil((delay * np.sqrt(3) - 2 * np.pi / 3) / (2 * np.pi))
    found = linear_roots([[-2.0]], delay)
    assert (found.unstable, found.stable, found.checked) == (unstable, False, True)
    assert len(found.roots) == 10


@pytest.mark.parametrize(
    "gains, delay",
    [([[0, 1], [0, 0]], 50), ([[1, -1], [1, -1]], 1), ([[2, 2, -2], [5, 1, -3], [1, 5, -3]], 1)],
)
def test_no_root_is_invented_where_the_delays_cancel(gains, delay):
    found = linear_roots(gains, delay)
    assert len(found.roots) == len(gains) and found.stable
    assert np.allclose(found.roots, -1, rtol=0, atol=1e-7 if len(gains) == 2 else 1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_agree_with_lamberts_w(seed):
    rng = np.random.default_rng(seed)
    size, delay, decay = rng.integers(2, 5), 10 ** rng.uniform(-2, 1.3), rng.choice([0, 0.3, 2])
    gains = rng.normal(size=(size, size)) * 10 ** rng.uniform(-7 if seed % 3 == 0 else -1, 0.5)
    if seed % 4 == 0:
        gains = gains[0, 0] * (1 - np.eye(size))  # repeated eigenvalues
    arguments = np.linalg.eigvals(gains) * delay * np.exp(decay * delay)
    exact = lambertw(arguments[:, None], np.arange(-200, 201)).ravel() / delay - decay
    # Shifting each neuron's clock leaves the roots alone, and hides that there is one delay.
    clocks = rng.uniform(0, delay, size)
    for delays in (delay, delay + clocks[:, None] - clocks):
        found = linear_roots(gains, delays, decay, 14)
        assert found.checked and found.unstable == (exact.real > 0).sum()
        assert np.allclose(found.roots.real, np.sort(exact.real)[::-1][:14], rtol=1e-6)
        assert np.all(abs(found.roots[:, None] - exact).min(1) < 1e-6 * (1 + abs(found.roots)))


def test_a_fast_undelayed_oscillation_beside_a_long_delay():
    synapses = [(0, 1, 30.0, 0.0), (1, 0, -30.0, 0.0), (0, 0, 2.5, 20.0)]
    found = je.characteristic_roots(je.DelayedNetwork.from_synapses(synapses), [0, 0])
    z = found.roots
    assert abs((z + 1 - 2.5 * np.exp(-20 * z)) * (z + 1) + 900).max() < 1e-8
    assert abs(z[0].imag - 30) < 0.5 and found.unstable > 0 and found.checked


def test_several_delays_between_one_pair():
    network = je.DelayedNetwork.from_synapses([(0, 0, -3.0, 1.0), (0, 0, 1.0, 2.5)])
    z = je.characteristic_roots(network, [0]).roots
    assert len(z) == 10 and abs(z + 1 + 3 * np.exp(-z) - np.exp(-2.5 * z)).max() < 1e-10


def test_without_delays_the_roots_are_eigenvalues():
    found = linear_roots([[0, 2], [-1.5, 2.5]], 0)
    assert np.allclose(found.roots, 0.25 + np.array([1j, -1j]) * np.sqrt(23) / 4)
    assert found.unstable == 2 and found.checked


@pytest.mark.parametrize("activation", ["relu", lambda x: jax.nn.relu(x)])
def test_a_kink_is_not_called_stable(activation):
    network = je.DelayedNetwork.from_weights([[2.0]], 1, activation=activation)
    assert not je.characteristic_roots(network, [0]).stable
    assert je.characteristic_roots(network, [-1]).stable


def test_float32_networks_get_float64_roots(float32):
    assert linear_roots([[-1.0]], 1, 0).roots[0] == pytest.approx(lambertw(-1), abs=1e-13)


def test_running_out_of_budget_is_reported(monkeypatch):
    monkeypatch.setattr(roots_count, "_BUDGET", 1500)
    with pytest.warns(je.NumericalWarning, match="1 of 1"):
        found = linear_roots([[-2.0]], 1000)
    assert not found.checked and not found.stable and "not checked" in str(found)


def test_bad_arguments():
    with pytest.raises(ValueError, match="point has shape"):
        je.characteristic_roots(paper_mam(), [0, 0])
    with pytest.raises(ValueError, match="count"):
        je.characteristic_roots(paper_mam(), POINTS[0], 0)
    with pytest.raises(TypeError, match="DelayedNetwork"):
        je.characteristic_roots(je.Elman.from_weights([[1]], [[1]]), [0])
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: je.characteristic_roots(paper_mam(), x).roots)(POINTS[0])


@pytest.mark.parametrize("gain, delay", [(-0.1, 1.0), (-2.0, 30.0), (3.0, 5.0), (-2.0, 1e-9)])
def test_the_closed_form_and_the_search_give_the_same_roots_near_the_axis(gain, delay):
    """A link cut in two, with delays a hair apart, has no closed form."""
    one, two = (
        Characteristic(np.full((k, 1, 1), gain / k), delays.reshape(k, 1, 1), np.ones(1), 1e-16)
        for k, delays in enumerate([np.array([delay]), delay * np.array([1, 1 + 1e-14])], 1)
    )
    with np.errstate(all="ignore"):
        closed, found = (roots_near_axis(f, None, 4, -6 / (1 + delay) - 3) for f in (one, two))
    np.testing.assert_allclose(closed, found, atol=1e-9)
    assert (closed.real < 0).sum() >= 4
