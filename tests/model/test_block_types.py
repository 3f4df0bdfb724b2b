"""The types that the gguf package lacks, or has only lately. The values are those that llama.cpp's ggml decodes."""

import numpy as np
import pytest

import workbench as wb
from workbench.model.tensor import ggml_type
from workbench.sources.random_blocks import random_blocks

NAN = float("nan")
# The scales are 1, a subnormal one, NaN, and 2.5 with a sign.
NVFP4 = [
    *[0, 3, -1, -6, 2, -0.5, -4, 1.5, 0.5, 1.5, 3, 6, -1, -2, -4, 0.5],
    *np.array([0, -30, 10, 60, -20, 5, 40, -15, 15, 30, 0, -10, -20, -60, 5, 15]) / 1024,
    *[0] * 16,
    *[0, -7.5, 2.5, 15, -5, 1.25, 10, -3.75, 0, -2.5, -7.5, -15, 1.25, 5, 10, 0],
]
Q2_0 = [
    {"+": 0.25, "0": 0, "-": -0.25, "=": -0.5}[sign]
    for sign in "+0-=0-++-=-+=+00+-=00=0--++==0-=+=++0+=+-000=-=0++--00+=---===++"
]
Q1_0 = [
    {"+": 0.5, "-": -0.5}[sign]
    for sign in "+-++-----+--++--+++-+-+---+++++-+----+-+-++---++++-+-+++----+---"
    "+-+-++---+-++-+-+++++++---+--+-++--+--++-+++-+++++--+------+++--"
]
BLOCKS = {
    "NVFP4": (40, "38057fc210355a7fa4c9ee13385d82a7ccf1163b6085aacff4193e6388add2f71c41668b", NVFP4),
    "Q1_0": (41, "00380d32577ca1c6eb10355a7fa4c9ee1338", Q1_0),
    "Q2_0": (42, "00b4e4092e53789dc2e70c31567ba0c5ea0f", Q2_0),
    "F8_E4M3": (43, "000107083839b87efe7fff", [0, 1 / 512, 7 / 512, 1 / 64, 1, 1.125, -1, 448, -448, NAN, NAN]),
}


@pytest.mark.parametrize("dtype", BLOCKS)
def test_a_block_has_llama_cpps_number_and_values(dtype):
    number, block, values = BLOCKS[dtype]
    tensor = wb.Tensor("two", dtype, (2, len(values)), np.frombuffer(bytes.fromhex(2 * block), np.uint8))
    assert ggml_type(dtype) == number
    assert tensor.dequantize().dtype == np.float32
    assert np.array_equal(tensor.dequantize(), [values, values], equal_nan=True)


def test_e4m3_rounds_to_even_and_saturates():
    tensor = wb.Tensor.from_array([1.0625, 1.1875, -0.0011, 1e-4, 500, -np.inf], "F8_E4M3")
    assert tensor.dequantize().tolist() == [1, 1.25, -1 / 512, 0, 448, -448]


@pytest.mark.parametrize("dtype", ["NVFP4", "Q2_0", "Q1_0"])
def test_a_type_without_an_encoder_is_refused(dtype):
    with pytest.raises(wb.UnsupportedError, match=f"cannot quantise to {dtype}"):
        wb.Tensor.from_array(np.ones(128), dtype)


@pytest.mark.parametrize("std", [1 / 256, 1 / 64, 3])
@pytest.mark.parametrize("dtype", BLOCKS)
def test_random_weights_have_the_spread_asked_for_even_where_scales_are_coarse(dtype, std):
    data = random_blocks(dtype, 2**17, std, np.random.default_rng(0))
    values = wb.Tensor("random", dtype, (2**17,), data).dequantize() / std
    assert abs(values.mean()) < 0.04 and values.std() == pytest.approx(1, abs=0.04)
