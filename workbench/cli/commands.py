"""The subcommands. Each parses its options, calls the package and prints."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import workbench as wb

from ..common.display import printable, printable_lines
from ..common.progress import notice
from . import options as o
from .lab import open_lab

app = typer.Typer(
    help="Profile and benchmark hybrid CPU/GPU decoding of GGUF language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"workbench {wb.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def bench(
    model: o.Models = None,
    placement: o.Placements = None,
    prompt: o.Prompt = "512",
    tokens: o.Tokens = "128",
    depth: o.Depth = "0",
    context: o.Context = None,
    batch: o.Batch = None,
    threads: o.Threads = None,
    repeats: Annotated[int | None, Option(metavar="N", help="By default, until the noise settles.")] = None,
    time_limit: Annotated[float, Option(metavar="S", help="Seconds after which a case stops repeating.")] = 10.0,
    mode: o.Mode = "replay",
    vram: o.Vram = None,
    depth_fill: o.DepthFill = None,
    cold: Annotated[bool, Option("--cold", help="Drop the model from memory before each repeat.")] = False,
    llama_bench: Annotated[str | None, Option(metavar="PATH", help="Run llama.cpp's llama-bench in turns.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to save, or resume. By default under data/runs.")
    ] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Your own text, to run in place of ours.")] = None,
    experts: Annotated[Path | None, Option(metavar="TRACE", help="Routing to replay in place of the model's.")] = None,
) -> None:
    """Measure tokens/s, time per op, transfers and VRAM for each placement."""
    from ..benchmark.journal import dated_name
    from ..benchmark.own_text import read_text_file
    from .printing import sections

    sweeps = o.counts(prompt=prompt, tokens=tokens, depth=depth, batch=batch, threads=threads)
    folder = out or Path("data", "runs", dated_name())
    results = wb.bench(
        model or None, placement or None, context=context, vram=o.sizes(vram), repeats=repeats, mode=mode,
        time_limit=time_limit, depth_fill=depth_fill, cold=cold, llama_bench=llama_bench, out=folder,
        text=read_text_file(text) if text else None, experts=experts, **sweeps,
    )  # fmt: skip
    print("\n\n".join(sections(results)), flush=True)
    for failure in results.failures:
        print(printable(failure), flush=True)
    for warning in results.warnings:
        notice(printable(warning))
    notice(f"Saved to {folder}")
    statuses = set(results.runs["status"])
    if "ok" not in statuses and statuses != {"skipped"}:
        raise wb.WorkbenchError(f"nothing could be measured: {results.failures[-1]}")


@app.command()
def generate(
    model: o.OneModel,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue; no chat template is applied.")],
    tokens: Annotated[int, Option(metavar="N", min=0, help="The most tokens to generate.")] = 64,
    placement: o.OnePlacement = "cpu",
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(metavar="K", help="0 keeps all tokens.")] = 0,
    top_p: Annotated[float, Option(metavar="P")] = 1.0,
    seed: Annotated[int | None, Option(metavar="N")] = None,
    context: o.Context = None,
    threads: Annotated[int | None, Option(metavar="N", help="By default the usable performance cores.")] = None,
    mode: o.Mode = "replay",
    vram: o.Vram = None,
) -> None:
    """Print the text that follows a prompt."""
    sampler, where = wb.Sampler(temperature, top_k, top_p, seed), wb.Placement.parse(placement)
    loaded = wb.load(model)
    ids = loaded.tokenizer.encode(prompt)
    if loaded.is_random:
        notice(f"{loaded.name} has random weights, so its text is meaningless.")
    room = max(len(ids) + tokens, 1) if context is None else context
    with wb.Decoder(loaded, where, room, threads=threads, mode=mode, vram=o.sizes(vram)) as decoder:
        for note in where.notes(loaded):
            notice(note)
        for text in loaded.tokenizer.stream(decoder.generate_ids(ids, tokens, sampler)):
            print(printable_lines(text) if sys.stdout.isatty() else text, end="", flush=True)
    print()


@app.command()
def trace(
    out: Annotated[Path, Option(metavar="DIR", help="Gets the .nsys-rep files and their exports.")],
    model: o.Models = None,
    placement: o.Placements = None,
    prompt: o.Prompt = "64",
    tokens: o.Tokens = "16",
    depth: o.Depth = "0",
    context: o.Context = None,
    batch: o.Batch = None,
    threads: o.Threads = None,
    repeats: Annotated[int, Option(metavar="N", min=1, help="Passes to capture of each case.")] = 1,
    mode: o.Mode = "eager",
    vram: o.Vram = None,
    depth_fill: o.DepthFill = None,
) -> None:
    """Capture an nsys timeline of each placement."""
    sweeps = o.counts(prompt=prompt, tokens=tokens, depth=depth, batch=batch, threads=threads)
    captured = wb.trace(
        model or None, placement or None, context=context, vram=o.sizes(vram), repeats=repeats, mode=mode, out=out,
        depth_fill=depth_fill, **sweeps,
    )  # fmt: skip
    print(captured)
    notice(f"Saved to {out}; open a .nsys-rep with nsys-ui")


@app.command()
def compare(
    a: o.Folder,
    b: o.Folder,
    confidence: Annotated[float, Option(help="Of the interval.")] = 0.99,
    threshold: Annotated[float, Option(metavar="PCT", help="Smaller changes count as noise.")] = 1.0,
) -> None:
    """Say whether B is faster than A, slower or within noise. Exits with 1 if it is slower anywhere."""
    comparison = wb.compare(a, b, confidence, threshold)
    print(comparison)
    raise typer.Exit(int(comparison.regressed))


@app.command()
def report(
    results: Annotated[list[Path], typer.Argument(help="Result folders, or llama-bench's CSV or JSON.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="By default report.html in the first folder.")] = None,
) -> None:
    """Write results as one HTML file."""
    default = results[0] / "report.html" if results[0].is_dir() else results[0].with_suffix(".html")
    print(wb.Results.load(results).report(out or default))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context) -> None:
    """Open the notebooks in JupyterLab; outside a checkout, a copy of them. Further arguments go to JupyterLab."""
    open_lab(context.args)
