"""Networks that are defined outside the package get orbits, sweeps, fits, files and proofs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.compiling.programs import program

pytestmark = pytest.mark.usefixtures("float32")

KEY = jax.random.key(0)
PERIOD = np.array([[1.0], [-1.0]])


class Filter(je.AbstractNetwork):
    """x' = pole x + gain u + bias;   y = tilt readout x' + offset, with `tilt` a plain float."""

    pole: jax.Array = je.member_field(0)
    gain: jax.Array = je.member_field(2)
    bias: jax.Array = je.member_field(1)
    readout: jax.Array = je.member_field(2)
    offset: jax.Array = je.member_field(1)
    tilt: float = eqx.field(static=True, default=1.0)

    @property
    def rest_state(self):
        return {"x": np.zeros(1)}

    def step(self, state, u):
        x = self.pole * state["x"] + self.gain @ u + self.bias
        return {"x": x}, self.tilt * self.readout @ x + self.offset

    def in_units(self, inputs, outputs):
        gain, shift = inputs.read_by(self.gain)
        readout, offset = outputs.written_by(self.readout, self.offset)
        return Filter(self.pole, gain, self.bias + shift, readout, offset, self.tilt)

    def file_structure(self):
        return {"tilt": self.tilt}

    @classmethod
    def from_file_structure(cls, structure, shapes):
        return with_pole(0.0, **structure)


def with_pole(pole, tilt=1.0):
    one, zero = jnp.ones((1, 1)), jnp.zeros(1)
    return Filter(jnp.asarray(pole), one, zero, one, zero, tilt)


class Rotation(je.AbstractGraphNetwork):
    gain: jax.Array = je.member_field(0)

    def as_layered(self):
        turn = self.gain * np.array([[0.0, -1.0], [1.0, 0.0]])
        links = [je.Link("input", "h", 0, [[1.0], [0.0]]), je.Link("h", "h", 1, turn)]
        return je.LayeredNetwork(1, {"h": je.Layer(2)}, links, "h")


def test_a_batch_has_orbits_and_a_grid_has_regimes():
    poles = np.array([-0.5, 0.5])
    orbits = je.periodic_orbit(with_pole(poles), PERIOD)
    assert_allclose(orbits.outputs[:, 0, 0], 1 / (1 + poles), rtol=1e-5)
    table = je.sweep_grid(lambda pole: (with_pole(pole), PERIOD), {"pole": [0.5, 2.0]})
    assert table["regime"].values.tolist() == ["periodic", "diverged"]


def test_it_is_fitted_in_the_units_of_the_data_by_one_program_for_any_float():
    volts = np.random.default_rng(0).uniform(3e3, 7e3, (100, 1))
    amperes, x = np.empty_like(volts), 0.0
    for k, (u,) in enumerate(volts):
        x = 0.8 * x + (u - 5e3) / 1e3
        amperes[k] = 1e-3 * x + 0.02
    programs = []
    for tilt in 2.0, 0.5:
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            fitted = je.fit(with_pole(0.1, tilt), volts, amperes, key=KEY, restarts=2)
        model = fitted.model
        assert_allclose(model.pole, 0.8, rtol=1e-3)
        assert_allclose(tilt * model.readout * model.gain, 1e-6, rtol=1e-3)
        assert_allclose(model(volts, fitted.state)[0], amperes, rtol=1e-4)
        programs.append(program.cache_info().misses)
    assert programs[0] == programs[1]


def test_it_is_saved_and_loaded_with_its_class(tmp_path):
    network, path = with_pole([0.1, 0.2], tilt=3.0), tmp_path / "filter.safetensors"
    je.save(path, network)
    assert eqx.tree_equal(je.load(path, Filter), network)
    with pytest.raises(ValueError, match=r"call load\(path, Filter\)"):
        je.load(path)
    with pytest.raises(ValueError, match="which Elman cannot load"):
        je.load(path, je.Elman)

    class Doubled(Filter):
        def step(self, state, u):
            return super().step(state, 2 * u)

    with pytest.raises(TypeError, match="Doubled, which cannot be saved"):
        je.save(path, Doubled(*jax.tree.leaves(network)))


def test_a_graph_is_run_and_proved_unless_its_step_is_overridden():
    networks = Rotation(jnp.array([0.5, 2.0]))
    assert_allclose(networks(PERIOD)[0][1, 1], np.tanh([-1, 2 * np.tanh(1)]), rtol=1e-5)
    assert je.certify(networks).unique.tolist() == [True, False]

    class Amplified(Rotation):
        def step(self, state, u):
            return super().step(9 * state, u)

    with pytest.raises(TypeError, match="Amplified"):
        je.certify(Amplified(jnp.array(0.5)))
