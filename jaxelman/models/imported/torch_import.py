"""PyTorch's recurrent layers as networks. A state dict of arrays needs no PyTorch."""

import re
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from ...core.checks import as_array, float_dtype
from ..base import assemble
from ..elman import Elman
from ..layered.description import Layer, Link
from ..layered.graph import INPUT
from ..layered.network import LayeredNetwork
from .gated import GatedLayer, GatedNetwork
from .torch_weights import RECURRENT, Tensors, as_numpy, module_weights, stored_weights, torch_class

# A cell's keys have no layer number.
_KEY = re.compile(r"(?P<prefix>.*\.)?(?P<name>weight_h[hr]|weight_ih|bias_[ih]h)(_l(?P<at>\d+))?")
_KINDS = {1: "RNN", 3: "GRU", 4: "LSTM"}  # by the number of gates

Readout = tuple[Array, Array] | tuple[None, None]


def from_torch(
    module_or_state_dict: Any, readout: Any = None, *, nonlinearity: str | None = None
) -> Elman | LayeredNetwork | GatedNetwork:
    """Import a PyTorch RNN, GRU or LSTM, stacked or not, or one of their cells.

    A plain RNN becomes an `Elman` network, or a `LayeredNetwork` if it is stacked, so proofs cover
    it. The weights are copied, in JAX's default precision. The state is PyTorch's `h_n` as one
    vector, followed by `c_n` for an LSTM. Pruned, normalised and parametrized weights come as
    the module uses them.

    Args:
        module_or_state_dict: The module, or its state dict of tensors or arrays.
        readout: A linear map after the last layer: a `torch.nn.Linear` or its state dict, a matrix,
            a pair `(weight, bias)`, or the name that it has in the state dict, such as "fc".
        nonlinearity: "tanh" or "relu" for a plain RNN. A module knows its own. A state dict does
            not, and is taken to mean tanh.

    Returns:
        A network with the module's outputs, for inputs (..., time, in_size).

    Raises:
        TypeError: If the module is of another class, or has a `forward` of its own.
        ValueError: If it is bidirectional, applies dropout, or has a hook that may change it.

    Example:
        ```python
        weights = {"weight_ih_l0": [[1.0]], "weight_hh_l0": [[0.5]]}  # or a torch.nn.RNN
        net = je.from_torch(weights, readout=[[2.0]])
        assert isinstance(net, je.Elman) and net.A == 0.5 and net.C == 2
        ```
    """
    source = module_or_state_dict
    if isinstance(source, Mapping):
        tensors = stored_weights(source)
        readout = _take(tensors, readout) if isinstance(readout, str) else readout
    else:
        tensors, nonlinearity = _read_module(source, nonlinearity)
        readout = _submodule(source, readout) if isinstance(readout, str) else readout
    kind, layers = _read_layers(_group_by_layer(tensors))
    weight, bias = _read_readout(readout, layers[-1].weight_hh.shape[-1])
    if kind == "RNN":
        if nonlinearity not in (None, "tanh", "relu"):
            raise ValueError(f"nonlinearity is {nonlinearity!r}, but tanh or relu was expected")
        return _plain_network(layers, nonlinearity or "tanh", weight, bias)
    if nonlinearity not in (None, "tanh"):
        raise ValueError(f"nonlinearity is {nonlinearity!r}, but a {kind} always uses tanh")
    gates, h = layers[0].weight_hh.shape[-2:]
    return assemble(
        GatedNetwork,
        layers=tuple(layers),
        readout_weight=weight,
        readout_bias=bias,
        kind=kind,
        carry_sizes=(h,) if kind == "GRU" else (h, gates // 4),
    )


def _read_module(module: Any, nonlinearity: str | None) -> tuple[Tensors, str | None]:
    """A recurrent module's weights and its nonlinearity."""
    name, base = type(module).__name__, torch_class(module, RECURRENT)
    if base is None:
        raise TypeError(
            f"module_or_state_dict is a {name}, but a torch.nn RNN, GRU or LSTM, or a state dict, "
            "was expected; pass a model's parts, as in from_torch(model.rnn, readout=model.fc)"
        )
    own = getattr(module, "nonlinearity", nonlinearity)
    if nonlinearity not in (None, own):
        raise ValueError(f"nonlinearity is {nonlinearity!r}, but the {name} uses {own!r}")
    return module_weights(module, base), own


def _submodule(module: Any, name: str) -> Any:
    parts = dict(module.named_modules())
    if not name or name not in parts:
        raise ValueError(f"readout is {name!r}, but the {type(module).__name__} has no such part")
    return parts[name]


def _take(tensors: Tensors, name: str) -> Tensors:
    """Remove the entries of the submodule `name`, and return them.

    It may lie within wrappers, such as the "module." of DataParallel.
    """
    owners = {key.rpartition(".")[0] for key in tensors}
    found = [name] if name in owners else sorted(o for o in owners if o.endswith(f".{name}"))
    if not found:
        raise ValueError(f"readout is {name!r}, but the state dict has no key '{name}.weight'")
    if len(found) > 1:
        raise ValueError(f"readout is {name!r}, which may mean any of {', '.join(found)}")
    keys = [key for key in tensors if key.startswith(f"{found[0]}.")]
    return {key.removeprefix(f"{found[0]}."): tensors.pop(key) for key in keys}


def _group_by_layer(tensors: Tensors) -> list[Tensors]:
    if any(key.endswith("_reverse") for key in tensors):
        raise ValueError("a bidirectional network reads future inputs, so it has no step to import")
    matches = {key: match for key in tensors if (match := _KEY.fullmatch(key))}
    if unknown := [key for key in tensors if key not in matches]:
        raise ValueError(
            f"the state dict holds {', '.join(unknown)}, which no RNN, GRU or LSTM has; if a "
            "linear readout is among them, give its name, as in readout='fc'"
        )
    prefixes = {match["prefix"] or "" for match in matches.values()}
    if len(prefixes) != 1:
        raise ValueError(
            f"the state dict holds {len(prefixes)} recurrent modules {sorted(prefixes)}, "
            "but one was expected"
        )
    layers = {}
    for key, match in matches.items():
        layers.setdefault(int(match["at"] or 0), {})[match["name"]] = tensors[key]
    # If a number is skipped, that layer comes out empty and is reported as missing.
    return [layers.get(index, {}) for index in range(len(layers))]


def _read_layers(groups: list[Tensors]) -> tuple[str, list[GatedLayer]]:
    """Tell the kind from the first layer's shapes, and check all layers against it."""
    names = {"weight_ih", "weight_hh"}.union(*groups)
    if names & {"bias_ih", "bias_hh"}:
        names |= {"bias_ih", "bias_hh"}
    for index, group in enumerate(groups):
        if missing := sorted(names - group.keys()):
            raise ValueError(f"the state dict lacks {missing[0]}_l{index}")
    gates, h = _convert("weight_hh_l0", groups[0]["weight_hh"], ("gates", "h")).shape[-2:]
    size = gates // 4 if "weight_hr" in names else h
    kind = _KINDS.get(gates // size) if size and gates % size == 0 else None
    if kind is None:
        raise ValueError(
            f"weight_hh_l0 has shape {(gates, h)}, but an RNN has (h, h), a GRU (3h, h) "
            "and an LSTM (4h, h)"
        )
    layers = []
    for index, group in enumerate(groups):
        shapes = {
            "weight_ih": (gates, h if index else "inputs"),
            "weight_hh": (gates, h),
            "weight_hr": (h, size),
            "bias_ih": (gates,),
            "bias_hh": (gates,),
        }
        group = {"bias_ih": np.zeros(gates), "bias_hh": np.zeros(gates)} | group
        arrays = {name: _convert(f"{name}_l{index}", group[name], shapes[name]) for name in group}
        layers.append(GatedLayer(**arrays))
    return kind, layers


def _read_readout(readout: Any, size: int) -> Readout:
    if readout is None:
        return None, None
    if base := torch_class(readout, ("Linear",)):
        readout = module_weights(readout, base)
    elif isinstance(readout, eqx.nn.Linear):
        readout = readout.weight, readout.bias
    elif callable(readout):
        raise TypeError(f"readout is a {type(readout).__name__}, but a Linear was expected")
    if isinstance(readout, Mapping):
        readout = stored_weights(readout)
        if readout.keys() - {"bias"} != {"weight"}:
            raise ValueError(f"readout holds {list(readout)}, but weight and bias were expected")
        readout = readout["weight"], readout.get("bias")
    weight, bias = readout if _is_pair(readout) else (readout, None)
    weight = _convert("the weight of readout", weight, ("m", size))
    m = weight.shape[-2]
    return weight, _convert("the bias of readout", np.zeros(m) if bias is None else bias, (m,))


def _is_pair(readout: Any) -> bool:
    """Tell `(weight, bias)` from a matrix of two rows."""
    if not (isinstance(readout, tuple | list) and len(readout) == 2):
        return False
    first = readout[0]
    return (first.ndim if hasattr(first, "ndim") else np.ndim(first)) > 1


def _convert(name: str, value: Any, shape: tuple[int | str, ...]) -> Array:
    return as_array(name, as_numpy(value), shape, float_dtype())


def _plain_network(
    layers: list[GatedLayer], activation: str, weight: Array | None, bias: Array | None
) -> Elman | LayeredNetwork:
    if len(layers) == 1:
        (only,) = layers
        A, B, hidden_bias = only.weight_hh, only.weight_ih, only.bias_ih + only.bias_hh
        return Elman.from_weights(A, B, weight, 0.0, hidden_bias, bias, activation)
    named, links, last = {}, [], INPUT
    for index, layer in enumerate(layers):
        name, size = f"layer{index + 1}", layer.weight_hh.shape[-1]
        named[name] = Layer(size, activation, bias=layer.bias_ih + layer.bias_hh)
        links += [Link(last, name, 0, layer.weight_ih), Link(name, name, 1, layer.weight_hh)]
        last = name
    if weight is not None:
        named["readout"] = Layer(weight.shape[-2], "identity", bias=bias)
        links.append(Link(last, "readout", 0, weight))
        last = "readout"
    return LayeredNetwork(layers[0].weight_ih.shape[-1], named, links, last)
