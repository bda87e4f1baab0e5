"""Oscillations with any real period."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from ...core.checks import as_count, require_single, require_type
from ...dynamics.oscillations.wave import Oscillation
from .orbits import chosen_rows, draw_lines
from .style import axes, legend

# Enough for a smooth line, and for the steep flanks of a wave with many harmonics.
_LEAST_POINTS, _POINTS_A_HARMONIC = 400, 4


def oscillation(
    wave: Oscillation,
    ax: Axes | None = None,
    *,
    of: Literal["outputs", "states"] = "outputs",
    channels: Sequence[int] | None = None,
    periods: int = 1,
) -> Axes:
    """Draw an oscillation against time: solid if it is stable, and otherwise dashed.

    Args:
        wave: One oscillation. Index a batch first.
        ax: Where to draw.
        of: Whether to draw `wave.outputs(t)` or `wave(t)`.
        channels: Which of their entries. All by default.
        periods: How many periods to show.

    Returns:
        The axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]])
        wave = je.oscillation(neuron, lambda t: jnp.cos(2 * jnp.pi * t / 7.3), period=7.3)
        assert len(je.plot.oscillation(wave, periods=2).lines) == 1
        ```
    """
    require_type("wave", wave, Oscillation)
    require_single("wave", wave.success.shape)
    if not wave.success:
        raise ValueError(f"wave holds nothing to draw ({wave.result})")
    periods, period = as_count("periods", periods), float(wave.period)
    points = periods * max(_LEAST_POINTS, _POINTS_A_HARMONIC * len(wave.harmonics))
    times = np.linspace(0, periods * period, points + 1)
    values = chosen_rows(of, wave.outputs(times), wave(times), len(times))
    ax, noun = axes(ax), of.removesuffix("s")
    draw_lines(ax, times, values, noun, channels, linestyle="-" if wave.stable else "--")
    kind = "Stable" if wave.stable else "Unstable"
    ax.set(xlabel="time $t$", ylabel=noun, title=f"{kind} oscillation of period {period:.6g}")
    legend(ax)
    return ax
