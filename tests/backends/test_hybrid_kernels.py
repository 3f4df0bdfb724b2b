"""The kernels of Mamba-2, hyper-connections, n-gram tables, sparse attention and small caches, against NumPy."""

import functools
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from workbench import Tensor
from workbench.decoder import Snapshot
from workbench.opset import (
    AddToStreams,
    Attention,
    Convolution,
    DeltaRule,
    GateStreams,
    Indexer,
    KVSpec,
    MixStreams,
    NgramEmbed,
    Norm,
    RMSNorm,
    SelectiveScan,
    SparseAttention,
    StateSpec,
)

from ..conftest import GPU, variant_backend
from ..support import nmse, random_tensor
from .cuda_on_host import CudaOnHost, specs_of
from .harness import Harness
from .test_block_kernels import check_chunks
from .test_kernels import BF16, F16, F32, QUANTISED, normal, rotation, values, vector

SEEDED = np.random.default_rng(3)
RATES = Tensor.from_array(-SEEDED.uniform(0.01, 1, 6))
LIMITS = {"f16": F16, "bf16": BF16, "q8_0": QUANTISED}


def scan(size):
    return SelectiveScan(
        inputs=values(210 + 4 * size, 233),
        outputs=values(210),
        groups=2,
        size=size,
        rates=RATES,
        offsets=vector(SEEDED, 6),
        skips=vector(SEEDED, 6, 1),
        state=StateSpec("state", 0, 210 * size),
    )


def sparse(heads, kv_heads, size, pool, chosen, kind):
    return SparseAttention(
        inputs=values(heads * size, kv_heads * size, kv_heads * size, chosen),
        outputs=values(heads * size),
        cache=KVSpec("kv", 0, kv_heads, size, size, (kind, kind)),
        scale=size**-0.5,
        rotations=(rotation(size, 8, False),) * 2,
        pool=pool,
    )


def indexer(heads, size, pool, chosen, kind):
    return Indexer(
        inputs=values(heads * size, size),
        outputs=values(chosen),
        cache=KVSpec("indexer", 0, 1, size, size, (kind, kind)),
        scale=1.0,
        norms=(Norm(vector(SEEDED, size, 1), 1e-3), Norm(vector(SEEDED, size, 1), 1e-3)),
        rotations=(rotation(size, 8, False),) * 2,
        pool=pool,
        context=1280,
    )


def attention(*types):
    cache = KVSpec("kv", 0, 1, 96, 64, types)
    return Attention(inputs=values(3 * 96, 96, 64), outputs=values(3 * 64), cache=cache, scale=0.1)


IN_FLOAT32 = {
    "scan": scan(128),
    "odd scan": scan(21),
    "delta rule": DeltaRule(
        inputs=values(210, 6, 6),
        outputs=values(126),
        key_heads=2,
        size=21,
        rates=RATES,
        offsets=vector(SEEDED, 6),
        epsilon=0.5,
        tiled=True,
        state=StateSpec("state", 0, 126 * 21),
    ),
    "dilated filter": Convolution(
        inputs=values(80),
        outputs=values(70),
        taps=vector(SEEDED, (70, 4)),
        bias=vector(SEEDED, 70),
        dilation=3,
        first=7,
        state=StateSpec("state", 0, 9 * 70),
    ),
    "grouped norm": RMSNorm(inputs=values(111), outputs=values(111), norm=Norm(vector(SEEDED, 111, 1), 0.1, 3)),
    "mix": MixStreams(inputs=values(903, 903), outputs=values(301), streams=3),
    "spread": AddToStreams(inputs=values(37), outputs=values(111), streams=3),
    "add": AddToStreams(inputs=values(601, 1202, 7), outputs=values(1202), streams=2),
    "gate": GateStreams(inputs=values(601, 1202, 1202), outputs=values(1202), streams=2),
}
NGRAMS = NgramEmbed(
    inputs=values(1),
    outputs=values(6 * 32),
    table=random_tensor("Q8_0", (700, 32), SEEDED),
    multipliers=(2**63 + 5, 2**44 + 1, 12345678901, 7),
    offsets=(0, 100, 200, 300, 400, 500),
    sizes=(97, 89, 83, 79, 73, 200),
    boundary=2,
    state=StateSpec("tokens", None, 3),
)
SPARSE = {"wide group": sparse(35, 1, 20, 3, 4, "f16"), "split": sparse(4, 2, 32, 4, 70, "q8_0")}
INDEXERS = {"ties": indexer(1, 20, 2, 350, "f16"), "q8_0": indexer(4, 96, 5, 7, "q8_0")}
SMALL_CACHES = {"/".join(types): attention(*types) for types in [("q4_0", "bf16"), ("bf16", "q4_0")]}


@functools.cache
def cuda_on_host():
    ops = [*IN_FLOAT32.values(), NGRAMS, *SPARSE.values(), *INDEXERS.values(), *SMALL_CACHES.values()]
    return CudaOnHost([spec for spec in specs_of(ops) if spec.header != "rows.cuh"])  # that has the weights' decoders


@pytest.fixture(
    params=["cpu", "portable", "cuda on the host", *(pytest.param(n, marks=GPU) for n in ("cuda:0", "sm_61"))]
)
def backend(request):
    return cuda_on_host() if request.param == "cuda on the host" else variant_backend(request.param)


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_states_and_streams(backend, name, rng):
    with Harness(backend) as harness:
        for chunks in ([1, 1, 2, 29 if "filter" in name else 4, 1], [2, 1]):  # the second starts over a used state
            check_chunks(harness, [IN_FLOAT32[name]], chunks, F32, rng)


def test_ngrams_are_hashed_across_chunks_and_cut_at_the_boundary(backend, rng):
    with Harness(backend) as harness:
        for chunks in ([1, 1, 2, 37, 1, 1, 3], [2, 1]):
            for position, tokens in passes(*chunks):
                ids = rng.choice(np.array([2, 0, 1, 5, 248_000], np.int32), (tokens, 1))
                assert harness.error(NGRAMS, [ids], position) <= F32


def passes(*chunks):
    """Return each chunk's position and length."""
    return zip(accumulate(chunks, initial=0), chunks, strict=False)


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_attention_reads_the_chosen_pools_and_the_last_positions(backend, name, rng):
    op, chosen = SPARSE[name], SPARSE[name].inputs[3].width
    with Harness(backend, capacity=512) as harness:
        for position, tokens in passes(1, 1, 9, 1, 5, 1, 400, 1, 1, 1, 2):
            complete = (position + 1 + np.arange(tokens)) // op.pool
            selection = [np.sort(rng.permutation(max(count, chosen))[:chosen]) for count in complete]
            inputs = [*(normal(rng, tokens, value.width) for value in op.inputs[:3]), np.array(selection, np.float32)]
            assert harness.error(op, inputs, position) <= LIMITS[op.cache.types[0]], (position, tokens)


@pytest.mark.parametrize("name", INDEXERS)
def test_the_indexer_chooses_the_best_pools_in_order(backend, name, rng):
    """Rounding may exchange pools of nearly equal scores. With one head half of them are 0, and the earliest win."""
    op = INDEXERS[name]
    count, rounding = op.outputs[0].width, 5 * LIMITS[op.cache.types[0]] ** 0.5
    with Harness(backend, capacity=op.context) as harness:
        for position, tokens in passes(1, 1, 9, 1, 25, 4, 1, 1150, 1, 1, 3):
            inputs = [normal(rng, tokens, value.width) for value in op.inputs]
            (chosen,) = harness.run(op, inputs, position)
            for row, scores in zip(
                chosen.astype(int), op.scores(inputs, position, harness.reference_caches), strict=True
            ):
                scores = scores[np.isfinite(scores)]
                if len(scores) <= count:
                    assert row.tolist() == list(range(count))
                    continue
                assert (np.diff(row) > 0).all()
                assert scores[row].min() >= np.delete(scores, row).max() - rounding * scores.std()
                if name == "ties" and np.count_nonzero(scores) < count - 20:
                    assert row[:20].tolist() == list(range(20))


@pytest.mark.parametrize("name", SMALL_CACHES)
def test_bf16_and_q4_0_caches(backend, name, rng):
    """The reference gets keys and values as a snapshot rounds them, so only the kernels' own error is left."""
    op = SMALL_CACHES[name]
    with Harness(backend, capacity=320) as harness:
        for position, tokens in passes(1, 1, 9, 290, 1, 2):
            q, *new = (normal(rng, tokens, value.width).astype(np.float16) for value in op.inputs)
            planes = dict(zip(("keys", "values"), new, strict=True))
            for cache in (op.cache, replace(op.cache, types=("f16", "f16"))):
                planes = Snapshot("", tokens, {"kv": planes}).planes(cache)
            assert 0 < nmse(planes["keys"], new[0]) < 1e-2
            rounded = [x.astype(np.float64) for x in (q, planes["keys"], planes["values"])]
            (expected,) = op.reference(rounded, position, harness.reference_caches)
            (actual,) = harness.run(op, [x.astype(np.float32) for x in (q, *new)], position)
            assert nmse(actual, expected) <= F16, (position, tokens)
