"""Writes a GGUF file one piece at a time, so that no whole model is ever in memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..common.progress import progress_bar
from ..model.tensor import ggml_type, stored_bytes


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]  # the stored bytes, in order

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)


def write_gguf(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: list[PlannedTensor], title: str = ""
) -> None:
    """Ints are stored as uint32, floats as float32, and None not at all. A `title` turns the progress bar on."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is None:
            continue
        if isinstance(value, np.ndarray) and value.dtype == np.uint64:  # llama.cpp takes these in no other type
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
            continue
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for tensor in tensors:
        number: Any = ggml_type(tensor.dtype)  # the package writes even one that its enum lacks
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, number)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file, progress_bar(sum(t.nbytes for t in tensors), bool(title)) as advance:
        writer.write_padding(file, file.tell())
        for tensor in tensors:
            for chunk in tensor.chunks():
                file.write(np.ascontiguousarray(chunk).data)
            writer.write_padding(file, file.tell())
            advance(title, tensor.nbytes)
