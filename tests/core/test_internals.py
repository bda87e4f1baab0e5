"""If one of these fails after an upgrade, a library has changed what core/internals.py leans on."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxelman.batching.linalg import solve
from jaxelman.core.internals import (
    any_across_vmap,
    is_reentrant,
    literals_as_constants,
    maps_over_shards,
    max_across_vmap,
    retyped,
    torch_forward_hooks,
    unchecked_output_times,
    varying_axes,
    with_last_gradient,
    without_varying_types,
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


def test_flags_and_counts_can_be_combined_across_a_vmap():
    def combined(count):
        return any_across_vmap(count > 2), max_across_vmap(count)

    assert jax.vmap(combined, out_axes=None)(jnp.arange(4)) == (True, 3)


def test_diffrax_saves_at_given_times_with_no_callback():
    def states(ts):
        term, euler = diffrax.ODETerm(lambda *_: 1.0), diffrax.Euler()
        options = unchecked_output_times(ts, diffrax.ForwardMode())
        return diffrax.diffeqsolve(term, euler, 0, 1, 0.125, 0.0, throw=False, **options).ys

    ts = jnp.array([0.3, 0.9])  # fewer than the steps
    np.testing.assert_allclose(np.concatenate(states(ts)), [0.3, 0.9, 1])
    assert "callback" not in str(jax.make_jaxpr(states)(ts))


def test_a_shards_types_can_be_read_and_taken_away():
    mesh, spec = jax.make_mesh((1,), ("x",), devices=jax.devices()[:1]), jax.P("x")

    def shard(x):
        own = jax.sharding.get_abstract_mesh()
        assert varying_axes(x) == {"x"} and not varying_axes(retyped(x, own))
        with without_varying_types():
            assert not varying_axes(x + x)
        return retyped(2 * retyped(x, own), own, frozenset("x"))

    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones(2), spec)
        total = jax.jit(jax.grad(lambda x: jax.shard_map(shard, out_specs=spec)(x).sum()))
        np.testing.assert_array_equal(total(x), [2, 2])
        assert jax.vmap(lambda _: maps_over_shards())(x).all() and not maps_over_shards()
