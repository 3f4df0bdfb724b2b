"""Binds a Schedule to memory, and runs its passes."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backends.base import Block
from ..common.device_names import CPU
from ..errors import OutOfMemoryError, WorkbenchError, WorkbenchWarning
from ..model import Tensor
from ..opset.limits import MAX_EXPERTS
from ..opset.operands import VALUE_BYTES
from ..profile import timers
from ..runtime.routine import Routine
from ..schedule import Schedule
from ..schedule.arenas import PINNED
from ..schedule.expert_cache import ExpertPool
from ..schedule.segments import shared_routings
from .budgets import Budgets, budget_of
from .choices import Choices, routings_of
from .expert_cache import ExpertCache
from .expert_homes import ExpertHomes
from .guesses import Guesses
from .link_share import counts_for_share, measured_counts
from .overlap import Overlap, can_overlap
from .passes import CHOICES, Arenas, PassBuilder, PassKind
from .replay import Replay
from .residence import Residence
from .substitutes import in_use
from .tenancy import Tenancy

_PREFILL_KINDS_KEPT = 8


class _PreparedPass(NamedTuple):
    """The arrays keep their memory alive, so they stay safe to read after `close`."""

    routine: Routine
    ids: np.ndarray
    logits: np.ndarray
    overlap: Overlap | None
    shared_blocks: list[int] | None  # of an offloaded prefill: the cached blocks in which the CPU has a share


class Engine:
    def __init__(self, schedule: Schedule, eager: bool, threads: int, vram: Budgets, pin: bool = True) -> None:
        self.schedule, self._eager = schedule, eager
        self.residences: dict[str, Residence] = {}
        self.pinned: set[Tensor] = set()
        self.unpinned: set[Tensor] = set() if pin else schedule.pinned_weights()  # although the schedule has them so
        self.cache: ExpertCache | None = None
        self.is_replaying = False
        self._passes: dict[PassKind, _PreparedPass] = {}
        self._arenas = Arenas(schedule, {})
        self._pins: list[Block] = []
        self._homes: ExpertHomes | None = None
        self._overlap: Overlap | None = None
        with ExitStack() as undo:
            undo.callback(self._pins.clear)  # once nothing reads them any more
            # Any GPU may refuse, so all are asked before anything is uploaded.
            for gpu in schedule.gpus:
                self.residences[gpu] = Residence(schedule, gpu, threads, budget_of(gpu, vram))
                undo.callback(self.residences[gpu].close)
            if CPU in schedule.devices:
                self.residences[CPU] = Residence(schedule, CPU, threads, None)
                undo.callback(self.residences[CPU].close)
            blocks = self._arenas.blocks
            for device, home in self.residences.items():
                home.load()
                blocks[device] = home.block
            if schedule.gpu:  # all GPUs share these
                allocate_host = self.residences[schedule.gpu].backend.allocate_host
                blocks[PINNED] = allocate_host(schedule.arena_bytes(PINNED))
                blocks[CHOICES] = allocate_host(MAX_EXPERTS * VALUE_BYTES)
            if schedule.pool:
                self._open_cache(schedule.pool)
            self._closing = undo.pop_all()

    def _pin(self, tensors: list[Tensor]) -> str | None:
        """Pin the tensors in place, or return why not."""
        self.unpinned.update(tensors)
        if not all(tensor.mapped for tensor in tensors):
            return "they are not read from a file as they are"
        try:
            self._pins += self.residences[self.schedule.gpus[0]].backend.pin(tensors)
        except OutOfMemoryError as error:
            return str(error)
        self.pinned.update(tensors)
        self.unpinned.difference_update(tensors)
        return None

    def _pin_streamed(self, schedule: Schedule, tokens: int) -> None:
        """Where that is refused, the weights go through a ring of pinned buffers."""
        streams = [s for segment in schedule.segments for s in segment.streams.values() if not s.chosen_experts(tokens)]
        tensors = {tensor for stream in streams for tensor in stream.tensors if tensor.mapped} - self.pinned
        if tensors and self.unpinned.isdisjoint(tensors):
            self._pin(list(tensors))

    def _open_cache(self, pool: ExpertPool) -> None:
        gpu = self.residences[pool.gpu]
        if self.unpinned.isdisjoint(pool.matrices) and (refusal := self._pin(list(pool.matrices))):
            message = (
                f"the experts cannot be pinned: {refusal}. The cache still works, but the devices take turns, the CPU "
                "computes every miss, and uploads are slower"
            )
            warnings.warn(message, WorkbenchWarning, stacklevel=4)
        self._homes = homes = ExpertHomes(pool, gpu, is_pinned=self.pinned.issuperset(pool.matrices))
        if homes.is_pinned:
            if (cpu_share := self.schedule.placement.moe_cache_cpu_share) is None:
                homes.link_counts[:] = measured_counts(self.schedule, homes, self.residences[CPU], gpu)
            else:
                homes.link_counts[:] = counts_for_share(cpu_share, pool.used)
            if not self._eager and can_overlap(self.schedule.segments):
                self._overlap = Overlap(gpu, Guesses(self.schedule, homes, gpu, self.residences[CPU]))
        self._tenancy = Tenancy(homes)
        self.cache = ExpertCache(homes, self._tenancy)

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.schedule.program, self.residences[self.schedule.gpu or CPU].backend)

    @cached_property
    def replay(self) -> Replay:
        batch = max(variant.batch for variant in self.schedule.variants)
        return Replay(routings_of(self.schedule.program), batch, self.residences[self.schedule.gpu or CPU].backend)

    def run(
        self, ids: np.ndarray | list[int], position: int, with_logits: bool, keeps_choices: bool = False
    ) -> np.ndarray:
        """Run one pass over at most a batch of tokens, and return the buffer that gets the last one's logits.

        With `keeps_choices`, a pass over one token with its logits leaves the experts that it chose in `choices`.
        """
        state, tokens, cache = timers.state, len(ids), self.cache
        kind = PassKind(
            tokens=tokens,
            with_logits=with_logits or (tokens == 1 and cache is not None),  # its policy needs the last block's choices
            stamped=state.profile is not None,
            traced=state.capture is not None,
            substitutes=in_use.substitutes,
            keeps_choices=keeps_choices,
            forced=self.replay.forced if self.is_replaying else None,
        )
        if self._overlap:
            self._overlap.settle()
        ready = self._passes.get(kind) or self._prepare(kind)
        with timers.span("token" if tokens == 1 else "chunk", "token", position):
            ready.ids[:] = ids
            if self.is_replaying:
                self.replay.before_pass(tokens)
            if cache:
                cache.before_pass(ready.shared_blocks)
            if ready.overlap:
                ready.overlap.before_token()
            ready.routine.run(position)
            if ready.overlap:
                ready.overlap.after_token()
            if cache and tokens == 1:
                cache.after_token()
        return ready.logits

    def _prepare(self, kind: PassKind) -> _PreparedPass:
        if kind.substitutes and not self._eager:
            raise WorkbenchError("your own kernels need mode='eager': in replay, ops are fused and recorded")
        schedule, homes = self.schedule.for_tokens(kind.tokens), self._homes
        self._pin_streamed(schedule, kind.tokens)
        overlap = self._overlap if kind.tokens == 1 else None
        builder = PassBuilder(
            kind=kind,
            is_eager=self._eager,
            arenas=self._arenas,
            residences=self.residences,
            pinned=self.pinned,
            pins=self._pins,
            homes=homes,
            choices=self.choices if kind.keeps_choices else None,
            replay=self.replay if kind.forced else None,
            guesses=overlap.guesses if overlap else None,
        )
        segments = builder.segments()
        queued = [each for _, each, _ in segments]
        if overlap:
            queued = overlap.rearranged(segments, self._tenancy.closing())
        elif homes and kind.tokens == 1:
            queued[-1] = replace(queued[-1], after=[self._tenancy.closing()])
        if homes and schedule is self.schedule:
            publishing = self._tenancy.publishing(admits=kind.tokens == 1)
            queued[0] = replace(queued[0], before=[publishing, *queued[0].before])
        routine = Routine(
            queued,
            builder.is_repeated,
            by_layer=self._eager,
            counts=homes.counts if homes else None,
            cancel=overlap.cancel if overlap else None,
        )
        shared_blocks = None
        if homes and schedule is not self.schedule:
            shared_blocks = [homes.pool.index_of[routing] for routing in shared_routings(schedule.segments)]

        prefills = [old for old in self._passes if old.tokens > 1]
        if len(prefills) >= _PREFILL_KINDS_KEPT:
            del self._passes[prefills[0]]
        self._passes[kind] = _PreparedPass(
            routine=routine,
            ids=self._arenas.host_array(schedule.program.tokens, kind.tokens, np.int32),
            logits=self._arenas.host_array(schedule.program.logits, kind.tokens, np.float32),
            overlap=overlap,
            shared_blocks=shared_blocks,
        )
        return self._passes[kind]

    def close(self) -> None:
        if self._overlap:
            self._overlap.settle()
        self._passes.clear()
        self._closing.close()
        self.pinned.clear()
        self._arenas.blocks.clear()
