"""ctypes twins of the kernels' argument structs, read from the C headers so that the two cannot differ."""

import ctypes
import re
from pathlib import Path
from typing import Any

_SCALARS = {"int": ctypes.c_int, "float": ctypes.c_float}
_FIELD = re.compile(r"(?P<type>[\w ]+?) (?P<pointer>\*?)(?P<name>\w+)(?:\[(?P<length>\w+)\])?;")


class Header:
    """A header's structs, enum members and numeric defines, as attributes."""

    def __init__(self, path: Path) -> None:
        text = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        names: dict[str, Any] = vars(self)
        names |= {name: int(value) for name, value in re.findall(r"#define (\w+) (\d+)", text)}
        for members in re.findall(r"typedef enum \{(.*?)\}", text, re.DOTALL):
            names |= {member: index for index, member in enumerate(re.findall(r"\w+", members))}
        for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.DOTALL):
            fields = [(field["name"], self._type(field)) for field in _FIELD.finditer(body)]
            names[name] = type(name, (ctypes.Structure,), {"_fields_": fields})

    def _type(self, field: re.Match[str]) -> Any:
        name, length = field["type"].strip(), field["length"]
        ctype: Any = ctypes.c_void_p if field["pointer"] else _SCALARS.get(name) or getattr(self, name)
        return ctype * (int(length) if length.isdigit() else getattr(self, length)) if length else ctype

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the header defines no {name}")


ARGS_PATH = Path(__file__).with_name("args.h")
C = Header(ARGS_PATH)
