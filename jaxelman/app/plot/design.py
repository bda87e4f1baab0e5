"""A designed input, with its response and its target."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ...core.checks import require_single, require_type
from ...studies.design.design import Design
from ...studies.optimise.sensitivity import as_rows
from .style import COLOURS, GREY, axes, chosen, colour, legend

_MOST_TARGET_MARKS = 128


def design(
    design: Design, ax: Axes | None = None, *, channels: Sequence[int] | None = None
) -> Axes:
    """Draw one period of the response with its target, and the input in a strip beneath.

    Args:
        design: One result of `design_input`. Index a batch first.
        ax: Where to draw. The strip takes the lowest third of its place, as new axes.
        channels: Which outputs. All by default.

    Returns:
        The axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]])
        design = je.design_input(neuron, [0.5, -0.5], key=jax.random.key(0))
        assert len(je.plot.design(design).figure.axes) == 2
        ```
    """
    require_type("design", design, Design)
    require_single("design", design.loss.shape)
    outputs = np.asarray(as_rows(design.orbit.outputs))
    channels = chosen("channels", channels, outputs.shape[1])
    ax = axes(ax, (7.5, 5))
    steps = np.arange(len(outputs))
    ring = {"linestyle": "", "marker": "o", "markersize": 6, "markerfacecolor": "none"}
    for place, channel in enumerate(channels):
        label = f"output {channel}" if len(channels) <= len(COLOURS) else None
        ax.plot(steps, outputs[:, channel], color=colour(place), label=label)
        if design.target is not None:
            every = math.ceil(len(steps) / _MOST_TARGET_MARKS)
            wanted = np.asarray(design.target[:, channel])
            counted = steps[~np.isnan(wanted)][::every]
            ax.plot(counted, wanted[counted], color=colour(place), **ring)
    keys = [] if design.target is None else [Line2D([], [], color=GREY, label="target", **ring)]
    legend(ax, ax.get_legend_handles_labels()[0] + keys)
    verdict = "" if design.stable else ", not a stable response from rest"
    ax.set(ylabel="response", title=f"Designed input: loss {design.loss:.3g}{verdict}")
    ax.tick_params(labelbottom=False)
    _draw_inputs(_strip_beneath(ax), np.asarray(design.inputs))
    return ax


def _strip_beneath(ax: Axes) -> Axes:
    if (place := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position((left, bottom + 0.36 * height, width, 0.64 * height))
        return ax.figure.add_axes((left, bottom, width, 0.32 * height), sharex=ax)
    grid = place.subgridspec(2, 1, height_ratios=(2, 1))
    ax.set_subplotspec(grid[0])
    return ax.figure.add_subplot(grid[1], sharex=ax)


def _draw_inputs(ax: Axes, inputs: np.ndarray) -> None:
    for channel, values in enumerate(inputs.T):
        label = f"input {channel}" if inputs.shape[1] <= len(COLOURS) else None
        ax.plot(values, drawstyle="steps-mid", color=colour(channel), label=label)
    ax.set(xlabel="step $k$", ylabel="input")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    legend(ax)
