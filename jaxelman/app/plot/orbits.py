"""Periodic orbits and their multipliers."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jaxtyping import Float, PyTree
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator

from ...core.checks import as_count, require_single, require_type
from ...dynamics.attractors.found import Orbits
from ...dynamics.orbits.orbit import Orbit
from ...dynamics.oscillations.wave import Oscillation
from ...dynamics.stability.floquet import Spectrum
from .style import (
    BLUE,
    COLOURS,
    GREY,
    MARKERS,
    VERMILION,
    axes,
    chosen,
    colour,
    legend,
)

_MOST_MARKED_STEPS = 64
# Multipliers further out than this are drawn at this distance, so that the circle stays visible.
_FARTHEST = 5
_MARGIN = 1.12  # room for the outermost marker


def orbit(
    orbit: Orbit,
    ax: Axes | None = None,
    *,
    of: Literal["outputs", "states"] = "outputs",
    channels: Sequence[int] | None = None,
    periods: int = 1,
) -> Axes:
    """Draw an orbit against the step k, closing the cycle.

    Args:
        orbit: One orbit. Index a batch first.
        ax: Where to draw.
        of: Whether to draw `orbit.outputs[k]` or `orbit.states[k]`.
        channels: Which of their entries. All by default.
        periods: How many periods to show.

    Returns:
        The axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]])
        ax = je.plot.orbit(je.periodic_orbit(neuron, [[1.0]]), periods=2)
        assert len(ax.lines) == 1
        ```
    """
    require_type("orbit", orbit, Orbit)
    require_single("orbit", orbit.success.shape)
    if not orbit.success:
        raise ValueError(f"orbit holds nothing to draw ({orbit.result})")
    values = _rows(orbit, of)
    steps = np.arange(as_count("periods", periods) * orbit.period + 1)
    ax = axes(ax)
    noun = of.removesuffix("s")
    draw_channels(ax, values[steps % orbit.period], noun, channels)
    ax.set(ylabel=noun, title=f"Orbit of period {orbit.period}")
    legend(ax)
    return ax


def orbits(
    found: Orbits,
    ax: Axes | None = None,
    *,
    of: Literal["outputs", "states"] = "outputs",
    channel: int = 0,
) -> Axes:
    """Draw all the orbits of a search against the step k: solid if stable, and otherwise dashed.

    Args:
        found: What `find_orbits` returns. Shorter orbits repeat, up to the longest period.
        ax: Where to draw.
        of: Whether to draw `orbit.outputs[k]` or `orbit.states[k]`.
        channel: Which of their entries.

    Returns:
        The axes.

    Example:
        ```python
        ax = je.plot.orbits(je.find_orbits(je.Elman.from_weights([[2.0]], [[1.0]]), [[0.1]]))
        assert [line.get_linestyle() for line in ax.lines] == ["-", "-", "--"]
        ```
    """
    require_type("found", found, Orbits)
    if not len(found):
        raise ValueError("found holds no orbit to draw")
    rows = [_rows(each, of) for each in found]
    (channel,) = chosen("channel", channel, rows[0].shape[1])
    steps = np.arange(found.periods.max() + 1)
    ax = axes(ax)
    for index, (values, stable) in enumerate(zip(rows, found.stable, strict=True)):
        curve = values[steps % len(values), channel]
        if stable:
            ax.plot(curve, color=colour(index), label=f"orbit {index}, period {len(values)}")
        else:
            label = "not stable" if index == found.stable.argmin() else None
            ax.plot(curve, "--", color=GREY, label=label)
    ax.set(xlabel="step $k$", ylabel=f"{of.removesuffix('s')} {channel}", title="Periodic orbits")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    legend(ax)
    return ax


def _rows(orbit: Orbit, of: str) -> Float[np.ndarray, "period channels"]:
    return chosen_rows(of, orbit.outputs, orbit.states, orbit.period)


def chosen_rows(
    of: str, outputs: PyTree, states: PyTree, count: int
) -> Float[np.ndarray, "count channels"]:
    """The outputs or the states at `count` times, with all entries side by side."""
    if of not in ("outputs", "states"):
        raise ValueError(f"of is {of!r}, but 'outputs' or 'states' was expected")
    leaves = jax.tree.leaves(outputs if of == "outputs" else states)
    return np.hstack([np.reshape(leaf, (count, -1)) for leaf in leaves])


def draw_channels(
    ax: Axes, values: np.ndarray, noun: str, channels: Sequence[int] | None = None, first: int = 0
) -> None:
    """`draw_lines` against the step."""
    draw_lines(ax, np.arange(len(values)), values, noun, channels, first)
    ax.set_xlabel("step $k$")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def draw_lines(
    ax: Axes,
    times: np.ndarray,
    values: np.ndarray,
    noun: str,
    channels: Sequence[int] | None,
    first: int = 0,
    linestyle: str = "-",
) -> None:
    """Draw the columns of `values`. A few get labels, counted from `first`."""
    channels = chosen("channels", channels, values.shape[1])
    few = len(channels) <= len(COLOURS)
    for place, channel in enumerate(channels):
        ax.plot(
            times,
            values[:, channel],
            linestyle=linestyle,
            color=colour(place),
            marker=MARKERS[place] if few and len(values) <= _MOST_MARKED_STEPS + 1 else "",
            markersize=4,
            linewidth=1.5 if few else 0.7,
            label=f"{noun} {first + channel}" if few else None,
        )


def multipliers(spectrum: Spectrum | Oscillation, ax: Axes | None = None) -> Axes:
    """Draw Floquet multipliers in the complex plane, with the unit circle.

    Args:
        spectrum: What `floquet` returns, or a delayed network's `Oscillation`. A batch is drawn as
            one cloud.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]])
        orbit = je.periodic_orbit(neuron, [[1.0]])
        ax = je.plot.multipliers(je.floquet(neuron, [[1.0]], orbit))
        assert ax.collections[0].get_label() == "inside"
        ```
    """
    if spectrum.multipliers is None:
        raise ValueError("a discrete network's oscillation has no multipliers, only an exponent")
    z = np.ravel(np.asarray(spectrum.multipliers, complex))
    z = z[~np.isnan(abs(z))]
    modulus = abs(z)
    z = np.where(modulus > _FARTHEST, _FARTHEST * np.exp(1j * np.angle(z)), z)
    ax = axes(ax)
    ax.add_patch(Circle((0, 0), 1, fill=False, color=GREY, linestyle="--", label="unit circle"))
    groups = {
        "inside": (modulus < 1, BLUE, "o"),
        "on or outside": ((modulus >= 1) & (modulus <= _FARTHEST), VERMILION, "X"),
        f"beyond {_FARTHEST}, drawn at {_FARTHEST}": (modulus > _FARTHEST, VERMILION, "^"),
    }
    for label, (members, shade, marker) in groups.items():
        if members.any():
            points = np.real(z[members]), np.imag(z[members])
            ax.scatter(*points, c=shade, marker=marker, edgecolors="w", linewidths=0.4, label=label)
    edge = _MARGIN * abs(z).max(initial=1)
    ax.set(xlim=(-edge, edge), ylim=(-edge, edge), aspect="equal", title="Floquet multipliers")
    ax.set(xlabel="real part", ylabel="imaginary part")
    legend(ax)
    return ax
