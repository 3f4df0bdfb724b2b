"""Says which run, token, layer and op each range, kernel and copy of an export belongs to."""

import json
import re
from contextlib import suppress

import numpy as np
import pandas as pd

from ..runtime.routine import LEGEND
from .export import Export
from .subject import RUN_PREFIX

CONTEXT = ["run_id", "phase", "position", "layer", "op", "role"]
_OP = re.compile(r"Hybrid(.+)/[CG]PU(?: cuda:\d+)?")
INSTRUMENTS = ("wb_begin_run", "wb_stamp", "wb_export_")
# Each of these prepares the kernel after it.
_FIRST_HALVES = (
    "wb_group_slots",
    "wb_to_halves",
    "wb_attention_prepare",
    "wb_indexer_store",
    "wb_indexer_score",
    "wb_ngrams",
)

Legend = dict[int, tuple[str, int | None, str]]  # op, layer and role by payload


def attribute(export: Export) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The ranges, kernels and copies tables."""
    legend: Legend = {}
    for name in export.events["name"][export.events["end"].isna()]:
        if name.startswith(LEGEND):
            with suppress(ValueError):
                legend |= {row[0]: tuple(row[1:]) for row in json.loads(name.removeprefix(LEGEND))}
    ranges = _nest(export.events.dropna(subset="end"), legend)
    kernels, copies = _launched_from(export.kernels, ranges), _launched_from(export.copies, ranges)
    _name_graph_nodes(kernels, legend)
    # A dependent launch starts early and waits, so its own time begins when the kernel before it ends.
    previous_end = kernels.groupby(["globalPid", "device", "stream"])["end"].transform(lambda end: end.cummax().shift())
    kernels["exposed_us"] = (kernels["end"] - np.fmax(kernels["start"], previous_end)).clip(lower=0) / 1e3
    return (
        _finish(ranges, ["name", "depth", "thread"]),
        _finish(kernels, ["name", "device", "stream", "range", "call", "exposed_us"]),
        _finish(copies, ["direction", "bytes", "device", "stream", "range"]),
    )


def _nest(events: pd.DataFrame, legend: Legend) -> pd.DataFrame:
    """Each range inherits the context of the one around it, and adds what its own name says."""
    rows: list[dict] = []
    stack: list[int] = []
    for event in events.sort_values(["thread", "start", "end"], ascending=[True, True, False]).to_dict("records"):
        while stack and (rows[stack[-1]]["thread"] != event["thread"] or rows[stack[-1]]["end"] < event["end"]):
            stack.pop()
        row = {key: rows[stack[-1]][key] if stack else None for key in CONTEXT}
        name, payload = event["name"], event["payload"]
        if name.startswith(RUN_PREFIX):
            row["run_id"] = name.removeprefix(RUN_PREFIX)
        elif name in ("prefill", "decode"):
            row["phase"] = name
        elif name in ("token", "chunk"):
            row["position"] = payload
        elif layer := re.fullmatch(r"layer (\d+)", name):
            row["layer"] = int(layer[1])
        elif op := _OP.fullmatch(name):
            row["op"], row["layer"], row["role"] = legend.get(payload, (op[1], row["layer"], None))
        elif name.startswith("Transfer/") and payload in legend:
            row["layer"] = legend[payload][1]
        rows.append({**event, **row, "depth": len(stack), "parent": stack[-1] if stack else -1})
        stack.append(len(rows) - 1)
    return pd.DataFrame(rows, columns=[*events.columns, *CONTEXT, "depth", "parent"])


def _launched_from(work: pd.DataFrame, ranges: pd.DataFrame) -> pd.DataFrame:
    """Adds the innermost range that was open on the launching thread, and that range's context."""
    inner = np.full(len(work), -1)
    end, parent = ranges["end"].to_numpy(float), ranges["parent"].to_numpy(int)
    for thread, own in ranges.groupby("thread"):
        mine = np.flatnonzero((work["thread"] == thread).fillna(False))
        at = work["launched"].to_numpy(float)[mine]
        found = np.append(own.index, -1)[np.searchsorted(own["start"], at, side="right") - 1]
        while (closed := (found >= 0) & (end[found] < at)).any():
            found[closed] = parent[found[closed]]
        inner[mine] = found
    around = ranges[["name", "payload", *CONTEXT]].reindex(inner).rename(columns={"name": "range"})
    return pd.concat([work, around.reset_index(drop=True)], axis=1).assign(inner=inner)


def _name_graph_nodes(kernels: pd.DataFrame, legend: Legend) -> None:
    """A graph's kernels run in the order of its ops, whose payloads count up from its range's.

    `call` numbers the calls of ops: the kernels of one call share it.
    """
    names = kernels["name"].astype(str)
    is_work = ~names.str.startswith(INSTRUMENTS)
    in_graph = is_work & kernels["range"].astype(str).str.startswith("Segment/GPU", na=False)
    ends_op = (in_graph & ~names.str.startswith(_FIRST_HALVES)).astype(int)
    place = (ends_op.groupby(kernels["inner"]).cumsum() - ends_op).where(in_graph, 0)
    for index, column in enumerate(("op", "layer", "role")):
        known = (kernels["payload"] + place).map({payload: entry[index] for payload, entry in legend.items()})
        kernels[column] = kernels[column].astype(object).mask(in_graph, known).where(is_work)
    calls = place.groupby([kernels["inner"], place], sort=False).ngroup()
    kernels["call"] = calls.where(kernels["op"].notna() & (kernels["op"] != "")).astype("Int64")


def _finish(table: pd.DataFrame, own: list[str]) -> pd.DataFrame:
    start, end = table["start"].astype(float) / 1e3, table["end"].astype(float) / 1e3
    table = table.assign(start_us=start, end_us=end, duration_us=end - start).sort_values("start_us", kind="stable")
    table = table[[*own, "start_us", "end_us", "duration_us", *CONTEXT]].reset_index(drop=True)
    texts = [name for name in ("run_id", "phase", "op", "role", "range") if name in table]
    table[texts] = table[texts].astype(object).where(table[texts].notna(), "").astype(str)
    return table.astype({"position": float, "layer": float}).astype({"position": "Int64", "layer": "Int64"})
