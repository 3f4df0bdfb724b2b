"""The Placement, and what it means for one model."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..device_names import CPU, FIRST_GPU, device_name
from ..display import facts_html
from ..errors import PlacementError
from .flags import parse_flags
from .rules import Rule

if TYPE_CHECKING:
    from ..model import Model

PRESETS = {"cpu": "-ngl 0", "gpu": "-ngl all"}


@dataclass(frozen=True)
class Placement:
    """`gpu_layers` is -ngl (None for all), `rules` are -ot, `kv_on_cpu` is -nkvo and `gpu` is -dev."""

    gpu_layers: int | None = None
    rules: tuple[Rule, ...] = ()
    kv_on_cpu: bool = False
    gpu: str = FIRST_GPU
    label: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpu", device_name(self.gpu))
        object.__setattr__(self, "rules", tuple(self.rules))
        if self.gpu_layers is not None and (type(self.gpu_layers) is not int or self.gpu_layers < 0):
            raise PlacementError(f"gpu_layers must be a count or None, not {self.gpu_layers!r}")
        gpus = {rule.device for rule in self.rules} | ({self.gpu} if self.gpu_layers != 0 else set())
        if len(gpus := gpus - {CPU}) > 1:
            raise PlacementError(f"a split over several GPUs ({', '.join(sorted(gpus))}) is not supported")

    @classmethod
    def parse(cls, given: Placement | str) -> Placement:
        """From a preset's name, in any case, or from llama.cpp flags."""
        if isinstance(given, Placement):
            return given
        if not isinstance(given, str):
            raise PlacementError(f"a placement is a Placement or a string such as '-ngl 16', not {given!r}")
        text = given.strip()
        if text.lower() in PRESETS:
            return cls(**parse_flags(PRESETS[text.lower()]), label=text.lower())
        if text.lower().startswith("cuda"):
            return cls(gpu=text, label=device_name(text))
        return cls(**parse_flags(text), label=text)

    @property
    def flags(self) -> list[str]:
        """The arguments that give llama-server this placement."""
        flags = ["-ngl", "all" if self.gpu_layers is None else str(self.gpu_layers)]
        if self.rules:
            flags += ["-ot", ",".join(map(str, self.rules))]
        if self.gpu != FIRST_GPU:
            flags += ["-dev", "none" if self.gpu == CPU else self.gpu.upper().replace(":", "")]
        return flags + ["-nkvo"] * self.kv_on_cpu

    def layer_device(self, layer: int | None, blocks: int) -> str:
        """By -ngl alone. The head, whose layer is None, is the first to go to the GPU."""
        from_the_end = 0 if layer is None else blocks - layer
        return self.gpu if self.gpu_layers is None or from_the_end < self.gpu_layers else CPU

    def kv_device(self, layer: int | None, blocks: int) -> str:
        return CPU if self.kv_on_cpu else self.layer_device(layer, blocks)

    def weight_device(self, tensor: str, default: str) -> str:
        """The device of the first rule that matches."""
        return next((rule.device for rule in self.rules if rule.matches(tensor)), default)

    def matches(self, tensors: Iterable[str]) -> list[tuple[Rule, list[str]]]:
        """Each rule, with the tensors it takes after earlier rules took theirs."""
        left, taken = list(tensors), []
        for rule in self.rules:
            taken.append((rule, [name for name in left if rule.matches(name)]))
            left = [name for name in left if not rule.matches(name)]
        return taken

    def notes(self, model: Model) -> list[str]:
        """What this placement does to `model` that its flags do not make obvious."""
        notes = []
        blocks = model.metadata.get(f"{model.architecture}.block_count")
        if type(blocks) is int and self.gpu_layers == blocks:
            notes.append(f"-ngl {blocks} counts the head, so block 0 stays on the CPU; -ngl {blocks + 1} is all")
        for rule, names in self.matches(model.tensors):
            if names:
                notes.append(f"-ot {rule} takes {_summarize(names)}")
        return notes

    def warnings(self, model: Model) -> list[str]:
        """Rules that have no effect on `model`."""
        return [
            f"-ot {rule} is shadowed by an earlier rule"
            if any(map(rule.matches, model.tensors))
            else f"-ot {rule} matches no tensor"
            for rule, names in self.matches(model.tensors)
            if not names
        ]

    def __str__(self) -> str:
        return self.label or shlex.join(self.flags)

    def __repr__(self) -> str:
        return f"<Placement {self}>"

    def _repr_html_(self) -> str:
        layers = {None: "the head and every block", 0: "nothing", 1: "the head"}
        facts = {
            "llama.cpp flags": shlex.join(self.flags),
            f"on {self.gpu}": layers.get(self.gpu_layers, f"the head and the last {(self.gpu_layers or 0) - 1} blocks"),
            "KV cache": "on the CPU" if self.kv_on_cpu else "with its block",
            **{f"then, on {rule.device} ({n})": rule.pattern for n, rule in enumerate(self.rules, 1)},
        }
        return facts_html(f"Placement {self}", facts)


def _summarize(names: list[str]) -> str:
    parts = [name.split(".", 2) for name in names]
    blocks = {part[1] for part in parts if part[0] == "blk"}
    kinds = dict.fromkeys(".".join(part[2:] if part[0] == "blk" else part).split(".")[0] for part in parts)
    where = f" in {len(blocks)} block{'s' * (len(blocks) > 1)}" if blocks else ""
    return f"{len(names)} tensor{'s' * (len(names) > 1)}{where}: {', '.join(kinds)}"
