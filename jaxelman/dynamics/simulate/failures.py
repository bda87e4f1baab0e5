"""Judge a step, and drop the lanes that no step can save, so that the others finish."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...core.results import Reason
from .control import Settings, Verdict, shortest_step
from .equations import System
from .past import Ring

_STEPS_BEFORE_PACING = 100_000


class Progress(NamedTuple):
    """The solver's state.

    Attributes:
        ring: The latest steps.
        code: Each lane's `Reason`. A lane that has failed holds zeros and is ignored.
        effort: How many steps each lane has needed. Those forced on it by others do not count.
    """

    ring: Ring
    code: Int[Array, " lanes"]
    effort: Int[Array, " lanes"]


def judge(
    settings: Settings,
    system: System,
    progress: Progress,
    span: tuple[Array, Array],
    y1: Float[Array, "n lanes"],
    error: Float[Array, " lanes"],
) -> tuple[Verdict, Progress]:
    """Judge the step over `span`, given each lane's error as a multiple of the tolerance."""
    (t0, t1), y1, error = jax.lax.stop_gradient((span, y1, error))
    ring, code, effort = progress
    limits, adaptive = jnp.finfo(y1.dtype), settings.step is None
    error = jnp.where(code == Reason.success, jnp.where(error < limits.max, error, limits.max), 0)
    worst, size = error.max(), abs(y1).max(0)
    effort += error >= 0.1 * worst

    least = shortest_step(t0) + limits.eps**2 * settings.end
    least_for_room = _least_for_room(system, ring, t0) * adaptive
    stuck = (t1 - t0 <= jnp.maximum(2 * least, 1.1 * least_for_room)) | (not adaptive)
    accepted, hopeless = stuck | (worst <= 1), stuck & (error > 1)
    earliest = ring.start(ring.depth)
    lost = (t0 >= 0) & (earliest > system.origin) & (earliest - t0 > -system.reach)
    beyond_precision = (settings.tolerance(size) < limits.eps * size) & adaptive
    for reason, failed in (
        (Reason.diverged, ~(size < limits.max**0.9)),
        (Reason.capacity_exceeded, lost | hopeless & (least_for_room > least)),
        (Reason.tolerance_not_met, hopeless | beyond_precision),
        (Reason.max_steps_reached, effort > _allowance(settings, t1)),
    ):
        code = jnp.where((code == Reason.success) & failed, np.int32(reason), code)
    floor = jnp.maximum(least, least_for_room)
    verdict = Verdict(accepted, worst, floor, (code == Reason.success).any())
    return verdict, Progress(ring, code, effort)


def _least_for_room(system: System, ring: Ring, now: Array) -> Array:
    """The shortest step that keeps the ring from overwriting what is still needed.

    Most of the ring may be spent freely. The reserve must then span the longest delay. So a lane
    that wants tiny steps fails alone, and takes no other with it.
    """
    reserve = len(ring.starts) // 8
    free = len(ring.starts) - reserve - 3
    reach = jnp.where(system.reach > 0, system.reach, system.reach.max()).min()
    crowded = (ring.count > free) & (now - ring.start(jnp.int32(free)) < reach)
    return jax.lax.stop_gradient(jnp.where(crowded, reach / reserve, 0))


def _allowance(settings: Settings, now: Array) -> Array:
    """The steps that a lane may have used by now. One far behind this pace would never finish."""
    paced = jnp.fmax(settings.max_steps * now / settings.end, _STEPS_BEFORE_PACING)
    return jnp.minimum(paced, settings.max_steps)
