"""The wiring of a layered network."""

import collections
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionStyle, FancyArrowPatch, Patch
from matplotlib.path import Path

from ...networks.graph import INPUT
from ...networks.layered import LayeredNetwork
from .style import BLACK, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, axes, legend

_PARTS = {"input": GREY, "front": SKY, "recurrent core": ORANGE, "between": PURPLE, "back": GREEN}
_LINKS: dict[str, dict[str, Any]] = {
    "no delay": {"color": BLACK, "linestyle": "-"},
    "delayed": {"color": VERMILION, "linestyle": "--"},
}


def graph(network: Any, ax: Axes | None = None) -> Axes:
    """Draw a layered or Elman network: a column for each stage, and a colour for each part."""
    if not hasattr(network, "as_layered"):
        kind = type(network).__name__
        raise TypeError(f"network is a {kind}, but a layered or Elman network was expected")
    network = network.as_layered()
    stages = [(INPUT,), *network.stages]
    places = {
        name: np.array([column, (len(stage) - 1) / 2 - row])
        for column, stage in enumerate(stages)
        for row, name in enumerate(stage)
    }
    tallest = max(map(len, stages))
    ax = axes(ax, (1.7 * len(stages) + 1.8, 1.3 * tallest + 2))
    parts = _parts(network)
    boxes = {name: _draw_layer(ax, network, name, places[name], parts[name]) for name in places}
    delays = collections.defaultdict(list)
    for link in network.links:
        delays[link.source, link.target, link.delay > 0].append(link.delay)
    heights = [
        _draw_link(ax, places[source], places[target], boxes[source], boxes[target], steps)
        for (source, target, _), steps in delays.items()
    ]
    low, high = min(*heights, (1 - tallest) / 2), max(*heights, (tallest - 1) / 2)
    ax.set(xlim=(-0.5, len(stages) - 0.5), ylim=(low - 0.35, high + 0.35), yticks=[])
    ax.set(xticks=range(1, len(stages)), xlabel="firing stage")
    ax.spines[:].set_visible(False)
    keys = [Patch(**_fill(part), label=part) for part in _PARTS if part in parts.values()]
    legend(ax, keys + [Line2D([], [], **style, label=kind) for kind, style in _LINKS.items()])
    return ax


def _parts(network: LayeredNetwork) -> dict[str, str]:
    front, cores, between, back = network.split
    groups = (INPUT,), front, sum(cores, ()), between, back
    return {name: part for part, names in zip(_PARTS, groups, strict=True) for name in names}


def _fill(part: str) -> dict[str, Any]:
    return {"facecolor": 0.6 + 0.4 * np.array(to_rgba(_PARTS[part])), "edgecolor": _PARTS[part]}


def _draw_layer(ax: Axes, network: LayeredNetwork, name: str, place: np.ndarray, part: str) -> Any:
    lines = [name + " (y)" * (name == network.output), str(network.in_size)]
    if name != INPUT:
        layer, kinds = network.layers[name], network.graph.activations[name].kinds
        lines[1] = f"{layer.size} {kinds[0] if len(kinds) == 1 else 'mixed'}"
        if layer.alpha is not None and np.any(layer.alpha):
            lines.append(
                f"α = {float(layer.alpha):.3g}" if np.ndim(layer.alpha) == 0 else "α varies"
            )
    box = {"boxstyle": "round,pad=0.5", **_fill(part)}
    # Arrows are cut at the box, which must therefore be laid out before them.
    text = ax.text(
        place[0], place[1], "\n".join(lines), ha="center", va="center", bbox=box, zorder=2
    )
    return text.get_bbox_patch()


def _draw_link(
    ax: Axes, start: np.ndarray, end: np.ndarray, source: Any, target: Any, delays: list[int]
) -> float:
    """Draw an arrow that bends around the layers on its way. Return the height of its middle."""
    style = {"arrowstyle": "-|>", "mutation_scale": 16, "zorder": 3, "linewidth": 1.3}
    style |= _LINKS["delayed" if delays[0] else "no delay"]
    along = end - start
    if source is target:
        # Two halves, since a curve with both ends in the box would not be cut at it.
        corners = start + np.array([[-0.08, 0], [-0.35, 0.45], [0, 0.45], [0.35, 0.45], [0.08, 0]])
        route, middle = Path(corners, [Path.MOVETO, *[Path.CURVE3] * 4]), corners[2]
    else:
        # Links bend to their right: forward ones pass below the layers, and backward ones above.
        length = np.linalg.norm(along)
        bend = 0 if along[0] == 1 and not delays[0] else 0.3 + 0.08 * length + 0.1 * bool(delays[0])
        middle = (start + end) / 2 + bend * np.array([along[1], -along[0]]) / length
        route = Path(
            [start, 2 * middle - (start + end) / 2, end], [Path.MOVETO, *[Path.CURVE3] * 2]
        )
    ax.add_patch(
        FancyArrowPatch(
            tuple(start),
            tuple(end),
            connectionstyle=_Route(ax, route),
            patchA=source,
            patchB=target,
            **style,
        )
    )
    if delays[0]:
        text = "delay " + ", ".join(map(str, sorted(delays)))
        backing = {"facecolor": "w", "edgecolor": "none", "pad": 1}
        x, y = middle
        ax.text(x, y, text, ha="center", va="center", size="small", bbox=backing, zorder=4)
    return middle[1]


class _Route(ConnectionStyle.Arc3):
    """A curve in data coordinates. Matplotlib's own are in pixels, and cannot loop."""

    def __init__(self, ax: Axes, path: Path):
        super().__init__()
        self.ax, self.path = ax, path

    def connect(self, posA: Any, posB: Any) -> Path:
        return self.ax.transData.transform_path(self.path)
