"""How often each expert was chosen, without the order."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..common.provenance import SIMULATED, Provenance, with_provenance
from ..errors import WorkbenchError
from .base import SHARES, RoutingData, Shares, check_share, check_shares

if TYPE_CHECKING:
    import pandas as pd


class ExpertCounts(RoutingData):
    """`counts` is [blocks with experts, experts per block]. Having no order, it can only judge a fixed set."""

    def __init__(
        self,
        counts: ArrayLike,
        blocks: Iterable[int] | None = None,
        model_name: str = "",
        source: str = "",
        model_blocks: int | None = None,
    ) -> None:
        try:
            self.counts = np.array(counts, np.float64)
        except (TypeError, ValueError):
            raise WorkbenchError("counts must be an array of numbers, [blocks, experts]") from None
        if self.counts.ndim != 2:
            raise WorkbenchError(f"counts must be [blocks, experts], not of shape {self.counts.shape}")
        rows, experts = self.counts.shape
        super().__init__(range(rows) if blocks is None else blocks, experts, model_name, source, model_blocks)
        if len(self.blocks) != rows:
            raise WorkbenchError(f"the counts are of {rows} blocks, but {len(self.blocks)} block numbers are given")
        for block, row in zip(self.blocks, self.counts, strict=True):
            if not np.isfinite(row).all() or row.min() < 0:
                raise WorkbenchError(f"block {block} has a count that is negative or not finite")
            if not row.any():
                raise WorkbenchError(f"no expert of block {block} was ever chosen")
        self.counts.flags.writeable = False

    @cached_property
    def _frequencies(self) -> np.ndarray:
        """Each expert's share of all choices. Blocks weigh the same, though some may have seen fewer tokens."""
        return (self.counts / self.counts.sum(axis=1, keepdims=True)).ravel() / len(self.blocks)

    @cached_property
    def _hit_rate_by_slots(self) -> np.ndarray:
        served = np.cumsum(np.append(0, self._frequencies[self.ranking()]))
        return served / served[-1]

    def ranking(self) -> np.ndarray:
        """Return the ids of all experts, as a Policy has them, from the most often chosen to the least."""
        return np.argsort(-self._frequencies, kind="stable")

    def expected_hit_rate(self, share: float) -> float:
        """Return the part of the counted choices, from 0 to 1, that the most chosen `share` of all experts took."""
        whole, part = divmod(check_share(share) * self.counts.size, 1)
        neighbours = self._hit_rate_by_slots[int(whole) : int(whole) + 2]
        return float(neighbours[0] + part * (neighbours[-1] - neighbours[0]))

    def hit_rates(self, shares: Shares = SHARES, policies: str | Iterable[str] = "fixed") -> pd.DataFrame:
        """Return a row for each share of all experts, for the best fixed set, loaded beforehand."""
        import pandas as pd

        if policies not in ("fixed", ["fixed"], ("fixed",)):
            raise WorkbenchError("counts have no order, so only the policy 'fixed' can be simulated; record a trace")
        table = pd.DataFrame({"policy": "fixed", "share": check_shares(shares)})
        table["slots"] = table["share"].map(self.slots)
        table["simulated_hit_pct"] = 100 * self._hit_rate_by_slots[table["slots"]]
        return with_provenance(table, Provenance(SIMULATED, self.model_name))

    def _amount(self) -> dict[str, str]:
        return {"choices": f"{self.counts.sum():,.0f}"}
