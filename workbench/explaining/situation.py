"""All that is known of one run, and what would be predicted for it under a changed command."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ..common.device_names import CPU, FIRST_GPU
from ..common.engines import LLAMA_CPP
from ..hardware import Machine
from ..llamacpp.buffers import LATE_BUFFERS
from ..llamacpp.commands import Command
from ..llamacpp.editing import Changes
from ..llamacpp.expert_biases import with_biases, without_biases
from ..llamacpp.known_flags import BENCH
from ..llamacpp.server_log import ServerLog
from ..model import Model
from ..placement import Placement
from ..planning.candidates import Candidate, Pricer
from ..planning.engines import MARGIN, runtime_buffer, total_bytes, vram_by_gpu
from ..planning.plain_flags import cpu_experts
from ..planning.server import GROWING
from ..planning.setups import Overrides, Setup, set_up, split_by_bytes
from ..program import Program
from ..schedule import Buffer
from . import from_log

PROMPT, REPLY = 2048, 256  # the request by which causes are weighed
_USUAL_CONTEXT, _USUAL_DEPTH = 8192, 4096
_WEIGHT_FLAGS = ("-ot", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn")


@dataclass(frozen=True)
class Prediction:
    pricer: Pricer
    candidate: Candidate

    @property
    def request_s(self) -> float:
        return (self.candidate.prompt.total_us + REPLY * self.candidate.token.total_us) / 1e6

    @property
    def prefill_tokens_per_s(self) -> float:
        return self.pricer.problem.work.prompt * 1e6 / self.candidate.prompt.total_us


@dataclass(frozen=True)
class Situation:
    """`command` is the user's own if it `is_typed`, and otherwise rebuilt from the log."""

    command: Command
    is_typed: bool
    log: ServerLog | None
    model: Model | None
    program: Program | None
    machine: Machine | None
    is_machine_named: bool
    asked_depth: int | None
    # By the command's text.
    _setups: dict[str, Setup] = field(default_factory=dict, init=False, repr=False)
    _buffers: dict[str, list[Buffer]] = field(default_factory=dict, init=False, repr=False)
    _predictions: dict[str, Prediction] = field(default_factory=dict, init=False, repr=False)

    @property
    def can_predict(self) -> bool:
        return self.model is not None and self.machine is not None

    @property
    def blocks(self) -> int | None:
        """As -ngl counts them, without the head."""
        if self.program:
            return self.program.blocks
        loaded = self.log and self.log.model
        return (loaded.total_layers - 1 if loaded.total_layers else loaded.blocks) if loaded else None

    @property
    def all_layers(self) -> int:
        """The customary -ngl for everything."""
        return 99 if (self.blocks or 0) < 99 else 9999

    # Memory

    @cached_property
    def vram(self) -> dict[str, int]:
        """What the process may hold on each GPU, its CUDA context included; empty if that is unknown."""
        limits: dict[str, int] = {}
        for logged in from_log.used_gpus(self.log) if self.log else []:
            if logged.free_bytes is not None:  # which was measured with the context already there
                gpu = self._card(logged.device)
                limits[gpu] = logged.free_bytes + self._runtime_bytes(gpu)
        for gpu, card in self.machine.gpus.items() if self.machine else ():
            spare = card.spare_bytes
            limits[gpu] = min(spare, limits.get(gpu, spare)) if self.is_machine_named else limits.get(gpu, spare)
        return limits

    @cached_property
    def has_several_gpus(self) -> bool:
        if self.machine:
            return len(self.machine.gpus) > 1
        return self.log is not None and from_log.gpu_count(self.log) > 1

    def _card(self, device: str) -> str:
        """A machine's only card goes by any name."""
        return device if self.has_several_gpus else FIRST_GPU

    def _by_card(self, buffers: Iterable[Buffer]) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for device, size in vram_by_gpu(buffers).items():
            sizes[self._card(device)] += size
        return sizes

    @property
    def ram(self) -> int | None:
        if self.log and self.log.ram_bytes and (self.machine is None or "ram" in self.machine.assumed):
            return self.log.ram_bytes
        return self.machine.cpu.memory_bytes if self.machine else None

    def _runtime_bytes(self, gpu: str) -> int:
        machine = self.machine if self.machine and gpu in self.machine.gpus else None
        return runtime_buffer(gpu, LLAMA_CPP, machine).bytes

    @cached_property
    def logged(self) -> list[Buffer]:
        return from_log.logged_buffers(self.log) if self.log else []

    @cached_property
    def _corrections(self) -> Counter[str]:
        """By how much the log's buffers on each GPU exceed those predicted, if it lists them all."""
        if not any(buffer.kind == "scratch" and buffer.device != CPU for buffer in self.logged):
            return Counter()
        listed = [b for b in self.buffers(self.command) if b.kind != "runtime" and b.name not in LATE_BUFFERS]
        corrections = self._by_card(self.logged)
        corrections.subtract(self._by_card(listed))
        return corrections

    def buffers(self, command: Command) -> list[Buffer]:
        if command.shown_text not in self._buffers:
            self._buffers[command.shown_text] = self.setup(command).buffers(self.machine) if self.model else []
        return self._buffers[command.shown_text]

    def vram_needed(self, command: Command) -> dict[str, int] | None:
        """Without a model, only the log's own command can be sized."""
        if self.model is None:
            return {gpu: size + self._runtime_bytes(gpu) for gpu, size in self._by_card(self.logged).items()} or None
        return {gpu: size + self._corrections[gpu] for gpu, size in self._by_card(self.buffers(command)).items()}

    def rooms(self, command: Command) -> dict[str, int]:
        """Return what is left on each GPU; nothing if that is unknown."""
        needed = self.vram_needed(command)
        return {} if needed is None else {gpu: size - needed.get(gpu, 0) for gpu, size in self.vram.items()}

    def room(self, command: Command) -> int | None:
        """Return what is left on all GPUs, or if any is overfull, what those lack, as a negative number."""
        rooms = self.rooms(command).values()
        return sum([room for room in rooms if room < 0] or rooms) if rooms else None

    def ram_needed(self, command: Command) -> int:
        """Without what the server saves as it runs."""
        buffers = self.buffers(command) or self.logged
        return total_bytes((buffer for buffer in buffers if buffer.kind not in GROWING), on_gpu=False)

    def fits(self, command: Command) -> bool:
        """Whether it leaves the margin that a plan would."""
        needed = self.vram_needed(command) or {}
        return all(room >= MARGIN[LLAMA_CPP] for gpu, room in self.rooms(command).items() if gpu in needed)

    # Setups and speeds

    def setup(self, command: Command) -> Setup:
        """A changed command keeps the context of the first, even where --fit chose that."""
        assert self.model is not None and self.program is not None
        if command.shown_text not in self._setups:
            logged = self.log.model.context if self.log else None
            context = logged if command is self.command else self.setup(self.command).context
            overrides = Overrides(context=context, engine=LLAMA_CPP)
            setup = set_up(self.model, self.program, command, overrides, _USUAL_CONTEXT, self.machine, self.vram)
            if (self.machine and self.machine.gpu is None) or (self.log and from_log.has_no_gpu(self.log)):
                on_cpu = replace(setup.placement, gpu_layers=0, gpu=CPU, gpus=(), tensor_split=(), rules=(), label="")
                setup = replace(setup, placement=on_cpu)
            self._setups[command.shown_text] = setup
        return self._setups[command.shown_text]

    @cached_property
    def _slot_context(self) -> int:
        setup = self.setup(self.command)
        return setup.placement.slot_context(setup.context)

    @cached_property
    def depth(self) -> int:
        if self.asked_depth is not None:
            return self.asked_depth
        reply = from_log.longest_requests(self.log)[0] if self.log else None
        if reply and reply.reply_depth is not None:
            return min(reply.reply_depth + (reply.reply_tokens or 0) // 2, self._slot_context)
        return min(_USUAL_DEPTH, self._slot_context // 2)

    def predicted(self, command: Command) -> Prediction:
        assert self.machine is not None
        if command.shown_text not in self._predictions:
            prompt = max(min(PROMPT, self._slot_context // 2), 1)
            priced = self.setup(command).priced(self.machine, self.depth, prompt)
            self._predictions[command.shown_text] = Prediction(*priced)
        return self._predictions[command.shown_text]

    def predicted_for_logged_prompt(self) -> Prediction | None:
        request = from_log.longest_requests(self.log)[1] if self.log else None
        if request is None or not request.prompt_tokens or self.machine is None:
            return None
        depth, prompt = (min(count, self._slot_context) for count in (request.depth or 0, request.prompt_tokens))
        return Prediction(*self.setup(self.command).priced(self.machine, depth, prompt))

    # Filling the GPU

    def filling(self, command: Command) -> Changes | None:
        """Return the changes that put as much on the GPU as fits, by plain flags; None if nothing does."""
        assert self.program is not None
        if command.fits:
            return {}
        blocks, everything = self.program.blocks, self.all_layers
        layers = command.placement.gpu_layers
        cleared: Changes = {flag: None for flag in _WEIGHT_FLAGS if command.has(flag)}
        on_gpu = {**cleared, "-ngl": everything} if layers is not None and layers <= blocks else cleared
        if self.program.has_experts or command.placement.rules:
            moving = partial(self._moving_ffns, command.placement)
            if not command.has("-ngl") and command.is_server:  # without any rule, --fit would take over
                on_gpu = {**on_gpu, "-ngl": everything}
            if (found := self._fullest(command, lambda off: {**on_gpu, **moving(off)}, blocks)) is not None:
                return found
        return self.filling_with_blocks(
            command, {**cleared, "--cpu-moe": True} if self.program.has_experts else cleared
        )

    def _moving_ffns(self, placement: Placement, count: int) -> Changes:
        """Return the flag that puts the FFNs or experts of the first blocks on the CPU. A cache keeps its biases."""
        assert self.program is not None
        if count and placement.moe_cache_mib and placement.rules != with_biases(placement.rules):
            return {"-ot": str(*without_biases(cpu_experts(count, self.program.blocks)))}
        return {"--n-cpu-moe" if self.program.has_experts else "--n-cpu-ffn": count or None}

    def filling_with_blocks(self, command: Command, beside: Changes | None = None) -> Changes | None:
        """Return the highest -ngl that fits `beside` some other changes, together with those."""
        layers = (self.blocks or 0) + 1
        return self._fullest(
            command, lambda off: {**(beside or {}), "-ngl": layers - off if off else self.all_layers}, layers
        )

    def _fullest(self, command: Command, changes_for: Callable[[int], Changes], most_off: int) -> Changes | None:
        """Return the changes for the fewest blocks off the GPU that fit."""

        def changes(off: int) -> Changes:
            return self._with_split(command, changes_for(off))

        off = bisect_left(range(most_off + 1), True, key=lambda off: self.fits(command.changed(changes(off))))
        return changes(off) if off <= most_off else None

    def _with_split(self, command: Command, changes: Changes) -> Changes:
        """Return the changes with a -ts by bytes, if llama.cpp's split by layers would overfill one of several GPUs."""
        changed = command.changed(changes)
        placement = self.setup(changed).placement
        if not placement.gpus or placement.gpu_layers == 0 or self.fits(changed):
            return changes
        vram = {gpu: self.vram[gpu] - self._corrections[gpu] - MARGIN[LLAMA_CPP] for gpu in placement.gpus}
        split = split_by_bytes(placement, self.blocks or 0, self.buffers(changed), vram)
        return {**changes, "-ts": ("/" if command.program == BENCH else ",").join(map(str, split))}
