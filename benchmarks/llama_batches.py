"""Times replies in several llama-batched-bench processes, which load side by side and then run one after the other."""

import json
import signal
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

from workbench.llamacpp.export import FILLING_TOKENS
from workbench.llamacpp.programs import program_environment
from workbench.llamacpp.runner import batched_results

from .llama_servers import vram_freed_by_killing

# Replies that are not timed: the pause comes after the first, and the second fills a cache.
_BEFORE = (1, FILLING_TOKENS)


class Replies(NamedTuple):
    rates: list[float]
    vram_bytes: int | None


def _rates(process: subprocess.Popen[str]) -> Iterator[float]:
    for result in batched_results(process):
        yield json.loads(result)["speed_tg"]
    raise SystemExit("llama-batched-bench ended before it had timed every reply")


def _paused_once_loaded(process: subprocess.Popen[str]) -> Iterator[float]:
    rates = _rates(process)
    next(rates)
    process.send_signal(signal.SIGSTOP)
    return rates


def time_replies(commands: Sequence[list[str]], tokens: int, repeats: int) -> list[Replies]:
    """Each process is given one more reply, so that it still holds its VRAM when that is measured."""
    lengths = ",".join(map(str, [*_BEFORE, *[tokens] * (repeats + 1)]))
    work = ["-npp", "1", "-ntg", lengths, "-npl", "1", "--output-format", "jsonl"]
    with ThreadPoolExecutor(len(commands)) as pool, ExitStack() as stack:
        processes = []
        for command in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            processes.append(stack.enter_context(subprocess.Popen(command + work, env=program_environment(), **pipes)))
            stack.callback(processes[-1].kill)
        replies = []
        for process, rates in list(zip(processes, pool.map(_paused_once_loaded, processes), strict=True)):
            process.send_signal(signal.SIGCONT)
            replies.append(Replies(list(islice(rates, 1, 1 + repeats)), vram_freed_by_killing(process)))
    return replies
