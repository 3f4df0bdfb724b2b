"""Finds the best placement for a budget: chooses the prefill settings, solves, and prices the real schedule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..device_names import CPU, FIRST_GPU
from ..model import Model
from ..opset import Experts, Linear, Op
from ..placement import Placement
from ..placement.placement import OFFLOAD_BATCH
from ..program import build_program
from ..schedule import Buffer, Schedule, build_schedule
from ..units import GIB, MIB
from .costs import Chunk, CostModel
from .machine import LLAMA_CPP, OWN, Machine, Table, fastest_threads
from .memory import MARGIN, engine_buffers, runtime_buffer, streaming_bytes, total_bytes
from .peer_memory import PeerNeeds
from .solver import FREE, HOST, Item, Solver
from .stages import cut_stages, price_stages, to_placement, with_caches
from .workload import BOTH, Workload

USUAL_BATCH = 512
_BATCHES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_THRESHOLDS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_DECODE_GIVEN_FOR_PREFILL = 1.01
_ESTIMATE_ERROR = 64 * MIB  # at most, of VRAM that is added up from stages


@dataclass(frozen=True)
class Candidate:
    """A placement with its settings, and what is predicted of it."""

    placement: Placement
    batch: int
    threads: int
    vram_bytes: int  # in the engine that needs most
    ram_bytes: int
    vram_needed_bytes: int  # with the margin that must stay free
    decode_us: Table  # for a token, by resource
    prefill_us: Table  # for the prompt
    objective_us: float
    buffers: list[Buffer] = field(repr=False)

    def fits(self, vram: int, ram: int) -> bool:
        return self.vram_needed_bytes <= vram and self.ram_bytes <= ram


class Search:
    """One model, machine and workload. It remembers its work, so further budgets are cheap."""

    def __init__(
        self,
        model: Model,
        machine: Machine,
        work: Workload,
        engine: str,
        kv_types: tuple[str, str],
        batch: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.model, self.machine, self.work, self.engine = model, machine, work, engine
        self.kv_types, self.fixed_batch, self.fixed_threads = kv_types, batch, threads
        self.engines = (OWN, LLAMA_CPP) if engine == BOTH else (engine,)
        self.program = build_program(model)
        self.batch = min(batch or USUAL_BATCH, work.context)
        self.base = Placement(kv_types=kv_types)
        self._all_on_gpu = self.schedule(self.base, self.batch)
        self._stages = cut_stages(self._all_on_gpu)
        self.costs = self._cheapest_threads() if threads is None else CostModel(machine, self.engines[0], threads)
        self._candidates: dict[tuple[Placement, int], Candidate] = {}
        self._items: dict[object, list[Item]] = {}
        self._solvers: dict[object, Solver] = {}
        self._needs: dict[object, list[tuple[int, int]]] = {}

    def schedule(self, placement: Placement, batch: int) -> Schedule:
        return build_schedule(self.program, placement, self.work.context, batch, fused=True)

    def _cheapest_threads(self) -> CostModel:
        most = CostModel(self.machine, self.engines[0], self.machine.threads)
        prices = self.machine.engines[most.engine]
        weights = {1: 1.0}
        if self.work.objective == "total" and not self.machine.gpu:  # beside a GPU, prefill is mostly offloaded
            ops = [op for stage in self._stages for op in stage.ops]
            chunks = self.work.minimised(self.batch)
            weights = {chunk.tokens: sum(most.op_us(op, "cpu", chunk) for op in ops) for chunk in chunks}

        times = {
            count: sum(us * prices.slowdown(int(count), tokens) for tokens, us in weights.items())
            for count in prices.decode_slowdown
        }
        return CostModel(self.machine, most.engine, fastest_threads(times))

    def price(self, placement: Placement, batch: int) -> Candidate:
        if (placement, batch) not in self._candidates:
            schedule, work = self.schedule(placement, batch), self.work
            buffers = {engine: engine_buffers(schedule, engine, self.machine) for engine in self.engines}
            vram = {engine: total_bytes(rows, on_gpu=True) for engine, rows in buffers.items()}
            neediest = max(vram, key=lambda engine: vram[engine] + MARGIN[engine])
            decode, prefill = (self.costs.times(schedule, chunks) for chunks in (work.decode(), work.prefill(batch)))
            token_us, prompt_us = sum(decode.values()), sum(prefill.values())
            self._candidates[placement, batch] = Candidate(
                placement, batch, self.costs.threads, vram[neediest],
                max(total_bytes(rows, on_gpu=False) for rows in buffers.values()),
                vram[neediest] + MARGIN[neediest] * bool(schedule.gpu), decode, prefill,
                token_us if work.objective == "decode" else prompt_us + work.reply * token_us, buffers[neediest],
            )  # fmt: skip
        return self._candidates[placement, batch]

    def cpu_alone(self) -> Candidate:
        return self.price(replace(self.base, gpu_layers=0, gpu=CPU), self.batch)

    @cached_property
    def _threshold(self) -> int | None:
        """The fewest tokens for which streaming a matrix to the GPU beats multiplying on the CPU."""
        linears = [
            op for stage in self._stages if stage.layer is not None for op in stage.ops if isinstance(op, Linear)
        ]
        linears = [op for op in linears if not op.outputs[0].last_only]
        ops = [op for op in linears if isinstance(op, Experts)] or linears  # those likeliest to be on the CPU
        ops = ops[:: max(len(ops) // 16, 1) | 1]

        def pays(tokens: int) -> bool:
            chunk, us = Chunk(tokens, 0), self.costs.op_us
            streaming = self.costs.copy_us("weight", sum(t.nbytes for op in ops for t in op.tensors), chunk)
            return streaming + sum(us(op, "gpu", chunk) - us(op, "cpu", chunk) for op in ops) < 0

        return next(filter(pays, _THRESHOLDS), None)

    def offload_batch(self, batch: int) -> int | None:
        """None unless the prompt's chunks gain by it. llama.cpp has no flag for the threshold."""
        if self._threshold is None or self._threshold > min(batch, self.work.prompt):
            return None
        return self._threshold if self.engine == OWN else OFFLOAD_BATCH

    def _settings(self) -> Iterator[list[tuple[int, int | None]]]:
        """Batch sizes and offload thresholds: first those to choose among, then what saves VRAM at any price."""
        work = self.work
        sizes = sorted({min(size, work.context) for size in _BATCHES if size < 2 * max(work.prompt, USUAL_BATCH)})
        sizes = [self.batch] if self.fixed_batch else sizes
        if work.objective == "decode":  # it does not buy decode speed with a slower prefill
            yield [(size, self.offload_batch(size)) for size in sizes if size >= self.batch]
        else:
            usual = [size for size in sizes if size >= min(self.batch, 256)]
            yield [(size, offload) for size in usual[::-1] if (offload := self.offload_batch(size))] + [
                (usual[0], None)
            ]
        for size in [size for size in reversed(sizes) if size <= self.batch]:
            yield [(size, None)]

    def solved(self, vram: int, ram: int) -> list[Candidate]:
        """What the solver finds within the budgets for each setting, and the CPU alone; the best first."""
        found: list[Candidate] = []
        for settings in self._settings() if self.machine.gpu else ():
            to_beat = math.inf
            # With -nkvo, llama.cpp copies each cache to the GPU for every token.
            for kv_on_cpu in (False, True) if self.engine == OWN else (False,):
                for batch, offload in settings:
                    base = replace(self.base, offload_batch=offload, kv_on_cpu=kv_on_cpu)
                    if solution := self._solve(base, batch, vram, ram, to_beat * _DECODE_GIVEN_FOR_PREFILL):
                        found.append(solution[0])
                        to_beat = min(to_beat, solution[1])
            if found:
                break
        if found and self.work.objective == "decode":
            found += self._better_without_offload(self.ranked(found)[0], vram, ram)
        if self.machine.gpu and not self.fixed_batch:
            found += self._whole_with_less_batch(vram, ram)
        found = self.ranked(found)
        if not found or found[0].objective_us >= self._time_on_cpu:
            found += [self.cpu_alone()] * self.cpu_alone().fits(vram, ram)
        return self.ranked(found)

    @cached_property
    def _time_on_cpu(self) -> float:
        chunks = self.work.minimised(self.batch)
        return sum(self.costs.op_us(op, "cpu", chunk) for s in self._stages for op in s.ops for chunk in chunks)

    def ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        """By the objective. A larger batch leads if it prefills faster and decodes alike."""
        unique = {(candidate.placement, candidate.batch): candidate for candidate in candidates}
        ranked = sorted(unique.values(), key=lambda candidate: candidate.objective_us)
        if ranked and self.work.objective == "decode":
            alike = [c for c in ranked if c.objective_us <= ranked[0].objective_us * _DECODE_GIVEN_FOR_PREFILL]
            alike = [c for c in alike if c is ranked[0] or c.batch > ranked[0].batch]
            leader = min(alike, key=lambda candidate: sum(candidate.prefill_us.values()))
            ranked.sort(key=lambda candidate: candidate is not leader)
        return ranked

    def _better_without_offload(self, best: Candidate, vram: int, ram: int) -> list[Candidate]:
        """Room for streaming large experts can cost the reply more time than it saves the prompt."""

        def total_us(candidate: Candidate) -> float:
            return sum(candidate.prefill_us.values()) + self.work.reply * candidate.objective_us

        if best.placement.offload_batch is None:
            return []
        base = replace(self.base, offload_batch=None, kv_on_cpu=best.placement.kv_on_cpu)
        solution = self._solve(base, self.batch, vram, ram, math.inf)
        return [solution[0]] if solution and total_us(solution[0]) < total_us(best) else []

    def _whole_with_less_batch(self, vram: int, ram: int) -> list[Candidate]:
        """If only that lets the GPU hold everything, even prefill gains."""
        whole = replace(self.base, gpu_layers=self.program.blocks + 1)
        on_gpu = [stage.site != HOST for stage in self._stages]
        for batch in (size for size in (self.batch, 256, 128) if size <= self.batch):
            if self._estimate(on_gpu, batch, None) <= vram + _ESTIMATE_ERROR and self.price(whole, batch).fits(
                vram, ram
            ):
                return [self.price(whole, batch)]
        return []

    def _solve(self, base: Placement, batch: int, vram: int, ram: int, to_beat: float) -> tuple[Candidate, int] | None:
        """With the solver's time. The real schedule has the last word on memory, and the budgets yield to it."""
        chunks = self.work.minimised(batch)
        key = (*chunks, base.offload_batch if self.work.objective == "total" else None)
        if key not in self._items:
            self._items[key] = price_stages(self._stages, self.costs, chunks, base.offload_batch)
        if (key, base.kv_on_cpu) not in self._solvers:
            self._solvers[key, base.kv_on_cpu] = Solver(with_caches(self._items[key], base.kv_on_cpu), 2 * GIB)
        solver, scratch = self._solvers[key, base.kv_on_cpu], [*self._scratch(batch, base.offload_batch), (0, 0)]
        budget, floor = vram, 0
        while (choice := solver.best(budget, scratch, floor, to_beat)) and any(choice.on_gpu):
            placement = to_placement(self._stages, choice, self.program.blocks, base)
            if (placement.gpu_layers or 0) > self.program.blocks and not placement.rules:
                placement = replace(placement, offload_batch=OFFLOAD_BATCH)  # there is nothing to offload
            candidate = self.price(placement, batch)
            if candidate.fits(vram, ram):
                return candidate, choice.time_ns
            if candidate.vram_needed_bytes > vram:
                estimate = self._estimate(choice.on_gpu, batch, base.offload_batch)
                budget = estimate - (candidate.vram_needed_bytes - vram)
            if candidate.ram_bytes > ram:
                floor = choice.nbytes + candidate.ram_bytes - ram
        return None

    def _scratch(self, batch: int, offload: int | None) -> list[tuple[int, int]]:
        """For each stage on either device, the VRAM beyond weights and caches that it makes an engine hold."""
        if (batch, offload) not in self._needs:
            peer = PeerNeeds(self._all_on_gpu, batch, offload is not None)
            fixed = {e: MARGIN[e] + runtime_buffer(FIRST_GPU, e, self.machine).bytes for e in (OWN, LLAMA_CPP)}
            fixed[OWN] += self._own_scratch * batch // self.batch
            fixed[LLAMA_CPP] += sum(peer.fixed.values())

            def own(op: Op, on_gpu: bool) -> int:
                return 0 if on_gpu or offload is None else streaming_bytes(op)

            asks = [(fixed[e], own if e == OWN else peer.of_op) for e in self.engines]

            def need(ops: list[Op], on_gpu: bool) -> int:
                return max(nbytes + ask(op, on_gpu) for nbytes, ask in asks for op in ops)

            self._needs[batch, offload] = [(need(s.ops, False), need(s.ops, True)) for s in self._stages]
        return self._needs[batch, offload]

    @cached_property
    def _own_scratch(self) -> int:
        return sum(self._all_on_gpu.scratch(FIRST_GPU).values())

    def _estimate(self, on_gpu: Sequence[bool], batch: int, offload: int | None) -> int:
        """The VRAM that the solver reckons with."""
        placed = list(zip(self._stages, self._scratch(batch, offload), on_gpu, strict=False))
        return sum(stage.nbytes * there for stage, _, there in placed) + max(need[there] for _, need, there in placed)

    def baselines(self, vram: int, ram: int, like: Candidate) -> dict[str, Candidate]:
        """The most that plain -ngl, and --n-cpu-moe, put on the GPU, with the prefill settings of `like`."""
        blocks, offload = self.program.blocks, like.placement.offload_batch
        movable = [stage.site == FREE and isinstance(stage.ops[0], Experts) for stage in self._stages]
        families = {"-ngl {layers}": [True] * len(movable)} | ({"--n-cpu-moe {off}": movable} if any(movable) else {})
        found: dict[str, Candidate] = {}
        for flags, moves in families.items() if self.machine.gpu else ():
            for off in range(blocks + 1):  # blocks that leave the GPU
                on_gpu = [
                    stage.site != HOST and not (leaves and stage.layer is not None and stage.layer < off)
                    for stage, leaves in zip(self._stages, moves, strict=True)
                ]
                if self._estimate(on_gpu, like.batch, offload) > vram + _ESTIMATE_ERROR:
                    continue
                name = flags.format(layers=blocks + 1 - off, off=off)
                plain = Placement.parse(name if "-ngl" in name else f"-ngl {blocks + 1} {name}")
                candidate = self.price(
                    replace(plain, kv_types=self.kv_types, offload_batch=offload, label=""), like.batch
                )
                if candidate.vram_needed_bytes <= vram:
                    found |= {name: candidate} if candidate.fits(vram, ram) else {}
                    break
        return found
