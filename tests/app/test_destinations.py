import types

import numpy as np

import jaxelman as je
from jaxelman.app.destinations import UNSETTLED, destinations

TS = np.linspace(0, 100, 101)


def ends(found, *courses, delay=0.0):
    ys = np.array(courses)[..., None]
    run = types.SimpleNamespace(ts=TS, ys=ys, success=np.ones(len(ys), bool))
    return destinations(run, found, delay).tolist()


def test_a_run_ends_at_an_unstable_equilibrium_only_if_it_closes_in():
    found = je.equilibria(je.DelayedNetwork.from_weights([[2.0]], 1.0))
    leaving, ringing, closing = 1e-10 * np.exp(TS / 10), 1e-6 * np.sin(TS), np.exp(-TS / 2)
    assert ends(found, leaving, ringing, closing) == [UNSETTLED, UNSETTLED, 1]


def test_a_run_must_rest_for_a_whole_delay_and_on_the_scale_of_the_equilibria():
    tiny = je.Activation.from_named("tanh", gain=1e5, scale=1e-5)
    found = je.equilibria(je.DelayedNetwork.from_weights([[2.0]], 1.0, activation=tiny))
    high = found.points[2, 0]
    late, swinging = np.where(TS > 70, high, -high), high * (1 + np.sin(TS) / 4)
    assert ends(found, late, swinging) == [2, UNSETTLED]
    assert ends(found, late, delay=50) == ends(found, high + 0 * TS, delay=200) == [UNSETTLED]
