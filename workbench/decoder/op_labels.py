"""What an op's records say of its place: how a GPU holds its weights, or why it runs on the CPU."""

from dataclasses import replace

from ..common.device_names import CPU
from ..model.widened import Widened
from ..opset import Attention, Embed, Linear, Op
from ..placement import Placement
from ..profile.labels import Label, op_label
from ..schedule import Schedule, Segment


def placed_label(op: Op, segment: Segment, schedule: Schedule, tokens: int) -> Label:
    label = op_label(op, segment.device, tokens)
    if segment.device != CPU:
        return replace(label, residency=_residency(op, segment))
    if schedule.gpu:
        return replace(label, reason=_reason_for_cpu(op, schedule.placement, tokens))
    return label


def _residency(op: Op, segment: Segment) -> str:
    """Return how the GPU holds the op's weights; nothing for an op without any."""
    if segment.naive:
        return "naive"
    if op in segment.streams:
        return "stream"
    for weight in op.weights:
        if isinstance(weight, Widened):
            return weight.dtype.lower()
    return "resident" if op.weights else ""


def _reason_for_cpu(op: Op, placement: Placement, tokens: int) -> str:
    """Say why an op runs on the CPU although its placement uses a GPU."""
    if isinstance(op, Embed):
        return "the embedding stays on the CPU"
    if op.cache_or_state:
        held = "KV cache" if isinstance(op, Attention) else "recurrent state"
        return f"its {held} is on the CPU ({'-nkvo' if placement.kv_on_cpu else '-ngl'})"
    if not op.weights:
        return "this makes the fewest crossings"
    reason = f"its weight is on the CPU ({'-ot' if placement.rule_for(op.weights[0].name) else '-ngl'})"
    if not isinstance(op, Linear):
        return reason
    if placement.offload_batch is None:
        return f"{reason} and offload is off"
    rows = op.inputs[0].rows(tokens)
    return f"{reason} and a batch of {rows} is below the offload threshold of {placement.offload_batch}"
