"""A GGUF header parser that checks every count and length before it acts on it."""

import math
import mmap
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGUFValueType

from ..common.display import printable
from ..errors import ModelError
from .block_types import BLOCK_SIZES, TYPE_NAMES

MAX_HEADER_BYTES = 64 * 2**20
MAX_KEYS = 16_384
MAX_TENSORS = 65_536
MAX_STRINGS = 2_000_000  # over all arrays; the largest vocabularies hold 0.8 million with their merges
MAX_NAME_BYTES = 1024
MAX_NAMES_BYTES = 4 * 2**20  # of all keys and tensor names
MAX_TEXT_BYTES = 48 * 2**20  # some files hold their whole tokenizer.json
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32

_SCALAR_CODES = {
    GGUFValueType.UINT8: "<B", GGUFValueType.INT8: "<b", GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h", GGUFValueType.UINT32: "<I", GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q", GGUFValueType.INT64: "<q", GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d", GGUFValueType.BOOL: "<?",
}  # fmt: skip
_LENGTH = struct.Struct("<Q")
_DECODED_BYTES, _SHORT_TEXT_BYTES = 4 * 2**20, 128  # beyond the first in all, only short values become a str

Bytes = bytes | mmap.mmap
ReadRange = Callable[[int, int], bytes]  # all of a file's bytes from a start up to an end


class StringArray:
    """An array of strings, left in the file until someone iterates over it."""

    def __init__(self, data: Bytes, offset: int, count: int) -> None:
        self._data, self._offset, self._count = data, offset, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        at = self._offset
        for _ in range(self._count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(self._data, at)[0]
            yield self._data[start:at].decode(errors="replace")

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


class LongText:
    """A string that is left in the file until `str` is called on it: decoded, it can take four times the room."""

    def __init__(self, data: Bytes, start: int, end: int) -> None:
        self._data, self._start, self._end = data, start, end

    def __str__(self) -> str:
        return self._data[self._start : self._end].decode(errors="replace")

    def __len__(self) -> int:
        return self._end - self._start

    def __repr__(self) -> str:
        return f"<{len(self)} bytes of text>"


@dataclass(frozen=True, slots=True)
class TensorEntry:
    name: str
    dtype: str
    shape: tuple[int, ...]  # NumPy order: the last axis is a row
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    nbytes: int


def parse_header(data: Bytes, name: str) -> Header:
    """Parse the whole file `data`; errors call it `name`."""
    return _Parser(data, len(data), name, lambda start, end: data[start:end]).parse()


def read_header(read: ReadRange, size: int, name: str, first_bytes: int) -> Header:
    """Parse a file of `size` bytes. A header does not state its length, so each read doubles what is held."""
    return _Parser(read(0, min(first_bytes, size)), size, name, read).parse()


class _Parser:
    """`data` is the start of a file of `size` bytes, and `read` gives more of it."""

    def __init__(self, data: Bytes, size: int, name: str, read: ReadRange) -> None:
        self.data, self.size, self.name, self.read = data, size, name, read
        self.at = 0
        self.strings_left, self.name_bytes_left = MAX_STRINGS, MAX_NAMES_BYTES
        self.decoded_bytes_left = _DECODED_BYTES

    def error(self, cause: str) -> ModelError:
        return ModelError(printable(f"{self.name}: {cause}"))

    def parse(self) -> Header:
        self.signature()
        tensor_count = self.count("the number of tensors", MAX_TENSORS)
        metadata: dict[str, Any] = {}
        for _ in range(self.count("the number of metadata keys", MAX_KEYS)):
            key = self.identifier("a metadata key")
            if key in metadata:
                raise self.error(f"duplicate metadata key {key!r}")
            metadata[key] = self.value(key)
        table = [self.tensor_row() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 8 or alignment & (alignment - 1):
            raise self.error(f"bad alignment {alignment!r:.40}: it must be a power of two, 8 or more")
        return Header(metadata, self.locate(table, alignment), self.at)

    def signature(self) -> None:
        start = self.data[:64]
        if start[:4] != b"GGUF":
            if start.startswith(b"version https://git-lfs"):
                raise self.error("this is a Git LFS pointer, not the model; run `git lfs pull`")
            if start.lstrip().startswith(b"<"):
                raise self.error("this is an HTML page, not a GGUF file; download the raw file")
            raise self.error(f"not a GGUF file (it starts with {start[:4]!r})")
        self.take(4, "the signature")
        version = self.number("<I", "the version")
        if version in (2 << 24, 3 << 24):
            raise self.error("the byte order is big-endian; only little-endian GGUF is supported")
        if version not in (2, 3):
            raise self.error(f"GGUF version {version} is not supported; versions 2 and 3 are")

    def take(self, nbytes: int, what: str) -> int:
        start, self.at = self.at, self.at + nbytes
        if self.at > self.size:
            raise self.error(f"the file is truncated or damaged: {what} runs past its end")
        if self.at > MAX_HEADER_BYTES:
            raise self.error(f"{what} takes the header past the limit of {MAX_HEADER_BYTES} bytes")
        if self.at > (held := len(self.data)):
            wanted = min(max(self.at, 2 * held), self.size, MAX_HEADER_BYTES)
            self.data = bytes(self.data) + self.read(held, wanted)
        return start

    def number(self, code: str, what: str) -> Any:
        start = self.take(struct.calcsize(code), what)
        return struct.unpack_from(code, self.data, start)[0]

    def count(self, what: str, limit: int) -> int:
        count = self.number("<Q", what)
        if count > limit:
            raise self.error(f"{what} is {count}, over the limit of {limit}")
        return count

    def text(self, what: str, limit: int) -> LongText:
        start = self.take(self.count(f"the length of {what}", limit), what)
        return LongText(self.data, start, self.at)

    def identifier(self, what: str) -> str:
        text = self.text(what, MAX_NAME_BYTES)
        self.name_bytes_left -= len(text)
        if self.name_bytes_left < 0:
            raise self.error(f"the keys and tensor names take more than the limit of {MAX_NAMES_BYTES} bytes")
        return str(text)

    def value(self, key: str) -> Any:
        kind = self.number("<I", key)
        if kind == GGUFValueType.STRING:
            text = self.text(key, MAX_TEXT_BYTES)
            if len(text) > max(self.decoded_bytes_left, _SHORT_TEXT_BYTES):
                return text
            self.decoded_bytes_left -= len(text)
            return str(text)
        if kind != GGUFValueType.ARRAY:
            return self.number(self.scalar_code(kind, key), key)
        kind = self.number("<I", key)
        if kind == GGUFValueType.ARRAY:
            raise self.error(f"{key} nests one array in another, which is not supported")
        if kind == GGUFValueType.STRING:
            return self.strings(key)
        dtype = np.dtype(self.scalar_code(kind, key))
        count = self.number("<Q", key)
        start = self.take(count * dtype.itemsize, key)
        return np.frombuffer(self.data, dtype, count, start)

    def scalar_code(self, kind: Any, key: str) -> str:
        if kind not in _SCALAR_CODES:
            raise self.error(f"{key} has the unknown value type {kind}")
        return _SCALAR_CODES[kind]

    def strings(self, key: str) -> StringArray:
        count = self.count(f"the number of strings in {key}", self.strings_left)
        self.strings_left -= count
        start, left = self.at, count
        while left:
            self.take(self.number("<Q", key), key)
            left = self.skip_held_strings(left - 1)
            self.take(0, key)
        return StringArray(self.data, start, count)

    def skip_held_strings(self, count: int) -> int:
        """Return how many strings are left after those whose lengths have been read. The caller checks the end."""
        data, at, unpack = self.data, self.at, _LENGTH.unpack_from
        for skipped in range(count):
            try:
                at += 8 + unpack(data, at)[0]
            except (struct.error, OverflowError):
                self.at = at
                return count - skipped
        self.at = at
        return 0

    def tensor_row(self) -> tuple[int, str, int, tuple[int, ...]]:
        name = self.identifier("a tensor name")
        what = f"the entry of tensor {name}"
        rank = self.number("<I", what)
        if not 1 <= rank <= MAX_DIMENSIONS:
            raise self.error(f"tensor {name} has {rank} dimensions; GGUF allows 1 to {MAX_DIMENSIONS}")
        start = self.take(8 * rank + 12, what)
        *sizes, type_id, offset = struct.unpack_from(f"<{rank}QIQ", self.data, start)
        return offset, name, type_id, tuple(reversed(sizes))

    def locate(self, table: list[tuple[int, str, int, tuple[int, ...]]], alignment: int) -> list[TensorEntry]:
        """Size the tensors and check that each lies alone inside the file."""
        base = self.at + -self.at % alignment
        table = sorted(table)
        entries: dict[str, TensorEntry] = {}
        for index, (offset, name, type_id, shape) in enumerate(table):
            start = base + offset
            is_last = index + 1 == len(table)
            limit = self.size if is_last else base + table[index + 1][0]
            if name in entries:
                raise self.error(f"duplicate tensor {name}")
            if offset % alignment:
                raise self.error(f"tensor {name} breaks the file's alignment of {alignment} bytes")
            dtype, nbytes = self.measure(name, type_id, shape, max(limit - start, 1))
            if start + nbytes > self.size:
                raise self.error(
                    f"the file is truncated or damaged: tensor {name} ends at byte {start + nbytes:,}, "
                    f"but the file has {self.size:,}"
                )
            if start + nbytes > limit:
                raise self.error(f"tensor {name} overlaps {table[index + 1][1]}")
            entries[name] = TensorEntry(name, dtype, shape, start, nbytes)
        return list(entries.values())

    def measure(self, name: str, type_id: int, shape: tuple[int, ...], room: int) -> tuple[str, int]:
        """The type's name and the tensor's size. An unknown type takes all the room up to its neighbour."""
        if 0 in shape:
            raise self.error(f"tensor {name} has the empty shape {shape}")
        if type_id not in TYPE_NAMES:
            return f"unknown type {type_id}", room
        dtype = TYPE_NAMES[type_id]
        weights, nbytes = BLOCK_SIZES[dtype]
        if shape[-1] % weights:
            raise self.error(f"tensor {name} has rows of {shape[-1]}, but {dtype} blocks hold {weights}")
        return dtype, math.prod(shape) // weights * nbytes
