"""A whole llama-server: pasted commands, slots, and what it holds beside the model."""

import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app
from workbench.common.units import GIB, MIB
from workbench.llamacpp.commands import read_command
from workbench.llamacpp.server_log import read_log
from workbench.model.tensor import Blank
from workbench.sources.outline import shape_outline
from workbench.sources.shapes import Shape, delta_net
from workbench.sources.writer import PlannedTensor, write_gguf

from ..sources.test_hub import hub  # noqa: F401
from ..support import DATA, TINY, TINY_MOE
from .headers import changed
from .test_footprint import range_hub  # noqa: F401

DENSE = "random:qwen3-8b:Q4_K_M"
PC = wb.Machine.describe("RTX 4060", cores=6, memory="DDR4-3200", channels=2, ram="32GiB", pcie="4.0x16")
SIGLIP = {"image_size": 896, "patch_size": 14, "embedding_length": 1152, "feed_forward_length": 4304}

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")


def mib(rows, kind, device=None):
    chosen = rows[(rows["kind"] == kind) & (rows["device"] == (device or rows["device"]))]
    return chosen["bytes"].sum() / MIB


def one_tensor_file(path, architecture, keys, name):
    write_gguf(path, architecture, keys, [PlannedTensor(name, "F32", (512, 512), lambda: [np.ones(2**18, np.float32)])])
    return path


@pytest.fixture
def projector(tmp_path):
    keys = {"clip.projector_type": "gemma3"} | {f"clip.vision.{key}": value for key, value in SIGLIP.items()}
    return one_tensor_file(tmp_path / "mmproj-F16.gguf", "clip", keys, "v.blk.0.ffn_up.weight")


@pytest.fixture
def lora(tmp_path):
    return one_tensor_file(tmp_path / "a,b.gguf", "qwen3", {"general.type": "adapter"}, "blk.0.attn_q.weight.lora_a")


def test_a_pasted_command_brings_its_model_context_batch_and_threads():
    line = f"LLAMA_ARG_THREADS=3 llama-server -m {wb.load(TINY).path} -ngl 99 -c 2048 -ub 128"
    rows = wb.footprint(placement=line)
    assert (rows.attrs["context"], rows.attrs["batch"], rows.attrs["engine"]) == (2048, 128, "llama.cpp")
    table = wb.predict(None, [line, f"{line} -t 2"], machine=PC)
    assert table[["context", "batch", "threads"]].values.tolist() == [[2048, 128, 3], [2048, 128, 2]]
    overridden = wb.predict(None, line, 512, machine=PC, batch=64, threads=1)
    assert overridden[["context", "batch", "threads"]].values.tolist() == [[512, 64, 1]]
    assert mib(wb.footprint(DENSE, "llama-server -ngl 99 -c 65536"), "kv") == 9216
    assert mib(wb.footprint("random:llama-8b", "-ctk q4_0 -ctv q4_0", 8192), "kv") == 288


def test_without_a_machine_fit_is_said_to_be_assumed():
    with pytest.warns(wb.WorkbenchWarning, match="everything is assumed to fit"):
        rows = wb.footprint(DENSE, "llama-server -m m.gguf")
    assert rows.attrs["context"] == 40960 and len(rows.attrs["unknown"]) == 2


@pytest.mark.parametrize("model", [DENSE, "random:qwen3-32b", "random:gpt-oss-20b:MXFP4"])
@pytest.mark.parametrize("flags", ["", "-c 32768", "-np 2 -fitt 2048"])
def test_fit_leaves_its_margin_and_little_more(model, flags):
    rows = wb.footprint(model, f"llama-server -m m.gguf {flags}", machine=PC)
    left = PC.gpu.memory_bytes - PC.gpu.reserved_bytes - rows["bytes"][rows["device"] != "cpu"].sum()
    margin = read_command(f"llama-server {flags}").fit_margin_bytes
    assert margin - 512 * MIB < left < margin + 384 * MIB and rows.attrs["unknown"] == []
    is_whole = rows.attrs["placement"].gpu_layers is None
    assert is_whole or rows.attrs["context"] == {"": 4096, "-c 32768": 32768, "-np 2 -fitt 2048": 8192}[flags]


@pytest.mark.parametrize(("model", "gib"), [("random:qwen3.5-27b", 4.7), ("random:gemma3-27b", 13), (DENSE, 0)])
def test_checkpoints_hold_states_and_windows(model, gib):
    rows = wb.footprint(model, "llama-server -ngl 99 -c 8192 -np 1")
    assert mib(rows, "checkpoints", "cpu") / 1024 == pytest.approx(gib, abs=0.05) and mib(rows, "prompt cache") == 8192
    assert mib(wb.footprint(model, slots=2, checkpoints=8), "checkpoints") == mib(rows, "checkpoints") / 2


def with_mtp_block():
    """The model of logs/current-mtp.log."""
    model = shape_outline(
        "h", Shape("qwen35", 4, 256, 512, 4, 2, 64, 512, 4096, 1e4, settings=delta_net(2, 4, 64, 32)), "Q4_K_M"
    )
    last = [tensor for name, tensor in model.tensors.items() if name.startswith("blk.3.")]
    block = [Blank(tensor.name.replace("blk.3", "blk.4"), tensor.dtype, tensor.shape) for tensor in last]
    block.append(Blank("blk.4.nextn.eh_proj.weight", "F32", (256, 512)))
    return changed(
        model, {"block_count": 5, "nextn_predict_layers": 1}, {tensor.name: tensor for tensor in block}
    ), block


def test_mtp_blocks_are_sized_as_the_real_server_does():
    (model, block), log = with_mtp_block(), read_log((DATA / "logs" / "current-mtp.log").read_text())
    rows = wb.footprint(model, "llama-server -ngl 99 -c 4096 -np 2 --spec-type draft-mtp")
    draft = rows[rows["kind"] == "draft"].groupby("name")["bytes"].sum()
    states = mib(rows, "state") * MIB + draft["further states of the model"]
    assert states == pytest.approx(log.model.nbytes("recurrent"), rel=0.01)
    assert draft["KV cache"] == log.draft.nbytes("kv") and draft["compute buffer"] >= log.draft.nbytes("compute")
    assert draft.filter(like="blk.").sum() == sum(tensor.nbytes for tensor in block)
    assert mib(rows, "checkpoints") / (2 * 32) == pytest.approx(0.206, abs=0.002)
    assert "--spec-type draft-mtp" in wb.plan(model, context=4096, machine=PC, draft="mtp").command()
    with pytest.raises(wb.ModelError, match="no MTP blocks"):
        wb.plan(TINY, machine=PC, draft="mtp")


def test_a_draft_model_has_its_own_weights_and_a_cache_for_the_whole_context():
    alone = wb.footprint("random:llama-1b", "gpu", 16384, engine="llama.cpp")
    rows = wb.footprint(DENSE, "gpu", 16384, draft="random:llama-1b")
    assert mib(rows, "draft") * MIB == alone["bytes"][alone["kind"] != "runtime"].sum()


def test_a_plan_makes_room_for_the_whole_server_and_exports_it(projector, lora):
    draft = wb.load(TINY).path
    options = {"mmproj": projector, "draft": draft, "loras": [lora], "cache_ram": "2GiB", "checkpoints": 4}
    plain, found = (
        wb.plan(DENSE, context=16384, machine=PC, batch=512, **more) for more in ({}, options | {"slots": 2})
    )
    assert found.depth == 4096 and found.predicted_vram_bytes <= found.vram
    on_gpu = [plan.layout.query("device != 'cpu'")["bytes"].sum() for plan in (plain, found)]
    assert on_gpu[0] - on_gpu[1] > 100 * MIB and found.predicted_ram_bytes > 2 * GIB
    assert "one plain stream" in " ".join(found.notes) and "projector: 122" in repr(found)

    command = read_command(found.command())
    assert command.placement == found.placement and command.placement.slots == 2
    assert (command.mmproj.source, command.draft.model, command.loras) == (str(projector), str(draft), (str(lora),))
    assert (command.cache_ram_bytes, command.checkpoints) == (2 * GIB, 4)
    again = wb.footprint(DENSE, found.command(), machine=PC)
    assert again["bytes"][again["device"] != "cpu"].sum() <= found.predicted_vram_bytes and mib(again, "lora") == 1


def test_a_slot_has_only_its_share_of_the_context():
    with pytest.raises(wb.ContextFullError, match="a slot's 1024"):
        wb.plan(TINY, context=4096, depth=2000, machine=PC, slots=4)
    assert "-kvu" in wb.plan(TINY, context=4096, depth=2000, machine=PC, slots=4, kv_unified=True).llama_cpp_args


def test_a_plan_warns_if_saved_prompts_can_outgrow_the_ram():
    def notes(**options):
        return " ".join(wb.plan("random:gemma3-27b", machine=PC, batch=512, **options).notes)

    assert "can grow to 21.00 GiB" in notes() and "can grow" not in notes(cache_ram=0, checkpoints=4)


def test_a_pasted_file_that_is_elsewhere_is_said_not_to_be_counted(projector):
    with pytest.warns(wb.WorkbenchWarning, match="the projector is not counted, so more memory is needed"):
        assert mib(wb.footprint(TINY, "llama-server -ngl 99 -c 512 --mmproj nowhere.gguf"), "projector") == 0
    line = f"llama-server -ngl 99 -c 512 --mmproj {shlex.quote(str(projector))} --no-mmproj-offload"
    assert mib(wb.footprint(TINY, line), "projector", "cpu") == pytest.approx(122.25)


def test_the_projector_that_hf_fetches_unasked_is_counted(range_hub, projector):  # noqa: F811
    range_hub.repos["a/b"] = {"m-Q4_K_M.gguf": wb.load(TINY).path.read_bytes(), projector.name: projector.read_bytes()}
    assert mib(wb.footprint(placement="llama-server -hf a/b -ngl 99 -c 512"), "projector", "cuda:0") > 100
    assert mib(wb.footprint(placement="llama-server -hf a/b -ngl 99 -c 512 --no-mmproj"), "projector") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mmproj": TINY}, "no projector"),
        ({"loras": TINY}, "no LoRA"),
        ({"slots": 0}, "slots"),
        ({"cache_ram": 2048}, "add its unit"),
        ({"draft": TINY, "engine": "workbench"}, "use the engine llama.cpp"),
    ],
)
def test_a_bad_option_names_the_cause(options, message):
    for function in (wb.plan, wb.footprint):
        with pytest.raises(wb.WorkbenchError, match=message):
            function(TINY_MOE, context=512, machine=PC, **options)


def test_the_commands_take_a_servers_options(projector):
    options = ["--gpu", "4060", "--context", "512", "--slots", "2", "--mmproj", str(projector), "--cache-ram", "1GiB"]
    shown, planned = (CliRunner().invoke(app, [name, TINY, *options]).stdout for name in ("inspect", "plan"))
    assert "projector" in shown and "prompt cache" in shown and "-np 2" in shown
    assert f"-np 2 -fa on --fit off --mmproj {projector} --cache-ram 1024" in planned
