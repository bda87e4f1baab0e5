"""A fitted model against its data."""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ...core.checks import require_type
from ...studies.fit.fit import Fit
from .style import GREY, axes, chosen, colour, legend


def fit(
    fit: Fit,
    ax: Axes | None = None,
    *,
    channels: Sequence[int] | None = None,
    sequence: int = 0,
) -> Axes:
    """Draw the measured outputs as dots, and the model's free run as lines.

    Args:
        fit: What `fit` returns.
        ax: Where to draw.
        channels: Which outputs. All by default.
        sequence: Which of a batch or list of sequences, counted along its flattened axes.

    Returns:
        The axes.

    Example:
        ```python
        net, inputs = je.Elman(1, 1, 1, key=jax.random.key(0)), np.sin(np.arange(20.0))
        fitted = je.fit(net, inputs, 2 * inputs, key=jax.random.key(0), restarts=1, max_steps=9)
        assert len(je.plot.fit(fitted).lines) == 2
        ```
    """
    require_type("fit", fit, Fit)
    measured, predicted = (
        [one for y in jax.tree.leaves(ys) for one in np.reshape(np.asarray(y), (-1, *y.shape[-2:]))]
        for ys in (fit.outputs, fit.predictions)
    )
    (index,) = chosen("sequence", sequence, len(measured))
    channels = chosen("channels", channels, measured[0].shape[-1])
    ax = axes(ax, (8, 3.5))
    dots = {"linestyle": "", "marker": ".", "markersize": 5, "markeredgewidth": 0}
    for place, channel in enumerate(channels):
        data, model = measured[index][:, channel], predicted[index][:, channel]
        errors = (model - data)[~np.isnan(data)]
        label = f"output {channel}"
        if errors.size:
            label += f", RMSE {np.mean(errors**2) ** 0.5:.3g}"
        ax.plot(data, color=colour(place) if len(channels) > 1 else GREY, alpha=0.6, **dots)
        ax.plot(model, color=colour(place), linewidth=1.2, label=label)
    legend(
        ax, [Line2D([], [], color=GREY, label="data", **dots), *ax.get_legend_handles_labels()[0]]
    )
    which = f", sequence {index}" if len(measured) > 1 else ""
    ax.set(xlabel="step $k$", ylabel="output", title=f"Fitted model and its data{which}")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return ax
