"""How fast a matvec takes each weight type where memory does not hold it back."""

from dataclasses import replace

from ..model import Tensor
from ..model.block_types import BLOCK_SIZES
from .facts import REFERENCE_TYPE, Device

# Our engine on an H100 and an H200, in bytes per SM and clock.
GPU_RATES = {
    "F32": 32.0, "F16": 32.0, "BF16": 32.0, "Q8_0": 20.0, "Q4_0": 13.4, "Q4_1": 13.7, "Q5_0": 12.9, "Q5_1": 13.2,
    "Q2_K": 8.4, "Q3_K": 8.6, "Q4_K": 13.1, "Q5_K": 12.4, "Q6_K": 12.9, "Q8_K": 20.0,
    "IQ4_NL": 10.2, "IQ4_XS": 9.1, "MXFP4": 9.5, "NVFP4": 9.3, "Q2_0": 8.8, "Q1_0": 6.0,
    "IQ3_XXS": 6.1, "IQ3_S": 5.9, "IQ2_XXS": 4.7, "IQ2_XS": 4.8, "IQ2_S": 4.9, "IQ1_S": 3.2, "IQ1_M": 3.5,
}  # fmt: skip
# Our engine on a Xeon, in GB/s per core. IQ2 and IQ3 are without the wide decoders, which many desktops lack.
CORE_RATES = {
    "F32": 14.7, "F16": 15.2, "BF16": 13.1, "Q8_0": 12.9, "Q4_0": 10.7, "Q4_1": 9.6, "Q5_0": 8.9, "Q5_1": 9.5,
    "Q2_K": 7.6, "Q3_K": 9.0, "Q4_K": 10.7, "Q5_K": 10.7, "Q6_K": 11.0, "Q8_K": 12.8,
    "IQ4_NL": 10.2, "IQ4_XS": 10.1, "MXFP4": 10.1, "NVFP4": 7.4, "F8_E4M3": 6.5, "Q2_0": 6.2, "Q1_0": 3.7,
    "IQ3_XXS": 3.2, "IQ3_S": 2.8, "IQ2_XXS": 3.6, "IQ2_XS": 3.5, "IQ2_S": 2.8, "IQ1_S": 2.5, "IQ1_M": 2.6,
}  # fmt: skip
# llama.cpp's beside a GPU, scaled to be ours for the reference type. From `benchmarks.llama_cpp_types`: the geometric
# mean of a Xeon and a Zen 4, each in its fastest sweep.
_LLAMA_CPP_CORE_RATES = {
    "F32": 17.6, "F16": 13.7, "BF16": 14.5, "Q8_0": 11.0, "Q4_0": 8.5, "Q4_1": 7.4, "Q5_0": 8.6, "Q5_1": 7.9,
    "Q2_K": 8.7, "Q3_K": 8.0, "Q4_K": 10.7, "Q5_K": 10.3, "Q6_K": 13.1,
    "IQ4_NL": 8.0, "IQ4_XS": 9.2, "MXFP4": 7.6, "NVFP4": 7.1, "F8_E4M3": 3.8, "Q2_0": 6.5, "Q1_0": 3.9,
    "IQ3_XXS": 3.9, "IQ3_S": 3.7, "IQ2_XXS": 3.4, "IQ2_XS": 3.9, "IQ2_S": 4.2, "IQ1_S": 2.8, "IQ1_M": 2.9,
}  # fmt: skip
_BOUND_BY_CORES = "IQ1_S"  # on any machine, and with the same decoder on all


def matvec_us(weight: Tensor, device: Device) -> float:
    """Return the time to unpack a matrix. A type with no rate takes the reference's for its bytes or its weights."""
    rates = device.matvec_gb_per_s
    if weight.dtype in rates:
        return weight.nbytes / rates[weight.dtype] / 1e3
    block_weights, block_bytes = BLOCK_SIZES[REFERENCE_TYPE]
    return max(weight.nbytes, weight.size * block_bytes / block_weights) / rates[REFERENCE_TYPE] / 1e3


def cpu_for_llama_cpp(cpu: Device, is_described: bool = False) -> Device:
    """Return the CPU with llama.cpp's rates. Of ours, which vary with the instruction set, only its speed is used.

    A measured rate for the reference type may be that of the memory, so a slow type is asked too.
    """
    ours = cpu.matvec_gb_per_s
    xeon_cores = max(ours.get(dtype, 0) / CORE_RATES[dtype] for dtype in (REFERENCE_TYPE, _BOUND_BY_CORES))
    rates = _LLAMA_CPP_CORE_RATES
    if is_described:  # its cores' speed is unknown, and on published desktops only the slowest types fall behind
        reference = rates[REFERENCE_TYPE]
        rates = {dtype: rate if rate < reference / 2 else max(rate, reference) for dtype, rate in rates.items()}
    return replace(cpu, matvec_gb_per_s={dtype: xeon_cores * rate for dtype, rate in rates.items()})
