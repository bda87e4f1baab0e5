"""One step of a delayed network, as a diffrax solver.

The only undelayed term is the linear decay, so a step no longer than the shortest delay is
explicit. A longer one also hears itself, and is swept until it stops changing.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...core.results import Reason
from . import collocation
from .collocation import DEGREE, interpolate, largest, mix, node_times, roughness
from .control import Settings, Verdict, shortest_step
from .equations import System, fire
from .failures import Progress, judge
from .outputs import Corrections, Polynomial, correct_outputs, has_no_outputs
from .past import Ring

_SWEEPS, _FIXED_STEP_SWEEPS = 12, 50
_SWEEP_TOLERANCE = 0.002  # what sweeps leave undone adds up over the steps, so leave little
_NOISE = 4  # rounding errors of this many ulps are not blamed on the step
_JUMP_MARGIN = 16  # a history may jump, which costs this much more than its roughness shows


class Nodes(NamedTuple):
    """A step's values, and how far its sweeps have come.

    Attributes:
        x: The state.
        f: What it sends.
        received: The integral of the synaptic input.
        sent: The polynomial that the step's own share of that came from.
        change: How far the last sweep moved each lane, as a multiple of what is allowed.
        sweeps: How many there were.
        unsettled: Whether another would help.
    """

    x: Float[Array, "nodes n lanes"]
    f: Float[Array, "nodes n lanes"]
    received: Float[Array, "nodes n lanes"]
    sent: Float[Array, "k n lanes"]
    change: Float[Array, " lanes"]
    sweeps: Int[Array, ""]
    unsettled: Bool[Array, ""]


class Step(NamedTuple):
    """One attempt to get from `t0` to `t1`."""

    settings: Settings
    strictness: Float[Array, " lanes"]
    system: System
    ring: Ring
    t0: Float[Array, ""]
    t1: Float[Array, ""]
    y0: Float[Array, "n lanes"]
    alive: Bool[Array, " lanes"]

    @property
    def width(self) -> Float[Array, ""]:
        return self.t1 - self.t0

    @property
    def most_sweeps(self) -> int:
        return _SWEEPS if self.settings.step is None else _FIXED_STEP_SWEEPS

    def inputs(self) -> Float[Array, "nodes n #lanes"] | None:
        if self.system.inputs is None:
            return None
        times = self.t0 + node_times(self.width)
        if self.settings.switch_times.size:
            # Stay on this side of a switch at either end, however its time was rounded.
            margin = jnp.minimum(2 * shortest_step(self.t1), self.width / 2)
            times = jnp.clip(times, self.t0 + margin, self.t1 - margin)
        return self.system.inputs(jnp.where(times < 0, 0, times)[:, None])

    def solve(self, inputs: Array | None, repeat: Callable[..., Nodes]) -> Nodes:
        """Find the values at the nodes. `repeat` is the loop that sweeps them."""
        system, width, y0 = self.system, self.width, self.y0
        times = node_times(width)
        offsets = system.links.offsets(times)
        present = fire(system.activation, y0[None])[0]
        received = system.links.from_ring(self.ring, self.t0, offsets, present - system.baseline)
        gain = received - received[0] + times[:, None, None] * (system.forcing - system.decay * y0)
        if inputs is not None:
            gain += width * mix(collocation.TO_RUNNING_INTEGRAL, inputs)
        damp = collocation.decay_filter(width * system.decay)

        def respond(gain: Array) -> tuple[Array, Array]:
            x = jnp.where(self.alive, y0 + damp(gain), 0)
            return x, fire(system.activation, x)

        def sweep(last: Nodes) -> Nodes:
            sent = width * mix(collocation.TO_INTEGRAL, last.f - present)
            own = system.links.from_step(sent, width, offsets)
            x, f = respond(gain + own)
            allowed = self.allowed(x, received, _SWEEP_TOLERANCE)
            change = jax.lax.stop_gradient((largest(x - last.x) / allowed).max(0))
            converging = (change > 1) & ((last.sweeps == 0) | (change < 2 * last.change))
            return Nodes(x, f, received + own, sent, change, last.sweeps + 1, converging.any())

        nothing = jnp.zeros((DEGREE + 2, *y0.shape), y0.dtype)
        implicit = (width > system.shortest) & (self.t0 >= 0)
        first = Nodes(*respond(gain), received, nothing, nothing[0, 0], jnp.int32(0), implicit)
        return repeat(sweep, first, self.most_sweeps)

    def copy_history(self, nodes: Nodes) -> Nodes:
        """Before time 0, a step only writes the history into the ring."""
        system, before = self.system, self.t0 < 0
        if system.history is None:
            return nodes
        just_before_zero = -jnp.finfo(self.y0.dtype).eps * self.width
        times = jnp.minimum(self.t0 + node_times(self.width), just_before_zero)
        f = fire(system.activation, jnp.where(self.alive, system.history(times[:, None]), 0))
        x = jnp.where(before, self.y0, nodes.x)
        return nodes._replace(x=x, f=jnp.where(before, f, nodes.f))

    def allowed(self, x: Array, received: Array, fraction: float = 1) -> Float[Array, "n lanes"]:
        """A fraction of the tolerance, and the rounding noise that no step could remove."""
        size = largest(x)
        passed_on = abs(received[0]) / (1 + self.width * abs(self.system.decay) / DEGREE**2)
        noise = _NOISE * jnp.finfo(x.dtype).eps * jnp.maximum(size, passed_on)
        return fraction * self.strictness * self.settings.tolerance(size) + noise

    def sending_error(self, f: Array) -> Float[Array, "n lanes"]:
        """What the ring's polynomials will do to the receivers, as a multiple of the tolerance."""
        system, size = self.system, largest(f)
        effect = jnp.minimum(system.influence * self.width / (2 * DEGREE), system.settled_influence)
        if system.history is not None:
            effect *= jnp.where(self.t0 < 0, _JUMP_MARGIN, 1)
        noise = _NOISE * jnp.finfo(f.dtype).eps * size
        tolerance = self.strictness * self.settings.tolerance(size)
        return jnp.maximum(roughness(f) - noise, 0) * effect / tolerance

    def input_error(self, inputs: Array) -> Float[Array, "n #lanes"]:
        effect = self.width / (DEGREE + self.width * abs(self.system.decay))
        return jnp.where(self.t0 < 0, 0, roughness(inputs) * effect)

    def lasting(self, error: Float[Array, "n lanes"]) -> Float[Array, "n lanes"]:
        """The part of the polynomial's error that reaches the next step."""
        return error * jnp.minimum(
            self.width * (abs(self.system.decay) + self.system.influence) / 2, 1
        )

    def restore_kinks(self, nodes: Nodes, wanted: Array) -> tuple[Corrections, Bool[Array, ""]]:
        """Find at the outputs the kinks that the polynomial smooths over, if there is room.

        They all come from the integral of the synaptic input, which is known between the nodes too.
        """
        system, width = self.system, self.width
        present = nodes.f[0] - system.baseline
        share = 1 / (1 + (width * system.decay / 8) ** 2)  # a stiff decay hides a kink

        def missing(time: Array) -> Array:
            offsets = system.links.offsets((time - self.t0)[None])
            exact = system.links.from_ring(self.ring, self.t0, offsets, present)
            exact += jax.lax.cond(
                nodes.sweeps > 0,
                lambda: system.links.from_step(nodes.sent, width, offsets),
                lambda: jnp.zeros_like(exact),
            )
            return share * (exact[0] - interpolate(nodes.received, (time - self.t0) / width))

        return correct_outputs(missing, self.settings.ts, self.t0, self.t1, wanted, self.y0)


class Collocation(diffrax.AbstractSolver):
    """Radau collocation on the integral form of the equations. `args` is the `System`.

    Attributes:
        settings: The tolerances and limits.
        strictness: A factor on each lane's tolerances.
        differentiated: Whether the run is for a derivative.
        reversible: Whether the step must allow reverse-mode differentiation.
        excuses_kinks: Whether to step over the kinks that no output shows, as there are too many.
    """

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = Polynomial

    settings: Settings
    strictness: Float[Array, " lanes"]
    differentiated: bool = eqx.field(static=True)
    reversible: bool = eqx.field(static=True)
    excuses_kinks: bool = eqx.field(static=True)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Progress:
        raise NotImplementedError("the history decides the first state: pass it as solver_state")

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        raise NotImplementedError("a delayed network has no vector field of the present state")

    def step(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        args: Any,
        solver_state: Progress,
        made_jump: Any,
    ) -> tuple[Array, Verdict, dict[str, Any], Progress, diffrax.RESULTS]:
        system: System = args
        ring = solver_state.ring.forget(t0, system.reach.max())
        alive = solver_state.code == Reason.success
        step = Step(self.settings, self.strictness, system, ring, t0, t1, y0, alive)
        inputs = step.inputs()
        nodes = step.copy_history(step.solve(inputs, _scan if self.reversible else _loop))
        error, corrections = self._estimate(step, nodes, inputs)
        progress = solver_state._replace(ring=ring)
        verdict, progress = judge(self.settings, system, progress, (t0, t1), nodes.x[-1], error)
        # Let the step grow no further once it uses most of its sweeps.
        strain = (nodes.sweeps.astype(y0.dtype) / step.most_sweeps) ** DEGREE
        return (
            jnp.where(progress.code == Reason.success, nodes.x[-1], 0),
            verdict._replace(error=jnp.maximum(verdict.error, strain)),
            {"x": nodes.x, "corrections": corrections},
            progress._replace(ring=ring.append(t0, step.width, nodes.f - system.baseline)),
            diffrax.RESULTS.successful,
        )

    def _estimate(
        self, step: Step, nodes: Nodes, inputs: Array | None
    ) -> tuple[Float[Array, " lanes"], Corrections | None]:
        """Each lane's error, as a multiple of the tolerance."""
        unsettled = jnp.where(nodes.change <= 1, 0, jnp.minimum(nodes.change, 10))
        if self.settings.step is not None:
            return unsettled, None
        allowed = step.allowed(nodes.x, nodes.received)
        error, corrections = roughness(nodes.x) / allowed, None
        if self.excuses_kinks:
            lasting = step.lasting(error)
            if self.differentiated:
                unseen = has_no_outputs(self.settings.ts, step.t0, step.t1)
            else:
                wanted = (error.max() > 0.5) & (lasting.max() <= 1)
                corrections, unseen = step.restore_kinks(nodes, wanted)
            error = jnp.where(unseen, lasting, error)
        if inputs is not None:
            error += step.input_error(inputs) / allowed
        error = jnp.maximum(error, step.sending_error(nodes.f))
        return jnp.maximum(error.max(0), unsettled), corrections


def _loop(sweep: Callable[[Nodes], Nodes], first: Nodes, most: int) -> Nodes:
    return jax.lax.while_loop(lambda nodes: nodes.unsettled & (nodes.sweeps < most), sweep, first)


def _scan(sweep: Callable[[Nodes], Nodes], first: Nodes, most: int) -> Nodes:
    """`_loop` in a form that allows reverse mode."""

    def if_unsettled(function: Callable[[Nodes], Nodes], nodes: Nodes) -> Nodes:
        # Under vmap a plain condition would run both branches.
        return jax.lax.cond(eqxi.unvmap_any(nodes.unsettled), function, lambda same: same, nodes)

    def once(nodes: Nodes, _: None) -> tuple[Nodes, None]:
        return if_unsettled(sweep, nodes), None

    return if_unsettled(
        lambda nodes: jax.lax.scan(eqx.filter_checkpoint(once), nodes, length=most)[0], first
    )
