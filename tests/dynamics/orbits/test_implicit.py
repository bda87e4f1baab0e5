import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxelman as je
from tests.dynamics.cases import column, ensemble, neuron, run_periods


def test_both_modes_equal_finite_differences_of_a_simulation():
    A, B, u = ensemble(3, 4, 9, gain=0.6)
    point = A, B, u, np.float64(0.3)
    random = np.random.default_rng(0)
    direction = tuple(random.normal(size=np.shape(part)) for part in point)

    def loss(A, B, u, alpha):
        return jnp.sin(je.periodic_orbit(je.Elman.from_weights(A, B, alpha=alpha), u).states).sum()

    def simulated(shift):
        moved = (part + shift * step for part, step in zip(point, direction, strict=True))
        return np.sin(run_periods(*moved, 300)[0]).sum()

    expected = (simulated(1e-6) - simulated(-1e-6)) / 2e-6
    gradient = jax.grad(loss, range(4))(*point)
    assert_allclose(sum(map(np.vdot, gradient, direction)), expected, rtol=1e-7)
    assert_allclose(jax.jvp(loss, point, direction)[1], expected, rtol=1e-7)


def test_second_derivatives_reach_a_closure_on_an_unstable_orbit():
    def fixed_point(weight):
        network = je.from_step(lambda s, u: (weight * s + u, s), jnp.zeros(1))
        return je.periodic_orbit(network, column(1, 1)).outputs[0, 0]

    # The fixed point is 1 / (1 - weight).
    slope, curvature = jax.jvp(jax.grad(fixed_point), (3.0,), (1.0,))
    assert_allclose([slope, curvature], [1 / 4, -2 / 8], rtol=1e-10)


def test_a_singular_member_does_not_spoil_the_gradient():
    def total(u):
        orbit = je.periodic_orbit(neuron([0.5, 1, 0.8]), u, fill=0.0)
        return orbit.states.sum(), orbit.result

    gradient, result = jax.jit(jax.grad(total, has_aux=True))(column(0))
    assert list(result == je.Reason.singular) == [False, True, False]
    assert_allclose(gradient, 7, rtol=1e-10)
