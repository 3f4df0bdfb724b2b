"""llama.cpp's cost model. It prices the model's own ops, so what our engine fuses changes nothing here."""

import json
import math
import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP
from ..common.units import GIB, round_up
from ..hardware import Machine
from ..hardware.costs import Chunk, CostModel
from ..hardware.defaults import runtime_bytes
from ..hardware.demands import Demand, share_of_experts_used
from ..hardware.facts import Device, Efficiency, EngineProfile, Generation, Spread
from ..hardware.overlap import partly
from ..hardware.type_rates import cpu_for_llama_cpp
from ..opset import (
    AddToStreams,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Experts,
    GateStreams,
    Indexer,
    Linear,
    Map,
    Op,
    Route,
    Scan,
    SelectiveScan,
    SparseAttention,
    Splice,
    is_dense,
)
from ..opset.reference import GATES
from ..placement import Placement
from ..schedule import Schedule, Segment
from ..schedule.schedule import CONTEXT_PADDING
from .buffers import RUNTIME_ON_H200, is_pipelined
from .cpu_share import SharedMisses
from .expert_biases import biases_of
from .expert_cache import MOST_TOKENS, is_cacheable, pools_by_layer

FITTED_PATH = Path(__file__).with_name("fitted.json")  # written by `python -m benchmarks.published`
PINNING_RESERVE = 4 * GIB  # of RAM that pinned weights, which cannot be paged out, leave to everything else

# The kernels that an op takes on the GPU, where that is not one.
_KERNELS: dict[type[Op], float] = {
    Attention: 3,  # storing K and V, attending, merging the pieces
    Combine: 2,
    Convolution: 4,  # with the copies of its state
    DeltaRule: 8,  # with its gates and norms
    Scan: 8,  # likewise
    SelectiveScan: 8,  # likewise
    SparseAttention: 3,
    Indexer: 16,  # storing, gathering and pooling the keys; norms and RoPE; scores, the best of them, and a mask
    AddToStreams: 3,  # with the sigmoid of its weights, and their factor
    GateStreams: 11,
    Splice: 0.5,  # often a view
}
# Up shares the kernels of gate, and a head's norm that of the rotation.
_FUSED_WITH_NEIGHBOUR = re.compile(r"\.(ffn_up(_exps|_shexp)?|attn_[qk]_norm)\.")
_ROUTED_IN_ONE_KERNEL = {2**power for power in range(10)} | {288, 384, 576}  # counts of experts
_STEPS_OF_ROUTING = 6
_F32_MATMUL_SLOWNESS = 6  # cuBLAS, without tensor cores
# Of the queries that share a KV head, in numbers: where the efficiency holds as it is, and the widest that was timed.
_USUAL_QUERY_WIDTH, _WIDEST_QUERY_WIDTH = 1024, 8192
_UPLOAD_LAUNCH = 0.07  # of one missing expert's matrix, in crossings: nothing waits for it
# A schedule has two crossings for a block's experts on the CPU. With a cache, the host only waits for the router's
# choices; with a CPU share, the row comes along with them, and the CPU's sum has to go back. Fitted on an H200.
_SCHEDULED_CROSSINGS, _CROSSINGS_IF_CACHED, _CROSSINGS_IF_SHARED = 2, 1.25, 2.5
_CACHE_IN_PREFILL = 0.5  # a cache of a tenth of the experts saves a prompt about a twentieth of its uploads


class CardClass(NamedTuple):
    """All that the defaults tell cards apart by."""

    generation: Generation = "Ampere"
    power_limited: bool = False

    @classmethod
    def of(cls, gpu: Device | None) -> "CardClass":
        return cls(gpu.generation, gpu.power_limited) if gpu else cls()


@cache
def fitted() -> dict[str, Any]:
    return json.loads(FITTED_PATH.read_text())


def efficiencies_from(fit: Mapping[str, float], card: CardClass) -> dict[str, Efficiency]:
    """Return the efficiency of every kind of work, from the few numbers that are fitted to published speeds."""
    launch_us, bandwidth = fit["GPU launch, us"], fit["GPU bandwidth"]
    prefill = fit.get(f"prefill on {card.generation}", 1.0)
    if card.power_limited:
        prefill *= fit["prefill when power-limited"]
    unpacking = fit["GPU unpacking"]
    if card.generation != "Ampere":
        unpacking *= fit["unpacking before Ampere"]
    matvec = Efficiency(launch_us, bandwidth, unpacking)
    small = Efficiency(launch_us, bandwidth, 0.02)
    cpu_matvec = Efficiency(3.0, fit["CPU bandwidth"], fit["CPU unpacking"])
    cpu_small = Efficiency(2.0, fit["CPU bandwidth"], 0.03)
    return {
        "host pass": Efficiency(fit["pass, us"]),
        "gpu matvec": matvec,
        "gpu experts matvec": matvec,
        "gpu attention": Efficiency(launch_us, bandwidth, 0.02),
        "gpu recurrent": small,
        "gpu matmul": Efficiency(launch_us, bandwidth, fit["GPU matmul"] * prefill),
        "gpu experts matmul": Efficiency(launch_us, bandwidth, fit["GPU experts matmul"] * prefill),
        "gpu prefill attention": Efficiency(launch_us, bandwidth, fit["GPU prefill attention"] * prefill),
        "gpu prefill recurrent": Efficiency(launch_us, bandwidth, fit["GPU prefill recurrent"]),
        "gpu other": small,
        "cpu matvec": cpu_matvec,
        "cpu experts matvec": cpu_matvec,
        "cpu attention": Efficiency(3.0, fit["CPU bandwidth"], fit["CPU attention"]),
        "cpu recurrent": Efficiency(2.0, 0.1, 0.03),  # more threads barely speed it up
        "cpu matmul": Efficiency(3.0, fit["CPU bandwidth"], fit["CPU matmul"]),
        "cpu experts matmul": Efficiency(3.0, fit["CPU bandwidth"], fit["CPU matmul"]),
        "cpu prefill attention": Efficiency(3.0, fit["CPU bandwidth"], 0.08),
        "cpu prefill recurrent": cpu_small,
        "cpu other": cpu_small,
        "link copy": Efficiency(fit["crossing, us"]),
        "link weights": Efficiency(),
        "link staging": Efficiency(0.0, fit["staging bandwidth"], 10.0),
    }


class LlamaCppCosts(CostModel):
    engine = LLAMA_CPP
    overlaps_streams = False

    @classmethod
    def default_profile(cls, machine: Machine | None) -> EngineProfile:
        gpu = machine.gpu if machine else None
        efficiencies = efficiencies_from(fitted()["parameters"], CardClass.of(gpu))
        return EngineProfile(efficiencies, Spread(**fitted()["spread"]), runtime_bytes(RUNTIME_ON_H200, gpu))

    @property
    def default_basis(self) -> str:
        return f"llama.cpp's published speeds on {fitted()['machines']} machines"

    def device(self, side: str) -> Device:
        return self._cpu if side == "cpu" else super().device(side)

    @cached_property
    def _cpu(self) -> Device:
        """A machine that is being calibrated has a date, but is not `is_calibrated` yet."""
        return cpu_for_llama_cpp(self.machine.cpu, is_described=not self.machine.date)

    def op_demands(self, op: Op, side: str, chunk: Chunk) -> list[Demand]:
        demands = []
        for part in op.unfused:
            # Each schedule has its own copies of a program's ops, which differ only in their weights and caches.
            key = part.outputs[0], part.weights, part.cache_or_state, side, chunk.tokens, chunk.position
            if key not in self._part_demands:
                self._part_demands[key] = self._part_demand(part, side, chunk)
            demands.append(self._part_demands[key])
        return demands

    @cached_property
    def _part_demands(self) -> dict[object, Demand]:
        return {}

    def _part_demand(self, op: Op, side: str, chunk: Chunk) -> Demand:
        demand = self._op_demand(op, side, chunk, _gpu_kernels(op) if side == "gpu" else 1)
        if demand.name == "gpu matmul" and op.weights[0].dtype == "F32":
            flops = op.flops(chunk.tokens, chunk.position)
            return demand._replace(compute_us=_F32_MATMUL_SLOWNESS * flops / self.device(side).peak_gflop_per_s / 1e3)
        if demand.name == "cpu attention" and isinstance(op, Attention):
            return demand._replace(compute_us=demand.compute_us * _cpu_attention_slowness(op))
        return demand

    def stream_demands(self, op: Op, nbytes: float, chunk: Chunk, is_pinned: bool, beside_us: float) -> list[Demand]:
        """It sends only the experts that the chunk uses, from pinned memory unless the file is mapped."""
        used = share_of_experts_used(op, chunk.tokens) * sum(tensor.nbytes for tensor in op.tensors)
        return self.upload_demands(used, is_pinned)

    def host_cache_demands(self, op: Op, chunk: Chunk) -> list[Demand]:
        """It copies the cache or state to the GPU, and works on the copy. The original is in pinned memory."""
        assert op.cache_or_state is not None
        nbytes = op.cache_or_state.nbytes(round_up(chunk.position + chunk.tokens, CONTEXT_PADDING))
        return [*self.op_demands(op, "gpu", chunk), *self.upload_demands(nbytes, is_pinned=True)]

    def _placed_demands(
        self, op: Op, segment: Segment, schedule: Schedule, chunk: Chunk, is_pinned: bool, beside_us: float
    ) -> list[Demand]:
        placement = schedule.placement
        if placement.moe_cache_mib and is_cacheable(op):
            pool = pools_by_layer(schedule.program, placement).get(op.layer)
            if pool and segment.device in (CPU, pool.gpu):
                return self.cached_demands(op, chunk, pool.share, placement, is_streamed=segment.device != CPU)
        demands = super()._placed_demands(op, segment, schedule, chunk, is_pinned, beside_us)
        if segment.device == CPU and not _is_last_product(op):  # that one's result goes to the GPU anyway
            blocks = schedule.program.blocks
            devices = [placement.tensor_device(bias.name, op.layer, blocks) for bias in biases_of(op)]
            demands += self._round_trips(op, chunk, sum(device != CPU for device in devices))
        return demands

    def _round_trips(self, op: Op, chunk: Chunk, count: int) -> list[Demand]:
        """Those of an op's result, to the other device and back."""
        return 2 * count * self.copy_demands(op.outputs[0].nbytes(chunk.tokens)) if count else []

    def cached_demands(
        self, op: Op, chunk: Chunk, share: float, placement: Placement, is_streamed: bool
    ) -> list[Demand]:
        """Return what experts on the CPU ask when a `share` of them is in the cache.

        The GPU waits for the uploads. The CPU computes its share of the misses beside both.
        """
        assert isinstance(op, Experts)
        used = share_of_experts_used(op, chunk.tokens)
        used_bytes = used * sum(tensor.nbytes for tensor in op.tensors)
        if is_streamed:
            uploads = self.upload_demands(used_bytes * (1 - _CACHE_IN_PREFILL * share), placement.is_pinned)
            return self.op_demands(op, "gpu", chunk) + uploads
        if op.inputs[0].rows(chunk.tokens) > MOST_TOKENS:
            return self.op_demands(op, "cpu", chunk)
        cpu_share, biases = placement.moe_cache_cpu_share or 0, biases_of(op)
        hit = self.expected_hit_rate(share, op.routing, cpu_share)
        on_gpu, on_cpu = (tuple(self.op_demands(op, side, chunk)) for side in ("gpu", "cpu"))
        chosen, launches = used * op.routing.experts, _UPLOAD_LAUNCH * len(op.weights)
        if cpu_share and not biases:
            count, is_pinned = round(chosen), placement.is_pinned
            misses = SharedMisses(
                on_gpu, on_cpu, count, used_bytes / count, launches, cpu_share, is_pinned, chunk.tokens
            )
            return [*misses.demands(self, hit), _beyond_schedule(op, _CROSSINGS_IF_SHARED)]
        uploaded = (1 - hit) * (1 - cpu_share)
        demands = [
            *on_gpu,
            *self.upload_demands(uploaded * used_bytes, placement.is_pinned),
            Demand("link copy", uploaded * chosen * launches),
            _beyond_schedule(op, _CROSSINGS_IF_CACHED),
        ]
        if cpu_share:  # wherever the biases are, one device has to visit them, so the two take turns
            return demands + partly(on_cpu, (1 - hit) * cpu_share) + self._round_trips(op, chunk, len(biases))
        rules = [placement.rule_for(bias.name) for bias in biases]
        return demands + self._round_trips(op, chunk, sum(rule.device == CPU for rule in rules if rule))

    def pins(self, schedule: Schedule) -> bool:
        return schedule.placement.is_pinned

    @property
    def pinnable_bytes(self) -> int:
        return self.machine.cpu.memory_bytes - PINNING_RESERVE

    def is_pipelined(self, schedule: Schedule) -> bool:
        return is_pipelined(schedule)


def _is_last_product(op: Op) -> bool:
    """Of a block's experts."""
    return isinstance(op, Experts) and len(op.inputs) == 2


def _beyond_schedule(op: Op, crossings: float) -> Demand:
    """Return what makes up a block's `crossings`, once for all its products. It is negative if they are fewer."""
    return Demand("link copy", crossings - _SCHEDULED_CROSSINGS if _is_last_product(op) else 0)


def _cpu_attention_slowness(op: Attention) -> float:
    """Return the factor on a FLOP's time in decode. The power is measured, by `benchmarks.cpu_attention`.

    Heads take turns to stride through the cache, and the first of each KV head waits for the RAM at every position.
    """
    width = op.inputs[0].width / op.cache.kv_heads
    return math.sqrt(_USUAL_QUERY_WIDTH / min(width, _WIDEST_QUERY_WIDTH))


def _gpu_kernels(op: Op) -> float:
    if op.weights and _FUSED_WITH_NEIGHBOUR.search(op.weights[0].name):
        return 0
    if isinstance(op, Linear):
        return 1 if is_dense(op.weights[0]) else 2  # the input is quantised first
    if isinstance(op, Map) and op.function in ("Add", *GATES):
        return 0  # it is fused into the product before it
    if isinstance(op, Route):
        experts = op.routing.experts
        return 1 if experts in _ROUTED_IN_ONE_KERNEL else _STEPS_OF_ROUTING
    return _KERNELS.get(type(op), 1)
