"""Every entrywise rule, against mpmath."""

import itertools

import mpmath as mp
import numpy as np
import pytest

from jaxelman.intervals.arithmetic import Interval, quietly
from jaxelman.intervals.jaxprs.rules import RULES, integer_power


def positive(function, least=0):
    return lambda x: function(x) if x > least else None


def power(x, y):
    return x**y if x > 0 or (x == 0 and y > 0) else None


# Each gives None where the function is undefined.
UNARY = {
    **{name: getattr(mp, name) for name in "exp expm1 tanh sinh cosh asinh sin cos tan".split()},
    **{name: getattr(mp, name) for name in "atan erf erfc sign floor ceil".split()},
    "neg": lambda x: -x,
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": lambda x: mp.sqrt(x) if x >= 0 else None,
    "rsqrt": positive(lambda x: 1 / mp.sqrt(x)),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "exp2": lambda x: 2**x,
    "log": positive(mp.log),
    "log2": positive(lambda x: mp.log(x, 2)),
    "log1p": positive(mp.log1p, -1),
    "logistic": mp.sigmoid,
    "atanh": lambda x: mp.atanh(x) if abs(x) < 1 else None,
    "trunc": lambda x: mp.sign(x) * mp.floor(abs(x)),
    "round": mp.nint,
    "complement": lambda x: 1 - x,
    "is_finite": lambda x: 1,
    **{k: (lambda x, k=k: x**k if x or k >= 0 else None) for k in (-3, -2, 0, 1, 2, 3, 6, 7)},
}
SEVERAL = {
    "add": mp.fadd,
    "sub": mp.fsub,
    "mul": mp.fmul,
    "div": lambda x, y: x / y if y else None,
    "pow": power,
    "mix": lambda gate, a, b: a + gate * (b - a),
    "gt": lambda x, y: int(x > y),
    "ge": lambda x, y: int(x >= y),
    "eq": lambda x, y: int(x == y),
    "ne": lambda x, y: int(x != y),
}
LOGICAL = {"and": min, "or": max, "not": lambda x: 1 - x}
EDGES = [0.0, 5e-324, 1e-300, 1e-17, 0.5, 1.0, 2.5, np.pi / 2, np.pi, 27.0, 710.0, 750.0, 1e22]
EDGES = np.unique([*EDGES, *np.negative(EDGES)])
# Their exact values have too many digits at the far edges.
STEEP = {"exp", "expm1", "exp2", "sinh", "cosh", "tanh", "logistic", "erf", "erfc", "pow"}


@pytest.fixture(autouse=True)
def precise():
    with quietly(), mp.workdps(60):
        yield


def rule_of(name):
    return RULES[name] if isinstance(name, str) else integer_power(name)


def draw(rng, name, count=150):
    """Boxes of every size and width, some with ends at edge cases, and two members of each."""
    edges = EDGES[abs(EDGES) < 1e3] if name in STEEP else EDGES
    low = rng.normal(size=count) * 10.0 ** rng.uniform(-4, 1.3, count)
    ends = np.stack([low, low + rng.choice([0, 1e-12, 1e-5, 0.3, 5], count)])
    low, high = np.sort(
        np.where(rng.random(ends.shape) < 0.2, rng.choice(edges, ends.shape), ends), 0
    )
    inner = np.clip(low + rng.random(count) * (high - low), low, high)
    members = rng.permuted(np.stack([low, inner, high]), axis=0)[:2]
    return Interval(low, high), [[mp.mpf(x) for x in row] for row in members]


def at(interval, k):
    low, high = (np.ravel(end) for end in (interval.low, interval.high))
    return mp.mpf(low[k % len(low)]), mp.mpf(high[k % len(low)])


def is_claim(ends):
    return ends[0] <= ends[1]


def test_no_rule_is_left_out():
    assert {*RULES} <= {*UNARY, *SEVERAL, *LOGICAL}


@pytest.mark.parametrize("name", [*UNARY, *SEVERAL], ids=str)
def test_values_and_difference_quotients_are_enclosed(name):
    rng, rule, exact = np.random.default_rng(0), rule_of(name), (UNARY | SEVERAL)[name]
    boxes, members = zip(*(draw(rng, name) for _ in rule.slopes), strict=True)
    values, claims = rule.value(*boxes), 0
    slopes = [slope(values, *boxes) for slope in rule.slopes]
    for k in range(len(values)):
        if not is_claim(ends := at(values, k)):
            continue
        claims += 1
        point = [rows[0][k] for rows in members]
        # Enough digits for a difference between a large and a subnormal argument's values.
        with mp.workdps(60 if all(1e-16 < abs(x) < 6 for x in point) else 700):
            value = exact(*point)
            assert value is not None and ends[0] <= value <= ends[1]
            for place, slope in enumerate(slopes):
                moved = [*point[:place], members[place][1][k], *point[place + 1 :]]
                if moved != point and is_claim(ends := at(slope, k)):
                    quotient = (exact(*moved) - value) / (moved[place] - point[place])
                    slack = mp.mpf(10) ** (25 - mp.mp.dps) * abs(
                        value / (moved[place] - point[place])
                    )
                    assert ends[0] - slack <= quotient <= ends[1] + slack
    assert claims > 40


@pytest.mark.parametrize("name", [*UNARY, *SEVERAL], ids=str)
def test_enclosures_of_points_are_tight(name):
    rule = rule_of(name)
    points = [Interval.of([x]) for x in (0.3, 0.8, 2)[: len(rule.slopes)]]
    values = rule.value(*points)
    assert values.radius < 1e-11 * (1 + values.magnitude)
    for slope in (slope(values, *points) for slope in rule.slopes):
        assert slope.radius < 1e-11 * (1 + slope.magnitude)


@pytest.mark.parametrize("name", [*UNARY, *SEVERAL], ids=str)
def test_unbounded_boxes_are_enclosed_and_undefined_ones_stay_so(name):
    rule, exact = rule_of(name), (UNARY | SEVERAL)[name]
    sides = [(-np.inf, np.inf, -30), (0, np.inf, 0), (2, np.inf, 30), (-np.inf, -1, -1), (0, 0, 0)]
    for chosen in itertools.product(sides, repeat=len(rule.slopes)):
        values = rule.value(
            *(Interval(*np.array([[low], [high]], float)) for low, high, _ in chosen)
        )
        if is_claim(ends := at(values, 0)):
            assert ends[0] <= exact(*(mp.mpf(x) for *_, x in chosen)) <= ends[1]
    for place, other in itertools.product(range(len(rule.slopes)), (0.0, 1.0)):
        boxes = [Interval.of([np.nan if k == place else other]) for k in range(len(rule.slopes))]
        assert not is_claim(at(rule.value(*boxes), 0))


@pytest.mark.parametrize("name", LOGICAL)
def test_logic_is_exact_and_jumps_where_it_is_undecided(name):
    rule = RULES[name]
    for chosen in itertools.product([(0, 0), (0, 1), (1, 1)], repeat=len(rule.slopes)):
        values = rule.value(*(Interval(*np.array(ends, float)) for ends in chosen))
        outcomes = {LOGICAL[name](*point) for point in itertools.product(*chosen)}
        assert {values.low, values.high} == outcomes
        assert rule.slopes[0](values).high == (np.inf if len(outcomes) > 1 else 0)


@pytest.mark.parametrize(
    "name", "expm1 log1p sinh cosh arcsinh arctanh arctan cbrt sin cos".split()
)
def test_numpy_keeps_to_the_assumed_eight_units(name):
    rng = np.random.default_rng(1)
    x = rng.uniform(-1, 1, 400) * 10 ** rng.uniform(-3, 0 if name == "arctanh" else 2.5, 400)
    x = abs(x) if name in ("log1p", "cbrt") else x
    computed, exact = getattr(np, name)(x), getattr(mp, name.replace("arc", "a"))
    errors = [exact(point) - value for point, value in zip(x, computed, strict=True)]
    assert max(abs(np.array(errors, float) / np.spacing(computed))) < 8
