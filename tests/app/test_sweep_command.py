import matplotlib.image
import numpy as np
import pytest

import jaxelman as je

NEURON = "A = [[-1]]\nB = [[1]]\ninputs = [[0.001]]\n"


@pytest.fixture
def neuron(tmp_path):
    (path := tmp_path / "neuron.toml").write_text(NEURON)
    return path


def test_a_regime_map_shows_the_flip_at_gain_1(command, neuron, tmp_path):
    vary = "--vary", "gain=0.25:1.75:4", "--vary", "amplitude=1,-1/2"
    outcome = command("sweep", neuron, *vary, "--out", tmp_path / "s", "--plot", tmp_path / "m.png")
    assert outcome.status == 0 and "8 networks: 4 gain × 2 amplitude" in outcome.out
    assert "subharmonic 4 50.0%".split() in [line.split() for line in outcome.out.splitlines()]
    table = je.open_sweep(tmp_path / "s")
    assert list(table.period.sel(amplitude=-0.5).values) == [1, 1, 2, 2]
    assert matplotlib.image.imread(tmp_path / "m.png").std() > 0.1
    ax = je.plot.regimes(table, matplotlib.figure.Figure().add_subplot())
    np.testing.assert_array_equal(ax.collections[0].get_array(), [[0, 0, 1, 1]] * 2)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("gain", "amplitude")


def test_an_orbit_diagram_shows_both_points_of_a_two_cycle(command, neuron, tmp_path):
    arguments = "--vary", "gain=0.5,2", "--out", tmp_path / "s", "--plot", tmp_path / "d.svg"
    assert command("sweep", neuron, *arguments).status == 0
    ax = je.plot.orbit_diagram(
        je.open_sweep(tmp_path / "s"), matplotlib.figure.Figure().add_subplot()
    )
    assert set(np.round(ax.lines[1].get_ydata(), 2)) == {-0.96, 0.96}


@pytest.mark.parametrize(
    "options, message",
    [
        (["--vary", "gian=0:1:5"], "can vary gain, amplitude, offset, alpha"),
        (["--vary", "gain=0:1"], "START:STOP:COUNT"),
        (["--vary", "gain=0:1:0"], "change the count"),
        (["--vary", "gain=0:nan:3"], "finite"),
        (["--vary", "alpha=0:1:5"], "alpha must stay in [0, 1)"),
        (["--vary", "gain=0:1:99999", "--vary", "offset=0:1:99999"], "100,000,000 points"),
        (["--vary", "gain=1", "--vary", "gain=2"], "each once"),
        (["--vary", "gain=0:1:99999", "--plot", "map.png"], "--plot needs two"),
    ],
)
def test_a_bad_grid_gets_one_line(options, message, command, neuron):
    outcome = command("sweep", neuron, *options)
    assert outcome.status == 2 and outcome.err.count("\n") == 1 and message in outcome.err
