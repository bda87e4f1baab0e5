"""Models in safetensors files.

A file holds the model's arrays by name, and its structure as JSON in the metadata. Loading builds a
blank model of that structure through the public constructors, and puts the arrays into it. So every
shape is checked, yet a value that training has pushed out of range comes back as it was.
"""

import json
import os
import secrets
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ..core.checks import is_concrete
from ..models.activations import NAMED, Activation, Activations
from ..models.delayed import MAM, DelayedNetwork
from ..models.elman import Elman, OHFElman
from ..models.imported.gated import GatedNetwork
from ..models.imported.torch_import import from_torch
from ..models.layered.network import Layer, LayeredNetwork, Link
from ..studies.memories.memory import Memory, memorize

FORMAT = "jaxelman"
VERSION = 1
_RECIPE = "name", "gain", "shift", "scale", "offset"

Model = Elman | OHFElman | LayeredNetwork | GatedNetwork | DelayedNetwork | MAM
Arrays = dict[str, np.ndarray]
Structure = dict[str, Any]


def save(path: str | os.PathLike, network: Any) -> None:
    """Write a built-in model, or a batch of them, to one safetensors file.

    The file appears whole or not at all: if writing fails, an older file at `path` is untouched.
    """
    codec = _CODECS.get(type(network))
    if codec is None:
        raise TypeError(
            f"network is a {type(network).__name__}, which cannot be saved: a file holds no code, "
            "so it takes built-in models alone; equinox.tree_serialise_leaves stores the arrays "
            "of a wrapped function"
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
        "version": str(VERSION),
        "model": type(network).__name__,
        "structure": json.dumps(codec.describe(network)),
        "checksum": _checksum(arrays),
    }
    _write_atomically(Path(path), safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike) -> Model:
    """Read a model that `save` wrote, bit for bit. No code in the file is ever run.

    Raises:
        ValueError: If the file is damaged, foreign or too new, or holds float64 while JAX does not.
    """
    metadata, arrays = _read(Path(path))
    if any(array.dtype != jax.dtypes.canonicalize_dtype(array.dtype) for array in arrays.values()):
        raise ValueError(
            f"{path} holds float64 values, which JAX would round; switch float64 on with "
            "jax.config.update('jax_enable_x64', True)"
        )
    codecs = {kind.__name__: codec for kind, codec in _CODECS.items()}
    if (model := metadata.get("model")) not in codecs:
        raise ValueError(f"{path} holds the unknown model {model!r}; try upgrading jaxelman")
    try:
        structure = json.loads(metadata["structure"], object_hook=_revive)
        return _fill(codecs[model].blank(structure, arrays), arrays)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, and holds no valid {model}: {cause}") from error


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


def _named_leaves(network: Model) -> dict[str, Any]:
    """The arrays in the order of the leaves, under names such as "A" and "biases['h']"."""
    pairs = jax.tree.leaves_with_path(network)
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in pairs}


def _fill(blank: Model, arrays: Arrays) -> Model:
    blanks = _named_leaves(blank)
    if odd := blanks.keys() ^ arrays.keys():
        raise ValueError(f"the arrays {', '.join(sorted(odd))} are missing or unexpected")
    for name, leaf in blanks.items():
        shape = arrays[name].shape
        if shape[max(len(shape) - leaf.ndim, 0) :] != leaf.shape:
            raise ValueError(f"{name} has shape {shape}, but {leaf.shape} was expected")
    network = jax.tree.structure(blank).unflatten(jnp.asarray(arrays[name]) for name in blanks)
    _ = network.batch_shape  # raises unless the batch axes broadcast
    return network


def _names(activations: Activations) -> Any:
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


def _zeros(array: np.ndarray, rank: int) -> np.ndarray:
    """Zeros in the shape that an array has for one member."""
    return np.zeros(array.shape[-rank:], np.float32)


def _describe_elman(network: Elman | OHFElman) -> Structure:
    return {name: _names(getattr(network, name)) for name in ("activation", "output_activation")}


def _blank_elman(structure: Structure, arrays: Arrays) -> Elman | OHFElman:
    matrices = {name: _zeros(arrays[name], 2) for name in "ABCD" if name in arrays}
    kind = OHFElman if "D" in matrices else Elman
    return kind.from_weights(**{"C": None, **matrices}, **structure)


def _describe_layered(network: LayeredNetwork) -> Structure:
    return {
        "in_size": network.in_size,
        "layers": {
            name: {"activation": _names(activations), "context": name in network.alphas}
            for name, activations in network.graph.layers
        },
        "links": network.graph.edges,
        "output": network.output,
    }


def _blank_layered(structure: Structure, arrays: Arrays) -> LayeredNetwork:
    layers = {
        name: Layer(
            arrays[f"biases[{name!r}]"].shape[-1],
            layer["activation"],
            0.0 if layer["context"] else None,
        )
        for name, layer in structure["layers"].items()
    }
    links = [
        Link(source, target, delay, _zeros(arrays[f"weights[{(source, target, delay)!r}]"], 2))
        for source, target, delay in structure["links"]
    ]
    return LayeredNetwork(structure["in_size"], layers, links, structure["output"])


def _describe_gated(network: GatedNetwork) -> Structure:
    return {"kind": network.kind, "layers": len(network.layers)}


def _blank_gated(structure: Structure, arrays: Arrays) -> Any:
    state_dict = {
        f"{name}_l{index}": _zeros(arrays[f"layers[{index}].{name}"], 2)
        for index in range(structure["layers"])
        for name in ("weight_ih", "weight_hh", "weight_hr")
        if name != "weight_hr" or f"layers[{index}].{name}" in arrays
    }
    weight = arrays.get("readout_weight")
    return from_torch(state_dict, None if weight is None else _zeros(weight, 2))


def _describe_delayed(network: DelayedNetwork | MAM) -> Structure:
    fields = {"fields": network.fields} if isinstance(network, MAM) else {}
    return {"activation": _names(network.activation), **fields}


def _blank_delayed(structure: Structure, arrays: Arrays) -> DelayedNetwork | MAM:
    W = _zeros(arrays["W"], 2)
    if "listed" in arrays:
        size, most = len(W), W.shape[1] // max(len(W), 1)
        return DelayedNetwork.from_synapses([(0, 0, 0.0, 0.0)] * most, size, **structure)
    kind = MAM if "fields" in structure else DelayedNetwork
    return kind.from_weights(W, _zeros(arrays["delays"], 2), **structure)


def _blank_memory(structure: Structure, arrays: Arrays) -> Memory:
    parts = [_zeros(arrays[f"patterns[{k}]"], 2) + 1 for k in range(len(structure["fields"]))]
    return memorize(parts, _zeros(arrays["delays"], 2))


class _Codec(NamedTuple):
    describe: Callable[[Any], Structure]
    blank: Callable[[Structure, Arrays], Model]


_CODECS = {
    Elman: _Codec(_describe_elman, _blank_elman),
    OHFElman: _Codec(_describe_elman, _blank_elman),
    LayeredNetwork: _Codec(_describe_layered, _blank_layered),
    GatedNetwork: _Codec(_describe_gated, _blank_gated),
    DelayedNetwork: _Codec(_describe_delayed, _blank_delayed),
    MAM: _Codec(_describe_delayed, _blank_delayed),
    Memory: _Codec(_describe_delayed, _blank_memory),
}
