"""The CPU back end built for Arm, and run by qemu-user. Its timings mean nothing.

All its memory is one mapping that has the same address here and in the emulated process, so kernel
arguments need no translation, and any test that takes its memory from the back end runs unchanged.
"""

import bisect
import ctypes
import functools
import hashlib
import mmap
import os
import subprocess
import weakref
from pathlib import Path

import numpy as np

from workbench import backends
from workbench.backends.args import C
from workbench.backends.base import STAMP_CAPACITY, Backend, Call, HostBlock, Queue, Resident
from workbench.backends.cpu.build import build_library
from workbench.common.storage import cached
from workbench.common.units import round_up
from workbench.errors import OutOfMemoryError
from workbench.ops import Activation

from ..support import tool

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# The core is both compiled for and emulated, so an instruction that it lacks stops the test.
CORES = {"neon-dot": "neoverse-n1", "neon": "cortex-a53"}
SERVER = Path(__file__).with_name("emulated_server.c")


class SharedMemory:
    ADDRESS, BYTES = 0x2000_0000_0000, 2**30  # far from where Linux and qemu put anything

    def __init__(self):
        self.file = os.memfd_create("emulated")
        os.ftruncate(self.file, self.BYTES)
        map_at = ctypes.CDLL(None).mmap  # Python's own takes no address
        map_at.argtypes, map_at.restype = [ctypes.c_long] * 6, ctypes.c_long
        mapped = map_at(self.ADDRESS, self.BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.file, 0)
        assert mapped == self.ADDRESS
        self._taken = []  # start and end, in order

    def allocate(self, nbytes):
        """Bytes of 0xFF, which read as NaN, in the first gap that has room. They are freed with their last view."""
        start, size = self.ADDRESS, round_up(max(nbytes, 1), 256)
        for first, end in self._taken.copy():
            if first - start >= size:
                break
            start = end
        if start + size > self.ADDRESS + self.BYTES:
            raise OutOfMemoryError(f"the emulated CPU cannot allocate {nbytes} bytes")
        bisect.insort(self._taken, (start, start + size))
        memory = (ctypes.c_uint8 * size).from_address(start)
        weakref.finalize(memory, self._taken.remove, (start, start + size))
        ctypes.memset(start, 0xFF, size)
        return HostBlock(np.frombuffer(memory, np.uint8, nbytes))

    def copy_of(self, data):
        source = np.frombuffer(data, np.uint8)
        block = self.allocate(source.size)
        block.array[:] = source
        return block


shared_memory = functools.cache(SharedMemory)


def build_server():
    def build(out):
        subprocess.run([COMPILER, "-O1", SERVER, "-o", out, "-ldl"], check=True)

    return cached(f"tests/emulated-server-{hashlib.sha256(SERVER.read_bytes()).hexdigest()[:16]}", build)


class Server:
    """The emulated process. It ends when its input does."""

    def __init__(self, core, library, memory):
        loader = subprocess.check_output([COMPILER, "-print-file-name=ld-linux-aarch64.so.1"], text=True)
        root = Path(os.path.normpath(loader.strip())).parents[1]
        command = [EMULATOR, "-cpu", core, "-L", root, build_server(), library, memory.file, memory.ADDRESS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(
            [*map(str, command), str(memory.BYTES)], **pipes, text=True, pass_fds=[memory.file]
        )
        weakref.finalize(self, self.process.communicate)

    def call(self, name, *args):
        print(name, *(*args, 0, 0, 0, 0, 0, 0)[:6], file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return answer.strip()
        raise RuntimeError(f"{name} ended the emulator with status {self.process.wait()}: {self.process.stderr.read()}")

    @property
    def alive(self):
        return self.process.poll() is None


class EmulatedBackend(Backend):
    def __init__(self, name):
        super().__init__("cpu")
        tool(COMPILER), tool(EMULATOR)
        self.core, self.memory = CORES[name], shared_memory()
        self._library_path, self._server = build_library([f"-mcpu={self.core}"], COMPILER), None

    def server(self):
        if not (self._server and self._server.alive):  # a crash fails one test, not all that follow
            self._server = Server(self.core, self._library_path, self.memory)
        return self._server

    def allocate(self, nbytes):
        return self.memory.allocate(nbytes)

    allocate_host = allocate

    def place(self, tensors):
        blocks = [self.memory.copy_of(tensor.data) for tensor in tensors]
        return [Resident(block.address, block) for block in blocks], 0

    def open_queue(self, threads):
        return EmulatedQueue(self.server(), self.memory, threads)

    def array_call(self, kernel, args, weight_type=""):
        block = self.memory.copy_of(args)
        other = C.OtherArgs(int(self.server().call(f"&array_{kernel}")), block.address)
        other.keep = block
        return Call(C.KERNEL_OTHER, other)

    def cache_bytes(self):
        return 2**20

    def describe(self):
        return {"name": f"emulated {self.core}", "kernels": self.server().call("instruction_set")}


class EmulatedQueue(Queue):
    def __init__(self, server, memory, threads):
        self._server, self._memory = server, memory
        self._pool = int(server.call("pool_open", threads))
        self._stamps = memory.allocate(8 * STAMP_CAPACITY)

    def prepare(self, work, first_stamp, repeated):
        work = [step for item in work for step in getattr(item, "steps", [item])]  # a compound op as its calls
        blocks = [self._memory.copy_of(call.args) for call in work]
        calls = [(call.kernel, block.address) for call, block in zip(work, blocks, strict=True)]
        blocks.append(self._memory.copy_of(np.array(calls, np.int64)))  # as Call in pool.c
        stamp = -1 if first_stamp is None else first_stamp

        def run():
            while ctypes.c_int(
                int(self._server.call("pool_run", self._pool, blocks[-1].address, len(work), stamp))
            ).value:
                pass  # it has paused

        return run

    def begin(self, position, stamp_base):
        self._server.call("pool_begin", self._pool, position, self._stamps.address + 8 * stamp_base)

    def read_stamps(self, count):
        return self._stamps.array.view(np.int64)[:count].copy()

    def close(self):
        if self._pool and self._server.alive:
            self._server.call("pool_close", self._pool)
        self._pool = None


emulated_backend = functools.cache(EmulatedBackend)


def replace_the_cpu(name, monkeypatch):
    """Decoders and `wb.ops` then run on the emulated core."""
    backend, adopt = emulated_backend(name), Activation._adopt

    def adopt_shared(self, block, *rest):  # an Activation made from an array starts in NumPy's memory
        outside = isinstance(block, HostBlock) and not 0 <= block.address - SharedMemory.ADDRESS < SharedMemory.BYTES
        adopt(self, backend.memory.copy_of(block.array.reshape(-1).view(np.uint8)) if outside else block, *rest)

    monkeypatch.setitem(backends._backends, "cpu", backend)
    monkeypatch.setattr(Activation, "_adopt", adopt_shared)
    return backend
