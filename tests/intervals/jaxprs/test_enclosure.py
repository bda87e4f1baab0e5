"""Whole functions, against JAX's own values and against difference quotients."""

from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxelman.intervals.arithmetic import Interval, quietly
from jaxelman.intervals.jaxprs.enclosure import FunctionEnclosure
from jaxelman.intervals.jaxprs.listing import NoEnclosure

W = np.random.default_rng(0).normal(size=(4, 4))
nn = jax.nn


@pytest.fixture(autouse=True)
def quiet():
    with quietly():
        yield


def joined(function):
    return lambda x: jnp.concatenate([jnp.ravel(y) * 1.0 for y in jax.tree.leaves(function(x))])


def enclose(function, size=4):
    return FunctionEnclosure.of(joined(function), jax.ShapeDtypeStruct((size,), float))


def slopes_on(function, low, high):
    box = Interval(np.array([[low]], float), np.array([[high]], float))
    return enclose(function, 1).slopes(box)[1][0, 0, 0]


FAMILIES = {
    "activations": lambda x: [
        f(x)
        for f in (nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.celu, nn.softplus, nn.silu)
        + (nn.gelu, lambda x: nn.gelu(x, False), nn.mish, nn.soft_sign, nn.hard_tanh, nn.hard_swish)
        + (nn.log_sigmoid, nn.squareplus, nn.softmax, nn.log_softmax, nn.logsumexp, nn.glu)
    ],
    "arithmetic": lambda x: [
        *(
            x**2.0,
            x**0,
            abs(x) ** 1.5,
            2**x,
            (1 + x * x) ** x,
            x % 0.7,
            jnp.round(x),
            x[0] / (3 + x),
        ),
        *(jnp.log2(1 + x * x), jnp.clip(x, -0.5, jnp.inf), lax.clamp(-1.0, x, W[0] ** 2)),
        *(jnp.where((x > 0) & ~(x >= 1) | (x == 5), x, 2), x * (x <= 0.3), jnp.maximum(x, x[::-1])),
    ],
    "gates": lambda x: [
        *(
            x + x[::-1] * (W[0] - x),
            (x * x - x[0]) * nn.sigmoid(x) + x[0],
            1 - x,
            x * (W[1] - x) + W[1],
        ),
        *(x[1] * jnp.sin(x) + (1 - x[1]) * x, (1 - x[1]) * x + x[2] * x),
    ],
    "products": lambda x: [
        *(W @ x, x @ W[:, :3], x @ x, jnp.outer(x, x[:3]), (W * x) @ (W[:, :2] + x[:, None])),
        jnp.einsum("bij,jbk->kbi", W.reshape(2, 4, 2), jnp.outer(x, x[:3]).reshape(2, 2, 3)),
        jnp.einsum("jbk,bij->kbi", jnp.outer(x, x[:3]).reshape(2, 2, 3), W.reshape(2, 4, 2)),
        *(x[:0] @ W[:0], jnp.ones((2, 4)) @ x, jnp.eye(4) @ jnp.full(4, x[1])),
    ],
    "moves": lambda x: [
        *(jnp.roll(x, 1), x[np.array([3, 0, 0, 9])], jnp.pad(x, 1, constant_values=2), (W * x).T),
        *(jnp.tile(x, 2), jnp.unstack(jnp.stack([x, W[0]], 1)), jnp.split(x, [1]), jnp.diag(x)),
        *(
            x.at[1].set(x[0]),
            x.at[np.array([0, 2, 0, 7])].add(x),
            x.at[1:3].mul(x[0]),
            x.at[0].max(0),
        ),
        x.at[np.array([1, 8])].get(mode="fill", fill_value=3),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, [9], [2]), [1]),
    ],
    "reductions": lambda x: [
        *(
            (W * x).sum(1),
            (W * x)[:3].prod(0),
            (W * x)[:, :3].max(1),
            x.min(),
            x.var(),
            x[:0].sum(),
        ),
        *(jnp.cumsum(W * x, 1), lax.cumprod(x[:3], reverse=True), lax.cummax(x), jnp.any(x > 1)),
        *(jnp.linalg.norm(x), nn.standardize(x), eqx.nn.LayerNorm(4)(x), eqx.nn.RMSNorm(4)(x)),
    ],
    "control": lambda x: [
        lax.fori_loop(0, 3, lambda i, y: jnp.sin(y + y[i]), x),
        lax.scan(lambda y, w: (jnp.tanh(y * w + x), y[0]), x, W[:3], reverse=True),
        lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x))[1],
        lax.cond(x[0] > 0, lambda: x, lambda: x * x),
        lax.switch(5, [lambda: x, lambda: -x]),
        jax.jit(jax.checkpoint(jnp.cos))(x),
    ],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_slopes_hold_on_boxes_and_ellipsoids(family):
    rng, function = np.random.default_rng(0), FAMILIES[family]
    enclosure, run = enclose(function), jax.jit(jax.vmap(joined(function)))
    centres, radii = rng.normal(size=(200, 4)), 10 ** rng.uniform(-6, 0, (200, 1))
    values, slopes = enclosure.slopes(Interval.around(centres, radii))
    x, y = centres + radii * rng.uniform(-1, 1, (2, 200, 4))
    at_x, at_y = np.asarray(run(x)), np.asarray(run(y))
    assert not values.apart_from(Interval.around(at_x, 1e-12)).any()
    predicted = (slopes @ (x - y)[..., None])[..., 0]
    assert not predicted.apart_from(Interval.around(at_x - at_y, 1e-12)).any()
    # On small boxes they are sharp, and so they are JAX's values and slopes.
    is_small = radii[:, 0] < 1e-5
    assert values.radius[is_small].max() < 0.01 and slopes.radius[is_small].max() < 0.1
    assert np.allclose(enclosure.jacobians(x[is_small]), slopes.centre[is_small], atol=0.1)

    axes, radii = rng.normal(size=(4, 4)) / 2, np.geomspace(1e-4, 1, 200)
    for centre in centres[:3]:
        matrix, strays = enclosure.slopes_on_ellipsoids(centre, axes, radii)
        d, e = rng.normal(size=(2, 200, 4))
        d, e = (v * (radii / np.linalg.norm(v, axis=1))[:, None] for v in (d, e))
        change = run(centre + d @ axes.T) - run(centre + e @ axes.T) - (d - e) @ matrix.T
        assert not np.any(abs(change) > strays.T * np.linalg.norm(d - e, axis=1)[:, None] + 1e-12)
        assert strays[:, 0].max() < 0.1


def test_products_and_sums_enclose_the_exact_result():
    rng, exact = np.random.default_rng(0), np.frompyfunc(Fraction, 1, 1)
    x = rng.normal(size=(100, 4)) * 10.0 ** rng.uniform(-100, 100, (100, 1))
    x[:, 3] = -x[:, :3].sum(1)
    values, slopes = enclose(lambda x: (W @ x, x.sum(), x @ x)).slopes(Interval.of(x))
    truth = np.c_[exact(x) @ exact(W.T), exact(x).sum(1), (exact(x) ** 2).sum(1)]
    assert np.all((exact(values.low) <= truth) & (truth <= exact(values.high)))
    assert Interval.of(W).within(slopes[:, :4]).all()
    assert Interval.of(2 * x).within(slopes[:, 5]).all()


def test_unbounded_entries_spoil_only_what_reads_them():
    box = Interval(np.array([[0.0, -np.inf]]), np.array([[1.0, np.inf]]))
    matrix = np.array([[2.0, 0], [1, 1]])
    values = enclose(lambda x: (matrix @ x, jnp.tanh(matrix @ x)[1], nn.hard_tanh(x[1])), 2).values(
        box
    )
    assert np.allclose(values.high, [2, np.inf, 1, 1]) and np.allclose(
        values.low, [0, -np.inf, -1, -1]
    )


def test_overridden_derivatives_are_not_believed():
    flat = jax.custom_jvp(lambda x: 3 * x)
    flat.defjvp(lambda primals, tangents: (3 * primals[0], 0 * tangents[0]))
    backwards = jax.custom_vjp(lambda x: 3 * x)
    backwards.defvjp(lambda x: (3 * x, None), lambda _, cotangent: (-cotangent,))
    for function in (flat, backwards, lambda x: x + lax.stop_gradient(2 * x)):
        slopes = slopes_on(function, -1, 1)
        assert 2.999 < slopes.low <= 3 <= slopes.high < 3.001


@pytest.mark.parametrize(
    "function, least, greatest",
    [
        (nn.relu, 0, 1),
        (jnp.abs, -1, 1),
        (nn.leaky_relu, 0.01, 1),
        (nn.elu, -0.2, 1),  # midpoints and radii overstate a product of two ranges
        (lambda x: nn.hard_tanh(x + 1), 0, 1),
        (lambda x: jnp.where(x + 1 < 1, 3 * (x + 1) - 2, x + 1), 1, 3),
        (lambda x: lax.cond(x[0] > 0, lambda: jnp.tanh(x[0]), lambda: 2 * x[0]), 0.78, 2),
    ],
)
def test_a_kink_has_the_slopes_of_both_sides(function, least, greatest):
    slopes = slopes_on(function, -0.5, 0.5)
    assert np.allclose([slopes.low, slopes.high], [least, greatest], atol=0.01)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sign,
        jnp.floor,
        lambda x: x % 1,
        lambda x: 0.5 * x + (x > 0),
        lambda x: jnp.where(x > 0, x + 1e-9, x),
        lambda x: jnp.where(x == 0, 1, x),
        lambda x: jnp.where(x > 0, 1.0, 0.0),
        lambda x: jnp.where(2 * x > 0.1, x, 0),
        lambda x: nn.leaky_relu(jnp.sign(x)),
        lambda x: x + lax.stop_gradient(jnp.ceil(x) - x),
        lambda x: lax.cond(x[0] > 0, lambda: x + 1, lambda: x),
    ],
)
def test_a_jump_has_no_bound_on_its_slope(function):
    for low, high in ((-0.25, 0.25), (0, 0.25), (-0.25, 0)):
        ends = np.ravel(
            [function(np.array([x])) for x in (low, -1e-12, 0.0, 1e-12, high) if low <= x <= high]
        )
        slopes, is_whole = slopes_on(function, low, high), low < 0 < high
        assert not (slopes.magnitude < np.inf and (is_whole or np.ptp(ends) > 0.5))
    assert slopes_on(function, 0.2, 0.3).magnitude < 1.001


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.tanh(jnp.log(x)),
        lambda x: 0 * jnp.sqrt(x),
        lambda x: jnp.tanh(1 / x),
        lambda x: jnp.where(jnp.log(x) < 5, 0.0, 0.0),
        lambda x: jnp.where(x > 0, x, 0 / x),
        lambda x: jnp.maximum(jnp.sqrt(x), 9),
        lambda x: jnp.tanh(jnp.inf * x),
        lambda x: x + jnp.nan,
        lambda x: jnp.log(-jnp.ones(1)),
        lambda x: jnp.take(x, np.array([3])),
    ],
)
def test_what_may_be_undefined_supports_no_claim(function):
    values, slopes = enclose(function, 1).slopes(Interval(-np.ones((1, 1)), np.ones((1, 1))))
    assert np.isnan([values.low, values.high]).all() and not slopes.magnitude < np.inf


def test_a_case_that_is_not_taken_may_be_undefined():
    slopes = slopes_on(lambda x: jnp.where(x > 0, jnp.log(x), 2 * x), -2, -1)
    assert np.allclose([slopes.low, slopes.high], 2)


@pytest.mark.parametrize(
    "function, name",
    [
        (jnp.sort, "sort"),
        (lambda x: jax.scipy.special.gammaln(x), "lgamma"),
        (lambda x: x[jnp.argmax(x)], "argmax"),
        (lambda x: x[jnp.where(x[0] > 0, 1, 2)], "whole numbers that vary"),
        (lambda x: x.astype(jnp.bfloat16), "convert_element_type"),
        (lambda x: x.astype(int), "convert_element_type"),
        (lambda x: (x * 1j).real, "real"),
        (lambda x: x.at[np.array([0, 0])].set(x[:2]), "scatter"),
        (lambda x: lax.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x), "while"),
        (lambda x: x.at[0].apply(jnp.tanh), "apply"),
        (
            lambda x: jax.vmap(lambda n, x: lax.fori_loop(0, n, jnp.add, x))(np.arange(4), x),
            "while",
        ),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: x + jax.random.normal(jax.random.key(0), (4,)), "random"),
        (lambda x: lax.scan(lambda c, _: (c[::-1], None), (x, -x), length=10**6)[0][0], "20,000"),
    ],
)
def test_anything_else_is_refused_by_name(function, name):
    with pytest.raises(NoEnclosure, match=name):
        enclose(function)


def test_what_does_not_reach_the_result_is_ignored():
    assert slopes_on(lambda x: jax.jit(lambda x: (2 * x, jnp.sort(x)))(x)[0], 0, 1).high < 2.001


def test_floats_stand_for_all_that_round_to_them():
    enclosure = enclose(lambda x: 0.5 * x + W[0, 0] * jnp.zeros(1), 1).with_rounding(1e-7)
    values, slopes = enclosure.slopes(Interval.of([[1.0]]))
    for found in (values, slopes):
        assert 0.4999998 < found.low <= 0.49999995 and 0.50000005 <= found.high < 0.5000002
