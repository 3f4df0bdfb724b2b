"""What llama-server holds beside a model: a projector, a draft, LoRAs, and saved prompts in RAM."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..common.device_names import CPU
from ..common.units import MIB
from ..errors import ModelError
from ..llamacpp.buffers import llama_cpp_buffers
from ..llamacpp.commands import Draft
from ..llamacpp.projector import projector_compute_bytes
from ..model import Model
from ..opset import CacheOrState, KVSpec, StateSpec
from ..placement import Placement
from ..program import Program
from ..schedule import Buffer, Schedule, build_schedule
from .programs import program_to_size

MODEL_KINDS = ("weight", "kv", "state", "scratch", "runtime")  # of the buffers that are not a server's
# Kinds of buffer that start empty, and grow to their size as requests come.
GROWING = ("prompt cache", "checkpoints")
_ROLLS_BACK_STATES = re.compile("mtp|eagle3|dflash|dspark|lilicorr")  # in a draft's kind or architecture


@dataclass(frozen=True)
class Server:
    """A limit of None is not counted. `draft_model` is None for MTP blocks that come with the model."""

    projector: Model | None = None
    is_projector_offloaded: bool = True
    draft: Draft | None = None
    draft_model: Model | None = None
    loras: tuple[Model, ...] = ()
    cache_ram_bytes: int | None = None
    checkpoints: int | None = None  # for each slot
    suits_llama_bench: bool = False  # it keeps room for a whole batch's logits, as older servers do
    is_other_program: bool = False  # such as llama-batched-bench, which keeps that room beside an expert cache too
    _draft_buffers: dict[object, list[Buffer]] = field(default_factory=dict, init=False, compare=False, repr=False)

    def keeps_batch_logits(self, is_cached: bool) -> bool:
        """A server that has an expert cache is recent, and llama-bench cannot run one."""
        return self.is_other_program or (self.suits_llama_bench and not is_cached)

    def buffers(self, model: Model, schedule: Schedule) -> list[Buffer]:
        """Return the buffers beside those of `model`, which runs by `schedule`."""
        gpu, buffers = schedule.placement.gpu, []
        if self.projector:
            device = gpu if self.is_projector_offloaded else CPU
            buffers.append(Buffer(device, "projector", None, "weights", self.projector.nbytes))
            buffers.append(Buffer(device, "projector", None, "compute buffer", projector_compute_bytes(self.projector)))
        if self.draft:
            buffers += self._drafting(model, schedule, self.draft)
        # An adapter's tensors follow the model's. All count as on the GPU, which errs high.
        buffers += [Buffer(schedule.gpu or CPU, "lora", None, lora.name, lora.nbytes) for lora in self.loras]
        buffers.append(Buffer(CPU, "prompt cache", None, "at its limit", self.cache_ram_bytes or 0))
        saved = (self.checkpoints or 0) * schedule.placement.slots * checkpoint_bytes(schedule)
        buffers.append(Buffer(CPU, "checkpoints", None, "at their limit, in every slot", saved))
        return [buffer for buffer in buffers if buffer.bytes]

    def _drafting(self, model: Model, schedule: Schedule, draft: Draft) -> list[Buffer]:
        holder = self.draft_model or model
        is_mtp = self.draft_model is None or is_mtp_file(holder)
        buffers = _mtp_buffers(holder, holder is model, schedule, draft) if is_mtp else self._second_model(schedule)
        if is_mtp or _ROLLS_BACK_STATES.search(" ".join([*draft.kinds, holder.architecture])):
            for device in schedule.devices:  # a state is kept for each token that may be rejected
                states = [state for state in schedule.caches(device) if isinstance(state, StateSpec)]
                nbytes = draft.tokens * sum(state.allocated_bytes(1) for state in states)
                buffers.append(Buffer(device, "draft", None, "further states of the model", nbytes))
        return buffers

    def _second_model(self, schedule: Schedule) -> list[Buffer]:
        """It has the model's context, batch and slots."""
        assert self.draft is not None
        main, batch = schedule.placement, schedule.variants[-1].batch
        placement = Placement(
            gpu_layers=self.draft.gpu_layers,
            gpu=main.gpu,
            kv_types=self.draft.kv_types,
            slots=main.slots,
            kv_unified=main.kv_unified,
            swa_full=main.swa_full,
        )
        key = placement, schedule.capacity, batch
        if key not in self._draft_buffers:
            own = build_schedule(self._draft_program, placement, schedule.capacity, batch, fused=True)
            self._draft_buffers[key] = llama_cpp_buffers(own, self.keeps_batch_logits(is_cached=False))
        return [replace(buffer, kind="draft", layer=None) for buffer in self._draft_buffers[key]]

    @cached_property
    def _draft_program(self) -> Program:
        assert self.draft_model is not None
        return program_to_size(self.draft_model)

    @property
    def arguments(self) -> list[str]:
        """llama-server's arguments for all this. A file that is not on this machine gets a name to replace."""
        arguments = ["--mmproj", _path(self.projector, "MMPROJ")] if self.projector else []
        if self.draft_model:
            arguments += ["-md", _path(self.draft_model, "DRAFT"), "-ngld", "all"]
        if self.draft and self.draft.kinds:
            arguments += ["--spec-type", ",".join(self.draft.kinds)]
        for lora in self.loras:
            arguments += ["--lora", _csv_cell(_path(lora, "LORA"))]
        if self.cache_ram_bytes is not None:
            arguments += ["--cache-ram", str(self.cache_ram_bytes // MIB)]
        if self.checkpoints is not None:
            arguments += ["--ctx-checkpoints", str(self.checkpoints)]
        return arguments

    def caveats(self, placement: Placement) -> list[str]:
        """Return what the figures for this server leave open."""
        caveats = []
        if placement.slots > 1 or self.draft:
            caveats.append("the speed is that of one plain stream, with no other slot at work and no draft")
        if self.projector:
            caveats.append("the projector's compute buffer is an estimate, and a very large image needs more")
        return caveats


def checkpoint_bytes(schedule: Schedule) -> int:
    """Return the size of what one sequence cannot roll back: its recurrent states and its sliding windows."""
    nbytes = 0
    for cache in _caches(schedule):
        if isinstance(cache, StateSpec):
            nbytes += cache.nbytes(1)
        elif isinstance(cache, KVSpec) and cache.window and not schedule.placement.swa_full:
            nbytes += cache.nbytes(min(cache.window, schedule.capacity))
    return nbytes


def mtp_blocks(model: Model) -> list[int]:
    """Return the blocks for multi-token prediction that a file both states and holds."""
    blocks, predictors = (
        model.metadata.integer(f"{model.architecture}.{key}", 0, least=0)
        for key in ("block_count", "nextn_predict_layers")
    )
    held = {int(match[1]) for name in model.tensors if (match := re.match(r"blk\.([0-9]{1,9})\.", name))}
    return sorted(block for block in held if blocks - predictors <= block < blocks)


def check_has_mtp(model: Model) -> None:
    if not mtp_blocks(model):
        raise ModelError(f"{model.name} has no MTP blocks; give the draft's own file instead")


def is_mtp_file(model: Model) -> bool:
    """Return whether a file holds MTP blocks without the model that they predict for."""
    return bool(mtp_blocks(model)) and not any(name.startswith("blk.0.") for name in model.tensors)


def _caches(schedule: Schedule) -> Iterable[CacheOrState]:
    return dict.fromkeys(cache for device in schedule.devices for cache in schedule.caches(device))


def _mtp_buffers(holder: Model, is_in_model: bool, schedule: Schedule, draft: Draft) -> list[Buffer]:
    """They go with the head. Each has a cache like the model's largest, and they have a compute buffer like its."""
    placement, blocks = schedule.placement, mtp_blocks(holder)
    device, prefixes = placement.layer_device(None, schedule.program.blocks), tuple(f"blk.{n}." for n in blocks)
    buffers = []
    for name, tensor in holder.tensors.items():
        if name.startswith(prefixes) or not is_in_model:
            rule = placement.rule_for(name) if is_in_model else None
            buffers.append(Buffer(rule.device if rule else device, "draft", None, name, tensor.nbytes))
    caches = [replace(cache, types=draft.kv_types) for cache in _caches(schedule) if isinstance(cache, KVSpec)]
    largest = max((cache.allocated_bytes(schedule.capacity) for cache in caches), default=0)
    buffers.append(Buffer(CPU if placement.kv_on_cpu else device, "draft", None, "KV cache", len(blocks) * largest))
    for buffer in llama_cpp_buffers(schedule, batch_logits=False):
        if buffer.device == device and buffer.name.endswith("compute buffer"):
            buffers.append(replace(buffer, kind="draft"))
    return buffers


def _path(model: Model, placeholder: str) -> str:
    return str(model.path.absolute()) if model.is_local else f"{placeholder}.gguf"


def _csv_cell(path: str) -> str:
    """llama.cpp splits --lora at commas."""
    return '"' + path.replace('"', '""') + '"' if re.search('[,"]', path) else path
