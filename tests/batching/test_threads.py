import jax
import jax.numpy as jnp
import numpy as np

from jaxelman.batching.batches import Batch
from jaxelman.batching.linalg import solve
from jaxelman.batching.threads import is_reentrant
from jaxelman.batching.tiles import update_in_tiles


def test_only_programs_free_of_batched_lapack_go_to_threads():
    matrices = np.ones((20, 20, 20))
    assert is_reentrant(jax.jit(solve).lower(matrices, matrices))
    if jax.default_backend() == "cpu":
        assert not is_reentrant(jax.jit(jnp.linalg.solve).lower(matrices, matrices))


def test_the_queue_gives_each_pending_member_the_turns_that_it_needs():
    needed = np.random.default_rng(0).integers(1, 9, (5, 7))
    pending = needed != 3

    def work(turns, needed):
        return turns + 1, turns + 1 < needed

    batch, zeros = Batch.of(needed=(jnp.asarray(needed), 0)), jnp.zeros((5, 7), int)
    for lanes in 8, 40:
        turns = update_in_tiles(work, batch, zeros, lanes, jnp.asarray(pending))
        np.testing.assert_array_equal(turns, needed * pending)
