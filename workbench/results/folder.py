"""A result folder: one CSV file per table, and meta.json."""

import csv
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from ..common.csv_files import read_table, read_text, table_bytes
from ..common.storage import remove_partials, replacing, writing
from ..errors import WorkbenchError
from .meta import Meta
from .schema import COLUMNS, FORMAT_VERSION, STATUSES, column_type, conform

Tables = dict[str, pd.DataFrame]

# The first three are bulky, and often left out when results are passed on. Older folders lack the others.
_OPTIONAL = ("experts", "samples", "records", "gpus", "expert_cache")
_REQUIRED = {table: names[: names.index("reason") + 1 if table == "runs" else 6] for table, names in COLUMNS.items()}


def write_folder(folder: Path, tables: Tables, meta: Meta) -> None:
    """All files are written before any takes its place, and runs.csv does so last: a listed run is complete."""
    remove_partials(folder, "*.csv", "meta.json")
    with ExitStack() as staged:  # which unwinds in reverse
        for name in sorted(tables, key=lambda table: table != "runs"):
            staged.enter_context(replacing(folder / f"{name}.csv")).write_bytes(table_bytes(tables[name]))
        described = json.dumps({**meta, "format_version": FORMAT_VERSION}, indent=1) + "\n"
        staged.enter_context(replacing(folder / "meta.json")).write_text(described)


def append_runs(folder: Path, tables: Tables) -> None:
    """Add runs to a folder that `write_folder` made, at a cost that does not grow with its large tables.

    Rows count once runs.csv lists their run, and that file is replaced whole. So what a kill leaves at the
    end of the others is never read.
    """

    def rows(name: str) -> bytes:
        with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            return table_bytes(tables[name].reindex(columns=next(csv.reader(file))), header=False)

    with writing(folder), ExitStack() as undo:
        for name, table in tables.items():
            if name != "runs" and len(table):
                path, added = folder / f"{name}.csv", rows(name)
                undo.callback(os.truncate, path, path.stat().st_size)
                with path.open("ab") as file:
                    file.write(added)
                    file.flush()
                    os.fsync(file.fileno())
        undo.pop_all()
    with replacing(folder / "runs.csv") as partial:
        partial.write_bytes((folder / "runs.csv").read_bytes() + rows("runs"))


def refuse_to_lose(folder: Path, run_ids: Iterable[str]) -> None:
    """Raise if writing only these runs would destroy a measured one, or files that are no results of ours."""
    if holds_results(folder):
        before = _read(folder, "runs")
        if lost := set(before["run_id"][before["status"] == "ok"]) - set(run_ids):
            raise WorkbenchError(f"{folder} holds {len(lost)} other runs; choose another folder, or overwrite=True")
    elif others := [name for name in ["meta.json", *(f"{t}.csv" for t in COLUMNS)] if (folder / name).exists()]:
        try:
            _read_meta(folder / "meta.json")  # a first save that was cut short leaves ours
        except WorkbenchError:
            raise WorkbenchError(f"{folder} holds a {others[0]} that would be lost; choose another folder") from None


def holds_results(folder: Path) -> bool:
    return os.path.exists(folder / "runs.csv")


def read_folder(folder: Path) -> tuple[Tables, Meta]:
    if not holds_results(folder):
        raise WorkbenchError(f"{folder} is not a result folder: it has no runs.csv")
    meta = _read_meta(folder / "meta.json")
    tables = {"runs": _read(folder, "runs")}
    finished = tables["runs"]["run_id"]
    tables |= {name: _read(folder, name, finished) for name in COLUMNS if name != "runs"}
    for row, status in enumerate(tables["runs"]["status"], 1):
        if status not in STATUSES:  # such as a row of totals
            raise WorkbenchError(f"{folder / 'runs.csv'}: row {row} is not a run, for its status is {status!r}")
    if finished.duplicated().any():
        raise WorkbenchError(f"{folder / 'runs.csv'}: run {finished[finished.duplicated()].iloc[0]} appears twice")
    return {name: table[table["run_id"].isin(finished)] for name, table in tables.items()}, meta


def _read(folder: Path, table: str, finished: Iterable[str] = ()) -> pd.DataFrame:
    def type_of(name: str) -> type | None:
        return column_type(name) if name in COLUMNS[table] else None

    def is_leftover(line: str) -> bool:
        return table != "runs" and not any(run_id in line for run_id in finished)

    path = folder / f"{table}.csv"
    if table in _OPTIONAL and not path.exists():
        return conform(table)
    return conform(table, read_table(path, _REQUIRED[table], type_of, is_leftover))


def _read_meta(path: Path) -> Meta:
    try:
        meta = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(f"{path}: not valid JSON ({error})") from None
    version = meta.get("format_version") if isinstance(meta, dict) else None
    if type(version) is not int:
        raise WorkbenchError(f"{path}: format_version is missing, or is not a plain whole number")
    if version > FORMAT_VERSION:
        raise WorkbenchError(
            f"{path}: format version {version} is from a newer release; this one reads {FORMAT_VERSION}"
        )
    return meta
