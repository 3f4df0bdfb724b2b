"""Does a token's time grow faster than the bytes that it reads, as the context fills?"""

import time

import numpy as np
import pandas as pd

import workbench as wb

from .common import LLAMA_8B, parser, publish

DEPTHS = [0, 1024, 4096, 8192, 16384, 32768]
TOKENS = {"gpu": 32, "cpu": 2}  # in each visit to a depth
ROUNDS = 5


def growth(model: wb.Model, placement: str) -> pd.DataFrame:
    """The depths take turns in one decoder, over one filling of its caches, so that all see the same machine."""
    tokens = TOKENS[placement]
    seconds: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    with wb.Decoder(model, placement, context=max(DEPTHS) + tokens) as decoder:
        decoder.fill_random(max(DEPTHS))
        for _ in range(1 + ROUNDS):
            for depth in DEPTHS:
                decoder._position = depth  # `reset` only goes back; the noise beyond is still there
                for _ in range(tokens):
                    started = time.perf_counter()
                    decoder.step(1, copy=False)
                    seconds[depth].append(time.perf_counter() - started)
        ops = [op for segment in decoder.schedule.segments for op in segment.ops]
    table = pd.DataFrame({"model": model.name, "placement": placement, "depth": DEPTHS})
    table["token_us"] = [1e6 * np.median(seconds[depth][tokens:]) for depth in DEPTHS]
    table["bytes"] = [sum(op.bytes_moved(1, depth + tokens // 2) for op in ops) for depth in DEPTHS]
    table["gb_per_s"] = table["bytes"] / table["token_us"] / 1e3
    return table.assign(
        time_growth=table["token_us"] / table["token_us"][0], bytes_growth=table["bytes"] / table["bytes"][0]
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--placements", nargs="+", choices=TOKENS, default=list(TOKENS))
    options.add_argument("--model", default=LLAMA_8B)
    arguments = options.parse_args()
    model = wb.load(arguments.model)
    publish(pd.concat([growth(model, placement) for placement in arguments.placements]), arguments.out / "depth.csv")


if __name__ == "__main__":
    main()
