"""Finds the programs of a llama.cpp build, and runs those that only answer a question."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.display import printable
from ..common.units import MIB
from ..errors import WorkbenchError

Executable = str | os.PathLike[str]

OFFLOAD_VARIABLE = "GGML_OP_OFFLOAD_MIN_BATCH"

_MOST_BYTES = 4 * MIB  # llama-server's --help has some 60 KiB
_POLL_SECONDS = 0.05
ABORT = re.compile(r"(?<![\w-])[\w-]+\.(?:c|cpp|cu|h):[0-9]+: .+")  # as GGML_ABORT and GGML_ASSERT print it
_ERROR = re.compile(rf"\berror\b|out of memory|failed to (allocate|initialize)|{ABORT.pattern}", re.IGNORECASE)


class Answer(NamedTuple):
    """A program's exit status, and all that it printed."""

    status: int
    text: str

    @property
    def cause(self) -> str:
        return failure_cause(self.text.splitlines())


def failure_cause(lines: Sequence[str]) -> str:
    """Return a failed program's first error, since those after it say less and less, or else its last line."""
    said = [line.strip() for line in lines if line.strip()]
    errors = [line for line in said if _ERROR.search(line)]
    return printable([*errors, *said[-1:], "it printed nothing"][0][:300])


def program_beside(given: Executable, name: str) -> str | None:
    """Return the program `name` in the folder `given`, or in the folder of the program `given` or of its target."""
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        folders = [path]
    else:
        program = shutil.which(os.path.expanduser(given))
        folders = [Path(program).parent, Path(program).resolve().parent] if program else []
    found = (shutil.which(folder.absolute() / file) for folder in folders for file in (name, f"{name}.exe"))
    return next((str(program) for program in found if program), None)


def program_environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return our environment with these variables, and without those that would place a model behind our back."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    inherited.pop(OFFLOAD_VARIABLE, None)
    return inherited | dict(variables or {})


def ask(command: Sequence[str], seconds: float) -> Answer:
    """Run a program to its end. It is stopped if it takes more than `seconds`, or prints without end."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=program_environment()
            )
        except OSError as error:
            raise WorkbenchError(f"cannot run {command[0]}: {error.strerror or error}") from error
        deadline = time.monotonic() + seconds
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                if os.fstat(output.fileno()).st_size > _MOST_BYTES:
                    raise WorkbenchError(f"{command[0]} printed more than {_MOST_BYTES // MIB} MiB, and was stopped")
                if process.returncode is None and time.monotonic() > deadline:
                    raise WorkbenchError(f"{command[0]} did not answer within {seconds:g} s, and was stopped")
        finally:
            process.kill()
            process.wait()
        output.seek(0)
        return Answer(process.returncode, output.read(_MOST_BYTES).decode(errors="replace"))
