"""The device that a call is planned for: a CPU, or an accelerator such as a GPU."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Literal

import jax

_VARIABLE = "JAXELMAN_PLAN"
# For a device that does not tell: that of a modest GPU.
_ASSUMED_MEMORY = 16 * 2**30
# On small arrays an accelerator does about this many times the work of a core, and starting one of
# its kernels takes as long as this many operations. Both are estimates from an H100's data sheet.
_ACCELERATOR_SPEEDUP, _KERNEL_FLOPS = 256, 2**22


def plan_name() -> Literal["cpu", "accelerator"]:
    """Which plan a call would follow now.

    It is that of JAX's default device, which `jax.default_device` can change. The environment
    variable `JAXELMAN_PLAN` overrides it, so that a CPU can test the plan of an accelerator.

    Returns:
        "cpu" or "accelerator".

    Example:
        ```python
        assert je.batching.plan_name() in ("cpu", "accelerator")
        ```
    """
    name = os.environ.get(_VARIABLE) or ("cpu" if platform() == "cpu" else "accelerator")
    if name != "cpu" and name != "accelerator":
        raise ValueError(f'{_VARIABLE} is {name!r}, but "cpu" or "accelerator" was expected')
    return name


def on_cpu() -> bool:
    """Whether the CPU's plan holds."""
    return plan_name() == "cpu"


def platform() -> str:
    """What programs really run on, whatever the plan."""
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def speedup() -> int:
    """How many times more work fits in a slice than on one core."""
    return 1 if on_cpu() else _ACCELERATOR_SPEEDUP


def launch_flops(kernels: int) -> int:
    """The operations that could be done while so many kernels are started."""
    return 0 if on_cpu() else kernels * _KERNEL_FLOPS


def memory_bytes() -> int:
    """How much an accelerator holds."""
    statistics = jax.local_devices(backend=platform())[0].memory_stats() or {}
    return statistics.get("bytes_limit", _ASSUMED_MEMORY)


def cached_by_plan(size: int) -> Callable[[Callable], Callable]:
    """`functools.lru_cache`, for a function whose result also depends on the plan and platform."""

    def decorate(function: Callable) -> Callable:
        cached = functools.lru_cache(size)(lambda _plan, _platform, *given: function(*given))

        @functools.wraps(function)
        def call(*given: Hashable) -> object:
            return cached(plan_name(), platform(), *given)

        call.cache_info = cached.cache_info  # pyright: ignore[reportAttributeAccessIssue]
        return call

    return decorate
