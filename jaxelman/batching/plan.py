"""Decide how a batch of discrete networks is run: how wide a tile is, and how long a slice."""

from typing import NamedTuple

from .batches import Batch
from .compiling.workload import step_flops
from .hardware.target import launch_flops, on_cpu, speedup
from .jobs import SLICE_FLOPS, Cost
from .tiles import lane_count, own_bytes

# However small a step is, XLA takes as long to start its operations as to do this many.
_STEP_OVERHEAD_FLOPS = 1000
# In a smaller network, shooting is cheap and a tile's written-out products are the faster.
_LEAST_MINIBATCH_SIZE = 12
# More states than this would not stay in a CPU's cache, so they go a tile at a time.
_MINIBATCH_ENTRIES = 2**18
# A product with this many rows runs at full speed, and its operands stay in the cache.
_BLOCK_ROWS = 512
# Differentiating a step takes about this many arrays of its state's size, for each n² weights.
_ARRAYS_PER_GATE = 10
# The allocator reuses this much memory. More comes as fresh pages, which cost more than a product.
_REUSED_BYTES = 24 * 2**20
# A large matrix product does about this many times more operations in a second than a tile does.
PRODUCT_SPEEDUP = 16


class TilePlan(NamedTuple):
    """How to work through a batch with `update_in_tiles`."""

    lanes: int
    step_flops: int  # of one member

    def narrowed(self, lanes: int) -> "TilePlan":
        """For work that few members need. An accelerator's tiles shrink by themselves."""
        return self._replace(lanes=min(lanes, self.lanes)) if on_cpu() else self

    def per_slice(self, steps: float) -> int:
        """How often a tile can take this many steps in one slice. It is at least once."""
        flops = max(self.lanes * self.step_flops, _STEP_OVERHEAD_FLOPS, launch_flops(1))
        return max(int(speedup() * SLICE_FLOPS / (flops * steps)), 1)


def plan_tiles(batch: Batch, size: int, period: int, matrices: int = 0) -> TilePlan:
    """Plan for a `network` with `size` states, which holds `matrices` Jacobians for each step."""
    arguments = batch.unpack()
    itemsize = arguments["inputs"].dtype.itemsize
    weights = own_bytes(Batch.of(network=(arguments["network"], None)))
    # The innermost loop reads the weights, or a few matrices and their products, and some states.
    hot = max(weights, 8 * matrices * size * size * itemsize) + 4 * size * itemsize
    total = own_bytes(batch) + size * (4 * (period + size) + matrices * period * size) * itemsize
    return TilePlan(lane_count(batch.size, hot, total), step_flops(batch))


def is_minibatch(batch: Batch, size: int) -> bool:
    """Whether the members share one `network`, and should step together as one matrix product."""
    network = Batch.of(network=(batch.unpack()["network"], None))
    fits = batch.size * size <= _MINIBATCH_ENTRIES or not on_cpu()
    return network.size == 1 and size >= _LEAST_MINIBATCH_SIZE and batch.size > 0 and fits


def block_rows(batch: Batch, size: int, period: int) -> int:
    """How many of a minibatch's steps to differentiate as one product. It divides their number.

    If it is all of them, the steps' slopes are kept. Otherwise each period computes them again.
    """
    rows, itemsize = batch.size * period, batch.unpack()["inputs"].dtype.itemsize
    gates = max(step_flops(batch) // (2 * size * size), 1)
    is_small = _ARRAYS_PER_GATE * gates * rows * size * itemsize <= _REUSED_BYTES
    # The shorter the period the more often it is run, and in a larger network that costs more.
    if is_small or period <= 16 + size // 4 or not on_cpu():
        return rows
    divisors = [count for count in range(_BLOCK_ROWS // 8, _BLOCK_ROWS + 1) if rows % count == 0]
    return max(divisors, default=max(period, batch.size))


def cost_of_steps(
    batch: Batch, size: int, kept: int, steps: float, first_steps: float | None = None
) -> Cost:
    """The cost of a member that takes `steps` steps of its network, and keeps `kept` states."""
    flops = step_flops(batch)
    first_flops = None if first_steps is None else first_steps * flops
    return Cost(own_bytes(batch) + 8 * size * kept, steps * flops, first_flops)
