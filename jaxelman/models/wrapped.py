"""Any pure step function as a network."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Float, PyTree

from ..core.checks import as_array, float_dtype
from ..core.fields import member_field
from .base import AbstractNetwork

StepFunction = Callable[[PyTree, Array], tuple[PyTree, PyTree]]


class StepNetwork(AbstractNetwork):
    """The network that `from_step` returns."""

    function: StepFunction
    rest: PyTree = member_field(None, "never")

    @property
    def rest_state(self) -> PyTree:
        return self.rest

    def step(self, state: PyTree, u: Float[Array, " r"]) -> tuple[PyTree, PyTree]:
        returned = self.function(state, u)
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError("step must return a pair: the next state and the output")
        return returned[0], returned[1]


def from_step(step: StepFunction, rest_state: PyTree) -> StepNetwork:
    """Wrap a pure function `step(state, u) -> (state, y)` as a network.

    Gradients reach the values that `step` closes over, and its own arrays if it is a pytree, such
    as an equinox module or a `jax.tree_util.Partial`.

    Args:
        step: Advances one network by one input vector.
        rest_state: The state before any input: an array, or any pytree of arrays. Whole
            numbers in it become floats.

    Returns:
        A network that every solver takes. Each call sees the step's closure as it is then.

    Example:
        ```python
        net = je.from_step(lambda state, u: (0.5 * state + u, state), rest_state=[0.0])
        assert net([1.0, 0.0, 0.0])[0].ravel().tolist() == [0, 1, 0.5]
        ```
    """
    if not callable(step):
        raise TypeError(f"step is {step!r}, but a function (state, u) -> (state, y) was expected")
    dtype = float_dtype(rest_state)
    rest = jax.tree.map(
        lambda leaf: as_array("rest_state", leaf, (), dtype), rest_state, is_leaf=_is_number_list
    )
    if not jax.tree.leaves(rest):
        raise ValueError(f"rest_state is {rest_state!r}, but at least one array was expected")
    return StepNetwork(step, rest)


def _is_number_list(node: object) -> bool:
    return isinstance(node, list) and all(isinstance(item, int | float) for item in node)
