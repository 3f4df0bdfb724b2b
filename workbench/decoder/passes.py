"""Turns a schedule's steps into the work of one kind of pass."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.args import EXCHANGE
from ..backends.base import Block, Copy, Fetch, HostBlock, Resident, WeightCopy
from ..backends.lowering import Addresses, lower
from ..backends.pinning import pinned_copies
from ..common.device_names import CPU
from ..common.units import round_up
from ..errors import WorkbenchWarning
from ..model import Tensor
from ..opset import Combine, Experts, Op, Route, Value
from ..opset.experts import MISSED
from ..opset.operands import VALUE_BYTES
from ..profile.labels import BY_KERNEL, naming_gpus, transfer_label
from ..runtime.routine import HostCall, LabelledWork, QueuedWork
from ..schedule import Schedule, Segment, Transfer
from ..schedule.arenas import ALIGNMENT
from ..schedule.schedule import STREAM_SLOTS, slot_bytes
from ..schedule.segments import CacheCopy, Step, WeightStream, shared_routings
from .cache_copies import cache_copy
from .choices import Choices
from .expert_homes import ExpertHomes
from .guesses import Guesses
from .op_labels import placed_label
from .overlap import SegmentWork
from .replay import Forced, Replay
from .residence import Residence
from .substitutes import Substitute

CHOICES = "choices"  # host memory for the experts that a token chose


class PassKind(NamedTuple):
    """All that makes one pass's routine differ from another's."""

    tokens: int
    with_logits: bool
    stamped: bool
    traced: bool
    substitutes: tuple[Substitute, ...]
    keeps_choices: bool
    forced: Forced | None


@dataclass(frozen=True)
class Arenas:
    """The memory behind a schedule's activations: a block for each device, and those that the GPUs share."""

    schedule: Schedule
    blocks: dict[str, Block]

    def address(self, device: str, tokens: int, value: Value) -> int:
        arena, offset = self.schedule.for_tokens(tokens).layout.locate(value, device, tokens)
        return self.blocks[arena].address + offset

    def host_bytes(self, arena: str, offset: int, nbytes: int) -> np.ndarray:
        block = self.blocks[arena]
        assert isinstance(block, HostBlock)
        return block.array[offset : offset + nbytes]

    def host_array(self, value: Value, tokens: int, dtype: type) -> np.ndarray:
        arena, offset = self.schedule.for_tokens(tokens).layout.slots[value, CPU]
        return self.host_bytes(arena, offset, value.nbytes(tokens)).view(dtype)


@dataclass
class PassBuilder:
    """The last four are given only where the kind of pass, or an expert cache, needs them."""

    kind: PassKind
    is_eager: bool
    arenas: Arenas
    residences: dict[str, Residence]
    pinned: set[Tensor]
    pins: list[Block]  # the pages of those
    homes: ExpertHomes | None
    choices: Choices | None
    replay: Replay | None
    guesses: Guesses | None

    def __post_init__(self) -> None:
        self._schedule = self.arenas.schedule
        self._segments = self._schedule.for_tokens(self.kind.tokens).segments
        self._shared = set(shared_routings(self._segments))
        self._stream_slots = dict.fromkeys(self.residences, STREAM_SLOTS - 1)  # the one that was filled last
        self._used_substitutes: set[Substitute] = set()

    @property
    def is_repeated(self) -> bool:
        return self.kind.tokens == 1 and not self.is_eager

    def segments(self) -> list[SegmentWork]:
        kind, names_gpus = self.kind, len(self._schedule.gpus) > 1
        on_gpu = [segment for segment in self._segments if segment.device != CPU]
        built = []
        for segment in self._segments:
            entries = list(self._segment_work(segment))
            if self.homes and segment is on_gpu[0]:
                entries.insert(0, (None, self.homes.table_upload(is_for_token=kind.tokens == 1)))
            if self.homes and segment is on_gpu[-1] and kind.tokens == 1:
                entries.append((None, self.homes.admission()))  # last, since all that follows it waits for it
            if not entries:
                continue
            work = [(naming_gpus(label) if names_gpus else label, item) for _, (label, item) in entries]
            # A trace can only name an op by its range, or by its place in a graph.
            is_graph = self.is_repeated and segment.device != CPU
            stepwise = self.is_eager or (kind.traced and not is_graph)
            runner = self.residences[segment.device].runner
            queued = QueuedWork(runner, work, stepwise, names_gpus, before=self._claims(segment))
            built.append((segment, queued, [step for step, _ in entries]))
        for substitute in kind.substitutes:
            if kind.with_logits and substitute not in self._used_substitutes:
                message = f"{substitute} fits no op of this model in this placement"
                warnings.warn(message, WorkbenchWarning, stacklevel=6)
        return built

    def _runs(self, step: Step) -> bool:
        return self.kind.with_logits or not _is_only_for_logits(step)

    def _claims(self, segment: Segment) -> list[HostCall]:
        claims, tokens = [], self.kind.tokens
        for op in segment.ops:
            if self.homes and isinstance(op, Combine) and op.share == MISSED and self._runs(op):
                routed = self.arenas.address(CPU, tokens, op.inputs[1])
                claims.append(self.homes.claim(op.routing, routed, op.inputs[1].rows(tokens), uses_link=tokens == 1))
        return claims

    def _segment_work(self, segment: Segment) -> Iterator[tuple[Step | None, LabelledWork]]:
        device, tokens, home = segment.device, self.kind.tokens, self.residences[segment.device]
        weights = dict(home.weights)  # streamed ones are added as they get their slot
        if self.homes and device != CPU:
            weights |= self.homes.weights
        state = dict(home.state)  # borrowed caches likewise
        at = Addresses(
            value=partial(self.arenas.address, device, tokens),
            weights=weights,
            state=state,
            capacity=home.capacity,
            workspace=home.scratch["workspace"],
        )
        for step in segment.steps:
            if not self._runs(step):
                continue
            if isinstance(step, Transfer):
                nbytes = step.value.nbytes(tokens)
                on_host, on_gpu = self.arenas.address(CPU, tokens, step.value), at.value(step.on_gpu)
                label = transfer_label(step.direction, step.kind, device, nbytes, step.layer)
                label = replace(label, source=step.source, target=step.target)
                yield step, (label, Copy.between(step.direction, on_host, on_gpu, nbytes))
            elif isinstance(step, WeightStream):
                self._stream_slots[device] = (self._stream_slots[device] + 1) % STREAM_SLOTS
                targets = _stream_targets(step, self._latest_slot(home))
                weights.update((tensor, Resident(address, None)) for tensor, address in targets)
                yield from ((step, work) for work in self._stream(step, targets, home))
            elif isinstance(step, CacheCopy):
                # The latest slot is free once the op before has ended, and the next weights go to the other one.
                cache = step.op.cache
                state[cache] = self._latest_slot(home) + slot_bytes(segment.streams.get(step.op))
                yield step, cache_copy(step, tokens, self.residences[CPU].state[cache], state[cache], home)
            else:
                own, *following = self._op_work(step, segment, at)
                yield step, own
                yield from ((None, work) for work in following)

    def _latest_slot(self, home: Residence) -> int:
        size = home.scratch_bytes["streamed weights"] // STREAM_SLOTS
        return home.scratch["streamed weights"] + self._stream_slots[home.device] * size

    def _op_work(self, op: Op, segment: Segment, at: Addresses) -> Iterator[LabelledWork]:
        tokens, homes = self.kind.tokens, self.homes
        label = placed_label(op, segment, self._schedule, tokens)
        if homes and isinstance(op, Experts | Combine) and op.routing in homes.pool.index_of:
            yield homes.sharing(op, label, lower(op, tokens, at), tokens, is_staged=op.routing not in self._shared)
        elif isinstance(op, Route):
            routed, call = at.value(op.outputs[0]), lower(op, tokens, at)
            if self.replay:
                self.replay.force(op, call, tokens)
            yield from self.choices.keeping(op, routed, label, call) if self.choices else [(label, call)]
            if homes and op.routing in homes.pool.index_of:
                yield from homes.after_route(op, routed, tokens, is_staged=op.routing not in self._shared)
        else:
            for substitute in self.kind.substitutes:
                if work := substitute.work_for(op, label, tokens, at, self.residences[segment.device].runner.queue):
                    self._used_substitutes.add(substitute)
                    yield work
                    return
            call = lower(op, tokens, at)
            yield self.guesses.with_guess(op, label, call, at) if self.guesses else (label, call)

    def _stream(
        self, stream: WeightStream, targets: tuple[tuple[Tensor, int], ...], home: Residence
    ) -> Iterator[LabelledWork]:
        """Yield the copy of an op's weights; for one token's experts, first the copy that tells which they are."""
        op, chosen, tokens = stream.op, None, self.kind.tokens
        if isinstance(op, Experts) and (count := stream.chosen_experts(tokens)):
            chosen = self.arenas.host_bytes(CHOICES, 0, count * VALUE_BYTES).view(np.float32)
            expert_numbers = self.arenas.address(home.device, tokens, op.inputs[-1]) + op.routing.width * VALUE_BYTES
            label = transfer_label("d2h", "activation", home.device, chosen.nbytes, op.layer)
            yield label, Copy("d2h", chosen.ctypes.data, expert_numbers, chosen.nbytes)
        elif self.pinned.issuperset(stream.tensors):
            yield self._pinned_stream(stream, targets, home)
            return
        work = WeightCopy(targets, chosen)
        copies = home.backend.count_copies(work)
        yield transfer_label("h2d", "weight", home.device, stream.nbytes(tokens), op.layer, copies), work

    def _pinned_stream(
        self, stream: WeightStream, targets: tuple[tuple[Tensor, int], ...], home: Residence
    ) -> LabelledWork:
        """The GPU's copy engine is faster and takes no SMs, but only a kernel can put the bytes into another order."""
        backend, nbytes = home.backend, stream.nbytes(self.kind.tokens)
        label = transfer_label("h2d", "weight", home.device, nbytes, stream.op.layer, len(targets))
        if all(map(backend.keeps_file_order, stream.tensors)):
            copies = tuple(copy for tensor, address in targets for copy in pinned_copies(tensor, address, self.pins))
            return replace(label, copies=len(copies)), Fetch(copies)
        fetches = (EXCHANGE.FetchTensorArgs(backend.stack(tensor), address) for tensor, address in targets)
        return replace(label, impl=BY_KERNEL), Fetch(tuple(backend.exchange_call("fetch_tensor", a) for a in fetches))


def _is_only_for_logits(step: Step) -> bool:
    if isinstance(step, Transfer):
        return step.value.last_only
    op = step.op if isinstance(step, WeightStream | CacheCopy) else step
    return op.outputs[0].last_only


def _stream_targets(stream: WeightStream, address: int) -> tuple[tuple[Tensor, int], ...]:
    """Return each of the stream's tensors with its place in the slot at `address`."""
    targets = []
    for tensor in stream.tensors:
        targets.append((tensor, address))
        address += round_up(tensor.nbytes, ALIGNMENT)
    return tuple(targets)
