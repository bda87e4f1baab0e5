import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation.cases import kinds, neuron_fold, values

HOPF_CASES = json.loads(Path(__file__).with_name("hopf_points.json").read_text())["cases"]
from_weights = je.DelayedNetwork.from_weights


def neuron(weight=-2.0, delay=1.0, bias=0.0):
    return from_weights([[weight]], delay, bias=bias)


def hopf_delay(weight, turns=0):
    """Where `neuron` has its Hopf points, with no bias."""
    return (jnp.arccos(1 / weight) + 2 * np.pi * turns) / jnp.sqrt(weight**2 - 1)


def two_links(now=0.0, late=-2.0):
    return je.DelayedNetwork.from_synapses([(0, 0, now, 0.0), (0, 0, late, 1.0)])


def ring(gain, delay=2.0):
    return from_weights(gain * (1 - np.eye(3)), delay)


def reference_build(case):
    activation = "tanh" if case["activation"] == "tanh" else lambda x: x / (1 + x**10)

    def build(g=1.0, tau=1.0, W=np.array(case["W"])):  # noqa: B008
        delays = tau * np.array(case["delays"])
        return from_weights(g * W, delays, case["decay"], case["bias"], activation)

    return build


def reference_branch(case):
    ranges = {case["parameter"]: case["range"]}
    guess = None if case["activation"] == "tanh" else 0.9  # rest is another equilibrium
    return je.continuation(reference_build(case), ranges, guess=guess)


@pytest.mark.parametrize("case", HOPF_CASES.values(), ids=HOPF_CASES)
def test_the_reference_hopf_points(case, precision):
    branch, exact = reference_branch(case), jax.config.jax_enable_x64
    close = {"rtol": 0, "atol": 1e-10} if exact else {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(branch.solutions[0], case["equilibrium_at_start"], **close)
    for point, expected in zip(branch.bifurcations, case["hopf_points"], strict=True):
        name = case["parameter"]
        found = point.parameters[name], point.frequency, point.first_lyapunov_coefficient
        wanted = expected[name], expected["omega"], expected["first_lyapunov_coefficient"]
        np.testing.assert_allclose(found, wanted, **close)
        np.testing.assert_allclose(point.solution.states, expected["equilibrium"], **close)
        assert point.kind == "hopf" and point.supercritical is True
        assert list(point.unstable) == expected["unstable_roots_before_after"]


def test_a_delay_from_zero_meets_every_hopf_point(float32):
    with jax.debug_nans(True):
        branch = je.continuation(neuron, {"delay": (0, 150)})
    np.testing.assert_allclose(values(branch, "delay"), hopf_delay(-2.0, np.arange(42)), 2e-6)
    assert [point.unstable for point in branch.bifurcations] == [
        (k, k + 2) for k in range(0, 84, 2)
    ]
    assert "hopf at delay = 1.2092, supercritical, frequency 1.73205" in repr(branch)


def test_crossings_that_cancel_in_the_count_are_found(float32):
    """`z² + 0.1 z + 9.0025 = 0.2 (z + 0.05) exp(-z delay)` has two crossing frequencies."""

    def build(delay):
        return from_weights([[0, 3], [-3, 0.2]], delay * np.diag([0, 1]), 0.05)

    branch = je.continuation(build, {"delay": (0, 12)})
    omega = np.sqrt(np.roots([1, 0.01 - 18.005 - 0.04, 9.0025**2 - 0.04 * 0.05**2]))
    turn = 0.2 * (1j * omega + 0.05) / (9.0025 - omega**2 + 0.1j * omega)
    delays = (np.angle(turn) % (2 * np.pi) + 2 * np.pi * np.arange(9)[:, None]) / omega
    np.testing.assert_allclose(values(branch, "delay"), np.sort(delays[delays < 12]), 1e-5)
    assert set(branch.unstable) == {0, 2}


def test_folds_where_and_the_cusp(float32):
    branch = je.continuation(neuron, {"bias": (-1, 1)}, {"weight": 2.0}, guess=[-3.0])
    assert kinds(branch) == ["fold", "fold"]
    np.testing.assert_allclose(values(branch, "bias"), neuron_fold(2) * np.array([1, -1]), 1e-5)
    three = branch.where(bias=0.5)
    np.testing.assert_allclose(three, je.equilibria(neuron(2.0, bias=0.5)).points, 1e-5)
    assert three.stable.tolist() == [True, False, True] and not branch.where(bias=2)
    assert branch.to_xarray().states.dims == ("point", "state")

    curve = je.continuation(
        neuron, {"weight": (0, 3), "bias": (-1, 1)}, start=branch.bifurcations[0]
    )
    weight, bias = curve.parameters["weight"].astype(float), curve.parameters["bias"]
    np.testing.assert_allclose(abs(bias), neuron_fold(weight), atol=1e-5)
    assert kinds(curve) == ["cusp"] and np.isclose(values(curve, "weight")[0], 1)


def test_a_wide_range_hides_no_window_and_a_batch_has_each(float32):
    at = {"weight": [-1.6, 1.001, -1.0], "delay": 2.0}
    window, narrow, none = je.continuation(neuron, {"bias": (-2e3, 3e3)}, at, guess=-2e3)
    assert kinds(window) == ["hopf"] * 2 and kinds(narrow) == ["fold"] * 2 and not kinds(none)
    for point in window.bifurcations:
        slope = -1.6 / np.cosh(point.solution.states[0]) ** 2
        assert np.isclose(hopf_delay(slope), 2, rtol=1e-5)


def test_a_hopf_curve_ends_at_a_bogdanov_takens_point(precision):
    (hopf,) = je.continuation(two_links, {"late": (-4, 0)}).bifurcations
    curve = je.continuation(two_links, {"now": (-1, 4), "late": (-4, 0)}, start=hopf)
    omega, atol = curve.solutions.frequency.astype(float), 1e-5 if precision == "float32" else 1e-9
    np.testing.assert_allclose(curve.parameters["late"], -omega / np.sin(omega), 0, atol)
    np.testing.assert_allclose(curve.parameters["now"], 1 + omega / np.tan(omega), 0, atol)
    assert sorted(curve.ends) == ["bogdanov_takens", "range"] and curve.success
    assert omega.min() < 1e-4 and not curve.unstable.any()


def test_a_pitchfork_has_a_branch_and_a_curve(float32):
    rest, fork = je.bifurcation_diagram(neuron, {"weight": (0, 2)})
    (point,) = rest.bifurcations
    assert point.kind == "branch_point" and point.supercritical and not fork.unstable.any()
    np.testing.assert_allclose(fork.where(weight=2), [[-1.915008], [1.915008]], 1e-5)
    curve = je.continuation(neuron, {"weight": (0, 2), "delay": (0, 3)}, start=point)
    assert curve.success and np.allclose(curve.parameters["weight"], 1)


def test_a_ring_has_double_roots(float32):
    """Its weights have the eigenvalues 2, -1 and -1."""
    branch = je.continuation(ring, {"gain": (-1.1, 1.6)})
    assert kinds(branch) == [*["branch_point"] * 2, "hopf", "branch_point", *["hopf"] * 3]
    *_, rotating, standing = branch.bifurcations
    assert np.isclose(hopf_delay(-rotating.parameters["gain"]), 2)
    assert rotating.unstable == standing.unstable == (3, 7) and rotating.supercritical is None
    np.testing.assert_allclose(abs(rotating.eigenvector), 3**-0.5, 1e-5)
    np.testing.assert_allclose(standing.eigenvector, np.array([2, -1, -1]) / 6**0.5, atol=1e-6)
    born = je.continuation(ring, {"gain": (-1.1, 1.6)}, start=branch.bifurcations[0])
    assert born.success and abs(born.solutions.states).max() > 0.1


def test_a_subcritical_point_and_an_activation_that_holds_the_parameter(float32):
    def build(gain):
        return from_weights([[-1.0]], 2.0, activation=lambda x: gain * x + x**3)

    (hopf,) = je.continuation(build, {"gain": (0, 2)}).bifurcations
    z = 1 + 1j * hopf.frequency
    expected = (3 * z / hopf.parameters["gain"] / (1 + 2 * z)).real / hopf.frequency
    assert np.isclose(hopf_delay(-hopf.parameters["gain"]), 2) and hopf.supercritical is False
    assert np.isclose(hopf.first_lyapunov_coefficient, expected)


def test_roots_jump_at_a_kink(float32):
    def build(bias):
        return from_weights([[-3.0]], 2.0, bias=bias, activation="relu")

    (kink,) = je.continuation(build, {"bias": (-1, 1.3)}).bifurcations
    assert kink.kind == "kink" and kink.unstable == (0, 2) and abs(kink.parameters["bias"]) < 1e-5


def test_a_hopf_point_moves_as_its_closed_form_does(float32):
    hopf = je.continuation(neuron, {"delay": (0, 2)}).bifurcations[0]

    def delay(weight):
        point = je.locate_bifurcation(neuron, hopf, {"weight": weight}, fill=0.0)
        return point.parameters["delay"], point

    both = jax.jit(jax.value_and_grad(delay, has_aux=True))
    (value, moved), slope = both(-3.0)
    np.testing.assert_allclose([value, slope], jax.value_and_grad(hopf_delay)(-3.0), 1e-5)
    assert np.isclose(moved.frequency, 8**0.5) and moved.supercritical
    (value, lost), slope = both(-0.5)
    assert lost.result == je.Reason.bifurcation_lost and value == slope == 0


@pytest.mark.parametrize(
    "build, options, error, message",
    [
        (neuron, {"ranges": {"delay": (-1, 1)}}, ValueError, "zero or more"),
        (neuron, {"guess": [0.0, 0.0]}, ValueError, "guess has shape"),
        (lambda delay: from_weights(np.ones((2, 1, 1)), delay), {}, ValueError, "is a batch"),
        (lambda delay: from_weights(np.eye(513), delay), {}, ValueError, "at most 512"),
        (lambda delay: from_weights([[0.0]], delay, 0.0, 1.0), {"guess": 0}, ValueError, "no isol"),
        (lambda delay: delay, {}, TypeError, "or a delayed network"),
    ],
)
def test_a_bad_argument_is_named(build, options, error, message, float32):
    with pytest.raises(error, match=message):
        je.continuation(build, **{"ranges": {"delay": (0, 1)}} | options)


@pytest.mark.thorough
def test_the_run_chooses_the_first_equilibrium(float32):
    def first(build, **options):
        return je.continuation(build, {"bias": (0.1, 0.2)}, {"weight": 2.0}, **options).solutions[0]

    low, _, high = je.equilibria(neuron(2.0, bias=0.1)).points
    np.testing.assert_allclose(first(neuron), high, 1e-5)
    np.testing.assert_allclose(first(neuron, start=-0.2), low, 1e-5)
    np.testing.assert_allclose(first(lambda **at: (neuron(**at), [-0.2])), low, 1e-5)


@pytest.mark.thorough
def test_gradients_in_the_weights():
    case = HOPF_CASES["mam_stable_cycle"]
    (hopf,), W = reference_branch(case).bifurcations, jnp.array(case["W"])

    def numbers(W):
        point = je.locate_bifurcation(lambda g: reference_build(case)(g, W=W), hopf)
        return jnp.stack([point.parameters["g"], point.frequency, point.first_lyapunov_coefficient])

    change = 1e-5 * np.random.default_rng(0).normal(size=W.shape) * (W != 0)
    found, slopes = jax.jit(lambda W: jax.jvp(numbers, (W,), (change,)))(1.2 * W)
    expected = [hopf.parameters["g"] / 1.2, hopf.frequency, hopf.first_lyapunov_coefficient]
    np.testing.assert_allclose(found, expected, 1e-9)
    (above,), (below,) = (
        reference_branch(case | {"W": 1.2 * W + sign * change}).bifurcations for sign in (1, -1)
    )
    above, below = (
        np.array([x.parameters["g"], x.frequency, x.first_lyapunov_coefficient])
        for x in (above, below)
    )
    np.testing.assert_allclose(slopes, (above - below) / 2, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(8))
def test_the_events_account_for_the_roots_of_random_networks(seed, float32):
    rng = np.random.default_rng(seed)
    W, delays, decay = rng.normal(size=(3, 3)), rng.uniform(0, 5, (3, 3)), rng.uniform(0.2, 2, 3)

    def build(gain):
        return from_weights(gain * W, delays, decay, [0.1, -0.2, 0.0])

    branch = je.continuation(build, {"gain": (0, 3)})
    counts = [point.unstable for point in branch.bifurcations]
    assert branch.success and [0, *(after for _, after in counts)] == [
        *(before for before, _ in counts),
        branch.unstable[-1],
    ]
    for row in range(0, len(branch), 5):
        network = build(branch.parameters["gain"][row])
        found = je.characteristic_roots(network, branch.solutions.states[row], 1)
        assert found.unstable == branch.unstable[row]
