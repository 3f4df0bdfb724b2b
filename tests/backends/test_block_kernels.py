"""The kernels of windows, latent caches, elaborate routers and delta nets, against their NumPy references."""

from dataclasses import replace

import numpy as np
import pytest

from workbench import Tensor
from workbench.opset import (
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    HeadLinear,
    KVSpec,
    Linear,
    Projection,
    Route,
    Routing,
    StateSpec,
)
from workbench.opset.reference import GATES

from ..support import random_tensor
from .harness import Harness
from .test_kernels import F16, F32, QUANTISED, normal, rotation, tolerance, values, vector


def check_chunks(harness, ops, chunks, limit, generator):
    position = 0
    for tokens in chunks:
        for op in ops:
            inputs = [normal(generator, tokens, value.width) for value in op.inputs]
            assert harness.error(op, inputs, position) <= limit, (position, tokens)
        position += tokens


@pytest.mark.parametrize(("window", "ring"), [(1, 96), (10, 112), (300, 400), (5000, 0)])
def test_windows_sinks_and_a_shared_cache(backend, window, ring, rng):
    """The ring wraps around inside chunks, and inside the pieces that one token's context is split into."""
    own = Attention(
        inputs=values(9 * 64, 3 * 64, 3 * 64),
        outputs=values(9 * 64),
        cache=KVSpec("kv", 0, 3, 64, 64, window=window, ring=ring),
        scale=0.125,
        rotations=(rotation(64, 32, False),) * 2,
        sinks=vector(rng, 9, 2),
    )
    reader = replace(own, inputs=own.inputs[:1], sinks=None)
    chunks = [1, 1, 37, 1, 88, 1, 97 - (window == 1), 90, 1, 80, 1, 1, 1, 1, 2, 77, 1, 90, 90, 1]
    with Harness(backend, capacity=sum(chunks)) as harness:
        check_chunks(harness, [own, reader], chunks, F16, rng)


@pytest.mark.parametrize(
    ("heads", "size", "latent", "kind"), [(19, 576, 512, "f16"), (8, 576, 512, "q8_0"), (3, 30, 24, "f16")]
)
def test_a_latent_cache(backend, heads, size, latent, kind, rng):
    op = Attention(
        inputs=values(heads * size, size),
        outputs=values(heads * latent),
        cache=KVSpec("kv", 0, 1, size, latent, (kind, kind), latent=True),
        scale=size**-0.5,
        rotations=(rotation(size, (size - latent) // 2, True, latent),) * 2,
    )
    assert op.cache.nbytes(32) == size * (64 if kind == "f16" else 34)
    with Harness(backend, capacity=144) as harness:
        check_chunks(harness, [op], [1, 1, 37, 1, 100, 1, 1, 2], F16 if kind == "f16" else QUANTISED, rng)


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
def test_a_matrix_for_each_head(backend, dtype, tokens, rng):
    op = HeadLinear(
        inputs=values(5 * 96),
        outputs=values(5 * 70),
        projections=(Projection(random_tensor(dtype, (5, 70, 96), rng)),),
        numbers=Tensor.from_array(np.arange(5)),
    )
    with Harness(backend) as harness:
        assert harness.error(op, [normal(rng, tokens, 5 * 96)]) <= tolerance(dtype)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("gate", GATES)
def test_gates_and_the_biases_of_experts(backend, gate, tokens, rng):
    routing, x = Routing("r", 0, 64, 7, 2), 6 * normal(rng, tokens, 64)  # large enough to be clamped
    route = Route(inputs=values(64, 7), outputs=values(routing.row_width), routing=routing)

    def pair(*shape):
        return tuple(Projection(random_tensor("F16", (*shape, 64), rng), vector(rng, shape)) for _ in range(2))

    dense = Linear(inputs=values(64), outputs=values(70), projections=pair(70), gated=True, gate=gate)
    experts = Experts(
        inputs=route.outputs, outputs=values(140), projections=pair(7, 70), gated=True, gate=gate, routing=routing
    )
    with Harness(backend) as harness:
        assert harness.error(dense, [x]) <= F16
        assert harness.error(experts, route.reference([x, normal(rng, tokens, 7)], 0, {})) <= F16


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(
    ("experts", "used", "biased", "settings"),
    [
        (64, 6, False, {"normalised": False}),
        (7, 3, True, {"scale": 1.5}),
        (256, 8, True, {"groups": 8, "groups_used": 4, "scale": 2.5}),
        (30, 6, False, {"groups": 5, "groups_used": 1, "normalised": False}),
        (6, 2, True, {"groups": 6, "groups_used": 3}),
    ],
)
def test_ways_of_choosing_experts(backend, experts, used, biased, settings, sigmoid, rng):
    routing = Routing("r", 0, 37, experts, used)
    op = Route(
        inputs=values(37, experts),
        outputs=values(routing.row_width),
        routing=routing,
        sigmoid=sigmoid,
        bias=vector(rng, experts) if biased else None,
        expert_scales=vector(rng, experts, 1),
        **settings,
    )
    x, logits = normal(rng, 20, 37), normal(rng, 20, experts)
    with Harness(backend) as harness:
        assert np.allclose(harness.run(op, [x, logits])[0], op.reference([x, logits], 0, {})[0], rtol=0, atol=1e-6)
        chosen = routing.chosen(harness.run(op, [x, logits * np.nan])[0])
        assert all(len(set(row) & set(range(experts))) == used for row in chosen)


@pytest.mark.parametrize(("channels", "taps"), [(301, 4), (5, 2), (128, 8)])
def test_convolution(backend, channels, taps, rng):
    state = StateSpec("state", 0, (taps - 1) * channels)
    op = Convolution(inputs=values(channels), outputs=values(channels), taps=vector(rng, (channels, taps)), state=state)
    with Harness(backend) as harness:
        for chunks in ([1, 1, 2, 37, 1], [9, 1]):  # the second starts over a used state
            check_chunks(harness, [op], chunks, F32, rng)


@pytest.mark.parametrize(("size", "tiled"), [(128, True), (21, False), (21, True)])
def test_delta_rule(backend, size, tiled, rng):
    op = DeltaRule(
        inputs=values(10 * size, 6, 6),
        outputs=values(6 * size),
        key_heads=2,
        size=size,
        rates=Tensor.from_array(-rng.uniform(0.01, 1, 6)),
        offsets=vector(rng, 6),
        epsilon=0.5,
        tiled=tiled,
        state=StateSpec("state", 0, 6 * size * size),
    )
    with Harness(backend) as harness:
        for chunks in ([1, 1, 2, 37, 1], [9, 1]):
            check_chunks(harness, [op], chunks, F32, rng)
