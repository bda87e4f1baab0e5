"""The work for one member of a call of `oscillation`: check its values, search, and pack."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from ...batching.batches import Batch
from ...batching.hardware.blas import with_one_blas_thread
from ...core.results import Reason
from .collocation import Collocation
from .curve import Curve
from .equations import AbstractWaveEquation
from .newton import Resolution
from .reaching import Pursuit, near_state
from .runs import GOLDEN
from .search import DRAFT_ACCURACY, CurveSearch, Solution
from .wave import Oscillation, as_oscillation

# An input may differ from itself a period later by this share of its range, at most times. The
# others may fall on a jump.
_PERIODIC_WITHIN, _PERIODIC_AT_SHARE, _PERIODIC_SAMPLES = 1e-3, 0.9, 32
# Only sizes matter to `with_one_blas_thread`, and our matrices are large even for one neuron.
_LIKE_OUR_MATRICES = Batch.of(matrix=(np.broadcast_to(0.0, (128, 128)), 2))

Answer = TypeVar("Answer")


def on_host(work: Callable[[], Answer]) -> Answer:
    """`work()` with one BLAS thread, and silent about overflows in the steps that it rejects."""
    with np.errstate(all="ignore"):
        return with_one_blas_thread(_LIKE_OUR_MATRICES, work)


class WaveJob(NamedTuple):
    """What all members share.

    Attributes:
        hint: What each member's hint is. A `start` or a `state` is one of the network. `samples`
            and a `wave` are the rows of a period or its harmonics, with that period.
        count: How many multipliers are wanted.
    """

    hint: Literal["start", "state", "samples", "wave"]
    rtol: float
    limits: Resolution
    count: int

    def solve(self, equation: AbstractWaveEquation, hint: PyTree) -> Oscillation:
        """One member's result, from and in NumPy's arrays."""
        found = on_host(lambda: self._search(equation, hint))
        found = (found, None) if isinstance(found, Reason) else found
        return as_oscillation(equation, *found, count=self.count)

    def _search(self, equation: AbstractWaveEquation, hint: PyTree) -> Solution | Reason:
        collocation = Collocation(equation, self.rtol)
        if not _is_valid(collocation):
            return Reason.invalid
        search = CurveSearch(collocation, self.limits, self.count)
        if self.hint == "start":
            return Pursuit(search, hint).follow()
        if self.hint == "state":
            return near_state(search, hint)
        rows, period = hint[0].value, float(hint[1])
        if not (period > 0 and np.isfinite(rows).all()):
            return Reason.no_oscillation  # the guess is a member that failed
        if search.input_period:
            # The guess may be for a nearby input. If it spans several periods, so does the answer.
            multiple = max(round(period / search.input_period), 1)
            is_multiple = abs(period / search.input_period - multiple) < 0.1
            period = search.input_period * (multiple if is_multiple else 1)
        if self.hint == "wave":
            return search.near(Curve(rows.astype(complex), 2 * np.pi / period), self.rtol)
        return search.near(Curve.interpolating(rows, 2 * np.pi / period), DRAFT_ACCURACY)


def _is_valid(collocation: Collocation) -> bool:
    """Traced values could not be checked before."""
    equation, coupling = collocation.equation, collocation.coupling
    if coupling is not None:
        arrays = *coupling, equation.traced.linear_part.bias  # pyright: ignore[reportAttributeAccessIssue]
        if not all(np.isfinite(array).all() for array in arrays):
            return False
        if (coupling.delays[coupling.weights != 0] < 0).any() or (coupling.decay < 0).any():
            return False
    if equation.input_period is None:
        return bool(np.isfinite(np.asarray(equation.inputs)).all())
    return bool(0 < equation.input_period < np.inf) and is_periodic(collocation)


def _inputs_at(equation: AbstractWaveEquation, times: jax.Array) -> jax.Array:
    return jax.vmap(equation.input_at)(times)


def is_periodic(collocation: Collocation) -> bool:
    """Whether the input repeats after the period that it is said to have."""
    turns = np.arange(1, _PERIODIC_SAMPLES + 1) * GOLDEN % 1
    times = np.append(turns, turns + 1) * collocation.input_period
    inputs = np.asarray(collocation.call(_inputs_at, times.astype(collocation.dtype)))
    first, second = np.split(inputs, 2)
    allowed = (
        _PERIODIC_WITHIN * np.ptp(inputs, axis=0) + 16 * collocation.epsilon * abs(first).max()
    )
    return bool((abs(first - second) <= allowed).all(1).mean() >= _PERIODIC_AT_SHARE)
