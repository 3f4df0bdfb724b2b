"""`wb.choose`: which quant to download and which upgrade to buy, as the best plan for each model on each machine."""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import product
from typing import Any

import pandas as pd

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.progress import progress_bar
from ..common.units import format_size, parse_budget
from ..decoder.budgets import Sizes
from ..errors import ModelError, UnsupportedError, WorkbenchError
from ..hardware import Machine
from ..hardware.machine import shipped_machines
from ..llamacpp.export import environment, shell_line
from ..model import Model
from ..model.outline import Outline
from ..placement import Placement
from ..program import Program
from ..sources import Source
from ..sources.outline import outline, repository_outlines
from .budgets import Memory, listed_budgets, settle_budget
from .candidates import Problem
from .planner import MachineSource, parse_kv_type, resolve_machine
from .programs import program_to_plan
from .search import Search
from .workload import BOTH, Workload, check_engine, warn_beyond_training

_MOST_PAIRS = 500
_COLUMNS = [
    "model", "model_bytes", "bits_per_weight", "machine", "vram_budget_bytes", "status", "predicted_tokens_per_s",
    "predicted_low_tokens_per_s", "predicted_high_tokens_per_s", "predicted_first_token_s", "weights_on_gpu_pct",
    "predicted_vram_bytes", "predicted_ram_bytes", "predicted_bottleneck", "flags", "context", "depth", "prompt",
    "engine", "rests_on", "reason", "source", "assumed",
]  # fmt: skip


def choose(
    models: Source | Iterable[Source],
    machines: MachineSource | Iterable[MachineSource] = None,
    context: int = 8192,
    depth: int | None = None,
    *,
    vram: Sizes = None,
    ram: int | str | None = None,
    objective: str | None = None,
    prompt: int | None = None,
    reply: int = 256,
    kv_type: str = "f16",
    engine: str = LLAMA_CPP,
    progress: bool = True,
) -> pd.DataFrame:
    """Return a row with the best plan for each model on each machine. The other arguments are as for `plan`.

    `hf:OWNER/REPO` stands for every quant in that repository, of which only the headers are read. A machine may
    also be a card's name, or several joined by "+". A pair that cannot be planned has its `status` and `reason`, and
    no figures.
    """
    work = Workload.checked(context, depth, prompt, reply, objective)
    engine, base = check_engine(engine, (BOTH, WORKBENCH, LLAMA_CPP)), Placement(kv_types=parse_kv_type(kv_type))
    if engine != LLAMA_CPP:
        base.check_runs_here()
    sizes, memory = listed_budgets(vram), None if ram is None else parse_budget(ram)
    loaded = [model for source in _several("models", models) for model in _outlines(source)]
    settled = [settle_budget(_machine(given), sizes, memory) for given in _several("machines", machines)]
    if len(loaded) * len(settled) > _MOST_PAIRS:
        raise WorkbenchError(
            f"{len(loaded)} models on {len(settled)} machines are over the limit of {_MOST_PAIRS} plans"
        )
    for model in loaded:
        warn_beyond_training(model, work.context)
    rows, program_of = [], lru_cache(1)(program_to_plan)  # a model's plans share their schedules
    with progress_bar(len(loaded) * len(settled), progress) as advance:
        for model, (machine, budget) in product(loaded, settled):
            advance(f"Planning {model.name}", 0)
            problem = Problem(model, machine, work, engine, base)
            rows.append(_pair_columns(problem, budget.total_vram) | _best_plan(problem, budget, program_of))
            advance(f"Planning {model.name}", 1)
    counts = dict.fromkeys(["predicted_vram_bytes", "predicted_ram_bytes"], "Int64")
    texts = dict.fromkeys(["predicted_bottleneck", "flags", "rests_on", "reason", "assumed"], "")
    return pd.DataFrame(rows, columns=_COLUMNS).astype(counts | dict.fromkeys(texts, object)).fillna(texts)


def _several(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise WorkbenchError(f"{name} is an empty list")
    return values


def _outlines(source: Source) -> list[Model]:
    if isinstance(source, str) and re.fullmatch("hf:[^/:]+/[^/:]+", source):
        return repository_outlines(source)
    return [outline(source)]


def _machine(given: MachineSource) -> Machine:
    if not isinstance(given, str) or given.strip().lower() in shipped_machines():
        return resolve_machine(given, None)
    is_file = given.endswith(".json") or os.path.isfile(os.path.expanduser(given))
    return Machine.load(given) if is_file else Machine.describe(gpu=given)


def _pair_columns(problem: Problem, vram: int) -> dict[str, Any]:
    model = problem.model
    return {
        "model": model.name,
        "model_bytes": model.nbytes,
        "bits_per_weight": 8 * model.nbytes / max(model.parameters, 1),
        "machine": problem.machine.title,
        "vram_budget_bytes": vram,
        "context": problem.work.context,
        "depth": problem.work.decode_depth,
        "prompt": problem.work.prompt,
        "engine": problem.engines[0],
        "source": model.source if isinstance(model, Outline) else str(model.path),
    }


def _best_plan(problem: Problem, budget: Memory, program_of: Callable[[Model], Program]) -> dict[str, Any]:
    try:
        search = Search(problem, program_of(problem.model))
    except (UnsupportedError, ModelError) as error:
        return {"status": "unsupported", "reason": str(error)}
    found = search.solved(budget)
    if not found:
        needed = format_size(search.cpu_alone().ram_bytes)
        reason = (
            f"it needs about {needed}, and there is {budget.vram_in_words} of VRAM and {format_size(budget.ram)} of RAM"
        )
        return {"status": "out_of_memory", "reason": reason}
    best = found[0]
    weights = [buffer for buffer in best.buffers if buffer.kind == "weight" and buffer.layer is not None]
    on_gpu = sum(buffer.bytes for buffer in weights if buffer.device != CPU)
    cached = sum(buffer.bytes for buffer in best.buffers if buffer.kind == "expert cache")
    return search.pricer.row(best) | {
        "status": "ok",
        "weights_on_gpu_pct": 100 * min(1.0, (on_gpu + cached) / sum(buffer.bytes for buffer in weights)),
        "flags": shell_line(problem.arguments(best), environment(best.placement)),
    }


def distinct_parts(machines: pd.Series) -> tuple[str, pd.Series]:
    """Return what all these machines' names share, and for each the rest, which tells it from the others."""
    parts = machines.map(lambda name: re.split(r" on | \+ |, ", name))
    shared = [part for part in parts.iloc[0] if all(part in others for others in parts)]
    return ", ".join(shared), parts.map(lambda own: ", ".join(part for part in own if part not in shared))
