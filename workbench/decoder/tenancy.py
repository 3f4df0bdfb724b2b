"""Gives the experts that a policy admits their homes: in C for the engine's own policy, and in Python for any other."""

import ctypes
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..backends import get_backend
from ..backends.args import EXCHANGE
from ..common.device_names import CPU
from ..routing import SteadyCounts
from ..routing.simulator import AnyPolicy, Cache
from .expert_homes import ABSENT

Chosen = np.ndarray | Sequence[np.ndarray]  # each block's ids


class Tenancy(Protocol):
    table: np.ndarray  # by id, the home of each expert that has arrived

    @property
    def arriving(self) -> np.ndarray:
        """An id and a home for each expert that was admitted after the last token."""

    def step(self, chosen: Chosen) -> None:
        """Let those arrive, and serve another token."""

    def settle(self) -> None:
        """Let them arrive now."""


def tenancy_for(policy: AnyPolicy, slots: int, blocks: int, experts: int) -> Tenancy:
    if type(policy) is SteadyCounts:
        return _Native(policy, slots, blocks * experts)
    return _InPython(policy, slots, blocks, experts)


class _InPython:
    def __init__(self, policy: AnyPolicy, slots: int, blocks: int, experts: int) -> None:
        self._cache = Cache(policy, slots, blocks, experts)
        self._free = list(reversed(range(slots)))
        self.table = np.full(blocks * experts, ABSENT, np.int32)
        self.arriving = np.empty((0, 2), np.int32)

    def settle(self) -> None:
        self.table[self.arriving[:, 0]] = self.arriving[:, 1]
        self.arriving = self.arriving[:0]

    def step(self, chosen: Chosen) -> None:
        self.settle()
        gained, lost = self._cache.serve_token(chosen)
        self._free += self.table[lost].tolist()
        self.table[lost] = ABSENT
        self.arriving = np.array([(expert, self._free.pop()) for expert in gained], np.int32).reshape(-1, 2)


class _Native:
    def __init__(self, policy: SteadyCounts, slots: int, ids: int) -> None:
        self.table = np.full(ids, ABSENT, np.int32)
        self._moves = np.empty((ids, 2), np.int32)
        self._arrays = np.zeros(ids), np.empty(slots, np.int32), self.table, self._moves, np.empty((slots + ids, 2))
        self._state = EXCHANGE.Steady(
            *(array.ctypes.data for array in self._arrays),
            ids=ids,
            slots=slots,
            half_life=policy.half_life,
            rescaled_after=policy.rescaled_after,
            margin=policy.margin,
        )
        self._step = get_backend(CPU).library.steady_step  # type: ignore[attr-defined]

    @property
    def arriving(self) -> np.ndarray:
        return self._moves[: self._state.arriving]

    def settle(self) -> None:
        self.table[self.arriving[:, 0]] = self.arriving[:, 1]
        self._state.arriving = 0

    def step(self, chosen: Chosen) -> None:
        ids = np.ascontiguousarray(chosen if isinstance(chosen, np.ndarray) else np.concatenate(chosen), np.int32)
        self._step(ctypes.byref(self._state), ctypes.c_void_p(ids.ctypes.data), ctypes.c_ssize_t(ids.size))
