"""Simulate a delayed network. `step.py` describes the method."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ...batching.batches import Batch, take_members
from ...batching.hardware.shards import on_own_devices
from ...core.checks import Numbers, float_dtype, is_concrete, require
from ...core.contexts import standard_modes
from ...core.results import Result, fill_failures, warn_of_failures
from ...models.delayed import AbstractDelayedNetwork, require_delayed
from .arguments import FunctionOfTime, as_batch, as_capacity, as_settings
from .derivatives.primitive import solve_differentiably
from .job import capacity_for_given_step, solve
from .past import Past
from .tile import RunMode, RunOutcome


class Run(eqx.Module):
    """What `simulate` returns. Index it to pick members of a batch.

    Attributes:
        ts: The output times.
        ys: The state at each of them. A member that failed holds NaN, or `fill`.
        success: Whether each member reached the end within the tolerance.
        result: Why not, if not.
        steps: How many steps each member took. Neighbours in a batch share their step sizes.
        past: What a later call needs to continue the run, if it is resumable.

    Example:
        ```python
        neuron = je.DelayedNetwork.from_weights([[-2.0]], delays=2.0)
        run = je.simulate(neuron, history=[[0.5], [-0.5]], ts=[1, 2])
        assert run.success.all() and run.ys.shape == (2, 2, 1)
        assert np.allclose(run[0].ys, -run[1].ys)
        ```
    """

    ts: Float[Array, "*#batch times"]
    ys: Float[Array, "*batch times n"]
    success: Bool[Array, "*batch"]
    result: Result
    steps: Int[Array, "*batch"]
    past: Past | None

    def __getitem__(self, index: object) -> "Run":
        return take_members(self, self.success.shape, index, shared=("ts",))

    def __repr__(self) -> str:
        if not (isinstance(self.ys, jax.Array | np.ndarray) and is_concrete(self)):
            return f"Run(ys={self.ys})"
        *batch, times, size = self.ys.shape
        members = f" for a batch of shape {tuple(batch)}" if batch else ""
        return (
            f"Run of {size} neurons{members} to t = {np.max(self.ts):g}: {times} outputs, "
            f"{np.max(self.steps)} steps, {self.result}"
        )


@standard_modes
def simulate(
    network: AbstractDelayedNetwork,
    history: Numbers | FunctionOfTime | Run,
    ts: Numbers,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    inputs: Numbers | FunctionOfTime | None = None,
    *,
    switch_times: Numbers | None = None,
    initial_state: Numbers | None = None,
    resumable: bool | None = None,
    step: ArrayLike | None = None,
    max_step: ArrayLike | None = None,
    max_steps: int = 10_000_000,
    capacity: int | None = None,
    fill: ArrayLike = np.nan,
    progress: bool | None = None,
) -> Run:
    """Integrate a delayed network from time 0, or from the end of an earlier run.

    Leading axes of the network's arrays, the history, the initial state and the inputs are batch
    axes. Derivatives, forward and reverse, reach all of them, the times, and whatever a function
    closes over.

    Args:
        network: A `DelayedNetwork` or a `MAM`.
        history: The state up to time 0: a constant (..., n), or a JAX function of one time t <= 0.
            Or a resumable `Run`, to continue it.
        ts: The output times, in increasing order. The last one ends the run.
        rtol: The relative tolerance: 1e-6 by default, or 1e-5 in float32.
        atol: The absolute tolerance: 1e-7 by default, or 1e-5 in float32.
        inputs: A JAX function of one time t, or a constant (..., n). With `switch_times` an array
            is (..., len(switch_times) + 1, n): the values before, between and after the switches.
        switch_times: When the inputs or the history jump or bend, in increasing order. Steps end
            there.
        initial_state: The state at the start, if it jumps away from the history.
        resumable: Keep what is needed to continue the run. A continued run does so by default.
        step: A fixed step, which turns error control off.
        max_step: The longest step. A run that cannot keep to it fails.
        max_steps: The most steps that a member may need, rejected ones included.
        capacity: How many steps the history buffer holds. They must span the longest delay. By
            default it grows as needed, to 65,536 steps, or to 4,096 under `jit`.
        fill: What a failed member holds in place of NaN. Pass 0.0 for use in a loss.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Run`, with `ys` of shape (..., len(ts), n).

    Example:
        ```python
        neuron = je.DelayedNetwork.from_weights([[-2.0]], delays=2.0)  # x' = -x - 2 tanh x(t - 2)
        run = je.simulate(neuron, history=[[0.5], [-0.5]], ts=[1, 2])
        rest = -2 * np.tanh(0.5)  # where it heads while it still receives its history
        assert np.allclose(run.ys[0, :, 0], rest + (0.5 - rest) * np.exp(-run.ts), atol=1e-5)
        ```
    """
    require_delayed(network)
    if np.ndim(fill):
        raise ValueError(f"fill has shape {np.shape(fill)}, but one number was expected")
    dtype = float_dtype(network, history, initial_state, inputs)
    settings = as_settings(ts, switch_times, rtol, atol, step, max_step, max_steps, dtype)
    start = end_of(history, settings.ts) if isinstance(history, Run) else history
    batch = as_batch(network, start, initial_state, inputs, settings)
    resumable = isinstance(start, Past) if resumable is None else bool(resumable)
    mode = RunMode(
        activation=network.activation if network.activation.is_built_in else None,
        resumable=resumable,
        capacity=as_capacity(capacity),
        least_capacity=capacity_for_given_step(batch, settings, resumable),
    )
    outcome = on_own_devices(_solve, mode, progress, batch)
    ys, success = outcome.ys, outcome.success
    if not (is_concrete(success) and np.asarray(success).all()):
        ys = fill_failures(ys, success, jax.lax.stop_gradient(jnp.asarray(fill, dtype)))
    run = Run(settings.ts, ys, success, Result(outcome.code), outcome.steps, outcome.past)
    warn_of_failures("simulate", run.result)
    return run


def _solve(mode: RunMode, progress: bool | None, batch: Batch) -> RunOutcome:
    if is_concrete(batch.arrays):
        return solve(mode, batch, progress)
    return solve_differentiably(mode, batch)


def end_of(run: Run, ts: Float[Array, " times"]) -> Past:
    """What continues `run` to the times `ts`."""
    if run.past is None:
        raise ValueError("history is a run that cannot be continued; make it with resumable=True")
    if is_concrete(run.ts):
        end = np.asarray(run.ts).max()
        rounded_down = end * (1 - 4 * np.finfo(ts.dtype).eps)
        require("ts", ts, lambda ts: ts >= rounded_down, f"{end} or later, where the run ended")
    return run.past
