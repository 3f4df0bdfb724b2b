"""A result folder as one HTML file, with its plots inside it."""

import base64
import io
import json
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from .. import plots
from ..common.display import list_html
from ..common.formatting import table_html
from ..common.storage import replacing, writing
from ..errors import WorkbenchError
from ..results import Results
from ..results.analysis import measured
from .style import fit_to_phone

_OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><title>'
_VIEWPORT = '<meta name="viewport" content="width=device-width, initial-scale=1">'
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
table { border-collapse: collapse; font-size: 13px; margin: 1rem 0; display: block; overflow-x: auto }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; position: sticky; left: 0; background: #fff }
figure { margin: 1rem 0; overflow-x: auto }
img { width: 52rem; max-width: 100%; display: block }
h2, li, summary { overflow-wrap: anywhere }
pre { overflow-x: auto }
@media (max-width: 40rem) {
  body { margin: .5rem auto; padding: 0 .5rem }
  h2 { font-size: 1.1rem }
  td:first-child { white-space: normal !important; min-width: 7em !important }
  details img { min-width: 36rem }
}
summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
"""
_STARTUP = [
    "case", "phase", "load_s", "compile_s", "upload_s", "warmup_s", "first_token_us", "latency_p50_us",
    "latency_p95_us", "latency_p99_us",
]  # fmt: skip


def _holds_something_else(path: Path) -> bool:
    """Whether writing a report there would lose anything but an earlier report."""
    if not path.is_file() or path.stat().st_size == 0:
        return False
    with writing(path), path.open("rb") as file:
        start = file.read(2**16)
    return not (start.startswith(_OPENING.encode()) and b"summary { cursor: pointer;" in start)


def write_report(results: Results, path: Path, overwrite: bool) -> Path:
    if not overwrite and _holds_something_else(path):
        raise WorkbenchError(f"{path} exists and is no report; name another file")
    title = escape(results.source)
    head = f"{_OPENING}{title}</title>{_VIEWPORT}<style>{_STYLE}</style>"
    with replacing(path) as partial:
        partial.write_text("\n".join([head, f"<h2>{title}</h2>", *_body(results), "</html>"]), encoding="utf-8")
    return path


def _body(results: Results) -> Iterator[str]:
    yield table_html(results.summary()) + list_html(results.notes)
    if len(ratios := results.against_peer()):
        yield "<h3>Against llama.cpp</h3>" + table_html(ratios)
    runs = measured(results.runs)
    for phase, rows in runs.groupby("phase"):
        chosen = results.select(phase=phase)
        yield f"<h3>{escape(phase.capitalize())}</h3>" + _picture(plots.throughput, chosen.runs)
        if rows["depth"].nunique() > 1:
            yield _picture(plots.depth_curves, chosen.runs)
        if len(chosen.ops):
            yield _picture(plots.account, chosen.account())
        if len(chosen.transfers):
            has_several = chosen.gpus["run_id"].duplicated().any()
            yield _picture(plots.transfers, chosen.runs)
            yield _picture(plots.vram, chosen.vram_by_gpu() if has_several else chosen.vram())
        for run in rows[rows["run_id"].isin(chosen.ops["run_id"])].itertuples():
            yield f"<details><summary>{escape(run.case)}: ops, layers, roofline and timeline</summary>"
            yield from _run_details(chosen.select(run_id=run.run_id))
            yield "</details>"
    yield "<h3>Start-up and latency</h3>" + table_html(runs[_STARTUP])
    meta = escape(json.dumps(results.meta, indent=1))
    yield f"<details><summary>Machine and method</summary><pre>{meta}</pre></details>"


def _run_details(run: Results) -> Iterator[str]:
    yield _image(plots.time_by_op, run.time_by_op()) + _image(plots.layer_heatmap, run.time_by_layer())
    if run.roofline()["bandwidth_pct"].notna().any():
        yield _image(plots.roofline, run.roofline())
    if len(run.experts):
        yield _image(plots.expert_use, run.expert_use())
    if len(run.expert_cache):
        yield _image(plots.cache_use, run.expert_cache)
    if len(run.records):
        yield _image(plots.timeline, run.records)


def _picture(plot: Callable[..., Axes], table: pd.DataFrame) -> str:
    return _image(plot, table, for_phones=True)


def _image(plot: Callable[..., Axes], table: pd.DataFrame, for_phones: bool = False) -> str:
    """Return a plot as HTML. On a phone it scrolls sideways or, `for_phones`, gives way to a narrow copy."""
    with plt.ioff():
        ax = plot(table)
    html = f'<img alt="{escape(ax.get_title("left"))}" src="{_data_url(ax)}">'
    if for_phones:
        fit_to_phone(ax)
        html = f'<picture><source media="(max-width: 40rem)" srcset="{_data_url(ax)}">{html}</picture>'
    plt.close(ax.get_figure(root=True))
    return f"<figure>{html}</figure>"


def _data_url(ax: Axes) -> str:
    figure, png = ax.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(png, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
