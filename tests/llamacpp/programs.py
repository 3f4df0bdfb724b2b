"""Stand-ins for llama.cpp's programs, and seeded placements to export."""

import json
import sys

from workbench.placement import Placement
from workbench.placement.placement import LOAD_MODES

CURRENT_HELP = """\
-ngl,  --gpu-layers N     a count, 'auto' or 'all'
-fa,   --flash-attn [on|off|auto]
-ctk,  --cache-type-k TYPE
                          allowed values: f16, q8_0,
                          q4_0
                          (default: f16)
-lm,   --load-mode MODE   the ways:
                          - none: as --no-mmap once did
-dev,  --device <dev1,dev2>
-cmoe, --cpu-moe
-ncmoe, --n-cpu-moe N
-fit,  --fit [on|off]
--moe-cache-mib N
--moe-cache-cpu-share F
"""
BENCH_HELP = "  -ngl, --n-gpu-layers <n>\n  -ot --override-tensor <rule>;...\n  -dev, --device <dev0/dev1>\n"
CURRENT_BENCH_HELP = BENCH_HELP + "  -lm, --load-mode <auto|none>\n  -ncmoe, --n-cpu-moe <n>\n"
OLDER_BENCH_HELP = BENCH_HELP + "  -mmp, --mmap <0|1>\n  -dio, --direct-io <0|1>\n"

_RULES = [
    "",
    "--cpu-moe",
    "--n-cpu-moe 1",
    "--n-cpu-moe 2",
    "--n-cpu-ffn 2",
    "--n-cpu-moe 1 -ot ^output=CPU",
    "-ot ^output=CPU --cpu-moe",
    r"-ot '^blk\.(0|[2-9])\.ffn_(gate|up)_exps\.(weight|bias)$=CPU,attn_[qk]\.w.*t$=CPU'",
]


def program(folder, name, usage, body=""):
    """Write a program that prints `usage` for --help. Otherwise it logs its call, and runs `body` with its `flags`."""
    path = folder / name
    path.write_text(
        f"#!{sys.executable} -IS\nimport json, os, sys\n"
        f"if '--help' in sys.argv: print({usage!r}); sys.exit()\n"
        "flags = dict(zip(sys.argv[1:], sys.argv[2:]))\n"
        "flags |= {name: value for name, value in os.environ.items() if name.startswith(('GGML_', 'LLAMA_ARG_'))}\n"
        f"print(json.dumps(flags), file=open({str(path) + '.log'!r}, 'a'))\n{body}\n"
    )
    path.chmod(0o755)
    return path


def calls(path):
    """Of each call, the word after each word, and llama.cpp's variables."""
    return [json.loads(line) for line in path.with_name(f"{path.name}.log").read_text().splitlines()]


def random_placement(rng, build, several_gpus=True):
    """A placement that `build` can express."""
    cache_mib = rng.choice([0, 1, 4200]) if build.has_expert_cache else 0
    splits = [{"gpus": ("cuda:1", "cuda:0")}, {"tensor_split": (3, 0.25, 11)}] if several_gpus else []
    return Placement(
        gpu_layers=rng.choice([1, 2, 49, None]),
        rules=Placement.parse(f"-ngl 9 {rng.choice(_RULES)}").rules,
        kv_on_cpu=rng.random() < 0.2,
        kv_types=(rng.choice(sorted(build.cache_types)), rng.choice(["f16", "q8_0"])),
        offload_batch=rng.choice([32, 32, None, 2, 256]),
        load_mode=rng.choice(LOAD_MODES),
        slots=rng.choice([1, 1, 3]),
        kv_unified=rng.random() < 0.2,
        swa_full=rng.random() < 0.2,
        moe_cache_mib=cache_mib,
        moe_cache_cpu_share=rng.choice([None, 0, 1, 0.7, 1 / 3, 1e-5]) if cache_mib else None,
        **rng.choice([{}, {}, {"gpu": "cuda:1"}, *splits]),
    )
