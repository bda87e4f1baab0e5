"""Where to start runs of a delayed network, how long to follow them, and where they end."""

import numpy as np
import scipy.spatial
from jaxtyping import Float, Int

from ..dynamics.equilibria.equilibria import Equilibria
from ..dynamics.simulate.simulate import Run
from ..models.delayed import AbstractDelayedNetwork

UNSETTLED, FAILED = -1, -2
_NEAR = 1e-3
_TIME_SCALES = 30


def default_duration(network: AbstractDelayedNetwork) -> float:
    """Thirty times the longest delay or the slowest decay's time constant."""
    weights, delays = map(np.asarray, network.synapses)
    decay = np.asarray(network.decay)
    scales = np.concatenate([delays[weights != 0], 1 / decay[decay > 0]])
    return _TIME_SCALES * (float(scales.max(initial=0)) or 1.0)


def reach(found: Equilibria) -> Float[np.ndarray, " n"]:
    """The half-widths of a box around the origin that holds the equilibria with room to spare."""
    return np.maximum(1.5 * abs(found.points).max(0, initial=0), 1)


def destinations(run: Run, found: Equilibria) -> Int[np.ndarray, "*batch"]:
    """The equilibrium that each run stays near in its last tenth, or `UNSETTLED` or `FAILED`."""
    ts, success = np.asarray(run.ts), np.asarray(run.success)
    ends = np.where(success, UNSETTLED, FAILED)
    if len(found):
        tail = np.asarray(run.ys)[success][:, ts >= 0.9 * ts[-1]]
        nearest = scipy.spatial.KDTree(found.points).query(tail[:, -1])[1]
        points = found.points[nearest][:, None]
        near = (abs(tail - points) <= _NEAR * (1 + abs(points))).all((1, 2))
        ends[success] = np.where(near, nearest, UNSETTLED)
    return ends
