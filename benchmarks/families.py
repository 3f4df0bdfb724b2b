"""Decoding against llama.cpp with the experts on the CPU, for the large families that people offload.

The models are cut to fit a disk: fewer blocks, fewer experts to choose from and a shorter n-gram table. A token still
reads as much in each block as in the whole model, and the experts are still many times the size of the CPU's caches.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from workbench.sources.shapes import SHAPES, Shape, ngram_table
from workbench.sources.synthetic import write_random_model

from .speed import Comparison, compare, comparing_parser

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
    options = comparing_parser(__doc__, list(CUTS)).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        comparisons = []
        for name in options.cases:
            path = Path(folder, f"{name}.gguf")
            write_random_model(path, f"{name}-cut", cut(name), "Q4_K_M")
            comparisons.append(Comparison(path, "experts-cpu", tokens=32))
        compare(comparisons, options.out / "families.csv", options)


if __name__ == "__main__":
    main()
