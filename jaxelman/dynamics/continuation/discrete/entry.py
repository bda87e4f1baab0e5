"""Orbits of discrete networks, as the calls of continuation meet them."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ....batching.hardware.threads import free_cores
from ....core.fields import replace
from ....core.results import fill_failures
from ...orbits.orbit import Orbit
from ..arguments import low_ends, require_untraced
from ..bifurcation import Bifurcation, located_result
from ..families import AbstractFamily, BranchStarts, Build, Fixed, Hint, Ranges, Values, Varied
from ..paths.explore import Departure
from ..paths.points import Points
from .branches import OrbitBranches
from .critical import KINDS, CycleProblem
from .curves import OrbitCurves
from .cycles import AbstractCycles
from .family import DiscreteFamily, as_rows
from .implicit import Guess, locate
from .kernels import jacobian_entries
from .starts import starting_cycles

# The legs of a chunk advance together. More entries than this would leave the cache.
_CHUNK_ENTRIES = 2**16


class OrbitFamily(AbstractFamily):
    """For a `build` that returns a discrete network and one period of its input."""

    noun, solution_type, curves = "orbit", Orbit, KINDS

    def __init__(self, build: Build, ranges: Ranges, fixed: Values):
        self.family, self.ranges = DiscreteFamily.trace(build, low_ends(ranges), fixed), ranges
        self.fixed = fixed
        require_untraced(self.family)
        jacobian_entries(self.family.types[1].shape[0], self.family.size)

    @classmethod
    def accepts(cls, built: PyTree, hint: PyTree, ranges: Ranges) -> bool:
        return isinstance(built, tuple | list) and len(built) == 2

    def widened(self) -> Self:
        wide = copy.copy(self)
        wide.family = replace(self.family, is_wide=self.family.can_widen(self.fixed))
        return wide

    def as_hint(self, name: str, hint: PyTree) -> Hint:
        """A flat `start` or `guess`, or the `cycle` of an orbit."""
        if isinstance(hint, Orbit):
            cycle = np.asarray(_as_cycle(self.family, name, hint))
            return Hint("cycle", cycle, cycle.shape[:-2])
        network, inputs = self.family.types
        state = np.asarray(network.as_state(name, hint, inputs.dtype))
        return Hint(name, state, state.shape[:-1])

    def starts(self, p: Varied, fixed: Fixed, hint: Hint | None) -> Iterator[list[BranchStarts]]:
        p = p.astype(self.family.types[1].dtype)
        hints = {} if hint is None else {hint.name: hint.value}
        if "cycle" in hints:
            groups = [(np.arange(len(p)), hints["cycle"])]
        else:
            groups = starting_cycles(self.family, p, fixed, hints)
        for members, cycles in groups:
            equations = CycleProblem(cycles.shape[1], 1)
            kind = OrbitBranches(self.family, equations, self.ranges, fixed, len(members))
            cores = free_cores() if kind.in_threads else 1
            count = min(math.ceil(cycles.size / _CHUNK_ENTRIES / cores) * cores, len(members))
            z = np.concatenate([cycles.reshape(len(members), -1), p[members]], 1)
            chunks = ((members[c::count], z[c::count]) for c in range(count))
            yield [BranchStarts(kind, c[0], functools.partial(kind.solve, *c)) for c in chunks]

    def born_at(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[OrbitBranches, Departure | None]:
        z, period = self._solution(point, p), point.solution.period
        kind = OrbitBranches(self.family, CycleProblem(period, 1), self.ranges, fixed)
        mode = kind.critical_mode(_near(kind, point, z), *_critical(point))
        tangent = np.asarray(point._site.tangent)
        if point.kind == "period_doubling":
            kind = OrbitBranches(self.family, CycleProblem(2 * period, 1), self.ranges, fixed)
            z, mode, tangent = np.append(z[:, :-1], z)[None], np.concatenate([mode, -mode]), None
        near = _near(kind, point, z)
        near = near._replace(exponents=near.exponents * (kind.period // period))
        return kind, kind.switch(near, mode, tangent)

    def curve_through(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[OrbitCurves, Points]:
        z, along = self._solution(point, p), [*self.ranges].index(point.varied[0])
        equations = CycleProblem(point.solution.period, 2, point.kind, along)
        kind = OrbitCurves(self.family, equations, self.ranges, fixed)
        return kind, kind.through(_near(kind, point, z), *_critical(point))

    def _solution(self, point: Bifurcation, p: Varied) -> Float[np.ndarray, "1 size"]:
        cycle = _as_cycle(self.family, "start", point.solution)
        return np.append(np.asarray(cycle, float), p)[None]

    @classmethod
    def locate(
        cls,
        build: Build,
        point: Bifurcation,
        value: Float[Array, ""],
        fixed: dict[str, Array],
        fill: ArrayLike,
    ) -> Bifurcation:
        family, site = DiscreteFamily.trace(build, {point.varied[0]: value}, fixed), point._site
        cycle = _as_cycle(family, "point", point.solution)
        cycle, value, angle, extremes, width = (
            jnp.asarray(array, family.types[1].dtype)
            for array in (cycle, value, point.angle, site.memory, site.width)
        )
        equations = CycleProblem(point.solution.period, 1, point.kind)
        guess = Guess(cycle, value, angle, jnp.asarray(site.rank), extremes, width)
        found = locate(equations, point.supercritical is not None, family, fixed, guess)
        result = located_result(found.success)
        numbers = *found[:4], found.angle / equations.period
        value, angle, states, outputs, frequency = fill_failures(numbers, found.success, fill)
        solution = replace(
            point.solution,
            states=states,
            outputs=outputs,
            residual=found.residual,
            success=found.success,
            result=result,
        )
        return replace(
            point,
            parameters={point.varied[0]: value} | fixed,
            solution=solution,
            supercritical=found.supercritical,
            angle=angle,
            frequency=frequency,
            result=result,
        )


def _as_cycle(
    family: DiscreteFamily, name: str, orbit: Orbit
) -> Float[Array | np.ndarray, "*batch period n"]:
    if not isinstance(orbit, Orbit):
        raise TypeError(f"{name} holds an {type(orbit).__name__}, but build gives discrete orbits")
    cycle, steps = as_rows(orbit.states, np.ndim(orbit.success) + 1), family.types[1].shape[0]
    if orbit.period % steps or cycle.shape[-1] != family.size:
        raise ValueError(
            f"{name} has {orbit.period} steps of {cycle.shape[-1]} states, but build gives "
            f"{steps} inputs and {family.size} states"
        )
    return cycle


def _near(kind: AbstractCycles, point: Bifurcation, z: Float[np.ndarray, "1 size"]) -> Points:
    site = point._site
    near = kind.unsolved(np.zeros(1, int), z, np.asarray(site.memory)[None])
    return near._replace(exponents=np.asarray(site.exponents)[None])


def _critical(point: Bifurcation) -> tuple[float, int]:
    """The angle and the rank that pick its critical mode."""
    return np.asarray(point.angle).item(), np.asarray(point._site.rank).item()
