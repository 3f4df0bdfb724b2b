"""Conclusions, computed from the figures. Each is a Note whose heading says whose figures they are."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from ..common.display import sentence
from ..common.formatting import figure
from ..common.provenance import MEASURED, PREDICTED, SIMULATED, in_words, provenance_of
from ..common.units import format_size
from ..ops.lab.crossing import crossovers
from ..planning.choosing import distinct_parts
from ..results import Results
from ..results.analysis import ACCOUNT_PARTS, measured
from ..results.comparison import half_width
from ..tracing import Trace
from .output import Note

_CONFIDENCE = 0.95
_PARTS = ("the CPU's ops", "the GPU's ops", "transfers", "waiting", "the host's overhead", "sampling")
_PART_NAMES = dict(zip(ACCOUNT_PARTS, _PARTS, strict=True))
_COPIES = {
    "none": "without copies",
    "activations": "with its input and result copied",
    "weights": "with its weights sent",
}


def _note(table: pd.DataFrame, lines: Iterable[str], basis: str = MEASURED) -> Note:
    heading = in_words(provenance_of(table, basis)).replace("\n", ". ")
    return Note(heading, tuple(lines) or ("There are no figures to conclude from.",))


def _share(run: Any, other: Any, whole: str) -> str:
    """Return one run's speed as a share of another's, and whether their noise could explain the difference."""
    share, limit = run.tokens_per_s / other.tokens_per_s, half_width(run, other, _CONFIDENCE)
    words = f"{share:.{1 if share < 0.1 else 0}%} of {whole}"
    if math.isnan(limit):
        return f"{words} (too few repeats to tell)"
    return f"{words} (within noise)" if abs(math.log(share)) <= limit else words


def _speed(run: Any) -> str:
    vram = f" in {format_size(int(run.vram_peak_bytes))} of VRAM" if run.vram_peak_bytes else ""
    return f"{figure(run.tokens_per_s)} tokens/s{vram}"


def ranking(results: Results) -> Note:
    """For each piece of work, the fastest placement and how far the others are behind it."""
    runs, lines = measured(results.runs), []
    for (phase, depth, tokens), rows in runs.groupby(["phase", "depth", "tokens"], sort=False):
        work = "Decode" if phase == "decode" else f"A prompt of {tokens:,}"
        work += f" at depth {depth:,}" if runs["depth"].any() else ""
        best, *others = rows.sort_values("tokens_per_s", ascending=False).itertuples()
        if not others:
            lines.append(f"{work}: only {best.placement} has figures, {_speed(best)}.")
            continue
        behind = [f"{run.placement} has {_share(run, best, 'that')}" for run in others]
        lines.append(f"{work}: {best.placement} leads with {_speed(best)}; {'; '.join(behind)}.")
    return _note(results.runs, lines)


def depth(results: Results) -> Note:
    """What each placement loses between the least and the greatest depth, and which leads at the greatest."""
    runs, lines = measured(results.runs), []
    for placement, rows in runs[runs["phase"] == "decode"].groupby("placement", sort=False):
        ordered = list(rows.sort_values("depth").itertuples())
        shallow, deep = ordered[0], ordered[-1]
        if deep.depth > shallow.depth:
            share = _share(deep, shallow, f"its speed at depth {shallow.depth:,}")
            lines.append(f"At depth {deep.depth:,}, {placement} has {share}.")
    if runs["placement"].nunique() > 1:
        lines += ranking(results.select(depth=runs["depth"].max())).lines
    return _note(results.runs, lines)


def time_goes(results: Results) -> Note:
    """For each decode, the part of a token that takes longest, and sampling where it matters."""
    table, lines = results.select(phase="decode").account(), []
    for case, (_, parts) in zip(table["case"], table[ACCOUNT_PARTS].fillna(0).iterrows(), strict=True):
        shares = (parts / parts.sum()).sort_values(ascending=False)
        named = [f"{_PART_NAMES[part]} {share:.0%}" for part, share in shares.items() if share >= 0.05]
        lines.append(f"{case}: of {figure(parts.sum() / 1e3)} ms, {', '.join(named)}.")
    return _note(results.runs, lines)


def bandwidth(run: Results) -> Note:
    """How near each device's ops of one run come to its memory's speed, and the op that loses most time to it."""
    table, lines = run.roofline().dropna(subset="bandwidth_pct"), []
    table = table.assign(lost_us=table["total_us"] * (1 - table["bandwidth_pct"] / 100))
    for device, rows in table.groupby("device"):
        share, worst = 1 - rows["lost_us"].sum() / rows["total_us"].sum(), rows.loc[rows["lost_us"].idxmax()]
        line = f"The ops on {device} read at {share:.0%} of the speed of a plain read."
        if share > 1:
            line += " That is possible where the weights fit in a cache."
        elif worst["lost_us"] > 0:
            line += f" Most time is lost in {worst['role']}, at {worst['bandwidth_pct']:.0f}%."
        lines.append(line)
    return _note(run.runs, lines)


def disk(results: Results) -> Note:
    """What decoding costs when the model has to be read from the disk."""
    runs, lines = measured(results.runs), []
    for warm, cold in zip(runs[~runs["cold"]].itertuples(), runs[runs["cold"]].itertuples(), strict=False):
        if not cold.disk_bytes_per_token > 0:
            lines.append(
                "Nothing was read from the disk: the file stayed in RAM, so this says nothing of a cold start."
            )
            continue
        share = _share(cold, warm, "the warm speed")
        read = format_size(int(cold.disk_bytes_per_token))
        lines.append(f"Cold, a token read {read} from the disk, at {share}.")
    return _note(results.runs, lines)


def profilers(trace: Trace) -> Note:
    """How far the workbench's own timers and counts are from nsys's, in decode."""
    assert trace.results is not None
    ops, lines = trace.check_ops().query("phase == 'decode'").dropna(subset="difference_us"), []
    for device, rows in ops.groupby("device"):
        worst = rows.loc[rows["difference_us"].abs().idxmax()]
        lines.append(
            f"On {device} the two differ by at most {figure(abs(worst['difference_us']))} µs a call: {worst['op']}, "
            f"{figure(worst['us_per_call'])} µs by our timers and {figure(worst['nsys_us_per_call'])} by nsys."
        )
    if len(copies := trace.check_transfers()):
        are_equal = (copies["count"] == copies["nsys_count"]) & (copies["bytes"] == copies["nsys_bytes"])
        lines.append(f"Their counts and bytes of copies {'are equal' if are_equal.all() else 'differ'}.")
    return _note(trace.results.runs, lines)


def routing(rates: pd.DataFrame, share: float) -> Note:
    """What a cache of about `share` of the experts would hit, beside whole blocks of the same size."""
    nearest = min(rates["share"], key=lambda simulated: abs(simulated - share))
    hits = rates[rates["share"] == nearest].set_index("policy")["simulated_hit_pct"]
    line = (
        f"With room for {nearest:.0%} of the experts, whole blocks serve {nearest:.0%} of the choices. In simulation "
        f"the workbench's cache serves {hits['workbench']:.0f}% and llama.cpp's {hits['llama.cpp']:.0f}%; "
        f"none could serve more than {hits['optimum']:.0f}%."
    )
    return _note(rates, [line], SIMULATED)


def cache(run: Results) -> Note:
    """One run's hits and uploads, and which device waited for the other."""
    sums, tokens = run.expert_cache.sum(numeric_only=True), run.runs["tokens"].iloc[0]
    choices = sums["hits"] + sums["cpu_misses"] + sums["link_misses"]
    lines = [
        f"{sums['hits'] / choices:.0%} of the chosen experts were in VRAM, {sums['link_misses'] / choices:.0%} were "
        f"sent there, and {sums['cpu_misses'] / choices:.0%} ran on the CPU.",
        f"A token admitted {figure(sums['admissions'] / tokens)} experts. The GPU waited "
        f"{figure(sums['gpu_waited_us'] / tokens)} µs of it for the CPU, and the CPU "
        f"{figure(sums['cpu_waited_us'] / tokens)} µs for the GPU.",
    ]
    return _note(run.runs, lines)


def crossings(table: pd.DataFrame) -> Note:
    """For each op of a sweep, from which shape on the GPU's best kernel beats the CPU."""
    found, lines = crossovers(table).sort_values("speedup_at_largest", ascending=False), []
    for row in found.drop_duplicates(["op", "dtype", "transfers"]).sort_values(["op", "dtype"]).itertuples():
        verdict = {"always": "wins at every size", "never": "does not win", "from": f"wins from {row.from_shape} on"}
        lines.append(
            f"{row.op} in {row.dtype}, {_COPIES[row.transfers]}: the GPU {verdict[row.gpu_wins]}, and has "
            f"{figure(row.speedup_at_largest)} times the CPU's speed at the largest."
        )
    return _note(table, lines or ["Nothing ran on a GPU, so there is no crossover."])


def upgrades(table: pd.DataFrame) -> Note:
    """For each model of `wb.choose`, its speed on the first machine, and what each of the others would gain."""
    table, lines = table.assign(short=distinct_parts(table["machine"])[1]), []
    for model, rows in table.groupby("model", sort=False):
        first, *others = rows.itertuples()
        parts = [
            f"{figure(first.predicted_tokens_per_s)} tokens/s on the first machine"
            if first.status == "ok"
            else f"no plan on the first machine, since {first.reason}"
        ]
        for row in others:
            if row.status != "ok":
                gain = "no plan"
            elif first.status != "ok":
                gain = f"{figure(row.predicted_tokens_per_s)} tokens/s"
            else:
                gain = f"{row.predicted_tokens_per_s / first.predicted_tokens_per_s - 1:+.0%}"
                low, high = first.predicted_low_tokens_per_s, first.predicted_high_tokens_per_s
                if low <= row.predicted_tokens_per_s <= high:
                    gain += " (within the first's range)"
            parts.append(f"{row.short}: {gain}")
        lines.append(f"{model}: {'; '.join(parts)}.")
    return Note(
        f"{PREDICTED} for {table['engine'].iloc[0]}; the first machine is {table['machine'].iloc[0]}", tuple(lines)
    )


def verification(table: pd.DataFrame) -> Note:
    """Whether the plan ran as fast as was predicted, and whether a rival ran faster, from `plan.verify()`."""
    plan, lines = table.iloc[0], []
    if plan["status"] == "ok":
        is_within = plan["predicted_low_tokens_per_s"] <= plan["tokens_per_s"] <= plan["predicted_high_tokens_per_s"]
        lines.append(
            f"The plan ran at {figure(plan['tokens_per_s'])} tokens/s ± {plan['noise_pct']:.0f}%, "
            f"{'inside' if is_within else 'outside'} the range around the {figure(plan['predicted_tokens_per_s'])} "
            f"that were predicted for {plan['machine']}."
        )
        best = table.loc[table["tokens_per_s"].idxmax()]
        lead_pct = 100 * (best["tokens_per_s"] / plan["tokens_per_s"] - 1)
        is_beaten = lead_pct > plan["noise_pct"] + best["noise_pct"]
        lines.append(
            f"{best['candidate']} ({best['placement']}) decoded {lead_pct:.0f}% faster."
            if is_beaten
            else "No rival decoded faster by more than the noise."
        )
    lines += [
        sentence(f"{row.candidate} did not run: {row.reason}") for row in table.itertuples() if row.status != "ok"
    ]
    return Note(f"{MEASURED} in {plan['engine']} on {plan['measured_on']}", tuple(lines))
