"""Work that runs on the host in float64, one member of a batch at a time."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..core.checks import as_array, is_concrete, require
from ..core.contexts import standard_modes
from ..core.progress import progress
from .batches import Batch
from .hardware.blas import with_one_blas_thread

HostArrayLike = ArrayLike | Sequence
# A `PerMember`. Shapes decide whether a call returns one, so a type checker could not tell when.
IfBatched = Any

# Moves the progress bar of the `for_each_member` that is running.
_ADVANCE: contextvars.ContextVar[Callable[[str, float], None] | None] = contextvars.ContextVar(
    "advance", default=None
)


def rounding_of(*values: PyTree) -> float:
    """How far the numbers in these arrays may lie from those that were meant, relative to size.

    The coarsest precision in which they are stored or run decides it. Twice its epsilon covers four
    roundings: that of a typed number, and of a product of typed numbers such as `gain * weight`.
    """
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(values) if eqx.is_inexact_array(leaf)}
    running = map(jax.dtypes.canonicalize_dtype, dtypes | {np.dtype(np.float64)})
    return 2 * max(float(jnp.finfo(dtype).eps) for dtype in running)


def as_host_array(
    name: str, value: HostArrayLike, shape: tuple[int | str, ...], finite: bool = True
) -> np.ndarray:
    """Check an argument as `as_array` does, and keep all its digits whatever JAX's precision."""
    _require_concrete(name, value)
    checked = value if finite or not eqx.is_array(value) else np.nan_to_num(np.asarray(value))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        as_array(name, checked, shape, np.dtype(np.float64))
    return np.asarray(value, np.float64)


def as_region(region: object, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Check the argument `region=(low, high)` of a search."""
    if not (isinstance(region, tuple | list) and len(region) == 2):
        raise ValueError(f"region is {region!r}, but (low, high) was expected")
    return as_host_box("region", *region, size=size)


def as_host_box(
    name: str, low: HostArrayLike, high: HostArrayLike, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Check the two corners of a box, each a number or an array (..., size)."""
    corners = [
        as_host_array(f"the {side} corner of {name}", value, (size,) if np.ndim(value) else ())
        for side, value in (("low", low), ("high", high))
    ]
    low, high, _ = np.broadcast_arrays(*corners, np.zeros(size))
    require(f"the low corner of {name}", low, lambda low: low <= high, "at most the high one")
    return low, high


@standard_modes
def for_each_member(
    caller: str,
    function: Callable[..., Any],
    *,
    show: bool | None = None,
    **arguments: tuple[PyTree, int | None],
) -> Any:
    """Call `function` on each member of `name=(value, rank)` arguments, with NumPy arrays.

    One progress bar serves the whole call, and `function` keeps it alive with `report_progress`.
    `show` is the caller's `progress` argument.

    Returns:
        Its result if there are no batch axes, and otherwise the results as a `PerMember`.
    """
    _require_concrete(f"an argument of {caller}", arguments)
    batch = Batch.of(**arguments)
    arrays = [
        (jnp if _is_key(array) else np).broadcast_to(array, batch.shape + array.shape[len(own) :])
        for array, own in zip(batch.arrays, batch.shapes, strict=True)
    ]
    results, shown = np.empty(batch.shape, object), 0.0

    def advance_member(note: str, share: float) -> None:
        nonlocal shown
        advance(max(share - shown, 0.0), note)
        shown = max(share, shown)

    with progress(caller, batch.size, show) as advance, np.errstate(all="ignore"):
        token = _ADVANCE.set(advance_member)
        try:
            for index in np.ndindex(batch.shape):
                member = batch.unpack([array[(*index, ...)] for array in arrays])
                results[index] = with_one_blas_thread(batch, functools.partial(function, **member))
                advance_member("", 1.0)
                shown = 0.0
        finally:
            _ADVANCE.reset(token)
    return PerMember(results) if batch.shape else results.item()


def report_progress(note: str, share: float = 0.0) -> None:
    """Say what the current member is at, and what share of its work is done, if that is known."""
    if (advance := _ADVANCE.get()) is not None:
        advance(note, share)


def _is_key(array: jax.Array | np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _require_concrete(name: str, value: PyTree) -> None:
    if not is_concrete(value):
        raise TypeError(
            f"{name} is traced, but this call computes with NumPy and needs values; make it "
            "outside jit, vmap and grad, and give the arguments leading axes for a batch"
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PerMember:
    """One result for each member of a batch, from a call that works on the host.

    Calls such as `certify`, `equilibria`, `characteristic_roots` and `fixed_points` return it for
    arguments with batch axes. Index it, or iterate over it, for the members' own results.
    Any attribute or method of a result gives an array over the batch, or a `PerMember` again where
    the members' values cannot be stacked.

    Attributes:
        members: The results, in an array of objects with the batch's shape.

    Example:
        ```python
        proofs = je.certify(je.Elman.from_weights([[[0.5]], [[2.0]]], [[1.0]]))
        assert proofs.unique.tolist() == [True, False]
        assert isinstance(proofs[0], je.Certificate)
        ```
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
        return PerMember(chosen) if chosen.ndim else chosen.item()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "members":
            raise AttributeError(name)
        return self._gather(lambda member: getattr(member, name))

    def __call__(self, *args: object, **kwargs: object) -> Any:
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
            return PerMember(values)
        stacked = np.array(list(values.flat))
        return stacked.reshape(self.shape + stacked.shape[1:])
