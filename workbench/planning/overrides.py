"""Turns a solver's choice into a Placement: -ngl and -ts, and short rules for whatever departs from them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..common.device_names import CPU
from ..common.display import consecutive_runs
from ..placement import Placement, Rule
from .solver import Site
from .stages import MOVABLE, Stage


def to_placement(
    stages: Sequence[Stage], devices: Sequence[str], layer_devices: Sequence[str], base: Placement
) -> Placement:
    """Return `base` with -ngl and -ts for the `layer_devices`, of which the last is the head's.

    It has rules for the matrices that leave their block's device.
    """
    rules = []
    moved_blocks: dict[tuple[str, str], list[int]] = defaultdict(list)  # by device and kind of matrix
    for stage, device in zip(stages, devices, strict=True):
        if stage.site != Site.FREE or device == layer_devices[-1 if stage.layer is None else stage.layer]:
            continue
        names = [weight.name for op in stage.ops for weight in op.weights]
        if stage.layer is None and names:
            stems = dict.fromkeys(["output_norm", *(re.escape(name.removesuffix(".weight")) for name in names)])
            rules.append(Rule(rf"^({'|'.join(stems)})\.(weight|bias)$", device))
            continue
        for match in filter(None, map(MOVABLE.fullmatch, names)):
            moved_blocks[device, match[2]].append(int(match[1]))
    moved_kinds: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)  # by device and blocks
    for (device, kind), layers in moved_blocks.items():
        moved_kinds[device, tuple(layers)].append(kind)
    for (device, numbers), kinds in moved_kinds.items():
        rules.append(Rule(rf"^blk\.{numbers_regex(numbers)}\.ffn_{_either(kinds)}\.(weight|bias)$", device))
    counts = Counter(device for device in layer_devices if device != CPU)
    gpus = tuple(gpu for gpu in base.layer_gpus if counts[gpu] or gpu in devices)
    split = tuple(counts[gpu] for gpu in gpus)
    return replace(base, gpu_layers=counts.total(), rules=tuple(rules), gpus=gpus, tensor_split=split)


def numbers_regex(numbers: Iterable[int]) -> str:
    """Return a short regex for just these, such as ([0-9]|1[0-24]). It has no comma, at which llama.cpp would split."""
    units_by_tens: dict[int, list[int]] = defaultdict(list)
    for number in sorted(numbers):
        units_by_tens[number // 10].append(number % 10)
    # Whole decades in a row share one option, such as [1-3][0-9].
    whole = [tens for tens, units in units_by_tens.items() if len(units) == 10 and 0 < tens < 10]
    prefixes = {tens: str(tens) if tens else "" for tens in units_by_tens}
    for first, last in consecutive_runs(whole):
        if last > first:
            prefixes[first] = f"[{first}-{last}]"
            for tens in range(first + 1, last + 1):
                del prefixes[tens]
    return _either([prefix + _digit_class(units_by_tens[tens]) for tens, prefix in prefixes.items()])


def _digit_class(digits: Sequence[int]) -> str:
    text = ""
    for first, last in consecutive_runs(digits):
        text += f"{first}-{last}" if last > first + 1 else "".join(map(str, range(first, last + 1)))
    return text if len(digits) == 1 else f"[{text}]"


def _either(options: Sequence[str]) -> str:
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"
