"""Migrates machine profiles of format 1, which priced work as a plain sum of calls, MB and GFLOP.

Each kind of work gets the efficiencies at which a typical op of that kind costs what it did.
"""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ..common.engines import LLAMA_CPP, WORKBENCH
from ..common.units import MIB
from .defaults import CALIBRATED_SPREAD, WORKBENCH_EFFICIENCIES
from .demands import STAGING_GB_PER_S, Demand, efficiency_for
from .description import CORE_GFLOP_PER_S
from .facts import REFERENCE_TYPE, Count, Device, Efficiency, EngineProfile, NotNegative, Positive, ThreadCount
from .type_rates import cpu_for_llama_cpp

_WEIGHTS_PER_BYTE = 1 / 0.5625  # of the reference type
# The GFLOP of a typical op for each MB that it moves, on the CPU and on the GPU.
_TYPICAL_GFLOP = {
    "matmul": (2 * 128 * _WEIGHTS_PER_BYTE / 1e3, 2 * 512 * _WEIGHTS_PER_BYTE / 1e3),
    "experts matmul": (2 * 32 * _WEIGHTS_PER_BYTE / 1e3, 2 * 64 * _WEIGHTS_PER_BYTE / 1e3),
    "attention": (0.005, 0.005),
    "prefill attention": (0.1, 0.5),
}
_PADDING_OF_EXPERT_TILES = 2  # at that size, on the GPU
_MATMUL_SHARE_OF_GPU_PEAK = 0.32
_LLAMA_CPP_LAUNCHES_IN_A_BLOCK = 19  # format 1 counted our own five, and the merging of attention
_LAUNCHES_OF_A_GPU_MATVEC = 1.25  # half of a block's begin with a norm
_USUAL_BANDWIDTH_SHARE = 0.85
_CALLS = ("matvec", "experts matvec", "matmul", "attention", "attention ramp", "prefill attention", "op")
_SIZES = ("matvec MB", "op MB", *(f"{kind} {unit}" for kind in _TYPICAL_GFLOP for unit in ("MB", "GFLOP")))
_LINK = ("link copy", "link copy MB", "link stream MB")


class _Device(BaseModel):
    name: str
    memory_bytes: Annotated[int, Field(ge=1, le=2**50)]
    read_gb_per_s: Positive
    matvec_gb_per_s: dict[str, Positive]
    matmul_gflop_per_s: dict[str, Positive]


class _Prices(BaseModel):
    us: dict[str, NotNegative]
    decode_slowdown: dict[ThreadCount, Positive]
    prefill_slowdown: dict[ThreadCount, Positive]
    runtime_bytes: Count


class _Profile(BaseModel):
    cpu: _Device
    gpu: _Device | None
    engines: dict[str, _Prices]


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored profile in format 2. Raises a ValueError for one that is incomplete."""
    old = _Profile.model_validate(stored)
    _check_complete(old)
    own = old.engines[WORKBENCH]
    cores = max(map(int, own.decode_slowdown))
    cpu_peak = max(cores * CORE_GFLOP_PER_S, *old.cpu.matmul_gflop_per_s.values())
    devices = {"cpu": Device(**old.cpu.model_dump(), peak_gflop_per_s=cpu_peak, cores=cores)}
    link_gb_per_s = None
    if old.gpu:
        gpu_peak = old.gpu.matmul_gflop_per_s[REFERENCE_TYPE] / _MATMUL_SHARE_OF_GPU_PEAK
        devices["gpu"] = Device(**old.gpu.model_dump(), peak_gflop_per_s=gpu_peak, cores=0, reserved_bytes=128 * MIB)
        link_gb_per_s = 1e3 / own.us["link copy MB"]
    engines = {name: asdict(_engine(name, prices, devices)) for name, prices in old.engines.items()}
    facts = {side: asdict(device) for side, device in devices.items()}
    return stored | facts | {"engines": engines, "link_gb_per_s": link_gb_per_s}


def _check_complete(old: _Profile) -> None:
    if WORKBENCH not in old.engines:
        raise ValueError(f"{WORKBENCH!r} is missing")
    devices = {"cpu": old.cpu} | ({"gpu": old.gpu} if old.gpu else {})
    for device in devices.values():
        if REFERENCE_TYPE not in device.matvec_gb_per_s.keys() & device.matmul_gflop_per_s.keys():
            raise ValueError(f"{REFERENCE_TYPE!r} is missing")
    needed = ["host pass", *(f"{side} {term}" for side in devices for term in (*_CALLS, *_SIZES))]
    never_free = [f"{side} {term}" for side in devices for term in ("matvec MB", "op MB")]
    if old.gpu:
        needed += _LINK
        never_free += _LINK[1:]
    for engine, prices in old.engines.items():
        for term in needed:
            if term not in prices.us or (term in never_free and not prices.us[term]):
                raise ValueError(f"{term!r} is missing for {engine}")
        if not old.gpu and "gpu matvec" in prices.us:
            raise ValueError("it has figures for a GPU, but no GPU")
        if not prices.decode_slowdown or not prices.prefill_slowdown:
            raise ValueError(f"it has no thread counts for {engine}")


def _engine(name: str, prices: _Prices, devices: dict[str, Device]) -> EngineProfile:
    if name == LLAMA_CPP:
        devices = devices | {"cpu": cpu_for_llama_cpp(devices["cpu"])}
    efficiencies = {"host pass": Efficiency(prices.us["host pass"])}
    for side, device in devices.items():
        us = {term.removeprefix(f"{side} "): price for term, price in prices.us.items() if term.startswith(side)}
        launches = _launch_us(us, side, name)
        for kind, efficiency in _shares(us, side, device).items():
            efficiencies[f"{side} {kind}"] = Efficiency(launches[kind], efficiency.bandwidth, efficiency.compute)
    if "gpu" in devices:
        staging = Demand("link staging", 0, 1e3 / devices["cpu"].read_gb_per_s, 1e3 / STAGING_GB_PER_S)
        efficiencies |= {
            "link copy": Efficiency(prices.us["link copy"]),
            "link weights": Efficiency(),
            "link staging": efficiency_for(staging, prices.us["link stream MB"] - prices.us["link copy MB"], 1),
        }
    return EngineProfile(
        efficiencies, CALIBRATED_SPREAD, prices.runtime_bytes, prices.decode_slowdown, prices.prefill_slowdown
    )


def _shares(us: dict[str, float], side: str, device: Device) -> dict[str, Efficiency]:
    """Return the shares of bandwidth and compute for each kind, from the old time of one MB of it."""
    memory_us = 1e3 / device.read_gb_per_s
    matvec = Demand("matvec", 0, memory_us, 1e3 / device.matvec_gb_per_s[REFERENCE_TYPE])
    shares = dict.fromkeys(
        ["matvec", "experts matvec"], efficiency_for(matvec, us["matvec MB"], _USUAL_BANDWIDTH_SHARE)
    )
    for kind, (on_cpu, on_gpu) in _TYPICAL_GFLOP.items():
        gigaflops = on_cpu if side == "cpu" else on_gpu
        padding = _PADDING_OF_EXPERT_TILES if (side, kind) == ("gpu", "experts matmul") else 1
        demand = Demand(kind, 0, memory_us, padding * gigaflops * 1e6 / device.peak_gflop_per_s)
        old_us = us[f"{kind} MB"] + gigaflops * us[f"{kind} GFLOP"]
        shares[kind] = efficiency_for(demand, old_us, _USUAL_BANDWIDTH_SHARE)
    # It had no prices for these but their bytes.
    for kind in ("recurrent", "prefill recurrent", "other"):
        shares[kind] = WORKBENCH_EFFICIENCIES[f"{side} {kind}"]
    return shares


def _launch_us(us: dict[str, float], side: str, engine: str) -> dict[str, float]:
    launches = {
        "matvec": us["matvec"] / (_LAUNCHES_OF_A_GPU_MATVEC if side == "gpu" else 1),
        "experts matvec": us["experts matvec"],
        "matmul": us["matmul"],
        "experts matmul": us["matmul"],
        "attention": (us["attention"] + us["attention ramp"]) / (2 if side == "gpu" else 1),
        "prefill attention": us["prefill attention"],
        "recurrent": us["op"],
        "prefill recurrent": us["op"],
        "other": us["op"],
    }
    if engine != LLAMA_CPP:
        return launches
    if side == "cpu":  # its small ops were part of their neighbours' price
        return launches | {"other": 0.0}
    block_us = 4 * us["matvec"] + us["attention"] + us["attention ramp"]
    return dict.fromkeys(launches, block_us / _LLAMA_CPP_LAUNCHES_IN_A_BLOCK)
