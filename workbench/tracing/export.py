"""Reads the SQLite export of an nsys report into raw DataFrames. Any of its tables may be absent."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..errors import WorkbenchError

_DIRECTIONS = {1: "h2d", 2: "d2h", 8: "d2d", 9: "h2h", 10: "peer"}
_PAYLOADS = ["uint64Value", "int64Value", "uint32Value", "int32Value"]
_THREAD_BITS = 24  # a global thread id is its process's id with the thread in these low bits


@dataclass(frozen=True)
class Export:
    """Times are nanoseconds. Kernels and copies carry the `thread` and the time `launched` of their API call."""

    events: pd.DataFrame  # NVTX ranges, and marks, which have no end
    kernels: pd.DataFrame
    copies: pd.DataFrame


def read_export(path: Path) -> Export:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            return _read(database, path)
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise WorkbenchError(f"{path} is not an SQLite export of nsys: {error}") from error


def _read(database: sqlite3.Connection, path: Path) -> Export:
    def table(name: str, *wanted: str) -> pd.DataFrame:
        present = {row[1] for row in database.execute(f"PRAGMA table_info({name})")}
        columns = ", ".join(f'"{column}"' for column in wanted if column in present)
        frame = pd.read_sql_query(f"SELECT {columns} FROM {name}", database) if columns else pd.DataFrame()
        return frame.reindex(columns=list(wanted))

    strings = table("StringIds", "id", "value").set_index("id")["value"]
    if strings.empty:
        raise WorkbenchError(f"{path} is not an SQLite export of nsys: it has no StringIds")
    events = table("NVTX_EVENTS", "start", "end", "globalTid", "text", "textId", *_PAYLOADS)
    events = pd.DataFrame(
        {
            "name": events["text"].astype(object).where(events["text"].notna(), events["textId"].map(strings)),
            "start": events["start"].astype(float),
            "end": events["end"].astype(float),
            "thread": events["globalTid"],
            "payload": events[_PAYLOADS].astype(float).max(axis=1),
        }
    ).dropna(subset=["name", "start", "thread"])
    calls = table("CUPTI_ACTIVITY_KIND_RUNTIME", "start", "globalTid", "correlationId").dropna().astype("int64")
    calls = calls.rename(columns={"start": "launched", "globalTid": "thread"})
    calls["globalPid"] = calls["thread"] // 2**_THREAD_BITS * 2**_THREAD_BITS
    calls = calls.drop_duplicates(["globalPid", "correlationId"]).astype({"thread": "Int64"})

    def activity(name: str, *extra: str) -> pd.DataFrame:
        rows = table(name, "start", "end", "deviceId", "streamId", "globalPid", "correlationId", *extra)
        rows = rows.fillna({"globalPid": 0, "correlationId": -1}).astype(
            {"globalPid": "int64", "correlationId": "int64"}
        )
        rows = rows.merge(calls, how="left", on=["globalPid", "correlationId"])
        rows["device"] = [f"cuda:{index}" for index in rows.pop("deviceId")]
        return rows.rename(columns={"streamId": "stream", "correlationId": "launch"}).sort_values(
            "start", ignore_index=True
        )

    kernels = activity("CUPTI_ACTIVITY_KIND_KERNEL", "shortName")
    copies = activity("CUPTI_ACTIVITY_KIND_MEMCPY", "bytes", "copyKind")
    kernels["name"] = kernels.pop("shortName").map(strings).astype(object)
    copies["direction"] = copies.pop("copyKind").map(lambda kind: _DIRECTIONS.get(kind, "other")).astype(object)
    return Export(events.astype({"thread": "int64"}), kernels, copies)
