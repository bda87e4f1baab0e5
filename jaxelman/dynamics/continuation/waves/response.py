"""`frequency_response`: the branch of responses to a cosine, as its frequency varies."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from ....core.checks import Numbers, as_argument, float_dtype, require_single
from ....core.contexts import standard_modes
from ....core.fields import replace
from ....core.progress import progress as progress_bar
from ....core.results import warn_of_failures
from ....models.delayed import AbstractDelayedNetwork
from ...arguments import NetworkLike, as_network
from ...oscillations.collocation import Linearisation, Nodes
from ..arguments import NoBranchError, as_limits, as_ranges, require_untraced
from ..bifurcation import Bifurcation
from ..branch import Branch, Branches
from ..continuation import MAX_STEP, MAX_STEPS, batch_shape, follow_branches
from ..families import Build, Fixed, Hint
from ..paths.explore import Departure
from ..paths.follow import StepLimits
from ..paths.points import Points
from .entry import WaveFamily
from .members import Recipe, WaveMember
from .stability import time_scales

_LOST = "not_resolved", "stalled", "diverged"
# This stands for the frequency 0, which has no period.
_LEAST_FREQUENCY = 1e-15
# From 0, steps are as long as they would be at this share of the highest frequency.
_LINEAR_BELOW = 1 / 8
# The longest period of the first run: in steps, and in a delayed network's slowest times.
_LONGEST_RUN, _LONGEST_DELAYED_RUN = 500, 32


class FrequencyMember(WaveMember):
    """The varied parameter is the frequency itself, and nothing else depends on it."""

    def __init__(self, recipe: Recipe, value: float, rtol: float):
        super().__init__(recipe, value, rtol)
        self.frequency = max(value, _LEAST_FREQUENCY) / recipe.multiple
        self.frequency_slope = 1 / recipe.multiple

    @staticmethod
    def least_frequency(ends: tuple[float, float]) -> float:
        return 0.0 if ends[0] else _LINEAR_BELOW * ends[1]

    def by_parameter(self, linear: Linearisation) -> Nodes:
        return self.frequency_slope * linear.by_frequency


class FrequencyFamily(WaveFamily):
    member_type = FrequencyMember

    def first_frequencies(self, fixed: Fixed) -> list[float]:
        """The lowest frequency that a run can afford, and then the highest."""
        (low, high), longest = self.ranges["frequency"], _LONGEST_RUN
        if (coupling := self._points_of(fixed, 1, 0).member(high).coupling) is not None:
            longest = _LONGEST_DELAYED_RUN * max(time_scales(coupling, np.ones(self.types.size)))
        return sorted({min(max(low, 2 * math.pi / longest), high), high})


class InterruptedBranch(Branch):
    """Two pieces of a response, each followed from one end of the range as far as it could be."""

    def __init__(self, first: Branch, second: Branch):
        super().__init__(first._paths, 0)
        self._pieces, self.gap = (first, second), len(first)
        self.ends = first.ends[0], second.ends[1]

    @functools.cached_property
    def _points(self) -> Points:
        return Points.join([piece._points for piece in self._pieces])

    @functools.cached_property
    def bifurcations(self) -> list[Bifurcation]:
        first, second = (piece.bifurcations for piece in self._pieces)
        return first + [replace(point, index=point.index + self.gap) for point in second]

    def _solve_at(self, value: dict[str, float]) -> Points:
        return Points.join([piece._solve_at(value) for piece in self._pieces])


@standard_modes
def frequency_response(
    network: NetworkLike | AbstractDelayedNetwork,
    amplitude: Numbers,
    frequencies: tuple[float, float] | ArrayLike,
    *,
    start: PyTree | None = None,
    max_step: float = MAX_STEP,
    max_steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> Branch | Branches:
    """Follow the steady response to `amplitude * cos(frequency * t)` over a range of frequencies.

    The branch goes round the folds at which a slow sweep jumps, and holds the unstable responses
    too. `solutions.harmonics[:, 1] / amplitude` is the complex gain, which for a linear network is
    its transfer function.

    Args:
        network: A discrete or a delayed network, or a batch.
        amplitude: One number for all input channels, or a vector with one for each. Any other
            vector, and any further axes, give a batch.
        frequencies: `(low, high)`, in radians for each step or unit of time. `low` may be 0.
        start: A state to run from in place of rest, to reach the first response.
        max_step: The most that the frequency changes in a step, as a share of its range.
        max_steps: The most steps in each direction.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Branch` in "frequency", or `Branches` for a batch. Its parameter "amplitude" is that of
        the channel with the largest.

    Example:
        ```python
        lag = je.from_step(lambda x, u: (0.5 * x + u, x), rest_state=[0.0])
        (wave,) = je.frequency_response(lag, 1.0, (0, np.pi)).where(frequency=1.0)
        assert np.isclose(wave.harmonics[1, 0], 1 / (np.exp(1j) - 0.5))
        ```
    """
    ranges, limits = as_ranges({"frequency": frequencies}), as_limits(max_step, max_steps)
    low, high = ranges["frequency"]
    if low < 0:
        raise ValueError(f"frequencies start at {low:g}, but 0 or more was expected")
    is_delayed = isinstance(network, AbstractDelayedNetwork)
    model = network if is_delayed else as_network(network)
    require_untraced((model, amplitude, start))
    amplitudes = _as_amplitudes(amplitude, model.size if is_delayed else model.in_size)  # pyright: ignore[reportAttributeAccessIssue]
    shape = batch_shape({"network": model.batch_shape, "amplitude": amplitudes.shape[:-1]})
    amplitudes = np.broadcast_to(amplitudes, (*shape, amplitudes.shape[-1]))

    def follow(index: tuple[int, ...], advance: Callable[..., None]) -> Branch:
        sizes = model.batch_shape
        own = tuple(
            i % size for i, size in zip(index[len(shape) - len(sizes) :], sizes, strict=True)
        )
        largest = amplitudes[index][abs(amplitudes[index]).argmax()]
        build = _as_build(model[own] if own else model, amplitudes[index] / (largest or 1))
        family = FrequencyFamily(build, ranges, {"amplitude": largest})
        hint = None if start is None else family.as_hint("start", start)
        if hint is not None:
            require_single("start", hint.batch_shape)
        branch = _follow(family, {"amplitude": largest[None]}, hint, limits, advance)
        advance(1)
        return branch

    branches = np.empty(shape, object)
    with progress_bar("frequency response", branches.size if shape else None, progress) as advance:
        for index in np.ndindex(shape):
            branches[index] = follow(index, advance)
    result = Branches(branches) if shape else branches.item()
    if not (shape or len(result)):
        raise NoBranchError(
            f"no steady response was found at either end of the range from {low:g} to {high:g}; "
            "try a smaller amplitude, or another start"
        )
    warn_of_failures("frequency_response", result.result)
    return result


def _follow(
    family: FrequencyFamily,
    fixed: Fixed,
    hint: Hint | None,
    limits: StepLimits,
    advance: Callable[..., None],
) -> Branch:
    """From the low end. If that branch is lost on its way up, then from the high end too."""
    pieces = []
    for frequency in family.first_frequencies(fixed):
        kind, _, solve = family.start(0, frequency, fixed, hint)
        piece = Branch(follow_branches(kind, Departure.both_ways(solve()), limits, advance), 0)
        pieces.append(piece)
        if len(piece) and piece.ends[1] not in _LOST:
            break
    found = [*filter(len, pieces)] or pieces
    if len(found) == 1 or not len(found[0]):
        return found[0]
    return found[1] if found[1].success else InterruptedBranch(*found)


def _as_amplitudes(amplitude: Numbers, channels: int | None) -> Float[np.ndarray, "*batch r"]:
    amplitudes = np.asarray(as_argument("amplitude", amplitude, (), float_dtype()))
    is_for_each = amplitudes.ndim > 1 or amplitudes.shape == (channels,)
    amplitudes = amplitudes if is_for_each else amplitudes[..., None]
    if channels is None:
        return amplitudes
    if amplitudes.shape[-1] not in (1, channels):
        raise ValueError(
            f"amplitude has shape {amplitudes.shape}, but (..., {channels} or 1) was expected"
        )
    return np.broadcast_to(amplitudes, (*amplitudes.shape[:-1], channels))


def _as_build(network: PyTree, pattern: Float[np.ndarray, " r"]) -> Build:
    def build(frequency: Array, amplitude: Array) -> tuple:
        frequency = jnp.maximum(frequency, _LEAST_FREQUENCY)
        drive = amplitude * pattern
        return network, lambda t: drive * jnp.cos(frequency * t), 2 * math.pi / frequency

    return build
