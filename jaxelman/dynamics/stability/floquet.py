"""`floquet` and `leading_exponent`: the stability of periodic orbits, and its derivatives.

The multipliers are the eigenvalues of the monodromy matrix `M = J[N-1] ... J[0]`. All of them come
from `multipliers.py`. The larger ones are also resolved by the plain product, which is cheaper and
can be differentiated, by first-order perturbation theory: `dμ = wᴴ dM v / (wᴴ v)`.
"""

import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Complex, Float, PyTree

from ...batching.batches import Batch, take_members
from ...batching.compiling.programs import bounded_jit
from ...batching.hardware.blas import with_one_blas_thread
from ...batching.hardware.shards import on_own_devices
from ...batching.jobs import run
from ...core.checks import float_dtype, is_concrete
from ...core.contexts import standard_modes
from ...core.results import fill_failures
from ...models.base import AbstractNetwork
from ...models.traced import trace_network
from ..arguments import NetworkLike, as_network, require_dense_jacobian, state_size
from ..orbits.implicit import shielded
from ..orbits.orbit import Orbit
from ..system import flat_step
from .dominant import dominant_exponents
from .eigen import eigensystem, eigenvalues
from .multipliers import MultiplierJob, is_stable
from .structure import MAX_ANALYSED, on_loops

# With fewer steps or states than this, no product of sensible weights underflows.
_LEAST_UNDERFLOW = 8


class Spectrum(eqx.Module):
    """How disturbances of an orbit grow or decay. Index it to pick members of a batch.

    Attributes:
        multipliers: The factors per period, largest first. They may overflow at long periods.
        exponents: The logarithms of their moduli, per step. These never overflow.
        stable: Whether every multiplier lies inside the unit circle.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        spectrum = je.floquet(neuron, [[1.0]], je.periodic_orbit(neuron, [[1.0]]))
        assert spectrum.stable and np.allclose(spectrum.exponents, np.log(0.5))
        ```
    """

    multipliers: Complex[Array, "*batch n"]
    exponents: Float[Array, "*batch n"]
    stable: Bool[Array, "*batch"]

    def __getitem__(self, index: object) -> "Spectrum":
        return take_members(self, self.stable.shape, index)

    def __repr__(self) -> str:
        if not (isinstance(self.stable, jax.Array) and is_concrete(self)):
            return eqx.tree_pformat(self)
        if self.stable.ndim:
            return f"Spectrum({int(self.stable.sum())} of {self.stable.size} stable)"
        multipliers = np.array2string(np.real_if_close(self.multipliers), precision=6, threshold=8)
        return (
            f"Spectrum({'stable' if self.stable else 'not stable'}, leading exponent "
            f"{self.exponents[0]:.6g}, multipliers {multipliers})"
        )


@standard_modes
def floquet(
    network: NetworkLike,
    inputs: ArrayLike | list,
    orbit: Orbit | Sequence[Orbit],
    *,
    fill: ArrayLike = np.nan,
) -> Spectrum:
    """The Floquet multipliers and exponents of an orbit, small ones as well as large.

    First derivatives reach the network and the inputs, directly and through the orbit. Those of a
    multiplier over 1e8 times smaller than the largest (3e3 in float32) are NaN.

    Args:
        network: The network that has the orbit.
        inputs: One period of the input. A subharmonic orbit spans several.
        orbit: From `periodic_orbit`, or the list from `find_orbits`, which is taken as a batch.
        fill: What the members whose orbit failed hold. Use 0.0 in a loss.

    Returns:
        A `Spectrum`, whose arrays start with the batch axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        orbit = je.periodic_orbit(neuron, [[1.0]])
        assert np.allclose(je.floquet(neuron, [[1.0]], orbit).multipliers, 0.5)
        ```
    """
    require_dense_jacobian("floquet", as_network(network), "leading_exponent needs none")
    if isinstance(orbit, Sequence):
        empty = jnp.zeros((0, state_size(as_network(network))))
        none = Spectrum(empty + 0j, empty, empty[:, 0] > 0)
        return _for_list(functools.partial(floquet, network, inputs, fill=fill), orbit, none)
    logs = on_own_devices(_log_multipliers, _along(network, inputs, orbit))
    return _spectrum(logs, orbit.success, fill, orbit.period)


@standard_modes
def leading_exponent(
    network: NetworkLike,
    inputs: ArrayLike | list,
    orbit: Orbit | Sequence[Orbit],
    *,
    fill: ArrayLike = np.nan,
) -> Float[Array, "*batch"]:
    """`floquet(...).exponents[..., 0]` at a fraction of the cost, for use in a loss.

    Above 512 states it forms no Jacobian, and its gradient none either.

    Args:
        network: The network that has the orbit.
        inputs: One period of the input.
        orbit: From `periodic_orbit`, or the list from `find_orbits`, which is taken as a batch.
        fill: What the members whose orbit failed hold. Use 0.0 in a loss.

    Returns:
        The largest Floquet exponent of each member, per step. It is negative on a stable orbit.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        orbit = je.periodic_orbit(neuron, [[1.0]])
        assert np.isclose(je.leading_exponent(neuron, [[1.0]], orbit), np.log(0.5))
        ```
    """
    if isinstance(orbit, Sequence):
        call = functools.partial(leading_exponent, network, inputs, fill=fill)
        return _for_list(call, orbit, jnp.zeros(0))
    batch = _along(network, inputs, orbit)
    exponents = with_one_blas_thread(batch, lambda: on_own_devices(_leading_exponent, batch))
    return jnp.where(orbit.success, exponents, fill)


def _for_list(call: Callable[[Orbit], PyTree], orbits: Sequence[Orbit], none: PyTree) -> PyTree:
    """Stack the results for orbits whose periods may differ. An empty list gives `none`."""
    if not all(isinstance(orbit, Orbit) for orbit in orbits):
        raise TypeError(f"orbit is a {type(orbits).__name__} of other things than Orbits")
    results = [call(orbit) for orbit in orbits]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results) if results else none


def _along(network: NetworkLike, inputs: ArrayLike | list, orbit: Orbit) -> Batch:
    """The network, and its inputs and flat states over the orbit's whole period."""
    if not isinstance(orbit, Orbit):
        raise TypeError(f"orbit is a {type(orbit).__name__}, but an Orbit was expected")
    network = as_network(network)
    dtype = float_dtype(network, inputs, orbit.states)
    inputs = network.as_inputs(inputs, dtype)
    repeats, left_over = divmod(orbit.period, inputs.shape[-2])
    if left_over:
        raise ValueError(
            f"inputs has {inputs.shape[-2]} rows, but the orbit's period is {orbit.period}"
        )
    states = fill_failures(orbit.states, orbit.success, 0)
    return Batch.of(
        network=(trace_network(network, inputs), None),
        inputs=(jnp.tile(inputs, (repeats, 1)) if repeats > 1 else inputs, 2),
        states=(network.as_state("orbit.states", states, dtype, (orbit.period,)), 2),
        success=(orbit.success, 0),
    )


@functools.partial(jax.jit, static_argnums=3)
def _spectrum(logs: Array, success: Array, fill: ArrayLike, period: int) -> Spectrum:
    success = jnp.broadcast_to(success, logs.shape[:-1])
    logs = fill_failures(logs, success, 0)
    # Rounding must not give a real multiplier an imaginary part, nor an overflow make it NaN.
    sine = jnp.where(abs(logs.imag) == jnp.pi, 0, jnp.sin(logs.imag))
    modulus = _exp(logs.real)
    multipliers = jax.lax.complex(
        modulus * jnp.cos(logs.imag), jnp.where(sine == 0, 0, modulus) * sine
    )
    stable = success & is_stable(logs, period)
    multipliers, exponents = fill_failures((multipliers, logs.real / period), success, fill)
    return Spectrum(multipliers, exponents, stable)


def _exp(logs: Array) -> Array:
    """`exp`, whose overflow does not spoil the gradients of other entries."""
    overflows = logs > np.log(jnp.finfo(logs.dtype).max) - 1e-3
    return jnp.where(overflows, jnp.inf, jnp.exp(jnp.where(overflows, 0, logs)))


@jax.custom_jvp
def _log_multipliers(batch: Batch) -> Complex[Array, "*batch n"]:
    period, size = batch.unpack()["states"].shape[-2:]
    return run(MultiplierJob(size, period), batch)


@_log_multipliers.defjvp
@standard_modes
def _log_multipliers_jvp(primals: tuple[Batch], tangents: tuple[Batch]) -> tuple[Array, Array]:
    logs = _log_multipliers(*primals)
    return logs, _log_multiplier_tangents(primals, tangents, logs)


@bounded_jit()
def _log_multiplier_tangents(primals: tuple[Batch], tangents: tuple[Batch], logs: Array) -> Array:
    """The plain product resolves the larger multipliers, so take their derivatives from it."""
    plain, change = jax.jvp(lambda batch: batch.map(_plain_logs), primals, tangents)
    apart = abs(jnp.exp(logs[..., None] - plain[..., None, :]) - 1)
    apart = jnp.where(jnp.isnan(apart), jnp.inf, apart)
    change = jnp.take_along_axis(change, apart.argmin(-1), -1)
    resolved = apart.min(-1) < 0.01  # the plain product has this multiplier, to 1%

    def flag(_: object, change: Array) -> Array:
        return jnp.where(resolved | (change == 0), change, jnp.nan * (1 + 1j))

    # As a linear solve, the NaN reaches a gradient only if the loss uses that multiplier.
    unknown = jnp.where(resolved, change, change.sum(-1, keepdims=True))
    return jax.lax.custom_linear_solve(lambda change: change, unknown, flag, flag)


@bounded_jit()
def _leading_exponent(batch: Batch) -> Array:
    """It has no meaning where the orbit has failed."""

    def member(loops_only: bool, inputs: Array, success: Array, **rest: PyTree) -> Array:
        logs = _plain_logs(inputs=inputs, success=success, loops_only=loops_only, **rest).real
        return jnp.where(success, logs[logs.argmax()] / len(inputs), 0)

    period, size = batch.unpack()["states"].shape[-2:]
    if size > MAX_ANALYSED:
        return dominant_exponents(batch)
    exponents = batch.map(functools.partial(member, False))
    if min(period, size) < _LEAST_UNDERFLOW:
        return exponents
    # A long delay line keeps entries of 1 in the product, beside which a loop's may underflow.
    tiny = np.log(jnp.finfo(exponents.dtype).tiny) / 2
    suspect = jax.lax.stop_gradient(exponents) * period < tiny

    def on_loops_alone() -> Array:
        return jnp.where(suspect, batch.map(functools.partial(member, True)), exponents)

    return jax.lax.cond(suspect.any(), on_loops_alone, lambda: exponents)


def _plain_logs(
    network: AbstractNetwork, inputs: Array, states: Array, success: Array, loops_only: bool = False
) -> Complex[Array, " n"]:
    """One member's log multipliers, from the rescaled product of its Jacobians."""
    network, inputs, states = shielded((network, inputs, states), success)

    eye = jnp.eye(states.shape[-1], dtype=states.dtype)

    def push(rows: Array, state: Array, u: Array) -> Array:
        _, derivative = jax.linearize(lambda state: flat_step(network, state, u)[0], state)
        return jax.vmap(derivative)(rows)

    def add_links(links: Array, at: tuple[Array, Array]) -> tuple[Array, None]:
        return links | (push(eye, *at) != 0), None

    kept = 1
    if loops_only:
        links = jax.lax.scan(add_links, eye < 0, (states, inputs))[0]
        kept = jnp.diagonal(on_loops(links[..., None])[..., 0])

    def multiply(product: Array, at: tuple[Array, Array]) -> tuple[Array, Array]:
        product = kept * push(product, *at)
        size = jax.lax.stop_gradient(abs(product).max())
        return product / jnp.where(size > 0, size, 1), jnp.log(size)

    product, scales = jax.lax.scan(jax.checkpoint(multiply), kept * eye, (states, inputs))
    return _log_eigenvalues(jnp.where(success, product, eye)) + scales.sum()


def _resolved_logs(values: Array) -> Array:
    modulus = abs(values)
    resolved = modulus >= jnp.sqrt(jnp.finfo(modulus.dtype).eps) * modulus.max()
    return jax.lax.complex(jnp.where(resolved, jnp.log(modulus), -jnp.inf), jnp.angle(values))


@jax.custom_jvp
def _log_eigenvalues(matrix: Float[Array, "n n"]) -> Complex[Array, " n"]:
    """The logarithms of the eigenvalues, or -inf for those that rounding may have spoilt."""
    loops = on_loops(matrix[..., None] != 0)[..., 0]
    return _resolved_logs(eigenvalues(jnp.where(loops, matrix, 0)))


@_log_eigenvalues.defjvp
@standard_modes
def _log_eigenvalues_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule inverts the eigenvectors, so one defective eigenvalue would spoil them all.
    values, left, right = eigensystem(*primals)
    logs = _resolved_logs(values)
    weights = 1 / (values * (left.conj() * right).sum(0))
    weights = jnp.where(jnp.isfinite(logs.real) & jnp.isfinite(weights), weights, 0)
    moved = jnp.matmul(tangents[0].astype(right.dtype), right, precision="highest")
    return logs, weights * (left.conj() * moved).sum(0)
