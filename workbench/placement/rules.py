"""Tensor overrides: llama.cpp's `-ot REGEX=DEVICE`."""

import re
from dataclasses import dataclass

from ..device_names import CPU, device_name, llama_cpp_name
from ..errors import PlacementError

# A rule ends at its device, so the commas of a regex such as \d{1,2} do not split it.
_RULE = re.compile(r"(.+?)=(\w+(?::\d+)?)(?::(\w+))?(?:[,;]|$)")


# How a GPU holds a weight: as it is in the file, dequantised, copied on each use, or copied with each use's
# activations and no overlap.
RESIDENCIES = ("resident", "f16", "f32", "stream", "naive")


@dataclass(frozen=True)
class Rule:
    """Tensors in whose name `pattern` is found go to `device`."""

    pattern: str
    device: str
    residency: str = "resident"

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", device_name(self.device))
        if self.residency not in RESIDENCIES or (self.device == CPU and self.residency != "resident"):
            raise PlacementError(f"-ot: a GPU's residency is one of {', '.join(RESIDENCIES)}; {self} is not")
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError) as error:
            raise PlacementError(f"-ot: {self.pattern!r} is not a regular expression ({error})") from None

    def matches(self, tensor: str) -> bool:
        return re.search(self.pattern, tensor) is not None

    def __str__(self) -> str:
        target = llama_cpp_name(self.device)
        return f"{self.pattern}={target}" + (f":{self.residency}" if self.residency != "resident" else "")


def parse_rules(text: str) -> list[Rule]:
    """Rules joined by `,` as for llama-server, or by `;` as for llama-bench."""
    rules: list[Rule] = []
    at = 0
    while at < len(text) or not rules:
        match = _RULE.match(text, at)
        if not match:
            raise PlacementError(f"-ot: cannot read {text[at:]!r}; a rule is REGEX=CPU or REGEX=CUDA0")
        rules.append(Rule(match[1], match[2], (match[3] or "resident").lower()))
        at = match.end()
    return rules
