"""Reads CSV files, also after a spreadsheet has saved them, and writes them so that text stays text."""

import csv
import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd

from ..errors import WorkbenchError, WorkbenchWarning
from .storage import replacing
from .units import MIB

# An apostrophe in front keeps a spreadsheet from running text as a formula.
# Where the list separator is a semicolon, a cell starts after each of those too.
_RISKY = r"(?='*\s*[=+\-@])"
_TO_GUARD, _GUARDED = re.compile(f"(^|;){_RISKY}"), re.compile(f"(^|;)'{_RISKY}")
# A placement is the user's own text, and scripts select rows by it, so its first flag stays as it is.
_OWN_FLAGS, _FLAG = ("placement", "flags"), re.compile(r"^'(?=--?[a-z][a-z-]*([ =]|$))")
_ROUNDED = re.compile(r"\d[.,]?(\d*)E\+(\d+)")  # as a spreadsheet shows a long number
_ONE_MARK = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_MARK_NAMES = {".": "points", ",": "commas"}
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def table_bytes(frame: pd.DataFrame, header: bool = True) -> bytes:
    def guard(cell: Any, column: str) -> Any:
        if not isinstance(cell, str):
            return cell
        guarded = _TO_GUARD.sub(r"\1'", cell)
        return _FLAG.sub("", guarded) if column in _OWN_FLAGS else guarded

    texts = {
        name: frame[name].map(partial(guard, column=name))
        for name in frame
        if not pd.api.types.is_numeric_dtype(frame[name])
    }
    # With both characters as the line ending, a cell holding either is quoted.
    text = frame.assign(**texts).to_csv(index=False, header=header, lineterminator="\r\n")
    return text.encode(errors="backslashreplace")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    with replacing(path) as unfinished:
        unfinished.write_bytes(table_bytes(frame))


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """Return a file's text. One that is not Unicode is read as cp1252, with a warning."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise WorkbenchError(f"{path}: {error.strerror or error}") from error
    if most_bytes is not None and len(data) > most_bytes:
        raise WorkbenchError(f"{path} is larger than the limit of {most_bytes / MIB:g} MiB for such a file")
    # A few names among numbers are too little to tell code pages apart, and random weights' text looks like noise.
    # So the candidates are few, and the sample by which they are judged is the smallest possible.
    decoded = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if decoded is None:
        raise WorkbenchError(f"{path} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    if decoded.encoding == "cp1252":
        message = f"{path} is not UTF-8 and was read as cp1252, so names may be garbled; save it as UTF-8"
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    return str(decoded)


def split_lines(text: str) -> list[str]:
    """Return the lines with their endings. Unlike `str.splitlines`, only CR and LF end one."""
    return io.StringIO(text, newline="").readlines()


@dataclass(frozen=True)
class Header:
    """The row that names a table's columns."""

    line: int  # counted from 1
    delimiter: str
    names: list[str]

    def lacks_cells(self, cells: list[str]) -> bool:
        return len(cells) < len(self.names) and bool(self.names[len(cells)])


@dataclass(frozen=True)
class Row:
    line: int  # its last, counted from 1
    cells: list[str]


def read_table(
    path: Path,
    required: Collection[str],
    type_of: Callable[[str], type | None],
    is_leftover: Callable[[str], bool] = lambda line: False,
) -> pd.DataFrame:
    """Return the table whose header has the `required` columns. A column whose type is None holds numbers or text.

    A last line that was never ended is dropped if it `is_leftover`.
    """
    lines = split_lines(read_text(path))
    if len(lines) > 1 and not lines[-1].endswith(("\r", "\n")) and is_leftover(lines[-1]):
        lines.pop()
    header = find_header(path, lines, required)
    rows = list(split_rows(path, header, lines[header.line :]))
    return pd.DataFrame(parse_columns(path, header, rows, type_of))


def column_names(cells: list[str]) -> list[str]:
    """Return a header's cells in lower case, with underscores between words."""
    return [re.sub(r"[\s-]+", "_", cell.strip(' \t"').lower()) for cell in cells]


def as_header(path: Path, number: int, line: str, required: Collection[str]) -> Header | None:
    """Return line `number` as a header, if it has the `required` columns."""
    for delimiter in _DELIMITERS:
        names = column_names(line.strip("\r\n").split(delimiter))
        if set(required) <= set(names):
            if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                raise WorkbenchError(f"{path}: the column {min(repeated)} appears twice")
            return Header(number, delimiter, names)
    return None


def find_header(path: Path, lines: list[str], required: Collection[str]) -> Header:
    """Return the first header near the top, or say what the closest one lacks."""
    missing = set(required)
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], 1):
        if header := as_header(path, number, line, required):
            return header
        for delimiter in _DELIMITERS:
            missing = min(missing, set(required) - set(column_names(line.strip("\r\n").split(delimiter))), key=len)
    columns = "columns" if len(missing) > 1 else "column"
    raise WorkbenchError(f"{path}: no header row has the {columns} {', '.join(sorted(missing))}")


def split_rows(
    path: Path, header: Header, lines: list[str], is_skipped: Callable[[str], bool] = lambda line: False
) -> Iterator[Row]:
    """Yield the rows in the `lines` that follow `header`, but for empty ones and the header's repetitions."""
    names, rest, number = header.names, iter(lines), header.line
    for line in rest:
        if is_skipped(line):
            number += 1
            continue
        reader = csv.reader(chain([line], rest), delimiter=header.delimiter, strict=True)  # a cell may span lines
        try:
            cells = next(reader)
        except csv.Error as error:
            raise WorkbenchError(f"{path}, line {number + 1}: {error}") from None
        number += reader.line_num
        if not "".join(cells).strip() or (cells[0].strip().lower() == names[0] and column_names(cells) == names):
            continue
        if header.lacks_cells(cells) or "".join(cells[len(names) :]).strip():
            raise WorkbenchError(f"{path}, line {number}: it has {len(cells)} cells, but the header has {len(names)}")
        yield Row(number, cells)


def parse_columns(
    path: Path, header: Header, rows: list[Row], type_of: Callable[[str], type | None]
) -> dict[str, list[Any]]:
    """Return each named column's values, with None for a missing number."""
    columns: dict[str, list[Any]] = {name: [] for name in header.names if name}
    types = [type_of(name) for name in header.names]
    rounded: dict[str, str] = {}
    parsed: list[dict[str, Any]] = [{} for _ in header.names]  # most cells repeat one above them
    for row in rows:
        for name, kind, known, cell in zip(header.names, types, parsed, row.cells, strict=False):
            if not name:
                continue
            if cell not in known:
                try:
                    known[cell] = _parse(name, kind, cell, decimal_comma=header.delimiter != ",")
                except ValueError as error:
                    raise WorkbenchError(f"{path}, line {row.line}: {error}") from None
                if kind is int and (short := _ROUNDED.fullmatch(cell)) and len(short[1]) < int(short[2]):
                    rounded.setdefault(name, cell)
            columns[name].append(known[cell])
    if header.delimiter != ",":
        _check_decimal_marks(path, header, rows, types)
    for name, cell in rounded.items():
        message = f"{path}: a spreadsheet rounded {name}, as in {cell}; format that column as a number before saving"
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    return columns


def _check_decimal_marks(path: Path, header: Header, rows: list[Row], types: list[type | None]) -> None:
    """Refuse a number such as 7.368 if the table's other numbers show that its mark may separate thousands."""
    certain: set[str] = set()
    doubtful: dict[str, str] = {}  # for each mark, the first cell that could be read both ways
    for row in rows:
        for name, kind, cell in zip(header.names, types, map(str.strip, row.cells), strict=False):
            if kind in (int, float) and (number := _ONE_MARK.fullmatch(cell)):
                if _MAYBE_THOUSANDS.fullmatch(cell):
                    doubtful.setdefault(number[1], f"{path}, line {row.line}: {name} is {cell!r}")
                else:
                    certain.add(number[1])
    customary = "," if header.delimiter == ";" else "."
    advice = "save numbers with one decimal mark and without thousands separators"
    for mark in sorted(doubtful, key=lambda mark: (mark in certain, mark == customary)):
        other = "," if mark == "." else "."
        if other in certain or other in doubtful:
            raise WorkbenchError(f"{doubtful[mark]}, but other numbers have decimal {_MARK_NAMES[other]}; {advice}")
        if mark not in certain and mark != customary:
            message = f"{doubtful[mark]}, which was read as a decimal; if it is thousands, {advice}"
            warnings.warn(message, WorkbenchWarning, stacklevel=2)


def _unguarded(cell: str) -> str:
    return _GUARDED.sub(r"\1", cell) if "'" in cell else cell


def _parse(name: str, kind: type | None, cell: str, decimal_comma: bool) -> Any:
    if kind is str:
        if name in _OWN_FLAGS and re.fullmatch(r"#[A-Z]+[?!]|Err:\d+", cell.strip()):
            raise ValueError(f"{name} is {cell}: a spreadsheet took it for a formula; import that column as text")
        cell = _unguarded(cell)
        if name == "text":
            return cell
        return cell.strip().removeprefix("=") if name == "placement" else cell.strip()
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
            return _unguarded(cell)
        raise ValueError(f"{name} is {cell!r}, where a plain number is expected") from None
    if kind is int and not (math.isfinite(number) and number == int(number) and abs(number) < 2**63):
        raise ValueError(f"{name} is {cell!r}, where a whole number is expected")
    return int(number) if kind is int else number
