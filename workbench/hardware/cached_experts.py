"""What a block's experts cost in our engine when they are on the CPU, and a cache in VRAM holds some of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import comb
from typing import TYPE_CHECKING

from ..opset import Experts, Op, Routing
from ..schedule.expert_cache import ExpertPool
from .chunks import Chunk
from .demands import Demand, share_of_experts_used
from .overlap import exposed, partly, scaled

if TYPE_CHECKING:
    from .costs import CostModel

_HALVING_TOKENS = 4  # real models on varied text show 1 to 4, and one about 6
_ADMITTED = 0.1  # of the misses; on three models' traces, a cache of up to a quarter admits from none to a quarter


def cautious_hit_rate(share: float, routing: Routing) -> float:
    """Return a hit rate below those of most models whose routing is known.

    With even routing, the misses would be the share that is not cached. Real routing repeats itself, so that they
    halve once the cache holds the experts of a few tokens.
    """
    tokens_held = share * routing.experts / routing.used
    return 1 - (1 - share) / (1 + tokens_held / _HALVING_TOKENS)


def cached_share(pool: ExpertPool) -> float:
    """Return the share of its blocks' experts that a pool holds."""
    return pool.slots / (len(pool.blocks) * pool.experts)


def over_misses(
    costs: "CostModel", key: object, used: int, hit: float, with_misses: Callable[[int], list[Demand]]
) -> list[Demand]:
    """Return the demands for each count of misses, from none to all `used`, weighed by its chance at this hit rate.

    They are worked out once for all blocks with the same `key`.
    """
    if (by_misses := costs.known_blocks.get(key)) is None:
        by_misses = costs.known_blocks[key] = [with_misses(misses) for misses in range(used + 1)]
    odds = [comb(used, misses) * (1 - hit) ** misses * hit ** (used - misses) for misses in range(used + 1)]
    return [demand for chance, demands in zip(odds, by_misses, strict=True) for demand in scaled(demands, chance)]


@dataclass(frozen=True)
class CachedExperts:
    """A warm cache. A block is given as its `mixture`: its Experts ops, and last their Combine.

    `cpu_share` is the placement's. If it `overlaps`, the devices work on one token at the same time.
    """

    costs: "CostModel"
    pool: ExpertPool
    cpu_share: float | None
    is_pinned: bool
    overlaps: bool

    def demands(self, mixture: Sequence[Op], chunk: Chunk, is_offloaded: bool, beside_us: float) -> list[Demand]:
        """Return what a block asks, without its crossings. The GPU's `beside_us` before it can hide some of that."""
        if is_offloaded and not mixture[-1].outputs[0].last_only:
            return self._offloaded(mixture, chunk, beside_us)
        on_gpu, on_cpu = ([d for op in mixture for d in self.costs.op_demands(op, s, chunk)] for s in ("gpu", "cpu"))
        if chunk.tokens > 1:  # the devices take turns, and the cache was filled by other text
            share = cached_share(self.pool)
            return partly(on_gpu, share) + partly(on_cpu, 1 - share)
        block = _OneToken(tuple(on_gpu), tuple(on_cpu), _expert_bytes(mixture), beside_us * self.overlaps)
        key = block, self.pool.used, self.cpu_share, self.is_pinned, self.overlaps
        return over_misses(self.costs, key, self.pool.used, self.hit_rate, partial(self._with_misses, block))

    @property
    def hit_rate(self) -> float:
        return self.costs.expected_hit_rate(cached_share(self.pool), self.pool.blocks[0].routing)

    def reloading(self, chunk: Chunk) -> list[Demand]:
        """Return the uploads, after an offloaded prompt's last chunk, of the experts whose homes it borrowed."""
        displaced = self.pool.slots - self._kept_in_prefill if chunk.with_logits else 0
        return self.costs.upload_demands(displaced * self.pool.blocks[0].expert_bytes, self.is_pinned)

    @property
    def _kept_in_prefill(self) -> int:
        return min(self.pool.first_staging_home, self.pool.slots)

    def _offloaded(self, mixture: Sequence[Op], chunk: Chunk, beside_us: float) -> list[Demand]:
        """The uncached experts start to cross before the router has chosen; from then on the unused are left out."""
        costs, pool = self.costs, self.pool
        absent = pool.experts - self._kept_in_prefill / len(pool.blocks)
        uploads = costs.upload_demands(absent * _expert_bytes(mixture), self.is_pinned)
        if self.is_pinned:
            uploads = exposed(uploads, beside_us, partial(costs.pass_us, tokens=chunk.tokens))
            uploads = scaled(uploads, share_of_experts_used(mixture[0], chunk.tokens))
        return uploads + [demand for op in mixture for demand in costs.op_demands(op, "gpu", chunk)]

    def _with_misses(self, block: "_OneToken", misses: int) -> list[Demand]:
        """Without a share, a Decoder times the CPU and the link, and divides the misses so that they end soonest."""
        if not self.is_pinned:
            counts = [0]
        elif self.cpu_share is None:
            counts = list(range(misses + 1))
        else:
            counts = [misses - round(misses * self.cpu_share)]
        ways = [self._divided(block, misses, crossing) for crossing in counts]
        return min(ways, key=partial(self.costs.pass_us, tokens=1))

    def _divided(self, block: "_OneToken", misses: int, crossing: int) -> list[Demand]:
        """Return the longest of the GPU's work, the CPU's, and all that is read from the RAM or crosses the link."""
        costs, used = self.costs, self.pool.used
        us = partial(costs.pass_us, tokens=1)
        *products, combine = block.on_cpu
        on_cpu = [*scaled(products, (misses - crossing) / used), combine]
        on_gpu = partly(block.on_gpu, (used - misses + crossing) / used)
        on_gpu += costs.upload_demands(crossing * block.expert_bytes, is_pinned=True)
        admitted = _ADMITTED * misses
        if not self.overlaps:
            return on_gpu + on_cpu + costs.upload_demands(admitted * block.expert_bytes, self.is_pinned)
        from_ram = [costs.ram_demand(products[0].name, (misses + admitted) * block.expert_bytes)]
        over_link = costs.upload_demands((crossing + admitted) * block.expert_bytes, is_pinned=True)
        return max(on_gpu, *(exposed(way, block.beside_us, us) for way in (on_cpu, from_ram, over_link)), key=us)


@dataclass(frozen=True)
class _OneToken:
    """The demands of all a token's experts in one block, on either device."""

    on_gpu: tuple[Demand, ...]
    on_cpu: tuple[Demand, ...]
    expert_bytes: float
    beside_us: float


def _expert_bytes(mixture: Sequence[Op]) -> float:
    return sum(matrix.nbytes / op.routing.experts for op in mixture if isinstance(op, Experts) for matrix in op.weights)
