"""Floquet multipliers: the eigenvalues of a long product of Jacobians, as logarithms.

Multiplying the factors would overflow the large eigenvalues and round the small ones away. Periodic
orthogonal iteration, `J[k] Q[k] = Q[k + 1] R[k]` around the orbit, instead splits the product into
blocks of like size, each with its own scale. It is the unshifted form of the periodic Schur
decomposition (Bojanczyk, Golub and Van Dooren, 1992). Shifts would not vectorise over a tile, so we
stop once the blocks have parted, and leave each block to an eigenvalue routine.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work
from ...batching.linalg import diagonal, identity, matmul, orthonormalize
from ...batching.plan import cost_of_steps, plan_tiles
from ...batching.tiles import update_in_tiles
from ...models.base import AbstractNetwork
from ..system import Cycle, Matrix, PeriodicSystem, State
from .eigen import eigensystems
from .structure import Links, balance, on_loops

_MAX_PASSES = 200  # blocks part within a few passes, so this only ends one that is stuck on noise
_CROWDED = 48  # from this many states on, neighbouring multipliers part slowly
_ACCURACY = 2 / 3  # as a share of the digits
_GAP_MARGIN = 3  # by this much the logarithms of a pair of equal multipliers can seem to differ
# The passes cost about this many plain steps, for each state and step of the orbit.
_PASSES_COST = 16


class _Factors(NamedTuple):
    """The Jacobians along an orbit, balanced, and without the links that lie on no loop."""

    system: PeriodicSystem
    states: Cycle
    units: State
    loops: Links
    rank: Int[Array, " lanes"]  # at most this many multipliers are not zero

    @classmethod
    def along(cls, system: PeriodicSystem, states: Cycle) -> Self:
        def visit(sizes: Matrix, at: tuple) -> tuple[Matrix, tuple[Array, Array]]:
            jacobian = abs(system.jacobian(*at))
            return jnp.maximum(sizes, jacobian), (jacobian.sum(0) != 0, jacobian.sum(1) != 0)

        zeros = 0 * identity(states.shape[1], states)
        sizes, used = jax.lax.scan(visit, zeros, (states, system.inputs))
        loops = on_loops(sizes != 0)
        rank = (jnp.concatenate(used) & diagonal(loops)).sum(1).min(0)
        return cls(system, states, balance(jnp.where(loops, sizes, 0)), loops, rank)

    def times(self, basis: Matrix, state: State, u: PyTree) -> Matrix:
        def as_it_is(tangents: Matrix) -> Matrix:
            return self.system.push(state, tangents, u)[1]

        def masked(tangents: Matrix) -> Matrix:
            return matmul(jnp.where(self.loops, self.system.jacobian(state, u), 0), tangents)

        units = self.units[:, None]
        return jax.lax.cond(self.loops.all(), as_it_is, masked, basis * units) / units


class _Product(NamedTuple):
    """The monodromy matrix in the orthonormal `basis` is `exp(logs)[:, None] * rows @ turn`."""

    basis: Matrix
    logs: State
    rows: Matrix  # upper triangular, with a largest entry of 1 in each row
    turn: Matrix

    @property
    def log_diagonal(self) -> State:
        return self.logs + jnp.log(abs(diagonal(self.rows)))


@dataclasses.dataclass(frozen=True)
class MultiplierJob(AbstractJob):
    """The complex logarithms of the multipliers of `network` along `states`, largest first."""

    name: ClassVar[str] = "floquet"

    size: int
    period: int

    def cost(self, batch: Batch) -> Cost:
        return cost_of_steps(batch, self.size, 2, _PASSES_COST * self.size * (self.period + 1))

    def begin(self, batch: Batch) -> Work:
        def work(
            logs: Array, network: AbstractNetwork, inputs: Array, states: Cycle, **_: Array
        ) -> tuple[Array, bool]:
            states = jnp.broadcast_to(states, (self.period, *logs.shape))
            factors = _Factors.along(PeriodicSystem.of(network, inputs), states)
            # Rounding leaves noise where the rank says that the multipliers are zero.
            is_zero = jnp.arange(self.size)[:, None] >= factors.rank
            return jnp.where(is_zero, -jnp.inf, _log_multipliers(factors)), False

        dtype = jnp.result_type(batch.unpack()["states"], jnp.complex64)
        lanes = plan_tiles(batch, self.size, 1, matrices=1).lanes
        logs = jnp.zeros((*batch.shape, self.size), dtype)
        return Work(update_in_tiles(work, batch, logs, lanes))


def is_stable(logs: Complex[Array | np.ndarray, "*batch n"], period: int) -> Bool[Array, "*batch"]:
    """Whether the first of these log multipliers is negative by more than its rounding."""
    roundings = 8 * (period + logs.shape[-1] ** 0.5)  # those of n entries add up as a random walk
    return jnp.real(logs[..., 0]) < -roundings * jnp.finfo(logs.dtype).eps


def generic_basis(size: int, count: int, lanes: int, dtype: np.dtype) -> Matrix:
    """Fixed orthonormal columns that no structure of a network is likely to share."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0]
    return jnp.broadcast_to(jnp.asarray(basis, dtype)[..., None], (size, count, lanes))


def _log_multipliers(factors: _Factors) -> Complex[Array, "n lanes"]:
    (_, n, lanes), dtype = factors.states.shape, factors.states.dtype
    first = _one_pass(factors, generic_basis(n, n, lanes, dtype))

    def in_blocks() -> Array:
        product = _converged(factors, first)
        return _log_eigenvalues(product, _cuts(product)[0])

    if n < _CROWDED:
        return in_blocks()
    # Many multipliers lie close together, and part slowly. The whole graded matrix often keeps
    # the small ones anyway, which its determinant shows.
    whole = _log_eigenvalues(first, jnp.zeros((n - 1, lanes), bool))
    miss = abs((whole.real - first.log_diagonal).sum(0))
    kept = jnp.all(miss <= n * jnp.finfo(dtype).eps ** _ACCURACY)
    return jax.lax.cond(kept, lambda: whole, in_blocks)


def _one_pass(factors: _Factors, basis: Matrix) -> _Product:
    """Carry a basis once around the orbit."""

    def absorb(product: _Product, at: PyTree) -> tuple[_Product, None]:
        basis, factor = orthonormalize(factors.times(product.basis, *at))
        weights = jnp.log(abs(factor)) + product.logs
        top = weights.max(1)
        scaled = jnp.sign(factor) * jnp.exp(weights - _finite_or_zero(top)[:, None])
        rows = matmul(scaled, product.rows)
        size = abs(rows).max(1)
        rows = rows / jnp.where(size > 0, size, 1)[:, None]
        return _Product(basis, top + jnp.log(size), rows, product.turn), None

    eye = identity(len(basis), basis)
    start = _Product(basis, 0 * eye[0], eye, eye)
    after = jax.lax.scan(absorb, start, (factors.states, factors.system.inputs))[0]
    return after._replace(turn=matmul(basis.swapaxes(0, 1), after.basis))


def _converged(factors: _Factors, first: _Product) -> _Product:
    """Go round again until the blocks have parted."""
    eps = float(jnp.finfo(factors.states.dtype).eps)

    def unfinished(carry: tuple[Array, _Product]) -> Array:
        count, product = carry
        cuts, coupling = _cuts(product)
        # Each pass weakens a coupling by its gap. Once that has run its course, only noise is left.
        gaps = abs(jnp.diff(product.log_diagonal, axis=0)) - _GAP_MARGIN
        fading = ~((count - 1) * gaps >= -math.log(eps))
        return (count < _MAX_PASSES) & jnp.any(cuts & (coupling > eps**_ACCURACY) & fading)

    def again(carry: tuple[Array, _Product]) -> tuple[Array, _Product]:
        return carry[0] + 1, _one_pass(factors, carry[1].basis)

    return jax.lax.while_loop(unfinished, again, (jnp.int32(1), first))[1]


def _finite_or_zero(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _cuts(product: _Product) -> tuple[Bool[Array, "places lanes"], Float[Array, "places lanes"]]:
    """Between which neighbouring rows a block ends, and how strongly those are still coupled.

    The coupling is zero if the basis vectors before a place span the same space a period later.
    A run of rows whose scales lie too far apart is cut where it is weakest.
    """
    logs, index = product.logs, jnp.arange(len(product.logs))
    # The coupling at a place is the largest entry of `turn` below and to the left of it.
    corners = jax.lax.cummax(jax.lax.cummax(abs(product.turn), 0, reverse=True), 1)
    coupling = diagonal(corners[1:, :-1])
    # A place's run reaches from the nearest weaker place before it to the nearest one after it.
    weaker, place = coupling < coupling[:, None], index[:-1, None]
    first = jnp.where(weaker & (place < place[:, None]), place + 1, 0).max(1, initial=0)
    last = jnp.where(weaker & (place > place[:, None]), place, index[-1]).min(1, initial=len(logs))
    run = (first[:, None] <= index[:, None]) & (index[:, None] <= last[:, None])
    run &= jnp.isfinite(logs)
    spread = jnp.where(run, logs, -jnp.inf).max(1) - jnp.where(run, logs, jnp.inf).min(1)
    return spread > -math.log(jnp.finfo(logs.dtype).eps) / 2, coupling


def _log_eigenvalues(
    product: _Product, cuts: Bool[Array, "places lanes"]
) -> Complex[Array, "n lanes"]:
    block = jnp.cumsum(jnp.pad(cuts, ((1, 0), (0, 0))), 0)
    together = block[:, None] == block
    scales = _finite_or_zero(jnp.where(together, product.logs, -jnp.inf).max(1))
    graded = jnp.exp(product.logs - scales)[:, None] * matmul(product.rows, product.turn)
    blocks = _finite_or_zero(jnp.where(together, graded, 0))
    # LAPACK's balancing spoils small eigenvalues if the rows are graded, so grade the columns.
    values, _, vectors = eigensystems(blocks.swapaxes(0, 1))
    # An eigenvector is zero outside its own block, which tells whose scale the eigenvalue takes.
    own_scale = jnp.take_along_axis(scales, abs(vectors).argmax(0), 0)
    logs = jax.lax.complex(jnp.log(abs(values)) + own_scale, jnp.angle(values))
    order = jnp.lexsort((-logs.imag, -logs.real), axis=0)
    valid = jnp.isfinite(product.rows).all((0, 1))
    return jnp.where(valid, jnp.take_along_axis(logs, order, 0), jnp.nan)
