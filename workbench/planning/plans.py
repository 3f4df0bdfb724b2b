"""The Plan: a placement, the reasons for it, its flags, and the means to check it."""

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from html import escape

import numpy as np
import pandas as pd

from ..device_names import CPU
from ..display import facts_html, list_html, printable, verbatim_html
from ..errors import OutOfMemoryError, WorkbenchWarning, whole_number
from ..placement import Placement
from ..placement.export import bench_arguments, expressible, server_arguments
from ..results.formatting import figure
from ..sources import Source
from ..sources.outline import Outline
from ..units import GIB, format_size, parse_size
from .advice import what_would_fit
from .local import Program
from .machine import LLAMA_CPP, OWN
from .memory import engine_buffers, total_bytes
from .search import Candidate, Search
from .stages import ranges
from .verification import verify
from .workload import BOTH, Workload

PARTS = ("attention", "KV", "FFN", "experts", "embedding", "head")
_MATRIX = re.compile(r"ffn_(gate|up|gate_up|down)(_shexp)?\.")
_RUNNERS_UP = 2


def candidate_table(search: Search, candidates: Mapping[str, Candidate]) -> pd.DataFrame:
    work = search.work
    rows = []
    for name, candidate in candidates.items():
        token_us, prompt_us = sum(candidate.decode_us.values()), sum(candidate.prefill_us.values())
        rows.append({
            "candidate": name, "placement": str(candidate.placement), "batch": candidate.batch,
            "threads": candidate.threads, "context": work.context, "depth": work.decode_depth,
            "predicted_tokens_per_s": 1e6 / token_us, "predicted_prefill_tokens_per_s": work.prompt * 1e6 / prompt_us,
            **({"predicted_total_s": candidate.objective_us / 1e6} if work.objective == "total" else {}),
            "predicted_vram_bytes": candidate.vram_bytes, "predicted_ram_bytes": candidate.ram_bytes,
            "predicted_bottleneck": max(candidate.decode_us, key=candidate.decode_us.__getitem__),
            "engine": search.costs.engine, "machine": search.machine.title,
            "extrapolated": bool(search.machine.extrapolated),
        })  # fmt: skip
    return pd.DataFrame(rows)


class Plan:
    """What `wb.plan` returns. All its figures are predictions, until `verify` puts measured ones beside them."""

    def __init__(self, source: Source, search: Search, vram: int, ram: int, llama_bench: Program) -> None:
        if not (found := search.solved(vram, ram)):
            raise OutOfMemoryError(what_would_fit(search, vram, ram))
        self._source, self._search, self._found, self._llama_bench = source, search, found, llama_bench
        self.vram, self.ram, self.engine, self.machine = vram, ram, search.engine, search.machine
        self.context, self.depth = search.work.context, search.work.depth
        best = self._best = found[0]
        self.placement: Placement = best.placement
        self.batch, self.threads = best.batch, best.threads
        self.predicted_tokens_per_s = 1e6 / sum(best.decode_us.values())
        self.predicted_prefill_tokens_per_s = search.work.prompt * 1e6 / sum(best.prefill_us.values())
        self.predicted_vram_bytes, self.predicted_ram_bytes = best.vram_bytes, best.ram_bytes

    @property
    def llama_cpp_args(self) -> list[str]:
        """For llama-server, without the model."""
        self._warn_of_llama_cpp()
        return server_arguments(self.placement, self.context, self.batch, self.threads)

    @property
    def llama_bench_args(self) -> list[str]:
        """For llama-bench, without the model: a prompt and some tokens at the plan's depth."""
        self._warn_of_llama_cpp()
        work = self._search.work
        tokens = min(128, max(self.context - work.prefill_depth, 1))
        test = ["-p", str(work.prompt), "-n", str(tokens), "-d", str(work.prefill_depth)]
        return bench_arguments(self.placement, self.batch, self.threads) + test

    def command(self, program: str = "llama-server") -> str:
        """A line for the shell, for llama-server or, if `program` is so named, for llama-bench."""
        model = self._search.model
        path = "MODEL.gguf" if isinstance(model, Outline) else str(model.path.absolute())
        return shlex.join(
            [program, "-m", path, *(self.llama_bench_args if "bench" in program else self.llama_cpp_args)]
        )

    @cached_property
    def _beyond_llama_cpp(self) -> list[str]:
        if self.engine != OWN:
            return []
        schedule = self._search.schedule(expressible(self.placement), self.batch)
        needed = total_bytes(engine_buffers(schedule, LLAMA_CPP, self.machine), on_gpu=True)
        problems = [f"it would need {format_size(needed)} of VRAM"] * (needed > self.vram)
        return problems + ["it has no flag for the offload threshold"] * (expressible(self.placement) != self.placement)

    def _warn_of_llama_cpp(self) -> None:
        if self._beyond_llama_cpp:
            message = f"this plan is for the workbench; in llama.cpp {' and '.join(self._beyond_llama_cpp)}"
            warnings.warn(f"{message}. Plan with engine='llama.cpp'", WorkbenchWarning, stacklevel=3)

    @cached_property
    def _rivals(self) -> dict[str, Candidate]:
        named = {"plan": self._best} | {f"runner-up {n}": c for n, c in enumerate(self._found[1:][:_RUNNERS_UP], 1)}
        return named | self._search.baselines(self.vram, self.ram, self._best)

    @property
    def candidates(self) -> pd.DataFrame:
        """The plan, its runners-up, and the best plain -ngl and --n-cpu-moe within the same budget."""
        return candidate_table(self._search, self._rivals)

    def verify(self, rounds: int = 3, tokens: int = 32, prefill: bool = True, progress: bool = True) -> pd.DataFrame:
        """Run the candidates on this machine, in turns and within the budget: predicted beside measured."""
        source = self._source if isinstance(self._search.model, Outline) else self._search.model
        measured = verify(
            source, self._search, list(self._rivals.values()), self.vram, self._llama_bench, rounds, tokens, prefill,
            progress,
        )  # fmt: skip
        table = pd.concat([self.candidates, measured], axis=1)
        return table.assign(error_pct=100 * (table["predicted_tokens_per_s"] / table["tokens_per_s"] - 1))

    def changed(self, vram: int | str | None = None, context: int | None = None, depth: int | None = None) -> Plan:
        """The plan for another budget, context or depth, with all else the same."""
        old, work = self._search, self._search.work
        context = work.context if context is None else context
        prompt = min(work.prompt, whole_number("context", context))
        work = Workload.checked(context, work.depth if depth is None else depth, prompt, work.reply, work.objective)
        settings = old.engine, old.kv_types, old.fixed_batch, old.fixed_threads
        search = old if work == old.work else Search(old.model, old.machine, work, *settings)
        return Plan(self._source, search, self.vram if vram is None else parse_size(vram), self.ram, self._llama_bench)

    def curve(self, budgets: Iterable[int | str] | None = None) -> pd.DataFrame:
        """The best plan and the baselines for each VRAM budget; by default from none to room for everything."""
        search = self._search
        if budgets is None:
            most = search.price(search.base, search.batch).vram_needed_bytes if self.machine.gpu else 0
            budgets = np.unique(np.linspace(0, most, 13).astype(int)).tolist()
        tables = []
        for budget in map(parse_size, budgets):
            if found := search.solved(budget, self.ram):
                plain = search.baselines(budget, self.ram, found[0])
                named = {"plan": found[0]} | {name.split()[0]: candidate for name, candidate in plain.items()}
                tables.append(candidate_table(search, named).assign(vram_budget_bytes=budget))
        return pd.concat(tables, ignore_index=True) if tables else self.candidates.iloc[:0].assign(vram_budget_bytes=0)

    @property
    def layout(self) -> pd.DataFrame:
        """Bytes by block, part and device. The embedding and the head have no block."""
        buffers = [buffer for buffer in self._best.buffers if buffer.kind in ("weight", "kv", "state")]
        rows = [(b.layer, _part(b.kind, b.name, b.layer, b.device), b.device, b.bytes) for b in buffers]
        table = pd.DataFrame(rows, columns=["layer", "part", "device", "bytes"]).astype({"layer": "Int64"})
        return table.groupby(["layer", "part", "device"], dropna=False, as_index=False)["bytes"].sum()

    @property
    def bottleneck(self) -> str:
        """The resource that most of a decoded token's time goes to."""
        return max(self._best.decode_us, key=self._best.decode_us.__getitem__)

    @cached_property
    def one_more_gib(self) -> float:
        """By how many percent the objective would speed up with a GiB more of VRAM."""
        better = self._search.solved(self.vram + GIB, self.ram) or self._found
        return max(100 * (self._best.objective_us / better[0].objective_us - 1), 0)

    def _where(self, on_gpu: bool) -> str:
        layout, phrases = self.layout, []
        here = layout[(layout["device"] != CPU) == on_gpu]
        for part in PARTS:
            rows = here[here["part"] == part]
            spans = ranges(rows["layer"].dropna())
            blocks = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
            elsewhere = layout.drop(here.index).query("part == @part")["layer"].dropna()
            shared = rows["layer"].isin(elsewhere).sum()
            which = f" of blocks {blocks}" + f" ({shared} in part)" * bool(shared) if len(elsewhere) else ""
            phrases += [f"{part}{which}: {format_size(rows['bytes'].sum())}"] * bool(len(rows))
        return "; ".join(phrases) or "nothing"

    def _facts(self) -> dict[str, str]:
        search, best, offload = self._search, self._best, self.placement.offload_batch
        token_us = sum(best.decode_us.values())
        shares = sorted(best.decode_us.items(), key=lambda item: -item[1])
        speed = (
            f"{figure(self.predicted_tokens_per_s)} tokens/s in decode, {figure(self.predicted_prefill_tokens_per_s)} "
            f"in a prefill of {search.work.prompt:,}"
        )
        facts = {
            "for": f"{search.work}; {'either engine' if self.engine == BOTH else self.engine}",
            "machine": self.machine.title,
            f"predicted for {search.costs.engine}": speed
            + f"; {figure(best.objective_us / 1e6)} s in all" * (search.work.objective == "total"),
            "memory": f"{format_size(best.vram_bytes)} of {format_size(self.vram)} VRAM, "
            f"{format_size(best.ram_bytes)} of {format_size(self.ram)} RAM",
            "on the GPU": self._where(on_gpu=True),
            "on the CPU": self._where(on_gpu=False),
            "settings": f"{self.threads} thread{'s' * (self.threads > 1)}, batch {self.batch}"
            + (f", prefill offload from {offload} tokens" if offload else ", no prefill offload")
            * bool(best.vram_bytes),
            "bottleneck": ", ".join(f"{name} {us / token_us:.0%}" for name, us in shares if us >= token_us / 200),
        }
        if self.machine.gpu:
            gain = self.one_more_gib
            facts["one more GiB"] = f"{gain:.0f}% faster" if gain >= 0.5 else "buys nothing"
        plain = [
            f"{name}: {figure(1e6 / sum(candidate.decode_us.values()))} tokens/s"
            for name, candidate in self._rivals.items()
            if name.startswith("-")
        ]
        return facts | ({"plain flags, predicted": "; ".join(plain)} if plain else {})

    @property
    def notes(self) -> list[str]:
        notes, search = [], self._search
        if self.machine.extrapolated:
            notes.append("These figures are extrapolated: no such machine was measured.")
        if self.engine == BOTH and self.placement.rules:
            notes.append(
                "llama.cpp can run this plan, but may be faster with one made for it: use the engine llama.cpp."
            )
        if self.engine == LLAMA_CPP and search.costs.engine != LLAMA_CPP:
            notes.append("This profile has no prices for llama.cpp, so ours stand in; calibrate with its llama-bench.")
        if (excess := self.predicted_ram_bytes - self.machine.cpu.memory_bytes) > 0:
            disk = self.machine.disk_gb_per_s
            cost = f", up to {figure(excess / disk / 1e9)} s for each pass over it" if disk else ""
            notes.append(f"The machine is {format_size(excess)} short of RAM. Paging that in is not priced{cost}.")
        if self.batch < search.batch:
            notes.append("The batch was lowered to save VRAM.")
        return notes + [f"In llama.cpp {problem}." for problem in self._beyond_llama_cpp]

    def _commands(self) -> list[str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WorkbenchWarning)  # the notes say it
            return [printable(self.command(program)) for program in ("llama-server", "llama-bench")]

    def __repr__(self) -> str:
        facts = self._facts()
        width = max(map(len, facts))
        lines = [f"Plan for {self._search.model.name}", *(f"  {key:{width}}  {text}" for key, text in facts.items())]
        return "\n".join(map(printable, [*lines, *self.notes, "", *self._commands()]))

    def _repr_html_(self) -> str:
        style = "white-space:pre-wrap;user-select:all"
        commands = "".join(f'<pre style="{style}">{escape(line)}</pre>' for line in self._commands())
        return (
            facts_html(f"Plan for {self._search.model.name}", self._facts())
            + list_html(self.notes)
            + verbatim_html(commands)
        )


def _part(kind: str, name: str, layer: int | None, device: str) -> str:
    """Norms and routers count as attention, whose device they share."""
    if kind != "weight":
        return "KV"
    if layer is None:
        is_table = "token_embd" in name and device == CPU
        return (
            "embedding" if is_table else "head" if name.startswith(("output", "token_embd", "per_layer")) else "other"
        )
    return "experts" if "_exps" in name or "exp_probs_b" in name else "FFN" if _MATRIX.search(name) else "attention"
