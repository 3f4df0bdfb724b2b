"""What ops act on: activations, weights with their settings, and KV caches."""

from dataclasses import dataclass

from ..model.tensor import Tensor

VALUE_BYTES = 4  # activations are float32, token ids int32
KV_BYTES = 2  # caches are float16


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
    """RMS normalisation of each run of `weight.size` numbers: a whole row, or one head."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Projection:
    matrix: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Rotation:
    """RoPE: pair i of each head turns by position * frequencies[i]. Elements beyond the pairs stay."""

    frequencies: Tensor
    head_size: int
    adjacent: bool  # pairs are (2i, 2i + 1), or else (i, i + pairs)
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class KVSpec:
    """A KV cache: keys [kv_heads, capacity, head_size], then values [kv_heads, capacity, value_size]."""

    name: str
    layer: int | None
    kv_heads: int
    head_size: int
    value_size: int

    def key_bytes(self, capacity: int) -> int:
        return self.kv_heads * capacity * self.head_size * KV_BYTES

    def nbytes(self, capacity: int) -> int:
        return self.kv_heads * capacity * (self.head_size + self.value_size) * KV_BYTES


def is_dense(tensor: Tensor) -> bool:
    """Dense weights meet float activations; the others meet activations quantised to 8 bits."""
    return tensor.dtype in ("F32", "F16", "BF16")
