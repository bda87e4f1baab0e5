"""The parameters that `jaxelman sweep` can vary in a model, and its report."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import equinox as eqx
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from ..files.model_files import Model
from ..models.delayed import AbstractDelayedNetwork
from ..models.imported.gated import GatedNetwork
from ..models.layered.graph import INPUT
from ..models.layered.network import LayeredNetwork
from .analysis.output import table as text_table

MAX_POINTS = 10**8
_FACTORS = "alpha", "gamma"


def parse_grid(texts: Sequence[str], model: Model) -> dict[str, np.ndarray]:
    """Read each `NAME=START:STOP:COUNT` or `NAME=VALUE,VALUE,...`."""
    names = ["gain", "amplitude", "offset"]
    names += [name for name in (*_FACTORS, "delays", "decay") if hasattr(model.network, name)]
    grid = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        try:
            if name not in names or name in grid:
                raise ValueError(f"this model can vary {', '.join(names)}, each once")
            room = MAX_POINTS // math.prod(map(len, grid.values()))
            grid[name] = _checked(name, _parse_values(values, room))
        except ValueError as error:
            raise ValueError(f"--vary {text}: {error}") from None
    return grid


def _parse_values(text: str, room: int) -> Float[np.ndarray, " count"]:
    try:
        if ":" in text:
            start, stop, last = text.split(":")
            values, count = [_number(start), _number(stop)], int(last)
        else:
            values = [*map(_number, text.split(","))]
            count = len(values)
    except (ValueError, ZeroDivisionError):
        raise ValueError("write the values as START:STOP:COUNT, or with commas between") from None
    if not 1 <= count <= room:
        raise ValueError(f"the grid must have 1 to {MAX_POINTS:,} points; change the count")
    if not np.isfinite(values).all():
        raise ValueError("the values must be finite")
    return np.linspace(values[0], values[1], count) if ":" in text else np.array(values)


def _number(text: str) -> float:
    return float(Fraction(text) if "/" in text else text)


def _checked(name: str, values: np.ndarray) -> np.ndarray:
    if name in _FACTORS and not 0 <= values.min() <= values.max() < 1:
        raise ValueError(f"{name} must stay in [0, 1); end the range at 0.99, say")
    if name in ("delays", "decay") and values.min() < 0:
        raise ValueError(f"{name} must not be negative")
    return values


def builder(model: Model) -> Callable[..., tuple[Any, Any]]:
    """The `build` function for `sweep_grid`."""
    drive = model.inputs
    if isinstance(model.network, AbstractDelayedNetwork):
        # Equal entries would keep a symmetric network on its diagonal.
        uneven = np.linspace(1, 0.5, model.network.size)
        drive = uneven if model.histories is None else model.histories[0]

    def build(amplitude: Any = 1, offset: Any = 0, **others: Array) -> tuple[Any, Any]:
        network = model.network
        for name, value in others.items():
            network = _varied(network, name, value)
        return network, amplitude * drive + offset

    return build


def _varied(network: Any, name: str, value: Array) -> Any:
    def where(network: Any) -> list[Array]:
        return _recurrent_weights(network) if name == "gain" else [getattr(network, name)]

    return eqx.tree_at(
        where, network, replace_fn=lambda old: value if name in _FACTORS else value * old
    )


def _recurrent_weights(network: Any) -> list[Array]:
    if isinstance(network, LayeredNetwork):
        links = network.weights.items()
        return [weight for (source, _, delay), weight in links if delay and source != INPUT]
    if isinstance(network, GatedNetwork):
        return [layer.weight_hh for layer in network.layers]
    return [network.W if isinstance(network, AbstractDelayedNetwork) else network.A]


def count_regimes(table: xr.Dataset) -> str:
    """How many members have each regime."""
    counts = table["regime"].to_series().value_counts()
    axes = " × ".join(f"{size} {name}" for name, size in table["regime"].sizes.items())
    rows = [[str(name), f"{n:,}", f"{n / counts.sum():.1%}"] for name, n in counts.items()]
    return f"{counts.sum():,} networks: {axes}\n" + text_table(["regime", "count", "share"], rows)
