import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxelman.intervals.arithmetic import Interval, quietly
from jaxelman.intervals.jaxprs.curves import Curve
from jaxelman.intervals.jaxprs.enclosure import FunctionEnclosure
from jaxelman.intervals.jaxprs.tails import beyond

nn, INF = jax.nn, np.inf


@pytest.fixture(autouse=True)
def quiet():
    with quietly():
        yield


def curve(function):
    return Curve.of(FunctionEnclosure.of(function, jax.ShapeDtypeStruct((2,), float)))


# The least and greatest slopes, from the zeros of the second derivatives.
@pytest.mark.parametrize(
    "function, least, greatest",
    [
        (jnp.sin, -1, 1),
        (nn.softplus, 0, 1),
        (nn.elu, 0, 1),
        (nn.leaky_relu, 0.01, 1),
        (nn.soft_sign, 0, 1),
        (lambda x: x + jnp.sqrt(x * x + 4), 0, 2),
        (nn.silu, -0.09983, 1.09983),
        (nn.mish, -0.11252, 1.08849),
        (nn.hard_swish, -0.5, 1.5),
        (lambda x: nn.gelu(x, approximate=False), -0.12890, 1.12890),
        (nn.gelu, -0.12899, 1.12899),
        (lambda x: jnp.exp(-(x**2)), -0.85776, 0.85776),
        (lambda x: (1 - nn.sigmoid(x)) * 0.5 + nn.sigmoid(x) * x, None, None),
    ],
)
def test_slopes_on_the_whole_line_are_enclosed_closely(function, least, greatest):
    if least is None:
        x = np.linspace(-20, 20, 20001)
        slopes = np.diff(function(x)) / np.diff(x)
        least, greatest = slopes.min(), slopes.max()
    low, high = curve(function).slope_range(np.array(-INF), np.array(INF))
    assert least - 0.01 < low <= least and greatest <= high < greatest + 0.01


@pytest.mark.parametrize(
    "function",
    [
        jnp.square,
        jnp.exp,
        jnp.sqrt,
        jnp.sign,
        lambda x: x * jnp.sin(x),
        lambda x: jnp.where(x > 1e9, 0, x),
        lambda x: x * nn.relu(x - 1e9),
        lambda x: x * jnp.tanh(1e-30 * x) * x,
        lambda x: jnp.log(1e9 - x),
    ],
)
def test_an_unbounded_slope_gets_no_bound_however_far_out_it_lies(function):
    assert not Interval(*curve(function).slope_range(np.array(-INF), np.array(INF))).magnitude < INF


@pytest.mark.parametrize("far", [-100.0, 100.0])
@pytest.mark.parametrize(
    "function", [nn.silu, nn.mish, nn.soft_sign, lambda x: x**3 / (1 + x * x) - jnp.sqrt(abs(x))]
)
def test_a_tail_holds_the_values_and_slopes_beyond_it(function, far):
    x = far * np.geomspace(1, 1e9, 50)
    found = beyond(curve(function).function, far)
    for enclosure, samples in zip(found, jax.jvp(function, (x,), (np.ones(50),)), strict=True):
        assert Interval.of(samples).within(enclosure.widened(1e-12)).all()


def test_a_kink_has_both_slopes():
    assert np.allclose(curve(nn.leaky_relu).slope_range(np.zeros(1), np.zeros(1)), [[0.01], [1]])
