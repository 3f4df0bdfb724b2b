"""Calls into C or the CUDA driver as plain data, so that a run of them can be made without Python."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..common.c_header import CDefinitions
from .native_ranges import RangeAttributes

_KERNELS = Path(__file__).with_name("cpu") / "kernels"
_LINK = np.dtype(CDefinitions(_KERNELS / "chain.c").Link)
# The call is to be made again, once Python has had the chance to see a Ctrl-C.
PAUSED: int = CDefinitions(_KERNELS / "pool.h").PAUSED


class NativeCall:
    """`function` takes up to six integers or addresses, and returns 0 or a status that `explain` puts in words.

    `keep` is whatever the addresses point into.
    """

    def __init__(self, function: Any, *args: int, keep: object = None, explain: Callable[[int], str] = str) -> None:
        self.function, self.args, self.explain, self._keep = function, args, explain, keep
        self._wrapped = [ctypes.c_void_p(arg) for arg in args]

    def __call__(self) -> None:
        while status := self.function(*self._wrapped):
            if status != PAUSED:
                raise RuntimeError(self.explain(status))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _links(calls: Sequence[NativeCall]) -> np.ndarray:
    links = np.zeros(len(calls), _LINK)
    for link, call in zip(links, calls, strict=True):
        link["function"] = address_of(call.function)
        link["args"][: len(call.args)] = call.args
    return links


def sequence(library: ctypes.CDLL, calls: Sequence[NativeCall]) -> NativeCall:
    """Return one call that makes these in turn. None of them may pause, and all must mean the same by a status."""
    links = _links(calls)
    return NativeCall(
        library.run_sequence, links.ctypes.data, len(links), keep=(links, calls), explain=calls[0].explain
    )


class Chain:
    """Native calls in a row, each inside its NVTX range if it has one."""

    def __init__(
        self, library: ctypes.CDLL, nvtx: ctypes.CDLL, calls: Sequence[tuple[NativeCall, RangeAttributes | None]]
    ) -> None:
        self._calls, self._links = calls, _links([call for call, _ in calls])
        self._links["range"] = [ctypes.addressof(attributes) if attributes else 0 for _, attributes in calls]
        self._run = library.run_chain
        self._arguments = ctypes.c_void_p(self._links.ctypes.data), len(calls), nvtx.nvtxRangePushEx, nvtx.nvtxRangePop
        start = self._links["start"]  # the end follows it
        self._times = np.lib.stride_tricks.as_strided(start, (len(calls), 2), (_LINK.itemsize, start.itemsize))

    def __call__(self) -> None:
        at = status = 0
        while (at := self._run(*self._arguments, at, status == PAUSED)) < len(self._calls):
            if (status := int(self._links[at]["status"])) not in (0, PAUSED):
                raise RuntimeError(self._calls[at][0].explain(status))

    def times(self) -> np.ndarray:
        """Each call's start and end in the last run."""
        return self._times.copy()
