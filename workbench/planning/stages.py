"""Cuts a model into the stages that the solver places, and turns its choice back into a Placement."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..device_names import CPU
from ..model import Tensor
from ..opset import Embed, Linear, Op
from ..placement import Placement, Rule
from ..schedule import Schedule
from .costs import Chunk, CostModel, copied_cache_bytes, runs_in
from .solver import FREE, GPU, HOST, LAYER, Choice, Item

CACHE = "cache"  # a site: with its layer, or with -nkvo on the host
# Norms, routers and attention follow -ngl, as llama.cpp would have them do anyway.
_MOVABLE = re.compile(r"blk\.\d+\.(ffn_(?:gate|up|gate_up|down)(?:_exps|_shexp)?)\.weight")


@dataclass
class Stage:
    """Neighbouring ops that share a device."""

    site: str
    layer: int | None
    ops: list[Op] = field(default_factory=list)
    nbytes: int = 0
    may_begin: bool = False


def cut_stages(schedule: Schedule) -> list[Stage]:
    """From the fused schedule that has everything on the GPU."""
    ops = [op for segment in schedule.segments for op in segment.ops]
    cache_bytes = {buffer.name: buffer.bytes for buffer in schedule.buffers() if buffer.kind in ("kv", "state")}
    counted: set[Tensor] = set()  # one that blocks share is charged to the first
    last_of_blocks = max(index for index, op in enumerate(ops) if op.layer is not None)
    stages: list[Stage] = []
    seen: set[int | None] = {None}
    sharing: set[int] = set()  # blocks that must stay with the one before, whose cache they or later ones read
    for index, op in enumerate(ops):
        cache = op.carried
        site = FREE if index > last_of_blocks else _site(op, stages[-1] if stages else None)
        is_next_matrix = site == FREE and op.layer is not None and op.weights
        if not stages or (stages[-1].site, stages[-1].layer) != (site, op.layer) or is_next_matrix:
            stages.append(Stage(site, op.layer, may_begin=op.layer not in seen))
        seen.add(op.layer)
        stages[-1].ops.append(op)
        if site != HOST:
            stages[-1].nbytes += sum(tensor.nbytes for tensor in set(op.tensors) - counted)
            counted.update(op.tensors)
        if cache:
            stages[-1].nbytes += cache_bytes.pop(cache.name, 0)
            sharing.update(range((cache.layer or 0) + 1, (op.layer or 0) + 1))
    for stage in stages:
        stage.may_begin &= stage.layer not in sharing
    return stages


def _site(op: Op, before: Stage | None) -> str:
    if isinstance(op, Embed):
        return HOST
    if op.carried:
        return CACHE
    if not op.weights and before and before.layer == op.layer:
        return before.site
    if op.layer is None:
        return GPU
    return FREE if any(_MOVABLE.fullmatch(weight.name) for weight in op.weights) else LAYER


def price_stages(
    stages: Sequence[Stage], costs: CostModel, chunks: Sequence[Chunk], offload_batch: int | None
) -> list[Item]:
    """The time that `chunks` spend in each stage on either device, and last in delivering the logits."""
    items = []
    for stage in stages:
        first, times = stage.ops[0], [0.0, 0.0, 0.0]
        arriving = first.inputs[:1] if isinstance(first, Linear) and first.has_residual else first.inputs
        for chunk in chunks:
            offloaded = offload_batch is not None and chunk.tokens >= offload_batch
            on_gpu = sum(costs.op_us(op, "gpu", chunk) for op in stage.ops)
            crossing = runs_in(first, chunk) * _copies_us(costs, (v.nbytes(chunk.tokens) for v in arriving), chunk)
            if offloaded and stage.site not in (HOST, CACHE) and not first.outputs[0].last_only:
                streamed = sum(t.nbytes for op in stage.ops if not op.outputs[0].last_only for t in op.tensors)
                on_cpu, crossing = on_gpu + costs.copy_us("weight", streamed, chunk), 0
            else:
                on_cpu = sum(costs.op_us(op, "cpu", chunk) for op in stage.ops)
            if offloaded and stage.site == CACHE:  # its neighbours are on the GPU in any case
                leaving = _copies_us(costs, (v.nbytes(chunk.tokens) for v in stage.ops[-1].outputs), chunk)
                if copied := sum(copied_cache_bytes(op, chunk, costs.engine) for op in stage.ops):
                    on_cpu = on_gpu + costs.copy_us("weight", copied, chunk)
                on_cpu, crossing = on_cpu + crossing + leaving, 0
            times = [total + part for total, part in zip(times, (on_cpu, on_gpu, crossing), strict=True)]
        cpu_ns, gpu_ns, crossing_ns = (round(1e3 * us) for us in times)
        items.append(Item(stage.site, stage.nbytes, cpu_ns, gpu_ns, crossing_ns, stage.may_begin))
    logits = stages[-1].ops[-1].outputs[0].nbytes(1)
    delivery = sum(costs.copy_us("logits", logits, chunk) for chunk in chunks if chunk.with_logits)
    return [*items, Item(HOST, 0, 0, 0, round(1e3 * delivery))]


def _copies_us(costs: CostModel, sizes: Iterable[int], chunk: Chunk) -> float:
    return sum(costs.copy_us("activation", nbytes, chunk) for nbytes in sizes)


def with_caches(items: Sequence[Item], on_cpu: bool) -> list[Item]:
    return [item._replace(site=HOST if on_cpu else LAYER) if item.site == CACHE else item for item in items]


def to_placement(stages: Sequence[Stage], choice: Choice, blocks: int, base: Placement) -> Placement:
    """`base` with -ngl, and a rule for the matrices that leave their layer's device."""
    first = blocks if choice.begins_at is None else stages[choice.begins_at].layer or 0
    moved: dict[tuple[str, str], list[int]] = defaultdict(list)  # by device and name
    rules = []
    for stage, on_gpu in zip(stages, choice.on_gpu, strict=False):
        names = [weight.name for op in stage.ops for weight in op.weights]
        if stage.site != FREE or on_gpu == (stage.layer is None or stage.layer >= first):
            continue
        if stage.layer is None:
            stems = "|".join(re.escape(name.removesuffix(".weight")) for name in names)
            rules.append(Rule(rf"^(output_norm|{stems.removeprefix('output_norm|')})\.(weight|bias)$", CPU))
        for match in filter(None, map(_MOVABLE.fullmatch, names)):
            moved[base.gpu if on_gpu else CPU, match[1]].append(stage.layer or 0)
    alike: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for (device, name), layers in moved.items():
        alike[device, tuple(layers)].append(name.removeprefix("ffn_"))
    for (device, numbers), kinds in alike.items():
        rules.append(Rule(rf"^blk\.{_numbers(numbers)}\.ffn_{_either(kinds)}\.(weight|bias)$", device))
    return replace(base, gpu_layers=blocks - first + 1, rules=tuple(rules))


def _either(options: Sequence[str]) -> str:
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"


def _numbers(numbers: Iterable[int]) -> str:
    """A short regex for just these, such as ([0-9]|1[0-24]). It has no comma, at which llama.cpp would split it."""
    decades: dict[int, str] = defaultdict(str)
    for first, last in ranges(numbers):
        for tens in range(first // 10, last // 10 + 1):
            low, high = max(first - 10 * tens, 0), min(last - 10 * tens, 9)
            decades[tens] += f"{low}-{high}" if high > low + 1 else "".join(map(str, range(low, high + 1)))
    whole = [tens for tens, digits in decades.items() if digits == "0-9" and 0 < tens < 10]
    for first, last in ranges(whole):
        for tens in range(first + 1, last + 1):
            del decades[tens]
    prefixes = {0: ""} | {first: f"[{first}-{last}]" for first, last in ranges(whole) if last > first}
    return _either([f"{prefixes.get(tens, tens)}{d if len(d) == 1 else f'[{d}]'}" for tens, d in decades.items()])


def ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    held = set(numbers)
    return list(zip(*(sorted(n for n in held if n + step not in held) for step in (-1, 1)), strict=True))
