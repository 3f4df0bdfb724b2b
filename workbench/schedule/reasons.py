"""Says why an op runs on the CPU although its placement uses a GPU."""

from ..opset import Attention, Embed, Linear, Op
from ..placement import Placement


def fallback_reason(op: Op, placement: Placement, tokens: int) -> str:
    if isinstance(op, Embed):
        return "the embedding stays on the CPU"
    if op.carried:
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
