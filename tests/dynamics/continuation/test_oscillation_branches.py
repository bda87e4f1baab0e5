import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.optimize

import jaxelman as je
from tests.dynamics.continuation.cases import kinds
from tests.dynamics.oscillations.cases import REFERENCES, circle_map, reference_arguments

HOPF_DELAY = 2 * np.pi / 27**0.5  # of `neuron`


def neuron(delay=2.0, bias=0.0):
    return je.DelayedNetwork.from_weights([[-2.0]], delay, bias=bias)


def reference_build(name):
    def build(g=1.0, tau=1.0, a=0.0):
        built = reference_arguments(REFERENCES[name], g, tau, a)
        return built if len(built) == 3 else built[0]

    return build


def assert_holds_cycles(branches, name, atol):
    """Each reference cycle is on one of the branches."""
    (varied,) = branches[0].varied
    for cycle in REFERENCES[name]["cycles"]:
        waves = [wave for b in branches for wave in b.where(**{varied: cycle["at"][varied]})]
        wave = min(waves, key=lambda wave: abs(wave.period - cycle["period"]))
        multipliers = np.array(cycle["multipliers"]) @ [1, 1j]
        np.testing.assert_allclose(wave.period, cycle["period"], rtol=atol)
        np.testing.assert_allclose(wave.multipliers[: len(multipliers)], multipliers, atol=atol)
        states = wave(np.linspace(0, float(wave.period), 4001))
        np.testing.assert_allclose(states.max(0), cycle["max"], atol=atol + 1e-5)


def tolerance(precision):
    return 1e-8 if precision == np.float64 else 1e-4


def test_a_diagram_follows_hopf_points_to_their_cycles(precision):
    rest, *cycles = je.bifurcation_diagram(reference_build("B1_one_neuron"), {"tau": (0.5, 6.2)})
    assert [set(branch.unstable.tolist()) for branch in cycles] == [{0}, {2}]
    assert all(branch.ends == ("merged", "range") for branch in cycles)
    assert_holds_cycles(cycles, "B1_one_neuron", tolerance(precision))
    extremes = [line.get_ydata()[-1] for line in je.plot.branches(cycles[0]).lines]
    np.testing.assert_allclose(extremes, [-1.885, 1.885], atol=0.01)
    assert cycles[0].to_xarray()["period"].shape == (len(cycles[0]),)
    plt.close("all")


@pytest.mark.thorough
@pytest.mark.parametrize("name, high", [("B2_mam_stable_cycle", 1.6), ("B8_large", 1.25)])
def test_the_cycles_of_a_mam(name, high, precision):
    _, cycles = je.bifurcation_diagram(reference_build(name), {"g": (0.3, high)})
    assert_holds_cycles([cycles], name, tolerance(precision))
    assert not (cycles.bifurcations or cycles.unstable.any())


def test_mackey_glass_doubles_its_period(precision):
    build, atol = reference_build("B5_mackey_glass_cycles"), tolerance(precision)
    _, cycles, doubled = je.bifurcation_diagram(build, {"tau": (2, 14.2)}, guess=0.9)
    assert_holds_cycles([cycles], "B5_mackey_glass_cycles", atol)
    (flip,) = cycles.bifurcations
    assert flip.kind == "period_doubling" and flip.unstable == (0, 1) and flip.supercritical
    np.testing.assert_allclose(flip.parameters["tau"], 13.249215257565, atol=atol, rtol=0)
    assert doubled.ends == ("merged", "range") and not doubled.unstable.any()
    np.testing.assert_allclose(doubled.solutions.period[0], 2 * 39.1964960807, rtol=atol)
    # From the other end, the doubled cycle halves there.
    back = je.continuation(build, {"tau": (2, 14.2)}, at={"tau": 14.2}, guess=doubled.solutions[-1])
    (end,) = back.bifurcations
    found = end.parameters["tau"], end.solution.period
    np.testing.assert_allclose(found, [13.249215257565, 39.1964960807], rtol=atol)


@pytest.mark.thorough
def test_a_forced_mam_is_entrained_past_a_torus_point(precision):
    branch = je.continuation(reference_build("B4_forced_mam"), {"a": (0, 1.6)}, at={"g": 1.6})
    (torus,), atol = branch.bifurcations, tolerance(precision)
    assert torus.kind == "neimark_sacker" and torus.unstable == (2, 0)
    found = torus.parameters["a"], torus.angle
    np.testing.assert_allclose(found, [0.86143716379, 2.08584761128], atol=atol, rtol=0)
    assert_holds_cycles([branch], "B4_forced_mam", atol)


def test_a_subcritical_cycle_turns_at_a_fold():
    def build(gain):
        return je.DelayedNetwork.from_weights(
            [[-gain]], 2.0, activation=lambda x: jnp.tanh(x + x**3)
        )

    rest, cycles = je.bifurcation_diagram(build, {"gain": (1, 2)})
    (fold,) = cycles.bifurcations
    assert rest.bifurcations[0].supercritical is False
    assert fold.kind == "fold" and fold.unstable == (1, 0)
    np.testing.assert_allclose(fold.solution.multipliers[0], 1, atol=1e-6)
    gain = fold.parameters["gain"]
    assert cycles.where(gain=gain + 1e-4).stable.tolist() == [False, True]
    assert len(cycles.where(gain=gain - 1e-4)) == 0
    # Between the fold and the Hopf point a large history reaches the cycle, though rest is stable.
    between = {"gain": (gain + rest.bifurcations[0].parameters["gain"]) / 2}
    reached = je.continuation(lambda gain: (build(gain), 2.0), {"gain": (1, 2)}, at=between)
    assert reached.kind == "oscillation"


@pytest.mark.thorough
def test_a_cycle_that_grows_into_a_saddle_has_an_infinite_period(precision):
    def build(delay):
        return je.DelayedNetwork.from_synapses([(0, 0, 2.6, 0.0), (0, 0, -1.3, delay)], bias=0.02)

    ranges = {"delay": (0.1, 3)}
    (hopf,) = je.continuation(build, ranges, guess=1.0).bifurcations
    cycles = je.continuation(build, ranges, start=hopf)
    assert cycles.ends == ("merged", "infinite_period") and not cycles.bifurcations
    states = cycles.solutions[-1](np.linspace(0, float(cycles.solutions.period[-1]), 1000))
    saddle = scipy.optimize.brentq(lambda x: 1.3 * np.tanh(x) - x + 0.02, -0.3, 0)
    assert abs(states - saddle).min() < 1e-3
    # Time near the saddle adds to the multiplier's logarithm at the sum of its two leading roots.
    rows = abs(cycles.solutions.period[:, None] - np.array([25, 45])).argmin(0)
    delays = np.asarray(cycles.parameters["delay"])[rows]
    waves = [
        je.oscillation(build(d), guess=cycles.solutions[i])
        for d, i in zip(delays, rows, strict=True)
    ]
    logs = [np.log(abs(wave.multipliers[0])) for wave in waves]
    roots = je.characteristic_roots(build(delays[1]), [saddle]).roots
    slope = (logs[1] - logs[0]) / (waves[1].period - waves[0].period)
    np.testing.assert_allclose(slope, roots[:2].real.sum(), rtol=0.02)


@pytest.mark.thorough
def test_a_relu_cycle_leaves_its_continuum_and_agrees_with_a_run():
    def build(delay):
        return je.DelayedNetwork.from_weights([[-3.0]], delay, bias=1.0, activation="relu")

    _, cycles = je.bifurcation_diagram(build, {"delay": (0.1, 2)})
    (wave,), times = cycles.where(delay=1.5), np.linspace(50, 60, 2001)
    run = je.simulate(build(1.5), 0.5, times)
    np.testing.assert_allclose(wave(times).min(), run.ys.min(), atol=1e-3)
    assert cycles.success and wave.stable


def test_cycles_join_two_hopf_points():
    rest, cycles = je.bifurcation_diagram(neuron, {"bias": (-4, 4)})
    (end,), second = cycles.bifurcations, rest.bifurcations[1]
    assert cycles.ends == ("merged", "merged") and end.kind == "hopf" and end.supercritical
    found = end.parameters["bias"], end.frequency, *end.solution.states
    expected = second.parameters["bias"], second.frequency, *second.solution.states
    np.testing.assert_allclose(found, expected, atol=1e-8)
    marks = je.plot.branches(cycles).lines[-1]
    np.testing.assert_allclose(marks.get_ydata(), second.solution.states[0], atol=1e-8)
    plt.close("all")


@pytest.mark.thorough
def test_a_diagram_finds_the_equilibria_from_a_cycle():
    wave = je.oscillation(neuron(), guess=[[1], [0], [-1], [0]], period=5.0)
    cycles, rest, second = je.bifurcation_diagram(
        neuron, {"delay": (0, 5)}, {"delay": 2}, start=wave
    )
    np.testing.assert_allclose(cycles.bifurcations[0].parameters["delay"], HOPF_DELAY, atol=1e-8)
    assert kinds(rest) == ["hopf", "hopf"] and second.unstable.all()


@pytest.mark.thorough
@pytest.mark.parametrize("start, bias", [(0.5, 0.0), (jnp.cos, 0.0), (None, 0.1)])
def test_a_branch_starts_on_what_the_run_reaches(start, bias):
    at = {"delay": [1.0, 2.0], "bias": bias}
    rest, cycles = je.continuation(neuron, {"delay": (0, 3)}, at, start=start)
    assert (rest.kind, cycles.kind) == ("equilibrium", "oscillation")
    found, expected = (branch.bifurcations[0].parameters["delay"] for branch in (cycles, rest))
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_rest_that_is_an_equilibrium_stays_one():
    assert je.continuation(neuron, {"delay": (2, 3)}).kind == "equilibrium"


def test_a_forced_neuron_flips_and_breaks_its_symmetry():
    def build(gain):
        return (
            je.Elman.from_weights([[gain]], [[1.0]]),
            lambda t: jnp.cos(0.86 * t) / 2,
            2 * np.pi / 0.86,
        )

    ranges = {"gain": (-1.5, 1.5)}
    branch = je.continuation(build, ranges, at={"gain": 0.0})
    assert kinds(branch) == ["period_doubling", "branch_point"]
    for point in branch.bifurcations:  # there the mean logarithm of the slope is 0
        states = point.solution(np.linspace(0, float(point.solution.period), 256, endpoint=False))
        assert abs(np.log(abs(point.parameters["gain"]) * (1 - states**2)).mean()) < 1e-8
    flip, pitchfork = branch.bifurcations
    assert pitchfork.supercritical and flip.supercritical is None
    means = je.continuation(build, ranges, start=pitchfork).where(gain=1.5).state_harmonics[:, 0, 0]
    assert abs(means[0]) > 0.5 and abs(means.sum()) < 1e-8
    with pytest.raises(ValueError, match="two curves"):
        je.continuation(build, ranges, start=flip)


@pytest.mark.thorough
def test_the_circle_of_a_map_shrinks_to_its_centre():
    def build(growth):
        return circle_map(growth, 0.7, twist=0.5), [[0.0]]

    wave = je.oscillation(circle_map(0.2, 0.7, 0.5), 0.0, start=jnp.array([0.3, 0.0]))
    branch = je.continuation(build, {"growth": (-0.2, 0.5)}, {"growth": 0.2}, guess=wave)
    growth = branch.parameters["growth"]
    np.testing.assert_allclose(branch.solutions.frequency, 0.7 + 0.5 * growth, atol=1e-8)
    np.testing.assert_allclose(abs(branch.solutions.harmonics[:, 1, 0]) ** 2, growth, atol=1e-8)
    assert branch.ends == ("merged", "range") and kinds(branch) == ["neimark_sacker"]


@pytest.mark.parametrize(
    "inputs, period, error, message",
    [
        (jnp.cos, 5.0, ValueError, "do not repeat"),
        (jnp.cos, -1.0, ValueError, "positive"),
        ([0.0], 5.0, TypeError, "function of time"),
    ],
)
def test_a_bad_input_is_named(inputs, period, error, message):
    with pytest.raises(error, match=message):
        je.continuation(lambda delay: (neuron(delay), inputs, period), {"delay": (0, 1)})
