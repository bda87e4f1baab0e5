import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxelman.dynamics.widening import CannotWiden, widened

X = np.array([0.0, 1 + 2.0**-40, -3.0])


def test_every_operation_keeps_the_digits_of_float64():
    def function(x):
        x = jnp.eye(3, dtype=jnp.float32) @ x.astype(jnp.float32)
        x = jax.lax.scan(lambda x, w: (x * w, None), x, jnp.array([2.0, 0.25]))[0]
        x = jax.lax.cond(x[1] > 0, lambda: 2 * x, lambda: jnp.zeros(3))
        return jax.nn.relu(jnp.zeros(3).at[jnp.arange(3)].add(x))

    value, slope = jax.jit(lambda x: jax.jvp(widened(function), (x,), (np.ones(3),)))(X)
    assert value.tolist() == [0, X[1], 0] and slope.tolist() == [0, 1, 0]


def test_random_weights_stay_those_of_float32():
    def weights():
        return jax.random.normal(jax.random.key(0), (3,)) / 3

    with jax.enable_x64(False):
        expected = np.asarray(weights(), float) * X
    assert np.array_equal(widened(lambda x: weights() * x)(jnp.asarray(X)), expected)


def test_an_open_loop_is_refused():
    def function(x):
        return jax.lax.while_loop(lambda x: x[1] < 9, lambda x: 2 * x, x)

    with pytest.raises(CannotWiden, match="while"):
        widened(function)(jnp.asarray(X))
