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
from ..runtime.routine import HostCall, LabelledWork
from ..schedule.expert_cache import STAGED_BLOCKS, ExpertPool
from .residence import Residence

ABSENT = -1
_HEADER = ctypes.sizeof(EXCHANGE.MoveList) // VALUE_BYTES
_MADE = EXCHANGE.MoveList.made.offset // VALUE_BYTES


class Moves:
    """Experts to be copied to their homes. Iterating gives each of their matrices with its address."""

    def __init__(self, pool: ExpertPool, pool_address: int, words: np.ndarray) -> None:
        self._pool, self._pool_address, self.words = pool, pool_address, words
        self._pairs = words[_HEADER:].reshape(-1, 2)
        self._header = EXCHANGE.MoveList.from_address(words.ctypes.data)
        words[:_HEADER] = 0

    def set(self, pairs: np.ndarray, pass_number: int = 0) -> None:
        """Each pair is an id and a home."""
        header, count = self._header, len(pairs)
        header.count, header.made, header.pass_number = count, count, pass_number
        self._pairs[:count] = pairs

    @property
    def ids(self) -> np.ndarray:
        return self._pairs[: self._header.count, 0]

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        pool = self._pool
        for expert_id, home in self._pairs[: self._header.count].tolist():
            block, expert = divmod(expert_id, pool.experts)
            for matrix in pool.blocks[block].matrices:
                size = matrix.nbytes // pool.experts
                own = Tensor(matrix.name, matrix.dtype, matrix.shape[1:], matrix.data[expert * size :][:size])
                yield own, self._pool_address + home * pool.home_bytes + pool.matrices[matrix]


class ExpertHomes:
    """The host writes `table` and the moves before a pass, and reads `chosen` and `served` after it."""

    def __init__(self, pool: ExpertPool, gpu: Residence, is_pinned: bool) -> None:
        self.pool, self.is_pinned, self._gpu = pool, is_pinned, gpu
        blocks, total = len(pool.blocks), len(pool.blocks) * pool.experts
        self._sent_words = self._pinned_words(total + pool.used + 1)
        self.table_by_id, self.link_counts = self._sent_words[:total], self._sent_words[total:]
        self.table = self.table_by_id.reshape(blocks, -1)
        self.table[:], self.link_counts[:] = ABSENT, 0
        self.chosen = np.zeros((blocks, pool.used), np.int32)
        self._cpu_ids = np.zeros((blocks, pool.used), np.float32)
        self.served = np.zeros((blocks, EXCHANGE.SERVED_KINDS), np.int32)
        self._cpu_homes = np.full((blocks, pool.experts), ABSENT, np.int32)
        self.expert_bytes = np.array([block.expert_bytes for block in pool.blocks])

        self.admissions = Moves(pool, gpu.pool_address, self._pinned_words(_HEADER + 2 * total))
        self._staged_words = self._pinned_words(blocks * (_HEADER + 2 * pool.experts)).reshape(blocks, -1)
        self._staged = [Moves(pool, gpu.pool_address, words) for words in self._staged_words]
        self._passes = 0

        # After the homes, VRAM holds the stacks, the passes in which experts were unused, and the table.
        stacks = self._stacks()
        start = gpu.pool_address + pool.homes * pool.home_bytes
        self._pool_args = EXCHANGE.ExpertPool(gpu.pool_address, start, stacks.shape[1], pool.experts, pool.home_bytes)
        self._unused_address = start + stacks.nbytes
        self._table_address = self._unused_address + total * VALUE_BYTES
        assert self._table_address + self._sent_words.nbytes <= start + pool.table_bytes
        with timers.recording_into(None):
            gpu.runner.copy("h2d", "weight", start, np.append(stacks.view(np.int32), np.zeros(total, np.int32)))

    def _pinned_words(self, count: int) -> np.ndarray:
        return self._gpu.backend.allocate_host(count * VALUE_BYTES).array.view(np.int32)

    def _stacks(self) -> np.ndarray:
        """Return the bytes of a Stack for each block and matrix. Blocks with fewer matrices get empty ones."""
        pool, empty = self.pool, EXCHANGE.Stack(block_bytes=1)
        most = max(len(block.matrices) for block in pool.blocks)
        stacks = []
        for block in pool.blocks:
            stacks += [
                self._gpu.backend.stack(matrix, pool.experts, pool.matrices[matrix]) for matrix in block.matrices
            ]
            stacks += [empty] * (most - len(block.matrices))
        return np.frombuffer(b"".join(map(bytes, stacks)), np.uint8).reshape(len(pool.blocks), most, -1)

    @property
    def weights(self) -> dict[Tensor, Resident]:
        """Where each matrix starts in the first home."""
        return {matrix: Resident(self._gpu.pool_address + at, None) for matrix, at in self.pool.matrices.items()}

    # Before a pass.

    def stage(self, homes: np.ndarray, shared_blocks: list[int]) -> None:
        """Write the table and the moves of an offloaded prefill. The CPU computes the misses of `shared_blocks`."""
        pool, self._passes = self.pool, self._passes + 1
        self.table[:] = np.where(homes < pool.first_staging_home, homes, ABSENT).reshape(self.table.shape)
        for block, (row, moves) in enumerate(zip(self.table, self._staged, strict=True)):
            if block not in shared_blocks:
                absent = np.flatnonzero(row == ABSENT)
                row[absent] = pool.first_staging_home + block % STAGED_BLOCKS * pool.experts + absent
                moves.set(np.column_stack([block * pool.experts + absent, row[absent]]), self._passes)

    def load(self, pairs: np.ndarray) -> None:
        """Upload experts now. This overwrites `admissions`."""
        self.admissions.set(pairs)
        label, work = self._moving(self.admissions, "weight")
        nbytes = int(self.expert_bytes[pairs[:, 0] // self.pool.experts].sum())
        self._gpu.runner.run_once([(replace(label, bytes=nbytes, copies=len(pairs)), work)])

    # The work of a pass.

    def table_upload(self) -> LabelledWork:
        words = self._sent_words
        label = transfer_label("h2d", "expert table", self.pool.gpu, words.nbytes)
        return label, Copy("h2d", self._table_address, words.ctypes.data, words.nbytes)

    def admission(self) -> LabelledWork:
        label, work = self._moving(self.admissions, ADMITTED_EXPERT)
        counter = self.served.size + len(self._staged)
        return replace(label, counter=counter, byte_counter=counter + 1), work

    def after_route(self, op: Route, routed: int, tokens: int, is_staged: bool) -> Iterator[LabelledWork]:
        """Yield what brings the experts that the GPU is to compute and lacks."""
        block, ids = self.pool.index_of[op.routing], routed + op.routing.width * VALUE_BYTES
        backend, nbytes = self._gpu.backend, int(self.expert_bytes[block])
        if is_staged:
            moves = self._staged[block]
            if self.is_pinned:
                unused = self._unused_address + block * self.table[0].nbytes
                args = EXCHANGE.UnusedArgs(
                    ids=ids,
                    list=moves.words.ctypes.data,
                    unused=unused,
                    tokens=tokens,
                    stride=op.routing.row_width,
                    used=self.pool.used,
                    experts=self.pool.experts,
                )
                label = Label("HybridFindUnused/GPU", "op", self.pool.gpu, op.layer, op="FindUnused", role="route")
                yield label, backend.exchange_call("find_unused", args)
            label, work = self._moving(moves, "weight", self._unused_address)
            yield replace(label, layer=op.layer, bytes=nbytes, counter=self.served.size + block), work
        elif tokens == 1 and self.link_counts.any():
            misses = self._misses(block, ids, self._table_address)
            label = transfer_label("h2d", MISSED_EXPERT, self.pool.gpu, nbytes, op.layer)
            label = replace(label, impl=BY_KERNEL, counter=self._counter(block, EXCHANGE.SERVED_OVER_LINK))
            yield label, backend.exchange_call("fetch_misses", EXCHANGE.FetchMissesArgs(self._pool_args, misses, block))

    def claim(self, routing: Routing, routed: int, rows: int, uses_link: bool) -> HostCall:
        """Return the call by which the CPU finds its share of a block, from the routed rows on the host."""
        block = self.pool.index_of[routing]
        misses = self._misses(block, routed + routing.width * VALUE_BYTES, self.table.ctypes.data)
        if not uses_link:
            misses.link_counts = None
        outputs = (array[block].ctypes.data for array in (self._cpu_homes, self._cpu_ids, self.chosen, self.served))
        args = EXCHANGE.ClaimArgs(misses, *outputs, block * routing.experts, routing.experts, rows, routing.row_width)
        call = NativeCall(get_backend(CPU).library.claim, ctypes.addressof(args), keep=args)  # type: ignore[attr-defined]
        return HostCall("Claim", call, layer=routing.layer, needs_range=False)

    def sharing(self, op: Experts | Combine, label: Label, call: Call, tokens: int, is_staged: bool) -> LabelledWork:
        """Return the call of an op of a cached block, limited to its device's share if it has one."""
        block, is_on_cpu = self.pool.index_of[op.routing], label.device == CPU
        if isinstance(op, Combine):
            routed = call.args
            routed.ids = routed.weights - op.routing.used * VALUE_BYTES
        else:
            routed = call.args.routing
            routed.home_bytes = self.pool.home_bytes * (op.share == CACHED)
        if is_on_cpu and tokens == 1:
            routed.ids = self._cpu_ids[block].ctypes.data
        if not op.share:
            return label, call
        routed.homes = (self._cpu_homes.ctypes.data if is_on_cpu else self._table_address) + block * self.table[
            0
        ].nbytes
        label = replace(label, residency=op.share, reason="these experts are not in the cache" * is_on_cpu)
        if is_staged:
            return label, call
        counter = self._counter(block, EXCHANGE.SERVED_ON_CPU if is_on_cpu else EXCHANGE.SERVED_ON_GPU)
        return replace(label, counter=counter, counted_of=op.inputs[0].rows(tokens) * op.routing.used), call

    def counts(self) -> np.ndarray:
        """Return what the counters of the labels stand for, after a pass."""
        ids = self.admissions.ids
        admitted = len(ids), self.expert_bytes[ids // self.pool.experts].sum()
        return np.concatenate([self.served.ravel(), self._staged_words[:, _MADE], admitted])

    def _counter(self, block: int, served: int) -> int:
        return block * self.served.shape[1] + served

    def _misses(self, block: int, ids: int, table: int) -> Any:
        homes, link_counts = table + block * self.table[0].nbytes, table + self.table.nbytes
        return EXCHANGE.Misses(ids, homes, link_counts, self.pool.slots, self.pool.used)

    def _moving(self, moves: Moves, kind: str, unused: int | None = None) -> LabelledWork:
        """The label counts an expert as one copy."""
        label = replace(transfer_label("h2d", kind, self.pool.gpu, 0), impl=BY_KERNEL if self.is_pinned else "")
        if not self.is_pinned:
            return label, WeightCopy(moves)
        args = EXCHANGE.FetchArgs(self._pool_args, moves.words.ctypes.data, unused)
        return label, Fetch((self._gpu.backend.exchange_call("fetch", args),))
