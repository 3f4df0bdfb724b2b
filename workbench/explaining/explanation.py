"""What `wb.explain` returns, as attributes, as text and as HTML."""

import math
from dataclasses import asdict, fields, replace

import pandas as pd

from ..common.device_names import CPU, llama_cpp_name
from ..common.display import (
    command_html,
    facts_html,
    list_html,
    printable,
    printable_lines,
    sentence,
    title_html,
)
from ..common.formatting import figure, table_html, table_text
from ..common.units import MIB, format_size
from ..hardware.ranges import basis
from ..planning import wording
from ..planning.engines import vram_by_gpu
from ..planning.layout import held_by_device, layout_table
from ..planning.setups import Overrides, unused_flags
from ..schedule import Buffer
from . import from_log
from .causes import Cause, find_causes
from .situation import REPLY, Prediction, Situation


class Explanation:
    """Attributes that begin with `measured_` or `logged_` are the log's. One that cannot be known is None.

    `memory` has the bytes of each kind on each device, and `room_bytes` the VRAM that is left. `causes` has a row for
    each, the most costly first. `command` is the user's own with their remedies, or one rebuilt from the log.
    """

    def __init__(self, situation: Situation, notes: list[str]) -> None:
        self._situation, self.log, self.machine = situation, situation.log, situation.machine
        self._causes, self._fixed = find_causes(situation)
        self.causes = pd.DataFrame(map(asdict, self._causes), columns=[field.name for field in fields(Cause)])
        self.command = self._fixed.edited({})
        self.memory = _memory_table(situation.buffers(situation.command), situation.logged)
        self.room_bytes = situation.room(situation.command)

        self._reply, self._prompt = from_log.longest_requests(self.log) if self.log else (None, None)
        self.measured_tokens_per_s = self._reply.reply_tokens_per_s if self._reply else None
        self.measured_prefill_tokens_per_s = self._prompt.prompt_tokens_per_s if self._prompt else None

        self._before = self._after = self._logged_prompt = None
        if situation.can_predict:
            self._before, self._after = situation.predicted(situation.command), situation.predicted(self._fixed)
            self._logged_prompt = situation.predicted_for_logged_prompt()
        before, prefill = self._before and self._before.candidate, self._logged_prompt or self._before
        self.predicted_tokens_per_s = before.tokens_per_s if before else None
        self.predicted_low_tokens_per_s = before.low_tokens_per_s if before else None
        self.predicted_high_tokens_per_s = before.high_tokens_per_s if before else None
        self.predicted_prefill_tokens_per_s = prefill.prefill_tokens_per_s if prefill else None
        self.predicted_fixed_tokens_per_s = self._after.candidate.tokens_per_s if self._after else None
        self.notes = [sentence(note) for note in dict.fromkeys([*notes, *self._own_notes()])]

    def _own_notes(self) -> list[str]:
        situation, command = self._situation, self._situation.command
        notes = [note for note in unused_flags(command, False, Overrides()) if not note.startswith("ignored")]
        if situation.model and situation.program:
            setup = situation.setup(command)
            assumed = self._before.pricer.assumptions(self._before.candidate) if self._before else ()
            notes += [
                *situation.program.assumptions,
                *assumed,
                *setup.assumptions,
                *setup.server.caveats(setup.placement),
            ]
        if command.flash_attention is False:
            notes.append("without flash attention, deep contexts are slower and need more memory than is predicted")
        if self.log:
            notes += [f"llama.cpp failed: {failure.message}" for failure in self.log.failures[:1]]
        if self.machine and any(not buffer.device.startswith((CPU, "cuda")) for buffer in situation.logged):
            notes.append("the log's GPU is not driven by CUDA, which the predictions are for")
        if self._reply and not self._reply.is_alone:
            notes.append("the measured reply shared the server with other requests")
        measured, lowest = self.measured_tokens_per_s, self.predicted_low_tokens_per_s
        if measured and lowest and measured < lowest and not any(cause.is_severe for cause in self._causes):
            notes.append(
                "the log is slower than these flags should be. Look for other programs on the GPU or the CPU, RAM "
                "below its rated speed or in one channel, a power limit, and a first request that still read the disk"
            )
        return notes

    def _facts(self) -> dict[str, str]:
        situation, facts = self._situation, {}
        if self.machine:
            facts["machine"] = self.machine.title
        if situation.model:
            setup = situation.setup(situation.command)
            layout = layout_table(situation.buffers(situation.command))
            facts["settings"] = f"a context of {setup.context:,}, batch {min(setup.batch, setup.context)}"
            facts["--fit"] = setup.fit_outcome.removeprefix("--fit ")
            cards = self.machine.gpus if self.machine else {}
            facts |= held_by_device(layout, {gpu: card.name for gpu, card in cards.items()})
        if self._before:
            facts |= wording.cache_facts(self._before.pricer, self._before.candidate)
        facts["room left"] = self._room_in_words()
        facts["measured in the log"] = self._measured_in_words()
        if self._before:
            is_hampered = any(cause.is_severe for cause in self._causes)
            facts["predicted"] = self._predicted_in_words(self._before) + (
                ", were it not for the first cause" * is_hampered
            )
            facts["bottleneck"] = wording.bottleneck_fact(self._before.pricer, self._before.candidate)
            facts["rests on"] = basis(self._before.pricer.costs)
        return {key: text for key, text in facts.items() if text}

    def _room_in_words(self) -> str:
        situation, parts = self._situation, []
        for gpu, room in situation.rooms(situation.command).items():
            where = f"VRAM on {llama_cpp_name(gpu)}" if situation.has_several_gpus else "VRAM"
            parts.append(_left(room, situation.vram[gpu], where))
        if situation.ram is not None and (needed := situation.ram_needed(situation.command)):
            parts.append(_left(situation.ram - needed, situation.ram, "RAM"))
        return "; ".join(parts)

    def _measured_in_words(self) -> str:
        parts = []
        if self._reply and self._reply.reply_tokens_per_s:
            parts.append(f"{figure(self._reply.reply_tokens_per_s)} tokens/s over {self._reply.reply_tokens:,} tokens")
        if self._prompt and self._prompt.prompt_tokens_per_s:
            speed = figure(self._prompt.prompt_tokens_per_s)
            parts.append(f"a {self._prompt.prompt_tokens:,}-token prompt at {speed} tokens/s")
        return "; ".join(parts)

    def _predicted_in_words(self, prediction: Prediction) -> str:
        candidate, prefill = prediction.candidate, self._logged_prompt or prediction
        return (
            f"{figure(candidate.tokens_per_s)} tokens/s ({wording.rough(candidate.low_tokens_per_s)} to "
            f"{wording.rough(candidate.high_tokens_per_s)}) at depth {self._situation.depth:,}; "
            f"a {prefill.pricer.problem.work.prompt:,}-token prompt at {figure(prefill.prefill_tokens_per_s)} tokens/s"
        )

    def _cause_lines(self) -> list[str]:
        lines = []
        for cause in self._causes:
            text = sentence(f"{cause.cause}: {cause.evidence}")
            if cause.remedy:
                text += f" Remedy: {cause.remedy}"
                if not math.isnan(cause.predicted_saving_s):
                    text += (
                        f" (predicted: decode {cause.predicted_decode_gain_pct:+.0f}%, "
                        f"prefill {cause.predicted_prefill_gain_pct:+.0f}%)"
                    )
                text += "."
            lines.append(text)
        return lines

    def _command_heading(self) -> str:
        """Return what introduces the changed command; nothing if it is unchanged."""
        if self._fixed.shown_text == self._situation.command.shown_text:
            return ""
        whose = "Your command" if self._situation.is_typed else "The command as far as the log shows it"
        if self._before is None or self._after is None:
            return f"{whose}, with the remedies that take no VRAM:"
        prompt = self._after.pricer.problem.work.prompt
        time = f"{figure(self._after.request_s)} s"
        if not any(cause.is_severe for cause in self._causes):
            time += f" in place of {figure(self._before.request_s)} s"
        return (
            f"{whose}, with the remedies. Predicted: {figure(self._after.candidate.tokens_per_s)} tokens/s, and {time} "
            f"for a prompt of {prompt:,} and a reply of {REPLY}:"
        )

    @property
    def _title(self) -> str:
        model, logged = self._situation.model, self.log.model.path if self.log else None
        return f"Explanation for {model.name if model else logged or self._situation.command.model or 'a command'}"

    def _memory_in_mib(self) -> pd.DataFrame:
        table = self.memory[["device", "kind"]].copy()
        for column in ("predicted", "logged"):
            if self.memory[f"{column}_bytes"].notna().any():
                table[f"{column}, MiB"] = self.memory[f"{column}_bytes"].astype(float) / MIB
        return table

    def __repr__(self) -> str:
        facts = self._facts()
        width = max(map(len, facts), default=0)
        lines = [*map(printable, [self._title, *(f"  {key:{width}}  {text}" for key, text in facts.items())])]
        if len(self.memory):
            lines += ["", table_text(self._memory_in_mib())]
        lines += [
            "",
            "Likely causes, the most costly first:" if self._causes else "None of the usual causes was found.",
        ]
        lines += [printable(f"{number}. {text}") for number, text in enumerate(self._cause_lines(), 1)]
        if self.notes:
            lines += ["", *map(printable, self.notes)]
        if heading := self._command_heading():
            lines += ["", heading, printable_lines(self.command.replace("\r\n", "\n").strip())]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        html = facts_html(self._title, self._facts()) + (table_html(self._memory_in_mib()) if len(self.memory) else "")
        html += title_html("Likely causes, the most costly first" if self._causes else "No usual cause was found")
        html += list_html(self._cause_lines()) + list_html(self.notes)
        if heading := self._command_heading():
            html += command_html(heading, self.command)
        return html


def _left(left: int, whole: int, memory: str) -> str:
    if left < 0:
        return f"{format_size(-left)} short of {memory}, of which there is {format_size(whole)}"
    return f"{format_size(left)} of {format_size(whole)} {memory}"


def _memory_table(predicted: list[Buffer], logged: list[Buffer]) -> pd.DataFrame:
    """Return a row for each device and kind, the GPUs first. A single GPU has the log's name for it."""
    if len(gpus := vram_by_gpu(logged)) == 1 and len(vram_by_gpu(predicted)) == 1:
        predicted = [buffer if buffer.device == CPU else replace(buffer, device=min(gpus)) for buffer in predicted]
    sizes: dict[tuple[str, str], dict[str, int]] = {}
    for column, buffers in (("predicted_bytes", predicted), ("logged_bytes", logged)):
        for buffer in buffers:
            row = sizes.setdefault((buffer.device, buffer.kind), {})
            row[column] = row.get(column, 0) + buffer.bytes
    rows = [{"device": device, "kind": kind, **row} for (device, kind), row in sizes.items()]
    rows.sort(key=lambda row: (row["device"] == CPU, row["device"]))
    table = pd.DataFrame(rows, columns=["device", "kind", "predicted_bytes", "logged_bytes"])
    return table.astype({"predicted_bytes": "Int64", "logged_bytes": "Int64"})
