import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxelman as je

RNG = np.random.default_rng(0)
YES, FINE = jnp.array(True), je.Result(jnp.array(0))


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


@pytest.fixture
def design():
    inputs, outputs = RNG.normal(size=(6, 1)), RNG.normal(size=(6, 2))
    target = np.where(np.arange(6)[:, None] < 4, outputs + 0.5, np.nan)
    orbit = je.Orbit(outputs, outputs, jnp.array(0.0), YES, FINE, YES, 6)
    return je.Design(inputs, orbit, jnp.array(0.25), YES, jnp.array(-1.0), target, jnp.array(3))


@pytest.fixture
def recall():
    states, overlaps = RNG.normal(size=(9, 5)), np.outer(np.linspace(0, 1, 9), [0, 0.2, 1, 0, 0])
    patterns, ts = (np.ones(2), np.ones(3)), np.arange(9.0)
    return je.Recall(patterns, YES, jnp.array(2), YES, ts, states, overlaps, jnp.array(2.0), FINE)


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_design_shows_its_input_response_and_target(design, ax):
    assert je.plot.design(design, ax, channels=[1]) is ax
    response, target = ax.lines
    np.testing.assert_array_equal(response.get_ydata(), design.orbit.outputs[:, 1])
    np.testing.assert_array_equal(target.get_ydata(), design.target[:4, 1])
    np.testing.assert_array_equal(ax.figure.axes[1].lines[0].get_ydata(), design.inputs[:, 0])
    assert labels(ax) == ["output 1", "target"] and ax.get_title().endswith("loss 0.25")
    ax.figure.draw_without_rendering()
    assert ax.figure.axes[1].get_tightbbox().y0 >= 0


def test_a_design_without_a_target_or_a_stable_orbit(design):
    ax = Figure().add_axes((0.1, 0.1, 0.8, 0.8))
    je.plot.design(dataclasses.replace(design, target=None, stable=~YES), ax)
    assert labels(ax) == ["output 0", "output 1"] and "not a stable response" in ax.get_title()
    assert not ax.get_position().overlaps(ax.figure.axes[1].get_position())


def test_a_recall_names_its_nearest_patterns(recall, ax):
    assert je.plot.recall(recall, ax) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), recall.overlaps[:, 2])
    assert labels(ax)[:3] == ["cue held", "pattern 2", "pattern 1"] and labels(ax)[-1] == "others"
    assert ax.get_title() == "Recall: settled on pattern 2"


def test_a_recall_with_no_known_patterns_shows_its_states(recall, ax):
    je.plot.recall(dataclasses.replace(recall, overlaps=np.zeros((9, 0))), ax)
    np.testing.assert_array_equal(ax.collections[0].get_array(), recall.states.T)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["field 0", "field 1"]


def test_bad_arguments_are_named(design, recall, ax):
    with pytest.raises(ValueError, match="design is a batch"):
        je.plot.design(dataclasses.replace(design, loss=jnp.zeros(2)), ax)
    with pytest.raises(ValueError, match="of is 'energy'"):
        je.plot.recall(recall, ax, of="energy")
    with pytest.raises(TypeError, match="a Recall was expected"):
        je.plot.recall(design, ax)
