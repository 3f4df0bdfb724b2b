"""Text for terminals, and HTML for notebook reprs. Everything is escaped: names come from model files."""

from collections.abc import Iterable, Mapping
from html import escape


def printable(text: str) -> str:
    """Control characters spelled out, so that text from a file cannot drive a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """The same, but line breaks and tabs stay."""
    return "".join(char if char in "\n\t" else printable(char) for char in text)


def counted(count: int, noun: str) -> str:
    """`1 block`, or `2 blocks`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def consecutive_runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and the last of each run of consecutive numbers."""
    held = set(numbers)
    firsts = sorted(number for number in held if number - 1 not in held)
    lasts = sorted(number for number in held if number + 1 not in held)
    return list(zip(firsts, lasts, strict=True))


def block_ranges(blocks: Iterable[int]) -> str:
    """Return numbers as `0-3, 7`."""
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in consecutive_runs(blocks))


def sentence(text: str) -> str:
    """A clause with a capital and a full stop."""
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def verbatim_html(html: str) -> str:
    """Jupyter would otherwise typeset whatever stands between two dollar signs, as in a regex or a model's name."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def title_html(title: str) -> str:
    return verbatim_html(f"<p><b>{escape(title)}</b></p>")


def facts_html(title: str, facts: Mapping[str, str]) -> str:
    left = 'style="text-align:left"'
    rows = (f"<tr><th {left}>{escape(k)}</th><td {left}>{escape(v)}</td></tr>" for k, v in facts.items())
    return title_html(title) + verbatim_html(f"<table>{''.join(rows)}</table>")


def command_html(heading: str, command: str) -> str:
    """One click selects the command. Its heading, if any, stands nearer to it than to what comes before."""
    above = f'<p style="margin:1.2em 0 0">{escape(heading)}</p>' if heading else ""
    style = "white-space:pre-wrap;user-select:all;margin:.4em 0"
    return verbatim_html(f'{above}<pre style="{style}">{escape(command)}</pre>')


def list_html(items: Iterable[str]) -> str:
    entries = "".join(f"<li>{escape(item)}</li>" for item in items)
    return verbatim_html(f"<ul>{entries}</ul>") if entries else ""
