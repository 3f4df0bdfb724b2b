"""llama.cpp's expert cache: which blocks it serves, and how --moe-cache-mib is divided."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from ..common.device_names import CPU
from ..common.units import MIB
from ..model import Tensor
from ..opset import Experts, Op, Routing
from ..placement import Placement
from ..program import Program

MOST_TOKENS = 32  # in a batch that the cache serves; a larger one only copies from it


@dataclass(frozen=True)
class Pool:
    """The slots that one GPU's blocks with the same expert layout share."""

    gpu: str
    layers: tuple[int, ...]
    routing: Routing
    slots: int
    nbytes: int

    @property
    def share(self) -> float:
        """Of its blocks' experts."""
        return self.slots / (len(self.layers) * self.routing.experts)


def is_cacheable(op: Op) -> bool:
    return isinstance(op, Experts) and op.is_cacheable


class ExpertBlocks:
    """A program's blocks with experts, for asking what a cache would hold."""

    def __init__(self, program: Program) -> None:
        self._blocks = program.blocks
        self._matrices: dict[int, dict[Tensor, None]] = defaultdict(dict)
        self._routings: dict[int, Routing] = {}
        for op in program.ops:
            if is_cacheable(op) and isinstance(op, Experts) and op.layer is not None:
                self._matrices[op.layer] |= dict.fromkeys(op.weights)
                self._routings[op.layer] = op.routing

    def __bool__(self) -> bool:
        return bool(self._matrices)

    def on_host(self, placement: Placement) -> dict[str, dict[int, int]]:
        """Return, for each GPU, the bytes of those of its blocks whose expert matrices are all on the CPU."""
        found: dict[str, dict[int, int]] = defaultdict(dict)
        for layer, matrices in self._matrices.items():
            gpu = placement.layer_device(layer, self._blocks)
            rules = [placement.rule_for(matrix.name) for matrix in matrices]
            if gpu != CPU and all(rule and rule.device == CPU for rule in rules):
                found[gpu][layer] = sum(matrix.nbytes for matrix in matrices)
        return found

    def pools(self, placement: Placement) -> list[Pool]:
        """Return the pools that hold at least one token's experts. Within a GPU, all hold the same share."""
        on_host = self.on_host(placement)
        pools = []
        for gpu, share in gpu_shares(placement, list(on_host)).items():
            layers_by_layout: dict[object, list[int]] = defaultdict(list)
            for layer in on_host[gpu]:
                layers_by_layout[tuple((m.dtype, m.shape) for m in self._matrices[layer])].append(layer)
            for layers in layers_by_layout.values():
                routing, block_bytes = self._routings[layers[0]], on_host[gpu][layers[0]]
                budget = placement.moe_cache_mib * MIB * share * len(layers) * block_bytes / sum(on_host[gpu].values())
                expert_bytes = block_bytes // routing.experts
                # One slot is padding, and a miss on the CPU reads a slot of zeros on the GPU.
                spare = 1 + (routing.used if placement.moe_cache_cpu_share else 0)
                slots = min(int(budget // expert_bytes) - spare, len(layers) * routing.experts)
                if slots >= routing.used:
                    pools.append(Pool(gpu, tuple(layers), routing, slots, (slots + spare) * expert_bytes))
        return pools


def gpu_shares(placement: Placement, gpus: list[str]) -> dict[str, float]:
    """Return the share of the cache that each of these GPUs gets: by -ts, however many of its blocks need one."""
    split = dict(zip(placement.layer_gpus, placement.tensor_split, strict=False))
    weights = {gpu: split.get(gpu, 1.0) for gpu in gpus}
    return {gpu: weight / sum(weights.values()) for gpu, weight in weights.items()}


@lru_cache(maxsize=16)
def pools_by_layer(program: Program, placement: Placement) -> dict[int | None, Pool]:
    return {layer: pool for pool in ExpertBlocks(program).pools(placement) for layer in pool.layers}


def refused_expert_cache(program: Program, placement: Placement) -> str | None:
    """Return why llama.cpp does not start with this placement's expert cache, if it does not."""
    if not placement.moe_cache_mib:
        return None
    blocks = ExpertBlocks(program)
    if not blocks:
        return "--moe-cache-mib needs a model with experts"
    if blocks.on_host(placement) and not blocks.pools(placement):
        return "the expert cache is too small for the experts of one token"
    return None
