"""What a device is, and how well an engine uses it. The field types are what a profile's file is checked against."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

REFERENCE_TYPE = "Q4_K"  # stands in for a weight type that has no rate of its own

Positive = Annotated[float, Field(ge=1e-9, le=2**50, strict=True)]
NotNegative = Annotated[float, Field(ge=0, le=2**50, strict=True)]
Share = Annotated[float, Field(ge=1e-9, le=1, strict=True)]
Count = Annotated[int, Field(ge=0, le=2**50)]
ThreadCount = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,3}$")]
# Turing includes Volta, Ampere all later ones. The GTX 16 series stands for all Turing cards without tensor cores.
Generation = Literal["Pascal", "GTX 16", "Turing", "Ampere"]


@dataclass(frozen=True)
class Device:
    """A CPU with its RAM, or a GPU."""

    name: str
    memory_bytes: Annotated[int, Field(ge=1, le=2**50)]
    read_gb_per_s: Positive  # that a plain read reaches
    matvec_gb_per_s: dict[str, Positive] = field(repr=False)  # our engine's, by weight type, with all cores
    matmul_gflop_per_s: dict[str, Positive] = field(repr=False)  # by weight type; only their ratios are used
    peak_gflop_per_s: Positive  # in 8-bit arithmetic
    cores: Count  # a CPU's performance cores, or a GPU's SMs; 0 if unknown
    generation: Generation = "Ampere"
    power_limited: bool = False  # a workstation or data-centre card, which cannot hold its boost clock in prefill
    reserved_bytes: Count = 0  # that a plan leaves to others, unless it is given a budget

    @property
    def spare_bytes(self) -> int:
        """The default budget."""
        return self.memory_bytes - self.reserved_bytes


@dataclass(frozen=True)
class LinkedGpu:
    device: Device
    link_gb_per_s: Positive  # of a copy from pinned memory


@dataclass(frozen=True)
class Efficiency:
    """How an engine does one kind of work.

    `bandwidth` is the share of a plain read's speed, and `compute` that of the peak FLOPs. For a matvec, and for
    filling a staging buffer, `compute` is relative to our own engine's rate, and can exceed 1. `type_rates.py` has
    the rates that llama.cpp's matvec on a CPU is relative to.
    """

    launch_us: NotNegative = 0.0
    bandwidth: Share = 1.0
    compute: Positive = 1.0


@dataclass(frozen=True)
class Spread:
    """Half the width of the range that holds 80% of measurements, as a logarithm, for each part of a pass."""

    gpu_decode: NotNegative
    host_decode: NotNegative  # the CPU and the link
    gpu_prefill: NotNegative
    host_prefill: NotNegative


@dataclass(frozen=True)
class EngineProfile:
    """One engine on one machine. `costs.py` names the kinds of work."""

    efficiencies: dict[str, Efficiency]
    spread: Spread
    runtime_bytes: Count = 0  # VRAM that is no buffer of the model: the CUDA context and the kernels
    # Where they were measured: by thread count, the factor on the CPU's times.
    decode_slowdown: dict[ThreadCount, Positive] = field(default_factory=dict)
    prefill_slowdown: dict[ThreadCount, Positive] = field(default_factory=dict)


DECODE_KINDS = ("matvec", "experts matvec", "attention", "recurrent")
PREFILL_KINDS = ("matmul", "experts matmul", "prefill attention", "prefill recurrent")
OP_KINDS = (*DECODE_KINDS, *PREFILL_KINDS, "other")
LINK_KINDS = ("link copy", "link weights", "link staging")
HOST_PASS = "host pass"


def kinds_of_work(has_gpu: bool) -> list[str]:
    """Return the names that an engine's efficiencies must cover."""
    names = [HOST_PASS, *(f"cpu {kind}" for kind in OP_KINDS)]
    return [*names, *(f"gpu {kind}" for kind in OP_KINDS), *LINK_KINDS] if has_gpu else names


def is_relative_to_our_rate(name: str) -> bool:
    return name.endswith(("matvec", "staging"))
