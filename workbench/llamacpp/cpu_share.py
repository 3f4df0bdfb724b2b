"""What --moe-cache-cpu-share costs: the CPU computes some of a block's missed experts, and the others are uploaded."""

from dataclasses import dataclass
from functools import partial

from ..hardware.cached_experts import over_misses
from ..hardware.costs import CostModel
from ..hardware.demands import Demand
from ..hardware.overlap import partly, scaled


@dataclass(frozen=True)
class SharedMisses:
    """One product of the `chosen` experts of a pass, with what all of them would ask of either device."""

    on_gpu: tuple[Demand, ...]
    on_cpu: tuple[Demand, ...]
    chosen: int
    expert_bytes: float
    upload_launches: float  # of one expert
    cpu_share: float
    is_pinned: bool
    tokens: int

    def demands(self, costs: CostModel, hit_rate: float) -> list[Demand]:
        """Return the mean over all counts of misses. A block has few, and they seldom divide evenly."""
        return over_misses(costs, self, self.chosen, hit_rate, partial(self._with_misses, costs))

    def _with_misses(self, costs: CostModel, misses: int) -> list[Demand]:
        """The part of an expert that the CPU is owed is carried on to later tokens."""
        for_cpu, owed = divmod(misses * self.cpu_share, 1)
        demands = scaled(self._divided(costs, misses, int(for_cpu)), 1 - owed)
        if owed:
            demands += scaled(self._divided(costs, misses, int(for_cpu) + 1), owed)
        return demands

    def _divided(self, costs: CostModel, misses: int, for_cpu: int) -> list[Demand]:
        """Return the longer of the GPU's work after its uploads, and the CPU's, which their reads of the RAM delay."""
        uploaded = misses - for_cpu
        nbytes = uploaded * self.expert_bytes
        launches = Demand("link copy", uploaded * self.upload_launches)
        on_gpu = [*self.on_gpu, *costs.upload_demands(nbytes, self.is_pinned), launches]
        delay = costs.ram_demand(self.on_cpu[0].name, nbytes)
        on_cpu = [*partly(self.on_cpu, for_cpu / self.chosen), delay]
        return max(on_gpu, on_cpu, key=partial(costs.pass_us, tokens=self.tokens))
