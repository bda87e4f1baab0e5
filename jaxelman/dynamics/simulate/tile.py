"""Run one tile through `diffrax.diffeqsolve`."""

import functools
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ...core.results import Reason
from ...models.delayed import AbstractDelayedNetwork
from .control import FEW_DELAYS, Controller, Settings, breakpoints, shortest_step, strictness
from .equations import Links, System, fire
from .failures import Progress
from .functions import Function
from .past import Past, Ring
from .solver import Collocation

_CHECKPOINTS = 12, 48  # at least, at most
_CHECKPOINT_BYTES = 2**24


class Mode(NamedTuple):
    """The static choices of a solve.

    Attributes:
        capacity: How many steps the ring holds, or None to find out.
        least_capacity: That of the run that is being continued.
        resumable: Whether to return the ring.
        shared_delay: Whether all links have one delay.
        moving: Under differentiation, which of the batch's arrays have a tangent.
        reversible: Whether the loops must allow reverse mode. They allow forward mode otherwise.
    """

    capacity: int | None
    least_capacity: int
    resumable: bool
    shared_delay: bool
    moving: tuple[bool, ...] | None = None
    reversible: bool = False


class Outcome(NamedTuple):
    """A solve's answer. A tile's arrays end in its lanes, and a batch's start with its axes."""

    ys: Float[Array, "..."]
    past: Past | None
    success: Bool[Array, "..."]
    code: Int[Array, "..."]
    steps: Int[Array, "..."]
    capacity: Int[Array, "..."]


def solve_tile(
    mode: Mode,
    active: Bool[Array, " lanes"],
    zeros_count: bool,
    use_echoes: bool,
    *,
    settings: Settings,
    network: AbstractDelayedNetwork,
    activation: Function | None,
    history: Array | Function | Past,
    initial_state: Array | None,
    inputs: Array | Function | None,
) -> Outcome:
    """Solve the active lanes. Every array ends in an axis of lanes.

    Args:
        zeros_count: Whether zero weights count as links.
        use_echoes: Whether steps may end on the kinks that the delays cause.
    """
    assert mode.capacity is not None
    settings = jax.tree.map(lambda array: array[..., 0], settings)
    fill = jax.lax.stop_gradient(settings.fill)
    if not isinstance(inputs, Function | None):
        network, inputs = eqx.tree_at(lambda net: net.bias, network, network.bias + inputs), None
    now = history.time[0] if isinstance(history, Past) else jnp.zeros((), settings.ts.dtype)
    settings, valid = _checked_settings(settings, now)
    state = _first_state(history, now) if initial_state is None else initial_state
    constant = None if isinstance(history, Function | Past) else history
    (network, state, constant), finite = _made_finite((network, state, constant))
    links = Links.of(network, active & finite, zeros_count, mode.reversible)
    valid &= active & finite & ~(links.counts & (links.delays < 0)).any((0, 1))
    links = eqx.tree_at(lambda links: links.counts, links, links.counts & valid)
    code = jnp.where(valid, np.int32(Reason.success), np.int32(Reason.invalid))
    state = jnp.where(valid, state, 0)

    activate = network.activation if activation is None else activation
    if isinstance(history, Past):
        baseline, is_constant = history.baseline, history.has_constant_history[0]
        code = jnp.where(history.code == Reason.success, code, history.code)
    else:
        baseline = fire(activate, (state if constant is None else constant)[None])[0]
        is_constant = jnp.array(constant is not None)
    origin = jnp.where(is_constant, 0, -jnp.inf).astype(now.dtype)
    horizon = jnp.inf if mode.resumable else settings.end - origin
    function = history if isinstance(history, Function) else None
    system = System(network, links, activate, function, inputs, baseline, origin, horizon)

    start = now if function is None else -system.reach.max()
    if isinstance(history, Past):
        ring = Ring.restore(mode.capacity, history, len(active))
    else:
        ring = Ring.empty(mode.capacity, start, state)
    stops = breakpoints(
        settings.switch_times, links if use_echoes and settings.step is None else None
    )
    progress = Progress(ring, code, jnp.zeros_like(code))
    solution: Any = _integrate(mode, system, Controller(settings, stops), start, state, progress)

    ring, code, _ = solution.solver_state
    ys, last = solution.ys
    per_lane = functools.partial(_for_each_lane, len(active))
    past = None
    if mode.resumable:
        past = _as_past(ring, solution.ts[1][0], last[0], baseline, is_constant, code)
    steps = solution.stats["num_accepted_steps"].astype(jnp.int32)
    success = code == Reason.success
    ys = jnp.where(success, ys, fill)
    return Outcome(ys, past, success, code, per_lane(steps), per_lane(jnp.int32(mode.capacity)))


def _integrate(
    mode: Mode,
    system: System,
    controller: Controller,
    start: Array,
    state: Array,
    progress: Progress,
) -> diffrax.Solution:
    settings = controller.settings
    checkpoints = int(np.clip(_CHECKPOINT_BYTES // progress.ring.pieces.nbytes, *_CHECKPOINTS))
    excuses_kinks = system.links.delays.size > FEW_DELAYS and not system.links.share_a_delay
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints)
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: y),  # the solver reads the equations from `args`
        Collocation(
            settings,
            strictness(settings, system, state),
            mode.moving is not None,
            mode.reversible,
            excuses_kinks,
        ),
        t0=start,
        t1=jnp.full_like(start, jnp.inf),  # the controller ends the run
        dt0=None,
        y0=state,
        args=system,
        saveat=diffrax.SaveAt(
            subs=[diffrax.SubSaveAt(ts=settings.ts), diffrax.SubSaveAt(t1=True)], solver_state=True
        ),
        stepsize_controller=controller,
        adjoint=adjoint if mode.reversible else diffrax.ForwardMode(),
        max_steps=None,  # the solver counts them for each lane
        throw=False,
        solver_state=progress,
    )


def _as_past(
    ring: Ring, time: Array, state: Array, baseline: Array, is_constant: Array, code: Array
) -> Past:
    ring, per_lane = ring.in_order(), functools.partial(_for_each_lane, len(code))
    return Past(
        time=per_lane(jax.lax.stop_gradient(time)),
        state=state,
        starts=per_lane(ring.starts),
        widths=per_lane(ring.widths),
        count=per_lane(ring.count),
        has_constant_history=per_lane(is_constant),
        pieces=ring.pieces,
        total=ring.total,
        baseline=jnp.broadcast_to(baseline, state.shape),
        code=code,
    )


def _first_state(history: Array | Function | Past, now: Array) -> Float[Array, "n #lanes"]:
    if isinstance(history, Function):
        return history(now.reshape(1, 1))[0]
    return history.state if isinstance(history, Past) else history


def _checked_settings(settings: Settings, now: Array) -> tuple[Settings, Bool[Array, ""]]:
    """Whether traced settings are valid, and harmless ones in their place if not."""
    ts, switches = settings.ts, settings.switch_times
    valid = (
        jnp.isfinite(ts).all() & (jnp.diff(ts) >= 0).all() & (ts[0] >= now - 4 * shortest_step(now))
    )
    valid &= jnp.isfinite(switches).all() & (jnp.diff(switches) >= 0).all()
    valid &= (settings.rtol >= 0) & (settings.atol >= 0) & (settings.rtol + settings.atol > 0)
    for step in (settings.step, settings.max_step):
        valid &= True if step is None else step > 0
    fixed = jax.lax.stop_gradient(settings)
    settings = fixed._replace(ts=ts, switch_times=switches)
    harmless = jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.ones_like(leaf)), settings)
    ts = jnp.where(valid & (ts >= now), ts, now)
    return harmless._replace(ts=ts), valid


def _made_finite(tree: Any) -> tuple[Any, Bool[Array, " #lanes"]]:
    """Zero the entries that are not finite, and say which lanes had none."""
    finite = jnp.ones(1, bool)
    for leaf in jax.tree.leaves(tree):
        finite &= jnp.isfinite(leaf).reshape(-1, leaf.shape[-1]).all(0)
    return jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, jnp.zeros_like(a)), tree), finite


def _for_each_lane(lanes: int, array: Array) -> Array:
    return jnp.broadcast_to(array[..., None], (*array.shape, lanes))
