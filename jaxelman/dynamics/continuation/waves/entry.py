"""Oscillations, as the calls of continuation meet them."""

import functools
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
from jaxtyping import PyTree

from ....core.checks import as_argument, float_dtype, require, require_single
from ....models.delayed import AbstractDelayedNetwork
from ....models.layer import per_neuron
from ...arguments import as_network
from ...oscillations.equations import AbstractWaveEquation, MapEquation
from ...oscillations.member import on_host
from ...oscillations.oscillation import as_equation, as_rtol
from ...oscillations.wave import Oscillation
from ..arguments import NoBranchError, low_ends, require_untraced, trace_build
from ..bifurcation import Bifurcation
from ..families import AbstractFamily, BranchStarts, Build, Fixed, Hint, Ranges, Values, Varied
from ..paths.explore import Departure
from .births import from_hopf, from_oscillation, gives_birth
from .branches import WaveBranches
from .layout import Layout
from .members import Recipe, WaveMember
from .points import WavePoints
from .starts import first_curve, first_points, hint_of


def _read(build: Build, values: Values) -> AbstractWaveEquation:
    """The equation of what `build` returns."""
    built = build(**values)
    network, *rest = built if isinstance(built, tuple | list) else (built,)
    dtype, inputs, period = float_dtype(network), None, None
    if len(rest) == 2:
        inputs, period = rest[0], as_argument("the period", rest[1], (), dtype)
        require("the period", period, lambda period: period > 0, "positive")
        require_single("the period", period.shape)
        if not callable(inputs):
            raise TypeError(
                f"build returned inputs of type {type(inputs).__name__} with a period, but a "
                "function of time was expected"
            )
    elif not isinstance(network, AbstractDelayedNetwork):
        inputs = as_network(network).as_inputs(rest[0], dtype)
        if inputs.shape[:-1] != (1,):
            raise ValueError(
                f"build returned inputs of shape {inputs.shape}, but an oscillation needs one "
                "constant row, or a function of time and its period"
            )
        inputs = inputs[0]
    require_single("what build returned", getattr(network, "batch_shape", ()))
    return as_equation(network, inputs, period, dtype)  # pyright: ignore[reportArgumentType]


class WaveFamily(AbstractFamily):
    """For a `build` that returns a periodic input's period too, or if an oscillation is given.

    Attributes:
        member_type: Gives the equations at a value of the parameter.
    """

    noun, solution_type, curves = "oscillation", Oscillation, ()
    member_type = WaveMember

    def __init__(self, build: Build, ranges: Ranges, fixed: Values):
        if len(ranges) > 1:
            self.curve_through()
        self.ranges = ranges
        self.build = trace_build(functools.partial(_read, build), low_ends(ranges), fixed)
        require_untraced(self.build)
        self.types: AbstractWaveEquation = self.build.result_shapes
        self.layout = Layout(self.types.size, self.types.is_forced)

    @classmethod
    def accepts(cls, built: PyTree, hint: PyTree, ranges: Ranges) -> bool:
        parts = built if isinstance(built, tuple | list) else (built,)
        if len(parts) == 3:
            return True
        if len(parts) != 2 and not (parts and isinstance(parts[0], AbstractDelayedNetwork)):
            return False
        if isinstance(hint, Bifurcation):
            return isinstance(hint.solution, Oscillation) or (hint.kind, len(ranges)) == ("hopf", 1)
        return isinstance(hint, Oscillation)

    def as_hint(self, name: str, hint: PyTree) -> Hint:
        """A `wave` with its period, a flat state to `start` from or near to, or a history."""
        types = self.types
        if name == "start" and callable(hint) and not isinstance(hint, Oscillation):
            if isinstance(types, MapEquation):
                raise TypeError("start is a function, but a discrete network starts from a state")
            return Hint(name, hint, ())
        if isinstance(hint, Oscillation):
            if (size := hint.state_harmonics.shape[-1]) != types.size:
                raise ValueError(f"{name} has {size} states, but build gives {types.size}")
            arrays = np.asarray(hint.state_harmonics), np.asarray(hint.period)
            return Hint("wave", arrays, hint.period.shape)
        if isinstance(types, MapEquation):
            state = types.network.as_state(name, hint, types.dtype)
        else:
            state = per_neuron(name, hint, types.size, types.dtype)
        return Hint("start" if name == "start" else "state", np.asarray(state), state.shape[:-1])

    def starts(self, p: Varied, fixed: Fixed, hint: Hint | None) -> Iterator[list[BranchStarts]]:
        for member in range(len(p)):
            yield [self.start(member, float(p[member, 0]), fixed, hint_of(member, hint))]

    def start(self, member: int, value: float, fixed: Fixed, hint: Hint | None) -> BranchStarts:
        """Where one member's branch begins, given its own hint."""
        solver, multiple = self._points_of(fixed, 1, member), 1
        curve = on_host(lambda: first_curve(solver, value, hint))
        if curve is not None and self.types.is_forced:
            multiple = round(solver.member(value).frequency / curve.frequency)
        kind = self._kind(fixed, multiple)
        points = first_points(kind, member, value, curve)
        return BranchStarts(kind, np.array([member]), lambda: points)

    def born_at(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[WaveBranches, Departure | None]:
        value, multiple, is_hopf = float(p[0, 0]), 1, point.kind == "hopf"
        fits = not self.types.is_forced if is_hopf else isinstance(point.solution, Oscillation)
        if not fits:
            raise TypeError(f"start is {point}, which is no point of this build's oscillations")
        if not (is_hopf or gives_birth(point.kind, float(point.frequency * point.solution.period))):
            raise NoBranchError(
                f"what is born at {point} jumps between two curves in each step, so it is no "
                "oscillation; follow it in a network whose one step is two of these"
            )
        if self.types.is_forced:
            frequency = self._points_of(fixed, 1, 0).member(value).frequency
            multiple = round(frequency / float(point.solution.frequency))
            multiple *= 1 + (point.kind == "period_doubling")
        kind, depart = self._kind(fixed, multiple), from_hopf if is_hopf else from_oscillation
        return kind, on_host(lambda: depart(kind, point, value))

    def _points_of(self, fixed: Fixed, multiple: int, member: int) -> WavePoints:
        recipe = Recipe(self.build, {name: x[member] for name, x in fixed.items()}, multiple)
        (ends,), rtol = self.ranges.values(), as_rtol(None, self.types.dtype)
        return WavePoints(self.member_type, recipe, ends, self.layout, rtol)

    def _kind(self, fixed: Fixed, multiple: int) -> WaveBranches:
        points_of = functools.partial(self._points_of, fixed)
        return WaveBranches(points_of, multiple, self.ranges, fixed, self.types.dtype)

    @classmethod
    def curve_through(cls, *_: object) -> NoReturn:
        raise ValueError(
            "bifurcations of oscillations are followed in one parameter only; give arrays in `at` "
            "for a branch at each value of another"
        )

    @classmethod
    def locate(cls, *_: object) -> NoReturn:  # pyright: ignore[reportIncompatibleMethodOverride]
        cls.curve_through()
