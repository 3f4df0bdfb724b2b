import functools
import json
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.sources.writer import write_gguf
from workbench.tokenizer.bpe import _BYTE, PRE_TOKENIZERS

from ..support import TINY, rewrite, shared, tool

VOCABULARIES = ["gpt-2", "llama-spm"]
AWKWARD = "I'LL've 12345678 cafés,\r\n\r\n  naïve\t(x_y)=>3.14!!\n 日本語 ①② 🦙 it'S    the end  "
RARE = ["deepseek-coder", "poro-chat", "viking", "seed-coder", "youtu", "minicpm5", "tekken-num3", "ufakzeka"]


def vectors(name):
    path = shared(f"vocab/ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    ids = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().split("\n")[:-1]]
    return wb.load(path), list(zip(texts, ids, strict=True))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_vectors(name):
    model, cases = vectors(name)
    assert len(cases) > 40
    for text, ids in cases:
        assert model.tokenizer.encode(text, add_bos=False) == ids
        assert model.tokenizer.decode(ids) == text


@pytest.mark.parametrize("pre", [name for name in PRE_TOKENIZERS if name not in ("gpt-2", *RARE)])
def test_pre_tokenizers_agree_with_llama_tokenize(pre, tmp_path):
    source, cases = vectors("gpt-2")
    model = wb.load(rewrite(source, tmp_path / "vocabulary.gguf", {"tokenizer.ggml.pre": pre}))
    text = "".join(text for text, _ in cases) + "|".join(text for text, _ in cases) + AWKWARD
    assert model.tokenizer.encode(text) == llama_tokenize(model, text, tmp_path)


@pytest.mark.parametrize(
    ("alias", "pre"),
    [
        ("pixtral", "tekken"),
        ("llama3", "llama-bpe"),
        ("llama-v3", "llama-bpe"),
        ("falcon3", "llama-bpe"),
        ("deepseek-r1-qwen", "qwen2"),
        ("stablelm2", "qwen2"),
        ("phi-2", "gpt-2"),
        ("mpt", "gpt-2"),
        ("olmo", "gpt-2"),
        ("starcoder", "smollm"),
        ("refact", "smollm"),
        ("command-r", "smollm"),
        ("dbrx", "smaug-bpe"),
        ("kanana2", "gpt-4o"),
        ("glm5", "glm4"),
        ("minimax-m2", "gpt-4o"),
        ("granite-docling", "gpt-2"),
        ("solar-open", "qwen2"),
        ("joyai-llm", "deepseek-v3"),
    ],
)
def test_an_alias_splits_as_the_pre_tokenizer_that_llama_cpp_gives_it(alias, pre, tmp_path):
    """Any two neighbours merge in this vocabulary, and "xyz" is a word without merges, so every cut shows."""
    text = "xyz\nI'LL pay 12345 for theCamel's 67/\n89"
    letters = text.replace(" ", "Ġ").replace("\n", "Ċ")
    merges = list(dict.fromkeys(f"{a} {b}" for a, b in pairwise(letters)))
    pieces = ["<s>", "xyz", *sorted(set(letters)), *(merge.replace(" ", "") for merge in merges)]

    def encode(name):
        keys = {"model": "gpt2", "pre": name, "tokens": pieces, "merges": merges, "bos_token_id": 0}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        path = tmp_path / f"{name}.gguf"
        write_gguf(path, "llama", metadata, [])
        return wb.load(path).tokenizer.encode(text)

    expected = encode(pre)
    assert encode(alias) == expected
    assert expected != encode("qwen2" if pre == "llama-bpe" else "llama-bpe")


def write_greedy_vocabulary(path, pre, text):
    """Any run of the text's bytes merges with the next byte, long runs first, so a missing cut shows."""
    spelling = {byte: character for character, byte in _BYTE.items()}
    letters = "".join(spelling[byte] for byte in text.encode())
    runs = dict.fromkeys(letters[at : at + size] for size in range(12, 1, -1) for at in range(len(letters) - size + 1))
    merges = [f"{run[:-1]} {run[-1]}" for run in runs]
    keys = {"model": "gpt2", "pre": pre, "tokens": ["<s>", *_BYTE, *runs], "merges": merges, "bos_token_id": 0}
    write_gguf(path, "llama", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, [])
    return wb.load(path)


@pytest.mark.parametrize("pre", [*RARE, "kimi-k2"])
def test_rare_pre_tokenizers_cut_where_llama_tokenize_does(pre, tmp_path):
    text = AWKWARD + "Camel's 1234 a|b/\n(한국어ㄱ\u3002\u201cかな\u201dㄅ\u2026) e\u0301\u0964 x;\n\n"
    text += "iPhone'S éCole 漢A\u3005\u3007字"
    model = write_greedy_vocabulary(tmp_path / "vocabulary.gguf", pre, text)
    assert model.tokenizer.encode(text) == llama_tokenize(model, text, tmp_path)


@pytest.mark.parametrize(("name", "drops_space"), [("Phi3", True), ("Llama", False)])
def test_phi3_drops_the_space_after_most_special_tokens(name, drops_space, tmp_path):
    tiny = wb.load(TINY)
    pieces = [*list(tiny.metadata["tokenizer.ggml.tokens"])[:-1], "<|endoftext|>"]
    model = wb.load(rewrite(tiny, tmp_path / "m.gguf", {"general.name": name, "tokenizer.ggml.tokens": pieces}))
    encode, text = model.tokenizer.encode, " a</s> \n b<unk> c</s> "
    assert (encode(text) == encode(" a</s>b<unk> c</s>")) == drops_space
    assert encode(text) == llama_tokenize(model, text, tmp_path)


def llama_tokenize(model, text, folder):
    (folder / "text").write_bytes(text.encode())
    command = [tool("llama-tokenize"), "-m", model.path, "-f", folder / "text", "--ids", "--no-escape"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown pre-tokenizer" in done.stderr:
        pytest.skip("this build of llama.cpp is older than the pre-tokenizer")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_gemma4s_tokenizer_merges_across_spaces_and_falls_back_on_bytes(tmp_path):
    merges = ["t h", "th e", "▁ the", "▁ ▁", "e ▁", "\n \n", "e \n"]
    pieces = ["<bos>", *(f"<0x{n:02X}>" for n in range(256)), *"▁the\n", *(m.replace(" ", "") for m in merges)]
    vocabulary = {"model": "gemma4", "tokens": pieces, "merges": merges, "bos_token_id": 0, "add_bos_token": False}
    vocabulary["token_type"] = [3] + [6] * 256 + [1] * (len(pieces) - 257)
    changes = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    model, text = wb.load(rewrite(wb.load(TINY), tmp_path / "m.gguf", changes)), "the the  he é\n\ne\nt"
    ids = model.tokenizer.encode(text)
    expected = ["<bos>", "the", "▁the", "▁▁", "h", "e▁", "<0xC3>", "<0xA9>", "\n\n", "e", "\n", "t"]
    assert [pieces[token] for token in ids] == expected and model.tokenizer.decode(ids) == text
    assert ids == llama_tokenize(model, text, tmp_path)


@functools.cache
def loaded_tokenizer(name):
    return vectors(name)[0].tokenizer


@pytest.mark.parametrize("name", VOCABULARIES)
@settings(derandomize=True, deadline=None)
@given(text=st.text().filter(lambda text: "\N{LOWER ONE EIGHTH BLOCK}" not in text))
def test_any_text_survives_a_round_trip(name, text):
    tokenizer = loaded_tokenizer(name)
    assert tokenizer.decode(tokenizer.encode(text, special=False)) == text


def test_there_is_one_bos_or_none_as_the_file_says(tmp_path):
    tokenizer = wb.load(TINY).tokenizer
    assert tokenizer.encode("a").count(tokenizer.bos_id) == 1
    assert tokenizer.encode("<s>a") == tokenizer.encode("a")
    assert tokenizer.bos_id not in tokenizer.encode("a", add_bos=False)
    without = wb.load(rewrite(wb.load(TINY), tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": False}))
    assert tokenizer.bos_id not in without.tokenizer.encode("a")


def test_special_tokens_are_parsed_unless_told_otherwise(smollm2):
    tokenizer = smollm2.tokenizer
    ids = tokenizer.encode("<|im_start|>user")
    assert ids[0] == 1 and 1 not in tokenizer.encode("<|im_start|>user", special=False)
    assert (tokenizer.decode(ids), tokenizer.decode(ids, special=True)) == ("user", "<|im_start|>user")


def test_a_stream_never_splits_a_character():
    tokenizer = wb.load(TINY).tokenizer
    assert list(tokenizer.stream(tokenizer.encode("🦙é"))) == [" ", "🦙", "é"]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv' is not supported"),
        ({"tokenizer.ggml.model": "none"}, "no tokenizer"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}, "'novel' is not supported"),
        ({"tokenizer.ggml.bos_token_id": 512}, "bos_token_id is 512"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "has 2 entries"),
    ],
)
def test_an_unusable_vocabulary_is_refused(metadata, cause, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(rewrite(wb.load(TINY), tmp_path / "m.gguf", metadata)).tokenizer.encode("a")


@pytest.mark.parametrize("token", [-1, 512, 1.5])
def test_decode_refuses_a_bad_id(token):
    with pytest.raises(wb.WorkbenchError, match="token id"):
        wb.load(TINY).tokenizer.decode([token])
