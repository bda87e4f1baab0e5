"""Equilibria of delayed networks, as the calls of continuation meet them."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ....batching.host import as_host_array
from ....core.checks import float_dtype
from ....core.fields import replace
from ....core.results import fill_failures
from ..arguments import low_ends, require_untraced
from ..bifurcation import Bifurcation, located_result
from ..families import AbstractFamily, BranchStarts, Build, Fixed, Hint, Ranges, Values, Varied
from ..paths.explore import Departure
from ..paths.points import Points
from .branches import EquilibriumBranches
from .corrector import Gauge
from .critical import KINDS
from .curves import EquilibriumCurves
from .equilibrium import Equilibrium
from .family import DelayedFamily, split_built
from .implicit import CriticalPoint, locate
from .starts import starting_states


class EquilibriumFamily(AbstractFamily):
    """For a `build` that returns a delayed network, with or without a history."""

    noun, solution_type, curves = "equilibrium", Equilibrium, KINDS

    def __init__(self, build: Build, ranges: Ranges, fixed: Values):
        self.build, self.ranges = build, ranges
        self.family = DelayedFamily.trace(build, low_ends(ranges), fixed)
        require_untraced(self.family)

    @classmethod
    def accepts(cls, built: PyTree, hint: PyTree, ranges: Ranges) -> bool:
        return split_built(built) is not None

    def as_hint(self, name: str, hint: PyTree) -> Hint:
        """A state as `guess`, or a history as `start`."""
        if name == "start" and callable(hint):
            return Hint(name, hint, ())
        if isinstance(hint, Equilibrium):
            name, hint = "guess", hint.states
        state = self._as_state(name, hint)
        return Hint(name, state, state.shape[:-1])

    def _as_state(self, name: str, value: PyTree) -> Float[np.ndarray, "*batch n"]:
        shape = self.family.state.shape
        return as_host_array(name, value, shape if np.ndim(value) else ()) + np.zeros(shape)

    def starts(self, p: Varied, fixed: Fixed, hint: Hint | None) -> Iterator[list[BranchStarts]]:
        kind = EquilibriumBranches(self.family, self.ranges, fixed)

        def first_point(member: int) -> Points:
            given = None if hint is None else hint.value
            given = given[member] if isinstance(given, np.ndarray) else given
            if hint is not None and hint.name == "guess":
                return kind.solve(member, [np.asarray(given)], p[member])
            values = {name: values[member] for name, values in fixed.items()}
            values |= zip(self.ranges, p[member].astype(float_dtype()), strict=True)
            network, history = split_built(self.build(**values))  # pyright: ignore
            history = next(x for x in (given, history, 0.0) if x is not None)
            x = self._as_state("history", history(0.0) if callable(history) else history)
            first = kind.corrector.family.expand(member, x, p[member])
            history = history if callable(history) else x.astype(kind.dtype)
            return kind.solve(member, starting_states(network, history, first), p[member])

        each = np.arange(len(p))[:, None]
        yield [BranchStarts(kind, one, functools.partial(first_point, one.item())) for one in each]

    def born_at(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[EquilibriumBranches, Departure | None]:
        kind, (x, gauge) = EquilibriumBranches(self.family, self.ranges, fixed), self._read(point)
        if point.kind != "branch_point":
            return kind, None
        near = kind.unsolved(0, np.concatenate([x, x, p[0]]), gauge)
        mode, tangent = np.real(point.eigenvector), point._site.tangent  # pyright: ignore
        return kind, kind.switch(near, np.asarray(mode, float), np.asarray(tangent, float))

    def curve_through(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[EquilibriumCurves, Points]:
        x, gauge = self._read(point)
        kind = EquilibriumCurves(self.family, point.kind, self.ranges, fixed, gauge)
        z = np.concatenate([x, x, np.repeat(point.frequency, point.kind == "hopf"), p[0]])
        near, along = kind.unsolved(0, z, gauge), [*self.ranges].index(point.varied[0])
        return kind, kind.solve_along(near, near.z, along)

    def _read(self, point: Bifurcation) -> tuple[Float[np.ndarray, " n"], Gauge]:
        state = np.asarray(_state_of(self.family, "start", point), float)
        return state, Gauge.of(np.asarray(point._site.memory, float))

    @classmethod
    def locate(
        cls,
        build: Build,
        point: Bifurcation,
        value: Float[Array, ""],
        fixed: dict[str, Array],
        fill: ArrayLike,
    ) -> Bifurcation:
        family, site = DelayedFamily.trace(build, {point.varied[0]: value}, fixed), point._site
        dtype = family.state.dtype
        state, frequency, value, memory, width = (
            jnp.asarray(array, dtype)
            for array in (
                _state_of(family, "point", point),
                point.frequency,
                value,
                site.memory,
                site.width,
            )
        )
        mode = jnp.asarray(point.eigenvector, np.result_type(dtype, np.complex64))
        near, classify = (
            CriticalPoint(state, frequency, value, mode),
            point.supercritical is not None,
        )
        found, cubic, residual, success = locate(
            point.kind, classify, family, fixed, near, memory, width
        )
        result, coefficient = located_result(success), point.first_lyapunov_coefficient
        if cubic is not None and point.kind == "hopf":
            coefficient = cubic / found.frequency
        found, coefficient = fill_failures((found, coefficient), success, fill)
        solution = replace(
            point.solution,
            states=found.state,
            frequency=found.frequency if point.kind == "hopf" else None,
            residual=residual,
            success=success,
            result=result,
        )
        return replace(
            point,
            parameters={point.varied[0]: found.value} | fixed,
            solution=solution,
            supercritical=None if cubic is None else cubic < 0,
            frequency=found.frequency,
            eigenvector=found.eigenvector,
            first_lyapunov_coefficient=coefficient,
            result=result,
        )


def _state_of(family: DelayedFamily, name: str, point: Bifurcation) -> Float[ArrayLike, " n"]:
    if not isinstance(point.solution, Equilibrium):
        found = type(point.solution).__name__
        raise TypeError(f"{name} holds an {found}, but build gives a delayed network")
    if point.solution.states.shape != family.state.shape:
        raise ValueError(
            f"{name} has {point.solution.states.shape[-1]} neurons, but build gives "
            f"{family.state.shape[0]}"
        )
    return point.solution.states
