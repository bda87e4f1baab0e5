"""The examples of the Elman paper, and random networks of every kind."""

import jax
import jax.numpy as jnp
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


def opaque(function):
    """The same function, behind a primitive that the proofs cannot enclose."""
    return lambda x: function(jnp.sort(x[..., None])[..., 0])


def henon(a=1.4):
    return je.from_step(lambda s, u: (jnp.stack([1 - a * s[0] ** 2 + s[1], 0.3 * s[0]]), s), [0, 0])


def gated(kind, size, seed, gain, layers=1, projection=0):
    """A GRU or an LSTM with one input, from PyTorch's arrays."""
    rng, rows, arrays = np.random.default_rng(seed), (3 if kind == "GRU" else 4) * size, {}
    shown = projection or size
    for layer in range(layers):
        shapes = {"weight_ih": (rows, shown if layer else 1), "weight_hh": (rows, shown)}
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        shapes |= {"weight_hr": (shown, size)} if projection else {}
        for name, shape in shapes.items():
            scale = gain / np.sqrt(shown) if name == "weight_hh" else 0.5
            arrays[f"{name}_l{layer}"] = scale * rng.normal(size=shape)
    return je.from_torch(arrays)


# Functions of two vectors, in NumPy or in JAX. Some have kinks, and some jump.
PIECES = [
    lambda xp, x, y: xp.tanh(2 * x) + 0.3 * y,
    lambda xp, x, y: xp.sin(2 * x + y),
    lambda xp, x, y: x * xp.tanh(y),
    lambda xp, x, y: x / (1 + y * y),
    lambda xp, x, y: xp.exp(-(x**2)) - 0.2 * y,
    lambda xp, x, y: xp.log(1 + x**2) - xp.sqrt(0.1 + y**2),
    lambda xp, x, y: xp.maximum(x, y),
    lambda xp, x, y: 1 - abs(x),
    lambda xp, x, y: xp.where(x > 0, x, 0.2 * x),
    lambda xp, x, y: xp.where(x > y, 0.5 * x, y + 0.3),
    lambda xp, x, y: x + (1 + xp.tanh(3 * y)) / 2 * (y - x),
    lambda xp, x, y: (x - y.mean(-1, keepdims=True)) / xp.sqrt(0.5 + y.var(-1, keepdims=True)),
]


def random_program(seed, size=2):
    """A network made of three random pieces, and its step on rows of states in NumPy."""
    rng = np.random.default_rng(seed)
    pieces = rng.choice(len(PIECES), 3)
    weights, drives = 0.9 * rng.normal(size=(3, size, size)), 0.4 * rng.normal(size=(3, size))

    def step(state, u, xp=np):
        value = state
        for piece, weight, drive in zip(pieces, weights, drives, strict=True):
            value = PIECES[piece](xp, value @ weight + drive * u, state)
        return value

    return je.from_step(lambda state, u: (step(state, u, jnp), state), np.zeros(size)), step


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
