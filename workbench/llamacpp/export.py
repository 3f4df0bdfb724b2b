"""A placement and its settings as llama.cpp's arguments. Nothing that a model file says is among them."""

import re
from pathlib import Path

import numpy as np

from ..common.device_names import CPU, FIRST_GPU, llama_cpp_name
from ..errors import UnsupportedError
from ..placement.placement import OFFLOAD_BATCH, Placement
from ..placement.rules import DENSE_FFN, EXPERTS, Rule
from .builds import BATCHED_BENCH, CURRENT, Build
from .builds import is_llama_bench as is_llama_bench
from .gpus import split_flags
from .known_flags import BENCH
from .programs import OFFLOAD_VARIABLE
from .shells import shell_line as shell_line

FILLING_TOKENS = 128  # the half-life of the expert cache's counts
_LOGICAL_BATCH = 2048  # llama.cpp's default for -b, which may not be below -ub
_ALL_LAYERS = "999"  # for a program that takes only a number
_FIRST_BLOCKS = re.compile(r"blk\\\.\(([0-9|]+)\)(.*)")
_FIRST_BLOCKS_FLAGS = {EXPERTS: "--n-cpu-moe", DENSE_FFN: "--n-cpu-ffn"}
_FOREIGN_GROUP = re.compile(r"(?<!\\)\(\?[^:!]")  # lookbehinds, names and inline flags, which std::regex lacks


def environment(placement: Placement, build: Build = CURRENT) -> dict[str, str]:
    """Return the variables that go with the placement's arguments, for any of llama.cpp's programs."""
    if placement.offload_batch in (None, OFFLOAD_BATCH):
        return {}
    if not build.has_offload_variable:
        raise UnsupportedError(f"{build} always offloads from {OFFLOAD_BATCH} tokens up; use a newer build")
    return {OFFLOAD_VARIABLE: str(placement.offload_batch)}


def server_arguments(
    placement: Placement, context: int, batch: int, threads: int, build: Build = CURRENT, *, other_gpus: bool = True
) -> list[str]:
    """Return the arguments for llama-server. -np is always among them, since it would otherwise make four slots.

    `other_gpus` says that the machine has, or may have, cards that the placement must not use.
    """
    arguments = _placing_arguments(placement, build, other_gpus) + _batch_arguments(batch, threads)
    if placement.kv_on_cpu:
        arguments.append("-nkvo")
    if placement.offload_batch is None:
        arguments.append("--no-op-offload")
    if placement.kv_unified:
        arguments.append("-kvu")
    if placement.swa_full:
        arguments.append("--swa-full")
    arguments += ["-c", str(context), "-np", str(placement.slots)]
    arguments += ["-fa", "on"] if "-fa on" in build.flags else ["-fa"]
    if "--fit" in build.flags:
        arguments += ["--fit", "off"]
    build.check(arguments)
    return arguments


def bench_arguments(
    placement: Placement, batch: int, threads: int | str, build: Build = CURRENT, *, other_gpus: bool = True
) -> list[str]:
    """Return the arguments for llama-bench, which joins rules with `;`, fits nothing and sizes its own context."""
    if placement.moe_cache_mib:
        raise UnsupportedError(f"{BENCH} has no flags for the expert cache; {BATCHED_BENCH} takes llama-server's")
    arguments = _placing_arguments(placement, build, other_gpus, for_bench=True) + _batch_arguments(batch, threads)
    if placement.kv_on_cpu:
        arguments += ["-nkvo", "1"]
    if placement.offload_batch is None:
        arguments += ["-nopo", "1"]
    build.check(arguments, for_bench=True)
    return [*arguments, "-fa", "1"]


def work_arguments(model: Path, prompt: int, reply: int, depth: int | str) -> list[str]:
    """What llama-bench is to time. It leaves out a prompt or a reply of 0 tokens."""
    return ["-m", str(model), "-p", str(prompt), "-n", str(reply), "-d", str(depth)]


def batched_work_arguments(prompt: int | str, reply: int, repeats: int = 1) -> list[str]:
    """What llama-batched-bench is to time: for each prompt a row that fills the expert cache, then the repeats.

    It takes llama-server's arguments beside these, and skips a row that their -c has no room for. It has no depth: a
    reply comes right after its prompt.
    """
    replies = [max(reply, FILLING_TOKENS), *[reply] * repeats]
    return ["-npp", str(prompt), "-ntg", ",".join(map(str, replies)), "-npl", "1"]


def plain_rule(rule: Rule) -> list[str] | None:
    """Return the --cpu-moe, --n-cpu-moe N or --n-cpu-ffn N that stands for exactly this rule, if one does."""
    if rule.device != CPU:
        return None
    if rule.pattern == EXPERTS:
        return ["--cpu-moe"]
    match = _FIRST_BLOCKS.fullmatch(rule.pattern)
    if not match or match[2] not in _FIRST_BLOCKS_FLAGS:
        return None
    count = match[1].count("|") + 1
    return [_FIRST_BLOCKS_FLAGS[match[2]], str(count)] if match[1] == "|".join(map(str, range(count))) else None


def _placing_arguments(placement: Placement, build: Build, other_gpus: bool, for_bench: bool = False) -> list[str]:
    if placement.headroom is not None:
        raise UnsupportedError("llama.cpp has no flag for a headroom; give -ngl a count")
    build.check_cache_types(placement.kv_types)
    all_layers = "all" if "-ngl all" in build.flags and not for_bench else _ALL_LAYERS
    arguments = ["-ngl", all_layers if placement.gpu_layers is None else str(placement.gpu_layers)]
    arguments += _rule_arguments(placement.rules, build, for_bench)
    if placement.moe_cache_mib:
        arguments += ["--moe-cache-mib", str(placement.moe_cache_mib)]
    if _has_cpu_share(placement, build) and not for_bench:
        arguments += ["--moe-cache-cpu-share", _decimal(placement.moe_cache_cpu_share or 0)]
    arguments += device_arguments(placement, other_gpus, "/" if for_bench else ",")
    arguments += ["-ctk", placement.kv_types[0], "-ctv", placement.kv_types[1]]
    return arguments + build.load_arguments(placement.load_mode, for_bench)


def _has_cpu_share(placement: Placement, build: Build) -> bool:
    """A share of 0 is what a build without the flag does."""
    share = placement.moe_cache_cpu_share
    return bool(share) or (share is not None and build.has_cpu_share)


def _rule_arguments(rules: tuple[Rule, ...], build: Build, for_bench: bool) -> list[str]:
    """The first rule to match wins. A server puts a plain flag's rule before those of -ot, and llama-bench after."""
    arguments: list[str] = []
    if rules and (len(rules) == 1 or not for_bench):
        plain = plain_rule(rules[0])
        if plain and plain[0] in (build.bench_flags if for_bench else build.flags):
            arguments, rules = plain, rules[1:]
    for rule in rules:
        _check_rule(rule, ",=;" if for_bench else ",=")
    return [*arguments, "-ot", (";" if for_bench else ",").join(map(str, rules))] if rules else arguments


def _check_rule(rule: Rule, separators: str) -> None:
    if rule.residency != "resident":
        raise UnsupportedError(f"-ot {rule}: llama.cpp has no residency {rule.residency}")
    if found := [char for char in separators if char in rule.pattern]:
        raise UnsupportedError(f"-ot {rule}: llama.cpp would cut this regex at its `{found[0]}`; write it without")
    if group := _FOREIGN_GROUP.search(rule.pattern):
        raise UnsupportedError(f"-ot {rule}: llama.cpp's regular expressions have no `{group[0]}`")


def device_arguments(placement: Placement, other_gpus: bool = True, joiner: str = ",") -> list[str]:
    """Left to itself, llama.cpp spreads the model over all the GPUs that it sees. It computes only on those of -dev."""
    gpus, shares = placement.named_gpus, placement.tensor_split
    if only_in_rules := [gpu for gpu in gpus if gpu not in placement.layer_gpus]:
        if placement.gpu == CPU or (placement.gpus and not shares):
            name = llama_cpp_name(only_in_rules[0])
            raise UnsupportedError(f"a rule names {name}, which llama.cpp uses only if it is among the GPUs of -dev")
        shares = (shares or (1.0,)) + (0.0,) * len(only_in_rules)
    if gpus == (FIRST_GPU,) and not other_gpus:
        return []
    return split_flags(gpus or [CPU], shares, joiner)


def _batch_arguments(batch: int, threads: int | str) -> list[str]:
    return ["-b", str(max(batch, _LOGICAL_BATCH)), "-ub", str(batch), "-t", str(threads)]


def _decimal(number: float) -> str:
    return np.format_float_positional(float(number), trim="-")
