"""HTML for notebook reprs. Everything is escaped: names come from model files."""

from collections.abc import Iterable, Mapping
from html import escape


def facts_html(title: str, facts: Mapping[str, str]) -> str:
    left = 'style="text-align:left"'
    rows = (f"<tr><th {left}>{escape(k)}</th><td {left}>{escape(v)}</td></tr>" for k, v in facts.items())
    return f"<p><b>{escape(title)}</b></p><table>{''.join(rows)}</table>"


def list_html(items: Iterable[str]) -> str:
    entries = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f"<ul>{entries}</ul>" if entries else ""
