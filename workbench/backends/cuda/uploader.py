"""Moves weights to the GPU through a ring of pinned buffers.

Threads copy the next pieces out of the mapped file while earlier ones cross the bus, so nothing else need be pinned.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base import Copy
from .layout import PIECE_BYTES, Piece

if TYPE_CHECKING:
    from .backend import CudaBackend

BUFFERS = 16


class Uploader:
    def __init__(self, backend: CudaBackend, threads: int, buffers: int = BUFFERS, stream: Any = None) -> None:
        self._backend = backend
        backend.activate()  # streams and events belong to the GPU that is current when they are made
        self.stream = stream or backend.cupy.cuda.Stream(non_blocking=True)
        self._memory = backend.allocate_host(buffers * PIECE_BYTES)
        self._sent = [backend.cupy.cuda.Event(disable_timing=True) for _ in range(buffers)]
        self._fillers = ThreadPoolExecutor(min(threads, buffers))
        self._turn = 0

    def send(self, pieces: Iterable[Piece]) -> int:
        """Start copying each piece to its address, and return how many there were."""
        filling: deque[tuple[Future[None], Copy, int]] = deque()
        first = self._turn
        try:
            for target, piece in pieces:
                if len(filling) >= max(len(self._sent) * 3 // 4, 1):  # the other buffers are on the bus
                    self._launch(*filling.popleft())
                index, self._turn = self._turn % len(self._sent), self._turn + 1
                self._sent[index].synchronize()
                buffer = self._memory.array[index * PIECE_BYTES :][: piece.nbytes]
                filled = self._fillers.submit(np.copyto, buffer.view(piece.dtype), piece)
                filling.append((filled, Copy("h2d", target, buffer.ctypes.data, piece.nbytes), index))
        finally:
            while filling:
                self._launch(*filling.popleft())
        return self._turn - first

    def _launch(self, filled: Future[None], copy: Copy, index: int) -> None:
        filled.result()
        self._backend.bind_copy(copy, self.stream.ptr)()
        self._sent[index].record(self.stream)

    def close(self) -> None:
        self._fillers.shutdown()
        self.stream.synchronize()
