"""Time the Lyapunov exponents of delayed networks beside JiTCDDE and plain JAX.

Run `python -m benchmarks.exponents`. It needs the `benchmark` extra and a C compiler. The
statistical error of an exponent depends on the duration alone, so times are compared at equal
durations. They are CPU times on one core.
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import jitcdde
import numpy as np
import symengine
import sympy

import jaxelman as je
from tests.dynamics.stability import chaotic_networks as chaotic

from .jitcdde_setup import compile_to_c, jitcdde_equations
from .timing import pin_to_one_core, print_header, print_row, seconds

COUNT = 4
LOOSE = {"rtol": 1e-3, "atol": 1e-3}


class Case(NamedTuple):
    make: Callable
    symbolic_activation: Callable
    history: float
    reference: chaotic.Reference
    duration: float
    transient: float
    shares: tuple[float, float]  # of those, which JiTCDDE runs at its default and loose tolerance
    interval: float  # between the rivals' orthonormalisations
    step: float  # of plain JAX: it divides every delay


CASES = {
    "9 neurons": Case(
        chaotic.mam, symengine.tanh, 0.1, chaotic.MAM, 1e4, 1e3, (0.04, 0.4), 20, 0.1
    ),
    "Mackey-Glass": Case(
        chaotic.mackey_glass, chaotic.hump, 0.9, chaotic.MACKEY_GLASS, 1e5, 1e4, (1, 1), 100, 0.5
    ),
}


def with_jitcdde(tolerances, case):
    """Compile to C, and return the run."""
    network = case.make()
    W, delays, bias, decay = (
        np.asarray(each, float)
        for each in (network.effective_weights, network.delays, network.bias, network.decay)
    )
    delays = np.broadcast_to(delays, W.shape)
    equations = jitcdde_equations(W, delays, bias, decay, case.symbolic_activation)
    # It would spend minutes on simplifying, whatever its options say.
    with mock.patch.object(sympy.Basic, "simplify", lambda expression, **_: expression):
        solver = jitcdde.jitcdde_lyap(equations, n_lyap=COUNT, simplify=False, verbose=False)
        compile_to_c(solver)
    times = np.arange(0, case.transient + case.duration, case.interval)

    def run():
        solver.purge_past()
        solver.constant_past(np.full(len(W), case.history))
        solver.set_integration_parameters(**tolerances)
        solver.adjust_diff()
        with warnings.catch_warnings(action="ignore"):
            found = [solver.integrate(t + case.interval)[1:] for t in times]
        kept = found[round(case.transient / case.interval) :]
        rates, weights = zip(*kept, strict=True)
        return np.average(rates, 0, weights)

    return run


def with_plain_jax(case):
    """Heun's method on a grid that holds every delay, `jax.jvp` for the tangents, and QR."""
    network, h = case.make(), case.step
    W, n = network.effective_weights, network.size
    lags = np.rint(np.broadcast_to(network.delays, W.shape) / h).astype(int)

    def slope(x, past):
        received = (W * past[lags, np.arange(n)]).sum(1)
        return received + network.bias - network.decay * x

    def step(state, _):
        x, past = state  # row k of `past` is f(x) k steps ago
        first, shifted = slope(x, past), jnp.roll(past, 1, 0)
        x = x + h / 2 * (first + slope(x + h * first, shifted))
        return (x, shifted.at[0].set(network.activation(x))), None

    def flow(flat):
        start = flat[0], flat[1:]
        x, past = jax.lax.scan(step, start, length=round(case.interval / h))[0]
        return jnp.concatenate([x[None], past])

    def interval(carry, _):
        state, basis = carry
        push = jax.vmap(lambda tangent: jax.jvp(flow, (state,), (tangent,)), out_axes=(None, 0))
        state, images = push(basis.T.reshape(COUNT, *state.shape))
        basis, triangle = jnp.linalg.qr(images.reshape(COUNT, -1).T)
        return (state, basis), jnp.log(abs(jnp.diagonal(triangle)))

    @jax.jit
    def run(x):
        state = jnp.concatenate([x[None], jnp.tile(network.activation(x), (lags.max() + 1, 1))])
        basis = jax.random.normal(jax.random.key(0), (state.size, COUNT))
        length = round((case.transient + case.duration) / case.interval)
        logs = jax.lax.scan(interval, (state, basis), length=length)[1]
        return logs[round(case.transient / case.interval) :].mean(0) / case.interval

    return functools.partial(run, jnp.full(n, case.history))


def with_jaxelman(case):
    lengths = {"duration": case.duration, "transient": case.transient}
    return functools.partial(je.lyapunov, case.make(), case.history, **lengths)


def measured(prepare, case, share=1.0):
    """The seconds to a first result and to a warm one, scaled from a share of the run."""
    case = case._replace(duration=share * case.duration, transient=share * case.transient)
    start = time.process_time()
    run = prepare(case)
    prepared = time.process_time()
    exponents = np.asarray(run())
    first = time.process_time() - prepared
    # JiTCDDE has compiled before it runs.
    warm = first if isinstance(prepare, functools.partial) else seconds(run, time.process_time)
    error = abs(exponents - case.reference.exponents) / case.reference.allowed(case.duration)
    return prepared - start + first / share, warm / share, float(exponents[0]), float(error.max())


def main():
    pin_to_one_core()
    jax.config.update("jax_enable_compilation_cache", False)
    columns = "First, s", "Warm, s", "× jaxelman", "Leading exponent", "Error"
    print_header("Four exponents", "Network", "Method", *columns)
    for name, case in CASES.items():
        methods = {
            "jaxelman": (with_jaxelman, 1),
            "jaxelman, float32": (with_jaxelman, 1),
            "JiTCDDE": (functools.partial(with_jitcdde, {}), case.shares[0]),
            "JiTCDDE, tolerance 1e-3": (functools.partial(with_jitcdde, LOOSE), case.shares[1]),
            "plain JAX": (with_plain_jax, 1),
        }
        ours = None
        for method, (prepare, share) in methods.items():
            with jax.enable_x64("float32" not in method):
                first, warm, leading, error = measured(prepare, case, share)
            ours = ours or warm
            print_row(name, method, first, warm, warm / ours, leading, f"{error:.1f}")
            name = ""


if __name__ == "__main__":
    main()
