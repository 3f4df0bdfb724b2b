"""Collects ops into a Program, checking each tensor against the shape the configuration implies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UnsupportedError
from ..model import Model, Tensor
from ..model.tensor import Blank
from ..opset import Embed, Experts, Linear, Map, Norm, Op, Projection, RMSNorm, Rope, Splice, Value, is_dense
from ..opset.definitions import Caches
from ..opset.limits import check_weight_type

# They fit activations and caches into the range of an 8-bit float, and cancel out of the result.
_RANGE_SCALES = (".input_scale", ".k_scale", ".v_scale")


class Loaded(NamedTuple):
    """A tensor that llama.cpp loads: with a layer, with the head if that is None, or else on the host."""

    tensor: Tensor
    layer: int | None
    on_host: bool = False


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    tokens: Value
    logits: Value
    blocks: int  # as -ngl counts them: with NextN blocks, which have no ops
    # The rest is for sizing and pricing llama.cpp, and the first three for models that only it runs.
    refusal: str = ""  # why our engine cannot
    assumptions: tuple[str, ...] = ()  # a sentence for each thing that its sizes and costs take for granted
    loaded: tuple[Loaded, ...] = ()  # of a cost-only program: the file's tensors, whether or not an op reads them
    image_rows: int = 0  # further rows for each token that llama.cpp keeps room for, to add an image's to the blocks

    @property
    def has_experts(self) -> bool:
        return any(isinstance(op, Experts) for op in self.ops)

    def check_weight_types(self) -> None:
        """Raise if our kernels cannot read one of the weights."""
        for op in self.ops:
            for tensor in op.weights:
                check_weight_type(tensor)

    def reference(self, ids: ArrayLike, context: int | None = None) -> np.ndarray:
        """Logits [len(ids), vocabulary] of a float32 NumPy pass over the dequantised weights. Slow.

        LongRoPE depends on the size of the `context`, which by default just holds `ids`.
        """
        arrays = {self.tokens: np.asarray(ids).reshape(-1, 1)}
        caches: Caches = {}
        for op in self.ops:
            if isinstance(op, Rope):
                op = replace(op, rotation=op.rotation.in_context(context or np.size(ids)))
            results = op.reference([arrays[value.base] for value in op.inputs], 0, caches)
            arrays.update(zip(op.outputs, results, strict=True))
        return arrays[self.logits]


class _BlankVector(Blank):
    """A vector of an outline. It reads as ones: some values are folded into ops, but no op's size depends on them."""

    def dequantize(self) -> np.ndarray:
        return np.ones(self.shape, np.float32)

    def reshaped(self, shape: tuple[int, ...]) -> "_BlankVector":
        return _BlankVector(self.name, self.dtype, shape)


class OpList:
    """Collects ops. Those of a block take its `layer`, and `last` is the last block that runs."""

    def __init__(self, last: int) -> None:
        self.layer: int | None = None
        self.ops: list[Op] = []
        self.tokens = Value("tokens", 1)
        self._last = last

    def full_name(self, name: str) -> str:
        return name if self.layer is None else f"blk.{self.layer}.{name}"

    def emit(self, kind: type[Op], name: str, width: int, *inputs: Value, **fields: Any) -> Value:
        output = Value(self.full_name(name), width, last_only=inputs[0].last_only)
        fields.setdefault("layer", self.layer)
        self.ops.append(kind(inputs=inputs, outputs=(output,), **fields))
        return output

    def map(self, function: str, name: str, *inputs: Value, constant: float | None = None) -> Value:
        return self.emit(Map, name, inputs[0].width, *inputs, function=function, constant=constant)

    def splice(self, name: str, runs: int, *parts: tuple[Value, range], repeated: bool = False) -> Value:
        inputs, ranges = zip(*parts, strict=True)
        width = runs * sum(map(len, ranges))
        return self.emit(Splice, name, width, *inputs, parts=ranges, runs=runs, repeated=repeated)

    def split(self, x: Value, runs: int, **sizes: int) -> list[Value]:
        """Each run cut into pieces of these sizes, which give the results their names."""
        spans = starmap(range, pairwise(accumulate(sizes.values(), initial=0)))
        return [self.splice(name, runs, (x, span)) for name, span in zip(sizes, spans, strict=True)]

    def join(self, name: str, first: Value, second: Value) -> Value:
        return self.splice(name, 1, (first, range(first.width)), (second, range(second.width)))

    def needed_onward(self, x: Value) -> Value:
        """`x`, or in the last block its last row: nothing later reads the other tokens."""
        if x.last_only or self.layer != self._last:
            return x
        return Value(f"{x.name}.last", x.width, last_only=True, view_of=x)

    def add_to(self, x: Value, change: Value, name: str = "hidden") -> Value:
        """A residual connection."""
        return self.map("Add", name, change, self.needed_onward(x))


class Builder(OpList):
    """Inside a loop over `blocks()`, tensor names are taken within that block."""

    def __init__(self, model: Model) -> None:
        self.model, self.config, self.metadata = model, model.config, model.metadata
        super().__init__(last=self.config.blocks - self.config.predictors - 1)
        self._unused = {name for name in model.tensors if not name.endswith(_RANGE_SCALES)}
        self._hidden: set[str] = set()

    def blocks(self) -> Iterator[int]:
        for layer in range(self._last + 1):
            self.layer = layer
            yield layer
        self.layer = None
        self.ignore(*(f"blk.{layer}." for layer in range(self._last + 1, self.config.blocks)))

    def key(self, name: str) -> str:
        """The architecture's metadata key `name`."""
        return f"{self.model.architecture}.{name}"

    def integer(self, name: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        """Return the architecture's setting `name`, which is required unless it has a default."""
        return self.metadata.integer(self.key(name), default, least, most)

    def real(self, name: str, default: float | None = None) -> float:
        return self.metadata.real(self.key(name), default)

    def flag(self, name: str, default: bool) -> bool:
        return self.metadata.flag(self.key(name), default)

    def refusal(self, variant: str) -> UnsupportedError:
        return UnsupportedError(f"{self.model.name}: {self.model.architecture} with {variant} is not supported")

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.model.tensors and self.full_name(name) not in self._hidden

    def stored(self, name: str) -> Tensor | None:
        """Return the file's tensor, unchecked, to tell variants apart by."""
        return self.model.tensors.get(self.full_name(name))

    def ignore(self, *prefixes: str) -> None:
        """Allow the file to have tensors that decoding does not need."""
        full = tuple(map(self.full_name, prefixes))
        self._unused = {name for name in self._unused if not name.startswith(full)}

    def hide(self, *names: str) -> None:
        """Treat these optional tensors as absent."""
        self._hidden.update(map(self.full_name, names))
        self.ignore(*names)

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self.full_name(name)
        tensor = self.model.tensors.get(name)
        if tensor is None:
            raise self.metadata.missing_tensor(name)
        if (1, *tensor.shape) == shape:  # writers differ on a matrix of one row
            tensor = tensor.reshaped(shape)
        if tensor.shape != shape:
            raise self.metadata.error(f"tensor {name} has shape {tensor.shape}, but the configuration implies {shape}")
        self._unused.discard(name)
        return tensor

    def vector(self, name: str, *shape: int) -> Tensor:
        """Kernels read norm weights, biases and the like as float32; the rare other one is widened here."""
        tensor = self.tensor(name, *shape)
        if not is_dense(tensor):
            raise UnsupportedError(f"vector {tensor.name} is quantised ({tensor.dtype}), which is not supported")
        if isinstance(tensor, Blank):
            return _BlankVector(tensor.name, "F32", shape)
        return tensor if tensor.dtype == "F32" else Tensor.from_array(tensor.dequantize(), name=tensor.name)

    def optional_vector(self, name: str, *shape: int) -> Tensor | None:
        return self.vector(name, *shape) if self.has(name) else None

    def made(self, name: str, values: ArrayLike) -> Tensor:
        """A tensor that the file does not have in this form."""
        return Tensor.from_array(values, name=self.full_name(name))

    def projection(self, name: str, *shape: int) -> Projection:
        """The matrix `name`, with its bias if the file has one."""
        return Projection(self.tensor(f"{name}.weight", *shape), self.optional_vector(f"{name}.bias", *shape[:-1]))

    def before_scaling(self, projection: Projection, scale: Tensor | None) -> Projection:
        """Return the projection whose results, times `scale`, have the matrix scaled but not the bias."""
        if scale is None or projection.bias is None:
            return projection
        with np.errstate(all="ignore"):
            bias = projection.bias.dequantize() / scale.dequantize().reshape(-1, 1)
        if not np.isfinite(bias).all():
            raise self.refusal(f"a scale of 0 beside a bias ({scale.name})")
        return replace(
            projection, bias=Tensor.from_array(bias.reshape(projection.bias.shape), name=projection.bias.name)
        )

    def embed(self, name: str, width: int) -> Value:
        table = self.tensor(f"{name}.weight", self.config.vocab_size, width)
        return self.emit(Embed, "embedding", width, self.tokens, table=table)

    def linear(self, x: Value, name: str, width: int, bias: Tensor | None = None) -> Value:
        """Multiply by the matrix `name` and by its scale, if any, and add its bias or else the given one."""
        projection, scale = self.projection(name, width, x.width), self.optional_vector(f"{name}.scale", 1)
        projection = self.before_scaling(replace(projection, bias=projection.bias or bias), scale)
        y = self.emit(Linear, name, width, x, projections=(projection,))
        return self.map("Mul", f"{name}_scaled", y, constant=scale.dequantize().item()) if scale else y

    def rms_norm(self, x: Value, name: str, size: int | None = None, weight: Tensor | None = None) -> Value:
        """Of each run of `size` numbers, by default the row, with the file's weight `name` unless given one."""
        norm = Norm(weight or self.vector(f"{name}.weight", size or x.width), self.config.norm_epsilon)
        return self.emit(RMSNorm, name, x.width, x, norm=norm)

    def grouped_norm(self, x: Value, name: str, groups: int, weight: Tensor) -> Value:
        """Of each of a row's `groups` equal runs, with its own share of `weight`."""
        return self.emit(RMSNorm, name, x.width, x, norm=Norm(weight, self.config.norm_epsilon, groups))

    def finish(self, logits: Value) -> Program:
        if self._unused:  # running without it would give wrong logits
            raise UnsupportedError(
                f"{self.model.name}: tensor {min(self._unused)} belongs to a variant of "
                f"{self.model.architecture} that is not supported"
            )
        image_rows = self.integer("n_deepstack_layers", 0, least=0)
        return Program(tuple(self.ops), self.tokens, logits, self.config.blocks, image_rows=image_rows)
