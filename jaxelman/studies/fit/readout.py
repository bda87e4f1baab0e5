"""Train a reservoir's readout by ridge regression (Lukoševičius, 2012).

    minimise  Σ_k |readout h_k + bias - y_k|² + ridge |readout|²

The run goes in pieces, each of which is added to the normal equations and dropped. These square the
condition of the states, so they are kept in float64 on the host, whatever JAX's precision.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ...batching.batches import Batch
from ...batching.hardware.threads import in_threads, stop_if_cancelled
from ...batching.tiles import select
from ...core.checks import Numbers, as_argument, as_count, float_dtype, is_concrete, require
from ...core.contexts import standard_modes
from ...core.fields import replace
from ...core.progress import progress as progress_bar
from ...core.results import warn
from ...models.reservoir import Reservoir
from .records import Record, as_record_list, is_list_of_records

MAX_UNITS = 16_384  # the normal equations then take 2 GB
# A piece's states stay in the cache, but it has rows enough to be worth a pass over the equations.
_PIECE_ENTRIES, _FEWEST_ROWS = 2**17, 512
_MOST_THREADED = 1024  # a larger reservoir's products use all cores by themselves


@standard_modes
def fit_readout(
    network: Reservoir,
    inputs: Any,
    outputs: Any,
    ridge: Numbers = 1e-6,
    washout: int = 100,
    *,
    progress: bool | None = None,
) -> Reservoir:
    """Give a reservoir the linear readout that best reproduces `outputs`, from runs from rest.

    Args:
        network: A `Reservoir`, or a batch of them. Any readout that it has is replaced.
        inputs: One record (time, r), a batch (..., time, r), or a list of records of any lengths.
            A vector is one channel. Every reservoir trains on all records of a list. The batch
            axes of an array broadcast with the network's.
        outputs: The targets, likewise. A row that holds NaN is left out.
        ridge: The penalty on the squared weights, beside the sum of squared errors. The bias has
            no penalty. An array makes a batch of readouts from the same runs.
        washout: How many rows at the start of each record are left out, as a transient.
        progress: Whether to show a progress bar. By default a long call does, on a terminal.

    Returns:
        The network with its `readout` and `readout_bias`. They are NaN if its run diverges.

    Example:
        ```python
        inputs = np.random.default_rng(0).uniform(-0.1, 0.1, 300)
        net = je.Reservoir(1, 20, key=jax.random.key(0))
        net = je.fit_readout(net, inputs, np.roll(inputs, 1))  # recall the last input
        assert np.allclose(net(inputs)[0][100:, 0], inputs[99:-1], atol=0.01)
        ```
    """
    if not isinstance(network, Reservoir):
        kind = type(network).__name__
        raise TypeError(f"network is a {kind}, but a Reservoir was expected; use fit for others")
    if not is_concrete((network, inputs, outputs, ridge)):
        raise ValueError("fit_readout got traced values; call it outside jit, vmap and grad")
    if (n := network.size) > MAX_UNITS:
        raise ValueError(
            f"fit_readout needs a dense matrix of {n:,} x {n:,} ({8 * n * n / 1e9:.2g} GB), and "
            f"takes at most {MAX_UNITS:,} units"
        )
    dtype, washout = float_dtype(network, inputs), as_count("washout", washout, 0)
    records = as_record_list(inputs, outputs, network.in_size, dtype, _is_list(inputs, network))
    ridge = np.asarray(as_argument("ridge", ridge, (), dtype))
    require("ridge", ridge, lambda ridge: ridge >= 0, "zero or more")
    bare = replace(network, readout=None, readout_bias=None)
    networks = Batch.of(network=(jax.device_get(bare), None))
    members = np.arange(networks.size).reshape(networks.shape)
    shape = Batch.of(network=(bare, None), ridge=(ridge, 0)).shape
    sequences = _sequences(records, bare, members)
    if not all(any(_is_complete(y[washout:]).any() for _, y in own) for own in sequences):
        raise ValueError(
            f"no outputs are left to train on, after the first {washout} rows (the washout) and "
            "the rows that hold NaN"
        )

    owners, ridges = np.broadcast_to(members, shape), np.broadcast_to(ridge, shape)
    solutions = np.empty((*shape, records[0].outputs.shape[-1], n + 1), dtype)
    total = sum(len(u) for own in sequences for u, _ in own)
    with progress_bar("fit_readout", total, progress) as advance:

        @np.errstate(over="ignore", invalid="ignore")
        def train(member: int) -> None:
            moments = _moments(_member(networks, member), sequences[member], washout, advance)
            for index in map(tuple, np.argwhere(owners == member)):
                solutions[index] = moments.solve(float(ridges[index]))

        together = networks.size > 1 and n <= _MOST_THREADED
        list(in_threads(train, range(networks.size), together))
    if failed := np.isnan(solutions).any((-2, -1)).sum():
        warn(f"fit_readout: {failed} of {math.prod(shape)} failed (the state grew without bound)")
    readout, offset = jnp.asarray(solutions[..., :-1]), jnp.asarray(solutions[..., -1])
    return replace(network, readout=readout, readout_bias=offset)


def _is_list(inputs: Any, network: Reservoir) -> bool:
    """Records that happen to have one length must not be paired off with a batch of networks."""
    holds_tables = isinstance(inputs, list | tuple) and [*map(np.ndim, inputs[:1])] == [2]
    return holds_tables or is_list_of_records(inputs, network.in_size)


def _member(networks: Batch, index: int) -> Reservoir:
    chosen = select(networks, slice(index, index + 1))
    pairs = zip(chosen.arrays, chosen.shapes, strict=True)
    return chosen.unpack(jax.device_put([x[0] if own else x for x, own in pairs]))["network"]


def _sequences(
    records: list[Record], network: Reservoir, members: np.ndarray
) -> list[list[Record]]:
    """The single sequences that each member of the network's batch trains on."""
    sequences: list[list[Record]] = [[] for _ in members.flat]
    for record in records:
        data = {"inputs": (record.inputs, 2), "outputs": (record.outputs, 2)}
        shape = Batch.of(network=(network, None), **data).shape
        inputs, outputs = (np.broadcast_to(array, shape + array.shape[-2:]) for array in record)
        for index, member in np.ndenumerate(np.broadcast_to(members, shape)):
            sequences[member].append(Record(inputs[index], outputs[index]))
    return sequences


def _is_complete(outputs: Float[np.ndarray, "time m"]) -> np.ndarray:
    return np.asarray(~np.isnan(outputs).any(1))


class _Moments:
    """The sums of the rows [h, y] and of their products, about an origin that is near the mean."""

    def __init__(self, size: int):
        self.size, self.count = size, 0

    def add(self, rows: Float[np.ndarray, "time columns"]) -> None:
        if not self.count:
            self.origin, self.sums = rows.mean(0), np.zeros(rows.shape[1])
            self.products = np.zeros((rows.shape[1], rows.shape[1]))
        rows -= self.origin
        self.count += len(rows)
        self.sums += rows.sum(0)
        self.products += rows.T @ rows

    def solve(self, ridge: float) -> Float[np.ndarray, "m columns"] | float:
        """The readout, with its bias as a last column."""
        n, shift = self.size, self.sums / self.count
        centred = self.products[:n] - np.outer(self.sums[:n], shift)
        if not np.isfinite(centred).all():
            return np.nan
        centred[np.diag_indices(n)] += ridge
        try:
            weights = scipy.linalg.cho_solve(
                scipy.linalg.cho_factor(centred[:, :n]), centred[:, n:]
            )
        except np.linalg.LinAlgError:  # singular, as it may be with no ridge
            weights = scipy.linalg.pinvh(centred[:, :n]) @ centred[:, n:]
        means = self.origin + shift
        return np.c_[weights.T, means[n:] - means[:n] @ weights]


def _moments(
    network: Reservoir, sequences: list[Record], washout: int, advance: Callable[[int], None]
) -> _Moments:
    longest = max(len(inputs) for inputs, _ in sequences)
    pieces = math.ceil(longest / max(_PIECE_ENTRIES // network.size, _FEWEST_ROWS))
    length, moments = math.ceil(longest / pieces), _Moments(network.size)
    for inputs, outputs in sequences:
        state = network.rest_state
        for start in range(0, len(inputs), length):
            stop_if_cancelled()
            piece, targets = inputs[start : start + length], outputs[start : start + length]
            # All pieces have one length, and so compile once.
            states, state = network(np.pad(piece, ((0, length - len(piece)), (0, 0))), state)
            rows = np.concatenate([np.asarray(states)[: len(piece)], targets], 1, dtype=float)
            counts = _is_complete(targets) & (start + np.arange(len(piece)) >= washout)
            if not np.isfinite(state).all():
                moments.add(np.full_like(rows, np.nan))
                return moments
            if counts.any():
                moments.add(rows if counts.all() else rows[counts])
            advance(len(piece))
    return moments
