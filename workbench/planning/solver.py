"""Exact dynamic programming over a chain of stages, each of which runs on the CPU or on the GPU.

A state is the device of the last stage, and whether the blocks of -ngl have begun. For each state the pairs of
VRAM and time that no other pair beats are carried along the chain, so one pass answers for a range of budgets.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

HOST, GPU, LAYER, FREE = "host", "gpu", "layer", "free"
_NARROWEST_WINDOW = 2**20

State = tuple[bool, bool]  # the last stage is on the GPU; the blocks of -ngl have begun


class Item(NamedTuple):
    """A stage's price. `site` pins it to the HOST or the GPU, has it follow its LAYER, or leaves it FREE."""

    site: str
    nbytes: int
    cpu_ns: int
    gpu_ns: int
    crossing_ns: int  # paid if the stage before it is on the other device
    may_begin: bool = False  # whether the blocks of -ngl can begin here


@dataclass(frozen=True)
class Choice:
    on_gpu: tuple[bool, ...]
    begins_at: int | None  # the stage with which the blocks of -ngl begin
    nbytes: int
    time_ns: int


def _devices(item: Item, begun: bool | None) -> tuple[bool, ...]:
    """Whether the stage is on the GPU: what is possible, if need be whether or not -ngl has begun."""
    if item.site == FREE or (item.site == LAYER and begun is None):
        return False, True
    return (item.site == GPU or (item.site == LAYER and bool(begun)),)


def _moves(item: Item, state: State, allowed: Sequence[bool]) -> Iterator[State]:
    for begun in (False, True) if item.may_begin and not state[1] else (state[1],):
        yield from ((on_gpu, begun) for on_gpu in _devices(item, begun) if allowed[on_gpu])


class Solver:
    """The fastest choice whose stages, with the largest scratch among them, fit a budget."""

    def __init__(self, items: Sequence[Item], reach: int = 0) -> None:
        """Budgets within `reach` of one that was asked for cost little more."""
        self._items, self._reach = items, reach
        self._frontiers: dict[tuple[bool, ...], tuple[int, int, Frontier]] = {}

    def best(
        self, budget: int, scratch: Sequence[tuple[int, int]], floor: int = 0, to_beat: float = math.inf
    ) -> Choice | None:
        """`scratch` is the VRAM that each stage needs for a moment, if on the CPU and if on the GPU.

        At least `floor` bytes must go to the GPU. Each size of the largest scratch is a problem of its own, but
        most are settled by a bound, or by the answer to the problem in which every stage may have what it needs.
        """
        best, pairs = None, list(zip(self._items, scratch, strict=True))
        anything = (True,) * 2 * len(pairs)
        least = max(min(need[on_gpu] for on_gpu in _devices(item, None)) for item, need in pairs)
        for level in sorted(
            {size for need in scratch for size in need if least <= size <= budget - floor}, reverse=True
        ):
            allowed, room = tuple(size <= level for need in scratch for size in need), budget - level
            if self._bound(allowed, room) >= to_beat:
                continue
            choice = self._frontier(anything, room).best(room)
            if choice and choice.time_ns < to_beat:
                if any(need[on_gpu] > level for need, on_gpu in zip(scratch, choice.on_gpu, strict=True)):
                    choice = self._frontier(allowed, room).best(room)
                if choice and choice.nbytes < floor:
                    choice = Frontier(self._items, allowed, room, room, window=room - floor).best(room)
                if choice and choice.time_ns < to_beat:
                    best, to_beat = choice, choice.time_ns
        return best

    def _bound(self, allowed: Sequence[bool], room: int) -> float:
        """No choice is faster: crossings are free here, -ngl has no order, and a stage can be split."""
        time, gains = 0.0, []
        for index, item in enumerate(self._items):
            devices = [on_gpu for on_gpu in _devices(item, None) if allowed[2 * index + on_gpu]]
            time += item.gpu_ns if all(devices) else item.cpu_ns
            room -= item.nbytes * all(devices)
            if len(devices) == 2 and item.cpu_ns > item.gpu_ns:
                gains.append((item.nbytes / (item.cpu_ns - item.gpu_ns), item.nbytes, item.cpu_ns - item.gpu_ns))
        if room < 0:
            return math.inf
        for _, nbytes, gain in sorted(gains):
            time -= gain * min(room / nbytes, 1) if nbytes else gain
            room = max(room - nbytes, 0)
        return time

    def _frontier(self, allowed: tuple[bool, ...], room: int) -> "Frontier":
        least, most, frontier = self._frontiers.get(allowed, (0, 0, None))
        if frontier is None or not least <= room <= most:
            least, most = (room - self._reach, room + self._reach) if frontier is None else (0, 2**62)
            frontier = Frontier(self._items, allowed, least, most)
            self._frontiers[allowed] = least, most, frontier
        return frontier


class Frontier:
    """The fastest choices for every budget from `least` to `most` bytes of VRAM.

    `allowed` says twice for each stage whether it may be on the CPU, and on the GPU.
    With a `window`, a choice must also come within that many bytes of its budget, as it must when RAM is short.
    The answer is exact for windows of a MiB or more.
    """

    def __init__(
        self, items: Sequence[Item], allowed: Sequence[bool], least: int, most: int, window: int | None = None
    ) -> None:
        self._window = window
        self._steps: list[tuple[list[State], np.ndarray, np.ndarray]] = []  # states, where each ends, parents
        states: list[State] = [(False, False)]
        ends, nbytes, times = np.array([1]), np.zeros(1, np.int64), np.zeros(1, np.int64)
        to_come = sum(item.nbytes for item in items if item.site != HOST)
        for index, item in enumerate(items):
            to_come -= item.nbytes * (item.site != HOST)
            arriving: dict[State, list[tuple[np.ndarray, np.ndarray]]] = {}
            for state, start, end in zip(states, [0, *ends], ends, strict=False):
                for after in _moves(item, state, allowed[2 * index : 2 * index + 2]):
                    cost = (item.gpu_ns if after[0] else item.cpu_ns) + item.crossing_ns * (after[0] != state[0])
                    arriving.setdefault(after, []).append((np.arange(start, end), times[start:end] + cost))
            if not arriving:
                nbytes = times = nbytes[:0]
                break
            kept = []
            for after, groups in arriving.items():
                parents, new_times = (np.concatenate(column) for column in zip(*groups, strict=True))
                new_bytes = nbytes[parents] + item.nbytes * after[0]
                best = self._unbeaten(new_bytes, new_times, least - to_come, most)
                kept.append((parents[best], new_bytes[best], new_times[best]))
            states, ends = list(arriving), np.cumsum([len(group[0]) for group in kept])
            parents, nbytes, times = (np.concatenate(column) for column in zip(*kept, strict=True))
            self._steps.append((states, ends, parents.astype(np.int32)))
        self._nbytes, self._times = nbytes, times

    def _unbeaten(self, nbytes: np.ndarray, times: np.ndarray, roomy: int, most: int) -> np.ndarray:
        """Up to `roomy` bytes, all that is to come still fits in the least budget."""
        order = np.argsort(nbytes, kind="stable")  # merges the sorted runs
        order = order[: np.searchsorted(nbytes[order], most, "right")]
        if self._window is None:
            order = order[_record_lows(times[order])]
            order = order[np.diff(nbytes[order], append=-1) != 0]
            return order[max(np.searchsorted(nbytes[order], roomy, "right") - 1, 0) :]
        # Within a window's width, a pair goes only if faster ones lie on both sides: one of them serves for it.
        order = order[nbytes[order] >= roomy - self._window]
        order = order[np.lexsort((times[order], nbytes[order]))]
        order = order[np.diff(nbytes[order], prepend=-1) != 0]
        ranks = np.unique(times[order], return_inverse=True)[1]
        offsets = nbytes[order] // max(self._window, _NARROWEST_WINDOW) * len(order)
        return order[_record_lows(ranks - offsets) | _record_lows((ranks + offsets)[::-1])[::-1]]

    def best(self, budget: int) -> Choice | None:
        floor = 0 if self._window is None else budget - self._window
        fitting = np.flatnonzero((self._nbytes <= budget) & (self._nbytes >= floor))
        if not len(fitting):
            return None
        index = last = fitting[np.lexsort((self._nbytes[fitting], self._times[fitting]))[0]]
        path = []
        for states, ends, parents in reversed(self._steps):
            path.append(states[np.searchsorted(ends, index, "right")])
            index = parents[index]
        on_gpu, begun = zip(*reversed(path), strict=True)
        return Choice(on_gpu, begun.index(True) if begun[-1] else None, int(self._nbytes[last]), int(self._times[last]))


def _record_lows(values: np.ndarray) -> np.ndarray:
    """Which values are lower than all before them."""
    lows = np.ones(len(values), bool)
    lows[1:] = values[1:] < np.minimum.accumulate(values)[:-1]
    return lows
