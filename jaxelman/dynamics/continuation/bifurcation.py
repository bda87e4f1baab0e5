"""A point at which a solution bifurcates."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike

from ...core.checks import is_concrete
from ...core.results import Result
from ...core.text import printable
from ..orbits.orbit import Orbit


class Site(NamedTuple):
    """What the path follower knew at a bifurcation, and needs to start from it."""

    tangent: ArrayLike
    memory: ArrayLike
    exponents: ArrayLike
    width: ArrayLike  # of the range in which it was found
    rank: ArrayLike


class Bifurcation(eqx.Module):
    """An event on a branch. Pass it as `start` to `continuation`, or to `locate_bifurcation`.

    Attributes:
        kind: "fold", "branch_point", "period_doubling", "neimark_sacker", "cusp", or "kink" where
            multipliers jump across the unit circle at a kink of an activation.
        parameters: The value of every parameter that was given.
        solution: The orbit there.
        supercritical: Whether what is born lies on the side where the critical multiplier is
            unstable, and so is stable in that direction. It is None at a fold, a cusp, a kink or
            a transcritical point, and where the cubic terms do not decide.
        angle: Of the critical multiplier, in [0, π]. It is NaN at a kink.
        unstable: The counts of unstable multipliers before and after it, along its branch.
        index: How many points of its branch come before it.
        result: Whether `locate_bifurcation` has found it. If not, its numbers are NaN.
        varied: The parameters that its branch varies.

    Example:
        ```python
        def build(gain, drive):
            return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


        (point,) = je.continuation(build, {"gain": (-2, 0)}, at={"drive": 0.0}).bifurcations
        assert point.kind == "period_doubling" and point.supercritical
        assert np.isclose(point.parameters["gain"], -1)
        ```
    """

    kind: str = eqx.field(static=True)
    parameters: dict[str, ArrayLike]
    solution: Orbit
    supercritical: ArrayLike | None
    angle: ArrayLike
    unstable: tuple[ArrayLike, ArrayLike]
    index: int | ArrayLike
    result: Result
    varied: tuple[str, ...] = eqx.field(static=True)
    _site: Site

    @property
    def frequency(self) -> ArrayLike:
        """The angle for each step."""
        return self.angle / self.solution.period  # pyright: ignore[reportOperatorIssue]

    @property
    def success(self) -> ArrayLike:
        return self.result.code == 0

    def __repr__(self) -> str:
        if not is_concrete(self):
            return eqx.tree_pformat(self)
        if np.ndim(self.angle):
            return (
                f"Bifurcation({self.kind}, a batch of shape {np.shape(self.angle)}, {self.result})"
            )
        if not self.success:
            return f"Bifurcation({self.kind}, {self.result})"
        digits = np.finfo(np.result_type(self.solution.residual)).precision * 2 // 3 + 2
        notes = [f"{printable(name)} = {self.parameters[name]:.{digits}g}" for name in self.varied]
        if self.supercritical is not None:
            notes.append("supercritical" if self.supercritical else "subcritical")
        if self.kind == "neimark_sacker":
            notes.append(f"angle {self.angle:.6g}")
        return f"Bifurcation({self.kind} at {', '.join(notes)}, period {self.solution.period})"
