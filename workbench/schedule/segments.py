"""Cuts placed ops into runs on one device, and adds the copies between them."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field, replace

from ..common.device_names import CPU
from ..model import Tensor
from ..opset import Attention, Combine, Experts, KVSpec, Op, Routing, Value
from ..opset.experts import MISSED
from ..opset.operands import VALUE_BYTES
from ..program import Program

PredictedCopy = tuple[str, str, int]  # direction, kind and bytes


@dataclass(frozen=True)
class Transfer:
    """One copy between a GPU and pinned memory, of a value that `source` made and `target` needs.

    From one GPU to another there are two with the same ends: a download and an upload. A value is downloaded only
    once, for the first device that needs it.
    """

    value: Value
    direction: str  # "h2d" or "d2h"
    kind: str  # "activation" or "logits"
    layer: int | None  # of the op that needs the value
    twin: Value | None = None  # what the value is called on the GPU, if it is not to outlive one op
    _: KW_ONLY
    source: str
    target: str

    @property
    def gpu(self) -> str:
        """The GPU whose link carries this copy."""
        return self.source if self.direction == "d2h" else self.target

    @property
    def on_gpu(self) -> Value:
        return self.twin or self.value

    def copies(self, tokens: int) -> list[PredictedCopy]:
        return [(self.direction, self.kind, self.value.nbytes(tokens))]


@dataclass(frozen=True)
class WeightStream:
    """The weights of the op after it, which are not resident."""

    op: Op
    tensors: tuple[Tensor, ...]

    def chosen_experts(self, tokens: int) -> int:
        """For one token the host learns which experts are needed and sends just those. 0 means everything."""
        return self.op.routing.used if isinstance(self.op, Experts) and self.op.inputs[0].rows(tokens) == 1 else 0

    def nbytes(self, tokens: int) -> int:
        if chosen := self.chosen_experts(tokens):
            return sum(tensor.nbytes // tensor.shape[0] * chosen for tensor in self.tensors)
        return sum(tensor.nbytes for tensor in self.tensors)

    def copies(self, tokens: int) -> list[PredictedCopy]:
        weights = "h2d", "weight", self.nbytes(tokens)
        if chosen := self.chosen_experts(tokens):
            return [("d2h", "activation", chosen * VALUE_BYTES), weights]
        return [weights]


@dataclass(frozen=True)
class CacheCopy:
    """Rows of a cache on the host, over which a GPU attends: first those that the op reads, then those that it adds."""

    op: Attention
    direction: str

    def copies(self, tokens: int) -> list[PredictedCopy]:
        """At position 0, where there is nothing to read."""
        return [(self.direction, "kv", self.op.cache.nbytes(1) * tokens if self.direction == "d2h" else 0)]


Step = Op | Transfer | WeightStream | CacheCopy


@dataclass
class Segment:
    """A GPU segment owns its copies: uploads of activations come first, and downloads last."""

    device: str
    naive: bool = False  # one op, which keeps nothing on the GPU
    ops: list[Op] = field(default_factory=list)
    uploads: list[Transfer] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    streams: dict[Op, WeightStream] = field(default_factory=dict)
    borrowers: list[Attention] = field(default_factory=list)  # the ops whose caches are on the host

    @property
    def steps(self) -> list[Step]:
        body: list[Step] = []
        for op in self.ops:
            if op in self.streams:
                body.append(self.streams[op])
            if isinstance(op, Attention) and op in self.borrowers:
                body += [CacheCopy(op, "h2d"), op, CacheCopy(op, "d2h")]
            else:
                body.append(op)
        return [*self.uploads, *body, *self.downloads]


def shared_routings(segments: list[Segment]) -> list[Routing]:
    """Return those of the cached blocks whose misses the CPU computes in these segments."""
    ops = (op for segment in segments for op in segment.ops)
    return [op.routing for op in ops if isinstance(op, Combine) and op.share == MISSED]


def cut_segments(
    program: Program,
    placed: list[tuple[Op, str]],
    streamed: Collection[Tensor] = (),
    naive: Collection[Op] = (),
    borrowed: Collection[KVSpec] = (),
) -> list[Segment]:
    segments: list[Segment] = []
    made_on = {program.tokens: CPU}
    copied: set[tuple[Value, str]] = set()

    def is_on(value: Value, device: str) -> bool:
        return made_on[value.base] == device or (value, device) in copied or (value.base, device) in copied

    def bring(value: Value, target: str, kind: str, layer: int | None) -> None:
        source = made_on[value.base]
        if not is_on(value, CPU):
            last = next(segment for segment in reversed(segments) if segment.device == source and not segment.naive)
            last.downloads.append(Transfer(value, "d2h", kind, layer, source=source, target=target))
            copied.add((value, CPU))
        if target != CPU:
            segments[-1].uploads.append(Transfer(value, "h2d", kind, layer, source=source, target=target))
            copied.add((value, target))

    for op, device in placed:
        if not segments or segments[-1].naive or op in naive or segments[-1].device != device:
            segments.append(Segment(device, op in naive))
        segment, home = segments[-1], CPU if op in naive else device
        for value in op.inputs:
            if not is_on(value, home):
                bring(value, home, "activation", op.layer)
        for value in op.outputs:
            made_on[value] = home
        if segment.naive:
            op = _round_trip(op, segment, program)
        segment.ops.append(op)
        if isinstance(op, Attention) and op.cache in borrowed:
            segment.borrowers.append(op)
        if absent := tuple(t for t in op.tensors if device != CPU and (segment.naive or t in streamed)):
            segment.streams[op] = WeightStream(op, absent)
    if not is_on(program.logits, CPU):
        bring(program.logits, CPU, "logits", None)
    return segments


def _round_trip(op: Op, segment: Segment, program: Program) -> Op:
    twins = {value: Value(value.name, value.width, value.last_only) for value in op.inputs + op.outputs}
    gpu = segment.device
    for value in op.inputs:
        segment.uploads.append(Transfer(value, "h2d", "activation", op.layer, twins[value], source=CPU, target=gpu))
    for value in op.outputs:
        kind = "logits" if value is program.logits else "activation"
        segment.downloads.append(Transfer(value, "d2h", kind, op.layer, twins[value], source=gpu, target=CPU))
    return replace(op, inputs=tuple(twins[v] for v in op.inputs), outputs=tuple(twins[v] for v in op.outputs))
