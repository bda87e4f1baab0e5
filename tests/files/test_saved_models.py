import copy
import json
import os
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.sparse

import jaxelman as je

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def elman(**options):
    return je.Elman.from_weights(normal(3, 3), normal(3, 2), **options)


def graph():
    layers = {"h'": je.Layer(2, ["tanh", "relu"], 0.5, [0.25, -1]), "y": je.Layer(1, "identity")}
    links = [
        je.Link("input", "h'", 0, [[1], [2]]),
        je.Link("h'", "h'", 2, [[0.5, -0.25], [0.125, 0]]),
        je.Link("h'", "y", 0, [[3, 4]]),
    ]
    return je.LayeredNetwork(1, layers, links, "y")


def lstm():
    shapes = {"weight_ih_l0": (12, 4), "weight_hh_l0": (12, 2), "weight_hr_l0": (2, 3)}
    return je.from_torch({key: normal(*shape) for key, shape in shapes.items()}, normal(1, 2))


HUB = scipy.sparse.csr_array(np.eye(9, k=-1) + np.eye(9, 1) * np.arange(9.0))


def sparse():
    return je.Reservoir.from_weights(HUB, np.ones((9, 1)), leak=0.5)


MODELS = {
    "elman": lambda: elman(activation=["tanh", "relu", "sigmoid"], hidden_bias=-0.0),
    "batch": lambda: elman(C=normal(4, 1, 2, 3), alpha=[0.1, 0.2]),
    "float32": lambda: jax.tree.map(lambda array: array.astype("float32"), elman()),
    "bfloat16": lambda: jax.tree.map(lambda array: array.astype("bfloat16"), elman()),
    "transposed": lambda: eqx.tree_at(lambda net: net.B, elman(), normal(2, 3).T),
    "out of range": lambda: jax.tree.map(lambda array: array - 5, elman()),
    "ohf": lambda: je.OHFElman.from_weights(
        normal(3, 3), normal(3, 2), normal(2, 3), normal(2, 2), 0.1, 0.2, output_activation="relu"
    ),
    "derived activation": lambda: elman(
        activation=[je.Activation.from_named("tanh", 4, [-4, 4], 0.5, 1), "relu", "relu"]
    ),
    "graph": graph,
    "gru": lambda: je.from_torch({"weight_ih": normal(6, 1), "weight_hh": normal(6, 2)}),
    "lstm": lstm,
    "delayed": lambda: je.DelayedNetwork.from_weights(normal(5, 3, 3), abs(normal(3, 3)), 2.0, 0.1),
    "synapses": lambda: je.DelayedNetwork.from_synapses([(0, 1, 1.5, 0.3), (0, 1, -2.0, 0.7)]),
    "reservoir": lambda: je.Reservoir.from_weights(
        normal(3, 3), normal(3, 1), 0.5, 1, normal(2, 3)
    ),
    "sparse": sparse,
    "sparse batch": lambda: je.Elman.from_weights([HUB, HUB.T], normal(9, 1)),
    "sparse synapses": lambda: je.DelayedNetwork.from_synapses([(0, 99, 1.5, 0.3), (0, 99, 2, 1)]),
    "sparse mam": lambda: je.MAM.from_weights(scipy.sparse.eye_array(3, k=2), 0.5, fields=(2, 1)),
    "gru cell": lambda: je.from_cell(eqx.nn.GRUCell(1, 2, use_bias=False, key=jax.random.key(0))),
    "lstm cell": lambda: je.from_cell(
        eqx.nn.LSTMCell(1, 2, key=jax.random.key(0)),
        eqx.nn.Linear(2, "scalar", key=jax.random.key(1)),
    ),
    "mam": lambda: je.MAM.from_weights([[0, 0, 1], [0, 0, 2], [3, 4, 0]], 0.5, fields=(2, 1)),
}


def assert_same_bits(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def path(tmp_path):
    je.save(tmp_path / "model.safetensors", graph())
    return tmp_path / "model.safetensors"


def rewrite(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata | changes)
    return metadata


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_bit_for_bit(name, path):
    model = MODELS[name]()
    je.save(str(path), model)
    assert_same_bits(je.load(str(path)), model)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_survives_pickle_and_deepcopy(name):
    model = MODELS[name]()
    assert_same_bits(pickle.loads(pickle.dumps(model)), model)
    assert_same_bits(copy.deepcopy(model), model)


def test_a_users_activation_survives_pickle_and_deepcopy():
    assert_same_bits(pickle.loads(pickle.dumps(model := elman(activation=abs))), model)
    assert_same_bits(copy.deepcopy(model := elman(activation=lambda x: x / 2)), model)


def test_a_version_1_file_still_loads():
    assert_same_bits(je.load(VERSION_1), graph())


def test_a_version_2_file_still_loads():
    assert_same_bits(je.load(VERSION_1.with_name("version_2.safetensors")), sparse())


def test_only_sparse_weights_need_version_2(path):
    assert rewrite(path)["version"] == "1"
    je.save(path, sparse())
    assert rewrite(path)["version"] == "2"


def test_an_index_out_of_range_is_damage(path):
    je.save(path, eqx.tree_at(lambda net: net.W.columns, sparse(), replace_fn=lambda j: j + 5))
    with pytest.raises(ValueError, match="is damaged.*W.columns"):
        je.load(path)


def test_float64_is_never_rounded_in_silence(float32, path):
    with pytest.raises(ValueError, match="float64.*jax_enable_x64"):
        je.load(VERSION_1)
    assert_same_bits(je.load(path), graph())


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        je.save(path, elman())
    assert_same_bits(je.load(path), graph())
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="model.safetensors is truncated"):
        je.load(path)


def test_a_changed_weight_is_noticed(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    with pytest.raises(ValueError, match="damaged.*checksum"):
        je.load(path)


def test_foreign_files_are_refused(path):
    safetensors.numpy.save_file({"A": np.eye(2)}, path)
    with pytest.raises(ValueError, match="not a jaxelman model"):
        je.load(path)
    path.write_text("A = [[1, 0], [0, 1]]\n")
    with pytest.raises(ValueError, match="not a safetensors file"):
        je.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        je.load(path.with_name("absent"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"version": "3"}, "version 3, which is newer"),
        ({"model": "Hopfield"}, "unknown model 'Hopfield'"),
        ({"model": "Elman"}, "no valid Elman"),
        ({"structure": "{"}, "damaged"),
    ],
)
def test_newer_and_inconsistent_files_are_refused(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        je.load(path)


def test_arrays_must_fit_the_structure(path):
    rewrite(path, structure=json.dumps(json.loads(rewrite(path)["structure"]) | {"in_size": 2}))
    with pytest.raises(ValueError, match="damaged.*input -> h' has shape"):
        je.load(path)


def test_code_is_not_saved(path):
    with pytest.raises(TypeError, match="holds no code"):
        je.save(path, je.from_step(lambda state, u: (u, state), [0.0]))
    with pytest.raises(ValueError, match="activation sin cannot be saved"):
        je.save(path, elman(activation=jnp.sin))
    assert_same_bits(je.load(path), graph())


def test_a_memory_keeps_its_patterns(tmp_path):
    rng = np.random.default_rng(0)
    memory = je.memorize([rng.choice([-1, 1], (2, size)) for size in (12, 9)])
    je.save(tmp_path / "memory.safetensors", memory)
    assert eqx.tree_equal(je.load(tmp_path / "memory.safetensors"), memory)


def test_a_memory_built_from_weights_keeps_its_activation(tmp_path):
    memory = je.Memory.from_weights([[0, 2], [2, 0]], 1.0, (1, 1), activation="saturating")
    je.save(tmp_path / "memory.safetensors", memory)
    loaded = je.load(tmp_path / "memory.safetensors")
    assert loaded.activation == memory.activation and np.array_equal(loaded.W, memory.W)
