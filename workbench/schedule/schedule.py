"""The Schedule: everything about a run that is known before it starts."""

from dataclasses import dataclass

from ..device_names import CPU
from ..model import Tensor
from ..opset import Attention, KVSpec, Op
from ..placement import Placement
from ..program import Program
from ..units import round_up
from .arenas import PINNED, Layout, lay_out, workspace_bytes
from .assign import assign_devices
from .fuse import fuse
from .segments import Segment, Transfer, cut_segments

CONTEXT_PADDING = 256  # as in llama.cpp, so that caches have the same size there


@dataclass(frozen=True)
class Buffer:
    device: str
    kind: str  # "weight", "kv", "scratch" or "runtime"
    layer: int | None
    name: str
    bytes: int


@dataclass(frozen=True)
class Schedule:
    program: Program
    segments: list[Segment]
    layout: Layout
    capacity: int  # positions in each KV cache
    batch: int

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(segment.device for segment in self.segments))

    @property
    def gpu(self) -> str | None:
        return next((device for device in self.devices if device != CPU), None)

    def ops(self, device: str) -> list[Op]:
        return [op for segment in self.segments if segment.device == device for op in segment.ops]

    def tensors(self, device: str) -> dict[Tensor, int | None]:
        """The tensors that `device` holds, each with its layer, or None if layers share it."""
        layers: dict[Tensor, int | None] = {}
        for op in self.ops(device):
            for tensor in op.tensors:
                layers[tensor] = op.layer if layers.get(tensor, op.layer) == op.layer else None
        return layers

    def caches(self, device: str) -> list[KVSpec]:
        return [op.cache for op in self.ops(device) if isinstance(op, Attention)]

    def workspace_bytes(self, device: str) -> int:
        return max(workspace_bytes(op, self.batch) for op in self.ops(device))

    def transfers(self) -> list[Transfer]:
        """The copies of one pass that ends in logits."""
        return [step for segment in self.segments for step in segment.uploads + segment.downloads]

    def buffers(self) -> list[Buffer]:
        buffers = []
        for device in self.devices:
            for tensor, layer in self.tensors(device).items():
                buffers.append(Buffer(device, "weight", layer, tensor.name, tensor.nbytes))
            for cache in self.caches(device):
                buffers.append(Buffer(device, "kv", cache.layer, cache.name, cache.nbytes(self.capacity)))
            buffers.append(Buffer(device, "scratch", None, "workspace", self.workspace_bytes(device)))
        for arena, nbytes in self.layout.arenas.items():
            device, name = (CPU, "pinned activations") if arena == PINNED else (arena, "activations")
            buffers.append(Buffer(device, "scratch", None, name, nbytes))
        return buffers


def build_schedule(program: Program, placement: Placement, context: int, batch: int, fused: bool) -> Schedule:
    placed = list(zip(program.ops, assign_devices(program, placement), strict=True))
    segments = cut_segments(program, fuse(placed) if fused else placed)
    batch = min(batch, context)
    capacity = round_up(context, CONTEXT_PADDING)
    return Schedule(program, segments, lay_out(program, segments, batch), capacity, batch)
