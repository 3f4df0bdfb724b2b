"""A placement's time and memory added up from its stages, which is far quicker than building its schedule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..llamacpp.compute_buffer import is_regular
from ..placement import Placement, Rule
from .budgets import Memory
from .candidates import Pricer
from .scratch import Form, ScratchEstimate
from .solver import Site, StagePrice
from .stages import cut_stages, price_stages, settle_caches
from .workload import Aim

_ANY_FORM = Form()


class Setting(NamedTuple):
    """All that a plan chooses beside where the weights go."""

    batch: int
    offload_batch: int | None
    is_pinned: bool = False
    kv_on_cpu: bool = False

    @property
    def offloads(self) -> bool:
        return self.offload_batch is not None

    def applied_to(self, base: Placement, engine: str) -> Placement:
        """Our engine pins without being told to."""
        load_mode = "none" if self.is_pinned and engine == LLAMA_CPP else "mmap"
        return replace(base, offload_batch=self.offload_batch, kv_on_cpu=self.kv_on_cpu, load_mode=load_mode)


class Trial(NamedTuple):
    """What a placement is sought for: these GPUs in this order, with this setting."""

    gpus: tuple[str, ...]
    setting: Setting
    aim: Aim


class Proposal(NamedTuple):
    placement: Placement
    time_ns: float
    memory: Memory  # its RAM is only that of the stages


# Returns the best placement of some form within a budget. It need not return one that is slower than a given time.
Finder = Callable[[Trial, Memory, float], Proposal | None]


class Estimates:
    def __init__(self, pricer: Pricer) -> None:
        self.pricer, self.problem = pricer, pricer.problem
        self.blocks = pricer.program.blocks
        all_on_gpu = pricer.schedule(self.problem.base, self.problem.usual_batch)
        self.stages = cut_stages(all_on_gpu)
        self.scratch = ScratchEstimate(self.problem, all_on_gpu, self.stages)
        self.stage_bytes = np.array([stage.nbytes for stage in self.stages])
        # Each stage's layer as -ngl counts them, the head last.
        self.stage_layers = np.array([self.blocks if stage.layer is None else stage.layer for stage in self.stages])
        self._fixed: dict[tuple[tuple[Rule, ...], bool], list[str | None]] = {}
        self._prices: dict[tuple[str, Setting, Aim], list[StagePrice]] = {}

    def prices(self, trial: Trial, gpu: str) -> list[StagePrice]:
        """Return each stage's times on the CPU and on `gpu`, and last that of delivering the logits."""
        _, setting, aim = trial
        if (gpu, setting, aim) not in self._prices:
            costs, chunks = self.pricer.costs.on(gpu), self.problem.work.chunks(aim, setting.batch)
            borrows = costs.engine == WORKBENCH and not setting.kv_on_cpu  # -nkvo may leave no slot to borrow
            prices = price_stages(self.stages, costs, chunks, setting.offload_batch, setting.is_pinned, borrows)
            self._prices[gpu, setting, aim] = settle_caches(prices, setting.kv_on_cpu)
        return self._prices[gpu, setting, aim]

    def needs(self, trial: Trial, gpu: str, form: Form = _ANY_FORM) -> np.ndarray:
        """Return the scratch that each stage takes on `gpu`: a column for it on the CPU, and one for it there."""
        return self.scratch.by_stage(gpu, gpu == trial.gpus[0], trial.setting.batch, trial.setting.offloads, form)

    def devices(self, placement: Placement) -> list[str]:
        """Return the device of each stage."""
        by_layer = {layer: placement.layer_device(layer, self.blocks) for layer in (*range(self.blocks), None)}
        fixed = self._fixed_devices(placement.rules, placement.kv_on_cpu)
        return [device or by_layer[stage.layer] for stage, device in zip(self.stages, fixed, strict=True)]

    def _fixed_devices(self, rules: tuple[Rule, ...], kv_on_cpu: bool) -> list[str | None]:
        """Return the device of each stage that does not follow its layer."""
        if (rules, kv_on_cpu) not in self._fixed:
            placement, devices = Placement(rules=rules), []
            for stage in self.stages:
                weights = stage.ops[0].weights
                rule = placement.rule_for(weights[0].name) if stage.site == Site.FREE and weights else None
                is_on_host = stage.site == Site.HOST or (stage.site == Site.CACHE and kv_on_cpu)
                devices.append(CPU if is_on_host else rule.device if rule else None)
            self._fixed[rules, kv_on_cpu] = devices
        return self._fixed[rules, kv_on_cpu]

    def memory(self, trial: Trial, placement: Placement, devices: Sequence[str], is_cached: bool = False) -> Memory:
        """With `is_cached`, what is held beside an expert cache."""
        names, form = np.array(devices), Form(is_cached, is_regular(placement, self.blocks))
        is_on_cpu, vram = names == CPU, {}
        for gpu in dict.fromkeys([trial.gpus[0], *devices]):
            if gpu != CPU:
                is_here, (from_cpu, from_gpu) = names == gpu, self.needs(trial, gpu, form).T
                scratch = max(from_cpu[is_on_cpu].max(initial=0), from_gpu[is_here].max(initial=0))
                vram[gpu] = int(self.stage_bytes[is_here].sum() + scratch)
        return Memory(vram, int(self.stage_bytes[is_on_cpu].sum()))

    def time_ns(self, trial: Trial, devices: Sequence[str]) -> int:
        """A copy between two GPUs crosses the links of both."""
        prices = {gpu: self.prices(trial, gpu) for gpu in trial.gpus}
        time_ns, before = 0, CPU
        for index, device in enumerate([*devices, CPU]):
            time_ns += prices[trial.gpus[0]][index].cpu_ns if device == CPU else prices[device][index].gpu_ns
            if device != before:
                time_ns += sum(prices[end][index].crossing_ns for end in (before, device) if end != CPU)
            before = device
        return time_ns

    def proposal(self, trial: Trial, placement: Placement, devices: Sequence[str]) -> Proposal:
        return Proposal(placement, self.time_ns(trial, devices), self.memory(trial, placement, devices))

    def base(self, trial: Trial) -> Placement:
        """Return the placement with the trial's GPUs and setting, and everything on those GPUs."""
        base = trial.setting.applied_to(self.problem.base, self.problem.engine)
        return replace(base, gpu_layers=self.blocks + 1, gpu=trial.gpus[0], gpus=trial.gpus)
