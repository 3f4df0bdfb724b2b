"""The Profile: raw timings as they arrive, and DataFrames on request."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ..common.display import verbatim_html
from .labels import Label

if TYPE_CHECKING:
    import pandas as pd


class StampSource(Protocol):
    def flush(self) -> None: ...


class Run(NamedTuple):
    """Work that one queue did in a row: a start and an end for each label."""

    labels: tuple[Label, ...]
    position: int
    stamps: np.ndarray
    counts: np.ndarray | None = None  # see Label.counter


class Admissions(NamedTuple):
    """How many experts of each block were uploaded to the cache during one pass."""

    layers: tuple[int, ...]
    counts: np.ndarray
    expert_bytes: np.ndarray


class Profile:
    """Times are in the nanoseconds of `time.perf_counter_ns`, whichever device they were taken on."""

    def __init__(self, limit: int | None = None) -> None:
        """With a `limit`, only that many of the latest entries of each kind are kept."""
        self.spans: deque[tuple[str, str, int, int]] = deque(maxlen=limit)  # name, category, start, end
        self.runs: deque[Run] = deque(maxlen=limit)
        self.chains: deque[tuple[tuple[tuple[str, str], ...], np.ndarray]] = deque(maxlen=limit)  # spans timed in C
        self.vram: deque[tuple[int, str, int]] = deque(maxlen=limit)  # time, device, bytes
        self.admissions: deque[Admissions] = deque(maxlen=limit)
        self.tick_ns: dict[str, int] = {}
        self.unread: set[StampSource] = set()  # whose stamps are still on their device

    def collect(self) -> None:
        for source in list(self.unread):
            source.flush()

    def clear(self) -> None:
        self.collect()
        for entries in (self.spans, self.chains, self.runs, self.vram, self.admissions):
            entries.clear()

    def records(self) -> pd.DataFrame:
        """One row per op, transfer and host span, with start, end and track."""
        from .tables import build_records

        self.collect()
        return build_records(self)

    def ops(self) -> pd.DataFrame:
        """One row per op in a layer, then the Gap, Wait, Sample and Host time around them."""
        from .tables import op_table

        return op_table(self.records(), self.tick_ns)

    def transfers(self) -> pd.DataFrame:
        from .tables import transfer_table

        return transfer_table(self.records())

    def expert_cache(self) -> pd.DataFrame:
        """One row per cached block: where its experts ran, what was uploaded, and who waited for whom."""
        from .expert_cache import expert_cache_table

        return expert_cache_table(self.records(), self.admissions)

    def summary(self) -> pd.DataFrame:
        """Time by name: ops and transfers as their device timed them, and the spans around them."""
        from .tables import summary_table

        return summary_table(self.records())

    def export_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write a Chrome trace, which ui.perfetto.dev opens."""
        from .chrome_trace import write_chrome_trace

        return write_chrome_trace(self.records(), Path(path))

    def timeline(self, step: int | None = None, ax: Any = None) -> Any:
        """Draw one token; by default the one of median length."""
        from ..plots import timeline
        from .tables import one_step

        return timeline(one_step(self.records(), step), ax=ax)

    def __repr__(self) -> str:
        return self.summary().to_string(index=False, float_format="{:.1f}".format)

    def _repr_html_(self) -> str:
        return verbatim_html(self.summary().to_html(index=False, na_rep="", float_format="{:,.1f}".format))
