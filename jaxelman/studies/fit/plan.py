"""The settings of `fit` that follow from the size of the network and the worth of the data."""

import math
from typing import NamedTuple

import numpy as np

from ...dynamics.arguments import state_size
from .objective import Training
from .subspace import independent_samples
from .units import is_transparent

# Levenberg-Marquardt needs far fewer steps than L-BFGS, but holds a matrix of all the unknowns.
_MAX_UNKNOWNS = 1600
_LBFGS_STEPS = 2000
_FEWEST_STEPS, _MOST_STEPS = 30, 300
_OPERATIONS = 2e12  # what one restart may spend
_COSTLY_STEP = 2e9
# A part of long data gives nearly the same curvature as the whole.
_ROWS_PER_UNKNOWN, _SHORTEST = 8, 512
# On scarce data a long descent overfits despite the penalty, so more steps must prove their worth.
_SCARCE_STRENGTH, _SCARCE_STEPS = 0.1, 90


class Plan(NamedTuple):
    """How to train."""

    window: int  # the steps of each sequence that give the curvature, or 0 for L-BFGS
    scarce: bool  # many models fit the data, and the training error cannot choose among them
    strength: float
    restarts: int
    max_steps: int


def default_plan(training: Training) -> Plan:
    n, (sequences, time, m) = state_size(training.given), training.outputs.shape
    columns, unknowns = training.weight_count + n, training.weight_count + training.state_count
    per_step = 2 * sequences * columns * (m * columns + n * n)
    enough = max(_ROWS_PER_UNKNOWN * columns / (sequences * m), _COSTLY_STEP / per_step, _SHORTEST)
    window = time if time < 2 * enough else math.ceil(enough)
    operations = window * per_step + unknowns**3 / 3
    strength = _strength(training)
    scarce = strength > _SCARCE_STRENGTH
    restarts = (16 if scarce else 8) // (2 if operations > 2 * _COSTLY_STEP else 1)
    if unknowns > _MAX_UNKNOWNS:
        return Plan(0, scarce, strength, restarts, _LBFGS_STEPS // (3 if scarce else 1))
    most = _SCARCE_STEPS if scarce else _MOST_STEPS
    steps = int(np.clip(_OPERATIONS / operations, _FEWEST_STEPS, most))
    return Plan(window, scarce, strength, restarts, steps)


def _strength(training: Training) -> float:
    """1 if the data is worth no more samples than there are weights, and far less if it is rich."""
    if not is_transparent(training.given):
        return 0.0  # the size of its states is unknown, and a physical model should stay unbiased
    samples = max(map(independent_samples, training.standard_data())) * training.outputs.shape[-1]
    return (training.weight_count / max(samples, training.weight_count)) ** 3
