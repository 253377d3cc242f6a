"""Groups as the connected components of a graph whose edges are (2, E) arrays of sample indices."""

from collections.abc import Hashable, Iterable

import numpy as np


def link_equal_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return edges from each item to the first item with its key."""
    first_indices: dict[Hashable, int] = {}
    targets = [first_indices.setdefault(key, index) for index, key in enumerate(keys)]
    return np.array([range(len(targets)), targets], np.int64)


def find_components(node_count: int, *edges: np.ndarray) -> np.ndarray:
    """Return an (N,) component id for each node, numbered in order of first appearance."""
    # A vectorized union-find, because `evaluate` must run in the light installation, which has no SciPy.
    pairs, roots = np.concatenate(edges, axis=1).astype(np.int64), np.arange(node_count)
    while (pairs := pairs[:, pairs[0] != pairs[1]]).size:
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while not np.array_equal(grandparents := roots[roots], roots):
            roots = grandparents
        pairs = roots[pairs]
    return np.unique(roots, return_inverse=True)[1]


def split_indices(ids: np.ndarray) -> list[np.ndarray]:
    """Return the ascending indices of each distinct id."""
    order = np.argsort(ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
