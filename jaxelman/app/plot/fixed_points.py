"""Fixed points among the runs of a network, in the runs' principal components."""

import jax
import numpy as np
from jaxtyping import Float, PyTree
from matplotlib.axes import Axes

from ...dynamics.fixed_points.found import FixedPoints
from .style import BLUE, GREY, LIGHT_GREY, MARKERS, ORANGE, PURPLE, VERMILION, axes, legend

_SHADES = BLUE, ORANGE, VERMILION, PURPLE  # by the count of unstable directions
_DIRECTION_LENGTH = 0.07  # to each side, as a share of the widest component's range


def fixed_points(found: FixedPoints, ax: Axes | None = None, *, states: PyTree = None) -> Axes:
    """Draw fixed points, their unstable directions, slow points and runs.

    Args:
        found: What `fixed_points` returns for one input.
        ax: Where to draw. Axes with `projection="3d"` show three components.
        states: Runs, as `network.states` returns them. The view is of their leading principal
            components, or without them of those of the points.

    Returns:
        The axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[2.0]], [[1.0]])
        found = je.fixed_points(neuron, [0.0])
        ax = je.plot.fixed_points(found, states=neuron.states([1, 0, -3, 0]))
        assert ax.get_xlabel() == "component 1"
        ```
    """
    if not isinstance(found, FixedPoints):
        kind = type(found).__name__
        raise TypeError(f"found is a {kind}, but one FixedPoints was expected; index a batch first")
    size = found.multipliers.shape[1]
    points, samples = _flat(found.points, found, 1), [_flat(x, found, 1) for x in found.samples]
    slow = points[:0] if found.slow is None else _flat(found.slow.points, found, 1)
    runs = np.zeros((0, 1, size)) if states is None else _flat(states, found, 2)
    cloud = np.concatenate([slow, *samples]) if states is None else runs.reshape(-1, size)
    cloud = cloud[np.isfinite(cloud).all(1)]
    if not len(cloud):
        raise ValueError("there is nothing to draw: no point was found, and no run is finite")
    ax = axes(ax)
    names = "xyz" if ax.name == "3d" else "xy"
    centre, basis = cloud.mean(0), _principal_axes(cloud, len(names))

    def view(states: np.ndarray) -> Float[np.ndarray, "components K"]:
        return ((states - centre) @ basis).T

    for index, run in enumerate(runs):
        ax.plot(*view(run), color=LIGHT_GREY, linewidth=0.7, zorder=1, label="runs" * (not index))
    length = _DIRECTION_LENGTH * (np.ptp(view(cloud), axis=1).max() or 1)
    for index, (point, count) in enumerate(zip(points, found.unstable, strict=True)):
        shade = _SHADES[min(count, len(_SHADES) - 1)]
        if found.continuum[index]:
            ax.plot(*view(samples[index]), ".", color=shade, markersize=3)
        for direction in _unstable_directions(found, index):
            ax.plot(*view(point + length * np.outer([-1, 1], direction)), color=shade, linewidth=1)
    kinds = np.minimum(found.unstable, len(_SHADES) - 1)
    for kind in np.unique(kinds):
        more = " or more" * int(kind == len(_SHADES) - 1)
        label = f"{kind}{more} unstable" if kind else "stable"
        ax.plot(*view(points[kinds == kind]), MARKERS[kind], color=_SHADES[kind], label=label)
    if len(slow):
        ax.plot(*view(slow), "x", color=GREY, label="slow")
    labels = {f"{name}label": f"component {index + 1}" for index, name in enumerate(names)}
    ax.set(title="Fixed points", **labels)
    legend(ax)
    return ax


def _flat(states: PyTree, found: FixedPoints, axes: int) -> np.ndarray:
    """Flat states as (K, n), or with two `axes` as (runs, time, n)."""
    parts = []
    for leaf, like in zip(jax.tree.leaves(states), jax.tree.leaves(found.points), strict=True):
        shape, own = np.shape(leaf), like.shape[1:]
        leading = shape[: len(shape) - len(own)]
        if not leading or shape[len(leading) :] != own:
            raise ValueError(f"states has shape {shape}, but (..., time) + {own} was expected")
        first = leading if axes == 1 else (-1, leading[-1])
        parts.append(np.reshape(np.asarray(leaf), (*first, int(np.prod(own)))))
    return np.concatenate(parts, -1)


def _principal_axes(cloud: Float[np.ndarray, "K n"], count: int) -> Float[np.ndarray, "n count"]:
    """Zeros stand for those that a small state lacks."""
    centred = np.asarray(cloud, float) - cloud.mean(0)
    vectors = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :count]
    return np.pad(vectors, ((0, 0), (0, count - vectors.shape[1])))


def _unstable_directions(found: FixedPoints, index: int) -> Float[np.ndarray, "count n"]:
    """Unit vectors. A complex pair gives its real and imaginary parts, which span its plane."""
    count = found.unstable[index]
    vectors, values = found.eigenvectors[index].T[:count], found.multipliers[index, :count]
    parts = np.where(np.imag(values)[:, None] < 0, np.imag(vectors), np.real(vectors))
    return parts / np.linalg.norm(parts, axis=1, keepdims=True)
