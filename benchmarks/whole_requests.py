"""The time of a whole request in llama-server: the plan against --fit and a sweep of expert caches, in equal VRAM.

It needs the profile that `benchmarks.planner OUT --steps calibrate` leaves, and a GPU that nothing else uses.
--fit starts first, and what it is measured to hold is the others' budget. All stay loaded side by side, or in several
heats if the RAM is short, each with the plan. A round is one request in each: the prompts in a row, then the replies
in short turns, so that a machine whose speed drifts treats all alike. While time is left, the plan and its nearest
rivals run further rounds, in a heat of their own if they are no longer loaded. Rows are saved as they end, and a
second run does only the entrants and rounds that are missing.
"""

import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import workbench as wb
from workbench.common.formatting import table_text
from workbench.common.topology import ram_bytes
from workbench.common.units import GIB, MIB, ceil_div, parse_budget
from workbench.llamacpp.programs import program_beside

from .common import GPT_OSS_20B, LLAMA_8B, QWEN_30B, parser
from .llama_servers import FIRST_WORD, LlamaServer, ServerError, gpu_memory
from .planner_rows import Rows
from .request_entrants import FIT, PINNED_FIT, PLAN, Entrant, Entrants, Request
from .request_summary import nearest_rivals, summarize_cells, summarize_contest, summarize_entrants

BUDGETS_GIB = {f"{QWEN_30B}:skewed": (6.0, 10.0), f"{GPT_OSS_20B}:skewed": (4.5, 8.0), LLAMA_8B: (3.5, 4.5)}
_SECONDS_WITH_EXPERTS, _SECONDS_IF_DENSE = 100, 70  # for a budget; no further round starts that would end later
_TURN = 8  # tokens; a shared host's speed changes within a second
_WARM_PROMPT, _WARM_REPLY = 256, 48  # which load the kernels, and fill an expert cache
_USUAL_BATCH = 512
_TRACED_TOKENS = 256
_MOST_ROUNDS = 5
_RAM_RESERVE = 6 * GIB


@dataclass(eq=False)
class Running:
    entrant: Entrant
    server: LlamaServer

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            self.entrant.failure = str(error)
            print(f"{self.entrant.name} failed: {error}", flush=True)


@dataclass
class Attempt:
    """One request under way."""

    running: Running
    tokens: list[int]
    prompt_s: float = 0
    reply_s: float = 0


def _working(everyone: list[Running]) -> list[Running]:
    return [running for running in everyone if not running.entrant.failure]


def _heats(rivals: list[Entrant], room: int) -> Iterator[list[Entrant]]:
    """Group the rivals so that each group fits in `room` bytes of RAM. One that does not fit runs alone."""
    while rivals:
        heat = rivals[:1]
        for rival in rivals[1:]:
            if sum(entrant.ram_bytes for entrant in [*heat, rival]) <= room:
                heat.append(rival)
        yield heat
        rivals = [rival for rival in rivals if rival not in heat]


def _ram_to_spare() -> int:
    """Files in /dev/shm count against a container's limit."""
    in_files = shutil.disk_usage("/dev/shm").used if Path("/dev/shm").is_dir() else 0
    return min(ram_bytes() - in_files, psutil.virtual_memory().available) - _RAM_RESERVE


def _random_words(model: wb.Model, length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(FIRST_WORD, model.config.vocab_size, length).tolist()


class Contest:
    """One model at one nominal budget, at every depth."""

    def __init__(self, out: Path, entrants: Entrants, nominal_gib: float, slots_folder: Path) -> None:
        self._entrants, self._request, self._slots_folder = entrants, entrants.request, slots_folder
        self._servers, self._requests = Rows(out / "request_servers.csv"), Rows(out / "requests.csv")
        self._cell = {"model": entrants.model.name, "nominal_gib": nominal_gib}
        self._nominal, self._budget, self._heat = int(nominal_gib * GIB), 0, 0
        self._deadline, self._stack = 0.0, ExitStack()

    def run(self, seconds: float, ram: int | None) -> None:
        """The plan's rows are saved last in a heat, and say whether every entrant has had its first round."""
        self._deadline, done = time.monotonic() + seconds, self._servers.select(**self._cell)
        if len(done) and done["is_last"].any() and not self._short_of_rounds(*self._request.depths):
            return
        earlier = [table for table in (done, self._requests.select(**self._cell)) if len(table)]
        self._heat = max((int(table["heat"].max()) + 1 for table in earlier), default=0)
        finished, ram = set(done["entrant"]) if len(done) else set(), ram or _ram_to_spare()
        with self._stack:
            self._save_slots()
            started = [] if FIT in finished else [self._measured_fit()]
            self._budget = self._budget or (int(done["budget_bytes"].iloc[0]) if len(done) else self._nominal)
            plans, sweep = self._entrants.within(self._budget)
            room = ram - sum(plan.ram_bytes for plan in plans)
            rivals = [self._entrants.fitted(PINNED_FIT, self._nominal), *sweep]
            heats = list(_heats([rival for rival in rivals if rival.name not in finished], room))
            for heat in heats:
                self._run_heat(started, heat + plans, is_first_meeting=True, is_last=heat is heats[-1])
                started = []
            self._run_rematches(plans, sweep, room)

    def _run_rematches(self, plans: list[Entrant], sweep: list[Entrant], room: int) -> None:
        """Load the nearest rivals again that have rounds left. Each start of --fit needs a target of its own."""
        rivals = [*(self._entrants.fitted(name, self._nominal) for name in (FIT, PINNED_FIT)), *sweep]
        short = self._short_of_rounds(*self._request.depths)
        for heat in _heats([rival for rival in rivals if rival.name in short and not rival.failure], room):
            if any(self._further_round(heat + plans, depth) for depth in self._request.depths):
                self._run_heat([], heat + plans, is_first_meeting=False, is_last=True)

    def _short_of_rounds(self, *depths: int) -> set[str]:
        """Return the rivals that may be the best at one of the depths, and have rounds left there."""
        tables = [self._requests.select(**self._cell, depth=depth) for depth in depths]
        nearest = [nearest_rivals(table) for table in tables if len(table)]
        return {name for rounds in nearest for name in rounds.index[rounds < _MOST_ROUNDS]}

    def _further_round(self, entrants: list[Entrant], depth: int) -> list[Entrant]:
        """Return those who would run in one, or nobody if it has no plan, no rival or no time."""
        short = self._short_of_rounds(depth)
        working = [entrant for entrant in entrants if depth in entrant.depths and not entrant.failure]
        plans = [entrant for entrant in working if entrant.name == PLAN]
        rivals = [entrant for entrant in working if entrant.name in short]
        if not plans or not rivals:
            return []
        each_s = self._requests.select(**self._cell, depth=depth, entrant=PLAN)["total_s"].mean()
        return plans + rivals if time.monotonic() + each_s * len(plans + rivals) < self._deadline else []

    def _run_further_rounds(self, everyone: list[Running]) -> None:
        for _ in range(1, _MOST_ROUNDS):
            for depth in self._request.depths:
                chosen = self._further_round([running.entrant for running in everyone], depth)
                if chosen:
                    number = int(self._requests.select(**self._cell, depth=depth)["round"].max()) + 1
                    self._round([running for running in everyone if running.entrant in chosen], depth, number)

    def _run_heat(self, started: list[Running], entrants: list[Entrant], is_first_meeting: bool, is_last: bool) -> None:
        fresh = [self._start(entrant) for entrant in entrants if not entrant.failure]
        for running in _working(fresh):
            with running.noting_failure():
                running.server.wait()
        for running in _working(fresh):
            with running.noting_failure():
                running.server.complete(
                    self._words(min(_WARM_PROMPT, self._request.prompt), seed=0), _WARM_REPLY, reuses_cache=False
                )
        everyone = started + fresh
        for depth in self._request.depths if is_first_meeting else ():
            self._round([running for running in everyone if depth in running.entrant.depths], depth, 0)
        if is_last:
            self._run_further_rounds(everyone)
        servers = {id(running.entrant): running.server for running in everyone}
        for entrant in [*(running.entrant for running in started), *entrants]:
            vram = servers[id(entrant)].stop() if id(entrant) in servers else None
            self._servers.add(self._server_rows(entrant, vram, is_last and entrant is entrants[-1]))
        self._heat += 1

    def _server_rows(self, entrant: Entrant, vram: int | None, is_last: bool) -> list[dict[str, Any]]:
        variables = [f"{name}={value}" for name, value in entrant.variables.items()]
        row = {
            "heat": self._heat,
            "entrant": entrant.name,
            "status": "failed" if entrant.failure else "ok",
            "reason": entrant.failure,
            "budget_bytes": self._budget,
            "vram_peak_bytes": vram,
            "predicted_vram_bytes": entrant.predicted_vram_bytes,
            "flags": shlex.join([*variables, *entrant.arguments]),
            "notes": entrant.notes,
            "machine": self._entrants.machine.title,
            "is_last": is_last,
        }
        return [
            self._cell | {"depth": depth, **row, "predicted_total_s": entrant.predicted_s.get(depth)}
            for depth in entrant.depths
        ]

    def _start(self, entrant: Entrant) -> Running:
        """--fit reads how much VRAM is free, so nothing else starts until it has begun to allocate."""
        before = gpu_memory()
        if entrant.fits_itself:
            entrant.arguments += ["--fit-target", str(max(before.free - self._nominal, 0) // MIB)]
        command = [self._entrants.program, "-m", str(self._entrants.model.path), *entrant.arguments]
        running = Running(entrant, LlamaServer(command, entrant.variables, self._slots_folder))
        self._stack.callback(running.server.stop)
        if entrant.fits_itself:
            with running.noting_failure():
                running.server.wait(lambda: gpu_memory().used - before.used > self._nominal // 2)
        return running

    def _measured_fit(self) -> Running:
        """Start --fit alone, and take as the budget what it holds after a whole chunk at the greatest depth."""
        before, depth = gpu_memory().used, max(self._request.depths)
        running = self._start(self._entrants.fitted(FIT, self._nominal))
        with running.noting_failure():
            running.server.wait()
            self._prompt(running.server, depth, min(_USUAL_BATCH, self._request.prompt), seed=0, reply=8)
            self._budget = gpu_memory().used - before
        return running

    def _words(self, length: int, seed: int) -> list[int]:
        return _random_words(self._entrants.model, length, seed)

    def _slot(self, depth: int) -> str:
        return f"depth-{depth}"

    def _save_slots(self) -> None:
        """Reach each depth once, with as much on the GPU as fits. If that fails, each server reaches it itself."""
        depths = [d for d in self._request.depths if d and not (self._slots_folder / self._slot(d)).exists()]
        if not depths:
            return
        plain = self._entrants.fitted(FIT, self._nominal)
        running = self._start(Entrant("the server that saves the depths", plain.depths, plain.arguments))
        with running.noting_failure():
            running.server.wait()
            for depth in depths:
                running.server.complete(self._words(depth, seed=1), 1, reuses_cache=False)
                running.server.save_slot(self._slot(depth))
        running.server.stop()

    def _prompt(
        self, server: LlamaServer, depth: int, length: int, seed: int, reply: int = 1
    ) -> tuple[list[int], float]:
        """Run a prompt at a depth. Return all the tokens so far, and the prompt's seconds."""
        before = self._words(depth, seed=1)
        tokens = before + self._words(length, seed)
        if depth:
            with suppress(ServerError):
                server.restore_slot(self._slot(depth))
        answer = server.complete(tokens, reply, reuses_cache=depth > 0)
        if depth and answer.prompt_tokens != length:
            print(f"the saved depth was not used: {answer.prompt_tokens} tokens were run for {length}", flush=True)
            server.complete(before, 1, reuses_cache=False)
            answer = server.complete(tokens, reply)
        if answer.prompt_tokens != length:
            raise ServerError(f"it ran {answer.prompt_tokens} tokens for a prompt of {length}")
        return tokens + answer.tokens, answer.prompt_s

    def _round(self, everyone: list[Running], depth: int, number: int) -> None:
        """Each turn continues its reply. The server times all of a turn's tokens but the first, which count alike."""
        request, seed, attempts = self._request, 2 + number % _MOST_ROUNDS, []
        for running in _working(everyone):
            with running.noting_failure():
                attempts.append(Attempt(running, *self._prompt(running.server, depth, request.prompt, seed)))
        turns = np.array_split(range(request.reply), ceil_div(request.reply, _TURN))
        for turn, size in enumerate(map(len, turns)):
            for attempt in attempts[:: -1 if turn % 2 else 1]:
                if not attempt.running.entrant.failure:
                    with attempt.running.noting_failure():
                        answer = attempt.running.server.complete(attempt.tokens, size)
                        attempt.tokens += answer.tokens
                        attempt.reply_s += size * answer.s_per_token
        rows = []
        for attempt in attempts:
            if not attempt.running.entrant.failure:
                total_s = attempt.prompt_s + attempt.reply_s
                where = {"depth": depth, "heat": self._heat, "round": number, "entrant": attempt.running.entrant.name}
                times = {"prompt_s": attempt.prompt_s, "reply_s": attempt.reply_s, "total_s": total_s}
                sizes = {"prompt": request.prompt, "reply": request.reply}
                distinct = len(set(attempt.tokens[-request.reply :]))
                rows.append(self._cell | where | times | sizes | {"distinct_reply_tokens": distinct})
                print(
                    *self._cell.values(),
                    *where.values(),
                    f"{attempt.prompt_s:.2f} + {attempt.reply_s:.2f} s",
                    flush=True,
                )
        if rows:
            self._requests.add(rows)


def _recorded_routing(model: wb.Model) -> wb.ExpertTrace:
    """On the CPU, so that this process holds no VRAM, and over other tokens than any request's."""
    with wb.Decoder(model, "cpu", _TRACED_TOKENS, batch=1) as decoder, decoder.record_experts() as routing:
        decoder.prefill(_random_words(model, _TRACED_TOKENS, seed=2 + _MOST_ROUNDS))
    return routing


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", help="of a CUDA build, with llama-server and llama-fit-params beside it")
    options.add_argument(
        "--models", nargs="*", default=list(BUDGETS_GIB), metavar="MODEL[=GIB,...]",
        help="a part of a usual model's name, or another model with its budgets; with none, only the summary",
    )  # fmt: skip
    options.add_argument("--seconds", type=float, help="for each budget, after which only first rounds are run")
    options.add_argument("--ram", type=parse_budget, help="for the servers of one heat; by default what is free")
    options.add_argument("--prompt", type=int, default=Request.prompt)
    options.add_argument("--reply", type=int, default=Request.reply)
    options.add_argument("--depths", type=int, nargs="+", default=Request.depths)
    arguments = options.parse_args()
    out, request = arguments.out / "planner", Request(arguments.prompt, arguments.reply, tuple(arguments.depths))
    budgets: dict[str, tuple[float, ...]] = {}
    for text in arguments.models:
        name, _, sizes = text.partition("=")
        usual = [source for source in BUDGETS_GIB if name.lower() in source.lower()]
        if not usual and not sizes:
            options.error(f"{name} is none of {', '.join(BUDGETS_GIB)}; give its budgets, as in {name}=4,8")
        for source in usual or [name]:
            budgets[source] = tuple(map(float, sizes.split(","))) if sizes else BUDGETS_GIB[source]
    program = program_beside(arguments.llama_bench, "llama-server") if arguments.llama_bench else None
    if budgets and (program is None or request.reply < 2):
        options.error("it needs a --llama-bench with llama-server beside it, and a --reply of 2 or more")

    for source, sizes_gib in budgets.items():
        assert program is not None
        model = wb.load(source)
        routing = _recorded_routing(model) if model.config.experts else None
        entrants = Entrants(program, wb.Machine.load(out / "machine.json"), model, request, routing)
        usual_seconds = _SECONDS_WITH_EXPERTS if model.config.experts else _SECONDS_IF_DENSE
        with tempfile.TemporaryDirectory() as slots_folder:
            for gib in sizes_gib:
                started = time.monotonic()
                Contest(out, entrants, gib, Path(slots_folder)).run(arguments.seconds or usual_seconds, arguments.ram)
                print(f"{source} in {gib:g} GiB took {time.monotonic() - started:.0f} s", flush=True)
    servers, requests = Rows(out / "request_servers.csv").table, Rows(out / "requests.csv").table
    if len(servers) and len(requests):
        by_entrant = summarize_entrants(servers, requests)
        cells = summarize_cells(by_entrant)
        print(table_text(by_entrant), table_text(cells), summarize_contest(cells).round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
