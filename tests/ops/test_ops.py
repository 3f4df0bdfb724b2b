import numpy as np
import pytest

import workbench as wb
from workbench import ops
from workbench.opset.reference import silu, softmax

from ..support import TINY, nmse

rng = np.random.default_rng(0)
X, Y, W = (rng.standard_normal(shape, np.float32) for shape in [(3, 5, 8), (3, 5, 8), (7, 8)])
K = rng.standard_normal((9, 1, 8), np.float32)


def turned(x, positions, first, second):
    angles = np.reshape(positions, (-1, 1, 1)) * 100.0 ** -(np.arange(4) / 4)
    out = np.empty((len(angles), *x.shape[-2:]))
    out[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
    out[..., second] = x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)
    return out.reshape(x.shape)


def attended(start):
    rows = [softmax(X[t] @ K[: start + t + 1, 0].T / 8**0.5) @ -K[: start + t + 1, 0] for t in range(3)]
    return np.stack(rows)


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


CASES = {
    "Linear": (lambda x: ops.linear(x, W, W[:, 0]), X @ W.T + W[:, 0]),
    "RMSNorm": (ops.rms_norm, normalised(X)),
    "RMSNorm per head": (
        lambda x: ops.rms_norm(x, W[0, :4]),
        (normalised(X.reshape(-1, 4)) * W[0, :4]).reshape(X.shape),
    ),
    "RoPE": (lambda x: ops.rope(x, 6, base=100), turned(X, [6, 7, 8], slice(0, 8, 2), slice(1, 8, 2))),
    "RoPE at one position": (
        lambda x: ops.rope(X[0], 9, base=100, pairing="half", device=x.device),
        turned(X[0], 9, slice(4), slice(4, 8)),
    ),
    "Softmax": (ops.softmax, softmax(X)),
    "SiLU": (ops.silu, X / (1 + np.exp(-X))),
    "SwiGLU": (lambda x: ops.swiglu(x, Y), silu(X) * Y),
    "Mul": (lambda x: ops.mul(x, W[0]), X * W[0]),
    "Add": (lambda x: ops.add(x, Y), X + Y),
    "Add to itself": (lambda x: ops.add(x, x), 2 * X),
    "Copy": (ops.copy, X),
    "Attention": (lambda x: ops.attention(x, K, -K, start=6), attended(6)),
    "Attention of one token": (lambda x: ops.attention(X[:1], K[:5], -K[:5], 4, device=x.device), attended(4)[:1]),
    "Embed": (lambda x: ops.embed([6, 0], W, x.device), W[[6, 0]]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_op_is_right_and_timed_under_its_name(device, case):
    function, expected = CASES[case]
    with wb.profile.record() as profile:
        result = function(wb.Activation(X, device))
    assert result.device == device
    assert nmse(result.numpy(), expected) <= (1e-6 if "Attention" in case else 1e-7)
    timed = profile.records().query("category == 'op'")
    assert list(timed["name"]) == [f"Hybrid{case.split()[0]}/{'CPU' if device == 'cpu' else 'GPU'}"]
    assert list(timed["track"]) == [device]


def test_a_models_quantised_tensor_is_a_weight(device):
    weight, x = wb.load(TINY).tensors["blk.0.ffn_up.weight"], rng.standard_normal(256)
    assert nmse(ops.linear(x, weight, device=device), weight.dequantize() @ x) <= 5e-4


def test_an_activation_moves_only_when_it_must(gpu):
    with wb.profile.record() as profile:
        x = wb.Activation(X).ensure_on("cpu").ensure_on("cuda:0").ensure_on("cuda:0")
        y = ops.add(ops.silu(x), x)
        assert (x.device, y.device) == ("cuda:0", "cuda:0")
        assert nmse(y.ensure_on("cpu").ensure_on("gpu").numpy(), silu(X) + X) <= 1e-7
    assert profile.transfers()[["direction", "count", "bytes"]].values.tolist() == [
        ["h2d", 1, X.nbytes],
        ["d2h", 1, X.nbytes],
    ]


def test_a_weight_is_uploaded_once_unless_it_changes(gpu):
    cache, weight = ops.weight_cache(), W.copy()
    cache.clear()
    with wb.profile.record() as profile:
        for _ in range(3):
            ops.linear(X, weight, device="gpu")
    assert (cache.hits, cache.misses, cache.nbytes) == (2, 1, W.nbytes)
    assert profile.transfers().query("kind == 'weight'")["bytes"].tolist() == [W.nbytes]
    weight *= 2
    assert nmse(ops.linear(X, weight, device="gpu"), 2 * X @ W.T) <= 1e-7
    cache.clear()
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.linear(X, W.T), r"\(3, 5, 8\).*\(8, 7\)"),
        (lambda: ops.linear(X, W, W[0]), r"bias \(8,\).*\(7, 8\)"),
        (lambda: ops.add(X, W), r"\(7, 8\).*\(3, 5, 8\)"),
        (lambda: ops.rms_norm(X, W[0, :3]), "does not divide"),
        (lambda: ops.rope(X, dims=10), "do not fit"),
        (lambda: ops.rope(X, pairing="odd"), "'odd'"),
        (lambda: ops.rope(X, -1), "position"),
        (lambda: ops.attention(X, K, K), "need 3 positions"),
        (lambda: ops.embed([7], W), "from 0 to 6"),
        (lambda: ops.silu([]), "empty"),
        (lambda: ops.silu("text"), "numbers"),
        (lambda: ops.silu(X, device="tpu"), "unknown device"),
        (lambda: wb.Tensor("t", "Q4_K", (4, 256), np.zeros(100, np.uint8)), "takes 576 bytes"),
    ],
)
def test_bad_operands_are_refused_before_a_kernel_sees_them(call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        call()
