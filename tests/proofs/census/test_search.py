import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from jaxelman.intervals.arithmetic import Interval, quietly
from jaxelman.proofs.census.search import take_census
from jaxelman.proofs.orbits.traced_steps import enclose_step
from tests.proofs.examples import gated, henon, neuron, random_program

REST = np.zeros((1, 1))


@quietly()
def census(network, inputs=REST, multiples=(1,), region=None, **options):
    step = enclose_step(network, 1, jax.dtypes.canonicalize_dtype(float))
    box = region and Interval(*(np.full(step.size, float(end)) for end in region))
    return take_census(network, step, np.asarray(inputs), multiples, box, **options)


def scalar(function):
    return je.from_step(lambda s, u: (function(s) + u, s), [0.0])


def counts(found):
    return np.bincount([len(box) for box in found.enclosures])[1:].tolist()


def newton(step, inputs, cycles):
    """Newton's method on whole cycles, with difference quotients. Returns those that close."""

    def residuals(cycles):
        following = np.stack([step(cycles[:, k], u) for k, u in enumerate(inputs)], 1)
        return (following - np.roll(cycles, -1, 1)).reshape(len(cycles), -1)

    nudges = 1e-7 * np.eye(cycles[0].size).reshape(-1, *cycles.shape[1:])
    for _ in range(25):
        here = residuals(cycles)
        jacobians = np.stack([(residuals(cycles + nudge) - here) / 1e-7 for nudge in nudges], -1)
        moves = np.linalg.solve(jacobians + 1e-11 * np.eye(len(nudges)), here[..., None])
        cycles = np.clip(cycles - moves.reshape(cycles.shape), -9, 9)
    return cycles[abs(residuals(cycles)).max(1) < 1e-12]


def check_against_newton(found, step, inputs, rng):
    """Each enclosure holds its own orbit, and a complete list misses none in its region."""
    size = len(found.region)
    for box in found.enclosures:
        (cycle,) = newton(step, inputs, box.centre[None])
        assert Interval.of(cycle).within(box.widened(1e-11)).all()
    starts = rng.uniform(found.region.low, found.region.high, (300, len(inputs), size))
    cycles = Interval.of(newton(step, inputs, starts))
    cycles = cycles[cycles.within(found.region).all((1, 2))]
    holders = sum(cycles.within(box.widened(1e-9)).all((1, 2)) for box in found.enclosures)
    assert np.all(holders <= 1) and (found.reasons or not len(cycles) or np.all(holders == 1))


def test_the_henon_map_to_period_13(precision):
    found = census(henon(), multiples=range(1, 14), region=(-2, 2))
    assert not found.reasons and counts(found) == [2, 1, 0, 1, 0, 2, 4, 7, 6, 10, 14, 19, 32]


@pytest.mark.parametrize(
    "function", [lambda x: 4.2 * x * (1 - x), lambda x: jnp.where(x < 0.5, 3 * x, 3 - 3 * x)]
)
def test_a_full_shift_has_an_orbit_for_each_necklace(function):
    found = census(scalar(function), multiples=[4, 5, 6], region=(-1, 2))
    assert not found.reasons and counts(found) == [2, 1, 2, 3, 6, 9]


def test_five_bistable_units_have_243_orbits(precision):
    found = census(je.Elman.from_weights(2 * np.eye(5), np.ones((5, 1))), [[0.1], [0], [-0.1]])
    signs = {tuple(box.centre[0].round()) for box in found.enclosures}
    assert not found.reasons and len(found.enclosures) == len(signs) == 243


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 90), marks=pytest.mark.thorough)]
)
def test_newtons_method_cannot_refute_the_list_of_a_random_program(seeds):
    complete = 0
    for seed in seeds:
        (network, step), rng = random_program(seed), np.random.default_rng(seed)
        inputs = rng.normal(size=(1 + seed % 2, 1))
        found = census(network, inputs, region=(-3, 3), max_boxes=3000)
        check_against_newton(found, step, inputs, rng)
        complete += not found.reasons
    assert complete > len(seeds) / 2


@pytest.mark.parametrize("seed, alpha", [(0, 0.0), (2, 0.0), (9, 0.3)])
def test_random_networks_of_three_neurons(seed, alpha):
    rng = np.random.default_rng(seed)
    A, B, inputs = np.sqrt(3) * rng.normal(size=(3, 3)), rng.normal(size=3), rng.normal(size=(8, 1))
    found = census(je.Elman.from_weights(A, B[:, None], alpha=alpha), inputs)
    assert not found.reasons and len(found.enclosures) % 2 == 1
    check_against_newton(found, lambda s, u: alpha * s + np.tanh(s @ A.T + B * u), inputs, rng)


@pytest.mark.parametrize(
    "network, count",
    [
        (neuron(0.3, alpha=0.9), 3),
        (neuron(3.0, activation="saturating"), 3),
        (neuron(0.5, activation="relu", hidden_bias=100.0), 1),
        (scalar(lambda x: 0.5 * x + 2 * jnp.sin(x)), 3),
        (scalar(lambda x: 0.5 * jax.nn.elu(x) - 3), 1),
        (scalar(lambda x: -0.5 * x + 1e6), 1),
        (scalar(lambda x: jnp.ones(1)), 1),
        (je.from_torch({"weight_ih_l0": [[0]] * 3, "weight_hh_l0": [[0], [0], [3.0]]}), 3),
        (gated("LSTM", 1, 0, 0.3), 1),
    ],
)
def test_a_region_that_holds_every_orbit_is_found(network, count):
    found = census(network)
    assert not found.reasons and len(found.enclosures) == count


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**2,
        lambda x: jax.nn.relu(2 * x - 1e6),
        lambda x: x + 0.1 * jnp.sin(x),
        lambda x: jnp.where(x > 0, 0.5 * x, 2 * x - 1e3 * jnp.tanh(x)),
    ],
)
def test_no_region_is_claimed_where_orbits_may_lie_far_out(function):
    assert "give a region" in census(scalar(function)).reason


def test_boxes_on_which_the_step_has_no_bound_are_still_cut_well():
    def ikeda(s, u, xp=np):
        x, y = s[..., 0], s[..., 1]
        turn = 0.4 - 6 / (1 + x * (x + 1) - x + y * y)  # its divisor seems to reach 0 on wide boxes
        cos, sin = 0.9 * xp.cos(turn), 0.9 * xp.sin(turn)
        return xp.stack([1 + x * cos - y * sin, x * sin + y * cos], -1)

    found = census(je.from_step(lambda s, u: (ikeda(s, u, jnp), s), [0, 0]), region=(-6, 6))
    assert not found.reasons and len(found.enclosures) == 3
    check_against_newton(found, ikeda, REST, np.random.default_rng(0))


def test_a_region_keeps_the_orbits_that_stay_in_it():
    assert counts(census(neuron(2.0), region=(0.5, 2))) == [1]
    assert counts(census(neuron(-2.0), multiples=[2], region=(-0.5, 2))) == [1]
    empty = census(neuron(2.0), region=(3, 4))
    assert not empty.enclosures and not empty.reasons


def test_a_linear_loop_at_resonance_is_searched_in_its_states():
    found = census(scalar(lambda x: x + 0.1 * jnp.sin(x)), region=(-7, 7))
    turns = sorted(box.centre.item() / np.pi for box in found.enclosures)
    assert not found.reasons and np.allclose(turns, [-2, -1, 0, 1, 2])


@pytest.mark.parametrize(
    "function, multiple",
    [
        (jnp.tanh, 1),
        (lambda x: -jnp.tanh(x), 2),
        (lambda x: 0.9 * x + 0.1 * x, 1),
        (lambda x: x - jnp.sign(x), 1),
        (jnp.sqrt, 1),
    ],
)
def test_a_degenerate_orbit_or_a_jump_leaves_the_list_incomplete(function, multiple, precision):
    network = scalar(function)
    assert multiple in census(network, multiples=[multiple], region=(-1, 2), max_boxes=3000).reasons


def test_the_budget_and_the_size_are_limited():
    found = census(henon(), multiples=[1, 12], region=(-2, 2), max_boxes=100)
    assert "raise max_boxes" in found.reason and 1 not in found.reasons and counts(found)[0] == 2
    assert "over 1,024" in census(neuron(0.5), np.zeros((2000, 1))).reason
