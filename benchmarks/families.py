"""Decoding against llama.cpp with the experts on the CPU, for the large families that people offload.

The models are cut to fit a disk: fewer blocks, fewer experts to choose from and a shorter n-gram table. A token still
reads as much in each block as in the whole model, and the experts are still many times the size of the CPU's caches.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import workbench as wb
from workbench.sources.shapes import SHAPES, Shape, ngram_table
from workbench.sources.synthetic import write_random_model

from .common import parser, publish
from .speed import REPEATS, ratios

TARGET = 1.3
CUTS = {  # blocks and experts
    "qwen3.8-flash-next": (12, 128),
    "minimax-m2": (8, 64),
    "nemotron-3-nano-30b-a3b": (13, 128),
}
TABLE_ROWS = 100_000  # of each head


def cut(name: str) -> Shape:
    shape, (blocks, experts) = SHAPES[name], CUTS[name]
    settings = {key: value[:blocks] if isinstance(value, list) else value for key, value in shape.settings.items()}
    if "ple.layers" in settings:
        heads, size = len(settings["ple.head_offsets"]), settings["embedding_length_per_layer_input"]
        settings |= ngram_table(settings["ple.layers"][0], settings["ple.ngram_size"], heads, size, TABLE_ROWS)
    return replace(shape, blocks=blocks, experts=experts, settings=settings)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--llama-bench", required=True, help="built natively, with CUDA")
    options.add_argument("--cases", nargs="+", choices=CUTS, default=list(CUTS))
    arguments = options.parse_args()
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.gguf")
            write_random_model(path, f"{name}-cut", cut(name), "Q4_K_M")
            settings = {"prompt": 0, "tokens": 64, "repeats": REPEATS, "llama_bench": arguments.llama_bench}
            results = wb.bench(path, "experts-cpu", **settings, out=arguments.out / "families", progress=False)
        publish(ratios(results), arguments.out / "families.csv")
    print(*results.notes, f"The target is {TARGET} times llama.cpp's speed.", sep="\n")


if __name__ == "__main__":
    main()
