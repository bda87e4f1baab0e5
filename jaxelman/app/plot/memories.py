"""The recall of a memory over time."""

from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from ...core.checks import require_single, require_type
from ...studies.memories.recall import Recall
from .style import BLACK, GREY, LIGHT_GREY, axes, colour, legend

_NAMED_PATTERNS = 3


def recall(
    recall: Recall, ax: Axes | None = None, *, of: Literal["overlaps", "states"] | None = None
) -> Axes:
    """Draw a recall against time.

    Args:
        recall: One result of `recall`. Index a batch first.
        ax: Where to draw.
        of: The overlap with each stored pattern, or the state of each neuron. The default is the
            overlaps, if any patterns are known.

    Returns:
        The axes.

    Example:
        ```python
        memory = je.memorize([[[1, -1]], [[1, 1, -1]]])
        ax = je.plot.recall(je.recall(memory, [[1, -1], None]))
        assert ax.get_ylabel() == "overlap"
        ```
    """
    require_type("recall", recall, Recall)
    require_single("recall", recall.index.shape)
    choices = ("overlaps", "states") if recall.overlaps.size else ("states",)
    if of not in (None, *choices):
        raise ValueError(f"of is {of!r}, but {' or '.join(map(repr, choices))} was expected")
    ax = axes(ax)
    (_draw_overlaps if (of or choices[0]) == "overlaps" else _draw_states)(ax, recall)
    ax.set(xlabel="time $t$", xlim=(0, float(recall.ts[-1])), title=f"Recall: {recall.outcome}")
    return ax


def _draw_overlaps(ax: Axes, recall: Recall) -> None:
    overlaps = np.asarray(recall.overlaps).T
    ax.axvspan(0, float(recall.release), color=LIGHT_GREY, label="cue held")
    for place, pattern in enumerate(np.argsort(-abs(overlaps[:, -1]))):
        if place < _NAMED_PATTERNS:
            style = {"color": colour(place), "zorder": 3, "label": f"pattern {pattern}"}
        else:
            label = "others" if place == _NAMED_PATTERNS else None
            style = {"color": GREY, "linewidth": 0.6, "label": label}
        ax.plot(recall.ts, overlaps[pattern], **style)
    ax.set_ylabel("overlap")
    legend(ax)


def _draw_states(ax: Axes, recall: Recall) -> None:
    states = np.asarray(recall.states).T
    edge = float(np.max(abs(states), where=np.isfinite(states), initial=1))
    neurons = np.arange(len(states))
    mesh = ax.pcolormesh(recall.ts, neurons, states, cmap="RdBu_r", vmin=-edge, vmax=edge)
    mesh.set_rasterized(True)
    sizes = np.array([field.shape[-1] for field in recall.patterns])
    for end in sizes.cumsum()[:-1]:
        ax.axhline(end - 0.5, color=BLACK, linewidth=1)
    ax.axvline(float(recall.release), color=BLACK, linestyle="--", linewidth=1)
    ax.set_yticks(sizes.cumsum() - (sizes + 1) / 2, [f"field {k}" for k in range(len(sizes))])
    ax.set(ylabel="neurons", ylim=(len(states) - 0.5, -0.5))
    ax.figure.colorbar(mesh, ax=ax, label="state")
