"""The multidirectional associative memory (MAM) of Hagiwara (1990), with delays.

Its neurons are divided into groups, called fields, and each link joins two different fields.
"""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ..batching.sparse import SparseMatrix
from ..core.checks import Numbers, as_count, float_dtype, is_concrete, require
from ..core.fields import replace
from .activations import ActivationsLike
from .base import Shapes, Structure, initialise
from .delayed import AbstractDelayedNetwork, as_delays, blank_links, normal_weights
from .offers import built_in
from .weights import WeightsLike, as_square

_NO_LINK = "0, since it lies inside a field, and a MAM has links only between fields"


@built_in()
class MAM(AbstractDelayedNetwork):
    """A multidirectional associative memory: a delayed network whose neurons form groups.

    The groups are called fields, and no link joins two neurons of one field. The neurons are
    numbered field by field. The constructor draws random weights.

    Args:
        fields: The number of neurons in each field.
        delays: As for `DelayedNetwork`, and so are `decay`, `bias`, `activation` and `key`.

    Example:
        ```python
        mam = je.MAM(fields=(2, 3), key=jax.random.key(0))
        assert not mam.W[mam.field(1), mam.field(1)].any()
        ```
    """

    fields: tuple[int, ...] = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        fields: Sequence[int],
        delays: Numbers = 1.0,
        decay: Numbers = 1.0,
        bias: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
        *,
        key: PRNGKeyArray,
    ):
        fields = _as_fields(fields)
        W = jnp.where(_between(fields), normal_weights(sum(fields), key), 0)
        initialise(self, MAM.from_weights(W, delays, fields, decay, bias, activation))

    @classmethod
    def from_weights(
        cls,
        W: WeightsLike,
        delays: WeightsLike,
        fields: Sequence[int],
        decay: Numbers = 1.0,
        bias: Numbers = 0.0,
        activation: ActivationsLike = "tanh",
    ) -> Self:
        """Build a MAM as `DelayedNetwork.from_weights` does. W must be zero inside each field.

        Example:
            ```python
            mam = je.MAM.from_weights([[0, 2], [2, 0]], delays=1.0, fields=(1, 1))
            assert mam.field(1) == slice(1, 2)
            ```
        """
        fields = _as_fields(fields)
        W = as_square("W", W, float_dtype(W, delays, decay, bias))
        if sum(fields) != W.shape[-1]:
            raise ValueError(f"fields {fields} hold {sum(fields)} neurons, but W has {W.shape[-1]}")
        if not isinstance(W, SparseMatrix):
            require("W", W, lambda W: (W == 0) | _between(fields), _NO_LINK)
        else:
            W = _without_links_inside(W, fields)
        return cls._from_fields(W, as_delays(delays, W), decay, bias, activation, fields=fields)

    @classmethod
    def from_file_structure(cls, structure: Structure, shapes: Shapes) -> Self:
        W, delays = blank_links(shapes)
        return replace(cls.from_weights(W, 0.0, **structure), delays=delays)

    def file_structure(self) -> Structure:
        return super().file_structure() | {"fields": self.fields}

    @property
    def allowed(self) -> Bool[np.ndarray, "n n"] | None:
        return None if isinstance(self.W, SparseMatrix) else _between(self.fields)

    def summary(self) -> str:
        return f"{super().summary()} in fields of {list(self.fields)}"

    @property
    def paper_fields(self) -> tuple[int, ...]:
        """The sizes of the fields that the hypotheses in `proofs/papers/mam.py` pair up."""
        return self.fields

    def field(self, index: int) -> slice:
        """The neurons of one field, as in `run.ys[..., mam.field(1)]`."""
        if not -len(self.fields) <= index < len(self.fields):
            raise IndexError(f"there is no field {index} among {len(self.fields)} fields")
        start = sum(self.fields[:index])
        return slice(start, start + self.fields[index])

    def split(
        self, states: Float[Array | np.ndarray, "*batch n"]
    ) -> tuple[Float[Array, "*batch _"], ...]:
        """Cut states into one array for each field."""
        if np.shape(states)[-1:] != (self.size,):
            shape = np.shape(states)
            raise ValueError(f"states has shape {shape}, but (..., {self.size}) was expected")
        return tuple(jnp.split(jnp.asarray(states), np.cumsum(self.fields[:-1]), axis=-1))


def _as_fields(fields: Sequence[int]) -> tuple[int, ...]:
    if np.ndim(fields) != 1 or len(fields) < 2:
        raise ValueError(f"fields is {fields!r}, but the sizes of two or more fields were expected")
    return tuple(as_count(f"fields[{index}]", size) for index, size in enumerate(fields))


def _between(fields: tuple[int, ...]) -> Bool[np.ndarray, "n n"]:
    """Which pairs of neurons lie in different fields."""
    owner = np.repeat(np.arange(len(fields)), fields)
    return owner[:, None] != owner


def _without_links_inside(W: SparseMatrix, fields: tuple[int, ...]) -> SparseMatrix:
    """Check that any links inside a field are zero, and drop them so that none is trained."""
    owner = np.append(np.repeat(np.arange(len(fields)), fields), -1)
    with jax.ensure_compile_time_eval():
        inside = jnp.asarray(owner)[W.rows] == jnp.asarray(owner)[W.columns]
        wrong = inside & (W.values != 0)
        if is_concrete(wrong) and wrong.any():
            i, j = (int(jnp.broadcast_to(x, wrong.shape)[wrong][0]) for x in (W.rows, W.columns))
            raise ValueError(f"W[{i}, {j}] must be {_NO_LINK}")
        return replace(W, columns=jnp.where(inside, sum(fields), W.columns))
