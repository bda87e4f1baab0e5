"""Networks whose oscillations are known.

Those in cycles.json are x' = -decay x + g W f(x(t - tau delays)) + bias + a input(t). Their cycles
come from a separate collocation code, and agree with DDE-BIFTOOL to 1e-8.
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxelman as je

REFERENCES = json.loads(Path(__file__).with_name("cycles.json").read_text())


def mackey_glass(x):
    return x / (1 + x**10)


def reference_arguments(case, g=1.0, tau=1.0, a=0.0):
    """The network, and for a forced one its input and period too."""
    activation = "tanh" if case["activation"] == "tanh" else mackey_glass
    W, delays = g * np.array(case["W"]), tau * np.array(case["delays"])
    network = je.DelayedNetwork.from_weights(W, delays, case["decay"], case["bias"], activation)
    if "input" not in case:
        return (network,)
    period, cosines, sines = (np.array(case["input"][key]) for key in ("period", "cos", "sin"))

    def inputs(t):
        angle = 2 * np.pi * t / period
        return a * (cosines * jnp.cos(angle) + sines * jnp.sin(angle))

    return network, inputs, period


def neuron(delay=2.0, weight=-2.0, **others):
    W, delays = (jnp.asarray(value)[..., None, None] for value in (weight, delay))
    return je.DelayedNetwork.from_weights(W, delays, **others)


def circle_map(growth, angle, twist=0.0):
    """z' = z exp(growth - |z|² + i (angle + twist |z|²)), with z = s[0] + i s[1].

    It goes round the circle of radius √growth at the frequency angle + twist growth, and the
    radius has the multiplier 1 - 2 growth.
    """

    def step(state, u):
        square = state @ state
        turn = angle + twist * square
        rotation = jnp.array([[jnp.cos(turn), -jnp.sin(turn)], [jnp.sin(turn), jnp.cos(turn)]])
        return jnp.exp(growth - square) * rotation @ state, state[:1]

    return je.from_step(step, jnp.zeros(2))


def rotor(gain, angle):
    """Two tanh neurons, which turn by about this angle in each step."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return je.Elman.from_weights(gain * rotation, [[1.0], [0.0]])


def random_mam(seed, fields=(2, 2), gain=2.0):
    random, size = np.random.default_rng(seed), sum(fields)
    field = np.repeat(np.arange(len(fields)), fields)
    W = gain * random.normal(size=(size, size)) * (field[:, None] != field) / np.sqrt(size / 2)
    delays, bias = random.uniform(0.3, 3, W.shape), random.normal(0, 0.1, size)
    return je.MAM.from_weights(
        W, delays, fields=fields, decay=random.uniform(0.7, 1.3, size), bias=bias
    )


def distance_to_curve(wave, states):
    """Of each state from the nearest point of the curve's polygon, as a share of its range."""
    points = np.asarray(wave(np.linspace(0, float(wave.period), 4001)), float)
    states, sides = np.asarray(states, float)[:, None] - points[:-1], np.diff(points, axis=0)
    along = np.clip((states * sides).sum(-1) / np.square(sides).sum(-1), 0, 1)
    gaps = np.linalg.norm(states - along[..., None] * sides, axis=-1)
    return gaps.min(1) / np.ptp(points, axis=0).max()
