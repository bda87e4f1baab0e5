"""Branches of orbits as a bifurcation diagram, and curves of bifurcations in two parameters."""

from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import ArrayLike, Float, PyTree
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ...dynamics.continuation.branch import Branch, Branches
from .style import BLACK, GREEN, GREY, ORANGE, PURPLE, axes, chosen, colour, label, legend

Measure = Callable[[PyTree], ArrayLike]
Across = Float[np.ndarray, " rows"]
Upwards = Float[np.ndarray, "rows lines"]

_MARKERS = {
    "fold": "o",
    "branch_point": "s",
    "period_doubling": "D",
    "neimark_sacker": "^",
    "hopf": "v",
    "cusp": "*",
    "kink": "X",
}
# A regime map has none of these, so the curves show on it.
_CURVES = {
    "fold": BLACK,
    "period_doubling": PURPLE,
    "neimark_sacker": GREEN,
    "hopf": GREEN,
    "branch_point": ORANGE,
}


def branches(
    branches: Branch | Branches | Iterable[Branch],
    ax: Axes | None = None,
    *,
    output: int = 0,
    measure: Measure | None = None,
) -> Axes:
    """Draw branches with their stable parts solid, their unstable parts dashed, and their events.

    A branch in one parameter shows an output once an input period, as `orbit_diagram` does. A curve
    in two lies in their plane. Give the axes of `orbit_diagram` or `regimes` to draw over those.

    Args:
        branches: From `continuation` or `bifurcation_diagram`, or a list of such branches.
        ax: Where to draw.
        output: Which output.
        measure: What to draw in its place, as a function of one solution.

    Returns:
        The axes.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        ax = je.plot.branches(je.continuation(build, {"gain": (-2, 0)}, at={"drive": 0.0}))
        assert {line.get_linestyle() for line in ax.lines} >= {"-", "--"}
        ```
    """
    listed, ax = as_list(branches), axes(ax)
    names = listed[0].varied
    if names[::-1] == (ax.get_xlabel(), ax.get_ylabel()):
        names = names[::-1]
    handles = _old_handles(ax)
    for number, branch in enumerate(filter(len, listed)):
        x, *y = (
            merged(
                branch, branch.parameters[name], [p.parameters[name] for p in branch.bifurcations]
            )
            for name in names
        )
        y = y[0][:, None] if y else _heights(branch, output, measure)
        handles |= draw_lines(ax, branch, x, y, _CURVES.get(branch.kind) or colour(number))
        handles |= draw_events(ax, branch, x, y)
    upwards = "measure" if measure else listed[0]._kind.height_label.format(output)
    label(ax, names[0], names[1] if len(names) == 2 else upwards)
    for text, handle in handles.items():
        handle.set_label(text)
    legend(ax, [*handles.values()])
    return ax


def draw_lines(ax: Axes, branch: Branch, x: Across, y: Upwards, shade: str) -> dict[str, Line2D]:
    counts_after = [point.unstable[1] for point in branch.bifurcations]
    stable, handles = merged(branch, branch.unstable, counts_after) == 0, {}
    points = np.flatnonzero(merged(branch, np.ones(len(branch)), [0] * len(counts_after)))
    gaps = [] if branch.gap is None else [points[branch.gap]]
    changes = np.union1d(np.flatnonzero(np.diff(stable)) + 1, gaps).astype(int)
    for first, last in zip([0, *changes], [*changes, len(x)], strict=True):
        rows = slice(first, last + (last not in gaps))
        word, style, width = ("stable", "-", 1.6) if stable[first] else ("unstable", "--", 1.0)
        ax.plot(x[rows], y[rows], style, c=shade, lw=width)
        handles[word] = Line2D([], [], linestyle=style, c=GREY)
    if len(branch.varied) == 2:
        return {f"{_words(branch.kind)} curve": Line2D([], [], c=shade)}
    return handles


def draw_events(ax: Axes, branch: Branch, x: Across, y: Upwards) -> dict[str, Line2D]:
    handles = {}
    for earlier, point in enumerate(branch.bifurcations):
        row, size = np.add(point.index, earlier), 9 if point.kind == "cusp" else 5
        places, marker = np.full(y.shape[1], x[row]), _MARKERS[point.kind]
        (marks,) = ax.plot(places, y[row], marker, ms=size, mec=BLACK, mfc="white", zorder=3)
        handles[_words(point.kind)] = marks
    return handles


def merged(branch: Branch, at_points: np.ndarray, at_events: list) -> np.ndarray:
    """Values at the points and at the events of a branch, in their order along it."""
    indices = np.array([point.index for point in branch.bifurcations], int)
    return np.insert(at_points, indices, np.reshape(at_events, (-1, *at_points.shape[1:])), 0)


def as_list(branches: object) -> list[Branch]:
    if isinstance(branches, Branch):
        return [branches]
    if not isinstance(branches, Branches | list | tuple):
        raise TypeError(
            f"branches is a {type(branches).__name__}, but a Branch or a list was expected"
        )
    listed = [branch for item in branches for branch in as_list(item)]
    if len(varied := {frozenset(branch.varied) for branch in listed}) != 1:
        raise ValueError(
            f"branches vary {sorted(map(sorted, varied))}, but one set of parameters was expected"
        )
    return listed


def _heights(branch: Branch, output: int, measure: Measure | None) -> Upwards:
    """What is drawn upwards at each point and each event, in order."""
    solutions, points = branch.solutions, branch.bifurcations
    if measure is not None:
        rows = np.array([np.ravel(measure(solutions[row])) for row in range(len(branch))])
        at_events = [np.ravel(measure(point.solution)) for point in points]
    else:
        heights = branch._kind.heights(solutions)
        (channel,) = chosen("output", output, heights.shape[-1])
        rows = heights[..., channel]
        at_events = [branch._kind.heights(point.solution)[..., channel] for point in points]
    # Where a doubled orbit has halved, each value is there twice.
    return merged(branch, rows, [np.resize(row, rows.shape[1]) for row in at_events])


def _old_handles(ax: Axes) -> dict:
    """The entries of the legend that the axes have already."""
    if (old := ax.get_legend()) is None:
        return {}
    return {
        text.get_text(): handle for text, handle in zip(old.texts, old.legend_handles, strict=True)
    }


def _words(kind: str) -> str:
    return {"neimark_sacker": "Neimark-Sacker", "hopf": "Hopf"}.get(kind, kind.replace("_", " "))
