"""One bounded cache of compiled programs.

JAX keeps thousands of programs for each function, at several megabytes each. Here each program has
a `jax.jit` of its own, so it is freed when it leaves the cache.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jaxtyping import PyTree

from ..hardware.target import cached_by_plan, platform

# Far more than one study uses at a time, and about a gigabyte at most.
_PROGRAMS_KEPT = 192
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Every core is busy already, so splitting a tile's operations among them only costs time.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# JAX 0.10 still has XLA's older code generator. It takes half the time. Its loops over steps are as
# fast, but it scatters slowly, which costs `simulate` nearly half as much again.
_QUICKLY = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def compiler_options(quickly: bool = False) -> dict[str, Any] | None:
    """For a program that runs on each core. They are refused inside a caller's `jit`."""
    if platform() != "cpu":
        return None
    return _CPU_OPTIONS | _QUICKLY if quickly else _CPU_OPTIONS


def signature(tree: PyTree) -> tuple[Hashable, tuple]:
    """What tells apart the programs for these arguments: their structure and shapes."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)


@cached_by_plan(_PROGRAMS_KEPT)
def program(
    function: Callable,
    static: tuple[Hashable, ...],
    signature: Hashable,
    tuned: bool = False,
    donated: tuple[int, ...] = (),
    quickly: bool = False,
) -> jax.stages.Wrapped:
    """`function(*static, ...)` under `jit`, with `compiler_options(quickly)` if it is `tuned`.

    The `signature` only keeps programs apart in the cache. `donated` lists the traced arguments
    whose memory the results may reuse.
    """
    options = compiler_options(quickly) if tuned else None
    bound = functools.partial(function, *static)
    return jax.jit(bound, compiler_options=options, donate_argnums=donated)


def bounded_jit(static: int = 0) -> Callable[[Callable], Callable]:
    """`jax.jit` with this cache, for a function whose first `static` arguments are hashable."""

    def decorate(function: Callable) -> Callable:
        @functools.wraps(function)
        def call(*arguments: Any) -> PyTree:
            traced = arguments[static:]
            return program(function, arguments[:static], signature(traced))(*traced)

        return call

    return decorate
