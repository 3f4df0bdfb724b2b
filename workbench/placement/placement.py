"""The Placement, and what it means for one model."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..common.device_names import CPU, FIRST_GPU, device_name
from ..common.display import counted, facts_html
from ..errors import PlacementError
from ..opset.operands import KV_GROUP_BYTES, KV_TYPES
from .presets import PRESETS
from .rules import Rule
from .split import MAX_GPUS, checked_split, split_layers

if TYPE_CHECKING:
    from ..model import Model

_SHORTHAND = re.compile(r"(?<!\S)(--(n-)?cpu-(moe|ffn)|-n?cmoe)\b")  # for rules whose effect needs no note
_RULE_FLAG = re.compile(r"(?<!\S)(-ot|--override[-_]tensor)\b")
OFFLOAD_BATCH = 32  # as in llama.cpp
LOAD_MODES = ("mmap", "mmap+mlock", "none", "mlock", "dio")
MAX_SLOTS = 256  # as in llama.cpp


@dataclass(frozen=True)
class Placement:
    """`gpu_layers` is -ngl (None for all), `rules` are -ot, `kv_on_cpu` is -nkvo and `gpu` is -dev.

    `kv_types` are -ctk and -ctv. From `offload_batch` tokens up, a CPU weight is streamed to the GPU, if one is in
    use; None is --no-op-offload. With a `headroom`, -ngl is lowered until that much VRAM stays free.
    `load_mode` is -lm, which only llama.cpp heeds.

    `slots` is -np, the sequences that a server holds at once. Each gets an equal share of the context, unless
    `kv_unified` (-kvu) pools it. With `swa_full` (--swa-full), sliding-window caches hold the whole context.

    `moe_cache_mib` is VRAM for the most used of the experts that the CPU holds. The CPU computes
    `moe_cache_cpu_share` of those that are not there, and the rest cross the link. Left as None, it is 0 in
    llama.cpp, and our engine measures which share is fastest.

    With two or more cards, `gpus` is -dev and `gpu` is the first of them. `tensor_split` is -ts, a share of the layers
    for each. Left empty it means by free memory, and the shares count as equal until `with_shares` fills them in.
    """

    gpu_layers: int | None = None
    rules: tuple[Rule, ...] = ()
    kv_on_cpu: bool = False
    gpu: str = FIRST_GPU
    kv_types: tuple[str, str] = ("f16", "f16")
    offload_batch: int | None = OFFLOAD_BATCH
    headroom: int | None = None
    label: str = field(default="", compare=False)
    load_mode: str = "mmap"
    slots: int = 1
    kv_unified: bool = False
    swa_full: bool = False
    moe_cache_mib: int = 0
    moe_cache_cpu_share: float | None = None
    gpus: tuple[str, ...] = ()
    tensor_split: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpu", device_name(self.gpu))
        object.__setattr__(self, "rules", _as_rules(self.rules))
        self._settle_split()
        if not isinstance(self.kv_types, Iterable) or isinstance(self.kv_types, str):
            raise PlacementError(f"kv_types is a pair such as ('q8_0', 'f16'), not {self.kv_types!r}")
        object.__setattr__(self, "kv_types", tuple(self.kv_types))
        if len(self.kv_types) != 2 or any(str(kind) not in KV_GROUP_BYTES for kind in self.kv_types):
            raise PlacementError(f"KV cache types {self.kv_types} are unknown; there are {', '.join(KV_GROUP_BYTES)}")
        if self.load_mode not in LOAD_MODES:
            raise PlacementError(f"the load mode is one of {', '.join(LOAD_MODES)}, not {self.load_mode!r}")
        if self.offload_batch is not None and (type(self.offload_batch) is not int or self.offload_batch < 2):
            raise PlacementError(f"the offload threshold must be 2 or more, not {self.offload_batch!r}")
        if self.gpu_layers is not None and (type(self.gpu_layers) is not int or self.gpu_layers < 0):
            raise PlacementError(f"gpu_layers must be a count or None, not {self.gpu_layers!r}")
        if self.headroom is not None and (type(self.headroom) is not int or self.headroom < 0):
            raise PlacementError(f"headroom must be a count of bytes or None, not {self.headroom!r}")
        if type(self.slots) is not int or not 1 <= self.slots <= MAX_SLOTS:
            raise PlacementError(f"slots must be a count from 1 to {MAX_SLOTS}, not {self.slots!r}")
        if type(self.moe_cache_mib) is not int or self.moe_cache_mib < 0:
            raise PlacementError(f"moe_cache_mib must be a count of MiB, not {self.moe_cache_mib!r}")
        share = self.moe_cache_cpu_share
        if share is not None and (type(share) not in (int, float) or not 0 <= share <= 1):
            raise PlacementError(f"the cache's CPU share must be from 0 to 1, not {share!r}")
        for name in ("kv_unified", "swa_full"):
            if type(getattr(self, name)) is not bool:
                raise PlacementError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if len(self.named_gpus) > MAX_GPUS:
            raise PlacementError(f"a placement names at most {MAX_GPUS} GPUs, not {len(self.named_gpus)}")

    def _settle_split(self) -> None:
        gpus, shares = checked_split(self.gpus, self.tensor_split)
        if gpus and self.gpu == CPU:
            raise PlacementError(f"gpu is the CPU, but gpus names {', '.join(gpus)}")
        object.__setattr__(self, "gpu", gpus[0] if gpus else self.gpu)
        object.__setattr__(self, "gpus", gpus if len(gpus) > 1 else ())
        object.__setattr__(self, "tensor_split", shares if len(gpus) > 1 else ())

    @classmethod
    def parse(cls, given: Placement | str) -> Placement:
        """From a preset's name, in any case, from llama.cpp flags, or from a whole llama.cpp command line."""
        if isinstance(given, Placement):
            return given
        if not isinstance(given, str):
            raise PlacementError(f"a placement is a Placement or a string such as '-ngl 16', not {given!r}")
        from ..llamacpp.flags import parse_placement

        return parse_placement(given)

    @property
    def flags(self) -> list[str]:
        """This placement as arguments. llama-server takes them, but for residencies, --offload-batch and --headroom."""
        from ..llamacpp.flags import placement_flags

        return placement_flags(self)

    @property
    def layer_gpus(self) -> tuple[str, ...]:
        """The devices among which -ngl's layers are divided, in order."""
        return self.gpus or (self.gpu,)

    @property
    def named_gpus(self) -> tuple[str, ...]:
        """The GPUs for the layers, and then those that only rules name."""
        named = dict.fromkeys([*self.layer_gpus, *(rule.device for rule in self.rules)])
        return tuple(device for device in named if device != CPU)

    def with_shares(self, free: Mapping[str, float]) -> Placement:
        """Return the placement with an empty `tensor_split` filled in from each card's free bytes."""
        if self.tensor_split or not self.gpus:
            return self
        if missing := [gpu for gpu in self.gpus if gpu not in free]:
            raise PlacementError(f"the placement names {missing[0]}, but the GPUs are: {', '.join(free) or 'none'}")
        return replace(self, tensor_split=tuple(max(free[gpu], 0) for gpu in self.gpus))

    @property
    def kv_type(self) -> str:
        """`f16`, or `q8_0/f16` where keys and values differ."""
        return "/".join(dict.fromkeys(self.kv_types))

    @property
    def is_pinned(self) -> bool:
        """Whether llama.cpp reads the CPU's weights into pinned memory, from which they stream at the link's speed."""
        return not self.load_mode.startswith("mmap")

    @property
    def cache_streams(self) -> int:
        """The parts into which the context is divided."""
        return 1 if self.kv_unified else self.slots

    def slot_context(self, context: int) -> int:
        """Return the most tokens that one sequence can have."""
        return max(context // self.cache_streams, 1)

    def without_expert_cache(self) -> Placement:
        if not self.moe_cache_mib and self.moe_cache_cpu_share is None:
            return self
        return replace(self, moe_cache_mib=0, moe_cache_cpu_share=None, label="")

    def check_runs_here(self) -> None:
        """Raise if only llama.cpp has the kernels for this placement."""
        for kind in self.kv_types:
            if kind not in KV_TYPES:
                raise PlacementError(
                    f"the workbench's engine has no {kind} KV cache, only {', '.join(KV_TYPES)}; "
                    "to size or plan it, use the engine llama.cpp"
                )

    def layer_device(self, layer: int | None, blocks: int) -> str:
        """By -ngl and -ts alone. The head, whose layer is None, is the first to leave the CPU."""
        from_the_end = 0 if layer is None else blocks - layer
        if self.gpu_layers is not None and from_the_end >= self.gpu_layers:
            return CPU
        if not self.gpus:
            return self.gpu
        layers = blocks + 1 if self.gpu_layers is None else min(self.gpu_layers, blocks + 1)
        indices = split_layers(self.tensor_split or (1.0,) * len(self.gpus), layers)
        return self.gpus[indices[-1 - max(from_the_end, 0)]]

    def kv_device(self, layer: int | None, blocks: int) -> str:
        return CPU if self.kv_on_cpu else self.layer_device(layer, blocks)

    def rule_for(self, tensor: str) -> Rule | None:
        """The first rule that matches."""
        return next((rule for rule in self.rules if rule.matches(tensor)), None)

    def tensor_device(self, tensor: str, layer: int | None, blocks: int) -> str:
        """Where llama.cpp puts a tensor of a block or of the head: by its rule, or else with its layer."""
        rule = self.rule_for(tensor)
        return rule.device if rule else self.layer_device(layer, blocks)

    def residency(self, tensor: str) -> str:
        rule = self.rule_for(tensor)
        return rule.residency if rule else "resident"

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
        if self.label in PRESETS or (_SHORTHAND.search(self.label) and not _RULE_FLAG.search(self.label)):
            return notes
        return notes + [f"-ot {rule} takes {_summarize(names)}" for rule, names in self.matches(model.tensors) if names]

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
        on_gpus = layers.get(self.gpu_layers, f"the head and the last {(self.gpu_layers or 0) - 1} blocks")
        facts = {
            "flags": shlex.join(self.flags),
            f"on {', '.join(self.layer_gpus)}": on_gpus,
            "KV cache": f"{self.kv_type}, {'on the CPU' if self.kv_on_cpu else 'with its block'}",
            **{f"then, on {rule.device} ({n})": rule.pattern for n, rule in enumerate(self.rules, 1)},
        }
        return facts_html(f"Placement {self}", facts)


def _as_rules(given: object) -> tuple[Rule, ...]:
    """Each rule is a Rule, or its fields: a pattern, a device and perhaps a residency."""
    problem = PlacementError(f"rules are pairs of a pattern and a device, such as [('exps', 'cpu')], not {given!r}")
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise problem
    rules = []
    for rule in given.items() if isinstance(given, Mapping) else given:
        if isinstance(rule, Rule):
            rules.append(rule)
        elif isinstance(rule, tuple | list) and len(rule) in (2, 3):
            rules.append(Rule(*rule))
        else:
            raise problem
    return tuple(rules)


def _summarize(names: list[str]) -> str:
    parts = [name.split(".", 2) for name in names]
    blocks = {part[1] for part in parts if part[0] == "blk"}
    kinds = dict.fromkeys(".".join(part[2:] if part[0] == "blk" else part).split(".")[0] for part in parts)
    where = f" in {counted(len(blocks), 'block')}" if blocks else ""
    return f"{counted(len(names), 'tensor')}{where}: {', '.join(kinds)}"
