"""JiTCDDE and tvboptim, set up as well as we know how for x' = -x + W tanh x(t - delays) + bias."""

import warnings

import jax
import jax.numpy as jnp
import jitcdde
import numpy as np
from tvboptim.experimental import network_dynamics as tvb
from tvboptim.experimental.network_dynamics.coupling.base import DelayedCoupling
from tvboptim.experimental.network_dynamics.dynamics.base import AbstractDynamics
from tvboptim.experimental.network_dynamics.solvers import Heun

from .jitcdde_setup import compile_to_c, jitcdde_equations


def compile_jitcdde(W, delays, bias, ts):
    """Compile to C once, and return `run(history, tolerance)`."""
    equations = jitcdde_equations(W, delays, bias)
    solver = jitcdde.jitcdde(equations, max_delay=delays[W != 0].max(), verbose=False)
    compile_to_c(solver)

    def run(history, tolerance):
        solver.purge_past()
        solver.constant_past(history)
        solver.set_integration_parameters(
            atol=tolerance, rtol=tolerance, first_step=0.01, min_step=1e-14
        )
        solver.adjust_diff(1e-8)
        with warnings.catch_warnings(action="ignore"):  # it warns of outputs within one step
            return np.array([solver.integrate(t) for t in ts])

    return run


class Leak(AbstractDynamics):
    STATE_NAMES = ("x",)
    INITIAL_STATE = (0.0,)
    DEFAULT_PARAMS = tvb.Bunch(bias=0.0)
    COUPLING_INPUTS = {"delayed": 1}

    def dynamics(self, t, state, params, coupling, external):
        return params.bias - state + coupling.delayed


class Tanh(DelayedCoupling):
    N_OUTPUT_STATES = 1
    DEFAULT_PARAMS = tvb.Bunch()

    def pre(self, delayed_states, local_states, params):
        return jnp.tanh(delayed_states)

    def post(self, summed_inputs, local_states, params):
        return summed_inputs


def compile_tvboptim(W, delays, bias, ts, steps_per_unit):
    """Return a jitted `run(history)`. Heun with linear interpolation is its most accurate setup."""
    coupling = Tanh(incoming_states="x", buffer_strategy="circular", history_interpolation="linear")
    graph = tvb.DenseDelayGraph(jnp.asarray(W), jnp.asarray(delays))
    network = tvb.Network(Leak(bias=jnp.asarray(bias)), {"delayed": coupling}, graph)
    solve, config = tvb.prepare(network, Heun(), t0=0.0, t1=float(ts[-1]), dt=1 / steps_per_unit)
    rows = np.rint(ts * steps_per_unit).astype(int) - 1

    @jax.jit
    def run(history):
        own = jax.tree.map(lambda leaf: leaf, config)
        own.initial_state.dynamics = history[None]
        buffer = own.initial_state.coupling.delayed
        buffer.history = jnp.broadcast_to(history, buffer.history.shape)
        return solve(own).ys[rows, 0]

    return run
