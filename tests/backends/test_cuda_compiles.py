"""Every CUDA kernel compiles with NVRTC 12 for old and new GPUs, without the slow optimisations. Needs no GPU."""

import ctypes
import importlib.metadata

import numpy as np
import pytest

from workbench.backends.args import C
from workbench.backends.cuda import launches, sources
from workbench.backends.cuda.exchange_launches import EXCHANGE_KERNELS
from workbench.backends.cuda.layout import pieces
from workbench.opset.limits import WEIGHT_TYPES

from ..stand_in import in_file_order
from ..support import random_tensor

ARCHS = ["sm_61", "sm_75", "sm_90", "sm_120"]
FIXED = [value for value in (vars(sources) | vars(launches)).values() if isinstance(value, sources.KernelSpec)]
PLAIN = [plain.spec(kernel, 21) for kernel, plain in launches.PLAIN.items()]
INDEXER = [sources.indexer(stage, (96, C.CACHE_Q8_0)) for stage in ("store", "score")]
FAMILIES = {
    "exchange": list(EXCHANGE_KERNELS.values()),
    "rows": [
        *FIXED,
        *PLAIN,
        *INDEXER,
        sources.group_slots(64),
        sources.router_token(3),
        *map(sources.gather, WEIGHT_TYPES),
    ],
    "attention": [
        sources.attention(stage, keys, values, rows[stage == "prefill"], latent=keys[0] == 576, sparse=keys[0] == 22)
        for stage in ("prepare", "prefill", "decode")
        for keys, values, rows in [
            ((128, C.CACHE_F16), (128, C.CACHE_F16), (4, 16)),
            ((22, C.CACHE_F16), (22, C.CACHE_BF16), (1, 16)),
            ((96, C.CACHE_Q4_0), (256, C.CACHE_Q8_0), (8, 16)),
            ((576, C.CACHE_Q8_0), (512, C.CACHE_Q8_0), (8, 8)),
        ]
    ],
    **{
        kind: [
            *(kernel((dtype,), False) for dtype in WEIGHT_TYPES),
            kernel(("Q4_K", "Q4_K"), True, smaller),
            kernel(("Q4_K", "Q5_0", "Q6_K"), False, smaller),
        ]
        for kind, kernel, smaller in [("matvec", sources.matvec, 8), ("matmul", sources.matmul, 64)]
    },
}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("NVRTC 12 is not installed; it comes with the dev extra")
    paths = {file.name: str(file.locate()) for file in files}
    ctypes.CDLL(next(path for name, path in paths.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def output(nvrtc, program, what):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_compile(nvrtc, family, arch):
    program, specs = ctypes.c_void_p(), FAMILIES[family]
    if family == "matmul" or (family == "matvec" and arch != "sm_61"):  # slow, so the types take turns
        specs = specs[ARCHS.index(arch) : len(WEIGHT_TYPES) : len(ARCHS)] + specs[len(WEIGHT_TYPES) :]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), sources.source(*specs).encode(), b"kernels.cu", 0, None, None)
    options = [option.encode() for option in (*sources.OPTIONS, f"-arch={arch}", "--Ofast-compile=max")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log, binary = output(nvrtc, program, "ProgramLog").decode(), output(nvrtc, program, "CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log
    assert all(spec.name.encode() in binary for spec in specs)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize("experts", [None, [0], [4], [3, 1]])
def test_the_pieces_put_each_chosen_byte_where_the_kernels_read_it(dtype, experts):
    tensor = random_tensor(dtype, (5, 3, 512), np.random.default_rng(0))
    in_vram = np.full(tensor.nbytes, -1)
    for address, piece in pieces(tensor, 0, experts, most_bytes=1000):
        assert 0 < piece.nbytes <= 1000 and (in_vram[address : address + piece.nbytes] == -1).all()
        in_vram[address : address + piece.nbytes] = np.ascontiguousarray(piece).view(np.uint8)
    expected = tensor.data.reshape(5, -1).astype(int)
    expected[[expert for expert in range(5) if experts and expert not in experts]] = -1
    assert np.array_equal(in_file_order(dtype, in_vram), expected.ravel())
