"""Lyapunov exponents by the QR method of Benettin, Galgani, Giorgilli and Strelcyn (1980).

An orthonormal basis is carried along the run, `J[k] Q[k] = Q[k + 1] R[k]`, and exponent i is the
mean of `log |R[k][i, i]|`. We depart from the method in four ways:

- The mean fades in and out, so an oscillation, as of a complex pair, leaves almost no error.
- Entries on no feedback loop are left out, and the others are balanced: see `structure.py`.
- A singular Jacobian can confine the basis to some entries for ever, so zeros in it are reseeded.
- Rounding drops chaos onto cycles, so a chaotic run is moved by a few roundings now and then.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...batching.fused import loops
from ...batching.linalg import diagonal, each_matrix, identity, matmul, orthonormalize, peak, solve
from ..system import Lanes, Mask, Matrix, PeriodicSystem, State
from .multipliers import generic_basis
from .structure import MAX_ANALYSED, balance, survey

# Sums are compensated, and the basis and the state are tended, once in about this many steps.
_BLOCK_STEPS = 64
_FADE = 1 / 8  # the share of the run over which the mean fades in, and out
# A run counts as chaotic once a tangent has grown by the exponential of this.
CHAOTIC_GROWTH = 8
_ROUNDINGS = 16
# A direction that is wiped out less than once in this many periods met a zero slope only by
# rounding, as the logistic map does at 0.5. Otherwise its exponent is minus infinity.
_RARE = 256
_SURVEYED_STEPS = 16, 8192  # the least if there is a basis to balance, and the most


class Span(NamedTuple):
    """The periods of a run: a lead with no tangents, then blocks. The last `periods` count."""

    lead: int
    block: int
    transient: int
    periods: int

    @classmethod
    def of(cls, period: int, transient: int, periods: int) -> Self:
        block = min(math.ceil(_BLOCK_STEPS / period), periods)
        # The lead takes a run off a special start, such as a zero of the slope.
        return cls(min(block, transient // 4), block, transient, periods)

    @property
    def blocks(self) -> int:
        return math.ceil((self.transient + self.periods - self.lead) / self.block)

    def weight(self, counted: Array, dtype: jnp.dtype) -> Float[Array, ""]:
        """Of the period that follows `counted` counted ones. It is 0 outside the mean."""
        from_end = jnp.minimum(counted, self.periods - 1 - counted).astype(dtype) + 0.5
        return faded(from_end, self.periods)


def faded(time: Array, length: Array | int) -> Float[Array, ""]:
    """The weight of a time in a mean over this length. It is smooth, and 0 outside."""
    rise = jnp.clip(jnp.minimum(time, length - time) / (_FADE * length), 0, 1)
    return rise * rise * rise * (10 - 15 * rise + 6 * rise * rise)


class Frame(NamedTuple):
    """The coordinates of the tangents."""

    units: State
    kept: State


class Sums(NamedTuple):
    """A run between two blocks."""

    state: State
    basis: Matrix
    totals: Float[Array, "rows lanes"]  # the weighted logarithms, and last the weights themselves
    lost: Float[Array, "rows lanes"]  # what rounding has dropped from `totals`
    wiped: Float[Array, "count lanes"]  # the steps that wiped each direction out
    rise: Lanes  # the logarithm of the first direction's growth since it was least


class Averager(NamedTuple):
    """Averages along a tile of runs from `start`."""

    system: PeriodicSystem
    span: Span
    count: int
    start: State

    def lead_in(self) -> Sums:
        (n, lanes), dtype = self.start.shape, self.start.dtype
        state = jax.lax.fori_loop(
            0, self.span.lead, lambda _, s: self.system.advance(s), self.start
        )
        zeros = jnp.zeros((self.count + 1, lanes), dtype)
        return Sums(
            state, generic_basis(n, self.count, lanes, dtype), zeros, zeros, zeros[1:], zeros[0]
        )

    def frame(self, state: State, affordable_steps: int) -> Frame:
        ones = jnp.ones_like(state)
        if not 1 < len(state) <= MAX_ANALYSED:
            return Frame(ones, ones)
        least, most = _SURVEYED_STEPS
        period = self.system.period
        most = max(min(most, affordable_steps, self.span.blocks * self.span.block * period), period)
        sizes, kept = survey(self.system, state, most, 1 if self.count == 1 else least)
        return Frame(ones if self.count == 1 else balance(sizes), kept)

    def block(self, sums: Sums, index: Array, frame: Frame, frozen: Mask | bool = False) -> Sums:
        """Take one block. No derivative passes through the states of the `frozen` lanes."""
        span, dtype = self.span, sums.state.dtype
        eps = float(jnp.finfo(dtype).eps)
        first = span.lead + index * span.block - span.transient
        directions = jnp.arange(self.count)[:, None]

        def step(carry: tuple, u: PyTree) -> tuple[tuple, None]:
            state, basis, logs, wiped = carry
            state, pushed = self.system.push(state, basis * frame.units[:, None], u)
            pushed = pushed * (frame.kept / frame.units)[:, None]
            basis, stretches = _orthonormalize(pushed)
            # A row of zeros, as from a relu that is off, lowers the rank exactly.
            rank = (abs(pushed).sum(1) != 0).sum(0) if self.count > 1 else 1
            is_wiped = (stretches == 0) | (directions >= rank)
            logs = logs + jnp.log(jnp.where(is_wiped, eps, stretches))
            return (_freeze(state, frozen), basis, logs, wiped + is_wiped), None

        def period(carry: tuple, counted: Array) -> tuple[tuple, None]:
            state, basis, totals, wiped, growth = carry
            zeros = jnp.zeros_like(wiped)
            state, basis, logs, more = loops.scan(
                step, (state, basis, zeros, zeros), self.system.inputs
            )[0]
            weight = span.weight(counted, dtype)
            totals = totals + weight * jnp.concatenate([logs, jnp.ones_like(logs[:1])])
            return (state, basis, totals, wiped + more * (weight > 0), growth + logs[0]), None

        start = sums.state, sums.basis, -sums.lost, sums.wiped, sums.rise
        state, basis, part, wiped, rise = loops.scan(
            period, start, first + jnp.arange(span.block), self.system.period
        )[0]
        totals = sums.totals + part
        lost = (totals - sums.totals) - part  # Kahan's compensated summation

        is_chaotic = rise > CHAOTIC_GROWTH
        # Towards the start, so as not to leave the map's domain, or a symmetry that the start has.
        share = _ROUNDINGS * eps * (1.5 + jnp.sin(index.astype(dtype)))
        state = jnp.where(is_chaotic, state + share * (self.start - state), state)
        seed = eps * generic_basis(len(state), self.count, 1, dtype)
        basis = jnp.where(basis == 0, basis + seed, basis)
        # What happened before a chaotic transient says nothing of the attractor that follows it.
        state, basis = (_freeze(each, is_chaotic & (first < 0)) for each in (state, basis))
        return Sums(state, basis, totals, lost, wiped, jnp.where(is_chaotic | (rise < 0), 0, rise))

    def exponents(self, sums: Sums) -> Float[Array, "count lanes"]:
        """Largest first, or NaN if the run overflowed."""
        means = sums.totals[:-1] / (sums.totals[-1] * self.system.period)
        means = jnp.where(_RARE * sums.wiped > self.span.periods, -jnp.inf, means)
        return jnp.where(jnp.isfinite(sums.state).all(0), -jnp.sort(-means, axis=0), jnp.nan)


def _freeze(array: Array, frozen: Mask | bool) -> Array:
    return jnp.where(frozen, jax.lax.stop_gradient(array), array)


@jax.custom_jvp
def _orthonormalize(pushed: Matrix) -> tuple[Matrix, Float[Array, "count lanes"]]:
    """Q and the sizes of R's diagonal."""
    basis, factor = orthonormalize(pushed)
    return basis, abs(diagonal(factor))


@_orthonormalize.defjvp
def _orthonormalize_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[tuple, tuple]:
    """The derivative of QR, which is 0 for a direction that is wiped out, where JAX's is NaN."""
    basis, factor = orthonormalize(*primals)
    stretches = abs(diagonal(factor))
    eye = jnp.eye(len(factor), dtype=factor.dtype)[..., None]
    alive = stretches > 4 * jnp.finfo(factor.dtype).eps * peak(factor)
    regular = jnp.where(alive & alive[:, None], factor, eye)
    if len(factor) == 1:
        inverse = 1 / regular
    elif regular.shape[-1] > 1:
        inverse = solve(regular, identity(len(factor), regular))
    else:
        inverse = each_matrix(lambda r: jax.scipy.linalg.solve_triangular(r, eye[..., 0]), regular)
    relative = matmul(tangents[0], inverse * alive)
    within = matmul(basis.swapaxes(0, 1), relative)
    below = within * jnp.tril(jnp.ones(eye.shape[:2], eye.dtype), -1)[..., None]
    turn = relative + matmul(basis, below - below.swapaxes(0, 1) - within)
    return (basis, stretches), (turn, stretches * (within * eye).sum(1))
