"""What a trace and counts have in common: the blocks and experts that they describe."""

import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from ..common.display import block_ranges, counted, facts_html, printable
from ..errors import WorkbenchError, whole_number
from ..model import Model
from ..model.config import MAX_BLOCKS

MAX_EXPERTS_PER_BLOCK = 4096
SHARES = (0.05, 0.1, 0.25, 0.5, 0.75)  # of all experts, unless others are asked for

Shares = float | Iterable[float]

_EXPERT_MATRIX = re.compile(r"blk\.(\d{1,9})\.ffn_down_exps\.weight")


def check_share(share: Any, name: str = "a share of the experts") -> float:
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
        raise WorkbenchError(f"{name} must be a number from 0 to 1, such as 0.25, not {share!r:.40}")
    return float(share)


def check_shares(shares: Any) -> list[float]:
    given = list(shares) if isinstance(shares, Iterable) and not isinstance(shares, str) else [shares]
    if not given:
        raise WorkbenchError("shares is an empty list")
    return [check_share(share) for share in given]


class RoutingData(ABC):
    """`blocks` are the numbers of the blocks described, and `source` says where the data came from.

    `model_blocks` is how many blocks the model has in all. Only data that states it may leave some out.
    """

    def __init__(
        self, blocks: Iterable[int], experts_per_block: int, model_name: str, source: str, model_blocks: int | None
    ) -> None:
        self.model_name, self.source = str(model_name), str(source)
        self.experts_per_block = whole_number("experts_per_block", experts_per_block, most=MAX_EXPERTS_PER_BLOCK)
        self.model_blocks = model_blocks and whole_number("model_blocks", model_blocks, most=MAX_BLOCKS)
        last = (self.model_blocks or MAX_BLOCKS) - 1
        self.blocks = tuple(whole_number("a block's number", block, least=0, most=last) for block in blocks)
        if not self.blocks or any(a >= b for a, b in pairwise(self.blocks)):
            raise WorkbenchError(f"blocks must be one or more numbers in ascending order, not {self.blocks!r:.60}")

    @abstractmethod
    def expected_hit_rate(self, share: float) -> float:
        """Return the simulated hit rate, from 0 to 1, of a warm cache that holds `share` of all experts."""

    def slots(self, share: float) -> int:
        """Return how many experts are that share of all."""
        return round(check_share(share) * len(self.blocks) * self.experts_per_block)

    def check_fits(self, model: Model) -> None:
        """Raise unless this can be the routing of `model`, which may be an outline of any architecture."""
        problem = self._mismatch(model)
        if problem:
            subject = f"the routing of {self.model_name}" if self.model_name else "the routing"
            origin = f" ({self.source})" if self.source else ""
            raise WorkbenchError(printable(f"{subject}{origin} does not fit {model.name}: {problem}"))

    def _mismatch(self, model: Model) -> str | None:
        experts = {
            int(match[1]): tensor.shape[0]
            for name, tensor in model.tensors.items()
            if (match := _EXPERT_MATRIX.fullmatch(name))
        }
        if not experts:
            return "the model has no experts"
        total = model.metadata.integer(f"{model.architecture}.block_count")
        running = total - model.metadata.integer(f"{model.architecture}.nextn_predict_layers", 0, least=0)
        if self.model_blocks and self.model_blocks not in (running, total):
            return f"it is of a model with {counted(self.model_blocks, 'block')}, and this one has {total}"
        needed = set() if self.model_blocks else {block for block in experts if block < running}
        if not needed <= set(self.blocks) <= experts.keys():
            theirs = block_ranges(experts)
            return f"it covers blocks {block_ranges(self.blocks)}, and the model has experts in blocks {theirs}"
        for block in self.blocks:
            if experts[block] != self.experts_per_block:
                return f"it has {self.experts_per_block} experts in a block, and the model has {experts[block]}"
        return None

    @abstractmethod
    def _amount(self) -> dict[str, str]: ...

    def _facts(self) -> dict[str, str]:
        facts = {
            "model": self.model_name,
            **self._amount(),
            "blocks": block_ranges(self.blocks),
            "experts per block": str(self.experts_per_block),
            "source": self.source,
        }
        return {name: printable(text) for name, text in facts.items() if text}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'; '.join(f'{name}: {text}' for name, text in self._facts().items())}>"

    def _repr_html_(self) -> str:
        return facts_html(type(self).__name__, self._facts())
