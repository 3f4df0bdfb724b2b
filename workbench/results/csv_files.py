"""Reads CSV files, also after a spreadsheet has saved them, and writes them so that text stays text."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import WorkbenchError
from ..storage import replacing

# These hold text from model files. An apostrophe in front keeps a spreadsheet from running it as a formula.
_FOREIGN_TEXT = ("model", "tensor", "name", "reason", "warnings", "text")
_RISKY = r"'*\s*[=+\-@]"
_LINES_BEFORE_HEADER = 50
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def write_table(frame: pd.DataFrame, path: Path) -> None:
    quoted = {n: frame[n].str.replace(f"^({_RISKY})", r"'\1", regex=True) for n in _FOREIGN_TEXT if n in frame}
    with replacing(path) as partial:
        # With both characters as the line ending, a cell holding either is quoted.
        frame.assign(**quoted).to_csv(partial, index=False, lineterminator="\r\n")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror or error}") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_table(path: Path, required: Collection[str], type_of: Callable[[str], type | None]) -> pd.DataFrame:
    """Find the header by its `required` columns. A column whose type is None is read as pandas sees fit."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    start, delimiter, names = _find_header(path, lines, required)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, strict=True)
    columns: dict[str, list[Any]] = {name: [] for name in names if name}
    types = [type_of(name) for name in names]
    try:
        for cells in reader:
            if not "".join(cells).strip() or (cells[0].strip().lower() == names[0] and _names(cells) == names):
                continue
            if (len(cells) < len(names) and names[len(cells)]) or "".join(cells[len(names) :]).strip():
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
            for name, kind, cell in zip(names, types, cells, strict=False):
                if name:
                    columns[name].append(_parse(name, kind, cell, decimal_comma=delimiter != ","))
    except (ValueError, csv.Error) as error:
        raise WorkbenchError(f"{path}, line {start + 1 + reader.line_num}: {error}") from None
    return pd.DataFrame(columns)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip(' \t"').lower()) for cell in cells]


def _find_header(path: Path, lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    missing = set(required)
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in ",;\t|":
            names = _names(line.strip("\r\n").split(delimiter))
            if not set(required) - set(names):
                if repeated := {name for name in names if name and names.count(name) > 1}:
                    raise WorkbenchError(f"{path}: the column {min(repeated)} appears twice")
                return index, delimiter, names
            missing = min(missing, set(required) - set(names), key=len)
    raise WorkbenchError(f"{path}: no header row has the column{'s' * (len(missing) > 1)} {', '.join(sorted(missing))}")


def _parse(name: str, kind: type | None, cell: str, decimal_comma: bool) -> Any:
    if kind is str:
        if name in _FOREIGN_TEXT:
            cell = cell[1:] if re.match(f"'{_RISKY}", cell) else cell
        elif cell.strip() == "#NAME?":
            raise ValueError(f"{name} is #NAME?: a spreadsheet took it for a formula; import that column as text")
        return cell if name == "text" else cell.strip().removeprefix("=" * (name == "placement"))
    text = cell.strip()
    if text.lower() in ("", "na", "n/a", "nan", "null", "<na>"):
        return None
    if kind is bool:
        if text.lower() not in _TRUTH:
            raise ValueError(f"{name} is {cell!r}, where true or false is expected")
        return _TRUTH[text.lower()]
    # With commas between cells, "1,234" could be either number, so it is refused.
    if kind is int and re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        raise ValueError(f"{name} is {cell!r}; save numbers without thousands separators")
    try:
        number = int(text) if text.isdecimal() else float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        if kind is None:
            return cell
        raise ValueError(f"{name} is {cell!r}, where a plain number is expected") from None
    if kind is int and not (math.isfinite(number) and number == int(number) and abs(number) < 2**63):
        raise ValueError(f"{name} is {cell!r}, where a whole number is expected")
    return int(number) if kind is int else number
