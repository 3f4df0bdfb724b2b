"""Byte-level BPE, run by the `tokenizers` library behind the file's pre-tokenizer."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..errors import UnsupportedError
from .base import Tokenizer

if TYPE_CHECKING:
    from ..model.metadata import Metadata


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn; each cuts the pieces that the one before left
    whole_words: bool = False  # a piece that is in the vocabulary skips the merges
    add_bos: bool = False


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words_and(digits: str) -> str:
    return "|".join((_CONTRACTION, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE))


_TEKKEN = "|".join(
    (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE)
)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_PATTERN,)),
    "smollm": PreTokenizer((r"\p{N}", GPT2_PATTERN)),
    "llama-bpe": PreTokenizer((_words_and(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "qwen2": PreTokenizer((_words_and(r"\p{N}"),)),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, add_bos=True),
    "smaug-bpe": PreTokenizer((_words_and(r"\p{N}{1,3}"),)),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_PATTERN, r"\p{N}+", "[0-9][0-9][0-9]")),
}
_ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "pixtral"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2"), "qwen2"),
    **dict.fromkeys(("phi-2", "mpt", "olmo"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r"), "smollm"),
    "dbrx": "smaug-bpe",
}


def _byte_of_character() -> dict[str, int]:
    """The vocabulary spells printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_BYTE = _byte_of_character()


class BytePairTokenizer(Tokenizer):
    def __init__(self, metadata: Metadata) -> None:
        name = metadata.text("tokenizer.ggml.pre", "default")
        pre = PRE_TOKENIZERS.get(_ALIASES.get(name, name))
        if pre is None:
            raise UnsupportedError(
                f"{metadata.origin}: pre-tokenizer {name!r} is not supported; these are: "
                + ", ".join(sorted([*PRE_TOKENIZERS, *_ALIASES]))
            )
        super().__init__(metadata, add_bos=pre.add_bos)
        self._metadata, self._pre = metadata, pre

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._engine.encode(text, add_special_tokens=False).ids)

    def _piece_bytes(self, token: int) -> bytes:
        return b"".join(bytes([_BYTE[c]]) if c in _BYTE else c.encode() for c in self.pieces[token])

    @cached_property
    def _engine(self) -> Any:
        import tokenizers

        # Built from JSON, the one constructor that the library's 0.x and 1.x releases share.
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        pairs = (merge.partition(" ")[::2] for merge in self._metadata.strings("tokenizer.ggml.merges"))
        known = self._ids
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, to_bytes]},
            "model": {
                "type": "BPE",
                "vocab": known,
                "merges": [(a, b) for a, b in pairs if a in known and b in known and a + b in known],
                "ignore_merges": self._pre.whole_words,
            },
        }
        try:
            engine = tokenizers.Tokenizer.from_str(json.dumps(description))
            return engine.compile() if hasattr(engine, "compile") else engine
        except Exception as error:  # the library raises the base class
            raise self._metadata.error(f"the BPE vocabulary is not usable: {error}") from error
