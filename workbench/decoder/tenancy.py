"""Gives the experts that a policy admits their homes: in C for the engine's own policy, and in Python for any other."""

import ctypes
from collections.abc import Sequence

import numpy as np

from ..backends import get_backend
from ..backends.args import EXCHANGE
from ..backends.native import NativeCall
from ..common.device_names import CPU
from ..routing import SteadyCounts
from ..routing.simulator import AnyPolicy, Cache
from ..runtime.routine import HostCall
from .expert_homes import ABSENT, ExpertHomes

Chosen = np.ndarray | Sequence[np.ndarray]  # each block's ids


class Tenancy:
    """`table` has, by id, the home of each expert that has arrived. `totals` adds up the tallies of single tokens."""

    def __init__(self, homes: ExpertHomes) -> None:
        blocks, experts = homes.table.shape
        self.table, self.totals = np.empty(blocks * experts, np.int32), np.empty(EXCHANGE.TALLIES, np.int64)
        self._moves, self._library = np.empty((len(self.table), 2), np.int32), get_backend(CPU).library  # type: ignore[attr-defined]
        self._state = EXCHANGE.Tenancy(
            table=self.table.ctypes.data,
            moves=self._moves.ctypes.data,
            sent_table=homes.table.ctypes.data,
            sent_moves=homes.admissions.rows.ctypes.data,
            chosen=homes.chosen.ctypes.data,
            expert_bytes=homes.expert_bytes.ctypes.data,
            tallies=homes.tallies.ctypes.data,
            totals=self.totals.ctypes.data,
            blocks=blocks,
            experts=experts,
            used=homes.pool.used,
        )
        self._in_python: Cache | None = None

    def start(self, policy: AnyPolicy, slots: int) -> None:
        state = self._state
        self.table[:], self.totals[:], state.arriving = ABSENT, 0, 0
        state.steady, self._in_python = EXCHANGE.Steady(), None
        if type(policy) is SteadyCounts:
            ids = len(self.table)
            self._steady_arrays = np.zeros(ids), np.empty(slots, np.int32), np.empty((slots + ids, 2))
            state.steady = EXCHANGE.Steady(
                *(array.ctypes.data for array in self._steady_arrays),
                slots=slots,
                half_life=policy.half_life,
                rescaled_after=policy.rescaled_after,
                margin=policy.margin,
            )
        else:
            self._in_python = Cache(policy, slots, state.blocks, state.experts)
            self._free = list(reversed(range(slots)))

    @property
    def needs_python(self) -> bool:
        return self._in_python is not None

    @property
    def arriving(self) -> np.ndarray:
        """An id and a home for each expert that was admitted after the last token."""
        return self._moves[: self._state.arriving]

    def settle(self) -> None:
        """Let those arrive."""
        self.table[self.arriving[:, 0]] = self.arriving[:, 1]
        self._state.arriving = 0

    def step(self, chosen: Chosen) -> None:
        """Let those arrive, and serve another token."""
        if self._in_python is None:
            ids = np.concatenate(chosen).astype(np.int32)
            NativeCall(self._library.steady_step, ctypes.addressof(self._state), ids.ctypes.data, len(ids))()
            return
        self.settle()
        gained, lost = self._in_python.serve_token(chosen)
        self._free += self.table[lost].tolist()
        self.table[lost] = ABSENT
        self._state.arriving = len(gained)
        self.arriving[:, 0], self.arriving[:, 1] = gained, [self._free.pop() for _ in gained]

    def publishing(self, admits: bool) -> HostCall:
        """Return the call that starts a pass that is not offloaded."""
        call = NativeCall(self._library.publish, ctypes.addressof(self._state), admits)
        return HostCall("Expert table", call, needs_range=False)

    def closing(self) -> HostCall:
        """Return the call that ends a token. Unless the policy `needs_python`, it makes the `step`."""
        return HostCall("Cache policy", NativeCall(self._library.close_token, ctypes.addressof(self._state)))
