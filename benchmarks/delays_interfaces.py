"""Time `simulate` on each kind of batch, and its gradient, at the default tolerances.

Run `python -m benchmarks.delays_interfaces [batches] [gradients]`.
"""

from functools import partial

import equinox as eqx
import jax
import numpy as np

import jaxelman as je

from .delays import problem
from .timing import best_times, print_header, print_row, run_tables, seconds

SIZE = 30


def batches():
    network, ts, histories = problem(SIZE)
    count, rng = len(histories), np.random.default_rng(0)

    def states(network, history):
        return je.simulate(network, history, ts).ys

    def varied(name):
        values = getattr(network, name) * rng.uniform(0.9, 1.1, (count, SIZE, SIZE))
        return eqx.tree_at(lambda network: getattr(network, name), network, values)

    shared = je.DelayedNetwork.from_weights(network.W, 1.0, bias=network.bias)
    calls = {
        "Histories": partial(states, network, histories),
        "Histories, under `jit(vmap)`": partial(
            jax.jit(jax.vmap(states, (None, 0))), network, histories
        ),
        "Histories, with one delay for all links": partial(states, shared, histories),
        "Weights": partial(states, varied("W"), histories[0]),
        "Delays": partial(states, varied("delays"), histories[0]),
    }
    print_header("Kinds of batch", "What varies", "First call, s", "Then, ms a trajectory")
    for name, call in calls.items():
        first = seconds(call)
        print_row(name, first, 1e3 * best_times({name: call}, repeats=100, budget=1)[name] / count)


def gradients(count=48):
    """A loss and its gradient in all parameters, under `jit`."""
    network, ts, histories = problem(SIZE)

    def loss(network, histories):
        return (je.simulate(network, histories, ts).ys ** 2).sum()

    calls = {"Loss": jax.jit(loss), "Gradient": jax.jit(jax.grad(loss))}
    print_header("Gradients", "Call", "First call, s", "Then, ms")
    for name, function in calls.items():
        call = partial(function, network, histories[:count])
        print_row(name, seconds(call), 1e3 * best_times({name: call}, repeats=10)[name])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    run_tables(batches, gradients)
