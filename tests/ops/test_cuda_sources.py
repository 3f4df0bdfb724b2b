"""The CUDA array kernels compile with NVRTC 12 for old and new GPUs. Needs no GPU."""

import ctypes

import pytest

from workbench.backends.args import C
from workbench.backends.arrays import A
from workbench.backends.cuda import sources
from workbench.backends.cuda.array_launches import plan_array_launches

from ..backends.test_cuda_compiles import nvrtc, output  # noqa: F401
from .emulator import CHIP, every_spec


@pytest.mark.parametrize(("arch", "dtype", "half"), [("sm_61", C.BF16, 0), ("sm_90", C.F32, 1), ("sm_120", C.F16, 0)])
def test_array_kernels_compile(nvrtc, arch, dtype, half):  # noqa: F811
    """Half of the specialisations each; the emulator compiles them all as C++."""
    extras = [("delay", A.DelayArgs(), ""), ("dequantise", A.DequantiseArgs(), "Q4_K")]
    specs = every_spec([dtype])[half::2] + [plan_array_launches(*call, CHIP)[0].kernel for call in extras]
    program = ctypes.c_void_p()
    options = [option.encode() for option in (*sources.OPTIONS, f"-arch={arch}", "--Ofast-compile=max")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), sources.source(*specs).encode(), b"arrays.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log, binary = output(nvrtc, program, "ProgramLog").decode(), output(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log
    assert all(spec.name.encode() in binary for spec in specs)
