"""What the plots share: colours, axes, legends, and the choice of what to draw."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from ...core.checks import as_count
from ...core.text import printable

# The palette of Okabe and Ito, with its faint yellow last.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442"
BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, BLACK, YELLOW = COLOURS
GREY, LIGHT_GREY = "#777777", "#DDDDDD"
MARKERS = "osD^vPX*"


def axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    """The given axes, or those of a new figure."""
    if ax is None:
        import matplotlib.pyplot as plt  # not at the top: callers with axes need no backend

        return plt.subplots(layout="constrained", figsize=size)[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax is a {type(ax).__name__}, but matplotlib axes were expected")
    return ax


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def label(ax: Axes, across: str, upwards: str) -> None:
    """Name the axes with users' words, as typed."""
    ax.set_xlabel(printable(across), parse_math=False)
    ax.set_ylabel(printable(upwards), parse_math=False)


def legend(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    """A legend beside the axes, where it hides nothing. A long one is left out."""
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    if 0 < len(handles) <= 2 * len(COLOURS):
        place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
        ax.legend(handles=handles, frameon=False, **place)


def chosen(name: str, indices: Sequence[int] | int | None, size: int) -> list[int]:
    """Check a choice among `size` channels. None chooses all."""
    if indices is None:
        return list(range(size))
    picked = [as_count(f"an entry of {name}", index, 0) for index in np.ravel(indices)]
    if not picked or max(picked) >= size:
        raise ValueError(f"{name} is {indices}, but numbers from 0 to {size - 1} were expected")
    return picked


def neuron_name(neuron: int) -> str:
    return f"$x_{{{neuron}}}$"


def as_plane(neurons: Sequence[int], size: int) -> list[int]:
    """Check the choice of the neurons along the two axes."""
    plane = chosen("neurons", neurons, size)
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(f"neurons is {neurons}, but two different neurons were expected")
    return plane


def plane_or_line(neurons: Sequence[int] | None, size: int) -> list[int]:
    """`as_plane`, where None chooses the first two neurons, or the only one."""
    return list(range(min(size, 2))) if neurons is None else as_plane(neurons, size)


def in_plane(states: Float[np.ndarray, "K n"], plane: list[int]) -> Float[np.ndarray, "K 2"]:
    """Where states are drawn. A line lies at the height 0."""
    return np.pad(states[:, plane], ((0, 0), (0, 2 - len(plane))))


def name_axes(ax: Axes, plane: list[int], title: str) -> None:
    """Label the axes of a plane or a line of neurons."""
    ax.set(xlabel=neuron_name(plane[0]), title=title)
    if len(plane) == 2:
        ax.set_ylabel(neuron_name(plane[1]))
    else:
        ax.set_yticks([])
