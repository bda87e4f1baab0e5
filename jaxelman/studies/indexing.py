"""Pick members from a batch of results."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree


def take_members(tree: PyTree, shape: tuple[int, ...], index: Any) -> PyTree:
    """Index the batch axes `shape` that lead every array, as NumPy would."""
    size = math.prod(shape)
    members = np.arange(size).reshape(shape)[index]
    return jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[len(shape) :])[members], tree)
