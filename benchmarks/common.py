"""What the benchmark scripts share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.benchmark.conditions import describe_machine
from workbench.common.formatting import table_text

LLAMA_8B, LLAMA_1B = "random:llama-8b:Q4_K_M", "random:llama-1b:Q4_K_M"
QWEN_30B, QWEN_35B = "random:qwen3-30b-a3b:Q4_K_M", "random:qwen3.5-35b-a3b:Q4_K_M"
GPT_OSS_20B = "random:gpt-oss-20b:MXFP4_MOE"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("out", type=Path, help="the folder for this machine's results")
    return made


def speed_figures(rates: Sequence[float]) -> dict[str, float]:
    return {"tokens_per_s": float(np.median(rates)), "noise_pct": float(100 * np.std(rates, ddof=1) / np.mean(rates))}


def publish(table: pd.DataFrame, path: Path) -> None:
    """Print a table, and save it with the name of the machine it was measured on."""
    print(f"\n{path.stem}\n{table_text(table)}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.drop(columns="run_id", errors="ignore").assign(machine=describe_machine(["cuda:0"])[0])
    table.to_csv(path, index=False, float_format="%.6g")
