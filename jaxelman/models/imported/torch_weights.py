"""The weights that a PyTorch layer computes with, which need not be those that it stores.

Pruning, `weight_norm`, `spectral_norm` and parametrizations store other tensors, and form the
weights anew in each forward pass. Whatever else would change a layer's outputs is refused.
"""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.internals import torch_forward_hooks

if TYPE_CHECKING:
    from torch.nn import Module
else:
    Module = object  # PyTorch is imported only once the user has handed us a module

Tensors = dict[str, Any]  # by name: PyTorch's tensors, or anything that NumPy converts

RECURRENT = "RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"
# The methods through which a call reaches the weights.
_FORWARD_METHODS = "__call__", "_call_impl", "forward", "permute_hidden", "_update_flat_weights"


def torch_class(module: object, names: tuple[str, ...]) -> type | None:
    """The class of `torch.nn` with one of these names that `module` is an instance of."""
    for base in type(module).__mro__:
        if base.__module__.startswith("torch.nn.modules.") and base.__name__ in names:
            return base
    return None


def module_weights(module: Module, base: type) -> Tensors:
    """The weights that the next call of a recurrent or linear layer would use, as NumPy arrays."""
    name = base.__name__
    for method in filter(lambda method: hasattr(base, method), _FORWARD_METHODS):
        if inspect.getattr_static(module, method) is not inspect.getattr_static(base, method):
            raise TypeError(
                f"the module is a {type(module).__name__} with its own {method}, but only "
                f"PyTorch's {name} can be imported; write its step in JAX, for from_step"
            )
    if getattr(module, "bidirectional", False):
        raise ValueError("a bidirectional network reads future inputs, so it has no step to import")
    if getattr(module, "dropout", 0) and module.training and module.num_layers != 1:
        raise ValueError(f"the {name} applies random dropout in training mode; call .eval() first")
    _run_weight_hooks(module, name)
    first, second = (_read_weights(module, name) for _ in range(2))
    for key in first:
        if not np.array_equal(first[key], second[key], equal_nan=True):
            raise ValueError(
                f"a parametrization gives the {name} another {key} in each call; call .eval() "
                "first, or remove it with torch.nn.utils.parametrize.remove_parametrizations"
            )
    return first


def _run_weight_hooks(module: Module, name: str) -> None:
    """Bring the weights up to date as a forward pass does, and refuse any other hook."""
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    before, after = torch_forward_hooks(module)
    known = BasePruningMethod | SpectralNorm | WeightNorm
    others = [("forward pre-hook", hook) for hook in before if not isinstance(hook, known)]
    others += [("forward hook", hook) for hook in after]
    if others:
        kind, hook = others[0]
        raise ValueError(
            f"the {name} has the {kind} {getattr(hook, '__name__', type(hook).__name__)}, which "
            "may change what it computes; remove it, or pass the state dict if it only observes"
        )
    training = [part for part in module.modules() if part.training]
    for part in [*training, *before] if module.training else training:
        if type(part).__name__.endswith("SpectralNorm"):
            raise ValueError(
                f"spectral_norm changes the weights of the {name} in each call in training mode; "
                "call .eval() first"
            )
    for hook in before:
        hook(module, ())


def _read_weights(module: Module, name: str) -> Tensors:
    if name == "Linear":
        keys = ["weight", "bias"]
    else:
        keys = ["weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"]
    if layers := getattr(module, "num_layers", 0):
        keys = [f"{key}_l{index}" for index in range(layers) for key in keys]
    tensors = {key: getattr(module, key, None) for key in keys}
    return {key: as_numpy(tensor) for key, tensor in tensors.items() if tensor is not None}


def stored_weights(state_dict: Mapping[str, Any]) -> Tensors:
    """A state dict whose pruned or normalised weights are multiplied out, as in evaluation mode."""
    tensors = {str(key): as_numpy(value) for key, value in state_dict.items()}
    for key in tensors:
        if "parametrizations." in key:
            raise ValueError(
                f"the state dict holds {key}, but not the code of that parametrization (such as "
                "orthogonal, weight_norm or spectral_norm); pass the module itself"
            )
    for suffixes, combine in (
        (("_orig", "_mask"), np.multiply),
        (("_orig", "_u", "_v"), _spectral_norm),
        (("_g", "_v"), _weight_norm),
    ):
        for name in [key.removesuffix(suffixes[0]) for key in tensors]:
            if all(name + suffix in tensors for suffix in suffixes):
                parts = (np.asarray(tensors.pop(name + suffix)) for suffix in suffixes)
                tensors[name] = combine(*parts)
    return tensors


def _weight_norm(size: np.ndarray, direction: np.ndarray) -> np.ndarray:
    axes = tuple(axis for axis in range(direction.ndim) if not size.ndim or size.shape[axis] == 1)
    return size * direction / np.sqrt(np.square(direction).sum(axes, keepdims=True))


def _spectral_norm(weight: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    rows = weight if len(weight) == len(left) else weight.T
    return weight / (left @ rows.reshape(len(left), -1) @ right)


def as_numpy(value: Any) -> Any:
    """A copy of a PyTorch tensor as a NumPy array. Anything else is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu().to_dense()
    # NumPy has no bfloat16. Complex values stay so, to be refused by name.
    return (value.double() if value.is_floating_point() else value).numpy().copy()
