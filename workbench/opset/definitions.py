"""The ops. Optional fields of Linear, RMSNorm and Attention hold the neighbours that were fused into them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..model.tensor import Tensor
from . import reference
from .limits import MAX_SPLITS
from .operands import VALUE_BYTES, CacheOrState, KVSpec, Norm, Projection, Rotation, Value

Caches = dict[CacheOrState, tuple[np.ndarray, ...]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Op(ABC):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layer: int | None = None
    fused_from: tuple["Op", ...] = ()

    @property
    def unfused(self) -> tuple["Op", ...]:
        """The program's own ops that this one stands for."""
        return self.fused_from or (self,)

    @property
    def name(self) -> str:
        """The op, or the fused ops in order, joined by +."""
        return type(self).__name__

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The weights that name the op and decide where it runs."""
        return ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor the op reads."""
        return self.weights

    @property
    def cache_or_state(self) -> CacheOrState | None:
        """The KV cache or recurrent state that the op must run beside."""
        return None

    @property
    def lookback(self) -> int | None:
        """The most earlier positions that a token reads, if there is a limit. Costs grow no further from there."""
        return self.cache_or_state.lookback if self.cache_or_state else None

    def workspace_bytes(self, tokens: int) -> int:
        """Room for intermediate results, enough for either back end."""
        return 0

    def bytes_moved(self, tokens: int, position: int) -> int:
        """The least memory traffic: every operand read or written once. Affine in `position`, up to a window."""
        activations = sum(value.nbytes(tokens) for value in self.inputs + self.outputs)
        return activations + sum(tensor.nbytes for tensor in self.tensors)

    @abstractmethod
    def flops(self, tokens: int, position: int) -> int:
        """Affine in `position`, unless there is a window."""

    @abstractmethod
    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        """The outputs, from inputs shaped [rows, width], in the inputs' precision."""

    def _elements(self, tokens: int) -> int:
        return self.outputs[0].rows(tokens) * self.outputs[0].width


@dataclass(frozen=True, kw_only=True, eq=False)
class Embed(Op):
    table: Tensor

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.table,)

    def looked_up(self, tokens: int) -> int:
        """How many rows are read."""
        return tokens * self.outputs[0].width // self.table.columns

    def bytes_moved(self, tokens: int, position: int) -> int:
        unread = self.table.nbytes // self.table.rows * (self.table.rows - self.looked_up(tokens))
        return super().bytes_moved(tokens, position) - unread

    def flops(self, tokens: int, position: int) -> int:
        return 0

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        return [self.table.dequantize()[inputs[0].reshape(-1)]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Linear(Op):
    """Up to four projections of `inputs[0]`, one output each.

    `gated` turns two projections into one output by the function `gate`; a single projection then has the rows of
    both, the gate's first. A second input is added to the one output.
    """

    projections: tuple[Projection, ...]
    norm: Norm | None = None
    gated: bool = False
    gate: str = "SwiGLU"

    @property
    def name(self) -> str:
        return "RMSNorm+" * bool(self.norm) + "Linear" + f"+{self.gate}" * self.gated + "+Add" * self.has_residual

    @property
    def is_stacked(self) -> bool:
        """Whether each slot has a matrix of its own, out of [experts or heads, out, in]."""
        return len(self.weights[0].shape) == 3

    @property
    def is_merged(self) -> bool:
        return self.gated and len(self.projections) == 1

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) == 2

    def slots(self, tokens: int) -> int:
        """How many vectors each matrix is multiplied by."""
        return self.inputs[0].rows(tokens)

    def input_rows(self, tokens: int) -> int:
        """How many distinct vectors those are."""
        return self.slots(tokens)

    @cached_property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(projection.matrix for projection in self.projections)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        biases = tuple(projection.bias for projection in self.projections if projection.bias)
        return self.weights + biases + ((self.norm.weight,) if self.norm else ())

    def flops(self, tokens: int, position: int) -> int:
        return 2 * self.inputs[0].rows(tokens) * sum(matrix.size for matrix in self.weights)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        x = reference.rms_norm(inputs[0], self.norm)
        outputs = [reference.project(x, projection) for projection in self.projections]
        if self.gated:
            outputs = [self._through_gate(outputs)]
        return [outputs[0] + inputs[1]] if self.has_residual else outputs

    def _through_gate(self, products: list[np.ndarray]) -> np.ndarray:
        return reference.MAPS[self.gate][0](*np.split(np.concatenate(products, axis=-1), 2, axis=-1))


@dataclass(frozen=True, kw_only=True, eq=False)
class RMSNorm(Op):
    """A second input gates the result by the function `gate`, or else is added to it. Last comes the `factor`."""

    norm: Norm
    gate: str = ""  # SwiGLU or SigmoidGate
    factor: float | None = None

    @property
    def name(self) -> str:
        return "RMSNorm" + f"+{self.gate or 'Add'}" * (len(self.inputs) == 2) + "+Mul" * (self.factor is not None)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.norm.weight,)

    def flops(self, tokens: int, position: int) -> int:
        return 4 * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        y = reference.rms_norm(inputs[0], self.norm)
        if self.gate:
            y = y * (reference.silu if self.gate == "SwiGLU" else reference.sigmoid)(inputs[1])
        elif len(inputs) == 2:
            y = y + inputs[1]
        return [y if self.factor is None else y * self.factor]


@dataclass(frozen=True, kw_only=True, eq=False)
class Rope(Op):
    rotation: Rotation

    @property
    def name(self) -> str:
        return "RoPE"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.rotation.tensors

    def flops(self, tokens: int, position: int) -> int:
        return 3 * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        return [reference.rope(inputs[0], self.rotation, position)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Map(Op):
    """An elementwise function from `reference.MAPS`.

    A second input that is `last_only` serves every row. A narrower one has a number for each equal run of the first.
    A `constant` stands in for it.
    """

    function: str
    constant: float | None = None

    @property
    def name(self) -> str:
        return self.function

    def flops(self, tokens: int, position: int) -> int:
        return reference.MAPS[self.function][1] * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        x, *others = inputs
        spread = [np.repeat(y, x.shape[1] // y.shape[1], axis=1) for y in others]
        return [reference.MAPS[self.function][0](x, *(spread if self.constant is None else [self.constant]))]


@dataclass(frozen=True, kw_only=True, eq=False)
class Splice(Op):
    """Cuts and joins. Rows are taken as `runs` equal runs, such as heads.

    A run of the output is the elements `parts[i]` of that run of each input i, end to end. There are two at most.
    With `repeated`, the second input's row is a single run, which serves them all.
    """

    parts: tuple[range, ...]
    runs: int = 1
    repeated: bool = False

    def runs_of(self, index: int) -> int:
        return 1 if index and self.repeated else self.runs

    def bytes_moved(self, tokens: int, position: int) -> int:
        return 2 * self.outputs[0].nbytes(tokens)

    def flops(self, tokens: int, position: int) -> int:
        return 0

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        cut = [x.reshape(len(x), self.runs_of(n), -1)[..., self.parts[n]] for n, x in enumerate(inputs)]
        whole = [np.broadcast_to(x, (len(x), self.runs, x.shape[2])) for x in cut]
        return [np.concatenate(whole, axis=-1).reshape(len(inputs[0]), -1)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention(Op):
    """Appends K and V to the cache, then attends causally.

    Inputs are Q, K and V. A latent cache takes no V, and an op that reads an earlier block's cache only Q.
    `norms` and then `rotations` apply to Q and K on the way in.
    """

    cache: KVSpec
    scale: float
    norms: tuple[Norm | None, Norm | None] = (None, None)
    rotations: tuple[Rotation | None, Rotation | None] = (None, None)
    sinks: Tensor | None = None  # for each head, a score that takes weight away from all positions
    held_scores: int = 0  # float32 numbers that llama.cpp holds for each token and slot; flash attention holds none

    @property
    def name(self) -> str:
        return "RMSNorm+" * any(self.norms) + "RoPE+" * any(self.rotations) + "Attention"

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.cache.head_size

    @property
    def cache_or_state(self) -> KVSpec:
        return self.cache

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        norms = [norm.weight for norm in self.norms if norm] + ([self.sinks] if self.sinks else [])
        frequencies = [tensor for rotation in self.rotations if rotation for tensor in rotation.tensors]
        return tuple(dict.fromkeys(norms + frequencies))

    def workspace_bytes(self, tokens: int) -> int:
        return self.inputs[0].nbytes(tokens) + self.heads * MAX_SPLITS * (self.cache.value_size + 2) * VALUE_BYTES

    def bytes_moved(self, tokens: int, position: int) -> int:
        earlier = position if self.lookback is None else min(position, self.lookback)
        return super().bytes_moved(tokens, position) + self.cache.nbytes(earlier + tokens)

    def flops(self, tokens: int, position: int) -> int:
        def pairs_before(end: int) -> int:
            seen = end if self.lookback is None else min(end, self.lookback + 1)
            return seen * (seen + 1) // 2 + (end - seen) * seen

        pairs = (pairs_before(position + tokens) - pairs_before(position)) // self.cache.stride
        return 2 * pairs * self.heads * (self.cache.head_size + self.cache.value_size)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        cache = self.cache
        q, *new = (
            reference.rope(reference.rms_norm(x, norm), rotation, position)
            for x, norm, rotation in zip(inputs, (*self.norms, None), (*self.rotations, None), strict=False)
        )
        if new:
            rows = [x.reshape(len(x), cache.kv_heads, -1) for x in new]
            if position:
                rows = [np.concatenate([old[:position], x]) for old, x in zip(caches[cache], rows, strict=True)]
            caches[cache] = tuple(rows)
        keys, values = caches[cache][0], caches[cache][-1][..., : cache.value_size]
        sinks = self.sinks.dequantize() if self.sinks else None
        return [reference.attention(q, keys, values, self.scale, cache.window, sinks, self._hidden(inputs, position))]

    def _hidden(self, inputs: list[np.ndarray], position: int) -> np.ndarray | None:
        """A mask [tokens, positions] of the earlier positions that are left out."""
        return None
