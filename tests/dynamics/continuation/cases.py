"""Builds that the tests share, so that they share compiled programs too."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxelman as je

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())["cases"]
CIRCLE, FLIP_BUBBLE, PITCHFORK_BUBBLE, POLE, JUMP, LOGISTIC, NEURON, CLIPPED = range(8)


def neuron(gain, drive):
    return je.Elman.from_weights([[gain]], [[1.0]]), [[drive]]


def neuron_fold(gain):
    """The positive drive at which `neuron` folds."""
    state = np.sqrt(1 - 1 / gain)
    return gain * state - np.arctanh(state)


def scalar_map(p, form, c, unit, offset):
    """One of several maps, of a state that is measured in `unit` from `offset`."""

    def step(state, u):
        x = (state - offset) / unit
        forms = [
            x + 0.1 * (1 - x * x - p * p),
            -(1 + c - p * p) * x + x**3,
            (1 + c - p * p) * x - x**3,
            p * x + 1,
            p + (p > 0.5) + 0 * x,
            p * x * (1 - x),
            jnp.tanh(c * x + p),
            jnp.clip(c * x + p, -1, 1),
        ]
        return offset + unit * jnp.stack(forms)[form], state

    return je.from_step(step, [0.0]), [[0.0]]


def map_at(form, c=0.0, unit=1.0, offset=0.0, **others):
    return {"form": form, "c": c, "unit": unit, "offset": offset} | others


def reference_build(case, A=None):
    A = np.array(case["A"]) if A is None else A

    def build(g, a):
        network = je.Elman.from_weights(g * A, case["B"], None, case["alpha"], case["b"])
        return network, a * np.array(case["u"])

    return build


def first_branch(case):
    expected = case["branches"][0]
    ranges = {expected["parameter"]: expected["range"]}
    return je.continuation(reference_build(case), ranges, expected["fixed"])


def kinds(branch):
    return [point.kind for point in branch.bifurcations]


def values(branch, name):
    return [point.parameters[name] for point in branch.bifurcations]
