"""Turn arguments into arrays, or say what is wrong with them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

# What a caller may pass for an array: an array, a number, or nested lists of them.
Numbers = ArrayLike | Sequence


def is_concrete(tree: PyTree) -> bool:
    """Whether the values are known, as they are outside `jit`, `vmap` and `grad`."""
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def float_dtype(*values: PyTree) -> np.dtype:
    """The dtype to compute in. Float arrays decide it, and Python numbers follow them.

    A value that was traced for one dtype says so in its `float_dtype`, whatever constants it holds.
    """
    for value in values:
        if (traced_for := getattr(value, "float_dtype", None)) is not None:
            return traced_for
    dtypes = {
        leaf.dtype
        for leaf in jax.tree.leaves(values)
        if isinstance(leaf, jax.Array | np.ndarray) and not getattr(leaf, "weak_type", False)
    }
    sizes = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) < 8 else np.float64)


def as_array(
    name: str, value: Any, shape: Sequence[int | str], dtype: np.dtype
) -> Float[Array, "..."]:
    """Convert an argument to a finite float array whose last axes are `shape`.

    Any axes before those are batch axes. A string in `shape` names an axis of any positive size.
    """
    array = as_argument(name, value, shape, dtype)
    if isinstance(array, jax.Array):
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def as_argument(
    name: str, value: Any, shape: Sequence[int | str], dtype: np.dtype, finite: bool = True
) -> Float[Array | np.ndarray, "..."]:
    """`as_array` that leaves host values in NumPy, as a compiled call transfers them faster."""
    array = _real_array(name, value)
    core = array.shape[array.ndim - len(shape) :]
    if array.ndim < len(shape) or any(
        size == 0 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(core, shape, strict=True)
    ):
        expected = ", ".join(["...", *map(str, shape)])
        raise ValueError(f"{name} has shape {array.shape}, but ({expected}) was expected")
    # Converting now keeps a constant concrete, and so checkable, inside a caller's jit.
    if not (isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type):
        with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
            array = array.astype(dtype)
    if finite:
        require(name, array, np.isfinite, f"finite in {dtype}")
    return array


def as_sequence(
    name: str, value: Any, shape: tuple[int | str, int | str], dtype: np.dtype
) -> Float[Array, "*batch time channels"]:
    """`as_array` for a row at each time. A vector is one channel, if there may be only one."""
    array = _real_array(name, value)
    if array.ndim == 1 and (shape[1] == 1 or isinstance(shape[1], str)):
        with jax.ensure_compile_time_eval():
            array = array[:, None]
    return as_array(name, array, shape, dtype)


def _real_array(name: str, value: Any) -> Array | np.ndarray:
    if not isinstance(value, jax.Array | np.ndarray) and _holds_sparse(value):
        raise TypeError(
            f"{name} is a sparse matrix, but a dense array was expected; convert it with "
            ".todense(), or with .to_dense() in PyTorch"
        )
    try:
        if not isinstance(value, jax.Array):
            value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged, but rows of equal length were expected") from error
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} holds {value.dtype} values, but real numbers were expected")
    return value


def _holds_sparse(value: Any) -> bool:
    """NumPy would read a sparse matrix of JAX entry by entry, for minutes."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(_holds_sparse, value))
    return hasattr(value, "todense") or "sparse" in str(getattr(value, "layout", ""))


def require(name: str, array: Any, test: Callable[[np.ndarray], Any], expected: str) -> None:
    """Raise unless every entry passes `test`. Traced values cannot be checked, and pass."""
    if isinstance(array, Tracer):
        return
    values = np.asarray(array)
    passed = np.asarray(test(values))
    if not passed.all():
        index = np.unravel_index(passed.argmin(), passed.shape)
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{where} is {values[index]}, but it must be {expected}")


def require_single(name: str, batch_shape: tuple[int, ...]) -> None:
    """Raise if the argument `name` has batch axes."""
    if batch_shape:
        raise ValueError(
            f"{name} is a batch of shape {batch_shape}, but one member was expected; index it first"
        )


def require_type(name: str, value: object, cls: type) -> None:
    """Raise unless the argument `name` is an instance of `cls`."""
    if not isinstance(value, cls):
        found, wanted = (_with_article(each.__name__) for each in (type(value), cls))
        raise TypeError(f"{name} is {found}, but {wanted} was expected")


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'AEIOaeio' else 'a'} {noun}"


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Convert an argument to a whole number of at least `minimum`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but a whole number was expected") from None
    if count < minimum:
        raise ValueError(f"{name} is {count}, but it must be at least {minimum}")
    return count


def as_key(key: Any) -> PRNGKeyArray:
    """Check that an argument is one JAX random key, of the typed or the older kind."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and np.ndim(key) == 1):
        found = f"has shape {shape}" if shape else f"is {key!r}"
        raise TypeError(f"key {found}, but one key such as jax.random.key(0) was expected")
    return key


def key_or_default(key: Any) -> PRNGKeyArray:
    """The key of a search, which repeats itself unless the caller gives one."""
    return jax.random.key(0) if key is None else as_key(key)
