"""Runs llama-bench, or llama-batched-bench for the expert cache, and watches how much VRAM each test holds."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from ..backends.cuda.nvml import VramWatch
from ..errors import DeviceUnavailableError, WorkbenchError
from ..placement.placement import Placement
from .bench_output import parse_json
from .builds import BATCHED_BENCH, CURRENT, Build, bench_build, read_build
from .export import (
    FILLING_TOKENS,
    batched_work_arguments,
    bench_arguments,
    environment,
    server_arguments,
    work_arguments,
)
from .programs import Executable as Executable
from .programs import failure_cause, program_beside, program_environment

_REPEAT_STARTS = re.compile(r"llama-bench: benchmark (\d+)/(\d+): (\w+) run\b")
_BATCHED_RESULT = re.compile(r'\{"n_kv_max".*\}')


def _start(
    name: str, command: Sequence[str], variables: Mapping[str, str] | None, stdout: IO[str] | int, stderr: int
) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command, stdout=stdout, stderr=stderr, text=True, errors="replace", env=program_environment(variables)
        )
    except OSError as error:
        raise WorkbenchError(f"cannot run {name}: {error}") from error


def find_llama_bench(given: Executable) -> str:
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise WorkbenchError(f"{given} is not a program; give the path of llama.cpp's llama-bench")
    return found


@dataclass(frozen=True)
class Work:
    """What to time: a prompt and a reply, each at `depth`. Either may be of 0 tokens, and is then left out.

    `context` is what llama-batched-bench reserves at least. llama-bench reserves just what a test needs.
    """

    model: Path
    prompt: int
    reply: int
    depth: int
    context: int = 0


@dataclass(frozen=True)
class Repeat:
    """A repeat that llama-bench is starting."""

    test: int  # counted from 1
    tests: int
    part: str  # "depth", "prompt" or "generation"


@dataclass(frozen=True)
class BenchTest:
    """What one test measured."""

    phase: str
    tokens: int
    depth: int
    threads: int
    wall_us: list[float]  # of each repeat
    vram_bytes: int | None
    saw_gpu: bool

    @property
    def rates(self) -> list[float]:
        """Tokens/s of each repeat."""
        return [self.tokens * 1e6 / wall_us for wall_us in self.wall_us]


class LlamaBench:
    """A running llama-bench, which is killed when its `with` block ends.

    Each test makes one more repeat than is asked for, and that first one is dropped: llama-bench's own warm-up is
    a single token, and it records its CUDA graphs only on the second pass.
    """

    def __init__(
        self, executable: str, arguments: Sequence[object], repeats: int, variables: Mapping[str, str] | None = None
    ) -> None:
        command = [executable, *map(str, arguments), "-r", str(repeats + 1), "--progress", "-o", "json"]
        self._repeats, self._last_line = repeats, ""
        self._watch = VramWatch()
        self._vram_peaks: dict[int, int] = defaultdict(int)
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed by __exit__)
        try:
            self.process = _start("llama-bench", command, variables, stdout=self._output, stderr=subprocess.PIPE)
        except WorkbenchError:
            self._output.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._output, self.process:
            self.process.kill()

    def progress(self) -> Iterator[Repeat]:
        """Yield each repeat as it starts.

        llama.cpp's memory only grows during a test, so it is read here, not by a thread that would take a core.
        """
        for line in self.process.stderr or ():
            self._last_line = line.strip() or self._last_line
            if started := _REPEAT_STARTS.match(line):
                repeat = Repeat(int(started[1]), int(started[2]), started[3])
                held = self._watch.read(self.process.pid) or 0
                self._vram_peaks[repeat.test] = max(self._vram_peaks[repeat.test], held)
                yield repeat

    def finish(self) -> list[BenchTest]:
        """Wait for the end, and return the tests in llama-bench's order."""
        for _ in self.progress():
            pass
        if status := self.process.wait():
            raise WorkbenchError(f"llama-bench ended with status {status}: {self._last_line}")
        self._output.seek(0)
        entries = parse_json(self._output.read(), "llama-bench's output")
        try:
            tests = [self._test(number, entry) for number, entry in enumerate(entries, 1)]
        except (KeyError, TypeError, ValueError):
            tests = []
        if not tests or any(len(test.wall_us) != self._repeats or min(test.wall_us) <= 0 for test in tests):
            raise WorkbenchError("llama-bench did not report the results that it was asked for")
        return tests

    def _test(self, number: int, entry: dict[str, Any]) -> BenchTest:
        prompt = entry.get("n_prompt", 0)
        return BenchTest(
            phase="prefill" if prompt else "decode",
            tokens=prompt + entry.get("n_gen", 0),
            depth=entry.get("n_depth", 0),
            threads=entry.get("n_threads", 0),
            wall_us=[nanoseconds / 1e3 for nanoseconds in entry["samples_ns"][1:]],
            vram_bytes=self._vram_peaks[number] or None,
            saw_gpu=entry.get("gpu_info") != "",
        )


def run_llama_bench(
    executable: str,
    arguments: Sequence[object],
    repeats: int,
    needs_gpu: bool,
    variables: Mapping[str, str] | None = None,
) -> list[BenchTest]:
    """Run it to the end. Without a GPU it would fall back to the CPU and say nothing, so `needs_gpu` checks."""
    with LlamaBench(executable, arguments, repeats, variables) as bench:
        tests = bench.finish()
    if needs_gpu and not all(test.saw_gpu for test in tests):
        raise WorkbenchError("this llama-bench sees no GPU; build llama.cpp with CUDA")
    return tests


def run_placement(
    llama_bench: str, placement: Placement, batch: int, threads: int, work: Work, repeats: int, needs_gpu: bool
) -> list[BenchTest]:
    """Time one stream under a placement, with its variables and in the spelling of the build of this llama-bench."""
    if placement.moe_cache_mib:
        return _run_with_cache(llama_bench, placement, batch, threads, work, repeats)
    build = _build_or_current(llama_bench)
    arguments = work_arguments(work.model, work.prompt, work.reply, work.depth)
    arguments += bench_arguments(placement, batch, threads, build)
    return run_llama_bench(llama_bench, arguments, repeats, needs_gpu, environment(placement, build))


def _build_or_current(llama_bench: str) -> Build:
    """A wrapper may not answer --help. If the program is broken, its run will say how."""
    try:
        return bench_build(llama_bench)
    except WorkbenchError:
        return CURRENT


def _run_with_cache(
    llama_bench: str, placement: Placement, batch: int, threads: int, work: Work, repeats: int
) -> list[BenchTest]:
    """llama-batched-bench has no depth. A reply follows a prompt that long, and a prompt is timed by what it adds."""
    executable = program_beside(llama_bench, BATCHED_BENCH)
    if executable is None:
        raise DeviceUnavailableError(
            f"llama-bench has no flags for the expert cache, and there is no {BATCHED_BENCH} beside {llama_bench}; "
            "build that target of llama.cpp too"
        )
    build, reply = read_build(executable), work.reply or 1
    before, after = max(work.depth, 1), work.depth + work.prompt  # the lengths of prompts
    lengths = sorted({*([before] if work.reply or work.depth else []), *([after] if work.prompt else [])})
    context = max(work.context, lengths[-1] + max(reply, FILLING_TOKENS))
    arguments = server_arguments(replace(placement, slots=1, kv_unified=False), context, batch, threads, build)
    arguments += batched_work_arguments(",".join(map(str, lengths)), reply, repeats)
    command = [executable, "-m", str(work.model), *arguments, "--output-format", "jsonl"]
    rows, vram_bytes = _batched_rows(command, environment(placement, build))
    timed = {length: [row for row in rows if row.prompt == length][1:] for length in lengths}
    if any(len(found) != repeats for found in timed.values()):
        raise WorkbenchError(f"{BATCHED_BENCH} did not report the results that it was asked for")

    tests = []
    if work.prompt:
        depth_us = min(row.prompt_us for row in timed[before]) if work.depth else 0.0
        wall_us = [row.prompt_us - depth_us for row in timed[after]]
        tests.append(BenchTest("prefill", work.prompt, work.depth, threads, wall_us, vram_bytes, saw_gpu=True))
    if work.reply:
        wall_us = [row.reply_us for row in timed[before]]
        tests.append(BenchTest("decode", work.reply, work.depth, threads, wall_us, vram_bytes, saw_gpu=True))
    if any(min(test.wall_us) <= 0 for test in tests):
        raise WorkbenchError(f"the work is too short for {BATCHED_BENCH} to time at depth {work.depth}; give it more")
    return tests


class _Row(NamedTuple):
    prompt: int
    prompt_us: float
    reply_us: float


def batched_results(process: subprocess.Popen[str]) -> Iterator[str]:
    """Yield the JSON of each row as llama-batched-bench prints it. If it then fails, raise with the cause."""
    log = []
    for line in process.stdout or ():
        if result := _BATCHED_RESULT.search(line):
            yield result[0]
        else:
            log.append(line)
    if status := process.wait():
        raise WorkbenchError(f"{BATCHED_BENCH} ended with status {status}: {failure_cause(log)}")


def _batched_rows(command: Sequence[str], variables: Mapping[str, str]) -> tuple[list[_Row], int | None]:
    """Run llama-batched-bench to its end. Return its rows, and the most VRAM that it held as it printed one."""
    watch, vram_bytes = VramWatch(), 0
    results = []
    with _start(BATCHED_BENCH, command, variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            for result in batched_results(process):
                vram_bytes = max(vram_bytes, watch.read(process.pid) or 0)
                results.append(result)
        finally:
            process.kill()
    try:
        rows = [_Row(row["pp"], 1e6 * row["t_pp"], 1e6 * row["t_tg"]) for row in map(json.loads, results)]
    except (KeyError, TypeError, ValueError):
        rows = []
    return rows, vram_bytes or None
