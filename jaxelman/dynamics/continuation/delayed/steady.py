"""What branches of equilibria and curves of their bifurcations share.

The exponents of a point are its unstable characteristic roots and the next few, times the network's
time scale. Each point's roots are refined from its neighbour's, and confirmed by a count.
"""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import abc
import contextlib

import numpy as np
from jaxtyping import Complex, Float

from ....batching.batches import Batch
from ....batching.hardware.blas import with_one_blas_thread
from ....core.fields import construct
from ....core.results import Result
from ...roots.count import Characteristic, ContourFailure
from ...roots.near_axis import roots_near_axis
from ..families import Fixed, Ranges
from ..paths.kinds import AbstractKind
from ..paths.limits import LEAST_NEUTRAL, NOISE
from ..paths.points import Flags, Numbers, Points, Vectors, length
from .corrector import Corrector, Gauge, Solved
from .critical import root_at
from .equilibrium import Equilibrium
from .expansion import Expansion
from .family import DelayedFamily, HostFamily

Exponents = Complex[np.ndarray, " _"]

# So many stable roots are watched, so that each is seen to approach the axis before it crosses.
_STABLE_ROOTS = 6
# Exponents further left are not sought, as ever more of them lie there.
_LEAST_RATE = -3.0


class AbstractEquilibria(AbstractKind):
    """Equilibria of a family of delayed networks. Its memory is a `Gauge`."""

    plural, height_label = "equilibria", "neuron {}"

    def __init__(self, family: DelayedFamily, kind: str | None, ranges: Ranges, fixed: Fixed):
        self.name, self.fixed, self.names = kind or "equilibrium", fixed, tuple(ranges)
        (self.size,), self.dtype = family.state.shape, family.state.dtype
        self.low, self.high = np.array([*ranges.values()], self.dtype).astype(float).T
        self.corrector = Corrector(HostFamily(family, fixed), kind, self.high - self.low)
        of_states = np.full(2 * self.size, 0.5 / self.size)
        self.weights = np.append(of_states, np.ones((kind == "hopf") + len(ranges)))
        self.matrices = Batch.of(like=(np.broadcast_to(0.0, (self.size,) * 2), 2))

    def unsolved(self, member: int, z: np.ndarray, gauge: Gauge) -> Points:
        """A row that can stand for a neighbour, where there is none yet."""
        zero, none, z = np.zeros(1), np.zeros((1, 0)), z[None]
        leg = np.array([2 * member])
        return Points(leg, zero, z, z, z, zero, gauge.memory[None], none + 0j, none)

    def expand(self, member: int, z: np.ndarray) -> Expansion:
        return self.corrector.family.expand(member, z[: self.size], z[-len(self.names) :])

    def correct(
        self,
        near: Points,
        guess: Vectors,
        normal: Vectors,
        tolerance: Numbers,
        patient: bool = False,
    ) -> tuple[Points, Flags]:
        @np.errstate(all="ignore")  # the rows that fail hold anything
        def correct_row(row: int) -> Points:
            old = near.take(slice(row, row + 1))
            at = int(old.member[0]), Gauge.of(old.memory[0])
            end = self.corrector.solve(*at, guess[row], normal[row], tolerance[row], patient)
            return self._as_point(old, end)

        def work() -> Points:
            return Points.join([*map(correct_row, range(near.rows))])

        points = with_one_blas_thread(self.matrices, work)
        return points, np.any(np.isfinite(points.exponents), axis=1)

    def _as_point(self, near: Points, end: Solved) -> Points:
        """It has no exponents if it was not solved, or if its roots could not be counted."""
        (z, tangent, units, here), n = end, self.size
        gauge, exponents = Gauge.of(near.memory[0]).at(here), np.zeros(0, complex)
        if np.isfinite(tangent).all():
            with contextlib.suppress(ContourFailure):
                exponents = self._exponents(here, z, gauge, near.exponents[0])
        scale = self.scale(here, 1 / units, exponents, gauge)
        tangent = tangent / length(tangent[None] * scale, self.weights)
        rounded = abs(z)
        rounded[n : 2 * n] += abs(here.at.f[1] * here.x)
        grain = self.rounding * np.hypot(1, length(rounded[None] * scale, self.weights)[0])
        signs = self.signs(here, tangent * np.square(scale), gauge)
        row = z, tangent, scale, grain, gauge.memory, exponents, signs
        return Points(near.leg, near.place, *(column[None] for column in row))

    def _exponents(
        self, here: Expansion, z: np.ndarray, gauge: Gauge, near: Exponents
    ) -> Exponents:
        at, kind = here.at, self.corrector.kind
        # Newton's method may end just outside a range that begins with no delay or no decay.
        delays, decay = np.maximum(at.delays, 0), np.maximum(at.decay, 0)
        function = Characteristic(np.asarray(at.weights * at.f[1]), delays, decay, self.rounding)
        root = np.complex128(root_at(kind, z.item(2 * self.size)))
        critical = {None: [], "hopf": [root, root.conj()]}.get(kind, [root])
        known = np.unique(near[near.real > _LEAST_RATE]) / gauge.time
        guesses = np.append(known, critical[:1]) if len(near) else None
        stable = _STABLE_ROOTS + len(critical)
        roots = roots_near_axis(function, guesses, stable, _LEAST_RATE / gauge.time)
        for root in critical:
            roots = np.delete(roots, abs(roots - root).argmin())
        return (roots.real - self.neutral(here, gauge) + 1j * abs(roots.imag)) * gauge.time

    def neutral(self, here: Expansion, gauge: Gauge) -> float:
        """Rounding the weights moves the slowest root by this much. Up to there it is stable."""
        decay, delay = float(here.at.decay.min()), gauge.time - gauge.response
        return max(2 * self.rounding * decay / (1 + decay * delay), LEAST_NEUTRAL / gauge.time)

    def level_noise(self, chain: Points) -> Numbers:
        """The roots are exact for the rounded terms, however long a step is."""
        return np.full(chain.rows, NOISE * self.rounding)

    def scale(
        self, here: Expansion, plain: np.ndarray, exponents: Exponents, gauge: Gauge
    ) -> np.ndarray:
        """That of `Points`, given one over the units of the corrector."""
        return plain

    @abc.abstractmethod
    def signs(self, here: Expansion, heading: np.ndarray, gauge: Gauge) -> Float[np.ndarray, " _"]:
        """Those of `Points`. The tangent has a positive product with `heading`."""

    def solutions(self, points: Points) -> Equilibrium:
        pairs = zip(points.member.tolist(), points.z, strict=True)
        residuals = [abs(self.expand(*pair).velocity()).max() for pair in pairs]
        kind = self.corrector.kind
        return construct(
            Equilibrium,
            states=points.z[:, : self.size].astype(self.dtype),
            stable=(points.unstable == 0) & (kind is None),
            frequency=points.z[:, 2 * self.size].astype(self.dtype) if kind == "hopf" else None,
            residual=np.array(residuals, self.dtype),
            success=np.ones(points.rows, bool),
            result=construct(Result, code=np.zeros(points.rows, np.int8)),
        )

    def variables(self, solutions: Equilibrium) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        variables = {"states": (("state",), np.asarray(solutions.states))}
        if solutions.frequency is None:
            return variables
        return variables | {"frequency": ((), np.asarray(solutions.frequency))}

    def heights(self, solutions: Equilibrium) -> Float[np.ndarray, "*batch 1 n"]:
        return np.asarray(solutions.states)[..., None, :]
