"""Checks a winner's VRAM with llama-fit-params, which knows llama.cpp's compute buffers where we estimate them."""

from dataclasses import replace

from ..common.engines import LLAMA_CPP, WORKBENCH
from ..errors import WorkbenchError
from ..llamacpp.buffers import LATE_BUFFERS
from ..llamacpp.fit_params import asked_memory
from .budgets import Memory
from .candidates import Candidate, Problem
from .engines import MARGIN, vram_by_gpu
from .search import Search
from .workload import Aim

_ATTEMPTS = 3
_REPORTED_KINDS = ("weight", "kv", "state", "scratch", "expert cache")


def checked_candidates(search: Search, budget: Memory, aim: Aim) -> tuple[list[Candidate], str]:
    """Return the search's candidates, and a sentence on the check of the first if it could be made.

    If llama.cpp needs more than was estimated, search again with that much less.
    """
    problem, lowered = search.problem, budget
    found = search.solved(budget, aim)
    for _ in range(_ATTEMPTS):
        if not found or not found[0].vram_bytes or problem.engine == WORKBENCH:
            return found, ""
        try:
            needed = _needed_in_llama_cpp(search, found[0])
        except WorkbenchError as error:
            return found, f"The VRAM is only estimated: {error}"
        if needed is None:
            return found, ""
        excess = {gpu: size - budget.vram[gpu] for gpu, size in needed.items() if size > budget.vram[gpu]}
        if not excess:
            return found, "llama-fit-params confirms that this fits the VRAM."
        less = {gpu: min(lowered.vram[gpu], found[0].needed.vram[gpu]) - excess[gpu] for gpu in excess}
        lowered = replace(lowered, vram=lowered.vram | less)
        found = search.solved(lowered, aim)
    return found, "llama-fit-params found more VRAM in use than was estimated, again and again; leave a wide margin."


def _needed_in_llama_cpp(search: Search, candidate: Candidate) -> dict[str, int] | None:
    """Return its figures for each GPU, with our own for all that it does not count; None if it is not at hand."""
    problem: Problem = search.problem
    path = problem.model.path if problem.model.is_local else None
    if problem.build.path is None or (asked := asked_memory(problem.build, path, problem.arguments(candidate))) is None:
        return None
    if not candidate.held.vram.keys() <= asked.keys():
        raise WorkbenchError("llama-fit-params does not see this plan's GPUs")
    buffers = search.pricer.buffers(candidate.placement, candidate.batch, LLAMA_CPP)
    unreported = vram_by_gpu(b for b in buffers if b.kind not in _REPORTED_KINDS or b.name in LATE_BUFFERS)
    # Its compute buffer may be that of a whole batch's logits. Then only what it has beyond them can be checked.
    logits = search.pricer.batch_logits_bytes(candidate)
    estimated = vram_by_gpu(b for b in buffers if b.kind == "scratch" and b.name not in LATE_BUFFERS)
    needed = {}
    for gpu, size in unreported.items():
        model, context, compute = asked[gpu]
        compute = min(compute, max(estimated[gpu], compute - logits[gpu]))
        needed[gpu] = model + context + compute + size + MARGIN[LLAMA_CPP]
    return needed
