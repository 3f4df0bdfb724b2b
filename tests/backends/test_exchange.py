"""Weights that a kernel fetches from pinned memory arrive as the uploader would have sent them."""

import ctypes
import itertools

import numpy as np
import pytest

from workbench.backends.args import EXCHANGE
from workbench.backends.cuda.layout import BODY, pieces
from workbench.backends.cuda.weights import stack_of
from workbench.backends.pinning import PinnedPages, page_spans
from workbench.errors import OutOfMemoryError
from workbench.model.tensor import Tensor, block_size
from workbench.opset.limits import WEIGHT_TYPES

from .. import exchange


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_a_fetched_tensor_has_the_order_of_an_uploaded_one(dtype):
    weights, block_bytes = block_size(dtype)
    for skipped, blocks in itertools.product((16, 17, 22), (3, 140_000 // block_bytes)):  # five tiles
        memory = np.random.default_rng(0).integers(0, 256, blocks * block_bytes + 64, np.uint8)
        tensor = Tensor("weight", dtype, (blocks, weights), memory[skipped:][: blocks * block_bytes])
        expected, fetched = np.zeros((2, -(-tensor.nbytes // 16) * 16 + 16), np.uint8)
        for offset, piece in pieces(tensor, 0):
            expected[offset:][: piece.nbytes] = np.ascontiguousarray(piece).view(np.uint8)
        args = EXCHANGE.FetchTensorArgs(stack_of(tensor, 1, 0, BODY.get(dtype)), fetched.ctypes.data)
        exchange.kernel("fetch_tensor")(None, ctypes.byref(args))
        assert (fetched == expected).all()


def test_pages_are_pinned_once_and_a_refusal_undoes_the_rest():
    memory, registered, pages = np.zeros(2**20, np.uint8), {}, PinnedPages()
    first, middle, last = (Tensor("t", "I8", (100_000,), memory[at:][:100_000]) for at in (0, 100_000, 500_000))

    def register(address, nbytes):
        if address > middle.data.ctypes.data + middle.nbytes:
            raise OutOfMemoryError("refused")
        registered[address] = nbytes

    held = pages.pin([first], register, registered.pop)
    with pytest.raises(OutOfMemoryError):
        pages.pin([first, middle, last], register, registered.pop)
    assert len(registered) == 1
    more = pages.pin([middle, first], register, registered.pop)
    ((start, end),) = page_spans([first, middle])
    assert sum(registered.values()) == pages.nbytes == end - start
    del held
    assert len(registered) == 2
    del more
    assert not registered
