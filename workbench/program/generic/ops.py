"""Turns a block's tensors into ops that cost what it costs. They compute nothing that means anything."""

import re

from ...model import Tensor
from ...model.tensor import Blank
from ...opset import (
    AddToStreams,
    Attention,
    Combine,
    Convolution,
    Embed,
    Experts,
    HeadLinear,
    KVSpec,
    Linear,
    Map,
    MixStreams,
    Norm,
    Projection,
    RMSNorm,
    Rope,
    Rotation,
    Route,
    Routing,
    Scan,
    StateSpec,
    Value,
)
from ...opset.sparse import LLAMA_CPP_SCORES
from ..builder import OpList
from .caches import Kept
from .layers import MAX_WIDTH, Layers
from .tensors import EMBEDDING, TABLES, Sorted, is_matrix

_QUERIES = ("attn_q", "attn_q_a", "attn_q_a_norm", "attn_q_b")
_ATTENTION_OUTPUTS = ("attn_v_b", "attn_sub_norm", "attn_output_a", "attn_output_b", "attn_output", "attn_out")
_RECURRENT_INPUTS = ("ssm_in", "shortconv.in_proj", "attn_qkv_gate", "attn_qkv", "attn_q", "attn_k", "attn_v")
_RECURRENT_RATES = ("ssm_alpha", "ssm_beta", "ssm_ba", "ssm_beta_alpha")
_RECURRENT_OUTPUTS = ("ssm_out", "shortconv.out_proj")
_EXPERTS = re.compile(r"(\w{1,32}?)(?:_gate_up|_gate|_up|_down|)_((?:ch)?exps)\.weight")
_PLAIN_NAME = re.compile(r"[a-z0-9_.]{1,64}")  # only such a name of the head may go into a rule


class CostBuilder(OpList):
    """Takes each tensor once, where the usual order of a block has it. What is left follows at the block's end."""

    def __init__(self, layers: Layers, tensors: Sorted) -> None:
        super().__init__(last=len(layers.blocks) - 1)
        self._layers, self._tensors = layers, tensors
        self._left: dict[str, Tensor] = {}
        self._rotation = Rotation(Blank("rope.frequencies", "F32", (1,)), head_size=2, adjacent=False)
        self._experts_used = layers.each("expert_used_count")

    def forward(self, kept: list[Kept]) -> Value:
        """Emit the whole pass, and return its logits."""
        x = self._embedding()
        for layer, own in enumerate(kept):
            self.layer = layer
            self._left = dict(self._tensors.blocks.get(self._layers.blocks[layer], {}))
            x = self._block(x, own)
        self.layer = None
        self._left = {name: tensor for name, tensor in self._tensors.head.items() if _PLAIN_NAME.fullmatch(name)}
        output = self._left.pop("output.weight", None)
        if not x.last_only:
            x = Value(f"{x.name}.last", x.width, last_only=True, view_of=x)
        x = self._rest(self._norm(x, "output_norm"))
        return self._apply(x, "output", output) if output else self._map("Copy", "output", x)

    # Single ops.

    def _take(self, name: str) -> Tensor | None:
        return self._left.pop(f"{name}.weight", None)

    def _has(self, *names: str) -> bool:
        return any(f"{name}.weight" in self._left for name in names)

    def _weight_layer(self) -> int | None:
        """Return the layer that places this one's weights: itself, unless it repeats an earlier one's block."""
        return None if self.layer is None else self._layers.first_layers[self._layers.blocks[self.layer]]

    def _apply(self, x: Value, name: str, tensor: Tensor) -> Value:
        """Return `x` normalised by a norm's weight, or else multiplied by the tensor."""
        layer = self._weight_layer()
        if "norm" in name:
            width = min(x.width, self._layers.width) if tensor.size == self._layers.width else x.width
            return self.emit(RMSNorm, name, width, x, layer=layer, norm=Norm(tensor, 0.0))
        if len(tensor.shape) == 3:
            numbers = Blank(f"{name}.heads", "F32", tensor.shape[:1])
            return self.emit(
                HeadLinear, name, tensor.rows, x, layer=layer, projections=(Projection(tensor),), numbers=numbers
            )
        return self.emit(Linear, name, tensor.rows, x, layer=layer, projections=(self._projection(name, tensor),))

    def _projection(self, name: str, matrix: Tensor) -> Projection:
        return Projection(matrix, self._left.get(f"{name.removesuffix('.weight')}.bias"))

    def _chain(self, x: Value, *names: str) -> Value:
        """Return `x` after each of these tensors that the block has."""
        for name in names:
            if tensor := self._take(name):
                x = self._apply(x, name, tensor)
        return x

    def _norm(self, x: Value, *names: str) -> Value:
        """Return `x` after the first of these norms that the block has."""
        return self._chain(x, *[name for name in names if self._has(name)][:1])

    def _side_by_side(self, x: Value, *names: str) -> list[Value]:
        return [self._chain(x, name) for name in names if self._has(name)]

    def _map(self, function: str, name: str, *inputs: Value, width: int = 0) -> Value:
        return self.emit(Map, name, width or inputs[0].width, *inputs, layer=self._weight_layer(), function=function)

    def _cut(self, x: Value, name: str, width: int) -> Value:
        return self.splice(name, 1, (x, range(max(width, 1))))

    def _add(self, x: Value, change: Value) -> Value:
        return self._map("Add", "hidden", change, self.needed_onward(x), width=x.width)

    def _rest(self, x: Value) -> Value:
        """Return `x` after the matrices and norms that no usual part of a block took."""
        changed = x
        for name, tensor in self._left.items():
            if is_matrix(name, tensor) or ("norm" in name and name.endswith(".weight")):
                changed = self._apply(changed, name.removesuffix(".weight"), tensor)
                if name in ("hc_attn_up.weight", "hc_ffn_up.weight"):
                    changed = self._through_streams(x, changed)
            elif name.endswith("_scale.weight"):
                changed = self._map("Mul", "scaled", changed)
        self._left = {}
        return x if changed is x else self._add(x, changed)

    def _through_streams(self, x: Value, gates: Value) -> Value:
        """Return the hidden state after its streams have been mixed into one row, and that added back to them."""
        width, layer = self._layers.width or x.width, self._weight_layer()
        streams = max(x.width // width, 1)
        mixed = self.emit(MixStreams, "mixed", width, gates, x, layer=layer, streams=streams)
        return self.emit(AddToStreams, "streams", x.width, mixed, x, layer=layer, streams=streams)

    # The parts of a model.

    def _embedding(self) -> Value:
        layers, tensors = self._layers, self._layers.model.tensors
        tables = [tensors[name] for name in TABLES if name in tensors]
        rows = [self.emit(Embed, "embedding", table.columns, self.tokens, table=table) for table in tables]
        x = rows.pop(0) if EMBEDDING in tensors else self.tokens
        streams = layers.number("hyper_connection.count", most=MAX_WIDTH // max(layers.width, 1))
        if not layers.blocks:
            return x
        self.layer, self._left = 0, dict(self._tensors.before_blocks)
        x = self._rest(x)
        for row in rows:
            x = self._map("Add", "embedding", x, row)
        if streams > 1:  # the hidden state is this many side by side
            x = self._map("Copy", "streams", x, width=streams * x.width)
        return x

    def _block(self, x: Value, kept: Kept) -> Value:
        h, mixed = self._norm(x, "attn_norm"), []
        for name in ("hc_attn_fn", "hc_ffn_fn"):  # they weigh the streams of the hidden state
            self._chain(x, name)
        if kept.cache:
            mixed.append(self._attention(h, kept.cache, kept))
        if kept.states:
            mixed.append(self._recurrence(h, kept.states))
        for cache in kept.idle:  # a cache is held by being read, so this prices a little too much
            query = self._map("Copy", "query", h, width=cache.head_size)
            self.emit(Attention, "idle", 1, query, cache=cache, scale=1.0)
        if mixed and self._has("ffn_norm", "post_ffw_norm"):
            mixed[-1] = self._chain(mixed[-1], "post_attention_norm")
        for change in mixed:
            x = self._add(x, change)
        x = self.needed_onward(x)
        h = self._norm(x, "ffn_norm", "post_attention_norm") if mixed or self._has("ffn_norm") else h
        h = self.needed_onward(h)
        dense, shared = self._ffn(h, ""), self._ffn(h, "_shexp")
        if dense and self._has("post_ffw_norm_1"):
            dense = self._chain(dense, "post_ffw_norm_1")
        if shared:
            x = self._add(x, shared)
        changes = [change for change in (self._mixture(x, h), dense) if change]
        if len(changes) == 2:
            changes = [self._map("Add", "ffn_both", *changes)]
        if changes:
            x = self._add(x, self._chain(changes[0], "post_ffw_norm"))
        return self._rest(x)

    def _attention(self, x: Value, cache: KVSpec, kept: Kept) -> Value:
        assert self.layer is not None
        heads, is_owner = max(self._layers.heads[self.layer], 1), cache.layer == self.layer
        key_width, value_width = cache.kv_heads * cache.head_size, cache.kv_heads * cache.value_size
        if self._has("attn_qkv"):
            both = self._chain(x, "attn_qkv")
            q = self._cut(both, "attn_q", both.width - key_width - value_width)
            k, v = self._cut(both, "attn_k", key_width), self._cut(both, "attn_v", value_width)
        elif is_owner:
            k = self._chain(x, "attn_kv_a_mqa", "attn_kv")
            q = self._chain(x, *_QUERIES)
            k = self._chain(k, "attn_k")
            v = self._chain(x, "attn_v") if self._has("attn_v") else k
        else:
            q = k = v = self._chain(x, *_QUERIES)
            for name in ("attn_k", "attn_v", "attn_k_norm"):  # some files keep them
                self._take(name)
        gates = self._side_by_side(x, "attn_gate")
        if q.width == 2 * heads * cache.head_size:
            q, gate = self._cut(q, "q", q.width // 2), self._cut(q, "attention_gate", q.width // 2)
            gates.append(gate)
        q, k = self._chain(q, "attn_q_norm"), self._chain(k, "attn_k_norm")
        if self._has("attn_kv_a_norm"):
            q, k, v = self._through_latent(q, k, cache, heads)
        inputs = [self.emit(Rope, "q_rotated", heads * cache.head_size, q, rotation=self._rotation)]
        if is_owner:
            inputs.append(self.emit(Rope, "k_rotated", key_width, k, rotation=self._rotation))
        if is_owner and not cache.latent:
            inputs.append(v)
        mixed = self._attend(x, inputs, kept, heads)
        for gate in gates:
            mixed = self._map("SigmoidGate", "attention_gated", mixed, gate)
        return self._chain(self.needed_onward(mixed), *_ATTENTION_OUTPUTS)

    def _through_latent(self, q: Value, kv: Value, cache: KVSpec, heads: int) -> tuple[Value, Value, Value]:
        """Return Q, K and V, where keys and values come from one narrow vector."""
        rank = self._layers.number("attention.kv_lora_rank", most=MAX_WIDTH) or kv.width
        latent = self._chain(self._cut(kv, "latent", rank), "attn_kv_a_norm")
        if not self._has("attn_k_b"):
            both = self._chain(latent, "attn_kv_b")
            k = self._cut(both, "k", cache.kv_heads * cache.head_size)
            return q, k, k if cache.latent else self._cut(both, "v", cache.kv_heads * cache.value_size)
        self._take("attn_kv_b")  # some files keep it beside its two halves
        k = self._cut(latent, "k", cache.head_size)
        absorbed = self._chain(self._cut(q, "q_content", q.width), "attn_k_b")
        return self.splice("q", 1, (absorbed, range(absorbed.width)), (q, range(heads))), k, k

    def _attend(self, x: Value, inputs: list[Value], kept: Kept, heads: int) -> Value:
        architecture = self._layers.architecture
        scores = heads * architecture.scores_per_head + architecture.scores_beside
        if indexer := kept.indexer:
            index_heads = max(self._layers.number("attention.indexer.head_count"), 1)
            held = scores + index_heads * architecture.scores_per_index_head + LLAMA_CPP_SCORES
            query = self._map("Copy", "indexer_query", x, width=index_heads * indexer.head_size)
            self.emit(Attention, "indexed", index_heads, query, cache=indexer, scale=1.0, held_scores=held)
        mixed = x
        for cache in filter(None, (kept.cache, kept.compressed)):
            held = scores + LLAMA_CPP_SCORES if cache is kept.compressed else scores
            width = max(heads * cache.value_size, 1)
            mixed = self.emit(Attention, "attention", width, *inputs, cache=cache, scale=1.0, held_scores=held)
        return mixed

    def _recurrence(self, x: Value, states: list[StateSpec]) -> Value:
        mixed, *others = self._side_by_side(x, *_RECURRENT_INPUTS) or [x]
        gates = self._side_by_side(x, "attn_gate")
        others += self._side_by_side(x, *_RECURRENT_RATES)
        taps = self._take("ssm_conv1d") or self._take("shortconv.conv") or self._take("ssm_conv1d_q")
        if taps and len(states) > 1:
            mixed = self.emit(Convolution, "convolved", mixed.width, mixed, taps=taps, state=states[0])
            states = states[1:]
        outputs = [self._left.get(f"{name}.weight") for name in (*_RECURRENT_OUTPUTS, "attn_output")]
        width = next((tensor.columns for tensor in outputs if tensor), x.width)
        state = StateSpec(self.full_name("state"), self.layer, sum(state.size for state in states))
        mixed = self.emit(Scan, "recalled", width, mixed, *others, state=state, is_mamba="ssm_d" in self._left)
        mixed = self._chain(self.needed_onward(mixed), "ssm_norm")
        for gate in gates:
            mixed = self._map("SwiGLU", "ssm_gated", self.needed_onward(gate), mixed)
        return self._chain(mixed, *_RECURRENT_OUTPUTS, "attn_output")

    def _ffn(self, x: Value, suffix: str) -> Value | None:
        weights = self._side_by_side(x, f"ffn_gate_inp{suffix}") if suffix else []
        sides = self._side_by_side(x, f"ffn_gate{suffix}", f"ffn_up{suffix}", f"ffn_gate_up{suffix}")[:2]
        if not sides:
            return None
        down = self._left.get(f"ffn_down{suffix}.weight")
        hidden = self._map(
            "SwiGLU" if len(sides) == 2 else "SiLU", "ffn_hidden", *sides, width=down.columns if down else 0
        )
        result = self._chain(hidden, "ffn_sub_norm", f"ffn_down{suffix}")
        return self._map("SigmoidGate", "shared_gated", result, *weights) if weights else result

    def _mixture(self, x: Value, h: Value) -> Value | None:
        """Return the sum of the chosen experts, of each set of them that the block has."""
        sets: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._left.items():
            if len(tensor.shape) == 3 and (match := _EXPERTS.fullmatch(name)):
                sets.setdefault(match[1] + match[2], {})[name] = tensor
        if not sets:
            return None
        logits = self._chain(h, "ffn_gate_inp", "ffn_router_norm", "ffn_router_fc1", "ffn_router_fc2", "ffn_router_out")
        if self._has("pre_ffw_norm_2"):
            h = self._chain(x, "pre_ffw_norm_2")
        h = self._chain(h, "ffn_latent_down", "ffn_routed_down")
        total, *others = [self._experts(h, logits, matrices) for matrices in sets.values()]
        for other in others:
            total = self._map("Add", "ffn_combined", other, total)
        return self._chain(total, "ffn_routed_norm", "ffn_latent_up", "ffn_routed_up", "post_ffw_norm_2")

    def _experts(self, x: Value, logits: Value, matrices: dict[str, Tensor]) -> Value:
        routing, layer = self._routing(x, matrices), self._weight_layer()
        routed = self.emit(Route, "routed", routing.row_width, x, logits, layer=layer, routing=routing)

        def multiplied(name: str, *inputs: Value) -> Value:
            matrix = self._left.pop(name)
            width = routing.used * matrix.rows // routing.experts
            projections = (self._projection(name, matrix),)
            return self.emit(
                Experts, name, width, *inputs, routed, layer=layer, projections=projections, routing=routing
            )

        downs = [name for name in matrices if "_down_" in name]
        sides = [multiplied(name) for name in sorted(matrices) if name not in downs] or [routed]
        if any("_gate_up_" in name for name in matrices):
            sides = [self._cut(sides[0], side, sides[0].width // 2) for side in ("ffn_gate_exps", "ffn_up_exps")]
        slots = self._map("SwiGLU" if len(sides) == 2 else "SiLU", "ffn_hidden_exps", *sides)
        for name in downs:
            slots = multiplied(name, slots)
        return self.emit(Combine, "ffn_combined", x.width, slots, routed, layer=layer, routing=routing)

    def _routing(self, x: Value, matrices: dict[str, Tensor]) -> Routing:
        assert self.layer is not None
        layers = self._layers
        counts = {matrix.shape[0] for matrix in matrices.values()}
        if len(counts) > 1:
            raise layers.metadata.error(f"the tensors of block {self.layer} differ in their number of experts")
        experts, used = counts.pop(), self._experts_used[self.layer]
        if "attn_v_exps.weight" in matrices:
            used = layers.number("attention.value_expert_used_count")
        if not used:
            layers.assume("the file does not say how many experts a token uses, so all are priced")
        return Routing(self.full_name("expert use"), self.layer, x.width, experts, min(used or experts, experts))
