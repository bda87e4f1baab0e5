"""The table of a sweep, as a map of regimes or as an orbit diagram."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from ...core.text import printable
from .style import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    LIGHT_GREY,
    ORANGE,
    SKY,
    VERMILION,
    YELLOW,
    axes,
    chosen,
    label,
    legend,
)

_COLOURS = {
    "periodic": BLUE,
    "equilibrium": BLUE,
    "subharmonic": SKY,
    "quasiperiodic": YELLOW,
    "oscillating": ORANGE,
    "chaotic": VERMILION,
    "diverged": BLACK,
    "unresolved": GREY,
    "pending": LIGHT_GREY,
}


def regimes(table: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw a regime map, with the table's first axis across and its second upwards.

    Args:
        table: From a sweep over two parameters. Cut a larger one down with `table.sel`.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        neurons = je.Elman.from_weights(np.reshape([0.5, -2.0], (2, 1, 1)), [[1.0]])
        table = je.sweep(neurons, [[0.1]], coords={"weight": [0.5, -2.0]})
        ax = je.plot.regimes(table.expand_dims(amplitude=[0.1]))
        assert ax.get_ylabel() == "weight"
        ```
    """
    across, upwards = _parameters(table, 2)
    names = table["regime"].sortby([across, upwards]).compute()
    present = [name for name in _COLOURS if (names == name).any()]
    places = sum(place * (names.values == name) for place, name in enumerate(present))
    ax = axes(ax)
    ax.pcolormesh(
        _places(ax.xaxis, names[across].values),
        _places(ax.yaxis, names[upwards].values),
        np.transpose(places),
        cmap=ListedColormap([_COLOURS[name] for name in present]),
        vmin=-0.5,
        vmax=len(present) - 0.5,
        rasterized=True,
    )
    label(ax, across, upwards)
    legend(ax, [Patch(color=_COLOURS[name], label=name) for name in present])
    return ax


def orbit_diagram(table: xr.Dataset, ax: Axes | None = None, *, output: int = 0) -> Axes:
    """Draw an output once a period on the attractor, against the table's one parameter.

    Args:
        table: From a sweep with the option `samples`, such as `samples=64`.
        ax: Where to draw.
        output: Which output.

    Returns:
        The axes.

    Example:
        ```python
        neurons = je.Elman.from_weights(np.reshape([0.5, -2.0], (2, 1, 1)), [[1.0]])
        table = je.sweep(neurons, [[0.1]], coords={"weight": [0.5, -2.0]}, samples=4)
        assert je.plot.orbit_diagram(table).get_xlabel() == "weight"
        ```
    """
    (across,) = _parameters(table, 1)
    if "samples" not in table:
        raise ValueError("table has no samples to draw; sweep with samples=64")
    samples = table["samples"].values[..., chosen("output", output, table.sizes["output"])[0]]
    names, ax, handles = table["regime"].values, axes(ax), []
    parameter = _places(ax.xaxis, table[across].values)
    for name, colour in _COLOURS.items():
        if name != "diverged" and (shown := names == name).any():
            colour = GREEN if colour == YELLOW else colour  # yellow dots vanish on white
            places = parameter[shown].repeat(samples.shape[1])
            ax.plot(places, samples[shown].ravel(), ".", ms=1.5, mew=0, c=colour, rasterized=True)
            handles.append(Patch(color=colour, label=name))
    label(ax, across, f"output {output}, once a period")
    legend(ax, handles)
    return ax


def _parameters(table: xr.Dataset, count: int) -> list[str]:
    if not (isinstance(table, xr.Dataset) and "regime" in table):
        raise TypeError(f"table is a {type(table).__name__}, but a sweep's dataset was expected")
    names = [str(name) for name in table["regime"].dims]
    if len(names) != count:
        raise ValueError(f"table has the axes {names}, but {count} were expected; use table.sel")
    return names


def _places(axis: Axis, values: np.ndarray) -> np.ndarray:
    """Where a parameter's values lie on an axis. Names are written as typed, one unit apart."""
    if values.dtype.kind not in "OSTU":
        return values
    places = np.arange(len(values))
    axis.set_ticks(places, [printable(str(name)) for name in values], parse_math=False)
    return places
