"""Oscillations under JAX's transformations, and their implicit derivatives.

The search adapts its resolution, so a compiled program calls back to the host for it, and holds the
answer in arrays of a fixed length. Nothing differentiates the search. By the implicit function
theorem a curve changes by `-L⁻¹ dR`, where JAX differentiates the residual R and the host solves
with its linearisation L.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...batching.compiling.callbacks import call_on_host
from ...batching.compiling.programs import bounded_jit
from ...core.contexts import standard_modes
from ...core.fields import replace
from ...core.results import Reason
from .bordered import BorderedSystem
from .collocation import Collocation, Linearisation
from .curve import (
    Coefficients,
    Curve,
    namespace,
    to_coefficients,
    to_nodes,
    usable_harmonics,
    with_highest,
)
from .equations import AbstractWaveEquation
from .member import WaveJob
from .search import phase_anchor
from .wave import Oscillation, as_oscillation, filled, padded

# The real and imaginary parts of a curve's coefficients, then its frequency unless it is forced.
Unknowns = Float[Any, " unknowns"]

# A derivative can be sharper than its curve, as when a harmonic is added to a pure tone. So it is
# solved with more harmonics than the curve has, and no fewer than these.
_MORE_HARMONICS, _LEAST_HARMONICS = 1.5, 64


@bounded_jit(static=1)
@standard_modes
def traced_oscillations(job: WaveJob, batch: Batch) -> Oscillation:
    """Those of all members, with `job.limits.most_harmonics` harmonics."""
    return batch.map(functools.partial(_differentiable, job))


def _padded_member(job: WaveJob, equation: AbstractWaveEquation, hint: PyTree) -> PyTree:
    wave, anchor = job.solve(equation, hint), (1, 0)
    if wave.success and not equation.is_forced:
        anchor = phase_anchor(_linearise(job, equation, wave, len(wave.harmonics) - 1))
    return padded(wave, job.limits.most_harmonics), np.array([len(wave.harmonics) - 1, *anchor])


def _differentiable(job: WaveJob, equation: AbstractWaveEquation, hint: PyTree) -> Oscillation:
    like = padded(
        as_oscillation(equation, Reason.invalid, count=job.count), job.limits.most_harmonics
    )
    fixed, hint = jax.lax.stop_gradient((equation, hint))
    wave, places = call_on_host(_padded_member, (job,), (like, np.zeros(3, np.int32)), fixed, hint)
    # A failed member gets a harmless curve, and no say in the derivative of what it shares.
    safe, free = filled(wave, 1.0), int(not equation.is_forced)
    equation = jax.tree.map(lambda live, dead: _live_if(wave.success, live, dead), equation, fixed)

    def as_curve(unknowns: Unknowns) -> Curve:
        coefficients, frequency = _split(unknowns, wave.state_harmonics.shape)
        if equation.input_period is not None:
            multiple = jnp.maximum(jnp.rint(safe.period / equation.input_period), 1)
            frequency = 2 * np.pi / (multiple * equation.input_period[None])
        return Curve(coefficients, frequency[0])

    def residual(unknowns: Unknowns) -> Unknowns:
        curve = as_curve(unknowns)
        phase = curve.coefficients.imag[places[1], places[2]]
        return _joined(equation.residual(curve), jnp.full(free, phase))

    def solve(transposed: bool, _: Callable, right: Unknowns) -> Unknowns:
        return call_on_host(_solve_linear, (job, transposed), right, fixed, safe, places, right)

    def solve_tangent(linear: Callable, right: Unknowns) -> Unknowns:
        forward, backward = functools.partial(solve, False), functools.partial(solve, True)
        return jax.lax.custom_linear_solve(linear, right, forward, backward)

    found = _joined(safe.state_harmonics, jnp.full(free, 2 * np.pi / safe.period))
    curve = as_curve(jax.lax.custom_root(residual, found, lambda _, root: root, solve_tangent))
    outputs = to_coefficients(equation.respond_at_nodes(curve).outputs)
    exponent, multipliers = _with_nan_derivative((wave.exponent, wave.multipliers), curve)
    return replace(
        wave,
        period=_with_derivative_of(wave.period, curve.period),
        harmonics=_with_derivative_of(wave.harmonics, outputs),
        state_harmonics=_with_derivative_of(wave.state_harmonics, curve.coefficients),
        exponent=exponent,
        multipliers=multipliers,
    )


def _joined(coefficients: Coefficients, extra: Float[Any, " _"]) -> Unknowns:
    parts = coefficients.real.ravel(), coefficients.imag.ravel(), extra
    return namespace(*parts).concatenate(parts)


def _split(unknowns: Unknowns, shape: tuple[int, ...]) -> tuple[Coefficients, Float[Any, " _"]]:
    count = 2 * shape[0] * shape[1]
    real, imaginary = unknowns[:count].reshape(2, *shape)
    return real + 1j * imaginary, unknowns[count:]


def _live_if(success: Array, live: Array, dead: Array) -> Array:
    return jnp.where(success, live, dead) if jnp.issubdtype(live.dtype, jnp.inexact) else live


@jax.custom_jvp
def _with_derivative_of(value: Array, twin: Array) -> Array:
    """The host's own value, which the twin only matches to rounding."""
    return value


@_with_derivative_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _with_derivative_of(*primals), tangents[1]


def _with_nan_derivative(values: PyTree, curve: Curve) -> PyTree:
    """A derivative of 0 would be wrong without a sign. This one is NaN only where it is used."""

    def spoil(_: Callable, change: Array) -> Array:
        return jnp.where(change == 0, 0, jnp.nan).astype(change.dtype)

    moving = curve.frequency + (curve.coefficients.real + curve.coefficients.imag).sum()
    still = moving - jax.lax.stop_gradient(moving)
    twin = jax.lax.custom_linear_solve(lambda change: change, still, spoil, spoil)
    return jax.tree.map(
        lambda value: _with_derivative_of(value, jnp.full_like(value, twin)), values
    )


def _linearise(
    job: WaveJob, equation: AbstractWaveEquation, wave: Oscillation, highest: int
) -> Linearisation:
    curve = Curve(wave.state_harmonics.astype(complex), 2 * np.pi / float(wave.period))
    return Linearisation(Collocation(equation, job.rtol), curve.resolved_to(highest))


@np.errstate(all="ignore")
def _solve_linear(
    job: WaveJob,
    transposed: bool,
    equation: AbstractWaveEquation,
    wave: Oscillation,
    places: np.ndarray,
    right: Unknowns,
) -> Unknowns:
    """`L⁻¹ right`, or the same with L transposed, for the rows and unknowns of `residual`."""
    if not wave.success:
        return np.zeros_like(right)
    given, extra = _split(right.astype(float), wave.state_harmonics.shape)
    own, harmonic, entry = places
    highest = min(
        usable_harmonics(max(_MORE_HARMONICS * own, _LEAST_HARMONICS)), job.limits.most_harmonics
    )
    linear = _linearise(job, equation, wave, highest)
    count, free = len(linear.states), len(extra)
    phase = np.zeros_like(linear.states)
    phase[:, entry] = -2 / count * np.sin(2 * np.pi * harmonic * np.arange(count) / count)
    system = BorderedSystem(linear, linear.by_frequency[None][:free], phase[None][:free])
    # `to_nodes` and `to_coefficients` are each other's transposes, but for these weights.
    weights = np.r_[1, np.full(highest, 2)][:, None]
    before, after = (weights / count, linear.smoothing.conj() * count / weights)
    before, after = (before, after) if transposed else (linear.smoothing, 1)
    given = to_nodes(before * with_highest(given, highest))
    nodes, extra = system.solve(given, extra, job.rtol / 10, transposed)
    solution = with_highest(after * to_coefficients(nodes), job.limits.most_harmonics)
    return _joined(solution, extra)
