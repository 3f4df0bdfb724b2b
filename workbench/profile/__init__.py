"""Timers, NVTX ranges, and the records of ops, transfers and memory. Knows nothing of models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .profile import Profile
from .timers import AMBIENT, end, record, span, start

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Profile", "end", "record", "records", "reset", "span", "start", "summary"]


def records() -> pd.DataFrame:
    """What was timed outside any `record()` block: spans, `wb.ops` calls and eager decoders."""
    return AMBIENT.records()


def summary() -> pd.DataFrame:
    """`records()`, added up by name."""
    return AMBIENT.summary()


def reset() -> None:
    AMBIENT.clear()
