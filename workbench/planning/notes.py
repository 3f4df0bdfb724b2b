"""What the reader of a plan should know beside its figures, as sentences."""

from ..common.display import sentence
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.formatting import figure
from ..common.units import format_size
from ..llamacpp.buffers import refused_cache_types
from ..llamacpp.builds import CURRENT
from ..llamacpp.commands import CACHE_RAM, CHECKPOINTS
from ..llamacpp.expert_biases import with_biases
from ..llamacpp.slow_paths import slow_attention
from .budgets import Memory
from .candidates import Candidate, Pricer
from .server import checkpoint_bytes


def plan_notes(pricer: Pricer, best: Candidate, budget: Memory) -> list[str]:
    problem, program, machine = pricer.problem, pricer.program, pricer.problem.machine
    notes = []
    if program.refusal:
        notes.append(f"The workbench cannot run this model: {program.refusal}.")
    notes += map(sentence, [*pricer.assumptions(best), *problem.server.caveats(best.placement)])
    if machine.extrapolated:
        notes.append("These figures are extrapolated: no such machine was measured.")
    if (excess := best.ram_bytes - machine.cpu.memory_bytes) > 0:
        disk = machine.disk_gb_per_s
        cost = f", up to {figure(excess / disk / 1e9)} s for each pass over it" if disk else ""
        notes.append(f"The machine is {format_size(excess)} short of RAM. Paging that in is not priced{cost}.")
    if best.batch < problem.usual_batch:
        notes.append("The batch was lowered to save VRAM. For longer prompts, plan with their length as --prompt.")
    if best.vram_bytes and len(machine.gpus) > 1:
        notes += _several_gpus(pricer, best)
    if problem.engine != WORKBENCH:
        notes += _in_llama_cpp(pricer, best, budget)
    return notes


def _several_gpus(pricer: Pricer, best: Candidate) -> list[str]:
    app, cards = pricer.problem.app, pricer.problem.machine.gpus
    if app:
        return [f"{app.title} divides a model among GPUs by itself, so this plan is for one card."]
    notes = ["CUDA0, CUDA1 and so on are the cards in the order given. Compare it with `llama-server --list-devices`."]
    if idle := [card.name for gpu, card in cards.items() if gpu not in best.held.vram]:
        notes.append(f"Using the {' or the '.join(dict.fromkeys(idle))} as well would gain nothing.")
    return notes


def _in_llama_cpp(pricer: Pricer, best: Candidate, budget: Memory) -> list[str]:
    problem, placement = pricer.problem, best.placement
    schedule, notes = pricer.schedule(placement, best.batch, LLAMA_CPP), []
    if refused := refused_cache_types(schedule):
        notes.append(f"llama.cpp will not start with these cache types: {refused}.")
    if best.vram_bytes:
        notes += [
            sentence(f"{slow}, which is not priced") for slow in slow_attention(pricer.program, placement.kv_types)
        ]
    if placement.rules != with_biases(placement.rules):
        notes.append("The -ot rule leaves the experts' biases on the GPU. With --cpu-moe, the cache would be slower.")
    is_build_assumed = problem.build == CURRENT and problem.build.path is None and not problem.app
    if is_build_assumed and (placement.is_pinned or placement.moe_cache_mib):
        notes.append("These flags are for the current llama.cpp. If yours rejects one, give its path as --build.")
    growth = CACHE_RAM if problem.server.cache_ram_bytes is None else 0
    if problem.server.checkpoints is None:
        growth += CHECKPOINTS * placement.slots * checkpoint_bytes(schedule)
    if growth and not problem.app and best.ram_bytes + growth > budget.ram:
        notes.append(
            f"llama-server's prompt cache and checkpoints can grow to {format_size(growth)}, and only "
            f"{format_size(budget.ram - best.ram_bytes)} of RAM is left. Limit them with --cache-ram and --checkpoints."
        )
    return notes
