"""The real CUDA back end over a fake driver with several GPUs, since no test machine has a second card."""

from contextlib import nullcontext

import pytest

import workbench as wb
from workbench import backends
from workbench.backends.cuda import backend, driver, queue

from ..support import DATA
from .fake_cuda import FakeCuda

MODEL = DATA / "qwen3moe.gguf"
PLACEMENT = "-dev CUDA2,CUDA1 -ts 1,2 -ot 0.ffn_up_exps=CPU,ffn_down_exps=CUDA0:stream --offload-batch 4"


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda(3)
    monkeypatch.setattr(backends, "_backends", {"cpu": backends.get_backend("cpu")})
    monkeypatch.setattr(backend, "import_cupy", lambda: fake.cupy)
    monkeypatch.setattr(driver, "libcuda", lambda: fake.driver)
    return fake


@pytest.mark.parametrize("timing", [nullcontext, wb.profile.record])
@pytest.mark.parametrize("mode", ["replay", "eager"])
@pytest.mark.parametrize("placement", [PLACEMENT, "-ts 1,1,1"])  # the second is replayed by the native chain
def test_all_work_starts_on_the_gpu_that_owns_it(cuda, placement, mode, timing):
    with wb.Decoder(MODEL, placement, context=16, batch=4, mode=mode) as decoder, timing():
        decoder.prefill(range(6))
        decoder.restore(decoder.snapshot())
        decoder.step(1)
        before = list(cuda.launches)
        decoder.step(2)
        assert all(now > then + 1 for now, then in zip(cuda.launches, before, strict=True))  # 1 sets the position
        decoder.expert_use(clear=True)
    assert not cuda.violations


def test_the_clock_of_a_busy_gpu_is_watched_and_not_waited_for(cuda):
    cuda.is_busy = True
    with wb.Decoder(MODEL, "gpu", context=16) as decoder, wb.profile.record() as profile:
        decoder.step(1)
    assert "cuda:0" in profile.tick_ns and not cuda.violations


def test_the_fake_driver_notices_a_missing_switch(cuda, monkeypatch):
    monkeypatch.setattr(queue, "bind_current_context", lambda: lambda: None)
    with wb.Decoder(MODEL, "-ts 1,1", context=16) as decoder:
        decoder.step(1)
    assert any("while 1 is current" in violation for violation in cuda.violations)


@pytest.mark.parametrize("placement", ["-dev CUDA0,CUDA3", "-ts 1,1,1,1 -ot output=CUDA3", "-ot ffn=CUDA3"])
def test_a_card_that_does_not_exist_is_named_before_any_upload(cuda, placement):
    with pytest.raises(wb.DeviceUnavailableError, match="there is no cuda:3: CUDA sees 3 GPUs"):
        wb.Decoder(MODEL, placement, context=16)
    assert backends.get_backend("cuda:0").weights.misses == 0
