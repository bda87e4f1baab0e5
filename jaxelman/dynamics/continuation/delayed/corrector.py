"""Newton's method for one equilibrium, or one of its bifurcations, with free parameters.

A solution is the vector `(x, f(x), ω, p)`, where only a Hopf point has the frequency ω. The values
f(x) are no unknowns. They count in lengths, so that no step passes over a neuron's steep part.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ....intervals.matrix_bounds import approximate_solve
from ..paths.limits import CONTRACTION, MOST_ITERATIONS, MOST_PATIENT_ITERATIONS, NOISE
from .critical import CriticalBasis, defining_system, root_at
from .expansion import Expansion, Vector
from .family import HostFamily, moved

Solution = Float[np.ndarray, " size"]

# The longest correction of a patient iteration, in units.
TRUST = 0.5
# In units of each equation's terms. It keeps the matrix regular at a branch point itself.
_REGULARISATION = 1e-15


class Gauge(NamedTuple):
    """The scales by which a solution is measured.

    Attributes:
        time: The longest delay, and then the time in which the neurons respond.
        response: That second part. It is fixed at the start of a branch, like the next.
        typical: The size of each activation's values.
    """

    time: float
    response: float
    typical: Vector

    @classmethod
    def of(cls, memory: Float[Array | np.ndarray, " _"]) -> "Gauge":
        return cls(memory[0], memory[1], memory[2:])  # pyright: ignore[reportArgumentType]

    @classmethod
    def first(cls, family: HostFamily, member: int, x: np.ndarray, p: np.ndarray) -> "Gauge":
        here, *probes = (family.expand(member, at, p) for at in (x, 0 * x - 1, 0 * x + 1))
        typical = np.nan_to_num([abs(probe.at.f[0]) for probe in probes], posinf=0).max(0)
        decay, gains = here.at.decay, np.nan_to_num(abs(here.at.weights).sum(0) * here.at.f[1])
        fastest = decay.max() + abs(np.linalg.eigvals(gains)).max() or 1.0
        # Between the extremes, neither the slowest root nor the fastest is lost in rounding.
        response = float(fastest * decay[decay > 0].min(initial=fastest)) ** -0.5
        return cls(response, response, typical).at(here)

    @property
    def memory(self) -> Float[np.ndarray, " _"]:
        return np.append(self[:2], self.typical)

    def at(self, here: Expansion) -> "Gauge":
        is_link = (here.at.weights != 0) | (here.by.weights != 0).any(0)
        return self._replace(time=self.response + np.max(here.at.delays * is_link, initial=0))


class Solved(NamedTuple):
    """Where Newton's method has ended. The tangent is NaN if it has failed."""

    z: Solution
    tangent: Solution
    units: Solution
    here: Expansion


class Corrector(NamedTuple):
    """For the equilibria of a family, or for those at this `kind` of bifurcation."""

    family: HostFamily
    kind: str | None
    widths: Float[np.ndarray, " q"]

    def solve(
        self,
        member: int,
        gauge: Gauge,
        guess: Solution,
        normal: Solution | None,
        tolerance: float = 0.0,
        patient: bool = False,
    ) -> Solved:
        """As `AbstractKind.correct`. A bifurcation in one parameter needs no `normal`."""
        n, q, eps = len(gauge.typical), len(self.widths), float(np.finfo(self.family.dtype).eps)
        z, last_size, count = guess.copy(), np.inf, 0
        while True:
            here, count = self.family.expand(member, z[:n], z[-q:]), count + 1
            z[n : 2 * n] = here.at.f[0]
            of_frequency = np.maximum(z[2 * n : -q], 1 / gauge.time)
            units = np.concatenate([*here.units(gauge.typical), of_frequency, self.widths])
            change, tangent = self._step(here, z, guess, normal, units, eps)
            size = abs(change / units).max()
            contracts = size < CONTRACTION * last_size
            # Near a branch point, the correction of a residual that is rounding would be long.
            noise = (2 if contracts else NOISE) * eps
            if tolerance == np.inf or (self.kind is None and here.relative_velocity() <= noise):
                return Solved(z, tangent, units, here)
            if size <= max(tolerance, NOISE * eps if contracts else eps ** (2 / 3)):
                here = moved(here, change[:n], change[-q:])
                if self.kind == "branch_point" and here.relative_velocity() > eps ** (2 / 3):
                    break
                return Solved(z + change, tangent, units, here)
            most = MOST_PATIENT_ITERATIONS if patient else MOST_ITERATIONS
            if count == most or not (np.isfinite(size) and (contracts or patient)):
                break
            z, last_size = z + (min(TRUST / size, 1) if patient else 1) * change, size
        return Solved(z, np.nan * z, units, here)

    def _step(
        self,
        here: Expansion,
        z: Solution,
        guess: Solution,
        normal: Solution | None,
        units: Solution,
        eps: float,
    ) -> tuple[Solution, Solution]:
        """Newton's correction, and the tangent."""
        n, q = len(here.x), len(self.widths)
        if self.kind is None:
            residual, matrix = here.velocity(), here.velocity_slopes()
        elif np.isfinite(here.matrix(root := root_at(self.kind, z[2 * n]))).all():
            basis = CriticalBasis.of(here, root, eps)
            residual, matrix = defining_system(self.kind, here, root, basis)
        else:
            return np.nan * z, np.nan * z
        # How all entries of z move with each unknown, in its unit.
        spread = np.diag(units)[:, np.r_[:n, 2 * n : len(z)]]
        matrix = matrix * spread.sum(0)
        spread[n : 2 * n, :n] = np.diag(here.at.f[1] * units[:n])
        spread[n : 2 * n, -q:] = here.by.f[:, 0].T * units[-q:]
        right = np.zeros((matrix.shape[1], 2))
        right[: len(residual), 0] = -residual
        if normal is not None:
            matrix = np.vstack([matrix, normal @ spread])
            right[-1] = normal @ (guess - z), abs(matrix[-1]).max()
        rows = abs(matrix).max(1, keepdims=True)
        rows[rows == 0] = 1
        matrix /= rows
        matrix[range(n), range(n)] -= _REGULARISATION
        change, tangent = (spread @ approximate_solve(matrix, right / rows)).T
        return change, tangent
