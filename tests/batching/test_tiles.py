import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxelman.batching.batches import Batch
from jaxelman.batching.tiles import lanes_of, update_in_tiles


def test_the_queue_gives_each_pending_member_the_turns_that_it_needs():
    needed = np.random.default_rng(0).integers(1, 9, (5, 7))
    pending = needed != 3

    def work(turns, needed):
        return turns + 1, turns + 1 < needed

    batch, zeros = Batch.of(needed=(jnp.asarray(needed), 0)), jnp.zeros((5, 7), int)
    for lanes in 8, 40:
        turns = update_in_tiles(work, batch, zeros, lanes, jnp.asarray(pending))
        np.testing.assert_array_equal(turns, needed * pending)


@pytest.mark.parametrize("in_one_turn", [False, True])
def test_an_accelerators_tiles_shrink_so_that_few_slow_members_cost_little(
    accelerator, in_one_turn
):
    needed = np.random.default_rng(0).integers(1, 4, 20_003)
    needed[[5, 17_000]] = 500
    spent = []

    def work(done, needed):
        steps = needed if in_one_turn else jnp.ones_like(needed)
        jax.debug.callback(spent.append, lanes_of(done) * steps.max())
        return done + steps, done + steps < needed

    batch, lengths = Batch.of(needed=(jnp.asarray(needed), 0)), needed if in_one_turn else None
    done = update_in_tiles(work, batch, jnp.zeros_like(needed), len(needed), lengths)
    np.testing.assert_array_equal(done, needed)
    jax.effects_barrier()
    assert sum(spent) < 2.5 * needed.sum()
