import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import workbench as wb

from ..support import ROOT, TINY_MOE, quick_bench


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_every_plot_draws_on_given_axes_with_a_title_and_a_label(results):
    one = results.select(placement="-ngl 3", phase="decode", depth=0)
    tables = {
        "throughput": results.runs, "depth_curves": results.runs, "transfers": results.runs, "vram": results.vram(),
        "account": results.account(), "time_by_op": results.time_by_op(), "layer_heatmap": one.time_by_layer(),
        "roofline": one.roofline(), "timeline": one.records,
    }  # fmt: skip
    tables["expert_use"] = quick_bench(TINY_MOE).expert_use()
    tested_elsewhere = {"choices", "crossover", "hit_rates", "op_times", "explore", "placement_map", "vram_curve"}
    tested_elsewhere |= {"cache_use", "caption", "predictions", "ranges"}
    assert set(tables) == set(wb.plots.__all__) - tested_elsewhere
    for name, table in tables.items():
        figure, ax = plt.subplots()
        assert getattr(wb.plots, name)(table, ax=ax) is ax
        figure.canvas.draw()
        assert ax.get_xlabel() and ax.get_title("left") and ax.has_data()
        caption = " ".join(ax.texts[-1].get_text().split())
        assert caption.startswith("Measured: random:tiny") and results.runs["machine"][0].split(" + ")[-1] in caption
        plt.close(figure)
    bars = wb.plots.throughput(results.runs, "prefill").patches
    assert [bar.get_width() for bar in bars] == list(results.runs.query("phase == 'prefill'")["tokens_per_s"].fillna(0))
    with pytest.raises(wb.WorkbenchError, match="one run, not 4"):
        wb.plots.roofline(results.roofline())


def test_the_report_is_one_file_in_which_text_stays_text(results, tmp_path):
    chosen = results.select(phase="decode", depth=0)
    chosen.runs["model"] = r"<script>$\nonsense{$"
    page = chosen.report(tmp_path / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") >= 10
    assert 'name="viewport"' in page and page.count('<source media="(max-width') == 4
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert len(chosen.export_traces(tmp_path)) == 2


def test_a_decoders_expert_use_is_drawn_as_shares_of_each_block():
    with wb.Decoder(TINY_MOE, context=8) as decoder:
        with pytest.raises(wb.WorkbenchError, match="no token has run"):
            wb.plots.expert_use(decoder.expert_use())
        decoder.step(1)
        drawn = wb.plots.expert_use(decoder.expert_use()).images[0].get_array()
    assert drawn.shape == (3, 8) and sorted(drawn[0]) == pytest.approx([0] * 5 + [8 / 3] * 3)


@pytest.mark.parametrize("name", sorted(set(wb.plots.__all__) - {"explore", "caption"}))
def test_a_plot_of_the_wrong_table_says_which_it_takes(name, results):
    for wrong in (results.memory, results, None):
        with pytest.raises(wb.WorkbenchError, match=r"results\.|plan\.|trace\.|wb.ops.sweep|wb.choose|wb.predict"):
            getattr(wb.plots, name)(wrong)


def test_a_report_replaces_an_earlier_report_and_nothing_else(results, tmp_path):
    nothing, path = results.select(phase="none"), tmp_path / "page.html"
    assert nothing.report(path) == nothing.report(path)
    path.write_text("<!doctype html>mine")
    with pytest.raises(wb.WorkbenchError, match="is no report"):
        nothing.report(path)
    assert path.read_text() == "<!doctype html>mine"
    assert "mine" not in nothing.report(path, overwrite=True).read_text()


def test_a_caption_follows_the_rows_that_are_drawn(results, tmp_path):
    elsewhere = results.select(placement="cpu", phase="decode", depth=0)
    for table in elsewhere.tables.values():
        table["run_id"] = "other"
    elsewhere.runs[["model", "machine"]] = "theirs", "their PC"
    both = wb.Results.concat([results, wb.Results.load(elsewhere.save(tmp_path))])
    account = both.account()
    lines = wb.plots.account(account).figure.get_suptitle().splitlines()
    assert lines[0].startswith("Measured: random:tiny") and "Recorded: theirs on their PC" in lines
    assert wb.plots.account(account.query("run_id == 'other'")).figure.get_suptitle().startswith("Recorded: theirs on")
    timeline = wb.plots.timeline(both.labelled("Recorded example").select(model="theirs").records)
    assert timeline.figure.get_suptitle().startswith("Recorded example: theirs on their PC\nOne profiled pass")
    assert wb.plots.caption(timeline, "m", "pc").figure.get_suptitle() == "Measured: m on pc"


def test_plans_predictions_and_routing_name_their_model_in_plots():
    pc = wb.Machine.describe(gpu="RTX 3060 12GB", cores=6, memory="DDR4-3200")
    plan = wb.plan(TINY_MOE, context=64, machine=pc)
    with wb.Decoder(TINY_MOE, "cpu", context=8) as decoder, decoder.record_experts() as routing:
        decoder.step(1)
        use = decoder.expert_use()
    predicted = f"Predicted: {decoder.model.name} on {pc.title}"
    for ax, caption in [
        (wb.plots.placement_map(plan.layout), predicted),
        (wb.plots.vram_curve(plan.curve(["2GiB"])), predicted),
        (wb.plots.predictions(wb.predict(TINY_MOE, "gpu", 64, machine=pc)), predicted),
        (wb.plots.expert_use(use), f"Measured: {decoder.model.name}"),
        (wb.plots.hit_rates(routing.hit_rates()), f"Simulated: {decoder.model.name}"),
        (wb.plots.hit_rates(routing.counts().hit_rates()), f"Simulated: {decoder.model.name}"),
    ]:
        assert " ".join(ax.figure.get_suptitle().split()) == caption


def runs_on(machines, placements, **columns):
    rows = pd.MultiIndex.from_product([machines, placements], names=["machine", "placement"]).to_frame(index=False)
    fixed = {"model": "m", "phase": "decode", "status": "ok", "tokens_per_s": 100.0, "noise_pct": 5.0, "depth": 0}
    return wb.Results({"runs": rows.assign(run_id=rows.index.astype(str), **fixed | columns)}).runs


def test_labels_keep_their_placement_beside_long_machine_names():
    machines = [
        f"NVIDIA GeForce RTX {card} + Intel(R) Xeon(R) Gold 6448Y CPU @ 2.10GHz, 16 cores" for card in (3060, 4090)
    ]
    placements = ["cpu", "--cpu-moe --moe-cache-mib 4000", "--cpu-moe --moe-cache-mib 8000"]
    labels = [
        " ".join(text.get_text().split())
        for text in wb.plots.throughput(runs_on(machines, placements)).get_yticklabels()
    ]
    assert labels == [f"RTX {card} + Xeon Gold 6448Y, 16 cores, {name}" for card in (3060, 4090) for name in placements]
    alike = wb.plots.throughput(runs_on(["Intel X", "AMD X"], ["cpu"])).get_yticklabels()
    assert [text.get_text() for text in alike] == ["Intel X, cpu", "AMD X, cpu"]


def test_curves_over_depth_show_their_noise():
    (whisker,) = wb.plots.depth_curves(runs_on(["pc"], ["cpu"])).collections[0].get_segments()
    assert whisker.tolist() == [[0, 95], [0, 105]]


def test_a_timeline_zooms_in_on_blocks(results):
    records = results.select(placement="cpu", phase="decode", depth=0).records
    ax, block = wb.plots.timeline(records, blocks=[1]), records[records["layer"] == 1]
    scale = 1e3 if "ms" in ax.get_xlabel() else 1
    assert np.multiply(ax.get_xlim(), scale) == pytest.approx([block["start_us"].min(), block["end_us"].max()], 0.003)
    with pytest.raises(wb.WorkbenchError, match=r"blocks \[9\]"):
        wb.plots.timeline(records, blocks=[9])


def test_a_cache_is_drawn_as_shares_of_each_blocks_choices():
    table = pd.DataFrame({"layer": [2, 3], "hits": [6, 1], "cpu_misses": [2, 3], "link_misses": [0, 0]})
    assert [bar.get_height() for bar in wb.plots.cache_use(table).patches] == [75, 25, 25, 75]


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_capture_is_drawn_with_its_names(mode):
    trace = wb.Trace.load(ROOT / "data" / "h200" / f"trace-{mode}")
    token = trace.one_token()
    assert token["position"].nunique() == 1 and set(token["phase"]) == {"decode"} and token["start_us"].min() == 0
    ax = wb.plots.ranges(token, blocks=[2])
    assert [label.get_text() for label in ax.get_yticklabels()][-2:] == ["copies", "cuda:0 kernels"]
    assert {"token", "h2d", "attention", "ffn_down"} <= {text.get_text() for text in ax.texts}
    assert ax.figure.get_suptitle().startswith("Recorded: random:tiny:Q4_K_M on NVIDIA H200")
    assert "decode" in {text.get_text() for text in wb.plots.ranges(trace.ranges).texts}
