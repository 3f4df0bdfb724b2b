"""The bound on llama.cpp's buffers against llama-server's own account of them, over every shape and random settings."""

import random
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

import workbench as wb
from workbench.common.units import MIB
from workbench.llamacpp.buffers import LATE_BUFFERS
from workbench.llamacpp.programs import failure_cause
from workbench.sources.outline import write_outline
from workbench.sources.shapes import SHAPES, Shape

from .planner_rows import Rows

_CASES_PER_FORM = 2
_PROJECTED = re.compile(r"projected to use (\d+) MiB of device memory")
_PROCESSES = 6  # most of each one's time is spent starting CUDA


def _regular_flags(shape: Shape, rng: random.Random) -> str:
    flags = f"-ngl {shape.blocks + 1}"
    if shape.experts:
        flags += rng.choice([" --cpu-moe", f" --n-cpu-moe {rng.randint(shape.blocks // 2, shape.blocks)}"])
        flags += rng.choice(["", " --moe-cache-mib 3000"])
    return flags


def _scattered_flags(shape: Shape, rng: random.Random) -> str:
    flags = f"-ngl {rng.choice([shape.blocks + 1, rng.randint(1, shape.blocks)])}"
    moved = sorted(rng.sample(range(shape.blocks), rng.randint(1, shape.blocks)))
    matrices = rng.choice(["gate|up|gate_up|down", "gate|up|gate_up", "down"])
    flags += rf" -ot ^blk\.({'|'.join(map(str, moved))})\.ffn_({matrices})(_exps)?\.=CPU"
    return flags + rng.choice(["", "", "", " --no-op-offload"])


_FORMS = {"regular": _regular_flags, "scattered": _scattered_flags}


def random_case(name: str, form: str, rng: random.Random) -> dict[str, Any]:
    flags = _FORMS[form](SHAPES[name], rng) + rng.choice(["", "", " -ctk q8_0 -ctv q8_0"])
    context, batch = rng.choice([4096, 8192, 16384, 32768, 65536]), rng.choice([128, 256, 512, 512, 1024, 2048, 4096])
    return {"shape": name, "form": form, "flags": flags, "context": context, "batch": batch}


def projected_mib(command: list[str]) -> int | None:
    """Start llama-server, and end it once --fit has said what the command needs, before any weights are loaded."""
    log, fitting = [], ["--fit", "on", "-lv", "4", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, *fitting], stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            for line in server.stderr or ():
                if projected := _PROJECTED.search(line):
                    return int(projected[1])
                log.append(line)
        finally:
            server.kill()
    print(f"{shlex.join(command)} projected no use of a GPU: {failure_cause(log)}", flush=True)
    return None


def compare(program: Path, path: Path, case: dict[str, Any]) -> dict[str, Any]:
    """Weights, caches and compute buffer together."""
    settings = ["-c", case["context"], "-b", max(case["batch"], 2048), "-ub", case["batch"], "-np", 1, "-fa", "on"]
    command = [*map(str, [program, "-m", path, *case["flags"].split(), *settings])]
    table = wb.footprint(None, shlex.join([*command, "--fit", "off", "--cache-ram", "0"]))
    counted = (table["device"] != "cpu") & (table["kind"] != "runtime") & ~table["name"].isin(LATE_BUFFERS)
    return case | {"llama_cpp_mib": projected_mib(command), "predicted_mib": table["bytes"][counted].sum() // MIB}


def check_buffers(out: Path, llama_bench: str, seed: int = 0) -> None:
    rows, program = Rows(out / "buffers.csv"), Path(llama_bench).with_name("llama-server")

    def check(name: str) -> list[dict[str, Any]]:
        rng = random.Random(f"{name} {seed}")
        with tempfile.TemporaryDirectory() as folder:
            path = write_outline(Path(folder, "m.gguf"), name, SHAPES[name], "Q4_K_M")
            return [compare(program, path, random_case(name, form, rng)) for form in _CASES_PER_FORM * [*_FORMS]]

    names = [name for name in SHAPES if not name.startswith("tiny") and not rows.holds(shape=name)]
    with ThreadPoolExecutor(_PROCESSES) as pool:
        for checked in pool.map(check, names):
            rows.add(checked)


def summarize_buffers(table: pd.DataFrame) -> pd.DataFrame:
    spare = (table["predicted_mib"] - table["llama_cpp_mib"]).groupby(table["form"])
    return pd.DataFrame({
        "cases": spare.count(), "too low": spare.agg(lambda mib: (mib < 0).sum()), "spare, least MiB": spare.min(),
        "spare, median MiB": spare.median(), "spare, most MiB": spare.max(),
    })  # fmt: skip
