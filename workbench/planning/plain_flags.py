"""The fullest placements that -ngl and --n-cpu-moe can spell, with a -ts that fills several GPUs."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np

from ..common.device_names import CPU
from ..common.units import GIB
from ..llamacpp.auto_fit import filled_split
from ..llamacpp.expert_biases import with_biases
from ..llamacpp.export import plain_rule
from ..placement import Placement
from ..placement.rules import EXPERTS, Rule
from .budgets import Memory
from .estimates import Estimates, Proposal, Trial


def is_plain(placement: Placement) -> bool:
    """A cache's rule that leaves out the biases counts as the flag that it stands for."""
    return all(map(plain_rule, with_biases(placement.rules)))


@cache
def cpu_experts(count: int, blocks: int) -> tuple[Rule, ...]:
    """Return the rule of --n-cpu-moe `count`, or of --cpu-moe if that is all `blocks`."""
    return (Rule(EXPERTS, CPU),) if count >= blocks else Placement.parse(f"--n-cpu-moe {count}").rules


class PlainFlags:
    """Unless it `fills` the GPUs with a -ts, the layers are divided by free memory, as llama.cpp does by itself."""

    def __init__(self, estimates: Estimates, fills: bool = True) -> None:
        self._estimates, self._fills = estimates, fills

    def by_layers(self, trial: Trial, budget: Memory, to_beat: float) -> Proposal | None:
        """Return the highest -ngl that fits."""
        base, blocks = self._estimates.base(trial), self._estimates.blocks
        app = self._estimates.problem.app
        counts = [n for n in range(blocks + 1, 0, -1) if n != blocks or not app or app.has_all_but_one_layer]
        return self._fullest(trial, budget, len(counts), lambda step: replace(base, gpu_layers=counts[step]))

    def by_experts(self, trial: Trial, budget: Memory, to_beat: float) -> Proposal | None:
        """Return the lowest --n-cpu-moe that fits. Once all experts are on the CPU, whole blocks follow."""
        base, blocks = self._estimates.base(trial), self._estimates.blocks

        def placement(step: int) -> Placement:
            layers = blocks + 1 if step <= blocks else 2 * blocks - step
            return replace(base, gpu_layers=layers, rules=cpu_experts(step, blocks))

        return self._fullest(trial, budget, max(2 * blocks, blocks + 1), placement)

    def _fullest(
        self, trial: Trial, budget: Memory, steps: int, placement_at: Callable[[int], Placement]
    ) -> Proposal | None:
        """Each step takes more off the GPU. The first may fit where the second, which streams weights, does not."""
        estimates = self._estimates

        def fits_vram(step: int) -> bool:
            placement = self._split(trial, budget, placement_at(step))
            memory = estimates.memory(trial, placement, estimates.devices(placement))
            return replace(memory, ram=0).fits(replace(budget, ram=0))

        step = 0 if fits_vram(0) else bisect_left(range(steps), True, lo=1, key=fits_vram)
        if step == steps:
            return None
        placement = self._split(trial, budget, placement_at(step))
        proposal = estimates.proposal(trial, placement, estimates.devices(placement))
        return proposal if proposal.memory.fits(budget) else None

    def _split(self, trial: Trial, budget: Memory, placement: Placement) -> Placement:
        if len(trial.gpus) == 1:
            return placement
        if not self._fills:
            return placement.with_shares({gpu: round(size / GIB, 2) for gpu, size in budget.vram.items()})
        estimates = self._estimates
        on_gpu = np.array(estimates.devices(placement)) != CPU
        sizes = [(stage.layer, stage.nbytes) for stage in compress(estimates.stages, on_gpu)]
        is_in_block, rooms = estimates.stage_layers < estimates.blocks, []
        for gpu in trial.gpus:
            needs = estimates.needs(trial, gpu)
            scratch = np.where(on_gpu, needs[:, 1], needs[:, 0])
            rooms.append(budget.vram[gpu] - (scratch if gpu == trial.gpus[-1] else scratch[is_in_block]).max())
        return replace(placement, tensor_split=filled_split(placement, estimates.blocks, sizes, rooms))
