"""The Schedule: everything about a run that is known before it starts."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..common.device_names import CPU
from ..common.units import round_up
from ..model import Tensor
from ..model.widened import Widened
from ..opset import CacheOrState, KVSpec, Op, Route, Routing
from ..opset.operands import VALUE_BYTES
from ..opset.workspace import workspace_bytes
from ..placement import Placement
from ..program import Program
from .arenas import ALIGNMENT, PINNED, Layout, lay_out
from .assign import assign
from .borrowing import borrowable_caches
from .expert_cache import ExpertPool, expert_pool, share_experts, with_experts_on_gpu
from .fuse import fuse
from .residency import CONTEXT_PADDING, with_storage
from .segments import PredictedCopy, Segment, Transfer, WeightStream, cut_segments

STREAM_SLOTS = 2  # one is read by an op while the next op's weights arrive in the other


@dataclass(frozen=True)
class Buffer:
    device: str
    kind: str  # "weight", "kv", "state", "expert cache", "scratch" or "runtime"
    layer: int | None
    name: str
    bytes: int
    pinned: bool = False  # of host memory; a streamed weight is from its first use


@dataclass(frozen=True)
class Schedule:
    """From `placement.offload_batch` tokens up, a pass follows `offloaded` instead, if there is one.

    The two share their memory, and the methods that describe memory cover both.
    """

    program: Program
    placement: Placement
    segments: list[Segment]
    layout: Layout
    capacity: int  # positions in each KV cache that has no window
    batch: int  # the most tokens that `segments` are run on
    offloaded: Schedule | None = None
    pool: ExpertPool | None = None  # of the expert cache

    def for_tokens(self, tokens: int) -> Schedule:
        return self.offloaded if self.offloaded and tokens > self.batch else self

    def transfers(self) -> list[Transfer]:
        """The activations that cross in a decode step."""
        return [step for segment in self.segments for step in segment.uploads + segment.downloads]

    def copies(self, tokens: int, gpu: str | None = None) -> list[PredictedCopy]:
        """The direction, kind and bytes of all that crosses in a pass over `tokens` that ends in logits.

        With `gpu`, only what crosses its link.
        """
        segments = [segment for segment in self.for_tokens(tokens).segments if gpu in (None, segment.device)]
        steps = [step for segment in segments for step in segment.steps]
        return [copy for step in steps if not isinstance(step, Op) for copy in step.copies(tokens)]

    @property
    def variants(self) -> list[Schedule]:
        return [self, self.offloaded] if self.offloaded else [self]

    @cached_property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(segment.device for variant in self.variants for segment in variant.segments))

    @cached_property
    def gpus(self) -> list[str]:
        """The GPUs that run anything, in the placement's order."""
        return [gpu for gpu in self.placement.named_gpus if gpu in self.devices]

    @property
    def gpu(self) -> str | None:
        return self.gpus[0] if self.gpus else None

    def _segments(self, device: str) -> Iterator[Segment]:
        return (segment for variant in self.variants for segment in variant.segments if segment.device == device)

    def ops(self, device: str) -> list[Op]:
        return [op for segment in self._segments(device) for op in segment.ops]

    def streams(self, device: str) -> list[WeightStream]:
        return [stream for segment in self._segments(device) for stream in segment.streams.values()]

    def tensors(self, device: str) -> dict[Tensor, int | None]:
        """The tensors that `device` holds, each with its layer, or None if layers share it."""
        streamed = {tensor: s.op.layer for gpu in self.devices for s in self.streams(gpu) for tensor in s.tensors}
        layers: dict[Tensor, int | None] = dict(streamed) if device == CPU else {}
        pooled = self.pool.matrices if self.pool else {}
        for op in self.ops(device):
            for tensor in op.tensors:
                if device == CPU or (tensor not in streamed and tensor not in pooled):
                    layers[tensor] = op.layer if layers.get(tensor, op.layer) == op.layer else None
        return layers

    def pinned_weights(self) -> set[Tensor]:
        """The host's weights that a GPU reads where they lie, if the system allows it."""
        streamed = (weight for gpu in self.gpus for stream in self.streams(gpu) for weight in stream.op.weights)
        return {weight for weight in streamed if not isinstance(weight, Widened)}.union(
            self.pool.matrices if self.pool else ()
        )

    def caches(self, device: str) -> list[CacheOrState]:
        """The KV caches and recurrent states that `device` holds."""
        used = dict.fromkeys(op.cache_or_state for op in self.ops(device) if op.cache_or_state)
        return [cache for cache in used if device == CPU or cache not in self.borrowed]

    @cached_property
    def borrowed(self) -> set[CacheOrState]:
        """The host's caches that a GPU copies in an offloaded prefill. They are pinned."""
        return {op.cache for variant in self.variants for segment in variant.segments for op in segment.borrowers}

    def routers(self, device: str) -> list[Routing]:
        return list(dict.fromkeys(op.routing for op in self.ops(device) if isinstance(op, Route)))

    def arena_bytes(self, arena: str) -> int:
        return max(variant.layout.arenas.get(arena, 0) for variant in self.variants)

    def scratch(self, device: str) -> dict[str, int]:
        """The sizes of a device's scratch buffers, activations first."""
        needs = [(op, v.batch) for v in self.variants for s in v.segments if s.device == device for op in s.ops]
        slots = [slot_bytes(stream) for stream in self.streams(device)]
        for segment in self._segments(device):  # a borrowed cache lies behind the weights that are streamed for its op
            slots += [
                slot_bytes(segment.streams.get(op)) + round_up(op.cache.nbytes(self.capacity), ALIGNMENT)
                for op in segment.borrowers
            ]
        return {
            "activations": self.arena_bytes(device),
            "workspace": max(workspace_bytes(op, tokens) for op, tokens in needs),
            "streamed weights": STREAM_SLOTS * max(slots, default=0),
            "expert use": sum(routing.experts for routing in self.routers(device)) * VALUE_BYTES,
        }

    def cache_buffers(self, device: str) -> list[Buffer]:
        buffers = []
        for cache in self.caches(device):
            kind = "kv" if isinstance(cache, KVSpec) else "state"
            nbytes = cache.allocated_bytes(self.capacity)
            buffers.append(Buffer(device, kind, cache.layer, cache.name, nbytes, pinned=cache in self.borrowed))
        return buffers

    def buffers(self) -> list[Buffer]:
        buffers, pinned = [], self.pinned_weights()
        for device in self.devices:
            for tensor, layer in self.tensors(device).items():
                is_pinned = device == CPU and tensor in pinned
                buffers.append(Buffer(device, "weight", layer, tensor.name, tensor.nbytes, is_pinned))
            buffers += self.cache_buffers(device)
            buffers += [
                Buffer(device, "scratch", None, name, size) for name, size in self.scratch(device).items() if size
            ]
        if pool := self.pool:
            buffers.append(Buffer(pool.gpu, "expert cache", None, f"{pool.slots:,} slots", pool.nbytes))
        if self.gpu:
            buffers.append(Buffer(CPU, "scratch", None, "pinned activations", self.arena_bytes(PINNED), pinned=True))
        return buffers


def slot_bytes(stream: WeightStream | None) -> int:
    return sum(round_up(tensor.nbytes, ALIGNMENT) for tensor in stream.tensors) if stream else 0


def build_schedule(
    program: Program,
    placement: Placement,
    context: int,
    batch: int,
    fused: bool,
    expert_cache: bool = False,
    borrows_caches: bool = False,
) -> Schedule:
    """The last two are for our engine. Whoever prices llama.cpp adds its own ways to the schedule without them.

    With `expert_cache`, the placement's cache is in the schedule. With `borrows_caches`, an offloaded prefill attends
    on the GPU where it can.
    """
    batch, capacity = min(batch, context), round_up(context, CONTEXT_PADDING)
    program = with_storage(program, placement, capacity, batch)
    threshold = placement.offload_batch
    pool = expert_pool(program, placement) if expert_cache else None
    if pool:
        pool = replace(pool, is_offloading=threshold is not None and batch >= threshold)

    def variant(offload_to: str | None, most_tokens: int, borrowed: Collection[KVSpec] = ()) -> Schedule:
        chosen = assign(program, placement, offload_to, borrowed)
        placed, streamed = list(zip(program.ops, chosen.devices, strict=True)), chosen.streamed
        if pool:
            placed = with_experts_on_gpu(pool, placed)
            streamed = streamed - {
                t for op in program.ops if op.weights and op.weights[0] in pool.matrices for t in op.tensors
            }
        if fused:
            placed = fuse(placed, chosen.naive, streamed)
        if pool:
            placed = share_experts(pool, placed, is_offloaded=offload_to is not None)
        segments = cut_segments(program, placed, streamed, chosen.naive, borrowed)
        layout = lay_out(program, segments, most_tokens)
        return Schedule(program, placement, segments, layout, capacity, most_tokens, pool=pool)

    plain = variant(None, batch)
    if plain.gpu is None or threshold is None or batch < threshold:
        return plain
    # As in llama.cpp, the first card of -dev gets all that is offloaded, even if it has no layers.
    gpu = placement.gpu if placement.gpus else plain.gpu
    borrowed: set[KVSpec] = set()
    if borrows_caches and threshold > 1:  # a single token's attention reads its cache before the op ahead has ended
        borrowed = borrowable_caches(plain.ops(CPU), capacity, pool.matrices if pool else ())
        borrowed = {cache for cache in borrowed if placement.layer_device(cache.layer, program.blocks) in (CPU, gpu)}
    offloaded = variant(gpu, batch, borrowed)
    if _count_streams(offloaded) == _count_streams(plain) and not pool:
        return plain
    return replace(
        plain, layout=lay_out(program, plain.segments, threshold - 1), batch=threshold - 1, offloaded=offloaded
    )


def _count_streams(schedule: Schedule) -> int:
    return sum(len(segment.streams) for segment in schedule.segments)
