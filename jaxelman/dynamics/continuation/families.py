"""What the calls of continuation ask of a family of solutions, such as orbits or equilibria.

A family knows how to read `build` and where branches begin. It hands `paths/` an `AbstractKind`,
which holds the equations. `choice.py` lists the families.
"""

import abc
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from .bifurcation import Bifurcation
from .paths.explore import Departure
from .paths.kinds import AbstractKind
from .paths.points import Indices, Points

Build = Callable[..., PyTree]
Values = Mapping[str, ArrayLike]
Ranges = Mapping[str, tuple[float, float]]
Fixed = dict[str, np.ndarray]  # the parameters that are not varied, with a value for each member
Varied = Float[np.ndarray, "members varied"]


class Hint(NamedTuple):
    """A checked `start` or `guess`, whose arrays all lead with the axes `batch_shape`."""

    name: str
    value: PyTree
    batch_shape: tuple[int, ...]


class BranchStarts(NamedTuple):
    """Members whose branches advance together. `solve` gives the first points that exist."""

    kind: AbstractKind
    members: Indices
    solve: Callable[[], Points]


class AbstractFamily(abc.ABC):
    """One sort of solution of what `build` returns.

    Attributes:
        noun: What messages call one solution.
        solution_type: Its class.
        curves: The bifurcations that `curve_through` and `locate` take.
    """

    noun: ClassVar[str]
    solution_type: ClassVar[type]
    curves: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def __init__(self, build: Build, ranges: Ranges, fixed: Values):
        """Trace `build`. Only the dtypes of the `fixed` values matter."""

    @classmethod
    @abc.abstractmethod
    def accepts(cls, built: PyTree, hint: PyTree, ranges: Ranges) -> bool:
        """Whether it is meant, given what `build` returns and the `start` or `guess`, or None."""

    @classmethod
    def require_curve(cls, name: str, point: Bifurcation) -> None:
        if point.kind not in cls.curves:
            expected = ", ".join(cls.curves)
            raise ValueError(f"{name} is a {point.kind}, but one of {expected} was expected")

    def widened(self) -> Self:
        """The same family, computed in float64 if its kinds `can_widen`."""
        return self

    @abc.abstractmethod
    def as_hint(self, name: str, hint: PyTree) -> Hint:
        """Check a `start` or `guess` that is no bifurcation."""

    @abc.abstractmethod
    def starts(self, p: Varied, fixed: Fixed, hint: Hint | None) -> Iterator[list[BranchStarts]]:
        """Where each member's branch begins. Those of one list may be given to threads."""

    @abc.abstractmethod
    def born_at(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[AbstractKind, Departure | None]:
        """The branch that is born at a period doubling, a branch point or a Hopf point."""

    @abc.abstractmethod
    def curve_through(
        self, point: Bifurcation, p: Varied, fixed: Fixed
    ) -> tuple[AbstractKind, Points]:
        """The equations of a bifurcation's own curve, and its point on them, or no point."""

    @classmethod
    @abc.abstractmethod
    def locate(
        cls,
        build: Build,
        point: Bifurcation,
        value: Float[Array, ""],
        fixed: dict[str, Array],
        fill: ArrayLike,
    ) -> Bifurcation:
        """`locate_bifurcation`, from this `value` of the varied parameter. All may be traced."""
