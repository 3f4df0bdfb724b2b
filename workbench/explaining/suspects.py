"""The usual reasons for a slow llama-server, each with the flags that remove it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..common.device_names import CPU
from ..common.display import counted
from ..common.units import GIB, MIB, ceil_div, format_size
from ..llamacpp.commands import ALL_THREADS, FIT_MARGIN, Command
from ..llamacpp.costs import PINNING_RESERVE
from ..llamacpp.editing import Changes
from ..llamacpp.expert_biases import biases_of, without_biases
from ..llamacpp.known_flags import BENCH
from ..planning.candidates import USUAL_BATCH
from ..planning.engines import total_bytes
from . import from_log
from .situation import Situation

_SYSTEM_RAM = 2 * GIB
_UNUSED_FROM = 512 * MIB
_LARGE_BATCH, _TINY_BATCH = 2048, 128
_CPU_SHARE = 0.05  # of a token's time, from which the threads matter


@dataclass(frozen=True)
class Suspect:
    """Unless it `is_certain`, it counts only where its changes are predicted to gain."""

    cause: str
    evidence: str
    changes: Changes = field(default_factory=dict)
    fills_gpu: bool = False  # its remedy is to put as much on the GPU as fits
    takes_vram: bool = False
    is_certain: bool = False
    is_severe: bool = False  # it can cost many times the speed, which the cost model does not price


# Each looks at a command that has the remedies of those before it.
Detector = Callable[[Situation, Command], Iterator[Suspect]]


def _uses_gpu(situation: Situation, command: Command) -> bool:
    if (situation.log and from_log.has_no_gpu(situation.log)) or (situation.machine and not situation.machine.gpu):
        return False
    return command.sees_gpu


def no_gpu(situation: Situation, command: Command) -> Iterator[Suspect]:
    if situation.machine is None or situation.machine.gpu is None:
        return
    if situation.log and from_log.has_no_gpu(situation.log):
        evidence = "the log lists no GPU: this build of llama.cpp may lack CUDA, or cannot reach the driver"
        yield Suspect("no GPU in use", evidence, is_certain=True, is_severe=True)
    elif not command.sees_gpu:
        yield Suspect("no GPU in use", "the command hides the GPU from llama.cpp", is_certain=True, is_severe=True)


def dead_rules(situation: Situation, command: Command) -> Iterator[Suspect]:
    model, placement = situation.model, command.placement
    if model is None:
        return
    matches = placement.matches(model.tensors)
    if not (dead := [rule for rule, names in matches if not names]):
        return
    typed = command.typed_rules
    changes: dict[str, str | None] = {}
    if any(rule in typed for rule in dead):
        joiner = ";" if command.program == BENCH else ","
        changes["-ot"] = joiner.join(str(rule) for rule in typed if rule not in dead) or None
    evidence = [text for text in placement.warnings(model) if any(str(rule) in text for rule in typed)]
    if any(rule not in typed for rule in dead) and situation.program:
        flags = ("--n-cpu-ffn",) if situation.program.has_experts else ("--cpu-moe", "--n-cpu-moe")
        for flag in filter(command.has, flags):
            changes[flag] = None
            evidence.append(f"{flag} takes no tensor of this model")
    if changes:
        if len(dead) == len(matches) and not command.has("-ngl") and command.is_server:
            evidence.append("it also keeps --fit from placing the model")
        overflows = (situation.room(command) or 0) < 0
        yield Suspect("a rule that matches nothing", "; ".join(evidence), changes, is_certain=True, is_severe=overflows)


def spilled_vram(situation: Situation, command: Command) -> Iterator[Suspect]:
    room, log = situation.room(situation.command), situation.log
    failures = [each for each in log.failures if each.is_out_of_memory and each.device != CPU] if log else []
    if not _uses_gpu(situation, command):
        return
    if failures:
        evidence = f"llama.cpp ran out of VRAM: {failures[0].message}"
    elif room is not None and room < 0:
        evidence = (
            f"it needs {format_size(-room)} more VRAM than is free. On Windows the driver then keeps some in RAM, "
            "which is many times slower; elsewhere llama.cpp stops"
        )
    elif log and from_log.is_overdrawn(log):
        evidence = "the log's buffers exceed the card's memory, so the driver keeps some in RAM"
    else:
        return
    is_known_to_overflow = room is not None and room < 0
    yield Suspect("spilled VRAM", evidence, fills_gpu=is_known_to_overflow, is_certain=True, is_severe=True)


def paging(situation: Situation, command: Command) -> Iterator[Suspect]:
    ram, needed = situation.ram, situation.ram_needed(command)
    if ram is None or needed + min(_SYSTEM_RAM, ram // 16) <= ram:
        return
    evidence = (
        f"the CPU's weights and caches take {format_size(needed)} of the {_ram_in_words(situation)}, so weights are "
        "read from disk again and again, until more is on the GPU, the quant is smaller or the RAM larger"
    )
    unpinned = dict.fromkeys(filter(command.has, ("-lm", "--no-mmap", "--mlock", "-dio")))
    changes = unpinned if command.placement.is_pinned else {}
    has_room = _uses_gpu(situation, command) and (situation.room(command) or 0) >= _UNUSED_FROM
    yield Suspect("paging", evidence, changes, fills_gpu=has_room, is_certain=True, is_severe=True)


def _ram_in_words(situation: Situation) -> str:
    is_assumed = (
        situation.machine and "ram" in situation.machine.assumed and not (situation.log and situation.log.ram_bytes)
    )
    return f"{format_size(situation.ram or 0)} of RAM" + (" that were assumed" if is_assumed else "")


def threads(situation: Situation, command: Command) -> Iterator[Suspect]:
    machine, logical = situation.machine, situation.log.threads_available if situation.log else None
    cores = machine.cpu.cores if machine and "cores" not in machine.assumed else None
    count = logical if command.threads == ALL_THREADS else command.threads
    if situation.can_predict:
        token = situation.predicted(command).candidate.token
        if token.cpu_us < _CPU_SHARE * token.total_us:
            return
    waiting = "threads that share a core, or run on efficiency cores, make all the others wait"
    fix: Changes = {"-t": cores}  # without the flag, llama.cpp takes the performance cores
    if count and logical and count > logical:
        evidence = f"{count} threads take turns on {counted(logical, 'logical CPU')}, and all wait for each"
        yield Suspect("too many threads", evidence, fix, is_certain=True, is_severe=True)
    elif count and cores and count > cores:
        evidence = f"{count} threads on {counted(cores, 'performance core')}: {waiting}"
        yield Suspect("too many threads", evidence, fix, is_certain=True, is_severe=count > 2 * cores)
    elif command.threads == ALL_THREADS and (not cores or not logical or logical > cores):
        yield Suspect("too many threads", f"it takes every logical CPU: {waiting}", fix, is_certain=True)
    elif count and cores and count < cores:
        yield Suspect("too few threads", f"{counted(count, 'thread')} on {cores} performance cores", fix)


def block_left_behind(situation: Situation, command: Command) -> Iterator[Suspect]:
    blocks = situation.blocks
    if blocks and command.placement.gpu_layers == blocks and _uses_gpu(situation, command):
        evidence = f"-ngl {blocks} counts the head, so the first of the {blocks} blocks stays on the CPU"
        changes = {"-ngl": situation.all_layers}
        has_room = situation.fits(command.changed(changes))
        yield Suspect("a block left behind", evidence, changes, takes_vram=True, is_certain=has_room)


def cache_on_cpu(situation: Situation, command: Command) -> Iterator[Suspect]:
    if command.placement.kv_on_cpu and _uses_gpu(situation, command):
        evidence = "-nkvo keeps the KV cache in RAM, where every token has to reach it"
        changes = {"-nkvo": None}
        has_room = situation.fits(command.changed(changes))
        yield Suspect("a cache on the CPU", evidence, changes, takes_vram=True, is_certain=has_room)


def unused_vram(situation: Situation, command: Command) -> Iterator[Suspect]:
    room = situation.room(command)
    if room is None or room < _UNUSED_FROM or not _uses_gpu(situation, command):
        return
    if not situation.can_predict and not _log_has_blocks_on_cpu(situation):
        return
    evidence = f"{format_size(room)} of VRAM stays free while weights are on the CPU"
    if not command.fits and situation.can_predict and not command.placement.rules:
        if changes := situation.filling_with_blocks(command):
            yield Suspect("unused VRAM", evidence, changes)
    elif not command.fits:
        yield Suspect("unused VRAM", evidence, fills_gpu=True)
    elif command.fit_margin_bytes > FIT_MARGIN:
        yield Suspect("unused VRAM", evidence, {"-fitt": None}, takes_vram=True)


def _log_has_blocks_on_cpu(situation: Situation) -> bool:
    """Whether its GPU holds less of the model than all but an embedding."""
    loaded = situation.log.model if situation.log else None
    if loaded is None or not loaded.buffers:
        return False
    is_partial = (loaded.gpu_layers or 0) < (loaded.total_layers or 0)
    return is_partial or ((loaded.decode_splits or 0) > 2 and not situation.command.placement.kv_on_cpu)


def attention_on_cpu(situation: Situation, command: Command) -> Iterator[Suspect]:
    program, layers = situation.program, command.placement.gpu_layers
    if (
        program
        and program.has_experts
        and layers is not None
        and layers < program.blocks
        and _uses_gpu(situation, command)
    ):
        left = counted(program.blocks + 1 - max(layers, 1), "block")
        evidence = (
            f"-ngl {layers} leaves the attention of {left} on the CPU. "
            "A token reads all of that, but few of the experts, so those should leave the GPU first"
        )
        yield Suspect("whole blocks on the CPU", evidence, fills_gpu=True)


def biases_on_cpu(situation: Situation, command: Command) -> Iterator[Suspect]:
    placement, program = command.placement, situation.program
    if not (program and placement.moe_cache_mib and situation.can_predict) or placement.moe_cache_cpu_share:
        return
    nbytes = sum(bias.nbytes for op in program.ops for bias in biases_of(op) if placement.rule_for(bias.name))
    rules, smaller_mib = without_biases(placement.rules), placement.moe_cache_mib - ceil_div(nbytes, MIB)
    if nbytes and rules != placement.rules and smaller_mib > 0:
        evidence = "the cache makes the experts' products on the GPU, and each goes to the CPU and back for its bias"
        changes: Changes = {
            **dict.fromkeys(filter(command.has, ("--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn"))),
            "-ot": ",".join(map(str, rules)),
            "--moe-cache-mib": smaller_mib,
        }
        yield Suspect("biases on the CPU", evidence, changes)


def slow_expert_cache(situation: Situation, command: Command) -> Iterator[Suspect]:
    if command.placement.moe_cache_mib and situation.can_predict:
        evidence = "each miss of the expert cache crosses the PCIe link, which costs more here than the hits save"
        changes = dict.fromkeys(filter(command.has, ("--moe-cache-mib", "--moe-cache-cpu-share")))
        yield Suspect("an expert cache that loses", evidence, changes, fills_gpu=True)


def unpinned_weights(situation: Situation, command: Command) -> Iterator[Suspect]:
    if command.placement.is_pinned or not _uses_gpu(situation, command):
        return
    if not situation.can_predict and not (_log_has_blocks_on_cpu(situation) or command.placement.rules):
        return
    if situation.ram is not None and situation.ram_needed(command) + PINNING_RESERVE > situation.ram:
        return
    is_older = situation.log.model.has_mmap_switch if situation.log else command.has("--mlock") or command.has("--mmap")
    evidence = "the CPU's weights are mapped from the file, so a prompt sends them to the GPU through a second copy"
    if is_older:
        yield Suspect("unpinned weights", evidence, {"--no-mmap": True})
    else:
        yield Suspect("unpinned weights", f"{evidence} (older builds spell the remedy --no-mmap)", {"-lm": "none"})


def small_batch(situation: Situation, command: Command) -> Iterator[Suspect]:
    batch = command.batch or USUAL_BATCH
    is_streaming = situation.setup(command).schedule.offloaded is not None if situation.can_predict else False
    sends_weights = is_streaming or (batch < USUAL_BATCH and _uses_gpu(situation, command) and command.placement.rules)
    better = _LARGE_BATCH if sends_weights and situation.can_predict else USUAL_BATCH
    if batch >= better:
        return
    work = "sends the CPU's weights to the GPU" if sends_weights else "reads the weights"
    changes = {"-ub": better, "-b": better} if command.logical_batch < better else {"-ub": better}
    evidence = f"a prompt {work} once for every {batch} tokens"
    yield Suspect("a small batch", evidence, changes, takes_vram=True, is_certain=batch < _TINY_BATCH)


def saved_prompts(situation: Situation, command: Command) -> Iterator[Suspect]:
    if situation.ram is None or situation.model is None:
        return
    buffers, needed = situation.buffers(command), situation.ram_needed(command)
    growth, spare = total_bytes(buffers, on_gpu=False) - needed, situation.ram - _SYSTEM_RAM - needed
    if spare <= 0 or growth <= spare:
        return
    changes: dict[str, int] = {}
    if command.cache_ram_bytes and command.cache_ram_bytes > spare // 2:
        changes["--cache-ram"] = spare // 2 // (256 * MIB) * 256
    checkpoints = sum(buffer.bytes for buffer in buffers if buffer.kind == "checkpoints")
    if checkpoints > spare // 2:
        changes["--ctx-checkpoints"] = command.checkpoints * (spare // 2) // checkpoints
    evidence = (
        f"the prompt cache and the checkpoints can grow to {format_size(growth)}, where {format_size(spare)} of the "
        f"{_ram_in_words(situation)} is spare; then the server pages"
    )
    yield Suspect("paging later on", evidence, changes, is_certain=True)


DETECTORS: tuple[Detector, ...] = (
    no_gpu,
    dead_rules,
    spilled_vram,
    threads,
    paging,
    block_left_behind,
    cache_on_cpu,
    unused_vram,
    attention_on_cpu,
    unpinned_weights,
    biases_on_cpu,
    slow_expert_cache,
    small_batch,
    saved_prompts,
)
