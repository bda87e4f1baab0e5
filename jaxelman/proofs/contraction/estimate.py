"""The differentiable, batched estimate of `certify`'s contraction factor.

It runs the same two tests in JAX. The spectral radius comes from Gelfand's formula,
`ρ(M) = lim |M^k|^(1/k)`, by repeated squaring, since unlike `eigvals` that always has a gradient.
"""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...batching.batches import Batch
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.blas import with_one_blas_thread
from ...batching.hardware.shards import on_own_devices
from ...batching.host import rounding_of
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...core.checks import float_dtype
from ...core.contexts import is_transformed, standard_modes
from ...core.fields import replace
from ...models.activations import as_activations
from ...models.layered.network import LayeredNetwork
from ...models.offers import runs_user_code
from ..step_form import Core, Provable, graph_of, layers_behind_state, require_provable, step_form
from .weighted_norm import SEARCH_PRODUCTS, loop_around_slopes, search_weights

# Gelfand's formula errs by about log(condition) / k, which is below 1e-9 at k = 2 ** 40.
_SQUARINGS = 40
_MATRICES = 64  # the estimate holds about 16 at a time, of twice the state's size

# The centre and the radius of each neuron's range of slopes.
SlopeRanges = Float[Array | np.ndarray, "2 neurons"]


@standard_modes
def contraction(network: Provable, *, signed: bool = True) -> Float[Array, "*batch"]:
    """Estimate the factor per step by which any two runs with one input come together.

    It follows `certify(network).contraction` closely, but in JAX and without outward rounding, so
    it proves nothing. Below 1 the network forgets its past. Use it to screen or to train.

    Args:
        network: An Elman, OHF Elman or layered network, or a reservoir.
        signed: Try the weighted 2-norm as well as the comparison matrix, as `certify` does. False
            is quicker, and estimates `comparison_factor`: alpha + ρ(L |A|) for an Elman network.

    Returns:
        The factor of each network.

    Example:
        ```python
        net = je.Elman.from_weights([[0.5]], [[1.0]], alpha=0.25)
        assert np.isclose(je.contraction(net, signed=False), 0.75)
        ```
    """
    require_provable("contraction", network)
    network, slopes = _with_stand_ins(network) if runs_user_code(network) else (network, None)
    batch = Batch.of(network=(network, None), slopes=(slopes, 2))
    if batch.size > 1 and not is_transformed():
        return run(_ContractionJob(bool(signed)), batch)
    return with_one_blas_thread(batch, lambda: on_own_devices(_estimate, bool(signed), batch))


def _with_stand_ins(network: Provable) -> tuple[LayeredNetwork, SlopeRanges]:
    """The network with built-in activations in place of a user's, and the slopes of the user's.

    The slopes are read now and passed as data, so no program holds a stale or a changing value.
    """
    layered = Batch.of(network=(network, None)).map(graph_of)
    graph, ranges, stand_ins = layered.graph, [np.zeros((2, 0))], {}
    for name in layers_behind_state(graph):
        activations = graph.activations[name].for_proofs(float_dtype(network))
        if reason := activations.missing_facts("slope_range"):
            raise ValueError(f"contraction has no estimate, as {reason}")
        slopes = activations.slope_bounds
        with np.errstate(invalid="ignore"):
            ranges.append(np.stack([slopes.centre, slopes.radius]))
        stand_ins[name] = ["identity" if radius == 0 else "tanh" for radius in ranges[-1][1]]
    layers = tuple(
        (name, as_activations(name, stand_ins.get(name, "identity"), graph.sizes[name]))
        for name in graph.activations
    )
    plain = replace(layered, graph=dataclasses.replace(graph, layers=layers))
    return plain, np.hstack(ranges).astype(float_dtype(network))


@dataclasses.dataclass(frozen=True)
class _ContractionJob(AbstractJob):
    name: ClassVar[str] = "contraction"
    signed: bool

    def cost(self, batch: Batch) -> Cost:
        size = len(batch.unpack()["network"].rest_state)
        products = _SQUARINGS + (8 * SEARCH_PRODUCTS if self.signed else 0)  # of twice the size
        return Cost(
            bytes=8 * size**2, flops=2 * products * size**3, scratch=_MATRICES * 8 * size**2
        )

    def begin(self, batch: Batch) -> Work:
        return Work(_estimate(self.signed, batch))


@bounded_jit(static=1)
@standard_modes
def _estimate(signed: bool, batch: Batch) -> Array:
    def member(network: Provable, slopes: SlopeRanges | None) -> Array:
        form = step_form(network, jnp, float_dtype(network))
        if slopes is None:
            bounds = form.activations.slope_bounds
            slopes = jnp.asarray(np.stack([bounds.centre, bounds.radius]), form.bias.dtype)
        factors = [_core_factor(core, slopes[:, core.neurons], signed) for core in form.cores]
        leak = jnp.diagonal(form.feedback.F)[form.outside_cores].max(initial=0)
        # Rounding, of the weights and in the tests, must not bring a factor of 1 below 1.
        return functools.reduce(jnp.maximum, factors, leak) * (1 + 2 * rounding_of(network))

    return batch.map(member)


def _core_factor(core: Core, slopes: SlopeRanges, signed: bool) -> Array:
    bounded, states = jnp.isfinite(slopes).all(), len(core.states)
    centre, radius = jnp.where(bounded, slopes, 0)
    matrix = core.feedback.comparison(abs(centre) + radius)
    factor = _spectral_radius(jnp.where(matrix == 0, 0, matrix))  # |w| is flat at its kink
    if signed:
        varying = np.flatnonzero(core.activations.slope_bounds.radius > 0)
        loop = loop_around_slopes(core.feedback, centre, radius, varying, jnp.concatenate)
        sharper = search_weights(loop, states, jnp)[0] if len(varying) else _spectral_radius(loop)
        factor = jnp.where(sharper < factor, sharper, factor)
    return jnp.where(bounded, factor, jnp.inf)


def _spectral_radius(matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    """Square and normalise in turn. The norms, to the powers 1, 1/2, 1/4..., multiply to ρ."""
    floor = jnp.finfo(matrix.dtype).tiny ** 0.25  # its cube is still a normal number

    def square(power: Array, exponent: Array) -> tuple[Array, Array]:
        # Balancing keeps the diagonal of a triangular matrix from underflowing.
        sizes = jax.lax.stop_gradient(abs(power))
        least = floor * sizes.max() + floor**2
        balance = ((sizes.sum(0) + least) / (sizes.sum(1) + least)) ** 0.5
        power = power * balance[:, None] / balance
        squares = jnp.square(power).sum()
        vanished = squares <= floor**3
        norm = jnp.sqrt(jnp.where(vanished, 1, squares))
        power = jnp.where(vanished, 0, power / norm)
        squared = power @ power
        # A zero that outlasts n steps has no path. Filling it can have an infinite derivative.
        squared = jnp.where((squared == 0) & (exponent * len(matrix) <= 2), 0, squared)
        return squared, jnp.where(vanished, -jnp.inf, exponent * jnp.log(norm))

    # Huge entries are scaled down first, or their squares would overflow.
    size = jax.lax.stop_gradient(jnp.maximum(abs(matrix).max() * floor, 1))
    exponents = 0.5 ** jnp.arange(_SQUARINGS, dtype=matrix.dtype)
    radius = size * jnp.exp(jax.lax.scan(square, matrix / size, exponents)[1].sum())
    # A floor, for a diagonal that underflows even so.
    mean = abs(jnp.trace(matrix)) / len(matrix)
    return jnp.where(radius < mean, mean, radius)
