import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.compiling.closures import Closure

X = np.array([0.3, -0.2])


def surrogate(slope):
    function = jax.custom_jvp(lambda x: jnp.sign(x))
    function.defjvps(lambda change, _, x: slope * change)
    return function


def in_a_loop(gain):
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: gain * x, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda gain: lambda x: jax.nn.relu(gain * x),
        lambda gain: lambda x: jnp.where(x > 0, gain, x),
        lambda gain: lambda x: np.full(2, gain) * x,
        lambda gain: lambda x: {"y": x + jax.random.normal(jax.random.key(0)), "gain": gain},
    ],
)
def test_a_new_float_is_new_data_for_the_same_program(make):
    first, second = (Closure.trace(make(gain), X) for gain in (0.5, 1.0))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first.digest() != second.digest() == Closure.trace(make(1.0), X).digest()
    assert first.argument_shapes == [jax.ShapeDtypeStruct(X.shape, X.dtype)]
    call = jax.jit(Closure.__call__)
    for closure, gain in (first, 0.5), (second, 1.0):
        jax.tree.map(assert_allclose, call(closure, X), make(gain)(X))


@pytest.mark.parametrize("make", [surrogate, in_a_loop])
def test_a_value_that_stays_inside_makes_another_program(make):
    first, second, third = (Closure.trace(make(value), X) for value in (0.5, 2.0, 2.0))
    assert first.program != second.program == third.program


def test_the_same_function_is_traced_again():
    gain = [0.5]

    def scale(x):
        return gain[0] * x

    Closure.trace(scale, X)
    gain[0] = 2.0
    assert_allclose(Closure.trace(scale, X)(X), 2 * X)
