"""A queue, and the clock stamps that its work has left on the device."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.base import STAMP_CAPACITY, Backend, Copy, Resident
from ..common.device_names import CPU
from ..errors import UnsupportedError
from ..model import Tensor
from ..profile import timers
from ..profile.labels import Label, transfer_label
from ..profile.profile import Profile, Run
from ..profile.ranges import nvtx
from .routine import LabelledWork, QueuedWork, Routine

FillStamps = Callable[[np.ndarray], None]  # adds the stamps of a pass that its device did not take


class _UnreadPass(NamedTuple):
    """A pass whose stamps are still on the device."""

    profile: Profile
    labels: list[tuple[Label, ...]]
    position: int
    fill: FillStamps | None
    counts: np.ndarray | None


class Runner:
    def __init__(self, backend: Backend, threads: int) -> None:
        self.backend = backend
        self.lock = threading.RLock()  # held by whoever runs work or reads stamps
        self.queue = backend.open_queue(threads)
        self._unread: list[_UnreadPass] = []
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

    def finish(
        self,
        profile: Profile,
        labels: list[tuple[Label, ...]],
        position: int,
        stamps: int,
        fill: FillStamps | None,
        counts: np.ndarray | None = None,
    ) -> None:
        """Note that a pass has left stamps for `profile`. They are read later, so that timing costs little."""
        self._unread.append(_UnreadPass(profile, labels, position, fill, counts))
        self._stamps_used += stamps
        profile.unread.add(self)
        if self.backend.device != CPU:
            in_use = self.backend.runtime_bytes + self.backend.allocated
            profile.vram.append((time.perf_counter_ns(), self.backend.device, in_use))

    def run_once(self, work: Sequence[LabelledWork], position: int = 0) -> None:
        with self.lock:
            depth = len(timers.state.open)
            try:
                Routine([QueuedWork(self, work, stepwise=True)], repeated=False).run(position)
            finally:
                timers.end_down_to(depth)

    def copy(self, direction: str, kind: str, address: int, array: np.ndarray, layer: int | None = None) -> None:
        """Copy between a contiguous host array and device memory."""
        label = transfer_label(direction, kind, self.backend.device, array.nbytes, layer)
        self.run_once([(label, Copy.between(direction, array.ctypes.data, address, array.nbytes))])

    def acquire(self, tensors: Iterable[Tensor], keep: bool = False) -> dict[Tensor, Resident]:
        """Make weights resident, and record the upload of those that were not."""
        with nvtx.annotate("Weights"):
            residents, upload = self.backend.weights.acquire(tensors, keep)
        if upload.count and timers.state.profile is not None:
            label = transfer_label("h2d", "weight", self.backend.device, upload.nbytes, copies=upload.count)
            timers.state.profile.runs.append(Run((label,), 0, np.array([upload.start_ns, upload.end_ns])))
        return residents

    def flush(self) -> None:
        """Read the stamps from the device, and hand them to their profiles."""
        with self.lock:
            if not self._unread:
                return
            stamps = self.queue.read_stamps(self._stamps_used)
            for profile, label_groups, position, fill, counts in self._unread:
                if fill:
                    fill(stamps)
                for labels in label_groups:
                    own, stamps = stamps[: 2 * len(labels)], stamps[2 * len(labels) :]
                    profile.runs.append(Run(labels, position, own, counts))
                profile.tick_ns[self.backend.device] = self.queue.tick_ns
                profile.unread.discard(self)
            self._unread.clear()
            self._stamps_used = 0

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.queue.close()
