"""The pieces of a model other than attention: feed-forward networks, experts and the head."""

from typing import Any

import numpy as np

from ..model import Tensor
from ..opset import Combine, Experts, Linear, Projection, Route, Routing, Value
from ..opset.limits import MAX_EXPERTS
from ..opset.reference import GATES
from .builder import Builder

_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func
LOOKUP = ".lookup"  # ends the name of experts that only look up a number for each slot
_LOOKUP_COLUMNS = 32


def gated_ffn(b: Builder, x: Value, gate: str = "SwiGLU") -> Value:
    assert b.layer is not None
    return _ffn(b, x, b.config.block_ffn_widths[b.layer], gate, "")


def merged_ffn(b: Builder, x: Value) -> Value:
    """A gated network whose `ffn_up` has the gate's rows before its own."""
    assert b.layer is not None
    width = b.config.block_ffn_widths[b.layer]
    sides = b.split(b.linear(x, "ffn_up", 2 * width), 1, ffn_gate_half=width, ffn_up_half=width)
    return b.linear(b.map("SwiGLU", "ffn_hidden", *sides), "ffn_down", x.width)


def shared_expert(b: Builder, x: Value, width: int) -> Value:
    return _ffn(b, x, width, "SwiGLU", "_shexp")


def _ffn(b: Builder, x: Value, width: int, gate: str, suffix: str) -> Value:
    sides = (b.linear(x, f"ffn_{side}{suffix}", width) for side in ("gate", "up"))
    return b.linear(b.map(gate, f"ffn_hidden{suffix}", *sides), f"ffn_down{suffix}", x.width)


def router(b: Builder, x: Value, experts: int = 0) -> Value:
    """Return the logits of this many experts, by default the file's count."""
    experts = experts or b.config.experts
    if not experts:
        raise b.metadata.error(f"{b.key('expert_count')} must be 1 or more")
    if experts > MAX_EXPERTS:
        raise b.refusal(f"{experts} experts (the limit is {MAX_EXPERTS})")
    # Not `b.linear`: a router's `.scale` is no factor of its matrix.
    return b.emit(Linear, "ffn_gate_inp", experts, x, projections=(b.projection("ffn_gate_inp", experts, x.width),))


def uses_sigmoid(b: Builder, default: bool) -> bool:
    """Return whether the router's scores are the sigmoid of its logits, and not their softmax."""
    gating = b.integer("expert_gating_func", 0, least=0)
    if gating not in (0, _SOFTMAX, _SIGMOID):
        raise b.refusal(f"expert_gating_func {gating}")
    return gating == _SIGMOID if gating else default


def expert_width(b: Builder) -> int:
    """Return the hidden width of each of the block's experts."""
    assert b.layer is not None
    c = b.config
    if stated := c.block_expert_widths[b.layer]:
        return stated
    # The FFN's width is then that of one expert, or in the Qwen families that of all the chosen ones.
    ffn_width, down = c.block_ffn_widths[b.layer], b.stored("ffn_down_exps.weight")
    return down.columns if down and down.columns == ffn_width // c.experts_used else ffn_width


def mixture_of_experts(b: Builder, x: Value, logits: Value, gate: str = "SwiGLU", **choice: Any) -> Value:
    """Gated experts, with the file's counts and widths. `choice` is as for `routed_experts`."""
    c, width, summed = b.config, expert_width(b), _summed_experts(b)
    if b.stored("ffn_up_exps.weight") and not any("ffn_gate_exps." in name for name in b.model.tensors):
        raise b.refusal("experts that have no gate (ffn_gate_exps)")
    routing = Routing(b.full_name("expert use"), b.layer, x.width, c.experts, c.experts_used)
    return routed_experts(b, x, logits, routing, width, gate, summed, **choice)


def routed_experts(
    b: Builder, x: Value, logits: Value, routing: Routing, width: int, function: str, summed: int = 0, **choice: Any
) -> Value:
    """Return the weighted sum of the chosen experts, or of the best `summed` of them.

    They have a gate matrix if `function` is a gate. `choice` is fields of Route, beside those that the file
    gives in the same way for every architecture.
    """
    first_rows = {"ffn_gate_exps": width, "ffn_up_exps": width} if function in GATES else {"ffn_up_exps": width}
    if merged := function in GATES and b.has("ffn_gate_up_exps.weight"):
        first_rows = {"ffn_gate_up_exps": 2 * width}
    scales = {name: b.optional_vector(f"{name}.scale", routing.experts) for name in (*first_rows, "ffn_down_exps")}

    # The down projection's scales go into the weights of the sum.
    usual = {"scale": b.real("expert_weights_scale", 0.0) or 1.0, "expert_scales": scales["ffn_down_exps"]}
    settings = usual | _groups(b, routing) | choice
    routed = b.emit(Route, "routed", routing.row_width, x, logits, routing=routing, **settings)
    factors = {name: _of_chosen(b, name, scale, routed, routing) for name in first_rows if (scale := scales[name])}

    def experts(name: str, rows: int, columns: int, *inputs: Value) -> Value:
        projection = b.before_scaling(b.projection(name, routing.experts, rows, columns), scales[name])
        y = b.emit(Experts, name, routing.used * rows, *inputs, routed, projections=(projection,), routing=routing)
        return b.map("Mul", f"{name}_scaled", y, factors[name]) if name in factors else y

    sides = [experts(name, rows, x.width) for name, rows in first_rows.items()]
    if merged:
        sides = b.split(sides[0], routing.used, ffn_gate_exps=width, ffn_up_exps=width)
    slots = experts("ffn_down_exps", x.width, width, b.map(function, "ffn_hidden_exps", *sides))
    if 0 < summed < routing.used:
        slots = b.splice("ffn_best_exps", 1, (slots, range(summed * x.width)))
    return b.emit(Combine, "ffn_combined", x.width, slots, routed, routing=routing)


def _summed_experts(b: Builder) -> int:
    """Return the block's own count. llama.cpp chooses and weighs the first block's count, and sums this many."""
    assert b.layer is not None
    counts = b.config.block_experts_used
    if not counts[b.layer]:
        raise b.metadata.error(f"{b.key('expert_used_count')} is 0 in block {b.layer}, which has experts")
    if next(count for count in counts if count) < max(counts):
        raise b.refusal("more experts used in a later block than in the first (expert_used_count)")
    return counts[b.layer]


def _of_chosen(b: Builder, name: str, values: Tensor, routed: Value, routing: Routing) -> Value:
    """Return the number in `values` of each slot's expert, as the bias of experts whose one short row is zero."""
    zeros = b.made(name + LOOKUP, np.zeros((routing.experts, 1, min(routing.width, _LOOKUP_COLUMNS))))
    projection = Projection(zeros, values.reshaped((routing.experts, 1)))
    return b.emit(Experts, f"{name}_scales", routing.used, routed, projections=(projection,), routing=routing)


def _groups(b: Builder, routing: Routing) -> dict[str, int]:
    experts, chosen = routing.experts, routing.used
    if (groups := b.integer("expert_group_count", 0, least=0)) <= 1:
        return {}
    used = b.integer("expert_group_used_count", most=groups)
    if experts % groups or experts // groups * used < chosen:
        raise b.metadata.error(f"{chosen} of {experts} experts cannot come from {used} of {groups} groups")
    return {"groups": groups, "groups_used": used}


def head(b: Builder, x: Value) -> Value:
    return logits_of(b, b.rms_norm(x, "output_norm"))


def logits_of(b: Builder, x: Value) -> Value:
    vocab = b.config.vocab_size
    b.ignore("cls.", "dense_2.", "dense_3.")  # heads that classify or embed a text
    if b.model.architecture == "qwen3vl" and (stored := b.stored("output.weight")) and stored.rows < vocab:
        raise b.refusal("a head for only a part of the vocabulary (output.weight)")
    if b.has("output.weight"):
        return b.linear(x, "output", vocab)
    tied = Projection(b.tensor("token_embd.weight", vocab, x.width), b.optional_vector("output.bias", vocab))
    return b.emit(Linear, "output", vocab, x, projections=(tied,))
