"""Recording the experts that tokens choose."""

import functools

import numpy as np
import pytest

import workbench as wb
from workbench.opset import Route
from workbench.program import build_program

from ..support import REFERENCE_MODELS, TINY, nmse, reference_case

WITH_EXPERTS = [name for name in REFERENCE_MODELS if reference_case(name)[0].config.experts]
TOKENS = 12


@functools.cache
def reference_choices(name):
    """The sorted choices of a NumPy pass, by block."""
    model, tokens, _ = reference_case(name)
    program, caches, chosen = build_program(model), {}, {}
    arrays = {program.tokens: tokens[:TOKENS, None]}
    for op in program.ops:
        results = op.reference([arrays[value.base] for value in op.inputs], 0, caches)
        arrays.update(zip(op.outputs, results, strict=True))
        if isinstance(op, Route):
            chosen[op.layer] = np.sort(op.routing.chosen(results[0]))
    return chosen


def check_recording(name, placement, mode="replay"):
    (model, tokens, logits), expected = reference_case(name), reference_choices(name)
    with wb.Decoder(model, placement, context=32, batch=4, mode=mode) as decoder:
        decoder.prefill(tokens[:2])
        with decoder.record_experts() as trace:
            assert nmse(decoder.prefill(tokens[2:9]), logits[8]) < 1e-4
            decoder.step(tokens[9])
            with wb.profile.record() as profile:
                decoder.step(tokens[10])
        assert nmse(decoder.step(tokens[11]), logits[11]) < 1e-4
    assert trace.blocks == tuple(expected)
    assert np.array_equal(np.sort(trace.experts), np.stack(list(expected.values()), axis=1)[2:11])
    assert (profile.records()["role"] == "route").sum() == len(expected)
    trace.check_fits(model)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_every_family_records_the_choices_of_its_reference(gpu, name):
    check_recording(name, "-ngl 2")  # the last block on the GPU, and the others on the CPU


@pytest.mark.parametrize("mode", ["replay", "eager"])
@pytest.mark.parametrize("placement", ["cpu", "gpu", "experts-cpu", "-ot exps=CUDA0:stream", "-ot .=CUDA0:naive"])
def test_any_placement_records_the_same(gpu, placement, mode):
    check_recording("qwen3moe", placement, mode)


def test_copies_are_added_only_while_recording(stand_in):
    model, tokens, _ = reference_case("qwen3moe")
    with wb.Decoder(model, "gpu", context=32) as decoder:

        def copies():
            stand_in.copies.clear()
            decoder.step(tokens[0])
            return len(stand_in.copies)

        before = copies()
        with decoder.record_experts():
            assert copies() == before + model.config.blocks
        assert copies() == before


def test_a_call_that_fails_adds_nothing_and_the_trace_outlives_its_decoder(monkeypatch):
    model, tokens, _ = reference_case("qwen3moe")
    monkeypatch.setattr("workbench.routing.trace.MAX_CHOICES", 5 * model.config.blocks * model.config.experts_used)
    with wb.Decoder(model, context=8) as decoder, decoder.record_experts() as trace:
        decoder.prefill(tokens[:3])
        with pytest.raises(wb.ContextFullError):
            decoder.prefill(tokens[:6])
        with pytest.raises(wb.WorkbenchError, match="5 tokens of this model"):
            decoder.prefill(tokens[:3])
        with pytest.raises(wb.WorkbenchError, match="already recording"), decoder.record_experts():
            pass
        decoder.reset()
        decoder.step(tokens[0])
    assert len(trace) == 4 and np.array_equal(trace.experts[0], trace.experts[3])


def test_a_dense_model_has_nothing_to_record():
    with wb.Decoder(TINY, context=8) as decoder, pytest.raises(wb.WorkbenchError, match="has no experts"):
        decoder.record_experts().__enter__()
