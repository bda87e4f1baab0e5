"""Branches, events and curves that were computed with mpmath, and confirmed by AUTO-07p."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation.cases import REFERENCES, first_branch, kinds, reference_build

# In the parameter and the angle. States get ten times as much.
TOLERANCES = {"float64": 1e-8, "float32": 5e-5}


def check_events(branch, expected, tolerance):
    assert branch.success and kinds(branch) == [event["kind"] for event in expected["events"]]
    name, steps = expected["parameter"], branch.input_period
    assert branch.solutions.period == expected["period_multiple"] * steps
    for point, event in zip(branch.bifurcations, expected["events"], strict=True):
        assert abs(float(point.parameters[name]) - event[name]) < tolerance
        assert abs(point.solution.states[::steps] - event["state"]).max(1).min() < 10 * tolerance
        assert abs(point.angle - event.get("angle", point.angle)) < tolerance
        assert list(point.unstable) == event["unstable_before_after"]
        if "criticality" in event:
            assert point.supercritical is (event["criticality"] == "supercritical")
    if "end" in expected:
        ends = branch.where(**{name: expected["range"][1]}).states[:, 0]
        assert abs(ends - expected["end"]).max(1).min() < 10 * tolerance


def check_curve(case, branch, expected, tolerance):
    ((name, value),) = expected["through"].items()
    (other,) = {"g", "a"} - {name}
    point = min(branch.bifurcations, key=lambda point: abs(point.parameters[name] - value))
    curve = je.continuation(reference_build(case), expected["box"], start=point)
    assert curve.success and curve.kind == expected["kind"]
    assert kinds(curve) == ["cusp"] * len(expected["cusps"])
    cusps = sorted((cusp.parameters["g"], cusp.parameters["a"]) for cusp in curve.bifurcations)
    wanted = sorted((cusp["g"], cusp["a"]) for cusp in expected["cusps"])
    np.testing.assert_allclose(cusps, wanted, rtol=0, atol=tolerance)
    for known in expected["points"]:
        misses = abs(curve.parameters_where(**{other: known[other]})[name] - known[name])
        states = curve.where(**{other: known[other]}).states[misses.argmin(), 0]
        assert misses.min() < tolerance and abs(states - known["state"]).max() < 10 * tolerance


def test_a_torus_and_a_doubling_of_the_unstable_orbit():
    case = REFERENCES["torus"]
    branch = first_branch(case)
    check_events(branch, case["branches"][0], 1e-8)
    assert branch.solutions.residual.max() < 1e-11 and branch.ends == ("range", "range")


@pytest.mark.thorough
@pytest.mark.parametrize("name", REFERENCES)
def test_every_branch_event_and_curve(name, precision):
    case, tolerance = REFERENCES[name], TOLERANCES[precision.name]
    first = branch = first_branch(case)
    check_events(first, case["branches"][0], tolerance)
    for expected in case["branches"][1:]:
        ranges = {expected["parameter"]: expected["range"]}
        branch = je.continuation(reference_build(case), ranges, start=branch.bifurcations[0])
        check_events(branch, expected, tolerance)
    for expected in case["curves"]:
        check_curve(case, first, expected, tolerance)


@pytest.mark.thorough
def test_random_networks_agree_with_floquet_on_a_fine_grid():
    rng, count = np.random.default_rng(0), 32
    A, B, bias = (jnp.asarray(rng.normal(size=(count, 4, *shape))) for shape in [(4,), (1,), ()])
    inputs = 0.5 * np.sin(2 * np.pi * np.arange(5) / 5)[:, None]

    def build(gain, index):
        weights = jnp.asarray(gain)[..., None, None] * A[index] / 2
        return je.Elman.from_weights(weights, B[index], None, 0.25, bias[index] / 4), inputs

    at = {"index": np.arange(count)}
    branches = je.continuation(build, {"gain": (0, 4)}, at)
    fine = je.continuation(build, {"gain": (0, 4)}, at, max_step=0.004)
    assert branches.success.all() and len({kind for b in branches for kind in kinds(b)}) == 3
    gains, indices = (np.hstack([b.parameters[name] for b in fine]) for name in ("gain", "index"))
    orbits = jax.tree.map(lambda *rows: np.concatenate(rows), *(b.solutions for b in fine))
    counts = np.sum(np.asarray(je.floquet(*build(gains, indices), orbits).exponents) > 0, axis=1)
    for index, (branch, finely) in enumerate(zip(branches, fine, strict=True)):
        np.testing.assert_array_equal(finely.unstable, counts[indices == index])
        changes = np.diff(finely.unstable)
        steps = [point.unstable[1] - point.unstable[0] for point in branch.bifurcations]
        assert steps == changes[changes != 0].tolist()
        for point, again in zip(branch.bifurcations, finely.bifurcations, strict=True):
            assert abs(point.parameters["gain"] - again.parameters["gain"]) < 1e-9
