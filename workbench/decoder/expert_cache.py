"""The expert cache of an open Decoder: which experts it holds, as a policy decides after each token."""

from collections.abc import Callable

import numpy as np

from ..backends.args import EXCHANGE
from ..errors import WorkbenchError, whole_number
from ..profile import timers
from ..routing import ExpertCounts, ExpertTrace, FixedSet, SteadyCounts
from ..routing.simulator import AnyPolicy, is_policy, policy_name
from .expert_homes import ExpertHomes
from .tenancy import Chosen, Tenancy

WARMING_TOKENS = 256  # the last of a trace
_TOKENS_FOR_COUNTS = 4  # in which the most chosen experts are said to have been chosen

Warm = ExpertTrace | ExpertCounts | None


class ExpertCache:
    """`layers` are the cached blocks. `hits` and `choices` count single tokens' experts there since the last start.

    What a policy admits after one token is uploaded during the next, and is found from the one after that.
    """

    def __init__(self, homes: ExpertHomes, tenancy: Tenancy) -> None:
        self._homes, self._pool, self._tenancy, self.layers = homes, homes.pool, tenancy, homes.layers
        self._first_ids = self._pool.experts * np.arange(len(self.layers))[:, None]
        self.start()

    @property
    def is_pinned(self) -> bool:
        return self._homes.is_pinned

    @property
    def link_counts(self) -> list[int]:
        """How many of a block's 0, 1, 2 and more misses cross the link. The CPU computes the others."""
        return self._homes.link_counts.tolist()

    @property
    def hits(self) -> int:
        return int(self._tenancy.totals[EXCHANGE.TALLY_ON_GPU] - self._tenancy.totals[EXCHANGE.TALLY_OVER_LINK])

    @property
    def choices(self) -> int:
        return int(self._tenancy.totals[EXCHANGE.TALLY_ON_GPU] + self._tenancy.totals[EXCHANGE.TALLY_ON_CPU])

    @property
    def hit_pct(self) -> float:
        return 100 * self.hits / self.choices if self.choices else float("nan")

    def start(self, policy: AnyPolicy | str = "workbench", warm: Warm = None, slots: int | None = None) -> None:
        """Start again. Only the Decoder calls this, with its lock held."""
        most = self._pool.slots
        slots = most if slots is None else whole_number("slots", slots, least=0, most=most)
        warm = None if warm is None else self._own_blocks(warm)
        policy = _chosen_policy(policy, warm)
        if isinstance(policy, FixedSet) and isinstance(warm, ExpertTrace):
            warm = warm.counts()  # the trace's last tokens may lack some of the set
        self._is_whole = False
        self._tenancy.start(policy, slots)
        for chosen in self._warming_tokens(warm, slots):
            self._tenancy.step(chosen)
        self.policy, self.slots, self._is_displaced = policy, slots, False
        self._tenancy.settle()
        self._load(first_home=0)
        self._is_whole = True

    def _own_blocks(self, warm: object) -> ExpertTrace | ExpertCounts:
        if not isinstance(warm, ExpertTrace | ExpertCounts):
            raise WorkbenchError(f"warm must be an ExpertTrace or ExpertCounts, not {warm!r:.60}")
        if warm.experts_per_block != self._pool.experts:
            raise WorkbenchError(f"warm has {warm.experts_per_block} experts in a block, not {self._pool.experts}")
        if absent := [layer for layer in self.layers if layer not in warm.blocks]:
            raise WorkbenchError(f"warm has no routing for block {absent[0]}, which is cached")
        rows = [warm.blocks.index(layer) for layer in self.layers]
        if isinstance(warm, ExpertCounts):
            return ExpertCounts(warm.counts[rows], self.layers)
        return ExpertTrace(warm.experts[:, rows], warm.experts_per_block, self.layers)

    def _warming_tokens(self, warm: Warm, slots: int) -> list[Chosen]:
        if isinstance(warm, ExpertTrace):
            return list(warm.experts[-WARMING_TOKENS:] + self._first_ids)
        if warm is None:
            return []
        best = warm.ranking()[:slots]
        return [[best[best // self._pool.experts == block] for block in range(len(self.layers))]] * _TOKENS_FOR_COUNTS

    def _load(self, first_home: int) -> None:
        table = self._tenancy.table
        if len(ids := np.flatnonzero(table >= first_home)):
            self._homes.load(np.column_stack([ids, table[ids]]))

    def before_pass(self, shared_blocks: list[int] | None) -> None:
        """An offloaded prefill names the blocks in which the CPU still has a share."""
        if not self._is_whole:  # a policy failed, or was interrupted
            self.start(self.policy, slots=self.slots)
        if shared_blocks is not None:
            self._is_displaced = True
            self._homes.stage(self._tenancy.table, shared_blocks)
            return
        if self._is_displaced:
            self._load(self._pool.first_staging_home)
            self._is_displaced = False

    def after_token(self) -> None:
        if self._tenancy.needs_python:
            self._is_whole = False
            with timers.span("Cache policy in Python", "call"):
                self._tenancy.step(self._homes.chosen)
            self._is_whole = True

    def __repr__(self) -> str:
        held = f"{self.slots:,} of {self._homes.table.size:,} experts"
        return (
            f"<ExpertCache {held}, policy {policy_name(self.policy)}, {self.hits:,} hits in {self.choices:,} choices>"
        )


def _fixed_set(warm: Warm) -> FixedSet:
    if warm is None:
        raise WorkbenchError("the policy 'fixed' holds the most chosen experts of `warm`, so give a trace or counts")
    return FixedSet(warm.counts() if isinstance(warm, ExpertTrace) else warm)


_NAMED: dict[str, Callable[[Warm], AnyPolicy]] = {"workbench": lambda warm: SteadyCounts(), "fixed": _fixed_set}


def _chosen_policy(given: AnyPolicy | str, warm: Warm) -> AnyPolicy:
    if isinstance(given, str) and given in _NAMED:
        return _NAMED[given](warm)
    if isinstance(given, str) or not is_policy(given):
        raise WorkbenchError(
            f"a policy is 'workbench', 'fixed', or an object with the methods start and update; not {given!r:.60}"
        )
    return given
