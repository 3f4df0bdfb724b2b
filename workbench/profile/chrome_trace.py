"""Writes records in the Trace Event format of Chrome and Perfetto."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ..common.storage import replacing

_DETAILS = ("step", "layer", "role", "tensor", "dtype", "kind", "bytes", "source", "target")


def track_title(track: str) -> str:
    return {"host": "Host", "cpu": "CPU", "copy": "Copies", "admission": "Admissions"}.get(track, f"GPU ({track})")


def write_chrome_trace(records: pd.DataFrame, path: Path) -> Path:
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "workbench"}}]
    tracks: dict[str, int] = {}
    for row in records[records["category"] != "gap"].to_dict("records"):
        event = {"pid": 1, "name": row["name"], "ts": round(row["start_us"], 3)}
        if row["category"] == "memory":
            events.append(event | {"ph": "C", "args": {f"{row['device']} bytes": row["vram_bytes"]}})
            continue
        details = {key: row[key] for key in _DETAILS if not pd.isna(row.get(key)) and row[key] != ""}
        track = tracks.setdefault(row["track"], len(tracks) + 1)
        duration = round(row["end_us"] - row["start_us"], 3)
        events.append(event | {"ph": "X", "tid": track, "cat": row["category"], "dur": duration, "args": details})
    for name, track in tracks.items():
        events.append({"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": track_title(name)}})
    path = path.expanduser()
    with replacing(path) as partial:
        partial.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    return path
