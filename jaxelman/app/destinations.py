"""Where to start runs of a delayed network, how long to follow them, and where they end."""

import numpy as np
import scipy.spatial
from jaxtyping import Float, Int

from ..dynamics.equilibria.equilibria import UNDECIDED, Equilibria
from ..dynamics.simulate.simulate import Run
from ..models.delayed import AbstractDelayedNetwork

UNSETTLED, FAILED = -1, -2
_NEAR = 1e-3  # of a neuron's scale: ten times the loosest tolerance of these runs
_TAIL = 0.1  # the share of a run that must stay that near
_TIME_SCALES = 30  # enough for a decay to 1e-13, or for some fifteen oscillations
_LEAST_SPREAD = 1e-9  # equilibria are found to about this
_ROOM = 1.5  # times the equilibria's extent


def default_duration(network: AbstractDelayedNetwork) -> float:
    """Thirty times the longest delay or the slowest decay's time constant."""
    decay = np.asarray(network.decay)
    scale = np.max(1 / decay[decay > 0], initial=float(network.longest_delay))
    return _TIME_SCALES * (float(scale) or 1.0)


def tail_start(end: float, delay: float = 0.0) -> float:
    """From when a run must be at rest: for its last tenth, and for its longest delay."""
    return min((1 - _TAIL) * end, end - delay)


def reach(found: Equilibria) -> Float[np.ndarray, " n"]:
    """The half-widths of a box around the origin that holds the equilibria with room to spare."""
    return np.maximum(_ROOM * abs(found.points).max(0, initial=0), 1)


def destinations(run: Run, found: Equilibria, delay: float = 0.0) -> Int[np.ndarray, "*batch"]:
    """The equilibrium at which each run ends, or `UNSETTLED` or `FAILED`.

    A run must stay near it from `tail_start` on, in each neuron on that neuron's own scale. Near an
    unstable one it must also still be closing in, as it does only on the stable manifold.
    """
    ts, success = np.asarray(run.ts), np.asarray(run.success)
    ends = np.where(success, UNSETTLED, FAILED)
    start = tail_start(float(ts[-1]), delay)
    if not len(found) or start < 0:
        return ends
    # Where all equilibria agree in a neuron, they say nothing of its scale.
    spread = np.ptp(found.points, axis=0)
    unit = np.where(spread > _LEAST_SPREAD, np.minimum(spread, 1), 1)
    tail = np.asarray(run.ys)[success][:, ts >= start * (1 - 1e-6)]  # ts may be float32
    nearest = scipy.spatial.KDTree(found.points / unit).query(tail[:, -1] / unit)[1]
    points = found.points[nearest][:, None]
    distances = (abs(tail - points) / (unit + abs(points))).max(2)
    half = max(tail.shape[1] // 2, 1)
    closes_in = distances[:, -half:].max(1) <= distances[:, :half].max(1) / 2
    repels = (~found.stable & (found.evidence != UNDECIDED))[nearest]
    has_ended = (distances.max(1) <= _NEAR) & (closes_in | ~repels)
    ends[success] = np.where(has_ended, nearest, UNSETTLED)
    return ends
