"""Race the restarts of `fit` by successive halving, and refine the winner.

Successive halving (Karnin, Koren and Somekh, 2013) drops the worse half of the candidates at fixed
points of the budget. The refinement is a path of falling penalties, chosen by hold-out validation.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...batching.hardware.target import on_cpu
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.tiles import own_bytes
from ...proofs.certify import certify
from ..optimise.descent import Descent, advance, begin
from ..optimise.sensitivity import Vector
from .contracting import largest_factor
from .objective import Training, compiled, decode, simulate
from .settings import FitSettings
from .starts import encoded

_LEAST_GAIN = 1e-5  # in the logarithm of the error
# The shares of the steps after which the worse half stops. On scarce data none does, as the
# training error cannot tell which are worse.
_HALVINGS = 0.2, 0.4, 0.6
_RELAXATIONS = 0.3, 0.02, 1e-3, 0.0  # the shares of the first strength that are tried in turn
# The rate is lowered at most this often, each time by this multiple of what `certify` missed it by.
_TIGHTENINGS, _OVERSHOOT = 3, 1.5
_HELD_OUT = 0.2  # the end of each sequence
_CLEAR_GAIN = 0.99  # of the RMSE there
FAR = 1e6  # standard deviations: the residual of a run that fails

Tick = Callable[..., None]  # moves the progress bar


class Winner(NamedTuple):
    """A restart, its mean squared error at each step, and every restart's last."""

    x: Float[np.ndarray, " x"]
    loss: float
    errors: Float[np.ndarray, " steps"]
    restart_errors: Float[np.ndarray, " restarts"]
    strength: float

    def followed_by(self, later: "Winner") -> "Winner":
        return later._replace(
            errors=np.r_[self.errors, later.errors], restart_errors=self.restart_errors
        )


def race(
    training: Training, starts: Float[np.ndarray, "restarts x"], settings: FitSettings, tick: Tick
) -> list[Winner]:
    """Step the restarts side by side, and drop those that fall behind. The best comes first."""
    count, job = len(starts), _DescentStepJob(starts.shape[1], settings.window, settings.step_flops)
    rows, x = np.array(_first_rows(starts, settings.window)), starts.copy()
    losses, errors = np.full((2, count), np.inf, starts.dtype)
    done, racing, history = np.zeros(count, bool), np.arange(count), []
    halvings = [] if settings.scarce else [math.ceil(k * settings.max_steps) for k in _HALVINGS]
    while len(history) < settings.max_steps and not done[racing].all():
        # An accelerator runs one batch, and would compile again for each new size.
        live = racing[~done[racing]] if on_cpu() else racing
        answer = run(job, Batch.of(training=(training, None), row=(rows[live], 1)))
        rows[live], x[live], losses[live], errors[live], done[live] = answer
        history.append(errors.copy())
        tick(note=f"loss {errors[losses.argmin()]:.3g}")
        if len(history) in halvings:
            racing = racing[losses[racing].argsort()[: math.ceil(len(racing) / 2)]]
    curves, strength = np.array(history).T, float(training.strength)
    return [
        Winner(x[i], float(losses[i]), curves[i], errors, strength)
        for i in losses.argsort(kind="stable")
    ]


def relax(training: Training, winner: Winner, settings: FitSettings, tick: Tick) -> Winner:
    """Train on with ever weaker penalties, for as long as that is shown to help.

    A model with a weaker one is trained without the end of each sequence. It must still predict
    that end better than the present model, which was trained on it.
    """
    counted, dtype = np.asarray(training.counted), training.counted.dtype
    seen = counted.any(-1, keepdims=True).cumsum(1)
    held_out = counted * (seen > np.maximum(np.floor((1 - _HELD_OUT) * seen[:, -1:]), 1))
    if not (held_out.any() and winner.strength and np.isfinite(winner.loss)):
        return winner
    shorter, longer = (
        settings._replace(max_steps=math.ceil(settings.max_steps / k)) for k in (4, 2)
    )
    for strength in winner.strength * np.array(_RELAXATIONS):
        weaker = dataclasses.replace(training, strength=np.asarray(strength, dtype))
        partial = dataclasses.replace(weaker, counted=counted - held_out)
        (trial,) = race(partial, winner.x[None], shorter, tick)
        before, after = (residuals(training, x) * held_out**0.5 for x in (winner.x, trial.x))
        if np.linalg.norm(after) < _CLEAR_GAIN * np.linalg.norm(before):
            winner = winner.followed_by(race(weaker, trial.x[None], longer, tick)[0])
        elif not trial.errors[-1] < winner.errors[-1] / 2:
            break  # the penalty was not what held the error up
    return winner


def tighten(training: Training, winner: Winner, settings: FitSettings, tick: Tick) -> Winner:
    """Train on at a faster rate, if `certify` finds no weighting as good as the barrier's."""
    if training.rate is None or not np.isfinite(winner.loss):
        return winner
    wanted = rate = float(training.rate)
    shorter = settings._replace(max_steps=math.ceil(settings.max_steps / 2))
    for _ in range(_TIGHTENINGS):
        model = decode(training, winner.x)
        excess = certify(model).contraction - wanted
        if excess <= 0:
            break
        rate = max(rate - _OVERSHOOT * excess, (rate + float(largest_factor(model))) / 2)
        tighter = dataclasses.replace(
            training,
            rate=np.asarray(rate, winner.x.dtype),
            strength=np.asarray(winner.strength, winner.x.dtype),
        )
        start, head = winner.x.copy(), encoded(tighter, model)
        start[: len(head)] = head
        (trial,) = race(tighter, start[None], shorter, tick)
        if np.isfinite(trial.loss):
            winner = winner.followed_by(trial)
    return winner


def residuals(training: Training, x: np.ndarray) -> Float[np.ndarray, "sequences time m"]:
    """In standard deviations. A run that fails counts as far off."""
    found = np.asarray(training.residuals(simulate(training, decode(training, x), x)[0]))
    return np.nan_to_num(found, nan=FAR).clip(-FAR, FAR)


@dataclasses.dataclass(frozen=True)
class _DescentStepJob(AbstractJob):
    """One step of each restart, whose `Descent` travels as one row of numbers."""

    size: int
    window: int
    flops: float

    def cost(self, batch: Batch) -> Cost:
        # A restart's own matrices fill the vector registers.
        return Cost(2 * own_bytes(batch), self.flops, vectorises=False)

    def begin(self, batch: Batch) -> Work:
        return Work(batch.map(self._member))

    def _member(self, training: Training, row: Vector) -> PyTree:
        _, unravel = ravel_pytree(_fresh_descent(jnp.zeros(self.size, row.dtype), self.window))
        descent = advance(
            lambda x, _: training.evaluate(x, self.window), unravel(row), atol=_LEAST_GAIN
        )
        point = descent.point
        return ravel_pytree(descent)[0], point.x, point.loss, point.notes, descent.done


def _fresh_descent(x: Vector, window: int) -> Descent:
    return begin(x, jnp.full((), jnp.inf, x.dtype), second_order=window > 0)


@compiled
def _first_rows(starts: Float[Array, "restarts x"], window: int) -> Array:
    return jax.vmap(lambda x: ravel_pytree(_fresh_descent(x, window))[0])(starts)
