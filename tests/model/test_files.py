import subprocess

import numpy as np
import pytest

import workbench as wb
from workbench.sources.writer import PlannedTensor, write_gguf

from ..support import DATA, rewrite, tool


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
    for source in ("~/blob", "~/mes modèles", "~/mes modèles/été.gguf"):
        assert wb.load(source).fingerprint == whole.fingerprint


@pytest.mark.parametrize(
    ("source", "cause"), [("nowhere.gguf", "No such file"), (DATA, "several models"), (7, "is a path")]
)
def test_sources_that_are_no_model(source, cause):
    with pytest.raises(wb.ModelError, match=cause):
        wb.load(source)


def test_text_from_a_file_stays_text_in_its_repr(whole, tmp_path):
    model = wb.load(rewrite(whole, tmp_path / "m.gguf", {"general.architecture": "<script>"}))
    assert "&lt;script&gt;" in model._repr_html_()
    assert "<script>" not in model._repr_html_()
