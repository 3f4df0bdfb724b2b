"""The kernels of one token in their fused forms, against their NumPy references. CUDA's also run on the host."""

import functools

import numpy as np
import pytest

from workbench import UnsupportedError
from workbench.backends.cuda.grids import Chip
from workbench.backends.cuda.linear_launches import linear_launches
from workbench.opset import Attention, Combine, Experts, KVSpec, Linear, Norm, Projection, RMSNorm, Route, Routing

from ..conftest import GPU, variant_backend
from ..support import random_tensor
from .cuda_on_host import CHIP, CudaProductsOnHost, lowered, specs_of
from .harness import Harness
from .test_kernels import F16, F32, normal, rotation, tolerance, values, vector

RNG = np.random.default_rng(3)
ROUTING = Routing("r", 0, 256, 5, 2)


def norm(size):
    return Norm(vector(RNG, size, 1), 1e-2)


def projection(dtype, *shape):
    return Projection(random_tensor(dtype, shape, RNG), vector(RNG, shape[:-1]))


def linear(columns, residual=False, **rows):
    projections = tuple(projection(dtype.rstrip("_"), count, columns) for dtype, count in rows.items())
    inputs = values(columns, *rows.values()) if residual else values(columns)
    return Linear(inputs=inputs, outputs=values(*rows.values()), projections=projections, norm=norm(columns))


def merged(dtype):
    both = projection(dtype, 2 * 37, 256)
    return Linear(inputs=values(256), outputs=values(37), projections=(both,), gated=True, gate="GeGLU", norm=norm(256))


def experts(dtype, own_inputs=False, gated=False):
    inputs = values(*[ROUTING.used * 256] * own_inputs, ROUTING.row_width)
    stack = projection(dtype, ROUTING.experts, 70 * (1 + gated), 256)
    return Experts(inputs=inputs, outputs=values(ROUTING.used * 70), projections=(stack,), gated=gated, routing=ROUTING)


def route(width, count, used):
    routing = Routing("r", 0, width, count, used)
    return Route(inputs=values(width, count), outputs=values(routing.row_width), routing=routing, norm=norm(width))


def attention(heads, kv_heads, size, value_size, latent=False):
    widths = heads * size, kv_heads * size, kv_heads * value_size
    return Attention(
        inputs=values(*widths[: 3 - latent]),
        outputs=values(heads * value_size),
        cache=KVSpec("kv", 0, kv_heads, size, value_size, latent=latent),
        scale=size**-0.5,
        norms=(norm(size), norm(size)),
        rotations=(rotation(size, 8, True, first=size - 16),) * 2,
        sinks=vector(RNG, heads),
    )


PRODUCTS = {
    "short rows": linear(256, Q4_K=1031, residual=True),
    "rows of twelve units": linear(768, Q4_K=127),
    "long rows": linear(9216, Q4_K=9),
    "three formats": linear(2048, Q4_K=45, Q8_0=3, Q6_K=20),
    "small blocks": linear(1440, MXFP4=41),
    "one step ahead, by half blocks": linear(4864, Q3_K=37),
    "dense": linear(200, F16=41, residual=True),
    "router": linear(1100, F32=37, F32_=1),
    "router with a residual": linear(64, F32=9, residual=True),
    "merged": merged("Q4_K"),
    "merged and dense": merged("F32"),
    "merged experts": experts("Q4_K", gated=True),
    "down": experts("Q4_K", own_inputs=True),
}
NORMS = {
    name: RMSNorm(inputs=values(*[4203] * inputs), outputs=values(4203), norm=norm(size), **epilogue)
    for name, size, inputs, epilogue in [
        ("add", 4203, 2, {}),
        ("add and scale", 4203, 2, {"factor": 0.7}),
        ("scale", 9, 1, {"factor": -2.0}),
        ("SwiGLU", 467, 2, {"gate": "SwiGLU"}),
        ("SigmoidGate", 467, 2, {"gate": "SigmoidGate"}),
    ]
}
ROUTES = {"one warp": route(13000, 30, 4), "several": route(37, 200, 9), "more than a warp's": route(8, 70, 41)}
ATTENTIONS = {"grouped": attention(6, 2, 32, 32), "latent": attention(8, 1, 208, 192, latent=True)}


def combine(routing):
    inputs = values(routing.used * routing.width, routing.row_width)
    return Combine(inputs=inputs, outputs=values(routing.width), routing=routing)


@functools.cache
def cuda_on_host():
    ops = [*PRODUCTS.values(), *NORMS.values(), *ROUTES.values(), *ATTENTIONS.values(), combine(ROUTING)]
    return CudaProductsOnHost(specs_of(ops))


@pytest.fixture(params=["cpu", "cuda on the host", *(pytest.param(n, marks=GPU) for n in ("cuda:0", "sm_61"))])
def backend(request):
    return cuda_on_host() if request.param == "cuda on the host" else variant_backend(request.param)


def inputs_of(op, tokens, rng):
    inputs = [normal(rng, tokens, value.width) for value in op.inputs]
    if isinstance(op, Experts):
        inputs[-1][:, 256 : 256 + ROUTING.used] = np.argsort(normal(rng, tokens, ROUTING.experts))[:, : ROUTING.used]
    return inputs


def test_the_products_have_teams_of_every_size():
    kernels = [launch.kernel.name for op in PRODUCTS.values() for launch in linear_launches(lowered(op, 1), CHIP)]
    assert {name.rpartition("_")[2] for name in kernels if "matvec" in name} == {"x8", "x16", "x32"}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(backend, name, rng):
    op = PRODUCTS[name]
    with Harness(backend) as harness:
        for tokens in (1, 2) if isinstance(backend, CudaProductsOnHost) else (1, 2, 45):
            assert harness.error(op, inputs_of(op, tokens, rng)) <= tolerance(op.weights[0].dtype)


@pytest.mark.parametrize("name", NORMS)
def test_norms_with_what_follows_them(backend, name, rng):
    with Harness(backend) as harness:
        assert harness.error(NORMS[name], inputs_of(NORMS[name], 2, rng)) <= F32


@pytest.mark.parametrize("name", ROUTES)
def test_a_route_norms_the_activation_that_it_sends(backend, name, rng):
    op = ROUTES[name]
    x, logits = inputs_of(op, 2, rng)
    inputs, summing = [x, logits.round(1)], combine(op.routing)  # with ties
    with Harness(backend) as harness:
        (routed,) = harness.run(op, inputs)
        assert np.allclose(routed, op.reference(inputs, 0, {})[0], rtol=1e-5, atol=1e-6)
        assert harness.error(summing, [normal(rng, 2, summing.inputs[0].width), routed]) <= F32


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_in_one_piece_and_in_several(backend, name, rng):
    op, position = ATTENTIONS[name], 0
    with Harness(backend, capacity=304) as harness:
        for tokens in (1, 1, 150, 1, 150, 1):
            assert harness.error(op, inputs_of(op, tokens, rng), position) <= F16
            position += tokens


@GPU
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("arch", ["cuda:0", "sm_75"])
def test_a_product_that_fills_a_gpu_with_large_tiles(arch, gated, rng):
    backend, rows = variant_backend(arch), 20001
    projections = tuple(projection("Q4_K", rows, 256) for _ in range(1 + gated))
    op = Linear(inputs=values(256), outputs=values(rows), projections=projections, gated=gated)
    assert linear_launches(lowered(op, 170), backend.chip)[-1].kernel.name.endswith("x128")
    with Harness(backend) as harness:
        assert harness.error(op, inputs_of(op, 170, rng)) <= tolerance("Q4_K")


def test_a_grid_counts_against_shared_memory_only_where_it_is_copied_there():
    call = lowered(linear(36864, IQ1_S=2), 1)
    assert linear_launches(call, Chip(61, 4, 48 * 1024))[0].shared_bytes == 45 * 1024
    assert linear_launches(call, Chip(75, 4, 64 * 1024))[0].shared_bytes == 45 * 1024
    with pytest.raises(UnsupportedError, match="need 66.1 KiB of shared memory"):
        linear_launches(lowered(linear(40960, IQ1_S=2), 1), Chip(75, 4, 64 * 1024))


@GPU
@pytest.mark.parametrize("arch", ["cuda:0", "sm_61"])
def test_matrices_with_different_grids_share_a_launch(arch, rng):
    op = linear(4096, IQ1_M=70, IQ2_S=33, IQ3_XXS=9)
    with Harness(variant_backend(arch)) as harness:
        assert harness.error(op, inputs_of(op, 1, rng)) <= tolerance("IQ2_S")
