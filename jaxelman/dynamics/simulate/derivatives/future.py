"""The adjoint's ring: the cotangent of the synaptic input over the steps already swept.

A step reads only the integral of that input from each node to the next. So the cotangent is a step
function of time, a_i(t), with one value for each of those intervals. What neuron j sent during a
step reached neuron i one delay later, and it is a polynomial in the position p within the step. So
all that the step needs from the future are the moments

    m_ikj = ∫ a_i(t + delay_ij) d(p^k),  over the step,  for k = 1 to DEGREE + 1.

They are gathered. Transposing the run's reads would scatter, which is several times slower.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ....batching.sparse import take
from ..collocation import DEGREE, node_times

POWERS = DEGREE + 1
_INTERVALS_AT_ONCE = 8  # a step overlaps six if the later ones are as long
_SPARE_STEPS = 3  # beyond those in the run's ring: one at each end, and the zeros after the run


class Future(NamedTuple):
    """The intervals, numbered from the end of the run backwards, and stored modulo their room.

    Attributes:
        starts: When the step of each interval starts.
        ends: When the interval ends, from that start. The sum would lose digits in a long run.
        values: The cotangent.
        count: How many intervals have been opened.
        at_end: For each link, the interval in which the end of the present step arrives.
        at_start: Likewise its start, once the moments are gathered.
        moments: Those of the present step, likewise.
        receivers: The neuron of each of their rows, of which sparse links may have more than n.
    """

    starts: Float[Array, " room"]
    ends: Float[Array, " room"]
    values: Float[Array, "room n lanes"]
    count: Int[Array, ""]
    at_end: Int[Array, "#rows #senders #lanes"]
    at_start: Int[Array, "#rows #senders #lanes"]
    moments: Float[Array, "rows powers #senders lanes"]
    receivers: Int[Array, " rows"]

    @classmethod
    def empty(
        cls, capacity: int, state: Float[Array, "n lanes"], delays: Array, receivers: Array
    ) -> Self:
        size, lanes = state.shape
        times = jnp.zeros(DEGREE * (capacity + _SPARE_STEPS), state.dtype)
        values = jnp.zeros((len(times), size, lanes), state.dtype)
        last = jnp.full(delays.shape, DEGREE - 1, jnp.int32)
        moments = jnp.zeros((len(receivers), POWERS, delays.shape[1], lanes), state.dtype)
        return cls(times, times, values, jnp.int32(DEGREE), last, last, moments, receivers)

    def opened(self, start: Array, width: Array) -> Self:
        """Go back one step. Its intervals hold zeros as yet."""
        future = self._replace(count=self.count + DEGREE, at_end=self.at_start)
        starts = future._write(self.starts, jnp.full(DEGREE, start))
        ends = future._write(self.ends, node_times(width)[:0:-1])
        zeros = jnp.zeros_like(self.values[:DEGREE])
        return future._replace(starts=starts, ends=ends).holding(zeros)

    def holding(self, values: Float[Array, "intervals n lanes"]) -> Self:
        """With these values in the present step's intervals, the latest first."""
        return self._replace(values=self._write(self.values, values))

    def gathered(self, start: Array, width: Array, delays: Array) -> Self:
        """With the present step's moments."""
        ahead = np.arange(_INTERVALS_AT_ONCE + 1, dtype=np.int32).reshape(-1, 1, 1, 1)

        def gather(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            moments, first, upper, rounds, _ = carry
            slots = self._slot(first + ahead)
            sent = (take(self.starts, slots) - start) + take(self.ends, slots) - delays
            sent = jnp.where(first + ahead < self.count, sent, -1)
            edges = jnp.where(ahead == 0, upper, jnp.clip(sent * (2 / width) - 1, -1, 1))
            powers = _powers(edges)
            moments = jnp.where(rounds == 0, 0, moments)
            for interval, change in enumerate(powers[:-1] - powers[1:]):
                moments += change * self.read(first + interval)
            passed = jnp.asarray(sum((row > 0).astype(np.int32) for row in sent[1:]))
            has_more = (passed == _INTERVALS_AT_ONCE).any()
            return moments, first + passed, edges[-1], rounds + 1, has_more

        carry = self.moments, self.at_end, jnp.ones_like(delays), jnp.int32(0), jnp.array(True)
        moments, at_start, *_ = jax.lax.while_loop(lambda carry: carry[-1], gather, carry)
        return self._replace(moments=moments, at_start=at_start)

    def read(self, intervals: Array) -> Float[Array, "rows 1 #senders lanes"]:
        """The cotangent that each link meets in an interval of its own."""
        _, size, lanes = self.values.shape
        rows = self._slot(intervals) * size + self.receivers[:, None, None]
        if rows.shape[-1] == 1:
            return take(self.values.reshape(-1, lanes), rows[:, None, :, 0])
        return take(self.values.ravel(), rows[:, None] * lanes + jnp.arange(lanes, dtype=np.int32))

    def _slot(self, intervals: Array) -> Array:
        return jax.lax.rem(intervals, np.int32(len(self.starts)))

    def _write(self, array: Array, new: Array) -> Array:
        at = self._slot(self.count - DEGREE)
        return jax.lax.dynamic_update_slice_in_dim(array, new, at, 0, allow_negative_indices=False)


def _powers(p: Float[Array, "k n senders lanes"]) -> Float[Array, "k n powers senders lanes"]:
    """p^1 to p^POWERS by repeated squaring, which unlike `stack` fuses with its neighbours."""
    exponents, square = jnp.arange(1, POWERS + 1, dtype=np.int32)[:, None, None], p[:, :, None]
    result = jnp.ones_like(square)
    for bit in range(POWERS.bit_length()):
        result, square = result * jnp.where(exponents & (1 << bit), square, 1), square * square
    return result
