"""The settings of `fit` that follow from the size of the network and the worth of the data."""

from typing import NamedTuple

import numpy as np

from ...dynamics.arguments import state_size
from ...models.offers import takes_units
from .objective import Training
from .subspace import independent_samples

# Levenberg-Marquardt needs far fewer steps than L-BFGS, but holds a matrix of all the unknowns.
_MAX_UNKNOWNS = 1600
_LBFGS_STEPS = 2000
_FEWEST_STEPS, _MOST_STEPS = 30, 300
_OPERATIONS = 2e12  # what one restart may spend
_COSTLY_STEP = 2e9  # about half a second, so cheaper steps may as well see all the data
_RESTARTS = 8  # fewer where steps are costly
_SCARCE_RESTARTS = 32  # whose median varies little from one key to the next
# A part of long data gives nearly the same curvature as the whole.
_ROWS_PER_UNKNOWN, _SHORTEST = 8, 512
# On scarce data a long descent overfits despite the penalty, so more steps must prove their worth.
_SCARCE_STRENGTH, _SCARCE_STEPS, _SCARCE_LBFGS_STEPS = 0.1, 60, 666
_GRADIENT_FLOPS = 6  # for each weight and sample: one product forwards, and two backwards


class FitSettings(NamedTuple):
    """How to train."""

    window: int  # the steps of each sequence that give the curvature, or 0 for L-BFGS
    scarce: bool  # many models fit the data, and the training error cannot choose among them
    strength: float
    restarts: int
    max_steps: int
    step_flops: float  # of one step of one restart


def default_settings(training: Training) -> FitSettings:
    sequences, time, m = training.outputs.shape
    n = state_size(training.given)
    columns, unknowns = training.weight_count + n, training.weight_count + training.state_count
    flops_per_row = 2 * sequences * columns * (m * columns + n * n)
    determined = _ROWS_PER_UNKNOWN * columns / (sequences * m)
    enough = max(determined, _COSTLY_STEP / flops_per_row, _SHORTEST)
    # Rows count by the share of their outputs that were measured.
    rows = np.mean(np.asarray(training.counted) > 0, axis=(0, 2)).cumsum()
    window = time if rows[-1] < 2 * enough else int(np.searchsorted(rows, enough)) + 1
    flops = window * flops_per_row + unknowns**3 / 3
    strength = _strength(training)
    scarce = strength > _SCARCE_STRENGTH
    restarts = _SCARCE_RESTARTS if scarce else _RESTARTS
    if flops > 2 * _COSTLY_STEP:
        restarts //= 4 if scarce else 2
    if unknowns > _MAX_UNKNOWNS:
        steps = _SCARCE_LBFGS_STEPS if scarce else _LBFGS_STEPS
        flops = _GRADIENT_FLOPS * sequences * time * training.weight_count
        return FitSettings(0, scarce, strength, restarts, steps, flops)
    most = _SCARCE_STEPS if scarce else _MOST_STEPS
    steps = int(np.clip(_OPERATIONS / flops, _FEWEST_STEPS, most))
    return FitSettings(window, scarce, strength, restarts, steps, flops)


def _strength(training: Training) -> float:
    """1 if the data is worth no more samples than there are weights, and far less if it is rich."""
    if not takes_units(training.given):
        return 0.0  # the size of its states is unknown, and a physical model should stay unbiased
    samples = max(map(independent_samples, training.standard_data())) * training.outputs.shape[-1]
    samples = min(samples, float(training.samples))
    return (training.weight_count / max(samples, training.weight_count)) ** 3
