"""Time `periodic_orbit` as a layer in training: python -m benchmarks.training [SEED] [ROWS]

One network and a minibatch of inputs, under `jit`. The rival is backpropagation through the
shortest burn-in whose loss and gradient are as accurate. The rows are drawn from the seed.
"""

import sys
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxelman as je

from .timing import best_times, print_header, print_row, seconds

KINDS = "Elman", "layered", "GRU", "LSTM", "from_step"
INPUTS, OUTPUTS = 4, 2
# The least error asked of the rival, relative to the gradient's largest entry: the default `rtol`.
LEAST_ERROR = {"float32": 2e-6, "float64": 1e-12}
MOST_WORK = 2**33  # states² × members × steps, so that a row takes seconds


def make(kind, n, rate, key):
    """Parameters, and a function from them to a network that forgets at about `rate` a step."""
    keys, gap = jax.random.split(key, 5), 1 - rate

    def weight(index, rows, columns, gain=1.0):
        return gain * jax.random.normal(keys[index], (rows, columns)) / columns**0.5

    if kind in ("GRU", "LSTM"):
        cell = (eqx.nn.GRUCell if kind == "GRU" else eqx.nn.LSTMCell)(INPUTS, n, key=keys[0])
        # Both cells have the gate that keeps the state in second place.
        keeps = jnp.zeros_like(cell.bias).at[n : 2 * n].set(np.log(1 / (1.5 * gap) - 1))
        if kind == "LSTM":
            keeps = keeps.at[:n].set(np.log(gap))
        cell = eqx.tree_at(lambda cell: cell.bias, cell, cell.bias + keeps)
        return (cell, eqx.nn.Linear(n, OUTPUTS, key=keys[1])), lambda parts: je.from_cell(*parts)
    alpha = 1 - 2 * gap
    A, B, C = weight(0, n, n, gap), weight(1, n, INPUTS, 0.5), weight(2, OUTPUTS, n)
    if kind == "Elman":
        return (A, B, C), lambda parts: je.Elman.from_weights(*parts, alpha=alpha)
    if kind == "layered":
        half = n // 2
        layers = {name: je.Layer(half, alpha=alpha) for name in ("first", "second")}
        links = [je.Link("input", "first"), je.Link("first", "second"), je.Link("second", "out")]
        links += [je.Link(name, name, delay=1) for name in layers]
        layers["out"] = je.Layer(OUTPUTS, activation="identity")
        net = je.LayeredNetwork(INPUTS, layers, links, "out", key=keys[0])
        params, rest = eqx.partition(net, je.trainable(net))
        return params, lambda params: eqx.combine(params, rest)

    def leaky(parts, state, u):
        A, B, C = parts
        state = alpha * state + 2 * gap * jnp.tanh(A @ state + B @ u)
        return state, C @ state

    return (A / (2 * gap), B, C), lambda parts: je.from_step(partial(leaky, parts), jnp.zeros(n))


def by_orbit(build, params, inputs):
    return jnp.mean((je.periodic_orbit(build(params), inputs).outputs - 0.1) ** 2)


def by_burn_in(build, periods, params, inputs):
    network = build(params)

    def member(u):
        return jax.lax.scan(network.step, network.rest_state, jnp.tile(u, (periods, 1)))[1]

    return jnp.mean((jax.vmap(member)(inputs)[:, -inputs.shape[1] :] - 0.1) ** 2)


def error_of(found, exact):
    (loss, gradient), (exact_loss, exact_gradient) = found, exact
    flat, exact_flat = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (gradient, exact_gradient)
    )
    loss_error = abs(float(loss) / float(exact_loss) - 1)
    return max(abs(flat - exact_flat).max() / abs(exact_flat).max(), loss_error)


def row(kind, n, members, period, rate, dtype, key):
    params, build = make(kind, n, rate, key)
    inputs = jax.random.normal(key, (members, period, INPUTS))

    def compiled(loss, *settings):
        return partial(jax.jit(jax.value_and_grad(partial(loss, build, *settings))), params, inputs)

    ours = compiled(by_orbit)
    first_call = seconds(ours)
    network = build(params)
    orbit = je.periodic_orbit(network, inputs[0])
    exponent = float(je.leading_exponent(network, inputs[0], orbit))
    # The reference is a burn-in whose error is far below that of either.
    needed = np.log(LEAST_ERROR[dtype]) / (exponent * period)
    exact = compiled(by_burn_in, int(1.6 * needed) + 3)()
    error = error_of(ours(), exact)
    short, enough = 1, int(1.6 * needed) + 3
    while enough - short > max(1, enough // 16):
        middle = (short + enough) // 2
        is_enough = error_of(compiled(by_burn_in, middle)(), exact) <= max(
            error, LEAST_ERROR[dtype]
        )
        short, enough = (short, middle) if is_enough else (middle, enough)
    rival = compiled(by_burn_in, enough)
    first_rival = seconds(rival)
    times = best_times({"ours": ours, "rival": rival}, repeats=7, budget=1.0)
    ratio = times["rival"] / times["ours"]
    compiling = (first_call - times["ours"]) / (first_rival - times["rival"])
    print_row(
        *(kind, dtype, n, members, period, float(np.exp(exponent)), f"{error:.0e}", enough),
        *(times["ours"] * 1e3, ratio, compiling),
    )
    return ratio, compiling


def main(seed=11, rows=15):
    print_header(
        f"Loss and gradient, seed {seed}",
        *("network", "precision", "units", "batch", "N", "rate", "error", "burn-in periods"),
        *("ms", "× backpropagation", "compile time over the rival's"),
    )
    random, results = np.random.default_rng(seed), []
    while len(results) < rows:
        n, members, period = (
            int(np.exp(random.uniform(np.log(low), np.log(high))))
            for low, high in ((16, 513), (8, 257), (8, 513))
        )
        rate = 1 - np.exp(random.uniform(np.log(0.01), np.log(0.5)))
        kind, dtype = KINDS[len(results) % 5], ("float32", "float64")[len(results) % 2]
        gates = {"GRU": 3, "LSTM": 4}.get(kind, 1)
        if gates * n * n * members * (2 * period + 25 / (1 - rate)) <= MOST_WORK:
            with jax.enable_x64(dtype == "float64"):
                key = jax.random.key(len(results))
                results.append(row(kind, n, members, period, rate, dtype, key))
    results, blank = np.array(results), [""] * 8
    print_row("geometric mean", *blank, *np.exp(np.log(results).mean(0)))
    print_row("worst", *blank, results[:, 0].min(), results[:, 1].max())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
