"""Reads llama.cpp's placement flags."""

import re
import shlex
from typing import Any

from ..device_names import CPU, device_name
from ..errors import PlacementError
from ..model.config import MAX_BLOCKS
from ..units import parse_size
from .rules import Rule, parse_rules

_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_OVERRIDE = ("-ot", "--override-tensor")
_KV_ON_CPU = ("-nkvo", "--no-kv-offload")
_DEVICE = ("-dev", "--device")
_KV_TYPE = {"-ctk": 0, "--cache-type-k": 0, "-ctv": 1, "--cache-type-v": 1}
_NO_OFFLOAD = ("-nopo", "--no-op-offload")
_EXPERTS, _DENSE_FFN = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps", r"\.ffn_(up|down|gate)\."
_FIRST_BLOCKS = {"-ncmoe": _EXPERTS, "--n-cpu-moe": _EXPERTS, "-ncffn": _DENSE_FFN, "--n-cpu-ffn": _DENSE_FFN}
_REFUSED = {
    ("-ts", "--tensor-split", "-sm", "--split-mode"): "a split over several GPUs",
    ("-fit", "--fit"): "llama.cpp's own planner",
}
PRESETS = {
    "cpu": "-ngl 0",
    "gpu": "-ngl all",
    "experts-cpu": "--cpu-moe",
    "attention": r"-ot \.ffn_|^output|^token_embd=CPU --headroom 200MiB",
    "gpu-f16": "-ot .=CUDA0:f16",
    "gpu-f32": "-ot .=CUDA0:f32",
    "streamed": "-ot .=CUDA0:stream",
    "naive": "-ngl 0 -ot .=CUDA0:naive",
}


def parse_flags(text: str) -> dict[str, Any]:
    """Keyword arguments for Placement. As in llama.cpp, everything goes to the GPU unless -ngl says less."""
    words = _split(text)
    if words[0].lower() in PRESETS:
        words[:1] = _split(PRESETS[words[0].lower()])
    fields: dict[str, Any] = {"rules": (), "kv_types": ["f16", "f16"]}

    def argument(flag: str) -> str:
        if not words:
            raise PlacementError(f"placement {text!r}: {flag} needs a value")
        return words.pop(0)

    def switch() -> bool:
        """llama-bench writes a 0 or a 1 after such a flag."""
        return words[:1] not in (["0"], ["1"]) or words.pop(0) == "1"

    while words:
        flag = words.pop(0)
        if flag.startswith("-") and "=" in flag:
            flag, value = flag.split("=", 1)
            words.insert(0, value)
        if flag in _LAYERS:
            fields["gpu_layers"] = _layers(flag, argument(flag))
        elif flag in _OVERRIDE:
            fields["rules"] += tuple(parse_rules(argument(flag)))
        elif flag in ("-cmoe", "--cpu-moe"):
            fields["rules"] += (Rule(_EXPERTS, CPU),)
        elif flag in _FIRST_BLOCKS:
            if blocks := "|".join(map(str, range(min(_count(flag, argument(flag)), MAX_BLOCKS)))):
                fields["rules"] += (Rule(rf"blk\.({blocks}){_FIRST_BLOCKS[flag]}", CPU),)
        elif flag in _KV_ON_CPU:
            fields["kv_on_cpu"] = switch()
        elif flag in _NO_OFFLOAD:
            fields |= {"offload_batch": None} if switch() else {}
        elif flag == "--offload-batch":
            fields["offload_batch"] = _count(flag, argument(flag))
        elif flag == "--headroom":
            fields["headroom"] = parse_size(argument(flag))
        elif flag in _DEVICE:
            fields["gpu"] = _device(flag, argument(flag))
        elif flag in _KV_TYPE:
            fields["kv_types"][_KV_TYPE[flag]] = argument(flag).lower()
        else:
            for flags, feature in _REFUSED.items():
                if flag in flags:
                    raise PlacementError(f"{flag}: {feature} is not supported")
            raise PlacementError(
                f"placement {text!r}: cannot read {flag!r}; use one of {', '.join(PRESETS)}, or llama.cpp's flags "
                "-ngl N, -ot REGEX=CPU, --cpu-moe, --n-cpu-moe N, --n-cpu-ffn N, -nkvo, -ctk, -ctv and -dev"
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
    return None if value.lower() in ("all", "-1") else _count(flag, value)


def _count(flag: str, value: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", value):
        raise PlacementError(f"{flag} takes a count, not {value!r}")
    return int(value)


def _device(flag: str, value: str) -> str:
    if re.search("[,/]", value):
        raise PlacementError(f"{flag} {value}: a split over several GPUs is not supported")
    return CPU if value.lower() == "none" else device_name(value)
