"""Rings and recurrent states: their size, and going back over what they have forgotten."""

import numpy as np
import pytest

import workbench as wb

from ..support import DATA, nmse, quick_bench, reference_case

TOKENS = np.random.default_rng(0).integers(0, 256, 330)


def carried(name, placement, **sizes):
    table = wb.footprint(DATA / f"{name}.gguf", placement, **sizes)
    return table[table["kind"].isin(["kv", "state"])].groupby(["kind", "layer", "device"])["bytes"].sum().to_dict()


def test_a_window_holds_itself_and_one_batch():
    row = 2 * 2 * 32 * 2  # keys and values of 2 heads in f16
    assert carried("gpt-oss", "cpu", context=8192, batch=600) == {
        ("kv", 0, "cpu"): 768 * row,
        ("kv", 1, "cpu"): 8192 * row,
    }


def test_states_have_a_fixed_size_and_go_where_a_cache_would():
    state = 4 * (3 * 128 + 4 * 16 * 16)
    expected = {("state", 0, "cpu"): state, ("state", 1, "cuda:0"): state, ("kv", 2, "cuda:0"): 1024 * 2 * 32 * 2}
    assert carried("qwen35moe", r"-ngl 3 -ot blk\.=CPU", context=1024) == expected


def test_latent_and_shared_caches_are_held_once():
    assert carried("deepseek2", "cpu", context=512) == {("kv", layer, "cpu"): 512 * 80 * 2 for layer in range(3)}
    assert {layer for _, layer, _ in carried("gemma4", "-ngl 3", context=512)} == {0, 1}


@pytest.mark.parametrize("name", ["gemma4", "qwen3next", "deepseek2"])
def test_a_snapshot_moves_to_another_placement_and_ring(gpu, name):
    model = reference_case(name)[0]
    with wb.Decoder(model, "gpu", context=330, batch=16) as first, wb.Decoder(model, "-ngl 4", context=330) as second:
        first.prefill(TOKENS[:260])  # the window now lies on both sides of the ring's end
        second.restore(first.snapshot())
        expected = first.step(7)
        assert nmse(second.step(7), expected) <= 1e-5
        second.reset(260)
        first.restore(second.snapshot())
        assert nmse(first.step(7), expected) <= 1e-5


@pytest.mark.parametrize("name", ["gemma3", "qwen35moe"])
def test_reset_reaches_the_last_snapshot_and_refuses_what_is_gone(name):
    with wb.Decoder(reference_case(name)[0], context=330, batch=16) as decoder:
        decoder.prefill(TOKENS[:20])
        decoder.snapshot()
        expected = decoder.prefill(TOKENS[20:])
        with pytest.raises(wb.WorkbenchError, match="reset to 0 or 20"):
            decoder.reset(30)
        assert decoder.position == 330
        decoder.reset(20)
        assert np.array_equal(decoder.prefill(TOKENS[20:]), expected)
        decoder.reset()
        decoder.prefill(TOKENS[::-1])
        with pytest.raises(wb.WorkbenchError, match="reset to 0,"):  # the snapshot is of other tokens
            decoder.reset(20)


def test_a_ring_goes_back_as_far_as_it_still_holds_a_window():
    with wb.Decoder(reference_case("gemma3")[0], context=330, batch=1) as decoder:
        logits = [decoder.step(token) for token in TOKENS]
        earliest = 330 - 256 + 11
        with pytest.raises(wb.WorkbenchError, match="moved past"):
            decoder.reset(earliest - 1)
        decoder.reset(earliest)
        assert np.array_equal(decoder.step(TOKENS[earliest]), logits[earliest])


def test_an_interrupted_call_does_not_leave_a_wrong_state_in_use(monkeypatch):
    with wb.Decoder(reference_case("qwen3next")[0], context=64) as decoder:
        decoder.prefill(TOKENS[:5])
        run = decoder._engine.run

        def interrupted(*args, **kwargs):
            run(*args, **kwargs)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(decoder._engine, "run", interrupted)
            decoder.step(1)
        with pytest.raises(wb.WorkbenchError, match="cannot go on from position 5"):
            decoder.step(1)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe"])
def test_a_bench_at_depth_repeats_from_the_same_state(stand_in, name):
    runs = quick_bench(DATA / f"{name}.gguf", ["cpu", "experts-cpu"], prompt=0, depth=40).runs
    assert list(runs["status"]) == ["ok", "ok"] and runs["logits_nmse"].max() <= 1e-8


@pytest.mark.parametrize(("kind", "limit"), [("bf16", 1e-4), ("q4_0", 2e-2)])
def test_small_caches_run_and_convert(gpu, kind, limit):
    """q4_0 rounds each number by up to a sixteenth of the largest beside it, which is an NMSE of about 1e-2."""
    model, tokens, types = "random:tiny:F16", np.arange(100, 140), f"-ctk {kind} -ctv {kind}"
    with wb.Decoder(model, "cpu", context=48) as plain, wb.Decoder(model, f"-ngl 3 {types}", context=48) as small:
        assert 0 < nmse(small.prefill(tokens), plain.prefill(tokens)) <= limit
        taken, expected = plain.snapshot(), plain.step(1)
        plain.restore(small.snapshot())
        small.restore(taken)
        assert 0 < nmse([plain.step(1), small.step(1)], [expected] * 2) <= limit
        small.fill_random(20)
        assert np.isfinite(small.step(1)).all()
