"""An expert pool bound to memory: the table of homes, and the work that moves experts there and divides the misses."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import get_backend
from ..backends.args import EXCHANGE
from ..backends.base import Call, Copy, Fetch, Resident, WeightCopy
from ..backends.native import NativeCall
from ..common.device_names import CPU
from ..model import Tensor
from ..opset import Combine, Experts, Route, Routing
from ..opset.experts import CACHED
from ..opset.operands import VALUE_BYTES
from ..profile import timers
from ..profile.labels import ADMITTED_EXPERT, BY_KERNEL, MISSED_EXPERT, Label, transfer_label
from ..profile.profile import Admissions
from ..runtime.routine import HostCall, LabelledWork
from ..schedule.expert_cache import STAGED_BLOCKS, ExpertPool
from .residence import Residence

ABSENT = -1
_ADMITTED = EXCHANGE.TALLY_ADMITTED


class Moves:
    """A MoveList: experts to be copied to their homes. Iterating gives each of their matrices with its address."""

    def __init__(self, pool: ExpertPool, pool_address: int, words: np.ndarray) -> None:
        self._pool, self._pool_address = pool, pool_address
        self.rows = words.reshape(-1, 2)  # the count and the pass's number, then each id and its home

    def set(self, pairs: np.ndarray, pass_number: int = 0) -> None:
        self.rows[0] = len(pairs), pass_number
        self.rows[1 : 1 + len(pairs)] = pairs

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        pool = self._pool
        for expert_id, home in self.rows[1 : 1 + self.rows[0, 0]].tolist():
            block, expert = divmod(expert_id, pool.experts)
            for matrix in pool.blocks[block].matrices:
                size = matrix.nbytes // pool.experts
                own = Tensor(matrix.name, matrix.dtype, matrix.shape[1:], matrix.data[expert * size :][:size])
                yield own, self._pool_address + home * pool.home_bytes + pool.matrices[matrix]


class ExpertHomes:
    """The host writes `table` and the moves before a pass, and reads `chosen` and `tallies` after it."""

    def __init__(self, pool: ExpertPool, gpu: Residence, is_pinned: bool) -> None:
        self.pool, self.is_pinned, self._gpu = pool, is_pinned, gpu
        blocks, total = len(pool.blocks), len(pool.blocks) * pool.experts
        self.layers = tuple(block.routing.layer or 0 for block in pool.blocks)
        self.expert_bytes = np.array([block.expert_bytes for block in pool.blocks], np.int64)
        self.chosen = np.zeros((blocks, pool.used), np.int32)
        self.tallies = self._pinned((blocks + 1) * EXCHANGE.TALLIES, np.int64).reshape(blocks + 1, -1)
        self._cpu_ids = np.zeros((blocks, pool.used), np.float32)
        self._cpu_homes = np.full((blocks, pool.experts), ABSENT, np.int32)
        self._passes = 0

        # A pass uploads these in one piece. The lists are one of admissions, or in a prefill one for each block.
        self._sent = self._pinned(total + pool.used + 1 + 2 * (blocks + total), np.int32)
        table, self.link_counts, lists = np.split(self._sent, [total, total + pool.used + 1])
        self.table = table.reshape(blocks, -1)
        self.admissions = Moves(pool, gpu.pool_address, lists)
        self._staged = [Moves(pool, gpu.pool_address, words) for words in lists.reshape(blocks, -1)]

        # After the homes, VRAM holds the stacks, the passes in which experts were unused, and what is sent.
        stacks = self._stacks()
        start = gpu.pool_address + pool.homes * pool.home_bytes
        self._pool_args = EXCHANGE.ExpertPool(gpu.pool_address, start, stacks.shape[1], pool.experts, pool.home_bytes)
        self._unused_address = start + stacks.nbytes
        self._sent_address = self._unused_address + table.nbytes
        assert self._sent_address + self._sent.nbytes <= start + pool.table_bytes
        with timers.recording_into(None):
            gpu.runner.copy("h2d", "weight", start, np.append(stacks.view(np.int32), np.zeros_like(table)))

    def _pinned(self, count: int, dtype: type) -> np.ndarray:
        memory = self._gpu.backend.allocate_host(count * np.dtype(dtype).itemsize).array
        memory.fill(0)
        return memory.view(dtype)

    def _in_vram(self, part: np.ndarray) -> int:
        """Return where a part of what is sent arrives."""
        return self._sent_address + part.ctypes.data - self._sent.ctypes.data

    def _stacks(self) -> np.ndarray:
        """Return the bytes of a Stack for each block and matrix. Blocks with fewer matrices get empty ones."""
        pool, backend, empty = self.pool, self._gpu.backend, EXCHANGE.Stack(block_bytes=1)
        most = max(len(block.matrices) for block in pool.blocks)
        stacks = []
        for block in pool.blocks:
            stacks += [backend.stack(matrix, pool.experts, pool.matrices[matrix]) for matrix in block.matrices]
            stacks += [empty] * (most - len(block.matrices))
        return np.frombuffer(b"".join(map(bytes, stacks)), np.uint8).reshape(len(pool.blocks), most, -1)

    @property
    def weights(self) -> dict[Tensor, Resident]:
        """Where each matrix starts in the first home."""
        return {matrix: Resident(self._gpu.pool_address + at, None) for matrix, at in self.pool.matrices.items()}

    # Around a pass.

    def stage(self, homes: np.ndarray, shared_blocks: list[int]) -> None:
        """Write the table and the moves of an offloaded prefill. The CPU computes the misses of `shared_blocks`."""
        pool, self._passes = self.pool, self._passes + 1
        self.table[:] = np.where(homes < pool.first_staging_home, homes, ABSENT).reshape(self.table.shape)
        self.tallies[:] = 0
        for block, (row, moves) in enumerate(zip(self.table, self._staged, strict=True)):
            if block not in shared_blocks:
                absent = np.flatnonzero(row == ABSENT)
                row[absent] = pool.first_staging_home + block % STAGED_BLOCKS * pool.experts + absent
                moves.set(np.column_stack([block * pool.experts + absent, row[absent]]), self._passes)
                self.tallies[block, EXCHANGE.TALLY_STAGED] = len(absent)

    def load(self, pairs: np.ndarray) -> None:
        """Upload experts now. Each pair is an id and a home."""
        self.admissions.set(pairs)
        label, work = self._moving(self.admissions, "weight")
        label = replace(label, copies=len(pairs), bytes=int(self.expert_bytes[pairs[:, 0] // self.pool.experts].sum()))
        self._gpu.runner.run_once([self.table_upload(is_for_token=False), (label, work)])

    def counts(self) -> np.ndarray:
        """Return what the counters of the labels stand for, after a pass that a profile records."""
        tallies = self.tallies.copy()
        assert timers.state.profile is not None
        timers.state.profile.admissions.append(Admissions(self.layers, tallies[:-1, _ADMITTED], self.expert_bytes))
        return tallies.ravel()

    # The work of a pass.

    def table_upload(self, is_for_token: bool) -> LabelledWork:
        """It is a Fetch, so that those after it find their moves. A token admits no more than it chooses."""
        nbytes = self._sent.nbytes - (self.admissions.rows[1 + self.chosen.size :].nbytes if is_for_token else 0)
        copy = Copy("h2d", self._sent_address, self._sent.ctypes.data, nbytes)
        return transfer_label("h2d", "expert table", self.pool.gpu, nbytes), Fetch((copy,))

    def admission(self) -> LabelledWork:
        label, work = self._moving(self.admissions, ADMITTED_EXPERT)
        last_row = len(self.layers)
        return replace(label, counter=_counter(last_row, 0), byte_counter=_counter(last_row, 1)), work

    def after_route(self, op: Route, routed: int, tokens: int, is_staged: bool) -> Iterator[LabelledWork]:
        """Yield what brings the experts that the GPU is to compute and lacks."""
        block, ids = self.pool.index_of[op.routing], routed + op.routing.width * VALUE_BYTES
        backend, nbytes = self._gpu.backend, int(self.expert_bytes[block])
        if is_staged:
            moves, made = self._staged[block], self.tallies[block, EXCHANGE.TALLY_STAGED :].ctypes.data
            if self.is_pinned:
                args = EXCHANGE.UnusedArgs(
                    ids=ids,
                    list=self._in_vram(moves.rows),
                    unused=self._unused_address + block * self.table[0].nbytes,
                    tokens=tokens,
                    stride=op.routing.row_width,
                    used=self.pool.used,
                    experts=self.pool.experts,
                )
                label = Label("HybridFindUnused/GPU", "op", self.pool.gpu, op.layer, op="FindUnused", role="route")
                yield label, backend.exchange_call("find_unused", args)
            label, work = self._moving(moves, "weight", self._unused_address, made)
            yield replace(label, layer=op.layer, bytes=nbytes, counter=_counter(block, EXCHANGE.TALLY_STAGED)), work
        elif tokens == 1 and self.link_counts.any():
            misses = self._misses(ids, self._in_vram(self.table[block]), self._in_vram(self.link_counts))
            label = transfer_label("h2d", MISSED_EXPERT, self.pool.gpu, nbytes, op.layer)
            label = replace(label, impl=BY_KERNEL, counter=_counter(block, EXCHANGE.TALLY_OVER_LINK))
            yield label, backend.exchange_call("fetch_misses", EXCHANGE.FetchMissesArgs(self._pool_args, misses, block))

    def claim(self, routing: Routing, routed: int, rows: int, uses_link: bool) -> HostCall:
        """Return the call by which the CPU finds its share of a block, from the routed rows on the host."""
        block, ids = self.pool.index_of[routing], routed + routing.width * VALUE_BYTES
        args = EXCHANGE.ClaimArgs(
            misses=self._misses(
                ids, self.table[block].ctypes.data, self.link_counts.ctypes.data if uses_link else None
            ),
            own_homes=self._cpu_homes[block].ctypes.data,
            own_ids=self._cpu_ids[block].ctypes.data,
            chosen=self.chosen[block].ctypes.data,
            tallies=self.tallies[block].ctypes.data,
            first_id=block * routing.experts,
            experts=routing.experts,
            tokens=rows,
            stride=routing.row_width,
        )
        claim = get_backend(CPU).library.claim  # type: ignore[attr-defined]
        call = NativeCall(claim, ctypes.addressof(args), keep=args)
        return HostCall("Claim", call, layer=routing.layer, needs_range=False)

    def sharing(self, op: Experts | Combine, label: Label, call: Call, tokens: int, is_staged: bool) -> LabelledWork:
        """Return the call of an op of a cached block, limited to its device's share if it has one."""
        block, is_on_cpu = self.pool.index_of[op.routing], label.device == CPU
        if isinstance(op, Combine):
            routed = call.args
            routed.ids = routed.weights - op.routing.used * VALUE_BYTES
        else:
            routed = call.args.routing
            routed.home_bytes = self.pool.home_bytes if op.share == CACHED else 0
        if is_on_cpu and tokens == 1:
            routed.ids = self._cpu_ids[block].ctypes.data
        if not op.share:
            return label, call
        routed.homes = self._cpu_homes[block].ctypes.data if is_on_cpu else self._in_vram(self.table[block])
        label = replace(label, residency=op.share, reason="these experts are not in the cache" if is_on_cpu else "")
        if is_staged:
            return label, call
        counter = _counter(block, EXCHANGE.TALLY_ON_CPU if is_on_cpu else EXCHANGE.TALLY_ON_GPU)
        return replace(label, counter=counter, counted_of=op.inputs[0].rows(tokens) * op.routing.used), call

    def _misses(self, ids: int, homes: int, link_counts: int | None) -> Any:
        return EXCHANGE.Misses(ids, homes, link_counts, self.pool.slots, self.pool.used)

    def _moving(self, moves: Moves, kind: str, unused: int | None = None, made: int | None = None) -> LabelledWork:
        """The label counts an expert as one copy."""
        label = transfer_label("h2d", kind, self.pool.gpu, 0)
        if not self.is_pinned:
            return label, WeightCopy(moves)
        args = EXCHANGE.FetchArgs(self._pool_args, self._in_vram(moves.rows), unused, made, kind == ADMITTED_EXPERT)
        return replace(label, impl=BY_KERNEL), Fetch((self._gpu.backend.exchange_call("fetch", args),))


def _counter(row: int, tally: int) -> int:
    return row * EXCHANGE.TALLIES + tally
