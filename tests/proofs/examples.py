"""The examples of the Elman paper, and random networks of every kind."""

import jax
import numpy as np

import jaxelman as je

INPUTS = np.array([[0.0, 1], [1, 2], [2, 3]])
A = 1 / np.array([[2, 4, 8], [8, 4, 16], [16, 32, 8]])
B = 1 / np.array([[2, 3], [3, 4], [4, 8]])
C = np.array([[1.0, 3, 9], [3, 1, 3], [9, 84, 1], [27, 0, 81]])
D = 1 / np.array([[3, 9, 27, 81], [27, 9, 81, 243], [81, 243, 27, 9], [9, 81, 243, 81]])

KINDS = ("classical", "modified", "mixed", "ohf", "linear ohf", "graph")


def example_1a():
    return je.Elman.from_weights(
        np.full((3, 3), 0.5), np.full((3, 2), 0.5), None, 0.5, activation="sigmoid"
    )


def example_1b():
    return je.Elman.from_weights(A, B, alpha=0.5, activation="sigmoid")


def example_2():
    return je.OHFElman.from_weights(A, B, C, D, 0.5, 1 / 3, None, [0, 1, 3, 3], "sigmoid")


def neuron(weight, **options):
    return je.Elman.from_weights([[weight]], [[1.0]], **options)


def random_network(kind, seed, gain):
    """A network with one input. Those of one kind share their structure."""
    rng = np.random.default_rng(seed)

    def draw(rows, columns, scale=gain):
        return scale * rng.normal(size=(rows, columns)) / np.sqrt(columns)

    if kind == "graph":
        layers = {
            "front": je.Layer(2, "relu"),
            "a": je.Layer(3, bias=draw(1, 3)[0]),
            "b": je.Layer(2, "sigmoid", alpha=0.3),
            "c": je.Layer(2),
            "tail": je.Layer(2, "identity", alpha=0.6),
        }
        sizes = {"input": 1} | {name: layer.size for name, layer in layers.items()}
        edges = [
            ("input", "front", 1),
            ("front", "a", 0),
            ("a", "b", 0),
            ("b", "c", 0),
            ("a", "c", 0),
        ]
        edges += [("c", "a", 1), ("b", "a", 2), ("c", "tail", 0), ("tail", "tail", 1)]
        links = [
            je.Link(*edge, draw(sizes[edge[1]], sizes[edge[0]], 0.2 if edge[0] == "tail" else gain))
            for edge in edges
        ]
        return je.LayeredNetwork(1, layers, links, "tail")
    alpha = 0 if kind == "classical" else 0.6
    hidden = draw(4, 4) * (1 - alpha), draw(4, 1, 0.5)
    if "ohf" in kind:
        output = "identity" if "linear" in kind else "tanh"
        feedback = draw(2, 4, 20), draw(2, 2, 0.4)
        return je.OHFElman.from_weights(*hidden, *feedback, alpha, 0.3, output_activation=output)
    activation = ["relu", "saturating", "sigmoid", "identity"] if kind == "mixed" else "tanh"
    return je.Elman.from_weights(*hidden, None, alpha, draw(1, 4, 0.3)[0], activation=activation)


@jax.jit
def trajectories(network, inputs, starts):
    """The state that each input meets, for each start: (starts, time, n)."""

    def run(state):
        return jax.lax.scan(lambda state, u: (network.step(state, u)[0], state), state, inputs)[1]

    return jax.vmap(run)(starts)
