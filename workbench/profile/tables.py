"""A Profile's raw entries as tidy tables."""

from __future__ import annotations

from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from ..common.device_names import CPU
from ..errors import WorkbenchError
from .labels import ADMITTED_EXPERT, WAIT_FOR_CPU, Label
from .profile import Profile, Run

# Who is charged for a moment that several records cover. Other categories only enclose.
_RANKS = {"op": 0, "transfer": 1, "gap": 2, "wait": 3, "sample": 4, "token": 5}
_GPU_YIELDS = 0.5  # where both devices compute, the CPU is usually the one that is waited for
_OVERHEAD_OPS = {"gap": "Gap", "wait": "Wait", "sample": "Sample", "token": "Host"}
_RESOLVED_TICKS = 4

_TEXTS = ["op", "role", "tensor", "dtype", "impl", "residency", "reason", "direction", "kind"]
ENDS = ["source", "target"]
_COUNTS = ["copies", "bytes", "flops", "vram_bytes"]
RECORD_COLUMNS = [
    "step", "name", "category", "track", "device", "layer", *_TEXTS, "start_us", "end_us", "exposed_us", *_COUNTS,
    *ENDS, "experts",
]  # fmt: skip


def build_records(profile: Profile) -> pd.DataFrame:
    chained = [
        (*span, *times)
        for spans, all_times in profile.chains
        for span, times in zip(spans, all_times.tolist(), strict=True)
    ]
    spans = pd.DataFrame([*profile.spans, *chained], columns=["name", "category", "start", "end"])
    vram = pd.DataFrame(list(profile.vram), columns=["start", "device", "vram_bytes"])
    frames = [
        _device_records(profile),
        spans.assign(track="host", device=CPU),
        vram.assign(name="VRAM", category="memory", track="vram", end=vram["start"]),
    ]
    if not (frames := [frame for frame in frames if len(frame)]):
        return pd.DataFrame(columns=RECORD_COLUMNS)
    records = pd.concat(frames).sort_values(["start", "end"], ascending=[True, False], ignore_index=True)
    origin = records["start"].min()
    start, end = ((records[edge] - origin).to_numpy(float) / 1e3 for edge in ("start", "end"))
    records = records.assign(start_us=start, end_us=end).reindex(columns=RECORD_COLUMNS)

    rank = records["category"].map(_RANKS).to_numpy(float)
    rank = rank + _GPU_YIELDS * ((rank == 0) & (records["device"] != CPU).to_numpy())
    ranked = ~np.isnan(rank)
    records.loc[ranked, "exposed_us"] = exposed(start[ranked], end[ranked], rank[ranked])
    # By the middle of a record, which an error in aligning two clocks cannot move to another token.
    is_token, middle = (records["category"] == "token").to_numpy(), (start + end) / 2
    step = np.searchsorted(start[is_token], middle, side="right") - 1
    inside = (middle <= np.append(end[is_token], -1)[step]) & (records["category"] != "phase")
    records["step"] = pd.Series(step, dtype="Int64").where(inside)
    records["layer"] = records["layer"].astype("Int64")
    records[_TEXTS + ENDS] = records[_TEXTS + ENDS].astype(object).fillna("").astype(str)
    records[[*_COUNTS, "experts"]] = records[[*_COUNTS, "experts"]].fillna(0).astype("int64")
    return records


def _device_records(profile: Profile) -> pd.DataFrame:
    runs = [Run(*run) for run in profile.runs]
    if not runs:
        return pd.DataFrame()
    first_row: dict[int, int] = {}  # of each distinct tuple of labels, which many runs share
    table: list[dict[str, object]] = []
    for labels, *_ in runs:
        if first_row.setdefault(id(labels), len(table)) == len(table):
            table += map(asdict, labels)
    rows = np.concatenate([first_row[id(labels)] + np.arange(len(labels)) for labels, *_ in runs])
    frame = pd.DataFrame(table, columns=[field.name for field in fields(Label)]).iloc[rows]
    position = np.repeat([run.position for run in runs], [len(run.labels) for run in runs])
    position = np.minimum(position, frame["last_position"].to_numpy())
    stamps = np.concatenate([run.stamps for run in runs])
    frame = frame.assign(
        start=stamps[0::2],
        end=stamps[1::2],
        layer=frame["layer"].astype(float),
        track=frame["device"]
        .where(frame["category"] == "op", "copy")
        .mask(frame["kind"] == ADMITTED_EXPERT, "admission"),
        bytes=frame["bytes"] + position * frame["bytes_per_position"],
        flops=frame["flops"] + position * frame["flops_per_position"],
    )
    frame = _with_counts(frame, runs)
    # What a run's ops and copies leave uncovered between its first stamp and its last is a gap.
    gaps = pd.DataFrame(
        [(run.labels[0].device, run.stamps.min(), run.stamps.max()) for run in runs if len(run.labels) > 1],
        columns=["device", "start", "end"],
    )
    gaps = gaps.assign(name="Gap", category="gap", track=gaps["device"])
    waits = frame[["device", "layer"]].assign(start=frame["end"].shift(), end=frame["start"])[frame["awaited"]]
    waits = waits.assign(name=WAIT_FOR_CPU, category="wait", track=waits["device"])
    is_empty = (frame["category"] == "transfer") & (frame["counter"] >= 0) & (frame["copies"] == 0)
    return pd.concat([part for part in (frame[~is_empty], gaps, waits) if len(part)] or [frame[:0]])


def _with_counts(frame: pd.DataFrame, runs: list[Run]) -> pd.DataFrame:
    """Return the records with the figures of those that have a counter scaled to the work that was really done."""
    counts = np.concatenate([[0], *(run.counts for run in runs if run.counts is not None)]).astype(np.int64)
    sizes = np.array([0 if run.counts is None else len(run.counts) for run in runs])
    first = np.repeat(1 + np.cumsum(sizes) - sizes, [len(run.labels) for run in runs])
    counter, byte_counter = frame["counter"].to_numpy(), frame["byte_counter"].to_numpy()
    units = np.where(counter >= 0, counts[first + counter], frame["counted_of"])
    scaled = {name: frame[name].to_numpy() * units // frame["counted_of"].to_numpy() for name in _COUNTS[:3]}
    scaled["bytes"] = np.where(byte_counter >= 0, counts[first + byte_counter], scaled["bytes"])
    return frame.assign(**scaled, experts=np.where(counter >= 0, units, 0))


def _timed(records: pd.DataFrame) -> pd.DataFrame:
    """Adds `total_us`. A gap, and the host's time in a token, are only what others leave of their span."""
    total = (records["end_us"] - records["start_us"]).astype(float)
    return records.assign(total_us=total.mask(records["category"].isin(["gap", "token"]), records["exposed_us"]))


def _add_up(rows: pd.DataFrame, keys: list[str], sums: list[str]) -> pd.DataFrame:
    groups = rows.groupby(keys, dropna=False, sort=False)
    table = groups[sums].sum()
    table.insert(0, "calls", groups.size())
    table["gb_per_s"] = (table["bytes"] / table["total_us"].where(table["total_us"] > 0) / 1e3).where(
        table["bytes"] > 0
    )
    return table.reset_index()


def op_table(records: pd.DataFrame, tick_ns: dict[str, int]) -> pd.DataFrame:
    timed = _timed(records)
    overheads = timed[timed["category"].isin(list(_OVERHEAD_OPS))]
    overheads = overheads.assign(op=overheads["category"].map(_OVERHEAD_OPS), role="overhead")
    rows = pd.concat([timed[timed["category"] == "op"], overheads])
    keys = ["op", "device", "layer", "role", "tensor", "dtype", "impl", "residency", "reason"]
    table = _add_up(rows, keys, ["total_us", "exposed_us", "bytes", "flops"])
    ticks = table["total_us"] / table["calls"] * 1e3 / table["device"].map(tick_ns).astype(float)
    is_work = table["role"] != "overhead"
    return table.assign(
        below_resolution=(ticks < _RESOLVED_TICKS) & is_work,
        gpu_hits=table["calls"] * (is_work & (table["device"] != CPU)),
        cpu_fallbacks=table["calls"] * (table["reason"] != ""),
    )


def transfer_table(records: pd.DataFrame) -> pd.DataFrame:
    rows = _timed(records[records["category"] == "transfer"])
    keys, sums, where = (
        ["direction", "kind", "layer"],
        ["copies", "bytes", "total_us", "exposed_us"],
        ["device", *ENDS, "impl"],
    )
    table = _add_up(rows, keys + where, sums)
    return table[[*keys, *sums, "gb_per_s", *where]].rename(columns={"copies": "count"})


def summary_table(records: pd.DataFrame) -> pd.DataFrame:
    rows = records[records["category"].isin(["op", "transfer", "span", "phase", "token", "sample"])]
    rows = rows.assign(total_us=(rows["end_us"] - rows["start_us"]).astype(float))
    table = _add_up(rows, ["name", "track"], ["total_us", "bytes"])
    table.insert(4, "mean_us", table["total_us"] / table["calls"])
    return table.sort_values("total_us", ascending=False, ignore_index=True)


def one_step(records: pd.DataFrame, step: int | None = None) -> pd.DataFrame:
    """The records of one token or prefill chunk, with time starting at 0. Without any, all records."""
    tokens = records[records["category"] == "token"]
    if step is None and len(tokens):
        by_length = (tokens["end_us"] - tokens["start_us"]).sort_values()
        step = tokens.loc[by_length.index[len(tokens) // 2], "step"]
    chosen = records if step is None else records[(records["step"] == step).fillna(False)]
    if chosen.empty:
        raise WorkbenchError("nothing was recorded" if step is None else f"no step {step} among {len(tokens)}")
    origin = chosen["start_us"].min()
    return chosen.assign(start_us=chosen["start_us"] - origin, end_us=chosen["end_us"] - origin)


def exposed(start: np.ndarray, end: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """Divide wall time among overlapping intervals. A lower rank wins a moment; within a rank, the earlier start."""
    lengths = np.zeros(len(start))
    for level in np.unique(rank):
        members = np.flatnonzero(rank == level)
        members, left, right = _disjoint(members, start, end)
        lengths[members] = right - left
        if (stronger := np.flatnonzero(rank < level)).size:
            _, taken_from, taken_to = _disjoint(stronger, start, end)
            edges = np.column_stack([taken_from, taken_to]).ravel()
            totals = np.cumsum(taken_to - taken_from)
            taken_so_far = np.column_stack([totals - (taken_to - taken_from), totals]).ravel()
            lengths[members] -= np.interp(right, edges, taken_so_far) - np.interp(left, edges, taken_so_far)
    return np.maximum(lengths, 0)


def _disjoint(members: np.ndarray, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, ...]:
    """`members` by start, each cut down to the part that lies after all earlier ones."""
    members = members[np.argsort(start[members], kind="stable")]
    right = np.maximum.accumulate(np.maximum(end[members], start[members]))
    left = np.maximum(start[members], np.concatenate([[-np.inf], right[:-1]]))
    return members, left, right
