"""Recorded examples, which stand in for what cannot be measured here. Each is announced, and marked in its plots."""

from dataclasses import replace

import pandas as pd

from ..common.device_names import CPU
from ..common.provenance import EXAMPLE, Provenance, in_words, provenance_of, with_provenance
from ..common.shipped import EXAMPLES
from ..results import Results
from ..routing import ExpertTrace
from ..tracing import Trace
from .experiments import used_gpu
from .output import Note, show

_NO_GPU = "Nothing ran on a GPU here"


def _announce(table: pd.DataFrame, why: str) -> None:
    line = f"{why}, so this example stands in. It is not your model on your machine, and no setting changes it."
    show(Note(in_words(provenance_of(table)), (line,)))


def or_example(results: Results, name: str) -> Results:
    """Return `results` if any of its runs used a GPU, or else announce and return the recorded example `name`."""
    if used_gpu(results):
        return results
    example = Results.load(EXAMPLES / name).labelled(EXAMPLE)
    _announce(example.runs, _NO_GPU)
    return example


def cache_run(results: Results) -> Results | None:
    """Return the first run that used an expert cache, or say that there is none."""
    if len(results.expert_cache):
        return results.select(run_id=results.expert_cache["run_id"].iloc[0])
    show(Note("No run used an expert cache", tuple(results.failures)))
    return None


def example_capture(mode: str, own: Trace | None = None) -> Trace | None:
    """Announce and return the recorded capture in this mode, unless one's `own` has a GPU's kernels."""
    if own is not None and len(own.kernels):
        return None
    trace = Trace.load(EXAMPLES / f"trace-{mode}")
    assert trace.results is not None
    results = trace.results.labelled(EXAMPLE)
    _announce(results.runs, "No GPU was captured here")
    return replace(trace, results=results)


def example_ops(name: str, own: pd.DataFrame) -> pd.DataFrame | None:
    """Announce and return the recorded table `name` of the op lab, unless one's `own` has rows from a GPU."""
    if ((own["device"] != CPU) & (own["status"] == "ok")).any():
        return None
    table = with_provenance(pd.read_csv(EXAMPLES / f"{name}.csv"), Provenance(EXAMPLE))
    _announce(table, _NO_GPU)
    return table


def example_routing() -> ExpertTrace:
    """Announce and return a real model's routing on prose."""
    trace = ExpertTrace.load(EXAMPLES / "routing.npz")
    line = f"Random weights do not choose as trained ones do, so here is real routing: {trace.source}."
    show(Note(in_words([Provenance(EXAMPLE, trace.model_name)]), (line, "It is not your model.")))
    return trace
