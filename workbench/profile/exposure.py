"""Divides wall time among overlapping intervals, so that no moment is counted twice."""

import numpy as np


def exposed(start: np.ndarray, end: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """The length of each interval that no other claims. A lower rank wins; within a rank, the earlier."""
    lengths = np.zeros(len(start))
    for level in np.unique(rank):
        members = np.flatnonzero(rank == level)
        members, left, right = _disjoint(members, start, end)
        lengths[members] = right - left
        if (stronger := np.flatnonzero(rank < level)).size:
            _, taken_from, taken_to = _disjoint(stronger, start, end)
            edges = np.column_stack([taken_from, taken_to]).ravel()
            totals = np.cumsum(taken_to - taken_from)
            taken_so_far = np.column_stack([totals - (taken_to - taken_from), totals]).ravel()
            lengths[members] -= np.interp(right, edges, taken_so_far) - np.interp(left, edges, taken_so_far)
    return np.maximum(lengths, 0)


def _disjoint(members: np.ndarray, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, ...]:
    """`members` by start, each cut down to the part that lies after all earlier ones."""
    members = members[np.argsort(start[members], kind="stable")]
    right = np.maximum.accumulate(np.maximum(end[members], start[members]))
    left = np.maximum(start[members], np.concatenate([[-np.inf], right[:-1]]))
    return members, left, right
