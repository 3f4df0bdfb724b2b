"""Speed against llama.cpp: the same file, placement, threads and depth, measured in turns."""

from typing import Any

import pandas as pd

import workbench as wb
from workbench.sources import DEFAULT_MODEL

from .common import GPT_OSS_20B, LLAMA_1B, LLAMA_8B, QWEN_30B, QWEN_35B, parser, publish

REPEATS = 5
DEEPSEEK, GEMMA_4B = "random:deepseek-v2-lite:Q4_K_M", "random:gemma3-4b:Q4_K_M"
GEMMA_26B = "random:gemma4-26b-a4b:Q4_K_M"
CASES: dict[str, dict[str, Any]] = {
    "8b-gpu": {"model": LLAMA_8B, "placements": "gpu", "prompt": 512, "tokens": 128},
    "8b-gpu-deep": {"model": LLAMA_8B, "placements": "gpu", "tokens": 128, "depth": 8192},
    "1b-gpu": {"model": LLAMA_1B, "placements": "gpu", "tokens": 128},
    "30b-gpu": {"model": QWEN_30B, "placements": "gpu", "prompt": 512, "tokens": 128},
    "30b-experts-cpu": {"model": QWEN_30B, "placements": "experts-cpu", "tokens": 32},
    "30b-experts-cpu-prefill": {"model": QWEN_30B, "placements": "experts-cpu", "prompt": 512, "tokens": 0},
    "30b-experts-cpu-long-prefill": {
        "model": QWEN_30B,
        "placements": "experts-cpu",
        "prompt": 4096,
        "batch": 2048,
        "tokens": 0,
    },
    "8b-mixed": {"model": LLAMA_8B, "placements": "-ngl 16", "prompt": 512, "tokens": 16},
    "8b-cpu": {"model": LLAMA_8B, "placements": "cpu", "tokens": 16},
    "8b-cpu-deep": {"model": LLAMA_8B, "placements": "cpu", "tokens": 12, "depth": 4096},
    "gpt-oss-gpu": {"model": GPT_OSS_20B, "placements": "gpu", "prompt": 512, "tokens": 128},
    "gpt-oss-experts-cpu": {"model": GPT_OSS_20B, "placements": "experts-cpu", "tokens": 32},
    "35b-gpu": {"model": QWEN_35B, "placements": "gpu", "prompt": 512, "tokens": 128},
    "35b-experts-cpu": {"model": QWEN_35B, "placements": "experts-cpu", "tokens": 32},
    "deepseek-gpu": {"model": DEEPSEEK, "placements": "gpu", "prompt": 512, "tokens": 128},
    "gemma-4b-gpu": {"model": GEMMA_4B, "placements": "gpu", "tokens": 128},
    "gemma-26b-gpu": {"model": GEMMA_26B, "placements": "gpu", "tokens": 128},
    "1b-cpu": {"model": LLAMA_1B, "placements": "cpu", "prompt": 512, "tokens": 32, "threads": 2},
    "smollm2-cpu": {"model": DEFAULT_MODEL, "placements": "cpu", "tokens": 64, "threads": 2},
}
_CASE_COLUMNS = ("model", "placement", "phase", "depth", "tokens", "batch", "threads")


def ratios(results: wb.Results) -> pd.DataFrame:
    tables = []
    for run in results.runs[results.runs["engine"] == "workbench"].itertuples():
        case = {name: getattr(run, name) for name in _CASE_COLUMNS}
        tables.append(results.select(**case).against_peer().drop(columns=["case", "phase"]).assign(**case))
    table = pd.concat(tables)
    return table[[*case, *table.columns.drop(list(case))]]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", required=True, help="built natively, with CUDA for the GPU cases")
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--repeats", type=int, default=REPEATS)
    arguments = options.parse_args()
    for name in arguments.cases:
        settings = {"prompt": 0, "repeats": arguments.repeats, "llama_bench": arguments.llama_bench} | CASES[name]
        results = wb.bench(**settings, out=arguments.out / "speed", progress=False)
        publish(ratios(results), arguments.out / "speed.csv")
    print(*results.notes, sep="\n")


if __name__ == "__main__":
    main()
