"""The biases of experts, as in gpt-oss. llama.cpp adds each where it lies, even if its product was made elsewhere.

--cpu-moe takes them to the CPU, which is right until an expert cache makes the products on the GPU.
"""

from dataclasses import replace

from ..common.device_names import CPU
from ..model import Tensor
from ..opset import Experts, Op
from ..placement import Placement, Rule
from ..placement.rules import EXPERTS
from ..program import Program

_MATRICES = r"\.weight"


def biases_of(op: Op) -> list[Tensor]:
    if not (isinstance(op, Experts) and op.is_cacheable):
        return []
    return [projection.bias for projection in op.projections if projection.bias]


def has_expert_biases(program: Program) -> bool:
    return any(map(biases_of, program.ops))


def without_biases(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Return the rules, with those of --cpu-moe and --n-cpu-moe narrowed to the matrices."""
    return tuple(replace(rule, pattern=rule.pattern + _MATRICES) if _moves(rule, EXPERTS) else rule for rule in rules)


def with_biases(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Undo `without_biases`."""
    return tuple(
        replace(rule, pattern=rule.pattern.removesuffix(_MATRICES)) if _moves(rule, EXPERTS + _MATRICES) else rule
        for rule in rules
    )


def uncached(placement: Placement) -> Placement:
    """Return the placement without its expert cache, and so with the biases beside their matrices."""
    return replace(placement.without_expert_cache(), rules=with_biases(placement.rules))


def _moves(rule: Rule, ending: str) -> bool:
    return rule.device == CPU and rule.pattern.endswith(ending)
