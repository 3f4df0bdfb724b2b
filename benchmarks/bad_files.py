"""How long a fresh process takes to refuse a bad file, and its peak memory. The bounds are 1 s and 200 MB.

Beside the tests' files stand the costliest ones that the limits allow, each bad only in its last bytes.
"""

import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from tests.model.test_header import ARRAY, BAD_FILES, STRING, gguf_file, key, tensor, text
from workbench.model import header

from .common import parser, publish

_MEASURE = """
import re, sys, time, workbench as wb
started = time.perf_counter()
try:
    wb.load(sys.argv[1])
except wb.WorkbenchError:
    print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_WIDE = "\N{LLAMA}"  # one such character makes Python store four bytes for each of a string's


def _costliest() -> Iterator[tuple[str, bytes]]:
    def strings(nbytes: int) -> bytes:
        each = text("x" * (nbytes // header.MAX_STRINGS - 8))
        return key("strings", ARRAY, struct.pack("<IQ", STRING, header.MAX_STRINGS) + each * header.MAX_STRINGS)

    def texts(count: int, nbytes: int) -> list[bytes]:
        return [key(f"text{n}", STRING, text(_WIDE + "x" * (nbytes - 4))) for n in range(count)]

    tensors = [tensor(f"{_WIDE}{n:054}", [8, 1, 1, 1], 32 * n) for n in range(header.MAX_TENSORS)]
    table = {"tensors": tensors, "data": 32 * len(tensors) - 1}
    last = [tensor("t", [100], 0)]
    yield "most strings", gguf_file([strings(header.MAX_HEADER_BYTES - 2**10)], last)
    yield "longest text", gguf_file(texts(1, header.MAX_TEXT_BYTES), last)
    yield "most keys", gguf_file(texts(header.MAX_KEYS - 1, 4000), last)
    yield "most tensors", gguf_file(**table)
    yield "most of everything", gguf_file([strings(48 * 2**20), *texts(header.MAX_KEYS - 2, 380)], **table)


def main() -> None:
    out, rows = parser(__doc__).parse_args().out, []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "bad.gguf")
        for name, content in [*BAD_FILES.items(), *_costliest()]:
            path.write_bytes(content)
            seconds, peak_kib = subprocess.check_output([sys.executable, "-c", _MEASURE, path]).split()
            rows.append({"file": name, "refused_s": float(seconds), "peak_mb": int(peak_kib) * 1024 / 1e6})
    publish(pd.DataFrame(rows), out / "robustness" / "bad_files.csv")


if __name__ == "__main__":
    main()
