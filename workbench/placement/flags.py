"""Reads llama.cpp's placement flags."""

import re
import shlex
from typing import Any

from ..device_names import CPU, device_name
from ..errors import PlacementError
from .rules import parse_rules

_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_OVERRIDE = ("-ot", "--override-tensor")
_KV_ON_CPU = ("-nkvo", "--no-kv-offload")
_DEVICE = ("-dev", "--device")
_KV_TYPE = ("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
_REFUSED = {
    ("-ts", "--tensor-split", "-sm", "--split-mode"): "a split over several GPUs",
    ("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"): "placing experts",
    ("-ncffn", "--n-cpu-ffn"): "this shorthand for -ot",
    ("-fit", "--fit"): "llama.cpp's own planner",
}


def parse_flags(text: str) -> dict[str, Any]:
    """Keyword arguments for Placement. As in llama.cpp, everything goes to the GPU unless -ngl says less."""
    words = _split(text)
    fields: dict[str, Any] = {"rules": ()}

    def argument(flag: str) -> str:
        if not words:
            raise PlacementError(f"placement {text!r}: {flag} needs a value")
        return words.pop(0)

    while words:
        flag = words.pop(0)
        if flag.startswith("-") and "=" in flag:
            flag, value = flag.split("=", 1)
            words.insert(0, value)
        if flag in _LAYERS:
            fields["gpu_layers"] = _layers(flag, argument(flag))
        elif flag in _OVERRIDE:
            fields["rules"] += tuple(parse_rules(argument(flag)))
        elif flag in _KV_ON_CPU:  # llama-bench writes it with a 0 or a 1
            fields["kv_on_cpu"] = words[:1] not in (["0"], ["1"]) or words.pop(0) == "1"
        elif flag in _DEVICE:
            fields["gpu"] = _device(flag, argument(flag))
        elif flag in _KV_TYPE:
            if (kv_type := argument(flag)).lower() != "f16":
                raise PlacementError(f"{flag} {kv_type}: only an f16 KV cache is supported")
        else:
            for flags, feature in _REFUSED.items():
                if flag in flags:
                    raise PlacementError(f"{flag}: {feature} is not supported")
            raise PlacementError(
                f"placement {text!r}: cannot read {flag!r}; use cpu, gpu, or llama.cpp's flags "
                "-ngl N, -ot REGEX=CPU, -nkvo and -dev CUDA0"
            )
    return fields


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""  # backslashes belong to the regexes
    try:
        words = list(lexer)
    except ValueError as error:
        raise PlacementError(f"placement {text!r}: {str(error).lower()}") from None
    if not words:
        raise PlacementError("the placement is empty; use cpu, gpu, or flags such as '-ngl 16'")
    return words


def _layers(flag: str, value: str) -> int | None:
    if value.lower() in ("all", "-1"):
        return None
    if not re.fullmatch("[0-9]{1,9}", value):
        raise PlacementError(f"{flag} takes a count of layers or 'all', not {value!r}")
    return int(value)


def _device(flag: str, value: str) -> str:
    if re.search("[,/]", value):
        raise PlacementError(f"{flag} {value}: a split over several GPUs is not supported")
    return CPU if value.lower() == "none" else device_name(value)
