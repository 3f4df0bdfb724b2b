"""BPE with a list of merges, run by the `tokenizers` library behind the file's pre-tokenizer."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import UnsupportedError
from .base import Tokenizer, TokenizerMetadata
from .sentencepiece import SPACE, piece_bytes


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


def _cased_words_and(digits: str, ending: str = "") -> str:
    """Words are cut before a capital."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACE))


def _uncut_words_and(digits: str, letter: str, after_marks: str = "") -> str:
    """As llama.cpp runs some models' patterns, which would themselves cut a word before a capital."""
    word = f"{_LEAD}(?:{letter})+{_CONTRACTION}?"
    return "|".join((word, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*", _SPACE))


_QWEN35 = "|".join((_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACE))
_HAN = "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f]"
_KIMI = f"{_HAN}+|" + _uncut_words_and(r"\p{N}{1,3}", rf"(?!{_HAN})\p{{L}}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACE,
)
_RARE_CASED = (  # letters that have a case, but are missing from DeepSeek-V2's list
    "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bf\U00016e40-\U0001dfff"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?(?:(?![{_RARE_CASED}])[\p{{Lu}}\p{{Ll}}\p{{Lt}}])+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
_YOUTU_SCRIPTS = "|".join(
    f"[{characters}]+"
    for characters in (
        "\uac00-\ud7a3\u3131-\u318e",  # Hangul
        "\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f",  # wide punctuation
        "\u3105-\u312f",  # Bopomofo
        "\u4e00-\u9fa5\u3040-\u30ff",  # Han and kana
    )
)
_UP_TO_PUNCTUATION = " ?[^\\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # threes, counted from the end
_SEED_CODER = "|".join((_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}| ?[^\s\p{L}\p{N}]+", _SPACE))

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_PATTERN,)),
    "smollm": PreTokenizer((r"\p{N}", GPT2_PATTERN)),
    "llama-bpe": PreTokenizer((_words_and(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "qwen2": PreTokenizer((_words_and(r"\p{N}"),)),
    "tekken": PreTokenizer((_cased_words_and(r"\p{N}"),), whole_words=True, add_bos=True),
    "smaug-bpe": PreTokenizer((_words_and(r"\p{N}{1,3}"),)),
    "gpt-4o": PreTokenizer((_cased_words_and(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "glm4": PreTokenizer((_words_and(r"\p{N}{1,3}"),), whole_words=True),
    "qwen35": PreTokenizer((_QWEN35,)),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "poro-chat": PreTokenizer((_UP_TO_PUNCTUATION,)),
    "viking": PreTokenizer((_UP_TO_PUNCTUATION, r"\p{N}")),
    "seed-coder": PreTokenizer((_SEED_CODER,)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _uncut_words_and(r"\p{N}", r"[\p{L}\p{M}]", "/")), whole_words=True),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _words_and(r"\p{N}+")), whole_words=True),
    "tekken-num3": PreTokenizer((_cased_words_and(_THOUSANDS),), whole_words=True, add_bos=True),
    "ufakzeka": PreTokenizer((_words_and(r"\p{N}").removeprefix(f"{_CONTRACTION}|"),)),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_PATTERN, r"\p{N}+", "[0-9][0-9][0-9]")),
}
_ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"), "llama-bpe"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2", "megrez", "kormo", "f2llmv2", "solar-open", "hunyuan"), "qwen2"),
    **dict.fromkeys(("phi-2", "mpt", "olmo", "trillion", "granite-docling", "gigachat", "a.x-4.0", "mellum"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "minerva-7b", "exaone"), "smollm"),
    **dict.fromkeys(("pixtral", "nemotron-3.5-embed"), "tekken"),
    **dict.fromkeys(("kanana2", "minimax-m2", "llama4"), "gpt-4o"),
    **dict.fromkeys(("joyai-llm", "hunyuan-dense"), "deepseek-v3"),
    "dbrx": "smaug-bpe",
    "glm5": "glm4",
}


def _byte_of_character() -> dict[str, int]:
    """The vocabulary spells printable bytes as themselves, and the others as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_BYTE = _byte_of_character()


class _MergingTokenizer(Tokenizer):
    def __init__(self, metadata: TokenizerMetadata, pre: PreTokenizer, byte_level: bool) -> None:
        super().__init__(metadata, add_bos=pre.add_bos)
        self._metadata, self._pre, self._byte_level = metadata, pre, byte_level

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._engine.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _engine(self) -> Any:
        import tokenizers

        # Built from JSON, the one constructor that the library's 0.x and 1.x releases share.
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self._pre.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        steps = [*cuts, to_bytes] if self._byte_level else cuts
        pairs = (merge.partition(" ")[::2] for merge in self._metadata.strings("tokenizer.ggml.merges"))
        known = self._ids
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {
                "type": "BPE",
                "vocab": known,
                "merges": [(a, b) for a, b in pairs if a in known and b in known and a + b in known],
                "ignore_merges": self._pre.whole_words,
                "byte_fallback": not self._byte_level,
            },
        }
        try:
            engine = tokenizers.Tokenizer.from_str(json.dumps(description))
            return engine.compile() if hasattr(engine, "compile") else engine
        except Exception as error:  # the library raises the base class
            raise self._metadata.error(f"the BPE vocabulary is not usable: {error}") from error


class BytePairTokenizer(_MergingTokenizer):
    def __init__(self, metadata: TokenizerMetadata) -> None:
        name = metadata.text("tokenizer.ggml.pre", "default")
        pre = PRE_TOKENIZERS.get(_ALIASES.get(name, name))
        if pre is None:
            raise UnsupportedError(
                f"{metadata.origin}: pre-tokenizer {name!r} is not supported; these are: "
                + ", ".join(sorted([*PRE_TOKENIZERS, *_ALIASES]))
            )
        super().__init__(metadata, pre, byte_level=True)

    def _piece_bytes(self, token: int) -> bytes:
        return b"".join(bytes([_BYTE[c]]) if c in _BYTE else c.encode() for c in self.pieces[token])


class GemmaTokenizer(_MergingTokenizer):
    """Gemma 4's: pieces are spelled as in SentencePiece, and the text is cut only around line ends."""

    def __init__(self, metadata: TokenizerMetadata) -> None:
        super().__init__(metadata, PreTokenizer((r"\n+",), add_bos=True), byte_level=False)
        self.add_bos = True  # the model needs it, and early files say otherwise

    def _encode_plain(self, text: str) -> list[int]:
        return super()._encode_plain(text.replace(" ", SPACE))

    def _piece_bytes(self, token: int) -> bytes:
        return piece_bytes(self.pieces[token], self._types[token])
