"""Curves of bifurcations of equilibria in two parameters."""

import numpy as np
from jaxtyping import Float

from ..families import Fixed, Ranges
from ..paths.curves import AbstractCurves
from ..paths.kinds import End
from ..paths.points import Points
from .corrector import Gauge
from .expansion import Expansion
from .family import DelayedFamily
from .steady import AbstractEquilibria

# A Hopf curve ends at this frequency, over the time scale: its system is singular where the pair
# becomes real. The parameters are within the square of it of that Bogdanov-Takens point.
_LEAST_FREQUENCY = 1e-4


class EquilibriumCurves(AbstractEquilibria, AbstractCurves):
    """Solutions of one of the defining systems in `critical.py`."""

    inner_end = End.bogdanov_takens

    def __init__(
        self, family: DelayedFamily, kind: str, ranges: Ranges, fixed: Fixed, gauge: Gauge
    ):
        super().__init__(family, kind, ranges, fixed)
        if kind == "hopf":
            self.low = np.append(_LEAST_FREQUENCY / gauge.time, self.low)
            self.high = np.append(np.inf, self.high)

    def holds(self, points: Points) -> np.ndarray:
        """Beyond a Bogdanov-Takens point, a Hopf curve would repeat itself with ω < 0."""
        is_beyond = points.z[:, : -len(self.names)][:, 2 * self.size :] < self.low[0] / 2
        return super().holds(points) & ~is_beyond.any(1)

    def signs(self, here: Expansion, heading: np.ndarray, gauge: Gauge) -> Float[np.ndarray, " 0"]:
        return np.zeros(0)
