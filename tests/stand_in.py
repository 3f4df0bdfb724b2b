"""A second host device that takes a GPU's place, so that mixed placements are tested without one.

It has its own memory, and like a GPU it does nothing until it is synchronised: a missing copy or wait
gives wrong logits. Its timings mean nothing.
"""

import ctypes
import time

import numpy as np

from workbench.backends.base import Block, Copy, Resident, WeightCopy
from workbench.backends.cpu.backend import CpuBackend, CpuQueue
from workbench.backends.widening import widened_pieces
from workbench.errors import OutOfMemoryError
from workbench.model.widened import Widened

CONTEXT_BYTES = 3 * 2**20


class StandInBackend(CpuBackend):
    def __init__(self, capacity=2**30):
        super().__init__("cuda:0")
        self.capacity = capacity
        self.copies = []  # every copy made, as the driver would see it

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
        residents = []
        for tensor in tensors:
            block = self.allocate(tensor.nbytes)
            data = np.concatenate([*widened_pieces(tensor, 5000)]) if isinstance(tensor, Widened) else tensor.data
            self.copy(Copy("h2d", block.address, data.ctypes.data, tensor.nbytes))
            residents.append(Resident(block.address, block))
        return residents, len(tensors)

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
        return {"name": "stand-in", "memory_bytes": self.capacity}


class StandInQueue(CpuQueue):
    asynchronous = True

    def __init__(self, backend):
        super().__init__(backend.library, 1)
        self._backend, self._waiting = backend, []

    def prepare(self, work, first_stamp, repeated):
        steps = []
        for index, item in enumerate(work):
            stamp = None if first_stamp is None else first_stamp + 2 * index
            is_copy = isinstance(item, Copy | WeightCopy)
            steps.append(self._copier(item, stamp) if is_copy else super().prepare([item], stamp, True))
        return lambda: self._waiting.extend(steps)

    def prepare_in_range(self, *arguments):
        return None

    def prepare_stamp(self, stamp):
        def take():
            self._stamps[self._stamp_base + stamp] = time.perf_counter_ns()

        return lambda: self._waiting.append(take)

    def _copier(self, copy, stamp):
        def run():
            start = time.perf_counter_ns()
            for piece in self._pieces(copy) if isinstance(copy, WeightCopy) else [copy]:
                self._backend.copy(piece)
            if stamp is not None:
                self._stamps[self._stamp_base + stamp + np.arange(2)] = start, time.perf_counter_ns()

        return run

    def _pieces(self, work):
        for tensor, address in work.targets:
            size = tensor.nbytes if work.chosen is None else tensor.nbytes // tensor.shape[0]
            for start in [0] if work.chosen is None else work.chosen.astype(int) * size:
                yield Copy("h2d", address + int(start), tensor.data.ctypes.data + int(start), size)

    def synchronize(self):
        waiting, self._waiting = self._waiting, []
        for step in waiting:
            step()
