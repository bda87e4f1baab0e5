"""Check calls on two devices, which need a process of their own: sharded.py NAME ..."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxelman as je

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
MESH = jax.make_mesh((2,), ("members",), devices=jax.devices("cpu"))
SPECS = PartitionSpec("members"), PartitionSpec()
COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def neurons(own, shared):
    return je.Elman.from_weights((own * shared)[:, None, None], [[1.0]], activation="identity")


def closing_over(shared):
    return je.from_step(lambda s, u: (jax.nn.relu(shared * s + u), s), np.zeros(1))


def delayed(own, shared):
    network = je.DelayedNetwork.from_weights(own[:, None, None], 2.0)
    return je.simulate(network, lambda t: shared * jnp.ones(1), [1.0]).ys[:, 0, 0]


# Each call of a weight for each member and a number that all share, beside its closed form.
CALLS = {
    "run": (lambda a, g: neurons(a, g)([1, 0, 0])[0][:, 2, 0], lambda a, g: (a * g) ** 2),
    "closure": (
        lambda a, g: closing_over(g)(a[:, None, None] * np.ones((2, 1)))[1][:, 0],
        lambda a, g: a * (g + 1),
    ),
    "orbit": (
        lambda a, g: je.periodic_orbit(neurons(a, g), [1]).states[:, 0, 0],
        lambda a, g: 1 / (1 - a * g),
    ),
    "lyapunov": (
        lambda a, g: je.lyapunov(neurons(a, g), [1], 8)[:, 0],
        lambda a, g: jnp.log(a * g),
    ),
    "contraction": (lambda a, g: je.contraction(neurons(a, g)), lambda a, g: a * g),
    "simulate": (delayed, lambda a, g: g / np.e + a * jnp.tanh(g) * (1 - 1 / np.e)),
}


def with_gradient(call):
    def loss(own, shared):
        values = call(own, shared)
        return jnp.square(values).sum(), values

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def check(call, closed_form):
    given = np.float32([0.2, 0.4, 0.6, 0.8]), np.float32(0.9)
    expected = jax.tree.leaves(with_gradient(closed_form)(*given))
    placed = jax.device_put(given, tuple(NamedSharding(MESH, spec) for spec in SPECS))
    for sharded in call, jax.shard_map(call, mesh=MESH, in_specs=SPECS, out_specs=SPECS[0]):
        program = with_gradient(sharded).lower(*placed).compile()
        found = jax.tree.leaves(program(*placed))
        for each, wanted in zip(found, expected, strict=True):
            assert_allclose(each, wanted, rtol=2e-4)
        assert not found[-1].is_fully_replicated
        # Only the main program may communicate, to add up the gradient of what is shared.
        assert not COLLECTIVE.search(re.sub(r"ENTRY .*?\n}", "", program.as_text(), flags=re.S))
    with jax.set_mesh(MESH):
        values = call(*placed)
    assert_allclose(values, expected[-1], rtol=2e-4)
    assert not values.is_fully_replicated


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(*CALLS[name])
