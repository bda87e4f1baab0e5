"""The parameters that the command line can vary in a model, and the report of a sweep."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Array, ArrayLike, Float

from ..files.model_files import Model
from ..files.numbers import parse_number
from ..models.base import Parameter
from ..models.delayed import AbstractDelayedNetwork
from ..studies.sweeps.members import Network
from .analysis.output import table as text_table

MAX_POINTS = 10**8  # a table of some 3 GB


def parse_grid(texts: Sequence[str], model: Model) -> dict[str, np.ndarray]:
    """Read each `NAME=START:STOP:COUNT` or `NAME=VALUE,VALUE,...`."""
    return _parse_each(texts, model, _parse_values)


def parse_range(
    texts: Sequence[str], model: Model
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Read one `NAME=LOW:HIGH` and any `NAME=VALUE`, as the ranges and `at` of a continuation."""
    given = _parse_each(texts, model, _parse_ends)
    ranges = {name: ends for name, ends in given.items() if len(ends) == 2}
    if len(ranges) != 1:
        raise ValueError(f"--vary gives {len(ranges)} ranges, but one NAME=LOW:HIGH was expected")
    if model.inputs is None and (names := ranges.keys() & {"amplitude", "offset"}):
        raise ValueError(
            f"--vary {names.pop()} changes a delayed network's history, which moves no "
            f"equilibrium; give a range to one of {', '.join(model.network.scalable_parameters())}"
        )
    return ranges, {name: values[0] for name, values in given.items() if name not in ranges}


def _parse_each(
    texts: Sequence[str], model: Model, parse: Callable[[str, int], np.ndarray]
) -> dict[str, np.ndarray]:
    parameters = model.network.scalable_parameters()
    declared = list(parameters)
    names = [*declared[:1], "amplitude", "offset", *declared[1:]]  # the usual three come first
    grid = {}
    for text in texts:
        name, _, values = (part.strip() for part in text.partition("="))
        try:
            if name not in names or name in grid:
                raise ValueError(f"this model can vary {', '.join(names)}, each once")
            room = MAX_POINTS // math.prod(map(len, grid.values()))
            grid[name] = parse(values, room)
            if name in parameters:
                _require_range(name, grid[name], parameters[name])
        except ValueError as error:
            raise ValueError(f"--vary {text}: {error}") from None
    return grid


def _parse_ends(text: str, _room: int) -> Float[np.ndarray, " count"]:
    try:
        values = np.array([*map(parse_number, text.split(":"))])
    except ValueError:
        values = np.zeros(0)
    if not (1 <= len(values) <= 2 and np.isfinite(values).all()):
        raise ValueError("write a range as LOW:HIGH, or one value to hold, in finite numbers")
    return values


def _parse_values(text: str, room: int) -> Float[np.ndarray, " count"]:
    try:
        if ":" in text:
            start, stop, last = text.split(":")
            values, count = [parse_number(start), parse_number(stop)], int(last)
        else:
            values = [*map(parse_number, text.split(","))]
            count = len(values)
    except ValueError:
        raise ValueError("write the values as START:STOP:COUNT, or with commas between") from None
    if not 1 <= count <= room:
        raise ValueError(f"the grid must have 1 to {MAX_POINTS:,} points; change the count")
    if not np.isfinite(values).all():
        raise ValueError("the values must be finite")
    return np.linspace(values[0], values[1], count) if ":" in text else np.array(values)


def _require_range(name: str, values: np.ndarray, parameter: Parameter) -> None:
    low, high = parameter.low, parameter.high
    if not low <= values.min() <= values.max() < high:
        allowed = f"stay in [{low:g}, {high:g})" if high < math.inf else f"be at least {low:g}"
        raise ValueError(f"{name} must {allowed}")


def builder(model: Model) -> Callable[..., tuple[Network, ArrayLike]]:
    """The `build` function for `sweep_grid` and `continuation`."""
    parameters, drive = model.network.scalable_parameters(), _drive(model)

    def build(
        amplitude: ArrayLike = 1, offset: ArrayLike = 0, **others: Array
    ) -> tuple[Network, ArrayLike]:
        network = model.network
        for name, value in others.items():
            network = parameters[name].apply(network, value)
        return network, amplitude * drive + offset

    return build


def _drive(model: Model) -> np.ndarray:
    """A discrete network's inputs, or a delayed one's history."""
    if not isinstance(model.network, AbstractDelayedNetwork):
        return np.asarray(model.inputs)
    # Equal entries would keep a symmetric network on its diagonal.
    uneven = np.linspace(1, 0.5, model.network.size)
    return uneven if model.histories is None else model.histories[0]


def count_regimes(table: xr.Dataset) -> str:
    """How many members have each regime."""
    counts = table["regime"].to_series().value_counts()
    axes = " × ".join(f"{size} {name}" for name, size in table["regime"].sizes.items())
    rows = [[str(name), f"{n:,}", f"{n / counts.sum():.1%}"] for name, n in counts.items()]
    return f"{counts.sum():,} networks: {axes}\n" + text_table(["regime", "count", "share"], rows)
