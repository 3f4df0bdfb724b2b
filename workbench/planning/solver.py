"""Exact dynamic programming over a chain of stages, each of which runs on the CPU or on the GPU.

A state is the device of the last stage, and whether the blocks of -ngl have begun. For each state the pairs of
VRAM and time that no other pair beats are passed along the chain, so one pass answers for a range of budgets.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
_NARROWEST_WINDOW = 2**20


class Site(Enum):
    """What decides a stage's device."""

    HOST = "always the CPU"
    GPU = "always the GPU"
    LAYER = "its block's, by -ngl"
    FREE = "the solver, by a rule"
    CACHE = "its block's, or with -nkvo the CPU; settled before solving"


class StagePrice(NamedTuple):
    site: Site
    nbytes: int
    cpu_ns: int
    gpu_ns: int
    crossing_ns: int  # paid if the stage before it is on the other device
    may_begin: bool = False  # whether the blocks of -ngl can begin here


class PerDevice(NamedTuple, Generic[T]):
    """Something about a stage, for each device that it could be on."""

    cpu: T
    gpu: T

    def on(self, on_gpu: bool) -> T:
        return self.gpu if on_gpu else self.cpu


class State(NamedTuple):
    on_gpu: bool  # the last stage
    begun: bool  # the blocks of -ngl


Allowed = tuple[PerDevice[bool], ...]  # for each stage, the devices that it may take


@dataclass(frozen=True)
class Choice:
    on_gpu: tuple[bool, ...]
    begins_at: int | None  # the stage with which the blocks of -ngl begin
    nbytes: int
    time_ns: int


def _possible_devices(stage: StagePrice, begun: bool | None = None) -> tuple[bool, ...]:
    """Return the values of `on_gpu` that a stage's site admits. With `begun` None, wherever -ngl begins."""
    if stage.site == Site.FREE:
        return False, True
    if stage.site == Site.LAYER:
        return (False, True) if begun is None else (begun,)
    return (stage.site == Site.GPU,)


def _next_states(stage: StagePrice, state: State, allowed: PerDevice[bool]) -> Iterator[State]:
    may_begin_now = stage.may_begin and not state.begun
    for begun in (False, True) if may_begin_now else (state.begun,):
        for on_gpu in _possible_devices(stage, begun):
            if allowed.on(on_gpu):
                yield State(on_gpu, begun)


class Solver:
    """Finds the fastest choice whose stages, with the largest scratch among them, fit a budget."""

    def __init__(self, stages: Sequence[StagePrice], reach: int = 0) -> None:
        """Budgets within `reach` of one that was asked for cost little more."""
        self._stages, self._reach = stages, reach
        self._frontiers: dict[Allowed, Frontier] = {}

    def best(
        self, budget: int, scratch: Sequence[PerDevice[int]], floor: int = 0, to_beat: float = math.inf
    ) -> Choice | None:
        """Return the fastest choice that puts at least `floor` bytes on the GPU, if it is faster than `to_beat`.

        `scratch` is the VRAM that each stage needs for a moment. Only the largest counts, so each size that could
        be the largest is tried as a limit, and the rest of the budget goes to the stages.
        """
        unavoidable = max(
            min(need.on(on_gpu) for on_gpu in _possible_devices(stage))
            for stage, need in zip(self._stages, scratch, strict=True)
        )
        limits = {size for need in scratch for size in need if unavoidable <= size <= budget - floor}
        best = None
        for limit in sorted(limits, reverse=True):
            allowed = tuple(PerDevice(need.cpu <= limit, need.gpu <= limit) for need in scratch)
            if choice := self._best_within(allowed, budget - limit, floor, to_beat):
                best, to_beat = choice, choice.time_ns
        return best

    def _best_within(self, allowed: Allowed, room: int, floor: int, to_beat: float) -> Choice | None:
        """Solve with fewer constraints first: that answer is shared by all limits, and usually meets the rest."""
        if self._lower_bound(allowed, room) >= to_beat:
            return None
        unrestricted = (PerDevice(True, True),) * len(allowed)
        choice = self._frontier(unrestricted, room).best(room)
        if choice is None or choice.time_ns >= to_beat:
            return None
        if not all(devices.on(on_gpu) for devices, on_gpu in zip(allowed, choice.on_gpu, strict=True)):
            choice = self._frontier(allowed, room).best(room)
        if choice and choice.nbytes < floor:
            choice = Frontier(self._stages, allowed, room, room, window=room - floor).best(room)
        return choice if choice and choice.time_ns < to_beat else None

    def _lower_bound(self, allowed: Allowed, room: int) -> float:
        """Return a time that no choice beats: crossings are free here, -ngl has no order, and a stage can be split."""
        time_ns, movable = 0.0, []
        for stage, permitted in zip(self._stages, allowed, strict=True):
            devices = [on_gpu for on_gpu in _possible_devices(stage) if permitted.on(on_gpu)]
            if False not in devices:
                time_ns += stage.gpu_ns
                room -= stage.nbytes
                continue
            time_ns += stage.cpu_ns
            if True in devices and stage.cpu_ns > stage.gpu_ns:
                movable.append(stage)
        if room < 0:
            return math.inf
        for stage in sorted(movable, key=lambda stage: stage.nbytes / (stage.cpu_ns - stage.gpu_ns)):
            share_moved = min(room / stage.nbytes, 1) if stage.nbytes else 1
            time_ns -= share_moved * (stage.cpu_ns - stage.gpu_ns)
            room = max(room - stage.nbytes, 0)
        return time_ns

    def _frontier(self, allowed: Allowed, room: int) -> "Frontier":
        """Return a frontier that covers `room`: at first the budgets near it, and once that fails, all."""
        frontier = self._frontiers.get(allowed)
        if frontier is None:
            frontier = Frontier(self._stages, allowed, room - self._reach, room + self._reach)
        elif not frontier.least <= room <= frontier.most:
            frontier = Frontier(self._stages, allowed, 0, 2**62)
        self._frontiers[allowed] = frontier
        return frontier


class _Paths(NamedTuple):
    """Ways to place the stages so far, as arrays. `parents` are their indices among those of the stage before."""

    nbytes: np.ndarray
    times: np.ndarray
    parents: np.ndarray

    def take(self, indices: np.ndarray) -> "_Paths":
        return _Paths(self.nbytes[indices], self.times[indices], self.parents[indices])

    @classmethod
    def joined(cls, parts: Sequence["_Paths"]) -> "_Paths":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Frontier:
    """The fastest choices for every budget from `least` to `most` bytes of VRAM.

    With a `window`, a choice must also come within that many bytes of its budget, as it must when RAM is short.
    The answer is exact for windows of a MiB or more.
    """

    def __init__(
        self, stages: Sequence[StagePrice], allowed: Allowed, least: int, most: int, window: int | None = None
    ) -> None:
        self.least, self.most, self._window = least, most, window
        # For each stage, which of its paths end in each state, and each path's parent.
        self._history: list[tuple[dict[State, range], np.ndarray]] = []
        start = np.zeros(1, np.int64)
        paths, spans = _Paths(start, start, start), {State(False, False): range(1)}
        bytes_to_come = sum(stage.nbytes for stage in stages if stage.site != Site.HOST)
        for stage, devices in zip(stages, allowed, strict=True):
            if stage.site != Site.HOST:
                bytes_to_come -= stage.nbytes
            arriving = _extended(paths, spans, stage, devices)
            if not arriving:
                paths = paths.take(start[:0])
                break
            kept, spans, count = [], {}, 0
            for state, parts in arriving.items():
                candidates = _Paths.joined(parts)
                kept.append(candidates.take(self._unbeaten(candidates, least - bytes_to_come)))
                spans[state] = range(count, count + len(kept[-1].times))
                count = spans[state].stop
            paths = _Paths.joined(kept)
            self._history.append((spans, paths.parents.astype(np.int32)))
        self._paths = paths

    def _unbeaten(self, paths: _Paths, roomy: int) -> np.ndarray:
        """Return the indices of the paths worth keeping. Up to `roomy` bytes, all that is to come will still fit."""
        nbytes, times = paths.nbytes, paths.times
        order = nbytes.argsort(kind="stable")  # merges the sorted runs
        order = order[: np.count_nonzero(nbytes <= self.most)]
        if self._window is None:
            order = order[_record_lows(times[order])]
            sizes = nbytes[order]
            is_kept = np.ones(len(order), bool)
            is_kept[:-1] = sizes[:-1] != sizes[1:]  # the fastest of each size
            fastest_of_the_roomy = max(sizes.searchsorted(roomy, "right") - 1, 0)
            is_kept[:fastest_of_the_roomy] = False
            return order[is_kept]
        # Within a window's width, a path goes only if faster ones lie on both sides: one of them serves for it.
        order = order[nbytes[order] >= roomy - self._window]
        order = order[np.lexsort((times[order], nbytes[order]))]
        order = order[np.diff(nbytes[order], prepend=-1) != 0]
        ranks = np.unique(times[order], return_inverse=True)[1]
        # An offset larger than any rank makes each window start its records afresh.
        offsets = nbytes[order] // max(self._window, _NARROWEST_WINDOW) * len(order)
        fastest_from_left = _record_lows(ranks - offsets)
        fastest_from_right = _record_lows((ranks + offsets)[::-1])[::-1]
        return order[fastest_from_left | fastest_from_right]

    def best(self, budget: int) -> Choice | None:
        nbytes, times = self._paths.nbytes, self._paths.times
        floor = 0 if self._window is None else budget - self._window
        fitting = np.flatnonzero((nbytes <= budget) & (nbytes >= floor))
        if not len(fitting):
            return None
        winner = int(fitting[np.lexsort((nbytes[fitting], times[fitting]))[0]])
        states, index = [], winner
        for spans, parents in reversed(self._history):
            states.append(next(state for state, span in spans.items() if index in span))
            index = int(parents[index])
        states.reverse()
        return Choice(
            on_gpu=tuple(state.on_gpu for state in states),
            begins_at=next((number for number, state in enumerate(states) if state.begun), None),
            nbytes=int(nbytes[winner]),
            time_ns=int(times[winner]),
        )


def _extended(
    paths: _Paths, spans: dict[State, range], stage: StagePrice, allowed: PerDevice[bool]
) -> dict[State, list[_Paths]]:
    """Return every way to go on from `paths` through one more stage, by the state that it ends in."""
    arriving: dict[State, list[_Paths]] = {}
    for state, span in spans.items():
        nbytes, times = paths.nbytes[span.start : span.stop], paths.times[span.start : span.stop]
        for after in _next_states(stage, state, allowed):
            added_ns = stage.gpu_ns if after.on_gpu else stage.cpu_ns
            if after.on_gpu != state.on_gpu:
                added_ns += stage.crossing_ns
            added_bytes = stage.nbytes if after.on_gpu else 0
            longer = _Paths(nbytes + added_bytes, times + added_ns, np.arange(span.start, span.stop))
            arriving.setdefault(after, []).append(longer)
    return arriving


def _record_lows(values: np.ndarray) -> np.ndarray:
    """Which values are lower than all before them."""
    lows = np.ones(len(values), bool)
    lows[1:] = values[1:] < np.minimum.accumulate(values)[:-1]
    return lows
