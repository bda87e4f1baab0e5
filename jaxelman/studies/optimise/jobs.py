"""A descent for each member of a batch, as a job that pauses every so many steps."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from ...batching.batches import Batch
from ...batching.compiling.workload import step_flops
from ...batching.jobs import FINISHED, SLICE_FLOPS, AbstractJob, Cost, Work
from ...batching.tiles import own_bytes
from ...core.checks import float_dtype
from ...core.contexts import is_transformed
from ...models.base import AbstractNetwork
from .descent import Descent


def network_step_flops(network: AbstractNetwork) -> int:
    """The operations in one step of one network, which `trace_network` has traced."""
    inputs = np.zeros((1, network.in_size or 1), float_dtype(network))
    return step_flops(Batch.of(network=(network, None), inputs=(inputs, 2)))


class PausedDescents(NamedTuple):
    """A member's descents, one from each of its starts, and the steps that they have had."""

    descents: Descent
    steps: Int[Array, "*batch"]


@dataclasses.dataclass(frozen=True)
class AbstractDescentJob(AbstractJob):
    """A subclass says what one slice of one member is."""

    step_flops: int  # of one step of all of a member's descents
    most_steps: int
    slice_steps: int

    @classmethod
    def sized(cls, step_flops: int, most_steps: int) -> Self:
        """Within a caller's transformation Python gets no turn, so one slice does it all."""
        steps = most_steps if is_transformed() else max(SLICE_FLOPS // step_flops, 1)
        return cls(step_flops, most_steps, min(steps, most_steps))

    @abc.abstractmethod
    def member_slice(
        self, paused: PausedDescents | None, *arguments: Any, **named: Any
    ) -> tuple[PyTree, PausedDescents, Bool[Array, ""]]:
        """Start, or go on, for at most `slice_steps`. The batch's arguments come by name.

        Returns:
            The answer so far, the descents, and whether they need more steps.
        """

    def cost(self, batch: Batch) -> Cost:
        flops, first_flops = self.most_steps * self.step_flops, self.slice_steps * self.step_flops
        return Cost(2 * own_bytes(batch), flops, first_flops)

    def begin(self, batch: Batch) -> Work:
        return self._resume(batch, Work(None))

    @property
    def stages(self) -> tuple[Callable[[Batch, Work], Work], ...]:
        return (self._resume,) if self.slice_steps < self.most_steps else ()

    def _resume(self, batch: Batch, work: Work) -> Work:
        answer, paused, goes_on = batch.extend("paused", work.notes).map(self.member_slice)
        if not self.stages:
            return Work(answer)
        done = jnp.where(goes_on, paused.steps / self.most_steps, 1)
        return Work(answer, jnp.where(goes_on, 1, FINISHED), paused, done)
