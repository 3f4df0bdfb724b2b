"""The memory bandwidth that a device reaches when it does nothing but read."""

import os

import numpy as np

from ..backends import get_backend
from ..backends.args import C
from ..backends.base import Call
from ..device_names import CPU
from ..errors import OutOfMemoryError
from ..model import Model
from ..profile import record
from ..profile.labels import Label
from ..profile.runner import Runner
from ..units import GIB, KIB, MIB

_LEAST_BYTES, _MOST_BYTES = 256 * MIB, 4 * GIB
_PASSES = 5


def cpu_bandwidth(model: Model, threads: int) -> float:
    """GB/s over the model's own file, which takes no extra memory; for a small model, over 256 MiB."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    data = max(model.mapped_files, key=len)[: min(_MOST_BYTES, memory // 4)]  # what stays in RAM between passes
    if data.nbytes < _LEAST_BYTES:
        data = np.ones(_LEAST_BYTES, np.uint8)
    return _read(CPU, threads, data.ctypes.data, data.nbytes)


def gpu_bandwidth(device: str, vram: int | None) -> float | None:
    """GB/s over a temporary buffer, or None if there is no room for one well beyond the L2 cache."""
    backend = get_backend(device)
    room = (backend.free_bytes() or 0) // 2
    if vram is not None:
        room = min(room, vram - backend.measure_runtime() - backend.allocated - 32 * MIB)
    if room < _LEAST_BYTES:
        return None
    try:
        block = backend.allocate(min(room, _MOST_BYTES // 2))
    except OutOfMemoryError:
        return None
    try:
        return _read(device, 1, block.address, block.nbytes)
    finally:
        block.free()


def _read(device: str, threads: int, address: int, nbytes: int) -> float:
    runner = Runner(get_backend(device), threads)
    try:
        sink = runner.backend.allocate(4)
        call = Call(C.KERNEL_READ, C.ReadArgs(address, sink.address, nbytes // KIB))
        with record() as profile:
            runner.run_once([(Label("Read", "op", device), call)] * _PASSES)
    finally:
        runner.close()
    stamps = profile.runs[0][2]
    return float(nbytes / (stamps[1::2] - stamps[0::2]).min())
