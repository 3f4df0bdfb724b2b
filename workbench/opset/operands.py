"""What ops act on: activations, weights with their settings, KV caches and recurrent states."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ..common.units import ceil_div
from ..model.tensor import Tensor
from .limits import DENSE_TYPES, KV_GROUP

VALUE_BYTES = 4  # activations are float32, token ids int32
# The cache types that our kernels take: the NumPy type that holds each, and the numbers in one element of that.
KV_STORAGE = {"f16": ("f2", 1), "bf16": ("u2", 1), "q8_0": ("i1", 1), "q4_0": ("u1", 2)}
KV_TYPES = tuple(KV_STORAGE)
# The bytes of 32 numbers in each type that llama.cpp can cache.
KV_GROUP_BYTES = {
    "f16": 64, "q8_0": 34, "q4_0": 18, "q4_1": 20, "iq4_nl": 18, "q5_0": 22, "q5_1": 24, "f8_e4m3": 32, "bf16": 64,
    "f32": 128,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Value:
    """An activation of `width` numbers per token, written once."""

    name: str
    width: int
    last_only: bool = False  # holds just the last token of a batch
    view_of: "Value | None" = None  # is the last row of this value, and shares its memory

    def rows(self, tokens: int) -> int:
        return 1 if self.last_only else tokens

    def nbytes(self, tokens: int) -> int:
        return self.rows(tokens) * self.width * VALUE_BYTES

    @property
    def base(self) -> "Value":
        return self.view_of or self


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of each run of `size` numbers: a whole row, or one head."""

    weight: Tensor
    epsilon: float
    groups: int = 1  # runs in a row that have weights of their own

    @property
    def size(self) -> int:
        return self.weight.size // self.groups


@dataclass(frozen=True)
class Projection:
    matrix: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rotation:
    """RoPE: pair i of each head turns by position * frequencies[i]. Elements outside the pairs stay."""

    frequencies: Tensor
    head_size: int
    adjacent: bool  # pairs are (2i, 2i + 1), or else (i, i + pairs)
    magnitude: float = 1.0
    first: int = 0  # the element of a head from which pairs are counted
    # LongRoPE: a context of more than `original_context` positions has other frequencies, from its first token on.
    long_frequencies: Tensor | None = None
    original_context: int = 0
    # For queries: whole heads are multiplied by 1 + temperature * log(1 + position // temperature_length).
    temperature: float = 0.0
    temperature_length: int = 1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.frequencies, self.long_frequencies) if self.long_frequencies else (self.frequencies,)

    def in_context(self, positions: int) -> "Rotation":
        """Return the rotation whose `frequencies` are those for a context of this size."""
        if self.long_frequencies and positions > self.original_context:
            return replace(self, frequencies=self.long_frequencies)
        return self


@dataclass(frozen=True)
class CacheOrState(ABC):
    """Memory that a block keeps from token to token: planes of [heads, slots, width], one after the other.

    Position p lies in slot p % slots.
    """

    name: str
    layer: int | None
    reserved: int = field(default=0, kw_only=True)  # slots for all of a server's sequences; a schedule sets it

    @property
    @abstractmethod
    def planes(self) -> dict[str, tuple[int, str]]:
        """Each plane's width and NumPy type."""

    @property
    @abstractmethod
    def heads(self) -> int: ...

    @property
    @abstractmethod
    def lookback(self) -> int | None:
        """How many earlier positions a token reads, if not all."""

    @abstractmethod
    def slots(self, capacity: int) -> int:
        """How many positions are held in a context of `capacity`."""

    def needed(self, position: int) -> int:
        """How many earlier positions the token at `position` reads."""
        return position if self.lookback is None else min(position, self.lookback)

    def plane_offsets(self, capacity: int) -> dict[str, int]:
        """Where each plane starts, and under "end" the size of the whole."""
        sizes = [self.heads * self.slots(capacity) * width * int(kind[1]) for width, kind in self.planes.values()]
        return dict(zip([*self.planes, "end"], accumulate(sizes, initial=0), strict=True))

    def nbytes(self, capacity: int) -> int:
        """Return the size of what one sequence uses."""
        return self.plane_offsets(capacity)["end"]

    def allocated_slots(self, capacity: int) -> int:
        return max(self.reserved, self.slots(capacity))

    def allocated_bytes(self, capacity: int) -> int:
        """Return the size with the room for a server's other sequences."""
        return self.nbytes(1) * self.allocated_slots(capacity)


@dataclass(frozen=True)
class KVSpec(CacheOrState):
    kv_heads: int
    head_size: int
    value_size: int
    types: tuple[str, str] = ("f16", "f16")  # of keys and values; `Cache` in args.h has their layouts
    window: int = 0  # positions that a token sees, its own included; 0 for all
    ring: int = 0  # the most slots; a schedule sets it where there is a window
    latent: bool = False  # a value is the start of its key, and is not stored apart
    # No kernel heeds these, which only cost-only programs set.
    stride: int = 1  # positions that are compressed into one slot
    never_unified: bool = False  # each sequence has a cache of its own, even with -kvu
    mirrored: bool = False  # later blocks that read it on another device have a copy there

    @property
    def planes(self) -> dict[str, tuple[int, str]]:
        """Scales come last, which keeps the others aligned."""
        sides = list(zip(("keys", "values"), (self.head_size, self.value_size), self.types, strict=True))
        sides = sides[:1] if self.latent else sides
        data = {side: (size // KV_STORAGE[kind][1], KV_STORAGE[kind][0]) for side, size, kind in sides}
        return data | {f"{side} scales": (size // KV_GROUP, "f2") for side, size, kind in sides if is_scaled(kind)}

    def nbytes(self, capacity: int) -> int:
        key_bytes = self.head_size * KV_GROUP_BYTES[self.types[0]] // KV_GROUP
        value_bytes = 0 if self.latent else self.value_size * KV_GROUP_BYTES[self.types[1]] // KV_GROUP
        return self.kv_heads * self.slots(capacity) * (key_bytes + value_bytes)

    @property
    def heads(self) -> int:
        return self.kv_heads

    @property
    def lookback(self) -> int | None:
        return self.window - 1 if self.window else None

    def slots(self, capacity: int) -> int:
        return ceil_div(min(capacity, self.ring or capacity), self.stride)


@dataclass(frozen=True)
class StateSpec(CacheOrState):
    """A recurrent state of `size` float32 numbers. At position 0 it counts as zero, whatever it holds."""

    size: int

    @property
    def planes(self) -> dict[str, tuple[int, str]]:
        return {"state": (self.size, "f4")}

    @property
    def heads(self) -> int:
        return 1

    @property
    def lookback(self) -> int:
        return 1

    def slots(self, capacity: int) -> int:
        return 1


def is_scaled(cache_type: str) -> bool:
    """Whether each KV_GROUP numbers of such a cache share a scale."""
    return cache_type.startswith(("q", "iq"))


def is_dense(tensor: Tensor) -> bool:
    """Dense weights meet float activations; the others meet activations quantised to 8 bits."""
    return tensor.dtype in DENSE_TYPES
