"""The Trace: an nsys capture as DataFrames."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..common.display import title_html
from ..common.formatting import table_html, table_text
from ..common.provenance import RECORDED, Provenance, provenance_of, with_provenance
from ..errors import WorkbenchError
from ..profile.labels import BY_KERNEL
from ..results import Results
from ..results.analysis import measured
from ..results.folder import holds_results
from .attribution import INSTRUMENTS, attribute
from .export import read_export
from .nsys import export_sqlite, qdstrm_advice


@dataclass(frozen=True, repr=False)
class Trace:
    """`results` is what the workbench itself recorded in the same passes, if `wb.trace` made the capture."""

    ranges: pd.DataFrame
    kernels: pd.DataFrame
    copies: pd.DataFrame
    files: list[Path]
    results: Results | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """A folder that `wb.trace` wrote, or any .nsys-rep, or its SQLite export, which needs no nsys."""
        path = Path(path).expanduser()
        if not path.exists():
            raise WorkbenchError(f"{path}: no such file or folder")
        held = sorted(path.iterdir()) if path.is_dir() else [path]
        reports = [file for file in held if file.suffix == ".nsys-rep"]
        exports = [f for f in held if f.suffix == ".sqlite" and f.with_suffix(".nsys-rep") not in reports]
        if not (files := reports + exports):
            if streams := [file for file in held if file.suffix == ".qdstrm"]:
                raise WorkbenchError(qdstrm_advice(streams[0]))
            raise WorkbenchError(f"{path} is not, and holds no, .nsys-rep or .sqlite file")
        parts = [attribute(read_export(export_sqlite(file) if file in reports else file)) for file in files]
        ranges, kernels, copies = (
            pd.concat(
                [table.assign(file=file.name) for table, file in zip(tables, files, strict=True)],
                ignore_index=True,
            )
            for tables in zip(*parts, strict=True)
        )
        return cls(
            ranges,
            kernels,
            copies,
            files,
            Results.load(path) if path.is_dir() and holds_results(path) else None,
        )

    def one_token(self, run_id: str | None = None) -> pd.DataFrame:
        """The ranges, kernels and copies of the decoded token of median length, for `wb.plots.ranges`.

        Of several, the first is left out, since it pays for nsys's start.
        Without a decoded token it is a prefill's chunk, and without either the whole capture. Time starts at 0.
        A kernel starts here when the one before it has ended, and those that only take stamps are left out.
        """
        passes = self.ranges[self.ranges["name"].isin(["token", "chunk"])]
        if run_id is not None and (passes := passes[passes["run_id"] == run_id]).empty:
            raise WorkbenchError(f"this capture has no pass of the run {run_id!r}")
        if (passes["phase"] == "decode").any():
            passes = passes[passes["phase"] == "decode"]
        work = self.kernels[~self.kernels["name"].astype(str).str.startswith(INSTRUMENTS)]
        parts = [
            self.ranges,
            work.assign(track=work["device"].astype(str) + " kernels", start_us=work["end_us"] - work["exposed_us"]),
            self.copies.assign(track="copies", name=self.copies["direction"]),
        ]
        table = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        if len(passes):
            passes = passes[passes["run_id"] == passes["run_id"].iloc[0]].sort_values("start_us")
            passes = (passes.iloc[1:] if len(passes) > 1 else passes).sort_values("duration_us")
            median = passes.iloc[(len(passes) - 1) // 2]
            table = table[
                (table["file"] == median["file"]) & table["start_us"].between(median["start_us"], median["end_us"])
            ]
        origin = table["start_us"].min()
        table = table.assign(start_us=table["start_us"] - origin, end_us=table["end_us"] - origin)
        source = Provenance(RECORDED, ", ".join(table["file"].unique()))
        if self.results is not None and len(own := self.results.select(run_id=list(table["run_id"].unique()))):
            source = provenance_of(own.runs)[0]
        return with_provenance(table.reset_index(drop=True), source)

    def ops(self) -> pd.DataFrame:
        """Time per op and layer as nsys saw it: a CPU op's range, or a GPU op's kernels from first to last."""
        keys = ["run_id", "phase", "op", "role", "device", "layer"]
        on_cpu = self.ranges[self.ranges["name"].str.fullmatch("Hybrid.+/CPU").astype(bool)]
        kernels = self.kernels.assign(own_start_us=self.kernels["end_us"] - self.kernels["exposed_us"])
        calls = kernels.groupby(["file", "call"])
        on_gpu = calls[keys].first().assign(duration_us=calls["end_us"].max() - calls["own_start_us"].min())
        rows = pd.concat([on_cpu.assign(device="cpu")[[*keys, "duration_us"]], on_gpu])
        totals = rows.groupby(keys, dropna=False, sort=False)["duration_us"].agg(calls="size", total_us="sum")
        return totals.reset_index()

    def transfers(self) -> pd.DataFrame:
        groups = self.copies.groupby(["run_id", "phase", "direction"], sort=False)
        return groups.agg(
            count=("bytes", "size"), bytes=("bytes", "sum"), total_us=("duration_us", "sum")
        ).reset_index()

    def check_ops(self) -> pd.DataFrame:
        """The workbench's time per call of each kind of op, beside nsys's for the same calls."""
        keys = ["run_id", "op", "device"]
        own = self._own().ops
        table = self._side_by_side(own[own["role"] != "overhead"], self.ops(), keys, ["calls", "total_us"])
        table["us_per_call"] = table.pop("total_us") / table["calls"]
        table["nsys_us_per_call"] = table.pop("nsys_total_us") / table["nsys_calls"]
        table["difference_us"] = table["us_per_call"] - table["nsys_us_per_call"]
        table["difference_pct"] = 100 * table["difference_us"] / table["nsys_us_per_call"]
        return table

    def check_transfers(self) -> pd.DataFrame:
        """The workbench's copy counts and bytes, beside nsys's, to which a transfer by a kernel is no copy."""
        own = self._own().transfers
        return self._side_by_side(
            own[own["impl"] != BY_KERNEL], self.transfers(), ["run_id", "direction"], ["count", "bytes"]
        )

    def _own(self) -> Results:
        if self.results is None:
            raise WorkbenchError("this capture was not made by wb.trace, so there is nothing to check it against")
        return self.results

    def _side_by_side(self, own: pd.DataFrame, seen: pd.DataFrame, keys: list[str], sums: list[str]) -> pd.DataFrame:
        left, right = (table.groupby(keys, sort=False)[sums].sum().reset_index() for table in (own, seen))
        both = left.merge(right.rename(columns={name: f"nsys_{name}" for name in sums}), how="outer", on=keys)
        return measured(self._own().runs)[["run_id", "case", "phase", "mode"]].merge(both, on="run_id")

    def _headline(self) -> tuple[str, pd.DataFrame]:
        counts = f"{len(self.ranges):,} ranges, {len(self.kernels):,} kernels and {len(self.copies):,} copies"
        totals = self.ops().groupby(["phase", "op", "device"], sort=False)[["calls", "total_us"]].sum().reset_index()
        paths = (min(str(file), os.path.relpath(file), key=len) for file in self.files)
        return f"{counts} in {', '.join(paths)}", totals

    def __repr__(self) -> str:
        title, totals = self._headline()
        return f"{title}\n{table_text(totals)}"

    def _repr_html_(self) -> str:
        title, totals = self._headline()
        return title_html(title) + table_html(totals)
