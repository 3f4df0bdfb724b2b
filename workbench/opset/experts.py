"""The ops of a mixture of experts: choose, multiply, combine.

A slot is one of a token's choices. Route packs a token's activation, its expert numbers and their weights
into one row, so that experts on another device cost a single copy each way.
"""

from dataclasses import dataclass

import numpy as np

from ..common.units import round_up
from ..model.tensor import Tensor
from . import reference
from .definitions import Caches, Linear, Op
from .operands import Norm

_SMALLEST_TILE = 64  # slots, of either back end

# With an expert cache, both devices run a block's Experts and Combine, and each takes its `share` of the slots.
CACHED, MISSED = "cached", "missed"


def most_slot_groups(slots: int, experts: int) -> int:
    """How many tiles the slots can take when they are sorted by expert."""
    return min(slots, experts) + slots // _SMALLEST_TILE


@dataclass(frozen=True)
class Routing:
    """A routed row is `width` activations, `used` expert numbers, and their `used` weights, all float32."""

    name: str
    layer: int | None
    width: int
    experts: int
    used: int

    @property
    def row_width(self) -> int:
        return round_up(self.width + 2 * self.used, 4)

    def chosen(self, routed: np.ndarray) -> np.ndarray:
        return routed[:, self.width : self.width + self.used].astype(int)

    def shares(self, routed: np.ndarray) -> np.ndarray:
        return routed[:, self.width + self.used : self.width + 2 * self.used]


@dataclass(frozen=True, kw_only=True, eq=False)
class Route(Op):
    """From an activation and the router's logits: the best experts, and their weights.

    Scores are the softmax or the sigmoid of the logits. The choice, but not the weights, takes `bias` into
    account, and keeps to the best `groups_used` of `groups` equal groups. A group counts as its best expert, or
    with `sigmoid` as its best two.
    """

    routing: Routing
    sigmoid: bool = False
    normalised: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0  # of all weights
    expert_scales: Tensor | None = None  # of each expert's weight
    bias: Tensor | None = None
    groups: int = 1
    groups_used: int = 1
    norm: Norm | None = None  # of the activation, fused in

    @property
    def name(self) -> str:
        return "RMSNorm+" * bool(self.norm) + "Route"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in (self.bias, self.expert_scales, self.norm and self.norm.weight) if tensor)

    def flops(self, tokens: int, position: int) -> int:
        return self.inputs[1].rows(tokens) * self.routing.experts * self.routing.used

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        x, logits = inputs
        scores = reference.sigmoid(logits) if self.sigmoid else reference.softmax(logits)
        choice_scores = scores + self.bias.dequantize() if self.bias else scores if self.groups > 1 else logits
        grouped = choice_scores.reshape(len(x), self.groups, -1)
        worth = np.sort(grouped)[..., -1 - self.sigmoid :].sum(axis=-1)
        admitted = np.argsort(np.argsort(-worth, kind="stable")) < self.groups_used
        choice_scores = np.where(admitted[..., None], grouped, -np.inf).reshape(logits.shape)
        best = np.argsort(-choice_scores, kind="stable")[:, : self.routing.used]
        weights = np.take_along_axis(scores, best, axis=1)
        weights = weights / weights.sum(axis=1, keepdims=True) if self.normalised else weights
        weights = weights * self.scale * (self.expert_scales.dequantize()[best] if self.expert_scales else 1)
        row = np.hstack([reference.rms_norm(x, self.norm), best, weights]).astype(x.dtype)
        return [np.pad(row, ((0, 0), (0, self.routing.row_width - row.shape[1])))]


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts(Linear):
    """Each slot times its expert's matrix of [experts, out, in]; a token's results lie side by side.

    The last input is the routed row. Before it may stand one activation per slot, which then takes the
    place of the routed row's. Matrices with shorter rows read the start of the routed row.
    """

    routing: Routing
    share: str = ""

    @property
    def name(self) -> str:
        return "Experts" + f"+{self.gate}" * self.gated

    @property
    def is_cacheable(self) -> bool:
        """Whether these are a block's experts, and not a look-up that is written as such."""
        return self.layer is not None and self.weights[0].name.endswith("_exps.weight")

    @property
    def has_residual(self) -> bool:
        return False

    def slots(self, tokens: int) -> int:
        return self.inputs[0].rows(tokens) * self.routing.used

    def input_rows(self, tokens: int) -> int:
        return self.slots(tokens) if len(self.inputs) == 2 else self.inputs[0].rows(tokens)

    def bytes_moved(self, tokens: int, position: int) -> int:
        """Exact for one token. For several it assumes that no two choose the same expert while they can."""
        unread = max(self.routing.experts - self.slots(tokens), 0)
        return super().bytes_moved(tokens, position) - sum(
            m.nbytes // self.routing.experts * unread for m in self.tensors
        )

    def flops(self, tokens: int, position: int) -> int:
        return 2 * self.slots(tokens) * sum(matrix.size for matrix in self.weights) // self.routing.experts

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        chosen = self.routing.chosen(inputs[-1])
        x = inputs[0] if len(inputs) == 2 else np.tile(inputs[0][:, : self.weights[0].columns], self.routing.used)
        x = x.reshape(*chosen.shape, -1, 1)
        outputs = [
            (p.matrix.dequantize()[chosen] @ x)[..., 0] + (p.bias.dequantize()[chosen] if p.bias else 0)
            for p in self.projections
        ]
        return [y.reshape(len(x), -1) for y in ([self._through_gate(outputs)] if self.gated else outputs)]


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadLinear(Linear):
    """Each head of a row times its own matrix of [heads, out, in]. It runs as experts that are always chosen."""

    numbers: Tensor  # 0 to heads - 1: the choice that every token makes

    @property
    def name(self) -> str:
        return "HeadLinear"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.weights, self.numbers)

    def slots(self, tokens: int) -> int:
        return self.inputs[0].rows(tokens) * self.numbers.size

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        (x,) = inputs
        return [(self.weights[0].dequantize() @ x.reshape(len(x), self.numbers.size, -1, 1)).reshape(len(x), -1)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Combine(Op):
    """The weighted sum of a token's slots, or of the first few. Inputs: those, the routed row, perhaps a residual."""

    routing: Routing
    share: str = ""

    @property
    def name(self) -> str:
        return "Combine" + "+Add" * (len(self.inputs) == 3)

    @property
    def summed(self) -> int:
        return self.inputs[0].width // self.outputs[0].width

    def flops(self, tokens: int, position: int) -> int:
        return 2 * self.summed * self._elements(tokens)

    def reference(self, inputs: list[np.ndarray], position: int, caches: Caches) -> list[np.ndarray]:
        slots = inputs[0].reshape(len(inputs[0]), self.summed, -1)
        return [sum(inputs[2:], (slots * self.routing.shares(inputs[1])[:, : self.summed, None]).sum(axis=1))]
