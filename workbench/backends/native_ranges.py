"""NVTX ranges that native code opens itself.

A range opened from Python is 3 µs or more longer than the op inside it, which would distort a trace of
short ops. The `nvtx` package has no C entry points, so these come from NVIDIA's `nvidia-nvtx`.
"""

import ctypes
import importlib.metadata
from ctypes import c_int32, c_uint16
from functools import cache

_VERSION, _INT64_PAYLOAD, _REGISTERED_MESSAGE = 3, 2, 3


class RangeAttributes(ctypes.Structure):
    """nvtxEventAttributes_t."""

    _fields_ = (
        ("version", c_uint16),
        ("size", c_uint16),
        ("category_and_colour", c_int32 * 3),
        ("payload_type", c_int32),
        ("reserved", c_int32),
        ("payload", ctypes.c_int64),
        ("message_type", c_int32),
        ("message", ctypes.c_void_p),
    )


def range_attributes(nvtx: ctypes.CDLL, name: str, payload: int | None) -> RangeAttributes:
    size, kind = ctypes.sizeof(RangeAttributes), 0 if payload is None else _INT64_PAYLOAD
    return RangeAttributes(_VERSION, size, (), kind, 0, payload or 0, _REGISTERED_MESSAGE, _registered(nvtx, name))


@cache
def _registered(nvtx: ctypes.CDLL, name: str) -> int | None:
    """A handle, so that opening a range copies no string."""
    nvtx.nvtxDomainRegisterStringA.restype = ctypes.c_void_p
    return nvtx.nvtxDomainRegisterStringA(None, name.encode())


@cache
def nvtx_library() -> ctypes.CDLL | None:
    """None where the package does not exist, as on macOS."""
    try:
        files = importlib.metadata.files("nvidia-nvtx") or []
        return next((ctypes.CDLL(str(file.locate())) for file in files if "libnvtx3interop.so" in file.name), None)
    except (importlib.metadata.PackageNotFoundError, OSError):
        return None
