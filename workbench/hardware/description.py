"""Turns what people know of their machine into the facts that the cost model uses."""

import re
from dataclasses import dataclass

from ..common.units import GIB, MIB
from ..errors import WorkbenchError
from .cards import Card
from .facts import Device, Generation
from .type_rates import CORE_RATES, GPU_RATES

# What is taken for a fact that was not given: a common desktop.
ASSUMED = {"cores": 6, "memory": "DDR4-3200", "channels": 2, "ram": "32GiB"}

# The share of a data sheet's bandwidth that a plain read or copy reaches.
_GPU_READ_SHARE, _RAM_READ_SHARE, _LINK_COPY_SHARE = 0.94, 0.9, 0.84
_LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
_DESKTOP_BYTES = 768 * MIB  # windows and a browser
_DRIVER_SHARE = 0.02

# For each kind of RAM: the least, the most and the usual MT/s, and the newest PCIe that boards for it have.
_MEMORY_KINDS = {
    "DDR3": (800, 3200, 1600, 3),
    "DDR4": (1333, 5600, 3200, 4),
    "DDR5": (2000, 12800, 5600, 5),
    "LPDDR4": (1600, 4800, 4266, 4),
    "LPDDR5": (3200, 12800, 6400, 5),
}
_MEMORY = re.compile(r"(?P<kind>(?:LP)?DDR[345]|PC[345])[LX]?[\s_@-]*(?:(?P<rate>\d{3,6})\s*(?:MT/?S|MHZ)?)?")
_PCIE = re.compile(
    r"(?:PCI-?E|PCI EXPRESS)?\s*(?:GEN\s*)?(?:(?P<generation>[1-6])(?:[.,]0)?)?[\s,]*(?:[X×]\s*(?P<lanes>\d+))?"
)

# Shares of the peak at which our matmul runs. F32 stays off the tensor cores.
_GPU_MATMUL_SHARES = {"F32": 0.01, "F16": 0.23, "BF16": 0.23, "Q4_K": 0.32}
_CPU_MATMUL_SHARES = {"F32": 0.45, "F16": 0.6, "BF16": 0.6, "Q4_K": 0.7}
CORE_GFLOP_PER_S = 256.0  # 8-bit products with AVX2 at 4 GHz


@dataclass(frozen=True)
class Memory:
    kind: str
    megatransfers: int
    is_speed_assumed: bool

    def __str__(self) -> str:
        return f"{self.kind}-{self.megatransfers}"

    def sheet_gb_per_s(self, channels: int) -> float:
        """A channel is 64 bits wide."""
        return self.megatransfers * 8 * channels / 1e3


@dataclass(frozen=True)
class Link:
    generation: int
    lanes: int
    is_assumed: bool

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.lanes}"

    @property
    def copy_gb_per_s(self) -> float:
        return _LANE_GB_PER_S[self.generation] * self.lanes * _LINK_COPY_SHARE


def parse_memory(text: str) -> Memory:
    """Read `DDR4-3200`, `ddr5 6000 MT/s`, a module's `PC4-25600`, or the kind alone."""
    match = _MEMORY.fullmatch(_tidy(text))
    if not match:
        raise WorkbenchError(f"cannot read {text!r:.60} as memory; write it like DDR4-3200, and give its size as ram")
    kind = match["kind"].replace("PC", "DDR")
    least, most, usual, _ = _MEMORY_KINDS.get(kind, (0, 0, 0, 0))
    rate = int(match["rate"] or usual)
    if match["kind"].startswith("PC") and rate > most:  # a module's name gives MB/s
        rate //= 8
    if not least <= rate <= most or not rate:
        kinds = ", ".join(f"{name} ({low} to {high})" for name, (low, high, _, _) in _MEMORY_KINDS.items())
        raise WorkbenchError(f"there is no {text} memory; the kinds, with their MT/s, are {kinds}")
    return Memory(kind, rate, is_speed_assumed=not match["rate"])


def link_of(card: Card, slot: str | None, memory: Memory, is_first: bool = True) -> Link:
    """Return the slower of the card's and the slot's.

    An unknown slot is the best that boards for this RAM have; for a further card, four lanes of the chipset.
    """
    generation, lanes = _MEMORY_KINDS[memory.kind][3], 16
    if slot is None and not is_first:
        generation, lanes = max(generation - 1, 3), 4
    is_assumed = True
    if slot is not None:
        match = _PCIE.fullmatch(_tidy(slot))
        if not match or not match.lastgroup or int(match["lanes"] or 16) not in (1, 2, 4, 8, 16):
            raise WorkbenchError(f"cannot read {slot!r:.60} as a PCIe link; write it like 4.0x16 or 3.0x8")
        generation, lanes = int(match["generation"] or generation), int(match["lanes"] or lanes)
        is_assumed = not match["generation"]
    return Link(min(generation, card.pcie_generation), min(lanes, card.pcie_lanes), is_assumed)


def _tidy(text: object) -> str:
    return re.sub(r"[\u2010-\u2015]", "-", " ".join(str(text)[:100].upper().split()))


def generation_of(capability: float, has_tensor_cores: bool) -> Generation:
    if capability < 7:
        return "Pascal"
    if capability < 8:
        return "Turing" if has_tensor_cores else "GTX 16"
    return "Ampere"


def gpu_peak_gflop_per_s(sms: int, megahertz: float, generation: Generation) -> float:
    """Return the 8-bit rate of dp4a, or of the tensor cores as consumer cards have them."""
    per_clock = {"Pascal": 1024, "GTX 16": 512}.get(generation, 2048)
    return sms * megahertz * per_clock / 1e3


def described_gpu(card: Card) -> Device:
    generation = generation_of(card.capability, card.tensor_cores)
    peak = gpu_peak_gflop_per_s(card.sms, card.boost_mhz, generation)
    reserved = int(card.memory_bytes * _DRIVER_SHARE) + (0 if card.kind == "datacenter" else _DESKTOP_BYTES)
    return Device(
        name=card.name,
        memory_bytes=card.memory_bytes,
        read_gb_per_s=card.gb_per_s * _GPU_READ_SHARE,
        matvec_gb_per_s={dtype: rate * card.sms * card.boost_mhz / 1e3 for dtype, rate in GPU_RATES.items()},
        matmul_gflop_per_s={dtype: share * peak for dtype, share in _GPU_MATMUL_SHARES.items()},
        peak_gflop_per_s=peak,
        cores=card.sms,
        generation=generation,
        power_limited=card.kind in ("workstation", "datacenter"),
        reserved_bytes=min(reserved, card.memory_bytes // 2),
    )


def described_cpu(cores: int, memory: Memory, channels: int, ram_bytes: int) -> Device:
    peak = cores * CORE_GFLOP_PER_S
    return Device(
        name=f"{cores}-core CPU, {channels} x {memory}, {ram_bytes / GIB:.4g} GiB",
        memory_bytes=ram_bytes,
        read_gb_per_s=memory.sheet_gb_per_s(channels) * _RAM_READ_SHARE,
        matvec_gb_per_s={dtype: rate * cores for dtype, rate in CORE_RATES.items()},
        matmul_gflop_per_s={dtype: share * peak for dtype, share in _CPU_MATMUL_SHARES.items()},
        peak_gflop_per_s=peak,
        cores=cores,
    )
