"""What `workbench bench` prints."""

from collections.abc import Iterator

import pandas as pd

from ..benchmark.decoder_trial import SAMPLE_PROMPT
from ..common.display import printable
from ..common.formatting import table_text
from ..results import Results
from ..results.analysis import measured

_STARTUP = ["load_s", "compile_s", "upload_s", "warmup_s"]
_DISK = ["disk_bytes_per_token", "major_faults_per_token", "host_working_set_bytes"]
_LATENCY = ["first_token_us", "latency_p50_us", "latency_p95_us", "latency_p99_us", "sampled_tokens_per_s"]


def sections(results: Results) -> Iterator[str]:
    """Details first: the summary is what should still be on the screen."""
    runs = measured(results.runs)
    profiled = runs[runs["profiled_us"].notna()]
    if texts := [f"  {run.case}: {run.text!r}" for run in runs.itertuples() if run.text]:
        kind = "Meaningless text from random weights" if runs["random_weights"].all() else "Greedy text"
        yield "\n".join([f"{kind} after {SAMPLE_PROMPT!r}", *map(printable, texts)])
    for phase, ops in results.time_by_op().groupby("phase", sort=False):
        wide = ops.pivot_table("us_per_token", ["role", "op"], "case", "sum", sort=False)
        wide = wide.loc[wide.sum(axis=1).sort_values(ascending=False).index]
        yield _titled(f"Time by op in {phase}, µs per token over all layers", wide.reset_index())
    if len(results.transfers):
        moved = profiled[profiled["h2d_count"] > 0]
        yield _titled(
            "Transfers",
            moved[["case", "phase", "tokens", "h2d_count", "h2d_bytes", "d2h_count", "d2h_bytes"]],
        )
        by_gpu = results.vram_by_gpu()
        if by_gpu["run_id"].duplicated().any():
            vram = by_gpu.set_index(["case", "phase", "device"])
        else:
            vram = results.vram().query("vram_peak_bytes > 0").set_index(["case", "phase"])
        vram = vram.drop(columns=["run_id", "state_bytes"])
        if not vram["expert_cache_bytes"].any():
            vram = vram.drop(columns="expert_cache_bytes")
        vram = vram.astype(float).div(2**20).rename(columns=lambda name: name.removesuffix("_bytes"))
        yield _titled("VRAM, MiB", vram.reset_index())
    if len(on_cpu := results.fallbacks().query("cpu_fallbacks > 0 and role != 'embedding'")):
        reasons = on_cpu.groupby(["case", "phase", "reason"], sort=False)["cpu_fallbacks"].sum().reset_index()
        yield _titled("Calls that ran on the CPU beside a GPU", reasons)
    if len(profiled):
        yield _titled(
            "Start-up and latency",
            profiled[["case", "phase", *_STARTUP, *_LATENCY]].dropna(axis=1, how="all"),
        )
    if (profiled["disk_bytes_per_token"] > 0).any():
        yield _titled("Disk", profiled[["case", "phase", *_DISK]])
    yield _titled(results.title, results.summary())
    if len(ratios := results.against_peer()):
        yield _titled("Against llama.cpp", ratios)


def _titled(title: str, table: pd.DataFrame) -> str:
    return f"{printable(title)}\n{table_text(table)}"
