"""The result of `oscillation`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Complex, Float, PyTree

from ...batching.batches import take_members
from ...core.checks import Numbers, as_argument, is_concrete
from ...core.fields import construct, replace
from ...core.results import Reason, Result, fill_failures
from .curve import sum_series, with_highest
from .equations import AbstractWaveEquation, MapEquation
from .newton import SolvedCurve

MULTIPLIERS = 8
_MOST_TERMS_AT_ONCE = 2**20  # times by harmonics


class StateLayout(NamedTuple):
    """How a flat state is cut into the arrays of the network's own."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, equation: AbstractWaveEquation) -> Self:
        is_map = isinstance(equation, MapEquation)
        rest = equation.network.rest_state if is_map else np.zeros(equation.size)
        return cls(jax.tree.structure(rest), tuple(map(np.shape, jax.tree.leaves(rest))))

    def unflatten(self, states: Float[Array | np.ndarray, "*batch n"]) -> PyTree:
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        return self.structure.unflatten(
            states[..., first:last].reshape(*states.shape[:-1], *shape)
            for first, last, shape in zip(ends, ends[1:], self.shapes, strict=False)
        )


class Oscillation(eqx.Module):
    """A closed curve with any real period. Call it for its states, and index it to pick members.

    Time 0 is that of the input. Without a periodic input, it is where the first harmonic of the
    first entry that has one peaks.

    Attributes:
        period: In steps, or in units of time.
        harmonics: Output j is the real part of `Σ_h harmonics[h, j] exp(2πi h t / period)`. A
            delayed network's outputs are its states.
        state_harmonics: The same for the state, as one vector.
        exponent: The leading Floquet or Lyapunov exponent, per step or unit of time. The zero of a
            self-sustained oscillation is left out. Where a delayed network's leading multiplier is
            lost in rounding, both are given at the size of that rounding.
        multipliers: For a delayed network the leading Floquet multipliers, largest first, without
            the trivial 1. Any that are too small to be resolved are 0. None for a discrete network.
        error: The largest defect of the equations between the nodes, relative to the swing of the
            entry that it belongs to.
        success: Whether an oscillation was found. If not, the arrays hold NaN.
        result: Why a member failed, and which call suits it.

    Example:
        ```python
        neuron = je.DelayedNetwork.from_weights([[-2.0]], delays=2.0)
        wave = je.oscillation(neuron, guess=[[1], [0], [-1], [0]], period=5.0)
        assert np.allclose(wave(wave.period / 2), -wave(0), atol=1e-4)
        ```
    """

    period: Float[Array, "*batch"]
    harmonics: Complex[Array, "*batch harmonics m"]
    state_harmonics: Complex[Array, "*batch harmonics n"]
    exponent: Float[Array, "*batch"]
    multipliers: Complex[Array, "*batch count"] | None
    error: Float[Array, "*batch"]
    success: Bool[Array, "*batch"]
    result: Result
    layout: StateLayout = eqx.field(static=True)

    @property
    def stable(self) -> Bool[Array, "*batch"]:
        """Whether nearby runs converge to it."""
        return self.success & (self.exponent < 0)

    @property
    def frequency(self) -> Float[Array, "*batch"]:
        """`2π / period`, in radians per step or unit of time."""
        return jnp.where(self.success, 2 * np.pi / self._safe_period(), self.period)

    def __call__(self, t: Numbers) -> PyTree:
        """The states at any times, with the batch's axes and then those of `t` in front."""
        return jax.tree.map(jnp.asarray, self.layout.unflatten(self._at(self.state_harmonics, t)))

    def outputs(self, t: Numbers) -> Float[Array, "... m"]:
        """The outputs at those times, as vectors."""
        return jnp.asarray(self._at(self.harmonics, t))

    def _safe_period(self) -> Float[Array, "*batch"]:
        return jnp.where(self.success, self.period, 1)  # `fill` may be 0

    def _at(self, harmonics: Array, t: Numbers) -> Array | np.ndarray:
        dtype = self.period.dtype
        if not is_concrete((self, t)):
            t = as_argument("t", t, (), dtype)
            values = sum_series(harmonics, t.ravel() / self._safe_period()[..., None])
        else:  # NumPy compiles nothing, and keeps the phase of a late time
            as_argument("t", t, (), dtype)
            t, series = np.asarray(t, float), np.asarray(harmonics)
            turns = t.ravel() / np.where(self.success, self.period, 1)[..., None]
            count = turns.size * harmonics.shape[-2] // _MOST_TERMS_AT_ONCE + 1
            parts = [sum_series(series, part) for part in np.array_split(turns, count, -1)]
            values = np.concatenate(parts, -2, dtype=dtype)
        return values.reshape(*self.period.shape, *t.shape, harmonics.shape[-1])

    def __getitem__(self, index: object) -> "Oscillation":
        return take_members(self, self.success.shape, index)

    def __len__(self) -> int:
        if not self.success.ndim:
            raise TypeError("this is one oscillation, not a batch")
        return len(self.success)

    def __bool__(self) -> bool:
        return self.success.size > 0

    def __repr__(self) -> str:
        if not (isinstance(self.success, jax.Array | np.ndarray) and is_concrete(self)):
            return eqx.tree_pformat(self)
        success, facts = np.asarray(self.success), []
        if success.ndim:
            facts.append(f"batch of shape {success.shape}")
        if success.any():
            periods, stable = np.asarray(self.period)[success], np.asarray(self.exponent) < 0
            ends = dict.fromkeys(f"{period:.7g}" for period in (periods.min(), periods.max()))
            facts.append("period " + " to ".join(ends))
            if success.ndim:
                facts.append(f"{np.sum(stable & success)} stable")
            else:
                facts.append(f"{'stable' if stable else 'unstable'}, exponent {self.exponent:.4g}")
            facts.append(f"error {np.asarray(self.error)[success].max():.1e}")
        return f"Oscillation({', '.join([*facts, str(self.result)])})"


def as_oscillation(
    equation: AbstractWaveEquation,
    solved: SolvedCurve | Reason,
    exponents: Complex[np.ndarray, " _"] | None = None,
    count: int = MULTIPLIERS,
) -> Oscillation:
    """One member's result, in NumPy's arrays. The exponents are per step or unit of time."""
    dtype, is_delayed = equation.dtype, not isinstance(equation, MapEquation)
    if isinstance(solved, Reason):
        code, period, error, exponents = solved, np.nan, np.nan, np.full(count, np.nan)
        states, outputs = (np.full((1, n), np.nan) for n in (equation.size, equation.out_size))
    else:
        code, period, error = Reason.success, solved.curve.period, solved.error
        states, outputs = solved.curve.coefficients, solved.outputs
        exponents = np.append(np.asarray(exponents), np.full(count, -np.inf))[:count]
    complex_dtype = np.result_type(dtype, np.complex64)
    with np.errstate(all="ignore"):  # a multiplier may not fit its dtype
        angles = np.imag(exponents) * period
        sines = np.where(abs(abs(angles) - np.pi) < 1e-12, 0, np.sin(angles))
        multipliers = np.exp(np.real(exponents) * period) * (np.cos(angles) + 1j * sines)
        return construct(
            Oscillation,
            period=np.asarray(period, dtype),
            harmonics=np.asarray(outputs, complex_dtype),
            state_harmonics=np.asarray(states, complex_dtype),
            exponent=np.asarray(exponents[0].real, dtype),
            multipliers=multipliers.astype(complex_dtype) if is_delayed else None,
            error=np.asarray(error, dtype),
            success=np.asarray(code == Reason.success),
            result=construct(Result, code=np.asarray(code, np.int8)),
            layout=StateLayout.of(equation),
        )


def padded(wave: Oscillation, highest: int) -> Oscillation:
    """With zeros up to this harmonic."""
    fields = wave.harmonics, wave.state_harmonics
    longer = [with_highest(field, highest) for field in fields]
    return replace(wave, harmonics=longer[0], state_harmonics=longer[1])


def stack(waves: Sequence[Oscillation], shape: tuple[int, ...]) -> Oscillation:
    """The results of `as_oscillation` as a batch of this shape, in JAX's arrays."""
    highest = max(len(wave.harmonics) for wave in waves) - 1
    waves = [padded(wave, highest) for wave in waves]
    stacked = jax.tree.map(lambda *parts: np.reshape(parts, shape + parts[0].shape), *waves)
    return jax.device_put(stacked)


def filled(wave: Oscillation, fill: ArrayLike) -> Oscillation:
    """With `fill` for each number of a failed member, and for its states at all times."""
    success = wave.success
    numbers = {name: getattr(wave, name) for name in ("period", "exponent", "multipliers", "error")}
    constant = fill * (np.arange(wave.harmonics.shape[-2]) == 0)[:, None].astype(wave.period.dtype)
    series = {name: getattr(wave, name) for name in ("harmonics", "state_harmonics")}
    numbers, series = (
        fill_failures(numbers, success, fill),
        fill_failures(series, success, constant),
    )
    return replace(wave, **numbers, **series)
