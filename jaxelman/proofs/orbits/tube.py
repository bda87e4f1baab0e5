"""Prove that an orbit attracts, by following ellipsoids around it for one period.

Step k has its own norm |R[k] d|, where `P = Rᵀ R` solves the periodic Lyapunov equation

    P[k] = Q[k] + J[k]ᵀ P[k + 1] J[k] / rate².

With Q = I, slow modes get far more weight than they need. So a balanced norm takes as Q
the inverse of the Gramian `W[k + 1] = I + J[k] W[k] J[k]ᵀ / rate²`, which is small along them.

Each ellipsoid is mapped into the next, so nothing is wrapped in a box. If the last lies within the
first and the steps' Lipschitz constants multiply to less than 1, Banach's theorem applies.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...batching.host import report_progress
from ...intervals.arithmetic import EPSILON, Interval, above, down, length_above
from ...intervals.matrix_bounds import (
    gram_bound,
    lengths_within,
    norm_bound,
    product_norm_bound,
    solve_stein,
    triangular_inverse,
)
from .cycle import residual_scale
from .steps import AbstractSteps, Frames, Matrices, Rows, Stretches, chunks


class _Norm(NamedTuple):
    # Where the rate lies between the orbit's own and 1. A low one proves a low factor, and a high
    # one has well conditioned norms, which give large basins.
    share: float
    is_balanced: bool
    is_scaled: bool = False  # each entry is measured in units of its residual, and not of 1


# The others seldom do better, so beyond this width they are tried only if the first prove nothing.
_FIRST_NORMS = _Norm(0.5, True), _Norm(0.05, False)
_OTHER_NORMS, _SMALL = (_Norm(1.0, False), _Norm(0.5, False), _Norm(0.5, True, True)), 24
# The starting radii that are tried. The small ones, in units of the residual, give the error bound.
# The large ones, which are Euclidean, give the basin to within a factor of √2.
_SMALL_RADII, _LARGE_RADII = 4.0 ** np.arange(12), 2 ** np.arange(-26, 10.1, 0.5)
# An ellipsoid that has grown to this many times the largest start is given up.
_MOST_GROWTH = 1e3
# Enough for the sum over periods to converge at any rate that float64 can tell from 1.
_MOST_DOUBLINGS = 60
# Basins on one rung of the ladder differ only by rounding.
_SAME_BASIN = 0.999


class Tube(NamedTuple):
    """An attracting orbit lies within `error` of the cycle, and draws in a ball at its start."""

    error: float
    basin: float
    factor: float
    basin_factor: float


def growth_rate(jacobians: Float[np.ndarray, "N n n"]) -> float:
    """The largest Floquet multiplier's modulus per step, in floating point."""
    product, log_size = np.eye(jacobians.shape[-1]), 0.0
    for jacobian in jacobians:
        product = jacobian @ product
        size = abs(product).max()
        if not 0 < size < np.inf:
            return float(size)
        product, log_size = product / size, log_size + np.log(size)
    log_radius = np.log(abs(np.linalg.eigvals(product)).max()) + log_size
    return float(np.exp(log_radius / len(jacobians)))


def prove_tube(steps: AbstractSteps, states: Rows, jacobians: Matrices, rate: float) -> Tube | None:
    """Try norms in which the linearised cycle contracts by factors between its `rate` and 1."""
    tubes = _tubes(steps, states, jacobians, rate, _FIRST_NORMS)
    if not tubes or steps.width <= _SMALL:
        tubes += _tubes(steps, states, jacobians, rate, _OTHER_NORMS)
    if not tubes:
        return None
    basin = max(tube.basin for tube in tubes)
    widest = min((t for t in tubes if t.basin >= _SAME_BASIN * basin), key=lambda t: t.basin_factor)
    # An orbit that starts in another's basin is that orbit.
    same = [t for t in tubes if t is widest or t.error <= widest.basin or widest.error <= t.basin]
    return widest._replace(error=min(t.error for t in same), factor=min(t.factor for t in same))


def _tubes(
    steps: AbstractSteps, states: Rows, jacobians: Matrices, rate: float, norms: tuple[_Norm, ...]
) -> list[Tube]:
    residuals, ladders = steps.residuals(states), []
    for share, is_balanced, is_scaled in norms:
        scale = residual_scale(residuals) if is_scaled else np.ones(states.shape[-1])
        with contextlib.suppress(np.linalg.LinAlgError):
            frames = _frames(jacobians, rate + share * (1 - rate), is_balanced, scale)
            ladders.append(_Ladder(frames, residuals))
    for chunk in chunks(len(states), steps.width):
        stretches = steps.stretches(states, chunk)
        for ladder in ladders:
            ladder.follow(stretches, chunk)
    return [tube for ladder in ladders if (tube := ladder.tube()) is not None]


def _frames(jacobians: Matrices, rate: float, is_balanced: bool, scale: np.ndarray) -> Matrices:
    """The Cholesky factors R. One array holds each Q, then P and then R, to save memory."""
    forms = np.tile(np.diag(scale ** (2 if is_balanced else -2)), (len(jacobians), 1, 1))
    parts = chunks(*jacobians.shape[:2])
    if is_balanced:
        _solve_lyapunov(np.roll(jacobians, 1, 0)[::-1].mT, rate, forms[::-1])
        for chunk in parts:
            axes = triangular_inverse(np.linalg.cholesky(forms[chunk]).mT)
            forms[chunk] = axes @ axes.mT
    _solve_lyapunov(jacobians, rate, forms)
    for chunk in parts:
        forms[chunk] = np.linalg.cholesky(forms[chunk]).mT
    return forms


def _solve_lyapunov(jacobians: Matrices, rate: float, forms: Matrices) -> None:
    """Replace each Q in `forms` by the P of the periodic solution."""
    product = np.eye(jacobians.shape[-1])
    form = 0 * product
    for k in reversed(range(len(jacobians))):
        report_progress("fitting norms to the orbit")
        scaled = jacobians[k] / rate
        form, product = forms[k] + scaled.T @ form @ scaled, product @ scaled
    form = solve_stein(product, form, _MOST_DOUBLINGS)
    for k in reversed(range(len(jacobians))):
        report_progress("fitting norms to the orbit")
        form = forms[k] = forms[k] + jacobians[k].T @ form @ jacobians[k] / rate**2


class _Ladder:
    """Ellipsoids of many starting radii in one set of norms, as far as they have been followed."""

    def __init__(self, frames: Matrices, residuals: Interval):
        self.frames, self.stretch = frames, norm_bound(Interval.of(frames[0]))
        parts = chunks(*residuals.shape)
        self.residuals = np.concatenate([_lengths(self._after(c), residuals[c]) for c in parts])
        starts = [self.residuals.max() * _SMALL_RADII, self.stretch * _LARGE_RADII]
        self.radii = [np.sort(np.concatenate(starts))]
        self.factors: list[np.ndarray] = []  # each step's Lipschitz constants
        self.extents: list[float] = []  # the Euclidean radius of each unit ellipsoid

    def follow(self, stretches: Stretches, chunk: slice) -> None:
        """Go on through these steps, with ellipsoids that hold the images of those before."""
        frames, size = self.frames[chunk], self.frames.shape[-1]
        axes = triangular_inverse(frames)
        # d = axes @ e for some e no longer than `slack` times the norm of d.
        rounding = (size + 2) * EPSILON * product_norm_bound(abs(frames), abs(axes))
        miss = above(length_above(frames @ axes - np.eye(size), (-2, -1)) + rounding, 3)
        slacks = np.where(miss < 0.5, above(1 + 2 * miss, 1), np.nan)
        self.extents += [*above(product_norm_bound(abs(axes)) * slacks, 1)]
        each = stretches(Frames(axes, self._after(chunk)))
        for stretch, slack, residual in zip(each, slacks, self.residuals[chunk], strict=True):
            done = len(self.factors)
            report_progress(f"following ellipsoids, step {done}", done / len(self.frames))
            radii = self.radii[-1]
            factors, images = np.full((2, len(radii)), np.inf)
            if (is_kept := radii < _MOST_GROWTH * self.radii[0][-1]).any():
                factors[is_kept], images[is_kept] = stretch(above(radii[is_kept] * slack, 1))
            self.factors.append(above(factors * slack, 1))
            # A ray from the centre is stretched by each ellipsoid's constant only within its shell.
            rays = np.cumsum(self.factors[-1] * np.diff(radii, prepend=0))
            images = np.fmin(images, above(rays + residual, len(radii) + 3))
            self.radii.append(np.maximum.accumulate(images))

    def tube(self) -> Tube | None:
        """What the ellipsoids that return within themselves prove."""
        radii, factors = np.array(self.radii), Interval.of(self.factors)
        per_step = (factors.log().sum(0) / len(factors)).exp().high
        closed = np.flatnonzero((radii[-1] <= radii[0]) & (per_step < 1))
        if not len(closed):
            return None
        least, greatest = closed[0], closed[-1]
        error = above((radii[:-1, least] * self.extents).max(), 1)
        basin = down(radii[0, greatest] / self.stretch)
        return Tube(float(error), float(basin), float(per_step[least]), float(per_step[greatest]))

    def _after(self, chunk: slice) -> Matrices:
        return self.frames.take(range(chunk.start + 1, chunk.stop + 1), 0, mode="wrap")


def _lengths(frames: Matrices, vectors: Interval) -> Float[np.ndarray, " N"]:
    """Bound the norm of each vector in its frame."""
    centres = length_above((Interval.of(frames) @ vectors.centre[..., None]).magnitude, (-2, -1))
    return above(centres + lengths_within(gram_bound(frames), vectors.radius[..., None])[..., 0], 1)
