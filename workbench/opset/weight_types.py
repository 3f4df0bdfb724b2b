"""The tensor types that both back ends have kernels for."""

from ..errors import UnsupportedError
from ..model.tensor import Tensor

WEIGHT_TYPES = (
    "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ4_NL", "IQ4_XS", "MXFP4", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M",
)  # fmt: skip


def check_weight_type(tensor: Tensor) -> None:
    if tensor.dtype not in WEIGHT_TYPES:
        raise UnsupportedError(
            f"tensor {tensor.name} has type {tensor.dtype}, which is not supported; {', '.join(WEIGHT_TYPES)} are"
        )
