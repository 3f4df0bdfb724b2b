"""One GPU: its memory, its compiled kernels and its weight uploads."""

import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ...common.topology import default_threads
from ...common.units import ceil_div, format_size
from ...errors import DeviceUnavailableError, OutOfMemoryError
from ...model import Tensor
from ..args import C
from ..base import Block, Call, Copy, HostBlock, Queue
from ..native import NativeCall
from ..pinning import PINNED_PAGES
from . import sources
from .array_launches import plan_array_launches
from .driver import driver_call, driver_version, import_cupy, register_pages
from .exchange_launches import plan_exchange_launches
from .grids import Chip
from .layout import PIECE_BYTES, Piece
from .nvml import Nvml
from .queue import CudaQueue
from .uploader import BUFFERS, Uploader
from .weights import VramBackend

OLDEST_ARCH = 61  # the first with dp4a
_CLOCK_RATE_KHZ = 13  # cudaDevAttrClockRate
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PORTABLE = 1  # cudaHostAllocPortable: pinned for every GPU


class CudaBackend(VramBackend):
    def __init__(self, device: str, arch: int | None = None) -> None:
        """A lower `arch` than the GPU's own selects the code paths of older GPUs."""
        super().__init__(device)
        self.cupy = import_cupy()
        self.runtime = self.cupy.cuda.runtime
        self.index = int(device.partition(":")[2])
        try:
            count = self.runtime.getDeviceCount()
            if self.index >= count:
                raise DeviceUnavailableError(f"there is no {device}: CUDA sees {count} GPU{'s' * (count != 1)}")
            self.nvml = Nvml(self.runtime.deviceGetPCIBusId(self.index))
            self._used_by_others = self.nvml.device_used_bytes()
            self.activate()
            self.runtime.free(0)  # creates the context
            self._properties = properties = self.runtime.getDeviceProperties(self.index)
        except self.runtime.CUDARuntimeError as error:
            kind = OutOfMemoryError if error.status == _OUT_OF_MEMORY else DeviceUnavailableError
            raise kind(f"CUDA cannot start on {device}: {error}") from error
        own_arch = 10 * properties["major"] + properties["minor"]
        if own_arch < OLDEST_ARCH:
            raise DeviceUnavailableError(f"{device} is sm_{own_arch}; sm_{OLDEST_ARCH} or later is needed")
        shared = max(properties["sharedMemPerBlockOptin"], properties["sharedMemPerBlock"])
        self.chip = Chip(arch or own_arch, properties["multiProcessorCount"], shared)
        # Graphs keep dependent launches from CUDA 12.3 on.
        self.overlaps_launches = self.chip.arch >= 90 and driver_version() >= 12030
        self.options = sources.OPTIONS + ((f"-DARCH={10 * arch}",) if arch else ())
        self._kernels: dict[sources.KernelSpec, Any] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def activate(self) -> None:
        self.runtime.setDevice(self.index)

    def compile(self, specs: Iterable[sources.KernelSpec]) -> None:
        """Compile and load those not yet loaded, side by side. CuPy caches the binaries on disk."""
        with self._lock:
            missing = [spec for spec in dict.fromkeys(specs) if spec not in self._kernels]
            if missing:
                started = time.perf_counter()
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    self._kernels.update(zip(missing, pool.map(self._compile, missing), strict=True))
                self.compile_seconds += time.perf_counter() - started

    def _compile(self, spec: sources.KernelSpec) -> Any:
        self.activate()
        kernel = self.cupy.RawKernel(sources.source(spec), spec.name, options=self.options)
        try:
            kernel.compile()
        except (self.cupy.cuda.compiler.CompileException, ImportError, OSError, RuntimeError) as error:
            raise DeviceUnavailableError(
                f"cannot compile {spec.name} for {self.device}; is CuPy installed with [ctk], in a version "
                f"that supports this GPU?\n{error}"
            ) from error
        if self.chip.arch >= 70:
            kernel.max_dynamic_shared_size_bytes = self.chip.shared_bytes - kernel.shared_size_bytes
        return kernel

    def function(self, spec: sources.KernelSpec) -> int:
        self.compile([spec])
        self.activate()  # CuPy answers for the current GPU
        return self._kernels[spec].kernel.ptr

    def allocate(self, nbytes: int) -> Block:
        self.activate()
        try:
            address = self.runtime.malloc(max(nbytes, 1))
        except self.runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise OutOfMemoryError(
                f"{self.device} cannot allocate {format_size(nbytes)}: {format_size(self.free_bytes())} is free"
            ) from None
        self.allocated += nbytes

        def release() -> None:
            if os.getpid() == self._pid:
                self.allocated -= nbytes
                self.runtime.free(address)

        return Block(address, nbytes, release)

    def allocate_host(self, nbytes: int) -> HostBlock:
        self.activate()
        try:
            memory = self.cupy.cuda.PinnedMemory(max(nbytes, 1), _PORTABLE)
        except self.runtime.CUDARuntimeError as error:
            raise OutOfMemoryError(f"cannot pin {format_size(nbytes)} of host memory: {error}") from None
        return HostBlock(np.frombuffer(self.cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes))

    def pin(self, tensors: list[Tensor]) -> list[Block]:
        def unregister(address: int) -> None:
            if os.getpid() == self._pid:
                self.runtime.hostUnregister(address)

        self.activate()
        return PINNED_PAGES.pin(tensors, register_pages, unregister)

    def exchange_call(self, kernel: str, args: Any) -> Call:
        return Call(C.KERNEL_OTHER, args, launches=partial(plan_exchange_launches, kernel, args))

    def bind_copy(self, copy: Copy, stream: int) -> NativeCall:
        """Every copy between host and device is made through here."""
        name = "cuMemcpyHtoDAsync_v2" if copy.direction == "h2d" else "cuMemcpyDtoHAsync_v2"
        return driver_call(name, copy.target, copy.source, copy.nbytes, stream)

    def upload(self, pieces: Iterable[Piece], nbytes: int) -> int:
        with closing(Uploader(self, default_threads(), min(BUFFERS, ceil_div(nbytes, PIECE_BYTES)))) as uploader:
            return uploader.send(pieces)

    def open_queue(self, threads: int) -> Queue:
        return CudaQueue(self, threads)

    def array_call(self, kernel: str, args: Any, weight_type: str = "") -> Call:
        return Call(C.KERNEL_OTHER, args, launches=partial(plan_array_launches, kernel, args, weight_type))

    def cache_bytes(self) -> int:
        return self._properties["l2CacheSize"]

    def used_bytes(self) -> int | None:
        """NVML's figure for this process or, where it has none, the GPU's growth since CUDA started."""
        if own := self.nvml.own_bytes():
            return own
        now = self.nvml.device_used_bytes()
        return None if now is None or self._used_by_others is None else now - self._used_by_others

    def free_bytes(self) -> int:
        self.activate()
        return self.runtime.memGetInfo()[0]

    def state(self) -> dict[str, Any]:
        return self.nvml.state()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self._properties["name"].decode(),
            "memory_bytes": self._properties["totalGlobalMem"],
            "sm_count": self.chip.sm_count,
            "boost_mhz": self.runtime.deviceGetAttribute(_CLOCK_RATE_KHZ, self.index) // 1000,
            "capability": f"{self._properties['major']}.{self._properties['minor']}",
            "cuda_runtime": self.runtime.runtimeGetVersion(),
            "cupy": self.cupy.__version__,
            **self.nvml.link(),
        }
