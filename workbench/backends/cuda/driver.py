"""Finds CuPy and the driver, and launches kernels.

CuPy compiles, allocates and records graphs. Launches, copies and waits go to the driver directly: CuPy
cannot mark a launch as dependent, and cannot be called from C.
"""

import ctypes
from ctypes import c_int, c_uint, c_void_p
from functools import cache
from typing import Any

from ...errors import DeviceUnavailableError, OutOfMemoryError
from ..native import NativeCall
from .grids import Launch

_PROGRAMMATIC_SERIALIZATION = 6  # CUlaunchAttributeID
_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8  # flags of cuMemHostRegister
_SM_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_DEPENDENT = _Attribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,))


@cache
def libcuda() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceUnavailableError("no NVIDIA driver was found") from None


def driver_version() -> int:
    """12040 for a driver that runs CUDA 12.4."""
    version = c_int()
    libcuda().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def list_gpus() -> list[dict[str, Any]]:
    """At least one GPU, in CUDA's order. Needs no CuPy and makes no context."""

    def ask(name: str, answer: Any, *args: int) -> Any:
        try:
            driver_call(name, ctypes.addressof(answer), *args)()
        except RuntimeError as error:
            raise DeviceUnavailableError(f"the driver does not answer: {error}") from None
        return answer.value

    def facts(device: int) -> dict[str, Any]:
        sms, major, minor = (ask("cuDeviceGetAttribute", c_int(), key, device) for key in (_SM_COUNT, _MAJOR, _MINOR))
        name, bus_id = (
            ask(query, ctypes.create_string_buffer(256), 255, device).decode(errors="replace")
            for query in ("cuDeviceGetName", "cuDeviceGetPCIBusId")
        )
        memory = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device)
        return {"name": name, "bus_id": bus_id, "memory_bytes": memory, "sm_count": sms, "arch": 10 * major + minor}

    try:
        driver_call("cuInit", 0)()
    except RuntimeError as error:
        raise DeviceUnavailableError(f"the driver finds no GPU ({error})") from None
    if not (count := ask("cuDeviceGetCount", c_int())):
        raise DeviceUnavailableError("the driver finds no GPU")
    return [facts(ask("cuDeviceGet", c_int(), index)) for index in range(count)]


def import_cupy() -> Any:
    version = driver_version()
    if version < 12000:
        raise DeviceUnavailableError("the NVIDIA driver is too old: one for CUDA 12 or later is needed")
    try:
        import cupy
    except ImportError as error:
        extra = "cuda13" if version >= 13000 else "cuda12"
        raise DeviceUnavailableError(
            f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}); "
            f"install the workbench with its [{extra}] extra"
        ) from error
    return cupy


def driver_call(name: str, *args: int, keep: object = None, subject: str = "") -> NativeCall:
    def explain(status: int) -> str:
        text = ctypes.c_char_p()
        libcuda().cuGetErrorName(status, ctypes.byref(text))
        return f"{subject or name} failed: {(text.value or b'').decode()}"

    return NativeCall(getattr(libcuda(), name), *args, keep=keep, explain=explain)


def register_pages(address: int, nbytes: int) -> None:
    """Pin read-only pages, so that kernels can read them at the same address."""
    try:
        driver_call("cuMemHostRegister_v2", address, nbytes, _PORTABLE | _MAPPED | _READ_ONLY)()
    except RuntimeError as error:
        raise OutOfMemoryError(f"the driver refuses ({error})") from None
    on_gpu = c_void_p()
    driver_call("cuMemHostGetDevicePointer_v2", ctypes.addressof(on_gpu), address, 0)()
    if on_gpu.value != address:
        driver_call("cuMemHostUnregister", address)()
        raise OutOfMemoryError("this system maps pinned pages to other addresses for the GPU")


def bind_current_context() -> NativeCall:
    """A call that makes the GPU that is now the current one current again, for the driver and for CuPy alike."""
    context = c_void_p()
    driver_call("cuCtxGetCurrent", ctypes.addressof(context))()
    return driver_call("cuCtxSetCurrent", context.value or 0)


def bind_launch(launch: Launch, function: int, frame: Any, stream: int, dependent: bool) -> NativeCall:
    """A call that starts the launch with whatever its argument struct then holds.

    A `dependent` launch may begin before the kernel ahead of it has ended; see Span in common.cuh.
    """
    grid, block = (*launch.grid, 1, 1)[:3], (launch.threads, 1, 1)
    config = _Config(grid, block, launch.shared_bytes, stream, ctypes.pointer(_DEPENDENT), dependent)
    parameters = (c_void_p * 2)(ctypes.addressof(launch.args), ctypes.addressof(frame))
    addresses = ctypes.addressof(config), function, ctypes.addressof(parameters), 0
    return driver_call(
        "cuLaunchKernelEx", *addresses, keep=(config, parameters, launch, frame), subject=launch.kernel.name
    )
