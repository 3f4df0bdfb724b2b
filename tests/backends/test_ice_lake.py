"""The decoders for AVX-512 with VBMI, with and without gathers, on any CPU that has AVX-512 BW.

Each case builds the kernels once more, so only `make test-all` runs them. A CPU that has the instructions runs
one of the two builds in test_kernels.py.
"""

from pathlib import Path

import pytest

from workbench.backends.cpu.backend import CpuBackend
from workbench.common.topology import cpu_facts

from . import test_kernels

pytestmark = pytest.mark.exhaustive
WIDE_TYPES = ["IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "NVFP4", "Q2_0", "Q1_0"]
FLAGS = ["-march=skylake-avx512", "-include", str(Path(__file__).with_name("ice_lake.h"))]


@pytest.fixture(scope="module", params=[[], ["-DGATHERS_ARE_FAST=1"]], ids=["loads", "gathers"])
def ice_lake(request):
    if "avx512bw" not in cpu_facts().get("flags", ""):
        pytest.skip("this CPU lacks AVX-512 BW")
    return CpuBackend("cpu", FLAGS + request.param)


@pytest.mark.parametrize("dtype", [*WIDE_TYPES, "F8_E4M3", "IQ1_M", "Q4_K", "Q6_K"])
def test_linear_and_gather(ice_lake, dtype, rng):
    test_kernels.test_linear(ice_lake, dtype, rng)
    test_kernels.test_gather_equals_the_gguf_packages_dequantisation(ice_lake, dtype, rng)
