"""What ops act on: activations, weights with their settings, and KV caches."""

from dataclasses import dataclass
from itertools import accumulate

from ..model.tensor import Tensor

VALUE_BYTES = 4  # activations are float32, token ids int32
KV_TYPES = ("f16", "q8_0")
KV_GROUP = 32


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


@dataclass(frozen=True)
class KVSpec:
    """A KV cache. It is stored as planes of [kv_heads, capacity, width], one after the other."""

    name: str
    layer: int | None
    kv_heads: int
    head_size: int
    value_size: int
    types: tuple[str, str] = ("f16", "f16")  # of keys and values; q8_0 is int8 with an f16 scale per 32

    @property
    def planes(self) -> dict[str, tuple[int, str]]:
        """Each plane's width and NumPy type. Scales come last, which keeps the others aligned."""
        sides = list(zip(("keys", "values"), (self.head_size, self.value_size), self.types, strict=True))
        data = {side: (size, "f2" if kind == "f16" else "i1") for side, size, kind in sides}
        return data | {f"{side} scales": (size // KV_GROUP, "f2") for side, size, kind in sides if kind != "f16"}

    def plane_offsets(self, capacity: int) -> dict[str, int]:
        """Where each plane starts, and under "end" the size of the whole."""
        sizes = [self.kv_heads * capacity * width * int(kind[1]) for width, kind in self.planes.values()]
        return dict(zip([*self.planes, "end"], accumulate(sizes, initial=0), strict=True))

    def nbytes(self, capacity: int) -> int:
        return self.plane_offsets(capacity)["end"]


def is_dense(tensor: Tensor) -> bool:
    """Dense weights meet float activations; the others meet activations quantised to 8 bits."""
    return tensor.dtype in ("F32", "F16", "BF16")
