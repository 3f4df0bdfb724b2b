"""Where a plan puts each part of a model, as a table and in words."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from ..common.device_names import CPU, llama_cpp_name
from ..common.display import block_ranges
from ..common.units import format_size
from ..program.generic.tensors import TABLES
from ..schedule import Buffer

PARTS = ("attention", "KV", "FFN", "experts", "embedding", "head")
_FFN_MATRIX = re.compile(r"ffn_(gate|up|gate_up|down)(_shexp)?\.")


def layout_table(buffers: Iterable[Buffer]) -> pd.DataFrame:
    held = [b for b in buffers if b.kind in ("weight", "kv", "state")]
    with_experts = {(b.layer, b.device) for b in held if b.name.endswith("_exps.weight")}
    rows = [(b.layer, _part(b, (b.layer, b.device) in with_experts), b.device, b.bytes) for b in held]
    table = pd.DataFrame(rows, columns=["layer", "part", "device", "bytes"]).astype({"layer": "Int64"})
    return table.groupby(["layer", "part", "device"], dropna=False, as_index=False)["bytes"].sum()


def _part(buffer: Buffer, is_beside_experts: bool) -> str:
    """Norms, routers and the biases that experts leave behind count as attention, whose device they share."""
    name = buffer.name
    if buffer.kind != "weight":
        return "embedding" if buffer.layer is None else "KV"  # a look-up of n-grams keeps the last tokens
    if buffer.layer is None:
        if name in TABLES and buffer.device == CPU:
            return "embedding"
        return "other" if name.startswith("rope") else "head"
    if name.endswith("_exps.bias") and not is_beside_experts:
        return "attention"
    if "exps" in name or "exp_probs_b" in name:
        return "experts"
    return "FFN" if _FFN_MATRIX.search(name) else "attention"


def held_by_device(layout: pd.DataFrame, cards: Mapping[str, str]) -> dict[str, str]:
    """Return what each device holds, in words, under a heading such as `on the GPU`. `cards` are the GPUs' names."""
    gpus = sorted({*cards, *layout["device"]} - {CPU})
    if len(cards) <= 1 and layout["device"][layout["device"] != CPU].nunique() <= 1:
        on_gpus = {"on the GPU": layout["device"] != CPU}
    else:
        on_gpus = {f"on {llama_cpp_name(gpu)}, {cards.get(gpu, 'a GPU')}": layout["device"] == gpu for gpu in gpus}
    chosen = on_gpus | {"on the CPU": layout["device"] == CPU}
    return {heading: _held_in_words(layout, is_here) for heading, is_here in chosen.items()}


def _held_in_words(layout: pd.DataFrame, is_here: pd.Series) -> str:
    """Return these rows in words, such as `experts of blocks 0-23: 8.20 GiB; embedding: 167.0 MiB`."""
    phrases, rows = [], list(zip(layout.itertuples(), is_here, strict=True))
    for part in PARTS:
        here = [row for row, chosen in rows if chosen and row.part == part]
        if not here:
            continue
        which = ""
        if blocks_elsewhere := {row.layer for row, chosen in rows if not chosen and row.part == part} - {pd.NA}:
            blocks = [row.layer for row in here if row.layer is not pd.NA]
            which = f" of blocks {block_ranges(blocks)}"
            if divided := sum(block in blocks_elsewhere for block in blocks):
                which += f" ({divided} in part)"
        phrases.append(f"{part}{which}: {format_size(sum(row.bytes for row in here))}")
    return "; ".join(phrases) or "nothing"
