"""If one of these fails after an upgrade, a library has changed what core/internals.py leans on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxelman.batching.linalg import solve
from jaxelman.core.internals import (
    is_reentrant,
    literals_as_constants,
    torch_forward_hooks,
    with_last_gradient,
)


def test_the_floats_of_a_jaxpr_can_be_made_constants():
    lifted, floats = literals_as_constants(jax.make_jaxpr(lambda x: 0.5 * x)(np.ones(2)).jaxpr)
    assert floats == [0.5]
    (tripled,) = jaxpr_as_fun(ClosedJaxpr(lifted, [np.float64(3)]))(np.ones(2))
    np.testing.assert_array_equal(tripled, [3, 3])


def test_batched_lapack_calls_show_in_the_text_of_a_program():
    matrices = np.ones((20, 20, 20))
    assert is_reentrant(jax.jit(solve).lower(matrices, matrices))
    if jax.default_backend() == "cpu":
        assert not is_reentrant(jax.jit(jnp.linalg.solve).lower(matrices, matrices))


def test_the_hooks_of_a_pytorch_module_are_found():
    nn = pytest.importorskip("torch.nn")
    module = nn.Linear(1, 1)
    with (
        module.register_forward_pre_hook(min),
        module.register_forward_hook(max),
        nn.modules.module.register_module_forward_pre_hook(any),
        nn.modules.module.register_module_forward_hook(all),
    ):
        assert torch_forward_hooks(module) == ([any, min], [all, max])
    assert torch_forward_hooks(module) == ([], [])


def test_lbfgs_learns_from_the_gradient_that_it_is_given():
    lbfgs = optax.scale_by_lbfgs()
    _, state = lbfgs.update(jnp.array([7.0]), lbfgs.init(jnp.zeros(1)), jnp.zeros(1))
    # From a gradient of 1 to one of 5 over a step of 1, the curvature is 4.
    state = with_last_gradient(state, jnp.ones(1))
    assert lbfgs.update(jnp.array([5.0]), state, jnp.ones(1))[0] == 5 / 4
