"""The policy of the workbench's own expert cache."""

import numpy as np

from .simulator import Changes


class SteadyCounts:
    """Counts each expert's uses, halving every 32 tokens. A miss replaces an expert whose count it exceeds by 2.

    Without that margin, experts of nearly equal counts would keep changing places, and fill the link with uploads.
    """

    name = "workbench"
    half_life, margin = 32, 2.0
    rescaled_after = 512  # half-lives, well within a float's range

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        # Later uses weigh more, which orders the experts as decaying counts would.
        self._counts = np.zeros(blocks * experts_per_block)
        self._held = np.empty(slots, np.intp)
        self._filled = self._tokens = 0

    def update_token(self, chosen: np.ndarray, missed: np.ndarray) -> Changes:
        if self._tokens == self.rescaled_after * self.half_life:
            self._counts *= 2.0**-self.rescaled_after
            self._tokens = 0
        counts = self._counts
        weight = 2.0 ** (self._tokens / self.half_life)
        counts[chosen] += weight
        self._tokens += 1
        missed = missed[np.argsort(-counts[missed], kind="stable")]

        held, room = self._held[: self._filled], len(self._held) - self._filled
        newcomers, rivals = missed[:room], missed[room:][: len(held)]
        weakest = np.empty(0, np.intp)
        if len(rivals):
            bars = counts[held] + weight * self.margin
            beatable = np.flatnonzero(bars < counts[rivals[0]])
            weakest = beatable[np.argsort(bars[beatable], kind="stable")[: len(rivals)]]
            weakest = weakest[bars[weakest] < counts[rivals[: len(weakest)]]]
        evicted, winners = held[weakest].tolist(), rivals[: len(weakest)]
        held[weakest] = winners
        self._held[self._filled : self._filled + len(newcomers)] = newcomers
        self._filled += len(newcomers)
        return newcomers.tolist() + winners.tolist(), evicted
