"""Types, refusals, and the choice between a library and our own kernels."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench import ops
from workbench.backends.cuda import cublas, libraries

from ..conftest import GPU
from ..support import TINY, nmse
from .conftest import Target

rng = np.random.default_rng(0)
X, IMAGES, FILTERS = (rng.standard_normal(shape, np.float32) for shape in [(3, 5, 8), (2, 3, 6, 6), (4, 3, 3, 3)])
ONES = np.ones(3)


def half(x, dtype="f16"):
    return wb.Activation(x, dtype=dtype)


def impls_of(call):
    with wb.profile.record() as profile:
        result = call()
    return result, profile.ops().query("role != 'overhead'")["impl"].tolist()


def test_an_activation_keeps_its_type_and_its_size_on_the_bus(gpu):
    assert [wb.Activation(X.astype(kind)).dtype for kind in (float, np.float16, ml_dtypes.bfloat16, int)] == [
        "f32", "f16", "bf16", "f32",
    ]  # fmt: skip
    with wb.profile.record() as profile:
        result = ops.add(wb.Activation(X, "gpu", ml_dtypes.bfloat16), X).numpy()
    assert result.dtype == ml_dtypes.bfloat16 and nmse(result, 2 * X) <= 2e-5
    assert profile.transfers()[["direction", "count", "bytes"]].values.tolist() == [
        ["h2d", 2, 4 * X.size],
        ["d2h", 1, 2 * X.size],
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.add(half(X), half(X, "bf16")), r"a \(3, 5, 8\) is f16, b \(3, 5, 8\) is bf16"),
        (lambda: ops.matmul(half(X, "f32"), half(X[0].T)), r"a \(3, 5, 8\) is f32, b \(8, 5\) is f16"),
        (lambda: ops.matmul(X, X), r"a \(3, 5, 8\) and b \(3, 5, 8\)"),
        (lambda: ops.matmul(X, X[:2].swapaxes(1, 2)), r"\(3, 5, 8\) and b \(2, 8, 5\).*leading axes"),
        (lambda: ops.matmul(X, X[0, 0]), r"b \(8,\)"),
        (lambda: ops.matmul(np.ones((50000, 1)), np.ones((1, 50000))), r"\(50000, 50000\) is too large"),
        (lambda: ops.layer_norm(X, ONES), r"weight \(3,\).*\(3, 5, 8\)"),
        (lambda: ops.layer_norm(X, bias=ONES), r"bias \(3,\).*\(3, 5, 8\)"),
        (lambda: ops.layer_norm(X, eps=-1), "eps must be at least 0"),
        (lambda: ops.full_attention(X, X, X), "4 axes"),
        (lambda: ops.full_attention(IMAGES, FILTERS, FILTERS), r"q \(2, 3, 6, 6\), k \(4, 3, 3, 3\)"),
        (lambda: ops.full_attention(IMAGES, IMAGES[:, :2], IMAGES[:, :2]), "heads that divide"),
        (lambda: ops.conv2d(X, FILTERS), r"not \(3, 5, 8\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS[:, :2]), r"x \(2, 3, 6, 6\).*weight \(4, 2, 3, 3\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS, ONES), r"bias \(3,\).*\(4, 3, 3, 3\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS, dilation=3), r"spans \(7, 7\).*\(2, 3, 6, 6\)"),
        (lambda: ops.conv2d(IMAGES, FILTERS, stride=0), "stride must be at least 1"),
        (lambda: ops.conv2d(IMAGES, FILTERS, padding=(1, 1, 1)), "two of them"),
        (lambda: ops.conv2d(half(IMAGES), wb.Tensor.from_array(FILTERS)), "x is f16, weight is f32"),
        (lambda: ops.max_pool2d(IMAGES, 7), r"\(7, 7\).*\(2, 3, 6, 6\)"),
        (lambda: ops.max_pool2d(IMAGES, 3, padding=2), r"padding \(2, 2\).*\(3, 3\)"),
        (lambda: ops.batch_norm2d(IMAGES), "running_mean and running_var"),
        (lambda: ops.batch_norm2d(IMAGES, ONES, ONES[:2]), r"running_var \(2,\).*\(2, 3, 6, 6\)"),
        (lambda: ops.batch_norm2d(IMAGES, [0, 0, 0], ONES, training=True), "writable float arrays"),
        (lambda: ops.batch_norm2d(IMAGES[:1, :, :1, :1], training=True), "more than one number"),
        (lambda: ops.gelu(X, "cpu"), "True or False"),
        (lambda: ops.scale(X, np.nan), "finite"),
        (lambda: ops.cast(X, "f64"), "'f64'"),
        (lambda: ops.cast(X, np.int8), "int8"),
        (lambda: ops.relu(X, impl="cudnn"), "no implementation 'cudnn' on cpu; it has own"),
        (lambda: ops.relu(X, tensor_cores="yes"), "True or False"),
    ],
)
def test_bad_operands_are_refused_before_anything_runs(call, cause):
    with wb.profile.record() as profile, pytest.raises(wb.WorkbenchError, match=cause):
        call()
    assert profile.records().empty


def test_dequantize_takes_a_models_tensor(device):
    weight = wb.load(TINY).tensors["blk.0.ffn_up.weight"]
    assert nmse(ops.dequantize(weight, device=device), weight.dequantize()) <= 1e-13


def test_without_the_libraries_our_kernels_run_and_say_so(gpu, monkeypatch):
    monkeypatch.setattr(libraries, "_find", lambda name: f"{name} was not found")
    result, impls = impls_of(lambda: ops.matmul(ops.max_pool2d(IMAGES, device="gpu"), FILTERS[0, 0]))
    assert impls == ["own", "own"]
    assert nmse(result, IMAGES.reshape(2, 3, 3, 2, 3, 2).max((3, 5)) @ FILTERS[0, 0]) <= 1e-12
    with pytest.raises(wb.DeviceUnavailableError, match="cudnn"):
        ops.conv2d(IMAGES, FILTERS, device="gpu", impl="cudnn")


@GPU
def test_a_library_is_the_default_unless_it_declines(monkeypatch):
    Target("gpu", library=True).impl("conv2d")
    assert impls_of(lambda: ops.gelu(ops.conv2d(IMAGES, FILTERS, device="gpu")))[1] == ["cudnn", "own"]
    assert impls_of(lambda: ops.matmul(X, X[0].T, "gpu"))[1] == ["cublas"]

    def decline():
        raise cublas.Cublas.failure(15, "cublasGemmEx")

    monkeypatch.setattr(cublas.Cublas, "multiply", lambda self, args: self.steps.append(decline))
    result, impls = impls_of(lambda: ops.matmul(X, X[0, :3].T, "gpu"))
    assert impls == ["own"] and nmse(result, X @ X[0, :3].T) <= 1e-12
    with pytest.raises(wb.UnsupportedError, match="NOT_SUPPORTED"):
        ops.matmul(X, X[0, :3].T, "gpu", impl="cublas")


@GPU
@pytest.mark.parametrize(
    ("op", "shapes"), [("matmul", [(512, 512), (512, 512)]), ("conv2d", [(8, 128, 32, 32), (128, 128, 3, 3)])]
)
def test_tensor_cores_round_f32_only_when_allowed(op, shapes):
    if wb.backends.get_backend("gpu").chip.arch < 80:
        pytest.skip("TF32 needs sm_80")
    operands, run = [rng.standard_normal(shape, np.float32) for shape in shapes], Target("gpu", library=True).op(op)
    exact = run(*operands, impl="own")
    default, off, on = (nmse(run(*operands, tensor_cores=switch), exact) for switch in (None, False, True))
    assert max(default, off) <= 1e-10 < on <= 1e-6
    halves = [x.astype(np.float16) / 8 for x in operands]
    assert nmse(run(*halves, tensor_cores=False), run(*halves, tensor_cores=True)) <= 1e-6
