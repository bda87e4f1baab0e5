"""On scarce data, train one network to do what most of the good restarts do.

What models learn of the system they share, and what they learn of its noise they do not. So their
median predicts better than any that the training error could pick. This is model compression
(Buciluǎ, Caruana and Niculescu-Mizil, 2006): the median labels inputs that none was trained on,
here the record's own reversed and mirrored, and one model is trained on those beside the record.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from .objective import Training
from .search import FAR, Tick, Winner, race, residuals
from .settings import FitSettings

_PLAUSIBLE = math.log(2)  # how far a restart's loss may lie above the best, for it to have a vote
_FEWEST_VOTES = 3


def consensus(
    training: Training, restarts: list[Winner], settings: FitSettings, tick: Tick
) -> Winner:
    """The restart nearest the median of the good ones, trained further towards that median."""
    voters = [each for each in restarts if each.loss < restarts[0].loss + _PLAUSIBLE]
    if len(voters) < _FEWEST_VOTES:
        return restarts[0]
    # A probe that follows the record needs no first state, and nor does one more steady state.
    axis = 0 if training.periodic else 1
    u, mean = np.asarray(training.inputs), np.asarray(training.units[0].offset)
    inputs = np.concatenate([u, u[:, ::-1], 2 * mean - u, 2 * mean - u[:, ::-1]], axis)
    offset, scale = map(np.asarray, training.units[1])
    means = np.broadcast_to(offset, (*inputs.shape[:2], len(offset)))
    probed = dataclasses.replace(
        training, inputs=inputs, outputs=means, counted=np.ones_like(means)
    )
    answers: Float[np.ndarray, "voters ..."] = np.array([residuals(probed, v.x) for v in voters])
    median = np.median(answers, axis=0)
    typical = voters[np.square(answers - median).sum((1, 2, 3)).argmin()]

    outputs, counted = offset + scale * median, (abs(median) < FAR).astype(u.dtype)
    record = np.s_[: len(u), : u.shape[1]]
    outputs[record], counted[record] = training.outputs, training.counted
    samples = np.asarray(np.count_nonzero(counted), u.dtype)
    labelled = dataclasses.replace(probed, outputs=outputs, counted=counted, samples=samples)
    shorter = settings._replace(
        window=inputs.shape[1] if settings.window == u.shape[1] else settings.window,
        max_steps=math.ceil(settings.max_steps / 2),
    )
    (student,) = race(labelled, typical.x[None], shorter, tick)
    if not np.isfinite(student.loss):
        return typical
    error = np.average(np.square(residuals(training, student.x)), weights=training.counted)
    return typical._replace(x=student.x, errors=np.append(typical.errors, error.astype(u.dtype)))
