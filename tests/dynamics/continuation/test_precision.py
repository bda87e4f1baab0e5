"""Branches that float32 alone cannot resolve."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation import cases
from tests.dynamics.continuation.cases import kinds, map_at, neuron_fold, scalar_map, values

pytestmark = pytest.mark.usefixtures("float32")
FORMS = {"period_doubling": cases.FLIP_BUBBLE, "branch_point": cases.PITCHFORK_BUBBLE}


def check_bubble(kind, excess, unit, offset):
    at = map_at(FORMS[kind], excess, unit, offset)
    rest, born = je.bifurcation_diagram(scalar_map, {"p": (-0.7, 0.9)}, at, start=[offset], depth=2)
    assert kinds(rest) == [kind] * 2 and kinds(born) == [kind] and born.success
    ends = abs(np.array(values(rest, "p") + values(born, "p")))
    np.testing.assert_allclose(ends, np.sqrt(excess), atol=2e-4)
    middle = born.where(p=0).states
    assert middle.dtype == born.parameters["p"].dtype == np.float32
    np.testing.assert_allclose(abs(middle - offset), unit * np.sqrt(excess), 1e-3)


@pytest.mark.parametrize("excess", [0.03, 1e-4])
def test_a_doubled_branch_ends_where_it_returns_to_its_parent(excess):
    check_bubble("period_doubling", excess, 1.0, 5.0)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("excess", [0.25, 0.01, 1e-3, 1e-4])
@pytest.mark.parametrize("unit, offset", [(1.0, 0.0), (1.0, 1.0), (1e-3, 0.0), (100.0, 30.0)])
def test_bubbles_of_any_size_and_place(kind, excess, unit, offset):
    check_bubble(kind, excess, unit, offset)


@pytest.mark.thorough
def test_a_slow_neuron_has_the_folds_of_a_fast_one():
    def build(drive, leak, gain=1.5):
        def step(state, u):
            return state + leak * (jnp.tanh(gain * state + drive) - state), state

        return je.from_step(step, [0.0]), [[0.0]]

    branches = je.continuation(build, {"drive": (-1, 1)}, {"leak": [0.5, 1e-4, 1e-7]}, guess=[-1.0])
    for branch in branches:
        expected = neuron_fold(1.5) * np.array([1, -1])
        np.testing.assert_allclose(values(branch, "drive"), expected, 1e-5)
        assert branch.success and len(branch.where(drive=0.1)) == 3
    fold = branches[1].bifurcations[0]
    curve = je.continuation(build, {"drive": (-1, 1), "gain": (0.5, 2)}, start=fold)
    assert curve.success and kinds(curve) == ["cusp"] and np.isclose(values(curve, "gain")[0], 1)


@pytest.mark.thorough
@pytest.mark.skipif("JAXELMAN_DATA" not in os.environ, reason="needs the trained networks")
def test_the_memories_of_a_trained_gru_end_at_folds():
    """Its multipliers come within 1e-8 of 1. The folds are those of the same call in float64."""
    path = Path(os.environ["JAXELMAN_DATA"], "flip_flop_gru64.npz")
    network = je.from_torch(dict(np.load(path)), readout="fc")
    found = je.fixed_points(network, np.zeros(3))

    def build(u):
        return network, u * jnp.eye(1, 3)

    guesses = found.points[:3]  # stable ones
    branches = je.continuation(build, {"u": (-1, 1)}, {"u": 0.0}, guess=guesses)
    assert branches.success.all() and all(set(kinds(branch)) == {"fold"} for branch in branches)
    folds = np.concatenate([values(branch, "u") for branch in branches])
    for expected in 0.121601, -0.127129, 0.147121, -0.159551:
        assert abs(folds - expected).min() < 2e-6
    from_rest = je.continuation(build, {"u": (-1, 1)})
    assert from_rest.success and set(kinds(from_rest)) == {"fold"}
