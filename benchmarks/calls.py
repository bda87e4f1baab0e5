"""Time every public call and command: python -m benchmarks.calls [NAME ... | commands]

Each case maps a scale to a function and its arguments. The scales are small, large and ten times
that, in the quantity that the table names.
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import jaxelman as je

from .timing import best_times, print_header, print_row, seconds

KEY = jax.random.key(7)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def elman(count=None, n=6):
    batch = () if count in (None, 1) else (count,)
    return je.Elman.from_weights(
        0.6 * normal(*batch, n, n) / n**0.5, normal(n, 2), normal(1, n), 0.2
    )


def wave(period=11):
    return jax.device_put(normal(period, 2))


def with_orbit(function, network, inputs):
    return function, network, inputs, je.periodic_orbit(network, inputs)


def delayed(n=7):
    return je.DelayedNetwork.from_weights(0.6 * normal(n, n) / n**0.5, 0.3 + abs(normal(n, n)))


def orbit_gradient(network, inputs):
    return jax.grad(lambda network: je.periodic_orbit(network, inputs).outputs.var())(network)


def grid(count):
    def build(gain):
        return eqx.tree_at(lambda network: network.A, network, gain * network.A), inputs

    network, inputs = elman(), wave()
    return partial(je.sweep_grid, build, {"gain": np.linspace(0, 1, count)})


def designing(period):
    network = elman()
    return (
        partial(je.design_input, key=KEY),
        network,
        je.periodic_orbit(network, wave(period)).outputs,
    )


def learning(function, steps):
    return function, elman(n=3), wave(steps), elman(n=2)(wave(steps))[0]


def recalling(cues):
    patterns = [np.sign(normal(6, size)) for size in (40, 50, 30)]
    return je.recall, je.memorize(patterns), [np.resize(patterns[0], (cues, 40)), None, None]


def round_trip(network):
    with tempfile.TemporaryDirectory() as folder:
        je.save(path := Path(folder, "network.safetensors"), network)
        return je.load(path)


def importing(n):
    shapes = {
        "weight_ih": (3 * n, 2),
        "weight_hh": (3 * n, n),
        "bias_ih": (3 * n,),
        "bias_hh": (3 * n,),
    }
    return je.from_torch, {f"{name}_l0": normal(*shape) for name, shape in shapes.items()}


MANY, FEW, SIZES = (1, 3001, 30011), (1, 101, 1009), (4, 12, 120)
# name: what grows, its values, whether the call can be jitted, the case
CASES = {
    "net(inputs)": (
        "steps",
        (10, 10**4, 10**5),
        True,
        lambda k: (lambda f, u: f(u), elman(), wave(k)),
    ),
    "periodic_orbit": ("networks", MANY, True, lambda k: (je.periodic_orbit, elman(k), wave())),
    "its gradient": ("networks", MANY, True, lambda k: (orbit_gradient, elman(k), wave())),
    "floquet": ("networks", FEW, True, lambda k: with_orbit(je.floquet, elman(k), wave())),
    "floquet, one network": (
        "neurons",
        (5, 50, 500),
        True,
        lambda k: with_orbit(je.floquet, elman(n=k), wave()),
    ),
    "leading_exponent": (
        "networks",
        FEW,
        True,
        lambda k: with_orbit(je.leading_exponent, elman(k), wave()),
    ),
    "lyapunov": ("networks", (1, 31, 307), True, lambda k: (je.lyapunov, elman(k), wave())),
    "contraction": ("networks", FEW, True, lambda k: (je.contraction, elman(k))),
    "simulate": (
        "histories",
        FEW,
        True,
        lambda k: (je.simulate, delayed(), normal(k, 7), np.arange(21.0)),
    ),
    "find_orbits": (
        "starts",
        (16, 256, 2560),
        False,
        lambda k: (partial(je.find_orbits, starts=k), elman(), wave()),
    ),
    "sweep": ("networks", MANY, False, lambda k: (je.sweep, elman(k), wave())),
    "sweep_grid": ("networks", MANY, False, lambda k: (grid(k),)),
    "certify": ("neurons", SIZES, False, lambda k: (je.certify, elman(n=k))),
    "certify, delayed": ("neurons", SIZES, False, lambda k: (je.certify, delayed(k))),
    "certify_box": (
        "neurons",
        SIZES,
        False,
        lambda k: (partial(je.certify_box, around=np.zeros(k)), delayed(k)),
    ),
    "certify_orbit": (
        "steps",
        (3, 100, 1000),
        False,
        lambda k: with_orbit(je.certify_orbit, elman(), wave(k)),
    ),
    "equilibria": ("neurons", SIZES, False, lambda k: (je.equilibria, delayed(k))),
    "characteristic_roots": (
        "neurons",
        (2, 6, 60),
        False,
        lambda k: (je.characteristic_roots, delayed(k), np.zeros(k)),
    ),
    "design_input": ("steps", (4, 20, 200), True, designing),
    "fit": ("steps", (50, 300, 3000), False, partial(learning, partial(je.fit, key=KEY))),
    "estimate_state": ("steps", (5, 50, 500), True, partial(learning, je.estimate_state)),
    "memorize": (
        "neurons a field",
        (8, 50, 500),
        True,
        lambda k: (je.memorize, [np.sign(normal(3, k + i)) for i in range(3)]),
    ),
    "recall": ("cues", (1, 40, 400), True, recalling),
    "save and load": ("neurons", (4, 100, 1000), False, lambda k: (round_trip, elman(n=k))),
    "from_torch": ("neurons", (4, 100, 1000), False, importing),
}


def timed(case, scale, transform):
    """The first call in seconds, and a warm one in milliseconds."""
    function, *arguments = case(scale)
    call = partial(transform(function), *arguments)
    first, second = seconds(call), seconds(call)
    return first, 1e3 * (second if second > 0.2 else best_times({"": call}, 9, 0.3)[""])


def calls(names):
    print_header(
        "Calls: the first in seconds, warm ones in milliseconds",
        *("Call", "Small, large, larger", "How", "First", "float64", "float32"),
    )
    for name in names:
        quantity, scales, traceable, case = CASES[name]
        label = f"`{name}`", f"{', '.join(map(str, scales))} {quantity}"
        print_row(*label, "eager", *in_both_precisions(case, scales, lambda function: function))
        if traceable:
            jax.clear_caches()
            print_row("", "", "jit", *in_both_precisions(case, scales, jax.jit))


def in_both_precisions(case, scales, transform):
    """The first call, and a cell of warm times for each precision."""
    with jax.enable_x64(True):
        double = [timed(case, scale, transform) for scale in scales]
    single = [timed(case, scale, transform) for scale in scales]
    cells = (", ".join(f"{float(f'{warm:.2g}'):g}" for _, warm in row) for row in (double, single))
    return float(f"{double[0][0]:.2g}"), *cells


def commands():
    print_header("Commands", "Command", "Seconds")
    libraries = "import jax, equinox, diffrax, optax"
    lines = {
        f"python -c '{libraries}'": [sys.executable, "-c", libraries],
        "the same, and `import jaxelman`": [sys.executable, "-c", f"{libraries}, jaxelman"],
    }
    program = str(Path(sys.executable).with_name("jaxelman"))
    grid = "sweep elman-1b --vary gain=0:8:300 --vary amplitude=0:3:300"
    for line in "--help", "template", "analyze ohf", "analyze layered", "analyze mam", grid:
        lines[f"jaxelman {line}"] = [program, *line.split()]
    for name, line in lines.items():
        run = partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)
        print_row(name, min(seconds(run), seconds(run)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", je.NumericalWarning)
    chosen = sys.argv[1:] or [*CASES, "commands"]
    calls([name for name in chosen if name != "commands"])
    if "commands" in chosen:
        commands()
