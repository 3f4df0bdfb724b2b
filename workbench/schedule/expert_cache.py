"""The expert cache in a schedule: which blocks it serves, its pool of homes, and the ops that both devices share."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from ..common.device_names import CPU
from ..common.units import MIB, ceil_div, round_up
from ..errors import PlacementError
from ..model import Tensor
from ..opset import Combine, Experts, Map, Op, Route, Routing, Value
from ..opset.experts import CACHED, MISSED
from ..placement import Placement
from ..program import Program
from .fuse import Placed

_ALIGNMENT = 256
STAGED_BLOCKS = 2  # in a prefill, one block's experts are multiplied while the next one's arrive


@dataclass(frozen=True)
class CachedBlock:
    routing: Routing
    matrices: tuple[Tensor, ...]

    @property
    def expert_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices) // self.routing.experts

    @property
    def offsets(self) -> list[int]:
        """Where each matrix starts in an expert's home, and last where they end."""
        sizes = (round_up(matrix.nbytes // self.routing.experts, _ALIGNMENT) for matrix in self.matrices)
        return list(accumulate(sizes, initial=0))


@dataclass(frozen=True)
class ExpertPool:
    """VRAM for whole experts of all cached blocks. Each home has room for the largest.

    The first `slots` homes are the cache, and the next take a token's misses that cross the link. A prefill that is
    offloaded borrows the last homes, for the experts of STAGED_BLOCKS blocks.
    """

    gpu: str
    blocks: tuple[CachedBlock, ...]
    budget: int  # bytes
    is_offloading: bool = False

    @property
    def experts(self) -> int:
        """Of one block."""
        return self.blocks[0].routing.experts

    @property
    def used(self) -> int:
        return self.blocks[0].routing.used

    @cached_property
    def home_bytes(self) -> int:
        return max(block.offsets[-1] for block in self.blocks)

    @property
    def slots(self) -> int:
        return min(self.budget // self.home_bytes - self.used, len(self.blocks) * self.experts)

    @property
    def homes(self) -> int:
        return max(self.slots + self.used, STAGED_BLOCKS * self.experts * self.is_offloading)

    @property
    def first_staging_home(self) -> int:
        return self.homes - STAGED_BLOCKS * self.experts

    @property
    def table_bytes(self) -> int:
        """VRAM beside the homes: four numbers for each expert, and a description of each matrix."""
        return round_up(len(self.blocks) * (16 * self.experts + 256) + 4 * self.used + 1024, _ALIGNMENT)

    @property
    def nbytes(self) -> int:
        return self.homes * self.home_bytes + self.table_bytes

    @cached_property
    def index_of(self) -> dict[Routing, int]:
        return {block.routing: index for index, block in enumerate(self.blocks)}

    @cached_property
    def matrices(self) -> dict[Tensor, int]:
        """Each with its offset in a home."""
        return {m: at for block in self.blocks for m, at in zip(block.matrices, block.offsets[:-1], strict=True)}


def expert_pool(program: Program, placement: Placement) -> ExpertPool | None:
    """Return the pool for the blocks of a GPU whose experts are all on the CPU, if there are any.

    Blocks that differ from the first of them in their counts of experts are not cached.
    """
    if not placement.moe_cache_mib:
        return None
    matrices: dict[Routing, dict[Tensor, None]] = defaultdict(dict)
    for op in program.ops:
        if isinstance(op, Experts) and op.is_cacheable:
            matrices[op.routing] |= dict.fromkeys(op.weights)
    blocks = []
    for routing, own in matrices.items():
        rules = [placement.rule_for(matrix.name) for matrix in own]
        is_on_gpu = placement.layer_device(routing.layer, program.blocks) != CPU
        if is_on_gpu and all(rule and (rule.device, rule.residency) == (CPU, "resident") for rule in rules):
            blocks.append(CachedBlock(routing, tuple(own)))
    if not blocks:
        return None
    first = blocks[0].routing
    blocks = [block for block in blocks if (block.routing.experts, block.routing.used) == (first.experts, first.used)]
    pool = ExpertPool(placement.gpu, tuple(blocks), placement.moe_cache_mib * MIB)
    if pool.slots < pool.used:
        least = ceil_div(2 * pool.used * pool.home_bytes, MIB)
        raise PlacementError(f"the expert cache is too small for one token's experts; it needs {least} MiB or more")
    return pool


def unusable_cache(program: Program, placement: Placement) -> str | None:
    """Return why our engine leaves out the placement's expert cache, if it does."""
    if not placement.moe_cache_mib:
        return None
    if len(placement.named_gpus) > 1:
        return "the workbench's engine has an expert cache only with one GPU, so --moe-cache-mib is left out"
    if expert_pool(program, placement) is None:
        return (
            "--moe-cache-mib is left out: it serves blocks on the GPU whose experts are on the CPU, and there is none"
        )
    return None


def with_experts_on_gpu(pool: ExpertPool, placed: Placed) -> Placed:
    """Return the ops with each cached block's on the GPU, from its Route to its Combine."""
    moved, is_inside = [], False
    for op, device in placed:
        is_inside = is_inside or (isinstance(op, Route) and op.routing in pool.index_of)
        moved.append((op, pool.gpu if is_inside else device))
        is_inside = is_inside and not isinstance(op, Combine)
    return moved


def share_experts(pool: ExpertPool, placed: Placed, is_offloaded: bool) -> Placed:
    """Return the ops with the CPU's share after each cached block's Combine, and then the sum of the two.

    In an offloaded prefill the GPU gets all experts, except in the last block, where a single token goes on.
    """
    result: Placed = []
    route_at = 0
    for op, device in placed:
        result.append((op, device))
        if isinstance(op, Route):
            route_at = len(result) - 1
        if not isinstance(op, Combine) or op.routing not in pool.index_of:
            continue
        mixture = [member for member, _ in result[route_at + 1 :]]
        result[route_at + 1 :] = [(_with_share(member, CACHED), pool.gpu) for member in mixture]
        if is_offloaded and not op.outputs[0].last_only:
            continue
        _route_early(result, route_at)
        on_gpu, on_cpu = (replace(op.outputs[0], name=f"{op.outputs[0].name}.{share}") for share in (CACHED, MISSED))
        result[-1] = replace(result[-1][0], outputs=(on_gpu,)), pool.gpu
        result += [(member, CPU) for member in _for_cpu(mixture, on_cpu)]
        result.append((Map(inputs=(on_gpu, on_cpu), outputs=op.outputs, layer=op.layer, function="Add"), pool.gpu))
    return result


def _with_share(op: Op, share: str) -> Op:
    if isinstance(op, Combine) or (isinstance(op, Experts) and op.is_cacheable):
        return replace(op, share=share)
    return op


def _route_early(placed: Placed, route_at: int) -> None:
    """Move what the Route does not need, such as a shared expert, behind it, to run beside the CPU's work."""
    route, gpu = placed[route_at]
    needed = {value.base for value in route.inputs}
    before: Placed = []
    after: Placed = []
    first = route_at
    while first and placed[first - 1][1] == gpu:
        op = placed[first - 1][0]
        if op.layer != route.layer or op.cache_or_state:
            break
        first -= 1
        if needed.isdisjoint(op.outputs):
            after.insert(0, placed[first])
        else:
            before.insert(0, placed[first])
            needed.update(value.base for value in op.inputs)
    placed[first : route_at + 1] = [*before, (route, gpu), *after]


def _for_cpu(mixture: list[Op], total: Value) -> Iterator[Op]:
    """Yield the same ops with values of their own. The last one, the Combine, loses its residual."""
    own = {value: replace(value, name=f"{value.name}.{MISSED}") for op in mixture for value in op.outputs}
    for op in mixture:
        inputs = tuple(own.get(value, value) for value in op.inputs)
        if isinstance(op, Combine):
            yield replace(op, inputs=inputs[:2], outputs=(total,), share=MISSED, fused_from=op.fused_from[:1])
        else:
            yield replace(_with_share(op, MISSED), inputs=inputs, outputs=tuple(own[value] for value in op.outputs))
