"""Tables as text and HTML, with only the digits that a measurement supports."""

import math
import re
from typing import Any

import pandas as pd

from .display import printable, verbatim_html

_LONG_CELL = 40  # characters
_FLAG = re.compile(r"(?<=[> ])--?[a-z][\w-]*")  # a browser would wrap it after any of its hyphens


def figure(value: float) -> str:
    """Three significant digits, and never an exponent for an ordinary number."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if value == 0 or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.2g}" if abs(value) < 0.001 else f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    return "" if pd.isna(value) else printable(str(value))


def _cells(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns="run_id", errors="ignore").astype(object).map(_cell)


def table_text(table: pd.DataFrame) -> str:
    cells = _cells(table)
    columns = []
    for name in cells.columns:
        entries = [str(name), *cells[name]]
        align = str.rjust if pd.api.types.is_numeric_dtype(table[name]) else str.ljust
        columns.append([align(entry, max(map(len, entries))) for entry in entries])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def table_html(table: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        html = _cells(table).to_html(index=False, border=0)
    # Headers and long texts may wrap and other cells may not, which keeps a wide table within a notebook's page.
    head, _, body = html.partition("</thead>")
    body = re.sub(f"<td>(?=[^<]{{{_LONG_CELL}}})", '<td style="text-align:left;min-width:16em">', body)
    body = body.replace("<td>", '<td style="white-space:nowrap">')
    body = _FLAG.sub(r'<span style="white-space:nowrap">\g<0></span>', body)
    return verbatim_html(f"{head.replace('_', '_<wbr>')}</thead>{body}")
