"""What `benchmarks.calls` times: every public call, at three sizes that nothing was tuned to."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je


class Case(NamedTuple):
    """`make(size)` returns a function and its arguments.

    `loss` turns the function's result into a number, to be differentiated by the first argument.
    """

    quantity: str
    sizes: tuple[int, int, int]
    make: Callable
    jit: bool = False
    loss: Callable | None = None


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def keyed(function):
    return partial(function, key=jax.random.key(7))


def elman(count=1, n=6, gain=0.6):
    batch = () if count == 1 else (count,)
    return je.Elman.from_weights(
        gain * normal(*batch, n, n) / n**0.5, normal(n, 2), normal(1, n), 0.2
    )


def delayed(n=7):
    return je.DelayedNetwork.from_weights(0.6 * normal(n, n) / n**0.5, 0.3 + abs(normal(n, n)))


def reservoir(n):
    return keyed(je.Reservoir)(2, n, density=min(0.3, 9 / n))


def wave(period=11):
    return jax.device_put(normal(period, 2))


def run(network, inputs):
    return network(inputs)[0]


def with_orbit(function, network, inputs):
    return function, network, inputs, je.periodic_orbit(network, inputs)


def gain_grid(count):
    def build(gain):
        return eqx.tree_at(lambda network: network.A, network, gain * network.A), inputs

    network, inputs = elman(), wave()
    return je.sweep_grid, build, {"gain": np.linspace(0, 1, count)}


def bistable(n):
    """Neurons that excite each other, so that a weakly forced orbit folds as the bias varies."""
    weights = (1 + 0.3 * normal(n, n)) / n

    def build(gain, bias):
        network = je.Elman.from_weights(gain * weights, np.ones((n, 1)))
        return network, bias + 0.1 * normal(5, 1)

    return build


def following(function, n, gain=2.0):
    return function, bistable(n), {"bias": (-2, 2)}, {"gain": gain}


def locating(n):
    function, build, *arguments = following(je.continuation, n)
    fold = function(build, *arguments).bifurcations[0]
    return lambda gain: je.locate_bifurcation(build, fold, at={"gain": gain}), jnp.asarray(2.1)


def turning(n):
    """A discrete network with one unstable pair of multipliers, which gives it a closed curve."""
    plane = np.linalg.qr(normal(n, 2))[0]
    A = plane @ [[0.9, -0.8], [0.8, 0.9]] @ plane.T + 0.1 * normal(n, n) / n**0.5
    return je.Elman.from_weights(A, normal(n, 1))


def inhibiting(n, gain=2.0):
    """Delayed neurons that inhibit each other, and oscillate from a gain of about 1.5."""
    weights = -(1 + 0.3 * normal(n, n)) / n
    return je.DelayedNetwork.from_weights(gain * weights, 2 + 0.2 * abs(normal(n, n)))


def following_delayed(function, n):
    return function, lambda gain: inhibiting(n, gain), {"gain": (0.5, 3)}


def sweeping_delayed(count):
    return je.sweep, inhibiting(3, np.linspace(3, 0.5, count)[:, None, None]), normal(3)


def period_of(oscillation):
    return oscillation.period


def designing(period):
    network = elman()
    return keyed(je.design_input), network, run(network, jnp.tile(wave(period), (30, 1)))[-period:]


def learning(function, steps):
    return function, elman(n=3), wave(steps), run(elman(n=2), wave(steps))


def recalling(cues):
    patterns = [np.sign(normal(6, size)) for size in (40, 50, 30)]
    return je.recall, je.memorize(patterns), [np.resize(patterns[0], (cues, 40)), None, None]


def round_trip(network):
    with tempfile.TemporaryDirectory() as folder:
        je.save(path := Path(folder, "network.safetensors"), network)
        return je.load(path)


def torch_gru(n):
    shapes = {"weight_ih": (2,), "weight_hh": (n,), "bias_ih": (), "bias_hh": ()}
    return {f"{name}_l0": normal(3 * n, *shape) / n**0.5 for name, shape in shapes.items()}


def outputs(result):
    return result.outputs.var()


def proving_gru(n):
    return with_orbit(je.certify_orbit, je.from_torch(torch_gru(n)), wave())


MANY, FEW, NEURONS = (1, 3001, 30011), (1, 101, 1009), (4, 12, 120)
CASES = {
    "periodic_orbit": Case(
        "networks", MANY, lambda k: (je.periodic_orbit, elman(k), wave()), True, outputs
    ),
    "net(inputs)": Case(
        "steps", (10, 10**4, 10**5), lambda k: (run, elman(), wave(k)), True, jnp.var
    ),
    "net.states": Case(
        "steps", (10, 10**4, 10**5), lambda k: (je.Elman.states, elman(), wave(k)), True, jnp.var
    ),
    "floquet": Case(
        "networks",
        FEW,
        lambda k: with_orbit(je.floquet, elman(k), wave()),
        True,
        lambda spectrum: spectrum.exponents[..., 0].sum(),
    ),
    "floquet, one network": Case(
        "neurons", (5, 50, 500), lambda k: with_orbit(je.floquet, elman(n=k), wave())
    ),
    "leading_exponent": Case(
        "networks", FEW, lambda k: with_orbit(je.leading_exponent, elman(k), wave()), True, jnp.sum
    ),
    "lyapunov": Case(
        "networks", (1, 31, 307), lambda k: (je.lyapunov, elman(k), wave()), True, jnp.sum
    ),
    "lyapunov, delayed": Case(
        "neurons",
        (3, 11, 110),
        lambda k: (partial(je.lyapunov, duration=300), inhibiting(k), 0.5),
        True,
    ),
    "find_orbits": Case(
        "starts", (16, 256, 2560), lambda k: (partial(je.find_orbits, starts=k), elman(), wave())
    ),
    "find_orbits, with proof": Case(
        "neurons",
        (2, 3, 5),
        lambda k: (partial(je.find_orbits, multiples=1, prove=True), elman(n=k, gain=2), wave(3)),
    ),
    "fixed_points": Case(
        "neurons", (5, 23, 230), lambda k: (je.fixed_points, elman(n=k, gain=1), np.zeros(2))
    ),
    "sweep": Case("networks", MANY, lambda k: (je.sweep, elman(k), wave())),
    "sweep_grid": Case("networks", MANY, gain_grid),
    "sweep, delayed": Case("networks", (1, 31, 307), sweeping_delayed),
    "oscillation": Case(
        "neurons", (3, 11, 110), lambda k: (je.oscillation, turning(k)), True, period_of
    ),
    "oscillation, delayed": Case(
        "neurons", (2, 5, 50), lambda k: (je.oscillation, inhibiting(k)), True, period_of
    ),
    "frequency_response": Case(
        "neurons", (2, 5, 50), lambda k: (je.frequency_response, elman(n=k), np.ones(2), (0.1, 2))
    ),
    "continuation": Case("neurons", (3, 7, 70), partial(following, je.continuation)),
    "bifurcation_diagram": Case("neurons", (3, 7, 70), partial(following, je.bifurcation_diagram)),
    "continuation, delayed": Case(
        "neurons", (2, 5, 50), partial(following_delayed, je.continuation)
    ),
    "bifurcation_diagram, delayed": Case(
        "neurons", (2, 5, 17), partial(following_delayed, je.bifurcation_diagram)
    ),
    "locate_bifurcation": Case(
        "neurons", (3, 7, 70), locating, True, lambda point: point.parameters["bias"]
    ),
    "simulate": Case(
        "histories",
        FEW,
        lambda k: (je.simulate, delayed(), normal(k, 7), np.arange(21.0)),
        True,
        lambda run: run.ys.var(),
    ),
    "equilibria": Case("neurons", (3, 7, 70), lambda k: (je.equilibria, delayed(k))),
    "characteristic_roots": Case(
        "neurons", (2, 6, 60), lambda k: (je.characteristic_roots, delayed(k), np.zeros(k))
    ),
    "contraction": Case("networks", FEW, lambda k: (je.contraction, elman(k)), True, jnp.sum),
    "certify": Case("neurons", NEURONS, lambda k: (je.certify, elman(n=k))),
    "certify, delayed": Case("neurons", NEURONS, lambda k: (je.certify, delayed(k))),
    "certify_box": Case(
        "neurons", NEURONS, lambda k: (partial(je.certify_box, around=np.zeros(k)), delayed(k))
    ),
    "certify_orbit": Case(
        "steps", (3, 100, 1000), lambda k: with_orbit(je.certify_orbit, elman(), wave(k))
    ),
    "certify_orbit, GRU": Case("neurons", (3, 9, 90), proving_gru),
    "Reservoir": Case("neurons", (30, 300, 3000), lambda k: (reservoir, k)),
    "fit_readout": Case(
        "neurons",
        (30, 130, 1300),
        lambda k: (je.fit_readout, reservoir(k), wave(3000), normal(3000, 1)),
    ),
    "memorize": Case(
        "neurons a field",
        (8, 50, 500),
        lambda k: (je.memorize, [np.sign(normal(3, k + i)) for i in range(3)]),
        True,
    ),
    "save, then load": Case("neurons", (4, 100, 1000), lambda k: (round_trip, elman(n=k))),
    "from_torch": Case("neurons", (4, 100, 1000), lambda k: (je.from_torch, torch_gru(k))),
    "estimate_state": Case(
        "steps", (5, 50, 500), partial(learning, je.estimate_state), True, jnp.sum
    ),
    "fit": Case("steps", (50, 300, 3000), lambda k: learning(keyed(je.fit), k)),
    "design_input": Case("steps", (4, 20, 200), designing, True),
    "recall": Case("cues", (1, 40, 400), recalling, True),
}
