import shlex

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.common.units import GIB, MIB
from workbench.llamacpp.buffers import LATE_BUFFERS
from workbench.planning.engines import MARGIN
from workbench.sources.outline import Outline, outline
from workbench.sources.writer import PlannedTensor, write_gguf

from ..sources.test_hub import Hub, hub  # noqa: F401
from ..support import DATA, ROOT, TINY, TINY_MOE, rewrite
from .headers import only_for_llama_cpp

MODELS = sorted(DATA.glob("*.gguf"))
ATTENTION = {"embedding_length": 1024, "attention.head_count": 16, "attention.head_count_kv": 8}
HEADS_BY_BLOCK = [0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0]


def header_only(path, architecture, keys, tensors=("token_embd.weight",)):
    planned = [PlannedTensor(name, "F32", (2, 32), lambda: [np.ones(64, np.float32)]) for name in tensors]
    write_gguf(path, architecture, {f"{architecture}.{key}": value for key, value in keys.items()}, planned)
    return path


def sized(path, *arguments, **options):
    with pytest.warns(wb.WorkbenchWarning, match="cannot be run.*scratch memory is unknown"):
        return wb.footprint(path, *arguments, **options)


def of_kind(table, kind):
    return table[table["kind"] == kind].groupby("layer")["bytes"].sum().to_dict()


@pytest.mark.parametrize(
    ("keys", "context", "expected"),
    [
        (ATTENTION | {"block_count": 28, "attention.key_length": 128}, 40_960, 4.375 * GIB),
        (
            ATTENTION | {"block_count": 16, "attention.head_count_kv": HEADS_BY_BLOCK},
            32_768, 384 * MIB,
        ),
        (
            {
                "block_count": 61, "attention.head_count": 128, "attention.head_count_kv": 1,
                "attention.kv_lora_rank": 512, "rope.dimension_count": 64, "attention.key_length": 576,
                "attention.value_length": 512, "attention.key_length_mla": 192,
            },
            163_840, pytest.approx(10.72 * GIB, abs=0.005 * GIB),
        ),
    ],
    ids=["head size", "heads per block", "latent"],
)  # fmt: skip
def test_caches_are_sized_from_metadata(tmp_path, keys, context, expected):
    table = sized(header_only(tmp_path / "m.gguf", "novel", keys), "gpu", context)
    assert sum(of_kind(table, "kv").values()) == expected


def test_a_sliding_window_bounds_the_cache_and_an_unknown_pattern_is_said(tmp_path):
    keys = ATTENTION | {"block_count": 4, "attention.sliding_window": 1024}
    per_token = 8 * 64 * 2 * 2
    known = sized(header_only(tmp_path / "a.gguf", "gemma2", keys), "gpu", 32_768, 512)
    assert list(of_kind(known, "kv").values()) == [1536 * per_token, 32_768 * per_token] * 2
    unknown = sized(header_only(tmp_path / "b.gguf", "novel", keys), "gpu", 32_768)
    assert set(of_kind(unknown, "kv").values()) == {32_768 * per_token}
    assert "upper bound" in unknown.attrs["unknown"][0]


def test_recurrent_blocks_hold_a_fixed_state_on_their_ngl_device(tmp_path):
    ssm = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.inner_size": 4096}
    path = header_only(tmp_path / "m.gguf", "novel", ATTENTION | ssm | {"block_count": 8, "full_attention_interval": 4})
    short, long = (sized(path, "-ngl 4", context) for context in (256, 8192))
    assert list(of_kind(long, "kv")) == [3, 7]
    state = 4 * (3 * (4096 + 2 * 16 * 128) + 128 * 4096)
    assert of_kind(short, "state") == of_kind(long, "state") == dict.fromkeys([0, 1, 2, 4, 5, 6], state)
    assert list(long.query("kind == 'state' and device != 'cpu'")["layer"]) == [5, 6]


def test_what_the_file_does_not_say_is_not_guessed(tmp_path):
    table = sized(header_only(tmp_path / "m.gguf", "novel", {"block_count": 2}, ["blk.1.odd.weight"]))
    assert set(table["kind"]) == {"weight", "scratch", "runtime"} and "KV is unknown" in table.attrs["unknown"][0]
    keys = ATTENTION | {"block_count": 4, "attention.head_count_kv": [8, 8]}
    with pytest.raises(wb.ModelError, match="head_count_kv must hold a count for each of 4"):
        wb.footprint(header_only(tmp_path / "short.gguf", "novel", keys))


def test_a_type_that_cannot_be_decoded_is_still_sized(tmp_path):
    model, name = wb.load(TINY), "blk.0.ffn_up.weight"
    odd = wb.Tensor(name, "TQ2_0", (512, 256), np.zeros(512 * 66, np.uint8))
    table = sized(rewrite(model, tmp_path / "m.gguf", tensors={name: odd}))
    assert table.set_index("name")["bytes"][name] == odd.nbytes
    assert of_kind(table, "kv") == of_kind(wb.footprint(model), "kv")


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_the_generic_family_and_our_own_agree(path):
    def rows(model, flags):
        table = wb.footprint(model, flags, 2048, 64)
        caches = table[table["kind"].isin(["kv", "state"])].groupby(["kind", "layer", "device"])["bytes"].sum()
        matrices = table[table["name"].str.contains("ffn_up")].set_index(["name", "device"])["bytes"]
        return caches.to_dict(), matrices.to_dict()

    for flags in ("gpu", "-ngl 2 -ot ffn_up=CPU"):
        assert rows(only_for_llama_cpp(wb.load(path)), flags) == rows(path, flags)


def test_the_runtime_row_says_whose_it_is_and_llama_cpp_has_its_own_scratch():
    unnamed, named = (wb.footprint(TINY, machine=machine).query("kind == 'runtime'") for machine in (None, "H100"))
    assert "H200" in unnamed["name"].item()
    assert named["bytes"].item() == wb.Machine.load("h100").engines["workbench"].runtime_bytes
    assert "runtime" not in set(wb.footprint(TINY, "cpu")["kind"])
    in_server, in_bench = (
        wb.footprint("random:llama-1b", flags, engine="llama.cpp").query("device != 'cpu'").set_index("name")["bytes"]
        for flags in ("gpu", "llama-bench -ngl 99")
    )
    assert in_bench["compute buffer"] >= 512 * 128_256 * 4 > in_server["compute buffer"]
    assert "activations" not in in_server


RECORDED = pd.read_csv(ROOT / "data/h200/planner/buffers.csv").dropna()


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize(
    "shape",
    ["llama-8b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b", "gemma4-26b-a4b", "qwen3-vl-8b"],
)
def test_the_buffers_cover_those_that_llama_server_projected(shape):
    cases = RECORDED[RECORDED["shape"] == shape]
    assert len(cases) == 4
    for case in cases.itertuples():
        words = ["llama-server", *case.flags.split(), "-c", case.context, "-b", 4096, "-ub", case.batch, "-np", 1]
        table = wb.footprint(f"random:{shape}:Q4_K_M", shlex.join([*map(str, words), "--fit", "off"]))
        counted = (table["device"] != "cpu") & (table["kind"] != "runtime") & ~table["name"].isin(LATE_BUFFERS)
        assert table["bytes"][counted].sum() + MARGIN["llama.cpp"] >= case.llama_cpp_mib * MIB


@pytest.mark.parametrize(
    ("shape", "batch", "mib"),  # the compute buffer of the current llama-server, with all experts on the CPU
    [("qwen3-30b-a3b", 2048, 429), ("qwen3.5-35b-a3b", 512, 452), ("nemotron-3-nano-30b-a3b", 256, 1091)],
)
def test_the_compute_buffer_of_offloaded_experts_is_not_underestimated(shape, batch, mib):
    table = wb.footprint(f"random:{shape}:Q4_K_M", "--cpu-moe", 8192, batch, engine="llama.cpp")
    estimate = table["bytes"][(table["device"] != "cpu") & table["name"].str.endswith("compute buffer")].sum()
    assert mib <= estimate / MIB <= 1.3 * mib


def test_llama_cpp_is_given_room_for_a_graph_of_each_offloaded_weight():
    def graphs(flags):
        return wb.footprint(TINY, flags, engine="llama.cpp").set_index("name")["bytes"]["CUDA graphs"]

    ffn = "-ot ffn_(gate|up|down)=CPU"
    assert graphs("gpu") < graphs(f"{ffn} --no-op-offload") < graphs(ffn) < graphs("-ngl 1")


def test_a_random_shape_is_sized_without_being_generated(tmp_path, monkeypatch):
    real = wb.footprint(wb.load(TINY_MOE), "--cpu-moe")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    assert wb.footprint(TINY_MOE, "--cpu-moe").equals(real) and not list(tmp_path.iterdir())


class RangeHub(Hub):
    def do_GET(self):
        if not (wanted := self.headers.get("Range")):
            return super().do_GET()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        body = self.server.repos["a/b"][self.path.rpartition("/main/")[2]][first : last + 1]
        self.server.served += len(body)
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def range_hub(hub, monkeypatch):  # noqa: F811
    hub.RequestHandlerClass, hub.served = RangeHub, 0
    monkeypatch.setattr("workbench.sources.outline._FIRST_REQUEST", 1024)
    return hub


@pytest.mark.parametrize("path", [DATA / "llama3-rope.gguf", TINY_MOE])
def test_a_hub_file_is_sized_from_its_first_bytes(range_hub, path, tmp_path):
    model = wb.load(path)
    range_hub.repos["a/b"] = {"sub/m-Q4_K_M.gguf": model.path.read_bytes()}
    assert wb.footprint("hf:a/b:Q4_K_M", "-ngl 2").equals(wb.footprint(model, "-ngl 2"))
    assert 0 < range_hub.served < model.nbytes / 10 and not (tmp_path / "hub").exists()
    range_hub.RequestHandlerClass = Hub  # it ignores ranges
    assert isinstance(sketch := outline("hf:a/b/sub/m-Q4_K_M.gguf"), Outline) and sketch.nbytes == model.nbytes


def test_three_shards_on_the_hub_give_the_totals_of_the_whole_file(range_hub, tmp_path):
    model = wb.load(TINY)
    tensors = [PlannedTensor(t.name, t.dtype, t.shape, lambda t=t: [t.data]) for t in model.tensors.values()]
    names = [f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    for number, (name, own) in enumerate(zip(names, ([], tensors[:9], tensors[9:]), strict=True)):
        keys = {key: value for key, value in model.metadata.items() if key.startswith("llama.") and not number}
        split = {"split.no": number, "split.count": 3, "split.tensors.count": len(tensors)}
        write_gguf(tmp_path / name, "llama", keys | split, own)
    range_hub.repos["a/b"] = {name: (tmp_path / name).read_bytes() for name in names}
    for source in (f"hf:a/b/{names[2]}", "hf:a/b", tmp_path / names[1]):
        assert wb.footprint(source).equals(wb.footprint(model))
    del range_hub.repos["a/b"][names[1]]
    with pytest.raises(wb.ModelError, match=f"{names[1]} was not found"):
        wb.footprint("hf:a/b")


def test_a_bad_file_on_the_hub_is_named(range_hub):
    whole = wb.load(TINY).path.read_bytes()
    range_hub.repos["a/b"] = {"page.gguf": b"<html>" + bytes(10**6), "cut.gguf": whole[:50_000]}
    for name, cause in (("page", "HTML page"), ("cut", "truncated")):
        with pytest.raises(wb.ModelError, match=f"hf:a/b/{name}.gguf.*{cause}"):
            wb.footprint(f"hf:a/b/{name}.gguf")
    assert range_hub.served <= 1024 + 50_000
