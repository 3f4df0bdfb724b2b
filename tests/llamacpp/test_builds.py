"""What a build accepts, and the arguments that are written for it."""

import random
import re
import shlex
import subprocess
from dataclasses import replace

import pytest

import workbench as wb
from workbench.llamacpp import builds
from workbench.llamacpp.builds import CURRENT, OLDER, read_build
from workbench.llamacpp.commands import read_command
from workbench.llamacpp.export import bench_arguments, environment, server_arguments, shell_line
from workbench.llamacpp.slow_paths import slow_attention
from workbench.placement import Placement
from workbench.program import build_program
from workbench.sources.outline import outline

from ..support import DATA, tool
from .programs import CURRENT_HELP, OLDER_BENCH_HELP, program, random_placement


def server_line(flags, build=CURRENT, **options):
    return shlex.join(server_arguments(Placement.parse(flags), 4096, 512, 6, build, **options))


def pinning(build):
    return build.load_arguments("none")


def test_the_named_builds():
    assert read_build() is read_build("current") is read_build(CURRENT) is CURRENT and read_build("Older") is OLDER
    assert (CURRENT.has_expert_cache, CURRENT.has_cpu_share, pinning(CURRENT)) == (True, True, ["-lm", "none"])
    assert (OLDER.has_expert_cache, OLDER.has_cpu_share, pinning(OLDER)) == (False, False, ["--no-mmap"])
    assert len({CURRENT, OLDER, replace(OLDER, name="mine")}) == 2


def test_a_real_build_is_read_and_lists_every_flag_that_is_written_for_it():
    server = tool("llama-server")
    build = read_build(server)
    assert build.flags >= CURRENT.flags & OLDER.flags and pinning(build) in (pinning(CURRENT), pinning(OLDER))
    usage = {
        name: subprocess.check_output([tool(name), "--help"], text=True) for name in ("llama-server", "llama-bench")
    }
    rng = random.Random(0)
    for _ in range(40):
        placement = random_placement(rng, build)
        written = {
            "llama-server": server_arguments(placement, 64, 8, 1, build),
            "llama-bench": bench_arguments(replace(placement, moe_cache_mib=0), 8, 1, build),
        }
        for name, words in written.items():
            assert {word for word in words if word.startswith("-")} <= set(re.split(r"[\s,]+", usage[name]))


def test_a_folder_or_any_of_its_programs_gives_the_build(tmp_path):
    server = program(tmp_path, "llama-server", CURRENT_HELP)
    bench = program(tmp_path, "llama-bench", OLDER_BENCH_HELP)
    build = read_build(tmp_path)
    assert build == read_build(server) == read_build(str(bench))
    assert build.has_cpu_share and build.cache_types == {"f16", "q8_0", "q4_0"} and "--no-mmap" not in build.flags
    assert (pinning(build), build.load_arguments("none", for_bench=True)) == (["-lm", "none"], ["-mmp", "0"])
    server.unlink()
    assert not read_build(bench).has_expert_cache and pinning(read_build(bench)) == ["--no-mmap"]


def test_a_much_older_build_gets_only_what_it_knows(tmp_path):
    usage = "-ngl, --gpu-layers N\n-fa, --flash-attn  enable it\n-ot, --override-tensor X\n--no-mmap\n"
    build = read_build(program(tmp_path, "llama-server", usage))
    words = shlex.split(server_line("--cpu-moe -lm none", build, other_gpus=False))
    assert words[:3] == ["-ngl", "999", "-ot"] and words[-1] == "-fa" and "--no-mmap" in words and "--fit" not in words
    with pytest.raises(wb.UnsupportedError, match="always offloads from 32"):
        environment(Placement(offload_batch=64), build)
    with pytest.raises(wb.UnsupportedError, match="has no -kvu"):
        server_line("-ngl 1 -np 2 -kvu", build, other_gpus=False)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo hello", "lists no -ngl"),
        ("echo 'error while loading libcuda.so'; echo bye; exit 127", "status 127: error while loading libcuda"),
        ("exec yes", "printed more than 4 MiB"),
        ("exec sleep 600", "did not answer within"),
    ],
)
def test_a_program_that_is_no_build_is_refused(tmp_path, monkeypatch, script, cause):
    if "sleep" in script:
        monkeypatch.setattr(builds, "HELP_SECONDS", 0.01)
    path = tmp_path / "llama-server"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    with pytest.raises(wb.WorkbenchError, match=cause):
        read_build(path)


def test_a_path_that_is_no_build_is_refused(tmp_path):
    for given, cause in [
        (tmp_path, "holds no llama-server"),
        ("newest", "not a program"),
        (3, "not 3"),
        ("", "not ''"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            read_build(given)


@pytest.mark.parametrize(
    ("flags", "build", "expected"),
    [
        (
            "-cmoe -lm none --moe-cache-mib 42",
            CURRENT,
            "-ngl all --cpu-moe --moe-cache-mib 42 -ctk f16 -ctv f16 -lm none",
        ),
        ("-ngl 9 -ncmoe 3 -lm none", OLDER, "-ngl 9 --n-cpu-moe 3 -ctk f16 -ctv f16 --no-mmap -b"),
        ("-ngl 9 --n-cpu-ffn 2", CURRENT, "-ngl 9 --n-cpu-ffn 2 -ctk"),
        ("-ngl 9 --n-cpu-ffn 2", OLDER, r"-ngl 9 -ot 'blk\.(0|1)\.ffn_(up|down|gate)\.=CPU' -ctk"),
        (r"-ngl 9 -ot 'blk\.(0|2)\.ffn_(up|down|gate)\.=CPU'", CURRENT, "-ngl 9 -ot "),
        ("-ngl 9 -dev CUDA1", CURRENT, "-ngl 9 -dev CUDA1 -ctk"),
        ("-ngl 0 -dev none", CURRENT, "-ngl 0 -dev none -ctk"),
    ],
)
def test_flags_are_plain_and_name_a_gpu_only_where_that_adds_something(flags, build, expected):
    assert server_line(flags, build, other_gpus=False).startswith(expected)
    assert "-dev " in server_line(flags, build, other_gpus=True)


def test_a_gpu_that_only_a_rule_names_is_made_a_device_without_layers():
    placement = Placement(9, [("exps", "cuda:1")])
    assert "-dev CUDA0,CUDA1 -ts 1,0 " in shlex.join(server_arguments(placement, 64, 8, 1, other_gpus=False))
    assert "-dev CUDA0/CUDA1 -ts 1/0 " in shlex.join(bench_arguments(placement, 8, 1))


@pytest.mark.parametrize(
    ("fields", "build", "cause"),
    [
        ({"moe_cache_mib": 8}, OLDER, "older llama.cpp has no --moe-cache-mib"),
        ({"kv_types": ("f8_e4m3", "f16")}, OLDER, "has no f8_e4m3 KV cache"),
        ({"headroom": 1}, CURRENT, "headroom"),
        ({"rules": [(r"blk\.\d{1,2}", "cpu")]}, CURRENT, "cut this regex at its `,`"),
        ({"rules": [("(?<!x)up", "cpu")]}, CURRENT, r"have no `\(\?<`"),
        ({"rules": [("up", "cuda:0", "stream")]}, CURRENT, "no residency stream"),
        ({"rules": [("up", "cuda:0")], "gpu": "cpu"}, CURRENT, "among the GPUs of -dev"),
    ],
)
def test_what_a_build_would_reject_is_not_written(fields, build, cause):
    with pytest.raises(wb.UnsupportedError, match=cause):
        server_arguments(Placement(9, **fields), 64, 8, 1, build)


@pytest.mark.parametrize("build", [CURRENT, OLDER], ids=["current", "older"])
def test_llama_benchs_arguments_read_back(build):
    rng = random.Random(1)
    for _ in range(40):
        placement = random_placement(rng, build)
        if placement.moe_cache_mib:
            with pytest.raises(wb.UnsupportedError, match="llama-batched-bench"):
                bench_arguments(placement, 64, 3, build)
            continue
        line = shell_line(["llama-bench", *bench_arguments(placement, 64, 3, build)], environment(placement))
        expected = replace(placement, gpu_layers=placement.gpu_layers or 999, slots=1, kv_unified=False, swa_full=False)
        if build == OLDER and "mlock" in placement.load_mode:
            expected = replace(expected, load_mode="none" if placement.is_pinned else "mmap")
        assert read_command(line).placement == expected, line


@pytest.mark.parametrize(
    ("model", "types", "cause"),
    [
        ("llama-8b", ("f16", "f16"), None),
        ("llama-8b", ("q4_0", "q4_0"), None),
        ("llama-8b", ("q8_0", "q4_0"), "no kernel for q8_0 keys with q4_0 values"),
        ("llama-8b", ("q5_1", "q5_1"), "no kernel for q5_1 keys"),
        ("llama-8b", ("iq4_nl", "iq4_nl"), "runs on the CPU"),
        ("deepseek-v2-lite", ("f16", "f16"), None),
        ("deepseek-v2-lite", ("q8_0", "q8_0"), "heads of 576"),
    ],
)
def test_slow_cache_types_are_named(model, types, cause):
    reasons = slow_attention(build_program(outline(f"random:{model}")), types)
    assert [cause in reason for reason in reasons] == ([True] if cause else [])


def test_a_head_size_without_a_kernel_is_named():
    (reason,) = slow_attention(build_program(wb.load(DATA / "llama.gguf")), ("f16", "f16"))
    assert re.search("no CUDA flash attention for heads of (16|32),", reason)
