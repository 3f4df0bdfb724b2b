import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.profile import timers
from workbench.profile.labels import Label, transfer_label
from workbench.profile.tables import exposed
from workbench.program import build_program
from workbench.runtime import runner

from ..decoder.test_logits import MIXED, MODES
from ..support import DATA, TINY, TINY_MOE


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=12))
def test_each_moment_goes_to_exactly_one_interval(intervals):
    start, length, rank = map(np.array, zip(*intervals, strict=True))
    expected = np.zeros(len(intervals))
    for moment in range(45):
        if claims := [(r, s, i) for i, (s, n, r) in enumerate(intervals) if s <= moment < s + n]:
            expected[min(claims)[2]] += 1
    assert exposed(start.astype(float), (start + length).astype(float), rank) == pytest.approx(expected)


def test_a_long_kernel_is_not_charged_to_the_copy_or_the_wait_after_it():
    profile = wb.profile.Profile()
    kernel = Label("HybridLinear/GPU", "op", "cuda:0", 0, "Linear", bytes=10, bytes_per_position=2)
    blink = Label("HybridAdd/GPU", "op", "cuda:0", 0, "Add")
    stamps = np.array([10, 900, 900, 900.064, 905, 910]) * 1000
    profile.runs.append(((kernel, blink, transfer_label("d2h", "logits", "cuda:0", 4)), 5, stamps.astype(int)))
    profile.spans.extend([("Wait", "wait", 8_000, 913_000), ("token", "token", 0, 920_000)])
    profile.tick_ns["cuda:0"] = 32
    ops = profile.ops().set_index("op")
    assert ops["exposed_us"].to_dict() == pytest.approx(
        {"Linear": 890, "Add": 0.064, "Gap": 4.936, "Wait": 5, "Host": 15}
    )
    assert profile.transfers()["exposed_us"].tolist() == [5]
    assert ops.loc["Linear", "bytes"] == 20 and list(ops.index[ops["below_resolution"]]) == ["Add"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("placement", MIXED)
@pytest.mark.parametrize("model", [TINY, TINY_MOE])
def test_counted_transfers_are_the_schedules(gpu, model, placement, mode):
    decoder = wb.Decoder(model, placement, context=64, mode=mode, pin=model == TINY)
    with decoder, wb.profile.record() as profile:
        made_before = len(getattr(gpu, "copies", []))
        decoder.prefill(range(40))
        decoder.step(1)
    predicted = [copy for tokens in (40, 1) for copy in decoder.schedule.copies(tokens)]
    records = profile.records()
    counted = records[records["category"] == "transfer"]
    assert sorted(zip(counted["direction"], counted["kind"], counted["bytes"], strict=True)) == sorted(predicted)
    if hasattr(gpu, "copies"):
        made, by_driver = gpu.copies[made_before:], counted[counted["impl"] != "kernel"]
        assert (len(made), sum(nbytes for _, nbytes in made)) == tuple(by_driver[["copies", "bytes"]].sum())
    # Every op left stamps, in the schedule's order, inside its own token.
    ops = records[records["category"] == "op"]
    for step, tokens in enumerate((40, 1)):
        scheduled = [(op.name, part.device) for part in decoder.schedule.for_tokens(tokens).segments for op in part.ops]
        assert list(ops[ops["step"] == step][["op", "device"]].itertuples(index=False, name=None)) == scheduled
    assert (ops["end_us"] >= ops["start_us"]).all()


@pytest.mark.parametrize("placement", ["gpu", "-ngl 2", "-nkvo", "--cpu-moe", "-ot ffn_down=CPU"])
def test_a_replayed_copy_lies_between_its_neighbours(gpu, placement):
    with wb.Decoder(TINY_MOE, placement, context=64) as decoder, wb.profile.record() as profile:
        for token in range(3):
            decoder.step(token)
    records = profile.records()
    copies = records.query("category == 'transfer'")
    assert list(copies.groupby("step", dropna=False).size()) == [len(decoder.schedule.copies(1))] * 3
    assert (copies["end_us"] > copies["start_us"]).all()
    # No op and no other copy takes a share of one.
    assert (copies["exposed_us"] >= 0.5 * (copies["end_us"] - copies["start_us"])).all()


@pytest.mark.parametrize("model", [TINY, TINY_MOE])
def test_a_replayed_tokens_ops_take_time_and_do_not_overlap(gpu, model):
    with wb.Decoder(model, "gpu", context=64) as decoder, wb.profile.record() as profile:
        for token in range(3):
            decoder.step(token)
    records = profile.records().query("category == 'op' and device != 'cpu'")
    assert records["step"].nunique() == 3
    for _, ops in records.groupby("step"):
        start, end = ops["start_us"].to_numpy(), ops["end_us"].to_numpy()
        assert end.sum() > start.sum() and (end >= start).all() and (start[1:] >= end[:-1]).all()
        if getattr(gpu, "overlaps_launches", False):
            assert (start[1:] == end[:-1]).all()


def test_stamps_survive_a_full_buffer_and_a_closed_decoder(gpu, monkeypatch):
    monkeypatch.setattr(runner, "STAMP_CAPACITY", 100)
    with wb.profile.record() as profile, wb.Decoder(TINY, "-ngl 3") as decoder:
        for token in range(12):
            decoder.step(token)
    assert set(profile.ops().query("role != 'overhead'")["calls"]) == {12}
    assert set(profile.records().query("category == 'op'").groupby("step").size()) == {4 * 5 + 2}


def test_eager_ranges_nest_as_phase_token_layer_op(gpu, monkeypatch):
    open_ranges, paths = [], []

    def push(name, **attributes):
        open_ranges.append(name)
        paths.append(tuple(open_ranges))

    with wb.Decoder(TINY, "-ngl 3", mode="eager") as decoder:
        monkeypatch.setattr(timers.nvtx, "push_range", push)
        monkeypatch.setattr(timers.nvtx, "pop_range", open_ranges.pop)
        decoder.prefill([1])
        assert sum(path[-1].startswith("Hybrid") for path in paths) == len(decoder.schedule.program.ops)
    assert not open_ranges
    assert ("prefill", "token", "layer 1", "HybridRoPE/CPU") in paths
    assert ("prefill", "token", "layer 2", "Transfer/H2D") in paths
    assert ("prefill", "token", "layer 3", "HybridAttention/GPU") in paths


def test_only_eager_work_is_timed_outside_a_record_block():
    wb.profile.reset()
    for mode in MODES:
        with wb.Decoder(TINY, mode=mode) as decoder, wb.profile.span(mode):
            decoder.step(1)
    calls = wb.profile.summary().set_index("name")["calls"]
    assert calls[["replay", "eager", "token", "HybridAttention/CPU"]].tolist() == [1, 1, 1, 4]


def test_timers_must_nest_and_an_exception_ends_them():
    with pytest.raises(wb.WorkbenchError, match="'inner' must end first"), wb.profile.span("outer"):
        wb.profile.start("inner")
        wb.profile.end("outer")
    with pytest.raises(wb.WorkbenchError, match="no timer is running"):
        wb.profile.end("inner")


def test_an_empty_profile_has_empty_tables():
    with wb.profile.record() as profile:
        pass
    assert profile.ops().empty and profile.transfers().empty and profile.summary().empty


def test_the_chrome_trace_has_every_track_and_the_vram_counter(gpu, tmp_path):
    with wb.Decoder(TINY, "-ngl 3") as decoder, wb.profile.record() as profile:
        decoder.generate("a", 3)
    events = json.loads(profile.export_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks == {"Host", "CPU", "GPU (cuda:0)", "Copies"}
    assert all(event["args"]["cuda:0 bytes"] > 0 for event in events if event["ph"] == "C")
    assert {"C", "X"} <= {event["ph"] for event in events}
    assert "Sample" in set(profile.ops()["op"]) and len(profile.timeline().patches) > 20


def test_the_cell_magic_profiles_its_cell(capsys):
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell()
    shell.run_line_magic("load_ext", "workbench")
    shell.run_cell_magic("wbprofile", "kept", "import workbench as wb\ny = wb.ops.silu([0.0])")
    assert shell.user_ns["y"].shape == (1,) and list(shell.user_ns["kept"].ops()["op"]) == ["SiLU"]
    assert "HybridSiLU/CPU" in capsys.readouterr().out


@pytest.mark.parametrize("depth", [4, 40])
def test_attention_in_a_window_costs_no_more_beyond_it(depth):
    model = wb.load(DATA / "gpt-oss.gguf")
    with wb.Decoder(model, context=64, mode="eager") as decoder:
        decoder.prefill([1] * depth)
        with wb.profile.record() as profile:
            decoder.step(1)
    attentions = [op for op in build_program(model).ops if op.name == "Attention"]
    expected = [[op.bytes_moved(1, depth), op.flops(1, depth)] for op in attentions]
    assert profile.ops().query("op == 'Attention'")[["bytes", "flops"]].values.tolist() == expected
    assert (expected[0] == expected[1]) == (depth < attentions[0].cache.window)
