"""Branches of orbits in one parameter: their stability, their events, and the ways off them."""

import jax
import numpy as np
from jaxtyping import Complex, Float

from ....core.fields import replace
from ...orbits.orbit import Orbit
from ..paths.corners import find_kinks
from ..paths.explore import Departure
from ..paths.kinds import Crossings, Event
from ..paths.naming import name_events
from ..paths.points import Flags, Numbers, Points, Vectors
from ..paths.switching import depart, depart_across
from . import kernels
from .cycles import AbstractCycles, Pencils

# In epsilons. A zero state has no size, so the first step from it is below any likely unit.
_LEAST_AMPLITUDE = 0.01
_VERDICTS = {1: True, -1: False, 0: None}


class OrbitBranches(AbstractCycles):
    """Orbits whose period is a multiple of the input's."""

    def solve(self, members: np.ndarray, z: Vectors) -> Points:
        """The orbits near `z` at the same parameter. Members that have none are left out."""
        finite = np.all(np.isfinite(z), axis=1)
        z, normal = np.where(finite[:, None], z, 0).astype(float), np.zeros(z.shape)
        normal[:, -1] = 1
        points, solved = self.correct(self.unsolved(members, z), z, normal, 0 * z[:, 0], True)
        points.z[:, -1] = z[:, -1]
        return points.take(finite & solved)

    def stability(
        self, pencil: Pencils, exponents: Complex[np.ndarray, "count n"], tangent: Vectors
    ) -> tuple[np.ndarray, np.ndarray]:
        n = self.size
        last, relation = (1 + self.neutral) * pencil[..., :n], pencil[..., n:]
        matrices = np.zeros((3, len(pencil), n + 1, n + 1))
        matrices[:, :, :n] = relation
        matrices[:2, :, :n, :n] -= last
        matrices[2, :, :n, :n] += last
        matrices[0, :, n], matrices[1:, :, n, n] = tangent, 1
        return exponents - self.neutral, np.linalg.slogdet(matrices)[0].T

    def levels(self, chain: Points) -> Float[np.ndarray, "count n"]:
        return chain.rates

    def events(self, crossings: Crossings) -> list[Event]:
        at = crossings.at
        by_row = name_events(crossings, find_kinks(self, crossings, self._are_kinked))
        named = [(row, *event) for row, events in enumerate(by_row) for event in events]
        if not named:
            return []
        rows, kinds, angles, ranks = map(np.array, zip(*named, strict=True))
        verdicts = np.zeros(len(rows))
        # Where several modes are critical together, one coefficient does not decide.
        asked = (kinds != "fold") & (kinds != "kink") & (np.bincount(rows)[rows] == 1)
        if asked.any():
            _, found = self._normal_forms(at.take(rows[asked]), angles[asked], ranks[asked])
            verdicts[asked] = found
        orbits = self.solutions(at)
        leaves, structure = jax.tree.flatten(replace(orbits, settled=np.zeros(at.rows, bool)))
        events, halves = [], self._has_halved(crossings)
        for (row, kind, angle, rank), verdict in zip(named, verdicts.tolist(), strict=True):
            orbit = structure.unflatten([leaf[row] for leaf in leaves])
            event = Event(
                row, kind, orbit, angle, angle / self.period, _VERDICTS[int(verdict)], rank
            )
            if kind == "branch_point" and halves[row]:
                event = event._replace(
                    kind="period_doubling",
                    solution=_first_half(orbit),
                    angle=np.pi,
                    frequency=2 * np.pi / self.period,
                    is_last=True,
                )
            events.append(event)
        return events

    def _are_kinked(self, near: Points, a: Vectors, b: Vectors) -> Flags:
        return self.run(kernels.kinked, np.zeros(near.rows, bool), near, a, b, near.memory)

    def _normal_forms(self, points: Points, angles: np.ndarray, ranks: np.ndarray) -> tuple:
        rows = points.z, points.memory, angles, ranks.astype(np.int32)
        return self.run(kernels.normal_forms, self.is_steep(points), points, *rows)

    def _has_halved(self, crossings: Crossings) -> Flags:
        """Whether the cycle is a shorter one twice over, somewhere in or next to each link."""
        before, at, after, _ = crossings
        if self.period % (2 * self.input_period):
            return np.zeros(at.rows, bool)

        def gap(z: Vectors) -> Numbers:
            first, second = np.split(self.cycles(z * at.scale), 2, axis=1)
            return abs(first - second).max((1, 2))

        return gap(at.z) < np.cbrt(at.grain) + gap(after.z - before.z)

    def critical_mode(
        self, point: Points, angle: float, rank: int
    ) -> Float[np.ndarray, "period n"]:
        """The mode of a real critical multiplier. Its largest entry is as large as the state."""
        return self._normal_forms(point, np.array([angle]), np.array([rank]))[0][0].real

    def switch(
        self, near: Points, mode: Float[np.ndarray, "period n"], tangent: np.ndarray | None
    ) -> Departure | None:
        """Leave a branch point across the old branch's `tangent`. A doubling needs none."""
        way = np.append(mode, 0 * self.widths)[None]
        parameter = np.append(0 * mode, self.widths)[None]
        birth = self.correct(near, near.z, parameter, np.full(1, np.inf))[0]
        birth = birth._replace(z=near.z, memory=near.memory)
        # The least step is well above the rounding of the state, or of zero.
        size = abs(near.z * way).max() / np.square(way).max()
        least = max(self.rounding**0.5 * size, self.rounding * _LEAST_AMPLITUDE)
        if tangent is None:
            return depart(self, birth, least * way[0], both_ways=False)
        return depart_across(self, birth, least * way[0], tangent)


def _first_half(orbit: Orbit) -> Orbit:
    half = orbit.period // 2
    states, outputs = jax.tree.map(lambda rows: rows[:half], (orbit.states, orbit.outputs))
    return replace(orbit, states=states, outputs=outputs, period=half)
