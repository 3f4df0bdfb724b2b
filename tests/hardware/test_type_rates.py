"""How the weight type enters a prediction."""

from dataclasses import replace

import pytest

import workbench as wb
from workbench.hardware.type_rates import matvec_us
from workbench.sources.outline import outline

PC = wb.Machine.describe("RTX 3060 12GB", cores=4, memory="DDR5-6000", ram="32GiB")


def speed(dtype, machine, engine):
    prediction = wb.predict(f"random:llama-8b:{dtype}", "cpu", machine=machine, engine=engine)
    return prediction["predicted_tokens_per_s"].item()


def with_cpu_rates(factors):
    rates = {dtype: rate * factors.get(dtype, 1) for dtype, rate in PC.cpu.matvec_gb_per_s.items()}
    return replace(PC, cpu=replace(PC.cpu, matvec_gb_per_s=rates))


@pytest.mark.parametrize("dtype", ["IQ3_XXS", "IQ2_XS"])
def test_our_wider_decoders_speed_up_our_engine_and_not_llama_cpp(dtype):
    wide = with_cpu_rates({dtype: 2.5})
    assert speed(dtype, wide, "workbench") > 1.5 * speed(dtype, PC, "workbench")
    assert speed(dtype, wide, "llama.cpp") == pytest.approx(speed(dtype, PC, "llama.cpp"))


def test_faster_cores_speed_up_llama_cpp():
    faster = with_cpu_rates(dict.fromkeys(PC.cpu.matvec_gb_per_s, 1.5))
    assert speed("IQ3_XXS", faster, "llama.cpp") > 1.3 * speed("IQ3_XXS", PC, "llama.cpp")


def test_a_reference_rate_that_memory_held_back_does_not_slow_llama_cpps_other_types():
    held_back = with_cpu_rates({"Q4_K": 0.5})
    assert speed("IQ3_XXS", held_back, "llama.cpp") == pytest.approx(speed("IQ3_XXS", PC, "llama.cpp"))


def test_a_type_with_no_rate_takes_the_references_time_for_its_weights_or_its_bytes():
    cpu = replace(PC.cpu, matvec_gb_per_s={"Q4_K": 5.0})
    narrow, reference, wide = (
        outline(f"random:llama-8b:{dtype}").tensors["blk.9.ffn_up.weight"] for dtype in ("Q1_0", "Q4_K", "F16")
    )
    assert matvec_us(narrow, cpu) == pytest.approx(matvec_us(reference, cpu))
    assert matvec_us(wide, cpu) == pytest.approx(wide.nbytes / 5e3)
