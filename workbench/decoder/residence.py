"""What a Schedule holds on one device while it is open: weights, caches, scratch and a queue."""

import ctypes
import time
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from ..backends import get_backend
from ..backends.base import Block
from ..device_names import CPU
from ..errors import OutOfMemoryError
from ..opset import KVSpec
from ..profile.runner import Runner
from ..schedule import Buffer, Schedule
from ..units import MIB, format_size, round_up

# Kernels and graphs are loaded after the check, and the driver rounds each allocation up.
LATE_BYTES = 24 * MIB
HEADROOM = 128 * MIB  # left free when no budget is given


class Residence:
    def __init__(self, schedule: Schedule, device: str, threads: int, vram: int | None) -> None:
        self.device, self.capacity = device, schedule.capacity
        self.backend = backend = get_backend(device)
        tensors = list(schedule.tensors(device))
        sizes = [schedule.layout.arenas[device], schedule.workspace_bytes(device)]
        sizes += [cache.nbytes(schedule.capacity) for cache in schedule.caches(device)]
        offsets = list(accumulate((round_up(size, 256) for size in sizes), initial=0))

        self.block = Block(0, 0)
        self.runner = Runner(backend, threads)
        try:
            self.runtime: list[Buffer] = []
            on_gpu = device != CPU
            missing = [tensor.nbytes for tensor in tensors if on_gpu and tensor not in backend.weights]
            if on_gpu:
                self._check_room(sum(missing) + offsets[-1], vram)
            self.block = backend.allocate(offsets[-1])  # activations first
            started = time.perf_counter()
            self.weights = self.runner.acquire(tensors)
            self.startup = {
                "compile_s": backend.take_compile_seconds(),
                "upload_s": (time.perf_counter() - started) * on_gpu,
                "upload_bytes": sum(missing),
                "weight_cache_hits": (len(tensors) - len(missing)) * on_gpu,
                "weight_cache_misses": len(missing),
            }
        except BaseException:
            self.close()
            raise
        self.workspace, *caches = (self.block.address + offset for offset in offsets[1:-1])
        self.caches = dict(zip(schedule.caches(device), caches, strict=True))

    def _check_room(self, new_bytes: int, vram: int | None) -> None:
        backend = self.backend
        runtime = backend.measure_runtime()
        self.runtime = [
            Buffer(self.device, "runtime", None, "CUDA context", runtime),
            Buffer(self.device, "runtime", None, "clock stamps", self.runner.device_bytes),
        ]
        held = runtime + backend.allocated
        needed = held + new_bytes + LATE_BYTES
        limits = {} if vram is None else {"the VRAM budget is": vram}
        if (free := backend.free_bytes()) is not None:
            limits["available is"] = held + free - (HEADROOM if vram is None else 0)
        for limit, available in limits.items():
            if needed > available:
                raise OutOfMemoryError(
                    f"this placement needs {format_size(needed)} on {self.device} ({needed:,} bytes, of which "
                    f"{format_size(held)} is the CUDA context and what is already loaded), but {limit} "
                    f"{format_size(available)} ({available:,} bytes); put fewer layers there or shorten the context"
                )

    def copy_cache(self, direction: str, spec: KVSpec, keys: np.ndarray, values: np.ndarray) -> None:
        """Write ("h2d") or read ("d2h") the first positions of a cache."""
        for address, rows in self._heads(spec, keys, values):
            if self.device != CPU:
                self.runner.copy(direction, "kv", address, rows, spec.layer)
            elif direction == "h2d":
                ctypes.memmove(address, rows.ctypes.data, rows.nbytes)
            else:
                ctypes.memmove(rows.ctypes.data, address, rows.nbytes)

    def _heads(self, spec: KVSpec, keys: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        address = self.caches[spec]
        for rows in [*keys, *values]:
            if rows.size:
                yield address, rows
            address += self.capacity * rows.shape[1] * rows.itemsize

    def close(self) -> None:
        try:
            self.runner.close()
        finally:
            self.weights = {}
            self.block.free()
            self.block = Block(0, 0)
