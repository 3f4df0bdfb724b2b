import functools
from dataclasses import dataclass

import pytest

import workbench as wb
from workbench import backends
from workbench.backends.cuda import libraries
from workbench.ops import dispatch, kernels

from ..backends.emulated import replace_the_cpu
from ..conftest import GPU, variant_backend
from .emulator import EmulatedBackend, library


@dataclass(frozen=True)
class Target:
    """A device, and whether to use our kernels there or the libraries'."""

    device: str
    library: bool = False

    def impl(self, op):
        if not self.library:
            return "own"
        name = next((name for name, known in dispatch.LIBRARIES.items() if op in known.OPS), None)
        if name is None:
            pytest.skip(f"no library has {op}")
        try:
            libraries.load(name)
        except wb.DeviceUnavailableError as error:
            pytest.skip(str(error))
        return name

    def op(self, name):
        return functools.partial(getattr(wb.ops, name), device=self.device, impl=self.impl(name))


@functools.cache
def emulated_backend():
    library()
    return EmulatedBackend()


@pytest.fixture(
    params=["cpu", "portable", "neon-dot", "emulated", *(pytest.param(name, marks=GPU) for name in ("own", "library"))]
)
def target(request, monkeypatch):
    if request.param == "neon-dot":
        replace_the_cpu("neon-dot", monkeypatch)
        return Target("cpu")
    if request.param == "portable":
        monkeypatch.setitem(backends._backends, "cpu", variant_backend("portable"))
    if request.param == "emulated":
        monkeypatch.setitem(backends._backends, "cuda:0", emulated_backend())
    return Target("cpu" if request.param in ("cpu", "portable") else "cuda:0", request.param == "library")


@pytest.fixture(autouse=True)
def fresh_lab(monkeypatch):
    """No kernels left by other tests, and caches that are quickly flushed."""
    monkeypatch.setattr(kernels, "_registered", {})
    monkeypatch.setattr("workbench.backends.cpu.backend.cache_bytes", lambda: 2**18)
