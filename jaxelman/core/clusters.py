"""Group points that lie near one another."""

import numpy as np
import scipy.sparse
import scipy.spatial
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components

Indices = Int[np.ndarray, " _"]


def near_pairs(
    points: Float[np.ndarray, "K n"], reach: np.ndarray | float
) -> tuple[Indices, Indices]:
    """The pairs (i, j) in which no coordinate differs by more than the `reach` of point i."""
    near = scipy.spatial.KDTree(points).query_ball_point(points, reach, p=np.inf)
    counts = np.fromiter(map(len, near), int)
    return np.repeat(np.arange(len(points)), counts), np.concatenate([[], *near]).astype(int)


def clusters(pairs: tuple[Indices, Indices], count: int) -> tuple[Indices, Indices]:
    """Join `count` items by `pairs`. Return each group's first item, and each item's group."""
    links = scipy.sparse.coo_array((np.ones(len(pairs[0])), pairs), shape=(count, count))
    labels = connected_components(links, directed=False)[1]
    return np.unique(labels, return_index=True)[1], labels
