"""The experts that each token chose in each block, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..common.provenance import SIMULATED, Provenance, with_provenance
from ..errors import WorkbenchError, whole_number
from .base import SHARES, RoutingData, Shares, check_share, check_shares
from .counts import ExpertCounts
from .files import MAX_CHOICES, FilePath, opened, read_trace, write_trace
from .llama_cpp_policy import LlamaCppPolicy
from .policies import DecayingCounts, FixedSet, LeastRecentlyUsed, OfflineOptimum
from .simulator import AnyPolicy, is_policy, policy_name, simulate
from .steady import SteadyCounts
from .warm import Curve, warm_curve

if TYPE_CHECKING:
    import pandas as pd

_NAMED: dict[str, Callable[[ExpertTrace], AnyPolicy]] = {
    "fixed": lambda trace: FixedSet(trace.counts()),
    "lru": lambda trace: LeastRecentlyUsed(),
    "decay": lambda trace: DecayingCounts(),
    "llama.cpp": lambda trace: LlamaCppPolicy(),
    "workbench": lambda trace: SteadyCounts(),
    "optimum": lambda trace: OfflineOptimum(trace.experts, trace.experts_per_block),
}
POLICIES = tuple(_NAMED)


class ExpertTrace(RoutingData):
    """`experts` is integers, [tokens, blocks with experts, experts used]. `trace[a:b]` is the trace of those tokens.

    By default the blocks count from 0, and the highest expert that was chosen is a block's last.
    """

    def __init__(
        self,
        experts: ArrayLike,
        experts_per_block: int | None = None,
        blocks: Iterable[int] | None = None,
        model_name: str = "",
        source: str = "",
        model_blocks: int | None = None,
    ) -> None:
        given = _as_choices(experts)
        per_block = int(given.max(initial=0)) + 1 if experts_per_block is None else experts_per_block
        numbers = range(given.shape[1]) if blocks is None else blocks
        super().__init__(numbers, per_block, model_name, source, model_blocks)
        self.experts_used = given.shape[2]
        self._parts: list[np.ndarray] = []
        self._tokens = 0
        self._warm_curves: dict[float, Curve] = {}  # by CPU share
        self.extend(given)

    @property
    def experts(self) -> np.ndarray:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        self._parts[0].flags.writeable = False
        return self._parts[0]

    def __len__(self) -> int:
        return self._tokens

    def __getitem__(self, tokens: slice) -> ExpertTrace:
        if not isinstance(tokens, slice):
            raise TypeError("a trace takes a slice of tokens, as in trace[:100]; its numbers are in trace.experts")
        part = self.experts[tokens]
        return ExpertTrace(part, self.experts_per_block, self.blocks, self.model_name, self.source, self.model_blocks)

    def check_room(self, tokens: int) -> None:
        """Raise if so many more tokens would take the trace past its limit."""
        most = MAX_CHOICES // (len(self.blocks) * self.experts_used)
        if len(self) + tokens > most:
            raise WorkbenchError(
                f"{len(self) + tokens:,} tokens are over a trace's limit of {MAX_CHOICES:,} choices, "
                f"which is {most:,} tokens of this model"
            )

    def extend(self, experts: ArrayLike) -> None:
        """Add the choices of further tokens, [tokens, blocks with experts, experts used]."""
        given = _as_choices(experts)
        if given.shape[1:] != (len(self.blocks), self.experts_used):
            raise WorkbenchError(
                f"experts must be [tokens, {len(self.blocks)}, {self.experts_used}] for these blocks, not {given.shape}"
            )
        self.check_room(len(given))
        ordered = np.sort(given)
        is_unknown = (ordered[..., 0] < 0) | (ordered[..., -1] >= self.experts_per_block)
        is_wrong = is_unknown | (ordered[..., 1:] == ordered[..., :-1]).any(axis=-1)
        if is_wrong.any():
            token, block = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            raise WorkbenchError(
                f"token {len(self) + token} chooses {given[token, block].tolist()!r:.80} in block "
                f"{self.blocks[block]}, but its experts must differ and lie from 0 to {self.experts_per_block - 1}"
            )
        self._parts.append(given.astype(np.int16))
        self._tokens += len(given)
        self._warm_curves.clear()

    def save(self, path: FilePath) -> None:
        """Write a NumPy .npz file under just that name. It replaces an earlier trace, and no other file."""
        write_trace(path, self.experts, self)

    @classmethod
    def load(cls, path: FilePath) -> ExpertTrace:
        """Read a saved trace, or one that llama.cpp wrote to `LLAMA_MOE_CACHE_TRACE`."""
        with opened(path) as (file, name):
            return cls(**read_trace(file, name))

    def counts(self) -> ExpertCounts:
        """Return how often each expert of each block was chosen."""
        self._require_tokens()
        by_block = self.experts.swapaxes(0, 1)
        counts = [np.bincount(chosen.ravel(), minlength=self.experts_per_block) for chosen in by_block]
        return ExpertCounts(counts, self.blocks, self.model_name, self.source, self.model_blocks)

    def hit_rates(
        self,
        shares: Shares = SHARES,
        policies: str | AnyPolicy | Iterable[str | AnyPolicy] = POLICIES,
        warm_up: int = 0,
        delayed: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each policy and each share of all experts that a cache has room for.

        A policy is one of POLICIES or an object that follows `Policy`. The cache starts empty, and the first
        `warm_up` tokens are not counted. With `delayed`, an upload takes a token, as it does in the engine.
        """
        import pandas as pd

        self._require_tokens()
        warm_up, sizes = whole_number("warm_up", warm_up, least=0, most=len(self) - 1), check_shares(shares)
        is_several = isinstance(policies, Iterable) and not isinstance(policies, str) and not is_policy(policies)
        chosen = [self._policy(policy) for policy in (policies if is_several else [policies])]  # type: ignore[union-attr]
        if not chosen:
            raise WorkbenchError("policies is an empty list")
        rows = []
        for policy in chosen:
            for share in sizes:
                hits, uploads = simulate(self.experts, self.experts_per_block, self.slots(share), policy, delayed)
                rows.append(
                    {
                        "policy": policy_name(policy),
                        "share": share,
                        "slots": self.slots(share),
                        "simulated_hit_pct": 100 * hits[warm_up:].mean() / self.experts[0].size,
                        "simulated_uploads_per_token": uploads[warm_up:].mean(),
                    }
                )
        return with_provenance(pd.DataFrame(rows), Provenance(SIMULATED, self.model_name))

    def expected_hit_rate(self, share: float, cpu_share: float = 0.0) -> float:
        """Return the simulated hit rate, from 0 to 1, of llama.cpp's policy with `share` of all experts, once warm.

        It is interpolated between sizes that are simulated once, on a sample of the tokens and blocks. The `cpu_share`
        of the misses stays out of the cache.
        """
        share, cpu_share = check_share(share), check_share(cpu_share, "cpu_share")
        if cpu_share not in self._warm_curves:
            self._require_tokens()
            self._warm_curves[cpu_share] = warm_curve(self.experts, self.experts_per_block, cpu_share)
        return self._warm_curves[cpu_share](share)

    def _policy(self, given: Any) -> AnyPolicy:
        if isinstance(given, str) and given in _NAMED:
            return _NAMED[given](self)
        if is_policy(given):
            return given
        raise WorkbenchError(
            f"a policy is one of {', '.join(POLICIES)}, or an object with the methods start and update; "
            f"not {given!r:.60}"
        )

    def _require_tokens(self) -> None:
        if not len(self):
            raise WorkbenchError("the trace holds no tokens")

    def _amount(self) -> dict[str, str]:
        return {"tokens": f"{len(self):,}", "experts used": str(self.experts_used)}


def _as_choices(experts: ArrayLike) -> np.ndarray:
    expected = "experts must be an array of integers, [tokens, blocks, experts used]"
    try:
        given = np.asarray(experts)
    except ValueError:
        raise WorkbenchError(f"{expected}, but its rows differ in length") from None
    if given.ndim != 3 or given.dtype.kind not in "iu" or 0 in given.shape[1:]:
        raise WorkbenchError(f"{expected}, not {given.dtype} of shape {given.shape}")
    return given
