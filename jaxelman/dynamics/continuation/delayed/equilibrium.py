"""The solutions on a branch of equilibria."""

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float

from ....batching.batches import take_members
from ....core.checks import is_concrete
from ....core.results import Result

_ENTRIES_SHOWN = 12


class Equilibrium(eqx.Module):
    """An equilibrium of a delayed network, from `continuation`. Index it to pick from a batch.

    NumPy reads it as its `states`.

    Attributes:
        states: The state of each neuron.
        stable: Whether all characteristic roots have negative real parts. At a bifurcation they
            do not.
        frequency: At a Hopf point and on a curve of them, that of the critical roots. Else None.
        residual: The largest entry of x'.
        success: Whether it was found. If not, `states` holds NaN.
        result: Why not.

    Example:
        ```python
        def build(gain):
            return je.DelayedNetwork.from_weights([[gain]], delays=1.0)


        (rest,) = je.continuation(build, {"gain": (0, 2)}).where(gain=1.5)
        assert rest.states == 0 and not rest.stable
        ```
    """

    states: Float[Array | np.ndarray, "*batch n"]
    stable: Bool[Array | np.ndarray, "*batch"]
    frequency: Float[Array | np.ndarray, "*batch"] | None
    residual: Float[Array | np.ndarray, "*batch"]
    success: Bool[Array | np.ndarray, "*batch"]
    result: Result

    def __getitem__(self, index: object) -> "Equilibrium":
        return take_members(self, self.success.shape, index)

    def __len__(self) -> int:
        if not self.success.ndim:
            raise TypeError("this is one equilibrium, not a batch; its entries are in `states`")
        return len(self.success)

    def __bool__(self) -> bool:
        return self.success.size > 0

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.states, dtype, copy=copy)

    def __repr__(self) -> str:
        if not is_concrete(self):
            return eqx.tree_pformat(self)
        if self.success.ndim:
            return f"Equilibrium(states {self.states.shape}, {np.sum(self.stable)} stable)"
        if not self.success:
            return f"Equilibrium({self.result})"
        states = np.array2string(np.asarray(self.states), precision=6, threshold=_ENTRIES_SHOWN)
        return f"Equilibrium({states}, {'stable' if self.stable else 'not stable'})"
