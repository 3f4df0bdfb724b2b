"""In an offloaded prefill, a GPU attends over caches that the host holds."""

import numpy as np
import pytest

import workbench as wb

from ..support import DATA, TINY, nmse

TOKENS = np.random.default_rng(0).integers(0, 256, 300)
OFFLOADED = "-ngl 1 --offload-batch 8"


def attention_devices(profile):
    records = profile.records()
    return set(records[records["role"] == "attention"]["device"])


@pytest.mark.parametrize(
    ("name", "flags", "length", "mode"),
    [
        ("gemma4-moe", "", 300, "replay"),  # a ring that wraps, and norms that are streamed beside the cache
        ("gpt-oss", "-ctk q8_0 -ctv q4_0", 300, "replay"),  # with rows of scales that are two bytes long
        ("deepseek2", "", 100, "replay"),  # a latent cache
        ("qwen3moe", "-ngl 3 -nkvo --cpu-moe", 100, "replay"),
        ("qwen3moe", "", 100, "eager"),
    ],
)
def test_the_logits_are_those_of_attention_on_the_cpu(gpu, name, flags, length, mode):
    """Chunks that are offloaded and shorter ones take turns, so each device reads what the other has written."""
    logits = {}
    for pin in (True, False):
        settings = {"context": length + 1, "batch": 16, "mode": mode, "pin": pin}
        with wb.Decoder(DATA / f"{name}.gguf", f"{OFFLOADED} {flags}", **settings) as decoder:
            pieces = np.split(TOKENS[:length], [16, 19, length - 20])
            logits[pin] = [*map(decoder.prefill, pieces), decoder.step(7)]
            assert bool(decoder.schedule.borrowed) == pin
    assert nmse(logits[True], logits[False]) <= (1e-3 if "q4_0" in flags else 1e-4)


def test_the_rows_that_cross_are_counted_and_the_caches_pinned(gpu):
    with wb.Decoder(TINY, OFFLOADED, context=64, batch=16) as decoder, wb.profile.record() as profile:
        decoder.prefill(TOKENS[:48])
        caches = decoder.memory().query("kind == 'kv'")
    assert attention_devices(profile) == {"cuda:0"}
    assert set(caches["device"]) == {"cpu"} and caches["pinned"].all()
    moved = profile.transfers().query("kind == 'kv'").groupby("direction")["bytes"].sum()
    row_bytes = caches["bytes"].sum() // decoder.schedule.capacity
    assert moved.to_dict() == {"h2d": (0 + 16 + 32) * row_bytes, "d2h": 48 * row_bytes}


def test_a_cache_larger_than_a_slot_stays_and_takes_no_vram(gpu):
    slots = []
    for context, device in ((64, "cuda:0"), (2048, "cpu")):
        with wb.Decoder(TINY, OFFLOADED, context=context, batch=16) as decoder, wb.profile.record() as profile:
            decoder.prefill(TOKENS[:16])
            slots.append(decoder.schedule.scratch("cuda:0")["streamed weights"])
        assert attention_devices(profile) == {device}
    assert slots[0] == slots[1]


def test_caches_that_cannot_be_pinned_stay_with_their_ops(gpu, monkeypatch):
    with wb.Decoder(TINY, OFFLOADED, context=64, batch=16) as decoder:
        expected = decoder.prefill(TOKENS[:48])
        refused = {cache.allocated_bytes(decoder.schedule.capacity) for cache in decoder.schedule.borrowed}
    allocate_host = gpu.allocate_host

    def refusing_once(nbytes):
        if nbytes in refused:
            refused.clear()
            raise wb.OutOfMemoryError("cannot pin it")
        return allocate_host(nbytes)

    monkeypatch.setattr(gpu, "allocate_host", refusing_once)
    with pytest.warns(wb.WorkbenchWarning, match="cannot pin it; prompts attend on the CPU"):
        decoder = wb.Decoder(TINY, OFFLOADED, context=64, batch=16)
    with decoder, wb.profile.record() as profile:
        assert nmse(decoder.prefill(TOKENS[:48]), expected) <= 1e-4
        assert not decoder.memory().query("kind == 'kv'")["pinned"].any()
    assert attention_devices(profile) == {"cpu"}
