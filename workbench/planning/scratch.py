"""The solver's estimate of the VRAM that a stage needs beyond weights and caches. Only the largest counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..common.engines import WORKBENCH
from ..llamacpp.compute_buffer import ComputeBuffer
from ..opset import Linear, Op
from ..schedule import Schedule
from ..schedule.schedule import STREAM_SLOTS
from .candidates import Problem
from .engines import MARGIN, runtime_buffer, total_bytes
from .solver import PerDevice
from .stages import Stage, unread_bytes


class Form(NamedTuple):
    """What llama.cpp's scratch depends on beside each stage's device. A solver knows neither beforehand."""

    is_cached: bool = False
    is_regular: bool = False


class ScratchEstimate:
    def __init__(self, problem: Problem, all_on_gpu: Schedule, stages: Sequence[Stage]) -> None:
        self._problem, self._all_on_gpu, self._stages = problem, all_on_gpu, stages
        self.activation_bytes = sum(all_on_gpu.scratch(problem.base.gpu).values())  # ours, at the usual batch
        self._beside_head = unread_bytes(all_on_gpu.program)[None]
        self._beside_model = total_bytes(problem.server.buffers(problem.model, all_on_gpu), on_gpu=True)
        self._known: dict[object, np.ndarray] = {}
        self._compute_buffers: dict[tuple[int, bool], ComputeBuffer] = {}

    def by_stage(self, gpu: str, is_first: bool, batch: int, offloads: bool, form: Form) -> np.ndarray:
        """Return what each stage makes the neediest engine hold on `gpu`, from the CPU and from that GPU.

        The first GPU takes the offloaded weights, and what a server holds beside the model.
        """
        key = gpu, is_first, batch, offloads and is_first, form
        if key not in self._known:
            by_engine = [self._in_engine(engine, *key) for engine in self._problem.engines]
            self._known[key] = np.max([[needs[stage.kind] for stage in self._stages] for needs in by_engine], axis=0)
        return self._known[key]

    def _in_engine(
        self, engine: str, gpu: str, is_first: bool, batch: int, offloads: bool, form: Form
    ) -> dict[int, PerDevice[int]]:
        kinds = {stage.kind: stage.ops for stage in self._stages}
        fixed = MARGIN[engine] + runtime_buffer(gpu, engine, self._problem.machine).bytes
        if engine == WORKBENCH:
            fixed += self.activation_bytes * batch // self._problem.usual_batch
            return {
                kind: PerDevice(cpu=fixed + (max(map(_streaming_bytes, ops)) if offloads else 0), gpu=fixed)
                for kind, ops in kinds.items()
            }
        if (batch, offloads) not in self._compute_buffers:
            self._compute_buffers[batch, offloads] = ComputeBuffer(self._all_on_gpu, batch, offloads)
        compute = self._compute_buffers[batch, offloads]
        batch_logits = self._problem.server.keeps_batch_logits(form.is_cached)
        fixed += compute.gap_bytes(form.is_regular and not batch_logits) + compute.pool_bytes
        fixed += self._beside_head + (self._beside_model if is_first else 0)
        if not batch_logits:
            kinds = {kind: [op for op in ops if not op.outputs[0].last_only] for kind, ops in kinds.items()}
        return {
            kind: PerDevice(
                cpu=fixed + max((compute.needed_by(op, is_here=False) for op in ops), default=0),
                gpu=fixed + max((compute.needed_by(op, is_here=True) for op in ops), default=0),
            )
            for kind, ops in kinds.items()
        }


def _streaming_bytes(op: Op) -> int:
    """Return what the workbench holds on the GPU to prefill with an op whose weights are on the CPU."""
    if not isinstance(op, Linear) or op.outputs[0].last_only:
        return 0
    return STREAM_SLOTS * sum(tensor.nbytes for tensor in op.tensors)
