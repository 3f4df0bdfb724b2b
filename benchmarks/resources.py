"""Host memory beyond the file and the KV cache, and the time to open a header with a 150k vocabulary."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.sources.writer import write_gguf

from .common import LLAMA_1B, LLAMA_8B, parser, publish

VOCABULARY = 151_936
_MEASURE = """
import re, sys, workbench as wb
results = wb.bench(sys.argv[1], sys.argv[2], prompt=512, tokens=8, repeats=1, progress=False)
kv = results.memory.query("kind == 'kv' and device == 'cpu'").groupby("run_id")["bytes"].sum()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], max(kv, default=0), len(results.failures))
"""


def host_memory(source: str, placement: str) -> dict[str, object]:
    """The peak resident set of a fresh process that benchmarks the model."""
    size = wb.load(source).path.stat().st_size
    printed = subprocess.run([sys.executable, "-c", _MEASURE, source, placement], check=True, stdout=subprocess.PIPE)
    peak_kib, kv, failures = map(int, printed.stdout.split())
    figures = {"peak_mb": peak_kib * 1024, "file_mb": size, "kv_mb": kv, "beyond_mb": peak_kib * 1024 - size - kv}
    return {"model": source, "placement": placement} | {k: v / 1e6 for k, v in figures.items() if not failures}


def header_seconds() -> float:
    pieces = [f"piece{index}" for index in range(VOCABULARY)]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "vocabulary.gguf")
        vocabulary = {"tokens": pieces, "token_type": [1] * VOCABULARY, "merges": [f"{p} {p}" for p in pieces]}
        write_gguf(path, "qwen3", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}, [])
        started = time.perf_counter()
        wb.load(path)
        return time.perf_counter() - started


def main() -> None:
    out = parser(__doc__).parse_args().out / "resources"
    cases = [(LLAMA_1B, "cpu"), (LLAMA_8B, "gpu"), (LLAMA_8B, "-ngl 28")]
    publish(pd.DataFrame([host_memory(*case) for case in cases]), out / "host_memory.csv")
    publish(
        pd.DataFrame([{"tokens": VOCABULARY, "merges": VOCABULARY, "open_s": header_seconds()}]), out / "header.csv"
    )


if __name__ == "__main__":
    main()
