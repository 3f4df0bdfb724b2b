"""Results: the tables of one or many benchmarks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from ..common.display import list_html, printable, title_html
from ..common.formatting import table_html, table_text
from ..common.provenance import MEASURED, RECORDED, Provenance, in_words, provenance_of, with_provenance
from ..common.storage import sole_writer
from ..errors import WorkbenchError
from ..llamacpp.bench_output import read_llama_bench
from ..profile.chrome_trace import write_chrome_trace
from . import analysis
from .folder import read_folder, refuse_to_lose, write_folder
from .meta import merge_meta
from .naming import run_names
from .schema import COLUMNS, FORMAT_VERSION, conform

PathLike = str | os.PathLike[str]


class Results:
    """Tidy tables joined by `run_id`. `samples` and `records` are the raw timings behind the others."""

    def __init__(self, tables: Mapping[str, pd.DataFrame] | None = None, meta: Mapping[str, Any] | None = None) -> None:
        given = tables or {}
        (
            self.runs,
            self.ops,
            self.transfers,
            self.memory,
            self.experts,
            self.samples,
            self.records,
            self.gpus,
            self.expert_cache,
        ) = (conform(name, given.get(name)) for name in COLUMNS)
        self.meta: dict[str, Any] = {"format_version": FORMAT_VERSION, **(meta or {})}
        self._mark({})

    def _mark(self, bases: Mapping[str, str]) -> Results:
        """Note which runs were not measured in this process, and mark the tables that plots take as they are."""
        self._bases = bases
        for table in (self.runs, self.records, self.expert_cache):
            self._sourced(table)
        return self

    def _sourced(self, table: pd.DataFrame) -> pd.DataFrame:
        runs = zip(*(self.runs[name].tolist() for name in ("run_id", "model", "machine", "noise_pct")), strict=True)
        sources = {run_id: Provenance(self._bases.get(run_id, MEASURED), *facts) for run_id, *facts in runs}
        return with_provenance(table, sources)

    def labelled(self, basis: str) -> Results:
        """Return the same runs, whose plots then say `basis` in place of "Measured" or "Recorded"."""
        return Results(self.tables, self.meta)._mark(dict.fromkeys(self.runs["run_id"], basis))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in COLUMNS}

    @classmethod
    def load(cls, *paths: PathLike | Iterable[PathLike]) -> Results:
        """Result folders and llama-bench files, from any machines, as one Results."""
        flat = [p for given in paths for p in ([given] if isinstance(given, str | os.PathLike) else given)]
        if not flat:
            raise WorkbenchError("name at least one result folder or llama-bench file")
        loaded = cls.concat(cls._load_one(Path(path).expanduser()) for path in flat)
        return loaded._mark(dict.fromkeys(loaded.runs["run_id"], RECORDED))

    @classmethod
    def _load_one(cls, path: Path) -> Results:
        if not os.path.exists(path):
            raise WorkbenchError(f"{path}: no such file or folder")
        if path.is_dir() or path.name in ("runs.csv", "meta.json"):
            return cls(*read_folder(path if path.is_dir() else path.parent))
        runs, samples = read_llama_bench(path)
        return cls({"runs": runs, "samples": samples})

    @classmethod
    def concat(cls, parts: Iterable[Results]) -> Results:
        """Return the parts as one Results. A run that stands in several is kept once."""
        pieces: dict[str, list[pd.DataFrame]] = {name: [] for name in COLUMNS}
        described = []
        seen: set[str] = set()
        bases: dict[str, str] = {}
        for part in parts:
            fresh = set(part.runs["run_id"]) - seen
            seen |= fresh
            bases.update(part._bases)
            for name, table in part.tables.items():
                if len(rows := table[table["run_id"].isin(fresh)]):
                    pieces[name].append(rows)
            described.append((part.meta, [run_id for run_id in part.runs["run_id"] if run_id in fresh]))
        joined = {name: pd.concat(tables) for name, tables in pieces.items() if tables}
        return cls(joined, merge_meta(described))._mark(bases)

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        """Write the tables as CSV. Without `overwrite`, a folder that would lose a measured run is refused."""
        path = Path(folder).expanduser()
        with sole_writer(path):
            if not overwrite:
                refuse_to_lose(path, self.runs["run_id"])
            write_folder(path, self.tables, self.meta)
        return path

    def select(self, **wanted: Any) -> Results:
        """The runs whose columns have these values, or any value of a list: `select(phase="decode")`."""
        runs = self.runs
        for name, value in wanted.items():
            if name not in runs:
                raise WorkbenchError(f"runs have no column {name!r}")
            runs = runs[runs[name].isin(value if isinstance(value, list | tuple | set) else [value])]
        tables = {name: table[table["run_id"].isin(runs["run_id"])] for name, table in self.tables.items()}
        return Results(tables, self.meta)._mark(self._bases)

    def summary(self) -> pd.DataFrame:
        return analysis.summary(self.runs)

    def time_by_op(self) -> pd.DataFrame:
        return self._sourced(analysis.time_by_op(self.runs, self.ops, self.transfers))

    def time_by_layer(self) -> pd.DataFrame:
        return self._sourced(analysis.time_by_layer(self.runs, self.ops))

    def account(self) -> pd.DataFrame:
        return self._sourced(analysis.account(self.runs, self.ops, self.transfers))

    def roofline(self) -> pd.DataFrame:
        return self._sourced(analysis.roofline(self.runs, self.ops, self.gpus))

    def vram(self) -> pd.DataFrame:
        return self._sourced(analysis.vram(self.runs, self.memory))

    def vram_by_gpu(self) -> pd.DataFrame:
        return self._sourced(analysis.vram_by_gpu(self.runs, self.memory, self.gpus))

    def expert_use(self) -> pd.DataFrame:
        return self._sourced(analysis.expert_use(self.runs, self.experts))

    def fallbacks(self) -> pd.DataFrame:
        return self._sourced(analysis.fallbacks(self.runs, self.ops))

    def against_peer(self) -> pd.DataFrame:
        return analysis.against_peer(self.runs, self.ops, self.gpus)

    def export_traces(self, folder: PathLike) -> list[Path]:
        """Write each run's median token as RUN_ID.json, a Chrome trace that ui.perfetto.dev opens."""
        runs = self.records.groupby("run_id", sort=False)
        return [write_chrome_trace(records, Path(folder, f"{quote(run_id, safe='')}.json")) for run_id, records in runs]

    def report(self, path: PathLike, overwrite: bool = False) -> Path:
        """Write one HTML file with the tables and plots. Without `overwrite`, it replaces only an earlier report."""
        from ..plots.report import write_report

        return write_report(self, Path(path).expanduser(), overwrite)

    @property
    def title(self) -> str:
        machines = "; ".join(filter(None, self.runs["machine"].unique()))
        return ", ".join(self.runs["model"].unique()) + (f" on {machines}" if machines else "")

    @property
    def source(self) -> str:
        """The title, after whether the runs were measured just now or are recorded ones."""
        return in_words(provenance_of(self.runs)).replace("\n", ". ") if len(self) else ""

    @property
    def failures(self) -> list[str]:
        """Why runs have no figures."""
        lines = [
            f"{name}: {run.status.replace('_', ' ')}: {run.reason}" for name, run in self._named() if run.status != "ok"
        ]
        return list(dict.fromkeys(lines))

    @property
    def warnings(self) -> list[str]:
        """What to doubt in the runs that have."""
        lines = [f"{name}, {run.phase}: {run.warnings}" for name, run in self._named() if run.warnings]
        if self.runs["random_weights"].any():
            lines.insert(0, "Random weights: sizes and speed are real, text is not.")
        return lines

    @property
    def notes(self) -> list[str]:
        return self.failures + self.warnings

    def _named(self) -> Iterable[tuple[str, Any]]:
        return zip(run_names(self.runs), self.runs.itertuples(), strict=True)

    def __len__(self) -> int:
        return len(self.runs)

    def __repr__(self) -> str:
        return "\n".join([printable(self.title), table_text(self.summary()), *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        """Skipped runs, which are most runs without a GPU, get a line for each reason in place of rows."""
        is_skipped = self.runs["status"] == "skipped"
        skipped = [
            f"Skipped, since {reason}: {'; '.join(rows['placement'].unique())}"
            for reason, rows in self.runs[is_skipped].groupby("reason", sort=False)
        ]
        if is_skipped.all():
            return title_html(self.title) + list_html(skipped)
        notes = self.select(run_id=list(self.runs["run_id"][~is_skipped])).notes
        return title_html(self.source) + table_html(self.summary()[~is_skipped]) + list_html(skipped + notes)
