"""The one place where work is wrapped in NVTX ranges, timers and clock stamps."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import nvtx

from ..backends.base import STAMP_CAPACITY, Backend, Copy, Resident, Work
from ..device_names import CPU, device_kind
from ..model import Tensor
from . import timers
from .labels import Label, transfer_label
from .profile import Profile

LEGEND = "workbench legend "  # starts an NVTX mark that says which ops a range's payload stands for
_label_ids = itertools.count()


@dataclass(frozen=True)
class Part:
    """One call from Python, inside one range."""

    name: str
    category: str
    layer: int | None
    payload: int | None
    start: Callable[[], None]
    opens_own_range: bool = False


@dataclass
class Stage:
    """Work for one queue, ready to run any number of times."""

    runner: "Runner"
    labels: tuple[Label, ...]
    ids: list[int]
    parts: list[Part]
    stamped: bool
    announced_in: object = None


class Runner:
    """A queue, and the stamps that its work has left."""

    def __init__(self, backend: Backend, threads: int) -> None:
        self.backend = backend
        self.lock = threading.RLock()  # held by whoever runs work or reads stamps
        self._queue = backend.open_queue(threads)
        self.device_bytes = self._queue.device_bytes
        self._unread: list[tuple[Profile, tuple[Label, ...], int, int]] = []  # position, first stamp
        self._stamps_used = 0

    def stage(self, work: Sequence[tuple[Label, Work]], stamped: bool, stepwise: bool, repeated: bool) -> Stage:
        """Copies get a range each. Ops do too if `stepwise`; otherwise they share one, and one launch."""
        labels, ids = tuple(label for label, _ in work), [next(_label_ids) for _ in work]
        op_layers = [label.layer for label in labels if label.category == "op"] or [None]
        parts: list[Part] = []
        for shared, run in itertools.groupby(
            range(len(work)), lambda index: not stepwise and labels[index].category == "op"
        ):
            for indices in [list(run)] if shared else [[index] for index in run]:
                first, label = indices[0], labels[indices[0]]
                stamp = 2 * first if stamped else None
                name = f"Segment/{device_kind(label.device)}" if shared else label.name
                layer = {"h2d": op_layers[0], "d2h": op_layers[-1]}.get(label.direction, label.layer)
                ranged_batch = None
                if timers.state.capture and not shared:
                    ranged_batch = self._queue.prepare_in_range(work[first][1], stamp, name, ids[first])
                batch = ranged_batch or self._queue.prepare([work[i][1] for i in indices], stamp, repeated)
                parts.append(Part(name, "call", layer, ids[first], batch, ranged_batch is not None))
        if self._queue.asynchronous:
            parts.append(Part("Wait", "wait", op_layers[-1], None, self._queue.synchronize))
        return Stage(self, labels, ids, parts, stamped)

    def run(self, stage: Stage, position: int, by_layer: bool = False) -> None:
        """Run to completion. With `by_layer`, the last layer's range is left for the enclosing span to end."""
        profile = timers.state.profile
        if stage.stamped and self._stamps_used + 2 * len(stage.labels) > STAMP_CAPACITY:
            self.flush()
        if stage.stamped and not self._unread:
            self._queue.align_clock()
        if timers.state.capture not in (None, stage.announced_in):
            _announce(stage)
        self._queue.begin(position, self._stamps_used)
        try:
            for part in stage.parts:
                if by_layer:
                    _enter_layer(part.layer)
                timers.start(part.name, part.category, part.payload, not part.opens_own_range)
                part.start()
                timers.end(part.name)
        except BaseException:
            self._queue.synchronize()  # the caller may now free what the work uses
            raise
        if stage.stamped and profile is not None:
            self._unread.append((profile, stage.labels, position, self._stamps_used))
            self._stamps_used += 2 * len(stage.labels)
            profile.unread.add(self)
            if self.backend.device != CPU:
                in_use = self.backend.runtime_bytes + self.backend.allocated
                profile.vram.append((time.perf_counter_ns(), self.backend.device, in_use))

    def run_once(self, work: Sequence[tuple[Label, Work]], position: int = 0) -> None:
        with self.lock:
            depth = len(timers.state.open)
            try:
                self.run(self.stage(work, timers.state.profile is not None, True, False), position)
            finally:
                timers.end_down_to(depth)

    def copy(self, direction: str, kind: str, address: int, array: np.ndarray, layer: int | None = None) -> None:
        """Copy between a contiguous host array and device memory."""
        ends = (address, array.ctypes.data) if direction == "h2d" else (array.ctypes.data, address)
        label = transfer_label(direction, kind, self.backend.device, array.nbytes, layer)
        self.run_once([(label, Copy(direction, *ends, array.nbytes))])

    def acquire(self, tensors: Iterable[Tensor], keep: bool = False) -> dict[Tensor, Resident]:
        """Make weights resident, and record the upload of those that were not."""
        with nvtx.annotate("Weights"):
            residents, upload = self.backend.weights.acquire(tensors, keep)
        if upload.count and timers.state.profile is not None:
            label = transfer_label("h2d", "weight", self.backend.device, upload.nbytes, copies=upload.count)
            timers.state.profile.runs.append(((label,), 0, np.array([upload.start_ns, upload.end_ns])))
        return residents

    def flush(self) -> None:
        with self.lock:
            if not self._unread:
                return
            stamps = self._queue.read_stamps(self._stamps_used)
            for profile, labels, position, first in self._unread:
                profile.runs.append((labels, position, stamps[first : first + 2 * len(labels)]))
                profile.tick_ns[self.backend.device] = self._queue.tick_ns
                profile.unread.discard(self)
            self._unread.clear()
            self._stamps_used = 0

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._queue.close()


def _enter_layer(layer: int | None) -> None:
    name = None if layer is None else f"layer {layer}"
    current, category = timers.state.open[-1][:2]
    if current != name:
        if category == "layer":
            timers.end(current)
        if name:
            timers.start(name, "layer")


def _announce(stage: Stage) -> None:
    """Put the meaning of the stage's payloads into the capture, which then explains itself."""
    stage.announced_in = timers.state.capture
    rows = [[id_, label.op, label.layer, label.role] for id_, label in zip(stage.ids, stage.labels, strict=True)]
    for first in range(0, len(rows), 64):
        nvtx.mark(LEGEND + json.dumps(rows[first : first + 64]))
