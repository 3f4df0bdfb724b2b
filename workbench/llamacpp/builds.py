"""What a build of llama.cpp accepts, of all that an export may give it. Builds reject flags that they do not know."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PureWindowsPath

from ..errors import UnsupportedError, WorkbenchError
from ..opset.operands import KV_GROUP_BYTES
from .known_flags import BENCH, CLI, SERVER
from .programs import Executable, ask, program_beside

BATCHED_BENCH, FIT_PARAMS = "llama-batched-bench", "llama-fit-params"
HELP_SECONDS = 30.0  # a CUDA build loads its libraries first

# The flags that not every build has.
_PLACING_FLAGS = ("-ot", "-dev", "--cpu-moe", "--n-cpu-moe", "--no-op-offload", "--swa-full", "--fit")
_LATER_VALUES = ("-fa on", "-ngl all")  # at first, one took no value and the other only a number
_SERVING_FLAGS = ("-kvu", "--mmproj", "--spec-type", "--cache-ram", "--ctx-checkpoints", "--models-preset")
_CURRENT_FLAGS = ("-lm", "--n-cpu-ffn", "--moe-cache-mib", "--moe-cache-cpu-share")
_OLDER_FLAGS = ("--no-mmap", "--mlock", "-dio")
_SERVER_FLAGS = frozenset([*_PLACING_FLAGS, *_LATER_VALUES, *_SERVING_FLAGS, *_CURRENT_FLAGS, *_OLDER_FLAGS])
_BENCH_FLAGS = frozenset(["-ot", "-dev", "--n-cpu-moe", "-nopo", "-lm", "-mmp", "-dio"])

_HELP_ENTRY = re.compile(r"^ {0,2}(?=-)", re.MULTILINE)
_SPELLINGS = re.compile(r"(?:--?[a-zA-Z][\w.-]*,? *)+")
_ALLOWED_VALUES = re.compile(r"allowed values:([\w,\s]+)")


@dataclass(frozen=True)
class Build:
    """`flags` are llama-server's and `bench_flags` llama-bench's, of those that differ between builds.

    `path` is the program or folder that it was read from, if it was.
    """

    flags: frozenset[str]
    bench_flags: frozenset[str]
    cache_types: frozenset[str]
    name: str = field(compare=False)
    path: str | None = field(default=None, compare=False)

    @property
    def has_expert_cache(self) -> bool:
        return "--moe-cache-mib" in self.flags

    @property
    def has_cpu_share(self) -> bool:
        return "--moe-cache-cpu-share" in self.flags

    @property
    def has_offload_variable(self) -> bool:
        """No --help lists the variable. It is of about the age of -dio, which -lm later replaced."""
        return bool({"-dio", "-lm"} & self.flags)

    def load_arguments(self, mode: str, for_bench: bool = False) -> list[str]:
        """Return a load mode in this build's spelling. An older llama-bench cannot lock memory, and runs without."""
        if mode == "mmap":
            return []
        if "-lm" in (self.bench_flags if for_bench else self.flags):
            return ["-lm", mode]
        words = []
        if not mode.startswith("mmap"):
            words += ["-mmp", "0"] if for_bench else ["--no-mmap"]
        if mode == "dio":
            words += ["-dio", "1"] if for_bench else ["-dio"]
        if "mlock" in mode and not for_bench:
            words.append("--mlock")
        return words

    def check(self, arguments: Iterable[str], for_bench: bool = False) -> None:
        """Raise if the build lacks a flag among these exported arguments."""
        lacking = _BENCH_FLAGS - self.bench_flags if for_bench else _SERVER_FLAGS - self.flags
        if rejected := [word for word in arguments if word in lacking]:
            where = f" in its {BENCH}" if for_bench else ""
            raise UnsupportedError(f"{self} has no {' or '.join(rejected)}{where}; use a newer build, or do without")

    def check_cache_types(self, kv_types: Iterable[str]) -> None:
        for kind in kv_types:
            if kind not in self.cache_types:
                raise UnsupportedError(f"{self} has no {kind} KV cache, only {', '.join(sorted(self.cache_types))}")

    def __str__(self) -> str:
        return self.name


CURRENT = Build(
    flags=_SERVER_FLAGS - set(_OLDER_FLAGS),
    bench_flags=_BENCH_FLAGS - {"-mmp", "-dio"},
    cache_types=frozenset(KV_GROUP_BYTES),
    name="the current llama.cpp",
)
OLDER = Build(  # as build 9222
    flags=_SERVER_FLAGS - set(_CURRENT_FLAGS),
    bench_flags=_BENCH_FLAGS - {"-lm"},
    cache_types=CURRENT.cache_types - {"f8_e4m3"},
    name="an older llama.cpp",
)
_NAMED = {"current": CURRENT, "older": OLDER}


def read_build(given: Build | Executable | None = None) -> Build:
    """Return the build named "current" (also None) or "older", or the one that a program or a folder belongs to.

    Of a path, the --help of its llama-server and its llama-bench are read. Where there is no server, another program
    speaks for it. Nothing but those programs shows an expert cache, so a llama-bench by itself counts as having none.
    """
    if given is None or isinstance(given, Build):
        return given or CURRENT
    if isinstance(given, str) and given.lower() in _NAMED:
        return _NAMED[given.lower()]
    choices = "current, older, or the path of llama.cpp's llama-server or of its folder"
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in os.fspath(given):
        raise WorkbenchError(f"a build is {choices}, not {given!r}")
    path = os.path.expanduser(given)
    program = shutil.which(path)
    if program is None and not os.path.isdir(path):
        raise WorkbenchError(f"{given} is not a program or a folder; a build is {choices}")

    bench = program if program and is_llama_bench(program) else program_beside(path, BENCH)
    others = [program_beside(path, name) for name in (SERVER, CLI, BATCHED_BENCH, FIT_PARAMS)]
    is_server = program is not None and "server" in PureWindowsPath(program).name.lower()
    server = program if is_server else next(filter(None, [*others, program if program != bench else None]), None)
    if server:
        build = _server_build(server, is_server or server == others[0])
        build = replace(build, bench_flags=bench_build(bench).bench_flags) if bench else build
    elif bench:
        build = bench_build(bench)
    else:
        raise WorkbenchError(f"{given} holds no {SERVER}, {BENCH} or other program of llama.cpp; give its folder `bin`")
    return replace(build, name=f"the llama.cpp at {given}", path=os.path.abspath(program or path))


def bench_build(executable: str) -> Build:
    """Return what a llama-bench's own --help shows of its build."""
    listed = _BENCH_FLAGS & _help_entries(executable).keys()
    like = CURRENT if "-lm" in listed else OLDER
    flags = like.flags - {"--moe-cache-mib", "--moe-cache-cpu-share"} - ({"-dio"} - listed)
    return Build(flags, listed, like.cache_types, name=f"the llama.cpp at {executable}", path=executable)


def _server_build(executable: str, is_server: bool) -> Build:
    """Its llama-bench is taken to be of the same age. Programs other than the server do not list the serving flags."""
    entries = _help_entries(executable)
    listed = set(_SERVER_FLAGS & entries.keys())
    if re.search(r"\bon\b", entries.get("-fa", "")):
        listed.add("-fa on")
    if "'all'" in entries["-ngl"]:
        listed.add("-ngl all")
    if not is_server and "--fit" in listed:  # which is newer than nearly all of them
        listed.update(_SERVING_FLAGS)
    like = CURRENT if "-lm" in listed else OLDER
    allowed = _ALLOWED_VALUES.search(entries.get("-ctk", ""))
    cache_types = CURRENT.cache_types.intersection(re.findall(r"\w+", allowed[1])) if allowed else OLDER.cache_types
    return Build(frozenset(listed), like.bench_flags, cache_types, name=executable)


def _help_entries(executable: str) -> dict[str, str]:
    """Return the text that --help has for each spelling. A program is asked again only once it has changed."""
    status = os.stat(executable)
    return _read_help(os.path.abspath(executable), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=16)
def _read_help(executable: str, *version: int) -> dict[str, str]:
    answer = ask([executable, "--help"], HELP_SECONDS)
    entries: dict[str, str] = {}
    for entry in _HELP_ENTRY.split(answer.text):
        if spellings := _SPELLINGS.match(entry):
            entries = dict.fromkeys(spellings[0].replace(",", " ").split(), entry) | entries
    if "-ngl" not in entries:
        reason = f"it ended with status {answer.status}: {answer.cause}" if answer.status else "it lists no -ngl"
        raise WorkbenchError(f"{executable} --help is not that of a working llama.cpp program; {reason}")
    return entries


def is_llama_bench(program: str) -> bool:
    """Whether a program's own name, whatever its folder or system, is that of llama-bench or of a copy of it."""
    name = PureWindowsPath(program).name.lower()  # which takes both kinds of slash
    return name == "bench" or re.search(r"llama[-_]bench", name) is not None
