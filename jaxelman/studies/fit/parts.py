"""A part of long data, on which the restarts of `fit` race for far less than on the whole.

It is a few stretches from all over the records, so that it covers their range of conditions. Each
stretch has a first state of its own among the unknowns.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from .objective import Training
from .settings import default_settings

# A part has at least this many samples, in all and for each weight.
_FEWEST_SAMPLES, _SAMPLES_PER_WEIGHT = 4096, 32
_STRETCH = 1024  # long beside the transient that an unknown first state adds
_LARGEST_SHARE = 0.25  # a larger part saves less than its own compilation costs


def part_of(training: Training) -> Training | None:
    """A part that is rich enough to tell the restarts apart, or None if there is no small one."""
    if training.periodic:  # a stretch of a period is no steady state
        return None
    time, m = training.outputs.shape[1:]
    length = min(time, _STRETCH)
    inputs, outputs, counted = (
        np.asarray(array)[:, : time // length * length].reshape(-1, length, array.shape[-1])
        for array in (training.inputs, training.outputs, training.counted)
    )
    totals = np.count_nonzero(counted, axis=(1, 2)).cumsum()
    samples = max(_FEWEST_SAMPLES * m, _SAMPLES_PER_WEIGHT * training.weight_count)
    while samples <= _LARGEST_SHARE * totals[-1]:
        # Evenly spaced among the samples that count, and more of them where many are missing.
        count = math.ceil(samples * np.count_nonzero(np.diff(totals, prepend=0)) / totals[-1])
        chosen = np.searchsorted(totals, (np.arange(count) + 0.5) * totals[-1] / count)
        part = dataclasses.replace(
            training,
            inputs=inputs[chosen],
            outputs=outputs[chosen],
            counted=counted[chosen],
            samples=np.asarray(np.count_nonzero(counted[chosen]), inputs.dtype),
            known_states=None,
        )
        if not default_settings(part).scarce:
            return part
        samples *= 2
    return None


def on_whole(
    training: Training, part: Training, x: Float[np.ndarray, " _"]
) -> Float[np.ndarray, " _"]:
    """A part's unknowns as those of the whole, whose first states start neutral."""
    return np.pad(x[: len(x) - part.state_count], (0, training.state_count))
