"""A model's forward pass as a flat list of ops. Knows nothing of devices or timers."""

from collections.abc import Callable

from ..errors import UnsupportedError
from ..model import Model
from . import llama
from .builder import Builder, Program

__all__ = ["ARCHITECTURES", "Program", "build_program"]

ARCHITECTURES: dict[str, Callable[[Builder], Program]] = {
    "llama": llama.llama,
    "qwen2": llama.qwen,
    "qwen3": llama.qwen,
    "qwen3moe": llama.qwen,
}


def build_program(model: Model) -> Program:
    if model.architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{model.name}: architecture {model.architecture!r} is not supported; {', '.join(ARCHITECTURES)} are"
        )
    return ARCHITECTURES[model.architecture](Builder(model))
