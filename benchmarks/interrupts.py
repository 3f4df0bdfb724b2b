"""How long after Ctrl-C a call gives way, at random moments of each kind of work. The bound is 1 s."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

import pandas as pd

import workbench as wb

from .common import LLAMA_1B, parser, publish

ATTEMPTS = 6


def delay(work: Callable[[], object], after: float) -> float:
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    due = time.perf_counter() + after
    try:
        timer.start()
        while True:
            work()
    except KeyboardInterrupt:
        return time.perf_counter() - due


def _decode(model: wb.Model, placement: str) -> None:
    with wb.Decoder(model, placement) as decoder:
        for token in range(4096):
            decoder.step(token)


def _prefill(model: wb.Model, placement: str) -> None:
    with wb.Decoder(model, placement) as decoder:
        decoder.prefill(range(4096))


def _bench(model: wb.Model, placement: str) -> None:
    wb.bench(model, placement, prompt=32, tokens=8, progress=False)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default=LLAMA_1B)
    arguments.add_argument("--placement", action="append", help="by default cpu")
    given, rng, rows = arguments.parse_args(), random.Random(0), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    model = wb.load(given.model)
    for placement in given.placement or ["cpu"]:
        for work in (_decode, _prefill, _bench):
            delays = [delay(partial(work, model, placement), rng.uniform(0.05, 2)) for _ in range(ATTEMPTS)]
            rows.append({"model": model.name, "placement": placement, "work": work.__name__[1:], "most_s": max(delays)})
    publish(pd.DataFrame(rows), given.out / "robustness" / "interrupts.csv")


if __name__ == "__main__":
    main()
