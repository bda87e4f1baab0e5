"""The eigenvalues of a long product of Jacobians, as logarithms.

Multiplying the factors would overflow the large eigenvalues and round the small ones away.
Orthogonal iteration instead splits the product into blocks of like size, each with its own scale.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, PyTree

from ..core.batches import Batch
from ..core.linalg import each_matrix, matmul, orthonormalize
from ..core.threads import AbstractJob
from ..core.tiles import own_bytes, update_in_tiles
from ..networks.base import AbstractNetwork
from .system import Cycle, Matrix, State, System, tile_lanes

_MAX_PASSES = 200


class _Product(NamedTuple):
    """The monodromy matrix in the orthonormal `basis` is `exp(logs)[:, None] * rows @ turn`."""

    basis: Matrix
    logs: State
    rows: Matrix  # upper triangular, with a largest entry of 1 in each row
    turn: Matrix


@dataclasses.dataclass(frozen=True)
class MultiplierJob(AbstractJob):
    """The complex logarithms of the multipliers of `network` along `states`, largest first."""

    size: int
    period: int

    def member_bytes(self, batch: Batch) -> int:
        # A QR step costs far more than its data, so count it as larger to use the threads sooner.
        return self.size * own_bytes(batch)

    def begin(self, batch: Batch) -> tuple[Complex[Array, "*batch n"], None, None]:
        def work(
            logs: Array, network: AbstractNetwork, inputs: Array, states: Cycle, **_: Array
        ) -> tuple:
            product = _converged_product(System.of(network, inputs), states, lanes)
            return _log_eigenvalues(product), False

        dtype = jnp.result_type(batch.unpack()["states"], jnp.complex64)
        lanes = tile_lanes(batch, self.size, 1, matrices=1)
        logs = jnp.zeros((*batch.shape, self.size), dtype)
        return update_in_tiles(work, batch, logs, lanes), None, None


def generic_basis(size: int, count: int, lanes: int, dtype: np.dtype) -> Matrix:
    """Fixed orthonormal columns that no structure of a network is likely to share."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0]
    return jnp.broadcast_to(jnp.asarray(basis, dtype)[..., None], (size, count, lanes))


def _converged_product(system: System, states: Cycle, lanes: int) -> _Product:
    _, n, _ = states.shape
    eye = jnp.broadcast_to(jnp.eye(n, dtype=states.dtype)[..., None], (n, n, lanes))

    def absorb(product: _Product, at: PyTree) -> tuple[_Product, None]:
        state, u = at
        pushed = system.push(jnp.broadcast_to(state, (n, lanes)), product.basis, u)[1]
        basis, factor = orthonormalize(pushed)
        weights = jnp.log(abs(factor)) + product.logs
        top = weights.max(1)
        scaled = jnp.sign(factor) * jnp.exp(weights - _finite_or_zero(top)[:, None])
        rows = matmul(scaled, product.rows)
        size = abs(rows).max(1)
        rows = rows / jnp.where(size > 0, size, 1)[:, None]
        return _Product(basis, top + jnp.log(size), rows, product.turn), None

    def one_pass(carry: tuple[int, _Product]) -> tuple[int, _Product]:
        count, before = carry
        start = _Product(before.basis, jnp.zeros_like(before.logs), eye, eye)
        after = jax.lax.scan(absorb, start, (states, system.inputs))[0]
        return count + 1, after._replace(turn=matmul(before.basis.swapaxes(0, 1), after.basis))

    def unfinished(carry: tuple[int, _Product]) -> Array:
        count, product = carry
        spread = _block_scales(product) - product.logs
        # The QR algorithm keeps the relative accuracy of rows that are graded over such a range.
        limit = -np.log(jnp.finfo(states.dtype).eps) / 2
        return (count == 0) | (count < _MAX_PASSES) & jnp.any(_finite_or_zero(spread) > limit)

    start = _Product(generic_basis(n, n, lanes, states.dtype), 0 * eye[0], eye, eye)
    return jax.lax.while_loop(unfinished, one_pass, (0, start))[1]


def _finite_or_zero(array: Array) -> Array:
    return jnp.where(jnp.isfinite(array), array, 0)


def _same_block(turn: Matrix) -> Bool[Array, "n n lanes"]:
    """A block ends where the basis vectors before it span the same space a period later."""
    coupled = abs(turn) > jnp.finfo(turn.dtype).eps ** 0.8
    index = jnp.arange(len(turn))
    lowest = jax.lax.cummax(jnp.where(coupled, index[:, None, None], 0).max(0), 0)
    ends = lowest <= index[:, None]
    block = jnp.cumsum(ends, 0) - ends
    return block[:, None] == block


def _block_scales(product: _Product) -> Float[Array, "n lanes"]:
    """For each row, the logarithm of the largest row in its block."""
    return jnp.where(_same_block(product.turn), product.logs, -jnp.inf).max(1)


def _log_eigenvalues(product: _Product) -> Complex[Array, "n lanes"]:
    scales = _finite_or_zero(_block_scales(product))
    graded = jnp.exp(product.logs - scales)[:, None] * matmul(product.rows, product.turn)
    blocks = jnp.where(_same_block(product.turn), graded, 0)
    values, vectors = each_matrix(jnp.linalg.eig, _finite_or_zero(blocks))
    # An eigenvector is zero outside its own block, which tells whose scale the eigenvalue takes.
    own_scale = jnp.take_along_axis(scales, abs(vectors).argmax(0), 0)
    logs = jax.lax.complex(jnp.log(abs(values)) + own_scale, jnp.angle(values))
    order = jnp.lexsort((-logs.imag, -logs.real), axis=0)
    valid = jnp.isfinite(product.rows).all((0, 1))
    return jnp.where(valid, jnp.take_along_axis(logs, order, 0), jnp.nan)
