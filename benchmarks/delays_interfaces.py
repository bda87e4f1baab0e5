"""Time `simulate` through each way of calling it, at the default tolerances.

Run `python -m benchmarks.delays_interfaces [SIZE ...]`.
"""

import argparse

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
    gradient = jax.jit(jax.grad(lambda network: (states(network, one) ** 2).sum()))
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
        "`jit(grad)` in all parameters": (lambda: gradient(network), 1),
    }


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


if __name__ == "__main__":
    main()
