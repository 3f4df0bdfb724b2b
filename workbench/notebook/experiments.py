"""The placements and the small experiments that the notebooks fit to whichever model they are given."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

from .. import sources
from ..benchmark.cases import default_placements
from ..benchmark.conditions import describe_machine
from ..benchmark.journal import dated_name
from ..benchmark.own_text import first_tokens
from ..calibration.local import local_card
from ..common.device_names import CPU, FIRST_GPU
from ..common.progress import progress_bar
from ..common.provenance import EXAMPLE, MEASURED, SIMULATED, Provenance, with_provenance
from ..common.units import MIB
from ..decoder import Decoder
from ..errors import WorkbenchError, whole_number
from ..hardware import Machine
from ..model import Model
from ..placement import Placement
from ..planning import predict
from ..results import Results
from ..routing import ExpertTrace
from ..routing.base import check_share
from ..sources import Source
from ..tracing import Trace, nsys, trace
from .output import Note, show

_QUANTS = ("Q3_K_M", "Q4_K_M", "Q6_K")
_POLICIES = ("fixed", "llama.cpp", "workbench", "optimum")
_CACHE_SHARES = (0.1, 0.25, 0.5, 0.75)


def load(source: Source) -> Model:
    """Open a model as `wb.load` does. Offline, the default model becomes a random one of its shape."""
    return sources.load_default() if source == sources.DEFAULT_MODEL else sources.load(source)


def this_machine(placement: Placement | str = CPU) -> str:
    """Return the name that a benchmark of this placement would give the machine."""
    return describe_machine([] if Placement.parse(placement).gpu_layers == 0 else [FIRST_GPU])[0]


def splits(model: Model) -> list[str]:
    """Return the CPU, two ways to split the model, and the GPU. The first split moves whole blocks."""
    blocks = model.config.blocks
    weights_only = "experts-cpu" if model.config.experts else f"--n-cpu-ffn {blocks}"
    return ["cpu", f"-ngl {blocks // 2 + 1}", weights_only, "gpu"]


def expert_placements(model: Model, share: float) -> list[str]:
    """Return all experts on the CPU, and three ways to hold `share` of them in VRAM."""
    experts = sum(tensor.nbytes for name, tensor in model.tensors.items() if name.endswith("_exps.weight"))
    if not experts:
        raise WorkbenchError(f"{model.name} has no experts; name a mixture of experts, such as random:tiny-moe")
    blocks = model.config.blocks
    on_gpu, cache_mib = max(round(check_share(share) * blocks), 1), max(round(share * experts / MIB), 1)
    whole_blocks = [f"-ngl {on_gpu + 1}", f"--n-cpu-moe {blocks - on_gpu}"]
    return ["experts-cpu", *whole_blocks, f"--cpu-moe --moe-cache-mib {cache_mib}"]


def used_gpu(results: Results) -> bool:
    return bool((results.runs["vram_peak_bytes"].fillna(0) > 0).any())


def mixed_run(results: Results) -> Results:
    """Return the first run that computed on both devices or, failing that, the first that has figures."""
    account = results.account()
    if account.empty:
        raise WorkbenchError("no run has figures: " + "; ".join(results.failures))
    is_mixed = (account["gpu_compute_us"] > 0) & (account["cpu_compute_us"] > 0.05 * account["wall_us"])
    return results.select(run_id=account["run_id"].iloc[int(is_mixed.argmax())])


def predict_skipped(
    results: Results, model: Model, machine: Machine, experts: ExpertTrace | None = None
) -> pd.DataFrame | None:
    """Return the placements' predicted decode on `machine`, if some of them were skipped for want of a GPU."""
    runs = results.runs
    if not (runs["status"] == "skipped").any():
        return None
    context, depth = int(runs["context"].max()), int(runs["depth"].min())
    return predict(
        model, list(runs["placement"].unique()), context, depth, machine, engine="workbench", experts=experts
    )


def capture(model: Model, placement: str | None, mode: str, folder: str | os.PathLike[str]) -> Trace | None:
    """Capture three tokens in a new folder inside `folder`, or say how to get nsys.

    The placement is by default a split, and the CPU where there is no GPU.
    """
    try:
        nsys.find_nsys()
    except WorkbenchError as error:
        show(Note("Nothing was captured", (str(error),)))
        return None
    placement = placement or (default_placements(model)[1] if local_card() else CPU)
    found = trace(model, placement, 0, 3, mode=mode, out=Path(folder, f"trace-{mode}-{dated_name()}"))
    return replace(found, results=found.results and found.results.labelled(MEASURED))


def record_routing(model: Model, text: str | None, tokens: int) -> ExpertTrace:
    """Return the experts that the text's first tokens choose, on the CPU. Without a text it is the benchmarks' own."""
    text = files("workbench.benchmark").joinpath("text.txt").read_text("utf-8") if text is None else text
    ids = first_tokens(model, text, whole_number("tokens", tokens))
    with (
        Decoder(model, CPU, len(ids), batch=1) as decoder,
        decoder.record_experts() as routing,
        progress_bar(len(ids)) as advance,
    ):
        for token in ids:
            decoder.step(token, copy=False)
            advance("Recording the routing", 1)
    return routing


def hit_rates(routing: ExpertTrace, is_example: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return how often each expert was chosen, and the hit rates of caches that a quarter of the trace warms."""
    counts = routing.counts().counts
    blocks, experts = np.indices(counts.shape).reshape(2, -1)
    use = pd.DataFrame({"layer": np.array(routing.blocks)[blocks], "expert": experts, "tokens": counts.ravel()})
    rates = routing.hit_rates(_CACHE_SHARES, _POLICIES, warm_up=len(routing) // 4)
    subject = f"{routing.model_name}, {len(routing):,} tokens"
    if is_example:
        source = Provenance(EXAMPLE, subject)
        return with_provenance(use, source), with_provenance(rates, source)
    measured = Provenance(MEASURED, subject, this_machine())
    return with_provenance(use, measured), with_provenance(rates, Provenance(SIMULATED, subject))


def quants(model: Source | Iterable[Source]) -> list[Source]:
    """Return the files to choose among: a list as it is, and a random shape without a quant in three."""
    if isinstance(model, str) and re.fullmatch("random:[^:]+", model):
        return [f"{model}:{quant}" for quant in _QUANTS]
    return [model] if isinstance(model, str | os.PathLike | Model) else list(model)
