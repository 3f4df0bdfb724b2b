"""The subcommands that decide before anything runs: inspect, calibrate, plan and choose."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import workbench as wb

from ..common.device_names import CPU
from ..common.display import printable
from ..common.progress import notice
from ..common.storage import replacing
from ..common.units import GIB, MIB, format_size
from . import machines as m
from . import options as o
from . import servers as s
from .commands import app

if TYPE_CHECKING:
    import pandas as pd

    from ..hardware.facts import Device

SizedContext = Annotated[int, Option(metavar="N", help="Tokens that the KV cache is sized for.")]
HeldDepth = Annotated[
    int | None, Option(metavar="N", help="Tokens already in the cache. By default half the context; for total, 0.")
]
Objective = Annotated[
    str | None, Option(metavar="O", help="By default the time of prompt + reply; total: from depth 0; decode: speed.")
]
PromptLength = Annotated[int | None, Option(metavar="N", help="Tokens to prefill. By default 512.")]
Reply = Annotated[int, Option("--reply", "--tokens", metavar="N", help="Tokens to decode after the prompt.")]
KvType = Annotated[str, Option(metavar="T", help="f16, bf16, q8_0, q4_0, more for llama.cpp; or K/V, as q8_0/f16.")]
LlamaBench = Annotated[str | None, Option(metavar="PATH", help="llama.cpp's llama-bench, to measure that engine.")]
Bandwidth = Annotated[float | None, Option(metavar="GB/S", help="What if it were this? Marked as extrapolated.")]


@app.command()
def inspect(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help=f"{o.SOURCES} By default a pasted command's.")
    ] = None,
    placement: o.OnePlacement = "gpu",
    context: Annotated[int | None, Option(metavar="N", help="By default a pasted command's, or 4,096.")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Prefill chunk. By default a command's -ub, or 512.")] = None,
    engine: Annotated[str | None, Option(metavar="E", help="Whose scratch to count: workbench or llama.cpp.")] = None,
    gpu: m.Gpu = None,
    cores: m.Cores = None,
    memory: m.Memory = None,
    channels: m.Channels = None,
    pcie: m.Pcie = None,
    machine: m.Profile = None,
    slots: s.Slots = None,
    kv_unified: s.KvUnified = None,
    swa_full: s.SwaFull = None,
    mmproj: s.Mmproj = None,
    draft: s.Draft = None,
    lora: s.Loras = None,
    cache_ram: s.CacheRam = None,
    checkpoints: s.Checkpoints = None,
) -> None:
    """Show a model, and the memory that a placement needs. Reads the header alone, and needs no GPU."""
    from ..common.formatting import table_text
    from ..planning.server import GROWING, MODEL_KINDS
    from ..planning.setups import as_command, model_of

    loaded = model_of(model, as_command(placement))
    chosen = m.chosen_machine(machine, None, gpu=gpu, cores=cores, memory=memory, channels=channels, pcie=pcie)
    rows = wb.footprint(
        loaded if model else None,
        placement,
        context,
        batch,
        chosen,
        engine,
        slots=slots,
        kv_unified=kv_unified,
        swa_full=swa_full,
        mmproj=mmproj,
        draft=draft,
        loras=lora,
        cache_ram=cache_ram,
        checkpoints=checkpoints,
    )
    where, context, batch, engine = (rows.attrs[key] for key in ("placement", "context", "batch", "engine"))
    print(repr(loaded)[1:-1].removeprefix("Model ").replace("; ", "\n  "))
    kinds = list(dict.fromkeys([*MODEL_KINDS, *rows["kind"]]))
    sizes = rows.groupby(["device", "kind"])["bytes"].sum().unstack().reindex(columns=kinds).fillna(0) / MIB
    sizes["total"] = sizes.sum(axis=1)
    print("", printable(f"MiB for {where}, a context of {context:,} and a batch of {batch:,}, in {engine}"), sep="\n")
    print(table_text(sizes.reset_index()))
    notes = [*rows["name"][rows["kind"] == "runtime"].drop_duplicates().map("runtime: {}".format), rows.attrs["fit"]]
    if growing := [kind for kind in kinds if kind in GROWING]:
        notes.append(f"{' and '.join(growing)}: empty at first, and shown at the limit")
    for note in filter(None, [*notes, *rows.attrs["unknown"], *where.notes(loaded)]):
        print(printable(note))
    if isinstance(chosen, wb.Machine):
        for name, card in chosen.gpus.items():
            is_there = rows["device"] == name if chosen.further_gpus else rows["device"] != CPU
            print(printable(_fit_in_words(rows["bytes"][is_there].sum(), card)))
    for warning in where.warnings(loaded):
        notice(printable(f"warning: {warning}"))


def _fit_in_words(needed: int, card: Device) -> str:
    spare = card.spare_bytes
    left = spare - needed
    verdict = f"this leaves {format_size(left)} of that" if left >= 0 else f"this needs {format_size(-left)} more"
    return (
        f"The {card.name} has {format_size(spare)} after {card.reserved_bytes / GIB:.2f} GiB for the desktop and "
        f"the driver; {verdict}."
    )


@app.command()
def calibrate(
    out: Annotated[Path | None, Option(metavar="FILE", help="A new file. By default plan's, in the cache.")] = None,
    llama_bench: LlamaBench = None,
) -> None:
    """Measure this machine for the planner, in about a minute."""
    from ..calibration.local import profile_path

    o.check_new(out)
    paths = [out] if out else dict.fromkeys([profile_path(), profile_path(llama_bench)])
    machine = wb.calibrate(llama_bench)
    print(machine)
    for path in paths:
        notice(f"Saved to {machine.save(path)}")


@app.command()
def plan(
    model: o.OneModel,
    vram: o.Vram = None,
    ram: Annotated[str | None, Option(metavar="SIZE", help="By default all that the machine has.")] = None,
    context: SizedContext = 8192,
    depth: HeldDepth = None,
    objective: Objective = None,
    prompt: PromptLength = None,
    reply: Reply = 256,
    kv_type: KvType = "f16",
    batch: Annotated[int | None, Option(metavar="N", help="Prefill chunk. Chosen unless given.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="CPU threads. Chosen unless given.")] = None,
    engine: Annotated[
        str | None, Option(metavar="E", help="workbench, llama.cpp or both. By default llama.cpp; for a profile, both.")
    ] = None,
    gpu: m.Gpu = None,
    cores: m.Cores = None,
    memory: m.Memory = None,
    channels: m.Channels = None,
    pcie: m.Pcie = None,
    machine: m.Profile = None,
    llama_bench: LlamaBench = None,
    gpu_bandwidth: Bandwidth = None,
    ram_bandwidth: Bandwidth = None,
    pcie_bandwidth: Bandwidth = None,
    slots: s.Slots = None,
    kv_unified: s.KvUnified = None,
    swa_full: s.SwaFull = None,
    mmproj: s.Mmproj = None,
    draft: s.Draft = None,
    lora: s.Loras = None,
    cache_ram: s.CacheRam = None,
    checkpoints: s.Checkpoints = None,
    experts: Annotated[
        Path | None, Option(metavar="FILE", help="A routing trace or an imatrix, for the expert cache's hit rate.")
    ] = None,
    build: Annotated[str | None, Option(metavar="B", help="Your llama.cpp: its path, current or older.")] = None,
    app_name: Annotated[
        str | None, Option("--app", metavar="APP", help="Plan within the settings of lm-studio or ollama.")
    ] = None,
    shell: Annotated[str, Option(metavar="S", help="Write commands for posix, powershell or cmd.")] = "posix",
    preset: Annotated[Path | None, Option(metavar="FILE", help="A new INI file for --models-preset.")] = None,
    verify: Annotated[bool, Option("--verify", help="Run the plan and its rivals here.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="A new CSV file for the table of candidates.")] = None,
) -> None:
    """Find the fastest placement for a VRAM budget, and print it as llama.cpp's flags."""
    from ..llamacpp.shells import checked_shell

    o.check_new(out)
    o.check_new(preset)
    checked_shell(shell)
    found = wb.plan(
        model,
        vram,
        context,
        depth,
        m.chosen_machine(machine, ram, gpu=gpu, cores=cores, memory=memory, channels=channels, pcie=pcie),
        ram=ram,
        objective=objective,
        prompt=prompt,
        reply=reply,
        kv_type=kv_type,
        batch=batch,
        threads=threads,
        engine=engine,
        llama_bench=llama_bench,
        gpu_bandwidth=gpu_bandwidth,
        ram_bandwidth=ram_bandwidth,
        pcie_bandwidth=pcie_bandwidth,
        slots=1 if slots is None else slots,
        kv_unified=bool(kv_unified),
        swa_full=bool(swa_full),
        mmproj=mmproj,
        draft=draft,
        loras=lora,
        cache_ram=cache_ram,
        checkpoints=checkpoints,
        experts=experts,
        build=build,
        app=app_name,
    )
    print(found.text(shell), flush=True)
    if preset:
        text = found.preset()
        with replacing(preset.expanduser()) as partial:
            partial.write_text(text, encoding="utf-8")
        notice(f"Saved to {preset}")
    table = found.verify() if verify else found.candidates
    if verify:
        _print_verified(table, found.vram)
    _save(table, out)


def _save(table: pd.DataFrame, out: Path | None) -> None:
    from ..common.csv_files import write_table

    if out:
        write_table(table, out.expanduser())
        notice(f"Saved to {out}")


def _print_verified(table: pd.DataFrame, budget: int) -> None:
    from ..common.formatting import table_text

    shown = table[["candidate", "predicted_tokens_per_s", "tokens_per_s", "noise_pct", "error_pct"]].assign(
        predicted_prefill=table["predicted_prefill_tokens_per_s"],
        prefill=table["prefill_tokens_per_s"],
        predicted_vram_mib=table["predicted_vram_bytes"] / MIB,
        vram_mib=table["vram_peak_bytes"].astype(float) / MIB,
    )
    print("", printable(f"Measured on {table['measured_on'][0]}"), table_text(shown), sep="\n")
    for row in table.itertuples():
        if row.status != "ok":
            print(printable(f"{row.candidate}: {row.status}: {row.reason}"))
    for name in table["candidate"][table["vram_peak_bytes"].fillna(0) > budget]:
        print(f"{name} exceeded the budget")
    if table["tokens_per_s"].isna().all():
        raise wb.WorkbenchError("nothing could be measured")
    print(f"Fastest in decode: {table['candidate'][table['tokens_per_s'].idxmax()]}")


@app.command()
def choose(
    model: Annotated[list[str], Argument(metavar="MODEL...", help="As for plan; hf:OWNER/REPO is all its quants.")],
    gpu: m.Gpus = None,
    cores: m.CoreCounts = None,
    memory: m.Memories = None,
    channels: m.ChannelCounts = None,
    pcie: m.Links = None,
    ram: m.Rams = None,
    machine: m.Profiles = None,
    vram: o.Vram = None,
    context: SizedContext = 8192,
    depth: HeldDepth = None,
    objective: Objective = None,
    prompt: PromptLength = None,
    reply: Reply = 256,
    kv_type: KvType = "f16",
    engine: Annotated[str, Option(metavar="E", help="workbench, llama.cpp or both.")] = "llama.cpp",
    out: Annotated[Path | None, Option(metavar="FILE", help="A new CSV file for the table, with flags.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="A new .png, .svg or .pdf file for the plot.")] = None,
) -> None:
    """Compare quants and upgrades: the predicted speed of the best plan for each model on each machine."""
    o.check_new(out)
    o.check_new(plot)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise wb.WorkbenchError(f"--plot takes a .png, .svg or .pdf file, not {plot}")
    machines: list[wb.Machine | str | None] = list(machine or ())
    is_described = any((gpu, cores, memory, channels, pcie))
    if is_described:
        machines += m.described_machines(gpu=gpu, cores=cores, memory=memory, channels=channels, pcie=pcie, ram=ram)
    elif ram and len(ram) > 1:
        raise wb.WorkbenchError("to compare sizes of RAM, describe the machine too, with --gpu")
    table = wb.choose(
        model,
        machines or None,
        context,
        depth,
        vram=vram,
        ram=ram[0] if ram and not is_described else None,
        objective=objective,
        prompt=prompt,
        reply=reply,
        kv_type=kv_type,
        engine=engine,
    )
    _print_choices(table)
    _save(table, out)
    if plot:
        page = wb.plots.choices(table).get_figure(root=True)
        assert page is not None
        with replacing(plot.expanduser()) as partial:
            page.savefig(partial, format=plot.suffix[1:].lower(), dpi=130)
        notice(f"Saved to {plot}")


def _print_choices(table: pd.DataFrame) -> None:
    import pandas as pd

    from ..common.formatting import figure, table_text
    from ..planning.choosing import distinct_parts

    shared, labels = distinct_parts(table["machine"])
    low, high = table["predicted_low_tokens_per_s"], table["predicted_high_tokens_per_s"]
    shown = pd.DataFrame({"model": table["model"], "GiB": table["model_bytes"] / GIB, "machine": labels})
    shown["tokens/s"] = table["predicted_tokens_per_s"]
    shown["range"] = (low.map(figure) + " to " + high.map(figure)).where(low.notna(), "")
    shown["first token, s"] = table["predicted_first_token_s"]
    shown["on the GPU, %"] = table["weights_on_gpu_pct"].round().astype("Int64")
    shown["bottleneck"] = table["predicted_bottleneck"].where(table["status"] == "ok", table["reason"])
    first = table.iloc[0]
    print(
        f"Predicted for {first['engine']} at depth {first['depth']:,} of a context of {first['context']:,}, "
        f"with a {first['prompt']:,}-token prompt"
    )
    if shared:
        print(printable(f"On {shared}"))
    print(table_text(shown.loc[:, (shown != "").any()]))
    for basis in filter(None, table["rests_on"].unique()):
        print(printable(f"Rests on {basis}."))
