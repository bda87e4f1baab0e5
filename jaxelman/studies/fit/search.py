"""Race the restarts of `fit`, and refine the winner."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ...batching.batches import Batch
from ...batching.jobs import AbstractJob, Cost, Work, run
from ...batching.tiles import on_cpu
from ...proofs.certify import certify
from ..optimise.descent import Search, advance, begin
from ..optimise.sensitivity import Vector
from .contracting import largest_factor
from .objective import Training, decode, simulate
from .plan import Plan
from .starts import encoded

_LEAST_GAIN = 1e-5  # in the logarithm of the error
# The shares of the steps after which the worse half stops. On scarce data, several must finish.
_HALVINGS = {False: (0.2, 0.4, 0.6), True: (0.7,)}
_PLAUSIBLE = math.log(2)  # how far a restart's loss may lie above the best, for it to have a vote
_RELAXATIONS = 0.3, 0.02, 1e-3, 0.0
_TIGHTENINGS = 3
_HELD_OUT = 0.2  # the end of each sequence
_CLEAR_GAIN = 0.99  # of the RMSE there
_FAR = 1e6

Tick = Callable[..., None]  # moves the progress bar


class Outcome(NamedTuple):
    """The chosen restart, its mean squared error at each step, and every restart's last."""

    x: Float[np.ndarray, " x"]
    loss: float
    errors: Float[np.ndarray, " steps"]
    rivals: Float[np.ndarray, " restarts"]
    strength: float

    def followed_by(self, later: "Outcome") -> "Outcome":
        return later._replace(errors=np.r_[self.errors, later.errors], rivals=self.rivals)


def race(
    training: Training, starts: Float[np.ndarray, "restarts x"], plan: Plan, tick: Tick
) -> Outcome:
    """Step the restarts side by side, and drop those that fall behind."""
    count, job = len(starts), _Step(starts.shape[1], plan.window)
    rows, x = np.array(_first_rows(starts, plan.window)), starts.copy()
    losses, errors = np.full((2, count), np.inf, starts.dtype)
    done, racing, history = np.zeros(count, bool), np.arange(count), []
    halvings = [math.ceil(share * plan.max_steps) for share in _HALVINGS[plan.scarce]]
    while len(history) < plan.max_steps and not done[racing].all():
        # An accelerator runs one batch, and would compile again for each new size.
        live = racing[~done[racing]] if on_cpu() else racing
        answer = run(job, Batch.of(training=(training, None), row=(rows[live], 1)))
        rows[live], x[live], losses[live], errors[live], done[live] = answer
        history.append(errors.copy())
        tick(note=f"loss {errors[losses.argmin()]:.3g}")
        if len(history) in halvings:
            racing = racing[losses[racing].argsort()[: math.ceil(len(racing) / 2)]]
    best = losses.argmin()
    plausible = racing[losses[racing] < losses[best] + _PLAUSIBLE]
    if plan.scarce and len(plausible) > 2:
        best = plausible[_most_typical(training, x[plausible])]
    curve = np.array(history)[:, best]
    return Outcome(x[best], losses[best], curve, errors, float(training.strength))


def relax(training: Training, outcome: Outcome, plan: Plan, tick: Tick) -> Outcome:
    """Train on with ever weaker penalties, for as long as that is shown to help.

    A model with a weaker one is trained without the end of each sequence. It must still predict
    that end better than the present model, which was trained on it.
    """
    time, dtype = len(training.counted), training.counted.dtype
    held_out = np.arange(time) >= max(math.floor((1 - _HELD_OUT) * time), 1)
    if not (held_out.any() and outcome.strength and np.isfinite(outcome.loss)):
        return outcome
    shorter, longer = (plan._replace(max_steps=math.ceil(plan.max_steps / k)) for k in (4, 2))
    for strength in outcome.strength * np.array(_RELAXATIONS):
        weaker = dataclasses.replace(training, strength=np.asarray(strength, dtype))
        partial = dataclasses.replace(weaker, counted=np.asarray(~held_out, dtype))
        trial = race(partial, outcome.x[None], shorter, tick)
        before, after = (_residuals(training, x)[:, held_out] for x in (outcome.x, trial.x))
        if np.linalg.norm(after) < _CLEAR_GAIN * np.linalg.norm(before):
            outcome = outcome.followed_by(race(weaker, trial.x[None], longer, tick))
        elif not trial.errors[-1] < outcome.errors[-1] / 2:
            break  # the penalty was not what held the error up
    return outcome


def tighten(training: Training, outcome: Outcome, plan: Plan, tick: Tick) -> Outcome:
    """Train on at a faster rate, if `certify` finds no weighting as good as the barrier's."""
    if training.rate is None or not np.isfinite(outcome.loss):
        return outcome
    wanted = rate = float(training.rate)
    shorter = plan._replace(max_steps=math.ceil(plan.max_steps / 2))
    for _ in range(_TIGHTENINGS):
        model = decode(training, outcome.x)
        if (excess := certify(model).contraction - wanted) <= 0:
            break
        rate = max(rate - 1.5 * excess, (rate + float(largest_factor(model))) / 2)
        settings = np.array([rate, outcome.strength], outcome.x.dtype)
        tighter = dataclasses.replace(training, rate=settings[0, ...], strength=settings[1, ...])
        start, head = outcome.x.copy(), encoded(tighter, model)
        start[: len(head)] = head
        if np.isfinite((trial := race(tighter, start[None], shorter, tick)).loss):
            outcome = outcome.followed_by(trial)
    return outcome


def _most_typical(training: Training, xs: Float[np.ndarray, "models x"]) -> int:
    """The model nearest the median of all, under inputs that none was trained on.

    What models learn of the system they share, and what they learn of its noise they do not.
    """
    u, mean = np.asarray(training.inputs), np.asarray(training.units[0].offset)
    probes = u[:, ::-1], 2 * mean - u, np.roll(u, u.shape[1] // 2, axis=1)
    trials = [dataclasses.replace(training, inputs=inputs) for inputs in probes]
    answers = np.array([[_residuals(trial, x) for trial in trials] for x in xs])
    answers = answers.reshape(len(xs), -1)
    return int(np.square(answers - np.median(answers, axis=0)).sum(1).argmin())


def _residuals(training: Training, x: np.ndarray) -> Float[np.ndarray, "sequences time m"]:
    """In standard deviations. A run that fails counts as far off."""
    residuals = np.asarray(training.residuals(simulate(training, decode(training, x), x)[0]))
    return np.nan_to_num(residuals, nan=_FAR).clip(-_FAR, _FAR)


@dataclasses.dataclass(frozen=True)
class _Step(AbstractJob):
    """One step of each restart, whose `Search` travels as one row of numbers."""

    size: int
    window: int

    def cost(self, batch: Batch) -> Cost:
        return Cost(2**30, 0)  # a restart fills a core's cache, so each is a chunk of its own

    def begin(self, batch: Batch) -> Work:
        return Work(batch.map(self._member))

    def _member(self, training: Training, row: Vector) -> PyTree:
        _, unravel = ravel_pytree(_search(jnp.zeros(self.size, row.dtype), self.window))
        search = advance(
            lambda x, _: training.evaluate(x, self.window), unravel(row), atol=_LEAST_GAIN
        )
        point = search.point
        return ravel_pytree(search)[0], point.x, point.loss, point.notes, search.done


def _search(x: Vector, window: int) -> Search:
    return begin(x, jnp.full((), jnp.inf, x.dtype), second_order=window > 0)


@eqx.filter_jit
def _first_rows(starts: Float[np.ndarray, "restarts x"], window: int) -> Array:
    return jax.vmap(lambda x: ravel_pytree(_search(x, window))[0])(starts)
