import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import jaxelman as je
from jaxelman.batching.compiling.programs import program
from jaxelman.studies.optimise import jobs

KEY = jax.random.key(0)
N = 8
K = np.arange(N)[:, None]
WAVE = np.cos(2 * np.pi * K / N)


def steady(network, inputs, periods=400):
    """The last period of a plain run from rest."""
    return np.asarray(network(np.tile(inputs, (periods, 1)))[0][-len(inputs) :])


def neuron(weight):
    """s' = tanh(weight s + u). All neurons share their compiled programs."""
    return je.Elman.from_weights([[weight]], [[1.0]])


def sixteen(seed, gain, alpha, drive):
    rng = np.random.default_rng(seed)
    A, B = gain * rng.normal(size=(16, 16)) / 4, drive * rng.normal(size=(16, 2))
    network = je.Elman.from_weights(A, B, rng.normal(size=(2, 16)) / 4, alpha=alpha)
    return network, steady(network, rng.uniform(-1, 1, (32, 2)))


@pytest.mark.parametrize(
    "case",
    [(0, 0.5, 0.0, 0.5), (0, 0.03, 0.95, 0.25), (2, 0.9, 0.0, 0.7), (2, 0.5, 0.5, 0.7)],
    ids=["quick", "slow", "local minima", "local minima with a context"],
)
def test_a_planted_response_is_recovered(case):
    network, target = sixteen(*case)
    design = je.design_input(network, target, key=KEY)
    assert design.stable and design.loss < 1e-16
    assert abs(steady(network, design.inputs) - target).max() < 1e-8
    assert abs(design.orbit.outputs - target).max() < 1e-8
    assert "stable and reached from rest" in repr(design)


def test_the_input_of_a_neuron_is_its_inverse(capsys):
    target = 0.7 * WAVE
    design = je.design_input(neuron(0.5), target[:, 0], key=KEY, progress=True)
    assert "Designing" in capsys.readouterr().err
    exact = np.arctanh(target) - 0.5 * np.roll(target, 1, 0)
    np.testing.assert_allclose(design.inputs, exact, atol=1e-9)
    np.testing.assert_allclose(design.exponent, np.log(0.5 * (1 - target**2)).mean(), atol=1e-8)


def best_by_scipy(target, bounds=(-9, 9), power=99, band=(0, N // 2)):
    """The least loss of neuron 0.5, by SLSQP on a basis of the band and a plain loop."""
    angles = 2 * np.pi * K * np.arange(band[0], band[1] + 1) / N
    basis = scipy.linalg.orth(np.hstack([np.cos(angles), np.sin(angles)]))
    low, high = (np.broadcast_to(end, (N, 1)).ravel() for end in bounds)

    def loss(z):
        s, outputs = 0.0, []
        for u in np.tile(basis @ z, 7):
            outputs.append(s := np.tanh(0.5 * s + u))
        return np.mean((outputs[-N:] - target[:, 0]) ** 2)

    def room(z):
        return np.r_[basis @ z - low, high - basis @ z, power - z @ z / N]

    start, limits = np.zeros(basis.shape[1]), {"type": "ineq", "fun": room}
    return scipy.optimize.minimize(loss, start, method="SLSQP", constraints=limits, tol=1e-13).fun


@pytest.mark.parametrize(
    "limits",
    [
        {"bounds": (-0.2, 0.3)},
        {"bounds": (0.0, 0.01)},
        {"bounds": (-0.3, 0.4 * (K % 2))},
        {"power": 0.03},
        {"band": (0, 1)},
        {"band": (1, 2), "bounds": (-0.2, 0.3)},
        {"band": (0, 3), "bounds": (0.1, 0.5), "power": 0.05},
    ],
    ids=lambda limits: "+".join(limits),
)
def test_limits_hold_and_the_loss_is_the_least(limits):
    target = 0.8 * np.sign(WAVE + 0.1)
    design = je.design_input(neuron(0.5), target, key=KEY, **limits)
    u, (low, high) = np.asarray(design.inputs), limits.get("bounds", (-9, 9))
    assert np.all((low <= u) & (u <= high)) and np.mean(u**2) <= limits.get("power", 99)
    lowest, highest = limits.get("band", (0, N // 2))
    outside = np.delete(np.fft.rfft(u[:, 0]), range(lowest, highest + 1))
    assert np.all(abs(outside) < 1e-14)
    true_loss = np.mean((steady(neuron(0.5), u) - target) ** 2)
    assert design.stable and design.loss == pytest.approx(true_loss, rel=1e-9)
    assert design.loss == pytest.approx(best_by_scipy(target, **limits), rel=1e-7)


def test_an_unreachable_target_gets_the_best_input():
    design = je.design_input(neuron(0.0), np.full(N, 2.0), (None, 1.0), key=KEY)
    np.testing.assert_allclose(design.inputs, 1, atol=1e-9)
    assert design.loss == pytest.approx((2 - np.tanh(1)) ** 2)


def test_masked_outputs_do_not_count():
    mask = np.arange(N) % 2
    target = np.where(mask[:, None], 0.5 * WAVE, np.nan)
    design = je.design_input(neuron(0.5), target, mask=mask, key=KEY)
    assert design.loss < 1e-18
    np.testing.assert_allclose(design.orbit.outputs[1::2], target[1::2], atol=1e-9)
    np.testing.assert_array_equal(design.target, target)


def test_a_mask_weighs_the_outputs():
    target, weights = 0.5 * WAVE, 1.0 + K
    design = je.design_input(neuron(0.0), target, mask=weights, band=0, key=KEY)
    mean = np.average(target, weights=weights)
    np.testing.assert_allclose(design.orbit.outputs, mean, atol=1e-6)
    assert design.loss == pytest.approx(np.average((target - mean) ** 2, weights=weights))


def test_a_target_that_only_an_unstable_orbit_meets():
    target = 0.05 * WAVE
    design = je.design_input(neuron(2.0), target, (-0.2, 0.2), key=KEY)
    assert design.stable and design.exponent < 0 and design.loss > 0.1
    np.testing.assert_allclose(steady(neuron(2.0), design.inputs), design.orbit.outputs, atol=1e-8)


def test_the_branch_that_rest_leads_to_is_the_one_returned():
    # A small negative input holds this state too, but leads from rest to the lower branch.
    target = np.full((N, 1), 0.93)
    design = je.design_input(neuron(2.0), target, key=KEY)
    reached = steady(neuron(2.0), design.inputs)
    assert design.stable and design.loss == pytest.approx(np.mean((reached - target) ** 2))
    # Constant inputs come no nearer than the upper fixed point of no input, 0.9575.
    assert design.loss < 8e-4 and abs(design.inputs).max() < 2


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_inputs_may_have_any_scale(unit):
    design = je.design_input(je.Elman.from_weights([[0.5]], [[1 / unit]]), 0.7 * WAVE, key=KEY)
    exact = np.arctanh(0.7 * WAVE) - 0.35 * np.roll(WAVE, 1, 0)
    np.testing.assert_allclose(design.inputs / unit, exact, atol=1e-9)


def test_no_stable_orbit_is_said():
    with pytest.warns(je.NumericalWarning, match="no input was found") as caught:
        design = je.design_input(neuron(-3.0), np.zeros(N), (0.0, 0.0), key=KEY)
    assert len(caught) == 1 and not design.stable and "not stable" in repr(design)
    assert design.exponent == pytest.approx(np.log(3))


def test_nothing_worse_than_the_initial_input_is_returned():
    planted = 2 * WAVE
    target = steady(neuron(0.5), planted)
    design = je.design_input(neuron(0.5), target, initial=planted, key=KEY)
    assert design.steps == 0
    np.testing.assert_allclose(design.inputs, planted, atol=1e-15)


def test_a_loss_of_ones_own_on_a_wrapped_step():
    # The response is u / (exp(i w) - A), so the most power passes at the resonance of A.
    angle = 2 * np.pi / N
    A = 0.9 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    network = je.from_step(lambda s, u: ({"x": A @ s["x"] + u}, u), {"x": np.zeros(2)})

    def loss(orbit, inputs):
        return -weight * jnp.mean(orbit.states["x"] ** 2)

    programs = []
    for weight in 1e-9, 3.0:  # noqa: B007
        design = je.design_input(network, loss=loss, period=N, power=0.25, key=KEY)
        assert design.inputs.shape == (N, 2) and design.target is None and design.stable
        assert design.loss == pytest.approx(-weight * 0.25 / 0.1**2, rel=1e-8)
        programs.append(program.cache_info().misses)
    assert programs[0] == programs[1]


@pytest.mark.thorough
def test_a_small_slow_entry_beside_a_large_one_in_slices_in_float32(float32, monkeypatch):
    """Linear systems of mixed scale, as a batch, against their transfer function."""
    monkeypatch.setattr(jobs, "SLICE_FLOPS", 1)
    rng, programs = np.random.default_rng(0), []
    for pole, large, unit in (0.98, 1e5, 1.0), (0.9, 1e2, 1e-4), (-0.7, 1e6, 1e2):

        def step(state, u, pole=pole, large=large, unit=unit):
            following = jnp.stack([0.5 * state[0] + large, pole * state[1] + unit * u[0]])
            return following, state[1]

        targets = unit * (rng.normal(size=(2, N, 1)) + 3)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            designs = je.design_input(je.from_step(step, [0.0, 0.0]), targets, key=KEY, restarts=1)
        exact = (np.roll(targets, -1, 1) - pole * targets) / unit
        assert designs.stable.all()
        np.testing.assert_allclose(designs.inputs, exact, atol=2e-4)
        programs.append(program.cache_info().misses)
    assert len(set(programs)) == 1


@pytest.mark.thorough
def test_a_batch_under_jit_in_float32(float32):
    weights, target = np.array([0.5, -0.8]), 0.6 * WAVE

    @jax.jit
    def inputs_for(weights):
        networks = je.Elman.from_weights(weights[:, None, None], [[1.0]])
        return je.design_input(networks, target, (-1.1, 1.1), key=KEY, restarts=1)

    designs = inputs_for(weights)
    exact = np.arctanh(target) - weights[:, None, None] * np.roll(target, 1, 0)
    assert designs.inputs.dtype == np.float32 and "2 of 2 stable" in repr(designs)
    np.testing.assert_allclose(designs.inputs, exact, atol=1e-5)
    np.testing.assert_array_equal(designs[1].orbit.outputs, designs.orbit.outputs[1])


@pytest.mark.parametrize(
    "step, channels",
    [
        (lambda s, u: (s + np.ones((3, 5)) @ u, s), 5),
        (lambda s, u: (s + u, s), 3),
        (lambda s, u: (s + u[0], s), 1),
        (lambda s, u: (jnp.concatenate([s[:1], u]), s), 2),
        (lambda s, u: (s + u[0], s * u[1]), 2),
    ],
)
def test_the_inputs_of_a_wrapped_step_are_counted(step, channels):
    with pytest.raises(ValueError, match=rf"\({channels},\) or \({N}, {channels}\) was expected"):
        je.design_input(
            je.from_step(step, np.zeros(3)), np.zeros((N, 3)), (np.zeros(9), 1), key=KEY
        )


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"target": None}, TypeError, "either a target or a loss"),
        ({"target": None, "loss": lambda orbit, u: 0.0}, TypeError, "give the period"),
        ({"target": None, "loss": 3, "period": N}, TypeError, "loss must be a function"),
        ({"target": np.zeros((N, 2))}, ValueError, r"target has shape \(8, 2\)"),
        ({"target": WAVE * np.nan}, ValueError, "target.* finite"),
        ({"period": 5}, ValueError, "8 by target and 5 by period"),
        ({"initial": np.zeros((N, 3))}, ValueError, "initial has shape"),
        ({"bounds": (1, -1)}, ValueError, r"at most bounds\[1\]"),
        ({"bounds": (np.nan, 1)}, ValueError, r"bounds\[0\].* is nan"),
        ({"bounds": 1.0}, ValueError, r"\(low, high\) was expected"),
        ({"power": 0}, ValueError, "power is 0"),
        ({"power": 0.5, "bounds": (1, 2)}, ValueError, "the bounds need at least 1"),
        ({"band": (5, 6)}, ValueError, "none of the harmonics 0 to 4"),
        ({"band": (1, 2), "bounds": (0, 1)}, ValueError, "has mean zero"),
        ({"band": 2, "bounds": (0, 1 + K)}, ValueError, "must be constant"),
        ({"mask": np.zeros(N)}, ValueError, "zero everywhere"),
        ({"mask": -np.ones(N)}, ValueError, "zero or more"),
        ({"mask": np.ones((3, 1))}, ValueError, "does not broadcast"),
        ({"restarts": 0}, ValueError, "restarts is 0"),
        ({"rtol": -1.0}, ValueError, "rtol is -1"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        je.design_input(neuron(0.5), **{"target": WAVE, **arguments}, key=KEY)
