import jax.numpy as jnp
import numpy as np

from jaxelman.batching.batches import Batch
from jaxelman.batching.tiles import update_in_tiles


def test_the_queue_gives_each_pending_member_the_turns_that_it_needs():
    needed = np.random.default_rng(0).integers(1, 9, (5, 7))
    pending = needed != 3

    def work(turns, needed):
        return turns + 1, turns + 1 < needed

    batch, zeros = Batch.of(needed=(jnp.asarray(needed), 0)), jnp.zeros((5, 7), int)
    for lanes in 8, 40:
        turns = update_in_tiles(work, batch, zeros, lanes, jnp.asarray(pending))
        np.testing.assert_array_equal(turns, needed * pending)
