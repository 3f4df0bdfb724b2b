"""Predicts recorded runs again, from the profile that was recorded with them. It needs no GPU."""

from pathlib import Path
from typing import Any

import pandas as pd

import workbench as wb

from .planner_predictions import PROMPT
from .planner_rows import Rows


def reprice(out: Path, machine: wb.Machine) -> None:
    """Replace each table's `predicted_` columns with the present cost model's."""
    for name in ("shapes", "predictions"):
        rows = Rows(out / f"{name}.csv")
        if rows.table.empty:
            continue
        fresh = pd.concat([_predicted(row, machine) for row in rows.table.to_dict("records")], ignore_index=True)
        columns = [column for column in rows.table if column.startswith("predicted_")]
        rows.table[columns] = fresh[columns]
        if "error_pct" in rows.table:
            rows.table["error_pct"] = 100 * (fresh["predicted_tokens_per_s"] / rows.table["tokens_per_s"] - 1)
        rows.save()


def _predicted(row: dict[Any, Any], machine: wb.Machine) -> pd.DataFrame:
    settings = {name: row[name] for name in ("batch", "threads", "engine")}
    return wb.predict(row["model"], row["placement"], row["context"], row["depth"], machine, prompt=PROMPT, **settings)
