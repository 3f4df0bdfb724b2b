"""What an expert cache did in each block, from a Profile's records."""

from collections.abc import Iterable

import pandas as pd

from ..common.device_names import CPU
from ..opset.experts import CACHED, MISSED
from .labels import MISSED_EXPERT, PREFETCH, WAIT_FOR_CPU, WAIT_FOR_GPU
from .profile import Admissions

_COUNTS = ["hits", "cpu_misses", "link_misses", "admissions", "cpu_bytes", "link_bytes", "admitted_bytes"]
EXPERT_CACHE_COLUMNS = ["layer", *_COUNTS, "gpu_waited_us", "cpu_waited_us"]


def expert_cache_table(records: pd.DataFrame, admissions: Iterable[Admissions]) -> pd.DataFrame:
    """Return sums over all passes in which the two devices shared a block's experts."""
    rows = records.assign(us=records["end_us"] - records["start_us"])
    next_on_cpu = rows["layer"].where(rows["track"] == CPU).bfill()
    cpu_waits = rows["name"].isin([PREFETCH, WAIT_FOR_GPU])
    rows["layer"] = rows["layer"].mask(cpu_waits, next_on_cpu)
    is_combine = rows["op"].astype(str).str.startswith("Combine")
    is_on_cpu, is_over_link = rows["residency"] == MISSED, rows["kind"] == MISSED_EXPERT

    def total(column: str, where: pd.Series) -> pd.Series:
        return rows[where].groupby("layer")[column].sum()

    table = total("experts", is_combine & is_on_cpu).to_frame("cpu_misses")
    if table.empty:
        return pd.DataFrame(columns=EXPERT_CACHE_COLUMNS)
    table = table.assign(
        hits=total("experts", is_combine & (rows["residency"] == CACHED)),
        link_misses=total("experts", is_over_link),
        cpu_bytes=total("bytes", is_on_cpu & ~is_combine),
        link_bytes=total("bytes", is_over_link),
        gpu_waited_us=total("us", rows["name"] == WAIT_FOR_CPU),
        cpu_waited_us=total("us", cpu_waits),
    ).fillna(0)
    table["hits"] -= table["link_misses"]
    uploads = [
        (layer, count, count * nbytes)
        for each in admissions
        for layer, count, nbytes in zip(*each, strict=True)
        if count
    ]
    columns = ["admissions", "admitted_bytes"]
    by_layer = pd.DataFrame(uploads, columns=["layer", *columns]).groupby("layer").sum()
    table[columns] = by_layer.reindex(table.index, fill_value=0)
    return table.astype(dict.fromkeys(_COUNTS, "int64")).reset_index()[EXPERT_CACHE_COLUMNS]
