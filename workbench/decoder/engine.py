"""Binds a Schedule to memory, and runs its passes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from ..backends.base import Block, Copy, HostBlock, Resident, WeightCopy, Work
from ..backends.lowering import Addresses, lower
from ..device_names import CPU
from ..errors import WorkbenchError
from ..model import Tensor
from ..model.widened import Widened
from ..ops.kernels import Kernel, kernels_in_use
from ..opset import Experts, Op, Value
from ..opset.experts import MAX_EXPERTS
from ..opset.operands import VALUE_BYTES
from ..profile import timers
from ..profile.labels import Label, op_label, transfer_label
from ..profile.routine import Routine, Stage
from ..schedule import Schedule, Segment, Transfer
from ..schedule.arenas import ALIGNMENT, PINNED
from ..schedule.reasons import fallback_reason
from ..schedule.schedule import STREAM_SLOTS
from ..schedule.segments import WeightStream
from ..units import round_up
from .residence import Residence
from .substitution import substitute, warn_of_unused

_PREFILL_VARIANTS_KEPT = 8
_CHOICES = "choices"  # host memory for the experts that a token chose

Item = tuple[Label, Work]


class Variant(NamedTuple):
    tokens: int
    with_logits: bool
    stamped: bool
    traced: bool
    kernels: tuple[Kernel, ...]  # a user's


class Pass(NamedTuple):
    """The arrays keep their memory alive, so they stay safe to read after `close`."""

    routine: Routine
    ids: np.ndarray
    logits: np.ndarray


class Engine:
    def __init__(self, schedule: Schedule, eager: bool, threads: int, vram: int | None) -> None:
        self.schedule, self._eager = schedule, eager
        self.residences: dict[str, Residence] = {}
        self._passes: dict[Variant, Pass] = {}
        self._blocks: dict[str, Block] = {}
        with ExitStack() as undo:
            # The GPU goes first: it is the one that may refuse.
            for device in sorted(schedule.devices, key=lambda name: name == CPU):
                home = self.residences[device] = Residence(schedule, device, threads, vram)
                undo.callback(home.close)
                self._blocks[device] = home.block
                if device != CPU:
                    self._blocks[PINNED] = home.backend.allocate_host(schedule.arena_bytes(PINNED))
                    self._blocks[_CHOICES] = home.backend.allocate_host(MAX_EXPERTS * VALUE_BYTES)
            self._closing = undo.pop_all()

    def run(self, ids: np.ndarray | list[int], position: int, with_logits: bool) -> np.ndarray:
        """One pass over at most a batch of tokens. Returns the buffer that gets the last one's logits."""
        state = timers.state
        variant = Variant(len(ids), with_logits, state.profile is not None, state.capture is not None, kernels_in_use())
        ready = self._passes.get(variant) or self._build(variant)
        with timers.span("token" if len(ids) == 1 else "chunk", "token", position):
            ready.ids[:] = ids
            ready.routine.run(position)
        return ready.logits

    def _address(self, device: str, tokens: int, value: Value) -> int:
        arena, offset = self.schedule.for_tokens(tokens).layout.locate(value, device, tokens)
        return self._blocks[arena].address + offset

    def _host_bytes(self, arena: str, offset: int, nbytes: int) -> np.ndarray:
        block = self._blocks[arena]
        assert isinstance(block, HostBlock)
        return block.array[offset : offset + nbytes]

    def _build(self, variant: Variant) -> Pass:
        if variant.kernels and not self._eager:
            raise WorkbenchError("your own kernels need mode='eager': in replay, ops are fused and recorded")
        schedule, repeated = self.schedule.for_tokens(variant.tokens), variant.tokens == 1 and not self._eager
        stages, stream_numbers = [], count()
        for segment in schedule.segments:
            if work := list(self._work(segment, variant, stream_numbers)):
                # A trace can only name an op by its range, or by its place in a graph.
                stepwise = self._eager or (variant.traced and not (repeated and segment.device != CPU))
                stages.append(Stage(self.residences[segment.device].runner, work, stepwise))
        if variant.kernels and variant.with_logits:
            warn_of_unused(variant.kernels, [label for stage in stages for label, _ in stage.work])
        prefills = [old for old in self._passes if old.tokens > 1]
        if len(prefills) >= _PREFILL_VARIANTS_KEPT:
            del self._passes[prefills[0]]
        ids, logits = (
            self._host_bytes(*schedule.layout.slots[value, CPU], value.nbytes(variant.tokens))
            for value in (schedule.program.tokens, schedule.program.logits)
        )
        self._passes[variant] = Pass(
            Routine(stages, repeated, self._eager), ids.view(np.int32), logits.view(np.float32)
        )
        return self._passes[variant]

    def _work(self, segment: Segment, variant: Variant, stream_numbers: Iterator[int]) -> Iterator[Item]:
        device, tokens, home = segment.device, variant.tokens, self.residences[segment.device]
        weights = dict(home.weights)
        at = Addresses(
            partial(self._address, device, tokens), weights, home.state, home.capacity, home.scratch["workspace"]
        )
        for step in segment.steps:
            op = step.op if isinstance(step, WeightStream) else step
            if (op.value if isinstance(op, Transfer) else op.outputs[0]).last_only and not variant.with_logits:
                continue
            if isinstance(step, Transfer):
                host, nbytes = self._address(CPU, tokens, step.value), step.value.nbytes(tokens)
                ends = (at.value(step.on_gpu), host) if step.direction == "h2d" else (host, at.value(step.on_gpu))
                yield (
                    transfer_label(step.direction, step.kind, device, nbytes, step.layer),
                    Copy(step.direction, *ends, nbytes),
                )
            elif isinstance(step, WeightStream):
                slot_bytes = home.scratch_bytes["streamed weights"] // STREAM_SLOTS
                slot = home.scratch["streamed weights"] + next(stream_numbers) % STREAM_SLOTS * slot_bytes
                addresses = accumulate((round_up(tensor.nbytes, ALIGNMENT) for tensor in step.tensors), initial=slot)
                targets = tuple(zip(step.tensors, addresses, strict=False))
                weights.update((tensor, Resident(address, None)) for tensor, address in targets)
                yield from self._stream(step, targets, home, tokens)
            else:
                label = self._label(step, segment, tokens)
                theirs = substitute(variant.kernels, step, label, tokens, at, home.runner.queue)
                yield theirs or (label, lower(step, tokens, at))

    def _stream(
        self, step: WeightStream, targets: tuple[tuple[Tensor, int], ...], home: Residence, tokens: int
    ) -> Iterator[Item]:
        *choice, (_, _, nbytes) = step.copies(tokens)
        op, chosen = step.op, None
        if choice and isinstance(op, Experts):
            chosen = self._host_bytes(_CHOICES, 0, choice[0][2]).view(np.float32)
            ids = self._address(home.device, tokens, op.inputs[-1]) + op.routing.width * VALUE_BYTES
            label = transfer_label("d2h", "activation", home.device, chosen.nbytes, op.layer)
            yield label, Copy("d2h", chosen.ctypes.data, ids, chosen.nbytes)
        work = WeightCopy(targets, chosen)
        yield transfer_label("h2d", "weight", home.device, nbytes, op.layer, home.backend.count_copies(work)), work

    def _label(self, op: Op, segment: Segment, tokens: int) -> Label:
        label = op_label(op, segment.device, tokens)
        if segment.device == CPU:
            return (
                replace(label, reason=fallback_reason(op, self.schedule.placement, tokens))
                if self.schedule.gpu
                else label
            )
        widened = [weight.dtype.lower() for weight in op.weights if isinstance(weight, Widened)]
        held = "stream" if op in segment.streams else widened[0] if widened else "resident" * bool(op.weights)
        return replace(label, residency="naive" if segment.naive else held)

    def close(self) -> None:
        self._passes.clear()
        self._closing.close()
        self._blocks.clear()
