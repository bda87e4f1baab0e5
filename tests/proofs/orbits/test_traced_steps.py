"""`certify_orbit` for networks that are known only by their step."""

import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from tests.proofs.examples import gated, henon, random_program, trajectories


def scalar(function):
    return je.from_step(lambda s, u: (function(s) + u, s), [0.0])


def run(step, states, inputs, periods):
    """The last period of the runs from rows of states: (runs, N, n)."""
    for _ in range(periods):
        visited = []
        for u in inputs:
            visited.append(states)
            states = step(states, u)
    return np.stack(visited, 1)


def on_sphere(rng, centre, radius):
    directions = rng.normal(size=(64, len(centre)))
    return centre + radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)


@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 250), marks=pytest.mark.thorough)]
)
def test_simulation_cannot_refute_the_certificate_of_a_random_program(seeds):
    proved = 0
    for seed in seeds:
        (network, step), rng = random_program(seed), np.random.default_rng(seed)
        inputs = rng.normal(size=(3, 1))
        with np.errstate(all="ignore"):
            hint = run(step, rng.normal(size=(1, 2)), inputs, 100)[0]
        hint += rng.normal(size=hint.shape) * 10.0 ** -(2 + seed % 9)
        proof = je.certify_orbit(network, inputs, hint)
        if proof.attracting:
            proved += 1
            ends = run(step, on_sphere(rng, hint[0], proof.basin_radius), inputs, 100)
            remains = 1e3 * proof.basin_radius * proof.basin_contraction**297
            assert np.linalg.norm(ends - hint, axis=-1).max() <= proof.error_bound + remains + 1e-14
            nearby = run(step, ends[:1, 0] + 1e-7 * np.eye(3, 2), inputs, 3)[:, 0]
            assert abs(nearby - nearby[2]).max() <= 1e-4 * proof.contraction**6 + 1e-15
    assert proved > len(seeds) / 3


@pytest.mark.parametrize("kind, options", [("GRU", {"layers": 2}), ("LSTM", {"projection": 6})])
def test_gated_networks_attract_from_their_whole_basin(kind, options, float32):
    network, rng = gated(kind, 8, 0, 1.5, **options), np.random.default_rng(0)
    inputs = rng.normal(size=(16, 1)).astype(np.float32)
    many = np.tile(inputs, (20, 1))
    states = np.asarray(trajectories(network, many, network.rest_state[None]))[0, -16:]
    proof = je.certify_orbit(network, inputs, states)
    assert proof.attracting and proof.error_bound < 1e-4 and proof.basin_radius > 1e-3
    starts = on_sphere(rng, states[0], proof.basin_radius).astype(np.float32)
    ends = np.asarray(trajectories(network, many, starts))[:, -16:]
    assert np.linalg.norm(ends - states, axis=-1).max() <= proof.error_bound + 1e-6


def test_a_reservoir_is_proved_alike_from_its_graph_and_from_its_step(float32):
    rng = np.random.default_rng(0)
    W, W_in, leak = 0.4 * rng.normal(size=(6, 6)), rng.normal(size=(6, 1)), rng.uniform(0.2, 1, 6)
    network, inputs = je.Reservoir.from_weights(W, W_in, leak), rng.normal(size=(4, 1))

    def step(h, u):
        return (1 - leak) * h + leak * np.tanh(h @ W.T + W_in @ u)

    states = run(step, np.zeros((1, 6)), inputs, 200)[0]
    for model in (network, je.from_step(network.step, network.rest_state)):
        proof = je.certify_orbit(model, inputs, states + 1e-4 * np.eye(6)[0])
        assert proof.attracting and 1e-4 <= proof.error_bound < 1.2e-4 and proof.basin_radius > 0.01
        ends = run(step, on_sphere(rng, states[0], proof.basin_radius), inputs, 200)
        assert abs(ends - states).max() < 1e-9


def test_states_may_be_flat_or_have_the_networks_structure():
    network = je.from_cell(eqx.nn.LSTMCell(1, 3, key=jax.random.key(0)))
    h, c = np.zeros((2, 1, 3))
    for hint in ((h, c), np.hstack([h, c]), (h[0], c[0]), [[0.0] * 6]):
        proof = je.certify_orbit(network, [[0.0]], hint)
        assert proof.period == 1 and proof.exists and 0.01 < proof.error_bound < 1
    halving = je.from_step(lambda s, u: (s / 2 + u[0], s), 0.0)
    for hint in (np.array([4 / 3, 5 / 3]), np.array([[4 / 3], [5 / 3]])):
        proof = je.certify_orbit(halving, [1.0, 0.5], hint)
        assert proof.period == 2 and proof.attracting and proof.error_bound < 1e-12
    with pytest.raises(ValueError, match="orbit has shape"):
        je.certify_orbit(network, [[0.0]], np.zeros((1, 5)))


@pytest.mark.parametrize("period", [1, 13, 300])
def test_a_saddle_of_the_henon_map_lies_within_the_bound(period, precision):
    x = (-0.7 + np.sqrt(0.49 + 5.6)) / 2.8
    hint = np.tile([x, 0.3 * x], (period, 1))
    proof = je.certify_orbit(henon(), [[0.0]], hint + 1e-5 / np.sqrt(2))
    assert proof.exists and not proof.attracting and 1e-5 <= proof.error_bound < 1.5e-5


def test_a_large_entry_does_not_blur_a_small_one(float32):
    def step(s, u):
        return jnp.stack([0.5 * s[0] + 1.5e5, 0.1 * jnp.tanh(20 * s[1] + u[0])]), s

    # Roots of y = tanh(2 y + u).
    for u, y, attracts in ((0.0, 0.9575040241, True), (0.1, -0.1003387815, False)):
        proof = je.certify_orbit(je.from_step(step, np.zeros(2)), [[u]], [[3e5, 0.1 * y]])
        assert proof.exists and proof.attracting == attracts and proof.error_bound < 1


def test_a_long_period_does_not_wrap():
    turn = 0.95 * np.array([[0.6, -0.8], [0.8, 0.6]])
    network = je.from_step(lambda s, u: (jnp.tanh(turn @ s) + u, s), np.zeros(2))
    proof = je.certify_orbit(network, np.zeros((150, 1)), np.zeros((150, 2)))
    assert proof.attracting and proof.basin_radius > 0.05 and 0.95 <= proof.contraction < 0.96


@pytest.mark.parametrize(
    "mix", [lambda z, n, h: n + z * (h - n), lambda z, n, h: (1 - z) * n + z * h]
)
def test_a_nearly_closed_gate_is_proved_in_float32(mix, float32):
    gates = np.array([9.0, 0.0])

    def step(h, u):
        return mix(jax.nn.sigmoid(gates), jnp.tanh(0.5 * h[::-1] + u), h), h

    fixed = run(lambda h, u: np.tanh(0.5 * h + u), np.zeros((1, 2)), [0.25], 100)[0]
    proof = je.certify_orbit(je.from_step(step, np.zeros(2)), [[0.25]], fixed)
    assert proof.attracting and proof.error_bound < 1e-4 and 0.9998 < proof.contraction < 1


def test_an_overridden_derivative_proves_nothing():
    doubling = jax.custom_jvp(lambda x: 2 * x)
    doubling.defjvp(lambda primals, tangents: (2 * primals[0], 0.5 * tangents[0]))
    for function in (doubling, lambda x: 0.5 * x + jax.lax.stop_gradient(1.5 * x)):
        proof = je.certify_orbit(scalar(function), [[0.0]], [[0.0]])
        assert proof.exists and not proof.attracting and "multiplied by about 2 in" in proof.reason


def test_a_jump_ends_the_basin_and_can_hide_that_there_is_no_orbit():
    cliff = scalar(lambda x: jnp.where(x > 0.01, 3.0, 0.5 * x))
    proof = je.certify_orbit(cliff, [[0.0]], [[0.0]])
    assert proof.attracting and 0.005 < proof.basin_radius <= 0.01
    # Runs close in on 0, and are thrown back just before they reach it.
    chatter = scalar(lambda x: 0.5 * x + jnp.where(x > 0, 0.0, 1e-3))
    for hint in (0.0, 1e-30, 1e-9):
        assert not je.certify_orbit(chatter, [[0.0]], [[hint]]).exists


def test_both_sides_of_a_kink_count():
    for slope, attracts in ((0.9, True), (1.1, False)):
        network = scalar(lambda x, slope=slope: jnp.where(x > 0, 0.1 * x, slope * x))
        assert je.certify_orbit(network, [[0.0]], [[0.0]]).attracting == attracts


def test_a_typed_integrator_is_not_proved(precision):
    for share in np.arange(1, 20) / 20:
        network = scalar(lambda x, share=share: float(share) * x + round(1 - float(share), 2) * x)
        assert not je.certify_orbit(network, [[0.0]], [[0.0]]).exists


def test_the_closure_is_read_as_it_is_now():
    gain = [0.5]
    network = scalar(lambda x: jnp.tanh(gain[0] * x))
    for gain[0] in (0.5, 2.0):
        assert je.certify_orbit(network, [[0.0]], [[0.0]]).attracting == (gain[0] < 1)


def test_what_cannot_be_proved_is_named():
    key = jax.random.key(0)
    noisy = jax.tree_util.Partial(lambda key, s, u: (s / 2 + jax.random.normal(key), s), key)
    for network, cause in [
        (scalar(jax.scipy.special.digamma), "the primitive digamma"),
        (je.from_step(noisy, [0.0]), "random"),
        (scalar(jnp.log), "undefined"),
    ]:
        proof = je.certify_orbit(network, [[0.0]], [[-0.5]])
        assert not proof.exists and cause in proof.reason
    sorted_output = je.from_step(lambda s, u: (s / 2, jnp.sort(s)), [0.0])
    assert je.certify_orbit(sorted_output, [[0.0]], [[0.0]]).attracting
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda w: je.certify_orbit(scalar(lambda x: w * x), [[0.0]], [[0.0]]).exists)(0.5)


@pytest.mark.thorough
@pytest.mark.skipif("JAXELMAN_DATA" not in os.environ, reason="needs the trained networks")
def test_the_fixed_points_of_a_trained_gru(float32):
    arrays = np.load(Path(os.environ["JAXELMAN_DATA"], "flip_flop_gru64.npz"))
    network = je.from_torch(dict(arrays), readout="fc")
    found = je.fixed_points(network, np.zeros(3))
    proofs = je.certify_orbit(network, np.zeros(3), found)
    assert proofs.exists.sum() >= 22 and proofs.attracting.sum() >= 2
    assert not proofs.attracting[found.unstable > 0].any()
