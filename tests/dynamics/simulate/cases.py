"""Networks and an independent solver for the tests of `simulate`.

Compilation takes most of the time there, so the tests share the shapes of their arguments.
"""

import jax
import numpy as np

import jaxelman as je

HISTORY = np.array([0.5, -0.3])
AT_TEN = [-0.7104313128, 0.5995695799]


def oscillator(p=0.7, q=1.1, absent=0.0):
    return je.DelayedNetwork.from_weights([[0, 2], [-1.5, 0]], [[absent, p], [q, absent]])


def linear(W, delay, decay=1.0):
    return je.DelayedNetwork.from_weights(W, np.full((2, 2), delay), decay, activation="identity")


def chain(delay=0.73, weight=1.0, decay=1.0):
    return linear([[0, 0], [weight, 0]], delay, decay)


def pair(weight, delay, decay=1.0):
    """Two neurons, each with a link to itself alone."""
    return je.DelayedNetwork.from_weights(np.eye(2) * weight, delay * np.ones((2, 2)), decay)


def end(*arguments, **options):
    return np.asarray(je.simulate(*arguments, **options).ys[..., -1, :])


def assert_close(actual, desired, error):
    np.testing.assert_allclose(actual, desired, rtol=0, atol=error)


def within(precision, single, double):
    return single if precision == np.float32 else double


def runge_kutta(network, history, steps, h=1e-3, inputs=lambda t: 0):
    """An independent solver: classical Runge-Kutta, with a cubic Hermite past."""
    W, delays, decay, bias = (np.asarray(leaf, float) for leaf in jax.tree.leaves(network))
    x, slope = np.zeros((2, steps + 2, len(W)))
    x[0], sender = history, np.arange(len(W))

    def drive(position):
        k, s = np.divmod(np.maximum(position - delays / h, 0), 1)
        a, b = (k.astype(int), sender), (k.astype(int) + 1, sender)
        past = (1 - s) ** 2 * ((1 + 2 * s) * x[a] + s * h * slope[a])
        past += s**2 * ((3 - 2 * s) * x[b] - (1 - s) * h * slope[b])
        return (W * np.tanh(past)).sum(1) + bias + inputs(position * h)

    last = drive(0)
    for k in range(steps):
        slope[k] = last - decay * x[k]
        middle, last = drive(k + 0.5), drive(k + 1)
        second = middle - decay * (x[k] + h / 2 * slope[k])
        third = middle - decay * (x[k] + h / 2 * second)
        x[k + 1] = x[k] + h / 6 * (
            slope[k] + 2 * (second + third) + last - decay * (x[k] + h * third)
        )
    return x[:-1]
