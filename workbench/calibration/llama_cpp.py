"""Calibrates llama.cpp. It reports only whole passes, so groups of its default efficiencies are scaled to fit them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..common.device_names import CPU
from ..common.engines import WORKBENCH
from ..hardware import Machine
from ..hardware.costs import Chunk, fastest_threads
from ..hardware.defaults import CALIBRATED_SPREAD
from ..hardware.facts import EngineProfile, kinds_of_work
from ..hardware.least_squares import Observation
from ..llamacpp.buffers import llama_cpp_buffers
from ..llamacpp.costs import LlamaCppCosts
from ..llamacpp.export import bench_arguments, work_arguments
from ..llamacpp.runner import BenchTest, run_llama_bench
from ..model import Model
from ..placement import Placement
from ..program import build_program
from ..schedule import Schedule, build_schedule
from . import probes
from .factors import GPU_DEVIATION, HOST_DEVIATION, Factor, fit_factors

FACTORS = {
    "GPU launches": Factor("gpu .*", ("launch_us",), 0.5),
    "GPU expert launches": Factor("gpu experts matvec", ("launch_us",), 0.3),
    "GPU recurrent launches": Factor("gpu recurrent", ("launch_us",), 0.5),
    "GPU unpacking": Factor("gpu .*matvec", ("compute",), 0.7),
    "GPU experts": Factor("gpu experts matvec", ("compute",), 0.3),
    "GPU attention": Factor("gpu attention", ("compute",), 1.0),
    "GPU matmul": Factor("gpu .*matmul", ("compute",), 0.7),
    "GPU experts matmul": Factor("gpu experts matmul", ("compute",), 0.5),
    "GPU prefill attention": Factor("gpu prefill attention", ("compute",), 0.7),
    "GPU prefill recurrent": Factor("gpu prefill recurrent", ("compute",), 0.7),
    "CPU launches": Factor("cpu .*", ("launch_us",), 1.0),
    "CPU unpacking": Factor("cpu .*matvec", ("compute",), 1.0),
    "CPU bandwidth": Factor("cpu .*matvec", ("bandwidth",), 0.05),
    "CPU experts": Factor("cpu experts matvec", ("compute",), 0.2),
    "CPU attention": Factor("cpu attention", ("compute",), 1.0),
    "CPU recurrent": Factor("cpu recurrent", ("bandwidth", "compute"), 3.0),
    "CPU prefill": Factor("cpu (.*matmul|prefill .*)", ("compute",), 1.0),
    "pass": Factor("host pass", ("launch_us",), 1.2),
    # The runs cannot tell a crossing well from the calls beside it, and the solver would exploit a cheap one.
    "crossing": Factor("link copy", ("launch_us",), 0.4),
    "staging": Factor("link staging", ("bandwidth",), 1.5),
}
_REPEATS, _STEPS = 3, 24
_QUICK_STEPS = 160  # of a probe that takes under a millisecond, since a repeat's first tokens take longer
_SHALLOW = 16  # at depth 0, llama.cpp's first tokens also pay for clearing a recurrent state


class Run(NamedTuple):
    """A test of llama-bench, with the schedule and the chunk that it amounts to."""

    test: BenchTest
    schedule: Schedule
    chunk: Chunk

    @property
    def is_on_gpu_alone(self) -> bool:
        return self.schedule.gpu is not None and len(self.schedule.ops(CPU)) <= 2  # the embeddings

    @property
    def us(self) -> float:
        """A GPU is steady, so its slower repeats were disturbed. A CPU's speed really varies."""
        rate = max(self.test.rates) if self.is_on_gpu_alone else float(np.median(self.test.rates))
        return self.chunk.tokens * 1e6 / rate

    @property
    def runtime_bytes(self) -> int:
        buffers = sum(buffer.bytes for buffer in llama_cpp_buffers(self.schedule) if buffer.device != CPU)
        return max((self.test.vram_bytes or 0) - buffers, 0)


def calibrate_llama_cpp(executable: str, machine: Machine, models: Mapping[str, Model]) -> EngineProfile:
    sizes, has_gpu = probes.SIZES, machine.gpu is not None
    batch = (sizes.gpu_batches if has_gpu else sizes.cpu_batches)[-2]

    def run(
        model: Model, flags: str, prompt: int, depth: int, threads: Sequence[int], steps: int = _STEPS
    ) -> list[Run]:
        """Time the prompt and decode, with a nearly empty cache and at `depth`."""
        placement = Placement.parse(flags if has_gpu else "-ngl 0 -dev none")
        arguments = bench_arguments(placement, batch, ",".join(map(str, threads)))
        arguments += work_arguments(model.path, prompt, steps, f"{_SHALLOW},{depth}" if depth else _SHALLOW)
        tests = run_llama_bench(executable, arguments, _REPEATS, has_gpu)
        return [_as_run(test, model, placement, batch) for test in tests]

    on_cpu, ffn_on_cpu = "-ngl 1 --no-op-offload", f"-ngl 999 -ot {probes.FFN_RULE}"
    by_threads = run(models["dense"], on_cpu, 0, 0, probes.thread_counts(machine.threads)[:3])
    decode_us = {each.test.threads: each.us for each in by_threads}
    threads = fastest_threads(decode_us)
    runs = run(models["dense"], on_cpu, sizes.cpu_batches[-1], 0, [threads])
    # Attention on the CPU must outweigh the weights, or their drift is taken for it. Only a GPU gets that deep quickly.
    cpu_depth = sizes.depths[0] if has_gpu else sizes.depths[1] // 4
    for model in models.values():
        runs += run(model, "-ngl 1", batch, cpu_depth, [threads])
        if has_gpu:
            runs += run(model, "-ngl 999", batch, sizes.depths[0], [threads], _QUICK_STEPS)
            runs += run(model, ffn_on_cpu, batch, 0, [threads])
            # Most plans turn on the speed of experts on the CPU. It drifts, so it is timed again after each model.
            runs += run(models["expert"], ffn_on_cpu, 0, 0, [threads], _QUICK_STEPS)
    if has_gpu:
        thin = probes.write_thin_probe(models["dense"].path.parent)
        for flags in ("-ngl 999", ffn_on_cpu):
            runs += run(thin, flags, 0, 0, [threads], _QUICK_STEPS)

    costs = LlamaCppCosts(machine)
    usual = {name: costs.profile.efficiencies[name] for name in kinds_of_work(has_gpu)}
    runtimes = [each.runtime_bytes for each in runs if each.test.vram_bytes and each.chunk.tokens == batch]
    our_prefill = machine.engines[WORKBENCH].prefill_slowdown
    return EngineProfile(
        efficiencies=fit_factors(usual, [_observation(each, costs) for each in runs], FACTORS),
        spread=CALIBRATED_SPREAD,
        runtime_bytes=max(runtimes, default=costs.profile.runtime_bytes) if has_gpu else 0,
        decode_slowdown={str(count): us / decode_us[threads] for count, us in decode_us.items()},
        prefill_slowdown={count: factor / our_prefill[str(threads)] for count, factor in our_prefill.items()},
    )


def _as_run(test: BenchTest, model: Model, placement: Placement, batch: int) -> Run:
    chunk = Chunk(1, test.depth + test.tokens // 2) if test.phase == "decode" else Chunk(test.tokens, test.depth)
    schedule = build_schedule(build_program(model), placement, chunk.position + chunk.tokens, batch, fused=True)
    return Run(test, schedule, chunk)


def _observation(run: Run, costs: LlamaCppCosts) -> Observation:
    deviation = GPU_DEVIATION if run.is_on_gpu_alone else HOST_DEVIATION
    return Observation.of(costs.pass_demands(run.schedule, run.chunk), run.us, deviation)
