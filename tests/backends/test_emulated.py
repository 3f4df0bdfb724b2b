"""Whole models on the Arm builds. Single kernels reach them through the `backend` fixture."""

import numpy as np
import pytest

import workbench as wb
from workbench.backends.args import C
from workbench.backends.base import Call

from ..decoder.test_logits import check_against
from ..support import REFERENCE_MODELS, TINY, nmse, reference_case
from .emulated import CORES, replace_the_cpu


@pytest.fixture
def arm(request, monkeypatch):
    return replace_the_cpu(request.param, monkeypatch)


@pytest.mark.parametrize(("arm", "kernels"), [("neon-dot", "NEON DotProd"), ("neon", "NEON")], indirect=["arm"])
def test_each_core_gets_its_own_path(arm, kernels):
    assert arm.describe()["kernels"] == kernels


@pytest.mark.parametrize("arm", ["neon-dot"], indirect=True)
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_reference_models(arm, name):
    model, tokens, logits = reference_case(name)
    with wb.Decoder(model, context=48, batch=14, threads=2) as decoder:
        assert all(tensor in arm.weights for tensor in decoder.schedule.tensors("cpu"))
        check_against(decoder, tokens, logits, 1e-4)


@pytest.mark.parametrize("arm", CORES, indirect=True)
def test_a_quantised_model(arm):
    tokens = np.random.default_rng(1).integers(0, 512, 12)
    with wb.Decoder(TINY, context=12, threads=3) as decoder:
        logits = [decoder.prefill(tokens[:9]), *map(decoder.step, tokens[9:])]
        assert nmse(logits, decoder.schedule.program.reference(tokens)[8:]) <= 5e-3


@pytest.mark.parametrize("arm", ["neon"], indirect=True)
def test_a_crash_is_reported_and_the_next_test_gets_a_new_process(arm):
    read_null = Call(C.KERNEL_READ, C.ReadArgs(None, None, 1))
    with pytest.raises(RuntimeError, match="pool_run ended the emulator"):
        arm.open_queue(1).prepare([read_null], None, False)()
    assert arm.describe()["kernels"] == "NEON"
