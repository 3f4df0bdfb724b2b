"""Every kernel against its NumPy reference, on every code path, with sizes that fit no tile."""

from dataclasses import replace

import numpy as np
import pytest

from workbench import Tensor
from workbench.model.tensor import block_size
from workbench.opset import (
    Attention,
    Combine,
    Embed,
    Experts,
    KVSpec,
    Linear,
    Map,
    Norm,
    Projection,
    RMSNorm,
    Rope,
    Rotation,
    Route,
    Routing,
    Splice,
    Value,
)
from workbench.opset.limits import WEIGHT_TYPES
from workbench.opset.reference import MAPS

from ..support import random_tensor
from .harness import Harness

F32, F16, BF16, QUANTISED = 1e-7, 1e-6, 2e-5, 5e-4


def tolerance(dtype):
    return {"F32": F32, "F16": F16, "BF16": BF16, "F8_E4M3": F16}.get(dtype, QUANTISED)


def values(*widths):
    return tuple(Value("x", width) for width in widths)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def vector(rng, size, mean=0.0):
    return Tensor.from_array(rng.normal(mean, 0.3, size))


def rotation(size, pairs, adjacent, first=0):
    return Rotation(Tensor.from_array(1e4 ** -(np.arange(pairs) / pairs)), size, adjacent, 1.1, first)


def row_lengths(dtype):
    block = block_size(dtype)[0]
    return [37, 200, 2312] if block == 1 else [block, max(3, 352 // block) * block, 2304 + block % 256]


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_linear(backend, dtype, rng):
    with Harness(backend) as harness:
        for columns, rows in zip(row_lengths(dtype), [301, 33, 129], strict=True):
            projection = Projection(random_tensor(dtype, (rows, columns), rng))
            op = Linear(inputs=values(columns), outputs=values(rows), projections=(projection,))
            for tokens in (1, 3, 11, 131):
                assert harness.error(op, [normal(rng, tokens, columns)]) <= tolerance(dtype), (
                    columns,
                    tokens,
                )


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_gather_equals_the_gguf_packages_dequantisation(backend, dtype, rng):
    with Harness(backend) as harness:
        for columns in row_lengths(dtype):
            op = Embed(inputs=values(1), outputs=values(columns), table=random_tensor(dtype, (19, columns), rng))
            for ids in ([18], [0, 18, 7, 7, 1]):
                assert harness.error(op, [np.array(ids, np.int32)[:, None]]) <= 1e-12


def test_every_e4m3_number_is_exact_and_its_nan_stays_one(backend):
    table = Tensor("table", "F8_E4M3", (1, 256), np.arange(256, dtype=np.uint8))
    with Harness(backend) as harness:
        (found,) = harness.run(Embed(inputs=values(1), outputs=values(256), table=table), [np.zeros((1, 1), np.int32)])
    assert np.array_equal(found, table.dequantize(), equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize(
    "dtypes",
    [("Q4_K", "Q5_0", "Q6_K"), ("Q8_0", "Q8_0", "Q8_0"), ("F16", "BF16", "F8_E4M3"), ("F32",) * 3],
    ids="+".join,
)
def test_fused_linears(backend, dtypes, tokens, rng):
    columns, sizes = 512, (131, 17, 64)
    limit = max(map(tolerance, dtypes))
    norm, x = Norm(vector(rng, columns, 1), 1e-2), 3 * normal(rng, tokens, columns)

    def projection(dtype, rows):
        return Projection(random_tensor(dtype, (rows, columns), rng), vector(rng, rows))

    three = tuple(map(projection, dtypes, sizes))
    pair = (three[0], projection(dtypes[0], sizes[0]))
    with Harness(backend) as harness:
        side_by_side = Linear(inputs=values(columns), outputs=values(*sizes), projections=three, norm=norm)
        gated = Linear(inputs=values(columns), outputs=values(131), projections=pair, norm=norm, gated=True)
        residual = Linear(inputs=values(columns, 131), outputs=values(131), projections=three[:1])
        assert harness.error(side_by_side, [x]) <= limit
        assert harness.error(gated, [x]) <= limit
        assert harness.error(residual, [x, normal(rng, tokens, 131)]) <= limit


@pytest.mark.parametrize(("rows", "columns", "tokens"), [(1, 256, 40), (9001, 256, 1), (70, 14336, 1), (5, 256, 530)])
def test_linear_beyond_one_tile_in_each_direction(backend, rows, columns, tokens, rng):
    op = Linear(
        inputs=values(columns),
        outputs=values(rows),
        projections=(Projection(random_tensor("Q4_K", (rows, columns), rng)),),
        norm=Norm(vector(rng, columns, 1), 1e-5),
    )
    with Harness(backend) as harness:
        assert harness.error(op, [normal(rng, tokens, columns)]) <= QUANTISED


@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
@pytest.mark.parametrize("tokens", [2, 20])
def test_linear_takes_zeros_and_numbers_beyond_f16(backend, dtype, tokens, rng):
    op = Linear(inputs=values(64), outputs=values(40), projections=(Projection(random_tensor(dtype, (40, 64), rng)),))
    x = normal(rng, tokens, 64) * 1e6
    x[0] = 0
    with Harness(backend) as harness:
        assert harness.error(op, [x]) <= tolerance(dtype)


@pytest.mark.parametrize(("tokens", "width", "size"), [(1, 1, 1), (3, 37, 37), (5, 5003, 5003), (70, 300, 20)])
def test_rms_norm(backend, tokens, width, size, rng):
    op = RMSNorm(inputs=values(width), outputs=values(width), norm=Norm(vector(rng, size, 1), 0.1))
    with Harness(backend) as harness:
        assert harness.error(op, [normal(rng, tokens, width)]) <= F32


@pytest.mark.parametrize("function", MAPS)
@pytest.mark.parametrize(("tokens", "width", "repeat"), [(1, 1, False), (7, 1301, False), (3, 4099, True)])
def test_elementwise(backend, function, tokens, width, repeat, rng):
    inputs = (Value("a", width), Value("b", width, last_only=repeat))[: 1 if function in ("Copy", "SiLU") else 2]
    arrays = [4 * normal(rng, value.rows(tokens), width) for value in inputs]
    arrays[0][0, 1:3] = [-200, 100][: width - 1]
    with Harness(backend) as harness:
        assert harness.error(Map(inputs=inputs, outputs=values(width), function=function), arrays) <= F32


def test_a_second_operand_can_be_a_constant_or_one_number_a_row(backend, rng):
    x, common = 4 * normal(rng, 5, 4099), {"outputs": values(4099)}
    capped = Map(inputs=values(4099), function="SoftCap", constant=6.0, **common)
    gated = Map(inputs=values(4099, 1), function="SigmoidGate", **common)
    with Harness(backend) as harness:
        assert harness.error(capped, [x]) <= F32
        assert harness.error(gated, [x, normal(rng, 5, 1)]) <= F32
        by_run = Map(inputs=values(111, 3), outputs=values(111), function="Mul")
        assert harness.error(by_run, [normal(rng, 5, 111), normal(rng, 5, 3)]) <= F32


@pytest.mark.parametrize(("tokens", "runs", "parts"), [(1, 1, [range(3, 4)]), (70, 5, [range(1, 30), range(7, 41)])])
def test_splice(backend, tokens, runs, parts, rng):
    inputs, width = values(runs * 33, runs * 41)[: len(parts)], runs * sum(map(len, parts))
    op = Splice(inputs=inputs, outputs=values(width), parts=tuple(parts), runs=runs)
    with Harness(backend) as harness:
        for splice in (op, replace(op, repeated=True)):
            assert harness.error(splice, [normal(rng, tokens, value.width) for value in inputs]) == 0


@pytest.mark.parametrize("adjacent", [True, False])
@pytest.mark.parametrize(
    ("tokens", "size", "pairs", "first", "position"),
    [(1, 128, 64, 0, 131000), (9, 21, 7, 0, 0), (3, 320, 160, 0, 77), (2, 300, 9, 141, 5)],
)
def test_rope(backend, adjacent, tokens, size, pairs, first, position, rng):
    op = Rope(inputs=values(5 * size), outputs=values(5 * size), rotation=rotation(size, pairs, adjacent, first))
    with Harness(backend) as harness:
        assert harness.error(op, [normal(rng, tokens, 5 * size)], position) <= F32


def test_a_temperature_multiplies_whole_heads_by_position(backend, rng):
    turns = replace(rotation(40, 9, True, first=7), temperature=0.3, temperature_length=4)
    with Harness(backend) as harness:
        op = Rope(inputs=values(120), outputs=values(120), rotation=turns)
        assert harness.error(op, [normal(rng, 9, 120)], 3) <= F32


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "value_size"),
    [(8, 2, 128, 128), (9, 3, 64, 64), (2, 2, 22, 22), (35, 1, 16, 16), (7, 1, 256, 256), (4, 2, 96, 40)],
)
def test_attention(backend, heads, kv_heads, size, value_size, fused, rng):
    """Chunks and single tokens in turn, on both sides of the lengths at which a context is split."""
    chunks = [1, 1, 37, 1, 88, 1, 1, 125, 1, 1, 2, 600, 1, 1]
    extras = {}
    if fused:
        extras["norms"] = (Norm(vector(rng, size, 1), 1e-3), Norm(vector(rng, size, 1), 1e-3))
        extras["rotations"] = (rotation(size, size // 2 - 1, heads % 2 == 0),) * 2
    op = Attention(
        inputs=values(heads * size, kv_heads * size, kv_heads * value_size),
        outputs=values(heads * value_size),
        cache=KVSpec("kv", 0, kv_heads, size, value_size),
        scale=size**-0.5,
        **extras,
    )
    with Harness(backend, capacity=sum(chunks)) as harness:
        position = 0
        for tokens in chunks:
            inputs = [normal(rng, tokens, value.width) for value in op.inputs]
            assert harness.error(op, inputs, position) <= F16, (position, tokens)
            position += tokens


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16"), ("f16", "q8_0")], ids="/".join)
@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (96, 32)])
def test_attention_over_a_quantised_cache(backend, size, value_size, types, rng):
    op = Attention(
        inputs=values(6 * size, 2 * size, 2 * value_size),
        outputs=values(6 * value_size),
        cache=KVSpec("kv", 0, 2, size, value_size, types),
        scale=size**-0.5,
        rotations=(rotation(size, size // 2, False),) * 2,
    )
    with Harness(backend, capacity=303) as harness:
        for position, tokens in [(0, 1), (1, 1), (2, 299), (301, 1), (302, 1)]:
            assert harness.error(op, [normal(rng, tokens, value.width) for value in op.inputs], position) <= QUANTISED


@pytest.mark.parametrize(("width", "experts", "used", "tokens"), [(37, 5, 5, 3), (2100, 130, 8, 70), (64, 1024, 1, 1)])
def test_route_and_combine(backend, width, experts, used, tokens, rng):
    routing = Routing("r", 0, width, experts, used)
    route = Route(inputs=values(width, experts), outputs=values(routing.row_width), routing=routing)
    combine = Combine(inputs=values(used * width, routing.row_width, width), outputs=values(width), routing=routing)
    x, logits = normal(rng, tokens, width), normal(rng, tokens, experts).round(1)  # with ties
    with Harness(backend) as harness:
        (routed,), (expected,) = harness.run(route, [x, logits]), route.reference([x, logits], 0, {})
        assert np.allclose(routed, expected, rtol=0, atol=1e-6)
        counts = harness.get(harness.caches[routing], experts).view(np.int32)
        assert np.array_equal(counts, np.bincount(routing.chosen(expected).ravel(), minlength=experts))
        assert harness.error(combine, [normal(rng, tokens, used * width), routed, x]) <= F32
        best_only = replace(combine, inputs=values(width, routing.row_width))
        assert harness.error(best_only, [normal(rng, tokens, width), routed]) <= F32
        (damaged,) = harness.run(route, [x, logits * np.nan])
        assert (routing.chosen(damaged) == np.arange(used)).all()


@pytest.mark.parametrize("tokens", [1, 5, 600])
@pytest.mark.parametrize("dtype", ["F32", "F16", "Q8_0", "Q4_K", "Q6_K"])
def test_experts_read_only_those_chosen(backend, dtype, tokens, rng):
    routing, rows = Routing("r", 0, 256, 7, 2), 70
    logits = normal(rng, tokens, 7) + np.array([9, 0, 0, -99, 0, 0, 0], np.float32)  # one gets all, one none
    route = Route(inputs=values(256, 7), outputs=values(routing.row_width), routing=routing)
    (routed,) = route.reference([normal(rng, tokens, 256), logits], 0, {})
    stacks = tuple(Projection(random_tensor(dtype, (7, rows, 256), rng)) for _ in range(2))
    for stack in stacks:
        stack.matrix.data.reshape(7, -1)[3] = 0xFF  # NaN
    common = {"outputs": values(2 * rows), "routing": routing}
    gated = Experts(inputs=route.outputs, projections=stacks, gated=True, **common)
    per_slot = Experts(inputs=values(2 * 256, routing.row_width), projections=stacks[:1], **common)
    with Harness(backend) as harness, np.errstate(invalid="ignore"):
        assert harness.error(gated, [routed]) <= tolerance(dtype)
        assert harness.error(per_slot, [normal(rng, tokens, 2 * 256), routed]) <= tolerance(dtype)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_do_not_depend_on_the_thread_count(threads, rng):
    from workbench.backends import get_backend

    op = Linear(
        inputs=values(512),
        outputs=values(777),
        projections=(Projection(random_tensor("Q6_K", (777, 512), rng)),),
    )
    x = normal(rng, 13, 512)
    with Harness(get_backend("cpu"), threads) as one, Harness(get_backend("cpu"), 3) as other:
        assert np.array_equal(one.run(op, [x])[0], other.run(op, [x])[0])
