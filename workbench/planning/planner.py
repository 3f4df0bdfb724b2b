"""`wb.plan` and `wb.predict`: checks their arguments, and finds the machine and its budgets."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from ..calibration.local import has_gpu, installed_card_count, local_card, local_machine
from ..common.device_names import CPU
from ..common.display import printable
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.provenance import PREDICTED, Provenance, with_provenance
from ..common.units import parse_budget
from ..decoder.budgets import Sizes
from ..decoder.decoder import MAX_THREADS
from ..errors import UnsupportedError, WorkbenchError, WorkbenchWarning, whole_number
from ..hardware.machine import Machine
from ..llamacpp.apps import App, read_app
from ..llamacpp.builds import read_build
from ..llamacpp.commands import Command
from ..llamacpp.runner import Executable, find_llama_bench
from ..model import Model
from ..placement import Placement
from ..program import Program
from ..routing import ExpertCounts, ExpertTrace, RoutingSource, read_routing
from ..schedule.assign import assign
from ..sources import Source
from ..sources.outline import outline
from .budgets import listed_budgets, settle_budget
from .candidates import Problem
from .plans import Plan
from .programs import check_runs_here, program_to_plan
from .search import Search
from .server_options import ServerOptions
from .setups import Overrides, Setup, as_command, model_of, set_up, unused_flags
from .workload import BOTH, Workload, check_engine, warn_beyond_training

MachineSource = Machine | str | os.PathLike[str] | None

_USUAL_CONTEXT = 8192
_NAME_A_CARD = "name a card, as in --gpu 'RTX 3060' or Machine.describe, or a profile such as h100"


def plan(
    model: Source,
    vram: Sizes = None,
    context: int = 8192,
    depth: int | None = None,
    machine: MachineSource = None,
    *,
    ram: int | str | None = None,
    objective: str | None = None,
    prompt: int | None = None,
    reply: int = 256,
    kv_type: str = "f16",
    batch: int | None = None,
    threads: int | None = None,
    engine: str | None = None,
    llama_bench: Executable | None = None,
    gpu_bandwidth: float | None = None,
    ram_bandwidth: float | None = None,
    pcie_bandwidth: float | None = None,
    slots: int = 1,
    kv_unified: bool = False,
    swa_full: bool = False,
    mmproj: Source | None = None,
    draft: Source | None = None,
    loras: Source | Iterable[Source] | None = None,
    cache_ram: int | str | None = None,
    checkpoints: int | None = None,
    experts: RoutingSource | None = None,
    build: Executable | None = None,
    app: str | None = None,
) -> Plan:
    """Return the fastest placement within `vram` and `ram`, which default to what the machine has to spare.

    With several GPUs, `vram` is a list, or one size for each. Caches are sized for `context` and timed at `depth`.
    The objective is by default the time of a request, `prompt` and `reply` tokens, with the context half full.
    "total" is the same, but follows one request from depth 0, and "decode" is the reply's speed alone. `batch` and
    `threads` are chosen unless given. `machine` is from `Machine.describe`, or is a profile, its name or its file;
    by default this machine is calibrated, once. The bandwidths, in GB/s, extrapolate from it.
    `engine` is "workbench", "llama.cpp", or "both": a plan that either can run within the budget, priced for the
    workbench. The default is "llama.cpp" for a model that only it runs, for a described machine or with
    `llama_bench`, the path of that program, and otherwise "both".

    The rest describes llama-server, and is counted in the budgets and exported. `slots` divide the context unless
    `kv_unified`. `mmproj`, `draft` and `loras` are files, like `model`; the draft "mtp" is the model's own MTP blocks.
    `cache_ram` and `checkpoints` limit what it saves in RAM.

    `experts` is the model's routing, for an expert cache's hit rate: a trace, or the file of one or of an imatrix.
    `build` is the llama.cpp to write flags for: "current", "older" or its path. `app`, "lm-studio" or "ollama", limits
    the plan to that app's settings. Either of these two makes llama.cpp the default engine.
    """
    options = ServerOptions(slots, kv_unified, swa_full, mmproj, draft, loras, cache_ram, checkpoints)
    base = options.placed(Placement(kv_types=parse_kv_type(kv_type)))
    work = Workload.checked(context, depth, prompt, reply, objective, base.cache_streams)
    engine = None if engine is None else check_engine(engine, (BOTH, WORKBENCH, LLAMA_CPP))
    sizes, memory = listed_budgets(vram), None if ram is None else parse_budget(ram)
    batch = None if batch is None else whole_number("batch", batch)
    threads = None if threads is None else whole_number("threads", threads, most=MAX_THREADS)
    chosen_app = None if app is None else _app_for(app, base, engine)
    chosen_build = read_build(find_llama_bench(llama_bench) if build is None and llama_bench else build)
    chosen_build.check_cache_types(base.kv_types)
    loaded = outline(model)
    program = program_to_plan(loaded)  # a model that cannot be planned is refused before a minute of calibration
    server, _ = options.server(loaded)
    server = replace(server, suits_llama_bench=bool(llama_bench or app) or not chosen_build.has_expert_cache)
    routing = _routing_of(loaded, experts)
    if engine is None and (program.refusal or options.is_given or app or build):
        engine = LLAMA_CPP
    if engine != LLAMA_CPP:
        check_runs_here(loaded, program)
    warn_beyond_training(loaded, work.slot_context)
    if any(sizes) and machine is None and not has_gpu():
        _warn_of_no_gpu("this machine")
    profile = resolve_machine(machine, llama_bench).what_if(gpu_bandwidth, ram_bandwidth, pcie_bandwidth)
    if any(sizes) and machine is not None and profile.gpu is None:
        _warn_of_no_gpu(profile.title)
    if not sizes and machine is None and (card := local_card()):
        sizes = [card.available_bytes]
    profile, budget = settle_budget(profile, sizes, memory)
    if engine is None:
        engine = BOTH if profile.is_calibrated and llama_bench is None else LLAMA_CPP
    if engine != LLAMA_CPP:
        base.check_runs_here()
    problem = Problem(
        model=loaded,
        machine=profile,
        work=work,
        engine=engine,
        base=base,
        batch=batch,
        threads=threads,
        server=server,
        routing=routing,
        build=chosen_build,
        app=chosen_app,
        has_unplanned_gpus=machine is None and _leaves_out_installed_gpus(profile),
    )
    return Plan(Search(problem), budget, llama_bench)


def _app_for(name: str, base: Placement, engine: str | None) -> App:
    """Return the app, unless something was asked for that it has no setting for."""
    app = read_app(name)
    if engine not in (None, LLAMA_CPP):
        raise WorkbenchError(f"{app.title} runs llama.cpp, so a plan for it cannot be for the engine {engine}")
    if lacking := app.lacks(base, blocks=0):
        raise UnsupportedError(f"{app.title} has no setting for {', '.join(lacking)}")
    return app


def _routing_of(model: Model, experts: RoutingSource | None) -> ExpertTrace | ExpertCounts | None:
    if experts is None:
        return None
    routing = read_routing(experts)
    routing.check_fits(model)
    return routing


def _leaves_out_installed_gpus(machine: Machine) -> bool:
    if (count := installed_card_count()) <= max(len(machine.gpus), 1):
        return False
    message = f"this machine has {count} GPUs, and the plan is for the first; to use all, name each with --gpu"
    warnings.warn(message, WorkbenchWarning, stacklevel=3)
    return True


def predict(
    model: Source | None,
    placements: Placement | str | Iterable[Placement | str],
    context: int | None = None,
    depth: int | None = None,
    machine: MachineSource = None,
    *,
    prompt: int | None = None,
    batch: int | None = None,
    threads: int | None = None,
    engine: str | None = None,
    experts: RoutingSource | None = None,
) -> pd.DataFrame:
    """Return each placement's predicted speed with its range, time to the first token, memory and bottleneck.

    What is None comes from a pasted command, the model too; or else is a context of 8,192 and a batch of 512. The
    engine is the workbench's, or llama.cpp for its commands and for what only it runs. The column `assumed` says
    what had to be assumed. `experts` is as for `plan`.
    """
    overrides = Overrides(context, batch, threads, None if engine is None else check_engine(engine))
    several = [placements] if isinstance(placements, Placement | str) else placements
    commands = [as_command(placement) for placement in several]
    named = None if model is None else outline(model)
    models = [named or model_of(None, command) for command in commands]
    programs = {loaded: program_to_plan(loaded) for loaded in dict.fromkeys(models)}
    for loaded, program in programs.items():
        if overrides.engine == WORKBENCH:
            check_runs_here(loaded, program)
    routings = {loaded: _routing_of(loaded, experts) for loaded in programs}
    if context is not None:
        Workload.checked(context, depth, prompt, 0, "decode")

    def refuse_gpu_placements(owner: str) -> None:
        for loaded, command in zip(models, commands, strict=True):
            if _needs_gpu(programs[loaded], command):
                raise WorkbenchError(f"{owner} has no GPU; {_NAME_A_CARD}")

    if machine is None and not has_gpu():
        refuse_gpu_placements("this machine")
    profile = resolve_machine(machine, None)
    if profile.gpu is None:
        refuse_gpu_placements(profile.title)
    rows: dict[object, dict[str, object]] = {}
    for loaded, command in zip(models, commands, strict=True):
        setup = set_up(loaded, programs[loaded], command, overrides, _USUAL_CONTEXT, profile)
        warn_beyond_training(loaded, setup.placement.slot_context(setup.context))
        for message in [*unused_flags(command, model is not None, overrides), *setup.assumptions]:
            warnings.warn(printable(message), WorkbenchWarning, stacklevel=2)
        rows[str(setup.placement), setup] = _predicted_row(
            replace(setup, routing=routings[loaded]), profile, depth, prompt
        )
    names = "; ".join(dict.fromkeys(loaded.name for loaded in models))
    return with_provenance(pd.DataFrame(rows.values()), Provenance(PREDICTED, names, profile.title))


def _needs_gpu(program: Program, given: Command | Placement) -> bool:
    if isinstance(given, Command):
        return not given.fits and _needs_gpu(program, given.placement)
    return set(assign(program, given).devices) != {CPU}


def _predicted_row(setup: Setup, machine: Machine, depth: int | None, prompt: int | None) -> dict[str, object]:
    pricer, candidate = setup.priced(machine, depth, prompt)
    assumed = [
        *pricer.assumptions(candidate),
        *setup.assumptions,
        setup.fit_outcome,
        *setup.server.caveats(setup.placement),
    ]
    return {"candidate": str(setup.placement), **pricer.row(candidate), "assumed": "; ".join(filter(None, assumed))}


def resolve_machine(given: MachineSource, llama_bench: Executable | None) -> Machine:
    if given is None:
        return local_machine(llama_bench)
    return given if isinstance(given, Machine) else Machine.load(given)


def parse_kv_type(text: str) -> tuple[str, str]:
    key_type, _, value_type = str(text).lower().partition("/")
    return Placement(kv_types=(key_type, value_type or key_type)).kv_types


def _warn_of_no_gpu(owner: str) -> None:
    warnings.warn(f"{owner} has no GPU, so this plan uses none; {_NAME_A_CARD}", WorkbenchWarning, stacklevel=3)
