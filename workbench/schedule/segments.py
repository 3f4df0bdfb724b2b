"""Cuts placed ops into runs on one device, and adds the copies between them."""

from dataclasses import dataclass, field
from itertools import groupby

from ..device_names import CPU
from ..opset import Op, Value
from ..program import Program


@dataclass(frozen=True)
class Transfer:
    value: Value
    direction: str  # "h2d" or "d2h"
    kind: str  # "activation" or "logits"
    layer: int | None  # of the op that needs the value


@dataclass
class Segment:
    """A GPU segment owns its copies: all uploads come first, all downloads last."""

    device: str
    ops: list[Op]
    uploads: list[Transfer] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)

    @property
    def steps(self) -> list[Op | Transfer]:
        return [*self.uploads, *self.ops, *self.downloads]


def cut_segments(program: Program, placed: list[tuple[Op, str]]) -> list[Segment]:
    segments = [Segment(device, [op for op, _ in run]) for device, run in groupby(placed, lambda p: p[1])]
    present = {(program.tokens, CPU)}
    for index, segment in enumerate(segments):
        for op in segment.ops:
            for value in op.inputs:
                if not {(value, segment.device), (value.base, segment.device)} & present:
                    present.add((value, segment.device))
                    if segment.device == CPU:
                        segments[index - 1].downloads.append(Transfer(value, "d2h", "activation", op.layer))
                    else:
                        segment.uploads.append(Transfer(value, "h2d", "activation", op.layer))
            present.update((value, segment.device) for value in op.outputs)
    if segments[-1].device != CPU:
        segments[-1].downloads.append(Transfer(program.logits, "d2h", "logits", None))
    return segments
