"""Prices a placement: its real schedule's memory and time, for one model, machine and workload."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.units import MIB
from ..hardware.bottleneck import TimeSpent
from ..hardware.cached_experts import cached_share
from ..hardware.costs import CostModel, fastest_threads
from ..hardware.machine import Machine
from ..hardware.ranges import basis, range_us
from ..llamacpp.apps import App
from ..llamacpp.builds import CURRENT, Build
from ..llamacpp.expert_biases import uncached
from ..llamacpp.expert_cache import gpu_shares, pools_by_layer
from ..llamacpp.export import server_arguments
from ..model import Model
from ..placement import Placement
from ..program import Program
from ..routing import ExpertCounts, ExpertTrace
from ..schedule import Buffer, Schedule
from .budgets import Memory
from .engines import COST_MODELS, MARGIN, engine_buffers, total_bytes, vram_by_gpu
from .hit_rates import hit_rate_in
from .programs import check_runs_here, program_to_plan
from .schedules import fused_schedule
from .server import Server
from .workload import BOTH, Aim, Workload

USUAL_BATCH = 512
_SPLIT_DOUBTS = 9  # assumptions that several GPUs count as in prefill, whose published speeds scatter widely


@dataclass(frozen=True)
class Problem:
    """All that a plan is asked for but its budgets. A `batch` or `threads` of None is to be chosen."""

    model: Model
    machine: Machine
    work: Workload
    engine: str
    base: Placement = field(default_factory=Placement)  # everything on the GPU, with the caches' types and slots
    batch: int | None = None
    threads: int | None = None
    server: Server = field(default_factory=Server)
    routing: ExpertTrace | ExpertCounts | None = None
    build: Build = CURRENT
    app: App | None = None  # to whose settings the plan is limited
    has_unplanned_gpus: bool = False  # cards that llama.cpp would use, but that `machine` leaves out

    @property
    def engines(self) -> tuple[str, ...]:
        """Those whose buffers must fit. The plan is priced for the first."""
        return (WORKBENCH, LLAMA_CPP) if self.engine == BOTH else (self.engine,)

    @property
    def usual_batch(self) -> int:
        return min(self.batch or USUAL_BATCH, self.work.context)

    @property
    def has_several_gpus(self) -> bool:
        """Whether llama.cpp has to be told which cards to use."""
        return self.has_unplanned_gpus or len(self.machine.gpus) > 1

    def arguments(self, candidate: "Candidate") -> list[str]:
        """Return llama-server's arguments for a candidate, without the model."""
        settings = candidate.placement, self.work.context, candidate.batch, candidate.threads
        self.build.check(self.server.arguments)
        return server_arguments(*settings, self.build, other_gpus=self.has_several_gpus) + self.server.arguments


@dataclass(frozen=True)
class Candidate:
    """A placement with its settings, and what is predicted of it."""

    placement: Placement
    batch: int
    threads: int
    held: Memory  # on each device, in the engine that needs most there
    needed: Memory  # with the margin that must stay free
    token: TimeSpent
    prompt: TimeSpent
    token_range_us: tuple[float, float]  # the least and the most
    prompt_range_us: tuple[float, float]
    objective_us: float
    buffers: list[Buffer] = field(repr=False)

    def fits(self, budget: Memory) -> bool:
        return self.needed.fits(budget)

    def time_us(self, work: Workload, aim: Aim) -> float:
        prompts, tokens = work.weights(aim)
        return prompts * self.prompt.total_us + tokens * self.token.total_us

    @property
    def vram_bytes(self) -> int:
        return self.held.total_vram

    @property
    def ram_bytes(self) -> int:
        return self.held.ram

    @property
    def tokens_per_s(self) -> float:
        return 1e6 / self.token.total_us

    @property
    def low_tokens_per_s(self) -> float:
        return 1e6 / self.token_range_us[1]

    @property
    def high_tokens_per_s(self) -> float:
        return 1e6 / self.token_range_us[0]


class CacheUse(NamedTuple):
    nbytes: int
    share: float  # of the cached blocks' experts
    hit_rate: float


class Pricer:
    """Prices placements for a Problem, and remembers them."""

    def __init__(self, problem: Problem, program: Program | None = None) -> None:
        self.problem = problem
        self.program = program or program_to_plan(problem.model)
        if WORKBENCH in problem.engines:
            check_runs_here(problem.model, self.program)
        self.costs = self._cost_model()
        self._candidates: dict[tuple[Placement, int], Candidate] = {}

    def _cost_model(self) -> CostModel:
        """Choose the threads by decode, or without a GPU to take the prefill, by the objective."""
        machine, work, engine_costs = self.problem.machine, self.problem.work, COST_MODELS[self.problem.engines[0]]
        hit_rate = hit_rate_in(engine_costs.engine, self.problem.routing)
        costs = engine_costs(machine, self.problem.threads, hit_rate=hit_rate)
        if self.problem.threads or machine.gpu or work.objective == "decode":
            return costs
        chunks = work.chunks(work.aim, self.problem.usual_batch)
        options = {count: engine_costs(machine, count) for count in costs.thread_counts}
        times = {
            count: sum(option.op_us(op, "cpu", chunk) for op in self.program.ops for chunk in chunks)
            for count, option in options.items()
        }
        return options[fastest_threads(times)]

    def schedule(self, placement: Placement, batch: int, engine: str | None = None) -> Schedule:
        """By default that of the engine that is priced."""
        return fused_schedule(self.program, placement, self.problem.work.context, batch, engine or self.costs.engine)

    def for_engine(self, engine: str, threads: int) -> "Pricer":
        """Return a pricer of the same problem for another engine."""
        return Pricer(replace(self.problem, engine=engine, threads=threads), self.program)

    def objective_us_on(self, machine: Machine, candidate: Candidate) -> float:
        """Return the objective of the same placement and settings on another machine."""
        costs = type(self.costs)(machine, candidate.threads, hit_rate=self.costs.hit_rate)
        work, schedule = self.problem.work, self.schedule(candidate.placement, candidate.batch)
        token, prompt = (
            costs.time_spent(schedule, chunks) for chunks in (work.decode(), work.prefill(candidate.batch))
        )
        return replace(candidate, token=token, prompt=prompt).time_us(work, work.aim)

    def buffers(self, placement: Placement, batch: int, engine: str) -> list[Buffer]:
        schedule = self.schedule(placement, batch, engine)
        return engine_buffers(schedule, engine, self.problem.machine, self.problem.server, self.problem.model)

    def batch_logits_bytes(self, candidate: Candidate) -> dict[str, int]:
        """Return by how much llama.cpp's other programs need more on each GPU than was planned for its server."""
        problem, schedule = self.problem, self.schedule(candidate.placement, candidate.batch, LLAMA_CPP)
        in_server, in_others = (
            vram_by_gpu(engine_buffers(schedule, LLAMA_CPP, problem.machine, server, problem.model))
            for server in (problem.server, replace(problem.server, is_other_program=True))
        )
        return {gpu: size - in_server[gpu] for gpu, size in in_others.items()}

    def for_batched_bench(self, candidate: Candidate) -> Placement:
        """Return the placement with so much less expert cache that llama-batched-bench has room for its logits."""
        placement = candidate.placement
        if not (pools := pools_by_layer(self.program, placement) if placement.moe_cache_mib else {}):
            return placement
        shares, more = (
            gpu_shares(placement, list({pool.gpu for pool in pools.values()})),
            self.batch_logits_bytes(candidate),
        )
        less_mib = math.ceil(max(more[gpu] / share for gpu, share in shares.items()) / MIB)
        smaller = replace(placement, moe_cache_mib=max(placement.moe_cache_mib - less_mib, 0))
        return smaller if pools_by_layer(self.program, smaller) else uncached(placement)

    def batch_for_llama_bench(self, candidate: Candidate, context: int, budget: Memory) -> int:
        """Return the batch, halved until llama-bench has room for its logits, if that helps. It reserves `context`."""
        problem, placement = self.problem, uncached(candidate.placement)
        for halvings in range(candidate.batch.bit_length()):
            schedule = fused_schedule(self.program, placement, context, candidate.batch >> halvings, LLAMA_CPP)
            buffers = engine_buffers(schedule, LLAMA_CPP, problem.machine, Server(is_other_program=True), problem.model)
            if Memory(vram_by_gpu(buffers), 0).fits(budget):
                return candidate.batch >> halvings
        return candidate.batch

    def price(self, placement: Placement, batch: int) -> Candidate:
        if (placement, batch) not in self._candidates:
            self._candidates[placement, batch] = self._price(placement, batch)
        return self._candidates[placement, batch]

    def _price(self, placement: Placement, batch: int) -> Candidate:
        problem, work, schedule = self.problem, self.problem.work, self.schedule(placement, batch)
        buffers = {engine: self.buffers(placement, batch, engine) for engine in problem.engines}
        vram = {engine: vram_by_gpu(rows) for engine, rows in buffers.items()}
        held, needed = {}, {}
        for gpu in dict.fromkeys(gpu for sizes in vram.values() for gpu in sizes):
            needed[gpu], held[gpu] = max((s.get(gpu, 0) + MARGIN[engine], s.get(gpu, 0)) for engine, s in vram.items())
        ram = max(total_bytes(rows, on_gpu=False) for rows in buffers.values())
        token = self.costs.time_spent(schedule, work.decode())
        prompt = self.costs.time_spent(schedule, work.prefill(batch))
        prompts, tokens = work.weights(work.aim)
        assumptions = len(self.program.assumptions)
        return Candidate(
            placement=placement,
            batch=batch,
            threads=self.costs.threads,
            held=Memory(held, ram),
            needed=Memory(needed, ram),
            token=token,
            prompt=prompt,
            token_range_us=range_us(self.costs, token, "decode", assumptions + self._cache_doubts(placement, batch)),
            prompt_range_us=range_us(self.costs, prompt, "prefill", assumptions + _SPLIT_DOUBTS * (len(held) > 1)),
            objective_us=prompts * prompt.total_us + tokens * token.total_us,
            buffers=buffers[max(vram, key=lambda engine: sum(vram[engine].values()) + MARGIN[engine])],
        )

    def _cache_doubts(self, placement: Placement, batch: int) -> int:
        """Return how many assumptions an expert cache counts as: few were measured, and its hits may be a guess."""
        if self.cache_use(placement, batch) is None:
            return 0
        return 1 if self.problem.routing else 3

    def cache_use(self, placement: Placement, batch: int) -> CacheUse | None:
        """Return what the priced engine's expert cache holds and should find, if it has one."""
        if not placement.moe_cache_mib:
            return None
        if self.costs.engine == WORKBENCH:
            if (own := self.schedule(placement, batch).pool) is None:
                return None
            share = cached_share(own)
            return CacheUse(own.nbytes, share, self.costs.expected_hit_rate(share, own.blocks[0].routing))
        if not (pools := pools_by_layer(self.program, placement).values()):
            return None
        cpu_share = placement.moe_cache_cpu_share
        return CacheUse(
            nbytes=sum(pool.nbytes for pool in set(pools)),
            share=fmean(pool.share for pool in pools),
            hit_rate=fmean(self.costs.expected_hit_rate(pool.share, pool.routing, cpu_share) for pool in pools),
        )

    def assumptions(self, candidate: Candidate) -> list[str]:
        assumed = list(self.program.assumptions)
        if self.cache_use(candidate.placement, candidate.batch) and self.problem.routing is None:
            assumed.append(
                "the expert cache's hit rate is a cautious guess from other models' routing; for this model's own, "
                "give a trace or an imatrix as --experts"
            )
        return assumed

    def table(self, candidates: Mapping[str, Candidate]) -> pd.DataFrame:
        return pd.DataFrame([{"candidate": name, **self.row(candidate)} for name, candidate in candidates.items()])

    def row(self, candidate: Candidate) -> dict[str, object]:
        machine, work = self.problem.machine, self.problem.work
        row: dict[str, object] = {
            "placement": str(candidate.placement),
            "batch": candidate.batch,
            "threads": candidate.threads,
            "context": work.context,
            "depth": work.decode_depth,
            "predicted_tokens_per_s": candidate.tokens_per_s,
            "predicted_prefill_tokens_per_s": work.prompt * 1e6 / candidate.prompt.total_us,
        }
        if work.aim == Aim.REQUEST:
            row["predicted_total_s"] = candidate.objective_us / 1e6
        if len(machine.gpus) > 1:
            for index, gpu in enumerate(machine.gpus):
                row[f"predicted_gpu{index}_vram_bytes"] = candidate.held.vram.get(gpu, 0)
        if cache := self.cache_use(candidate.placement, candidate.batch):
            row["predicted_expert_hit_pct"] = 100 * cache.hit_rate
        return row | {
            "predicted_vram_bytes": candidate.vram_bytes,
            "predicted_ram_bytes": candidate.ram_bytes,
            "predicted_bottleneck": candidate.token.bottleneck(machine.cpu.read_gb_per_s),
            "engine": self.costs.engine,
            "machine": machine.title,
            "extrapolated": bool(machine.extrapolated),
            "predicted_low_tokens_per_s": candidate.low_tokens_per_s,
            "predicted_high_tokens_per_s": candidate.high_tokens_per_s,
            "predicted_first_token_s": candidate.prompt.total_us / 1e6,
            "predicted_low_first_token_s": candidate.prompt_range_us[0] / 1e6,
            "predicted_high_first_token_s": candidate.prompt_range_us[1] / 1e6,
            "rests_on": basis(self.costs),
            "assumed": "; ".join(self.assumptions(candidate)),
        }
