"""Curves of bifurcations of orbits in two parameters."""

import numpy as np
from jaxtyping import Complex

from ..families import Fixed, Ranges
from ..paths.curves import AbstractCurves
from ..paths.points import Points, Vectors
from . import kernels
from .critical import CycleProblem
from .cycles import AbstractCycles, Pencils
from .family import DiscreteFamily


class OrbitCurves(AbstractCycles, AbstractCurves):
    """Solutions of one of the defining systems in `critical.py`."""

    def __init__(
        self, family: DiscreteFamily, equations: CycleProblem, ranges: Ranges, fixed: Fixed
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
        return self.solve_along(orbit._replace(memory=memory), guess, self.equations.along)

    def stability(
        self, pencil: Pencils, exponents: Complex[np.ndarray, "count n"], tangent: Vectors
    ) -> tuple[np.ndarray, np.ndarray]:
        """The larger step has each modulus once for each copy. Leave out the critical ones."""
        copies = self.equations.copies
        critical = copies * (2 if self.equations.kind == "neimark_sacker" else 1)
        others = np.take_along_axis(exponents, abs(np.real(exponents)).argsort(1)[:, critical:], 1)
        rates = np.sort(np.real(others))[:, ::-copies] - self.neutral
        return rates + 0j, np.zeros((len(pencil), 0))
