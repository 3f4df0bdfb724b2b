import os
import subprocess

import numpy as np
import pytest

import workbench as wb
from workbench.sources.writer import PlannedTensor, write_gguf

from ..support import DATA, quick_bench, rewrite, tool


@pytest.fixture
def whole():
    return wb.load(DATA / "llama.gguf")


@pytest.fixture
def shards(whole, tmp_path):
    """Three shards, the first without tensors."""
    paths = [tmp_path / f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    split = {"split.count": 3, "split.tensors.count": len(whole.tensors)}
    rewrite(whole, paths[0], {"split.no": 0, **split}, dict.fromkeys(whole.tensors))
    planned = [PlannedTensor(t.name, t.dtype, t.shape, lambda t=t: [t.data]) for t in whole.tensors.values()]
    for number, part in ((1, planned[:7]), (2, planned[7:])):
        write_gguf(paths[number], "llama", {"split.no": number, **split}, part)
    return paths


def logits(model):
    with wb.Decoder(model, context=8) as decoder:
        return decoder.prefill([1, 2, 3])


def test_any_shard_or_their_folder_opens_the_whole_model(whole, shards):
    for name in [*shards, shards[0].parent]:
        model = wb.load(name)
        assert (model.name, model.nbytes, model.fingerprint) == ("m", whole.nbytes, whole.fingerprint)
    assert np.array_equal(logits(model), logits(whole))


def test_shards_written_by_llama_cpp(whole, tmp_path):
    command = [tool("llama-gguf-split"), "--split-max-tensors", "8", whole.path, tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    assert np.array_equal(logits(tmp_path / "m-00002-of-00003.gguf"), logits(whole))


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(wb.ModelError, match="missing shard m-00002-of-00003.gguf"):
        wb.load(shards[2])


def test_a_mismatched_shard_is_named(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(wb.ModelError, match="mismatched shard"):
        wb.load(shards[0])


def test_ordinary_paths(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mes modèles").mkdir()
    (tmp_path / "blob").write_bytes(whole.path.read_bytes())
    (tmp_path / "mes modèles" / "été.gguf").symlink_to(tmp_path / "blob")
    (tmp_path / "mes modèles" / "._été.gguf").write_text("what macOS leaves")
    for source in ("~/blob", "~/mes modèles", "~/mes modèles/été.gguf"):
        assert wb.load(source).fingerprint == whole.fingerprint
    in_latin_1 = tmp_path / os.fsdecode(b"\xe9t\xe9.gguf")
    in_latin_1.symlink_to(tmp_path / "blob")
    saved = quick_bench(in_latin_1, prompt=0, repeats=1, out="~/mes résultats")
    assert wb.Results.load("~/mes résultats").title == saved.title


def test_a_file_that_is_downloaded_again_under_an_open_model_is_refused(whole, tmp_path):
    model = wb.load(rewrite(whole, tmp_path / "m.gguf"))
    model.path.write_bytes(b"GGUF")
    for use in (logits, quick_bench, lambda model: model.fingerprint):
        with pytest.raises(wb.ModelError, match="m.gguf: the file has changed"):
            use(model)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.embedding_length": 128}, "but the configuration implies"),
        ({"llama.block_count": 2**31}, "block_count is 2147483648"),
        ({"llama.attention.key_length": 2**25, "llama.rope.dimension_count": None}, "key_length is 33554432"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.eos_token_id": 1}, "eos_token_id is 1"),
    ],
)
def test_metadata_that_cannot_be_right_is_named(metadata, cause, whole, tmp_path):
    with pytest.raises(wb.ModelError, match=f"m.gguf: .*{cause}"):
        logits(rewrite(whole, tmp_path / "m.gguf", metadata))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("nowhere.gguf", "No such file"),
        (DATA, "several models"),
        (7, "is a path"),
        ("owner/repo:Q4_K_M", "hf:OWNER"),
        ("x" * 300, "too long"),
    ],
)
def test_sources_that_are_no_model(source, cause):
    with pytest.raises(wb.ModelError, match=cause):
        wb.load(source)


def test_text_from_a_file_stays_text_in_its_repr(whole, tmp_path):
    model = wb.load(rewrite(whole, tmp_path / "m.gguf", {"general.architecture": "<script>"}))
    assert "&lt;script&gt;" in model._repr_html_()
    assert "<script>" not in model._repr_html_()
