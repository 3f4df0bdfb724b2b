"""`wb.footprint`: the memory that a placement needs, from the header alone."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import fields, replace

import pandas as pd

from ..common.display import printable
from ..common.engines import LLAMA_CPP
from ..errors import WorkbenchWarning
from ..hardware.machine import Machine
from ..llamacpp.commands import Command
from ..placement import Placement
from ..schedule import Buffer
from ..sources import Source
from .programs import program_to_size
from .server_options import ServerOptions
from .setups import Overrides, as_command, model_of, set_up, unused_flags
from .workload import check_engine, warn_beyond_training

_USUAL_CONTEXT = 4096


def footprint(
    model: Source | None = None,
    placement: Placement | str = "gpu",
    context: int | None = None,
    batch: int | None = None,
    machine: Machine | str | os.PathLike[str] | None = None,
    engine: str | None = None,
    *,
    slots: int | None = None,
    kv_unified: bool | None = None,
    swa_full: bool | None = None,
    mmproj: Source | None = None,
    draft: Source | None = None,
    loras: Source | Iterable[Source] | None = None,
    cache_ram: int | str | None = None,
    checkpoints: int | None = None,
) -> pd.DataFrame:
    """One row per buffer: device, kind, layer, name and bytes. Needs no GPU, and reads or downloads no weights.

    What is not given comes from a pasted command, or else is a context of 4,096 and a batch of 512. The options of a
    server are as for `plan`. Scratch is that of `engine`: "workbench", or "llama.cpp", which is the default for its
    commands and for what only it can run. The CUDA context is that of `machine`, to which --fit is also emulated.
    `attrs` has the `placement`, `context`, `batch` and `engine` that were sized, and in `unknown` what is assumed.
    """
    options = ServerOptions(slots, kv_unified, swa_full, mmproj, draft, loras, cache_ram, checkpoints)
    overrides = Overrides(context, batch, None, None if engine is None else check_engine(engine), options)
    given = as_command(placement)
    profile = machine if machine is None or isinstance(machine, Machine) else Machine.load(machine)
    loaded = model_of(model, given)
    program = program_to_size(loaded)
    setup = set_up(loaded, program, given, overrides, _USUAL_CONTEXT, profile)
    warn_beyond_training(loaded, setup.placement.slot_context(setup.context))
    unknown, messages = list(program.assumptions), unused_flags(given, model is not None, overrides)
    if program.refusal:
        is_llama_cpp_meant = overrides.engine == LLAMA_CPP or (isinstance(given, Command) and given.program)
        if not is_llama_cpp_meant:
            unknown.append("the workbench's scratch memory is unknown, so llama.cpp's is shown")
        setup = replace(setup, engine=LLAMA_CPP)
        messages.append("; ".join([f"sized for llama.cpp, as it cannot be run here ({program.refusal})", *unknown]))
    for message in [*messages, *setup.assumptions]:
        warnings.warn(printable(message), WorkbenchWarning, stacklevel=2)
    table = pd.DataFrame(map(vars, setup.buffers(profile)), columns=[field.name for field in fields(Buffer)])
    table = table.astype({"layer": "Int64", "bytes": "int64"})
    table.attrs.update(
        unknown=[*unknown, *setup.assumptions],
        engine=setup.engine,
        placement=setup.placement,
        context=setup.context,
        batch=min(setup.batch, setup.context),
        fit=setup.fit_outcome,
    )
    return table
