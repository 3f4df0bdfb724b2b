"""Converts a tokenizer.json to GGUF metadata."""

from typing import Any

from gguf import TokenType

from ..errors import UnsupportedError
from ..tokenizer.bpe import GPT2_PATTERN, PRE_TOKENIZERS
from ..tokenizer.sentencepiece import BYTE_PIECE

Json = dict[str, Any]


def vocabulary_metadata(tokenizer: Json, settings: Json, config: Json) -> Json:
    """The arguments are tokenizer.json, tokenizer_config.json and config.json."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedError(f"a {model['type']} tokenizer cannot be imported; BPE can")
    uses_byte_pieces = bool(model.get("byte_fallback"))
    entries = {
        index: (
            piece,
            TokenType.BYTE if uses_byte_pieces and BYTE_PIECE.fullmatch(piece) else TokenType.NORMAL,
        )
        for piece, index in model["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        entries[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    table = [entries.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(config["vocab_size"])]
    pieces = [piece for piece, _ in table]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    values: Json = {"tokens": pieces, "token_type": [int(kind) for _, kind in table]}
    if uses_byte_pieces:
        # A piece scores by the first merge that makes it.
        ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
        values |= {"model": "llama", "scores": [-float(ranks.get(piece, len(merges))) for piece in pieces]}
        values["add_space_prefix"] = settings.get("add_prefix_space") is not False
    else:
        values |= {"model": "gpt2", "pre": _pre_tokenizer_name(tokenizer), "merges": merges}
    for role in ("bos", "eos"):
        named = settings.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        token = pieces.index(named) if named in pieces else config.get(f"{role}_token_id")
        if token is not None:
            values[f"{role}_token_id"] = token[0] if isinstance(token, list) else token
    templates = [step["single"] for step in _steps(tokenizer.get("post_processor")) if "single" in step]
    starts_with_special = any("SpecialToken" in template[0] for template in templates)
    values["add_bos_token"] = bool(settings.get("add_bos_token", starts_with_special))
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _steps(stage: Json | None) -> list[Json]:
    if not stage:
        return []
    return stage.get("pretokenizers") or stage.get("processors") or [stage]


def _pre_tokenizer_name(tokenizer: Json) -> str:
    patterns = []
    for step in _steps(tokenizer.get("pre_tokenizer")):
        if step["type"] == "Digits" and step.get("individual_digits"):
            patterns.append(r"\p{N}")
        elif step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step.get("add_prefix_space"):
            patterns.append(str(step))
        elif step.get("use_regex", True):
            patterns.append(GPT2_PATTERN)
    whole_words = bool(tokenizer["model"].get("ignore_merges"))
    matching = [name for name, pre in PRE_TOKENIZERS.items() if list(pre.patterns) == patterns]
    if not matching:
        raise UnsupportedError(f"this checkpoint's pre-tokenizer is not supported: {patterns}")
    return max(matching, key=lambda name: PRE_TOKENIZERS[name].whole_words == whole_words)
