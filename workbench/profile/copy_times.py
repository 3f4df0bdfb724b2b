"""Times for the copies of a replayed token, where a stamping kernel on each side would cost more than the copy."""

import numpy as np


class CopyTimes:
    """A copy starts when the work before it ends. The host's clock stands in at either end of a segment."""

    def __init__(self) -> None:
        self.following: list[int] = []  # the start stamps of copies that have work before them
        self.first: dict[int, int] = {}  # by start stamp, the host's call that issues the copy
        self.last: dict[int, int] = {}  # by end stamp, the host's call that waits for it

    def fill(self, calls: np.ndarray, stamps: np.ndarray) -> None:
        """From the start and end of each of the host's calls. Two clocks can be a little apart, so order is kept."""
        following, first, last = (np.array(list(places), int) for places in (self.following, self.first, self.last))
        stamps[following] = stamps[following - 1]
        stamps[first] = np.minimum(calls[list(self.first.values()), 0], stamps[first + 1])
        stamps[last] = np.maximum(calls[list(self.last.values()), 1], stamps[last - 1])
