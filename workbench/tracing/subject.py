"""The process that nsys watches."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nvtx
import pandas as pd

from ..benchmark.cases import Case
from ..benchmark.passes import ProfiledPass, refill_cache, warm_up, warming_routing
from ..benchmark.trial import failure_columns
from ..errors import WorkbenchError
from ..profile import timers
from ..results import Results
from .nsys import CAPTURE_RANGE

RUN_PREFIX = "run "


@dataclass(frozen=True)
class Order:
    cases: list[Case]  # which differ only in phase, tokens and depth
    runs: list[dict[str, Any]]  # the first columns of each one's row
    folder: Path  # for the results


def failed_runs(runs: list[dict[str, Any]], error: Exception) -> Results:
    return Results({"runs": pd.DataFrame(runs).assign(**failure_columns(error))})


def main(path: str) -> None:
    order: Order = pickle.loads(Path(path).read_bytes())
    try:
        results = _run(order)
    except WorkbenchError as error:
        results = failed_runs(order.runs, error)
    results.save(order.folder)


def _run(order: Order) -> Results:
    # Deepest first: each later depth is then a rewind, and the capture holds no filling of caches.
    work = sorted(zip(order.cases, order.runs, strict=True), key=lambda pair: -pair[0].depth)
    deepest = work[0][0]
    with deepest.open() as decoder:

        def fill() -> None:
            decoder.reset()
            if deepest.depth and deepest.depth_fill == "prefill":
                decoder.prefill(deepest.ids()[0])
            else:
                decoder.fill_random(deepest.depth)

        fill()
        timers.state.capture = object()
        with timers.record():
            for case, _ in work:
                case.check()
                warm_up(decoder, case, case.ids()[1])
        timers.state.capture = None
        fill()
        with timers.recording_into(None):
            refill_cache(decoder, warming_routing(decoder, deepest))
        timers.state.capture = object()  # a new one, so that each stage announces its ops again
        passes = []
        with nvtx.annotate(CAPTURE_RANGE):
            for case, run in work:
                ids = case.ids()[1]
                with nvtx.annotate(RUN_PREFIX + run["run_id"]):
                    passes.append(ProfiledPass.take(decoder, case, ids))
        memory = decoder.memory()
    parts = []
    for (_, run), taken in zip(work, passes, strict=True):
        columns, tables = taken.rows(memory)
        rows = {name: table.assign(run_id=run["run_id"]) for name, table in tables.items()}
        parts.append(Results({"runs": pd.DataFrame([{**run, **columns, "status": "ok"}]), **rows}))
    return Results.concat(parts)
