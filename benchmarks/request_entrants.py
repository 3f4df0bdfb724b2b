"""The llama-server commands that compete for one model and one amount of VRAM."""

import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import workbench as wb
from workbench.common.units import GIB, MIB
from workbench.llamacpp.costs import LlamaCppCosts
from workbench.llamacpp.expert_biases import has_expert_biases, without_biases
from workbench.llamacpp.expert_cache import ExpertBlocks
from workbench.llamacpp.export import server_arguments
from workbench.planning.plain_flags import cpu_experts
from workbench.planning.programs import program_to_plan

FIT, PINNED_FIT, PLAN = "--fit", "--fit -lm none", "plan"
# The cache's part of the room for experts, and the CPU's share.
_SWEEP = ((1.0, 0.0), (1.0, 0.5), (1.0, 0.7), (0.5, 0.0))
_SERVER_RAM = GIB  # beside its weights
_SPARE_CONTEXT = 256


@dataclass(frozen=True)
class Request:
    prompt: int = 2048
    reply: int = 256
    depths: tuple[int, ...] = (0, 4096)

    @property
    def context(self) -> int:
        """One server takes the requests of all depths."""
        return max(self.depths) + self.prompt + self.reply + _SPARE_CONTEXT


@dataclass
class Entrant:
    name: str
    depths: tuple[int, ...]
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    ram_bytes: int = _SERVER_RAM
    predicted_s: dict[int, float] = field(default_factory=dict)  # by depth
    predicted_vram_bytes: int | None = None
    notes: str = ""
    failure: str = ""

    @property
    def fits_itself(self) -> bool:
        return self.name in (FIT, PINNED_FIT)


@dataclass(frozen=True)
class Entrants:
    """All get the threads that the planner chooses, so that a container's count of cores misleads none."""

    program: str
    machine: wb.Machine
    model: wb.Model
    request: Request
    routing: wb.ExpertTrace | None = None  # for the planner's hit rates

    @cached_property
    def _threads(self) -> int:
        return LlamaCppCosts(self.machine).threads

    def fitted(self, name: str, vram: int) -> Entrant:
        """Its --fit-target depends on what is free when it starts."""
        arguments = ["-c", str(self.request.context), "-np", "1", "-fa", "on", "-t", str(self._threads), "--fit", "on"]
        if name == FIT:
            return Entrant(name, self.request.depths, arguments)
        ram = max(self.model.nbytes - vram, 0) + 2 * GIB + _SERVER_RAM  # not all of the VRAM holds weights
        return Entrant(name, self.request.depths, [*arguments, "-lm", "none"], ram_bytes=ram)

    def within(self, budget: int) -> tuple[list[Entrant], list[Entrant]]:
        """Return the plans, and the sweep of caches. Depths whose plans are the same share a server."""
        plans: dict[str, Entrant] = {}
        for depth in self.request.depths:
            made = _or_failure(PLAN, (depth,), partial(self._planned, budget, depth))
            first = plans.setdefault(repr((made.arguments, made.variables, made.failure)), made)
            if first is not made:
                first.depths += made.depths
                first.predicted_s |= made.predicted_s
        arguments = next(iter(plans.values())).arguments
        batch = int(arguments[arguments.index("-ub") + 1]) if arguments else 512
        sweep = []
        for part, cpu_share in _SWEEP if self.model.config.experts else ():
            name = f"cache in {part:.0%} of the room, CPU share {cpu_share:g}"
            make = partial(self._cached, name, budget, batch, part, cpu_share)
            sweep.append(_or_failure(name, self.request.depths, make))
        return list(plans.values()), sweep

    def _planned(self, budget: int, depth: int) -> Entrant:
        request = self.request
        work = {"objective": "total", "prompt": request.prompt, "reply": request.reply, "experts": self.routing}
        plan = wb.plan(self.model, budget, request.context, depth, self.machine, build=self.program, **work)
        return Entrant(
            name=PLAN,
            depths=(depth,),
            arguments=plan.llama_cpp_args,
            variables=plan.llama_cpp_env,
            ram_bytes=plan.predicted_ram_bytes * plan.placement.is_pinned + _SERVER_RAM,
            predicted_s={depth: plan.predicted_total_s},
            predicted_vram_bytes=plan.predicted_vram_bytes,
            notes=" ".join(note for note in plan.notes if "VRAM" in note),
        )

    def _cached(self, name: str, budget: int, batch: int, part: float, cpu_share: float) -> Entrant:
        """Pinned, with the plan's batch. Whole blocks take the room that the cache is not to have."""
        program = program_to_plan(self.model)
        blocks = program.blocks
        placement = wb.Placement(gpu_layers=blocks + 1, rules=cpu_experts(blocks, blocks), load_mode="none")
        (on_host,) = ExpertBlocks(program).on_host(placement).values()
        room = budget - self._memory(placement, batch)[0]
        whole = min(max(int((1 - part) * room / max(on_host.values())), 0), blocks - 1)
        rules = cpu_experts(blocks - whole, blocks)
        if has_expert_biases(program) and not cpu_share:
            rules = without_biases(rules)
        placement = replace(placement, rules=rules)
        if (mib := (budget - self._memory(placement, batch)[0]) // MIB) <= 0:
            raise wb.WorkbenchError("the budget leaves no room for a cache")
        placement = replace(placement, moe_cache_mib=mib, moe_cache_cpu_share=cpu_share)
        vram, ram = self._memory(placement, batch)
        arguments = self._arguments(placement, batch)
        return Entrant(name, self.request.depths, arguments, ram_bytes=ram + _SERVER_RAM, predicted_vram_bytes=vram)

    def _arguments(self, placement: wb.Placement, batch: int) -> list[str]:
        return server_arguments(placement, self.request.context, batch, self._threads, other_gpus=False)

    def _memory(self, placement: wb.Placement, batch: int) -> tuple[int, int]:
        """Return the VRAM of a current llama-server, and its weights in RAM."""
        with warnings.catch_warnings(action="ignore"):
            command = shlex.join(["llama-server", *self._arguments(placement, batch)])
            table = wb.footprint(self.model, command, machine=self.machine)
        is_on_cpu = table["device"] == "cpu"
        return int(table["bytes"][~is_on_cpu].sum()), int(table["bytes"][is_on_cpu & (table["kind"] == "weight")].sum())


def _or_failure(name: str, depths: tuple[int, ...], make: Callable[[], Entrant]) -> Entrant:
    try:
        return make()
    except wb.WorkbenchError as error:
        return Entrant(name, depths, failure=str(error))
