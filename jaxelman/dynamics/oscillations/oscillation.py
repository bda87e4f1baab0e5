"""`oscillation`: its arguments and defaults."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ...batching.batches import Batch
from ...batching.compiling.closures import Closure
from ...batching.host import PerMember, for_each_member
from ...core.checks import Numbers, as_argument, as_count, float_dtype, is_concrete, require
from ...core.contexts import evaluates_at_once, standard_modes
from ...core.fields import Ranked, construct
from ...core.results import Reason, warn_of_failures
from ...models.delayed import AbstractDelayedNetwork
from ...models.layer import per_neuron
from ...models.traced import trace_network
from ..arguments import NetworkLike, as_network, as_start, state_size
from ..simulate.problem import InitialValueProblem
from .collocation import Collocation
from .curve import usable_harmonics
from .equations import AbstractWaveEquation, DelayEquation, MapEquation
from .implicit import traced_oscillations
from .member import WaveJob, is_periodic
from .newton import Resolution, most_harmonics
from .wave import MULTIPLIERS, Oscillation, filled, stack

FunctionOfTime = Callable[[Array], Numbers]

# By the bytes of a float. Float64 then gives periods and multipliers to 1e-8.
DEFAULT_RTOL = {4: 1e-5, 8: 1e-10}
_LEAST_RTOL = 8  # in epsilons
# The linear algebra is dense in the neurons, so beyond these sizes it would take many minutes.
_MOST_DISCRETE, MOST_DELAYED = 1024, 256
_MOST_MULTIPLIERS = 256
_GUESS_SAMPLES = 243


@standard_modes
def oscillation(
    network: NetworkLike | AbstractDelayedNetwork,
    inputs: Numbers | FunctionOfTime | None = None,
    period: ArrayLike | None = None,
    *,
    start: PyTree | FunctionOfTime | None = None,
    guess: Oscillation | PyTree | FunctionOfTime | None = None,
    rtol: float | None = None,
    max_harmonics: int | None = None,
    count: int = MULTIPLIERS,
    fill: ArrayLike | None = None,
    progress: bool | None = None,
) -> Oscillation:
    """Find a closed curve with any real period, self-sustained or forced, and its stability.

    With no guess, this is the stable oscillation that a run reaches. If the run does something
    else, `result` says what. Derivatives of the period and the curve are implicit.

    Args:
        network: A discrete or a delayed network. Its batch axes broadcast with those of the other
            arguments.
        inputs: A constant (..., r), or a periodic JAX function of one real time. The default is 0.
        period: That function's period. With a constant input, it is the period of `guess`.
        start: A state to run from in place of rest. For a delayed network it is a history, which
            may be a function of time.
        guess: Near the oscillation that you want, stable or not: an `Oscillation`, states at equal
            steps over one period (..., K, n), a function of time, or one state (n,).
        rtol: The error allowed between the nodes, as a share of each entry's swing. The default is
            1e-10, or 1e-5 in float32, but 1e-4 for a curve with corners.
        max_harmonics: The most that a curve may have. By default only memory limits them, but under
            `jit`, `vmap` or `grad` there are 1822 for up to 2 entries, 607 up to 32, and then 202.
        count: How many multipliers a delayed network's result holds.
        fill: What a failed member holds in place of NaN. Use 0.0 in a loss.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        An `Oscillation`, whose arrays start with the batch axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        wave = je.oscillation(neuron, lambda t: jnp.cos(2 * jnp.pi * t / 7.3), period=7.3)
        assert np.isclose(wave.state_harmonics[1, 0], 1 / (np.exp(2j * np.pi / 7.3) - 0.5))
        ```
    """
    if start is not None and guess is not None:
        raise ValueError("start and guess were given, but at most one was expected")
    dtype = float_dtype(network, inputs, start, guess)
    if period is not None:
        period = as_argument("period", period, (), dtype)
        require("period", period, lambda period: period > 0, "positive")
    equation = as_equation(network, inputs, period, dtype)
    kind, hint, ranks = _as_hint(equation, network, start, guess, period)
    batch = Batch.of(equation=(equation, None), hint=(hint, ranks))
    if not batch.size:
        raise ValueError(f"the batch has shape {batch.shape}, but at least one member was expected")
    is_eager = is_concrete(batch.arrays) and evaluates_at_once()
    limits = Resolution(_as_most_harmonics(max_harmonics, equation.size, is_eager), rtol is None)
    job = WaveJob(kind, as_rtol(rtol, dtype), limits, _as_multipliers(count))
    if is_eager:
        arguments = {"equation": (equation, None), "hint": (hint, ranks)}
        waves = for_each_member(
            "oscillation", functools.partial(_solve, job), show=progress, **arguments
        )
        wave = stack(
            list(waves.members.flat) if isinstance(waves, PerMember) else [waves], batch.shape
        )
    else:
        wave = traced_oscillations(job, batch)
    warn_of_failures("oscillation", wave.result)
    return wave if fill is None else filled(wave, fill)


def _solve(job: WaveJob, equation: AbstractWaveEquation, hint: PyTree) -> Oscillation:
    wave = job.solve(equation, hint)
    is_suspect = equation.is_forced and int(wave.result.code) == Reason.invalid
    if is_suspect and not is_periodic(Collocation(equation, job.rtol)):
        raise ValueError(f"inputs does not repeat after the period {equation.input_period:g}")
    return wave


def as_equation(
    network: NetworkLike | AbstractDelayedNetwork,
    inputs: Numbers | FunctionOfTime | None,
    period: Array | np.ndarray | None,
    dtype: np.dtype,
) -> AbstractWaveEquation:
    """Check and trace a network and its input."""
    if callable(inputs) and period is None:
        raise ValueError("inputs is a function of time, so its period was expected too")
    is_delayed = isinstance(network, AbstractDelayedNetwork)
    checked: Any = network if is_delayed else as_network(network)
    size, most = (
        (checked.size, MOST_DELAYED) if is_delayed else (state_size(checked), _MOST_DISCRETE)
    )
    if size > most:
        kind, cure = ("delayed", "simulate") if is_delayed else ("discrete", "a plain run")
        raise ValueError(
            f"the network has {size:,} states, but oscillations of a {kind} network are solved for "
            f"at most {most:,}; use {cure}"
        )

    def as_input(value: Any) -> Array:
        if is_delayed:
            return per_neuron("inputs", value, size, dtype)
        value = value if np.ndim(value) else jnp.full(checked.in_size or 1, value)
        return as_argument("inputs", value, (checked.in_size or "inputs",), dtype)  # pyright: ignore

    if callable(inputs):
        drive = _as_function("inputs", inputs, as_input, dtype)
        like, input_period = drive.result_shapes, period
    else:
        drive = as_input(0.0 if inputs is None else inputs)
        like, input_period = jax.ShapeDtypeStruct(drive.shape[-1:], dtype), None
    if is_delayed:
        traced = InitialValueProblem.of(checked, np.zeros(size, dtype))
        return construct(DelayEquation, inputs=drive, input_period=input_period, traced=traced)
    traced = trace_network(checked, like)
    return construct(MapEquation, inputs=drive, input_period=input_period, network=traced)


def _as_function(
    name: str, function: Callable, check: Callable[[Numbers], Array], dtype: np.dtype
) -> Closure:
    closure = Closure.trace(
        lambda t: jnp.asarray(check(function(t))), jax.ShapeDtypeStruct((), dtype)
    )
    if closure.result_shapes.ndim > 1:
        shape = closure.result_shapes.shape
        raise ValueError(f"{name}(t) has shape {shape}, but one vector was expected; use vmap")
    return closure


def as_rtol(rtol: float | None, dtype: np.dtype) -> float:
    least = _LEAST_RTOL * np.finfo(dtype).eps
    if rtol is not None and not least <= rtol <= 0.01:
        raise ValueError(f"rtol is {rtol}, but in {dtype} it must lie from {least:.2g} to 0.01")
    return DEFAULT_RTOL[dtype.itemsize] if rtol is None else float(rtol)


def _as_multipliers(count: int) -> int:
    if as_count("count", count) > _MOST_MULTIPLIERS:
        raise ValueError(f"count is {count}, but it must be at most {_MOST_MULTIPLIERS}")
    return int(count)


def _as_most_harmonics(given: int | None, size: int, is_eager: bool) -> int:
    most = usable_harmonics(0.8 * most_harmonics(size))
    if given is None:
        # Each derivative evaluates the equations for all harmonics, zero or not.
        return most if is_eager else min(1822 if size <= 2 else 607 if size <= 32 else 202, most)
    if as_count("max_harmonics", given) > most:
        raise ValueError(f"max_harmonics is {given}, but {most} fit in memory for {size} states")
    return usable_harmonics(given)


def _as_hint(
    equation: AbstractWaveEquation,
    network: Any,
    start: Any,
    guess: Any,
    period: Array | np.ndarray | None,
) -> tuple[Any, PyTree, int | None]:
    """The kind of hint, as `WaveJob` names it, its arrays and their rank."""
    size, dtype, is_delayed = equation.size, equation.dtype, isinstance(equation, DelayEquation)

    def as_states(name: str, value: PyTree) -> Array:
        if is_delayed:
            return per_neuron(name, value, size, dtype)
        return as_network(network).as_state(name, value, dtype)

    if guess is None:
        if period is not None and not equation.is_forced:
            raise ValueError(
                "period was given with a constant input and no guess; a self-sustained oscillation "
                "finds its own, and a periodic input is a function of time"
            )
        if isinstance(start, Oscillation):
            raise TypeError("start is an Oscillation; pass it as guess, or pass one of its states")
        if is_delayed and callable(start):
            return (
                "start",
                _as_function("start", start, functools.partial(as_states, "start"), dtype),
                1,
            )
        if is_delayed:
            return "start", as_states("start", 0.0 if start is None else start), 1
        return "start", as_start(as_network(network), start, dtype), 1
    if isinstance(guess, Oscillation):
        if (found := guess.state_harmonics.shape[-1]) != size:
            raise ValueError(f"guess has {found} states, but the network has {size}")
        own = guess.period if period is None or equation.is_forced else period
        return "wave", (Ranked(guess.state_harmonics, 2), own), 0
    if callable(guess) and period is not None:
        at = _as_function("guess", guess, functools.partial(as_states, "guess"), dtype)
        times = jnp.asarray(period)[..., None] * jnp.linspace(
            0, 1, _GUESS_SAMPLES, False, dtype=dtype
        )
        states = jnp.vectorize(at, signature="()->(n)")(times)
    else:
        states = None if callable(guess) else as_states("guess", guess)
    if states is not None and states.ndim == 1:
        return "state", states, 1
    if period is None:
        raise ValueError("guess spans one period, so the length of that period was expected too")
    return "samples", (Ranked(states, 2), period), 0
