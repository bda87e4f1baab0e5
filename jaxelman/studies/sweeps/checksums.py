"""The checksums that tell which rows of a store are whole.

That of a row is the multilinear hash sum(k_i w_i) mod 2^64 of its words w_i,
cut to the top 32 bits. A row that was read while it was being written, or that a crash, another
sweep or a bad disk has touched, then fails its own check, with no need for locks.
"""

import math

import numpy as np
from jaxtyping import UInt32

Rows = dict[str, np.ndarray]  # each with a first axis of members

# Stores depend on this: it is 2^64 over the golden ratio, whose powers are the keys k_i.
_MULTIPLIER = 0x9E3779B97F4A7C15


def checksums(rows: Rows, digest: str) -> UInt32[np.ndarray, " members"]:
    """The checksum of each row, in the sweep that has this digest."""
    count = len(rows["regime"])
    total, key = np.full(count, int(digest[:16], 16), np.uint64), np.ones(1, np.uint64)
    for name in sorted(rows):
        column = np.ascontiguousarray(rows[name], rows[name].dtype.newbyteorder("<"))
        flat = column.reshape(count, math.prod(column.shape[1:]))
        words = flat.view(f"<u{min(column.itemsize, 4)}").astype(np.uint64)
        keys = key * np.cumprod(np.full(words.shape[1] + 1, _MULTIPLIER, np.uint64))
        total += words @ keys[:-1]
        key = keys[-1:]
    return (total >> np.uint64(32)).astype(np.uint32)
