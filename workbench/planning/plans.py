"""The Plan: a placement, the reasons for it, its flags, and the means to check it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd

from ..common.device_names import FIRST_GPU
from ..common.display import command_html, facts_html, list_html, printable
from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.formatting import figure
from ..common.provenance import PREDICTED, Provenance, with_provenance
from ..common.units import GIB, parse_budget
from ..decoder import Decoder
from ..decoder.budgets import Budgets, Sizes
from ..errors import OutOfMemoryError, WorkbenchError, WorkbenchWarning, whole_number
from ..llamacpp.apps import Settings, app_settings
from ..llamacpp.builds import BATCHED_BENCH, is_llama_bench
from ..llamacpp.expert_biases import uncached
from ..llamacpp.export import batched_work_arguments, bench_arguments, environment, server_arguments
from ..llamacpp.runner import Executable
from ..llamacpp.server_presets import preset_text
from ..llamacpp.shells import POSIX, shell_line
from ..model.outline import Outline
from ..placement import Placement
from ..sources import Source
from . import wording
from .advice import what_would_fit
from .budgets import Memory, listed_budgets, settle_budget
from .candidates import Candidate
from .engines import vram_by_gpu
from .layout import held_by_device, layout_table
from .memory_check import checked_candidates
from .notes import plan_notes
from .race import ALIKE
from .search import Search
from .verification import Verification
from .workload import BOTH, Aim, Workload

_RUNNERS_UP = 2
_CURVE_POINTS = 13
_FOR_LLAMA_CPP = "made for llama.cpp"


class Plan:
    """What `wb.plan` returns. All its figures are predictions, until `verify` puts measured ones beside them.

    `vram` and `predicted_vram_bytes` are of all GPUs together; `vram_by_gpu` has each one's budget.
    """

    def __init__(self, search: Search, budget: Memory, llama_bench: Executable | None, aim: Aim | None = None) -> None:
        problem = search.problem
        self._aim = aim or problem.work.aim
        self._found, self._memory_check = checked_candidates(search, budget, self._aim)
        if not self._found:
            raise OutOfMemoryError(what_would_fit(search, budget))
        self._search, self._problem, self._budget, self._llama_bench = search, problem, budget, llama_bench
        self._best = best = self._found[0]
        self.vram, self.vram_by_gpu, self.ram = budget.total_vram, dict(budget.vram), budget.ram
        self.engine, self.machine = problem.engine, problem.machine
        self.context, self.depth = problem.work.context, problem.work.depth
        self.placement: Placement = best.placement
        self.batch, self.threads = best.batch, best.threads
        self.predicted_tokens_per_s = best.tokens_per_s
        self.predicted_low_tokens_per_s = best.low_tokens_per_s
        self.predicted_high_tokens_per_s = best.high_tokens_per_s
        self.predicted_first_token_s = best.prompt.total_us / 1e6
        self.predicted_prefill_tokens_per_s = problem.work.prompt * 1e6 / best.prompt.total_us
        self.predicted_total_s = best.time_us(problem.work, Aim.REQUEST) / 1e6
        self.predicted_vram_bytes, self.predicted_ram_bytes = best.vram_bytes, best.ram_bytes

    def decoder(self, mode: str = "replay") -> Decoder:
        """Open the plan in the workbench's engine, within its budget. The model is downloaded or generated only now."""
        settings = self.placement, self.context, self.batch, self.threads
        return Decoder(self._source, *settings, mode=mode, vram=self._budgets or None)

    @property
    def _source(self) -> Source:
        model = self._problem.model
        return (model.source or model) if isinstance(model, Outline) else model

    @property
    def _budgets(self) -> Budgets:
        return tuple(self.vram_by_gpu.values()) if len(self.vram_by_gpu) > 1 else self.vram

    # Exports

    @property
    def llama_cpp_args(self) -> list[str]:
        """The arguments for llama-server, without the model. `llama_cpp_env` goes with them."""
        self._warn_of_llama_cpp()
        return self._problem.arguments(self._best)

    @property
    def llama_cpp_env(self) -> dict[str, str]:
        """The environment variables for llama.cpp; usually none."""
        return environment(self.placement, self._problem.build)

    @property
    def llama_bench_args(self) -> list[str]:
        """The arguments for llama-bench, without the model: a prompt and some tokens at the plan's depth."""
        self._warn_of_llama_cpp()
        problem, work, placement = self._problem, self._problem.work, self.placement
        if placement.moe_cache_mib:
            message = f"llama-bench has no expert cache, and runs this plan without it; use {BATCHED_BENCH}"
            warnings.warn(message, WorkbenchWarning, stacklevel=2)
            placement = uncached(placement)
        test = ["-p", str(work.prompt), "-n", str(self._bench_tokens), "-d", str(work.prefill_depth)]
        settings = placement, self._bench_batch, self.threads, problem.build
        return bench_arguments(*settings, other_gpus=problem.has_several_gpus) + test

    @property
    def _bench_tokens(self) -> int:
        work = self._problem.work
        return min(128, max(work.slot_context - work.prefill_depth, 1))

    @cached_property
    def _bench_batch(self) -> int:
        work = self._problem.work
        if self.engine == WORKBENCH or self._problem.server.suits_llama_bench:
            return self.batch
        context = min(work.prefill_depth + max(work.prompt, self._bench_tokens), work.context)
        return self._search.pricer.batch_for_llama_bench(self._best, context, self._budget)

    @property
    def _batched_bench_args(self) -> list[str]:
        problem, work = self._problem, self._problem.work
        settings = (
            self._search.pricer.for_batched_bench(self._best),
            work.context,
            self.batch,
            self.threads,
            problem.build,
        )
        test = batched_work_arguments(work.prompt, min(128, max(work.slot_context - work.prompt, 1)))
        return server_arguments(*settings, other_gpus=problem.has_several_gpus) + test

    @property
    def _model_path(self) -> str:
        model = self._problem.model
        return str(model.path.absolute()) if model.is_local else "MODEL.gguf"

    def command(self, program: str = "llama-server", shell: str = POSIX) -> str:
        """Return a line for llama-server or, if `program` is so named, for llama-bench or llama-batched-bench.

        `shell` is "posix", "powershell" or "cmd".
        """
        program = str(program)
        if program.lower().removesuffix(".exe").endswith(BATCHED_BENCH):
            arguments = self._batched_bench_args
        else:
            arguments = self.llama_bench_args if is_llama_bench(program) else self.llama_cpp_args
        return shell_line([program, "-m", self._model_path, *arguments], self.llama_cpp_env, shell)

    def preset(self) -> str:
        """Return the text of an INI file for llama-server's --models-preset."""
        arguments = ["-m", self._model_path, *self.llama_cpp_args]
        return preset_text(self._problem.model.name, arguments, self.llama_cpp_env, self._problem.build)

    def settings(self, app: str | None = None) -> Settings:
        """Return what to type into "lm-studio" or "ollama"; by default, into the app that the plan was made for."""
        problem = self._problem
        if (chosen := app or problem.app) is None:
            raise WorkbenchError("this plan was made for no app; plan with app='lm-studio' or app='ollama'")
        return app_settings(
            chosen,
            self.placement,
            self.context,
            self.batch,
            self.threads,
            blocks=self._search.pricer.program.blocks,
            model=self._model_path,
            other_gpus=problem.has_several_gpus,
        )

    @cached_property
    def _problem_in_llama_cpp(self) -> str | None:
        if self.engine != WORKBENCH:
            return None
        pricer = self._search.pricer
        needed = Memory(vram_by_gpu(pricer.buffers(self.placement, self.batch, LLAMA_CPP)), 0)
        return None if needed.fits(self._budget) else f"it would need {needed.vram_in_words} of VRAM"

    def _warn_of_llama_cpp(self) -> None:
        if self._problem_in_llama_cpp:
            message = f"this plan is for the workbench; in llama.cpp {self._problem_in_llama_cpp}"
            warnings.warn(f"{message}. Plan with engine='llama.cpp'", WorkbenchWarning, stacklevel=3)

    # Other plans

    @cached_property
    def alternatives(self) -> dict[str, Plan]:
        """The plans with the fastest reply and the fastest first token, where they beat this one at that."""
        found = {}
        if self.machine.gpu:
            for aim in (Aim.REPLY, Aim.FIRST_TOKEN):
                other = self if aim == self._aim else Plan(self._search, self._budget, self._llama_bench, aim)
                work = self._problem.work
                if ALIKE * other._best.time_us(work, aim) < self._best.time_us(work, aim):
                    found[aim.value] = other
        return found

    @cached_property
    def _for_llama_cpp(self) -> Plan | None:
        """The plan made for llama.cpp alone, if this one is for both engines and loses to it there."""
        if self.engine != BOTH or not self.machine.gpu:
            return None
        search, work = self._search.changed(engine=LLAMA_CPP), self._problem.work
        other = Plan(search, self._budget, self._llama_bench, self._aim)
        this = search.pricer.price(self.placement, self.batch)
        return other if ALIKE * other._best.time_us(work, self._aim) < this.time_us(work, self._aim) else None

    @cached_property
    def _baselines(self) -> dict[str, Candidate]:
        return self._search.baselines(self._budget, self._best)

    @property
    def _rivals(self) -> dict[str, Candidate]:
        runners_up = {f"runner-up {n}": other for n, other in enumerate(self._found[1 : 1 + _RUNNERS_UP], 1)}
        alternatives = {name: other._best for name, other in self.alternatives.items()}
        return {"plan": self._best} | runners_up | alternatives | self._baselines

    @property
    def candidates(self) -> pd.DataFrame:
        """The plan, its runners-up and alternatives, and the best plain -ngl and --n-cpu-moe within the same budget."""
        return self._sourced(self._search.pricer.table(self._rivals))

    def _sourced(self, table: pd.DataFrame) -> pd.DataFrame:
        return with_provenance(table, Provenance(PREDICTED, self._problem.model.name, self.machine.title))

    def verify(self, rounds: int = 3, tokens: int = 32, prefill: bool = True, progress: bool = True) -> pd.DataFrame:
        """Run the candidates on this machine, in turns and within the budget: predicted beside measured."""
        verification = Verification(self._search.pricer, self._budgets, self._llama_bench, tokens)
        measured = verification.run(self._source, list(self._rivals.values()), rounds, prefill, progress)
        table = pd.concat([self.candidates, measured], axis=1)
        table["error_pct"] = 100 * (table["predicted_tokens_per_s"] / table["tokens_per_s"] - 1)
        return self._sourced(table)

    def changed(self, vram: Sizes = None, context: int | None = None, depth: int | None = None) -> Plan:
        """Return the plan for another budget, context or depth, with all else the same.

        With several GPUs, `vram` is a list, or a total that is divided as this plan's is.
        """
        old = self._problem.work
        context = old.context if context is None else whole_number("context", context)
        depth = old.depth if depth is None else depth
        prompt = min(old.prompt, max(context // old.streams, 1))
        work = Workload.checked(context, depth, prompt, old.reply, old.objective, old.streams)
        sizes, machine, budget = listed_budgets(vram), self.machine, self._budget
        if len(sizes) == 1:
            budget = budget.with_total(sizes[0])
        elif sizes:
            machine, budget = settle_budget(machine, sizes, self.ram)
        is_same = work == old and machine == self.machine
        search = self._search if is_same else self._search.changed(work=work, machine=machine)
        return Plan(search, budget, self._llama_bench, self._aim)

    def curve(self, budgets: Iterable[int | str] | None = None) -> pd.DataFrame:
        """Return the best plan and the baselines for each VRAM budget; by default from none to room for everything.

        Several GPUs divide each budget as they do this plan's.
        """
        search, pricer = self._search, self._search.pricer
        if budgets is None:
            most = search.whole_vram_bytes() if self.machine.gpu else 0
            budgets = np.unique(np.linspace(0, most, _CURVE_POINTS).astype(int)).tolist()
        tables = []
        for total in map(parse_budget, budgets):
            budget = self._budget.with_total(total)
            if found := search.solved(budget, self._aim):
                plain = search.baselines(budget, found[0])
                named = {"plan": found[0]} | {flags.split()[0]: candidate for flags, candidate in plain.items()}
                tables.append(pricer.table(named).assign(vram_budget_bytes=total))
        if not tables:
            return self.candidates.iloc[:0].assign(vram_budget_bytes=0)
        return self._sourced(pd.concat(tables, ignore_index=True))

    # The reasons

    @property
    def layout(self) -> pd.DataFrame:
        """Bytes by block, part and device. The embedding and the head have no block."""
        return self._sourced(layout_table(self._best.buffers))

    @property
    def bottleneck(self) -> str:
        """The resource that most of a decoded token's time goes to."""
        return self._best.token.bottleneck(self.machine.cpu.read_gb_per_s)

    @cached_property
    def one_more_gib(self) -> float:
        """By how many percent the objective would speed up with a GiB more of VRAM, on the first GPU in use."""
        gpu = next(iter(self.placement.named_gpus), FIRST_GPU)
        better = self._search.solved(self._budget.with_more(GIB, [gpu]))
        return max(100 * (self._best.objective_us / (better or self._found)[0].objective_us - 1), 0)

    def _facts(self) -> dict[str, str]:
        pricer, best, app = self._search.pricer, self._best, self._problem.app
        engine = f"either engine, chosen for the {WORKBENCH}" if self.engine == BOTH else self.engine
        facts = {
            "for": f"{self._problem.work}; {f'{app.title}, priced as {engine}' if app else engine}",
            "machine": self.machine.title,
            **wording.speed_facts(pricer, best),
            "rests on": wording.basis_fact(pricer),
            "memory": wording.memory_fact(pricer, best, self._budget),
            **held_by_device(self.layout, {gpu: card.name for gpu, card in self.machine.gpus.items()}),
            **wording.cache_facts(pricer, best),
            **wording.server_facts(best),
            "settings": wording.settings_fact(best),
            "bottleneck": wording.bottleneck_fact(pricer, best),
            "would help most": wording.help_fact(pricer, best, self.one_more_gib),
        }
        if self._baselines:
            plain = (f"{flags}: {figure(other.tokens_per_s)} tokens/s" for flags, other in self._baselines.items())
            facts[f"plain flags in {pricer.costs.engine}"] = "; ".join(plain)
        return facts

    @property
    def notes(self) -> list[str]:
        notes = plan_notes(self._search.pricer, self._best, self._budget)
        if self.placement.moe_cache_mib and self._search.pricer.for_batched_bench(self._best) != self.placement:
            notes.append(f"{BATCHED_BENCH} needs room for a whole batch's logits, so it is given less expert cache.")
        if not self.placement.moe_cache_mib and self._bench_batch < self.batch:
            notes.append(
                "llama-bench needs room for a whole batch's logits, so it is given a smaller batch, and its prompt "
                "will be slower than llama-server's."
            )
        if self._problem_in_llama_cpp:
            notes.append(f"In llama.cpp {self._problem_in_llama_cpp}.")
        return [*notes, self._memory_check] if self._memory_check else notes

    def _exports(self, shell: str) -> list[tuple[str, str]]:
        """Return what there is to copy, each with the line that introduces it, if any does."""
        bench = BATCHED_BENCH if self.placement.moe_cache_mib else "llama-bench"
        others = {_FOR_LLAMA_CPP: self._for_llama_cpp} if self._for_llama_cpp else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WorkbenchWarning)  # the notes say it
            exports = [("", self._export(shell)), *([] if self._problem.app else [("", self.command(bench, shell))])]
            for name, other in (others | self.alternatives).items():
                speed = wording.speed_in_words(other._search.pricer, other._best)
                heading = f"{name[0].upper()}{name[1:]}, predicted for {other._search.pricer.costs.engine}: {speed}"
                exports.append((heading, other._export(shell)))
        return exports

    def _export(self, shell: str) -> str:
        return repr(self.settings()) if self._problem.app else self.command(shell=shell)

    def text(self, shell: str = POSIX) -> str:
        """Return the plan in words, with its commands for `shell`."""
        facts = self._facts()
        width = max(map(len, facts))
        lines = [f"Plan for {self._problem.model.name}", *(f"  {key:{width}}  {text}" for key, text in facts.items())]
        lines = [*map(printable, [*lines, *self.notes]), ""]
        for heading, export in self._exports(shell):
            lines += ["", heading, export] if heading else [export]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        exports = "".join(command_html(heading, export) for heading, export in self._exports(POSIX))
        title = f"Plan for {self._problem.model.name}"
        return facts_html(title, self._facts()) + list_html(self.notes) + exports
