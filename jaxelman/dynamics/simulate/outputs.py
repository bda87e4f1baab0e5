"""The state at output times, which lie anywhere within the steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .collocation import interpolate

_CORRECTIONS = 8


class Corrections(NamedTuple):
    """What a step's polynomial misses at the output times that it holds, in order."""

    times: Float[Array, " rows"]
    values: Float[Array, "rows n lanes"]


def has_no_outputs(ts: Array, t0: Array, t1: Array) -> Bool[Array, ""]:
    return ts[jnp.searchsorted(ts, t0, method="scan_unrolled")] > t1


def correct_outputs(
    missing: Callable[[Array], Array], ts: Array, t0: Array, t1: Array, wanted: Array, like: Array
) -> tuple[Corrections, Bool[Array, ""]]:
    """Evaluate `missing` at a step's outputs if `wanted`, and say if there was room for all."""
    first = jnp.searchsorted(ts, t0, method="scan_unrolled")
    times = ts.at[first + jnp.arange(_CORRECTIONS + 1)].get(mode="fill", fill_value=jnp.inf)

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, values = carry
        return row + 1, values.at[row].set(missing(times[row]))

    count = jnp.where(wanted & (times[-1] > t1), (times <= t1).sum(), 0)
    start = jnp.zeros_like(count), jnp.zeros((_CORRECTIONS + 1, *like.shape), like.dtype)
    row, values = jax.lax.while_loop(lambda carry: carry[0] < count, fill, start)
    return Corrections(times[:-1], values), ~wanted | (times[row] > t1)


class Polynomial(diffrax.AbstractLocalInterpolation):
    """The state within a step."""

    t0: Any
    t1: Any
    x: Float[Array, "nodes n lanes"]
    corrections: Corrections | None

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        x = interpolate(self.x, (t0 - self.t0) / (self.t1 - self.t0))
        if self.corrections is None:
            return x
        return x + self.corrections.values[(self.corrections.times < t0).sum()]
