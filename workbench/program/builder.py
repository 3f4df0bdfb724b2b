"""Collects ops into a Program, checking each tensor against the shape the configuration implies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UnsupportedError
from ..model import Model, Tensor
from ..opset import Embed, Linear, Map, Norm, Op, Projection, RMSNorm, Value, is_dense
from ..opset.definitions import Caches
from ..opset.weight_types import check_weight_type


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    tokens: Value
    logits: Value
    blocks: int

    def reference(self, ids: ArrayLike) -> np.ndarray:
        """Logits [len(ids), vocabulary] of a float32 NumPy pass over the dequantised weights. Slow."""
        arrays = {self.tokens: np.asarray(ids).reshape(-1, 1)}
        caches: Caches = {}
        for op in self.ops:
            results = op.reference([arrays[value.base] for value in op.inputs], 0, caches)
            arrays.update(zip(op.outputs, results, strict=True))
        return arrays[self.logits]


class Builder:
    """While `layer` is set, tensor names are taken within that block."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.layer: int | None = None
        self._ops: list[Op] = []
        self._unused = set(model.tensors)
        self._tokens = Value("tokens", 1)

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.model.tensors

    def full_name(self, name: str) -> str:
        return name if self.layer is None else f"blk.{self.layer}.{name}"

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self.full_name(name)
        tensor = self.model.tensors.get(name)
        if tensor is None:
            raise self.model.metadata.error(f"tensor {name} is missing")
        if tensor.shape != shape:
            raise self.model.metadata.error(
                f"tensor {name} has shape {tensor.shape}, but the configuration implies {shape}"
            )
        check_weight_type(tensor)
        self._unused.discard(name)
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        """Kernels read norm weights and biases as float32; the rare other one is widened here."""
        tensor = self.tensor(name, size)
        if tensor.dtype != "F32" and not is_dense(tensor):
            raise UnsupportedError(f"vector {tensor.name} is quantised ({tensor.dtype}), which is not supported")
        return tensor if tensor.dtype == "F32" else Tensor.from_array(tensor.dequantize(), name=tensor.name)

    def emit(self, kind: type[Op], name: str, width: int, *inputs: Value, **fields: Any) -> Value:
        output = Value(self.full_name(name), width, last_only=inputs[0].last_only)
        self._ops.append(kind(inputs=inputs, outputs=(output,), layer=self.layer, **fields))
        return output

    def embed(self, table: Tensor) -> Value:
        return self.emit(Embed, "embedding", table.columns, self._tokens, table=table)

    def linear(self, x: Value, name: str, width: int) -> Value:
        """The projection `name`, with its bias if the file has one."""
        bias = self.vector(f"{name}.bias", width) if self.has(f"{name}.bias") else None
        projection = Projection(self.tensor(f"{name}.weight", width, x.width), bias)
        return self.emit(Linear, name, width, x, projections=(projection,))

    def rms_norm(self, x: Value, name: str, size: int | None = None) -> Value:
        norm = Norm(self.vector(f"{name}.weight", size or x.width), self.model.config.norm_epsilon)
        return self.emit(RMSNorm, name, x.width, x, norm=norm)

    def map(self, function: str, name: str, *inputs: Value) -> Value:
        return self.emit(Map, name, inputs[0].width, *inputs, function=function)

    def needed_onward(self, x: Value) -> Value:
        """`x`, or in the last block its last row: nothing later reads the other tokens."""
        if x.last_only or self.layer != self.model.config.blocks - 1:
            return x
        return Value(f"{x.name}.last", x.width, last_only=True, view_of=x)

    def finish(self, logits: Value) -> Program:
        if self._unused:  # running without it would give wrong logits
            raise UnsupportedError(
                f"{self.model.name}: tensor {min(self._unused)} belongs to a variant of "
                f"{self.model.architecture} that is not supported"
            )
        return Program(tuple(self._ops), self._tokens, logits, self.model.config.blocks)
