"""The convex set of inputs that a design may use: amplitude, power and band.

The band is kept by projection, since the unknowns pass through a Fourier filter. `excess` is the
distance to the box and to the ball, for the augmented Lagrangian. `enforce` ends a round by moving
towards a point inside, which keeps all three limits at once where projections in turn would not.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...core.checks import as_count, is_concrete, require

Inputs = Float[Array, "period r"]
Pair = tuple[Inputs, Inputs]  # one array for the amplitude, and one for the power
_POWER_MARGIN = 16  # roundings, so that the mean square keeps its limit however it is summed


class Limits(eqx.Module):
    """`low <= u <= high`, `mean(u²) <= power`, and no harmonic but those `passed`."""

    low: Float[Array | np.ndarray, "period r"]
    high: Float[Array | np.ndarray, "period r"]
    power: Float[Array | np.ndarray, ""]
    passed: Bool[Array | np.ndarray, " harmonics"] | None

    @classmethod
    def of(
        cls, bounds: Any, power: Any, band: Any, shape: tuple[int, int], dtype: np.dtype
    ) -> "Limits":
        """Check the arguments of `design_input`, and that some input meets them all."""
        low, high = _as_bounds(bounds, shape, dtype)
        limits = cls(low, high, _as_power(power, dtype), _as_band(band, shape[0]))
        if is_concrete(limits):
            limits._check_together()
        return limits

    @property
    def quietest(self) -> Inputs:
        """The allowed input that lies nearest to zero."""
        return jnp.clip(0, self.low, self.high)

    @property
    def scale(self) -> Float[Array, " r"]:
        """The size of a typical change in each channel."""
        half = jnp.minimum((self.high / 2 - self.low / 2).max(0), jnp.sqrt(self.power))
        return jnp.where((half > 0) & (half < jnp.inf), half, 1)

    @property
    def inside(self) -> Inputs:
        """An input in the band that keeps clear of the bounds."""
        margin = jnp.minimum(self.scale, self.high / 2 - self.low / 2)
        clear = jnp.clip(0, self.low + margin, self.high - margin)
        return clear if self.passed is None else self.passed[0] * clear

    def filter(self, u: Inputs) -> Inputs:
        """Remove the harmonics outside the band."""
        if self.passed is None:
            return u
        return jnp.fft.irfft(jnp.fft.rfft(u, axis=0) * self.passed[:, None], len(u), axis=0)

    def excess(self, u: Inputs, shifts: Pair) -> Pair:
        """How far `u + shift` lies outside the bounds and the budget, in units of `scale`."""
        moved = u + self.scale * shifts[0]
        over = jnp.where(moved > self.high, moved - self.high, 0)
        over = jnp.where(moved < self.low, moved - self.low, over) / self.scale
        moved = u / self.scale.max() + shifts[1]
        used = jnp.mean(jnp.square(moved)) * self.scale.max() ** 2 / self.power
        return over, moved * (1 - 1 / jnp.sqrt(jnp.where(used > 1, used, 1)))

    def enforce(self, u: Inputs) -> Inputs:
        """Bring an input that is in the band, and nearly allowed, exactly within the limits."""
        clipped = jnp.clip(u, self.low, self.high)
        if self.passed is not None:
            # Clipping would add harmonics, so shrink each channel instead.
            reach = jnp.where(clipped == u, 1, (clipped - self.inside) / (u - self.inside))
            clipped = self.inside + reach.min(0) * (u - self.inside)
        least, own = _rms(self.quietest), _rms(clipped)
        allowed = jnp.sqrt(self.power) * (1 - _POWER_MARGIN * jnp.finfo(u.dtype).eps)
        share = jnp.where(allowed > least, (allowed - least) / (own - least), 0)
        clipped = jnp.where(
            own > allowed, self.quietest + share * (clipped - self.quietest), clipped
        )
        return jnp.clip(clipped, self.low, self.high)

    def _check_together(self) -> None:
        low, high = np.asarray(self.low), np.asarray(self.high)
        least = np.mean(np.square(np.clip(0, low, high)))
        if least > np.asarray(self.power):
            raise ValueError(f"power is {self.power}, but the bounds need at least {least:.6g}")
        if self.passed is None:
            return
        if (low != low[0]).any() or (high != high[0]).any():
            raise ValueError("bounds change with time, but with a band they must be constant")
        straddles = ((low < 0) & (high > 0)) | ((low == 0) & (high == 0))
        if not (np.asarray(self.passed)[0] or straddles.all()):
            raise ValueError(
                "band leaves out harmonic 0, so the input has mean zero, but the bounds leave no "
                "room on both sides of zero"
            )


def _rms(u: Inputs) -> Array:
    return jnp.sqrt(jnp.mean(jnp.square(u)))


def _as_bounds(bounds: Any, shape: tuple[int, int], dtype: np.dtype) -> tuple[Any, Any]:
    bounds = (None, None) if bounds is None else bounds
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds is {bounds!r}, but (low, high) was expected")
    xp, ends = np if is_concrete(bounds) else jnp, []
    for end, sign in zip(bounds, (-1, 1), strict=True):
        given = xp.asarray(sign * math.inf if end is None else end, float)
        if given.shape not in ((), (1,), shape[1:], (shape[0], 1), shape):
            raise ValueError(
                f"bounds holds shape {given.shape}, but (), {shape[1:]} or {shape} was expected"
            )
        ends.append(xp.broadcast_to(given, shape))
    low, high = ends
    if xp is jnp:
        return low.astype(dtype), high.astype(dtype)
    require("bounds[0]", low, lambda low: (low <= high) & (low < np.inf), "at most bounds[1]")
    require("bounds[1]", high, lambda high: high > -np.inf, "above -inf")
    # Rounding to float32 must not widen them.
    near_low, near_high = low.astype(dtype), high.astype(dtype)
    inner_low = np.where(near_low < low, np.nextafter(near_low, dtype.type(np.inf)), near_low)
    inner_high = np.where(near_high > high, np.nextafter(near_high, dtype.type(-np.inf)), near_high)
    return np.minimum(inner_low, inner_high), inner_high


def _as_power(power: Any, dtype: np.dtype) -> Any:
    if power is None:
        return np.asarray(np.inf, dtype)
    power = (np if is_concrete(power) else jnp).asarray(power, dtype)
    if power.ndim:
        raise ValueError(f"power has shape {power.shape}, but one number was expected")
    require("power", power, lambda power: (power > 0) & (power < np.inf), "positive and finite")
    return power


def _as_band(band: Any, period: int) -> Any:
    if band is None:
        return None
    if np.shape(band) not in ((), (2,)):
        raise ValueError(f"band is {band!r}, but a harmonic, or (lowest, highest), was expected")
    lowest, highest = (as_count("band", k, 0) for k in (band if np.ndim(band) else (0, band)))
    harmonics = np.arange(period // 2 + 1)
    if lowest > min(highest, period // 2):
        raise ValueError(f"band is {band}, but it holds none of the harmonics 0 to {period // 2}")
    return (lowest <= harmonics) & (harmonics <= highest)
