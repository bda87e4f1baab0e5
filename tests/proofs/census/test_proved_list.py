import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.proofs.examples import henon, neuron, opaque

# The roots of x = tanh(2 x + 0.1), from mpmath.
ROOTS = [-0.9459635824245081, 0.9662537093932696, -0.10033878149041746]


def holds(orbits):
    rows = zip(orbits, orbits.low, orbits.high, strict=True)
    return all(np.all((low <= orbit.states) & (orbit.states <= high)) for orbit, low, high in rows)


def test_a_complete_list_keeps_the_searchs_shares(float32):
    orbits, searched = (je.find_orbits(neuron(2.0), [[0.1]], prove=p) for p in (True, False))
    assert orbits.complete and orbits.proved.all() and not orbits.reason and holds(orbits)
    assert not searched.complete and not searched.proved.any() and "proved to be all" in str(orbits)
    for name in ("stable", "periods", "exponents", "shares"):
        assert np.allclose(getattr(orbits, name), getattr(searched, name), atol=1e-5)
    assert np.all((np.ravel(orbits.low) <= ROOTS) & (ROOTS <= np.ravel(orbits.high)))
    assert [bool(orbit.settled) for orbit in orbits] == [True, True, False]
    assert np.allclose([orbit.outputs for orbit in orbits], [orbit.outputs for orbit in searched])


def test_runs_that_leave_a_region_end_elsewhere(float32):
    orbits = je.find_orbits(neuron(2.0), [[0.1]], prove=True, region=(-0.5, 1))
    assert orbits.complete and orbits.stable.tolist() == [True, False]
    assert orbits.shares.sum() + orbits.elsewhere["periodic"] == pytest.approx(1)


def test_at_its_budget_the_search_adds_orbits_that_are_proved_one_by_one(float32):
    orbits = je.find_orbits(neuron(2.0), [[0.1]], prove=True, max_boxes=1)
    assert not orbits.complete and "max_boxes" in str(orbits) and holds(orbits)
    assert np.all((np.ravel(orbits.low) <= ROOTS) & (ROOTS <= np.ravel(orbits.high)))
    assert orbits.proved.tolist() == [True] * 3


@pytest.mark.thorough
def test_a_degenerate_orbit_is_listed_but_not_proved(float32):
    orbits = je.find_orbits(neuron(1.0), [[0.0]], prove=True, max_boxes=2000)
    assert not orbits.complete and orbits.degenerate.tolist() == [True] and not orbits.proved.any()
    assert "not proved" in str(orbits)


def test_progress_is_shown(float32, capsys):
    je.find_orbits(neuron(2.0), [[0.1]], prove=True, progress=True)
    assert "find_orbits" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, words",
    [
        ({"region": (-1, 1)}, "prove=True"),
        ({"prove": True, "region": (1, -1)}, "low corner"),
        ({"prove": True, "region": (1, 2, 3)}, "low, high"),
        ({"prove": True, "region": (-np.ones((2, 1)), 1)}, "one box"),
        ({"prove": True, "max_boxes": 0}, "max_boxes"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        je.find_orbits(neuron(2.0), [[0.1]], **options)


@pytest.mark.thorough
def test_the_orbits_of_the_henon_map_close_and_have_their_least_period(float32):
    orbits = je.find_orbits(henon(), [[0.0]], [12, 13], prove=True, region=(-2, 2))
    assert orbits.complete and holds(orbits) and not orbits.stable.any()
    assert np.bincount(orbits.periods)[[1, 2, 3, 4, 6, 12, 13]].tolist() == [2, 1, 0, 1, 2, 19, 32]
    assert max(orbit.residual for orbit in orbits) < 1e-6


@pytest.mark.thorough
def test_a_step_that_cannot_be_enclosed_keeps_the_searchs_list(float32):
    orbits = je.find_orbits(neuron(2.0, activation=opaque(jnp.tanh)), [[0.1]], prove=True)
    assert len(orbits) == 3 and not orbits.proved.any() and "the primitive sort" in str(orbits)
