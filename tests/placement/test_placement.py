import re
import shlex
from functools import partial

import pytest

import workbench as wb
from workbench.common.units import parse_size
from workbench.placement import Placement, Rule
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from ..support import DATA, TINY


def on_gpu(model, placement, kind):
    table = wb.footprint(model, placement)
    return table[(table["device"] == "cuda:0") & (table["kind"] == kind)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    path = tmp_path_factory.mktemp("deep") / "m.gguf"
    write_random_model(path, "deep", Shape("llama", 48, 32, 32, 1, 1, 32, 300, 512, 1e4), "Q8_0")
    return wb.load(path)


@pytest.mark.parametrize(
    ("layers", "blocks"), [(1, []), (2, [3]), (4, [1, 2, 3]), (5, [0, 1, 2, 3]), ("all", [0, 1, 2, 3])]
)
def test_ngl_takes_the_head_and_the_last_blocks(layers, blocks):
    weights = on_gpu(TINY, f"-ngl {layers}", "weight")
    assert sorted(weights["layer"].dropna().unique()) == blocks == list(on_gpu(TINY, f"-ngl {layers}", "kv")["layer"])
    assert "output.weight" in set(weights["name"]) and "token_embd.weight" not in set(weights["name"])
    assert any("block 0 stays" in note for note in Placement.parse(f"-ngl {layers}").notes(wb.load(TINY))) == (
        layers == 4
    )


def test_a_tied_head_is_a_second_copy_of_the_embedding():
    table = wb.footprint(DATA / "llama.gguf", "gpu")
    assert sorted(table[table["name"] == "token_embd.weight"]["device"]) == ["cpu", "cuda:0"]
    assert (wb.footprint(DATA / "llama.gguf", "cpu")["name"] == "token_embd.weight").sum() == 1


def test_rules_are_unanchored_and_say_what_they_took(deep):
    assert on_gpu(deep, "-ot 'blk.1.=CPU'", "weight")["layer"].nunique() == 48 - 11
    assert "in 11 blocks" in Placement.parse("-ot 'blk.1.=CPU'").notes(deep)[0]
    assert "attn_output" in Placement.parse("-ot output=CPU").notes(deep)[0]
    assert not on_gpu(deep, "-ot output=CPU", "weight")["name"].str.contains("output").any()


def test_the_first_rule_wins_and_idle_rules_draw_a_warning():
    placement = "-ot blk.0.ffn_up=CUDA0,ffn=CPU -ot ffn_down=CUDA0;exps=CPU"
    assert [name for name in on_gpu(TINY, placement, "weight")["name"] if "ffn" in name] == ["blk.0.ffn_up.weight"]
    assert Placement.parse(placement).warnings(wb.load(TINY)) == [
        "-ot ffn_down=CUDA0 is shadowed by an earlier rule",
        "-ot exps=CPU matches no tensor",
    ]
    with pytest.warns(wb.WorkbenchWarning, match="matches no tensor"):
        wb.Decoder(TINY, "-ngl 0 -ot exps=CPU").close()


def test_the_cache_follows_ngl_whatever_the_rules_do():
    assert len(on_gpu(TINY, r"-ngl 99 -ot 'blk\..*=CPU'", "kv")) == 4
    assert on_gpu(TINY, "-ngl 99 -nkvo", "kv").empty


def test_the_caches_size_uses_the_head_size_and_a_padded_context(tmp_path):
    write_random_model(tmp_path / "m", "m", Shape("qwen3", 28, 32, 32, 16, 8, 128, 300, 512, 1e6), "Q8_0")
    for context in (40_960, 40_705):
        assert wb.footprint(tmp_path / "m", "gpu", context).query("kind == 'kv'")["bytes"].sum() == 4.375 * 2**30


@pytest.mark.parametrize(
    ("text", "placement"),
    [
        (" CPU ", Placement(0)),
        ("Gpu", Placement()),
        ("cuda:1", Placement(gpu="cuda:1")),
        ("GPU1", Placement(gpu="cuda:1")),
        ("GPU -NGL ALL --No_KV_Offload -ctk Q8_0 --fit off", Placement(kv_on_cpu=True, kv_types=("q8_0", "f16"))),
        ("--n-gpu-layers=7 --no-kv-offload -dev CUDA1", Placement(7, kv_on_cpu=True, gpu="cuda:1")),
        ("-ngl -1 -np 3 -kvu --swa-full", Placement(slots=3, kv_unified=True, swa_full=True)),
        ("-ngl -2 --no-mmap", Placement(load_mode="none")),
        ("-nkvo 0 -ngl 3 -ctk f16", Placement(3)),
        (
            r"-ot blk\.\d{1,2}\.ffn=CPU,x=cuda0",
            Placement(rules=(Rule(r"blk\.\d{1,2}\.ffn", "cpu"), Rule("x", "cuda:0"))),
        ),
    ],
)
def test_flags_parse_and_are_written_back(text, placement):
    assert Placement.parse(text) == placement == Placement.parse(shlex.join(placement.flags))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"), ("tpu", "'tpu'"), ("-ngl", "needs a value"), ("-ngl many", "'many'"), ("-ngl -3", "'-3'"),
        ("-ot ffn", "REGEX=CPU"), ("-ot (=CPU", "regular expression"), ("-ot x=Vulkan0", "Vulkan0"),
        ("-ot 'x=CPU", "quotation"), ("-sm tensor", "-sm tensor"), ("-sm row", "-sm.*several GPUs"),
        ("-dev CUDA0,CUDA0", "different GPUs"), ("-dev CUDA0,none", "different"), ("-ctk q3_0", "q3_0"), (16, "not 16"),
        ("-ngll 5", "'-ngll'"), ("-ts 1,1,1,1,1,1,1,1,1", "at most 8"), ("streamed -ts 1,1", "first GPU"),
        ("llama-server --rpc a:1", "--rpc"), ("-dev CUDA1 -sm none -mg 1", "-mg 1"), ("-np 0", "slots"),
    ],
)  # fmt: skip
def test_a_bad_placement_names_the_cause(text, cause):
    with pytest.raises(wb.PlacementError, match=cause):
        Placement.parse(text)


@pytest.mark.parametrize(
    "start",
    ["$ CUDA_VISIBLE_DEVICES=0 ./build/bin/llama-server --new-flag 1 2", r"C:\llama\llama-server.exe ^" + "\r\n", ""],
)
def test_a_pasted_command_line_keeps_its_placement_and_reports_the_rest(start):
    line = (
        start
        + r""" -m "my models/q.gguf" --api-key=SECRET -c 8192 --jinja \
        -ngl 99 --seed -1 -ot "blk\\.1\\.ffn=CPU" --chat-template-kwargs '{"a": "-ngl 3"}' \
        -fa on -ctv q8_0 -mg 0 -np 1 --port 8080 > server.log 2>&1 &"""
    )
    with pytest.warns(wb.WorkbenchWarning) as caught:
        placement = Placement.parse(line)
    messages = "\n".join(str(warning.message) for warning in caught)
    assert re.match("ignored.* -m, --api-key, -c, --jinja, --seed,.* --port$", messages, re.MULTILINE)
    assert ("--new-flag" in messages) == ("--new-flag" in start)
    assert placement == Placement(99, (Rule(r"blk\.1\.ffn", "cpu"),), kv_types=("f16", "q8_0"))
    assert Placement.parse(str(placement)) == placement
    assert "SECRET" not in f"{placement} {messages}" and "gguf" not in str(placement)


def test_a_placement_warns_of_what_it_leaves_out_and_assumes():
    with pytest.warns(wb.WorkbenchWarning) as caught:
        placement = Placement.parse("numactl -N 0 llama-server -m m.gguf --mmproj p.gguf -md d.gguf -t $(nproc)")
    assert placement == Placement(slots=4, kv_unified=True) == Placement.parse(str(placement))
    ignored, costly, unread, fitted = (str(warning.message) for warning in caught)
    assert ignored.endswith("place nothing: -m") and costly.endswith("memory or speed: --mmproj, -md, numactl")
    assert unread.endswith(": -t") and "--fit" in fitted and "assumed" in fitted


def test_sizes():
    assert {parse_size(size) for size in ("8GB", "8 GiB", "8g", "8192M", 2**33, str(2**33))} == {2**33}
    assert parse_size("7.5G") == 7.5 * 2**30
    for bad in ("lots", "-1G", 1.5):
        with pytest.raises(wb.WorkbenchError):
            parse_size(bad)


@pytest.mark.parametrize("size", [12, "12", "7.5", " 12288 "])
def test_a_budget_without_its_unit_is_refused(size):
    for use in (partial(wb.Decoder, TINY), partial(wb.bench, TINY), partial(wb.plan, TINY, machine="h100")):
        with pytest.raises(wb.WorkbenchError, match="add its unit"):
            use(vram=size)
    with pytest.raises(wb.WorkbenchError, match="add its unit"):
        wb.plan(TINY, machine="h100", ram=size)


@pytest.mark.parametrize(
    "pattern", ["(.*)*x", "(.|.?)+[!?]", r"((.*)*\2)*[!?]", "(((.{99}){99}){99}){99}", "a{999999999}"]
)
def test_a_rule_that_would_never_finish_matching_is_answered_or_refused(pattern):
    try:
        assert not Rule(pattern, "cpu").matches("blk.0.ffn_gate_inp_shared_by_all_the_blocks.weight")
    except wb.PlacementError as error:
        assert re.search("too long to match|repeats more often", str(error))


def test_rules_may_be_given_as_pairs():
    expected = Placement.parse("-ot exps=CPU,up=CUDA0:stream")
    assert Placement(rules=(("exps", "cpu"), ["up", "gpu", "stream"])) == expected
    assert Placement(rules={"exps": "CPU"}).rules == expected.rules[:1]
    for fields in ({"rules": ("exps", "cpu")}, {"rules": "exps=CPU"}, {"rules": 3}, {"rules": [(3, "cpu")]},
                   {"kv_types": None}, {"kv_types": "q8_0"}, {"headroom": "1GiB"}):  # fmt: skip
        with pytest.raises(wb.PlacementError):
            Placement(**fields)


def test_a_shorthand_needs_no_note_unless_a_rule_stands_beside_it(deep):
    assert Placement.parse("--n-cpu-ffn 30").notes(deep) == []
    assert "attn_output" in Placement.parse("--n-cpu-ffn 30 -ot output=CPU").notes(deep)[-1]
