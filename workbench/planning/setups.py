"""A Setup: a model with all the settings that one placement, or one pasted command, runs it with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..common.device_names import CPU
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.units import GIB
from ..decoder.decoder import MAX_CONTEXT, MAX_THREADS
from ..errors import ModelError, WorkbenchError, whole_number
from ..hardware import Machine
from ..llamacpp.auto_fit import filled_split, fitted_context, fitted_placement
from ..llamacpp.buffers import GAPS, LATE_BUFFERS
from ..llamacpp.commands import ALL_THREADS, TRAINED_CONTEXT, Command, read_command
from ..llamacpp.expert_cache import refused_expert_cache
from ..model import Model
from ..opset.operands import KV_TYPES
from ..placement import Placement
from ..program import Program
from ..routing import ExpertCounts, ExpertTrace
from ..schedule import Buffer, Schedule
from ..schedule.expert_cache import unusable_cache
from ..sources import Source
from ..sources.outline import outline
from .candidates import USUAL_BATCH, Candidate, Pricer, Problem
from .engines import engine_buffers, vram_by_gpu
from .schedules import fused_schedule
from .server import Server
from .server_options import ServerOptions
from .workload import Workload

# The parts of a command that a Setup takes, by their roles.
_SERVER_ROLES = ("fit", "mmproj", "draft", "loras", "cache_ram", "checkpoints")


@dataclass(frozen=True)
class Setup:
    model: Model
    program: Program = field(compare=False)
    placement: Placement
    context: int
    batch: int
    threads: int | None  # None for those that decode fastest
    engine: str
    server: Server
    assumptions: tuple[str, ...] = ()
    fit_outcome: str = ""  # what --fit is expected to choose
    routing: ExpertTrace | ExpertCounts | None = field(default=None, compare=False)

    @cached_property
    def schedule(self) -> Schedule:
        return fused_schedule(self.program, self.placement, self.context, self.batch, self.engine)

    def buffers(self, machine: Machine | None) -> list[Buffer]:
        return engine_buffers(self.schedule, self.engine, machine, self.server, self.model)

    def priced(self, machine: Machine, depth: int | None, prompt: int | None) -> tuple[Pricer, Candidate]:
        """Return the prediction for one stream, with the pricer that made it."""
        work = Workload.checked(self.context, depth, prompt, 0, "decode", self.placement.cache_streams)
        problem = Problem(
            self.model, machine, work, self.engine, self.placement, self.batch, self.threads, self.server, self.routing
        )
        pricer = Pricer(problem, self.program)
        return pricer, pricer.price(self.placement, problem.usual_batch)


@dataclass(frozen=True)
class Overrides:
    """What a caller gives beside a placement. Each wins over a pasted command's, unless it is None."""

    context: int | None = None
    batch: int | None = None
    threads: int | None = None
    engine: str | None = None
    server: ServerOptions = field(default_factory=ServerOptions)

    def __post_init__(self) -> None:
        for name, most in (("context", MAX_CONTEXT), ("batch", MAX_CONTEXT), ("threads", MAX_THREADS)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), most=most))


def as_command(given: Placement | str) -> Command | Placement:
    return read_command(given, strict=False) if isinstance(given, str) else Placement.parse(given)


def model_of(given: Source | None, command: Command | Placement) -> Model:
    """Return the model that is given, or else the pasted command's."""
    if given is not None:
        return outline(given)
    if not isinstance(command, Command) or command.model is None:
        raise WorkbenchError("name a model, or paste a command that has -m or -hf")
    try:
        return outline(command.model)
    except ModelError as error:
        raise ModelError(f"the pasted command's model cannot be opened, so name one yourself: {error}") from error


def unused_flags(command: Command | Placement, is_model_given: bool, overrides: Overrides) -> list[str]:
    """Return warnings about the parts of a pasted command that a Setup leaves out."""
    if not isinstance(command, Command):
        return []
    used = [name for name in ("context", "batch", "threads") if getattr(overrides, name) is None]
    if not is_model_given:
        used.append("model")
    if command.flash_attention is not False:
        used.append("flash_attention")
    return replace(command, fits=False).caveats([*used, *_SERVER_ROLES])


def set_up(
    model: Model,
    program: Program,
    given: Command | Placement,
    overrides: Overrides,
    usual_context: int,
    machine: Machine | None,
    vram: Mapping[str, int] | None = None,
) -> Setup:
    """Return what `given` comes to. llama.cpp divides and fits by each GPU's `vram`, by default its spare."""
    command = given if isinstance(given, Command) else None
    placement = overrides.server.placed(given.placement if isinstance(given, Command) else given)
    server, assumptions = overrides.server.server(model, command)
    context = overrides.context or _pasted_context(model, command, placement) or usual_context
    threads = overrides.threads or (command.threads if command else None)
    setup = Setup(
        model=model,
        program=program,
        placement=placement,
        context=whole_number("the context", context, most=MAX_CONTEXT),
        batch=overrides.batch or (command.batch if command else None) or USUAL_BATCH,
        threads=None if threads in (None, ALL_THREADS) else whole_number("threads", threads, most=MAX_THREADS),
        engine=overrides.engine or _engine(program, placement, server, command, overrides),
        server=server,
        assumptions=tuple(assumptions),
    )
    cards = machine.gpus if machine else {}
    spare = vram or {gpu: card.spare_bytes for gpu, card in cards.items()}
    setup = _spread(setup, spare, may_spread=command is not None and command.may_spread)
    if setup.engine == WORKBENCH and (reason := unusable_cache(program, setup.placement)):
        uncached = setup.placement.without_expert_cache()
        setup = replace(setup, placement=uncached, assumptions=(*setup.assumptions, reason))
    if setup.engine == LLAMA_CPP and (refused := refused_expert_cache(program, setup.placement)):
        setup = replace(setup, assumptions=(*setup.assumptions, f"llama.cpp will not start: {refused}"))
    if command is None:
        return setup
    fits_context = command.fits_context and overrides.context is None and command.program is not None
    if not (command.fits or fits_context):
        return setup
    if machine is None or machine.gpu is None or placement.gpu == CPU:
        return _assumed_to_fit(setup, command.fits, fits_context, has_machine=machine is not None)
    gpus = setup.placement.layer_gpus
    rooms = [spare.get(gpu, max(spare.values())) for gpu in gpus]  # a machine's only card goes by any name
    targets = {
        gpu: room - margin for gpu, room, margin in zip(gpus, rooms, command.fit_margins(len(gpus)), strict=True)
    }
    return _fitted(setup, command, fits_context, machine, targets)


def _spread(setup: Setup, spare: Mapping[str, int], may_spread: bool) -> Setup:
    """Left to itself llama.cpp uses all GPUs, and without -ts it divides the layers by their free memory."""
    placement = setup.placement
    if may_spread and setup.engine == LLAMA_CPP and len(spare) > 1:
        placement = replace(placement, gpus=tuple(spare))
    if placement.tensor_split or not placement.gpus:
        return setup
    if len(spare) < 2:
        return replace(setup, assumptions=(*setup.assumptions, "without -ts, the GPUs are taken to be equally large"))
    return replace(setup, placement=placement.with_shares({gpu: round(size / GIB, 2) for gpu, size in spare.items()}))


def _pasted_context(model: Model, command: Command | None, placement: Placement) -> int | None:
    """Without -c, llama-server gives each of its caches the context that the model was trained for."""
    if command is None or (command.context is None and not command.is_server):
        return None
    if command.context not in (None, TRAINED_CONTEXT):
        return command.context
    trained = model.metadata.integer(f"{model.architecture}.context_length", 0, least=0)
    return min(trained * (placement.cache_streams if command.fits_context else 1), MAX_CONTEXT) or None


def _engine(
    program: Program, placement: Placement, server: Server, command: Command | None, overrides: Overrides
) -> str:
    """The workbench's, unless something shows that llama.cpp is meant."""
    is_pasted = command is not None and (command.program is not None or command.fits)
    holds_more = overrides.server.is_given or server.projector or server.draft or server.loras
    only_llama_cpp = program.refusal or not set(placement.kv_types) <= set(KV_TYPES)
    return LLAMA_CPP if is_pasted or holds_more or only_llama_cpp else WORKBENCH


def _assumed_to_fit(setup: Setup, fits_weights: bool, fits_context: bool, has_machine: bool) -> Setup:
    assumptions = []
    if fits_weights and has_machine:  # it has no GPU
        setup = replace(
            setup, placement=replace(setup.placement, gpu_layers=0, gpu=CPU, gpus=(), tensor_split=(), label="")
        )
    elif fits_weights:
        assumptions.append(
            "llama.cpp would choose what goes on the GPU itself (--fit); with no machine named, everything is "
            "assumed to fit there"
        )
    if fits_context:
        assumptions.append(
            f"without -c, the context is taken as the model's trained {setup.context:,}, which --fit shortens if "
            "memory is short"
        )
    return replace(setup, assumptions=(*setup.assumptions, *assumptions))


def _fitted(setup: Setup, command: Command, fits_context: bool, machine: Machine, targets: dict[str, int]) -> Setup:
    def on_gpus(placement: Placement, context: int) -> list[Buffer]:
        buffers = replace(setup, placement=placement, context=context, engine=LLAMA_CPP).buffers(machine)
        return [b for b in buffers if b.device != CPU and b.name not in (*LATE_BUFFERS, GAPS)]  # a best guess

    def vram_bytes(placement: Placement, context: int) -> int:
        return sum(buffer.bytes for buffer in on_gpus(placement, context))

    def fits(placement: Placement) -> bool:
        return all(size <= targets[gpu] for gpu, size in vram_by_gpu(on_gpus(placement, context)).items())

    def filled(placement: Placement) -> Placement:
        if not placement.gpus or not placement.gpu_layers or fits(placement):
            return placement
        split = split_by_bytes(placement, setup.program.blocks, on_gpus(placement, context), targets)
        return replace(placement, tensor_split=split)

    placement, context, chosen = setup.placement, setup.context, []
    if fits_context:
        least = command.fit_least_context * placement.cache_streams
        context = fitted_context(least, context, placement, sum(targets.values()), vram_bytes)
        chosen.append(f"a context of {context:,}")
    if command.fits:
        whole = replace(placement, gpu_layers=setup.program.blocks + 1) if placement.gpus else placement
        placement, in_words = fitted_placement(whole, setup.program, lambda trial: fits(filled(trial)))
        placement = filled(placement)
        chosen.append(in_words)
    about = "about " if placement.gpus else ""
    return replace(
        setup, placement=placement, context=context, fit_outcome=f"--fit should choose {about}{' and '.join(chosen)}"
    )


def split_by_bytes(
    placement: Placement, blocks: int, buffers: Iterable[Buffer], vram: Mapping[str, int]
) -> tuple[int, ...]:
    """Return the -ts that fills each GPU's `vram`, from the `buffers` of the placement as it is."""
    sizes, rooms = [], {gpu: vram[gpu] for gpu in placement.gpus}
    for buffer in buffers:
        if buffer.device not in rooms:
            continue
        if buffer.kind in ("weight", "kv", "state"):
            sizes.append((buffer.layer, buffer.bytes))
        else:
            rooms[buffer.device] -= buffer.bytes
    return filled_split(placement, blocks, sizes, list(rooms.values()))
