"""Which bytes of a weight go where in VRAM, whether it stays there or is streamed. Needs no GPU."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from ...common.units import round_up
from ...model import Tensor, pages
from ...model.tensor import block_size
from ..args import EXCHANGE
from ..base import Backend, Resident, WeightCopy
from .layout import BODY, Piece, pieces
from .uploader import BUFFERS

_ALIGNMENT = 256


class VramBackend(Backend):
    """A back end with memory of its own, to which weights are copied."""

    @abstractmethod
    def upload(self, pieces: Iterable[Piece], nbytes: int) -> int:
        """Copy pieces of `nbytes` in all, wait for them, and return how many there were."""

    def place(self, tensors: list[Tensor]) -> tuple[list[Resident], int]:
        # One allocation for all: the driver rounds each up to 2 MiB.
        *offsets, total = accumulate((round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors), initial=0)
        slab = self.allocate(total)
        residents = [Resident(slab.address + offset, slab) for offset in offsets]
        return residents, self.upload(_pieces_releasing(zip(tensors, residents, strict=True)), total)

    def count_copies(self, work: WeightCopy) -> int:
        any_experts = None if work.chosen is None else range(len(work.chosen))  # each takes as many pieces
        return sum(1 for _ in _pieces_of(work, any_experts))

    def keeps_file_order(self, tensor: Tensor) -> bool:
        return tensor.dtype not in BODY

    def stack(self, tensor: Tensor, experts: int = 1, offset: int = 0) -> Any:
        return stack_of(tensor, experts, offset, BODY.get(tensor.dtype))


def stack_of(tensor: Tensor, experts: int, offset: int, body: range | None) -> Any:
    """Without a `body` the bytes keep their order, and go as whole words if they can."""
    nbytes = tensor.nbytes // experts
    if body is None:
        block_bytes, body = (16, range(16)) if nbytes % 16 == 0 else (1, range(0))
    else:
        block_bytes = block_size(tensor.dtype)[1]
    return EXCHANGE.Stack(tensor.data.ctypes.data, nbytes // block_bytes, block_bytes, body.start, len(body), offset)


def streamed_pieces(work: WeightCopy) -> Iterator[Piece]:
    """Yield what a WeightCopy sends. Its chosen experts must have reached the host."""
    return _pieces_of(work, None if work.chosen is None else work.chosen.astype(int).tolist())


def _pieces_of(work: WeightCopy, experts: Sequence[int] | None) -> Iterator[Piece]:
    for tensor, address in work.targets:
        yield from pieces(tensor, address, experts)


def _pieces_releasing(placed: Iterable[tuple[Tensor, Resident]]) -> Iterator[Piece]:
    """Yield each tensor's pieces, and drop its pages once they are sent, so the whole file is never in memory."""
    under_way: deque[Tensor] = deque()  # the owners of the pieces that may still be read
    for tensor, home in placed:
        for piece in pieces(tensor, home.address):
            yield piece
            under_way.append(tensor)
            if len(under_way) > BUFFERS and (oldest := under_way.popleft()) is not under_way[0]:
                pages.release(oldest)
