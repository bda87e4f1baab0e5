"""`fit` on data from known networks. Most tests share one shape, and so one compilation."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.compiling.programs import program
from jaxelman.studies.fit import contracting
from jaxelman.studies.fit import settings as fit_settings
from jaxelman.studies.fit.normal_equations import on_orbit, run_equations
from jaxelman.studies.fit.subspace import identify, independent_samples
from jaxelman.studies.fit.units import state_units

KEY = jax.random.key(0)
TEACHER = je.Elman.from_weights(
    [[0.5, -0.6], [0.6, 0.3]], [[1.0, -0.5], [0.4, 0.8]], [[1.0, -0.7]], 0.1, [0.2, -0.1], 0.3
)
STUDENT = je.Elman(2, 2, 1, alpha=0.1, key=KEY)
INPUTS, UNSEEN = np.random.default_rng(0).normal(size=(2, 2, 100, 2))
STARTS = np.array([[0.8, -0.5], [-0.3, 0.6]])
OUTPUTS = np.asarray(TEACHER(INPUTS, STARTS)[0])
RAGGED = {"inputs": [INPUTS[0], INPUTS[1, :60]], "outputs": [OUTPUTS[0], OUTPUTS[1, :60]]}


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.fixture(scope="module")
def fitted():
    return je.fit(STUDENT, INPUTS, OUTPUTS, key=KEY)


def test_exact_data_gives_the_teacher_and_each_start(fitted):
    assert_allclose(fitted.model(UNSEEN)[0], TEACHER(UNSEEN)[0], atol=1e-8)
    assert_allclose(fitted.model(INPUTS, fitted.state)[0], OUTPUTS, atol=1e-8)
    assert_allclose(fitted.predictions, OUTPUTS, atol=1e-8)
    assert fitted.losses[-1] < 1e-16 and fitted.losses[0] > 1e-3
    assert fitted.model.alpha == STUDENT.alpha and "Elman, training RMSE" in repr(fitted)


def test_the_model_can_be_saved_and_the_key_decides_it(fitted, tmp_path, capsys):
    je.save(tmp_path / "model", fitted.model)
    again = je.fit(STUDENT, INPUTS, OUTPUTS, key=KEY, progress=True)
    assert eqx.tree_equal(je.load(tmp_path / "model"), again.model)
    assert "loss" in capsys.readouterr().err


def test_untidy_records_give_the_teacher():
    outputs = [y.copy() for y in RAGGED["outputs"]]
    outputs[0][::3], outputs[1][20:30], outputs[1][40] = np.nan, np.nan, 1e6
    weights = [np.linspace(1, 2, 100), np.arange(60) != 40]
    found = je.fit(STUDENT, RAGGED["inputs"], outputs, key=KEY, weights=weights)
    assert_allclose(found.model(UNSEEN)[0], TEACHER(UNSEEN)[0], atol=1e-7)
    assert_allclose(found.predictions[1], OUTPUTS[1, :60], atol=1e-7)
    assert found.state.shape == (2, 2) and found.rmse < 1e-7 and "RMSE" in repr(found)
    assert len(je.plot.fit(found, Figure().add_subplot(), sequence=1).lines[1].get_ydata()) == 60


def test_weights_give_the_weighted_mean_of_records_that_disagree():
    inputs, outputs = INPUTS[[0, 0]], OUTPUTS[0] + np.array([0.0, 0.04])[:, None, None]
    weights = np.array([3.0, 1.0])[:, None, None]
    found = je.fit(STUDENT, inputs, outputs, key=KEY, weights=weights, regularization=0)
    assert_allclose((found.predictions - OUTPUTS[0])[:, 20:], 0.01, atol=2e-3)
    assert_allclose(found.rmse, np.sqrt(0.75 * 0.01**2 + 0.25 * 0.03**2), rtol=0.05)


@pytest.mark.thorough
def test_a_long_record_is_raced_on_a_part_and_finished_on_the_whole(float32):
    rng, teacher = np.random.default_rng(0), jax.tree.map(np.float32, TEACHER)
    inputs = rng.normal(size=(40_000, 2)) * (np.arange(40_000) > 5000)[:, None]  # idle at first
    outputs = teacher(inputs)[0] + 0.1 * rng.normal(size=(40_000, 1))
    found = je.fit(STUDENT, inputs, outputs, key=KEY)
    # Least squares leaves sqrt(unknowns / samples) of the noise: 0.002, or 0.006 on the part.
    assert rms(found.model(UNSEEN)[0] - teacher(UNSEEN)[0]) < 0.0035
    assert found.predictions.shape == (40_000, 1) and found.state.shape == (2,)


@pytest.mark.thorough
def test_a_fitted_cell_can_be_saved(float32, tmp_path):
    net = je.from_cell(eqx.nn.GRUCell(2, 2, key=KEY), eqx.nn.Linear(2, 1, key=KEY))
    found = je.fit(net, INPUTS, OUTPUTS, key=KEY, restarts=2, max_steps=20)
    je.save(tmp_path / "gru", found.model)
    assert_allclose(je.load(tmp_path / "gru")(INPUTS, found.state)[0], found.predictions, atol=1e-5)


def test_the_data_keeps_its_own_units():
    scale, offset = np.array([1e4, 1e-4]), np.array([-3e4, 1.0])
    found = je.fit(STUDENT, scale * INPUTS + offset, 1e-6 * OUTPUTS + 2e-4, key=KEY, restarts=3)
    predicted = found.model(scale * UNSEEN + offset)[0]
    assert_allclose(1e6 * (predicted - 2e-4), TEACHER(UNSEEN)[0], atol=1e-6)


def test_noise_is_averaged_and_not_fitted():
    noisy = OUTPUTS + 0.1 * np.random.default_rng(1).normal(size=OUTPUTS.shape)
    found = je.fit(STUDENT, INPUTS, noisy, key=KEY)
    # Least squares leaves about sqrt(unknowns / samples) of the noise, which is 0.03.
    assert rms(found.model(UNSEEN)[0] - TEACHER(UNSEEN)[0]) < 0.05
    assert_allclose(found.rmse, 0.1, rtol=0.15)


def test_a_trained_network_is_a_start_in_its_own_units():
    outputs = TEACHER(INPUTS)[0]
    assert je.fit(TEACHER, INPUTS, outputs, key=KEY, max_steps=1).losses[0] < 1e-25


def test_constant_channels_are_fitted():
    inputs = INPUTS * [1, 0] + [0, 5]
    outputs = TEACHER(inputs * [1, 0])[0]
    assert je.fit(STUDENT, inputs, outputs, key=KEY, restarts=3).rmse < 1e-6
    flat = je.fit(STUDENT, INPUTS, np.full_like(OUTPUTS, 7.0), key=KEY, restarts=3)
    assert_allclose(flat.model(UNSEEN)[0], 7.0, atol=1e-6)


def test_scarce_smooth_data_is_not_memorised():
    """Ten samples of the input are worth one, and a slow disturbance tempts the model."""
    noise = np.random.default_rng(2).normal(size=(3, 2, 100, 2))
    inputs, unseen, drift = scipy.signal.lfilter([0.02], [1, -1.8, 0.82], noise, axis=2) * 4
    found = je.fit(STUDENT, inputs, TEACHER(inputs)[0] + 0.05 * drift[..., :1], key=KEY)
    wanted = TEACHER(unseen)[0]
    assert found.regularization > 0.01
    assert rms((found.model(unseen)[0] - wanted)[:, 20:]) < 0.2 * np.std(wanted)


@pytest.mark.thorough
def test_a_periodic_fit_matches_the_orbits_under_new_inputs():
    inputs, unseen = INPUTS[:, :48].reshape(6, 16, 2), UNSEEN[:, :48].reshape(6, 16, 2)
    orbit = je.periodic_orbit(TEACHER, inputs)
    found = je.fit(STUDENT, inputs, orbit.outputs, periodic=True, key=KEY, restarts=3)
    wanted = je.periodic_orbit(TEACHER, unseen).outputs
    assert_allclose(je.periodic_orbit(found.model, unseen).outputs, wanted, atol=1e-7)
    assert_allclose(found.state, je.periodic_orbit(found.model, inputs).states[:, 0], atol=1e-10)


@pytest.mark.thorough
def test_a_contracting_fit_is_certified_and_loses_nothing_that_the_rate_allows():
    rate = je.certify(TEACHER).contraction
    loose = je.fit(STUDENT, INPUTS, OUTPUTS, key=KEY, contraction=rate + 0.01, restarts=3)
    tight = je.fit(STUDENT, INPUTS, OUTPUTS, key=KEY, contraction=0.6, restarts=3)
    assert je.certify(loose.model).contraction <= rate + 0.01 and loose.rmse < 1e-7
    assert 0.58 < je.certify(tight.model).contraction <= 0.6
    weakened = contracting.proved(TEACHER, 0.6)(INPUTS, STARTS)[0]
    assert tight.rmse < 0.8 * rms(weakened - OUTPUTS)


def test_a_linear_loop_may_contract_in_any_norm():
    """Poles at 0.9 e^(±i/2), which no diagonal weighting of the delay line can show."""
    feedback = {1: 1.8 * np.cos(0.5), 2: -0.81}
    links = [je.Link("y", "y", delay, [[weight]]) for delay, weight in feedback.items()]
    layers = {"y": je.Layer(1, "identity")}
    net = je.LayeredNetwork(1, layers, [je.Link("input", "y", 0, [[1.0]]), *links], "y")
    same, weightings = contracting.inside(net, 0.91)
    assert eqx.tree_equal(same, net)
    barrier = jax.jit(lambda r: contracting.barrier(contracting.inequalities(net, weightings, r)))
    assert np.isfinite(barrier(np.array(0.91))) and np.isnan(barrier(np.array(0.89)))


class Lag(eqx.Module):
    """A physical model, whose parameters have a meaning."""

    pole: jax.Array
    gain: jax.Array

    def __call__(self, state, u):
        state = self.pole * state + self.gain * u
        return state, state


def test_a_wrapped_step_keeps_its_own_parameters_with_lbfgs_in_float32(float32, monkeypatch):
    monkeypatch.setattr(fit_settings, "_MAX_UNKNOWNS", 0)
    inputs = INPUTS[0, :, 0]
    outputs = scipy.signal.lfilter([0.7], [1, -0.9], inputs)
    net = je.from_step(Lag(jnp.array(0.5), jnp.array(2.0)), [0.0])
    found = je.fit(net, inputs, outputs, key=KEY, state=[0.0], restarts=2)
    assert found.model.function.pole.dtype == jnp.float32
    assert_allclose([found.model.function.pole, found.model.function.gain], [0.9, 0.7], rtol=1e-4)


def test_a_wrapped_step_is_rescaled_only_if_it_must_be():
    inputs = INPUTS[0, :, 0]
    outputs = scipy.signal.lfilter([0.7], [1, -0.9], inputs)
    net = je.from_step(Lag(jnp.array(0.5), jnp.array(2.0)), [0.0])
    own = je.fit(net, 50 * inputs, 500 * outputs, key=KEY, restarts=2)
    assert_allclose(own.model.function.gain, 7.0, rtol=1e-8)
    # The model has no bias that could take up an offset.
    shifted = je.fit(net, 50 * inputs, 500 * outputs + 1e5, key=KEY, restarts=2)
    assert shifted.rmse < 0.3 * 500 * outputs.std()
    assert_allclose(shifted.model.function.network.function.pole, 0.9, atol=0.05)


def test_an_activation_is_trained_as_it_is_now_in_float32(float32):
    def activation(x):
        return jnp.tanh(x) + slope * x

    programs = []
    for slope in 0.1, 0.3:
        outputs, s = [], 0.0
        for u in INPUTS[0, :, 0]:
            s = np.tanh(0.5 * s + u) + slope * (0.5 * s + u)
            outputs.append(1e3 * s)
        net = je.Elman(1, 1, 1, activation=activation, key=KEY)
        found = je.fit(net, 1e-3 * INPUTS[0, :, 0], outputs, key=KEY, restarts=4)
        assert found.rmse < 0.1 and found.model.activation == net.activation
        assert_allclose([found.model.A[0, 0], abs(found.model.B[0, 0])], [0.5, 1e3], rtol=1e-3)
        programs.append(program.cache_info().misses)
    assert programs[0] == programs[1]


def torch_lstm():
    shapes = {"weight_ih_l0": (12, 2), "weight_hh_l0": (12, 3), "bias_ih_l0": 12, "bias_hh_l0": 12}
    draw = np.random.default_rng(0).normal
    readout = {"weight": draw(size=(1, 3)), "bias": draw(size=1)}
    return je.from_torch({name: draw(size=shape) for name, shape in shapes.items()}, readout)


def delayed_jordan():
    layers = {"h": je.Layer(3), "y": je.Layer(1, "identity", alpha=0.4)}
    links = [("input", "h", 0), ("input", "h", 2), ("h", "y", 0), ("y", "h", 1), ("y", "y", 2)]
    return je.LayeredNetwork(2, layers, [je.Link(*link) for link in links], "y", key=KEY)


@pytest.mark.parametrize(
    "build",
    [
        lambda: je.OHFElman(2, 3, 1, alpha=0.3, gamma=0.5, key=KEY),
        delayed_jordan,
        lambda: je.from_cell(eqx.nn.GRUCell(2, 3, key=KEY), eqx.nn.Linear(3, 1, key=KEY)),
        torch_lstm,
    ],
)
def test_every_kind_of_network_takes_units_into_its_weights(build):
    units = (
        je.Units(np.array([5.0, -40]), np.array([0.1, 30])),
        je.Units(np.full(1, 9.0), np.full(1, 4.0)),
    )

    @eqx.filter_jit
    def both(net):
        start = net.unflatten_state(state_units(net, *units).offset)
        raw = net.in_units(*units)(units[0].offset + units[0].scale * INPUTS[0], start)[0]
        return units[1].standardise(raw), net(INPUTS[0])[0]

    assert_allclose(*both(build()), atol=1e-10)


def test_the_normal_equations_agree_with_a_plain_jacobian():
    def step(weights, state, u):
        state = jnp.tanh(weights.reshape(2, 2) @ state + 0.1 * u)
        return state, state[:1]

    inputs, weights = (
        INPUTS[0, :35],
        jnp.array([0.7, -0.7, 0.7, 0.7]),
    )  # not a whole number of chunks

    def run(x, periods=1):
        rows = jnp.tile(inputs, (periods, 1))
        end, residuals = jax.lax.scan(lambda state, u: step(x[:4], state, u), x[4:], rows)
        return residuals[-len(inputs) :, 0], (residuals[-len(inputs) :, 0], end)

    @jax.jit
    def both():
        rows, (residuals, start) = jax.jacfwd(run, has_aux=True)(jnp.r_[weights, 0, 0], 40)
        return rows[:, :4], residuals, on_orbit(*run_equations(step, weights, start, inputs))

    rows, residuals, normal = both()
    assert_allclose(normal.squares, residuals @ residuals, rtol=1e-9)
    assert_allclose(normal.gradient, residuals @ rows, rtol=1e-8)
    assert_allclose(normal.curvature, rows.T @ rows, rtol=1e-8)


def test_the_linear_start_finds_the_poles():
    inputs = np.random.default_rng(0).normal(size=(1, 2000, 1))
    poles = 0.97 * np.exp([-0.4j, 0.4j])
    outputs = scipy.signal.lfilter([0.1], np.poly(poles), inputs, axis=1)
    outputs += 0.01 * np.random.default_rng(1).normal(size=outputs.shape)
    model = identify(inputs, outputs, max_order=6)[0]
    assert_allclose(np.sort_complex(np.linalg.eigvals(model.A)), poles, atol=2e-3)
    assert_allclose(independent_samples(inputs), 2000, rtol=0.1)
    assert independent_samples(np.repeat(inputs[:, :100], 20, axis=1)) < 250


def test_the_plot_holds_the_data_and_the_model(fitted):
    ax = Figure().add_subplot()
    shifted = dataclasses.replace(fitted, predictions=fitted.outputs + 0.25)
    assert je.plot.fit(shifted, ax, sequence=1) is ax
    data, model = ax.lines
    assert_allclose(data.get_ydata(), OUTPUTS[1, :, 0])
    assert_allclose(model.get_ydata(), OUTPUTS[1, :, 0] + 0.25)
    assert model.get_label() == "output 0, RMSE 0.25"
    with pytest.raises(ValueError, match="sequence is 2"):
        je.plot.fit(fitted, ax, sequence=2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"outputs": np.where(OUTPUTS > 1, np.inf, 0)}, ValueError, r"outputs\[.*\] is inf"),
        ({"inputs": np.where(INPUTS > 1, np.nan, 0)}, ValueError, r"inputs\[.*\] is nan"),
        ({"outputs": np.nan * OUTPUTS}, ValueError, "output channel 0 has no data"),
        ({"weights": -np.ones(100)}, ValueError, r"weights\[0\] is -1"),
        ({"weights": np.ones(7)}, ValueError, r"weights has shape \(7,\)"),
        (RAGGED | {"weights": np.ones(100)}, ValueError, "weights must list as many"),
        (RAGGED | {"periodic": True}, ValueError, "must divide the longest"),
        ({"inputs": INPUTS[:, 1:]}, ValueError, "99 rows and outputs has 100"),
        ({"inputs": INPUTS[0]}, ValueError, "the same sequences"),
        ({"inputs": [INPUTS[0], INPUTS[1, 1:]]}, ValueError, r"inputs\[1\] has 99 rows"),
        ({"outputs": INPUTS}, ValueError, r"\(\.\.\., time, 1\) was expected"),
        ({"contraction": 0.05}, ValueError, "above 0.1, the largest context factor"),
        ({"contraction": 1.0}, ValueError, "must lie below 1"),
        ({"regularization": -1}, ValueError, "regularization is -1"),
        ({"restarts": 0}, ValueError, "restarts is 0"),
        ({"max_steps": 2.5}, TypeError, "max_steps is 2.5"),
        ({"state": STARTS, "periodic": True}, ValueError, "the orbit decides"),
        ({"state": np.zeros((3, 2))}, ValueError, r"state has batch axes \(3,\)"),
        ({"trainable": False}, ValueError, "no array to train"),
        ({"network": dataclasses}, TypeError, "network is a module"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        je.fit(**{"network": STUDENT, "inputs": INPUTS, "outputs": OUTPUTS, "key": KEY} | change)
