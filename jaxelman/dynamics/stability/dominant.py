"""The leading Floquet exponent of a large network, from products with its Jacobians alone.

Arnoldi's method with thick restarts (Morgan, 1996) finds the eigenvalue μ of the monodromy matrix M
that is largest in modulus, with its eigenvector v. A second run, on Mᵀ, finds the left eigenvector
w, and then `dμ = wᵀ dM v / (wᵀ v)`. Unlike `krylov.py`, which only needs a few digits for a tile of
small networks, this keeps the best half of its basis at each restart. We keep the images M V beside
the basis V, so the residual is a true one whatever a restart has rounded.

If many multipliers share the largest modulus, as in a ring of neurons, no eigenvector converges.
The exponent is then the mean growth of a tangent over a long run.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from ...batching.batches import Batch
from ...batching.linalg import matvec, orthonormalize
from ...batching.tiles import select
from ...core.contexts import standard_modes
from ...core.internals import any_across_vmap
from ...models.base import AbstractNetwork
from ..orbits.implicit import shielded
from ..system import flat_step
from ..tolerance import as_units, entry_scales
from .eigen import eigensystem
from .multipliers import generic_basis

Vector = Float[Array, " n"]
Rows = Float[Array, "size n"]

# A random network's multipliers crowd the edge of a disc. Over a longer period they lie further
# apart, so the basis shrinks with the root of the period, from the first size to the second.
_MOST_VECTORS, _FEWEST_VECTORS = 64, 8
_MOST_RESTARTS = 100  # several times what a random network of 2,000 units needs
_ACCURACY = 2 / 3  # of the residual, as a share of the digits
_SHORT_CHAIN = 4  # the false multipliers of a delay line this short are negligible
# The mean growth is taken over this many blocks, of about as many steps each.
_BLOCKS = 96


class _Tangents(NamedTuple):
    """One network's steps, linearised along its orbit. A tangent's entries are in `units`."""

    network: AbstractNetwork
    inputs: Float[Array, "period r"]
    states: Float[Array, "period n"]
    units: Vector
    kept: Vector  # 0 for the entries that are left out, and 1 for the others

    @classmethod
    def along(cls, network: AbstractNetwork, inputs: Array, states: Array) -> Self:
        def steps(states: Array) -> Array:
            return jax.vmap(lambda state, u: flat_step(network, state, u)[0])(states, inputs)

        def reached(derivative: Callable[[Array], Array], vector: Vector) -> Vector:
            return abs(derivative(jnp.broadcast_to(vector, states.shape))).max(0)

        _, push = jax.linearize(steps, states)
        pull = jax.linear_transpose(push, states)
        sizes = abs(states).max(0)[:, None]
        scales = entry_scales(lambda column: reached(push, column[:, 0])[:, None], sizes)

        def prune(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Drop the entries that no other feeds, or that feed none: see `structure.py`."""
            kept, _, rounds = carry
            probe = jnp.where(kept, _generic(states[0]), 0)
            fed, feeds = reached(push, probe), reached(lambda rows: pull(rows)[0], probe)
            still = kept & (fed != 0) & (feeds != 0)
            return still, (still != kept).any(), rounds + 1

        start = jnp.ones(len(sizes), bool), jnp.array(True), jnp.int32(0)
        kept, _, rounds = jax.lax.while_loop(lambda carry: carry[1], prune, start)
        # A zero weight may close a loop through a chain, and its derivative needs that chain.
        kept |= rounds <= _SHORT_CHAIN
        return cls(network, inputs, states, as_units(scales)[:, 0], kept.astype(states.dtype))

    def lap(self, vector: Vector, divisors: Array | None = None) -> tuple[Vector, Array]:
        """Carry a tangent once round. After each step divide it by its size, or by a divisor.

        Returns:
            The tangent, and what it was divided by. Those sizes have no derivative.
        """

        def visit(vector: Vector, at: tuple) -> tuple[Vector, Array]:
            state, u, divisor = at
            step = functools.partial(flat_step, self.network, u=u)
            pushed = jax.jvp(step, (state,), (vector * self.units,), has_aux=True)[1]
            pushed = pushed * (self.kept / self.units)
            if divisor is None:
                divisor = jax.lax.stop_gradient(abs(pushed).max())
            return pushed / jnp.where(divisor > 0, divisor, 1), divisor

        return jax.lax.scan(visit, vector, (self.states, self.inputs, divisors))

    def mean_growth(self) -> Float[Array, ""]:
        """The logarithm of a generic tangent's growth in one period."""
        laps = math.ceil(_BLOCKS / len(self.states))
        blocks = max(_BLOCKS**2 // (laps * len(self.states)), 8)

        @jax.checkpoint
        def block(vector: Vector, _: None) -> tuple[Vector, Array]:
            vector, sizes = jax.lax.scan(lambda vector, _: self.lap(vector), vector, length=laps)
            length = jnp.linalg.norm(vector)
            return vector / length, jnp.log(sizes).sum() + jnp.log(length)

        logs = jax.lax.scan(block, _generic(self.units), length=blocks)[1]
        # The mean fades in and out, so that an oscillation leaves almost no error.
        weights = np.hanning(blocks).astype(logs.dtype) ** 2
        return jnp.average(logs, weights=weights) / laps


class _Found(NamedTuple):
    """A member's exponent, and what its derivative needs."""

    exponent: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    right: Complex[Array, "*batch n"]
    left: Complex[Array, "*batch n"] | None
    divisors: Float[Array, "*batch period"]
    units: Float[Array, "*batch n"]
    kept: Float[Array, "*batch n"]


@jax.custom_jvp
def dominant_exponents(batch: Batch) -> Float[Array, "*batch"]:
    """The leading exponent of `network` along `states` under `inputs`, where it has `success`."""
    return batch.map(functools.partial(_search, False)).exponent


@dominant_exponents.defjvp
@standard_modes
def _(primals: tuple[Batch], tangents: tuple[Batch]) -> tuple[Array, Array]:
    found = jax.lax.stop_gradient(*primals).map(functools.partial(_search, True))

    def exponents(batch: Batch) -> Array:
        # One member at a time, or each would hold its own gradient of weights that they share.
        @jax.checkpoint
        def member(index: Array) -> Array:
            return select(batch.extend("found", found), index[None]).map(_first_order).reshape(())

        return jax.lax.map(member, jnp.arange(batch.size)).reshape(batch.shape)

    return found.exponent, jax.jvp(exponents, primals, tangents)[1]


def _search(
    with_left: bool, network: AbstractNetwork, inputs: Array, states: Array, success: Array
) -> _Found:
    tangents, period = _Tangents.along(network, inputs, states), len(states)
    start = jnp.where(success, _generic(states[0]), 0)
    # With fixed divisors a lap is linear: it is M, scaled so as not to overflow.
    start, divisors = tangents.lap(start)
    _, push = jax.linearize(lambda vector: tangents.lap(vector, divisors)[0], start)
    size = max(_MOST_VECTORS // math.isqrt(period) // 2 * 2, _FEWEST_VECTORS)
    value, right, converged = _arnoldi(push, start, size)
    log = jnp.log(abs(value)) + jnp.log(divisors).sum()
    log, left = _unless(converged, tangents.mean_growth, log), None
    if with_left:
        pull = jax.linear_transpose(push, start)
        start = jnp.where(converged, right.real + right.imag, 0)
        _, left, has_left = _arnoldi(lambda vector: pull(vector)[0], start, size, value)
        converged &= has_left
    return _Found(log / period, converged, right, left, divisors, tangents.units, tangents.kept)


def _first_order(
    network: AbstractNetwork, inputs: Array, states: Array, success: Array, found: _Found
) -> Float[Array, ""]:
    """A function that has the exponent's first derivatives."""
    assert found.left is not None
    counts = success & jnp.isfinite(found.exponent)
    network, inputs, states = shielded((network, inputs, states), counts)
    tangents = _Tangents(network, inputs, states, found.units, found.kept)
    parts = jnp.stack([found.right.real, found.right.imag])
    image = jax.lax.complex(*jax.vmap(tangents.lap, (0, None))(parts, found.divisors)[0])
    overlap = jnp.where(found.converged, (image * found.left).sum(), 1)
    log = _unless(found.converged, tangents.mean_growth, jnp.log(abs(overlap)))
    return shielded(log, counts) / len(states)


def _unless(known: Bool[Array, ""], compute: Callable[[], Array], value: Array) -> Array:
    """`value` where it is `known`. Under `vmap`, `compute` runs only if some member needs it."""
    return jax.lax.cond(
        any_across_vmap(~known), lambda: jnp.where(known, value, compute()), lambda: value
    )


def _generic(like: Vector) -> Vector:
    return generic_basis(len(like), 1, 1, like.dtype)[:, 0, 0]


class _Subspace(NamedTuple):
    """The first `filled` rows of an orthonormal basis and of its image, and the best Ritz pair."""

    basis: Rows
    images: Rows
    filled: Array
    following: Vector  # the basis goes on in this direction
    value: Complex[Array, ""]
    vector: Complex[Array, " n"]
    converged: Bool[Array, ""]
    restarts: Array


def _arnoldi(
    apply: Callable[[Vector], Vector], start: Vector, size: int, target: Array | None = None
) -> tuple[Complex[Array, ""], Complex[Array, " n"], Bool[Array, ""]]:
    """The eigenvalue nearest to `target`, or else the largest, its vector, and if it converged."""
    eps = float(jnp.finfo(start.dtype).eps)

    def extend(row: Array, carry: tuple[Rows, Rows, Vector]) -> tuple[Rows, Rows, Vector]:
        basis, images, vector = carry
        before = jnp.linalg.norm(vector)
        for _ in range(2):  # one pass of Gram-Schmidt cancels too much
            vector = vector - matvec(basis.T, matvec(basis, vector))
        # What is left may be mere rounding. Then the basis holds an invariant subspace already.
        length = jnp.linalg.norm(vector)
        vector = jnp.where(length > eps * before, vector / length, 0)
        image = apply(vector)
        return basis.at[row].set(vector), images.at[row].set(image), image

    def cycle(old: _Subspace) -> _Subspace:
        carry = old.basis, old.images, old.following
        basis, images, _ = jax.lax.fori_loop(old.filled, size, extend, carry)
        values, _, weights = eigensystem(matvec(basis, images.T), with_left=False)
        weights = weights / jnp.linalg.norm(weights, axis=0)
        best = abs(values).argmax() if target is None else abs(values - target).argmin()
        vector = weights[:, best] @ basis
        residual = weights[:, best] @ images - values[best] * vector
        allowed = eps**_ACCURACY * abs(values[best]) + 8 * eps * abs(images).max()
        is_real = jnp.linalg.norm(residual.real) > jnp.linalg.norm(residual.imag)
        mixing, filled = _leading_subspace(values, weights)
        return _Subspace(
            *(matvec(mixing, basis), matvec(mixing, images), filled),
            following=jnp.where(is_real, residual.real, residual.imag),
            value=values[best],
            vector=vector,
            converged=~(jnp.linalg.norm(residual) > allowed),
            restarts=old.restarts + 1,
        )

    def unfinished(space: _Subspace) -> Array:
        return ~space.converged & (space.restarts < _MOST_RESTARTS)

    rows, zero = jnp.zeros((size, len(start)), start.dtype), jnp.int32(0)
    empty = _Subspace(rows, rows, zero, start, start[0] + 0j, start + 0j, jnp.array(False), zero)
    end = jax.lax.while_loop(unfinished, cycle, empty)
    return end.value, end.vector, end.converged


def _leading_subspace(
    values: Complex[Array, " size"], vectors: Complex[Array, "size size"]
) -> tuple[Float[Array, "size size"], Array]:
    """Real orthonormal rows that span the larger half of the eigenvectors, and their count."""
    size, half = len(values), len(values) // 2
    order = jnp.lexsort((values.imag, -abs(values)))
    values, vectors = values[order], vectors[:, order[:half]]
    count = half - (values[half - 1].imag < 0).astype(jnp.int32)  # a pair must not be parted
    # Together, these sums for a complex pair span its plane.
    rows = orthonormalize((vectors.real + vectors.imag)[..., None])[0][..., 0].T
    rows = jnp.where(jnp.arange(half)[:, None] < count, rows, 0)
    return jnp.pad(rows, ((0, size - half), (0, 0))), count
