"""Each picture must hold the numbers that it claims to show."""

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.app.plot.style import COLOURS
from jaxelman.files.model_files import read_model

TS = np.linspace(0, 60, 601)  # as in `jaxelman analyze mam`, so that they share a compilation


@pytest.fixture
def ax():
    return Figure((12, 5), dpi=40).add_subplot()


@pytest.fixture(scope="module")
def mam():
    return read_model("mam").network


@pytest.fixture(scope="module")
def run(mam):
    return je.simulate(mam, np.random.default_rng(0).uniform(-3, 3, (60, 5)), TS)


@pytest.fixture(scope="module")
def example():
    model = read_model("elman-1b")
    orbit = je.periodic_orbit(model.network, model.inputs)
    return orbit, je.floquet(model.network, model.inputs, orbit)


def points(ax, label):
    (collection,) = (found for found in ax.collections if found.get_label() == label)
    return np.asarray(collection.get_offsets())


def test_an_orbit_closes_its_cycle(example, ax):
    orbit, _ = example
    assert je.plot.orbit(orbit, ax, of="states", channels=[2], periods=2) is ax
    (line,) = ax.lines
    assert_allclose(line.get_ydata(), np.asarray(orbit.states)[[0, 1, 2, 0, 1, 2, 0], 2])
    assert line.get_label() == "state 2" and ax.get_xlabel()


def test_multipliers_lie_in_the_unit_circle(example):
    matplotlib.use("agg")
    ax = je.plot.multipliers(example[1])
    assert_allclose(points(ax, "inside"), [[0.173563, 0], [0.141409, 0], [0.138434, 0]], atol=1e-6)
    assert ax.patches[0].radius == 1
    matplotlib.pyplot.close(ax.figure)


def test_runs_take_the_colour_of_their_equilibrium(mam, run, ax):
    found = je.equilibria(mam)
    je.plot.time_courses(run, ax, neurons=[3], equilibria=found)
    curves = ax.collections[0]
    assert_allclose(curves.get_segments()[7], np.c_[TS, run.ys[7, :, 3]])
    nearest = abs(run.ys[:, -1, None] - found.points[found.stable]).max(-1).argmin(-1)
    assert_allclose(curves.get_colors(), [to_rgba(COLOURS[index]) for index in nearest])


def test_a_phase_picture_leaves_out_the_start(mam, run, ax):
    found = je.equilibria(mam)
    je.plot.phase(run, ax, neurons=(4, 0), equilibria=found, start=5)
    assert_allclose(ax.collections[0].get_segments()[0], np.asarray(run.ys)[0, 50:][:, [4, 0]])
    assert_allclose(points(ax, "stable"), found.points[found.stable][:, [4, 0]])
    assert len(points(ax, "not stable")) == 5


def test_roots_are_parted_by_the_imaginary_axis(ax):
    slow = je.DelayedNetwork.from_weights([[-2.0]], 50.0, activation="identity")
    je.plot.roots(je.characteristic_roots(slow, [0.0], count=40), ax)
    assert (len(points(ax, "not decaying")), len(points(ax, "decaying"))) == (28, 12)


def test_envelopes_show_the_papers_boxes(mam, ax):
    je.plot.envelopes(je.certify(mam), ax, pair=0)
    first, _, last = (patch for patch in ax.patches if isinstance(patch, Rectangle))
    assert_allclose(first.get_bbox().extents, [-2.5979, 1.7763, -1.2886, 3.7669], atol=1e-4)
    assert_allclose(last.get_bbox().extents, [1.2886, -3.7669, 2.5979, -1.7763], atol=1e-4)


def test_each_corner_of_the_basins_belongs_to_its_equilibrium(mam, ax):
    je.plot.basins(mam, ax, resolution=4)
    corners = ax.collections[0].get_array()[[0, -1, 0, -1], [0, 0, -1, -1]]
    assert_allclose(corners, [to_rgba(shade)[:3] for shade in COLOURS[:4]])


def test_a_graph_has_an_arrow_for_each_link_that_misses_the_boxes(ax):
    pairs = ["input a", "input b", "a c", "b c", "c d", "input d"]
    links = [je.Link(*pair.split(), weight=[[1]]) for pair in pairs]
    links += [je.Link("d", source, 2, [[1]]) for source in "ad"]
    network = je.LayeredNetwork(1, dict.fromkeys("abcd", je.Layer(1)), links, "d")
    je.plot.graph(network, ax).figure.draw_without_rendering()
    texts = [text.get_text().split("\n")[0] for text in ax.texts]
    assert sorted(texts) == ["", "a", "b", "c", "d (y)", "delay 2", "delay 2", "input"]
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts[:5]]
    assert len(ax.patches) == len(links) - 1  # the self-link is the annotation with no text
    for arrow in ax.patches:
        _, (curve, _), *_ = arrow.get_path().iter_bezier()
        shaft = ax.transData.transform(curve(np.linspace(0, 1, 50)))
        assert not any(box.padded(-2).count_contains(shaft) for box in boxes)


def test_bad_arguments_are_named(example, mam, run, ax):
    orbit = example[0]
    for draw, message in [
        (lambda: je.plot.orbit(orbit, ax, channels=[3]), "from 0 to 2"),
        (lambda: je.plot.orbit(orbit, ax, of="x"), "of is 'x'"),
        (lambda: je.plot.orbit(orbit, ax.figure), "ax is a Figure"),
        (lambda: je.plot.phase(run, ax, neurons=(1, 1)), "two different"),
        (lambda: je.plot.envelopes(mam, ax), "no envelope curves"),
        (lambda: je.plot.graph(mam, ax), "network is a MAM"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            draw()


def test_every_orbit_of_a_search_is_drawn(ax):
    found = je.find_orbits(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.0]])
    je.plot.orbits(found, ax, of="states")
    drawn = sorted((*line.get_ydata(), line.get_linestyle()) for line in ax.lines)
    assert [line[2] for line in drawn] == ["-", "--", "-"]
    assert_allclose([line[1] for line in drawn], [-0.957504, 0, 0.957504], atol=1e-6)


def test_equilibria_are_drawn_in_the_chosen_plane(mam, ax):
    found = je.equilibria(mam)
    je.plot.equilibria(found, ax, neurons=(3, 1))
    assert_allclose(points(ax, "stable"), found.points[found.stable][:, [3, 1]])
    assert len(points(ax, "not stable")) == 5 and ax.get_xlabel() == "$x_{3}$"


def test_boxes_are_drawn_by_their_verdict(ax):
    network = je.DelayedNetwork.from_weights([[2.0]], 1.0)
    je.plot.boxes(je.certify_box(network, [[0.5], [-1]], [[3], [1]]), ax)
    spans = [each.get_paths()[0].get_extents().intervalx.tolist() for each in ax.collections[:2]]
    assert spans == [[0.5, 3], [-1, 1]] and ax.collections[1].get_label() == "not proved"
    assert_allclose(points(ax, "equilibrium"), [[1.915008, 0]], atol=1e-6)


@pytest.mark.parametrize("name", "boxes equilibria orbit orbits phase roots time_courses".split())
def test_another_kind_of_result_is_refused_by_name(name):
    with pytest.raises(TypeError, match=r"is a list, but an? \w+ was expected"):
        getattr(je.plot, name)([])
