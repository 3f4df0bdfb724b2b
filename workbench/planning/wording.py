"""A plan's answer in plain words, with units."""

from collections import Counter
from dataclasses import replace

from ..common.device_names import CPU
from ..common.display import counted
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.formatting import figure
from ..common.units import GIB, format_size
from ..errors import PlacementError
from ..hardware.ranges import basis
from ..opset.operands import KV_TYPES
from ..schedule.expert_cache import unusable_cache
from .budgets import Memory
from .candidates import Candidate, Pricer
from .engines import COST_MODELS
from .server import MODEL_KINDS
from .workload import Aim

_FASTER_BY = 1.5  # of the memory that is asked about
_WORTH_SAYING_PCT = 0.5


def speed_facts(pricer: Pricer, best: Candidate) -> dict[str, str]:
    """Return the speed in each engine; first in llama.cpp, which the printed command starts."""
    facts = {}
    for engine in (LLAMA_CPP, WORKBENCH):
        if engine == WORKBENCH and (obstacle := _obstacle_to_ours(pricer, best)):
            facts[f"predicted for {engine}"] = obstacle
            continue
        other = pricer if engine == pricer.costs.engine else pricer.for_engine(engine, best.threads)
        facts[f"predicted for {engine}"] = speed_in_words(other, other.price(best.placement, best.batch))
        if best.placement.moe_cache_mib and not other.cache_use(best.placement, best.batch):
            facts[f"predicted for {engine}"] += "; without the expert cache, which it has only with one GPU"
    return facts


def _obstacle_to_ours(pricer: Pricer, best: Candidate) -> str | None:
    server = pricer.problem.server
    if pricer.program.refusal:
        return "it cannot run this model"
    if not set(best.placement.kv_types) <= set(KV_TYPES):
        return "it cannot run this KV cache type"
    if server.projector or server.draft or server.loras:
        return "it has no projector, draft or LoRA"
    try:
        unusable_cache(pricer.program, best.placement)
    except PlacementError as error:
        return str(error)
    return None


def speed_in_words(pricer: Pricer, candidate: Candidate) -> str:
    work = pricer.problem.work
    soonest, latest = (rough(us / 1e6) for us in candidate.prompt_range_us)
    text = (
        f"{figure(candidate.tokens_per_s)} tokens/s ({rough(candidate.low_tokens_per_s)} to "
        f"{rough(candidate.high_tokens_per_s)}); first token after {rough(candidate.prompt.total_us / 1e6)} s "
        f"({soonest} to {latest}; {work.prompt:,}-token prompt)"
    )
    return f"{text}; {figure(candidate.time_us(work, Aim.REQUEST) / 1e6)} s in all" if work.aim == Aim.REQUEST else text


def rough(value: float) -> str:
    """Return two significant digits, or more of a whole number: a range supports no more."""
    return f"{value:,.0f}" if value >= 9.95 else f"{float(f'{value:.2g}'):g}"


def memory_fact(pricer: Pricer, best: Candidate, budget: Memory) -> str:
    cards = pricer.problem.machine.gpus
    in_ram = f"{format_size(best.ram_bytes)} of {format_size(budget.ram)} RAM"
    if not cards:
        return in_ram
    used = [f"{format_size(best.held.vram.get(gpu, 0))} of {format_size(size)}" for gpu, size in budget.vram.items()]
    in_vram = f"{' and '.join(used)} VRAM"
    if all(budget.vram[gpu] == card.spare_bytes for gpu, card in cards.items()):
        reserves = " and ".join(f"{card.reserved_bytes / GIB:.2f}" for card in cards.values())
        in_vram += f" ({reserves} GiB more is left for the desktop and the driver)"
    return f"{in_vram}, {in_ram}"


def cache_facts(pricer: Pricer, best: Candidate) -> dict[str, str]:
    """Return what the expert cache holds and should find, if there is one."""
    if (cache := pricer.cache_use(best.placement, best.batch)) is None:
        return {}
    basis = "simulated on the given routing" if pricer.problem.routing else "assumed"
    text = (
        f"{format_size(cache.nbytes)} for {cache.share:.0%} of the CPU's experts; {cache.hit_rate:.0%} hits ({basis})"
    )
    if cpu_share := best.placement.moe_cache_cpu_share:
        text += f"; the CPU computes {cpu_share:.0%} of the misses"
    return {"expert cache": text}


def server_facts(best: Candidate) -> dict[str, str]:
    """Return what the server holds beside the model, if anything."""
    sizes: Counter[tuple[str, str]] = Counter()
    for buffer in best.buffers:
        if buffer.kind not in (*MODEL_KINDS, "expert cache"):
            sizes[buffer.kind, "RAM" if buffer.device == CPU else "VRAM"] += buffer.bytes
    held = [f"{kind}: {format_size(nbytes)} of {memory}" for (kind, memory), nbytes in sizes.items()]
    return {"beside the model": "; ".join(held)} if held else {}


def settings_fact(best: Candidate) -> str:
    settings = f"{counted(best.threads, 'thread')}, batch {best.batch}"
    if not best.vram_bytes:
        return settings
    offload = best.placement.offload_batch
    settings += f", prefill offload from {offload} tokens" if offload else ", no prefill offload"
    return settings + (", the CPU's weights pinned" if best.placement.is_pinned else "")


def bottleneck_fact(pricer: Pricer, best: Candidate) -> str:
    times = best.token.by_resource(pricer.problem.machine.cpu.read_gb_per_s)
    shares = {resource: 100 * us / best.token.total_us for resource, us in times.items()}
    return ", ".join(f"{resource} {pct:.0f}%" for resource, pct in shares.items() if pct >= _WORTH_SAYING_PCT)


def help_fact(pricer: Pricer, best: Candidate, one_more_gib_pct: float) -> str:
    """Return what would speed the objective up, the most first. Other hardware is tried on the same placement."""
    machine = pricer.problem.machine
    upgrades = {"RAM with 50% more bandwidth": machine.what_if(ram_bandwidth=_FASTER_BY * machine.cpu.read_gb_per_s)}
    gains = {}
    if machine.gpu:
        gains["one more GiB of VRAM"] = one_more_gib_pct
    if machine.gpu and machine.link_gb_per_s and not machine.further_gpus:
        upgrades["a GPU with 50% more bandwidth"] = machine.what_if(_FASTER_BY * machine.gpu.read_gb_per_s)
        upgrades["a PCIe link twice as fast"] = replace(machine, link_gb_per_s=2 * machine.link_gb_per_s)
    if not machine.is_calibrated:
        rates = {dtype: _FASTER_BY * rate for dtype, rate in machine.cpu.matvec_gb_per_s.items()}
        cpu = replace(machine.cpu, matvec_gb_per_s=rates, peak_gflop_per_s=_FASTER_BY * machine.cpu.peak_gflop_per_s)
        upgrades["50% more cores"] = replace(machine, cpu=cpu)
    for name, upgraded in upgrades.items():
        gains[name] = 100 * (best.objective_us / pricer.objective_us_on(upgraded, best) - 1)
    ranked = sorted(gains.items(), key=lambda item: -item[1])
    return "; ".join(f"{name}: +{pct:.0f}%" for name, pct in ranked if pct >= _WORTH_SAYING_PCT) or "nothing"


def basis_fact(pricer: Pricer) -> str:
    machine = pricer.problem.machine
    if machine.is_calibrated and LLAMA_CPP not in machine.engines:
        return (
            f"{basis(COST_MODELS[WORKBENCH](machine))}; for llama.cpp, {COST_MODELS[LLAMA_CPP](machine).default_basis}"
        )
    return basis(pricer.costs)
