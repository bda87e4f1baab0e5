"""What a sweep computes for one member."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ...core.checks import as_count, float_dtype
from ...core.results import Reason
from ...dynamics.arguments import as_network
from ...dynamics.attractors.regimes import (
    TRANSIENT,
    Regime,
    attractor_labels,
    first_verdict,
    follow,
)
from ...dynamics.attractors.starts import random_starts
from ...dynamics.simulate.simulate import simulate
from ...dynamics.system import flat_step
from ...models.base import AbstractNetwork, flatten_state
from ...models.delayed import AbstractDelayedNetwork
from ...proofs.contraction.estimate import contraction

Columns = dict[str, Array]
AXES = {"output_amplitude": ("output",), "samples": ("sample", "output"), "end": ("output",)}

_DURATION, _TIMES_PER_QUARTER = 200.0, 128
_AT_REST, _SUSTAINED = 1e-4, 0.9


@dataclasses.dataclass(frozen=True)
class SweepOptions:
    """The keywords that `sweep` and `sweep_grid` share.

    Attributes:
        contraction: Add the variable `contraction`, the estimate of that name.
        starts: Also run from this many random states, and add `attractors`: how many distinct
            ones the runs reach.
        samples: Add `samples`: the outputs at the start of this many periods on the attractor,
            which `plot.orbit_diagram` draws.
        measure: Called as `measure(network, inputs, state)` for each member, under `jit`. The
            state lies on the attractor and meets `inputs[0]`. It returns a dict of arrays, which
            become variables, or one array, which is named `measure`.
        transient: The steps that an unsettled run takes before it is tested for chaos. The
            longest run is 5 times this.
        duration: How long a delayed network is run. The default is 200.
    """

    contraction: bool = False
    starts: int = 0
    samples: int = 0
    measure: Callable[[Any, Any, PyTree], Any] | None = None
    transient: int = TRANSIENT
    duration: float | None = None

    def __post_init__(self) -> None:
        for name, least, most in (
            ("starts", 0, 2**10),
            ("samples", 0, 2**16),
            ("transient", 1, 2**28),
        ):
            if as_count(name, getattr(self, name), least) > most:
                raise ValueError(f"{name} is {getattr(self, name)}, but at most {most} is allowed")
        if not (self.measure is None or callable(self.measure)):
            raise TypeError(f"measure is {self.measure!r}, but a function was expected")
        if not (self.duration is None or 0 < self.duration < math.inf):
            raise ValueError(f"duration is {self.duration}, but it must be positive and finite")


def describe(options: SweepOptions, network: Any, inputs: Any) -> Columns:
    """One member's row of the table."""
    network, inputs = _checked(options, network, inputs)
    is_delayed = isinstance(network, AbstractDelayedNetwork)
    columns, state = (_delayed_row if is_delayed else _discrete_row)(options, network, inputs)
    measured = _measured(options, network, inputs, state)
    if taken := measured.keys() & columns.keys():
        raise ValueError(f"measure returned {sorted(taken)}, which the table has; use other names")
    return columns | measured


def essence(options: SweepOptions, network: Any, inputs: Any) -> PyTree:
    """Arrays that depend on all of the user's that `describe` does, with no solver in between."""
    network, inputs = _checked(options, network, inputs)
    arrays = jax.tree.leaves(eqx.filter((network, inputs), eqx.is_array))
    if isinstance(network, AbstractDelayedNetwork):
        state = jnp.zeros(network.size, network.W.dtype)
        moved = network.activation(state), network.effective_weights
        moved += (inputs(state[0]),) if callable(inputs) else ()
    else:
        flat = flatten_state(network.rest_state).astype(inputs.dtype)
        state, moved = network.unflatten_state(flat), flat_step(network, flat, inputs[0])
    return arrays, moved, _measured(options, network, inputs, state)


def _checked(options: SweepOptions, network: Any, inputs: Any) -> tuple[Any, Any]:
    if isinstance(network, AbstractDelayedNetwork):
        if SweepOptions(measure=options.measure, duration=options.duration) != options:
            raise ValueError(
                "a sweep of delayed networks has only the options duration and measure"
            )
        inputs = inputs if callable(inputs) else jnp.asarray(inputs)
        axes = () if callable(inputs) else inputs.shape[:-1]
    else:
        if options.duration is not None:
            raise ValueError("duration is for delayed networks; for others, set transient")
        network = as_network(network)
        inputs = network.as_inputs(inputs, float_dtype(network, inputs))
        axes = inputs.shape[:-2]
    if axes := network.batch_shape or axes:
        raise ValueError(f"build returned a batch of shape {axes}, but one member was expected")
    return network, inputs


def _measured(options: SweepOptions, network: Any, inputs: Any, state: PyTree) -> Columns:
    if options.measure is None:
        return {}
    values = options.measure(network, inputs, state)
    values = values if isinstance(values, Mapping) else {"measure": values}
    return {str(name): jnp.asarray(value) for name, value in values.items()}


def _discrete_row(
    options: SweepOptions, network: AbstractNetwork, inputs: Float[Array, "period r"]
) -> tuple[Columns, PyTree]:
    columns = {}
    if options.starts:
        rest = flatten_state(network.rest_state).astype(inputs.dtype)
        others = random_starts(network, inputs, options.starts, jax.random.key(0))
        starts = network.unflatten_state(jnp.concatenate([rest[None], others]))
        fates = follow(network, inputs, starts, options.transient)
        is_first = attractor_labels(fates) == jnp.arange(options.starts + 1)
        columns["attractors"] = is_first.sum(dtype=jnp.int16)
        fate = jax.tree.map(lambda leaf: leaf[0], fates)
    else:
        fate = follow(network, inputs, transient=options.transient)
    if options.contraction:
        columns["contraction"] = contraction(network)  # pyright: ignore[reportArgumentType]
    if options.samples:
        columns["samples"] = _samples(network, inputs, fate.state, options.samples)
    columns |= {
        "regime": fate.regime,
        "period": fate.multiple * len(inputs),
        "exponent": fate.exponent,
        "residual": fate.residual,
        "output_amplitude": fate.amplitude,
    }
    return columns, network.unflatten_state(fate.state)


def _samples(network: AbstractNetwork, inputs: Array, state: Array, count: int) -> Array:
    def period(state: Array, _: None) -> tuple[Array, Array]:
        state, outputs = jax.lax.scan(lambda state, u: flat_step(network, state, u), state, inputs)
        return state, flatten_state(jax.tree.map(lambda y: y[0], outputs))

    return jax.lax.scan(period, state, length=count)[1]


def _delayed_row(
    options: SweepOptions, network: AbstractDelayedNetwork, history: Any
) -> tuple[Columns, Array]:
    """Compare the last two quarters of a run."""
    # Uneven times cannot fall in step with an oscillation.
    shares = np.sort(np.arange(2 * _TIMES_PER_QUARTER) * (5**0.5 - 1) / 2 % 1)[::-1]
    run = simulate(network, history, (options.duration or _DURATION) * (1 - shares / 2))
    before, last = run.ys[shares >= 0.5], run.ys[shares < 0.5]
    earlier, swing = jnp.ptp(before, 0).max(), jnp.ptp(last, 0).max()
    size, travel = abs(last).max(), abs(jnp.diff(last, axis=0)).sum(0).max()
    # A run that blows up ends by missing its tolerance.
    blew_up = (run.result == Reason.diverged) | (run.result == Reason.tolerance_not_met)
    sustained = (_SUSTAINED * earlier < swing) & (_SUSTAINED * swing < earlier)
    verdicts = [
        (blew_up | (size > 1e3 * (1 + abs(before).max())), Regime.diverged),
        (swing <= _AT_REST * (1 + size), Regime.equilibrium),
        (sustained & (travel > 2 * swing), Regime.oscillating),
    ]
    regime = first_verdict(verdicts)
    return {"regime": regime, "end": last[-1], "output_amplitude": jnp.ptp(last, 0) / 2}, last[-1]
