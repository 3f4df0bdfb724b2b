"""Can the profiler be trusted? Its overhead, its sum against wall time, and its agreement with nsys and NVML."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from workbench.profile import timers

from .common import LLAMA_8B, QWEN_30B, parser, publish

PLACEMENTS = ["gpu", "-ngl 16", "cpu"]
SECONDS, LEAST_PAIRS = 3.0, 150
DEPTH, CONTEXT = 64, 256


def overhead(model: wb.Model, placement: str) -> dict[str, object]:
    """Single tokens with the profile on and off in turns, so that both see the same machine."""
    profile = wb.profile.Profile()
    with wb.Decoder(model, placement, context=CONTEXT) as decoder:

        def turn(profiled: bool) -> float:
            """The position advances, since a token at the same one as the last would save a launch."""
            if decoder.position == CONTEXT:
                decoder.reset(DEPTH)
            with timers.recording_into(profile if profiled else None):
                started = time.perf_counter()
                decoder.step(1, copy=False)
                return time.perf_counter() - started

        decoder.fill_random(DEPTH)
        turn(False), turn(True)
        pairs: list[tuple[float, float]] = []
        deadline = time.perf_counter() + SECONDS
        while time.perf_counter() < deadline or len(pairs) < LEAST_PAIRS:
            seconds = {profiled: turn(profiled) for profiled in ((True, False) if len(pairs) % 2 else (False, True))}
            pairs.append((seconds[True], seconds[False]))
    with_profile, without = np.array(pairs).T
    low, median, high = 100 * (np.percentile(with_profile / without, [25, 50, 75]) - 1)
    in_all = 100 * (with_profile.sum() / without.sum() - 1)  # with the tokens at which a full buffer of stamps is read
    case = {"model": model.name, "placement": placement, "pairs": len(pairs), "token_us": 1e6 * np.median(without)}
    return case | {"overhead_pct": median, "q25_pct": low, "q75_pct": high, "total_overhead_pct": in_all}


def account_and_vram(model: wb.Model, out: Path) -> None:
    results = wb.bench(model, PLACEMENTS, prompt=0, tokens=32, repeats=1, progress=False)
    account = results.account()
    account["without_host_pct"] = account["accounted_pct"] - 100 * account["host_overhead_us"] / account["wall_us"]
    publish(account, out / "account.csv")
    deep = wb.bench(model, ["gpu", "-ngl 16"], prompt=512, tokens=0, depth=1024, repeats=1, progress=False)
    vram = pd.concat([results.vram(), deep.vram()]).dropna(subset="vram_nvml_bytes")
    vram["difference_mib"] = (vram["vram_nvml_bytes"] - vram["vram_peak_bytes"]).astype(float) / 2**20
    publish(vram, out / "vram.csv")


def against_nsys(model: wb.Model, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        traces = [
            wb.trace(model, PLACEMENTS[:2], prompt=0, tokens=24, mode=mode, out=Path(scratch, mode), progress=False)
            for mode in ("replay", "eager")
        ]
    ops = pd.concat([trace.check_ops() for trace in traces])
    ops["agrees"] = (ops["difference_us"].abs() <= 1.5) | (ops["difference_pct"].abs() <= 5)
    publish(ops, out / "nsys_ops.csv")
    publish(pd.concat([trace.check_transfers() for trace in traces]), out / "nsys_transfers.csv")


def main() -> None:
    out, model = parser(__doc__).parse_args().out / "accuracy", wb.load(LLAMA_8B)
    with_experts = wb.load(QWEN_30B)
    cases = [*((model, placement) for placement in PLACEMENTS), (with_experts, "gpu"), (with_experts, "experts-cpu")]
    publish(pd.DataFrame([overhead(*case) for case in cases]), out / "overhead.csv")
    account_and_vram(model, out)
    against_nsys(model, out)


if __name__ == "__main__":
    main()
