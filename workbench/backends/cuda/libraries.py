"""Finds cuBLAS and cuDNN, and calls them on a queue's stream.

They are called directly, as the driver is: CuPy wraps no cuDNN, and its cuBLAS handles are its own.
"""

import ctypes
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

from ...errors import DeviceUnavailableError
from ..array_lowering import Lowering, Site
from ..arrays import Array
from ..base import Queue

ONE, ZERO = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64, "z": ctypes.c_size_t, "d": ctypes.c_double}
_REMEDIES = {
    "cublas": "install the workbench with its [cuda12] or [cuda13] extra",
    "cudnn": "install the workbench with its [cudnn] extra for CUDA 12, or [cudnn13] for CUDA 13",
}
_OLDEST = {"cublas": 12, "cudnn": 9}


@cache
def _find(name: str) -> ctypes.CDLL | str:
    """The library, or why not. A search that fails is slow, so failures are remembered too."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # comes with CuPy, and finds what CuPy finds

        if name == "cudnn":
            _find("cublas")  # which cuDNN opens by its bare name
        library = ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError):
        return f"{name} was not found"
    found = _version(library, name)
    return library if found[0] >= _OLDEST[name] else f"{name} {found[0]} is too old"


def _version(library: ctypes.CDLL, name: str) -> list[int]:
    parts = [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        getattr(library, f"{name}GetProperty")(index, ctypes.byref(part))
    return [part.value for part in parts]


def load(name: str) -> ctypes.CDLL:
    if isinstance(found := _find(name), str):
        raise DeviceUnavailableError(f"{found}; {_REMEDIES[name]}")
    return found


def version(name: str) -> str:
    return ".".join(map(str, _version(load(name), name)))


class LibraryLowering(Lowering):
    """The ops in OPS go to the library. It may still decline a type or shape, with an UnsupportedError."""

    NAME: ClassVar[str]
    OPS: ClassVar[tuple[str, ...]]
    SIGNATURES: ClassVar[dict[str, str]]  # a letter of _TYPES for each argument
    _handles: ClassVar[weakref.WeakKeyDictionary[Queue, dict[str, int]]] = weakref.WeakKeyDictionary()

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.library = self.library_for(site.queue)
        site.backend.activate()
        handles = self._handles.setdefault(site.queue, {})
        if self.NAME not in handles:
            handles[self.NAME] = self.open(site.queue.stream.ptr)
        self.handle = handles[self.NAME]

    @classmethod
    def library_for(cls, queue: Queue) -> ctypes.CDLL:
        if queue.stream is None:
            raise DeviceUnavailableError(f"{cls.NAME} needs a CUDA device")
        return load(cls.NAME)

    def open(self, stream: int) -> int:
        raise NotImplementedError

    @classmethod
    def failure(cls, status: int, function: str) -> Exception:
        raise NotImplementedError

    def uses_tensor_cores(self, x: Array) -> bool:
        return x.dtype != "f32" if self.site.tensor_cores is None else self.site.tensor_cores

    def bound(self, name: str, *args: Any) -> Callable[[], None]:
        function = getattr(self.library, self.NAME + name)
        function.argtypes = [_TYPES[letter] for letter in self.SIGNATURES[name]]
        return partial(_checked, function, args, self.failure)

    def created(self, name: str) -> int:
        made = ctypes.c_void_p()
        self.bound(name, ctypes.byref(made))()
        return made.value or 0

    def enqueue(self, name: str, *args: Any) -> None:
        self.steps.append(self.bound(name, self.handle, *args))


def _checked(function: Any, args: tuple[Any, ...], failure: Callable[[int, str], Exception]) -> None:
    if status := function(*args):
        raise failure(status, function.__name__)
