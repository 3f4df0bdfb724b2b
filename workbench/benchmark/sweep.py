"""`wb.bench`: measures every case, placements in turns, saving rows as they finish."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from ..common.device_names import CPU
from ..common.progress import Advance, notice, progress_bar
from ..decoder.budgets import Sizes
from ..errors import WorkbenchError, WorkbenchWarning, whole_number
from ..llamacpp.runner import find_llama_bench
from ..placement import Placement
from ..results import Results
from ..results.meta import combine
from ..routing import RoutingSource
from ..sources import Source
from .cases import Case, Counts, make_cases
from .conditions import describe_machine, versions
from .decoder_trial import DecoderTrial, Shared
from .journal import open_journal
from .llama_cpp_trial import LlamaCppTrial, build_digest
from .trial import ROUNDS, Effort, Trial


def bench(
    model: Source | Iterable[Source] | None,
    placements: Placement | str | Iterable[Placement | str] | None = None,
    prompt: Counts = 512,
    tokens: Counts = 128,
    depth: Counts = 0,
    context: int | None = None,
    batch: Counts | None = None,
    vram: Sizes = None,
    threads: Counts | None = None,
    repeats: int | None = None,
    mode: str = "replay",
    *,
    time_limit: float = 10.0,
    depth_fill: str | None = None,
    cold: bool = False,
    llama_bench: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    text: str | None = None,
    experts: RoutingSource | None = None,
) -> Results:
    """Time and profile the prefill of `prompt` tokens and the decode of `tokens`, at each depth.

    Every argument that takes a count, and `model`, also takes a list to sweep over. `placements` defaults
    to the CPU, a split (half the blocks on the GPU, or experts on the CPU) and the GPU. Without `repeats`, a
    case repeats until its noise settles or it has used `time_limit` seconds. A case that cannot run becomes
    a row with the reason.
    A placement that is a pasted command brings its context, batch and threads, and its model, wherever that
    argument is None. Otherwise the batch is 512, and the model SmolLM2-135M-Instruct.
    `depth_fill` is "random" or "prefill"; by default only a real model with experts gets the latter. With
    `cold`, the model is dropped from memory before each repeat.
    `text` takes the place of the built-in text, whose tokens are run; a model's routing depends on it.
    With `experts`, a trace or its file, the routers are made to choose as it did, and the runs are marked as replayed.
    With `llama_bench`, the path of that program, llama.cpp runs each case too. With `out`, rows are saved
    as they finish, and cases that the folder already holds are not measured again. If it holds them with other
    repeats or from another llama-bench, the call is refused.
    """
    effort = Effort(None if repeats is None else whole_number("repeats", repeats), time_limit)
    if not (isinstance(time_limit, int | float) and time_limit > 0):
        raise WorkbenchError(f"time_limit must be a positive number of seconds, not {time_limit!r}")
    if experts is not None and llama_bench is not None:
        raise WorkbenchError("llama.cpp cannot replay a trace, so it would not do the same work; leave out one of them")
    executable = None if llama_bench is None else find_llama_bench(llama_bench)
    cases = make_cases(
        model, placements, prompt, tokens, depth, context, batch, vram, threads, mode, depth_fill, cold, text, experts
    )
    if executable and text is not None:
        warnings.warn("llama-bench takes no text, so its runs are on random tokens", WorkbenchWarning, stacklevel=2)
    if mode == "eager" and len({case.placement for case in cases}) > 1:
        message = "eager mode is bound by launch cost, so it can rank placements wrongly; rank them in replay mode"
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    for placement, loaded in dict.fromkeys((case.placement, case.model) for case in cases) if progress else ():
        for note in placement.notes(loaded):
            notice(note)
    machine, meta = describe(cases)
    meta["method"] = {
        "repeats": effort.repeats,
        "time_limit_s": time_limit,
        "rounds": ROUNDS,
    }
    groups = _trials(cases, effort, executable, machine)

    folder = None if out is None else Path(out).expanduser()
    with open_journal(folder, [trial for trials in groups for trial in trials], meta) as journal:
        groups = [list(filter(journal.awaits, trials)) for trials in reversed(groups)]
        with progress_bar(ROUNDS * sum(map(len, groups)), progress) as advance:
            while groups:  # a group that is done frees its profiles and its snapshot
                for trial in _measure_in_turns(groups.pop(), advance):
                    journal.add(trial)
        return journal.save()


def describe(cases: list[Case]) -> tuple[str, dict[str, Any]]:
    """The machine's name, and what meta.json says of the machine, the models and the software."""
    gpus = {gpu for case in cases if case.placement.gpu_layers != 0 for gpu in case.placement.layer_gpus}
    gpus |= {rule.device for case in cases for rule in case.placement.rules}
    machine, hardware = describe_machine(sorted(gpus - {CPU}))
    models: dict[str, Any] = {}
    for model in dict.fromkeys(case.model for case in cases):
        facts = {
            "fingerprint": model.fingerprint,
            "architecture": model.architecture,
            "bytes": model.nbytes,
            "parameters": model.parameters,
            "random_weights": model.is_random,
        }
        models = combine(models, {model.name: facts})  # two files may have one name
    return machine, {
        "date": str(date.today()),
        "hardware": {machine: hardware},
        "models": models,
        "versions": versions(),
    }


def _trials(cases: list[Case], effort: Effort, executable: str | None, machine: str) -> list[list[Trial]]:
    groups: dict[object, tuple[Shared, list[Trial]]] = {}
    build = build_digest(executable) if executable else ""
    for case in cases:
        shared, trials = groups.setdefault(case.work, (Shared(), []))
        engines: list[Trial] = [DecoderTrial(case, effort, shared)]
        if executable:
            engines.append(LlamaCppTrial(replace(case, text=None), effort, executable, build))
        for trial in engines:
            trial.run["machine"] = machine
            trials.append(trial)
    return [trials for _, trials in groups.values()]


def _measure_in_turns(trials: list[Trial], advance: Advance) -> Iterator[Trial]:
    """Yield each trial as it ends. Each round visits them all, so a drift in the machine's speed touches all alike."""
    while active := [trial for trial in trials if trial.repeats_wanted()]:
        for trial in active:
            title = f"{trial.run['engine']}, {trial.case} (round {trial.rounds + 1})".removeprefix("workbench, ")
            advance(title, 0)
            trial.visit()
            left = max(ROUNDS - trial.rounds + 1, 0)
            advance(title, min(left, 1) if trial.repeats_wanted() else left)
            if not trial.repeats_wanted():
                yield trial
