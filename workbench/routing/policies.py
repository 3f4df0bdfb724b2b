"""The textbook policies for a cache of experts."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from ..errors import WorkbenchError
from .counts import ExpertCounts
from .simulator import Changes, expert_ids


class FixedSet:
    """Holds the experts that `counts` has most often. Each is uploaded when it is first chosen, and stays."""

    name = "fixed"

    def __init__(self, counts: ExpertCounts) -> None:
        if not isinstance(counts, ExpertCounts):
            raise WorkbenchError(f"a fixed set needs ExpertCounts, such as trace.counts(), not {counts!r:.60}")
        self._counts = counts

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        own_blocks, own_experts = self._counts.counts.shape
        if (own_blocks, own_experts) != (blocks, experts_per_block):
            raise WorkbenchError(
                f"the fixed set is for {own_blocks} blocks of {own_experts} experts, "
                f"not {blocks} of {experts_per_block}"
            )
        self._members = set(self._counts.ranking()[:slots].tolist())

    def update(self, block: int, chosen: Sequence[int], missed: Sequence[int]) -> Changes:
        return self._members.intersection(missed), ()

    def update_token(self, chosen: np.ndarray, missed: np.ndarray) -> Changes:
        return self._members.intersection(missed.tolist()), ()


class LeastRecentlyUsed:
    """Admits every miss, and evicts the expert that has gone longest without being chosen."""

    name = "lru"

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        self._slots = slots
        self._order: OrderedDict[int, None] = OrderedDict()

    def update(self, block: int, chosen: Sequence[int], missed: Sequence[int]) -> Changes:
        order = self._order
        for expert in chosen:
            if expert in order:
                order.move_to_end(expert)
        admitted = missed[: self._slots - (len(chosen) - len(missed))]
        order.update(dict.fromkeys(admitted))
        return admitted, [order.popitem(last=False)[0] for _ in range(len(order) - self._slots)]


class _BestScores:
    """Keeps the experts with the highest scores among those cached and those just chosen; of equals, the higher id."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._scores: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []  # also holds scores that have been replaced

    def update(self, chosen: Sequence[int], scores: Sequence[float], missed: Sequence[int]) -> Changes:
        held, heap = self._scores, self._heap
        for expert, score in zip(chosen, scores, strict=True):
            held[expert] = score
            heapq.heappush(heap, (score, expert))
        dropped = set()
        while len(held) > self._slots:
            score, expert = heapq.heappop(heap)
            if held.get(expert) == score:
                del held[expert]
                dropped.add(expert)
        if len(heap) > 4 * len(held):
            self._heap = [(score, expert) for expert, score in held.items()]
            heapq.heapify(self._heap)
        return [expert for expert in missed if expert not in dropped], dropped.difference(missed)


class DecayingCounts:
    """Counts each expert's uses, halving every `half_life` tokens. A miss replaces only an expert that counts less."""

    def __init__(self, half_life: float = 64) -> None:
        if not isinstance(half_life, int | float | np.number) or not 0 < half_life < math.inf:
            raise WorkbenchError(f"half_life must be a positive number of tokens, not {half_life!r:.40}")
        self.half_life = float(half_life)
        self.name = "decay" if half_life == 64 else f"decay, half-life {self.half_life:g}"

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        self._best, self._tokens = _BestScores(slots), [0] * blocks
        # log2 of a count, plus the half-lives gone by: this stays the same while the count decays.
        self._levels = [-math.inf] * (blocks * experts_per_block)

    def update(self, block: int, chosen: Sequence[int], missed: Sequence[int]) -> Changes:
        levels, now = self._levels, self._tokens[block] / self.half_life
        self._tokens[block] += 1
        for expert in chosen:
            levels[expert] = now + math.log2(1 + 2 ** (levels[expert] - now))
        return self._best.update(chosen, [levels[expert] for expert in chosen], missed)


class OfflineOptimum:
    """Knows the future, and keeps what is needed soonest. Without prefetching, no policy has more hits."""

    name = "optimum"

    def __init__(self, experts: np.ndarray, experts_per_block: int) -> None:
        tokens, blocks, _ = experts.shape
        upcoming = np.full(blocks * experts_per_block, tokens)
        self._next_token = np.empty(experts.shape, np.int32)  # that makes the same choice
        for token in reversed(range(tokens)):
            ids = expert_ids(experts[token], experts_per_block)
            self._next_token[token] = upcoming[ids]
            upcoming[ids] = token

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        self._best, self._tokens = _BestScores(slots), [0] * blocks

    def update(self, block: int, chosen: Sequence[int], missed: Sequence[int]) -> Changes:
        next_tokens = self._next_token[self._tokens[block], block].tolist()
        self._tokens[block] += 1
        return self._best.update(chosen, [-(token * len(self._tokens) + block) for token in next_tokens], missed)
