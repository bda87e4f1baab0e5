"""Which entries of the state lie on feedback loops, and in what units they are alike.

A delay line of k taps is a nilpotent block of the Jacobian. Any rotation of the basis spreads
rounding over it, and turns its zero eigenvalues into ones of size eps^(1/k), which can pass for the
leading ones. Links that lie on no loop change no eigenvalue, so they are taken out beforehand. This
and `balance` are the two steps of Parlett and Reinsch (1969), applied to all steps of a run at
once.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ...batching.linalg import diagonal, matmul
from ..system import Matrix, PeriodicSystem, State

Links = Bool[Array, "n n #lanes"]

# Each sweep halves the logarithm of the imbalance between two groups of entries.
_BALANCING_SWEEPS = 8
# A larger Jacobian would cost more than the exponent itself, so it is taken to be one loop.
MAX_ANALYSED = 512


def on_loops(links: Links) -> Links:
    """The pairs of entries that reach each other: the strongly connected components.

    An entry is paired with itself only if it lies on a loop.
    """
    reaches = reachable(links)
    return reaches & reaches.swapaxes(0, 1)


def reachable(links: Links) -> Links:
    """The pairs of entries that a path of links joins."""

    def extend(carry: tuple[Links, Array]) -> tuple[Links, Array]:
        paths = carry[0].astype(jnp.float32)
        longer = carry[0] | (matmul(paths, paths) > 0)
        return longer, jnp.any(longer != carry[0]) & ~longer.all()

    return jax.lax.while_loop(lambda carry: carry[1], extend, (links, ~links.all()))[0]


def balance(sizes: Matrix) -> State:
    """Units in which each entry's links in and out are about as strong, after Osborne (1960).

    Self-links count on both sides, so that a strong one-way link is brought down to their size.
    """

    def sweep(_: Array, units: State) -> State:
        scaled = sizes * units / units[:, None]
        ratio = scaled.sum(1) / scaled.sum(0)
        # All entries move at once, so each takes half of the step that would balance it alone.
        return units * jnp.where(jnp.isfinite(ratio) & (ratio > 0), jnp.sqrt(jnp.sqrt(ratio)), 1)

    return jax.lax.fori_loop(0, _BALANCING_SWEEPS, sweep, jnp.ones_like(sizes[0]))


def survey(
    system: PeriodicSystem, state: State, most_steps: Int[Array, ""] | int, least_steps: int = 1
) -> tuple[Matrix, State]:
    """Look at the Jacobians of a run, until each entry that anything feeds is seen on a loop.

    Returns:
        The largest size of each link, and 1 for the entries that a tangent must keep, or else 0.
    """

    def off_loops(sizes: Matrix) -> Bool[Array, "n lanes"]:
        # An entry that nothing feeds does no harm, and may be a unit that is only off for now.
        suspects = (sizes > 0).any(1) & (diagonal(sizes) == 0)
        return jax.lax.cond(
            suspects.any(), lambda: suspects & ~diagonal(on_loops(sizes > 0)), lambda: suspects
        )

    def look(k: Array, carry: tuple[State, Matrix]) -> tuple[State, Matrix]:
        state, sizes = carry
        state, jacobian = system.push(state, eye, system.input_at(k % system.period))
        return state, jnp.fmax(sizes, abs(jacobian))

    def look_further(carry: tuple) -> tuple:
        steps, state, sizes, _ = carry
        until = jnp.minimum(jnp.maximum(4 * steps, least_steps), most_steps).astype(steps.dtype)
        state, sizes = jax.lax.fori_loop(steps, until, look, (state, sizes))
        return until, state, sizes, off_loops(sizes)

    def unfinished(carry: tuple) -> Array:
        steps, *_, off = carry
        return (steps < most_steps) & off.any()

    n, lanes = state.shape
    eye = jnp.broadcast_to(jnp.eye(n, dtype=state.dtype)[..., None], (n, n, lanes))
    start = jnp.int32(0), state, jnp.zeros_like(eye), jnp.ones((n, lanes), bool)
    _, _, sizes, off = jax.lax.while_loop(unfinished, look_further, start)
    return sizes, (~off).astype(state.dtype)
