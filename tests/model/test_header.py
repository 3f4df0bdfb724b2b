import struct

import gguf
import numpy as np
import pytest

import workbench as wb

from ..support import DATA
from . import fuzzing

U32, STRING, ARRAY = 4, 8, 9


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def tensor(name, sizes, offset, kind=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def gguf_file(keys=(), tensors=(), data=256, version=3):
    keys = [key("general.architecture", STRING, text("llama")), *keys]
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


BAD_FILES = {
    "empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0",
    "not a GGUF": b"PK\x03\x04",
    "version 1": gguf_file(version=1),
    "big-endian": gguf_file(version=3 << 24),
    "number of tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "number of metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "length of a": gguf_file([key("a", STRING, struct.pack("<Q", 2**62))]),
    "runs past its end": gguf_file([key("a", ARRAY, struct.pack("<IQ", U32, 2**61))]),
    "a runs past": gguf_file([key("a", ARRAY, struct.pack("<IQQ", STRING, 2, 2**64 - 1))]),
    "number of strings": gguf_file([key("a", ARRAY, struct.pack("<IQ", STRING, 2**40))]),
    "nests": gguf_file([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1))]),
    "unknown value type": gguf_file([key("a", 77, b"")]),
    "duplicate metadata key": gguf_file([key("a", U32, bytes(4))] * 2),
    "bad alignment": gguf_file([key("general.alignment", U32, struct.pack("<I", 24))]),
    "breaks the file's alignment": gguf_file(tensors=[tensor("t", [4], 8)]),
    "duplicate tensor": gguf_file(tensors=[tensor("t", [8], 0), tensor("t", [8], 32)]),
    "overlaps": gguf_file(tensors=[tensor("t", [16], 0), tensor("u", [8], 32)]),
    "truncated": gguf_file(tensors=[tensor("t", [65], 0)]),
    "ends at byte": gguf_file(tensors=[tensor("t", [2**63, 2**63], 2**64 - 32)]),
    "empty shape": gguf_file(tensors=[tensor("t", [0, 4], 0)]),
    "9 dimensions": gguf_file(tensors=[tensor("t", [1] * 9, 0)]),
    "keys and tensor names take": gguf_file([key(f"{n:01024}", U32, bytes(4)) for n in range(4100)]),
    r"tensor \\x1b\[2J has": gguf_file(tensors=[tensor("\x1b[2J", [0], 0)]),
    "blocks hold 256": gguf_file(tensors=[tensor("t", [100], 0, kind=12)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(wb.ModelError, match=f"bad.gguf: .*{cause}"):
        wb.load(tmp_path / "bad.gguf")


def test_a_long_string_stays_in_the_file_until_it_is_asked_for(tmp_path):
    values = {"long": "x" * 5_000_000, "template": "{{ 1 / 0 }}" * 1000}
    (tmp_path / "m.gguf").write_bytes(gguf_file([key(name, STRING, text(value)) for name, value in values.items()]))
    metadata = wb.load(tmp_path / "m.gguf").metadata
    assert repr(metadata["long"]) == "<5000000 bytes of text>" and str(metadata["long"]) == values["long"]
    assert metadata["template"] == values["template"]


def test_the_header_agrees_with_the_gguf_package():
    model, reader = wb.load(DATA / "qwen2.gguf"), gguf.GGUFReader(DATA / "qwen2.gguf")
    assert dict(model.metadata) == {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert list(model.tensors) == [entry.name for entry in reader.tensors]
    for entry in reader.tensors:
        assert np.array_equal(model.tensors[entry.name].dequantize(), entry.data)


def test_a_tensor_of_unknown_type_is_sized_by_its_neighbour(tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf_file(tensors=[tensor("t", [7], 0, kind=999), tensor("u", [8], 96)]))
    unknown = wb.load(tmp_path / "m.gguf").tensors["t"]
    assert (unknown.dtype, unknown.nbytes) == ("unknown type 999", 96)


def test_a_damaged_model_runs_or_raises_our_error(tmp_path):
    assert 20 < sum(fuzzing.attempt(seed, tmp_path) for seed in range(200)) < 180
