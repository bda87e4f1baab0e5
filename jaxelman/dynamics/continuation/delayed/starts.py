"""Guesses at the equilibrium from which a branch starts."""

import warnings
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, PyTree

from ....core.results import NumericalWarning
from ....intervals.arithmetic import Interval
from ....models.delayed import AbstractDelayedNetwork
from ...equilibria.equations import Equations
from ...equilibria.newton import guess_equilibria
from .expansion import Expansion

State = Float[np.ndarray, " n"]

# Runs of these lengths, in the network's slowest time scale, are tried until one comes to rest.
_DURATIONS = 32, 256, 2048
_MOST_STEPS = 200_000  # about a second
# The second half of a run is sampled at so many times, which no period divides evenly.
_SAMPLES = 1 - np.sort(np.random.default_rng(0).random(128))[::-1] / 2
# A run rests if it moves by less than this share of its size, and of the way that it has come.
_AT_REST = 1e-3
# So many of the equilibria from a search are tried, the nearest first.
_MOST_FOUND = 8


def starting_states(
    network: AbstractDelayedNetwork, history: PyTree, first: Expansion
) -> Iterator[State]:
    """Where the run from `history` ends or what it circles, and then other equilibria.

    `first` is the expansion at the history's last state.
    """
    rests = not (callable(history) or first.velocity().any())
    centre = np.asarray(first.x)
    if not (rests or _has_one_equilibrium(network, first)):
        centre = _centre_of_run(network, history, first)
    yield centre
    equations = Equations.of(network)
    with np.errstate(all="ignore"):
        found = guess_equilibria(equations, Interval.around(0 * centre, equations.scale))
    yield from found[np.argsort(abs((found - centre) / equations.scale).max(1))[:_MOST_FOUND]]


def _has_one_equilibrium(network: AbstractDelayedNetwork, first: Expansion) -> bool:
    """A test that spares the run and its compilation (Forti and Tesi, 1995).

    The built-in activations have slopes in [0, 1]. So two equilibria would differ by a vector on
    which `decay - W` is not positive.
    """
    total, decay = first.at.weights.sum(0), first.at.decay
    if not (network.activation.is_built_in and decay.min() > 0):
        return False
    return bool(np.linalg.eigvalsh(np.diag(decay) - (total + total.T) / 2)[0] > 0)


def _centre_of_run(network: AbstractDelayedNetwork, history: PyTree, first: Expansion) -> State:
    """The mean of the last run that succeeds, over its second half."""
    from ...simulate.simulate import simulate  # it takes a second to import

    at, centre = first.at, np.asarray(first.x)
    rates = np.where(at.decay > 0, at.decay, abs(at.weights).sum((0, 2)))
    response = 1 / rates[rates > 0].min() if rates.any() else 1.0
    time = response + np.max(at.delays * (at.weights != 0))
    for duration in _DURATIONS:
        with warnings.catch_warnings(action="ignore", category=NumericalWarning):
            run = simulate(
                network, history, duration * time * _SAMPLES, max_steps=_MOST_STEPS, progress=False
            )
        if not run.success:
            break
        states = np.asarray(run.ys, float)
        centre = states.mean(0)
        if np.all(np.ptp(states, axis=0) <= _AT_REST * (abs(centre) + abs(first.x))):
            break
    return centre
