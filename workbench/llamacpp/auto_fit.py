"""Emulates llama.cpp's --fit, which shortens the context and then moves weights, by memory alone."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from ..common.device_names import CPU
from ..common.display import counted
from ..placement import Placement
from ..placement.rules import EXPERTS, Rule
from ..program import Program
from ..schedule.schedule import CONTEXT_PADDING

# What stays on the CPU of the one block that fits in part, from the most to the least.
_PARTS = (r"ffn_(gate|up|gate_up|down)", r"ffn_(gate|gate_up|down)", r"ffn_down")


def fitted_context(
    least: int, most: int, placement: Placement, target: int, vram_bytes: Callable[[Placement, int], int]
) -> int:
    """Return the context at which the placement takes `target` bytes, found by interpolating as llama.cpp does."""
    if most <= least or (at_most := vram_bytes(placement, most)) <= target:
        return most
    if (at_least := vram_bytes(placement, max(least, 1))) >= target:
        return max(least, CONTEXT_PADDING)
    context = least + (most - least) * (target - at_least) // (at_most - at_least)
    return max(context - context % (CONTEXT_PADDING * placement.cache_streams), least, CONTEXT_PADDING)


def filled_split(
    placement: Placement, blocks: int, sizes: Iterable[tuple[int | None, int]], rooms: Sequence[int]
) -> tuple[int, ...]:
    """Return each GPU's count of layers when the GPUs are filled from the last. The first gets all that is left.

    `sizes` are the layer and the bytes of each thing that the placement puts on a GPU.
    """
    layer_bytes = [0] * (blocks + 1)
    for layer, nbytes in sizes:
        layer_bytes[blocks if layer is None else layer] += nbytes
    left, counts = layer_bytes[-(placement.gpu_layers or 0) :], []
    for room in reversed(rooms[1:]):
        count = sum(total <= room for total in accumulate(reversed(left)))
        del left[len(left) - count :]
        counts.append(count)
    return (len(left), *reversed(counts))


def fitted_placement(whole: Placement, program: Program, fits: Callable[[Placement], bool]) -> tuple[Placement, str]:
    """Return the fullest of the placements that --fit tries, and that placement in words."""
    if fits(whole):
        return whole, "everything on the GPU"
    steps = fit_steps(whole, program)
    placements = list(steps)
    fullest = placements[max(bisect_left(placements, True, key=lambda step: not fits(step)) - 1, 0)]
    return fullest, steps[fullest]


def fit_steps(whole: Placement, program: Program) -> dict[Placement, str]:
    """Return the placements that --fit chooses among, from the emptiest GPU, each with its description.

    Blocks go to the GPU from the last, without their experts. Then the experts follow, from the first block.
    """
    blocks = program.blocks
    has_experts = program.has_experts
    base = replace(whole, label="", rules=(Rule(EXPERTS, CPU),) if has_experts else ())
    without_experts = " with all experts on the CPU" if has_experts else ""
    steps = {replace(base, gpu_layers=layers): f"-ngl {layers}{without_experts}" for layers in range(blocks + 2)}
    for block in range(blocks if has_experts else 0):
        later = "|".join(map(str, range(block + 1, blocks)))
        rest = (Rule(rf"blk\.({later}){EXPERTS}", CPU),) if later else ()
        for part in _PARTS:
            placement = replace(base, gpu_layers=blocks + 1, rules=(Rule(rf"blk\.{block}\.{part}", CPU), *rest))
            steps[placement] = f"the experts of the last {counted(blocks - block, 'block')} on the CPU"
    return steps
