import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.dynamics.continuation.cases import (
    REFERENCES,
    first_branch,
    neuron,
    neuron_fold,
    reference_build,
)


def test_a_fold_moves_as_its_closed_form_does(float32):
    fold = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": 1.5}).bifurcations[0]

    def threshold(gain):
        point = je.locate_bifurcation(neuron, fold, {"gain": gain}, fill=0.0)
        return point.parameters["drive"], point.result

    both = jax.value_and_grad(threshold, has_aux=True)
    (value, _), slope = both(2.0)
    assert np.isclose(value, neuron_fold(2.0)) and np.isclose(slope, np.sqrt(0.5))
    with pytest.warns(je.NumericalWarning, match="bifurcation_lost"):
        (value, result), slope = both(0.5)  # below the cusp
    assert result == je.Reason.bifurcation_lost and value == slope == 0


@pytest.mark.thorough
@pytest.mark.parametrize("name, index", [("torus", 0), ("torus", 1), ("pitchfork", 0)])
def test_gradients_in_the_weights(name, index):
    case = REFERENCES[name]
    point, A = first_branch(case).bifurcations[index], jnp.array(case["A"])

    def gain(A, point):
        moved = je.locate_bifurcation(reference_build(case, A), point)
        return moved.parameters["g"], moved

    both = jax.jit(jax.value_and_grad(gain, has_aux=True))
    (value, moved), gradient = both(1.2 * A, point)
    assert abs(1.2 * value - point.parameters["g"]) < 1e-9 and moved.supercritical
    assert abs(moved.angle - point.angle) < 1e-9
    change = 1e-5 * np.random.default_rng(0).normal(size=A.shape)
    above, below = (both(1.2 * A + sign * change, point)[0][0] for sign in (1, -1))
    np.testing.assert_allclose((gradient * change).sum(), (above - below) / 2, 1e-6)


@pytest.mark.thorough
def test_second_derivatives_under_vmap():
    fold = je.continuation(neuron, {"drive": (-1, 1)}, {"gain": 1.5}).bifurcations[0]

    def threshold(gain):
        return je.locate_bifurcation(neuron, fold, {"gain": gain}).parameters["drive"]

    gains = np.array([1.2, 2.0])
    curvatures = jax.jit(jax.vmap(jax.jacfwd(jax.grad(threshold))))(gains)
    np.testing.assert_allclose(curvatures, 0.5 / gains**2 / np.sqrt(1 - 1 / gains), 1e-8)
