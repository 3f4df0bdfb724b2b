"""A real mixture of experts against transformers. It downloads 2.7 GB, so it needs WORKBENCH_TEST_GRANITE=1."""

import os

import numpy as np
import pytest

import workbench as wb

from ..selection import cases
from ..support import DATA

GRANITE = "hf:ibm-granite/granite-3.1-1b-a400m-instruct:F16"


@pytest.mark.skipif(not os.environ.get("WORKBENCH_TEST_GRANITE"), reason="WORKBENCH_TEST_GRANITE=1 downloads Granite")
@pytest.mark.parametrize("text", cases(["prose"], ["code"]))
def test_granite_chooses_the_experts_and_tokens_of_transformers(device, text):
    with np.load(DATA / "granite-routing.npz") as case:
        tokens, experts, top = (case[f"{text}.{name}"] for name in ("tokens", "experts", "top"))
    with wb.Decoder(GRANITE, device, context=len(tokens), threads=1) as decoder, decoder.record_experts() as trace:
        best = [decoder.step(token, copy=False).argmax() for token in tokens]
    same_experts = (trace.experts[..., None] == experts[..., None, :]).any(axis=-1).mean()
    same_tokens = np.mean(best == top)
    print(f"{text} on {device}: {same_experts:.2%} of the experts and {same_tokens:.2%} of the top tokens")
    assert same_experts >= 0.99 and same_tokens >= 0.98
