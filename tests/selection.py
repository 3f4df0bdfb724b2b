"""Which cases of the large sweeps wait for --exhaustive. Those on a real GPU never do."""

import re
import zlib
from collections import defaultdict

import pytest

# Of these cross products, enough cases run that each group of parameters takes every combination of its values.
COVERED = {
    "test_reference_models_with_a_gpu": ["name placement", "name mode", "placement mode"],
    "test_reference_models_over_several_gpus": ["name placement", "placement mode"],
    "test_counted_transfers_are_the_schedules": ["model placement", "model mode", "placement mode"],
    "test_attention": ["backend heads", "backend fused", "heads fused"],
    "test_attention_over_a_quantised_cache": ["backend types", "backend size", "size types"],
    "test_experts_read_only_those_chosen": ["backend dtype", "backend tokens", "dtype tokens"],
    "test_windows_sinks_and_a_shared_cache": ["backend", "window"],
    "test_every_way_to_hold_a_weight_stays_on_the_fast_path_bound": ["model", "placement"],
    "test_llama_bench_rows_that_differ_in_one_column": ["column", "form"],
    "test_fit_leaves_its_margin_and_little_more": ["model", "flags"],
}

# Cases by the start of their names.
LEFT_OUT = [
    # Emulated floating point is very slow. The reference models have long contexts, windows and latents in small.
    r"test_attention\[neon-dot-(?!2-2-22-22-fused)",
    r"test_attention_over_a_quantised_cache\[neon-dot-(?!96-32-q8_0/q8_0)",
    r"test_windows_sinks\w*\[neon-dot-",
    r"test_a_latent_cache\w*\[neon-dot-.*576-",
    r"test_experts\w*\[neon-dot-(?!Q4_K).*-600",
    # These families have no op that the others lack.
    r"test_reference_models\[(llama3-rope|qwen3|mixtral|qwen35|qwen35moe|gemma3|mistral3|phi3)-neon-dot",
    # The number of heads selects no vector code, and these two families differ from others only in single ops.
    r"test_attention\[(avx2|portable)-35-",
    r"test_reference_models_with_a_gpu\[stand-in-(llama3-rope|mixtral)-(-|gpu-f32|attention)",
    # Its Q4_K_M has matrices of Q8_0 too.
    r"test_smollm2_from_llama_quantize\w*\[cpu-Q8_0\]",
    # These take the code of sm_61 or of sm_120.
    r"test_kernels_compile\[(rows-sm_75|rows-sm_90|attention-sm_90)\]",
]
# The `backend` without dot products differs from the other Arm build in that alone.
PLAIN_NEON = r"test_linear\[neon-(Q8_.|Q4_K|Q5_0|Q6_K|IQ4_XS|IQ3_XXS)\]"


def cases(usual, further):
    """Return parameters of which the `further` ones wait for --exhaustive."""
    return [*usual, *(pytest.param(case, marks=pytest.mark.exhaustive) for case in further)]


def left_out(items):
    """Return the tests that a usual run does without."""
    on_host = [item for item in items if not item.get_closest_marker("gpu")]
    dropped = {item for item in items if item.get_closest_marker("exhaustive")} & set(on_host)
    dropped |= set(filter(is_listed, on_host))
    sweeps = defaultdict(list)
    for item in on_host:
        if item.originalname in COVERED and item not in dropped:
            sweeps[item.path, item.originalname].append(item)
    for (_, name), sweep in sweeps.items():
        dropped |= set(sweep) - covering(sweep, COVERED[name])
    return dropped


def is_listed(item):
    if hasattr(item, "callspec") and item.callspec.params.get("backend") == "neon":
        return not re.match(PLAIN_NEON, item.name)
    return any(re.match(pattern, item.name) for pattern in LEFT_OUT)


def covering(sweep, groups):
    """Return few cases that have all combinations: each time, the one that adds most."""
    combinations = {
        case: {(group, *(repr(case.callspec.params[name]) for name in group.split())) for group in groups}
        for case in sweep
    }
    sweep = sorted(sweep, key=lambda case: zlib.crc32(case.name.encode()))  # so that ties favour no value
    missing, chosen = set().union(*combinations.values()), set()
    while missing:
        best = max(sweep, key=lambda case: len(combinations[case] & missing))
        chosen.add(best)
        missing -= combinations[best]
    return chosen
