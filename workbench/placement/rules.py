"""Tensor overrides: llama.cpp's `-ot REGEX=DEVICE`."""

import re
from dataclasses import dataclass

from ..device_names import CPU, device_name
from ..errors import PlacementError

# A rule ends at its device, so the commas of a regex such as \d{1,2} do not split it.
_RULE = re.compile(r"(.+?)=([\w:]+)(?:[,;]|$)")


@dataclass(frozen=True)
class Rule:
    """Tensors in whose name `pattern` is found go to `device`."""

    pattern: str
    device: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", device_name(self.device))
        try:
            re.compile(self.pattern)
        except (re.error, OverflowError) as error:
            raise PlacementError(f"-ot: {self.pattern!r} is not a regular expression ({error})") from None

    def matches(self, tensor: str) -> bool:
        return re.search(self.pattern, tensor) is not None

    def __str__(self) -> str:
        return f"{self.pattern}={'CPU' if self.device == CPU else self.device.upper().replace(':', '')}"


def parse_rules(text: str) -> list[Rule]:
    """Rules joined by `,` as for llama-server, or by `;` as for llama-bench."""
    rules: list[Rule] = []
    at = 0
    while at < len(text) or not rules:
        match = _RULE.match(text, at)
        if not match:
            raise PlacementError(f"-ot: cannot read {text[at:]!r}; a rule is REGEX=CPU or REGEX=CUDA0")
        rules.append(Rule(match[1], match[2]))
        at = match.end()
    return rules
