"""What the certificates of delayed networks prove: attracting boxes, and envelope curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle

from ...core.checks import require_type
from ...proofs.delayed.boxes import BoxCertificate
from ...proofs.delayed.certificate import DelayedCertificate
from .style import (
    BLACK,
    BLUE,
    GREY,
    ORANGE,
    axes,
    chosen,
    in_plane,
    legend,
    name_axes,
    neuron_name,
    plane_or_line,
)


def boxes(
    certificate: BoxCertificate | DelayedCertificate,
    ax: Axes | None = None,
    *,
    neurons: tuple[int, int] | None = None,
) -> Axes:
    """Draw boxes of histories, and the equilibria to which they are proved to converge.

    Args:
        certificate: What `certify_box` or `certify` returns for one delayed network.
        ax: Where to draw.
        neurons: The neurons along the two axes, by default the first two. A network of one neuron
            is drawn on a line.

    Returns:
        The axes.

    Example:
        ```python
        ax = je.plot.boxes(je.certify_box(je.DelayedNetwork.from_weights([[2.0]], 1.0), 0.5, 3.0))
        assert ax.collections[0].get_label() == "proved to converge"
        ```
    """
    proof = certificate.boxes if isinstance(certificate, DelayedCertificate) else certificate
    require_type("certificate", proof, BoxCertificate)
    size, stable = proof.low.shape[-1], np.ravel(proof.stable)
    plane = plane_or_line(neurons, size)
    low, high, points = (
        in_plane(states.reshape(-1, size), plane)
        for states in (proof.low, proof.high, proof.points)
    )
    if size == 1:
        low[:, 1], high[:, 1] = -1, 1
    is_high = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool)
    corners = np.where(is_high, high[:, None], low[:, None])
    ax = axes(ax)
    groups = {"proved to converge": (stable, BLUE), "not proved": (~stable, GREY)}
    for label, (members, shade) in groups.items():
        if members.any():
            style = {"facecolor": to_rgba(shade, 0.2), "edgecolor": shade, "label": label}
            ax.add_collection(PolyCollection(list(corners[members]), **style))
    if stable.any():
        ax.scatter(*points[stable].T, c=BLACK, zorder=3, label="equilibrium")
    ax.autoscale_view()
    name_axes(ax, plane, "Boxes of histories")
    legend(ax)
    return ax


def envelopes(certificate: DelayedCertificate, ax: Axes | None = None, *, pair: int = 0) -> Axes:
    """Draw the envelope curves of one pair of a MAM's neurons, with the boxes where they cross.

    The curves bound where the pair can rest, whatever the other neurons do. See `Pair`.

    Args:
        certificate: What `certify` returns for a MAM.
        ax: Where to draw.
        pair: An index into `certificate.paper.pairs`.

    Returns:
        The axes.

    Example:
        ```python
        mam = je.MAM.from_weights([[0, 2], [3, 0]], 1.0, fields=(1, 1))
        ax = je.plot.envelopes(je.certify(mam))
        assert ax.get_title().endswith("H2 is proved")
        ```
    """
    if not isinstance(certificate, DelayedCertificate) or certificate.paper is None:
        raise ValueError(
            "certificate has no envelope curves; they need a MAM with bounded, nondecreasing "
            "activations and positive decay (its hypothesis H1)"
        )
    drawn = certificate.paper.pairs[chosen("pair", pair, len(certificate.paper.pairs))[0]]
    x, y = map(neuron_name, drawn.neurons)
    ax = axes(ax)
    ax.fill_between(*drawn.h_curves, color=BLUE, alpha=0.3, label=f"$H^\\pm$({x})")
    ax.fill_betweenx(*drawn.g_curves, color=ORANGE, alpha=0.3, label=f"$G^\\pm$({y})")
    ax.plot(drawn.h_curves[0], drawn.h_curves[1:].T, color=BLUE, linewidth=1.2)
    ax.plot(drawn.g_curves[1:].T, drawn.g_curves[0], color=ORANGE, linewidth=1.2)
    styles = ("-", "invariant box"), (":", "middle box"), ("-", None)
    for box, (line, label) in zip(drawn.boxes, styles, strict=False):
        corner, sides = tuple(box[:, 0]), np.ptp(box, axis=1)
        ax.add_patch(Rectangle(corner, *sides, fill=False, linestyle=line, label=label, zorder=3))
    if drawn.holds:
        ax.scatter(*drawn.witnesses.T, c=BLACK, marker="x", label="witness")
    verdict = "H2 is proved" if drawn.holds else "H2 is not proved"
    ax.set(xlabel=x, ylabel=y, title=f"Envelope curves: {verdict}")
    legend(ax)
    return ax
