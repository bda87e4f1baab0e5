"""The unroll and a training step beside PyTorch, and layered networks beside their alternatives.

Run it as `python -m benchmarks.unroll [beside_torch] [split] [graph]`. It needs PyTorch.
"""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxelman as je

from .timing import best_times, print_header, print_row, run_tables

IN_SIZE, OUT_SIZE = 4, 2
RUNS = (1, 1000), (64, 100)  # sequences, steps
KEY = jax.random.key(0)


def microseconds(**functions):
    times = best_times(functions, repeats=40, budget=0.4)
    return [1e6 * time for time in times.values()]


def in_turns(theirs, ours):
    """PyTorch on one thread or on all, and jaxelman. Idle threads spin, so turns are long."""
    times = []
    for threads in (os.cpu_count(), 1) * 2:
        torch.set_num_threads(threads)
        times.append(microseconds(torch=theirs) + microseconds(ours=ours))
    return np.min(times, 0).tolist()


def time_unroll(rnn, inputs):
    network, array = je.from_torch(rnn), jnp.asarray(inputs.numpy())
    with torch.inference_mode():
        np.testing.assert_allclose(network(array)[0], rnn(inputs)[0], atol=1e-5)
        return in_turns(lambda: rnn(inputs), lambda: network(array))


def time_training(rnn, inputs):
    """A squared error through a linear readout, its gradient, and one update by Adam."""
    readout = torch.nn.Linear(rnn.hidden_size, OUT_SIZE)
    targets = torch.randn(*inputs.shape[:-1], OUT_SIZE)
    torch_adam = torch.optim.Adam([*rnn.parameters(), *readout.parameters()], fused=True)

    def torch_step():
        torch_adam.zero_grad()
        loss = torch.nn.functional.mse_loss(readout(rnn(inputs)[0]), targets)
        loss.backward()
        torch_adam.step()
        return loss.item()

    network, adam = je.from_torch(rnn, readout), optax.adam(1e-3)
    params, rest = eqx.partition(network, je.trainable(network))

    @jax.jit
    def step(params, moments, inputs, targets):
        def error(params):
            return jnp.mean((eqx.combine(params, rest)(inputs)[0] - targets) ** 2)

        loss, gradient = jax.value_and_grad(error)(params)
        updates, moments = adam.update(gradient, moments)
        return optax.apply_updates(params, updates), moments, loss

    arguments = params, adam.init(params), jnp.asarray(inputs.numpy()), jnp.asarray(targets.numpy())
    np.testing.assert_allclose(step(*arguments)[2], torch_step(), rtol=1e-4)
    return in_turns(torch_step, lambda: step(*arguments))


def beside_torch():
    columns = "sequences × steps", "units", "run, µs", "× PyTorch", "training, µs", "× PyTorch"
    print_header(f"Beside torch.nn.RNN {torch.__version__}, float32", *columns)
    torch.manual_seed(0)
    for sequences, steps in RUNS:
        for units in (8, 32, 128):
            rnn = torch.nn.RNN(IN_SIZE, units, batch_first=True)
            inputs = torch.randn(sequences, steps, IN_SIZE)
            times = time_unroll(rnn, inputs), time_training(rnn, inputs)
            cells = [cell for theirs, ours in times for cell in (ours, theirs / ours)]
            print_row(f"{sequences} × {steps}", units, *cells)


def split_row(sizes, feedback):
    network = je.LayeredNetwork.stack(IN_SIZE, sizes, feedback=feedback, key=KEY)
    inputs = jax.random.normal(KEY, (1000, IN_SIZE))
    call = jax.jit(lambda network, inputs: network(inputs))
    scan = jax.jit(lambda net, inputs: je.AbstractNetwork.unroll(net, inputs, net.rest_state))
    ours, plain = microseconds(
        split=lambda: call(network, inputs), scan=lambda: scan(network, inputs)
    )
    print_row(", ".join(map(str, sizes)), "{} to {}".format(*feedback), ours, plain, plain / ours)


def graph_row(n, period, count):
    rng = np.random.default_rng(0)
    A, B, C = (
        rng.normal(size=(count, *shape)) * 0.5 / np.sqrt(shape[1])
        for shape in ((n, n), (n, IN_SIZE), (OUT_SIZE, n))
    )

    def both(A, B, C):
        layers = {"h": je.Layer(n, alpha=0.2), "y": je.Layer(OUT_SIZE, "identity")}
        links = [je.Link("input", "h", 0, B), je.Link("h", "h", 1, A), je.Link("h", "y", 0, C)]
        return je.LayeredNetwork(IN_SIZE, layers, links, "y"), je.Elman.from_weights(A, B, C, 0.2)

    def ratio(call, graph, elman):
        as_graph, as_class = microseconds(graph=lambda: call(graph), elman=lambda: call(elman))
        return as_graph / as_class

    inputs, cycle = (jnp.asarray(rng.normal(size=(steps, IN_SIZE))) for steps in (1000, period))
    one, many = both(A[0], B[0], C[0]), both(A, B, C)
    orbits = (ratio(lambda net: je.periodic_orbit(net, cycle), *pair) for pair in (one, many))
    print_row(f"{n}, {period}", count, ratio(lambda net: net(inputs), *one), *orbits)


def split():
    columns = "layer sizes", "feedback", "split, µs", "one scan, µs", "gain"
    print_header("Feedforward parts outside the scan: 1,000 steps, float32", *columns)
    split_row([8, 2], (1, 1))
    split_row([128, 128, 16, 128, 2], (3, 3))


def graph():
    columns = "n, N", "batch", "run", "one orbit", "batch of orbits"
    print_header("An Elman network's time as a graph over that as a class, float64", *columns)
    with jax.enable_x64(True):
        graph_row(8, 16, 5000)


if __name__ == "__main__":
    run_tables(beside_torch, split, graph)
