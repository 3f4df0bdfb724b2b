"""The ops that cuBLAS has: linear, matmul, and the two products of attention."""

import ctypes
from typing import Any, ClassVar

from ...errors import DeviceUnavailableError, OutOfMemoryError, UnsupportedError
from ..args import C
from ..arrays import FLOAT_TYPES, Array, check_size
from .libraries import ZERO, LibraryLowering, load

_DATA_TYPES = {C.F32: 0, C.F16: 2, C.BF16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_TF32 = 68, 69, 77  # pedantic keeps off the tensor cores
_NO_16_BIT_SUMS, _ANY_ALGORITHM = 16, -1
_FAILURES = {3: OutOfMemoryError, 8: UnsupportedError, 15: UnsupportedError}


class Cublas(LibraryLowering):
    NAME = "cublas"
    OPS = ("linear", "matmul", "full_attention")
    SIGNATURES: ClassVar[dict[str, str]] = {
        "Create_v2": "p",
        "SetStream_v2": "pp",
        "SetMathMode": "pi",
        "GemmEx": "piiiiippiipiippiiii",
        "GemmStridedBatchedEx": "piiiiippiilpiilppiiliii",
    }

    def open(self, stream: int) -> int:
        handle = self.created("Create_v2")
        self.bound("SetStream_v2", handle, stream)()
        self.bound("SetMathMode", handle, _NO_16_BIT_SUMS)()
        return handle

    @classmethod
    def failure(cls, status: int, function: str) -> Exception:
        name = load(cls.NAME).cublasGetStatusName
        name.restype = ctypes.c_char_p
        return _FAILURES.get(status, DeviceUnavailableError)(f"{function} answered {name(status).decode()}")

    def multiply(self, args: Any) -> None:
        # cuBLAS counts by columns, so it sees each of our matrices transposed, and computes out^T = b^T a^T.
        kind, wanted = _DATA_TYPES[args.in_type], self.site.tensor_cores
        rounds = wanted and args.in_type == C.F32
        compute = _COMPUTE_32F_PEDANTIC if wanted is False else _COMPUTE_TF32 if rounds else _COMPUTE_32F
        head = args.transposed, 0, args.n, args.m, args.k, ctypes.byref(ctypes.c_float(args.factor))
        b, a = (args.b, kind, args.k if args.transposed else args.n), (args.a, kind, args.k)
        out = ZERO, args.out, _DATA_TYPES[args.out_type], args.n
        if args.batch == 1:
            self.enqueue("GemmEx", *head, *b, *a, *out, compute, _ANY_ALGORITHM)
        else:
            operands = *b, args.b_step, *a, args.a_step, *out, args.m * args.n
            self.enqueue("GemmStridedBatchedEx", *head, *operands, args.batch, compute, _ANY_ALGORITHM)

    def linear(self, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        """Both operands must have one float type: `x` takes the weight's, and a quantised weight becomes f16."""
        check_size("for cuBLAS, the weight", weight.shape)
        dtype = weight.dtype if weight.dtype in FLOAT_TYPES else "f16"
        direct = bias is None and out.dtype in ("f32", dtype)
        sums = out if direct else self.temporary(out.shape, "f32")
        operands = self.converted(x, dtype), self.converted(weight, dtype)
        self.product(*operands, sums.reshaped(1, -1, weight.shape[0]), transposed=True)
        if bias:
            self.add(sums, bias, out)
        elif not direct:
            self.copy(sums, out)
