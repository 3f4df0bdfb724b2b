"""What llama.cpp allocates for a schedule."""

from dataclasses import replace

from ..common.device_names import CPU
from ..common.units import KIB, MIB
from ..opset import Attention
from ..schedule import Buffer, Schedule
from .compute_buffer import ComputeBuffer, has_all_layers, is_regular
from .expert_cache import pools_by_layer

RUNTIME_ON_H200 = 570 * MIB  # the CUDA context and the kernels, for a machine that does not say

_GRAPH_BYTES = 128 * KIB
_GRAPHS_OF_CACHED_BLOCK = 4  # further ones, at most: those with a CPU share
GAPS = "gaps in the compute buffer"  # an allowance, which is seldom needed in full
LATE_BUFFERS = ("kernel pool", "CUDA graphs")  # they come with the first requests; --fit and the log count neither


def llama_cpp_buffers(schedule: Schedule, batch_logits: bool = True) -> list[Buffer]:
    """Return its weights, caches and scratch on each device, without the CUDA context.

    llama-bench and older servers keep room for `batch_logits`, those of every token in a chunk.
    """
    if schedule.program.loaded:
        caches = [buffer for device in schedule.devices for buffer in schedule.cache_buffers(device)]
        buffers = _loaded_weights(schedule) + caches
    else:
        buffers = [_by_its_own_name(buffer, schedule) for buffer in schedule.buffers() if buffer.kind != "scratch"]
    for device in schedule.devices:
        scratch = _scratch(schedule, device, batch_logits)
        buffers += [Buffer(device, "scratch", None, name, size) for name, size in scratch.items()]
    if schedule.placement.moe_cache_mib:
        for pool in dict.fromkeys(pools_by_layer(schedule.program, schedule.placement).values()):
            buffers.append(Buffer(pool.gpu, "expert cache", None, f"{pool.slots:,} slots", pool.nbytes))
    return buffers


def is_pipelined(schedule: Schedule) -> bool:
    """Return whether llama.cpp has several GPUs work on a prompt's chunks at once."""
    placement = schedule.placement
    is_whole = has_all_layers(placement, schedule.program.blocks)
    is_plain = not (placement.rules or placement.kv_on_cpu or placement.moe_cache_mib)
    return len(placement.layer_gpus) > 1 and is_whole and is_plain


def refused_cache_types(schedule: Schedule) -> str | None:
    """Return why llama.cpp does not start with this schedule's cache types, if it does not."""
    types = schedule.placement.kv_types
    if not any(isinstance(op, Attention) and op.cache.latent and op.cache.value_size for op in schedule.program.ops):
        return None
    if "f8_e4m3" in types:
        return "a latent cache cannot be f8_e4m3"
    return "a latent cache needs the same type for keys and values" if types[0] != types[1] else None


def _by_its_own_name(buffer: Buffer, schedule: Schedule) -> Buffer:
    """Our engine keeps the biases of experts beside their matrices, and llama.cpp does not."""
    if not buffer.name.endswith("_exps.bias"):
        return buffer
    return replace(buffer, device=schedule.placement.tensor_device(buffer.name, buffer.layer, schedule.program.blocks))


def _loaded_weights(schedule: Schedule) -> list[Buffer]:
    """Return a cost-only program's tensors, each on the device that its own name gives it, and once on each."""
    placement, buffers = schedule.placement, {}
    for tensor, layer, on_host in schedule.program.loaded:
        rule = placement.rule_for(tensor.name)
        device = rule.device if rule else CPU if on_host else placement.layer_device(layer, schedule.program.blocks)
        buffers[device, tensor.name] = Buffer(device, "weight", layer, tensor.name, tensor.nbytes)
    return list(buffers.values())


def _scratch(schedule: Schedule, device: str, batch_logits: bool) -> dict[str, int]:
    """Of several GPUs, the first takes the offloaded ops."""
    placement = schedule.placement
    is_first = device == placement.gpu or len(schedule.gpus) == 1
    offloads = placement.offload_batch is not None and device != CPU and is_first
    compute = ComputeBuffer(schedule, schedule.variants[-1].batch, offloads)
    needs = [
        compute.needed_by(op, segment.device == device)
        for segment in schedule.segments
        if device == CPU or segment.device in (device, CPU)
        for op in segment.ops
        if batch_logits or not op.outputs[0].last_only
    ]
    peak = max(needs, default=0)
    if device == CPU:
        return {"compute buffer": peak}
    if is_pipelined(schedule):
        peak += compute.pipeline_bytes
    graphs = _graph_count(schedule, device, offloads)
    gaps = compute.gap_bytes(not batch_logits and is_regular(placement, schedule.program.blocks))
    return {"compute buffer": peak, GAPS: gaps, "kernel pool": compute.pool_bytes, "CUDA graphs": _GRAPH_BYTES * graphs}


def _graph_count(schedule: Schedule, gpu: str, offloads: bool) -> int:
    """One for each run of ops on the GPU. An offloaded weight begins a run, and a server keeps two kinds of chunk."""
    decode_runs = prefill_runs = sum(segment.device == gpu for segment in schedule.segments)
    if offloads and schedule.offloaded:
        prefill_runs = len(schedule.tensors(CPU)) + len(schedule.caches(CPU))
    pools = pools_by_layer(schedule.program, schedule.placement).values() if schedule.placement.moe_cache_mib else ()
    return decode_runs + 2 * prefill_runs + _GRAPHS_OF_CACHED_BLOCK * sum(pool.gpu == gpu for pool in pools)
