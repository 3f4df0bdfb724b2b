"""Lays activations out in scratch arenas, reusing the room of those that nothing will read again."""

from dataclasses import dataclass

from ..common.device_names import CPU
from ..common.units import round_up
from ..opset import Op, Value
from ..program import Program
from .segments import Segment, Transfer

ALIGNMENT = 256
PINNED = "pinned"  # the arena for host values that a copy reads or writes

Held = tuple[Value, str]  # a value on a device


@dataclass(frozen=True)
class Layout:
    slots: dict[Held, tuple[str, int]]  # arena and offset
    arenas: dict[str, int]  # bytes by device, and for PINNED

    def locate(self, value: Value, device: str, tokens: int) -> tuple[str, int]:
        if (value, device) in self.slots:
            return self.slots[value, device]
        arena, offset = self.slots[value.base, device]
        return arena, offset + value.base.nbytes(tokens) - value.nbytes(tokens)


def lay_out(program: Program, segments: list[Segment], batch: int) -> Layout:
    lives: dict[Held, list[int]] = {(program.tokens, CPU): [0, 0]}  # first and last step
    crossing: set[Held] = set()
    steps = [
        (step, segment.device) for segment in segments for step in segment.steps if isinstance(step, Op | Transfer)
    ]
    for time, (step, device) in enumerate(steps):
        if isinstance(step, Transfer):
            reads, writes = [(step.value, CPU)], [(step.on_gpu, device)]
            if step.direction == "d2h":
                reads, writes = writes, reads
        else:
            reads, writes = [(v, device) for v in step.inputs], [(v, device) for v in step.outputs]
        reads = [held if held in lives else (held[0].base, held[1]) for held in reads]
        for held in reads:
            lives[held][1] = time
        lives.update((held, [time, time]) for held in writes)
        if isinstance(step, Transfer):
            crossing.update(held for held in reads + writes if held[1] == CPU)
    lives[program.logits, CPU][1] = len(steps)

    layout = Layout({}, {})
    occupied: dict[str, list[tuple[int, int, int]]] = {}  # start, end, last step
    for held, (first, last) in lives.items():
        arena = PINNED if held in crossing else held[1]
        size = round_up(held[0].nbytes(batch), ALIGNMENT)
        neighbours = sorted(span for span in occupied.get(arena, []) if span[2] >= first)
        offset = 0
        for start, end, _ in neighbours:
            if offset + size <= start:
                break
            offset = end
        occupied[arena] = [*neighbours, (offset, offset + size, last)]
        layout.slots[held] = arena, offset
        layout.arenas[arena] = max(layout.arenas.get(arena, 0), offset + size)
    return layout
