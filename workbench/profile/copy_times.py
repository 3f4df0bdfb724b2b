"""Times for the copies of a replayed token, where stamping kernels would cost more than the copy."""

import numpy as np


class CopyTimes:
    """A copy fills the time between its neighbours. The host's clock stands in at either end of a segment."""

    def __init__(self) -> None:
        self.following: list[int] = []  # the start stamps of copies that have work before them
        self.leading: list[int] = []  # the end stamps of those that have an op after them
        self.first: dict[int, int] = {}  # by start stamp, the host's call that issues the copy
        self.last: dict[int, int] = {}  # by end stamp, the host's call that waits for it

    def fill(self, calls: np.ndarray, stamps: np.ndarray) -> None:
        """From the start and end of each of the host's calls. Two clocks can be a little apart, so order is kept."""
        places = self.following, self.leading, self.first, self.last
        following, leading, first, last = (np.array(list(some), int) for some in places)
        stamps[following], stamps[leading] = stamps[following - 1], stamps[leading + 1]
        stamps[first] = np.minimum(calls[list(self.first.values()), 0], stamps[first + 1])
        stamps[last] = np.maximum(calls[list(self.last.values()), 1], stamps[last - 1])
