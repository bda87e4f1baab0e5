"""Work that runs on the host in float64, one member of a batch at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..core.checks import as_array, is_concrete, require
from ..core.progress import progress
from .batches import Batch


def as_host_array(
    name: str, value: Any, shape: tuple[int | str, ...], finite: bool = True
) -> np.ndarray:
    """Check an argument as `as_array` does, and keep all its digits whatever JAX's precision."""
    _require_concrete(name, value)
    checked = value if finite or not eqx.is_array(value) else np.nan_to_num(np.asarray(value))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        as_array(name, checked, shape, np.dtype(np.float64))
    return np.asarray(value, np.float64)


def as_host_box(name: str, low: Any, high: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Check the two corners of a box, each a number or an array (..., size)."""
    corners = [
        as_host_array(f"the {side} corner of {name}", value, (size,) if np.ndim(value) else ())
        for side, value in (("low", low), ("high", high))
    ]
    low, high, _ = np.broadcast_arrays(*corners, np.zeros(size))
    require(f"the low corner of {name}", low, lambda low: low <= high, "at most the high one")
    return low, high


def for_each_member(
    caller: str, function: Callable[..., Any], **arguments: tuple[PyTree, int | None]
) -> Any:
    """Call `function` on each member of `name=(value, rank)` arguments, with NumPy arrays.

    Returns:
        Its result if there are no batch axes, and otherwise the results as `Members`.
    """
    _require_concrete(f"an argument of {caller}", arguments)
    batch = Batch.of(**arguments)
    arrays = [
        np.broadcast_to(array, batch.shape + array.shape[len(own) :])
        for array, own in zip(batch.arrays, batch.shapes, strict=True)
    ]
    results = np.empty(batch.shape, object)
    with (
        progress(caller, batch.size) if batch.shape else nullcontext(lambda: None) as advance,
        np.errstate(all="ignore"),
    ):
        for index in np.ndindex(batch.shape):
            results[index] = function(**batch.unpack([array[(*index, ...)] for array in arrays]))
            advance()
    return Members(results) if batch.shape else results.item()


def _require_concrete(name: str, value: PyTree) -> None:
    if not is_concrete(value):
        raise TypeError(
            f"{name} is traced, but this work runs on the host and needs values; "
            "call it outside jit, vmap and grad, where leading axes give a batch"
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Members:
    """One result for each member of a batch.

    Index it for one member's result. Any attribute of a result gives an array over the batch, or
    `Members` again where the members' values cannot be stacked.
    """

    members: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.members.shape

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._gather(lambda member: member[index])
        chosen = self.members[(*np.index_exp[index], ...)]
        return Members(chosen) if chosen.ndim else chosen.item()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "members":
            raise AttributeError(name)
        return self._gather(lambda member: getattr(member, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._gather(lambda method: method(*args, **kwargs))

    def __repr__(self) -> str:
        shown = list(np.ndenumerate(self.members[(slice(10),) * self.members.ndim]))[:10]
        lines = [f"  {list(index)} " + str(member).partition("\n")[0] for index, member in shown]
        more = ["  ..."] if self.members.size > len(shown) else []
        return "\n".join([f"A batch of shape {self.shape}", *lines, *more])

    def _gather(self, read: Callable[[Any], Any]) -> Any:
        values = np.frompyfunc(read, 1, 1)(self.members)
        plain = all(isinstance(x, int | float | str | np.generic | np.ndarray) for x in values.flat)
        if not plain or len({np.shape(value) for value in values.flat}) > 1:
            return Members(values)
        stacked = np.array(list(values.flat))
        return stacked.reshape(self.shape + stacked.shape[1:])
