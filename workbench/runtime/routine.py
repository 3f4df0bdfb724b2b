"""The one place where work is wrapped in NVTX ranges, timers and clock stamps."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING

import numpy as np

from ..backends import get_backend
from ..backends.base import Call, Copy, Work
from ..backends.native import Chain, NativeCall
from ..backends.native_ranges import nvtx_library, range_attributes
from ..common.device_names import CPU
from ..profile import Profile, timers
from ..profile.labels import Label, segment_name
from ..profile.ranges import nvtx

if TYPE_CHECKING:
    from .runner import Runner

LEGEND = "workbench legend "  # starts an NVTX mark that says which ops a range's payload stands for
_LEGEND_ROWS_PER_MARK = 64
_label_ids = itertools.count()

LabelledWork = tuple[Label, Work]


@dataclass(frozen=True)
class HostCall:
    """One call that the host makes during a pass, with the NVTX range and timer around it."""

    name: str
    start: Callable[[], None]
    category: str = "call"
    layer: int | None = None
    payload: int | None = None
    needs_range: bool = True  # False where the call opens its own, or is to have none


@dataclass(frozen=True)
class QueuedWork:
    """Work for one queue. Copies get a range each; ops do if `stepwise`, or else share one, and one launch."""

    runner: "Runner"
    work: Sequence[LabelledWork]
    stepwise: bool
    names_gpu: bool = False  # in the shared range, where there are several to tell apart
    before: Sequence[HostCall] = ()
    after: Sequence[HostCall] = ()
    is_awaited: bool = True  # if not, a GPU goes on beside what follows, until later work of its queue, or none, is


@dataclass
class _UnstampedCopies:
    """The copies of a replayed token, where stamping kernels would cost more than the copy.

    Each is given the time between its neighbours. At either end of a segment the neighbour is a call of the host.
    """

    start_at_previous_end: list[int] = field(default_factory=list)  # stamps
    end_at_next_start: list[int] = field(default_factory=list)
    start_at_call: dict[int, int] = field(default_factory=dict)  # by stamp, the host's call that issues the copy
    end_at_call: dict[int, int] = field(default_factory=dict)  # by stamp, the host's call that waits for it

    def fill(self, call_times: np.ndarray, stamps: np.ndarray) -> None:
        """Write their stamps. The two clocks can be a little apart, so no copy may end before it starts."""
        for start in self.start_at_previous_end:
            stamps[start] = stamps[start - 1]
        for end in self.end_at_next_start:
            stamps[end] = stamps[end + 1]
        for start, call in self.start_at_call.items():
            stamps[start] = min(call_times[call, 0], stamps[start + 1])
        for end, call in self.end_at_call.items():
            stamps[end] = max(call_times[call, 1], stamps[end - 1])


class Routine:
    """Work for several queues, in turn.

    It leaves stamps if a profile was recording when it was made. A `repeated` routine is worth recording into
    graphs and running from C. With `by_layer`, each block's calls stand in a range of their own.
    `counts` returns what the labels' counters stand for in the pass that has just ended. `cancel` frees a GPU that
    waits for the host, when a pass is broken off.
    """

    def __init__(
        self,
        queued: Sequence[QueuedWork],
        repeated: bool,
        by_layer: bool = False,
        counts: Callable[[], np.ndarray] | None = None,
        cancel: Callable[[], None] | None = None,
    ) -> None:
        self._counts, self._cancel = counts, cancel
        self._stamped = timers.state.profile is not None
        self._repeated, self._by_layer = repeated, by_layer
        self._calls: list[HostCall] = []
        self._labels: dict[Runner, list[tuple[Label, ...]]] = defaultdict(list)  # for each of its QueuedWork
        self._stamp_counts: dict[Runner, int] = defaultdict(int)
        self._unstamped: dict[Runner, _UnstampedCopies] = {}
        self._legend: list[list[object]] = []
        self._announced_in: object = None
        gpu_runners = {each.runner for each in queued if each.runner.queue.asynchronous}
        current: Runner | None = None
        for each in queued:
            if len(gpu_runners) > 1 and each.runner in gpu_runners and each.runner is not current:
                current = each.runner  # CUDA launches only on the thread's current GPU
                layer = _layer_at([label for label, _ in each.work], 0)
                self._calls.append(HostCall("Switch GPU", current.queue.activate, layer=layer, needs_range=False))
            self._calls += each.before
            if each.work:
                self._add(each)
            if each.runner.queue.asynchronous and each.is_awaited:
                layer = _layer_at([label for label, _ in each.work], len(each.work))
                self._calls.append(HostCall("Wait", each.runner.queue.synchronize, "wait", layer))
            self._calls += each.after
        self._spans = tuple((call.name, call.category) for call in self._calls)
        self._chain = self._make_chain() if repeated and not by_layer else None

    def _add(self, queued: QueuedWork) -> None:
        runner, queue = queued.runner, queued.runner.queue
        labels = tuple(label for label, _ in queued.work)
        payloads = [next(_label_ids) for _ in labels]
        first_stamp = self._stamp_counts[runner]
        self._stamp_counts[runner] += 2 * len(labels)
        self._labels[runner].append(labels)
        for payload, label in zip(payloads, labels, strict=True):
            self._legend.append([payload, label.op, label.layer, label.role])

        streams_weights = any(label.category != "op" and not isinstance(work, Copy) for label, work in queued.work)
        copies_go_unstamped = self._repeated and queue.asynchronous and not streams_weights and len(labels) > 1
        for indices in _launch_groups(queued.work, queued.stepwise):
            first = indices[0]
            work = [queued.work[index][1] for index in indices]
            stamp = first_stamp + 2 * first if self._stamped else None
            is_segment = not queued.stepwise and _is_kernel(queued.work[first])
            name = segment_name(labels[first].device, queued.names_gpu) if is_segment else labels[first].name
            host_call = partial(HostCall, name, layer=_layer_at(labels, first), payload=payloads[first])
            if copies_go_unstamped and stamp is not None and isinstance(work[0], Copy):
                self._calls.append(host_call(queue.prepare(work, None, self._repeated)))
                self._time_by_neighbours(queued, first, stamp)
                continue
            in_own_range = None
            if timers.state.capture is not None and not is_segment:
                in_own_range = queue.prepare_in_range(work[0], stamp, name, payloads[first])
            if in_own_range:
                self._calls.append(host_call(in_own_range, needs_range=False))
            else:
                self._calls.append(host_call(queue.prepare(work, stamp, self._repeated)))

    def _time_by_neighbours(self, queued: QueuedWork, index: int, start_stamp: int) -> None:
        """Note where the copy that was just added gets its times. Only two in a row need a stamp between them."""
        copies = self._unstamped.setdefault(queued.runner, _UnstampedCopies())
        this_call, end_stamp = len(self._calls) - 1, start_stamp + 1
        if index == 0:
            copies.start_at_call[start_stamp] = this_call
        else:
            copies.start_at_previous_end.append(start_stamp)
        if index + 1 == len(queued.work):
            copies.end_at_call[end_stamp] = this_call + 1  # the Wait
        elif isinstance(queued.work[index + 1][1], Copy):
            self._calls.append(HostCall("Stamp", queued.runner.queue.prepare_stamp(end_stamp), needs_range=False))
        else:
            copies.end_at_next_start.append(end_stamp)

    def _make_chain(self) -> Chain | None:
        """Return the calls as one native call, unless one of them needs Python."""
        library = nvtx_library()
        if library is None:
            return None
        links = []
        for call in self._calls:
            if not isinstance(call.start, NativeCall):
                return None
            links.append((call.start, range_attributes(library, call.name, call.payload) if call.needs_range else None))
        return Chain(get_backend(CPU).library, library, links)  # type: ignore[attr-defined]

    def run(self, position: int) -> None:
        """Run one pass. With `by_layer`, the last layer's range is left for the enclosing span to end."""
        profile = timers.state.profile if self._stamped else None
        if timers.state.capture not in (None, self._announced_in):
            self._announce()
        locked = []
        try:
            for runner, stamps in self._stamp_counts.items():
                runner.lock.acquire()
                locked.append(runner)
                runner.begin(position, stamps if profile else 0)
            if self._chain:
                self._chain()
                if profile:
                    call_times = self._chain.times()
                    profile.chains.append((self._spans, call_times))
                    self._leave_stamps(profile, position, call_times)
            else:
                call_times = self._call_from_python()
                if profile:
                    self._leave_stamps(profile, position, call_times)
        except BaseException:
            if self._cancel:
                self._cancel()
            for runner in locked:
                runner.queue.drain()  # the caller may now free what the work uses
            raise
        finally:
            for runner in locked:
                runner.lock.release()

    def _call_from_python(self) -> np.ndarray:
        """Make the calls, and return the start and end of each."""
        marks = [perf_counter_ns()]
        for call in self._calls:
            if self._by_layer:
                _enter_layer(call.layer)
            timers.start(call.name, call.category, call.payload, call.needs_range)
            call.start()
            marks.append(perf_counter_ns())
            timers.end(call.name)
        return np.array([marks[:-1], marks[1:]]).T

    def _leave_stamps(self, profile: Profile, position: int, call_times: np.ndarray) -> None:
        counts = self._counts() if self._counts else None
        for runner, labels in self._labels.items():
            copies = self._unstamped.get(runner)
            fill = partial(copies.fill, call_times) if copies else None
            runner.finish(profile, labels, position, self._stamp_counts[runner], fill, counts)

    def _announce(self) -> None:
        """Put the meaning of the payloads into the capture, which then explains itself."""
        self._announced_in = timers.state.capture
        for first in range(0, len(self._legend), _LEGEND_ROWS_PER_MARK):
            nvtx.mark(LEGEND + json.dumps(self._legend[first : first + _LEGEND_ROWS_PER_MARK]))


def _is_kernel(work: LabelledWork) -> bool:
    """Return whether it is an op, or a transfer that a kernel makes among the ops."""
    label, item = work
    return label.category == "op" or isinstance(item, Call)


def _launch_groups(work: Sequence[LabelledWork], stepwise: bool) -> Iterator[list[int]]:
    """Yield the indices of the work that is started together: each copy alone, and ops in a row unless `stepwise`."""
    for are_ops, indices in itertools.groupby(range(len(work)), lambda index: _is_kernel(work[index])):
        if are_ops and not stepwise:
            yield list(indices)
        else:
            yield from ([index] for index in indices)


def _layer_at(labels: Sequence[Label], index: int) -> int | None:
    """Return the layer of the next op, or else of the last one: a copy stands with the ops beside it."""
    for label in itertools.chain(labels[index:], reversed(labels[:index])):
        if label.category == "op":
            return label.layer
    return None


def _enter_layer(layer: int | None) -> None:
    name = None if layer is None else f"layer {layer}"
    current, category = timers.state.open[-1][:2]
    if current != name:
        if category == "layer":
            timers.end(current)
        if name:
            timers.start(name, "layer")
