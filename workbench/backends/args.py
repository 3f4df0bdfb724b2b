"""ctypes twins of the kernels' argument structs."""

from pathlib import Path

from ..common.c_header import CDefinitions
from ..opset.limits import LIMITS_PATH

ARGS_PATH = Path(__file__).with_name("args.h")
ARRAY_ARGS_PATH = Path(__file__).with_name("array_args.h")
EXCHANGE_ARGS_PATH = Path(__file__).with_name("exchange_args.h")
SHARED_HEADERS = (LIMITS_PATH, ARGS_PATH, ARRAY_ARGS_PATH, EXCHANGE_ARGS_PATH)  # both back ends include them
INCLUDE_FLAGS = (f"-I{LIMITS_PATH.parent}", f"-I{ARGS_PATH.parent}")
C = CDefinitions(LIMITS_PATH, ARGS_PATH)
EXCHANGE = CDefinitions(EXCHANGE_ARGS_PATH)
