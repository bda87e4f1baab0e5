import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxelman.batching.compiling.rows import for_rows

random = np.random.default_rng(0)
W, ROWS = random.normal(size=(3, 5)), random.normal(size=(4, 5))


@pytest.mark.parametrize("in_loop", [False, True])
def test_every_kind_of_product_keeps_its_value_and_gradient(in_loop):
    def loss(prepare, W):
        def member(s):
            hidden = jax.nn.sigmoid(W @ s)
            others = s @ s, jnp.outer(hidden, s) @ s, W @ W.T, jax.jit(jnp.dot)(W, s)
            return {"back": hidden @ (2 * W), "others": others, "constant": 1.5}

        results = jax.vmap(prepare(member))(ROWS)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results))

    differentiate = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    found = differentiate(lambda member: for_rows(member, ROWS, in_loop=in_loop), W)
    for one, other in zip(found, differentiate(lambda member: member, W), strict=True):
        assert_allclose(one, other, rtol=1e-12)
