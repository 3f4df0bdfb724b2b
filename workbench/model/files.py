"""Finds a model's shards and maps them into memory."""

import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import ModelError
from .header import Header, parse_header
from .metadata import Metadata
from .tensor import Tensor

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class Shard:
    path: Path
    data: mmap.mmap
    header: Header

    def check_unchanged(self) -> None:
        # A file that was deleted, or replaced by renaming, is still whole behind its mapping.
        if self.data.size() != len(self.data):
            raise self.metadata.error("the file has changed since it was opened; load it again")

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.header.metadata, str(self.path))


def shard_names(name: str) -> list[str]:
    """The names of all shards of the model that the file `name` belongs to."""
    match = SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{n + 1:05d}-of-{match['count']}.gguf" for n in range(int(match["count"]))]


def open_shards(path: Path) -> list[Shard]:
    """Map every shard of the model at `path`, which is any one of them or a folder with one model."""
    named = _map(_only_model(path) if os.path.isdir(path) else path)
    count = named.metadata.integer("split.count", 1, least=0)
    if count <= 1:
        return [named]
    # Symbolic links stay unresolved: in the hub's cache only the links carry the shards' names.
    paths = [named.path.with_name(name) for name in shard_names(named.path.name)]
    if len(paths) != count:
        raise named.metadata.error(f"one of {count} shards, so its name must end in -NNNNN-of-{count:05d}.gguf")
    if missing := [other.name for other in paths if not other.exists()]:
        raise named.metadata.error(f"missing shard {_some(missing)}")
    shards = [named if other == named.path else _map(other) for other in paths]
    total = sum(len(shard.header.tensors) for shard in shards)
    for index, shard in enumerate(shards):
        keys = ("split.no", "split.count", "split.tensors.count")
        number, siblings, tensors = (shard.metadata.integer(key, least=0) for key in keys)
        if (number, siblings, tensors) != (index, count, total):
            raise shard.metadata.error(
                f"mismatched shard: it is number {number + 1} of {siblings} with {tensors} tensors in all, "
                f"but stands as number {index + 1} of {count} with {total}"
            )
    return shards


def map_tensors(shards: list[Shard]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for entry in shard.header.tensors:
            if entry.name in tensors:
                raise shard.metadata.error(f"duplicate tensor {entry.name}: an earlier shard holds it too")
            data = np.frombuffer(shard.data, np.uint8, entry.nbytes, entry.offset)
            tensors[entry.name] = Tensor(entry.name, entry.dtype, entry.shape, data, mapped=True)
    return tensors


def first_shards(names: list[str]) -> list[str]:
    """One name per language model among the files `names`."""
    visible = (name for name in names if not name.startswith("."))  # macOS leaves a ._NAME beside each file
    models = (name for name in visible if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({shard_names(name)[0] for name in models})


def _some(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _only_model(folder: Path) -> Path:
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise ModelError(f"{folder}: {error.strerror or error}") from error
    in_hub_cache = (str(path.relative_to(folder)) for path in folder.glob("snapshots/**/*.gguf"))
    models = first_shards(names) or first_shards([*in_hub_cache])
    if not models:
        raise ModelError(f"{folder}: this folder holds no .gguf file")
    if len(models) > 1:
        raise ModelError(f"{folder}: this folder holds several models; name one of {_some(models)}")
    return folder / models[0]


def _map(path: Path) -> Shard:
    try:
        if path.exists() and not path.is_file():
            raise ModelError(f"{path}: not a regular file")
        with path.open("rb") as file:
            if path.stat().st_size == 0:
                raise ModelError(f"{path}: the file is empty")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from error
    return Shard(path, data, parse_header(data, str(path)))
