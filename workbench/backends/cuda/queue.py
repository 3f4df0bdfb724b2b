"""A CUDA stream, with the control block and the clock stamps that its kernels share."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common.device_names import CPU
from ...common.units import ceil_div
from .. import get_backend
from ..base import STAMP_CAPACITY, Call, Compound, Copy, Fetch, Queue, WeightCopy, Work, in_turn
from ..native import NativeCall, sequence
from . import sources
from .driver import bind_current_context, bind_launch, driver_call
from .grids import Launch
from .launches import plan_launches
from .sources import FRAME
from .uploader import Uploader
from .weights import streamed_pieces

if TYPE_CHECKING:
    from .backend import CudaBackend

_NO_STAMP = -1
_CLOCK_READINGS = 8
_QUERY_NS = 1_000_000


class _SideStream:
    """The stream on which weights cross, and the calls that order it as a WeightCopy is."""

    def __init__(self, cuda: Any, main: int) -> None:
        self.stream = cuda.Stream(non_blocking=True)
        earlier, done = self._events = cuda.Event(disable_timing=True), cuda.Event(disable_timing=True)
        self.mark = driver_call("cuEventRecord", earlier.ptr, main)  # the work that the next copy waits for
        self.before = [driver_call("cuStreamWaitEvent", self.stream.ptr, earlier.ptr, 0), self.mark]
        self.after = [
            driver_call("cuEventRecord", done.ptr, self.stream.ptr),
            driver_call("cuStreamWaitEvent", main, done.ptr, 0),
        ]


class CudaQueue(Queue):
    asynchronous = True

    def __init__(self, backend: CudaBackend, threads: int) -> None:
        self._backend, self._threads = backend, threads
        backend.compile([sources.BEGIN_RUN, sources.STAMP, sources.EXPORT_STAMPS, sources.EXPORT_CLOCK])
        self._control = backend.allocate(ctypes.sizeof(FRAME.Control) + 8 * STAMP_CAPACITY)
        self.device_bytes = self._control.nbytes
        backend.activate()
        self.activate = bind_current_context()
        self.stream = backend.cupy.cuda.Stream(non_blocking=True)
        backend.runtime.memsetAsync(self._control.address, 0, self._control.nbytes, self.stream.ptr)
        self._exported = backend.allocate_host(8 * STAMP_CAPACITY)
        self._begun = FRAME.BeginArgs(0, 0)
        self._begin = self._bind(Launch(sources.BEGIN_RUN, self._begun, (1,), 1))
        self._aligned = (0, 0)
        self._uploader: Uploader | None = None
        self._side: _SideStream | None = None
        self.query = driver_call("cuStreamQuery", self.stream.ptr)
        self.synchronize = driver_call("cuStreamSynchronize", self.stream.ptr)

    def _bind(
        self, launch: Launch, start: int = _NO_STAMP, end: int = _NO_STAMP, dependent: bool = False, stream: Any = None
    ) -> NativeCall:
        """A `dependent` launch waits on the GPU for the one before, and so its start stamp can end that one's op."""
        frame = FRAME.Frame(self._control.address, start, end, dependent)
        return bind_launch(launch, self._backend.function(launch.kernel), frame, (stream or self.stream).ptr, dependent)

    def prepare(self, work: Sequence[Work], first_stamp: int | None, repeated: bool) -> Callable[[], None]:
        backend = self._backend
        backend.activate()
        plans = [plan_launches(item, backend.chip) if isinstance(item, Call) else [] for item in work]
        backend.compile(launch.kernel for plan in plans for launch in plan)
        recorded = repeated and all(isinstance(item, Call | Copy) for item in work)
        steps: list[Callable[[], None]] = []
        overlaps, dependent = recorded and backend.overlaps_launches, False
        for index, (item, plan) in enumerate(zip(work, plans, strict=True)):
            start = end = _NO_STAMP
            if first_stamp is not None:
                start, end = first_stamp + 2 * index, first_stamp + 2 * index + 1
            if isinstance(item, Copy):
                steps += [*self._stamp(start), backend.bind_copy(item, self.stream.ptr), *self._stamp(end)]
                dependent = False
            elif isinstance(item, WeightCopy):
                steps.append(self._streamer(item, start, end))
            elif isinstance(item, Fetch):
                steps.append(self._fetcher(item, start, end))
            elif isinstance(item, Compound):
                inner = [self.prepare([step], None, False) if isinstance(step, Call) else step for step in item.steps]
                steps += [*self._stamp(start), *inner, *self._stamp(end)]
            if overlaps and index + 1 < len(work) and isinstance(work[index + 1], Call):
                end = _NO_STAMP
            for launch in plan:
                steps.append(self._bind(launch, start, end, dependent))
                start, dependent = _NO_STAMP, overlaps
        return self._record(in_turn(steps)) if recorded and len(steps) > 1 else in_turn(steps)

    def prepare_stamp(self, stamp: int) -> Callable[[], None]:
        return self._stamp(stamp)[0]

    def _stamp(self, index: int, stream: Any = None) -> list[NativeCall]:
        launch = Launch(sources.STAMP, self._begun, (1,), 1)
        return [] if index == _NO_STAMP else [self._bind(launch, end=index, stream=stream)]

    def _side_stream(self) -> _SideStream:
        self._side = self._side or _SideStream(self._backend.cupy.cuda, self.stream.ptr)
        return self._side

    def _streamer(self, work: WeightCopy, start: int, end: int) -> Callable[[], None]:
        side = self._side_stream()
        uploader = self._uploader = self._uploader or Uploader(self._backend, self._threads, stream=side.stream)
        before = in_turn(side.before + self._stamp(start, side.stream))
        after = in_turn(self._stamp(end, side.stream) + side.after)

        def run() -> None:
            if work.chosen is not None:
                self.synchronize()
            before()
            uploader.send(streamed_pieces(work))
            after()

        return run

    def _fetcher(self, work: Fetch, start: int, end: int) -> NativeCall:
        side = self._side_stream()
        calls = [*side.before]
        for step in work.steps:
            if isinstance(step, Copy):
                copy = self._backend.bind_copy(step, side.stream.ptr)
                calls += [*self._stamp(start, side.stream), copy, *self._stamp(end, side.stream)]
            else:
                (launch,) = plan_launches(step, self._backend.chip)
                calls.append(self._bind(launch, start, end, stream=side.stream))
            start = _NO_STAMP
        return sequence(get_backend(CPU).library, calls + side.after)  # type: ignore[attr-defined]

    def _record(self, run: Callable[[], None]) -> Callable[[], None]:
        # Relaxed, because the garbage collector may free some other block while the graph is recorded.
        self.stream.begin_capture(self._backend.runtime.streamCaptureModeRelaxed)
        try:
            run()
        finally:
            graph = self.stream.end_capture()
        graph.upload(self.stream)
        return driver_call("cuGraphLaunch", graph.graphExec, self.stream.ptr, keep=graph)

    def begin(self, position: int, stamp_base: int) -> None:
        self._backend.activate()
        self.position = position
        if (position, stamp_base) != (self._begun.position, self._begun.first_stamp):
            self._begun.position, self._begun.first_stamp = position, stamp_base
            self._begin()
        if self._side:
            self._side.mark()

    def view(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        cupy = self._backend.cupy
        memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, None, self._backend.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def made_current(self) -> AbstractContextManager[Any]:
        return self.stream

    def drain(self) -> None:
        self._backend.activate()
        self._begun.position = -1  # an interrupted `begin` may not have reached the device
        if self._side:
            self._side.stream.synchronize()
        self.synchronize()

    def align_clock(self) -> None:
        self._aligned = self._read_clocks()

    def read_stamps(self, count: int) -> np.ndarray:
        # A kernel writes them to the host, so the only copies on a timeline are those being measured.
        self._backend.activate()
        self._export(sources.EXPORT_STAMPS, count, 256)()
        self.synchronize()
        stamps = self._exported.array.view(np.int64)[:count].copy()
        (gpu_then, host_then), (gpu_now, host_now) = self._aligned, self._read_clocks()
        rate = (host_now - host_then) / (gpu_now - gpu_then)
        stamps -= gpu_then  # in place, since fresh pages for so large an array cost more than the arithmetic
        np.multiply(stamps, rate, out=stamps, casting="unsafe")
        stamps += host_then
        return stamps

    def _export(self, kernel: sources.KernelSpec, count: int, threads: int) -> Callable[[], None]:
        args: Any = FRAME.ExportArgs(self._exported.address, count)
        return self._bind(Launch(kernel, args, (ceil_div(count, threads),), threads))

    def _read_clocks(self) -> tuple[int, int]:
        """The GPU's clock and the host's at one moment, from the reading that reached the host soonest."""
        self._backend.activate()
        export = self._export(sources.EXPORT_CLOCK, 1, 1)
        words = (ctypes.c_int64 * 2).from_address(self._exported.address)
        readings = []
        for _ in range(_CLOCK_READINGS):
            self.synchronize()
            words[0] = 0
            export()
            self._watch(words)
            readings.append((time.perf_counter_ns() - words[0], words[0]))
        self.synchronize()
        self.tick_ns = words[1]
        offset, gpu = min(readings)
        return gpu, gpu + offset

    def _watch(self, words: ctypes.Array[ctypes.c_int64]) -> None:
        """Return as soon as the GPU has written the first word, however long other programs keep it busy.

        Waiting in the driver would add its latency to the reading. A query raises errors, and submits a batched launch.
        """
        next_query = time.perf_counter_ns() + _QUERY_NS
        while not words[0]:
            if time.perf_counter_ns() >= next_query:
                if self.stream.done:
                    return
                next_query = time.perf_counter_ns() + _QUERY_NS

    def close(self) -> None:
        self._backend.activate()
        if self._uploader:
            self._uploader.close()
        self.synchronize()
        self._control.free()
