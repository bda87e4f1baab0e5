"""The error of a step.

It is estimated from the highest Legendre coefficients of the step's polynomials, as in spectral
methods: those of the state, of what it sends, and of the inputs. The nodes cannot show a pulse that
lies between two of them. So a user's function is also sampled on a finer grid, and compared
with its polynomial there. That costs far less than steps as short as the pulses.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .collocation import DEGREE, NODES, interpolate, largest, roughness
from .control import RunSettings
from .equations import TileEquations
from .outputs import Corrections, has_no_outputs, restore_kinks
from .step import NOISE, NodeValues, TrialStep, negligible

_JUMP_MARGIN = 16  # a history may jump, which costs this much more than its roughness shows
_MOST_UNSETTLED = 10  # an iteration that fails counts as this error, which about halves the step
_WORTH_RESTORING = 0.5  # of the tolerance: a smaller error at the outputs is left alone
# Rounded times may excuse an error of this share of the state. A larger one fails the run.
_MOST_TIME_NOISE = 0.05

# A pulse is seen if it lasts this share of the slowest time constant, or of the whole span.
_PULSE_IN_TIME_CONSTANTS, _PULSE_IN_SPANS = 0.1, 1 / 200
_SAMPLES_PER_PULSE = 1.25  # more than one, since its edges may be rounded or left out
# A span's samples take about half a second at most, and a step's are a small part of a slice.
_MOST_SAMPLES, _MOST_SAMPLES_PER_STEP = 2**24, 2**14
_SAMPLES_AT_ONCE = 8  # a typical step needs about twice as many
_WIDEST_GAP = float(np.diff(NODES).max())


class SampleGrid(NamedTuple):
    """Where the history and the inputs are sampled.

    Attributes:
        history_spacing: The longest gap between samples, or infinity if none are needed.
        input_spacing: Likewise.
        marks: More times for the inputs, in order: the outputs and their midpoints if some lie
            closer together than the samples, and infinity otherwise.
    """

    history_spacing: Float[Array, ""]
    input_spacing: Float[Array, ""]
    marks: Float[Array, " marks"]

    @classmethod
    def of(
        cls, settings: RunSettings, equations: TileEquations, now: Float[Array, ""]
    ) -> "SampleGrid":
        ts, decay = jax.lax.stop_gradient((settings.ts, equations.decay))
        mean_gap = (ts[-1] - ts[0]) / max(len(ts) - 1, 1)
        pulse = _PULSE_IN_TIME_CONSTANTS / abs(decay).min(0).max()
        pulse = jnp.where(mean_gap > 0, jnp.minimum(pulse, mean_gap), pulse)
        never = jnp.full_like(now, jnp.inf)

        def spacing(span: Array) -> Array:
            wanted = jnp.minimum(pulse, _PULSE_IN_SPANS * span) / _SAMPLES_PER_PULSE
            return jnp.where(span > 0, jnp.maximum(wanted, span / _MOST_SAMPLES), never)

        in_history = never if equations.history is None else spacing(equations.reach.max())
        if not equations.inputs_may_pulse:
            return cls(in_history, never, never[None])
        in_inputs, gaps = spacing(settings.end - now), jnp.diff(ts)
        marks = jnp.append(jnp.stack([ts[:-1], ts[:-1] + gaps / 2], 1), ts[-1])
        is_uneven = ((gaps > 0) & (gaps < in_inputs)).any()
        return cls(in_history, in_inputs, jnp.where(is_uneven, marks, never))

    @property
    def longest_steps(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """In the history, and after it."""
        most = _MOST_SAMPLES_PER_STEP
        return most * self.history_spacing, most * self.input_spacing


class StepError(NamedTuple):
    """Each lane's error as a multiple of the tolerance, and how many rounds of samples it took."""

    error: Float[Array, " lanes"]
    corrections: Corrections | None
    rounds: Int[Array, ""] | int


def estimate_error(
    step: TrialStep,
    nodes: NodeValues,
    inputs: Array | None,
    grid: SampleGrid,
    steps_over_kinks: bool,
    corrects_outputs: bool,
) -> StepError:
    """Estimate a step's error.

    Args:
        step: The step.
        nodes: Its values.
        inputs: The inputs at its nodes.
        grid: Where to look for pulses.
        steps_over_kinks: Whether to excuse the part of the error that no output or later step sees.
        corrects_outputs: Whether outputs may be corrected for kinks, so that they do not see it.
    """
    step, nodes, inputs = jax.lax.stop_gradient((step, nodes, inputs))
    unsettled = jnp.where(nodes.change <= 1, 0, jnp.minimum(nodes.change, _MOST_UNSETTLED))
    if step.settings.step is not None:
        return StepError(unsettled, None, 0)
    allowed, noise, rounds = step.allowed(nodes.x, nodes.received), jnp.zeros_like(step.t0), 0
    if inputs is not None:
        noise = _noise_from_inputs(step, nodes, inputs)
        allowed += noise
    error, corrections = roughness(nodes.x) / allowed, None
    if steps_over_kinks:
        lasting = _lasting(step, error)
        if corrects_outputs:
            wanted = (error.max() > _WORTH_RESTORING) & (lasting.max() <= 1)
            corrections, unseen = restore_kinks(step, nodes, wanted)
        else:
            unseen = has_no_outputs(step)
        error = jnp.where(unseen, lasting, error)
    if inputs is not None:
        in_inputs, rounds = _input_error(step, inputs, grid)
        error += in_inputs / allowed
    in_sending, history_rounds = _sending_error(step, nodes.f, grid, noise)
    error = jnp.maximum(error, in_sending).max(0)
    return StepError(jnp.maximum(error, unsettled), corrections, rounds + history_rounds)


def _lasting(step: TrialStep, error: Float[Array, "n lanes"]) -> Float[Array, "n lanes"]:
    """The part of the polynomial's error that reaches the next step."""
    rate = abs(step.equations.decay) + step.equations.influence
    return error * jnp.minimum(step.width * rate / 2, 1)


def _input_effect(step: TrialStep) -> Float[Array, "n #lanes"]:
    """How far a unit of roughness in the inputs moves the state."""
    effect = step.width / (DEGREE + step.width * abs(step.equations.decay))
    return jnp.where(step.t0 < 0, 0, effect)


def _input_error(step: TrialStep, inputs: Array, grid: SampleGrid) -> tuple[Array, Array | int]:
    rough, rounds = roughness(inputs), 0
    if step.equations.inputs_may_pulse:
        spacing = jnp.where(step.t0 < 0, jnp.inf, grid.input_spacing)
        missed, rounds = _missed_between_nodes(step, step.inputs_at, inputs, spacing, grid.marks)
        rough = jnp.maximum(rough, missed)
    return rough * _input_effect(step), rounds


def _sending_error(
    step: TrialStep, f: Array, grid: SampleGrid, excused: Array
) -> tuple[Float[Array, "n lanes"], Array | int]:
    """What the ring's polynomials will do to the receivers, as a multiple of the tolerance."""
    equations, size, rough, rounds = step.equations, largest(f), roughness(f), 0
    effect = equations.influence * step.width / (2 * DEGREE)
    effect = jnp.minimum(effect, equations.settled_influence)
    noise = NOISE * jnp.finfo(f.dtype).eps * size
    if equations.history is not None:
        in_history = step.t0 < 0
        spacing = jnp.where(in_history, grid.history_spacing, jnp.inf)
        missed, rounds = _missed_between_nodes(step, step.history_at, f, spacing, None)
        rough = jnp.maximum(rough, missed)
        effect *= jnp.where(in_history, _JUMP_MARGIN, 1)
        noise += jnp.where(in_history, _time_noise(step, f), 0)
    return jnp.maximum(rough - noise, 0) * effect / (step.tolerance(size) + excused), rounds


def _time_noise(step: TrialStep, values: Array) -> Float[Array, "n #lanes"]:
    """How far a function of time moves within the resolution of time. No step can see less."""
    return largest(values - values[0]) * step.resolution / step.width


def _noise_from_inputs(
    step: TrialStep, nodes: NodeValues, inputs: Array
) -> Float[Array, "n lanes"]:
    """The noise in the state from sampling the inputs at rounded times."""
    noise = _time_noise(step, inputs) * _input_effect(step)
    noise = jnp.minimum(noise, _MOST_TIME_NOISE * largest(nodes.x))
    # The links pass it on to the neurons that have no input.
    share = (noise / (step.scale + negligible(noise.dtype))).max(0)
    return share * step.scale


def _missed_between_nodes(
    step: TrialStep,
    function: Callable[[Array], Array],
    values: Float[Array, "nodes n #lanes"],
    spacing: Float[Array, ""],
    marks: Float[Array, " marks"] | None,
) -> tuple[Float[Array, "n #lanes"], Int[Array, ""]]:
    """The roughness that samples of `function` show beside its `values`, and the rounds taken."""
    evenly = jnp.minimum(jnp.ceil(step.width / spacing), _MOST_SAMPLES)
    evenly = jnp.where(_WIDEST_GAP * step.width > spacing, evenly, 0).astype(jnp.int32)
    first = last = jnp.int32(0)
    if marks is not None:
        first, last = jnp.searchsorted(marks, jnp.stack([step.t0, step.t1]), method="scan_unrolled")
    count = evenly + (last - first)

    def sample(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rounds, worst = carry
        index = rounds * _SAMPLES_AT_ONCE + jnp.arange(_SAMPLES_AT_ONCE, dtype=jnp.int32)
        index = jnp.minimum(index, count - 1)
        times = step.t0 + step.width * (index.astype(step.width.dtype) + 0.5) / evenly
        if marks is not None:
            times = jnp.where(index < evenly, times, marks[first + index - evenly])
        expected = jax.vmap(interpolate, (None, 0))(values, (times - step.t0) / step.width)
        return rounds + 1, jnp.maximum(worst, largest(function(times) - expected))

    start = jnp.int32(0), jnp.zeros_like(values[0])
    rounds, worst = jax.lax.while_loop(lambda c: c[0] * _SAMPLES_AT_ONCE < count, sample, start)
    # Interpolation about doubles the noise in the values.
    return worst / 2, rounds
