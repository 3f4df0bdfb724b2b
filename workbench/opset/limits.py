"""The weight types and sizes that both back ends have kernels for."""

from pathlib import Path

from ..common.c_header import CDefinitions
from ..errors import UnsupportedError
from ..model.tensor import Tensor

LIMITS_PATH = Path(__file__).with_name("op_limits.h")
_LIMITS = CDefinitions(LIMITS_PATH)

WEIGHT_TYPES = _LIMITS.enums["Format"]
DENSE_TYPES = ("F32", "F16", "BF16", "F8_E4M3")  # a weight is one float, and meets float activations
MAX_EXPERTS: int = _LIMITS.MAX_EXPERTS
MAX_HEAD_SIZE: int = _LIMITS.MAX_HEAD_SIZE
MAX_PROJECTIONS: int = _LIMITS.MAX_PROJECTIONS
MAX_TAPS: int = _LIMITS.MAX_TAPS
MAX_STATE_SIZE: int = _LIMITS.MAX_STATE_SIZE
MAX_SPLITS: int = _LIMITS.MAX_SPLITS
KV_GROUP: int = _LIMITS.KV_GROUP


def check_weight_type(tensor: Tensor) -> None:
    if tensor.dtype not in WEIGHT_TYPES:
        raise UnsupportedError(
            f"tensor {tensor.name} has type {tensor.dtype}, which is not supported; {', '.join(WEIGHT_TYPES)} are"
        )
