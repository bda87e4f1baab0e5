import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from jaxelman.intervals.arithmetic import Interval, length_above, product_above, quietly

exact = np.frompyfunc(Fraction, 1, 1)


@pytest.fixture(autouse=True)
def quiet():
    with quietly():
        yield


def draw(rng, shape, orders):
    """Intervals of every size and width, points among them, and one member of each."""
    low = rng.normal(size=shape) * 10.0 ** rng.uniform(-orders, orders, shape)
    high = low + abs(low) * rng.choice([0, 0, 1e-16, 1e-9, 3], shape)
    return Interval(low, high), np.where(rng.random(shape) < 0.5, low, high)


def encloses(interval, values):
    """NaN ends claim nothing. Comparisons between floats and fractions are exact."""
    rows = zip(interval.low.flat, np.ravel(values), interval.high.flat, strict=True)
    return not any(float(low) > value or float(high) < value for low, value, high in rows)


@pytest.mark.parametrize("orders", [1, 20, 305])
@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_encloses_the_exact_result(operation, orders):
    rng = np.random.default_rng(orders)
    (left, x), (right, y) = draw(rng, 1000, orders), draw(rng, 1000, orders)
    truth = operation(exact(x), exact(y))
    assert encloses(operation(left, right), truth)
    assert encloses(operation(Interval.of(x), y), truth)


@pytest.mark.parametrize("orders", [0, 8, 170])
@pytest.mark.parametrize("points", ["neither", "left", "right", "both"])
def test_matrix_products_enclose_the_exact_result(points, orders):
    rng = np.random.default_rng(orders)
    (left, x), (right, y) = draw(rng, (2, 6, 40), orders), draw(rng, (40, 5), orders)
    left = Interval.of(x) if points in ("left", "both") else left
    right = y if points in ("right", "both") else right
    assert encloses(left @ right, exact(x) @ exact(y))


def test_cancellation_is_enclosed_tightly():
    product = Interval.of([1e16, 1.0, -1e16]) @ np.ones(3)
    assert product.low <= 1 <= product.high
    total = Interval.of([0.1, 0.2, -0.3]).sum(0)
    assert encloses(total, exact([0.1, 0.2, -0.3]).sum())
    assert total.radius < 1e-15


@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log_enclose_mpmath(name):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-750, 709, 1000), rng.normal(size=1000), 1 + 1e-9 * rng.normal(size=99)]
    x = abs(x) if name == "log" else x
    with mpmath.workdps(50):
        assert encloses(getattr(Interval.of(x), name)(), [getattr(mpmath, name)(v) for v in x])


@pytest.mark.parametrize("orders", [1, 200])
def test_bounds_on_nonnegative_formulas(orders):
    rng = np.random.default_rng(1)
    x, y = abs(draw(rng, (30, 30), orders)[1]), abs(draw(rng, 30, orders)[1])
    assert encloses(Interval(0 * y, product_above(x, y)), exact(x) @ exact(y))
    lengths = zip(length_above(x), (exact(x) ** 2).sum(-1), strict=True)
    assert all(np.isinf(bound) or Fraction(bound) ** 2 >= square for bound, square in lengths)


def test_centre_and_radius_cover_both_ends():
    interval, _ = draw(np.random.default_rng(2), 1000, 20)
    centre, radius = exact(interval.centre), exact(interval.radius)
    assert (centre - radius <= exact(interval.low)).all()
    assert (centre + radius >= exact(interval.high)).all()


def test_an_undefined_result_supports_no_claim():
    straddling = Interval(np.array(-1.0), np.array(1.0))
    for unknown in (Interval.of(1) / straddling, Interval.everything() * 0):
        assert not unknown.within(straddling) and not unknown.apart_from(straddling)
        assert (unknown & straddling) == straddling
