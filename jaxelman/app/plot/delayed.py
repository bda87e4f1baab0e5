"""Runs, equilibria, roots and basins of delayed networks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from ...batching.host import HostArrayLike, as_host_array
from ...core.checks import as_count, require_single, require_type
from ...dynamics.equilibria.equilibria import Equilibria
from ...dynamics.equilibria.equilibria import equilibria as find_equilibria
from ...dynamics.roots.roots import Roots
from ...dynamics.simulate.simulate import Run, simulate
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from ..destinations import (
    FAILED,
    UNSETTLED,
    default_duration,
    destinations,
    reach,
    tail_start,
)
from .style import (
    BLACK,
    BLUE,
    GREY,
    LIGHT_GREY,
    VERMILION,
    as_plane,
    axes,
    chosen,
    colour,
    in_plane,
    legend,
    name_axes,
    neuron_name,
    plane_or_line,
)

# A basin's colour needs only a rough run, and a few looks at its end.
_BASIN_TOLERANCES: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-5}
_TAIL_TIMES = 8


def time_courses(
    run: Run,
    ax: Axes | None = None,
    *,
    neurons: Sequence[int] | None = None,
    equilibria: Equilibria | None = None,
) -> Axes:
    """Draw the states of a run, or of a batch of runs, against time.

    Args:
        run: What `simulate` returns.
        ax: Where to draw.
        neurons: Which neurons, each in its own colour. All by default.
        equilibria: If given, each run has the colour of the equilibrium at which it ends.

    Returns:
        The axes.

    Example:
        ```python
        mam = je.MAM.from_weights([[0, 2], [3, 0]], 1.0, fields=(1, 1))
        run = je.simulate(mam, [0.5, -0.3], ts=[5, 10])
        assert len(je.plot.time_courses(run).collections) == 2
        ```
    """
    ys = _members(run)
    neurons = chosen("neurons", neurons, ys.shape[-1])
    by_end = None if equilibria is None else _colours_by_end(run, equilibria)
    ax = axes(ax)
    for place, neuron in enumerate(neurons):
        curves = np.stack(np.broadcast_arrays(np.asarray(run.ts), ys[..., neuron]), axis=-1)
        _draw_curves(ax, curves, by_end or colour(place), None if by_end else neuron_name(neuron))
    ax.set(xlabel="time $t$", ylabel=neuron_name(neurons[0]) if len(neurons) == 1 else "state")
    ax.margins(x=0)
    if len(neurons) > 1:
        legend(ax)
    return ax


def phase(
    run: Run,
    ax: Axes | None = None,
    *,
    neurons: tuple[int, int] = (0, 1),
    equilibria: Equilibria | None = None,
    start: float = 0.0,
) -> Axes:
    """Draw runs in the plane of two neurons.

    Args:
        run: What `simulate` returns.
        ax: Where to draw.
        neurons: The neurons along the two axes.
        equilibria: If given, they are marked, and colour the runs that end at them.
        start: Earlier times are left out.

    Returns:
        The axes.

    Example:
        ```python
        mam = je.MAM.from_weights([[0, 2], [3, 0]], 1.0, fields=(1, 1))
        run = je.simulate(mam, [0.5, -0.3], ts=[5, 10])
        ax = je.plot.phase(run, equilibria=je.equilibria(mam))
        assert ax.get_title() == "Phase picture"
        ```
    """
    ys = _members(run)
    plane = as_plane(neurons, ys.shape[-1])
    ax = axes(ax)
    shades = BLUE if equilibria is None else _colours_by_end(run, equilibria)
    _draw_curves(ax, ys[:, np.asarray(run.ts) >= start][..., plane], shades)
    if equilibria is not None:
        _mark_equilibria(ax, equilibria, plane)
    name_axes(ax, plane, "Phase picture" + (f" from $t$ = {start:g}" if start > 0 else ""))
    legend(ax)
    return ax


def roots(roots: Roots, ax: Axes | None = None) -> Axes:
    """Draw what `characteristic_roots` returns in the complex plane.

    Args:
        roots: The roots at one equilibrium.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        net = je.DelayedNetwork.from_weights([[-2.0]], 2.0)
        ax = je.plot.roots(je.characteristic_roots(net, [0.0]))
        assert ax.collections[1].get_label() == "not decaying"
        ```
    """
    require_type("roots", roots, Roots)
    z = np.ravel(np.asarray(roots.roots, complex))
    ax = axes(ax)
    ax.axvline(0, color=GREY, linestyle="--", linewidth=1)
    groups = {
        "decaying": (z[np.real(z) < 0], BLUE, "o"),
        "not decaying": (z[np.real(z) >= 0], VERMILION, "X"),
    }
    for label, (members, shade, marker) in groups.items():
        if len(members):
            ax.scatter(np.real(members), np.imag(members), c=shade, marker=marker, label=label)
    ax.set(xlabel="real part", ylabel="imaginary part", title="Rightmost characteristic roots")
    legend(ax)
    return ax


def equilibria(
    found: Equilibria, ax: Axes | None = None, *, neurons: tuple[int, int] | None = None
) -> Axes:
    """Draw equilibria in the plane of two neurons: filled if stable, and otherwise hollow.

    Args:
        found: What `equilibria` returns for one network.
        ax: Where to draw.
        neurons: The neurons along the two axes, by default the first two. A network of one neuron
            is drawn on a line.

    Returns:
        The axes.

    Example:
        ```python
        ax = je.plot.equilibria(je.equilibria(je.DelayedNetwork.from_weights([[2.0]], 1.0)))
        assert len(ax.collections[0].get_offsets()) == 2  # the stable ones
        ```
    """
    require_type("found", found, Equilibria)
    plane = plane_or_line(neurons, found.points.shape[-1])
    ax = axes(ax)
    _mark_equilibria(ax, found, plane)
    name_axes(ax, plane, "Equilibria")
    legend(ax)
    return ax


def basins(
    network: AbstractDelayedNetwork,
    ax: Axes | None = None,
    *,
    neurons: tuple[int, int] = (0, 1),
    through: HostArrayLike | None = None,
    limits: HostArrayLike | None = None,
    resolution: int = 120,
    duration: float | None = None,
    equilibria: Equilibria | None = None,
) -> Axes:
    """Colour a plane of constant histories by the equilibrium that each reaches.

    Args:
        network: One delayed network.
        ax: Where to draw.
        neurons: The neurons whose history varies along the two axes.
        through: A state that gives the other neurons' history. Zero by default.
        limits: `((left, right), (bottom, top))`. By default the equilibria fit with room to spare.
        resolution: The number of histories along each axis.
        duration: How long to run. By default 30 times the longest delay or time constant.
        equilibria: The network's equilibria, if you have them. They are marked in projection.

    Returns:
        The axes.

    Example:
        ```python
        mam = je.MAM.from_weights([[0, 2], [3, 0]], 1.0, fields=(1, 1))
        ax = je.plot.basins(mam, resolution=4)
        assert ax.collections[0].get_array().shape == (4, 4, 3)
        ```
    """
    require_delayed(network)
    require_single("network", network.batch_shape)
    plane = as_plane(neurons, network.size)
    found = find_equilibria(network) if equilibria is None else equilibria
    limits = np.outer(reach(found)[plane], [-1, 1]) if limits is None else limits
    limits = as_host_array("limits", limits, (2, 2))
    x, y = np.linspace(limits[:, 0], limits[:, 1], as_count("resolution", resolution, 2)).T
    histories = np.zeros((len(y), len(x), network.size))
    histories += 0 if through is None else as_host_array("through", through, (network.size,))
    histories[..., plane] = np.stack(np.meshgrid(x, y), axis=-1)
    end = default_duration(network) if duration is None else duration
    delay = float(network.longest_delay)
    ts = np.linspace(max(tail_start(end, delay), 0), end, _TAIL_TIMES)
    ends = destinations(simulate(network, histories, ts, **_BASIN_TOLERANCES), found, delay)

    present, which = np.unique(ends, return_inverse=True)
    shades = np.array([to_rgb(shade) for shade in _end_colours(present, found)])
    ax = axes(ax)
    ax.pcolormesh(x, y, shades[which], rasterized=True)
    _mark_equilibria(ax, found, plane)
    names = {UNSETTLED: "not settled", FAILED: "failed"}
    keys = [
        Patch(color=shade, label=names.get(end, f"to equilibrium {end}"))
        for end, shade in zip(present, shades, strict=True)
    ]
    ax.set(xlim=limits[0], ylim=limits[1], title="Basins of attraction")
    ax.set(
        xlabel=f"history of {neuron_name(plane[0])}", ylabel=f"history of {neuron_name(plane[1])}"
    )
    legend(ax, keys + ax.get_legend_handles_labels()[0])
    return ax


def _members(run: Run) -> np.ndarray:
    require_type("run", run, Run)
    return np.reshape(np.asarray(run.ys), (-1, *run.ys.shape[-2:]))


def _draw_curves(
    ax: Axes, curves: np.ndarray, colours: str | list[str], label: str | None = None
) -> None:
    width = 1.5 if len(curves) == 1 else 0.7
    ax.add_collection(LineCollection(list(curves), colors=colours, linewidths=width, label=label))
    ax.autoscale_view()


def _end_colours(ends: np.ndarray, found: Equilibria) -> list[str]:
    """The stable equilibria take the first colours, so that every plot agrees on them."""
    places = np.argsort(np.argsort(~found.stable, kind="stable"))
    others = {UNSETTLED: GREY, FAILED: LIGHT_GREY}
    return [others[end] if end < 0 else colour(int(places[end])) for end in ends.ravel()]


def _colours_by_end(run: Run, found: Equilibria) -> list[str]:
    return _end_colours(destinations(run, found), found)


def _mark_equilibria(ax: Axes, found: Equilibria, plane: list[int]) -> None:
    groups = {"stable": (found.stable, BLACK, "w"), "not stable": (~found.stable, "w", BLACK)}
    for label, (members, face, edge) in groups.items():
        if members.any():
            points = in_plane(found.points[members], plane).T
            ax.scatter(*points, s=50, c=face, edgecolors=edge, zorder=3, label=label)
