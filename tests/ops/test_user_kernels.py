import numpy as np
import pytest

import workbench as wb
from workbench import ops

from ..conftest import GPU
from ..support import REFERENCE_MODELS, TINY, nmse, reference_case

X = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)


# These are written in what NumPy and CuPy arrays share.
def plain_norm(x, weight, eps, out):
    out[...] = x / ((x * x).mean(1, keepdims=True) + eps) ** 0.5 * weight


def plain_linear(x, weight, bias, out):
    out[...] = x @ weight.T.astype(x.dtype) + (0 if bias is None else bias)


def plain_swiglu(gate, up, out):
    out[...] = gate / (1 + np.exp(-gate)) * up


def plain_add(a, b, out):
    out[...] = a + b


def plain_mul(a, b, out):
    out[...] = a * b


def plain_rope(x, position, frequencies, pairing, out):
    pairs = len(frequencies)
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if pairing == "adjacent"
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    out[...], (first, second) = x, (x[..., half] for half in halves)
    for token in range(len(x)):
        cos, sin = np.cos((position + token) * frequencies), np.sin((position + token) * frequencies)
        out[token, :, halves[0]] = first[token] * cos - second[token] * sin
        out[token, :, halves[1]] = first[token] * sin + second[token] * cos


def test_a_kernel_is_checked_then_run_by_name_or_inside_using(device):
    kernel = ops.register("rms_norm", device)(plain_norm)
    assert kernel.nmse <= 1e-12 and ops.implementations("rms_norm", device) == ["own", "plain_norm"]
    with wb.profile.record() as profile:
        results = [ops.rms_norm(X, X[0, 0, :16], device=device, impl=impl) for impl in (None, "plain_norm", kernel)]
        with ops.using(kernel):
            results.append(ops.rms_norm(X, X[0, 0, :16], device=device))
            ops.rms_norm(X.astype(np.float16), device=device)  # not its type
        ops.rms_norm(X, device=device)
    rows = profile.records().query("category == 'op'")
    assert list(rows["impl"]) == ["own", *["plain_norm"] * 3, "own", "own"] and rows["name"].nunique() == 1
    assert max(nmse(result, results[0]) for result in results) <= 1e-12
    with pytest.raises(wb.UnsupportedError, match="cannot run rms_norm in f16"):
        ops.rms_norm(X.astype(np.float16), device=device, impl=kernel)
    ops.unregister(kernel)
    assert ops.implementations("rms_norm", device) == ["own"]


@pytest.mark.parametrize(
    ("op", "function", "cause"),
    [
        ("rms_norm", lambda x, weight, eps, out: plain_norm(x, 1, eps, out), "on rms_norm 1x256 f32 its NMSE is"),
        ("rms_norm", lambda x, weight, eps, out: plain_norm(x, weight, 1e-5, out), "eps=0.1"),
        ("linear", lambda x, weight, bias, out: plain_linear(x, weight, None, out), "bias=True"),
        ("add", lambda a, b, out: a + b, "does it write all of `out`"),
        ("add", lambda a, b, out: plain_add(a[:, :256], b[..., :256], out[:, :256]), "3x4100"),
    ],
)
def test_a_wrong_kernel_is_refused_with_the_case_that_showed_it(op, function, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        ops.register(op, name="mine")(function)
    assert ops.implementations(op) == ["own"]


def test_a_failed_replacement_keeps_the_old_kernel_and_operands_are_read_only():
    ops.register("add", name="mine", dtypes="f32,f16,bf16")(plain_add)
    with pytest.raises(ValueError, match="read-only"):
        ops.register("add", name="mine")(lambda a, b, out: np.add(a, b, out=a))
    assert nmse(ops.add(X, X, impl="mine"), 2 * X) == 0 and not wb.profile.timers.state.open


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.register("norm"), "no op 'norm'"),
        (lambda: ops.register("attention"), "KV cache"),
        (lambda: ops.register("add", dtypes="f64"), "F64"),
        (lambda: ops.register("add", dtypes="Q4_K")(plain_add), "not Q4_K"),
        (lambda: ops.register("add", name="own")(plain_add), "cannot name"),
        (lambda: ops.register("add")(lambda a, b, out: None), "cannot name"),
        (lambda: ops.register("add")("source"), "must be a function"),
        (lambda: ops.using(plain_add).__enter__(), "what wb.ops.register returned"),
        (lambda: ops.unregister("mine"), "not a registered kernel"),
    ],
)
def test_a_bad_registration_is_explained(call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        call()


def test_a_quantised_weight_arrives_as_its_rows_of_blocks():
    @ops.register("linear", dtypes="Q8_0")
    def unpacking(x, weight, bias, out):
        blocks = weight.view([("scale", "f2"), ("q", "i1", 32)])
        plain_linear(x, (blocks["scale"][..., None].astype("f4") * blocks["q"]).reshape(len(weight), -1), bias, out)

    assert unpacking.nmse <= 1e-12


def test_a_kernel_is_swept_beside_ours_and_its_failures_are_rows(device):
    @ops.register("add", device, shapes="2x64")
    def picky(a, b, out):
        plain_add(a.reshape(2, -1), b, out)
        out *= 1 + (a.size > 128)

    table = ops.sweep("add", "2x64,2x128,3x3", devices=device, cache="hot", transfers="none", repeats=2, seconds=0)
    assert list(table["impl"]) == ["own", "picky"] * 3
    assert list(table["status"]) == ["ok", "ok", "ok", "failed", "ok", "failed"]
    assert "wrong" in table["reason"][3] and "ValueError" in table["reason"][5]


@pytest.mark.parametrize("model", ["qwen2", "qwen3", "llama"])
def test_an_eager_decode_runs_the_kernels_in_use(gpu, model):
    functions = {"rms_norm": plain_norm, "swiglu": plain_swiglu, "add": plain_add, "rope": plain_rope}
    kernels = [ops.register(op, where)(function) for op, function in functions.items() for where in ("cpu", "gpu")]
    kernels += [ops.register("linear", where, "f32,f16")(plain_linear) for where in ("cpu", "gpu")]
    model, tokens, expected = reference_case(model)
    with wb.Decoder(model, "-ngl 2", 64, mode="eager") as decoder:
        with ops.using(*kernels), wb.profile.record() as profile:
            logits = [decoder.prefill(tokens[:5]), *(decoder.step(int(token)) for token in tokens[5:8])]
        with wb.profile.record() as afterwards:
            logits.append(decoder.step(int(tokens[8])))
    assert nmse(logits, expected[4:9]) <= 1e-4
    ran = profile.ops().query("role != 'overhead'")
    assert set(ran.query("impl == 'own'")["op"]) == {"Embed", "Attention"} and ran["device"].nunique() == 2
    assert set(afterwards.ops()["impl"]) == {"own", ""}


@pytest.mark.filterwarnings("ignore:.*fits no op")
@pytest.mark.parametrize("name", [name for name in REFERENCE_MODELS if name not in ("qwen2", "qwen3", "llama")])
def test_an_op_with_options_that_a_kernel_is_not_told_of_stays_ours(name):
    functions = {"rms_norm": plain_norm, "swiglu": plain_swiglu, "add": plain_add, "rope": plain_rope}
    kernels = [ops.register(op)(function) for op, function in functions.items()]
    kernels += [ops.register("linear", dtypes="f32,f16")(plain_linear), ops.register("mul")(plain_mul)]
    model, tokens, expected = reference_case(name)
    with wb.Decoder(model, context=64, mode="eager") as decoder, ops.using(*kernels):
        assert nmse([decoder.prefill(tokens[:5]), decoder.step(int(tokens[5]))], expected[4:6]) <= 1e-4


def test_a_kernel_that_cannot_be_used_is_not_ignored_in_silence():
    kernel = ops.register("relu", name="mine")(lambda x, out: np.maximum(x, 0, out=out))
    with ops.using(kernel):
        with wb.Decoder(TINY, context=8) as decoder, pytest.raises(wb.WorkbenchError, match="mode='eager'"):
            decoder.step(1)
        with (
            wb.Decoder(TINY, context=8, mode="eager") as decoder,
            pytest.warns(wb.WorkbenchWarning, match="fits no op"),
        ):
            decoder.step(1)


def test_an_exception_in_a_kernel_leaves_the_decoder_usable():
    failing = []
    kernel = ops.register("add", name="mine")(lambda a, b, out: 1 / 0 if failing else plain_add(a, b, out))
    with wb.Decoder(TINY, context=8, mode="eager") as decoder:
        expected = decoder.step(1)
        decoder.reset()
        failing.append(True)
        with ops.using(kernel), pytest.raises(ZeroDivisionError):
            decoder.step(1)
        assert decoder.position == 0 and np.array_equal(decoder.step(1), expected)


@GPU
def test_a_cuda_kernel_runs_on_our_stream():
    import cupy

    source = """extern "C" __global__ void rectify(const unsigned short *x, unsigned short *out, long long count) {
        long long at = blockIdx.x * blockDim.x + threadIdx.x;
        if (at < count) out[at] = x[at] & 0x8000 ? 0 : x[at];
    }"""
    raw = cupy.RawKernel(source, "rectify")

    @ops.register("relu", "gpu", "f16,bf16")
    def by_sign_bit(x, out):
        assert cupy.cuda.get_current_stream().ptr != 0
        raw((x.size // 256 + 1,), (256,), (x, out, x.size))

    table = ops.sweep("relu", "64x4096", "bf16", "gpu", ["own", by_sign_bit], repeats=3, progress=False)
    assert by_sign_bit.nmse == 0 and set(table["status"]) == {"ok"} and set(table["impl"]) == {"own", "by_sign_bit"}
