"""CuPy and the driver for several GPUs that compute nothing, under the real CUDA back end.

They enforce what only a second card would: a stream, an event, a kernel and device memory each belong to one GPU, and
work starts only on the thread's current one.
"""

import ctypes
import itertools
import threading
import time
from types import SimpleNamespace

from workbench.backends.cuda import sources
from workbench.backends.cuda.driver import _Config

_GPU_BITS = 40  # a handle or an address has its GPU's number, counted from 1, above these
_PROPERTIES = {
    "name": b"fake",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 4,
    "sharedMemPerBlock": 48 * 1024,
    "sharedMemPerBlockOptin": 227 * 1024,
}


class _Current(threading.local):
    gpu = 0


class FakeCuda:
    def __init__(self, count):
        self.violations = []
        self.launches = [0] * count  # of kernels and graphs
        self.is_busy = False  # with another program, so that a clock is read only when its stream is next queried
        self._unread_clock = None
        self._current, self._handles, self._clock_kernels = _Current(), itertools.count(1), set()
        self.cupy = SimpleNamespace(RawKernel=self._raw_kernel, cuda=self._cuda_module(count))
        self.driver = SimpleNamespace(
            cuDriverGetVersion=lambda version: setattr(version._obj, "value", 12080),
            cuCtxGetCurrent=_native(1, lambda out: _write(out, self._current.gpu + 1)),
            cuCtxSetCurrent=_native(1, lambda context: self._set_device(context - 1)),
            cuLaunchKernelEx=_native(4, self._launch),
            cuGraphLaunch=_native(2, lambda graph, stream: self._start("a graph", graph, stream)),
            cuMemcpyHtoDAsync_v2=_native(4, lambda target, _, n, stream: self._check("an upload", target, stream)),
            cuMemcpyDtoHAsync_v2=_native(4, lambda _, source, n, stream: self._check("a download", source, stream)),
            cuMemHostRegister_v2=_native(3, lambda address, nbytes, flags: self._check_portable(flags)),
            cuMemHostGetDevicePointer_v2=_native(3, lambda out, address, _: _write(out, address)),
            cuStreamQuery=_native(1, lambda stream: self._check("a query", stream)),
            cuEventRecord=_native(2, lambda event, stream: self._check("an event", event, stream)),
            cuStreamWaitEvent=_native(3, lambda stream, event, _: self._check("a wait for an event", stream, event)),
            cuStreamSynchronize=_native(1, self._wait),
        )

    def _cuda_module(self, count):
        runtime = SimpleNamespace(
            CUDARuntimeError=OSError,
            streamCaptureModeRelaxed=2,
            getDeviceCount=lambda: count,
            deviceGetPCIBusId=lambda index: "none",
            getDeviceProperties=lambda index: _PROPERTIES,
            setDevice=self._set_device,
            memGetInfo=lambda: (2**30, 2**30),
            malloc=lambda nbytes: self._handle(),
            hostUnregister=lambda address: None,
            free=lambda address: None,
            memsetAsync=lambda address, value, nbytes, stream: self._check("a memset", address, stream),
        )
        return SimpleNamespace(
            runtime=runtime,
            Stream=self._stream,
            Event=self._event,
            PinnedMemory=self._pinned,
            PinnedMemoryPointer=lambda memory, offset: memory,
        )

    def _set_device(self, index):
        self._current.gpu = index

    def _handle(self):
        return (self._current.gpu + 1 << _GPU_BITS) + (next(self._handles) << 24)

    def _check(self, what, *handles):
        owners = [(handle >> _GPU_BITS) - 1 for handle in handles]
        if set(owners) != {self._current.gpu}:
            self.violations.append(f"{what} with things of GPUs {owners} while {self._current.gpu} is current")

    def _start(self, what, *handles):
        self._check(what, *handles)
        self.launches[self._current.gpu] += 1

    def _launch(self, config, function, parameters, _):
        arguments, frame = (ctypes.c_void_p * 2).from_address(parameters)
        self._start("a launch", function, _Config.from_address(config).stream, _read(frame))  # the control block
        if function in self._clock_kernels:
            self._unread_clock = _read(arguments)
            if not self.is_busy:
                self._write_clock()

    def _write_clock(self):
        if self._unread_clock:
            _write(self._unread_clock, time.perf_counter_ns())
        self._unread_clock = None

    def _wait(self, stream):
        self._check("a wait", stream)
        if self._unread_clock:
            self.violations.append("a reading of the clock includes the latency of a wait")
        self._write_clock()

    def _check_portable(self, flags):
        if not flags & 1:
            self.violations.append("memory is pinned for one GPU only")

    def _pinned(self, nbytes, flags=0):
        self._check_portable(flags)
        return bytearray(nbytes)

    def _raw_kernel(self, source, name, options):
        fake, loaded = self, {}

        class RawKernel:
            shared_size_bytes = 0

            def compile(self):
                loaded[fake._current.gpu] = fake._handle()
                if name == sources.EXPORT_CLOCK.name:
                    fake._clock_kernels.update(loaded.values())

            @property
            def kernel(self):
                return SimpleNamespace(ptr=loaded[fake._current.gpu])

        return RawKernel()

    def _event(self, disable_timing=False):
        handle = self._handle()
        return SimpleNamespace(
            ptr=handle, record=lambda stream: self._check("an event", handle, stream.ptr), synchronize=lambda: None
        )

    def _stream(self, non_blocking):
        fake, handle = self, self._handle()

        class Stream(SimpleNamespace):
            @property
            def done(self):
                was_done = not fake._unread_clock
                fake._write_clock()
                return was_done

        def end_capture():
            graph = self._handle()
            return SimpleNamespace(graphExec=graph, upload=lambda stream: self._check("a graph", graph, stream.ptr))

        return Stream(
            ptr=handle,
            synchronize=lambda: None,
            begin_capture=lambda mode: self._check("a capture", handle),
            end_capture=end_capture,
        )


def _native(arguments, function):
    """A C function that returns success, so that the native chain can call it."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)(lambda *given: function(*given) or 0)


def _read(address):
    return ctypes.c_int64.from_address(address).value


def _write(address, value):
    ctypes.c_int64.from_address(address).value = value
