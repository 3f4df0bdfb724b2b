"""A queue, and the clock stamps that its work has left on the device."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import nvtx

from ..backends.base import STAMP_CAPACITY, Backend, Copy, Resident, Work
from ..device_names import CPU
from ..errors import UnsupportedError
from ..model import Tensor
from . import timers
from .labels import Label, transfer_label
from .profile import Profile
from .routine import Routine, Stage

Stages = list[tuple[Label, ...]]
Fill = Callable[[np.ndarray], None] | None  # adds the stamps of a pass that its device did not take


class Runner:
    def __init__(self, backend: Backend, threads: int) -> None:
        self.backend = backend
        self.lock = threading.RLock()  # held by whoever runs work or reads stamps
        self.queue = backend.open_queue(threads)
        self._unread: list[tuple[Profile, Stages, int, Fill]] = []  # with the position
        self._stamps_used = 0

    def begin(self, position: int, stamps: int) -> None:
        """Make room for the stamps of a pass, and tell the queue where they go."""
        if stamps > STAMP_CAPACITY:
            raise UnsupportedError(f"cannot profile a pass of more than {STAMP_CAPACITY // 2} ops")
        if self._stamps_used + stamps > STAMP_CAPACITY:
            self.flush()
        if stamps and not self._unread:
            self.queue.align_clock()
        self.queue.begin(position, self._stamps_used)

    def finish(self, profile: Profile, stages: Stages, position: int, stamps: int, fill: Fill = None) -> None:
        self._unread.append((profile, stages, position, fill))
        self._stamps_used += stamps
        profile.unread.add(self)
        if self.backend.device != CPU:
            in_use = self.backend.runtime_bytes + self.backend.allocated
            profile.vram.append((time.perf_counter_ns(), self.backend.device, in_use))

    def run_once(self, work: Sequence[tuple[Label, Work]], position: int = 0) -> None:
        with self.lock:
            depth = len(timers.state.open)
            try:
                Routine([Stage(self, work, stepwise=True)], repeated=False).run(position)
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
            stamps = self.queue.read_stamps(self._stamps_used)
            for profile, stages, position, fill in self._unread:
                if fill:
                    fill(stamps)
                for labels in stages:
                    own, stamps = stamps[: 2 * len(labels)], stamps[2 * len(labels) :]
                    profile.runs.append((labels, position, own))
                profile.tick_ns[self.backend.device] = self.queue.tick_ns
                profile.unread.discard(self)
            self._unread.clear()
            self._stamps_used = 0

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.queue.close()
