"""The types of random models, against llama-quantize and the sizes of published files."""

import re
import struct
import subprocess
from dataclasses import replace

import pytest

from workbench.opset.limits import WEIGHT_TYPES
from workbench.sources.mixes import MIXES
from workbench.sources.outline import outline, shape_outline, write_outline
from workbench.sources.shapes import SHAPES

from ..selection import cases
from ..support import tool

NOT_IN_THE_TOOL = ("MXFP4", "Q8_K", "NVFP4", "F8_E4M3", "Q2_0", "Q1_0")  # it has no recipe, or none for these rows
QUANTISED = [name for name in MIXES if name not in ("F32", "F16", "BF16", *NOT_IN_THE_TOOL)]
FAMILIES = [
    "llama2-7b",  # a KV head for each head
    "llama-70b",
    "smollm2-135m",  # tied, and rows that are no multiple of 256
    "mixtral-8x7b",
    "qwen3-30b-a3b",
    "deepseek-v2-lite",
    "qwen3-next-80b-a3b",
    "gemma4-e4b",
]


def dry_run(path, quant, *options):
    """The type of each tensor in the file that llama-quantize would make."""
    command = [tool("llama-quantize"), "--dry-run", *options, path, quant]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*type = +(\w+), size = .*?(?:\((\w+)\))?$", log, re.MULTILINE)
    return {name: (new or old).upper() for name, old, new in rows}


def importance_matrix(folder):
    """One entry, in the older format: a dry run asks only whether there is a matrix."""
    path = folder / "imatrix.dat"
    path.write_bytes(struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1.0))
    return path


def types(model):
    return {name: tensor.dtype for name, tensor in model.tensors.items()}


@pytest.mark.parametrize("turn", cases([0], [1, 2]))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_mix_is_llama_quantizes(family, turn, tmp_path):
    """In each turn a family has a third of the mixes, and a mix two families or three."""
    shape = replace(SHAPES[family], vocab_size=300)
    source = write_outline(tmp_path / "source.gguf", family, shape, "BF16")
    for quant in QUANTISED[(FAMILIES.index(family) + turn) % 3 :: 3]:
        if (family, quant) == ("deepseek-v2-lite", "MXFP4_MOE"):
            continue  # older builds take attn_k_b and attn_v_b for experts, as they have three dimensions
        options = ["--imatrix", importance_matrix(tmp_path)] if quant.startswith("IQ") else []
        assert types(shape_outline(family, shape, quant)) == dry_run(source, quant, *options), quant


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_pure_gives_every_matrix_one_type(dtype):
    model = outline(f"random:tiny:{dtype.lower()}-PURE")
    assert model.name == f"random:tiny:{dtype}-pure"
    assert {tensor.dtype for tensor in model.tensors.values() if tensor.rows > 1} == {dtype}


def test_gpt_oss_keeps_the_experts_that_it_was_released_with():
    found = types(outline("random:gpt-oss-20b:Q4_K_M"))
    assert {dtype for name, dtype in found.items() if name.endswith("_exps.weight")} == {"MXFP4"}


# Llama 3.1 8B in the README of llama-quantize. Its IQ4 files were made without an importance matrix.
BITS_PER_WEIGHT = {
    "IQ1_S": 2.0042, "IQ1_M": 2.1460, "IQ2_XXS": 2.3824, "IQ2_XS": 2.5882, "IQ2_S": 2.7403, "IQ2_M": 2.9294,
    "IQ3_XXS": 3.2548, "IQ3_XS": 3.4977, "IQ3_S": 3.6606, "IQ3_M": 3.7628, "Q2_K_S": 2.9697, "Q2_K": 3.1593,
    "Q3_K_S": 3.6429, "Q3_K_M": 3.9960, "Q3_K_L": 4.2979, "Q4_K_S": 4.6672, "Q4_K_M": 4.8944, "Q5_K_S": 5.5704,
    "Q5_K_M": 5.7036, "Q6_K": 6.5633, "Q8_0": 8.5008, "F16": 16.0005,
}  # fmt: skip


@pytest.mark.parametrize("quant", BITS_PER_WEIGHT)
def test_the_8b_shape_has_the_published_bits_per_weight(quant):
    model = outline(f"random:llama-8b:{quant}")
    assert round(8 * model.nbytes / model.parameters, 4) == BITS_PER_WEIGHT[quant]


@pytest.mark.parametrize(
    ("spec", "gib"),
    [
        ("llama2-7b:Q4_0", 3.56),
        ("llama-70b:Q2_K", 24.56),
        ("qwen3-30b-a3b:Q2_K", 10.48),
        ("qwen3-30b-a3b:Q8_0", 30.25),
        ("qwen3.5-35b-a3b:Q4_K_M", 19.70),
        ("gpt-oss-120b:MXFP4_MOE", 59.02),
    ],
)
def test_sizes_are_those_in_published_llama_bench_tables(spec, gib):
    assert round(outline(f"random:{spec}").nbytes / 2**30, 2) == gib


def test_the_1b_shape_has_the_size_that_llama_bench_reports():
    assert outline("random:llama-1b").nbytes == 799_862_784
