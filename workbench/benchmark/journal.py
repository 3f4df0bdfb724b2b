"""Keeps a benchmark's finished runs: in its folder as they arrive, and from an earlier attempt at it."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path

import pandas as pd

from ..common.engines import LLAMA_CPP
from ..common.progress import notice, shorten_traceback
from ..common.storage import cache_dir, sole_writer
from ..errors import WorkbenchError, WorkbenchWarning
from ..results import Results
from ..results.folder import append_runs, holds_results, refuse_to_lose, write_folder
from ..results.meta import Meta, benchmarks_of, merge_meta
from ..results.schema import CASE, conform
from . import own_text, replaying
from .conditions import GPU_JOINER
from .trial import Trial


def dated_name() -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"


class Journal:
    """Has a place for each trial's rows, so that they keep their order whichever finishes first."""

    def __init__(self, folder: Path | None, trials: list[Trial], meta: Meta) -> None:
        self.folder, self._earlier = folder, Results()
        if folder and holds_results(folder):
            self._earlier, trials = _resume(folder, trials, meta)
        elif folder:
            refuse_to_lose(folder, [])
        self._rows: dict[str, Results | None] = {trial.run["run_id"]: None for trial in trials}
        # meta.json is not written again as rows arrive, so it describes them in advance.
        self._meta = merge_meta([(self._earlier.meta, list(self._earlier.runs["run_id"])), (meta, list(self._rows))])
        self.save()  # a folder that cannot be written is found out now

    def awaits(self, trial: Trial) -> bool:
        return trial.run["run_id"] in self._rows

    def add(self, trial: Trial) -> None:
        rows = Results(trial.finish())
        if self.folder:
            append_runs(self.folder, rows.tables)
        self._rows[trial.run["run_id"]] = rows

    def results(self) -> Results:
        return Results(Results.concat([self._earlier, *filter(None, self._rows.values())]).tables, self._meta)

    def save(self) -> Results:
        results = self.results()
        if self.folder:
            write_folder(self.folder, results.tables, results.meta)
        return results

    def explain_interruption(self) -> None:
        """Say where the finished runs are, and how to see them. Those that had no folder get one in the cache."""
        if count := sum(rows is not None for rows in self._rows.values()):
            folder = self.folder or self.results().save(cache_dir() / "interrupted" / dated_name())
            notice(f"Interrupted after {count} of {len(self._rows)} runs. To go on, give {folder} as the folder `out`.")
            notice(f"To see the runs that were kept: wb.Results.load({str(folder)!r})")
        else:
            notice(f"Interrupted before any of the {len(self._rows)} runs had finished.")


@contextmanager
def open_journal(folder: Path | None, trials: list[Trial], meta: Meta) -> Iterator[Journal]:
    with sole_writer(folder) if folder else nullcontext():
        journal = Journal(folder, trials, meta)
        del trials  # each is freed once it has finished
        try:
            yield journal
        except KeyboardInterrupt as interrupt:
            journal.explain_interruption()
            shorten_traceback(interrupt)
            raise


def _resume(folder: Path, trials: list[Trial], meta: Meta) -> tuple[Results, list[Trial]]:
    """What the folder holds, less the failures to be tried again; and the trials that it lacks."""
    earlier = Results.load(folder)
    _settle_machine(earlier, trials, meta)
    asked = _case_keys(conform("runs", pd.DataFrame([trial.run for trial in trials])))
    held, is_ok = _case_keys(earlier.runs), earlier.runs["status"] == "ok"
    is_done = asked.isin(held[is_ok])
    if is_done.any():
        reused = earlier.runs[is_ok & held.isin(asked)]
        _require_same_effort(folder, reused, earlier.meta, meta["method"])
        _require_same_llama_bench(folder, reused, trials)
        notice(f"{folder} already holds {is_done.sum()} of these {len(asked)} runs; they are kept, not measured again")
    kept = earlier.select(run_id=list(earlier.runs["run_id"][is_ok | ~held.isin(asked)]))
    return kept, [trial for trial, done in zip(trials, is_done, strict=True) if not done]


def _require_same_effort(folder: Path, reused: pd.DataFrame, earlier: Meta, method: Meta) -> None:
    """Refuse to pass off runs as measured with other repeats, or another time limit, than they were."""
    if method["repeats"] is not None:
        others = [f"repeats {count}" for count in reused["repeats"].dropna() if count != method["repeats"]]
    else:
        others = []
        for benchmark in benchmarks_of(earlier, list(reused["run_id"])):
            before = benchmark["method"] if isinstance(benchmark.get("method"), dict) else {}
            if before.get("repeats") is not None:
                others.append(f"repeats {before['repeats']}")
            elif before.get("time_limit_s", method["time_limit_s"]) != method["time_limit_s"]:
                others.append(f"a time limit of {before['time_limit_s']} s")
    if others:
        raise WorkbenchError(
            f"{folder} already holds some of these runs, measured with {others[0]}; "
            "ask for the same to keep them, or choose another folder to measure them again"
        )


def _require_same_llama_bench(folder: Path, reused: pd.DataFrame, trials: list[Trial]) -> None:
    """Refuse to pass off one build's runs as another's."""
    builds = set(reused["build"][reused["engine"] == LLAMA_CPP])
    if builds - {"", *(trial.run.get("build") for trial in trials)}:
        raise WorkbenchError(
            f"{folder} already holds some of these runs, measured by another llama-bench; "
            "give that one to keep them, or choose another folder to measure them again"
        )
    if "" in builds:
        message = f"{folder} does not say which llama-bench measured its runs; if it was another, choose another folder"
        warnings.warn(message, WorkbenchWarning, stacklevel=2)


def _case_keys(runs: pd.DataFrame) -> pd.Series:
    settings = own_text.SETTING, replaying.SETTING
    cases = runs[CASE].assign(**{s: runs["settings"].str.extract(rf"\b{s}(\w+)", expand=False) for s in settings})
    return pd.Series([repr([*map(str, row)]) for row in cases.astype(object).itertuples(index=False)], dtype=str)


def _settle_machine(earlier: Results, trials: list[Trial], meta: Meta) -> None:
    """Use the longer name if old and new runs share a machine: a benchmark names only the GPUs that it uses."""
    now = trials[0].run["machine"]
    for name in earlier.runs["machine"].unique():
        short, long = sorted((name, now), key=len)
        if Counter(short.split(GPU_JOINER)) < Counter(long.split(GPU_JOINER)):
            earlier.runs["machine"] = earlier.runs["machine"].replace(short, long)
            for described in (earlier.meta, meta):
                described.get("hardware", {}).pop(short, None)
            for trial in trials:
                trial.run["machine"] = long
            return
