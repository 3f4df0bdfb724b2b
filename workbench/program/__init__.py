"""A model's forward pass as a flat list of ops. Knows nothing of devices or timers."""

from collections.abc import Callable

from ..errors import UnsupportedError
from ..model import Model
from . import deepseek, delta_net, gemma, gpt_oss, llama
from .builder import Builder, Program

__all__ = ["ARCHITECTURES", "Program", "build_program"]

ARCHITECTURES: dict[str, Callable[[Builder], Program]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen,
    "qwen3": llama.qwen,
    "qwen3moe": llama.qwen,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek2": deepseek.deepseek2,
    "glm4moe": deepseek.glm4moe,
    "qwen3next": delta_net.qwen_hybrid,
    "qwen35": delta_net.qwen_hybrid,
    "qwen35moe": delta_net.qwen_hybrid,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
}


def build_program(model: Model) -> Program:
    if model.architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{model.name}: architecture {model.architecture!r} is not supported; {', '.join(ARCHITECTURES)} are"
        )
    return ARCHITECTURES[model.architecture](Builder(model))
