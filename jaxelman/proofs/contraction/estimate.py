"""The differentiable, batched estimate of `certify`'s contraction factor."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...batching.batches import Batch
from ...core.checks import float_dtype
from ..step_form import Core, Provable, require_provable, step_form
from .weighted_norm import loop_matrix, search_weights

_SQUARINGS = 40


def contraction(network: Provable, *, signed: bool = True) -> Float[Array, "*batch"]:
    """Estimate the factor per step by which any two runs with one input come together.

    It follows `certify(network).contraction` closely, but in JAX and without outward rounding, so
    it proves nothing. Below 1 the network forgets its past. Use it to screen or to train.

    Args:
        network: An Elman, OHF Elman or layered network whose activations have a `slope_range`.
        signed: Try the weighted 2-norm as well as the comparison matrix, as `certify` does. False
            is quicker, and estimates `comparison_factor`: alpha + ρ(L |A|) for an Elman network.
    """
    require_provable("contraction", network)
    return _contraction(Batch.of(network=(network, None)), signed)


@functools.partial(jax.jit, static_argnames="signed")
def _contraction(batch: Batch, signed: bool) -> Array:
    def member(network: Provable) -> Array:
        form = step_form(network, jnp, float_dtype(network))
        if reason := form.activations.missing_facts("slope_range"):
            raise ValueError(f"contraction has no estimate, as {reason}")
        leaks = jnp.diagonal(form.feedback.F)[form.outside_cores].max(initial=0)
        return functools.reduce(jnp.maximum, [_factor(core, signed) for core in form.cores], leaks)

    with jax.default_matmul_precision("highest"):
        return batch.map(member)


def _factor(core: Core, signed: bool) -> Array:
    slopes, states = core.activations.slope_bounds, len(core.states)
    convert = functools.partial(jnp.asarray, dtype=core.feedback.F.dtype)
    if not slopes.magnitude.max() < jnp.inf:
        return convert(jnp.inf)
    matrix = core.feedback.comparison(convert(slopes.magnitude))
    factor = _spectral_radius(jnp.where(matrix == 0, 0, matrix))  # |w| is flat at its kink
    if not signed:
        return factor
    loop = loop_matrix(core.feedback, slopes, convert, jnp.concatenate)
    sharper = (
        _spectral_radius(loop) if len(loop) == states else search_weights(loop, states, jnp)[0]
    )
    return jnp.where(sharper < factor, sharper, factor)


def _spectral_radius(matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    """Gelfand's formula by repeated squaring, which unlike `eigvals` always has a gradient."""
    floor = jnp.finfo(matrix.dtype).tiny ** 0.25

    def square(power: Array, weight: Array) -> tuple[Array, Array]:
        # Balancing keeps the diagonal of a triangular matrix from underflowing.
        sizes = jax.lax.stop_gradient(abs(power))
        least = floor * sizes.max() + floor**2
        balance = ((sizes.sum(0) + least) / (sizes.sum(1) + least)) ** 0.5
        power = power * balance[:, None] / balance
        squares = jnp.square(power).sum()
        norm = jnp.sqrt(jnp.where(squares <= floor**3, 1, squares))
        power = jnp.where(squares <= floor**3, 0, power / norm)
        squared = power @ power
        # A zero that outlasts n steps has no path. Filling it can have an infinite derivative.
        squared = jnp.where((squared == 0) & (weight * len(matrix) <= 2), 0, squared)
        return squared, jnp.where(squares <= floor**3, -jnp.inf, weight * jnp.log(norm))

    weights = 0.5 ** jnp.arange(_SQUARINGS, dtype=matrix.dtype)
    radius = jnp.exp(jax.lax.scan(square, matrix, weights)[1].sum())
    mean = abs(jnp.trace(matrix)) / len(matrix)  # a floor, for a diagonal that underflows even so
    return jnp.where(radius < mean, mean, radius)
