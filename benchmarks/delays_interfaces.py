"""Time `simulate` through each way of calling it, at the default tolerances.

Run `python -m benchmarks.delays_interfaces [SIZE ...]`.
"""

import argparse
import functools
import itertools

import equinox as eqx
import jax
import numpy as np

import jaxelman as je

from .delays import problem
from .timing import best_times, print_header, print_row, seconds


def calls(size):
    """Each call, with the number of trajectories in it."""
    network, ts, histories = problem(size)
    count, rng = len(histories), np.random.default_rng(0)

    def states(network, history):
        return je.simulate(network, history, ts).ys

    def varied(name):
        values = getattr(network, name) * rng.uniform(0.9, 1.1, (count, size, size))
        return eqx.tree_at(lambda network: getattr(network, name), network, values)

    weights, delays, one = varied("W"), varied("delays"), histories[0]
    shared = je.DelayedNetwork.from_weights(network.W, 1.0, bias=network.bias)
    jitted, mapped = jax.jit(states), jax.jit(jax.vmap(states, (None, 0)))
    tangent = jax.jit(lambda network: jax.jvp(lambda n: states(n, one), [network], [network]))
    return {
        "One": (lambda: states(network, one), 1),
        "One, `jit`": (lambda: jitted(network, one), 1),
        "Histories": (lambda: states(network, histories), count),
        "Histories, `jit(vmap)`": (lambda: mapped(network, histories), count),
        "Histories, one shared delay": (lambda: states(shared, histories), count),
        "Weights": (lambda: states(weights, one), count),
        "Delays": (lambda: states(delays, one), count),
        "`jit(jvp)` in all parameters": (lambda: tangent(network), 1),
    }


def gradient_row(size, count):
    """A loss and its gradient in all parameters, under `jit`: their first calls and warm times."""
    network, ts, histories = problem(size)

    def loss(network, histories):
        return (je.simulate(network, histories, ts).ys ** 2).sum()

    both = {
        name: functools.partial(jax.jit(function), network, histories[:count])
        for name, function in (("run", loss), ("gradient", jax.grad(loss)))
    }
    jax.clear_caches()
    first = {name: seconds(call) for name, call in both.items()}
    warm = {name: 1e3 * time for name, time in best_times(both, repeats=10).items()}
    columns = ((*times.values(), times["gradient"] / times["run"]) for times in (warm, first))
    return size, count, *itertools.chain(*columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[5, 30], help="of 5, 30 and 150")
    sizes = parser.parse_args().sizes
    jax.config.update("jax_enable_x64", True)
    print_header("Ways to call", "Neurons", "Call", "First call, s", "Then, ms a trajectory")
    for size in sizes:
        for name, (call, count) in calls(size).items():
            first = seconds(call)
            warm = best_times({name: call}, repeats=100, budget=1)[name]
            print_row(size, name, first, 1e3 * warm / count)
    times = "Run, ms", "Gradient, ms", "Ratio", "First run, s", "First gradient, s", "Ratio"
    print_header("Gradients", "Neurons", "Histories", *times)
    for size, count in itertools.product(sizes, (1, 48)):
        print_row(*gradient_row(size, count))


if __name__ == "__main__":
    main()
