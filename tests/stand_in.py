"""A second host device that takes a GPU's place, so that mixed placements are tested without one.

It has its own memory, and like a GPU it does nothing until it is synchronised: a missing copy or wait
gives wrong logits. Weights arrive by the real back end's pieces, in the real order of VRAM, and are then put back
into the file's order for the CPU's kernels. It runs the real kernels of exchange.cuh, which it tells to keep the file's
order, and while the host waits for a flag it works on until it needs one itself. Its timings mean nothing.
"""

import ctypes
import time

import numpy as np

from workbench.backends.args import EXCHANGE, C
from workbench.backends.base import Block, Call, Copy, Fetch, WeightCopy, in_turn
from workbench.backends.cpu.backend import CpuBackend, CpuQueue
from workbench.backends.cuda.layout import BODY
from workbench.backends.cuda.weights import VramBackend, stack_of, streamed_pieces
from workbench.backends.native import NativeCall, address_of
from workbench.backends.pinning import PinnedPages
from workbench.errors import OutOfMemoryError
from workbench.model.tensor import block_size

from . import exchange

CONTEXT_BYTES = 3 * 2**20
_NOT_READY = 600  # CUDA's status


def memory_of(tensor, address):
    return np.ctypeslib.as_array((ctypes.c_uint8 * tensor.nbytes).from_address(address))


def in_file_order(dtype, in_vram):
    """Read as codec.cuh does: all blocks' bodies, then all their other bytes."""
    if dtype not in BODY:
        return in_vram
    body, size = BODY[dtype], block_size(dtype)[1]
    bodies, rests = (
        part.reshape(len(in_vram) // size, -1) for part in np.split(in_vram, [len(in_vram) // size * len(body)])
    )
    return np.hstack([rests[:, : body.start], bodies, rests[:, body.start :]]).ravel()


def restore_file_order(tensor, address):
    memory = memory_of(tensor, address)
    memory[:] = in_file_order(tensor.dtype, memory)


class StandInBackend(VramBackend, CpuBackend):
    def __init__(self, capacity=2**30, device="cuda:0"):
        super().__init__(device)
        self.capacity = capacity
        self.copies = []  # every copy made, as the driver would see it
        self.pinned_pages, self.registered = PinnedPages(), {}
        self.can_pin = True

    def allocate(self, nbytes):
        if nbytes > self.free_bytes():
            raise OutOfMemoryError(f"the stand-in cannot allocate {nbytes} bytes")
        memory = super().allocate(nbytes)
        memory.array.fill(0xFF)  # NaN
        self.allocated += nbytes

        def release(memory=memory):
            self.allocated -= nbytes

        return Block(memory.address, nbytes, release)

    def place(self, tensors):
        residents, copies = super().place(tensors)
        for tensor, resident in zip(tensors, residents, strict=True):
            restore_file_order(tensor, resident.address)
        return residents, copies

    def upload(self, pieces, nbytes=None):
        before = len(self.copies)
        for address, piece in pieces:
            staged = np.ascontiguousarray(piece)
            self.copy(Copy("h2d", address, staged.ctypes.data, staged.nbytes))
        return len(self.copies) - before

    def stream(self, work):
        for tensor, address in work.targets:
            memory_of(tensor, address).fill(0xFF)  # whatever is not sent must not be read
        self.upload(streamed_pieces(work))
        for tensor, address in work.targets:
            restore_file_order(tensor, address)

    def pin(self, tensors):
        def register(address, nbytes):
            if not self.can_pin:
                raise OutOfMemoryError("the stand-in refuses")
            assert not any(
                address < start + size and start < address + nbytes for start, size in self.registered.items()
            )
            self.registered[address] = nbytes

        return self.pinned_pages.pin(tensors, register, self.registered.pop)

    def stack(self, tensor, experts=1, offset=0):
        return stack_of(tensor, experts, offset, None)

    def exchange_call(self, kernel, args):
        other = C.OtherArgs(address_of(exchange.kernel(kernel)), ctypes.addressof(args))
        other.keep, other.collected = args, args if kernel == "collect" else None
        return Call(C.KERNEL_OTHER, other)

    def copy(self, copy):
        self.copies.append((copy.direction, copy.nbytes))
        ctypes.memmove(copy.target, copy.source, copy.nbytes)

    def open_queue(self, threads):
        return StandInQueue(self)

    def used_bytes(self):
        return CONTEXT_BYTES + self.allocated

    def free_bytes(self):
        return self.capacity - self.used_bytes()

    def describe(self):
        return {
            "name": "stand-in",
            "memory_bytes": self.capacity,
            "sm_count": 1,
            "boost_mhz": 1000,
            "capability": "8.6",
        }


class StandInQueue(CpuQueue):
    asynchronous = True

    def __init__(self, backend):
        super().__init__(backend.library, 1)
        self._backend, self._waiting = backend, []
        self.activate = backend.activate
        self.query = NativeCall(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._work_on), 0)
        self._control = backend.allocate(256)  # a real queue keeps its position and stamps in VRAM
        self.device_bytes = self._control.nbytes

    def close(self):
        super().close()
        self._control.free()

    def prepare(self, work, first_stamp, repeated):
        steps = []
        for index, item in enumerate(work):
            stamp = None if first_stamp is None else first_stamp + 2 * index
            if isinstance(item, Fetch):
                step = in_turn([self._deferred(part, stamp) for part in item.steps])
            else:
                step = self._deferred(item, stamp)
            steps.append((step, getattr(getattr(item, "args", None), "collected", None)))
        return lambda: self._waiting.extend(steps)

    def _deferred(self, item, stamp):
        return (
            self._copier(item, stamp) if isinstance(item, Copy | WeightCopy) else super().prepare([item], stamp, True)
        )

    def prepare_in_range(self, *arguments):
        return None

    def prepare_stamp(self, stamp):
        def take():
            self._stamps[self._stamp_base + stamp] = time.perf_counter_ns()

        return lambda: self._waiting.append((take, None))

    def _copier(self, copy, stamp):
        def run():
            start = time.perf_counter_ns()
            if isinstance(copy, WeightCopy):
                self._backend.stream(copy)
            else:
                edges = [edge for first, size in self._backend.registered.items() for edge in (first, first + size)]
                assert not any(0 < edge - copy.source < copy.nbytes for edge in edges), "CUDA refuses such a copy"
                self._backend.copy(copy)
            if stamp is not None:
                self._stamps[self._stamp_base + stamp + np.arange(2)] = start, time.perf_counter_ns()

        return run

    def _work_on(self, stream):
        while self._waiting:
            step, crossing = self._waiting[0]
            flags = crossing and EXCHANGE.Flags.from_address(crossing.flags)
            if flags and flags.answered < crossing.number and flags.state == EXCHANGE.RUNNING:
                return _NOT_READY
            self._waiting.pop(0)
            step()
        return 0

    def synchronize(self):
        waiting, self._waiting = self._waiting, []
        for step, _ in waiting:
            step()
