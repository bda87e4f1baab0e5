"""A point at which a solution bifurcates."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from ...core.checks import is_concrete
from ...core.fields import construct
from ...core.results import Reason, Result
from ...core.text import printable


class Site(NamedTuple):
    """What the path follower knew at a bifurcation, and needs to start from it."""

    tangent: ArrayLike
    memory: ArrayLike
    exponents: ArrayLike
    width: ArrayLike  # of the range in which it was found
    rank: ArrayLike
    is_last: ArrayLike  # whether its branch merges there into the one that it is born from
    is_wide: ArrayLike  # whether it needed float64, though its numbers are float32


class Bifurcation(eqx.Module):
    """An event on a branch. Pass it as `start` to `continuation`, or to `locate_bifurcation`.

    Attributes:
        kind: "fold", "branch_point", "period_doubling", "neimark_sacker", "hopf", "cusp", or "kink"
            where stability jumps at a kink of an activation.
        parameters: The value of every parameter that was given.
        solution: The solution there.
        supercritical: Whether what is born lies on the side where the critical mode is unstable,
            and so is stable in that direction. It is None at a fold, a cusp, a kink or a
            transcritical point, and where the cubic terms do not decide.
        angle: Of the critical multiplier, in [0, π]. It is NaN at a kink, and None at an
            equilibrium of a delayed network.
        frequency: Of the critical mode, in radians for each step or unit of time.
        eigenvector: At such an equilibrium, the critical mode is the real part of
            `eigenvector * exp(1j * frequency * t)`. Its length is 1.
        first_lyapunov_coefficient: Of a Hopf point, for that length. Negative is supercritical.
        unstable: The counts of unstable multipliers or roots before and after it, along its branch.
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
    solution: PyTree
    supercritical: ArrayLike | None
    angle: ArrayLike | None
    frequency: ArrayLike
    eigenvector: ArrayLike | None
    first_lyapunov_coefficient: ArrayLike | None
    unstable: tuple[ArrayLike, ArrayLike]
    index: int | ArrayLike
    result: Result
    varied: tuple[str, ...] = eqx.field(static=True)
    _site: Site

    @property
    def success(self) -> ArrayLike:
        return self.result.code == 0

    def __repr__(self) -> str:
        if not is_concrete(self):
            return eqx.tree_pformat(self)
        if self.result.shape:
            return f"Bifurcation({self.kind}, a batch of shape {self.result.shape}, {self.result})"
        if not self.success:
            return f"Bifurcation({self.kind}, {self.result})"
        digits = np.finfo(np.result_type(self.frequency)).precision * 2 // 3 + 2
        notes = [f"{printable(name)} = {self.parameters[name]:.{digits}g}" for name in self.varied]
        if self.supercritical is not None:
            notes.append("supercritical" if self.supercritical else "subcritical")
        if self.kind == "neimark_sacker":
            notes.append(f"angle {self.angle:.6g}")
        if self.kind == "hopf":
            notes.append(f"frequency {self.frequency:.6g}")
        elif self.angle is not None:
            notes.append(f"period {self.solution.period:.6g}")
        return f"Bifurcation({self.kind} at {', '.join(notes)})"


def located_result(success: Bool[Array, ""]) -> Result:
    """That of a bifurcation which `locate_bifurcation` has found, or lost."""
    code = jnp.where(success, Reason.success, Reason.bifurcation_lost)
    return construct(Result, code=code.astype(jnp.int8))
