"""Branches of equilibria in one parameter: their events, and the ways off them."""

# pyright: reportAttributeAccessIssue=false
# NumPy's stubs deny `.real` and `.imag` to an array whose dtype they cannot infer.

import contextlib
from collections.abc import Iterable

import numpy as np
import scipy.linalg
from jaxtyping import Float, Inexact

from ....core.fields import replace
from ..families import Fixed, Ranges
from ..paths.corners import UNEVEN, find_kinks
from ..paths.explore import Departure
from ..paths.kinds import Crossings, Event
from ..paths.naming import name_events
from ..paths.points import Flags, Points, Vectors, peak
from ..paths.switching import depart_across
from .corrector import Gauge
from .critical import CriticalBasis, cubic_coefficient, null_vectors, root_at
from .expansion import Expansion
from .family import DelayedFamily
from .steady import AbstractEquilibria, Exponents

# A varied delay turns the phase of each root, and a root can cross the axis once in every turn.
# This many radians count as a whole range, which makes the longest step a quarter of a turn.
_RADIANS_IN_RANGE = 8 * np.pi
# That holds for the roots whose exponents are this near the axis.
_NEAR_AXIS = 1.0


class EquilibriumBranches(AbstractEquilibria):
    """Equilibria as one parameter varies."""

    def __init__(self, family: DelayedFamily, ranges: Ranges, fixed: Fixed):
        super().__init__(family, None, ranges, fixed)

    def solve(self, member: int, guesses: Iterable[np.ndarray], p: np.ndarray) -> Points:
        """The equilibrium near the first guess that has one, or no point."""
        normal, none = np.eye(len(self.weights))[-1:], []
        for x in guesses:
            z = np.concatenate([x, x, p])
            near = self.unsolved(member, z, Gauge.first(self.corrector.family, member, x, p))
            point, solved = self.correct(near, z[None], normal, np.zeros(1), True)
            point.z[:, -1] = p
            if solved[0]:
                return point
            if np.isfinite(point.tangent).all():
                raise ValueError(
                    f"at {self.names[0]} = {p[0]:g} the characteristic roots near the imaginary "
                    "axis are too many to count; use shorter delays, or fewer neurons"
                )
            none = [point.take(solved)]
        return Points.join(none)

    def scale(
        self, here: Expansion, plain: np.ndarray, exponents: Exponents, gauge: Gauge
    ) -> np.ndarray:
        frequency = exponents.imag[abs(exponents.real) < _NEAR_AXIS].max(initial=0) / gauge.time
        turning = frequency * abs(here.by.delays * (here.at.weights != 0)).max()
        return np.append(plain[:-1], max(plain[-1], turning / _RADIANS_IN_RANGE))

    def signs(self, here: Expansion, heading: np.ndarray, gauge: Gauge) -> Float[np.ndarray, " 2"]:
        n, slopes = self.size, here.velocity_slopes()
        slopes[range(n), range(n)] -= self.neutral(here, gauge)
        bordered = np.vstack([slopes, np.append(heading[:n], heading[-1])])
        return np.array([np.linalg.slogdet(matrix).sign for matrix in (bordered, slopes[:, :n])])

    def levels(self, chain: Points) -> Float[np.ndarray, "count _"]:
        return chain.rates

    def events(self, crossings: Crossings) -> list[Event]:
        at, events = crossings.at, []
        named = name_events(crossings, find_kinks(self, crossings, self._are_kinked), False)
        for row, names in enumerate(named):
            frequencies = np.array([angle for _, angle, _ in names]) / Gauge.of(at.memory[row]).time
            if [kind for kind, *_ in names] == ["hopf"] * len(names) and len(names):
                frequencies = self._refine_hopf(crossings, row, frequencies)
            for index, (kind, _, _) in enumerate(names):
                events.append(
                    self._event(at.take([row]), kind, frequencies, index)._replace(row=row)
                )
        return events

    def _are_kinked(self, near: Points, a: Vectors, b: Vectors) -> Flags:
        ways = zip(near.member.tolist(), np.stack([a, (a + b) / 2, b], 1), strict=True)
        slopes = np.array([[self.expand(member, z).at.f[1] for z in way] for member, way in ways])
        changes = np.sort(abs(np.diff(slopes, axis=1)), 1)
        noise = self.rounding**0.5 * abs(slopes).max(1)
        return np.any(changes[:, 1] > UNEVEN * changes[:, 0] + noise, axis=1)

    def _refine_hopf(self, crossings: Crossings, row: int, frequencies: np.ndarray) -> np.ndarray:
        """Solve the defining system of each pair, and move the point `at` to the last solution."""
        before, at, after, _ = crossings.take(np.array([row]))
        corrector, refined = self.corrector._replace(kind="hopf"), frequencies.copy()
        reach = after.place - before.place + at.coarse
        for index, frequency in enumerate(frequencies):
            guess = np.insert(at.z[0], -1, frequency)
            end = corrector.solve(int(at.member[0]), Gauge.of(at.memory[0]), guess, None)
            z = np.delete(end.z, -2)
            if np.isfinite(end.tangent).all() and peak((z - at.z) * at.scale) < reach:
                crossings.at.z[row], refined[index] = z, end.z[-2]
        return refined

    def _event(self, at: Points, kind: str, frequencies: np.ndarray, index: int) -> Event:
        """One of the events that share a point."""
        frequency = frequencies[index]
        of_hopf = self.dtype.type(frequency) if kind == "hopf" else None
        solution = replace(self.solutions(at)[0], stable=np.False_, frequency=of_hopf)
        event = Event(0, kind, solution, None, frequency)
        if kind == "kink":
            return event
        here, root = self.expand(int(at.member[0]), at.z[0]), root_at(kind, frequency)
        basis = CriticalBasis.of(here, root, self.rounding)
        is_copy = np.isclose(frequencies, frequency, self.rounding**0.5, 0)
        rank, modes = int(is_copy[:index].sum()), _modes(basis, int(is_copy.sum()))
        mode = modes[rank % len(modes)]
        eigenvector = mode.astype(np.result_type(self.dtype, np.complex64))
        event = event._replace(rank=rank, eigenvector=eigenvector)
        # Where several modes are critical together, one coefficient does not decide.
        cubic = np.nan
        if kind != "fold" and len(frequencies) == 1:
            with contextlib.suppress(np.linalg.LinAlgError):
                w, _ = null_vectors(here.matrix(root), basis, mode)
                cubic = float(cubic_coefficient(kind, here, root, w, mode, self.rounding))
        return event._replace(
            supercritical=cubic < 0 if abs(cubic) > 0 else None,
            first_lyapunov_coefficient=cubic / frequency if kind == "hopf" else None,
        )

    def switch(self, near: Points, mode: np.ndarray, tangent: np.ndarray) -> Departure | None:
        """Leave a branch point across the old branch's `tangent`."""
        parameter = np.eye(len(self.weights))[-1:]
        birth = self.correct(near, near.z, parameter, np.full(1, np.inf))[0]
        way = np.concatenate([mode, self.expand(0, birth.z[0]).at.f[1] * mode, [0]])
        return depart_across(
            self, birth, self.rounding**0.5 / peak(way * birth.scale) * way, tangent
        )


def _modes(basis: CriticalBasis, copies: int) -> Inexact[np.ndarray, "_ n"]:
    """Null vectors of length 1, for a root with this multiplicity.

    Branches leave a multiple root only along modes that keep some of the network's symmetry. The
    null vector nearest to one neuron keeps whatever leaves that neuron in place: in a ring it is a
    standing wave. Two of those, a quarter of a period apart, make a rotating wave.
    """
    # The same root in two neurons of a chain has one mode only.
    space = np.linalg.qr(basis.right[:, -min(copies, basis.is_critical.sum()) :]).Q
    # Of neurons that a symmetry makes equal, the first is taken, whatever the rounding.
    preference = np.linspace(1, 0.999, len(space))
    turn = scipy.linalg.qr(space.conj().T * preference, mode="economic", pivoting=True)[0]
    modes = (space @ turn).T
    largest = np.take_along_axis(modes, (abs(modes) * preference).argmax(1)[:, None], 1)
    modes = modes * abs(largest) / largest
    if len(modes) > 1 and np.iscomplexobj(modes):
        return np.vstack([(modes[0] + 1j * modes[1]) / np.sqrt(2), modes[0], *modes[2:]])
    return modes
