"""The whole pipeline against transformers, and against the NumPy pass."""

import json
import subprocess
from itertools import product

import numpy as np
import pytest

import workbench as wb
from workbench.common.storage import cached
from workbench.opset.limits import WEIGHT_TYPES
from workbench.opset.reference import softmax
from workbench.program import build_program
from workbench.sources.shapes import Shape
from workbench.sources.synthetic import write_random_model

from ..support import DATA, LLAMA_FAMILY, OTHER_FAMILIES, REFERENCE_MODELS, TINY, nmse, reference_case, tool

MODES = ["replay", "eager"]
MIXED = [
    "gpu",
    "-ngl 1",
    "-ngl 2",
    "-nkvo",
    "-ot ffn_(up|down)=CPU --no-op-offload",
    r"-ot ffn_(gate|up|down)(_exps)?\.=CPU --offload-batch 10",
    "-ngl 1 --offload-batch 2",
    "attention",
    "gpu-f32",
    "streamed",
    "naive",
    "-ot ffn_up=CUDA0:stream,attn_k=CUDA0:naive,attn_output=CUDA0:f32,ffn_down=CPU",
    r"-ot blk\..*=CPU",
    "-ot attn_k=CPU,ffn_up=CPU,output_norm=CPU",
    "-ngl 0 -ot token_embd=CUDA0,attn_output=CUDA0",
]
USUAL = ["gpu", "experts-cpu", "-ngl 2 -nkvo --offload-batch 10", "streamed", "naive"]
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, polished the "
    "lens, and wrote the weather in a book: wind from the west, 14 knots, light rain. In 1921 the lamp "
    "was changed for an electric one, and the keeper moved inland to repair clocks."
)


def check_against(decoder, tokens, expected, limit):
    stepped = np.stack([decoder.step(token) for token in tokens])
    assert stepped.dtype == np.float32
    assert nmse(stepped, expected) <= limit
    for cut in (len(tokens), 29, 2):
        decoder.reset()
        assert nmse(decoder.prefill(tokens[:cut]), expected[cut - 1]) <= limit
    assert nmse(decoder.step(tokens[2]), expected[2]) <= limit
    assert nmse(decoder.prefill(tokens[3:]), expected[-1]) <= limit


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_reference_models_on_the_cpu(name, mode):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, context=48, batch=14, mode=mode) as decoder:
        check_against(decoder, tokens, logits, 1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "placement"), [*product(LLAMA_FAMILY, MIXED), *product(OTHER_FAMILIES, USUAL)])
@pytest.mark.filterwarnings("ignore:.*matches no tensor")
def test_reference_models_with_a_gpu(gpu, name, mode, placement):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, placement, context=48, batch=14, mode=mode) as decoder:
        check_against(decoder, tokens, logits, 1e-4)


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_the_numpy_pass_matches_transformers(name):
    model, tokens, logits = reference_case(name)
    assert nmse(build_program(model).reference(tokens), logits) <= 1e-10


@pytest.mark.parametrize(
    "shape",
    [
        Shape("llama", 1, 100, 77, 5, 5, 20, 131, 512, 1e4),
        Shape("qwen2", 2, 168, 200, 14, 2, 12, 257, 512, 1e6, tied=True),
        Shape("qwen3", 3, 72, 40, 10, 1, 80, 99, 512, 1e6),
    ],
    ids=lambda shape: shape.architecture,
)
def test_odd_shapes(device, shape, tmp_path):
    write_random_model(tmp_path / "odd.gguf", "odd", shape, "F16")
    tokens = np.random.default_rng(0).integers(0, shape.vocab_size, 300)
    with wb.Decoder(tmp_path / "odd.gguf", device, context=300, batch=128) as decoder:
        check_against(decoder, tokens, decoder.schedule.program.reference(tokens), 1e-4)


@pytest.mark.parametrize(
    "quant", [*(f"{dtype}-pure" for dtype in WEIGHT_TYPES), "Q4_K_M", "Q3_K_M", "IQ2_M", "MXFP4_MOE"]
)
def test_quantised_random_models(device, quant):
    tokens = np.random.default_rng(1).integers(0, 512, 70)
    with wb.Decoder(TINY.replace("Q4_K_M", quant), device, context=70, batch=32) as decoder:
        check_against(decoder, tokens, decoder.schedule.program.reference(tokens), 5e-3)


def test_smollm2_reproduces_the_greedy_tokens_of_transformers(device, smollm2):
    with wb.Decoder(smollm2, device, context=64) as decoder:
        for case in json.loads((DATA / "smollm2.json").read_text())["cases"]:
            assert smollm2.tokenizer.encode(case["prompt"]) == case["tokens"]
            assert list(decoder.generate_ids(case["tokens"], 24)) == case["greedy"]
            assert decoder.generate(case["prompt"], max_tokens=24) == case["text"]


def mean_kl(expected, actual):
    p, q = softmax(expected.astype(np.float64)), softmax(actual.astype(np.float64))
    return float((p * np.log(p / q)).sum(axis=-1).mean())


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_smollm2_from_llama_quantize_stays_close_to_float32(device, smollm2, quant):
    def quantize(path):
        subprocess.run([tool("llama-quantize"), smollm2.path, path, quant], check=True, capture_output=True)

    model = wb.load(cached(f"tests/smollm2-{quant}.gguf", quantize))
    tokens = model.tokenizer.encode(TEXT)
    expected = build_program(model).reference(tokens)
    cuts = np.arange(9, len(tokens), 9)
    with wb.Decoder(model, device, context=128) as decoder:
        stepped = np.stack([decoder.step(token) for token in tokens])
        decoder.reset()
        chunked = np.stack([decoder.prefill(tokens[cut - 9 : cut]) for cut in cuts])
    errors = mean_kl(expected, stepped), mean_kl(expected[cuts - 1], chunked)
    print(f"mean KL, {quant} on {device}: {errors[0]:.5f} token by token, {errors[1]:.5f} by prefill")
    assert max(errors) <= 0.01
