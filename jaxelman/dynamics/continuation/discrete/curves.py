"""Curves of bifurcations of orbits in two parameters, and the cusps on curves of folds."""

import numpy as np
from jaxtyping import Complex, Float

from ..families import Ranges
from ..paths.kinds import Crossings, Event
from ..paths.points import Points, Vectors, signed_speed
from . import kernels
from .critical import CycleProblem
from .cycles import AbstractCycles, Pencils
from .family import Family


class BifurcationCurves(AbstractCycles):
    """Solutions of one of the defining systems in `critical.py`."""

    def __init__(
        self, family: Family, equations: CycleProblem, ranges: Ranges, fixed: dict[str, np.ndarray]
    ):
        super().__init__(family, equations, ranges, fixed)
        if equations.kind == "neimark_sacker":
            # The system is singular where the pair becomes real. The parameters are within the
            # square of this angle of that resonance.
            least = self.dtype.type(self.rounding**0.25)
            self.low = np.append(least, self.low)
            self.high = np.append(self.dtype.type(np.pi - least), self.high)

    def through(self, orbit: Points, angle: float, rank: int) -> Points:
        """The point of the curve at a bifurcation of `orbit`, or no point."""
        rows = orbit.z, orbit.memory, np.array([angle]), np.array([rank], np.int32)
        guess, memory = self.run(kernels.extended, self.is_steep(orbit), orbit, *rows)
        # The bifurcation was isolated in its own parameter, so the other one can be held.
        normal = np.zeros(guess.shape)
        normal[:, -1 - self.equations.along] = 1
        near = orbit._replace(memory=memory)
        points, solved = self.correct(near, guess, normal, np.zeros(1), True)
        return points.take(solved)

    def stability(
        self, pencil: Pencils, exponents: Complex[np.ndarray, "count n"], tangent: Vectors
    ) -> tuple[np.ndarray, np.ndarray]:
        """The larger step has each modulus once for each copy. Leave out the critical ones."""
        copies = self.equations.copies
        critical = copies * (2 if self.equations.kind == "neimark_sacker" else 1)
        others = np.take_along_axis(exponents, abs(np.real(exponents)).argsort(1)[:, critical:], 1)
        return np.sort(np.real(others))[:, ::-copies] - self.neutral + 0j, np.zeros(
            (len(pencil), 0)
        )

    def levels(self, chain: Points) -> Float[np.ndarray, "count _"]:
        return signed_speed(chain) if self.name == "fold" else np.zeros((chain.rows, 0))

    def events(self, crossings: Crossings) -> list[Event]:
        orbits = self.solutions(crossings.at)
        return [Event(row, "cusp", orbits[row], 0.0, 0.0) for row in range(crossings.at.rows)]
