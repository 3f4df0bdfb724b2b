"""Prints `,cuda12` or `,cuda13`, whichever extra fits the NVIDIA driver and the GPUs, or nothing."""

import ctypes

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def cuda_extra() -> str:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ""

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(answer), *arguments)
        return answer.value

    cuda.cuInit(0)
    version = ask("cuDriverGetVersion")
    capabilities = [
        (ask("cuDeviceGetAttribute", CAPABILITY_MAJOR, gpu), ask("cuDeviceGetAttribute", CAPABILITY_MINOR, gpu))
        for gpu in range(ask("cuDeviceGetCount"))
    ]
    if version >= 13000 and all(capability >= (7, 5) for capability in capabilities):  # CUDA 13 dropped older cards
        return ",cuda13"
    return ",cuda12" if version >= 12000 else ""


if __name__ == "__main__":
    print(cuda_extra())
