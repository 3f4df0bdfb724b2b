"""What a record says about the work it timed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..common.device_names import CPU, device_kind
from ..model import Tensor
from ..opset import Attention, Op

OWN = "own"  # the workbench's kernels, as against a library's or a user's
BY_KERNEL = "kernel"  # the `impl` of a transfer that a kernel makes, so that the driver sees no copy
MISSED_EXPERT, ADMITTED_EXPERT = "missed expert", "admitted expert"  # kinds of transfer
WAIT_FOR_CPU, WAIT_FOR_GPU = "Wait for CPU", "Wait for GPU"
PREFETCH = "Prefetch experts"  # which the CPU does while it waits for the GPU
_UNBOUNDED = 2**31


@dataclass(frozen=True)
class Label:
    name: str  # of the NVTX range
    category: str  # "op" or "transfer"
    device: str
    layer: int | None = None
    op: str = ""
    role: str = ""  # what the op does in the model: its weights, without their layer
    tensor: str = ""
    dtype: str = ""
    impl: str = ""
    residency: str = ""
    reason: str = ""  # for running on the CPU beside a GPU
    direction: str = ""
    kind: str = ""
    copies: int = 0
    bytes: int = 0  # at position 0
    bytes_per_position: int = 0
    flops: int = 0
    flops_per_position: int = 0
    last_position: int = _UNBOUNDED  # beyond which the cost stays the same, as with a sliding window
    source: str = ""  # a transfer's two ends; `device` is the GPU whose link it crosses
    target: str = ""
    awaited: bool = False  # a transfer that begins once the GPU has waited for the CPU
    # Where only the pass shows how much work there was, the figures above are for `counted_of` units, and the pass's
    # count number `counter` says how many there were.
    counter: int = -1
    counted_of: int = 1
    byte_counter: int = -1  # the count that is `bytes`, where the units differ in size


def op_label(op: Op, device: str, tokens: int) -> Label:
    nbytes, flops = op.bytes_moved(tokens, 0), op.flops(tokens, 0)
    lookback = op.lookback
    reach = lookback or 1  # costs grow evenly up to here; for a chunk in a window, FLOPs only nearly so
    return Label(
        name=f"Hybrid{op.name}/{device_kind(device)}",
        category="op",
        device=device,
        layer=op.layer,
        op=op.name,
        role=role_of(op.name, op.weights),
        impl=OWN,
        tensor="+".join(weight.name for weight in op.weights),
        dtype="+".join(dict.fromkeys(op.cache.types)).upper()
        if isinstance(op, Attention)
        else "+".join(dict.fromkeys(w.dtype for w in op.weights)) or "F32",
        bytes=nbytes,
        bytes_per_position=(op.bytes_moved(tokens, reach) - nbytes) // reach,
        flops=flops,
        flops_per_position=(op.flops(tokens, reach) - flops) // reach,
        last_position=_UNBOUNDED if lookback is None else lookback,
    )


def transfer_label(
    direction: str, kind: str, device: str, nbytes: int, layer: int | None = None, copies: int = 1
) -> Label:
    source, target = (CPU, device) if direction == "h2d" else (device, CPU)
    return Label(
        name=f"Transfer/{direction.upper()}",
        category="transfer",
        device=device,
        layer=layer,
        direction=direction,
        kind=kind,
        copies=copies,
        bytes=nbytes,
        source=source,
        target=target,
    )


def naming_gpus(label: Label) -> Label:
    """Return the label for a pass over several GPUs: `HybridLinear/GPU cuda:1`, `Transfer/D2H cuda:0 to cuda:1`."""
    if label.category == "transfer":
        return replace(label, name=f"{label.name} {label.source} to {label.target}")
    return label if label.device == CPU else replace(label, name=f"{label.name} {label.device}")


def segment_name(device: str, names_gpu: bool) -> str:
    """Return the name of the range around ops that are launched together."""
    name = f"Segment/{device_kind(device)}"
    return f"{name} {device}" if names_gpu and device != CPU else name


def role_of(op: str, weights: Sequence[Tensor]) -> str:
    """`attn_q+k+v` for the weights blk.N.attn_q.weight, blk.N.attn_k.weight and blk.N.attn_v.weight."""
    if op.startswith("Embed"):
        return "embedding"
    if not weights:
        return op.removesuffix("+Add").rpartition("+")[2].lower()
    first, *others = (re.sub(r"^blk\.\d+\.|\.weight$", "", weight.name) for weight in weights)
    if first == "token_embd":
        return "output"
    suffix = next((end for end in ("_exps", "_shexp") if first.endswith(end)), "")
    names = [first, *(name.removeprefix(first.partition("_")[0] + "_") for name in others)]
    return "+".join(name.removesuffix(suffix) for name in names) + suffix
