"""Two chaotic delayed networks, with exponents from long runs of a separate C program.

It took fixed Runge-Kutta steps, and JiTCDDE 1.8.3 agrees with it within two standard errors.
"""

from typing import NamedTuple

import numpy as np

import jaxelman as je


class Reference(NamedTuple):
    exponents: list[float]
    standard_error: list[float]
    spread: list[float]  # the standard deviation of a run, times the root of its duration

    def allowed(self, duration):
        statistical = np.sqrt(np.square(self.spread) / duration + np.square(self.standard_error))
        return 4 * statistical + 10 / duration


MACKEY_GLASS = Reference(
    [0.005142, 0, -0.03873, -0.052763],
    [7.8e-6, 6e-7, 1.6e-5, 1.7e-5],
    [0.035, 0.0026, 0.072, 0.078],
)
MAM = Reference(
    [0.047305, 0, -0.025635, -0.10159], [2.8e-4, 2.4e-5, 4.2e-4, 6e-4], [0.25, 0.022, 0.37, 0.54]
)
W = [
    [0, 0, 0, -1.55, 0.29, -1.42, 0.61, 0.4, 0.55],
    [0, 0, 0, -0.2, 1.01, -0.39, -0.15, -0.48, -0.34],
    [0, 0, 0, -0.24, -0.41, 0.06, -0.9, 0.03, 0.87],
    [-0.51, -0.03, 1.88, 0, 0, 0, 1.2, 1.36, -0.81],
    [0.38, 0, -0.39, 0, 0, 0, 0.2, 0.05, 1.25],
    [0.78, -0.77, -0.17, 0, 0, 0, 0.15, -1.08, -0.82],
    [-1.14, 0.19, -0.37, 0.62, 0.08, 0.38, 0, 0, 0],
    [-0.65, 0.79, 0.65, 1.51, -0.09, -0.39, 0, 0, 0],
    [0.32, -0.59, -1.73, 0.41, -0.39, -0.24, 0, 0, 0],
]
DELAYS = [
    [0, 0, 0, 0.7, 0.7, 2.7, 2.4, 0.7, 1.2],
    [0, 0, 0, 2.4, 2.2, 2.2, 0.6, 0.6, 1.3],
    [0, 0, 0, 1.1, 2.1, 2.9, 1.7, 1.9, 1.2],
    [2.4, 0.9, 2.2, 0, 0, 0, 2.6, 1.9, 2.8],
    [1.6, 0.5, 2.9, 0, 0, 0, 0.8, 2.7, 0.7],
    [1.3, 0.9, 1.7, 0, 0, 0, 0.9, 1.7, 2.2],
    [0.5, 2.7, 2.4, 2.4, 2.3, 2.9, 0, 0, 0],
    [0.5, 2.1, 2.1, 2.8, 0.7, 1.4, 0, 0, 0],
    [0.9, 0.6, 1.8, 0.7, 1.7, 2.3, 0, 0, 0],
]
DECAY = [0.8, 1.1, 1.1, 1.0, 0.9, 0.8, 0.9, 1.0, 1.3]
BIAS = [-0.02, -0.16, -0.08, -0.13, -0.05, 0.01, 0.09, -0.19, -0.02]


def hump(x):
    return x / (1 + x**10)


def mackey_glass(delay=17.0):
    """Its history is 0.9."""
    return je.DelayedNetwork.from_weights([[0.2]], delay, 0.1, activation=hump)


def mam():
    """Its history is 0.1."""
    return je.MAM.from_weights(3 * np.array(W), DELAYS, (3, 3, 3), DECAY, BIAS)
