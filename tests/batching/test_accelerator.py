"""What a GPU would be given to run, and how much work its plan does."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman.batching.hardware import devices, target
from jaxelman.dynamics.attractors.regimes import follow
from jaxelman.studies.sweeps.members import batch_members
from jaxelman.studies.sweeps.rows import rows_of
from tests.dynamics.cases import ensemble

# These routines take a whole batch at once.
BATCHED = re.compile(r"getrf|lu_pivots|potrf|syevd")


def for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def stability(A, B, u):
    network = je.Elman.from_weights(A, B)
    orbit = je.periodic_orbit(network, u)
    exponents = je.floquet(network, u, orbit).exponents, je.lyapunov(network, u, 10)
    return je.leading_exponent(network, u, orbit).sum() + sum(map(jnp.sum, exponents))


def regimes(A, B, u):
    return follow(je.Elman.from_weights(A, B), u)


def delayed(A, B, u):
    return je.simulate(je.DelayedNetwork.from_weights(A, 1.0), B[..., 0], [1.0]).ys.sum()


@pytest.mark.parametrize(
    "call",
    [
        delayed,
        pytest.param(jax.value_and_grad(stability), marks=pytest.mark.thorough),
        pytest.param(jax.grad(delayed), marks=pytest.mark.thorough),
        pytest.param(regimes, marks=pytest.mark.thorough),
    ],
)
def test_no_call_needs_the_host_or_takes_one_matrix_at_a_time(accelerator, call):
    text = for_cuda(call, *ensemble(18, 7, 9, gain=1))
    routines = set(re.findall(r"custom_call @(\w+)", text))
    assert "stablehlo.while" in text and all(map(BATCHED.search, routines)), routines
    assert all("HIGHEST" in line for line in re.findall(".*stablehlo.dot_general.*", text))


def test_a_users_products_get_full_precision(float32):
    def states(W):
        network = je.from_step(lambda s, u: (jnp.tanh(jax.jit(jnp.dot)(W, s) + u), s), np.zeros(20))
        return network(np.ones((5, 1)))[0].sum()

    with jax.default_matmul_precision("bfloat16"):
        text = for_cuda(jax.grad(states), np.eye(20, dtype=np.float32))
    products = re.findall(".*stablehlo.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    "options, least_bytes",
    [
        ({"starts": 256}, 257**2),
        ({"starts": 1024}, 1025**2),
        (
            {"measure": lambda net, u, s: jnp.sort(jnp.outer(s, jnp.arange(10**6)))[0, 0]},
            24 * 10**6,
        ),
    ],
)
def test_a_sweeps_chunks_fit_in_memory(accelerator, options, least_bytes):
    members = batch_members(je.Elman.from_weights(np.zeros((4, 3, 3)), np.ones((3, 1))), [1], None)
    cost = rows_of(members, je.SweepOptions(**options)).cost()
    assert 4 * devices.chunk_size(cost, 10**6, 1000.0) * least_bytes < target.memory_bytes()


@pytest.mark.thorough
def test_two_unsettled_members_do_not_hold_up_the_others(monkeypatch):
    evaluations = []

    @jax.custom_jvp
    def counted(z):
        note = lambda z: evaluations.append(z.size) or z  # noqa: E731
        return jax.pure_callback(note, z, z, vmap_method="expand_dims")

    counted.defjvp(lambda primals, tangents: (counted(*primals), *tangents))
    A, B, u = ensemble(2, 3, 5003, gain=0.3)
    A[:2], B[:2] = [[1.2, -1.1], [1.1, 1.2]], 0  # they go round a closed curve
    network = je.Elman.from_weights(
        A, B, hidden_bias=0.01, activation=lambda z: jnp.tanh(counted(z))
    )
    steps, states = {}, {}
    for plan in "cpu", "accelerator":
        monkeypatch.setenv("JAXELMAN_PLAN", plan)
        evaluations.clear()
        orbit = je.periodic_orbit(network, u)
        assert not orbit.settled[:2].any() and orbit.settled[2:].all()
        steps[plan], states[plan] = sum(evaluations) / (2 * len(A)), orbit.states
    assert steps["accelerator"] <= 2 * steps["cpu"] + 64
    assert_allclose(states["accelerator"], states["cpu"], atol=1e-10)
