"""Times several llama-bench processes in short turns, so that a machine whose speed drifts treats them alike.

All are loaded at once, and all but one are suspended. A suspension falls into a repeat, which is dropped.
"""

import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO

import numpy as np

from workbench.results.llama_bench import parse_json

_LAST_TEST_DECODES = re.compile(r"llama-bench: benchmark (\d+)/\1: generation run")
_REPEATS_IN_TURN = 3  # the dropped one included


def _run_until(process: subprocess.Popen[str], starts: int) -> None:
    """Until so many more repeats of its last test have started."""
    process.send_signal(signal.SIGCONT)
    line = ""
    for line in process.stderr or ():
        if not (starts := starts - bool(_LAST_TEST_DECODES.match(line))):
            process.send_signal(signal.SIGSTOP)
            return
    raise RuntimeError(f"llama-bench ended early: {line}")


def _rates(process: subprocess.Popen[str], output: IO[str]) -> list[float]:
    process.send_signal(signal.SIGCONT)
    process.communicate()
    output.seek(0)
    entry = parse_json(output.read(), "llama-bench's output")[-1]
    turns = np.reshape(entry["samples_ns"][:-1], (-1, _REPEATS_IN_TURN))
    return (entry["n_gen"] * 1e9 / turns[:, 1:].mean(axis=1)).tolist()


def decode_in_turns(commands: Sequence[Sequence[str]], rounds: int) -> list[list[float]]:
    """For each command, the tokens/s of its last test in each round. One more round comes first, to warm up."""
    options = ["-r", str((rounds + 1) * _REPEATS_IN_TURN + 1), "--no-warmup", "--progress", "-o", "json"]
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(len(commands)))
        outputs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        processes = []
        for command, output in zip(commands, outputs, strict=True):
            processes.append(subprocess.Popen([*command, *options], stdout=output, stderr=subprocess.PIPE, text=True))
            stack.callback(processes[-1].kill)
        list(pool.map(lambda process: _run_until(process, 1), processes))
        for process in processes * (rounds + 1):
            _run_until(process, _REPEATS_IN_TURN)
        return [rates[1:] for rates in pool.map(_rates, processes, outputs)]
