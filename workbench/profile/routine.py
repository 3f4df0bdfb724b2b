"""The one place where work is wrapped in NVTX ranges, timers and clock stamps."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING

import numpy as np
import nvtx

from ..backends import get_backend
from ..backends.base import Copy, Work
from ..backends.native import Chain, NativeCall
from ..backends.native_ranges import nvtx_library, range_attributes
from ..device_names import CPU, device_kind
from . import timers
from .copy_times import CopyTimes
from .labels import Label

if TYPE_CHECKING:
    from .runner import Runner

LEGEND = "workbench legend "  # starts an NVTX mark that says which ops a range's payload stands for
_label_ids = itertools.count()


@dataclass(frozen=True)
class Stage:
    """Work for one queue. Copies get a range each; ops do if `stepwise`, or else share one, and one launch."""

    runner: Runner
    work: Sequence[tuple[Label, Work]]
    stepwise: bool


@dataclass(frozen=True)
class _Part:
    name: str
    category: str
    layer: int | None
    payload: int | None
    start: Callable[[], None]
    opens_own_range: bool = False


class Routine:
    """Stages in a row, each run to completion. It leaves stamps if a profile was recording when it was made."""

    def __init__(self, stages: Sequence[Stage], repeated: bool, by_layer: bool = False) -> None:
        self._stamped, self._by_layer = timers.state.profile is not None, by_layer
        self._labels: dict[Runner, list[tuple[Label, ...]]] = {}  # of each of its stages
        self._stamps: dict[Runner, int] = {}
        self._legend: list[list[object]] = []
        self._announced_in: object = None
        self._copy_times: dict[Runner, CopyTimes] = {}
        self._parts: list[_Part] = []
        for stage in stages:
            self._add(stage, repeated)
        self._spans = tuple((part.name, part.category) for part in self._parts)
        self._chain = self._make_chain() if repeated and not by_layer else None

    def _add(self, stage: Stage, repeated: bool) -> None:
        queue, labels = stage.runner.queue, tuple(label for label, _ in stage.work)
        first_stamp, ids = self._stamps.get(stage.runner, 0), [next(_label_ids) for _ in labels]
        self._stamps[stage.runner] = first_stamp + 2 * len(labels)
        self._labels.setdefault(stage.runner, []).append(labels)
        self._legend += [[id_, label.op, label.layer, label.role] for id_, label in zip(ids, labels, strict=True)]
        op_layers = [label.layer for label in labels if label.category == "op"] or [None]
        parts = self._parts
        is_plain = all(label.category == "op" or isinstance(work, Copy) for label, work in stage.work)
        spares_stamps = repeated and queue.asynchronous and is_plain and len(labels) > 1
        runs = itertools.groupby(range(len(labels)), lambda i: not stage.stepwise and labels[i].category == "op")
        for shared, run in runs:
            for indices in [list(run)] if shared else [[index] for index in run]:
                first, label, work = indices[0], labels[indices[0]], [stage.work[i][1] for i in indices]
                stamp = first_stamp + 2 * first if self._stamped else None
                name = f"Segment/{device_kind(label.device)}" if shared else label.name
                # A copy stands in the layer of the ops beside it, not of the op that needs it.
                nearest = next((other for other in labels[first:] if other.category == "op"), None)
                layer = nearest.layer if nearest else op_layers[-1]
                if spares_stamps and stamp is not None and isinstance(work[0], Copy):
                    parts.append(_Part(name, "call", layer, ids[first], queue.prepare(work, None, repeated)))
                    self._time_copy(stage, first, stamp)
                    continue
                traced = timers.state.capture is not None and not shared
                ranged = queue.prepare_in_range(work[0], stamp, name, ids[first]) if traced else None
                batch = ranged or queue.prepare(work, stamp, repeated)
                parts.append(_Part(name, "call", layer, ids[first], batch, bool(ranged)))
        if queue.asynchronous:
            parts.append(_Part("Wait", "wait", op_layers[-1], None, queue.synchronize))

    def _time_copy(self, stage: Stage, index: int, stamp: int) -> None:
        """Of the copy that was just added. Only two copies in a row need a stamping kernel, between them."""
        times = self._copy_times.setdefault(stage.runner, CopyTimes())
        if index:
            times.following.append(stamp)
        else:
            times.first[stamp] = len(self._parts) - 1
        if index + 1 == len(stage.work):
            times.last[stamp + 1] = len(self._parts)
        elif isinstance(stage.work[index + 1][1], Copy):
            self._parts.append(_Part("Stamp", "call", None, None, stage.runner.queue.prepare_stamp(stamp + 1), True))
        else:
            times.leading.append(stamp + 1)

    def _make_chain(self) -> Chain | None:
        library = nvtx_library()
        calls = [part.start for part in self._parts if isinstance(part.start, NativeCall)]
        if library is None or len(calls) < len(self._parts):
            return None
        ranges = [None if p.opens_own_range else range_attributes(library, p.name, p.payload) for p in self._parts]
        return Chain(get_backend(CPU).library, library, list(zip(calls, ranges, strict=True)))  # type: ignore[attr-defined]

    def run(self, position: int) -> None:
        """With `by_layer`, the last layer's range is left for the enclosing span to end."""
        profile = timers.state.profile if self._stamped else None
        if timers.state.capture not in (None, self._announced_in):
            self._announce()
        held = []
        try:
            for runner, stamps in self._stamps.items():
                runner.lock.acquire()
                held.append(runner)
                runner.begin(position, stamps if profile else 0)
            if self._chain:
                self._chain()
            else:
                marks = self._run_parts()
            if profile:
                if self._chain:
                    calls = self._chain.times()
                    profile.chains.append((self._spans, calls))
                elif self._copy_times:
                    calls = np.column_stack([marks[:-1], marks[1:]])
                for runner, labels in self._labels.items():
                    fill = partial(self._copy_times[runner].fill, calls) if runner in self._copy_times else None
                    runner.finish(profile, labels, position, self._stamps[runner], fill)
        except BaseException:
            for runner in held:
                runner.queue.drain()  # the caller may now free what the work uses
            raise
        finally:
            for runner in held:
                runner.lock.release()

    def _run_parts(self) -> list[int]:
        """Returns the clock before each part, and after the last."""
        marks = [perf_counter_ns()]
        for part in self._parts:
            if self._by_layer:
                _enter_layer(part.layer)
            timers.start(part.name, part.category, part.payload, not part.opens_own_range)
            part.start()
            marks.append(perf_counter_ns())
            timers.end(part.name)
        return marks

    def _announce(self) -> None:
        """Put the meaning of the payloads into the capture, which then explains itself."""
        self._announced_in = timers.state.capture
        for first in range(0, len(self._legend), 64):
            nvtx.mark(LEGEND + json.dumps(self._legend[first : first + 64]))


def _enter_layer(layer: int | None) -> None:
    name = None if layer is None else f"layer {layer}"
    current, category = timers.state.open[-1][:2]
    if current != name:
        if category == "layer":
            timers.end(current)
        if name:
            timers.start(name, "layer")
