"""A result folder: one CSV file per table, and meta.json."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import WorkbenchError
from ..storage import replacing
from .csv_files import read_table, read_text, write_table
from .schema import COLUMNS, FORMAT_VERSION, STATUSES, column_type, conform

Tables = dict[str, pd.DataFrame]
Meta = dict[str, Any]

_OPTIONAL = ("experts", "samples", "records")  # bulky, and often left out when results are passed on
_REQUIRED = {table: names[: names.index("reason") + 1 if table == "runs" else 6] for table, names in COLUMNS.items()}


def write_folder(folder: Path, tables: Tables, meta: Meta) -> None:
    """Each file is replaced whole and runs.csv last, so a run that is listed there is complete."""
    with replacing(folder / "meta.json") as partial:
        partial.write_text(json.dumps({**meta, "format_version": FORMAT_VERSION}, indent=1) + "\n")
    for name in sorted(tables, key=lambda table: table == "runs"):
        write_table(tables[name], folder / f"{name}.csv")


def holds_results(folder: Path) -> bool:
    return (folder / "runs.csv").exists()


def read_runs(folder: Path) -> pd.DataFrame:
    return _read(folder, "runs")


def read_folder(folder: Path) -> tuple[Tables, Meta]:
    if not holds_results(folder):
        raise WorkbenchError(f"{folder} is not a result folder: it has no runs.csv")
    meta = _read_meta(folder / "meta.json")
    tables = {name: _read(folder, name) for name in COLUMNS}
    finished = tables["runs"]["run_id"]
    for row, status in enumerate(tables["runs"]["status"], 1):
        if status not in STATUSES:  # such as a row of totals
            raise WorkbenchError(f"{folder / 'runs.csv'}: row {row} is not a run, for its status is {status!r}")
    if finished.duplicated().any():
        raise WorkbenchError(f"{folder / 'runs.csv'}: run {finished[finished.duplicated()].iloc[0]} appears twice")
    return {name: table[table["run_id"].isin(finished)] for name, table in tables.items()}, meta


def _read(folder: Path, table: str) -> pd.DataFrame:
    def type_of(name: str) -> type | None:
        return column_type(name) if name in COLUMNS[table] else None

    path = folder / f"{table}.csv"
    if table in _OPTIONAL and not path.exists():
        return conform(table)
    return conform(table, read_table(path, _REQUIRED[table], type_of))


def _read_meta(path: Path) -> Meta:
    try:
        meta = json.loads(read_text(path))
    except ValueError as error:
        raise WorkbenchError(f"{path}: not valid JSON ({error})") from None
    version = meta.get("format_version") if isinstance(meta, dict) else None
    if type(version) is not int:
        raise WorkbenchError(f"{path}: format_version is missing")
    if version > FORMAT_VERSION:
        raise WorkbenchError(
            f"{path}: format version {version} is from a newer release; this one reads {FORMAT_VERSION}"
        )
    return meta
