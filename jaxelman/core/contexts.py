"""JAX's settings and transformations, as our calls meet them."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp

from .checks import is_concrete

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# The solvers broadcast shared arrays over a tile, count in integers beside floats, and use NaN and
# infinity for what is not known yet. None of that is the mistake that these modes look for.
_STANDARD = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    # A GPU would round float32 products to 10 bits, and no orbit would close.
    (jax.default_matmul_precision, "highest"),
)
# Every setting that a `with` block can change, such as `jax.enable_x64`.
_SETTINGS = [value for value in vars(jax).values() if isinstance(value, type(jax.debug_nans))]


def standard_modes(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Run `function` with JAX's debugging modes off, and every product at full precision.

    It goes on public calls, and on custom derivatives, which JAX may trace after the call is over.
    """
    return _with_settings(function, _STANDARD)


def in_present_settings(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Bind `function` to this thread's JAX settings, which another thread would not inherit."""
    return _with_settings(function, tuple((setting, setting.value) for setting in _SETTINGS))


def _with_settings(
    function: Callable[Parameters, Returned], settings: tuple
) -> Callable[Parameters, Returned]:
    @functools.wraps(function)
    def wrapped(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        changes = [setting(value) for setting, value in settings if setting.value != value]
        if not changes:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            return function(*args, **kwargs)

    return wrapped


def is_transformed() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another JAX transformation."""
    return jax.extend.core.get_opaque_trace_state() != _plain_trace_state()


def evaluates_at_once() -> bool:
    """True under a bare `grad` or `vmap` too, but not under `jit`, even for constants."""
    return not is_transformed() or is_concrete(jnp.zeros(()) + 1)


@functools.cache
def _plain_trace_state() -> object:
    with jax.core.eval_context():
        return jax.extend.core.get_opaque_trace_state()
