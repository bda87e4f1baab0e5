"""The wiring of a layered network."""

import collections
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionStyle, FancyArrowPatch, Patch
from matplotlib.path import Path

from ...core.text import printable
from ...models.base import AbstractNetwork
from ...models.layered.graph import INPUT
from ...models.layered.network import LayeredNetwork
from ...models.offers import offers
from .style import BLACK, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, axes, legend

_PARTS = {"input": GREY, "front": SKY, "recurrent core": ORANGE, "between": PURPLE, "back": GREEN}
_LINKS: dict[str, dict[str, Any]] = {
    "no delay": {"color": BLACK, "linestyle": "-"},
    "delayed": {"color": VERMILION, "linestyle": "--"},
}
_ARROW: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 16, "zorder": 3, "linewidth": 1.3}
_BACKING = {"facecolor": "w", "edgecolor": "none", "pad": 1}
_LABEL: dict[str, Any] = dict(ha="center", va="center", size="small", bbox=_BACKING, zorder=4)
# Stages lie one unit apart. An arc keeps this far from a layer's middle, and from another's label.
_LAYER_ROOM, _LABEL_ROOM = 0.3, 0.25
_BENDS = np.outer(np.arange(16), [0.15, -0.15]).ravel()  # to try, from the straightest
_HIT_COST = 3  # more than the widest bend, so an arc never crosses a layer to stay flat


def graph(network: AbstractNetwork, ax: Axes | None = None) -> Axes:
    """Draw a layered or Elman network: a column for each stage, and a colour for each part.

    Args:
        network: One network that has `as_layered`.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        ax = je.plot.graph(je.Elman.from_weights([[0.5]], [[1.0]]))
        assert ax.get_xlabel() == "firing stage"
        ```
    """
    if not offers(network, "as_layered"):
        kind = type(network).__name__
        raise TypeError(f"network is a {kind}, but a layered or Elman network was expected")
    layered: LayeredNetwork = network.as_layered()  # pyright: ignore[reportAttributeAccessIssue]
    stages = [(INPUT,), *layered.stages]
    places = {
        name: np.array([column, (len(stage) - 1) / 2 - row])
        for column, stage in enumerate(stages)
        for row, name in enumerate(stage)
    }
    tallest = max(map(len, stages))
    ax = axes(ax, (1.7 * len(stages) + 1.8, 1.3 * tallest + 2))
    parts = _parts(layered)
    boxes = {name: _draw_layer(ax, layered, name, places[name], parts[name]) for name in places}
    delays = collections.defaultdict(list)
    for link in sorted(layered.links, key=lambda link: link.delay):
        delays[link.source, link.target, link.delay > 0].append(link.delay)
    middles = []
    for (source, target, _), steps in delays.items():
        if source == target:
            _draw_loop(ax, boxes[source], steps)
            middles.append(places[source] + [0, 0.45])
        else:
            others = [place for name, place in places.items() if name not in (source, target)]
            start, end = places[source], places[target]
            middles.append(_middle(start, end, others, middles))
            _draw_link(ax, [start, middles[-1], end], boxes[source], boxes[target], steps)
    heights = [middle[1] for middle in middles]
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


def _draw_layer(
    ax: Axes, network: LayeredNetwork, name: str, place: np.ndarray, part: str
) -> Patch:
    is_marked = name == network.output and name != "y"
    lines = [printable(name) + (" (y)" if is_marked else ""), str(network.in_size)]
    if name != INPUT:
        layer, kinds = network.layers[name], network.graph.activations[name].kinds
        lines[1] = f"{layer.size} {kinds[0] if len(kinds) == 1 else 'mixed'}"
        if layer.alpha is not None and np.any(layer.alpha):
            lines.append(
                f"α = {float(np.asarray(layer.alpha)):.3g}"
                if np.ndim(layer.alpha) == 0
                else "α varies"
            )
    box = {"boxstyle": "round,pad=0.5", **_fill(part)}
    # Arrows are cut at the box, which must therefore be laid out before them.
    text = ax.text(place[0], place[1], "\n".join(lines), ha="center", va="center", bbox=box)
    text.set(zorder=2, parse_math=False)
    patch = text.get_bbox_patch()
    assert patch is not None
    return patch


def _middle(start: np.ndarray, end: np.ndarray, layers: list, middles: list) -> np.ndarray:
    """The middle of a flat arc that misses the other layers, and the middles of other links."""
    along, t = end - start, np.linspace(0, 1, 41)[:, None]
    right = np.array([along[1], -along[0]]) / np.linalg.norm(along)

    def cost(bend: float) -> float:
        arc = start + t * along + 4 * t * (1 - t) * bend * right
        hits = sum((abs(arc - place) < _LAYER_ROOM).all(-1).any() for place in layers)
        crowding = sum((abs(arc[len(arc) // 2] - middle) < _LABEL_ROOM).all() for middle in middles)
        return _HIT_COST * hits + crowding + abs(bend)

    # Forward links prefer to pass below the layers, and backward ones above.
    bend = min(_BENDS, key=cost)
    return (start + end) / 2 + bend * right


def _draw_link(ax: Axes, points: list, source: Patch, target: Patch, delays: list[int]) -> None:
    start, middle, end = points
    arc = Path([start, 2 * middle - (start + end) / 2, end], [Path.MOVETO, *[Path.CURVE3] * 2])
    ends = {"patchA": source, "patchB": target, "connectionstyle": _Route(ax, path=arc)}
    style = _ARROW | _LINKS["delayed" if delays[0] else "no delay"]
    ax.add_patch(FancyArrowPatch(tuple(start), tuple(end), **ends, **style))
    if delays[0]:
        ax.annotate(_label(delays), tuple(middle), **_LABEL)


def _draw_loop(ax: Axes, box: Patch, delays: list[int]) -> None:
    """An arc on top of a layer's box. The box has no place yet, so keep it out of the layout."""
    style = _ARROW | _LINKS["delayed"] | {"connectionstyle": "arc3,rad=-1"}
    ax.annotate("", (0.75, 1), (0.25, 1), box, box, arrowprops=style, in_layout=False)
    ax.annotate(_label(delays), (0.5, 1), (0, 22), box, "offset points", in_layout=False, **_LABEL)


def _label(delays: list[int]) -> str:
    return "delay " + ", ".join(map(str, delays))


class _Route(ConnectionStyle.Arc3):
    """A curve in data coordinates. Matplotlib's own are in pixels."""

    def __init__(self, ax: Axes, path: Path):
        super().__init__()
        self.ax, self.path = ax, path

    def connect(self, posA: object, posB: object) -> Path:
        return self.ax.transData.transform_path(self.path)
