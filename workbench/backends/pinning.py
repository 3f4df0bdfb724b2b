"""Pins weights where they lie, in the file's mapping, so that a GPU reads them at the link's rate."""

import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

from ..common.topology import ram_bytes
from ..common.units import format_size, round_up
from ..errors import OutOfMemoryError
from ..model import Tensor
from .base import Block, Copy

PINNED_SHARE_OF_RAM = 0.7  # pinned memory cannot be paged out, so the rest is left to the system

Span = tuple[int, int]  # the first address, and the one after the last


def page_spans(tensors: Iterable[Tensor]) -> list[Span]:
    """Return the whole pages that hold the tensors, in order, with neighbours joined."""
    spans: list[Span] = []
    for address, nbytes in sorted((tensor.data.ctypes.data, tensor.nbytes) for tensor in tensors):
        start, end = address - address % mmap.PAGESIZE, round_up(address + nbytes, mmap.PAGESIZE)
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(spans.pop()[1], end)
        spans.append((start, end))
    return spans


def pinned_copies(tensor: Tensor, target: int, pins: Iterable[Block]) -> Iterator[Copy]:
    """Yield the copies of a pinned tensor to `target`. The driver refuses one that spans pages pinned separately."""
    start = tensor.data.ctypes.data
    cuts = sorted({pin.address - start for pin in pins if 0 < pin.address - start < tensor.nbytes})
    for first, end in pairwise([0, *cuts, tensor.nbytes]):
        yield Copy("h2d", target + first, start + first, end - first)


class PinnedPages:
    """All that a process has pinned. A page can be pinned only once, so decoders share the blocks."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def pin(
        self, tensors: list[Tensor], register: Callable[[int, int], None], unregister: Callable[[int], None]
    ) -> list[Block]:
        """Return blocks that cover the tensors. Each stays pinned while anything refers to it."""
        spans = page_spans(tensors)
        with self._lock:
            present = sorted(self._blocks, key=lambda block: block.address)
            held = [b for b in present if any(b.address < end and start < b.address + b.nbytes for start, end in spans)]
            gaps = [gap for span in spans for gap in _uncovered(span, held)]
            total = self.nbytes + sum(end - start for start, end in gaps)
            if total > PINNED_SHARE_OF_RAM * ram_bytes():
                raise OutOfMemoryError(
                    f"{format_size(total)} is over {PINNED_SHARE_OF_RAM:.0%} of the {format_size(ram_bytes())} of RAM"
                )
            try:
                for start, end in gaps:
                    register(start, end - start)
                    held.append(Block(start, end - start, partial(_release, unregister, start, tensors)))
                    self._blocks.add(held[-1])
            except BaseException:
                held.clear()  # a notebook keeps the traceback, and with it this frame
                raise
            return held


def _release(unregister: Callable[[int], None], address: int, mapped: list[Tensor]) -> None:
    """`mapped` has kept the file's mapping alive until now."""
    unregister(address)


def _uncovered(span: Span, blocks: list[Block]) -> Iterator[Span]:
    start, end = span
    for block in blocks:
        if block.address >= end:
            break
        if block.address > start:
            yield start, block.address
        start = max(start, block.address + block.nbytes)
    if start < end:
        yield start, end


PINNED_PAGES = PinnedPages()
