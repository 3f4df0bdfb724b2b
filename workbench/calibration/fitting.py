"""Fits our engine's efficiencies to the probes' timed ops, crossings and streams, and then to their whole tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..common.device_names import CPU
from ..hardware import Machine
from ..hardware.costs import Chunk, CostModel, side_of
from ..hardware.defaults import WORKBENCH_EFFICIENCIES
from ..hardware.demands import efficiency_for
from ..hardware.facts import HOST_PASS, Efficiency, is_relative_to_our_rate, kinds_of_work
from ..hardware.least_squares import Observation, ObservedWork, Prior
from ..opset import Embed
from . import probes
from .factors import GPU_DEVIATION, HOST_DEVIATION, Factor, fit_factors
from .probes import Sample

# Timers lengthen the ops that they time, and an op's fixed cost differs when the devices take turns.
_CORRECTIONS = {
    "GPU launches": Factor("gpu (.*matvec|attention|recurrent|other)", ("launch_us",), 0.1),
    "CPU launches": Factor("cpu (.*matvec|attention|recurrent|other)", ("launch_us",), 0.3),
    "CPU products": Factor("cpu matvec", ("bandwidth", "compute"), 0.05),
    "CPU experts": Factor("cpu experts matvec", ("bandwidth", "compute"), 0.05),
    "crossing": Factor("link copy", ("launch_us",), 0.3),
}


def fit_efficiencies(samples: Sequence[Sample], machine: Machine) -> dict[str, Efficiency]:
    """`machine` has the measured facts, and no engine yet."""
    costs = CostModel(machine)
    efficiencies = {name: WORKBENCH_EFFICIENCIES[name] for name in kinds_of_work(machine.gpu is not None)}
    for name, observations in _timed_ops(samples, costs).items():
        efficiencies[name] = fit_kind(name, observations, efficiencies[name])
    if machine.gpu is None:
        efficiencies[HOST_PASS] = Efficiency(_median(sample.overhead_us for sample in _decodes(samples, CPU)))
    else:
        efficiencies |= _fixed_costs(samples) | {"link staging": _staging(samples, costs)}
    tokens = [_whole_token(sample, costs) for sample in samples if sample.chunk.tokens == 1]
    return fit_factors(efficiencies, tokens, _CORRECTIONS)


def _whole_token(sample: Sample, costs: CostModel) -> Observation:
    is_on_gpu_alone = sample.schedule.gpu and not sample.schedule.placement.rules
    demands = costs.pass_demands(sample.schedule, _middle(sample.chunk))
    return Observation.of(demands, sample.plain_us, GPU_DEVIATION if is_on_gpu_alone else HOST_DEVIATION)


def _middle(chunk: Chunk) -> Chunk:
    """Return the chunk that stands for all the steps that were timed from this one on."""
    return chunk._replace(position=chunk.position + probes.SIZES.steps // 2) if chunk.tokens == 1 else chunk


def _timed_ops(samples: Sequence[Sample], costs: CostModel) -> dict[str, list[Observation]]:
    """Return the ops of passes on one device alone, by kind. Each takes an equal share of the gaps between kernels."""
    by_kind = defaultdict(list)
    for sample in samples:
        if sample.schedule.placement.rules:
            continue
        chunk, alone_on = _middle(sample.chunk), sample.schedule.gpu or CPU
        for op, device, us in sample.ops:
            is_last_row_of_batch = chunk.tokens > 1 and op.outputs[0].last_only
            if device != alone_on or isinstance(op, Embed) or is_last_row_of_batch:
                continue
            (demand,) = costs.op_demands(op, side_of(device), chunk)
            us = max(us + sample.gap_us / len(sample.ops), 0.01)
            # An op counts by its share of its pass, so that each pass counts alike.
            by_kind[demand.name].append(Observation.of([demand], us, weight=20 * us / sample.wall_us))
    return by_kind


def fit_kind(name: str, observations: Sequence[Observation], usual: Efficiency) -> Efficiency:
    """Return the efficiency of one kind of work. What the observations cannot tell stays near the `usual`."""
    # A matvec that is slower than usual is held back by its cores, and would not be on a card with slower memory.
    least_bandwidth = min(usual.bandwidth, 0.99) if name.endswith("matvec") else 1e-9
    priors = {
        "launch_us": Prior(usual.launch_us, 1.5),
        "bandwidth": Prior(usual.bandwidth, 0.5, least=least_bandwidth, most=1),
        "compute": Prior(usual.compute, 1.5, most=100 if is_relative_to_our_rate(name) else 1),
    }
    return Efficiency(**ObservedWork(observations, lambda fit, _: {name: Efficiency(**fit)}).fit(priors))


def _decodes(samples: Sequence[Sample], placement: str) -> list[Sample]:
    return [sample for sample in samples if str(sample.schedule.placement) == placement and sample.chunk.tokens == 1]


def _median(values: Iterable[float]) -> float:
    return max(float(np.median(list(values))), 0)


def _fixed_costs(samples: Sequence[Sample]) -> dict[str, Efficiency]:
    """Return what a pass and a crossing cost beyond the ops, less what the timers themselves cost."""
    on_gpu = _decodes(samples, "gpu")
    pass_us = _median(sample.overhead_us - sample.gap_us for sample in on_gpu)
    gap_us = _median(sample.gap_us / len(sample.ops) for sample in on_gpu)
    pass_timers_us = _median(sample.wall_us - sample.plain_us for sample in on_gpu)

    def per_crossing(sample: Sample, us: float) -> float:
        return us / (len(sample.schedule.copies(1)) - 2)  # beyond the two copies of every pass

    # A crossing is timed beside real work, which leaves the driver's code cold.
    timed = []
    for sample in _decodes(samples, probes.FFN_ON_CPU):
        gpu_ops = sum(device != CPU for _, device, _ in sample.ops)
        timed.append(per_crossing(sample, sample.overhead_us - pass_us - gap_us * gpu_ops))
    crossing_us = _median(timed)
    crossing_timers_us = _median(
        per_crossing(sample, sample.wall_us - sample.plain_us - pass_timers_us)
        for sample in _decodes(samples, probes.NORMS_ON_CPU)
    )
    crossing_us -= min(crossing_timers_us, crossing_us / 2)
    return {
        HOST_PASS: Efficiency(max(pass_us - pass_timers_us - 2 * crossing_us, 0)),
        "link copy": Efficiency(crossing_us),
    }


def _staging(samples: Sequence[Sample], costs: CostModel) -> Efficiency:
    """Return the efficiency that accounts for what streamed weights take beyond their time on the link."""
    per_megabyte = []
    for sample in samples:
        copies = sample.schedule.copies(sample.chunk.tokens)
        if streamed := sum(nbytes for _, kind, nbytes in copies if kind == "weight"):
            per_megabyte.append(sample.overhead_us / streamed * 1e6)
    on_link, staging = costs.upload_demands(1e6, is_pinned=False)
    usual = WORKBENCH_EFFICIENCIES[staging.name]
    return efficiency_for(staging, _median(per_megabyte) - on_link.memory_us, usual.bandwidth)
