"""What the path follower asks of a kind of solution, such as orbits or their folds."""

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, PyTree

from .points import Flags, Indices, Numbers, Points, Vectors

# Rounding moves a level by up to this many grains.
_LEVEL_NOISE = 64


class End(enum.IntEnum):
    """Why a leg ends. Those from `stalled` on are failures."""

    range = 0
    closed = 1
    merged = 2
    resonance = 3
    bogdanov_takens = 4
    infinite_period = 5
    stalled = 6
    diverged = 7
    max_steps = 8
    not_resolved = 9
    no_start = 10


GOING = -1  # in place of an `End`


class Crossings(NamedTuple):
    """Short links in each of which something changes, by the points at their ends and within.

    Attributes:
        before: The first end.
        at: The change itself, by interpolation.
        after: The second end.
        smooth: Whether the link was seen to be smooth. If not, it may hold a kink.
    """

    before: Points
    at: Points
    after: Points
    smooth: Flags

    @classmethod
    def join(cls, parts: Sequence["Crossings"]) -> "Crossings":
        before, at, after, smooth = zip(*parts, strict=True)
        return cls(Points.join(before), Points.join(at), Points.join(after), np.concatenate(smooth))

    def take(self, rows: np.ndarray) -> "Crossings":
        before, at, after, smooth = self
        return Crossings(before.take(rows), at.take(rows), after.take(rows), smooth[rows])


class Event(NamedTuple):
    """A bifurcation in one of some `Crossings`.

    Attributes:
        row: Which of them.
        kind: Its name.
        solution: The solution there.
        angle: Of the critical multiplier, if the solution has multipliers.
        frequency: Of the critical mode, for each step or unit of time.
        supercritical: None where that has no meaning.
        rank: Which it is, of several events of one kind at one point.
        is_last: Beyond it the leg only repeats itself.
        eigenvector: The critical mode of an equilibrium.
        first_lyapunov_coefficient: Of a Hopf point.
    """

    row: int
    kind: str
    solution: PyTree
    angle: float | None
    frequency: float
    supercritical: bool | None = None
    rank: int = 0
    is_last: bool = False
    eigenvector: Complex[np.ndarray, " n"] | None = None
    first_lyapunov_coefficient: float | None = None


class AbstractKind(abc.ABC):
    """Equations with one unknown too many, for each member of a batch.

    Attributes:
        name: What a branch consists of.
        plural: What a printout calls its solutions.
        height_label: Of the axis on which `heights` are drawn, with {} for the output's number.
        fixed: The values of the other parameters, for each member.
        names: The varied parameters, which are the last entries of a solution.
        low: The least values of the last entries. Any before the parameters are angles or
            frequencies.
        high: Their greatest values.
        inner_end: How a leg ends at the bound of such an entry.
        weights: Of the squares of the entries, in a length.
        input_period: The steps of the input of discrete orbits.
        lanes: How many points `correct` solves in about the time of one.
        in_threads: Whether it is safe, and pays, to follow several chunks of a batch at once.
        dtype: That of the user's equations, and of the results.
        is_wide: Whether it computes in float64 though that is float32.
        can_widen: Whether it is float32, and its family can be `widened` to float64.
    """

    name: str
    plural: str
    height_label: str
    fixed: dict[str, np.ndarray]
    names: tuple[str, ...]
    low: Float[np.ndarray, " bounded"]
    high: Float[np.ndarray, " bounded"]
    inner_end: End = End.resonance
    weights: Float[np.ndarray, " size"]
    input_period: int | None = None
    lanes: int = 1
    in_threads: bool = False
    dtype: np.dtype
    is_wide: bool = False
    can_widen: bool = False

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @abc.abstractmethod
    def correct(
        self,
        near: Points,
        guess: Vectors,
        normal: Vectors,
        tolerance: Numbers,
        patient: bool = False,
    ) -> tuple[Points, Flags]:
        """Solve the equations together with `normal @ (z - guess) = 0`, by Newton's method.

        Args:
            near: Neighbours, whose leg, place and memory the new points take over.
            guess: Where to begin.
            normal: The new tangents point to its side.
            tolerance: Stop after a correction of this size, in units, or else at rounding.
            patient: Go on even if the corrections do not shrink at once.

        Returns:
            The points, and which of them were solved.
        """

    @abc.abstractmethod
    def levels(self, chain: Points) -> Float[np.ndarray, "count _"]:
        """Smooth functions whose zeros are events, in falling order, at consecutive points."""

    @abc.abstractmethod
    def events(self, crossings: Crossings) -> list[Event]:
        """Name what happens in each link."""

    @abc.abstractmethod
    def solutions(self, points: Points) -> PyTree:
        """The points as users get them: a batch with one axis."""

    @abc.abstractmethod
    def variables(self, solutions: PyTree) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """What a dataset holds of a batch of solutions, with names for all but the first axis."""

    @abc.abstractmethod
    def heights(self, solutions: PyTree) -> Float[np.ndarray, "*batch lines outputs"]:
        """What a bifurcation diagram shows of a batch of solutions, or of an event's."""

    def level_noise(self, chain: Points) -> Numbers:
        """How far rounding can move a level at each point."""
        return _LEVEL_NOISE * chain.grain

    def ends(self, points: Points) -> Indices:
        """The `End` of each leg that the equations themselves end at these points, or `GOING`."""
        return np.full(points.rows, GOING)

    def merge(self, last: Points) -> Points:
        """Where a leg that `ends` as merged meets the other branch. An event there is its last."""
        return last

    def nearest_copy(self, goal: Vectors, here: Points) -> Vectors:
        """Of the vectors that stand for the same solution as `goal`, the one nearest to `here`."""
        return goal

    def parameters(self, points: Points) -> dict[str, np.ndarray]:
        """The values of all parameters at the points."""
        varied = points.z[:, -len(self.names) :].T.astype(self.dtype)
        fixed = {name: values[points.member] for name, values in self.fixed.items()}
        return dict(zip(self.names, varied, strict=True)) | fixed

    def holds(self, points: Points) -> Flags:
        """Whether the points lie within the bounds, up to rounding."""
        values = points.z[:, -len(self.low) :]
        slack = points.grain[:, None] * (self.high - self.low)
        return np.all((self.low - slack <= values) & (values <= self.high + slack), axis=1)
