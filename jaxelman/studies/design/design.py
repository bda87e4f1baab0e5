"""Find the periodic input that gives a wanted steady response."""

import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ...batching.batches import Batch, take_members
from ...core.checks import as_array, as_count, is_concrete, key_or_default, require
from ...core.contexts import standard_modes
from ...core.results import NumericalWarning, warn
from ...dynamics.orbits.orbit import Orbit
from ...models.base import AbstractNetwork
from .arguments import as_problem
from .search import Budget, search

_SECOND_ORDER_STEPS, _FIRST_ORDER_STEPS = 4000, 8000
_DEFAULT_RTOL = {8: 1e-10, 4: 2e-6}  # by the bytes of a float: about what an orbit is solved to


class Design(eqx.Module):
    """What `design_input` returns. Index it to pick members of a batch.

    Attributes:
        inputs: One period of the best input found. It keeps every limit.
        orbit: The network's steady response to it, sought from rest.
        loss: The loss of that orbit: by default its mean squared distance from the target.
            It is infinite if no orbit was found.
        stable: Whether the orbit is stable, and a run from rest was seen to reach it.
        exponent: Its leading Floquet exponent per step.
        target: The target, with NaN where the mask is zero. None for a loss of your own.
        steps: How many steps the search took. At `max_steps`, more might lower the loss.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]])
        design = je.design_input(neuron, [0.5, -0.5], key=jax.random.key(0))
        assert design.stable and design.loss < 1e-10
        ```
    """

    inputs: Float[Array, "*batch period r"]
    orbit: Orbit
    loss: Float[Array, "*batch"]
    stable: Bool[Array, "*batch"]
    exponent: Float[Array, "*batch"]
    target: Float[Array, "*batch period m"] | None
    steps: Int[Array, "*batch"]

    def __getitem__(self, index: Any) -> "Design":
        return take_members(self, self.loss.shape, index)

    def __repr__(self) -> str:
        if not (isinstance(self.loss, jax.Array) and is_concrete(self)):
            return eqx.tree_pformat(self)
        loss, verdict = "loss", "stable and reached from rest"
        if self.loss.ndim:
            loss, verdict = "worst loss", f"{self.stable.sum()} of {self.stable.size} {verdict}"
        elif not self.orbit.success:
            verdict = "no orbit was found"
        elif not self.stable:
            verdict = "not reached from rest" if self.exponent < 0 else "not stable"
        return f"Design(inputs {self.inputs.shape}, {loss} {self.loss.max():.3g}, {verdict})"


@standard_modes
def design_input(
    network: AbstractNetwork,
    target: Any = None,
    bounds: tuple[Any, Any] | None = None,
    *,
    key: PRNGKeyArray | None = None,
    power: Any = None,
    band: int | tuple[int, int] | None = None,
    mask: Any = None,
    loss: Callable[[Orbit, Float[Array, "period r"]], Float[Array, ""]] | None = None,
    period: int | None = None,
    initial: Any = None,
    restarts: int = 4,
    rtol: ArrayLike | None = None,
    max_steps: int | None = None,
    progress: bool | None = None,
) -> Design:
    """Find the periodic input whose steady response matches `target`, or minimises `loss`.

    An input whose orbit is stable and reached from rest is preferred to any other. Batch axes of
    the network, the target, the mask and `initial` broadcast, and the limits are shared.

    Args:
        network: Any discrete network.
        target: One period of the outputs, (..., N, m). A vector is one channel.
        bounds: `(low, high)`. Each is a number, one for each channel, an (N, r) array, or None.
        key: A JAX random key, for the restarts. The default is `jax.random.key(0)`.
        power: An upper limit on `mean(inputs ** 2)`.
        band: The highest harmonic in the input, or `(lowest, highest)`. Harmonic 0 is the mean.
        mask: Which entries of the target count, or how much. It broadcasts to the target, which
            may hold NaN where it is zero.
        loss: In place of a target, a JAX function `loss(orbit, inputs)` to minimise.
        period: The period N, if there is no `target` or `initial` to take it from.
        initial: An input (..., N, r) from which the first restart begins.
        restarts: How many searches run side by side, each from another input.
        rtol: The search ends once the root mean square of the error is this share of the
            target's. The default is 1e-10, or 2e-6 in float32.
        max_steps: The most optimiser steps. The default is 4,000 of Levenberg-Marquardt, or 8,000
            of L-BFGS for a loss of your own or a large problem.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        A `Design`. A target that is out of reach gets the best input found, with its true loss.

    Example:
        ```python
        neuron, target = je.Elman.from_weights([[0.5]], [[1.0]]), np.array([0.5, -0.5])
        design = je.design_input(neuron, target, bounds=(-1, 1))
        assert np.allclose(design.inputs[:, 0], np.arctanh(target) + 0.5 * target, atol=1e-5)
        ```
    """
    key = key_or_default(key)
    problem, initial = as_problem(network, target, mask, loss, period, initial, bounds, power, band)
    dtype = problem.limits.low.dtype
    rtol = as_array("rtol", _DEFAULT_RTOL[dtype.itemsize] if rtol is None else rtol, (), dtype)
    require("rtol", rtol, lambda rtol: rtol >= 0, "zero or more")
    if max_steps is None:
        max_steps = _SECOND_ORDER_STEPS if problem.second_order else _FIRST_ORDER_STEPS
    budget = Budget(np.int32(as_count("max_steps", max_steps)), key, rtol)
    batch = Batch.of(problem=(problem, None), initial=(initial, 2), budget=(budget, None))
    with warnings.catch_warnings(action="ignore", category=NumericalWarning):
        design = solve(batch, as_count("restarts", restarts), progress)
    if is_concrete(design.stable) and (failed := np.sum(~np.asarray(design.stable))):
        warn(
            f"design_input: in {failed} of {design.stable.size} designs, no input was found whose "
            "orbit is stable and reached from rest; try wider limits or more restarts"
        )
    return design


def solve(batch: Batch, restarts: int, show: bool | None = None) -> Design:
    """Solve each member of a batch of `problem`, `initial` and `budget`."""
    state, target = search(batch, restarts, show), batch.unpack()["problem"].target
    if target is not None and target.shape[:-2] != batch.shape:
        target = jnp.broadcast_to(target, batch.shape + target.shape[-2:])
    inputs, orbit, exponent, loss, usable = state.leader.candidate
    return Design(inputs, orbit, loss, usable, exponent, target, state.steps)
