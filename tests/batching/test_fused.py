import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.fused import loops

LANES = 16
RANDOM = np.random.default_rng(0)
W, STATE, INPUTS = (RANDOM.normal(size=s) for s in ((3, 3, LANES), (3, LANES), (32, 3, 1)))


def member(W, state, u):
    first, rest = jnp.split(jnp.tanh(W @ state + u), [1])
    mixed = jnp.concatenate([jax.nn.relu(rest), first * abs(state).max()])
    return jnp.where(state > 0, mixed, jnp.pad(state[::2], (1, 0))) / 2


def fusable(state, u):
    return jax.vmap(member, (-1, -1, None), -1)(W, state, u[:, 0])


def across_lanes(state, u):
    """No thread could do this for its own lane."""
    return jnp.tanh(state.reshape(LANES, 3).T + state.sum(1, keepdims=True) + jnp.roll(state, 1, 1))


@pytest.mark.parametrize("step, fused_steps", [(fusable, 16), (across_lanes, 1)])
def test_a_fused_scan_equals_a_plain_one(accelerator, step, fused_steps):
    def run(scan):
        return lambda state: scan(lambda s, u: (step(s, u), s[:1]), state, INPUTS)

    fused = jax.jit(run(loops.scan))
    jax.tree.map(assert_allclose, fused(STATE), run(jax.lax.scan)(STATE))
    traced = fused.trace(STATE)
    assert max(map(int, re.findall(r"unroll=(\d+)", str(traced.jaxpr))), default=1) == fused_steps
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert bool(re.search(r"tanh.*<16xf64>", text)) == (step is fusable)


def test_a_fused_scan_keeps_custom_derivatives(accelerator):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda primals, tangents: (jnp.round(*primals), 2 * tangents[0]))

    def total(gain):
        ones = jnp.ones((2, LANES))
        return loops.scan(lambda s, _: (rounded(gain * s), None), ones, INPUTS[:3])[0]

    assert_allclose(jax.grad(lambda gain: total(gain).mean())(1.0), 2 + 4 + 8)


def test_repeat_stops_within_a_block(accelerator):
    def period(index, state):
        return loops.scan(lambda s, u: (0.9 * s + u + index, None), state, INPUTS[:3])[0]

    repeat = jax.jit(lambda count: loops.repeat(count, period, STATE, steps=3))
    assert 3 * loops.block_length(3) >= 64
    for count in 0, 5, 50:
        expected = STATE
        for step in range(3 * count):
            expected = 0.9 * expected + INPUTS[step % 3] + step // 3
        assert_allclose(repeat(count), expected)
