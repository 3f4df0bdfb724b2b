"""What tells runs apart, and the names made of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import pandas as pd

from ..common.units import format_size
from ..llamacpp.bench_runs import SETTINGS_JOINER

Traits = dict[str, str]  # a run's value along each axis that it has one for

# Axes, with their wording in a name. Each of llama-bench's `settings` is an axis too.
MAIN_AXES = {
    "machine": "{}",
    "engine": "{}",
    "model": "{}",
    "placement": "{}",
    "mode": "{}",
    "depth": "depth {}",
    "tokens": "{} tokens",
    "threads": "{} threads",
    "batch": "batch {}",
    "cold": "{}",
}
_SETTING_AXES = {"kv_type": "KV {}", "vram_budget_bytes": "budget {}"}
# These mostly follow from the others, as the context does from the depth. They count only between runs that tie.
TIE_BREAKERS = {
    "context": "context {}",
    "depth_fill": "{} fill",
    "fingerprint": "file {:.8}",
    "model_bytes": "{}",
    "model_file": "{}",
    "build": "build {}",
}
_WORDING = MAIN_AXES | _SETTING_AXES | TIE_BREAKERS
_SETTING = "settings."  # before the name of one, which is the file's and could be that of another axis
_TRADE_WORDS = re.compile(
    r"\((R|TM)\)| (CPU )?@ [\d.]+GHz| (\d+-Core )?Processor|\b(NVIDIA|GeForce|Intel|AMD)(\(R\))? "
)
_KV_FLAGS = r"-ct[kv]\b|--cache.type"


def _budget_text(nbytes: int) -> str:
    """Return a size in the largest unit that keeps it exact, so that no two budgets read alike."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"


_TEXT_OF: dict[str, Callable[[Any], str]] = {
    "cold": lambda cold: "cold" if cold else "warm",
    "vram_budget_bytes": lambda nbytes: _budget_text(int(nbytes)),
    "model_bytes": format_size,  # a markdown table has no more digits
}


def traits_of(runs: pd.DataFrame) -> list[Traits]:
    """Return each run's traits."""
    traits: list[Traits] = [{} for _ in range(len(runs))]
    for axis in runs.columns.intersection([*_WORDING, "settings"]):
        text_of = _TEXT_OF.get(axis, str)
        for run, value, is_known in zip(traits, runs[axis].tolist(), runs[axis].notna().tolist(), strict=True):
            if is_known and value != "":
                run[axis] = text_of(value)
    for run in traits:
        for setting in filter(None, run.pop("settings", "").split(SETTINGS_JOINER)):
            name, _, value = setting.partition("=")
            run[_SETTING + name] = value
    return traits


def axis_name(axis: str) -> str:
    """Return the name of an axis's column, or of its setting."""
    return axis.removeprefix(_SETTING)


def is_setting(axis: str) -> bool:
    """Return whether a run that has no value along this axis ran with the default."""
    return axis not in MAIN_AXES and axis not in TIE_BREAKERS


def varying_axes(runs: list[Traits]) -> list[str]:
    """Return the axes, tie-breakers aside, along which the runs differ.

    Engines differ in which settings they state, so a setting counts only if it varies within an engine.
    """
    axes = [axis for axis in MAIN_AXES if _varies(runs, axis)]
    engines = _groups(runs, [run.get("engine") for run in runs])
    settings = dict.fromkeys([*_SETTING_AXES, *(axis for run in runs for axis in run if is_setting(axis))])
    return axes + [axis for axis in settings if any(_varies(same, axis) for same in engines)]


def _varies(runs: list[Traits], axis: str) -> bool:
    values = {run.get(axis) for run in runs}
    if axis in ("threads", "batch", "depth", "tokens"):  # a count that is unknown is not a different one
        values.discard(None)
    return len(values) > 1


def _groups(runs: list[Traits], keys: Iterable[Hashable]) -> list[list[Traits]]:
    groups = defaultdict(list)
    for run, key in zip(runs, keys, strict=True):
        groups[key].append(run)
    return list(groups.values())


def _named_axes(runs: list[Traits], placements_state_kv: bool) -> list[str]:
    """Return the axes that the names of one phase's runs show, in their order."""
    varying = varying_axes(runs)
    shown = [axis for axis in MAIN_AXES if axis in varying or axis == "placement"]
    shown += [axis for axis in varying if is_setting(axis)]
    engines = _groups(runs, [run.get("engine") for run in runs])
    if "mode" in shown and not any(_varies(same, "mode") for same in engines):
        shown.remove("mode")
    if "kv_type" in shown and placements_state_kv:
        shown.remove("kv_type")
    for axis in ["threads", "batch", "kv_type", *TIE_BREAKERS]:
        tied = _groups(runs, [tuple(run.get(name) for name in shown) for run in runs])
        if any(len({run.get(axis) for run in same}) > 1 for same in tied):
            shown.append(axis)
    return shown


def _wording(axis: str, value: str) -> str:
    if axis in _WORDING:
        return _WORDING[axis].format(value)
    return f"{axis_name(axis)}={value}" if value else axis_name(axis)


def short_machine_names(machines: Iterable[str]) -> dict[str, str]:
    """Return each machine's name without makers and trade marks, unless two would then read alike."""
    short = {name: _TRADE_WORDS.sub("", name) for name in machines}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def case_names(runs: pd.DataFrame, without: tuple[str, ...] = ()) -> pd.Series:
    """Return each run's placement, with whatever else tells it from the others of its phase."""
    names = [""] * len(runs)
    for positions in runs.groupby("phase").indices.values():
        phase = runs.iloc[positions]
        traits = traits_of(phase)
        machines = short_machine_names(run["machine"] for run in traits if "machine" in run)
        traits = [run | {"machine": machines[run["machine"]]} if "machine" in run else run for run in traits]
        states_kv = phase["placement"].astype(str).str.contains(_KV_FLAGS).any()
        shown = [axis for axis in _named_axes(traits, states_kv) if axis not in without]
        for position, run in zip(positions, traits, strict=True):
            names[position] = ", ".join(_wording(axis, run[axis]) for axis in shown if axis in run)
    return pd.Series(names, index=runs.index, dtype=object)


def numbered(names: Iterable[str], phases: Iterable[str]) -> list[str]:
    """Return the names, with a number after each that occurs more than once in its phase."""
    cases = list(zip(names, phases, strict=True))
    totals = Counter(cases)
    seen: Counter[tuple[str, str]] = Counter()
    unique = []
    for name, phase in cases:
        seen[name, phase] += 1
        unique.append(name if totals[name, phase] == 1 else f"{name} ({seen[name, phase]})")
    return unique


def run_names(runs: pd.DataFrame) -> pd.Series:
    """Return a name for each run that no other of its phase has: repetitions of a case are numbered."""
    return pd.Series(numbered(case_names(runs), runs["phase"]), index=runs.index, dtype=object)
