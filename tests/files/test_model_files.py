import tomllib
import zipfile
from fractions import Fraction

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jaxelman as je
from jaxelman.files.examples import EXAMPLES
from jaxelman.files.model_files import read_model

NEURON = 'A = [[0.5]]\nB = [[1]]\ninputs = [[1], ["1/3"]]\n'
PAIR = "A = [[0.5, 0], [0, 0.5]]\nB = [[1, 0], [0, 1]]\n"
DELAYED = "W = [[0, 1], [1, 0]]\ndelays = 1\n"
LAYERED = EXAMPLES["layered"].read_text()


def write(folder, content, name="model.toml"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_same(first, second):
    assert eqx.tree_equal(first.network, second.network)
    np.testing.assert_array_equal(first.inputs, second.inputs)


def as_arrays(value):
    """An example's values as a script would hold them: all numbers are doubles."""
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and isinstance(value[0], dict):
        return [as_arrays(item) for item in value]
    if isinstance(value, str) and "/" not in value:
        return value
    return np.vectorize(lambda x: float(Fraction(x)))(np.array(value, object))


def dotted(value, prefix=""):
    if not isinstance(value, dict | list):
        return {prefix[:-1]: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in dotted(item, f"{prefix}{key}.").items()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_reads_alike_in_every_format(name, tmp_path):
    model, values = read_model(name), as_arrays(tomllib.loads(EXAMPLES[name].read_text()))
    np.savez_compressed(tmp_path / "a.npz", **dotted(values))
    scipy.io.savemat(tmp_path / "rows.mat", values)
    del values["model"]
    scipy.io.savemat(tmp_path / "struct.MAT", {"net": values}, False, oned_as="column")
    for file in ("a.npz", "rows.mat", "struct.MAT"):
        assert_same(read_model(tmp_path / file), model)


@pytest.mark.parametrize(
    "n, r, m, period", [(1, 1, 1, 1), (3, 1, 1, 3), (1, 3, 2, 1), (2, 2, 1, 1)]
)
def test_matlab_files_keep_matrices_of_one_row_or_column(n, r, m, period, tmp_path):
    shapes = {"A": (n, n), "B": (n, r), "C": (m, n), "inputs": (period, r)}
    arrays = {key: np.arange(np.prod(shape)).reshape(shape) / 7 for key, shape in shapes.items()}
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    model = read_model(tmp_path / "a.mat")
    for key, array in arrays.items():
        np.testing.assert_array_equal(getattr(model.network, key, model.inputs), array, strict=True)


@pytest.mark.parametrize("container", [str, object], ids=["char matrix", "cell array"])
def test_matlab_habits(container, tmp_path):
    values = {
        "A": scipy.sparse.eye(2, format="csc") / 2,
        "B": np.array([[1], [2]], np.uint8),
        "C": np.zeros((0, 0)),
        "activation": np.array(["logsig", "tanh"], container),
    }
    scipy.io.savemat(tmp_path / "a.mat", values)
    expected = je.Elman.from_weights(np.eye(2) / 2, [[1], [2]], activation=["sigmoid", "tanh"])
    assert eqx.tree_equal(read_model(tmp_path / "a.mat").network, expected)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + NEURON.replace("\n", "\r\n"),
        "[model]\n" + NEURON,
        NEURON.swapcase() + "Hidden-Bias = 0\nMODEL = 'elman'",
        'model = "Elman"\nactivation = "Tanh"\nA = "1/2"\nB = 1\ninputs = ["1e0", " −1 / -3"]',
    ],
)
def test_toml_as_people_write_it(text, tmp_path):
    model = read_model(write(tmp_path, text))
    assert eqx.tree_equal(model.network, je.Elman.from_weights([[0.5]], [[1.0]]))
    assert model.inputs.tolist() == [[1], [1 / 3]]


def test_an_activation_may_have_a_gain(tmp_path):
    text = (
        DELAYED + 'activation = [{name = "tanh", gain = 4, shift = [-4, 4], scale = "1/2"}, "relu"]'
    )
    kinds = read_model(write(tmp_path, text)).network.activation.per_neuron
    assert kinds[0].function(0.3) == pytest.approx((np.tanh(1.2 - 4) + np.tanh(1.2 + 4)) / 2)
    assert kinds[1].name == "relu"


def test_a_reservoir_is_known_by_its_keys(tmp_path):
    text = 'W = [[0, 1], [2, 0]]\nW_in = [1, 2]\nleak = ["1/2", 1]\nreadout = [3, 4]'
    text += "\nreadout_bias = 5"
    expected = je.Reservoir.from_weights([[0, 1], [2, 0]], [[1], [2]], [0.5, 1], 0, ([[3, 4]], 5))
    assert eqx.tree_equal(read_model(write(tmp_path, text)).network, expected)


def test_synapses_may_repeat_a_pair(tmp_path):
    text = 'size = 2\nsynapses = [[0, 1, 2, "1/2"], [0, 1, -1, 3]]\nhistories = [1, 2]'
    model = read_model(write(tmp_path, text))
    expected = je.DelayedNetwork.from_synapses([(0, 1, 2.0, 0.5), (0, 1, -1.0, 3.0)])
    assert eqx.tree_equal(model.network, expected)
    assert model.histories.tolist() == [[1, 2]]


def test_arrays_of_inputs_replace_those_in_the_model_file(tmp_path):
    u = np.arange(3.0)
    np.save(tmp_path / "u.npy", u)
    np.savez(tmp_path / "u.npz", u)
    scipy.io.savemat(tmp_path / "u.mat", {"t": -u, "inputs": u})
    for name in ("u.npy", "u.npz", "u.mat"):
        model = read_model(write(tmp_path, NEURON), tmp_path / name)
        assert model.inputs.tolist() == [[0], [1], [2]]


def test_a_saved_float32_model_is_read_in_float64(tmp_path):
    saved = je.Elman.from_weights(np.float32([[0.1]]), np.float32([[1]]))
    je.save(tmp_path / "a.safetensors", saved)
    network = read_model(tmp_path / "a.safetensors").network
    assert {leaf.dtype for leaf in jax.tree.leaves(network)} == {np.dtype(float)}
    assert network.A[0, 0] == float(np.float32(0.1))


def assert_refused(outcome, file, *words):
    assert outcome.status == 2 and outcome.out == ""
    assert outcome.err.count("\n") == 1 and outcome.err.count(str(file)) == 1
    for word in words:
        assert word in outcome.err


@pytest.mark.parametrize(
    "text, words",
    [
        (PAIR.replace("[0, 0.5]", "[0]"), ["A is ragged", "A[1]", "same length"]),
        (NEURON + "alpah = 0.5", ["alpah is unknown", "did you mean alpha?"]),
        (PAIR + "u = [1, 2]", ["u is unknown", "did you mean inputs?"]),
        (NEURON + "colour = 1", ["colour is unknown", "hidden_bias"]),
        ("A = [[1]]", ["B is missing", "add it"]),
        (NEURON + "gamma = 0.5", ["D is missing"]),
        (PAIR, ["inputs is missing", "--inputs"]),
        ("", ["model is missing", "jaxelman template"]),
        (NEURON + 'model = "hopfield"', ["model is 'hopfield'", "layered"]),
        (NEURON.replace("0.5", "nan"), ["A[0][0] is nan", "finite"]),
        (NEURON.replace("0.5", "9" * 400), ["A[0][0] is inf"]),
        (NEURON.replace("0.5", '"1/0"'), ["A[0][0] is '1/0'"]),
        (NEURON.replace("0.5", '"0,5"'), ["A[0][0] is '0,5'", "0.5"]),
        (NEURON.replace("0.5", "true"), ["A[0][0] is True"]),
        (NEURON.replace("[[1]]", "[[1/3]]"), ["B is not valid TOML", "line 2", '"1/3"']),
        (NEURON + "B = 2", ["B is not valid TOML", "once"]),
        (NEURON + "alpha = 1", ["alpha is 1.0", "[0, 1)"]),
        (NEURON + "alpha = [0.1, 0.2]", ["alpha has shape (2,)", "one number"]),
        (NEURON + 'activation = "softmax"', ["activation is 'softmax'", "tanh"]),
        (NEURON + "activation = 1", ["activation is 1", "quotes"]),
        (NEURON.replace("[[0.5]]", "[]"), ["A is empty"]),
        (NEURON.replace("[[0.5]]", "[[[1]], [[2]]]"), ["A has shape (2, 1, 1)", "one square"]),
        (PAIR + "inputs = [[1, 2, 3], [4, 5, 6]]", ["inputs has shape (2, 3)", "transpose"]),
        (PAIR + "hidden_bias = [1, 2, 3]", ["hidden_bias", "a list of 2"]),
        (DELAYED.replace("= 1", "= -1"), ["delays is -1.0"]),
        (DELAYED + "duration = 0", ["duration is 0.0"]),
        (DELAYED + "fields = [1.5, 0.5]", ["fields is 1.5", "whole"]),
        (DELAYED.replace("[0, 1]", "[1, 1]") + "fields = [1, 1]", ["W[0, 0]", "inside a field"]),
        ("size = 2\nsynapses = [[1, 2, 1, 1]]", ["synapses", "from 0 to 1"]),
        (LAYERED.replace("delay = 1", "delay = 0"), ["loop", "upper", "no delay"]),
        (LAYERED.replace('"front"\nweight', '"fornt"\nweight'), ["unknown layer 'fornt'"]),
        (LAYERED.replace("[[1, -1]]", "[[1, 2, 3]]"), ["links[4].weight", "1 row and 2 columns"]),
        (LAYERED.replace("size = 1", "size = 1e9"), ["layers.readout.size", "limit of 1,024"]),
        (LAYERED.replace("delay = 2", "delay = 5000"), ["state", "limit of 1,024"]),
        (b"\x81\x8d\x90", ["UTF-8"]),
        (NEURON + "b = 0.5", ["B and b are the same key"]),
        (NEURON + 'alpha = "10²"', ["alpha is '10²'"]),
        (NEURON + '"\\u001b[2J" = 1', ["\\x1b[2J is unknown"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_file_gets_one_line(text, words, command, tmp_path):
    path = write(tmp_path, text)
    assert_refused(command("analyze", path), path, *words)


def test_a_bad_table_of_inputs_is_named(command, tmp_path):
    path = write(tmp_path, "u\n#DIV/0!\n1\n", "u.csv")
    assert_refused(command("analyze", write(tmp_path, NEURON), "--inputs", path), path, "line 2")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_read_as_windows_saves_it(encoding, tmp_path):
    text = LAYERED.replace("front", '"½ Größe"').replace('""', '"').replace("\n", "\r\n")
    table = "Température (°C)\r\n–1\r\n0,5\r\n".encode(encoding)
    model = read_model(write(tmp_path, text.encode(encoding)), write(tmp_path, table, "u.csv"))
    assert "½ Größe" in model.network.layers and model.inputs.tolist() == [[-1], [0.5]]


@pytest.mark.parametrize(
    "name, word",
    [
        ("a.npz", "numpy.savez"),
        ("a.mat", "-v7"),
        ("a.safetensors", "truncated"),
        ("a.xls", ".toml"),
    ],
)
def test_a_foreign_file_is_refused(name, word, command, tmp_path):
    path = write(tmp_path, NEURON, name)
    assert_refused(command("analyze", path), path, word)


def test_pickles_batches_and_absent_files_are_refused(command, tmp_path):
    np.savez(path := tmp_path / "a.npz", A=np.array([[1], [1, 2]], object), B=[1])
    assert_refused(command("analyze", path), path, "A is", "ragged")
    je.save(path := tmp_path / "a.safetensors", je.Elman.from_weights(np.ones((2, 1, 1)), [[1]]))
    assert_refused(command("analyze", path), path, "batch")
    assert_refused(command("analyze", path := tmp_path / "b.toml"), path, "no such file", "ohf")
    assert_refused(command("analyze", "ohf", "--inputs", path), path, "No such file")


def test_large_input_is_refused(command, tmp_path):
    np.savez(path := tmp_path / "a.npz", A=np.zeros((1025, 1025), bool), B=1)
    assert_refused(command("analyze", path), path, "A is 1,025", "limit")
    np.savez(path, A=1, B=1, inputs=np.zeros(100_001))
    assert_refused(command("analyze", path), path, "inputs is 100,001", "limit")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("A.npy", b"")
        archive.infolist()[0].file_size = 2**30
    assert_refused(command("analyze", path), path, "1024 MiB", "limit")
    with (path := tmp_path / "a.toml").open("wb") as file:
        file.truncate(17 * 2**20)
    assert_refused(command("analyze", path), path, "17 MiB", ".npz")
