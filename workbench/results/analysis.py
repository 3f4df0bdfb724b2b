"""Questions asked of the result tables. Each answer has a `case` column that names the run."""

import pandas as pd

from ..common.device_names import CPU, device_kind
from ..common.engines import LLAMA_CPP
from .naming import run_names

ACCOUNT_PARTS = [
    "cpu_compute_us",
    "gpu_compute_us",
    "transfers_us",
    "waiting_us",
    "host_overhead_us",
    "sampling_us",
]
_VRAM_KINDS = ["weight", "kv", "state", "expert cache", "scratch", "runtime"]


def measured(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the runs that succeeded, each with its name as `case`."""
    ok = runs[runs["status"] == "ok"]
    return ok.assign(case=run_names(ok))


def _with_runs(table: pd.DataFrame, runs: pd.DataFrame, *extra: str) -> pd.DataFrame:
    return measured(runs)[["run_id", "case", "phase", "tokens", *extra]].merge(table, on="run_id")


def summary(runs: pd.DataFrame) -> pd.DataFrame:
    """The headline figures, a row per run."""
    table = pd.DataFrame(
        {
            "case": run_names(runs),
            "phase": runs["phase"],
            "tokens_per_s": runs["tokens_per_s"],
            "noise_pct": runs["noise_pct"],
            "copies_per_token": (runs["h2d_count"] + runs["d2h_count"]) / runs["tokens"],
            "copied_kib_per_token": (runs["h2d_bytes"] + runs["d2h_bytes"]) / runs["tokens"] / 1024,
            "vram_mib": runs["vram_peak_bytes"] / 2**20,
            "bottleneck": runs["bottleneck"],
            "status": runs["status"],
        }
    )
    if runs["expert_hit_pct"].notna().any():
        table.insert(table.columns.get_loc("bottleneck"), "expert_hit_pct", runs["expert_hit_pct"])
    return table.astype(dict.fromkeys(table.columns[2:-2], float))


def time_by_op(runs: pd.DataFrame, ops: pd.DataFrame, transfers: pd.DataFrame) -> pd.DataFrame:
    """Exposed time per token of each kind of op, over all layers, with transfers and overheads."""
    is_overhead = ops["role"] == "overhead"
    where = ops["device"].map(device_kind).where(~is_overhead, "overhead")
    work = ops.assign(where=where, role=ops["role"].where(~is_overhead, ops["op"]))
    copies = transfers.assign(where="transfer", op="Transfer", calls=transfers["count"])
    copies["role"] = copies["kind"] + " " + copies["direction"]
    is_between_gpus = copies["source"].str.startswith("cuda") & copies["target"].str.startswith("cuda")
    copies["role"] = copies["role"].mask(is_between_gpus, copies["role"] + " between GPUs")
    rows = _with_runs(pd.concat([part for part in (work, copies) if len(part)] or [work]), runs)
    keys = ["run_id", "case", "phase", "tokens", "where", "role", "op"]
    table = rows.groupby(keys, sort=False)[["calls", "total_us", "exposed_us", "bytes"]].sum().reset_index()
    table["us_per_token"] = table["exposed_us"] / table["tokens"]
    table["share_pct"] = 100 * table["exposed_us"] / table.groupby("run_id")["exposed_us"].transform("sum")
    table["gb_per_s"] = (table["bytes"] / table["total_us"] / 1e3).where(table["bytes"] > 0)
    return table.drop(columns="tokens")


def time_by_layer(runs: pd.DataFrame, ops: pd.DataFrame) -> pd.DataFrame:
    """Exposed time per token of each op in each block."""
    rows = _with_runs(ops[ops["layer"].notna()], runs)
    rows["us_per_token"] = rows["exposed_us"] / rows["tokens"]
    keys = ["run_id", "case", "phase", "layer", "role"]
    return rows.groupby(keys, sort=False).agg({"device": "first", "us_per_token": "sum"}).reset_index()


def account(runs: pd.DataFrame, ops: pd.DataFrame, transfers: pd.DataFrame) -> pd.DataFrame:
    """Where a token's time goes. All parts but sampling, which is timed apart, add up to `wall_us`."""
    rows = time_by_op(runs, ops, transfers)
    parts = {"CPU": "cpu_compute_us", "GPU": "gpu_compute_us", "transfer": "transfers_us"}
    overheads = rows["role"].map({"Gap": "waiting_us", "Wait": "waiting_us", "Host": "host_overhead_us"})
    rows["part"] = rows["where"].map(parts).astype(object).where(rows["where"] != "overhead", overheads)
    wide = rows.pivot_table("us_per_token", "run_id", "part", "sum").reindex(columns=ACCOUNT_PARTS[:-1]).fillna(0.0)
    table = _with_runs(wide.reset_index(), runs, "sampling_us", "profiled_us")
    table["wall_us"] = table["profiled_us"] / table["tokens"]
    table["accounted_pct"] = 100 * table[ACCOUNT_PARTS[:-1]].sum(axis=1) / table["wall_us"]
    return table[["run_id", "case", "phase", *ACCOUNT_PARTS, "wall_us", "accounted_pct"]]


def roofline(runs: pd.DataFrame, ops: pd.DataFrame, gpus: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each kind of op's GB/s against the bandwidth that its device reached on a plain read."""
    keys = ["run_id", "device", "role", "op", "dtype"]
    totals = ops[ops["bytes"] > 0].groupby(keys, sort=False)[["calls", "total_us", "bytes", "flops"]].sum()
    table = _with_runs(totals.reset_index(), runs, "cpu_bandwidth_gb_per_s", "gpu_bandwidth_gb_per_s")
    on_cpu, on_gpu = table.pop("cpu_bandwidth_gb_per_s"), table.pop("gpu_bandwidth_gb_per_s")
    if gpus is not None:  # a run on several GPUs has a bandwidth for each
        on_gpu = on_gpu.fillna(_beside_gpus(table, gpus, "bandwidth_gb_per_s")["bandwidth_gb_per_s"])
    table["gb_per_s"] = table["bytes"] / table["total_us"] / 1e3
    table["gflop_per_s"] = table["flops"] / table["total_us"] / 1e3
    table["bandwidth_gb_per_s"] = on_cpu.where(table["device"] == CPU, on_gpu)
    table["bandwidth_pct"] = 100 * table["gb_per_s"] / table["bandwidth_gb_per_s"]
    return table.drop(columns="tokens")


def vram(runs: pd.DataFrame, memory: pd.DataFrame) -> pd.DataFrame:
    """GPU memory by kind, beside what NVML saw."""
    wide = memory[memory["device"] != CPU].pivot_table("bytes", "run_id", "kind", "sum")
    wide = _bytes_by_kind(wide.reindex(memory["run_id"].unique()))
    table = _with_runs(wide.rename_axis("run_id").reset_index(), runs, "vram_peak_bytes", "vram_nvml_bytes")
    return table[["run_id", "case", "phase", *wide.columns, "vram_peak_bytes", "vram_nvml_bytes"]]


def vram_by_gpu(runs: pd.DataFrame, memory: pd.DataFrame, gpus: pd.DataFrame) -> pd.DataFrame:
    """Each card's memory by kind, beside what NVML saw on it and its budget."""
    sums = memory[memory["device"] != CPU].groupby(["run_id", "device", "kind"])["bytes"].sum()
    wide = _bytes_by_kind(sums.unstack("kind"))
    table = _with_runs(wide.assign(vram_peak_bytes=wide.sum(axis=1)).reset_index(), runs)
    return _beside_gpus(table.drop(columns="tokens"), gpus, "vram_nvml_bytes", "vram_budget_bytes")


def _bytes_by_kind(wide: pd.DataFrame) -> pd.DataFrame:
    return (
        wide.reindex(columns=_VRAM_KINDS)
        .fillna(0)
        .astype("int64")
        .rename(columns=lambda kind: f"{kind.replace(' ', '_')}_bytes")
    )


def _beside_gpus(table: pd.DataFrame, gpus: pd.DataFrame, *columns: str) -> pd.DataFrame:
    keys = ["run_id", "device"]
    return table.merge(gpus[[*keys, *columns]].drop_duplicates(keys), on=keys, how="left")


def expert_use(runs: pd.DataFrame, experts: pd.DataFrame) -> pd.DataFrame:
    """How often each expert was chosen; `load` is 1 for an expert with an even share of its layer."""
    table = measured(runs)[["run_id", "case", "phase"]].merge(experts, on="run_id")
    return table.assign(load=table["tokens"] / table.groupby(["run_id", "layer"])["tokens"].transform("mean"))


def fallbacks(runs: pd.DataFrame, ops: pd.DataFrame) -> pd.DataFrame:
    """Calls of each kind of op that ran on the GPU, by residency, and on the CPU beside it, by reason."""
    rows = _with_runs(ops[ops["gpu_hits"] + ops["cpu_fallbacks"] > 0], runs)
    keys = ["run_id", "case", "phase", "role", "residency", "reason"]
    return rows.groupby(keys, sort=False)[["gpu_hits", "cpu_fallbacks"]].sum().reset_index()


def _beside_llama_cpp(own: pd.DataFrame, theirs: pd.DataFrame, figures: list[str]) -> pd.DataFrame:
    """Return each of our runs with the `figures` of llama.cpp's run of the same case and file."""
    keys = ["machine", "model", "placement", "phase", "depth", "tokens", "threads", "batch", "kv_type"]
    limits = ["context", "vram_budget_bytes"]
    table = own.merge(theirs[[*keys, *limits, "fingerprint", *figures]], on=keys, suffixes=("", "_theirs"))
    table = table[(table["fingerprint"] == table["fingerprint_theirs"]) | (table["fingerprint_theirs"] == "")]
    # llama-bench is given no context or budget, but its run that shares ours was measured in the same rounds.
    shared = sum((table[name].fillna(-1) == table[f"{name}_theirs"].fillna(-1)).astype(int) for name in limits)
    table = table.assign(shared=shared)
    return table[table["shared"] == table.groupby("run_id")["shared"].transform("max")].reset_index(drop=True)


def against_peer(runs: pd.DataFrame, ops: pd.DataFrame, gpus: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each run beside llama.cpp's of the same case and machine.

    A decode's `bandwidth_pct` is the time its bytes would take at the measured bandwidths, over its time.
    """
    ok = runs[runs["status"] == "ok"]
    own, theirs = ok[ok["engine"] != LLAMA_CPP], ok[ok["engine"] == LLAMA_CPP]
    figures = {"tokens_per_s": "peer_tokens_per_s", "noise_pct": "peer_noise_pct"}
    table = _beside_llama_cpp(own.assign(case=run_names(own)), theirs.rename(columns=figures), list(figures.values()))
    table["ratio"] = table["tokens_per_s"] / table["peer_tokens_per_s"]
    limits = roofline(own, ops, gpus)
    least_seconds = (limits["bytes"] / limits["bandwidth_gb_per_s"] / 1e9).groupby(limits["run_id"]).sum()
    share = (100 * table["run_id"].map(least_seconds) / table["tokens"]).where(table["phase"] == "decode")
    table["bandwidth_pct"], table["peer_bandwidth_pct"] = (
        share * table["tokens_per_s"],
        share * table["peer_tokens_per_s"],
    )
    return table[["case", "phase", *figures, *figures.values(), "ratio", "bandwidth_pct", "peer_bandwidth_pct"]]
