"""Dense output: the state at output times, which lie anywhere within the steps.

It is the step's collocation polynomial. Where that smooths over the kinks of many delays, we add
what it misses, which the ring knows between the nodes too.
"""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .collocation import interpolate
from .step import NodeValues, TrialStep

_CORRECTIONS = 8  # for a step with more outputs it is cheaper to resolve the kinks
_STIFF = 8  # a step of this many time constants shows half of a kink, as the decay hides it


class Corrections(NamedTuple):
    """What a step's polynomial misses at its output times, in order, and then a row of zeros."""

    times: Float[Array, " rows"]
    values: Float[Array, "rows+1 n lanes"]


def has_no_outputs(step: TrialStep) -> Bool[Array, ""]:
    ts = step.settings.ts
    return ts[jnp.searchsorted(ts, step.t0, method="scan_unrolled")] > step.t1


def restore_kinks(
    step: TrialStep, nodes: NodeValues, wanted: Bool[Array, ""]
) -> tuple[Corrections, Bool[Array, ""]]:
    """Correct a step's outputs if `wanted`, and say if there was room for all of them."""
    ts, y0 = step.settings.ts, step.y0
    first = jnp.searchsorted(ts, step.t0, method="scan_unrolled")
    times = ts.at[first + jnp.arange(_CORRECTIONS + 1)].get(mode="fill", fill_value=jnp.inf)

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, values = carry
        return row + 1, values.at[row].set(_missing(step, nodes, times[row] - step.t0))

    count = jnp.where(wanted & (times[-1] > step.t1), (times <= step.t1).sum(), 0)
    start = jnp.zeros_like(count), jnp.zeros((_CORRECTIONS + 1, *y0.shape), y0.dtype)
    row, values = jax.lax.while_loop(lambda carry: carry[0] < count, fill, start)
    return Corrections(times[:-1], values), ~wanted | (times[row] > step.t1)


def _missing(step: TrialStep, nodes: NodeValues, elapsed: Array) -> Float[Array, "n lanes"]:
    """All kinks come from the integral of the synaptic input, so compare that with its own."""
    equations, links, width = step.equations, step.equations.links, step.width
    offsets = links.offsets(elapsed[None])
    exact = links.from_ring(step.ring, step.t0, offsets, nodes.f[0] - equations.baseline)
    exact += jax.lax.cond(
        nodes.iterations > 0,
        lambda: links.from_step(nodes.sent, width, offsets),
        lambda: jnp.zeros_like(exact),
    )
    shown = 1 / (1 + (width * equations.decay / _STIFF) ** 2)
    return shown * (exact[0] - interpolate(nodes.received, elapsed / width))


class StepPolynomial(diffrax.AbstractLocalInterpolation):
    """The state within a step."""

    t0: Float[Array, ""]  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Float[Array, ""]  # pyright: ignore[reportIncompatibleVariableOverride]
    x: Float[Array, "nodes n lanes"]
    corrections: Corrections | None

    def evaluate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, t0: Array, t1: None = None, left: bool = True
    ) -> Float[Array, "n lanes"]:
        x = interpolate(self.x, (t0 - self.t0) / (self.t1 - self.t0))
        if self.corrections is None:
            return x
        return x + self.corrections.values[(self.corrections.times < t0).sum()]
