"""The measurements that calibration is fitted to. The probe models have the shape of no real model."""

import mmap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..backends import get_backend
from ..benchmark.disk import DiskUse
from ..common.device_names import CPU
from ..common.storage import writing
from ..common.topology import cache_bytes
from ..common.units import MIB
from ..decoder import Decoder
from ..decoder.engine import Engine
from ..errors import UnsupportedError
from ..hardware.costs import Chunk
from ..model import Model, Tensor, pages
from ..model.tensor import stored_bytes
from ..opset import Embed, Linear, Op, Projection, Value
from ..opset.limits import WEIGHT_TYPES
from ..placement import Placement
from ..profile import Profile, timers
from ..profile.labels import op_label
from ..program import Program
from ..runtime.runner import Runner
from ..schedule import Schedule, build_schedule
from ..sources.random_blocks import random_blocks
from ..sources.shapes import Shape, delta_net
from ..sources.synthetic import write_random_model


@dataclass(frozen=True)
class ProbeSizes:
    """A token of any model, and a pass over all types, reads several times what a large CPU cache holds."""

    dense: Shape
    moe: Shape
    recurrent: Shape
    depths: tuple[int, ...] = (8192, 2048, 256, 16)
    cpu_batches: tuple[int, ...] = (8, 32, 128)
    gpu_batches: tuple[int, ...] = (32, 128, 512, 2048)
    type_bytes: int = 40 * MIB
    type_columns: int = 4096
    copy_bytes: int = 64 * MIB
    steps: int = 8
    rounds: int = 5
    cache_bytes: int = 150 * MIB  # a CPU with more gets models of twice the size
    seconds: float = 6  # for a probe's rounds after the first two


# Counts of experts, and of heads to a KV head, are powers of two, as in most models: others take slower kernels.
SIZES = ProbeSizes(
    dense=Shape("llama", 5, 5120, 12288, 32, 8, 128, 24000, 16384, 5e5),
    moe=Shape("qwen3moe", 8, 2560, 1024, 24, 3, 128, 16000, 16384, 1e6, experts=32, experts_used=6),
    recurrent=Shape(
        "qwen35moe", 8, 2560, 512, 24, 3, 256, 16000, 16384, 1e6, experts=32, experts_used=6,
        settings=delta_net(12, 36, 128, 64) | {"expert_shared_feed_forward_length": 1024},
    ),
)  # fmt: skip
# It has next to no bytes, so its time is the fixed cost of a pass, or of a block's turn on the CPU.
_THIN = Shape("qwen3moe", 2, 512, 256, 4, 1, 128, 1000, 1024, 1e6, experts=4, experts_used=2)

FFN_RULE = r"ffn_(gate|up|down)(_exps)?\.=CPU"
FFN_ON_CPU = f"-ot {FFN_RULE} --offload-batch 2"
NORMS_ON_CPU = "-ot attn_norm=CPU"  # as many crossings, with next to no work between them


class TimedPass(NamedTuple):
    profile: Profile
    wall_us: float
    plain_us: float = 0


@dataclass(frozen=True)
class Sample:
    """The median microseconds of one kind of pass."""

    schedule: Schedule
    threads: int
    chunk: Chunk
    wall_us: float
    plain_us: float  # of the usual decode step, with the timers off
    gap_us: float  # between the GPU's kernels
    ops: list[tuple[Op, str, float]]  # with the device

    @property
    def overhead_us(self) -> float:
        return self.wall_us - sum(us for _, _, us in self.ops)


def write_probes(folder: Path) -> dict[str, Model]:
    shapes = {"dense": SIZES.dense, "expert": SIZES.moe, "delta-net": SIZES.recurrent}
    if cache_bytes() > SIZES.cache_bytes:
        shapes = {name: _doubled(shape) for name, shape in shapes.items()}
    return {name: _write_probe(folder, name, shape) for name, shape in shapes.items()}


def _doubled(shape: Shape) -> Shape:
    return replace(shape, experts=2 * shape.experts) if shape.experts else replace(shape, blocks=2 * shape.blocks)


def write_thin_probe(folder: Path) -> Model:
    with writing(folder):
        return _write_probe(folder, "thin", _THIN)


def _write_probe(folder: Path, name: str, shape: Shape) -> Model:
    write_random_model(folder / f"{name}.gguf", f"{name}-probe", shape, "Q4_K_M")
    return Model(folder / f"{name}.gguf")


def thread_counts(most: int) -> list[int]:
    return sorted({max(most * quarters // 4, 1) for quarters in (1, 2, 3, 4)}, reverse=True)


def measure_threads(model: Model, most: int) -> list[Sample]:
    chunks = [Chunk(1, SIZES.depths[-1]), Chunk(SIZES.cpu_batches[0], 0)]
    return _in_turns(model, [(CPU, count, chunks) for count in thread_counts(most)], SIZES.seconds / 3)


def measure_model(model: Model, threads: int, gpu: str | None) -> list[Sample]:
    """Decode over depth and prefill over batch size on each device, and with parts of each block on the CPU."""
    deep, shallow = SIZES.depths[0], SIZES.depths[-1]

    def sweep(batches: tuple[int, ...]) -> list[Chunk]:
        decodes = [Chunk(1, depth) for depth in SIZES.depths]
        return [*decodes, Chunk(batches[-2], deep // 4), *(Chunk(size, 0) for size in batches)]

    cases = [(CPU, threads, sweep(SIZES.cpu_batches))]
    if gpu:
        cases.append(("gpu", threads, sweep(SIZES.gpu_batches)))
        cases.append((FFN_ON_CPU, threads, [Chunk(1, shallow), Chunk(SIZES.gpu_batches[1], 0)]))
        cases.append((NORMS_ON_CPU, threads, [Chunk(1, shallow)]))
    return _in_turns(model, cases, SIZES.seconds)


def _in_turns(model: Model, cases: list[tuple[str, int, list[Chunk]]], seconds: float) -> list[Sample]:
    """Each case is a placement, a thread count, and the passes to time.

    Nothing is pinned, since it is the staging ring whose speed has to be learnt. Pinned weights go by the link's.
    """
    rng = np.random.default_rng(0)
    ids = rng.integers(0, model.config.vocab_size, max(*SIZES.gpu_batches, SIZES.steps + 1)).tolist()
    taken: dict[tuple[Decoder, Chunk], list[TimedPass]] = defaultdict(list)
    with ExitStack() as stack:
        decoders = []
        for placement, count, chunks in cases:
            context = max(chunk.position + chunk.tokens for chunk in chunks) + SIZES.steps
            decoder = Decoder(model, placement, context, max(chunk.tokens for chunk in chunks), count, pin=False)
            decoders.append((stack.enter_context(decoder), chunks))
        for is_warm_up in _rounds(seconds):
            for decoder, chunks in decoders:
                for chunk in chunks:
                    decoder.fill_random(chunk.position)
                    timed = _take(decoder, chunk, ids)
                    if not is_warm_up:
                        taken[decoder, chunk].append(timed)
    return [_sample(d.schedule, d.threads, chunk, passes) for (d, chunk), passes in taken.items()]


def _rounds(seconds: float) -> Iterator[bool]:
    """True for the first, which compiles kernels and touches pages."""
    yield True
    started = time.perf_counter()
    for number in range(SIZES.rounds):
        if number < 2 or time.perf_counter() - started < seconds:
            yield False


def _take(decoder: Decoder, chunk: Chunk, ids: list[int]) -> TimedPass:
    if chunk.tokens > 1:
        return _timed(lambda _: decoder.prefill(ids[: chunk.tokens], copy=False), 1)
    with timers.record():
        decoder.step(ids[SIZES.steps], False)  # wakes the threads
    decoder.reset(chunk.position)
    timed = _timed(lambda step: decoder.step(ids[step], False), SIZES.steps)
    decoder.reset(chunk.position)
    decoder.step(ids[SIZES.steps], False)
    decoder.reset(chunk.position)
    steps_us = _each_us(lambda step: decoder.step(ids[-1 - step], False), SIZES.steps)
    return timed._replace(plain_us=float(np.median(steps_us)))


def _timed(run: Callable[[int], object], count: int) -> TimedPass:
    with timers.record() as profile:
        return TimedPass(profile, float(_each_us(run, count).mean()))


def _each_us(run: Callable[[int], object], count: int) -> np.ndarray:
    marks = [time.perf_counter()]
    for step in range(count):
        run(step)
        marks.append(time.perf_counter())
    return np.diff(marks) * 1e6


def _sample(schedule: Schedule, threads: int, chunk: Chunk, passes: list[TimedPass]) -> Sample:
    times: dict[object, list[float]] = defaultdict(list)
    gaps = []
    for profile, _, _ in passes:
        table = profile.ops().fillna({"layer": -1})
        for row in table.itertuples():
            times[row.op, row.device, row.layer, row.tensor].append(row.exposed_us / row.calls)
        gap_us = table["exposed_us"][(table["op"] == "Gap") & (table["device"] != CPU)].sum()
        gaps.append(gap_us / table["calls"][table["op"] == "Embed"].sum())
    ops = []
    for segment in schedule.for_tokens(chunk.tokens).segments:
        for op in segment.ops:
            label = op_label(op, segment.device, chunk.tokens)
            key = label.op, segment.device, -1 if op.layer is None else op.layer, label.tensor
            ops.append((op, segment.device, float(np.median(times[key]))))
    wall_us, plain_us = np.median([taken[1:] for taken in passes], axis=0).tolist()
    return Sample(schedule, threads, chunk, wall_us, plain_us, float(np.median(gaps)), ops)


def types_program() -> Program:
    """A matrix of each weight type, all about as many bytes. Read in a row, each finds the caches cold."""
    rng, columns = np.random.default_rng(0), SIZES.type_columns
    tokens, x = Value("tokens", 1), Value("x", columns)
    table = Tensor.from_array(rng.standard_normal((1, columns)), name="table")
    ops: list[Op] = [Embed(inputs=(tokens,), outputs=(x,), table=table)]
    # The first is there twice, because it pays for waking the device.
    for layer, dtype in enumerate([WEIGHT_TYPES[0], *WEIGHT_TYPES]):
        tiles = max(SIZES.type_bytes // stored_bytes(dtype, (64, columns)), 1)
        data = np.tile(random_blocks(dtype, 64 * columns, columns**-0.5, rng), tiles)
        matrix = Tensor(f"blk.{layer}.{dtype}", dtype, (64 * tiles, columns), data)
        y = Value(dtype, matrix.rows)
        ops.append(Linear(inputs=(x,), outputs=(y,), layer=layer, projections=(Projection(matrix),)))
    last, logits = Value("last", columns, last_only=True, view_of=x), Value("logits", 1, last_only=True)
    ops.append(
        Linear(inputs=(last,), outputs=(logits,), projections=(Projection(Tensor.from_array(table.dequantize())),))
    )
    return Program(tuple(ops), tokens, logits, len(ops) - 2)


def measure_types(program: Program, device: str, threads: int) -> list[Sample]:
    """For one token, then for a batch."""
    batch = SIZES.cpu_batches[-2] if device == CPU else SIZES.gpu_batches[-2]
    schedule = build_schedule(program, Placement.parse(device), batch, batch, fused=False)
    taken: dict[int, list[TimedPass]] = {1: [], batch: []}
    with closing(Engine(schedule, False, threads, None)) as engine:
        for is_warm_up in _rounds(SIZES.seconds / 3):
            for tokens, passes in taken.items():
                timed = _timed(partial(_run_zeros, engine, tokens), 1)
                if not is_warm_up:
                    passes.append(timed)
    return [_sample(schedule, threads, Chunk(tokens, 0), passes) for tokens, passes in taken.items()]


def _run_zeros(engine: Engine, tokens: int, step: int) -> None:
    engine.run([0] * tokens, 0, with_logits=True)


def runtime_bytes(model: Model, gpu: str) -> int:
    """What the process holds on the GPU beyond a schedule's buffers, once it has run."""
    backend = get_backend(gpu)
    held_before = backend.allocated
    with Decoder(model, "gpu", 64) as decoder:
        decoder.prefill([0] * 63)
        decoder.step(0)
        buffers = sum(buffer.bytes for buffer in decoder.schedule.buffers() if buffer.device == gpu)
        return max((backend.used_bytes() or 0) - buffers - held_before, 0)


def copy_gb_per_s(gpu: str) -> float:
    """From pinned memory."""
    backend, seconds = get_backend(gpu), []
    host, block = backend.allocate_host(SIZES.copy_bytes), backend.allocate(SIZES.copy_bytes)
    with closing(Runner(backend, 1)) as runner:
        for _ in range(SIZES.rounds):
            started = time.perf_counter()
            runner.copy("h2d", "weight", block.address, host.array)
            seconds.append(time.perf_counter() - started)
    block.free()
    return SIZES.copy_bytes / min(seconds) / 1e9


def disk_gb_per_s(folder: Path) -> float | None:
    """Of paging in a mapped file, as a model larger than RAM is. None where it cannot be dropped from memory."""
    path = folder / "disk"
    path.write_bytes(np.random.default_rng(0).bytes(2 * SIZES.copy_bytes))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        try:
            pages.evict(path, mapping)
        except UnsupportedError:
            return None
        use, started = DiskUse(), time.perf_counter()
        with use:
            mapping[:: mmap.PAGESIZE]
        seconds = time.perf_counter() - started
        return len(mapping) / seconds / 1e9 if use.bytes >= len(mapping) // 2 else None
