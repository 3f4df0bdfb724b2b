"""Lets a GPU run a whole token without the host: rows cross through pinned memory, each behind a flag."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ..backends import get_backend
from ..backends.args import EXCHANGE
from ..backends.base import Copy
from ..backends.native import NativeCall, address_of
from ..common.device_names import CPU
from ..errors import WorkbenchError
from ..opset import Op
from ..opset.operands import VALUE_BYTES
from ..profile.labels import BY_KERNEL, WAIT_FOR_GPU, Label
from ..runtime.routine import HostCall, LabelledWork, QueuedWork
from ..schedule import Segment, Transfer
from ..schedule.segments import Step, shared_routings
from .guesses import Guesses
from .residence import Residence

PATIENCE_MS = 800  # of a GPU that waits for the CPU
_TIMED_OUT = (
    f"the GPU waited {PATIENCE_MS} ms for the CPU's experts and gave up, so this token was not run. The process may "
    "have been suspended. Under a tool that makes launches block, such as ncu or CUDA_LAUNCH_BLOCKING, use mode='eager'"
)

SegmentWork = tuple[Segment, QueuedWork, list[Step | None]]  # with the step that each piece of work stands for


def can_overlap(segments: Sequence[Segment]) -> bool:
    """Return whether nothing needs the host, and a row crosses wherever the device changes, to keep both in order."""
    if any(segment.streams for segment in segments):
        return False
    on_gpu = [segment for segment in segments if segment.device != CPU]
    return all(before.downloads and after.uploads for before, after in pairwise(on_gpu))


class Overlap:
    def __init__(self, gpu: Residence, guesses: Guesses) -> None:
        self.guesses = guesses
        self._gpu, self._library = gpu, get_backend(CPU).library  # type: ignore[attr-defined]
        self._memory = gpu.backend.allocate_host(ctypes.sizeof(EXCHANGE.Flags))
        self._flags = EXCHANGE.Flags.from_address(self._memory.address)
        self._is_under_way = False

    def settle(self) -> None:
        """End a token that was broken off, in case the waiting for its end was broken off too."""
        if self._is_under_way:
            self.cancel()
            self._gpu.runner.queue.drain()
            self._is_under_way = False

    def before_token(self) -> None:
        self._is_under_way = True

    def after_token(self) -> None:
        self._is_under_way = False
        if self._flags.state == EXCHANGE.TIMED_OUT:
            raise WorkbenchError(_TIMED_OUT)

    def cancel(self) -> None:
        if self._flags.state == EXCHANGE.RUNNING:
            self._flags.state = EXCHANGE.CANCELLED

    def rearranged(self, segments: list[SegmentWork], closing: HostCall) -> list[QueuedWork]:
        """Return the same work with all the GPU's started at once, and the CPU's segments in between beside it.

        `closing` is called after those, while the GPU finishes.
        """
        on_gpu = [index for index, (segment, _, _) in enumerate(segments) if segment.device != CPU]
        first, last = on_gpu[0], on_gpu[-1]
        gpu_work: list[LabelledWork] = []
        beside: list[QueuedWork] = []
        posts = 0
        for index in range(first, last + 1):
            segment, queued, steps = segments[index]
            if segment.device == CPU:
                flagged = self._between_flags(queued, posts, len(beside) + 1)
                for routing in shared_routings([segment]):
                    prefetching = self.guesses.prefetching(routing, self._memory.address, posts)
                    flagged = replace(flagged, before=[*prefetching, *flagged.before])
                beside.append(flagged)
                continue
            work = list(zip(steps, queued.work, strict=True))
            for step, (label, item) in work if index == last else _downloads_early(work):
                if isinstance(step, Transfer) and isinstance(item, Copy):
                    if step.direction == "d2h" and index != last:
                        posts += 1
                        label, item = self._crossing("post", label, item, posts)
                    elif step.direction == "h2d" and index != first:
                        label, item = self._crossing("collect", replace(label, awaited=True), item, len(beside))
                gpu_work.append((label, item))
        lowering = HostCall("Flags", NativeCall(self._library.lower_flags, self._memory.address), needs_range=False)
        started = replace(segments[first][1], before=[lowering], work=gpu_work, is_awaited=False)
        ended = replace(started, before=[closing], work=[], is_awaited=True)
        outside = [queued for _, queued, _ in segments]
        return [*outside[:first], started, *beside, ended, *outside[last + 1 :]]

    def _crossing(self, kernel: str, label: Label, copy: Copy, number: int) -> LabelledWork:
        args = EXCHANGE.CrossingArgs(
            source=copy.source,
            target=copy.target,
            flags=self._memory.address,
            count=copy.nbytes // VALUE_BYTES,
            number=number,
            patience_ms=PATIENCE_MS,
        )
        return replace(label, impl=BY_KERNEL), self._gpu.backend.exchange_call(kernel, args)

    def _between_flags(self, queued: QueuedWork, posts: int, number: int) -> QueuedWork:
        query, flags, layer = self._gpu.runner.queue.query, self._memory.address, queued.work[0][0].layer

        def explain(status: int) -> str:
            if self._flags.state == EXCHANGE.TIMED_OUT:
                raise WorkbenchError(_TIMED_OUT)
            return query.explain(status)

        wait = NativeCall(
            self._library.await_rows, flags, posts, address_of(query.function), *query.args, explain=explain
        )
        return replace(
            queued,
            before=[HostCall(WAIT_FOR_GPU, wait, "wait", layer), *queued.before],
            after=[HostCall("Answer", NativeCall(self._library.answer, flags, number), layer=layer, needs_range=False)],
        )


def _downloads_early(work: list[tuple[Step | None, LabelledWork]]) -> list[tuple[Step | None, LabelledWork]]:
    """Return a segment's work with each download right behind the op that makes its value."""
    ordered: list[tuple[Step | None, LabelledWork]] = []
    for entry in work:
        step, place = entry[0], len(ordered)
        if isinstance(step, Transfer) and step.direction == "d2h":
            makers = (n for n, (op, _) in enumerate(ordered) if isinstance(op, Op) and step.value.base in op.outputs)
            place = next(makers, place - 1) + 1
        ordered.insert(place, entry)
    return ordered
