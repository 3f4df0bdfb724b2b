import functools
import gc
import os
import platform

import pytest

import workbench as wb
from workbench import backends
from workbench.backends.cpu.backend import CpuBackend
from workbench.common.topology import cpu_facts
from workbench.errors import DeviceUnavailableError
from workbench.sources import DEFAULT_MODEL
from workbench.sources.hub import HubUnreachableError

from .backends.emulated import CORES, emulated_backend
from .selection import left_out
from .stand_in import StandInBackend

os.environ["MPLBACKEND"] = "Agg"
GPU = pytest.mark.gpu


@functools.cache
def gpu_problem():
    try:
        backends.get_backend("cuda:0")
    except DeviceUnavailableError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of the large sweeps")


@pytest.hookimpl(tryfirst=True)  # before -k, which would change what covers a sweep
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        dropped = left_out(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """Thousands of collected tests would make every full collection of garbage slow."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        pytest.skip(gpu_problem())


@pytest.fixture(autouse=True)
def light_work(monkeypatch):
    """Tests run side by side and time nothing, so they need few threads and no long warm-up."""
    for module in ("decoder.decoder", "benchmark.cases", "ops.lanes"):
        monkeypatch.setattr(f"workbench.{module}.default_threads", lambda: 2)
    monkeypatch.setattr("workbench.benchmark.passes.WARM_UP_SECONDS", 0)
    monkeypatch.setattr("workbench.benchmark.bandwidth._LEAST_BYTES", 2**22)
    monkeypatch.setattr("workbench.benchmark.bandwidth._MOST_BYTES", 2**24)


@pytest.fixture
def stand_in(monkeypatch):
    backend = StandInBackend()
    monkeypatch.setitem(backends._backends, "cuda:0", backend)
    return backend


@pytest.fixture
def no_gpu(monkeypatch):
    from workbench.backends.cuda import backend

    def refuse():
        raise DeviceUnavailableError("no NVIDIA driver was found")

    monkeypatch.delitem(backends._backends, "cuda:0", raising=False)
    monkeypatch.setattr(backend, "import_cupy", refuse)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=GPU)])
def gpu(request):
    """The back end behind cuda:0: the stand-in everywhere, and a real GPU where there is one."""
    return request.getfixturevalue("stand_in") if request.param == "stand-in" else backends.get_backend("cuda:0")


@pytest.fixture
def stand_ins(monkeypatch):
    return three_gpus(monkeypatch, lambda name: StandInBackend(device=name))


@pytest.fixture(params=["stand-in", pytest.param("shared-card", marks=GPU)])
def gpus(request, monkeypatch):
    """The back ends behind cuda:0 to cuda:2: stand-ins everywhere, and logical devices on the one real GPU."""
    return request.getfixturevalue("stand_ins") if request.param == "stand-in" else three_gpus(monkeypatch, logical_gpu)


def three_gpus(monkeypatch, start):
    started = {name: start(name) for name in ("cuda:0", "cuda:1", "cuda:2")}
    for name, backend in started.items():
        monkeypatch.setitem(backends._backends, name, backend)
    return started


@functools.cache
def logical_gpu(name):
    """A back end with its own weights, memory and queues on the first card. Its speed is not that of another card."""
    from workbench.backends.cuda.backend import CudaBackend

    backend = CudaBackend("cuda:0")
    backend.device = name
    return backend


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=GPU)])
def device(request):
    return request.param


@functools.cache
def variant_backend(name):
    if name.startswith("sm_"):
        from workbench.backends.cuda.backend import CudaBackend

        return CudaBackend("cuda:0", arch=int(name[3:]))
    if name in CORES:
        return emulated_backend(name)
    if name == "avx2":
        if platform.machine() != "x86_64" or "avx2" not in cpu_facts().get("flags", ""):
            pytest.skip("this CPU lacks AVX2")
        return CpuBackend("cpu", ["-march=haswell"])
    return CpuBackend("cpu", []) if name == "portable" else backends.get_backend(name)


@pytest.fixture(
    params=["cpu", "avx2", "portable", *CORES, *(pytest.param(n, marks=GPU) for n in ("cuda:0", "sm_75", "sm_61"))]
)
def backend(request):
    """Every code path that this machine can run, or emulate."""
    return variant_backend(request.param)


@pytest.fixture(scope="session")
def smollm2():
    """SmolLM2-135M-Instruct in F16."""
    try:
        return wb.load(f"{DEFAULT_MODEL}:F16")
    except HubUnreachableError as error:
        pytest.skip(str(error))
