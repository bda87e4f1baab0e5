"""The result of `periodic_orbit`, and the form in which its solvers return it."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ...batching.batches import take_members
from ...core.checks import is_concrete
from ...core.results import Result


class FlatOrbit(NamedTuple):
    """Each member's orbit, with a flat state. In a tile, lanes take the place of the batch axes."""

    states: Float[Array, "..."]
    outputs: PyTree
    residual: Float[Array, "*batch"]
    code: Int[Array, "*batch"]
    success: Bool[Array, "*batch"]
    settled: Bool[Array, "*batch"]


class Orbit(eqx.Module):
    """One period of a periodic response. Index it to pick members of a batch.

    Attributes:
        states: `states[k]` is the state that `inputs[k]` meets, with the structure of the
            network's own state.
        outputs: `outputs[k]` answers `inputs[k]`.
        residual: The largest entry of `step(states[k], inputs[k]) - states[k + 1]` over the cycle.
        success: Whether an orbit was found. If not, `states` and `outputs` hold NaN.
        result: Why a member failed.
        settled: Whether a run from the start was seen to converge to this orbit.
        period: The number of steps in the cycle.

    Example:
        ```python
        neurons = je.Elman.from_weights([[[0.5]], [[-2.0]]], [[1.0]])
        orbits = je.periodic_orbit(neurons, [[0.1]])
        assert orbits.success.all() and orbits[0].settled and not orbits[1].settled
        ```
    """

    states: PyTree[Float[Array, "*batch period n"]]
    outputs: PyTree[Float[Array, "*batch period m"]]
    residual: Float[Array, "*batch"]
    success: Bool[Array, "*batch"]
    result: Result
    settled: Bool[Array, "*batch"]
    period: int = eqx.field(static=True)

    def __getitem__(self, index: object) -> "Orbit":
        return take_members(self, self.success.shape, index)

    def __len__(self) -> int:
        if not self.success.ndim:
            raise TypeError("this is one orbit, not a batch; its number of steps is `period`")
        return len(self.success)

    def __bool__(self) -> bool:
        return self.success.size > 0

    def __repr__(self) -> str:
        if not (isinstance(self.success, jax.Array | np.ndarray) and is_concrete(self)):
            return eqx.tree_pformat(self)
        shapes = jax.tree.map(np.shape, (self.states, self.outputs))
        worst = np.max(np.asarray(self.residual), where=np.asarray(self.success), initial=0)
        residual = f", residual {worst:.1e}" if self.success.any() else ""
        return (
            f"Orbit(period {self.period}, states {shapes[0]}, outputs {shapes[1]}{residual}, "
            f"{self.result}{self._unsettled_note()})"
        )

    def _unsettled_note(self) -> str:
        count = int(np.sum(self.success & ~self.settled))
        if not count:
            return ""
        which = f"{count} of them, which" if self.success.ndim else "this orbit, which"
        return f", but no run was seen to settle on {which} may be unstable"
