"""What holds for a stack of GRU or LSTM layers under all inputs within a bound.

A gate lies strictly between 0 and 1, so a memory `m' = g m + (1 - g) v` stays within the range of
v, and every run approaches that range. For a GRU, v is a tanh. For an LSTM's cell it is
`i tanh / (1 - f)`, which is bounded once h and the input are. Brouwer's theorem gives an orbit in
that box. On the box, two runs obey `|s'| <= M |s|`, and they meet if M has a spectral radius below
1. The layers form a cascade, so the slowest decides. For the equations see `GatedNetwork`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ...batching.host import report_progress, rounding_of
from ...intervals import elementary
from ...intervals.arithmetic import Interval, above, product_above
from ...intervals.matrix_bounds import spectral_radius_bound
from ...models.imported.gated import GatedLayer
from ...models.offers import offers
from ..report import at_most
from ..step_form import StepForm
from .certificate import Certificate

Sizes = Float[np.ndarray, " _"]  # upper bounds on absolute values

# A bound on h gives bounds on the gates, and so a better one on h. It seldom gains after this.
_ROUNDS = 30


class _LayerBounds(NamedTuple):
    """The box `|h| <= h, |c| <= c`, the factor per step in it, and whether all runs meet."""

    h: Sizes
    c: Sizes
    factor: float
    unique: bool


class _GateRanges(NamedTuple):
    """A layer's numbers as intervals, with what its input adds to each gate."""

    drive: Interval
    bias: Interval
    sizes: Float[np.ndarray, "gates h"]  # of the recurrent weights

    @classmethod
    def of(cls, layer: GatedLayer, inputs: Sizes, rounding: float) -> "_GateRanges":
        arrays = layer.weight_ih, layer.bias_ih, layer.weight_hh, layer.bias_hh
        W, b, U, c = (Interval.relative(array, rounding) for array in arrays)
        reach = product_above(W.magnitude, np.where(inputs < np.inf, inputs, 0))
        is_unbounded = (W.magnitude != 0) @ (inputs == np.inf)
        return cls(b.widened(np.where(is_unbounded, np.inf, reach)), c, U.magnitude)

    def own(self, h: Sizes) -> Interval:
        """What the state adds to each gate."""
        return self.bias.widened(product_above(self.sizes, h))

    def slopes(self, weights: Sequence[np.ndarray]) -> Float[np.ndarray, "_ h"]:
        """Bound `Σ diag(weights[gate]) |U[gate]|`."""
        by_gate = self.sizes.reshape(len(weights), -1, self.sizes.shape[-1])
        return above((np.array(weights)[..., None] * by_gate).sum(0), 12)


def gated_layers(network: object) -> Sequence[GatedLayer]:
    """The layers of a network that is known to run the equations of a GRU or an LSTM, or none."""
    return network.gated_layers if offers(network, "gated_layers") else ()  # pyright: ignore[reportAttributeAccessIssue]


def invariant_box(network: object, input_bound: Sizes) -> Interval:
    """A box of flat states that no run leaves, and that holds every periodic orbit."""
    return _as_box(_bound_layers(network, input_bound))


def certify_gated(network: object, input_bound: Sizes) -> Certificate:
    """The certificate of one network, with no batch axes."""
    layers = _bound_layers(network, input_bound)
    box = _as_box(layers)
    exists = all(np.isfinite(x).all() for x in jax.tree.leaves(gated_layers(network)))
    unique = exists and all(layer.unique for layer in layers)
    factor = max(layer.factor for layer in layers) if exists else np.inf
    if factor < 1 or not exists:
        reason = "" if exists else StepForm.NOT_FINITE
    elif not np.isfinite(input_bound).all() and (unique or not np.isfinite(box.high).all()):
        reason = (
            "a large input can saturate a gate, so a contraction factor below 1 needs input_bound"
        )
    else:
        best = f" (the best is {at_most(factor)})" if factor < np.inf else ""
        reason = (
            f"no contraction factor below 1 was found{best}; certify_orbit may still prove the "
            "orbit of a given input"
        )
    return Certificate(
        model=type(network).__name__,
        period=None,
        exists=exists,
        unique=unique,
        contraction=factor,
        comparison_factor=factor,
        conditions={},
        theorems=(),
        loops=(),
        comparison=None,
        transients=np.zeros((0, 2)),
        reason=reason,
        input_bound=input_bound,
        box=np.stack([box.low, box.high]) if exists else None,
    )


def _as_box(layers: list[_LayerBounds]) -> Interval:
    sizes = np.concatenate([*(layer.h for layer in layers), *(layer.c for layer in layers)])
    return Interval(-sizes, sizes) & Interval.everything()


def _bound_layers(network: object, input_bound: Sizes) -> list[_LayerBounds]:
    rounding, found = rounding_of(network), []
    inputs = Interval.relative(input_bound, rounding).high
    for layer in gated_layers(network):
        report_progress(f"layer {len(found)}")
        gates, size = layer.weight_hh.shape
        ranges = _GateRanges.of(layer, inputs, rounding)
        if layer.weight_hr is not None:
            found.append(_lstm(ranges, Interval.relative(layer.weight_hr, rounding).magnitude))
        else:
            found.append(_gru(ranges) if gates == 3 * size else _lstm(ranges, np.eye(size)))
        inputs = found[-1].h
    return found


def _gru(layer: _GateRanges) -> _LayerBounds:
    def gates(h: Sizes) -> tuple[Interval, Interval, Interval, Interval]:
        """The arguments of r, z and n, and the state's share of the last."""
        drive, own = layer.drive.reshape(3, -1), layer.own(h).reshape(3, -1)
        reset = drive[0] + own[0]
        return reset, drive[1] + own[1], drive[2] + elementary.logistic(reset) * own[2], own[2]

    h = np.ones(layer.sizes.shape[-1])
    for _ in range(_ROUNDS):
        h = np.fmin(h, elementary.tanh(gates(h)[2]).magnitude)
    reset, update, new, own = gates(h)
    z, steepest = elementary.logistic(update).high, elementary.tanh_slope(new).high
    through_reset = steepest * elementary.logistic_slope(reset).high * own.magnitude
    # The Jacobian is at most `z + (1 - z) K`. If K contracts, then so does that for any z below 1,
    # and most slowly for the greatest.
    K = layer.slopes([through_reset, 2 * h * z, steepest * elementary.logistic(reset).high])
    if not spectral_radius_bound(K) < 1:
        return _LayerBounds(h, np.zeros(0), np.inf, False)
    factor = spectral_radius_bound(above(np.diag(z) + (1 - z)[:, None] * K, 3))
    return _LayerBounds(h, np.zeros(0), min(float(factor), 1.0), True)


def _lstm(layer: _GateRanges, projection: Float[np.ndarray, "h c"]) -> _LayerBounds:
    def gates(h: Sizes) -> Interval:
        return (layer.drive + layer.own(h)).reshape(4, -1)

    def largest(gates: Interval) -> list[Sizes]:
        i, f, _, o = elementary.logistic(gates).high
        return [i, f, elementary.tanh(gates[2]).magnitude, o]

    cells = projection.shape[1]
    h, c = product_above(projection, np.ones(cells)), np.full(cells, np.inf)
    for _ in range(_ROUNDS):
        (i, _, g, o), leak = largest(gates(h)), elementary.logistic(-gates(h)[1]).low
        c = np.fmin(c, above(i * g / leak, 2))
        shown = elementary.tanh(Interval.of(c)).high
        h = np.fmin(h, product_above(projection, above(o * shown, 1)))
    i, f, g, o = largest(gates(h))
    di, df, _, do = elementary.logistic_slope(gates(h)).high
    zero = np.zeros(cells)
    to_c = layer.slopes([di * g, df * c, i * elementary.tanh_slope(gates(h)[2]).high, zero])
    cell_rows = np.hstack([to_c, np.diag(f)])
    through_gate = np.pad(layer.slopes([zero, zero, zero, do * shown]), ((0, 0), (0, cells)))
    hidden_rows = product_above(projection, above(o[:, None] * cell_rows + through_gate, 2))
    comparison = np.vstack([hidden_rows, cell_rows])
    factor = float(spectral_radius_bound(comparison)) if np.isfinite(comparison).all() else np.inf
    return _LayerBounds(h, c, factor, factor < 1)
