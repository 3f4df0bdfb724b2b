"""What a Schedule holds on one device while it is open: weights, caches, scratch and a queue."""

import ctypes
import time

import numpy as np

from ..backends import get_backend
from ..backends.base import Backend, Block, Resident
from ..common.device_names import CPU
from ..common.units import MIB, format_size, round_up
from ..errors import OutOfMemoryError
from ..model import Tensor, pages
from ..model.widened import Widened
from ..opset import CacheOrState, Routing
from ..opset.operands import VALUE_BYTES
from ..profile import timers
from ..runtime.runner import Runner
from ..schedule import Buffer, Schedule
from ..schedule.arenas import ALIGNMENT

# Kernels and graphs are loaded after the check, and the driver rounds each allocation up.
LATE_BYTES = 24 * MIB
HEADROOM = 128 * MIB  # left free when no budget is given


class UnpinnableCacheError(OutOfMemoryError):
    """The driver has no pinned memory for a KV cache that a GPU was to borrow."""


def vram_limits(backend: Backend, vram: int | None) -> tuple[int, dict[str, int]]:
    """Return what the process holds on a GPU, and each limit on that, keyed by how a message names it."""
    held = backend.measure_runtime() + backend.allocated
    limits = {} if vram is None else {"the VRAM budget is": vram}
    if (free := backend.free_bytes()) is not None:
        limits["available is"] = held + free - (HEADROOM if vram is None else 0)
    return held, limits


class Residence:
    """Opening it checks that the device has room. Only `load` takes the memory and uploads the weights."""

    def __init__(self, schedule: Schedule, device: str, threads: int, vram: int | None) -> None:
        self.device, self.capacity = device, schedule.capacity
        self.backend = backend = get_backend(device)
        self.caches, self.routers = schedule.caches(device), schedule.routers(device)
        self.scratch_bytes = schedule.scratch(device)
        self._schedule, self._tensors = schedule, list(schedule.tensors(device))
        self._missing = [tensor for tensor in self._tensors if tensor not in backend.weights] if device != CPU else []
        self._upload_bytes = sum(tensor.nbytes for tensor in self._missing)
        self._in_block = [cache for cache in self.caches if cache not in schedule.borrowed]
        sizes = [*self.scratch_bytes.values(), *(cache.allocated_bytes(self.capacity) for cache in self._in_block)]
        if schedule.pool and schedule.pool.gpu == device:
            sizes.append(schedule.pool.nbytes)
        self._block_bytes = sum(round_up(size, ALIGNMENT) for size in sizes)

        self.block = Block(0, 0)
        self._pinned_caches: dict[CacheOrState, Block] = {}
        self.weights: dict[Tensor, Resident] = {}
        self.runner = Runner(backend, threads)
        try:
            self.runtime = self._check_room(self._upload_bytes + self._block_bytes, vram) if device != CPU else []
        except BaseException:
            self.close()
            raise

    def load(self) -> None:
        is_gpu = self.device != CPU
        self.block = self.backend.allocate(self._block_bytes)
        self._pinned_caches = {cache: self._pinned(cache) for cache in self.caches if cache in self._schedule.borrowed}
        self.scratch, self.state = self._divide_block()
        self.clear_expert_use()
        started = time.perf_counter()
        self.weights = self.runner.acquire(self._tensors)
        self.startup = {
            "compile_s": self.backend.take_compile_seconds(),
            "upload_s": time.perf_counter() - started if is_gpu else 0.0,
            "upload_bytes": self._upload_bytes,
            "weight_cache_hits": len(self._tensors) - len(self._missing) if is_gpu else 0,
            "weight_cache_misses": len(self._missing),
        }
        if is_gpu:
            uploaded = {tensor.source if isinstance(tensor, Widened) else tensor for tensor in self._tensors}
            for tensor in uploaded - self._schedule.tensors(CPU).keys():
                pages.release(tensor)

    def _pinned(self, cache: CacheOrState) -> Block:
        try:
            return get_backend(self._schedule.gpus[0]).allocate_host(cache.allocated_bytes(self.capacity))
        except OutOfMemoryError as error:
            raise UnpinnableCacheError(str(error)) from None

    def _divide_block(self) -> tuple[dict[str, int], dict[CacheOrState | Routing, int]]:
        """Return the addresses of the scratch buffers, activations first, and of the caches and routers' counts."""
        address = self.block.address
        scratch = {}
        for name, nbytes in self.scratch_bytes.items():
            scratch[name] = address
            address += round_up(nbytes, ALIGNMENT)
        state: dict[CacheOrState | Routing, int] = {
            cache: block.address for cache, block in self._pinned_caches.items()
        }
        for cache in self._in_block:
            state[cache] = address
            address += round_up(cache.allocated_bytes(self.capacity), ALIGNMENT)
        self.pool_address = address  # of the expert cache, if this device has it
        address = scratch["expert use"]
        for router in self.routers:
            state[router] = address
            address += router.experts * VALUE_BYTES
        return scratch, state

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

    def copy_cache(self, direction: str, spec: CacheOrState, planes: dict[str, np.ndarray], end: int) -> None:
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
        by_router = {}
        for router in self.routers:
            by_router[router], counts = counts[: router.experts], counts[router.experts :]
        return by_router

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
            self.weights, self._pinned_caches = {}, {}
            self.block.free()
            self.block = Block(0, 0)
