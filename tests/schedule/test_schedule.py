import itertools

import numpy as np
import pytest

import workbench as wb
from workbench.program import build_program
from workbench.schedule import build_schedule
from workbench.schedule.assign import assign
from workbench.schedule.segments import cut_segments
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from ..support import DATA, TINY

HIDDEN, LOGITS = 256 * 4, 512 * 4


def schedule(placement, model=TINY):
    return build_schedule(build_program(wb.load(model)), wb.Placement.parse(placement), 64, 16, fused=True)


@pytest.mark.parametrize("placement", ["gpu", "-ngl 1", "-ngl 3"])
def test_with_whole_blocks_the_hidden_state_crosses_once(placement):
    moved = [(t.direction, t.kind, t.value.nbytes(1)) for t in schedule(placement).transfers()]
    assert moved == [("h2d", "activation", HIDDEN), ("d2h", "logits", LOGITS)]


def test_an_ffn_on_the_cpu_costs_two_crossings():
    assert len(schedule("-ot blk.[12].ffn_(up|gate|down)=CPU").transfers()) == 2 + 2 * 2
    assert not schedule("cpu").transfers()


def test_a_block_is_five_fused_ops():
    names = [op.name for op in schedule("cpu", DATA / "qwen3.gguf").ops("cpu") if op.layer == 0]
    assert names == ["RMSNorm+Linear", "RMSNorm+RoPE+Attention", "Linear+Add", "RMSNorm+Linear+SwiGLU", "Linear+Add"]


@pytest.mark.parametrize(("devices", "cases"), [(["cpu", "cuda:0"], 40), (["cpu", "cuda:0", "cuda:1"], 10)])
def test_free_ops_go_where_brute_force_finds_the_fewest_crossings(tmp_path, devices, cases):
    write_random_model(tmp_path / "m", "m", Shape("llama", 1, 32, 32, 1, 1, 32, 300, 512, 1e4), "F16")
    model, rng = wb.load(tmp_path / "m"), np.random.default_rng(0)
    program = build_program(model)
    free = [index for index, op in enumerate(program.ops) if not op.weights and op.name != "Attention"]

    def crossings(devices):
        segments = cut_segments(program, list(zip(program.ops, devices, strict=True)))
        return sum(len(segment.uploads) + len(segment.downloads) for segment in segments)

    for _ in range(cases):
        rules = {f"^{name}$": rng.choice(devices) for name in model.tensors}
        chosen = assign(program, wb.Placement(rules=rules, kv_on_cpu=bool(rng.integers(2)))).devices
        options = (dict(zip(free, p, strict=True)) for p in itertools.product(devices, repeat=len(free)))
        assert crossings(chosen) == min(crossings([o.get(i, d) for i, d in enumerate(chosen)]) for o in options)


def test_scratch_does_not_grow_with_the_number_of_blocks(tmp_path):
    sizes = []
    for blocks in (3, 30):
        write_random_model(tmp_path / f"{blocks}", "m", Shape("llama", blocks, 32, 64, 1, 1, 32, 300, 512, 1e4), "F16")
        sizes.append(schedule("cpu", tmp_path / f"{blocks}").layout.arenas["cpu"])
    assert sizes[1] <= 1.25 * sizes[0]


def test_from_one_gpu_to_the_next_the_hidden_state_is_downloaded_and_uploaded():
    split = schedule("-dev CUDA2,CUDA0")
    assert split.gpus == ["cuda:2", "cuda:0"] and split.gpu == "cuda:2"
    assert [(t.direction, t.source, t.target, t.gpu, t.value.nbytes(1)) for t in split.transfers()] == [
        ("h2d", "cpu", "cuda:2", "cuda:2", HIDDEN),
        ("d2h", "cuda:2", "cuda:0", "cuda:2", HIDDEN),
        ("h2d", "cuda:2", "cuda:0", "cuda:0", HIDDEN),
        ("d2h", "cuda:0", "cpu", "cuda:0", LOGITS),
    ]
    assert split.copies(1, "cuda:0") == [("h2d", "activation", HIDDEN), ("d2h", "logits", LOGITS)]


@pytest.mark.parametrize("shares", ["1,1", "0,1"])
def test_a_prefill_streams_the_cpus_matrices_to_the_first_card(shares):
    split = schedule(f"-dev CUDA1,CUDA0 -ts {shares} -ot ffn_up=CPU --offload-batch 8")
    assert split.gpus == ["cuda:1", "cuda:0"] and not split.streams("cuda:0")
    assert [stream.op.layer for stream in split.streams("cuda:1")] == [0, 1, 2]  # the last block sees one token


def test_a_routers_norm_and_a_merged_gate_take_no_launch():
    ops = [op for op in schedule("cpu", DATA / "gemma4-moe.gguf").ops("cpu") if op.layer == 0]
    assert [op.name for op in ops[-7:]] == [
        "RMSNorm+Linear", "RMSNorm+Route", "Experts+GeGLU", "Experts", "Combine", "RMSNorm+Add", "RMSNorm+Add+Mul",
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["gemma4-moe", "qwen35moe", "deepseek2", "phi3"])
@pytest.mark.parametrize("placement", ["gpu", "experts-cpu", "-ot shexp=CPU"])
def test_fused_ops_stand_for_each_of_the_programs_ops_once(name, placement):
    made = schedule(placement, DATA / f"{name}.gguf")
    parts = [part for segment in made.segments for op in segment.ops for part in op.unfused]
    assert len(parts) == len(made.program.ops) and set(parts) == set(made.program.ops)
