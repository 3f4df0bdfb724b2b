"""The passes that are priced: a token, or the chunks of a prompt."""

from typing import NamedTuple

from ..opset import Op


class Chunk(NamedTuple):
    """Passes over `tokens` each, at `position` on average."""

    tokens: int
    position: int
    passes: float = 1
    with_logits: bool = True


def prefill_chunks(prompt: int, depth: int, batch: int) -> list[Chunk]:
    full = (prompt - 1) // batch
    last = Chunk(prompt - full * batch, depth + full * batch)
    return [Chunk(batch, depth + (full - 1) * batch // 2, full, with_logits=False), last] if full else [last]


def runs_in(op: Op, chunk: Chunk) -> bool:
    return chunk.with_logits or not op.outputs[0].last_only
