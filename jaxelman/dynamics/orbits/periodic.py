"""`periodic_orbit`: its arguments, defaults and result."""

from jaxtyping import ArrayLike, PyTree

from ...batching.batches import Batch
from ...batching.hardware.shards import on_own_devices
from ...batching.jobs import run
from ...batching.sparse import MAX_DENSE
from ...core.checks import as_count, float_dtype
from ...core.contexts import is_transformed, standard_modes
from ...core.fields import construct
from ...core.results import Result, fill_failures, warn_of_failures
from ...models.traced import trace_network
from ...models.weights import is_large_and_sparse
from ..arguments import NetworkLike, as_network, as_tolerance, require_dense_jacobian, state_size
from .implicit import differentiable_orbits
from .jobs import OrbitJob
from .orbit import Orbit

# Long enough for time constants of 300 steps. Shooting catches most slower runs.
_RUN_STEPS, _MIN_RUN_PERIODS = 8192, 64
_MOST_PERIODS = 2**28  # so that the 32-bit counters cannot overflow
# Restarts are cheap in a small network, and seldom help in a large one.
_RESTARTS, _RESTART_WORK = 8, 200_000


@standard_modes
def periodic_orbit(
    network: NetworkLike,
    inputs: ArrayLike | list,
    guess: PyTree | None = None,
    cycle: PyTree | None = None,
    *,
    start: PyTree | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_periods: int | None = None,
    restarts: int | None = None,
    settled_only: bool = False,
    fill: ArrayLike | None = None,
    progress: bool | None = None,
) -> Orbit:
    """Find states with `step(states[k], inputs[k]) = states[k + 1]` all around a cycle.

    By default this is the orbit that the network reaches from its rest state. If that run does not
    settle, it is any orbit of the input's period, often an unstable one. Derivatives are implicit.

    Args:
        network: Any network. Its batch axes broadcast with those of the other arguments.
        inputs: One period of the input, (..., N, r).
        guess: A state near `states[0]` of the orbit that you want, stable or not.
        cycle: A guess for all of `states`, which is safer for a long unstable orbit.
        start: A state to run from in place of rest. It makes a good warm start.
        rtol: Each entry of the state closes to within `atol + rtol * scale`, where the scale is
            that entry's typical size. The default is 1e-12, or 2e-6 in float32.
        atol: The default is 1e-24, or 1e-12 in float32.
        max_periods: How long a run is followed. The default is 8192 steps or 64 periods,
            whichever is longer.
        restarts: How many more starts Newton's method gets where the run does not settle. The
            default is 8 for a small network, and falls to 0 as it or the period grows.
        settled_only: Give up where the run does not settle. In a large network the search for an
            unstable orbit takes far longer than everything else.
        fill: What a failed member holds in place of NaN. Use 0.0 in a loss.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        An `Orbit`, whose arrays start with the batch axes.

    Example:
        ```python
        neuron = je.Elman.from_weights([[0.5]], [[1.0]], activation="identity")
        orbit = je.periodic_orbit(neuron, [[1.0]])  # s' = 0.5 s + 1
        assert orbit.success and np.allclose(orbit.states, 2)
        ```
    """
    hints = {"guess": guess, "cycle": cycle, "start": start}
    hints = {name: hint for name, hint in hints.items() if hint is not None}
    if len(hints) > 1:
        raise ValueError(f"{' and '.join(hints)} were given, but at most one was expected")
    if settled_only and hints.keys() - {"start"}:
        raise ValueError(f"settled_only follows a run, so it takes start, not {next(iter(hints))}")
    network = as_network(network)
    if hints.keys() - {"start"}:
        require_dense_jacobian("a guess or cycle", network, "for a stable orbit, pass start")
    size = state_size(network)
    if size > MAX_DENSE and is_large_and_sparse(network):
        settled_only = True  # Newton's method needs dense Jacobians
    dtype = float_dtype(network, inputs, hints)
    # Binding a module's method, or calling its class, costs as much as solving a small network.
    kind = type(network)
    inputs = kind.as_inputs(network, inputs, dtype)
    period = inputs.shape[-2]
    arguments = {"network": (trace_network(network, inputs), None), "inputs": (inputs, 2)}
    for name, hint in hints.items():
        axes = (period,) if name == "cycle" else ()
        arguments["hint"] = kind.as_state(network, name, hint, dtype, axes), 1 + len(axes)
    if max_periods is None:
        max_periods = max(_RUN_STEPS // period, _MIN_RUN_PERIODS)
    if restarts is None:
        restarts = min(_RESTARTS, _RESTART_WORK // (period * size**3))
    job = OrbitJob(
        size,
        period,
        as_tolerance(rtol, atol, dtype),
        min(as_count("max_periods", max_periods), _MOST_PERIODS),
        as_count("restarts", restarts, 0),
        next(iter(hints), "rest"),  # pyright: ignore[reportArgumentType]
        bool(settled_only),
    )
    batch = Batch.of(**arguments)
    if is_transformed():
        found = on_own_devices(differentiable_orbits, job, batch)
    else:
        found = run(job, batch, progress)
    states, outputs = found.states, found.outputs
    if fill is not None:
        states, outputs = fill_failures((states, outputs), found.success, fill)
    result = construct(Result, code=found.code)
    warn_of_failures("periodic_orbit", result)
    return construct(
        Orbit,
        states=kind.unflatten_state(network, states),
        outputs=outputs,
        residual=found.residual,
        success=found.success,
        result=result,
        settled=found.settled,
        period=period,
    )
