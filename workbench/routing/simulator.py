"""Replays routing through a cache of experts: one pool for all blocks, and one event for a block's choices."""

from collections.abc import Collection, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..errors import WorkbenchError

Changes = tuple[Collection[int], Collection[int]]  # the experts to admit, and those to evict


@runtime_checkable
class Policy(Protocol):
    """Decides which experts a cache holds. Whoever drives it keeps the cache itself, and counts the hits.

    Blocks with experts count from 0, and expert `e` of block `b` has the id `b * experts_per_block + e`.
    An attribute `name`, if there is one, labels the policy's rows.
    """

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None:
        """Forget everything: the cache is empty, and has room for `slots` experts."""

    def update(self, block: int, chosen: Sequence[int], missed: Sequence[int]) -> Changes:
        """Return the experts to admit, from among `missed`, and the cached ones to evict for them.

        It is called for each token and block in turn, with the ids that were chosen and those not in the cache.
        """


@runtime_checkable
class TokenPolicy(Protocol):
    """A Policy that decides once for each token, which costs the engine far less than a call for each block."""

    def start(self, slots: int, blocks: int, experts_per_block: int) -> None: ...

    def update_token(self, chosen: np.ndarray, missed: np.ndarray) -> Changes:
        """As `Policy.update`, with the ids of all the token's blocks."""


AnyPolicy = Policy | TokenPolicy


def is_policy(given: object) -> bool:
    return isinstance(given, AnyPolicy) and not isinstance(given, type)


class Outcome(NamedTuple):
    """For each token, over all its blocks."""

    hits: np.ndarray
    uploads: np.ndarray


def policy_name(policy: AnyPolicy) -> str:
    return str(getattr(policy, "name", type(policy).__name__))


def expert_ids(experts: np.ndarray, experts_per_block: int) -> np.ndarray:
    """Return the ids of expert numbers [..., blocks, used]."""
    return experts + experts_per_block * np.arange(experts.shape[-2], dtype=np.int32)[:, None]


class Cache:
    """The set of cached experts, which a policy changes and must keep within its slots."""

    def __init__(self, policy: AnyPolicy, slots: int, blocks: int, experts_per_block: int) -> None:
        self._policy: Any = policy
        self._slots, self._experts_per_block = slots, experts_per_block
        self._is_by_token = isinstance(policy, TokenPolicy)
        self._held: set[int] = set()
        self._is_held = np.zeros(blocks * experts_per_block, bool)  # as the last whole token left it
        policy.start(slots, blocks, experts_per_block)

    def serve(self, block: int, chosen: list[int]) -> tuple[int, int]:
        """Serve one block's choices, and return how many were hits and how many were admitted."""
        missed = tuple(filterfalse(self._held.__contains__, chosen))
        admitted, _ = self._apply(self._policy.update(block, chosen, missed), missed)
        return len(chosen) - len(missed), len(admitted)

    def serve_token(self, chosen: Sequence[np.ndarray] | np.ndarray) -> tuple[list[int], list[int]]:
        """Serve each block's ids. Return the experts that the cache has gained by the end, and those it has lost."""
        if self._is_by_token:
            ids = chosen.ravel() if isinstance(chosen, np.ndarray) else np.concatenate(chosen)
            missed = ids[~self._is_held[ids]]
            touched = [self._apply(self._policy.update_token(ids, missed), missed.tolist())]
        else:
            touched = []
            for block, row in enumerate(ids.tolist() for ids in chosen):
                absent = tuple(filterfalse(self._held.__contains__, row))
                touched.append(self._apply(self._policy.update(block, row, absent), absent))
        gained = [e for admitted, _ in touched for e in admitted if e in self._held and not self._is_held[e]]
        lost = list({e: None for _, evicted in touched for e in evicted if e not in self._held and self._is_held[e]})
        self._is_held[gained], self._is_held[lost] = True, False
        return gained, lost

    def _apply(self, changes: Any, missed: Sequence[int]) -> tuple[list[int], list[int]]:
        held = self._held
        try:
            admitted, evicted = (list(dict.fromkeys(ids)) for ids in changes)
            is_valid = held.issuperset(evicted) and (not admitted or set(missed).issuperset(admitted))
        except (TypeError, ValueError):
            raise self._error(f"must return a list to admit and a list to evict, not {changes!r:.60}") from None
        if not is_valid:
            raise self._error(
                f"may admit only what just missed, {tuple(missed)!r:.200}, and evict only what is cached; "
                f"it admits {admitted!r:.60} and evicts {evicted!r:.60}"
            )
        held.difference_update(evicted)
        held.update(admitted)
        if len(held) > self._slots:
            raise self._error(f"keeps {len(held)} experts in {self._slots} slots")
        return admitted, evicted

    def replay(self, experts: np.ndarray, delayed: bool = False) -> Outcome:
        """Serve the tokens of `experts` [tokens, blocks, used] in order.

        If `delayed`, as in the engine, changes are made after the token, and uploads take the whole next one.
        """
        totals = np.zeros((len(experts), 2), np.int64)
        arriving: list[int] = []
        for token, choices in enumerate(experts):
            ids = expert_ids(choices, self._experts_per_block)
            if delayed or self._is_by_token:
                hits = self._is_held[ids].sum() - (np.isin(ids, arriving).sum() if delayed else 0)
                arriving, _ = self.serve_token(ids)
                totals[token] = hits, len(arriving)
            else:
                served = [self.serve(block, chosen) for block, chosen in enumerate(ids.tolist())]
                totals[token] = [sum(column) for column in zip(*served, strict=True)]
        return Outcome(*totals.T)

    def _error(self, cause: str) -> WorkbenchError:
        return WorkbenchError(f"the policy {policy_name(self._policy)} {cause}")


def simulate(
    experts: np.ndarray, experts_per_block: int, slots: int, policy: AnyPolicy, delayed: bool = False
) -> Outcome:
    """Replay `experts` [tokens, blocks, used] through a cache that starts empty."""
    return Cache(policy, slots, experts.shape[1], experts_per_block).replay(experts, delayed)
