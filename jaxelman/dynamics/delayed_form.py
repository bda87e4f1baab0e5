"""One delayed network in float64 on the host, as the equilibria, roots and proofs read it."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..batching.host import rounding_of
from ..core.checks import float_dtype
from ..intervals.arithmetic import Flags, Interval
from ..models.activations import Activations
from ..models.delayed import AbstractDelayedNetwork

Points = Float[np.ndarray, "*batch n"]

# A slope that changes by a thousandth within this distance, relative to the neuron's, has a kink.
_KINK_STEP, _KINK_JUMP = 1e-10, 1e-3
# Where an activation is sampled to learn its size. It counts as bounded unless its greatest value
# at the two ends is over twice that between them.
_PROBES = np.r_[-1e15, -np.geomspace(1e12, 1e-12, 25), np.geomspace(1e-12, 1e12, 25), 1e15]
# The size of an unbounded activation is passed along paths of up to this many links.
_SIZE_PASSES = 3


@dataclasses.dataclass(frozen=True, eq=False)
class DelayedForm:
    """`x' = -decay * x + Σ_k weights[k] f(x(t - delays[k])) + bias`.

    Attributes:
        rounding: Each number stands for all within this relative distance of it.
    """

    weights: Float[np.ndarray, "K n n"]
    delays: Float[np.ndarray, "K n n"]
    decay: Float[np.ndarray, " n"]
    bias: Float[np.ndarray, " n"]
    activations: Activations
    rounding: float

    @classmethod
    def of(cls, network: AbstractDelayedNetwork) -> Self:
        """Read one network, with no batch axes."""
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            arrays = (*network.synapses, network.decay, network.bias)
            weights, delays, decay, bias = (np.asarray(array, np.float64) for array in arrays)
        rounding = rounding_of(network)
        activations = network.activation.for_proofs(float_dtype(network), rounding)
        return cls(weights, np.where(weights == 0, 0, delays), decay, bias, activations, rounding)

    @property
    def size(self) -> int:
        return len(self.decay)

    @property
    def flaw(self) -> str:
        """What makes the network invalid, as training may leave it, or ""."""
        arrays = self.weights, self.delays, self.decay, self.bias
        if not all(np.isfinite(array).all() for array in arrays):
            return "a weight, delay, decay or bias is not finite"
        if self.delays.min() < 0 or self.decay.min() < 0:
            return "a delay or decay is negative"
        return ""

    @functools.cached_property
    def total(self) -> Float[np.ndarray, "n n"]:
        """W, the sum of the layers of weights."""
        return self.weights.sum(0)

    @functools.cached_property
    def time_constants(self) -> Float[np.ndarray, " n"]:
        """`1 / decay`, or 1 for a neuron with no decay."""
        return 1 / np.where(self.decay > 0, self.decay, 1)

    @functools.cached_property
    def swing(self) -> Float[np.ndarray, " n"]:
        """Roughly how far the links can drive each neuron from `bias / decay`."""
        sizes = np.nan_to_num(abs(self.values(_PROBES[:, None] * np.ones(self.size))), posinf=1e300)
        inner, ends = sizes[1:-1].max(0), sizes[[0, -1]].max(0)
        bounded = (ends <= 2 * inner) & (inner < 1e300)
        links = abs(self.weights).sum(0) * self.time_constants[:, None]
        swing = links @ np.where(bounded, inner, 0)
        for _ in range(0 if bounded.all() else _SIZE_PASSES):
            reach = swing + abs(self.bias) * self.time_constants
            met = np.nan_to_num(abs(self.values(np.stack([-reach, reach]))), posinf=0).max(0)
            swing = links @ np.where(bounded, inner, met)
        return swing

    @functools.cached_property
    def scale(self) -> Float[np.ndarray, " n"]:
        """A typical size of each neuron's state, against which its errors are judged."""
        scale = self.swing + abs(self.bias) * self.time_constants
        return np.where((scale > 0) & (scale < np.inf), scale, 1)

    def values(self, x: Points) -> Points:
        """f(x) in floating point."""
        if self.activations.is_built_in:
            return self.activations.values(Interval.of(x)).centre
        return self._value_and_slope(x)[0]

    def slopes(self, x: Points) -> Points:
        """f'(x) in floating point. A built-in kink gives its greater slope."""
        if self.activations.is_built_in:
            slopes = self.activations.slopes(Interval.of(x))
            return np.where(slopes.high == 1, 1, slopes.centre * (slopes.low > 0))
        return self._value_and_slope(x)[1]

    def has_kink(self, x: Points) -> Flags:
        """Whether the slope of an activation that some neuron reads jumps at x."""
        step = _KINK_STEP * (np.minimum(self.scale, 1) + abs(x))
        left, right = self.slopes(np.stack([x - step, x + step]))
        jumps = abs(right - left) > _KINK_JUMP * (abs(left) + abs(right))
        # A slope far below the one at which the neuron's loops matter may be rounding noise.
        matters = abs(right - left) * abs(self.weights).sum((0, 1)) > 1e-12 * self.decay
        return (jumps & matters).any(-1)

    def _value_and_slope(self, x: Points) -> tuple[Points, Points]:
        # Without `jit`, which would keep the values that a user's function closes over. JAX still
        # compiles each operation for each shape, so the rows are padded to a power of 8.
        rows, count = x.reshape(-1, self.size), 64
        while count < len(rows):
            count *= 8
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            padded = jnp.asarray(np.resize(rows, (count, self.size)))
            pair = jax.jvp(lambda x: self.activations(x, -1), (padded,), (jnp.ones_like(padded),))
        value, slope = (np.asarray(part)[: len(rows)].reshape(x.shape) for part in pair)
        return value, slope
