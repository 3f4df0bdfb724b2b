"""How many of a block's missed experts cross the link to the GPU, while the CPU computes the others."""

import time
from statistics import median

import numpy as np

from ..backends.lowering import Addresses, lower
from ..opset import Experts, Value
from ..opset.experts import MISSED
from ..profile import timers
from ..profile.labels import op_label
from ..runtime.routine import QueuedWork, Routine
from ..schedule import Schedule
from .expert_homes import ExpertHomes
from .residence import Residence

_BLOCKS, _LINK_EXPERTS, _TRIES = 8, 16, 5
_LEAST_GAIN = 1.05
_LINK_DELAY_S = 20e-6  # beyond the bytes' time: a fetch starts slowly, and the GPU's own experts wait for its end


def counts_for_share(cpu_share: float, used: int) -> list[int]:
    return [misses - round(misses * cpu_share) for misses in range(used + 1)]


def fastest_counts(cpu_s: float, link_s: float, slowdown: float, used: int, delay_s: float = 0) -> list[int]:
    """From an expert's time on each way alone, and how much slower both are when they read the RAM together."""

    def seconds(misses: int, crossing: int) -> float:
        if crossing == 0:
            return misses * cpu_s / _LEAST_GAIN
        shorter, longer = sorted((delay_s + crossing * link_s, (misses - crossing) * cpu_s))
        return longer + (slowdown - 1) * shorter

    return [min(range(misses + 1), key=lambda crossing: seconds(misses, crossing)) for misses in range(used + 1)]


def measured_counts(schedule: Schedule, homes: ExpertHomes, cpu: Residence, gpu: Residence) -> list[int]:
    """Time the model's own experts on the CPU, over the link, and both at once. It takes a few tokens' time."""
    pool, random = homes.pool, np.random.default_rng(0)
    routings = [block.routing for block in pool.blocks[:_BLOCKS]]
    ops = [
        op
        for segment in schedule.segments
        for op in segment.ops
        if isinstance(op, Experts) and op.share == MISSED and op.routing in routings
    ]
    rows: dict[Value, np.ndarray] = {v: np.ones(v.width, np.float32) for op in ops for v in op.inputs + op.outputs}
    at = Addresses(
        value=lambda value: rows[value].ctypes.data,
        weights=cpu.weights,
        state={},
        capacity=0,
        workspace=cpu.scratch["workspace"],
    )
    on_cpu = QueuedWork(cpu.runner, [(op_label(op, cpu.device, 1), lower(op, 1, at)) for op in ops], stepwise=False)
    over_link = QueuedWork(
        gpu.runner, [homes.table_upload(is_for_token=False), homes.admission()], stepwise=False, is_awaited=False
    )
    link_ends = QueuedWork(gpu.runner, [], stepwise=False)

    def seconds(queued: list[QueuedWork], link_experts: int) -> float:
        routine, times = Routine(queued, repeated=True), []
        for _ in range(_TRIES):  # other experts each time, since a CPU's cache can hold many
            for op in ops:
                rows[op.inputs[-1]][op.routing.width :][: pool.used] = random.permutation(pool.experts)[: pool.used]
            ids = random.permutation(homes.table.size)[:link_experts]
            homes.admissions.set(np.column_stack([ids, pool.slots + np.arange(len(ids)) % pool.used]))
            started = time.perf_counter()
            routine.run(0)
            times.append(time.perf_counter() - started)
        return median(times)

    with timers.recording_into(None):
        cpu_experts, link_experts = len(routings) * pool.used, min(_LINK_EXPERTS, homes.table.size)
        cpu_s = seconds([on_cpu], 0) / cpu_experts
        link_s = seconds([over_link, link_ends], link_experts) / link_experts
        link_experts = min(max(round(cpu_experts * cpu_s / link_s), 1), homes.table.size)
        together_s = seconds([over_link, on_cpu, link_ends], link_experts)
    slowdown = max(together_s / max(cpu_experts * cpu_s, link_experts * link_s), 1)
    return fastest_counts(cpu_s, link_s, slowdown, pool.used, _LINK_DELAY_S)
