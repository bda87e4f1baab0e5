"""What the proofs of an orbit need to know about the steps of one period.

`graph_steps.py` reads that from a graph of layers, and `traced_steps.py` from any step's jaxpr.
"""

import abc
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...intervals.arithmetic import Interval
from .cycle import Cycle, Deviation

Rows = Float[np.ndarray, "_ _"]  # a vector for each step
Matrices = Float[np.ndarray, "_ _ _"]  # a matrix for each step

# The entries of the matrices of the steps that are treated at once: 1 MB, to stay in the cache.
_CHUNK_ENTRIES = 2**17


class Frames(NamedTuple):
    """For each step, a state is `states[k] + axes @ e`, and a next one's norm is `|after @ d|`."""

    axes: Matrices
    after: Matrices


class StepBounds(NamedTuple):
    """For one step, from e to the next norm, on each of some sets `|e| <= radius`.

    Attributes:
        factors: Its Lipschitz constants.
        images: Bounds on the distance of its results from the next state, if it has better ones
            than follow from the factors.
    """

    factors: np.ndarray
    images: np.ndarray | float = np.inf


Stretch = Callable[[np.ndarray], StepBounds]  # of the radii
Stretches = Callable[[Frames], Iterable[Stretch]]


class AbstractSteps(abc.ABC):
    """The steps under one period of inputs. Bounds hold for all numbers that round to theirs."""

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The size of the matrices that a step needs."""

    @abc.abstractmethod
    def residuals(self, states: Rows, exact: bool = False) -> Interval:
        """Enclose `step(states[k]) - states[k + 1]`, if `exact` for the stored numbers alone.

        The residuals decide the error bound, so they allow for one rounding of each number and not
        for four. The slopes, which decide whether there is an orbit at all, allow for all.
        """

    @abc.abstractmethod
    def jacobians(self, states: Rows) -> Matrices:
        """In floating point."""

    @abc.abstractmethod
    def stretches(self, states: Rows, chunk: slice) -> Stretches:
        """Bound how far the steps of this chunk stretch distances near these states."""

    @abc.abstractmethod
    def deviation(self, states: Rows, cycle: Cycle, radius: float) -> Deviation:
        """Bound how far the slopes within `radius` of the states are from the cycle's Jacobians.

        All distances are 2-norms in the cycle's scale.
        """


def chunks(period: int, width: int) -> list[slice]:
    """Split the steps of a period, so that no matrix has to be held for all of them."""
    length = max(_CHUNK_ENTRIES // width**2, 1)
    return [slice(start, min(start + length, period)) for start in range(0, period, length)]
