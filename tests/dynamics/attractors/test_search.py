import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column, float64_is_thorough, neuron


def test_shifts_are_merged_and_periods_are_least():
    u = column(0.1, 0, -0.1)
    orbits = je.find_orbits(neuron(-2), u, multiples=(1, 2), key=jax.random.key(1))
    assert [orbit.period for orbit in orbits] == list(orbits.periods) == [6, 3]
    assert list(orbits.stable) == [True, False] and list(orbits.shares) == [1, 0]
    assert_allclose([o.states[0, 0] for o in orbits], [-0.964815572, 0.033304453], atol=1e-9)
    assert_allclose(np.exp(orbits.exponents * [6, 3]), [2.149e-5, 7.94676], rtol=3e-4)
    assert_allclose(orbits[0].outputs, np.roll(orbits[0].states, -1, 0), atol=1e-12)
    assert "2 orbits found, 1 of them stable; there may be more" in repr(orbits)
    # A multiple finds the orbits of its divisors too.
    assert list(je.find_orbits(neuron(-2), u, multiples=2).periods) == [6, 3]


def test_orbits_that_differ_by_part_of_a_period_stay_apart():
    orbits = je.find_orbits(neuron(-2), column(0.1, -0.1))
    assert list(orbits.periods) == [2, 2, 2] and list(orbits.stable) == [True, True, False]
    # The unstable orbit parts the basins, and the starts are uniform in about [-1.45, 1.45].
    assert_allclose(orbits.shares[0], 0.5 + orbits[2].states[0, 0] / 2.9, atol=0.05)
    assert orbits.shares.sum() == 1


def test_three_bistable_neurons_have_27_orbits():
    network = je.Elman.from_weights(2 * np.eye(3), np.ones((3, 1)))
    orbits = je.find_orbits(network, column(0.1, 0, -0.1))
    kinds = [tuple(np.round(orbit.states[0]).tolist()) for orbit in orbits]
    assert sorted(kinds) == list(itertools.product((-1, 0, 1), repeat=3))
    assert [0 not in kind for kind in kinds] == list(orbits.stable)
    assert_allclose(orbits.shares[:8], 1 / 8, atol=0.05)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"network": neuron([1, 2])}, "one network was expected"),
        ({"multiples": (0,)}, "multiples is 0"),
        ({"multiples": ()}, "multiples is empty"),
        ({"starts": 10**6}, "over the limits"),
        ({"radius": -1}, "radius is -1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        je.find_orbits(**{"network": neuron(2), "inputs": column(0), **arguments})


@pytest.mark.thorough
def test_a_degenerate_orbit_is_listed_once(precision):
    orbits = je.find_orbits(neuron(1), column(0))
    assert len(orbits) == 1 and orbits.degenerate[0] and not orbits.continuum[0]
    assert abs(orbits[0].states).max() < 1e-2 and "degenerate" in repr(orbits)


@float64_is_thorough
def test_a_line_and_a_ring_of_fixed_points_are_named(precision):
    def line_or_ring(state, u):
        line = jnp.array([[0.75, 0.25], [0.25, 0.75]]) @ state
        return jnp.where(u[0] > 0, state * (1.5 - 0.5 * jnp.tanh(state @ state) / 0.5), line), state

    network = je.from_step(line_or_ring, np.zeros(2))
    line, ring = (je.find_orbits(network, column(kind)) for kind in (0, 1))
    assert list(line.continuum) == [True] and "continuum" in repr(line)
    assert sorted(ring.continuum) == [False, True]  # with the origin
    assert_allclose(np.tanh(np.square(ring[ring.continuum.argmax()].states).sum()), 0.5, 1e-4)


@pytest.mark.thorough
def test_it_is_said_if_no_run_settles(precision):
    turn = 1.2 * np.array([[np.cos(1), -np.sin(1)], [np.sin(1), np.cos(1)]])
    network = je.Elman.from_weights(turn, np.ones((2, 1)))
    orbits = je.find_orbits(network, column(0.01), starts=32)
    assert orbits.elsewhere == {"quasiperiodic": 1} and "No run settles" in repr(orbits)
    assert "no run was seen to settle" in repr(je.periodic_orbit(network, column(0.01)))


@pytest.mark.thorough
def test_given_starts_set_the_shares_and_floquet_takes_the_list():
    u = column(0.1, 0, -0.1)
    orbits = je.find_orbits(neuron(2), u, starts=[[[0.7], [2.0]], [[1.5], [-1.0]]])
    assert list(orbits.shares[:2]) == [0.25, 0.75]
    slopes = [2 * (1 - np.square(orbit.states)) for orbit in orbits]
    multipliers = np.prod(slopes, axis=1)
    assert_allclose(je.floquet(neuron(2), u, orbits).multipliers, multipliers, rtol=1e-9)
    assert_allclose(je.leading_exponent(neuron(2), u, orbits), np.log(multipliers[:, 0]) / 3)
    assert je.floquet(neuron(2), u, orbits[:0]).exponents.shape == (0, 1)
