"""Guesses each cached block's misses a block ahead, so that the CPU can read them while it waits for the GPU."""

import ctypes
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..backends.args import EXCHANGE, C
from ..backends.base import Call
from ..backends.lowering import Addresses
from ..backends.native import address_of
from ..opset import Linear, Op, Projection, Route, Routing, is_dense
from ..opset.limits import MAX_PROJECTIONS
from ..opset.operands import VALUE_BYTES
from ..profile.labels import PREFETCH, Label
from ..runtime.routine import HostCall, LabelledWork
from ..schedule import Schedule
from .expert_homes import ExpertHomes
from .residence import Residence

_SHARE_OF_CACHES = 0.5  # that the prefetched experts may fill


class Guesses:
    """The hidden state changes little in a block, so the next router can run on it too, in the same launch."""

    def __init__(self, schedule: Schedule, homes: ExpertHomes, gpu: Residence, cpu: Residence) -> None:
        self._homes, self._cpu, pool = homes, cpu, homes.pool
        memory = gpu.backend.allocate_host(len(pool.blocks) * pool.experts * VALUE_BYTES).array
        self._logits = memory.view(np.float32).reshape(len(pool.blocks), -1)
        self._logits.fill(0)
        ops = [op for segment in schedule.segments if segment.device == pool.gpu for op in segment.ops]
        makers = {value: op for op in ops for value in op.outputs}
        routes = [op for op in ops if isinstance(op, Route) and op.routing in pool.index_of]
        self._added: dict[Op, tuple[Projection, Routing]] = {}  # to a router, the next one
        self._guessed: dict[Routing, Route] = {}
        for before, route in pairwise(routes):
            earlier, own = makers.get(before.inputs[1]), makers.get(route.inputs[1])
            if isinstance(earlier, Linear) and isinstance(own, Linear):
                projection = own.projections[own.outputs.index(route.inputs[1])]
                if _has_room_for(earlier, projection):
                    self._added[earlier], self._guessed[route.routing] = (projection, route.routing), route

    def with_guess(self, op: Op, label: Label, call: Call, at: Addresses) -> LabelledWork:
        """Return an op's work; if it is a router, with the next block's logits written to the host as well."""
        if op not in self._added:
            return label, call
        projection, routing = self._added[op]
        matrix, out = projection.matrix, self._logits[self._homes.pool.index_of[routing]].ctypes.data
        args, dtype = call.args, getattr(C, matrix.dtype)
        args.matrices[args.count] = C.Matrix(at.tensor(matrix), at.tensor(projection.bias), out, dtype, matrix.rows)
        args.count += 1
        label = replace(label, bytes=label.bytes + matrix.nbytes, flops=label.flops + 2 * matrix.size)
        return label, replace(call, formats=(*call.formats, matrix.dtype))

    def prefetching(self, routing: Routing, flags: int, number: int) -> list[HostCall]:
        """Return the call that reads a block's probable misses until the GPU has posted `number` rows, if any."""
        pool = self._homes.pool
        if routing not in self._guessed:
            return []
        index, bias = pool.index_of[routing], self._guessed[routing].bias
        block = pool.blocks[index]
        matrices = block.matrices[: EXCHANGE.MAX_GUESSED_MATRICES]
        args = EXCHANGE.PrefetchArgs(
            logits=self._logits[index].ctypes.data,
            bias=bias.data.ctypes.data if bias and bias.dtype == "F32" else None,
            homes=self._homes.table[index].ctypes.data,
            flags=flags,
            matrices=tuple(matrix.data.ctypes.data for matrix in matrices),
            expert_bytes=tuple(matrix.nbytes // pool.experts for matrix in matrices),
            experts=pool.experts,
            likely=min(2 * pool.used, pool.experts),
            most=max(int(_SHARE_OF_CACHES * self._cpu.backend.cache_bytes() / block.expert_bytes), 1),
            number=number,
        )
        other = C.OtherArgs(address_of(self._cpu.backend.library.prefetch_guesses), ctypes.addressof(args))  # type: ignore[attr-defined]
        other.keep = args
        start = self._cpu.runner.queue.prepare([Call(C.KERNEL_OTHER, other)], None, repeated=True)
        return [HostCall(PREFETCH, start, "wait", routing.layer)]


def _has_room_for(router: Linear, projection: Projection) -> bool:
    own, added = router.weights[0], projection.matrix
    is_alike = own.columns == added.columns and is_dense(own) == is_dense(added)
    return is_alike and not router.has_residual and len(router.projections) < MAX_PROJECTIONS
