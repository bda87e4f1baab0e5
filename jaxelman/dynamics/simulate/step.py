"""One step: five-stage Radau IIA collocation on the integral form of the equations,

    x(t) = x(t0) + ∫ [-decay x(s) + W f(x(s - delays)) + bias + input(s)] ds,  from t0 to t.

See Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.5, and for delays
Guglielmi and Hairer, Implementing Radau IIA methods for stiff delay differential equations (2001).

We depart from them in two ways. The synaptic input is integrated exactly from the ring of past
steps, so a kink between two nodes counts in full. And there is no Newton iteration: the only
undelayed term is the linear decay, so a step no longer than the shortest delay is explicit. A
longer one reads its own result, so it is iterated to a fixed point.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from . import collocation
from .collocation import DEGREE, largest, mix, node_times
from .control import RunSettings, time_resolution
from .equations import TileEquations
from .past import COEFFICIENTS, Ring

# The most for one step. A fixed step gets more, as it cannot be shortened instead.
_ITERATIONS, _FIXED_STEP_ITERATIONS = 12, 50
_ITERATION_TOLERANCE = 0.002  # of the step's tolerance, since these errors add up over the steps
NOISE = 4  # rounding errors of this many ulps are not blamed on the step
# A neuron's error is also held below this many tolerances, and this share, of its own scale.
_SCALE_TOLERANCES, _MOST_SCALE_TOLERANCE = 100, 0.01
_SCALE_NOISE = 32  # but never below this many ulps of the values that it is summed from


class NodeValues(NamedTuple):
    """A step's values, and how far their fixed-point iteration has come.

    Attributes:
        x: The state.
        f: Its activation f(x), which is what the neurons send.
        received: The integral of the synaptic input.
        sent: The integral of f(x) - f(x(t0)) within the step, as the polynomial that was last read.
        change: How far the last iteration moved each lane, as a multiple of what is allowed.
        iterations: How many there were.
        unsettled: Whether another would help.
    """

    x: Float[Array, "nodes n lanes"]
    f: Float[Array, "nodes n lanes"]
    received: Float[Array, "nodes n lanes"]
    sent: Float[Array, "k n lanes"]
    change: Float[Array, " lanes"]
    iterations: Int[Array, ""]
    unsettled: Bool[Array, ""]


class TrialStep(NamedTuple):
    """One attempt to get from `t0` to `t1`.

    Attributes:
        alive: The lanes that have not failed.
        scale: How far each neuron has moved or been driven since the run began. Near an unstable
            equilibrium an error matters in proportion to this, however far below `atol` it is.
    """

    settings: RunSettings
    equations: TileEquations
    ring: Ring
    t0: Float[Array, ""]
    t1: Float[Array, ""]
    y0: Float[Array, "n lanes"]
    alive: Bool[Array, " lanes"]
    scale: Float[Array, "n lanes"]

    @property
    def width(self) -> Float[Array, ""]:
        return self.t1 - self.t0

    @property
    def resolution(self) -> Float[Array, ""]:
        return time_resolution(jnp.maximum(abs(self.t0), abs(self.t1)))

    @property
    def most_iterations(self) -> int:
        return _ITERATIONS if self.settings.step is None else _FIXED_STEP_ITERATIONS

    def inputs_at(self, times: Float[Array, " k"]) -> Float[Array, "k n #lanes"]:
        assert self.equations.inputs is not None
        times = self._between_switches(times)
        return self.equations.inputs(jnp.where(times < 0, 0, times)[:, None])

    def history_at(self, times: Float[Array, " k"]) -> Float[Array, "k n lanes"]:
        """What the history sends."""
        assert self.equations.history is not None
        just_before_zero = -jnp.finfo(self.y0.dtype).eps * self.width
        times = jnp.minimum(self._between_switches(times), just_before_zero)
        return self.equations.activate(
            jnp.where(self.alive, self.equations.history(times[:, None]), 0)
        )

    def _between_switches(self, times: Float[Array, " k"]) -> Float[Array, " k"]:
        """Stay on this step's side of a switch at either end, however its time was rounded."""
        switches = self.settings.switch_times
        if not switches.size:
            return times
        index = jnp.searchsorted(switches, self.t0 + self.width / 2, method="scan_unrolled")
        bounds = jnp.pad(switches, 1, constant_values=(-jnp.inf, jnp.inf))
        margin = jnp.minimum(2 * self.resolution, self.width / 2)
        return jnp.clip(times, bounds[index] + margin, bounds[index + 1] - margin)

    def solve(self, inputs: Array | None) -> tuple["TrialStep", NodeValues]:
        """Find the values at the nodes, and widen the scale to cover them."""
        equations, links, width, y0 = self.equations, self.equations.links, self.width, self.y0
        times = node_times(width)
        offsets = links.offsets(times)
        present = equations.activate(y0[None])[0]
        received = links.from_ring(self.ring, self.t0, offsets, present - equations.baseline)
        slope = equations.forcing - equations.decay * y0
        rise = received - received[0] + times[:, None, None] * slope
        if inputs is not None:
            rise += width * mix(collocation.TO_RUNNING_INTEGRAL, inputs)
        damp = collocation.decay_filter(width * equations.decay)

        def respond(rise: Array) -> tuple[Array, Array]:
            """x and f(x), given how far x would rise if its decay term stayed as at `t0`."""
            x = jnp.where(self.alive, y0 + damp(rise), 0)
            return x, equations.activate(x)

        x, f = respond(rise)
        if equations.history is not None:
            # Before time 0, a step only writes the history into the ring.
            x = jnp.where(self.t0 < 0, y0, x)
            f = jnp.where(self.t0 < 0, self.history_at(self.t0 + times), f)
        step = self._replace(scale=equations.widened_scale(self.scale, x, f, inputs))

        def iterate(last: NodeValues) -> NodeValues:
            sent = width * mix(collocation.TO_INTEGRAL, last.f - present)
            own = links.from_step(sent, width, offsets)
            x, f = respond(rise + own)
            allowed = step.allowed(x, received, _ITERATION_TOLERANCE)
            change = jax.lax.stop_gradient((largest(x - last.x) / allowed).max(0))
            is_diverging = (last.iterations > 0) & ~(change < 2 * last.change)
            unsettled = ((change > 1) & ~is_diverging).any()
            return NodeValues(x, f, received + own, sent, change, last.iterations + 1, unsettled)

        nothing = jnp.zeros((COEFFICIENTS, *y0.shape), y0.dtype)
        is_implicit = (width > equations.shortest) & (self.t0 >= 0)
        first = NodeValues(x, f, received, nothing, nothing[0, 0], jnp.int32(0), is_implicit)
        return step, jax.lax.while_loop(
            lambda nodes: nodes.unsettled & (nodes.iterations < self.most_iterations),
            iterate,
            first,
        )

    def tolerance(self, size: Float[Array, "n lanes"]) -> Float[Array, "n lanes"]:
        """The error allowed in values of this size. It is positive, so that it can divide."""
        relative = _scale_tolerance(self.settings) * self.scale
        return jnp.minimum(self.settings.tolerance(size), relative) + negligible(size.dtype)

    def allowed(self, x: Array, received: Array, fraction: float = 1.0) -> Float[Array, "n lanes"]:
        """A fraction of the tolerance, and the rounding noise that no step could remove."""
        size = largest(x)
        rounded = abs(received[0])
        if x.dtype == jnp.float32:
            # The times at which the ring is read are rounded too, which shows after a long delay.
            synaptic_input = abs(received[-1] - received[0]) / self.width
            rounded = jnp.maximum(rounded, synaptic_input * self.equations.reach / 2)
        passed_on = rounded / (1 + self.width * abs(self.equations.decay) / DEGREE**2)
        noise = NOISE * jnp.finfo(x.dtype).eps * jnp.maximum(size, passed_on)
        return fraction * self.tolerance(size) + noise


def negligible(dtype: jnp.dtype) -> float:
    """A size well clear of underflow, below which nothing is resolved."""
    return float(jnp.finfo(dtype).tiny) ** 0.8


def first_scale(settings: RunSettings, equations: TileEquations) -> Float[Array, "n lanes"]:
    """The scale whose tolerance is the rounding noise of the starting values."""
    values = jnp.broadcast_arrays(*equations.initial, equations.baseline)
    size = largest(jax.lax.stop_gradient(jnp.stack(values)))
    return _SCALE_NOISE * jnp.finfo(size.dtype).eps * size / _scale_tolerance(settings)


def _scale_tolerance(settings: RunSettings) -> Float[Array, ""]:
    looser = jnp.maximum(settings.rtol, settings.atol)
    return jnp.minimum(_SCALE_TOLERANCES * looser, _MOST_SCALE_TOLERANCE)
