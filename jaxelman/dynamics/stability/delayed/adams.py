"""Fixed steps of a delayed network and its tangents, by the exponential Adams-Moulton method.

    x(t + h) = exp(-decay h) x(t) + ∫ exp(-decay (h - s)) g(t + s) ds,  from s = 0 to h.

Here g is all that a neuron receives, and is replaced by the polynomial through its last six values.
See Hochbruck and Ostermann, Exponential integrators (2010). Delayed values come from Lagrange
interpolation in a buffer with a row for each step. If a delay is shorter than the step, the new
state is predicted by the Adams-Bashforth formula and corrected twice.

`simulate` chooses each step anew. Equal steps need no search in the past and cost a few dozen times
less, and they make the past a vector that can be orthonormalised.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ....batching.sparse import take
from ...simulate.arguments import MOST_STEPS, RunArguments
from ...simulate.equations import Links, TileEquations, UserFunction
from ...simulate.past import Past, Ring
from ...simulate.tile import RunMode, RunTile
from .feedback import feedback_links

ORDER = 6
_CORRECTIONS = 2
# Gauss's rule with 16 nodes integrates this many time constants of decay, and the rest is rounding.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_TIME_CONSTANTS = 24
_FOURTH_DIFFERENCE = 1, -4, 6, -4, 1

Vector = Float[Array, "n 1"]
# Column 0 belongs to the run itself, and the others to its tangents.
Columns = Float[Array, "n columns"]
# A row has the columns of each neuron in turn. If it were reshaped to be read, XLA would copy it.
Buffer = Float[Array, "entries columns"]


class DelayedSystem(NamedTuple):
    """One member's equations, as a tile of one lane."""

    equations: TileEquations
    feedback: Links  # those that the tangents pass along
    bias: Vector  # with any constant input
    past: Past | None
    code: Int[Array, ""]  # success, or why it cannot be run

    @classmethod
    def of(cls, mode: RunMode, given: RunArguments) -> Self:
        tile = RunTile(mode, given, None)
        constant = 0 if isinstance(given.inputs, UserFunction | None) else given.inputs
        feedback = feedback_links(tile.equations.links, len(given.bias))
        return cls(tile.equations, feedback, given.bias + constant, tile.past, tile.code[0])

    @property
    def start(self) -> Vector:
        return self.equations.initial[0]

    @property
    def longest_delay(self) -> Float[Array, ""]:
        return self.equations.reach[0]

    @property
    def longest_feedback_delay(self) -> Float[Array, ""]:
        return jnp.where(self.feedback.present, self.feedback.delays, 0).max()

    def value_and_slope(self, x: Vector) -> tuple[Vector, Vector]:
        return jax.jvp(lambda x: self.equations.activate(x[None])[0], (x,), (jnp.ones_like(x),))

    def receive(self, sent: Callable[..., Array], of_run: np.ndarray, *per_link: Array) -> Array:
        """`Links.receive` with all links for the columns `of_run`, and loops for the others."""
        links, feedback = self.equations.links, self.feedback
        if len(self.start) == 1:  # every link is a loop
            return links.receive(sent, *per_link)
        if links.share_a_delay:  # two matrix products are quicker than weights for each column
            return jnp.where(of_run, *(each.receive(sent, *per_link) for each in (links, feedback)))
        weights = jnp.where(of_run, links.weights, feedback.weights)
        return eqx.tree_at(lambda links: links.weights, links, weights).receive(sent, *per_link)

    def drive(self, times: Float[Array, " k"]) -> Float[Array, "#k n 1"]:
        """The bias and the inputs, at these times since the start."""
        if self.equations.inputs is None:
            return self.bias[None]
        now = 0 if self.past is None else self.past.time[0]
        return self.bias + self.equations.inputs((now + times)[:, None])

    def sent_before(self, ages: Float[Array, " k"], step: Array) -> Float[Array, "#k n 1"]:
        """f(x) so long before the start."""
        equations = self.equations
        if equations.history is not None:
            return equations.activate(
                equations.history(-jnp.fmin(ages, self.longest_delay)[:, None])
            )
        if self.past is None:
            return equations.baseline[None]
        # An earlier run kept the integral of f(x), which gives its mean over each step.
        ring = Ring.restore(len(self.past.starts), self.past, 1)
        ends = jnp.stack([step / 2 - ages, -step / 2 - ages])[..., None, None]
        neurons = jnp.arange(len(self.start), dtype=jnp.int32)[:, None]
        later, earlier = ring.read(neurons, *ring.locate(self.past.time[0], ends), False)
        return equations.baseline + (later - earlier) / step


class AdamsState(NamedTuple):
    """A run and its tangents between two steps."""

    buffer: Buffer  # f(x) at the earlier steps, oldest first
    x: Columns
    lost: Columns  # what rounding has dropped from x
    received: Float[Array, "order n columns"]  # g at the latest steps, newest first


class StepStatistics(NamedTuple):
    """What some steps have shown of a run, and of how well they resolve it."""

    roughness: Columns  # the sum of the squared fourth differences of each step's gain
    size: Columns  # the sum of the squares of x
    low: Float[Array, "n 3"]  # of x, f(x) and f'(x)
    high: Float[Array, "n 3"]

    @classmethod
    def empty(cls, like: Columns) -> Self:
        zeros, far = jnp.zeros_like(like), jnp.full((len(like), 3), jnp.inf, like.dtype)
        return cls(zeros, zeros, far, -far)


class Adams(NamedTuple):
    """The method's coefficients for one system and one step size."""

    system: DelayedSystem
    step: Float[Array, ""]
    is_implicit: Bool[Array, ""]
    # For each link, the age of the newest row that it reads, and the weight of each row from there.
    ages: Int[Array, "#senders 1 #rows 1"]
    taps: tuple[Float[Array, "#senders 1 #rows 1"], ...]
    corrector: tuple[Vector, ...]
    predictor: tuple[Vector, ...]

    @classmethod
    def of(cls, system: DelayedSystem, step: Array) -> Self:
        equations, links = system.equations, system.equations.links
        is_implicit = equations.shortest < step
        # A link that is absent must still read rows that were written.
        present = jnp.where(links.present, links.delays, system.longest_delay)
        delays = (present / step)[:, None]
        ages = jnp.maximum(jnp.floor(delays) - (ORDER // 2 - 1), jnp.where(is_implicit, 0, 1))

        reach = _TIME_CONSTANTS / jnp.maximum(step * equations.decay, _TIME_CONSTANTS)
        nodes, weights = (jnp.asarray(a / 2, step.dtype) for a in (_NODES + 1, _WEIGHTS))
        back = reach * nodes  # from the step's end, in steps
        kernel = step * reach * weights * jnp.exp(-step * equations.decay * back)
        corrector, predictor = (
            tuple((kernel * basis).sum(1, keepdims=True) for basis in _lagrange(back - newest))
            for newest in (0, 1)
        )
        taps = _lagrange(delays - ages)
        return cls(system, step, is_implicit, ages.astype(jnp.int32), taps, corrector, predictor)

    @property
    def rows(self) -> Int[Array, ""]:
        """How many rows of the buffer the next step may read."""
        return self._rows_within(self.system.longest_delay)

    @property
    def tangent_rows(self) -> Int[Array, ""]:
        """In how many of the latest ones the tangents count."""
        return self._rows_within(self.system.longest_feedback_delay)

    def _rows_within(self, delay: Array) -> Int[Array, ""]:
        return jnp.minimum(delay / self.step, MOST_STEPS).astype(jnp.int32) + ORDER

    @property
    def response(self) -> Vector:
        """How far a constant g of 1 moves each neuron in one step."""
        return sum(self.corrector[1:], self.corrector[0])

    def roughness(self, received: Float[Array, "order n columns"]) -> Columns:
        difference = sum(w * g for w, g in zip(_FOURTH_DIFFERENCE, received, strict=False))
        return self.response * difference

    def primed(self, buffer: Buffer, x: Columns) -> AdamsState:
        """The state at time 0, as if g had been constant before."""
        buffer = self._written(buffer, self.rows, x)
        received = self._received(buffer, self.rows - 1, jnp.int32(0))
        return AdamsState(buffer, x, jnp.zeros_like(x), jnp.stack([received] * ORDER))

    def advance(
        self, state: AdamsState, done: Array, steps: Array
    ) -> tuple[AdamsState, StepStatistics]:
        """Take steps, which add as many rows to the buffer. `done` were taken before."""

        def take_step(corrections: int, k: Array, carry: tuple) -> tuple:
            (buffer, x, lost, received), seen = carry
            row = self.rows + k
            buffer = self._written(buffer, row, x)
            gain = self._gain(self.predictor, received, x) if corrections else 0
            for _ in range(max(corrections, 1)):
                if corrections:
                    buffer = self._written(buffer, row + 1, x + gain)
                latest = [self._received(buffer, row, done + k + 1), *received[:-1]]
                gain = self._gain(self.corrector, latest, x)
            following = x + (gain - lost)  # Kahan's compensated summation, for slow neurons
            state = AdamsState(
                buffer, following, (following - x) - (gain - lost), jnp.stack(latest)
            )
            values = jnp.concatenate([x[:, :1], *self.system.value_and_slope(x[:, :1])], 1)
            return state, StepStatistics(
                seen.roughness + jnp.square(self.roughness(received)),
                seen.size + jnp.square(x),
                jnp.minimum(seen.low, values),
                jnp.maximum(seen.high, values),
            )

        # One of the loops takes no step. A `cond` would copy the buffer.
        carry = state, StepStatistics.empty(state.x)
        for corrections, applies in ((0, ~self.is_implicit), (_CORRECTIONS, self.is_implicit)):
            body = jax.tree_util.Partial(take_step, corrections)
            carry = jax.lax.fori_loop(jnp.int32(0), jnp.where(applies, steps, 0), body, carry)
        return carry

    def _gain(self, weights: tuple[Vector, ...], received: list | Array, x: Columns) -> Columns:
        """A step's change of x. In this form rounded weights do not move an equilibrium."""
        leak = self.system.equations.decay * x
        return sum(w * (g - leak) for w, g in zip(weights, received, strict=True))  # pyright: ignore

    def _written(self, buffer: Buffer, row: Array, x: Columns) -> Buffer:
        value, slope = self.system.value_and_slope(x[:, :1])
        sent = jnp.where(is_run(x), value, slope * x)
        return with_rows(buffer, sent[None], row)

    def _received(self, buffer: Buffer, row: Array, count: Array) -> Columns:
        """g one step after the time of `row`, which is `count` steps after the start."""
        size = len(self.system.start)

        def sent(neuron: Array, age: Array, *taps: Array) -> Array:
            newest = ((row + 1 - age) * size + neuron)[..., 0]
            return sum(tap * take(buffer, newest - k * size) for k, tap in enumerate(taps))  # pyright: ignore

        total = self.system.receive(sent, is_run(buffer), self.ages, *self.taps)[0]
        drive = self.system.drive(count[None].astype(buffer.dtype) * self.step)[0]
        return total + jnp.where(is_run(total), drive, 0)


def with_rows(buffer: Buffer, rows: Float[Array, "k n columns"], first: Array) -> Buffer:
    """Overwrite the rows from `first` on."""
    entries, place = rows.reshape(-1, rows.shape[-1]), first * rows.shape[1]
    return jax.lax.dynamic_update_slice_in_dim(
        buffer, entries, place, 0, allow_negative_indices=False
    )


def is_run(columns: Float[Array, "... columns"]) -> Bool[np.ndarray, " columns"]:
    """Which column belongs to the run itself."""
    return np.arange(columns.shape[-1]) == 0


def _lagrange(at: Array) -> tuple[Array, ...]:
    """The Lagrange polynomials of the nodes 0 to `ORDER - 1`."""
    nodes = range(ORDER)
    factors = [
        [(at - other) / (node - other) for other in nodes if other != node] for node in nodes
    ]
    return tuple(jnp.stack(each).prod(0) for each in factors)
