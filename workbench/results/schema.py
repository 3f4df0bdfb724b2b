"""The columns of the result tables. docs/results.md says what each means."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from ..profile.expert_cache import EXPERT_CACHE_COLUMNS
from ..profile.tables import RECORD_COLUMNS

FORMAT_VERSION = 1
STATUSES = ("ok", "skipped", "out_of_memory", "failed")

# What a run was asked to do. Two runs that agree in these measure the same thing.
CASE = [
    "engine", "model", "fingerprint", "machine", "placement", "phase", "depth", "depth_fill", "context", "batch",
    "kv_type", "tokens", "threads", "mode", "vram_budget_bytes", "cold",
]  # fmt: skip

COLUMNS = {
    "runs": [
        "run_id", "model", "placement", "phase", "depth", "context", "batch", "kv_type", "tokens", "threads",
        "mode", "tokens_per_s", "noise_pct", "profiled_us", "h2d_count", "d2h_count", "h2d_bytes", "d2h_bytes",
        "vram_peak_bytes", "status", "reason",
        "engine", "machine", "fingerprint", "random_weights", "depth_fill", "repeats", "vram_nvml_bytes",
        "vram_budget_bytes", "latency_p50_us", "latency_p95_us", "latency_p99_us", "first_token_us",
        "sampled_tokens_per_s", "sampling_us", "load_s", "compile_s", "upload_s", "upload_bytes", "warmup_s",
        "weight_cache_hits", "weight_cache_misses", "logits_nmse", "logits_kl", "cpu_bandwidth_gb_per_s",
        "gpu_bandwidth_gb_per_s", "gpu_clock_mhz", "gpu_memory_clock_mhz", "gpu_temperature_c", "gpu_throttle",
        "other_gpu_processes", "other_cpu_load_cores", "warnings", "text",
        "flags", "cold", "disk_bytes_per_token", "major_faults_per_token", "host_working_set_bytes", "bottleneck",
        "settings", "build", "model_file", "model_bytes", "expert_hit_pct",
    ],
    "ops": [
        "run_id", "op", "device", "layer", "tensor", "dtype", "calls", "total_us", "exposed_us", "bytes",
        "gb_per_s", "role", "flops", "below_resolution", "residency", "gpu_hits", "cpu_fallbacks", "reason", "impl",
    ],
    "transfers": [
        "run_id", "direction", "kind", "layer", "count", "bytes", "total_us", "exposed_us", "gb_per_s", "device",
        "source", "target", "impl",
    ],
    "memory": ["run_id", "device", "kind", "layer", "name", "bytes", "pinned"],
    "experts": ["run_id", "layer", "expert", "tokens"],
    "samples": ["run_id", "round", "repeat", "step", "tokens", "wall_us"],
    "records": ["run_id", *RECORD_COLUMNS],
    "gpus": [
        "run_id", "device", "name", "vram_peak_bytes", "vram_nvml_bytes", "vram_budget_bytes", "bandwidth_gb_per_s",
    ],
    "expert_cache": ["run_id", *EXPERT_CACHE_COLUMNS],
}  # fmt: skip

_TEXT = {
    "run_id", "model", "placement", "phase", "kv_type", "mode", "status", "reason", "engine", "machine",
    "fingerprint", "depth_fill", "gpu_throttle", "warnings", "text", "op", "device", "tensor", "dtype", "role",
    "direction", "kind", "name", "category", "track", "flags", "bottleneck", "residency", "impl",
    "settings", "build", "model_file", "source", "target",
}  # fmt: skip
_BOOLEAN = {"random_weights", "cold", "below_resolution", "pinned"}
_INTEGER = {
    "depth", "context", "batch", "tokens", "threads", "repeats", "layer", "calls", "count", "bytes", "flops",
    "round", "repeat", "step", "copies", "other_gpu_processes", "expert", "cpu_fallbacks", "experts", "hits",
    "admissions",
}  # fmt: skip


def column_type(name: str) -> type:
    if name in _TEXT:
        return str
    if name in _BOOLEAN:
        return bool
    return int if name in _INTEGER or name.endswith(("_bytes", "_count", "_hits", "_misses")) else float


def conform(table: str, frame: pd.DataFrame | None = None) -> pd.DataFrame:
    """`frame` with the table's columns first, in their types. Missing text is "", a missing number NA."""
    if frame is None or (not len(frame) and frame.columns.tolist() == COLUMNS[table]):
        return _empty(table).copy()
    return _conformed(table, frame)


@cache
def _empty(table: str) -> pd.DataFrame:
    return _conformed(table, pd.DataFrame())


def _conformed(table: str, frame: pd.DataFrame) -> pd.DataFrame:
    given = {name: column.array for name, column in frame.items()}
    absent = pd.array(np.full(len(frame), np.nan), object)
    return pd.DataFrame({name: _typed(name, given.pop(name, absent)) for name in COLUMNS[table]} | given)


def _typed(name: str, values: Any) -> Any:
    """Return a column's array in its type. Working on a Series would take ten times as long for a small table."""
    kind, is_missing = column_type(name), values.isna()
    if kind is int:
        if name == "layer" or is_missing.any():
            return values if values.dtype == "Int64" else pd.Series(values).astype("Int64").array
        return values if values.dtype.name == "int64" else pd.Series(values).astype("int64").array
    if kind is str and values.dtype == "str" and not is_missing.any():
        return values
    filled = np.array(values, object)
    filled[is_missing] = "" if kind is str else False if kind is bool else np.nan
    if kind is str:
        return pd.Series(list(map(str, filled)), dtype=str).array
    if kind is bool:
        return filled.astype(bool)
    numbers = filled.astype(float)
    return numbers.round(3) if name.endswith("_us") else np.array([float(f"{x:.7g}") for x in numbers.tolist()])
