import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxelman as je
from jaxelman.files.examples import EXAMPLES
from jaxelman.files.model_files import read_model

# Recomputed from the paper's equations in 40-digit arithmetic.
ORBITS = json.loads(Path(__file__).with_name("elman_orbits.json").read_text())


def analyze(command, *arguments):
    outcome = command("analyze", *arguments, "--json")
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out, parse_constant=pytest.fail)


@pytest.mark.parametrize("name", ORBITS)
def test_the_papers_examples(name, command):
    record, expected = analyze(command, name), ORBITS[name]
    assert record["orbit"].pop("k") == [0, 1, 2, 3]
    columns = {"y": expected["orbit"]["x"]} | expected["orbit"]
    assert record["orbit"].keys() == columns.keys()
    for column, values in columns.items():
        np.testing.assert_allclose(record["orbit"][column], values, rtol=0, atol=1e-9)
    multipliers = sorted([z["re"], z["im"]] for z in record["multipliers"])
    np.testing.assert_allclose(
        np.sort_complex(np.round(np.array(multipliers) @ [1, 1j], 12)),
        np.sort_complex(np.array(expected["multipliers"]) @ [1, 1j]),
        rtol=0,
        atol=1e-9,
    )
    assert record["stable"] and record["certificate"]["unique"]
    assert record["certificate"]["conditions"]["A5"]["holds"]
    assert record["orbit_certificate"]["attracting"]


def test_a_template_prints_the_papers_table(command, tmp_path):
    (path := tmp_path / "mine.toml").write_text(command("template", "ohf").out)
    outcome = command("analyze", path, "--plot", tmp_path / "orbit.png")
    lines = [line.split() for line in outcome.out.splitlines()]
    row = lines[lines.index("k x1 x2 x3 xC1 xC2 xC3".split()) + 1]
    assert row == "0 0.9705387 0.8943422 0.7705781 1.8399920 1.6146242 1.3689764".split()
    assert "k y1 y2 y3 y4 yC1 yC2 yC3 yC4".split() in lines
    assert "0.0443812 + 0.0087844i" in outcome.out and "A11" in outcome.out
    assert (tmp_path / "orbit.png").read_bytes().startswith(b"\x89PNG")


def test_a_saved_model_takes_its_input_from_a_file(command, tmp_path):
    neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
    je.save(model := tmp_path / "a.safetensors", neuron)
    (inputs := tmp_path / "u.csv").write_text("u\n3\n0\n")
    record = analyze(command, model, "--inputs", inputs)
    np.testing.assert_allclose(record["orbit"]["y"], [[2], [4], [2]])
    np.testing.assert_allclose(record["exponents"], [np.log(0.5)])
    assert "u.csv: 2 steps of 1 input" in command("analyze", model, "--inputs", inputs).out


def test_a_small_networks_orbits_are_counted(command, tmp_path):
    (path := tmp_path / "a.toml").write_text("A = 2\nB = 1\ninputs = [0.1]")
    assert "exactly 3 orbits of period 1, 2 of them stable" in command("analyze", path).out
    count = analyze(command, "ohf")["orbit_count"]
    assert count == {"period": 3, "orbits": 1, "stable": 1, "complete": True}


@pytest.mark.thorough
def test_a_gru_gets_certificates(command, tmp_path):
    arrays = {"weight_ih_l0": np.ones((3, 1)), "weight_hh_l0": np.array([[0], [0], [3.0]])}
    je.save(model := tmp_path / "a.safetensors", je.from_torch(arrays))
    (inputs := tmp_path / "u.csv").write_text("u\n0.02\n-0.01\n")
    record = analyze(command, model, "--inputs", inputs)
    assert record["certificate"]["exists"] and record["orbit_certificate"]["attracting"]
    assert record["orbit_count"] == {"period": 2, "orbits": 3, "stable": 2, "complete": True}


def test_no_orbit_is_a_failure_with_a_reason(command, tmp_path):
    (path := tmp_path / "a.toml").write_text('A = 1\nB = 1\nactivation = "linear"\ninputs = [3, 0]')
    outcome = command("analyze", path, "--json")
    assert outcome.status == 1 and "no periodic orbit" in outcome.err
    record = json.loads(outcome.out, parse_constant=pytest.fail)
    assert record["success"] is False and record["orbit"] is None


def test_a_run_that_does_not_settle_is_named_before_the_orbit(command, tmp_path):
    (path := tmp_path / "a.toml").write_text("A = -2\nB = 1\ninputs = [0.1]")
    _, note, orbit, *_ = command("analyze", path, "--no-proofs").out.split("\n\n")
    assert "not settle on an orbit of period 1: it settles on one of period 2" in note
    assert orbit.startswith("Orbit of period 1")


def test_a_layered_networks_table_is_its_steady_response(command, tmp_path):
    record = analyze(command, "layered", "--plot", tmp_path / "graph.svg")
    network = read_model("layered").network
    outputs, _ = network(np.tile(record["inputs"], (40, 1)))
    np.testing.assert_allclose(record["orbit"]["y"], outputs[-7:], atol=1e-10)
    assert "recurrent core" in (tmp_path / "graph.svg").read_text()


def test_names_are_shown_as_typed(command, tmp_path):
    text = EXAMPLES["layered"].read_text().replace("layers.front", 'layers."front"')
    (path := tmp_path / "a.toml").write_text(text.replace('"front"', '"cost $ in_$\\u001b[2J"'))
    outcome = command("analyze", path, "--plot", tmp_path / "graph.svg")
    assert outcome.status == 0 and "\x1b" not in outcome.out
    assert r"cost $ in_$\x1b[2J" in outcome.out
    assert r"cost $ in_$\x1b[2J" in (tmp_path / "graph.svg").read_text()


def test_the_mam_has_nine_equilibria_and_its_histories_reach_the_stable_four(command, tmp_path):
    record = analyze(command, "mam", "--plot", tmp_path / "mam.pdf")
    points, stable = (np.array(record["equilibria"][key]) for key in ("points", "stable"))
    assert (len(points), stable.sum(), record["equilibria"]["complete"]) == (9, 4, True)
    np.testing.assert_allclose(points[0, :2], [-2.297890338737406, -3.007388496144905], atol=1e-12)
    reached = record["runs"]["equilibrium"]
    assert len(reached) == 60 and set(reached) == set(np.flatnonzero(stable))
    np.testing.assert_allclose(record["runs"]["ends"], points[reached], atol=1e-4)
    assert record["certificate"]["stable_equilibria"] == 4
    text = command("analyze", "mam").out
    assert "9 equilibria, 4 stable" in text and "60 end at an equilibrium, at 4" in text
    assert "H4" in text


def test_an_oscillation_is_not_taken_for_an_equilibrium(command):
    text = command("analyze", "delayed", "--no-proofs").out
    assert "1 equilibrium, 0 stable" in text and "60 have not settled" in text
    assert text.count("Oscillation of period") == 1 and ", stable, leading multiplier" in text


@pytest.mark.thorough
def test_an_oscillation_is_printed_with_its_period_and_range(command, tmp_path):
    """The numbers are from Fourier collocation, and DDE-BIFTOOL agrees."""
    (model := tmp_path / "neuron.toml").write_text(
        "W = [[-2]]\ndelays = 2\nhistories = [[1], [-3]]"
    )
    (wave,) = analyze(command, model, "--no-proofs")["oscillations"]
    assert wave["stable"] and wave["histories"] == [0, 1]
    found = wave["period"], *wave["min"], *wave["max"]
    np.testing.assert_allclose(found, [5.470746807595, -1.181249966, 1.181249966], 1e-7)
    text = command("analyze", model, "--no-proofs").out
    assert (
        "period 5.470747, stable, leading multiplier 0.282029" in text and "max   1.181250" in text
    )

    model.write_text("W = [[-2]]\ndelays = 1\nhistories = [[1]]\nduration = 3")
    record = analyze(command, model, "--no-proofs")
    assert not record["oscillations"] and "comes to rest later" in record["notes"][0]


def test_options_that_cannot_work_are_refused_before_any_output(command, tmp_path):
    for arguments, word in [
        (["analyze", "ohf", "--plot", tmp_path / "a.doc"], ".png"),
        (["analyze", "ohf", "--plot", tmp_path / "none" / "a.png"], "does not exist"),
        (["analyze", "ohf", "--duration", 5], "delayed networks"),
        (["analyze", "mam", "--duration", "nan"], "positive"),
        (["analyze", "mam", "--histories", 10**6], "limit"),
        (["analyze", "mam", "--inputs", "u.csv"], "no periodic input"),
        (["template", "other"], "elman-1a"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1) and word in err


def test_examples_are_listed(command):
    assert [line.split()[0] for line in command("examples").out.splitlines()] == list(EXAMPLES)


def test_help_and_templates_load_no_heavy_library():
    script = """
import contextlib, sys
from jaxelman.app.cli import main
for arguments in (["--help"], ["analyze", "--help"], ["template"], ["--version"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"jax", "matplotlib", "numpy", "xarray"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "analyze" in done.stdout and 'model = "ohf"' in done.stdout
