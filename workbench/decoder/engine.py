"""Binds a Schedule to memory, and runs its passes."""

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.base import Copy, HostBlock, Work
from ..backends.lowering import Addresses, lower
from ..device_names import CPU
from ..opset import Value
from ..profile import timers
from ..profile.labels import Label, op_label, transfer_label
from ..profile.runner import Stage
from ..schedule import Schedule, Segment, Transfer
from ..schedule.arenas import PINNED
from .residence import Residence

_PREFILL_VARIANTS_KEPT = 8


class Variant(NamedTuple):
    tokens: int
    with_logits: bool
    stamped: bool
    traced: bool


class Engine:
    def __init__(self, schedule: Schedule, eager: bool, threads: int, vram: int | None) -> None:
        self.schedule, self._eager = schedule, eager
        self.residences: dict[str, Residence] = {}
        self._stages: dict[Variant, list[Stage]] = {}
        with ExitStack() as undo:
            # The GPU goes first: it is the one that may refuse.
            for device in sorted(schedule.devices, key=lambda name: name == CPU):
                self.residences[device] = Residence(schedule, device, threads, vram)
                undo.callback(self.residences[device].close)
            self._blocks = {device: residence.block for device, residence in self.residences.items()}
            if schedule.gpu:
                backend = self.residences[schedule.gpu].backend
                self._blocks[PINNED] = backend.allocate_host(schedule.layout.arenas[PINNED])
            self._closing = undo.pop_all()
        self._ids = self._host_array(schedule.program.tokens).view(np.int32)
        self.logits = self._host_array(schedule.program.logits).view(np.float32)

    def _address(self, device: str, tokens: int, value: Value) -> int:
        arena, offset = self.schedule.layout.locate(value, device, tokens)
        return self._blocks[arena].address + offset

    def _host_array(self, value: Value) -> np.ndarray:
        """A view that keeps its arena alive, so it stays safe to read after `close`."""
        arena, offset = self.schedule.layout.slots[value, CPU]
        block = self._blocks[arena]
        assert isinstance(block, HostBlock)
        return block.array[offset : offset + value.nbytes(self.schedule.batch)]

    def run(self, ids: np.ndarray | list[int], position: int, with_logits: bool) -> None:
        """One pass over at most a batch of tokens. It leaves the last one's logits in `self.logits`."""
        state = timers.state
        variant = Variant(len(ids), with_logits, state.profile is not None, state.capture is not None)
        stages = self._stages.get(variant) or self._build(variant)
        with timers.span("token" if len(ids) == 1 else "chunk", "token", position):
            self._ids[: len(ids)] = ids
            for stage in stages:
                with stage.runner.lock:
                    stage.runner.run(stage, position, by_layer=self._eager)

    def _build(self, variant: Variant) -> list[Stage]:
        repeated = variant.tokens == 1 and not self._eager
        stages = []
        for segment in self.schedule.segments:
            if work := self._work(segment, variant):
                # A trace can only name an op by its range, or by its place in a graph.
                stepwise = self._eager or (variant.traced and not (repeated and segment.device != CPU))
                stages.append(self.residences[segment.device].runner.stage(work, variant.stamped, stepwise, repeated))
        prefills = [old for old in self._stages if old.tokens > 1]
        if len(prefills) >= _PREFILL_VARIANTS_KEPT:
            del self._stages[prefills[0]]
        self._stages[variant] = stages
        return stages

    def _work(self, segment: Segment, variant: Variant) -> list[tuple[Label, Work]]:
        device, tokens, home = segment.device, variant.tokens, self.residences[segment.device]
        at = Addresses(partial(self._address, device, tokens), home.weights, home.caches, home.capacity, home.workspace)
        work: list[tuple[Label, Work]] = []
        for step in segment.steps:
            result = step.value if isinstance(step, Transfer) else step.outputs[0]
            if result.last_only and not variant.with_logits:
                continue
            if isinstance(step, Transfer):
                host, nbytes = self._address(CPU, tokens, result), result.nbytes(tokens)
                ends = (at.value(result), host) if step.direction == "h2d" else (host, at.value(result))
                label = transfer_label(step.direction, step.kind, device, nbytes, step.layer)
                work.append((label, Copy(step.direction, *ends, nbytes)))
            else:
                work.append((op_label(step, device, tokens), lower(step, tokens, at)))
        return work

    def close(self) -> None:
        self._stages.clear()
        self._closing.close()
        self._blocks.clear()
