import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxelman import Activation
from jaxelman.intervals.arithmetic import Interval
from jaxelman.models.activations import NAMED, as_activations

TWO_STEPS = Activation.from_named("tanh", gain=4, shift=[-4, 4], scale=0.5)
FALLING = Activation.from_named("sigmoid", gain=-0.3, scale=2, offset=-1)
PRECISE = {
    NAMED["tanh"]: mpmath.tanh,
    NAMED["sigmoid"]: mpmath.sigmoid,
    NAMED["relu"]: lambda x: max(x, 0),
    NAMED["identity"]: lambda x: x,
    NAMED["saturating"]: lambda x: min(max(x, -1), 1),
    TWO_STEPS: lambda x: (mpmath.tanh(4 * x - 4) + mpmath.tanh(4 * x + 4)) / 2,
    FALLING: lambda x: 2 * mpmath.sigmoid(-0.3 * x) - 1,
}


@pytest.mark.parametrize("kind", PRECISE, ids=str)
def test_enclosures_hold_mpmath_values_and_quotients(kind):
    rng = np.random.default_rng(0)
    low = np.r_[rng.normal(size=500) * 10 ** rng.uniform(-3, 1, 500), -1, 0, 1]
    high = np.nextafter(low + rng.choice([0, 0, 1e-8, 2], len(low)), np.inf)
    low[-2], high[-2] = -1e-20, 0
    values, slopes = kind.values(Interval(low, high)), kind.slopes(Interval(low, high))
    with mpmath.workdps(200):
        for k, ends in enumerate(zip(low, high, strict=True)):
            a, b = map(mpmath.mpf, ends)
            first, last = PRECISE[kind](a), PRECISE[kind](b)
            assert values.low[k] <= min(first, last) and max(first, last) <= values.high[k]
            assert slopes.low[k] <= (last - first) / (b - a) <= slopes.high[k]
    thin = Interval.of(low[:500])
    assert np.allclose(kind.values(thin).centre, kind.function(low[:500]), rtol=0, atol=1e-13)
    assert kind.values(thin).radius.max() < 1e-13 and kind.slopes(thin).radius.max() < 1e-12


def test_numpy_keeps_to_the_assumed_eight_units():
    rng = np.random.default_rng(1)
    x = np.r_[rng.normal(size=1500), rng.uniform(-30, 30, 1500)]
    with mpmath.workdps(40):
        for name, points in (("tanh", x), ("exp", 20 * x), ("log", abs(x))):
            computed = getattr(np, name)(points)
            errors = [getattr(mpmath, name)(p) - c for p, c in zip(points, computed, strict=True)]
            assert max(abs(np.array(errors, float) / np.spacing(computed))) < 8


@pytest.mark.parametrize("kind", PRECISE, ids=str)
def test_extreme_and_undefined_arguments_are_enclosed(kind):
    anything = Interval(np.array([-np.inf, np.nan]), np.array([np.inf, np.nan]))
    for x in (-1e300, -800.0, 0.0, 5e-324, 800.0, 1e300):
        with mpmath.workdps(400):
            value = PRECISE[kind](mpmath.mpf(x))
        for values in (kind.values(Interval.of([x])), kind.values(anything)):
            assert all(a <= value <= b for a, b in zip(values.low, values.high, strict=True))
        assert kind.slopes(Interval.of(x)).within(kind.slopes(anything).widened(1e-13)).all()


def test_a_kink_has_both_slopes():
    slopes = NAMED["relu"].slopes(Interval.of([-1, 0, 1]))
    assert slopes.low.tolist() == [0, 0, 1] and slopes.high.tolist() == [0, 1, 1]


def test_from_named_derives_a_name_and_bounds():
    doubled = Activation.from_named("tanh", gain=2)
    assert {doubled} == {Activation.from_named("tanh", gain=2.0)}
    assert doubled not in (Activation.from_named("tanh", gain=2.0000001), NAMED["tanh"])
    assert str(TWO_STEPS) == "0.5 tanh(4 x - 4) + 0.5 tanh(4 x + 4)"
    assert np.allclose(doubled.bounds, (-1, 1))
    slopes = doubled.slopes(Interval.everything())
    assert slopes.low == 0 and slopes.high == pytest.approx(2)
    with pytest.raises(ValueError, match="finite"):
        Activation.from_named("tanh", gain=np.nan)


def test_each_neuron_gets_its_own_enclosure():
    mixed = as_activations("activation", ["relu", "tanh", "relu"], 3)
    values = mixed.values(Interval.of([[-1, -1, 2]]))
    assert np.allclose(values.centre, [[0, np.tanh(-1), 2]])
    assert mixed.select([2, 0]).per_neuron == (NAMED["relu"],) * 2


def test_missing_and_false_facts_are_named():
    def facts(*arguments, **options):
        kinds = as_activations("activation", Activation("sin", jnp.sin, *arguments, **options), 1)
        return kinds.missing_facts("slope_range")

    assert "sin has no known bounds" in facts()
    assert facts((-1, 1), lambda low, high: (-1, 1)) == ""
    with pytest.raises(ValueError, match="slope_range"):
        facts((-1, 1), lambda low, high: (0, 1))
    with pytest.raises(ValueError, match="bounds"):
        facts((0, 1), lambda low, high: (-1, 1))
    with pytest.raises(ValueError, match="value_range"):
        facts((-1, 1), lambda low, high: (-1, 1), lambda low, high: (np.sin(low), np.sin(high)))
