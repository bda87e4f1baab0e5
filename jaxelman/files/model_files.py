"""Build a network, and what to run it on, from a model file."""

import contextlib
import dataclasses
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..core.text import printable
from ..dynamics.arguments import state_size
from ..models.base import AbstractNetwork
from ..models.delayed import AbstractDelayedNetwork, DelayedNetwork
from ..models.elman import Elman
from ..models.layered.description import Layer, Link
from ..models.layered.graph import INPUT
from ..models.layered.network import LayeredNetwork
from ..models.mam import MAM
from ..models.ohf_elman import OHFElman
from ..models.reservoir import Reservoir
from .entries import Entries, as_whole
from .examples import locate
from .formats import read_document, require_size
from .saved_models import load

# Near these limits `jaxelman analyze` takes minutes.
MAX_STATE = 1024
MAX_PERIOD = 100_000
MAX_JACOBIAN_ENTRIES = 2**29  # 8,192 steps of 256 states
MAX_DELAYED_NEURONS = 512

_NOTES = "model", "name", "description"
_DISCRETE_KEYS = "inputs", "guess", *_NOTES
_DELAYED_KEYS = "decay", "bias", "activation", "histories", "duration", *_NOTES
_ELMAN_KEYS = "alpha", "activation", "output_activation", "hidden_bias", "output_bias"


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What a model file holds.

    Attributes:
        network: The network.
        inputs: For a discrete network, one period of its input, if the file has one.
        guess: A state near the orbit that is wanted.
        histories: For a delayed network, constant histories to run from.
        duration: How long to run them.
    """

    network: AbstractNetwork | AbstractDelayedNetwork
    inputs: Float[np.ndarray, "period r"] | None = None
    guess: Float[np.ndarray, " n"] | None = None
    histories: Float[np.ndarray, "runs n"] | None = None
    duration: float | None = None


def read_model(name_or_file: str | os.PathLike, inputs: str | os.PathLike | None = None) -> Model:
    """Read a built-in example, or a .toml, .npz, .mat or .safetensors file.

    Args:
        name_or_file: The example's name or the file's path.
        inputs: A file with one period of the input, to use in place of the model file's.

    Returns:
        A `Model`. A discrete network comes with `inputs` and `guess`, and a delayed one with
        `histories` and `duration`, each of which is None if the file has none.

    Raises:
        ValueError: With one line that names the file and the key, and says what to change.

    Example:
        ```python
        model = je.read_model("elman-1a")
        assert model.inputs.shape == (3, 2) and model.network.alpha == 0.5
        ```
    """
    path = locate(os.fspath(name_or_file))
    with _blaming(name_or_file):
        if path.suffix.lower() == ".safetensors":
            entries, network = Entries({}), _saved(path)
        else:
            entries = Entries(read_document(path))
            network = _BUILDERS[_kind(entries)](entries)
        if isinstance(network, AbstractDelayedNetwork):
            if inputs is not None:
                raise ValueError("a delayed network takes no periodic input; leave --inputs out")
            return _with_runs(network, entries)
        _require_at_most("the size of the state", state_size(network), MAX_STATE)
        guess = entries.optional(entries.vector, "guess", state_size(network))
        if inputs is None:
            return Model(network, _period(network, entries, "inputs"), guess)
    with _blaming(inputs):
        entries = Entries(read_document(Path(inputs), network.in_size))
        if "inputs" not in entries and len(entries.values) != 1:
            raise ValueError("the key inputs is missing; save the input under that name, or alone")
        key = "inputs" if "inputs" in entries else next(iter(entries.values))
        return Model(network, _period(network, entries, key), guess)


@contextlib.contextmanager
def _blaming(file: str | os.PathLike) -> Iterator[None]:
    """Make any complaint a `ValueError` that starts with the file's name."""
    try:
        yield
    except OSError as error:
        message = f"{file}: {error.strerror or error}; check the path"
        raise ValueError(printable(message)) from error
    except (TypeError, ValueError) as error:
        named = str(error).startswith(f"{Path(file)} ") and Path(file).suffix
        raise ValueError(printable(str(error) if named else f"{file}: {error}")) from error


def _kind(entries: Entries) -> str:
    """The kind of model, which the other keys give away if the file does not say."""
    if "model" in entries:
        kind = entries.text("model")
        if (known := _CLASS_NAMES.get(kind.lower(), kind.lower())) not in _BUILDERS:
            raise ValueError(f"model is {kind!r}, but it must be one of {', '.join(_BUILDERS)}")
        return known
    for kind, keys in _TELLING_KEYS.items():
        if any(key in entries for key in keys):
            return kind
    found = f" (it has {reprlib.repr(list(entries.values))})" if entries.values else ""
    raise ValueError(
        f"the key model is missing, and so are A, W and layers{found}, so the kind of network is "
        "unknown; name the arrays as in the file that `jaxelman template` prints"
    )


def _elman(entries: Entries) -> Elman:
    entries.expect(("A", "B"), ("C", *_ELMAN_KEYS, *_DISCRETE_KEYS))
    return Elman.from_weights(**_elman_arguments(entries))


def _ohf(entries: Entries) -> OHFElman:
    entries.expect(("A", "B", "D"), ("C", "gamma", *_ELMAN_KEYS, *_DISCRETE_KEYS))
    arguments = _elman_arguments(entries)
    m = len(arguments["A"] if arguments["C"] is None else arguments["C"])
    D, gamma = entries.matrix("D", m, m), entries.number("gamma", 0.0)
    return OHFElman.from_weights(D=D, gamma=gamma, **arguments)


def _elman_arguments(entries: Entries) -> dict:
    A = entries.square("A")
    n = len(A)
    _require_at_most("the size of A", n, MAX_STATE)
    C = entries.optional(entries.matrix, "C", columns=n)
    return {
        "A": A,
        "B": entries.matrix("B", rows=n),
        "C": C,
        "alpha": entries.number("alpha", 0.0),
        "hidden_bias": entries.optional(entries.vector, "hidden_bias", n),
        "output_bias": entries.optional(entries.vector, "output_bias", n if C is None else len(C)),
        "activation": entries.activation("activation", "tanh"),
        "output_activation": entries.activation("output_activation", "identity"),
    }


def _reservoir(entries: Entries) -> Reservoir:
    optional = "leak", "bias", "readout", "readout_bias", "activation"
    entries.expect(("W", "W_in"), (*optional, *_DISCRETE_KEYS))
    W = entries.square("W")
    n = len(W)
    _require_at_most("the size of W", n, MAX_STATE)
    readout = entries.optional(entries.matrix, "readout", columns=n)
    if readout is None and "readout_bias" in entries:
        raise ValueError("readout_bias is given without a readout; add one, or remove it")
    return Reservoir.from_weights(
        W,
        entries.matrix("W_in", rows=n),
        entries.vector("leak", n, 1.0),
        entries.vector("bias", n, 0.0),
        None if readout is None else (readout, entries.vector("readout_bias", len(readout), 0.0)),
        entries.activation("activation", "tanh"),
    )


def _layered(entries: Entries) -> LayeredNetwork:
    entries.expect(("layers", "links", "output"), _DISCRETE_KEYS)
    tables = entries.table("layers")
    layers = {name: _layer(tables.table(name)) for name in tables.values}
    sizes = {name: layer.size for name, layer in layers.items()}
    links = []
    for link in entries.tables("links"):
        link.expect(("source", "target", "weight"), ("delay",))
        source, target = link.text("source"), link.text("target")
        weight = link.matrix("weight", sizes.get(target), sizes.get(source))
        if source == INPUT:
            sizes[INPUT] = weight.shape[1]
        links.append(Link(source, target, link.whole("delay", 0), weight))
    return LayeredNetwork(sizes.get(INPUT, 1), layers, links, entries.text("output"))


def _layer(entries: Entries) -> Layer:
    entries.expect(("size",), ("activation", "alpha", "bias"))
    size = _size(entries, MAX_STATE)
    activation = entries.activation("activation", "tanh")
    alpha = entries.optional(entries.number, "alpha")
    return Layer(size, activation, alpha, entries.optional(entries.vector, "bias", size))


def _mam(entries: Entries) -> MAM:
    entries.expect(("W", "delays", "fields"), _DELAYED_KEYS)
    fields = tuple(as_whole("an entry of fields", size) for size in entries.vector("fields"))
    return MAM.from_weights(fields=fields, **_delayed_arguments(entries))


def _delayed(entries: Entries) -> DelayedNetwork:
    if "synapses" not in entries:
        entries.expect(("W", "delays"), _DELAYED_KEYS)
        return DelayedNetwork.from_weights(**_delayed_arguments(entries))
    entries.expect(("synapses", "size"), _DELAYED_KEYS)
    size, rows = _size(entries, MAX_DELAYED_NEURONS), entries.matrix("synapses", columns=4)
    if not np.isin(rows[:, :2], np.arange(size)).all():
        raise ValueError(
            "synapses names a neuron that does not exist; write [source, target, weight, delay], "
            f"with the neurons numbered from 0 to {size - 1}"
        )
    synapses = [(int(source), int(target), *rest) for source, target, *rest in rows.tolist()]
    return DelayedNetwork.from_synapses(synapses, size, **_neuron_arguments(entries, size))


def _delayed_arguments(entries: Entries) -> dict:
    W = entries.square("W")
    _require_at_most("the size of W", len(W), MAX_DELAYED_NEURONS)
    shared = entries.array("delays").size == 1
    delays = entries.number("delays") if shared else entries.matrix("delays", *W.shape)
    return {"W": W, "delays": delays, **_neuron_arguments(entries, len(W))}


def _neuron_arguments(entries: Entries, size: int) -> dict:
    return {
        "decay": entries.vector("decay", size, 1.0),
        "bias": entries.vector("bias", size, 0.0),
        "activation": entries.activation("activation", "tanh"),
    }


def _saved(path: Path) -> AbstractNetwork | AbstractDelayedNetwork:
    require_size(path.stat().st_size)
    network = load(path)
    if network.batch_shape:
        raise ValueError(
            f"it holds a batch of shape {network.batch_shape}; save one network, or use jaxelman."
            "sweep from Python"
        )
    arrays, rest = eqx.partition(network, eqx.is_inexact_array)
    return eqx.combine(jax.tree.map(lambda array: jnp.asarray(array, float), arrays), rest)


def _with_runs(network: AbstractDelayedNetwork, entries: Entries) -> Model:
    _require_at_most("the number of neurons", network.size, MAX_DELAYED_NEURONS)
    duration = entries.optional(entries.number, "duration")
    if duration is not None and duration <= 0:
        raise ValueError(f"duration is {duration}, but it must be positive")
    histories = entries.optional(entries.matrix, "histories", columns=network.size)
    return Model(network, histories=histories, duration=duration)


def _period(network: AbstractNetwork, entries: Entries, key: str) -> np.ndarray | None:
    inputs = entries.optional(entries.matrix, key, columns=network.in_size)
    if inputs is not None:
        most = min(MAX_PERIOD, MAX_JACOBIAN_ENTRIES // state_size(network) ** 2)
        _require_at_most(f"the number of rows of {key}", len(inputs), most)
    return inputs


def _size(entries: Entries, limit: int) -> int:
    size = entries.whole("size")
    if size < 1:
        raise ValueError(f"{entries.prefix}size is {size}, but it must be at least 1")
    _require_at_most(f"{entries.prefix}size", size, limit)
    return size


def _require_at_most(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"{name} is {count:,}, over the limit of {limit:,}; use the Python interface for more"
        )


_BUILDERS = {
    "elman": _elman,
    "ohf": _ohf,
    "reservoir": _reservoir,
    "layered": _layered,
    "mam": _mam,
    "delayed": _delayed,
}
_CLASS_NAMES = {"ohfelman": "ohf", "layerednetwork": "layered", "delayednetwork": "delayed"}
_TELLING_KEYS = {
    "layered": ("layers", "links"),
    "mam": ("fields",),
    "reservoir": ("W_in", "leak"),
    "delayed": ("W", "delays", "synapses"),
    "ohf": ("D", "gamma"),
    "elman": ("A", "B"),
}
