import json

import matplotlib.figure
import matplotlib.image
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation.cases import neuron, neuron_fold


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "neuron.toml").write_text("A = [[1]]\nB = [[1]]\ninputs = [[0]]\n")
    return path


def test_the_folds_are_printed_and_drawn(command, model, tmp_path):
    vary = "--vary", "offset=-1:1", "--vary", "gain=3/2"
    outcome = command("continue", model, *vary, "--plot", tmp_path / "b.png")
    rows = [line.split() for line in outcome.out.splitlines()]
    assert outcome.status == 0 and ["fold", f"{neuron_fold(1.5):.10f}", "0", "to", "1"] in rows
    assert matplotlib.image.imread(tmp_path / "b.png").std() > 0.02
    (branch,) = json.loads(command("continue", model, *vary, "--json").out)["branches"]
    assert branch["success"] and len(branch["values"]) == len(branch["unstable"])
    assert abs(branch["bifurcations"][1]["parameters"]["offset"] + neuron_fold(1.5)) < 1e-9


def test_a_delayed_model_has_hopf_points(command, tmp_path):
    (model := tmp_path / "delayed.toml").write_text('model = "delayed"\nW = [[-2]]\ndelays = 1\n')
    outcome = command("continue", model, "--vary", "delays=0:2", "--plot", tmp_path / "b.png")
    delay = 2 * np.pi / 27**0.5
    row = ["hopf", f"{delay:.9f}", "0", "to", "2", "supercritical", f"{3**0.5:.6f}"]
    assert outcome.status == 0 and row in [line.split() for line in outcome.out.splitlines()]
    outcome = command("continue", model, "--vary", "delays=0:2", "--json")
    ((hopf,),) = (branch["bifurcations"] for branch in json.loads(outcome.out)["branches"])
    assert abs(hopf["frequency"] - 3**0.5) < 1e-12 and hopf["first_lyapunov_coefficient"] < 0
    outcome = command("continue", model, "--vary", "offset=0:2")
    assert outcome.status == 2 and "gain, delays, decay" in outcome.err


def test_a_delayed_model_is_followed_to_its_cycles(command, tmp_path):
    (model := tmp_path / "delayed.toml").write_text('model = "delayed"\nW = [[-2]]\ndelays = 1\n')
    options = "continue", model, "--vary", "delays=0:2", "--depth", "1"
    outcome = command(*options, "--plot", tmp_path / "b.png")
    assert outcome.status == 0 and f"period {2 * np.pi / 3**0.5:.6g} to 5.47075" in outcome.out
    _, cycles = json.loads(command(*options, "--json").out)["branches"]
    assert cycles["kind"] == "oscillation" and abs(cycles["period"][-1] - 5.4707468076) < 1e-8


@pytest.mark.parametrize(
    "options, message",
    [
        (["--vary", "gian=0:1"], "can vary gain, amplitude, offset, alpha"),
        (["--vary", "gain=0:1:5"], "LOW:HIGH"),
        (["--vary", "gain=1:1"], "is empty"),
        (["--vary", "gain=1"], "0 ranges"),
        (["--vary", "alpha=0:2"], "alpha must stay in [0, 1)"),
        (["--vary", "gain=0:1", "--first", "2"], "outside its range"),
    ],
)
def test_a_bad_range_gets_one_line(options, message, command, model):
    outcome = command("continue", model, *options)
    assert outcome.status == 2 and outcome.err.count("\n") == 1 and message in outcome.err


def test_the_dashed_part_reaches_from_fold_to_fold(float32):
    branch = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": 1.5})
    ax = je.plot.branches(branch, matplotlib.figure.Figure().add_subplot())
    assert [line.get_linestyle() for line in ax.lines] == ["-", "--", "-", "None", "None"]
    fold = np.array([neuron_fold(1.5), -np.sqrt(1 / 3)])
    np.testing.assert_allclose(ax.lines[1].get_xydata()[[0, -1]], [fold, -fold], 1e-4)

    curve = je.continuation(
        neuron, {"gain": (0, 2), "drive": (-1, 1)}, start=branch.bifurcations[0]
    )
    ax = matplotlib.figure.Figure().add_subplot(xlabel="drive", ylabel="gain")
    np.testing.assert_allclose(
        je.plot.branches(curve, ax).lines[-1].get_xydata(), [[0, 1]], 0, 1e-5
    )
