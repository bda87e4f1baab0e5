"""Models in safetensors files.

A file holds the model's arrays by name, and its structure as JSON in the metadata. A class declares
that structure in `file_structure`. To load it, `from_file_structure` builds a blank model through
the public constructors, and the arrays are put into that. So every shape is checked, yet a value
that training has pushed out of range comes back as it was.
"""

import json
import os
import secrets
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

import jaxelman

from ..batching.sparse import SparseMatrix
from ..core.checks import as_count, is_concrete
from ..models.activations import NAMED, Activation, Activations
from ..models.base import AbstractModel
from ..models.imported.cells import CellNetwork
from ..models.offers import offers

FORMAT = "jaxelman"
VERSION = 2  # which added sparse matrices. A file with none is written as version 1.
_RECIPE = "name", "gain", "shift", "scale", "offset"
_CUSTOM = "custom "  # before the name of a user's class, which may be that of a built-in one

Arrays = dict[str, np.ndarray]
Structure = dict[str, Any]


def save(path: str | os.PathLike, network: Any) -> None:
    """Write a model, or a batch of them, to one safetensors file.

    The file appears whole or not at all: if writing fails, an older file at `path` is untouched.

    Args:
        path: The file to write.
        network: A built-in model, or one whose class declares its `file_structure`.

    Example:
        ```python
        net = je.Elman.from_weights([[0.5]], [[1.0]])
        je.save("neuron.safetensors", net)
        assert je.load("neuron.safetensors") == net
        ```
    """
    holds_code = not all(map(eqx.is_array_like, jax.tree.leaves(network)))
    if holds_code or not (_can_be_saved(type(network)) and offers(network, "file_structure")):
        raise TypeError(
            f"network is a {type(network).__name__}, which cannot be saved: a file holds no code, "
            "so it takes built-in models, and classes that define file_structure and "
            "from_file_structure; equinox.tree_serialise_leaves stores the arrays of any other"
        )
    if not is_concrete(network):
        raise ValueError("network holds traced values; call save outside jit, vmap and grad")
    # safetensors would scramble an array that is not in C order.
    arrays = {
        name: np.array(leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf), order="C")
        for name, leaf in _named_leaves(network).items()
    }
    metadata = {
        "format": FORMAT,
        "version": "1",
        "model": _class_name(type(network)),
        "structure": json.dumps(network.file_structure(), default=_names),
        "checksum": _checksum(arrays),
    }
    if sparse := {name: matrix.core_shape for name, matrix in _sparse_matrices(network).items()}:
        metadata |= {"version": str(VERSION), "sparse": json.dumps(sparse)}
    _write_atomically(Path(path), safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike, cls: type | None = None) -> Any:
    """Read a model that `save` wrote, bit for bit. No code in the file is ever run.

    Args:
        path: The file to read.
        cls: The model's class, if it is one of your own.

    Returns:
        A model of the class that was saved.

    Raises:
        ValueError: If the file is damaged, foreign or too new, or holds float64 while JAX does not.

    Example:
        ```python
        je.save("neuron.safetensors", je.Elman.from_weights([[0.5]], [[1.0]]))
        assert je.load("neuron.safetensors").A == 0.5
        ```
    """
    metadata, arrays = _read(Path(path))
    if any(array.dtype != jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays.values()):
        raise ValueError(
            f"{path} holds float64 values, which JAX would round; switch float64 on with "
            "jax.config.update('jax_enable_x64', True)"
        )
    model = metadata.get("model", "")
    found = _find_class(path, model, cls)
    try:
        shapes = {name: array.shape for name, array in arrays.items()}
        for name, sides in json.loads(metadata.get("sparse", "{}")).items():
            shapes[name] = tuple(as_count(f"a side of {name}", side) for side in sides)
        structure = json.loads(metadata["structure"], object_hook=_revive)
        return _fill(found.from_file_structure(structure, shapes), arrays)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, and holds no valid {model}: {cause}") from error


def _can_be_saved(cls: type) -> bool:
    """An inherited way to load would give back the parent class, with the parent's equations."""
    return issubclass(cls, AbstractModel) and "from_file_structure" in vars(cls)


def _class_name(cls: type) -> str:
    is_ours = cls in (getattr(jaxelman, cls.__name__, None), CellNetwork)
    return cls.__name__ if is_ours else _CUSTOM + cls.__name__


def _find_class(path: str | os.PathLike, name: str, given: type | None) -> Any:
    """The class that a file names: a public one of this package, or the one that was given."""
    cls = given or (getattr(jaxelman, name) if name in jaxelman.__all__ else None)  # pyright: ignore[reportAttributeAccessIssue]
    if given is None and name == CellNetwork.__name__:  # which has no public name
        cls = CellNetwork
    if isinstance(cls, type) and _can_be_saved(cls) and _class_name(cls) == name:
        return cls
    if given is not None:
        raise ValueError(f"{path} holds the model {name!r}, which {given.__name__} cannot load")
    if name.startswith(_CUSTOM):
        own = name.removeprefix(_CUSTOM)
        raise ValueError(f"{path} holds a {own}, which is not built in; call load(path, {own})")
    raise ValueError(f"{path} holds the unknown model {name!r}; try upgrading jaxelman")


def _write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> tuple[dict[str, str], Arrays]:
    path.open("rb").close()  # Python's own errors name the path, and safetensors' do not
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from error
    if metadata.get("checksum") != _checksum(arrays):
        raise ValueError(f"{path} is damaged: its arrays do not match their checksum")
    return metadata, arrays


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(
            f"{path} is a safetensors file, but not a jaxelman model; "
            "from_torch imports a PyTorch state dict"
        )
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than version {VERSION} that "
            "this jaxelman reads; upgrade jaxelman"
        )


def _checksum(arrays: Arrays) -> str:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return f"{checksum:08x}"


def _named_leaves(network: AbstractModel, is_leaf: Callable | None = None) -> dict[str, Any]:
    """The arrays in the order of the leaves, under names such as "A" and "biases['h']"."""
    pairs = jax.tree.leaves_with_path(network, is_leaf)
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in pairs}


def _sparse_matrices(network: AbstractModel) -> dict[str, SparseMatrix]:
    nodes = _named_leaves(network, lambda node: isinstance(node, SparseMatrix))
    return {name: node for name, node in nodes.items() if isinstance(node, SparseMatrix)}


def _fill(blank: AbstractModel, arrays: Arrays) -> AbstractModel:
    blanks = _named_leaves(blank)
    if odd := blanks.keys() ^ arrays.keys():
        raise ValueError(f"the arrays {', '.join(sorted(odd))} are missing or unexpected")
    for name, leaf in blanks.items():
        shape = arrays[name].shape
        if shape[max(len(shape) - np.ndim(leaf), 0) :] != np.shape(leaf):
            raise ValueError(f"{name} has shape {shape}, but {np.shape(leaf)} was expected")
    network = jax.tree.structure(blank).unflatten(jnp.asarray(arrays[name]) for name in blanks)
    _ = network.batch_shape  # raises unless the batch axes broadcast
    for name, matrix in _sparse_matrices(network).items():
        matrix.check(name)
    return network


def _names(activations: object) -> str | Structure | list:
    if not isinstance(activations, Activations):
        raise TypeError(f"file_structure holds {activations!r}, which JSON cannot store")
    kinds = [*map(_name, activations.kinds)]
    return kinds[0] if len(kinds) == 1 else [kinds[index] for index in activations.choice]


def _name(activation: Activation) -> str | Structure:
    if activation.recipe is not None:
        base, *numbers = activation.recipe
        return dict(zip(_RECIPE, (_name(base), *numbers), strict=True))
    if NAMED.get(activation.name) != activation:
        raise ValueError(
            f"the activation {activation} cannot be saved: it is a function, and a file holds no "
            "code, so only named activations and those from Activation.from_named can"
        )
    return activation.name


def _revive(table: Structure) -> Any:
    """Turn the JSON of a recipe back into its activation, and leave other tables alone."""
    is_recipe = tuple(table) == _RECIPE and not isinstance(table["gain"], dict)
    return Activation.from_named(**table) if is_recipe else table
