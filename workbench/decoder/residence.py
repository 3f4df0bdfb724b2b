"""What a Schedule holds on one device while it is open: weights, caches, scratch and a queue."""

import ctypes
import time
from itertools import accumulate

import numpy as np

from ..backends import get_backend
from ..backends.base import Backend, Block
from ..device_names import CPU
from ..errors import OutOfMemoryError
from ..model import pages
from ..model.widened import Widened
from ..opset import Carried, Routing
from ..opset.operands import VALUE_BYTES
from ..profile import timers
from ..profile.runner import Runner
from ..schedule import Buffer, Schedule
from ..units import MIB, format_size, round_up

# Kernels and graphs are loaded after the check, and the driver rounds each allocation up.
LATE_BYTES = 24 * MIB
HEADROOM = 128 * MIB  # left free when no budget is given


def vram_limits(backend: Backend, vram: int | None) -> tuple[int, dict[str, int]]:
    """What the process holds on a GPU, and each limit on that, under words that introduce it."""
    held = backend.measure_runtime() + backend.allocated
    limits = {} if vram is None else {"the VRAM budget is": vram}
    if (free := backend.free_bytes()) is not None:
        limits["available is"] = held + free - (HEADROOM if vram is None else 0)
    return held, limits


class Residence:
    def __init__(self, schedule: Schedule, device: str, threads: int, vram: int | None) -> None:
        self.device, self.capacity = device, schedule.capacity
        self.backend = backend = get_backend(device)
        self.caches, self.routers = schedule.caches(device), schedule.routers(device)
        self.scratch_bytes, tensors, on_gpu = schedule.scratch(device), list(schedule.tensors(device)), device != CPU
        sizes = [*self.scratch_bytes.values(), *(cache.nbytes(self.capacity) for cache in self.caches)]
        *offsets, total = accumulate((round_up(size, 256) for size in sizes), initial=0)
        missing = [tensor.nbytes for tensor in tensors if on_gpu and tensor not in backend.weights]

        self.block = Block(0, 0)
        self.runner = Runner(backend, threads)
        try:
            self.runtime = self._check_room(sum(missing) + total, vram) if on_gpu else []
            self.block = backend.allocate(total)  # activations first
            addresses = [self.block.address + offset for offset in offsets]
            self.scratch = dict(zip(self.scratch_bytes, addresses, strict=False))
            self.state: dict[Carried | Routing, int] = dict(
                zip(self.caches, addresses[len(self.scratch) :], strict=True)
            )
            counts = accumulate((r.experts * VALUE_BYTES for r in self.routers), initial=self.scratch["expert use"])
            self.state.update(zip(self.routers, counts, strict=False))
            self.clear_expert_use()
            started = time.perf_counter()
            self.weights = self.runner.acquire(tensors)
        except BaseException:
            self.close()
            raise
        self.startup = {
            "compile_s": backend.take_compile_seconds(),
            "upload_s": (time.perf_counter() - started) * on_gpu,
            "upload_bytes": sum(missing),
            "weight_cache_hits": (len(tensors) - len(missing)) * on_gpu,
            "weight_cache_misses": len(missing),
        }
        sources = {tensor.source if isinstance(tensor, Widened) else tensor for tensor in tensors if on_gpu}
        for tensor in sources - schedule.tensors(CPU).keys():
            pages.release(tensor)

    def _check_room(self, new_bytes: int, vram: int | None) -> list[Buffer]:
        held, limits = vram_limits(self.backend, vram)
        needed = held + new_bytes + LATE_BYTES
        for limit, available in limits.items():
            if needed > available:
                raise OutOfMemoryError(
                    f"this placement needs {format_size(needed)} on {self.device} ({needed:,} bytes, of which "
                    f"{format_size(held)} is the CUDA context and what is already loaded), but {limit} "
                    f"{format_size(available)} ({available:,} bytes); put fewer layers there or shorten the context"
                )
        sizes = {"CUDA context": self.backend.runtime_bytes, "clock stamps": self.runner.queue.device_bytes}
        return [Buffer(self.device, "runtime", None, name, nbytes) for name, nbytes in sizes.items()]

    def copy_cache(self, direction: str, spec: Carried, planes: dict[str, np.ndarray], end: int) -> None:
        """Write ("h2d") or read ("d2h") the last positions before `end` of a cache's planes."""
        offsets, slots = spec.plane_offsets(self.capacity), spec.slots(self.capacity)
        for name, heads in planes.items():
            first, row_bytes = (end - heads.shape[1]) % slots, heads.shape[2] * heads.itemsize
            for index, rows in enumerate(heads):
                start = self.state[spec] + offsets[name] + index * slots * row_bytes
                self._copy(direction, "kv", start + first * row_bytes, rows[: slots - first], spec.layer)
                self._copy(direction, "kv", start, rows[slots - first :], spec.layer)

    def expert_use(self) -> dict[Routing, np.ndarray]:
        counts = np.empty(self.scratch_bytes["expert use"] // VALUE_BYTES, np.uint32)
        self._copy_counts("d2h", counts)
        return dict(
            zip(self.routers, np.split(counts, np.cumsum([r.experts for r in self.routers], dtype=int)), strict=False)
        )

    def clear_expert_use(self) -> None:
        self._copy_counts("h2d", np.zeros(self.scratch_bytes["expert use"], np.uint8))

    def _copy_counts(self, direction: str, counts: np.ndarray) -> None:
        with timers.recording_into(None):  # like clock stamps, they are no part of the work
            self._copy(direction, "activation", self.scratch["expert use"], counts, None)

    def _copy(self, direction: str, kind: str, address: int, array: np.ndarray, layer: int | None) -> None:
        if array.size and self.device != CPU:
            self.runner.copy(direction, kind, address, array, layer)
        elif direction == "h2d":
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
        else:
            ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def close(self) -> None:
        try:
            self.runner.close()
        finally:
            self.weights = {}
            self.block.free()
            self.block = Block(0, 0)
