"""Is B faster than A, slower, or within noise, and which ops explain it?"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..common.display import list_html, printable
from ..common.formatting import table_html, table_text
from ..errors import WorkbenchError
from .pairing import pair_runs
from .results import PathLike, Results

_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # of a median, in standard errors of the mean
_WIDEST = 700.0  # half-width whose exponential is still a float
_LLAMA_BENCH_REPEATS = 5  # its default; its CSV and markdown do not say


@dataclass(frozen=True)
class Comparison:
    """`runs` has a row per pair with B's speed over A's; `ops` the change per token of each kind of op."""

    runs: pd.DataFrame
    ops: pd.DataFrame
    notes: list[str]

    @property
    def regressed(self) -> bool:
        """Whether some case is slower in B, or ran in A and not in B."""
        return bool(self.runs["verdict"].isin(["slower", "failed"]).any())

    def __repr__(self) -> str:
        return "\n".join([table_text(self.runs), *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        return table_html(self.runs) + list_html(self.notes)


def compare(
    a: Results | PathLike, b: Results | PathLike, confidence: float = 0.99, threshold_pct: float = 1.0
) -> Comparison:
    """Pair the runs of A and B. A change counts if its interval excludes 1 and it exceeds `threshold_pct`."""
    if not (0 < confidence < 1 and threshold_pct >= 0):
        raise WorkbenchError("confidence must lie between 0 and 1, and the threshold must not be negative")
    a, b = (side if isinstance(side, Results) else Results.load(side) for side in (a, b))
    _require_speeds(a, "A")
    _require_speeds(b, "B")
    firsts, seconds, notes = pair_runs(a.runs[a.runs["tokens_per_s"].notna()], b.runs[b.runs["status"] != "skipped"])
    if (firsts["repeats"].isna() | (seconds["repeats"].isna() & (seconds["status"] == "ok"))).any():
        notes.append(f"llama-bench's CSV and markdown give no repeat count; {_LLAMA_BENCH_REPEATS} is assumed")
    ops = _op_changes(_time_by_role(a, firsts), _time_by_role(b, seconds))
    ops_of_pair = defaultdict(list)
    for op in ops.itertuples():
        ops_of_pair[op.pair].append(op)
    rows = []
    for pair, (first, second) in enumerate(zip(firsts.itertuples(), seconds.itertuples(), strict=True)):
        ratio = second.tokens_per_s / first.tokens_per_s
        spread = math.exp(half_width(first, second, confidence))
        verdict = _verdict(ratio, spread, threshold_pct)
        rows.append(
            {
                "case": first.case,
                "phase": first.phase,
                "a_tokens_per_s": first.tokens_per_s,
                "b_tokens_per_s": second.tokens_per_s,
                "ratio": ratio,
                "ratio_low": ratio / spread,
                "ratio_high": ratio * spread,
                "verdict": verdict,
                "explained_by": second.reason if verdict == "failed" else _explain(ops_of_pair[pair], verdict),
            }
        )
    named_ops = firsts[["case", "phase"]].reset_index(names="pair").merge(ops, on="pair").drop(columns="pair")
    return Comparison(pd.DataFrame(rows), named_ops, notes)


def _require_speeds(side: Results, name: str) -> None:
    """Refuse a speed that has no ratio."""
    speeds = side.runs["tokens_per_s"]
    if len(impossible := side.runs[(speeds <= 0) | (speeds == math.inf)]):
        run = impossible.iloc[0]
        raise WorkbenchError(f"run {run['run_id']} of {name} has {run['tokens_per_s']:g} tokens per second")


def _verdict(ratio: float, spread: float, threshold_pct: float) -> str:
    if math.isnan(ratio):
        return "failed"
    if math.isnan(spread):
        return "too few repeats"
    if ratio / spread <= 1 <= ratio * spread or abs(ratio - 1) * 100 <= threshold_pct:
        return "within noise"
    return "faster" if ratio > 1 else "slower"


def half_width(first: Any, second: Any, confidence: float) -> float:
    """Return half of Welch's interval for the logarithm of the ratio of two medians."""
    from scipy.special import stdtrit  # the quantile of Student's t, without the second that scipy.stats takes to load

    counts = [_LLAMA_BENCH_REPEATS if pd.isna(run.repeats) else run.repeats for run in (first, second)]
    if min(counts) < 2:
        return math.nan
    variances = [(_MEDIAN_ERROR * run.noise_pct / 100) ** 2 / n for run, n in zip((first, second), counts, strict=True)]
    if (total := sum(variances)) == 0:
        return 0.0
    freedom = total**2 / sum(variance**2 / (n - 1) for variance, n in zip(variances, counts, strict=True))
    return min(stdtrit(freedom, (1 + confidence) / 2) * math.sqrt(total), _WIDEST)


def _time_by_role(side: Results, paired: pd.DataFrame) -> pd.DataFrame:
    """Return the µs per token of each kind of op in each pair's run."""
    times = side.time_by_op().groupby(["run_id", "role"])["us_per_token"].sum().reset_index()
    return paired[["run_id"]].reset_index(names="pair").merge(times, on="run_id").drop(columns="run_id")


def _op_changes(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    """Return the change of each kind of op, the largest first, for the pairs whose runs were both profiled."""
    table = pd.merge(
        a[a["pair"].isin(b["pair"])].rename(columns={"us_per_token": "a_us_per_token"}),
        b[b["pair"].isin(a["pair"])].rename(columns={"us_per_token": "b_us_per_token"}),
        on=["pair", "role"],
        how="outer",
    ).fillna({"a_us_per_token": 0.0, "b_us_per_token": 0.0})
    table["change_us"] = table["b_us_per_token"] - table["a_us_per_token"]
    table["change_pct"] = 100 * table["change_us"] / table["a_us_per_token"].where(table["a_us_per_token"] > 0)
    return table.sort_values("change_us", key=abs, ascending=False, kind="stable").sort_values("pair", kind="stable")


def _explain(ops: list[Any], verdict: str) -> str:
    """Return the ops, three at most, that each make a fifth or more of the change in that direction."""
    if verdict not in ("faster", "slower"):
        return ""
    moved = [op for op in ops if (op.change_us > 0 if verdict == "slower" else op.change_us < 0)]
    total = sum(op.change_us for op in moved)
    leading = [op for op in moved if op.change_us / total >= 0.2][:3]
    if moved and not leading:
        return "no single op"
    return ", ".join(
        f"{op.role} {op.change_us:+,.0f} µs" + ("" if math.isnan(op.change_pct) else f" ({op.change_pct:+.0f}%)")
        for op in leading
    )
