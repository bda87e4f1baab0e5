"""`fixed_points`: its arguments, its starts, and the linearisation at what the search finds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ...batching.compiling.programs import bounded_jit
from ...batching.host import IfBatched, for_each_member
from ...core.checks import Numbers, as_array, as_key, float_dtype
from ...core.contexts import standard_modes
from ...models.base import AbstractNetwork, flatten_state
from ...models.traced import trace_network
from ..arguments import NetworkLike, as_network, state_size
from ..attractors.starts import Starts, as_starts, random_starts
from ..system import flat_step
from .found import FixedPoints
from .search import Group, search
from .solvers import ConstantInputMap, States, linearise

# By default there are as many starts as make this much work, in n³, within limits.
_WORK, _FEWEST_STARTS, _MOST_STARTS = 2**30, 16, 512
# One Jacobian of this size takes seconds to factorise, and each start needs ten or more.
_MAX_STATE, _MAX_STARTS = 4096, 2**17
_LONGEST_RUN = 64  # of a drawn start; the attractors of most networks are in sight by then
_WIDE_SHARE = 8  # one in so many drawn starts lies as far out as runs from far away stay
# Entries within this factor of the largest share its unit, so that the speed is the Euclidean one.
_ALIKE = 64
_ESCAPED = 8  # times the box of the wide starts; such a run would spoil the units
_UNIT_CIRCLE = 16  # epsilons by which a multiplier must exceed 1, to count as unstable


@standard_modes
def fixed_points(
    network: NetworkLike,
    u: Numbers,
    starts: PyTree | int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> FixedPoints | IfBatched:
    """Search for the states that a constant input leaves unchanged, and for slow points.

    A slow point is a local minimum of the speed `|step(s, u) - s|` at which that is not zero.

    Args:
        network: Any discrete network.
        u: The constant input, (r,). A number is one channel.
        starts: States with any leading axes, such as `network.states(inputs)` gives, or how many
            to draw. By default 512 are drawn, or fewer for a large network.
        key: A JAX random key, for drawn starts. The default is `jax.random.key(0)`.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        The distinct `FixedPoints`, with their linearisations. A batch of inputs or networks gives
        a `PerMember` of them, and each member is searched from all the starts.

    Example:
        ```python
        found = je.fixed_points(je.Elman.from_weights([[2.0]], [[1.0]]), [0.0])
        assert found.unstable.tolist() == [0, 0, 1] and abs(found.points[2]) < 1e-6
        ```
    """
    network = as_network(network)
    dtype = float_dtype(network, u)
    u = as_array("u", [u] if jnp.isscalar(u) else u, (network.in_size or "inputs",), dtype)
    size = state_size(network)
    if size > _MAX_STATE:
        raise ValueError(
            f"fixed_points needs dense Jacobians, here of {size:,} x {size:,}, and takes at most "
            f"{_MAX_STATE:,} states; periodic_orbit finds a stable one of any size"
        )
    given = _within_limits(as_starts(network, starts, dtype), size)
    key = jax.random.key(0) if key is None else as_key(key)

    def one(network: AbstractNetwork, u: np.ndarray) -> FixedPoints:
        if isinstance(given, int):
            typical, wide = map(np.asarray, _drawn_starts(given, network, u, key))
        else:
            typical, wide = given, given[:0]
        system = ConstantInputMap(network, u, _units(network, u, typical))
        fixed, slow = search(system, np.concatenate([typical, wide]) / system.units)
        return dataclasses.replace(_examine(system, fixed), slow=_examine(system, slow, True))

    traced = trace_network(network, u)
    return for_each_member("fixed_points", one, show=progress, network=(traced, None), u=(u, 1))


def _within_limits(given: Starts | None, size: int) -> Starts:
    if given is None:
        return min(max(_WORK // size**3, _FEWEST_STARTS), _MOST_STARTS)
    count = given if isinstance(given, int) else len(given)
    if count > _MAX_STARTS:
        raise ValueError(f"there are {count:,} starts, over the limit of {_MAX_STARTS:,}")
    return given


@bounded_jit(static=1)
def _drawn_starts(
    count: int, network: AbstractNetwork, u: Array, key: PRNGKeyArray
) -> tuple[Float[Array, "typical n"], Float[Array, "wide n"]]:
    """States of short runs from near rest, and a few from a box with room for all attractors."""
    wide_key, *keys = jax.random.split(key, 4)
    wide = random_starts(network, u[None], count // _WIDE_SHARE, wide_key)
    count, rest = count - len(wide), flatten_state(network.rest_state).astype(u.dtype)
    offsets = jax.random.uniform(keys[0], (count, len(rest)), u.dtype, -1, 1)
    offsets *= jnp.sqrt(jax.random.uniform(keys[1], (count, 1), u.dtype))
    # Half take no step, since a run leaves the unstable points. The others' lengths vary widely.
    lengths = _LONGEST_RUN ** jax.random.uniform(keys[2], (count, 1), u.dtype, -1, 1)

    def advance(k: Array, states: Array) -> Array:
        following = jax.vmap(lambda state: flat_step(network, state, u)[0])(states)
        return jnp.where(k + 1 <= lengths, following, states)

    ends = jax.lax.fori_loop(0, _LONGEST_RUN, advance, rest + offsets)
    bound = _ESCAPED * jnp.maximum(abs(wide).max(initial=1), abs(rest).max())
    return jnp.where((abs(ends) <= bound).all(1, keepdims=True), ends, rest + offsets), wide


def _units(network: AbstractNetwork, u: np.ndarray, starts: States) -> Float[np.ndarray, " n"]:
    """The size of each entry after a step, as a power of two so that scaling rounds nothing."""
    following = np.asarray(_step_all(network, starts, u)[0])
    sizes = np.quantile(np.where(np.isfinite(following), abs(following), 0), 0.9, axis=0)
    # If the step takes all starts to nearly zero, only they can say what is small.
    largest = max(sizes.max(), abs(starts).max() * np.finfo(starts.dtype).eps ** 0.5) or 1
    is_own = (_ALIKE * sizes < largest) & (sizes > np.finfo(starts.dtype).eps * largest)
    units = np.where(is_own, sizes, largest)
    return np.exp2(np.round(np.log2(units))).astype(starts.dtype)


_step = bounded_jit()(flat_step)
_step_all = bounded_jit()(jax.vmap(flat_step, (None, 0, None)))


def _examine(system: ConstantInputMap, groups: list[Group], slow: bool = False) -> FixedPoints:
    """Linearise at each point, and put the points in order."""
    network, u, units = system
    count, size, dtype = len(groups), len(units), units.dtype
    points = np.array([group.samples[0] for group in groups], dtype).reshape(count, size)
    dimensions = np.array([group.dimension for group in groups], int)
    speed, unstable = np.zeros(count, dtype), np.zeros(count, int)
    multipliers = np.zeros((count, size), np.result_type(dtype, np.complex64))
    eigenvectors = np.zeros((count, size, size), multipliers.dtype)
    for index, point in enumerate(points):
        residual, jacobian, _ = linearise(system, point)
        values, vectors = np.linalg.eig(np.nan_to_num(jacobian) + np.eye(size))
        order = np.argsort(-abs(values), kind="stable")
        vectors = units[:, None] * vectors[:, order]
        multipliers[index] = values[order]
        eigenvectors[index] = vectors / np.linalg.norm(vectors, axis=0)
        speed[index] = np.linalg.norm(units * residual)
        others = values[abs(values - 1).argsort()[max(dimensions[index], slow) :]]
        unstable[index] = np.sum(abs(others) > 1 + _UNIT_CIRCLE * np.finfo(dtype).eps)

    order = speed.argsort() if slow else np.lexsort([*points.T[::-1].round(2), unstable])
    points = units * points[order]
    # The first row only gives the outputs their structure, in case there is no point.
    outputs = jax.device_get([_step(network, point, u)[1] for point in (units, *points)])
    return FixedPoints(
        points=network.unflatten_state(points),
        unstable=unstable[order],
        multipliers=multipliers[order],
        eigenvectors=eigenvectors[order],
        outputs=jax.tree.map(lambda *rows: np.stack(rows)[1:], *outputs),
        speed=speed[order],
        dimensions=dimensions[order],
        samples=tuple(network.unflatten_state(units * groups[index].samples) for index in order),
    )
