import gc
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from workbench.opset.reference import softmax

from ..support import TINY, nmse


@pytest.fixture
def decoder():
    with wb.Decoder(TINY, context=16, batch=4) as opened:
        yield opened


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d: d.step(512), "token id 512 is out of range"),
        (lambda d: d.step(-1), "token id -1 is out of range"),
        (lambda d: d.step(1.0), "whole number"),
        (lambda d: d.prefill([1, 2**32 + 1]), "out of range"),
        (lambda d: d.prefill([]), "empty"),
        (lambda d: d.prefill("text"), "tokenizer.encode"),
        (lambda d: d.prefill(range(14)), "context is full"),
        (lambda d: d.generate("a", max_tokens=99), "context is full"),
        (lambda d: d.generate("a", 2, temperature=-1), "temperature"),
        (lambda d: d.generate("a", 2, top_p=0), "top_p"),
        (lambda d: d.reset(4), "at most 3"),
    ],
)
def test_a_refused_call_changes_nothing(decoder, call, cause):
    decoder.prefill([5, 6, 7])
    expected = decoder.step(8)
    decoder.reset(3)
    with pytest.raises(wb.WorkbenchError, match=cause):
        call(decoder)
    assert np.array_equal(decoder.step(8), expected)


@pytest.mark.parametrize(
    "arguments", [{"context": 0}, {"batch": -1}, {"threads": 0}, {"mode": "fast"}, {"context": "8"}]
)
def test_bad_arguments(arguments):
    with pytest.raises(wb.WorkbenchError, match=next(iter(arguments))):
        wb.Decoder(TINY, **arguments)


def test_the_context_can_be_used_to_its_last_position(decoder):
    decoder.prefill(range(15))
    decoder.step(1)
    with pytest.raises(wb.ContextFullError):
        decoder.step(1)


def test_without_a_gpu_the_reason_is_given(no_gpu):
    with pytest.raises(wb.DeviceUnavailableError, match="no NVIDIA driver"):
        wb.Decoder(TINY, "gpu")


def test_generation_repeats_with_its_seed():
    with wb.Decoder(TINY) as decoder:
        texts = [decoder.generate("a", 12, temperature=1, top_k=50, top_p=0.9, seed=seed) for seed in (1, 1, 2)]
        assert texts[0] == texts[1] != texts[2]
        assert decoder.generate("a", 12, temperature=1, top_k=1) == decoder.generate("a", 12)


def test_generation_stops_at_an_end_token(smollm2):
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    with wb.Decoder(smollm2, context=256) as decoder:
        reply = list(decoder.generate_ids(prompt, 200))
        assert "Paris" in smollm2.tokenizer.decode(reply) and len(reply) < 200
        decoder.reset(decoder.position - 1)
        assert decoder.step(reply[-1]).argmax() == smollm2.tokenizer.eos_id


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, 4), ({"temperature": 0.5}, 4), ({"top_k": 2}, 2), ({"top_p": 0.85}, 3), ({"top_p": 0.01}, 1)],
)
def test_the_sampler_draws_from_the_right_distribution(settings, kept):
    logits, settings = np.log(np.array([0.3, 0.1, 0.4, 0.2], np.float32)), {"temperature": 1.0, **settings}
    sampler = wb.Sampler(seed=0, **settings)
    counts = Counter(sampler(logits) for _ in range(4000))
    best = np.argsort(-logits)[:kept]
    assert set(counts) == set(best)
    assert [counts[token] / 4000 for token in best] == pytest.approx(
        softmax(logits[best] / settings["temperature"]), abs=0.03
    )


def test_a_snapshot_moves_between_placements(gpu):
    with wb.Decoder(TINY, "-ngl 3", context=300) as first, wb.Decoder(TINY, "-nkvo", context=64) as second:
        first.prefill(range(40))
        second.restore(first.snapshot())
        assert second.position == 40
        assert nmse(second.step(7), first.step(7)) < 5e-3
        for filled in (first, second):
            filled.fill_random(33)
        assert nmse(second.step(7), first.step(7)) < 5e-3


def test_the_budget_is_checked_before_anything_is_uploaded(gpu):
    misses, allocated = gpu.weights.misses, gpu.allocated
    with pytest.raises(wb.OutOfMemoryError, match=r"needs .* bytes.*budget is 1.0 MiB"):
        wb.Decoder(TINY, "gpu", vram="1MiB")
    with pytest.raises(wb.OutOfMemoryError, match="available"):
        wb.Decoder("random:smollm2-135m:Q4_K_M", "gpu", context=2**24)
    assert (gpu.weights.misses, gpu.allocated) == (misses, allocated)
    with wb.Decoder(TINY, "gpu", vram="2GiB") as decoder:
        assert np.isfinite(decoder.step(1)).all()


def test_decoders_share_weights_and_give_everything_back(gpu):
    gc.collect()
    model, allocated = wb.load(TINY), gpu.allocated
    with wb.Decoder(model, "gpu") as first:
        counted = first.memory().query("device == 'cuda:0' and name != 'CUDA context'")["bytes"].sum()
        assert 0 <= gpu.allocated - allocated - counted < 2**14  # alignment
        with wb.Decoder(model, "-ngl 2") as second:
            assert first.startup["weight_cache_hits"] == 0 < first.startup["weight_cache_misses"]
            assert second.startup["weight_cache_hits"] > second.startup["weight_cache_misses"] == 1  # RoPE's table
            first.close()
            assert np.isfinite(second.step(1)).all()
    assert gpu.allocated == allocated


def test_closing_ends_the_threads_and_further_use():
    wb.Decoder(TINY).close()
    before = len(os.listdir("/proc/self/task"))
    with wb.Decoder(TINY, threads=5) as decoder:
        logits = decoder.step(1, copy=False)
        assert len(os.listdir("/proc/self/task")) == before + 4
    assert np.isfinite(logits).all()
    with pytest.raises(wb.WorkbenchError, match="closed"):
        decoder.step(1)
    for _ in range(100):  # a joined thread can stay listed for a moment
        if len(os.listdir("/proc/self/task")) > before:
            threading.Event().wait(0.01)
    assert len(os.listdir("/proc/self/task")) <= before


def test_threads_take_turns(decoder):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(decoder.step, [3] * 16))
    decoder.reset()
    assert {logits.tobytes() for logits in together} == {decoder.step(3).tobytes() for _ in range(16)}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_refused(decoder):
    if (child := os.fork()) == 0:
        try:
            decoder.step(1)
        except wb.WorkbenchError:
            decoder.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
