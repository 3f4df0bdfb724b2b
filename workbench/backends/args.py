"""ctypes twins of the kernels' argument structs."""

import re
from pathlib import Path
from typing import NamedTuple

from ..common.c_header import CDefinitions
from ..opset.limits import LIMITS_PATH

ARGS_PATH = Path(__file__).with_name("args.h")
INDICES_PATH = Path(__file__).with_name("indices.h")
ARRAY_ARGS_PATH = Path(__file__).with_name("array_args.h")
EXCHANGE_ARGS_PATH = Path(__file__).with_name("exchange_args.h")
SHARED_HEADERS = (LIMITS_PATH, ARGS_PATH, ARRAY_ARGS_PATH, EXCHANGE_ARGS_PATH, INDICES_PATH)  # of both back ends
INCLUDE_FLAGS = (f"-I{LIMITS_PATH.parent}", f"-I{ARGS_PATH.parent}")
C = CDefinitions(LIMITS_PATH, ARGS_PATH)
EXCHANGE = CDefinitions(EXCHANGE_ARGS_PATH)


class KernelEntry(NamedTuple):
    """A row of the table in args.h."""

    number: int
    function: str
    args: str


_ROWS = re.findall(r"^ +X\((\w+), (\w+), (\w+)\)", ARGS_PATH.read_text(encoding="utf-8"), re.MULTILINE)
KERNEL_TABLE = [KernelEntry(number, function, args) for number, (_, function, args) in enumerate(_ROWS)]
vars(C).update({f"KERNEL_{name}": number for number, (name, _, _) in enumerate(_ROWS)})
