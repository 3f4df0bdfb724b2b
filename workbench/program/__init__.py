"""A model's forward pass as a flat list of ops. Knows nothing of devices or timers."""

from collections.abc import Callable

from ..errors import UnsupportedError
from ..model import Model
from . import deepseek, delta_net, gemma, gpt_oss, granite, llama, nemotron, qwen4
from .builder import Builder, Program

__all__ = ["ARCHITECTURES", "Program", "build_program"]

ARCHITECTURES: dict[str, Callable[[Builder], Program]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen,
    "qwen3": llama.qwen,
    "qwen3moe": llama.qwen,
    "qwen3vl": llama.qwen,
    "qwen3vlmoe": llama.qwen,
    "mistral3": llama.mistral3,
    "phi3": llama.phi3,
    "minimax-m2": llama.minimax_m2,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek2": deepseek.deepseek2,
    "glm4moe": deepseek.glm4moe,
    "qwen3next": delta_net.qwen_hybrid,
    "qwen35": delta_net.qwen_hybrid,
    "qwen35moe": delta_net.qwen_hybrid,
    "qwen4exp": qwen4.qwen4exp,
    "nemotron_h": nemotron.nemotron_h,
    "nemotron_h_moe": nemotron.nemotron_h,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "granite": granite.granite,
    "granitemoe": granite.granite,
}


def build_program(model: Model) -> Program:
    """Return the model's forward pass, or refuse by name what would make its logits wrong."""
    if model.architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{model.name}: architecture {model.architecture!r} is not supported; {', '.join(ARCHITECTURES)} are"
        )
    builder = Builder(model)
    _refuse_generic_variants(builder)
    return ARCHITECTURES[model.architecture](builder)


def _refuse_generic_variants(b: Builder) -> None:
    """Refuse the keys that change llama.cpp's results and that no architecture's function here reads."""
    if any(key.startswith("prism.hadamard.") for key in b.metadata):
        raise b.refusal("weights stored under a Hadamard rotation (prism.hadamard.*)")
    if not b.flag("attention.causal", True):
        raise b.refusal("attention in both directions (attention.causal is false)")
    if b.flag("classifier_free_guidance", False):
        raise b.refusal("classifier_free_guidance")
    if b.config.predictors and not any(name.startswith("blk.0.") for name in b.model.tensors):
        raise b.refusal("only its NextN blocks")
    if b.model.architecture in ("gemma3", "gpt-oss"):
        usual = {
            "attention.key_length_swa": b.config.head_size,
            "attention.value_length_swa": b.config.value_size,
            "rope.dimension_count_swa": b.config.rope.dims,
        }
        for key, length in usual.items():
            if b.integer(key, length, least=0) != length:
                raise b.refusal(f"other lengths in its windowed blocks ({key})")
