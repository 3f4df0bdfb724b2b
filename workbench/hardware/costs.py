"""The cost model: a machine's facts times an engine's efficiencies. This is our engine's; llama.cpp's extends it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from ..backends.pinning import PINNED_SHARE_OF_RAM
from ..common.device_names import CPU, FIRST_GPU
from ..common.engines import WORKBENCH
from ..model.widened import Widened
from ..opset import Attention, CacheOrState, Combine, Experts, Linear, Map, Op, Route, Routing, Splice
from ..opset.experts import CACHED
from ..schedule import Schedule, Segment
from . import defaults
from .bottleneck import TimeSpent
from .cached_experts import CachedExperts, cautious_hit_rate
from .chunks import Chunk as Chunk
from .chunks import prefill_chunks as prefill_chunks
from .chunks import runs_in as runs_in
from .demands import STAGING_GB_PER_S, Demand, op_demand
from .facts import HOST_PASS, Device, EngineProfile
from .machine import Machine
from .overlap import exposed

_UNSPLIT_POSITIONS = 256
_USUAL_HEAD_SIZE = 128
_FEW_ROWS = 512
_OVERLAP_REACHED = 0.5  # of a pipeline's ideal saving; published runs on two and four cards reach about 0.8 and 0.45

HitRate = Callable[[float, float], float]  # by the share of all experts that is cached, and the CPU's of the misses


def side_of(device: str) -> str:
    return "cpu" if device == CPU else "gpu"


def fastest_threads(times: dict[int, float]) -> int:
    """Return the thread count with the least time. Fewer than all must gain more than the noise of measuring."""
    most = max(times)
    return min(times, key=lambda count: times[count] * (1 if count == most else 1.03))


def _decode_launches(op: Op, position: int) -> float:
    """Return the fixed cost of one of our GPU kernels, in launches of the plainest of its kind."""
    if isinstance(op, Attention):  # a long cache is split, and the pieces are merged
        by_size = (1 + op.cache.head_size / _USUAL_HEAD_SIZE) / 2
        return by_size * (1 + min(op.cache.needed(position) / _UNSPLIT_POSITIONS, 1))
    if isinstance(op, Linear):  # a router holds its rows before the token comes; a norm must end before the products
        is_router = all(weight.dtype == "F32" and weight.rows <= _FEW_ROWS for weight in op.weights)
        return 0.5 if is_router else 1 + 0.25 * bool(op.norm)
    if isinstance(op, Route):
        return 1.5
    return 0.6 if isinstance(op, Map | Splice) else 1  # these reduce nothing


class CostModel:
    """One engine on one machine. `threads` default to those that decode fastest.

    It prices the CPU and the first GPU itself, and has a model like itself for each further one.
    """

    engine = WORKBENCH
    overlaps_streams = True  # with the GPU's work

    def __init__(
        self,
        machine: Machine,
        threads: int | None = None,
        profile: EngineProfile | None = None,
        hit_rate: HitRate | None = None,
    ) -> None:
        self.machine, self.hit_rate = machine, hit_rate
        self._further: dict[str, Self] = {}
        self.known_blocks: dict[object, list[list[Demand]]] = {}  # a cached block's, for each count of misses
        self.is_calibrated = self.engine in machine.engines
        self.profile = profile or machine.engines.get(self.engine) or self.default_profile(machine)
        self.threads = threads or fastest_threads({count: self._slowdown(count, 1) for count in self.thread_counts})
        self._slowdowns = {tokens: self._slowdown(self.threads, tokens) for tokens in (1, 2)}

    @classmethod
    def default_profile(cls, machine: Machine | None) -> EngineProfile:
        runtime = defaults.runtime_bytes(defaults.WORKBENCH_RUNTIME_ON_H200, machine.gpu if machine else None)
        return EngineProfile(defaults.WORKBENCH_EFFICIENCIES, defaults.WORKBENCH_SPREAD, runtime)

    @property
    def default_basis(self) -> str:
        return "this engine's efficiencies on an H100 and an H200"

    @property
    def thread_counts(self) -> list[int]:
        """Those worth choosing among."""
        measured = [int(count) for count in self.profile.decode_slowdown if int(count) <= self.machine.threads]
        return measured or [self.machine.threads]

    def _slowdown(self, threads: int, tokens: int) -> float:
        """Return the measured factor on the CPU's times, between the thread counts that were measured."""
        table = self.profile.decode_slowdown if tokens == 1 else self.profile.prefill_slowdown
        if not table:
            return 1.0
        counts = sorted(map(int, table))
        speeds = [1 / table[str(count)] for count in counts]
        return float(1 / np.interp(threads, [0, *counts], [0, *speeds]))

    def on(self, device: str) -> Self:
        """Return the model that prices this GPU and its link. All price the CPU alike."""
        if device in (CPU, FIRST_GPU) or not self.machine.further_gpus:
            return self
        if device not in self._further:
            machine = self.machine.with_only(device)
            own = (machine.engines.get(self.engine) or self.default_profile(machine)).efficiencies
            of_card = {name: efficiency for name, efficiency in own.items() if name.startswith("gpu")}
            profile = replace(self.profile, efficiencies=self.profile.efficiencies | of_card)
            self._further[device] = type(self)(machine, self.threads, profile, self.hit_rate)
        return self._further[device]

    def device(self, side: str) -> Device:
        device = self.machine.cpu if side == "cpu" else self.machine.gpu
        assert device is not None
        return device

    # What work asks of the machine. Another engine differs in these.

    def op_demands(self, op: Op, side: str, chunk: Chunk) -> list[Demand]:
        launches = _decode_launches(op, chunk.position) if side == "gpu" and chunk.tokens == 1 else 1
        return [self._op_demand(op, side, chunk, launches)]

    def _op_demand(self, op: Op, side: str, chunk: Chunk, launches: float) -> Demand:
        device = self.device(side)
        demand = op_demand(op, side, device, chunk.tokens, chunk.position, launches)
        if side == "cpu" and not self.profile.decode_slowdown and self.threads < device.cores:
            return demand._replace(compute_us=demand.compute_us * device.cores / self.threads)
        return demand

    def copy_demands(self, nbytes: int) -> list[Demand]:
        """An activation's crossing."""
        return [Demand("link copy", 1, self._link_us(nbytes))]

    def flagged_copy_demands(self, nbytes: int) -> list[Demand]:
        """A crossing while the devices overlap: a kernel moves the row, and no host waits for the GPU."""
        return [Demand("gpu other", 1), Demand("link copy", 0, self._link_us(nbytes))]

    def stream_demands(self, op: Op, nbytes: float, chunk: Chunk, is_pinned: bool, beside_us: float) -> list[Demand]:
        """An op's weights on their way to the GPU. Pinned ones start while it works for `beside_us` on earlier ops."""
        is_chosen = isinstance(op, Experts) and op.inputs[0].rows(chunk.tokens) == 1
        if not is_pinned or is_chosen or any(isinstance(weight, Widened) for weight in op.weights):
            return self.upload_demands(nbytes, is_pinned=False)
        return exposed(self.upload_demands(nbytes, is_pinned), beside_us, partial(self.pass_us, tokens=chunk.tokens))

    def pins(self, schedule: Schedule) -> bool:
        """Return whether the weights that a GPU reads from the host are pinned."""
        return sum(weight.nbytes for weight in schedule.pinned_weights()) <= self.pinnable_bytes

    @property
    def pinnable_bytes(self) -> int:
        return int(PINNED_SHARE_OF_RAM * self.machine.cpu.memory_bytes)

    def expected_hit_rate(self, share: float, routing: Routing, cpu_share: float | None = None) -> float:
        return self.hit_rate(share, cpu_share or 0) if self.hit_rate else cautious_hit_rate(share, routing)

    def upload_demands(self, nbytes: float, is_pinned: bool) -> list[Demand]:
        """Memory that is not pinned goes through a staging buffer first."""
        demands = [Demand("link weights", 0, self._link_us(nbytes))]
        if not is_pinned:
            megabytes = nbytes / 1e6
            memory_us, compute_us = 1e3 / self.machine.cpu.read_gb_per_s, 1e3 / STAGING_GB_PER_S
            demands.append(Demand("link staging", 0, megabytes * memory_us, megabytes * compute_us))
        return demands

    def ram_demand(self, name: str, nbytes: float) -> Demand:
        """Return a read of the RAM, as part of the CPU's work of that `name`."""
        return Demand(name, 0, nbytes / self.machine.cpu.read_gb_per_s / 1e3)

    def _link_us(self, nbytes: float) -> float:
        assert self.machine.link_gb_per_s is not None
        return nbytes / self.machine.link_gb_per_s / 1e3

    def host_cache_demands(self, op: Op, chunk: Chunk) -> list[Demand]:
        """An op whose cache or state is on the CPU, while the ops around it run on the GPU."""
        return self.op_demands(op, "cpu", chunk)

    def borrowing_demands(self, cache: CacheOrState, chunk: Chunk) -> list[Demand]:
        """The rows of a host's cache that cross, both ways, when an offloaded prefill attends on the GPU."""
        return self.upload_demands((cache.needed(chunk.position) + chunk.tokens) * cache.nbytes(1), is_pinned=True)

    def pass_demands(self, schedule: Schedule, chunk: Chunk) -> Iterator[Demand]:
        """Yield all that one pass over the chunk's tokens does, on a machine with one GPU at most."""
        return (demand for _, demand in self._demands_by_gpu(schedule, chunk))

    def _demands_by_gpu(self, schedule: Schedule, chunk: Chunk) -> Iterator[tuple[str, Demand]]:
        """Yield each demand of a pass with the device whose model prices it. A CPU's op counts with its block's."""
        yield CPU, Demand(HOST_PASS, max(len(schedule.gpus), 1))  # each GPU's part is launched and awaited on its own
        variant, is_pinned = schedule.for_tokens(chunk.tokens), self.pins(schedule)
        cache = self.cached_experts(schedule, is_pinned)
        on_gpu = [segment for segment in variant.segments if segment.device != CPU]
        for segment in variant.segments:
            yield from self._segment_demands(segment, schedule, chunk, is_pinned, cache)
            costs, overlaps = self.on(segment.device), cache is not None and cache.overlaps and chunk.tokens == 1
            for transfers, end in ((segment.uploads, 0), (segment.downloads, -1)):
                for value in (transfer.value for transfer in transfers):
                    if chunk.with_logits or not value.last_only:
                        copy = (
                            costs.flagged_copy_demands
                            if overlaps and segment is not on_gpu[end]
                            else costs.copy_demands
                        )
                        yield from ((segment.device, demand) for demand in copy(value.nbytes(chunk.tokens)))
        if cache and variant is not schedule:
            yield from ((cache.pool.gpu, demand) for demand in cache.reloading(chunk))

    def cached_experts(self, schedule: Schedule, is_pinned: bool) -> CachedExperts | None:
        """The devices take turns without pinning, and beside weights that the host has to stream."""
        if (pool := schedule.pool) is None:
            return None
        overlaps = is_pinned and not any(segment.streams for segment in schedule.segments)
        return CachedExperts(self.on(pool.gpu), pool, schedule.placement.moe_cache_cpu_share, is_pinned, overlaps)

    def _segment_demands(
        self, segment: Segment, schedule: Schedule, chunk: Chunk, is_pinned: bool, cache: CachedExperts | None
    ) -> Iterator[tuple[str, Demand]]:
        """Both devices' shares of a cached block are priced together, at the GPU's Combine."""
        mixture: list[Op] = []
        beside_us = 0.0  # the GPU's work since weights last crossed, or since a token's row left for the CPU
        for op in segment.ops:
            if not runs_in(op, chunk):
                continue
            device = segment.device
            if device == CPU:
                device = schedule.placement.layer_device(op.layer, schedule.program.blocks)
            costs = self.on(device)
            if cache and isinstance(op, Experts | Combine) and op.share:
                if op.share != CACHED:
                    continue
                mixture.append(op)
                if isinstance(op, Experts):
                    continue
                demands = cache.demands(mixture, chunk, schedule.for_tokens(chunk.tokens) is not schedule, beside_us)
                mixture, beside_us = [], 0.0
            else:
                demands = costs._placed_demands(op, segment, schedule, chunk, is_pinned, beside_us)
            yield from ((device, demand) for demand in demands)
            if cache and isinstance(op, Route) and chunk.tokens == 1 and op.routing in cache.pool.index_of:
                beside_us = 0.0
            elif self.overlaps_streams and (cache or segment.streams):
                own_us = costs.pass_us((demand for demand in demands if demand.name.startswith("gpu")), chunk.tokens)
                beside_us = own_us if op in segment.streams else beside_us + own_us

    def _placed_demands(
        self, op: Op, segment: Segment, schedule: Schedule, chunk: Chunk, is_pinned: bool, beside_us: float
    ) -> list[Demand]:
        """Return what an op asks where the schedule has put it, with the sending of its weights."""
        if segment.device == CPU and op.cache_or_state:
            is_offloaded = schedule.for_tokens(chunk.tokens) is not schedule
            if is_offloaded or schedule.placement.layer_device(op.layer, schedule.program.blocks) != CPU:
                return self.host_cache_demands(op, chunk)
        demands = self.op_demands(op, side_of(segment.device), chunk)
        if stream := segment.streams.get(op):
            demands += self.stream_demands(op, stream.nbytes(chunk.tokens), chunk, is_pinned, beside_us)
            if stream.chosen_experts(chunk.tokens):
                demands += self.copy_demands(0)  # the host reads which they are
        if isinstance(op, Attention) and op in segment.borrowers:
            demands += self.borrowing_demands(op.cache, chunk)
        return demands

    def is_pipelined(self, schedule: Schedule) -> bool:
        """Return whether several GPUs work on a prompt's chunks at once."""
        return False

    # What it costs.

    def us(self, demands: Iterable[Demand], chunk: Chunk) -> float:
        """Return the time of these demands in all the chunk's passes."""
        return chunk.passes * self.pass_us(demands, chunk.tokens)

    def pass_us(self, demands: Iterable[Demand], tokens: int) -> float:
        return sum(self._demand_us(demand, tokens) for demand in demands)

    def _demand_us(self, demand: Demand, tokens: int) -> float:
        us = demand.us(self.profile.efficiencies[demand.name])
        if demand.name.startswith("cpu"):
            return max(us * self._slowdowns[min(tokens, 2)], demand.memory_us)
        return us

    def op_us(self, op: Op, side: str, chunk: Chunk) -> float:
        return self.us(self.op_demands(op, side, chunk), chunk) if runs_in(op, chunk) else 0

    def time_spent(self, schedule: Schedule, chunks: Sequence[Chunk]) -> TimeSpent:
        us: dict[str, float] = defaultdict(float)  # by the first word of each kind of work
        gpu_us: dict[str, float] = defaultdict(float)  # by device
        cpu_bytes = least_us = 0.0
        for chunk in chunks:
            for device, demand in self._demands_by_gpu(schedule, chunk):
                resource = demand.name.partition(" ")[0]
                spent = chunk.passes * self.on(device)._demand_us(demand, chunk.tokens)
                us[resource] += spent
                if demand.name != "link staging":
                    least_us += chunk.passes * demand.memory_us
                if resource == "cpu":
                    cpu_bytes += chunk.passes * demand.memory_us * self.machine.cpu.read_gb_per_s * 1e3
                elif resource == "gpu":
                    gpu_us[device] += spent
        if self.is_pipelined(schedule) and all(chunk.tokens > 1 for chunk in chunks):
            # At best, one chunk passes through all cards, and the others follow at the pace of the busiest.
            passes = sum(chunk.passes for chunk in chunks)
            at_best = (us["gpu"] + (passes - 1) * max(gpu_us.values())) / passes
            overlapped = us["gpu"] - _OVERLAP_REACHED * (us["gpu"] - at_best)
            least_us, us["gpu"] = least_us * overlapped / us["gpu"], overlapped
        return TimeSpent(us["cpu"], us["gpu"], us["link"], us["host"], cpu_bytes, least_us)
