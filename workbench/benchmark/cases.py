"""Expands the arguments of a benchmark into the cases to measure."""

import itertools
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..backends import get_backend
from ..common.device_names import CPU, FIRST_GPU
from ..common.topology import default_threads
from ..common.units import round_up
from ..decoder import Decoder
from ..decoder.budgets import Budgets, Sizes, parse_budgets
from ..decoder.decoder import MAX_CONTEXT, MAX_THREADS, check_mode
from ..errors import ContextFullError, ModelError, WorkbenchError, WorkbenchWarning, whole_number
from ..llamacpp.bench_runs import SETTINGS_JOINER
from ..llamacpp.commands import ALL_THREADS, TRAINED_CONTEXT, read_command
from ..model import Model
from ..placement import Placement
from ..program import build_program
from ..routing import RoutingSource
from ..schedule.assign import assign
from ..schedule.schedule import CONTEXT_PADDING
from ..sources import Source, load, load_default
from .own_text import first_tokens, text_setting
from .replaying import WARMING_TOKENS, Replayed, replayed

_TEXT = Path(__file__).with_name("text.txt")
DEPTH_FILLS = ("random", "prefill")
DEFAULT_BATCH = 512
Counts = int | Iterable[int]
_encoded: WeakKeyDictionary[Model, list[int]] = WeakKeyDictionary()  # _TEXT, in each model's tokens


@dataclass(frozen=True)
class OwnText:
    setting: str
    ids: tuple[int, ...] = field(repr=False)  # of its start, as far as any case runs


@dataclass(frozen=True)
class Case:
    model: Model
    placement: Placement
    phase: str
    tokens: int
    depth: int
    depth_fill: str
    context: int
    batch: int
    threads: int
    mode: str
    vram: Budgets
    cold: bool = False
    is_context_fixed: bool = False  # if not, it is only what the case needs
    text: OwnText | None = None  # without it, the built-in one
    replayed: Replayed | None = None

    @property
    def work(self) -> tuple[Model, str, int, int]:
        """Cases that do the same work are measured in turns, and their logits compared."""
        return self.model, self.phase, self.tokens, self.depth

    def ids(self) -> tuple[list[int], list[int]]:
        """The tokens up to the depth, and those that are timed: the same for every placement."""
        ids = self._first_ids(self.depth + self.tokens)
        return ids[: self.depth], ids[self.depth :]

    def warming_ids(self) -> list[int]:
        """The tokens that follow those, for an expert cache to adapt to."""
        return self._first_ids(self.depth + self.tokens + WARMING_TOKENS)[-WARMING_TOKENS:]

    def _first_ids(self, count: int) -> list[int]:
        return np.resize(self.text.ids, count).tolist() if self.text else _tokens(self.model, count)

    def check(self) -> None:
        build_program(self.model).check_weight_types()
        if self.depth + self.tokens > self.context:
            raise ContextFullError(
                f"the context is full: {self.tokens} tokens at depth {self.depth} do not fit in {self.context}"
            )

    def gpu(self) -> str | None:
        """The first GPU that the case needs, if any."""
        return next((name for name in assign(build_program(self.model), self.placement).devices if name != CPU), None)

    def open(self) -> Decoder:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "-ot ", WorkbenchWarning)  # given once, when the cases were made
            settings = self.context, self.batch, self.threads, self.mode, self.vram
            return Decoder(self.model, self.placement, *settings, pin=not self.cold)  # pinned pages cannot be dropped

    def columns(self) -> dict[str, Any]:
        settings = SETTINGS_JOINER.join(given.setting for given in (self.text, self.replayed) if given)
        return {
            "engine": "workbench",
            "model": self.model.name,
            "fingerprint": self.model.fingerprint,
            "random_weights": self.model.is_random,
            "placement": str(self.placement),
            "depth_fill": self.depth_fill if self.depth else "",
            "kv_type": self.placement.kv_type,
            "cold": self.cold,
            "vram_budget_bytes": sum(self.vram) if isinstance(self.vram, tuple) else self.vram,
            "load_s": self.model.load_seconds,
            **({"settings": settings} if settings else {}),
            **{
                name: getattr(self, name)
                for name in ("phase", "tokens", "depth", "context", "batch", "threads", "mode")
            },
        }

    def __str__(self) -> str:
        return f"{self.placement}: {self.phase} of {self.tokens}" + (f" at depth {self.depth}" if self.depth else "")


@dataclass(frozen=True)
class _Setup:
    """A placement, and the settings that came with it in a pasted command."""

    placement: Placement
    model: str | None = None
    context: int | None = None
    batch: int | None = None
    threads: int | None = None
    threads_batch: int | None = None

    def context_for(self, model: Model) -> int | None:
        if self.context is None:
            return None
        context = model.config.trained_context if self.context == TRAINED_CONTEXT else self.context
        return whole_number("the pasted command's context", context, most=MAX_CONTEXT)

    def threads_for(self, phase: str) -> int:
        threads = self.threads_batch if phase == "prefill" and self.threads_batch is not None else self.threads
        if threads is None:
            return default_threads()
        if threads == ALL_THREADS:
            return os.cpu_count() or 1
        return whole_number("the pasted command's threads", threads, most=MAX_THREADS)


def _tokens(model: Model, count: int) -> list[int]:
    """Real text, repeated as needed, because routing depends on it. Without a real tokenizer, seeded random ids."""
    size = model.config.vocab_size
    if model not in _encoded:
        ids = []
        if model.has_tokenizer and not model.is_random:
            with suppress(WorkbenchError):
                ids = model.tokenizer.encode(_TEXT.read_text("utf-8"))
        _encoded[model] = ids if max(ids, default=0) < size else []
    ids = _encoded[model]
    return (np.resize(ids, count) if ids else np.random.default_rng(0).integers(0, size, count)).tolist()


def _own_text(model: Model, text: str, needed: int) -> OwnText:
    ids = first_tokens(model, text, needed + WARMING_TOKENS)
    if len(ids) < needed:
        message = f"the text has {len(ids):,} of the {needed:,} tokens needed, so it is repeated"
        warnings.warn(message, WorkbenchWarning, stacklevel=4)
    return OwnText(text_setting(text), tuple(ids))


def _routes_by_text(model: Model) -> bool:
    return (
        bool(model.metadata.get(f"{model.architecture}.expert_count")) and model.has_tokenizer and not model.is_random
    )


def default_placements(model: Model) -> list[str]:
    return ["cpu", "experts-cpu" if model.config.experts else f"-ngl {model.config.blocks // 2 + 1}", "gpu"]


def make_cases(
    model: Source | Iterable[Source] | None,
    placements: Placement | str | Iterable[Placement | str] | None,
    prompt: Counts,
    tokens: Counts,
    depth: Counts,
    context: int | None,
    batch: Counts | None,
    vram: Sizes,
    threads: Counts | None,
    mode: str,
    depth_fill: str | None,
    cold: bool = False,
    text: str | None = None,
    experts: RoutingSource | None = None,
) -> list[Case]:
    """Every combination. Bad arguments are refused here, before anything runs."""
    check_mode(mode)
    if depth_fill not in (None, *DEPTH_FILLS):
        raise WorkbenchError(f"depth_fill must be 'random' or 'prefill', not {depth_fill!r}")
    work = [("prefill", count) for count in _counts("prompt", prompt, 0) if count]
    work += [("decode", count) for count in _counts("tokens", tokens, 0) if count]
    if not work:
        raise WorkbenchError("there is nothing to measure: prompt and tokens are both 0")
    depths = _counts("depth", depth, 0)
    batches = None if batch is None else _counts("batch", batch, 1)
    teams = None if threads is None else _counts("threads", threads, 1, MAX_THREADS)
    fixed_context = None if context is None else whole_number("context", context, most=MAX_CONTEXT)
    budget = parse_budgets(vram)
    overrides = {"model": model, "context": context, "batch": batch, "threads": threads, "threads_batch": threads}
    taken = [name for name, override in overrides.items() if override is None]
    given = [] if placements is None else [_read_setup(line, taken) for line in _several("placements", placements)]
    get_backend(CPU)  # without a compiler nothing can run

    cases: list[Case] = []
    for loaded, chosen in _setups_by_model(model, given):
        for message in dict.fromkeys(line for setup in chosen for line in setup.placement.warnings(loaded)):
            warnings.warn(message, WorkbenchWarning, stacklevel=3)
        own = None if text is None else _own_text(loaded, text, max(depths) + max(count for _, count in work))
        routing = None if experts is None else replayed(experts, loaded, max(count for _, count in work))
        fill = depth_fill or ("prefill" if _routes_by_text(loaded) else "random")
        unique: dict[tuple[object, ...], Case] = {}
        for (phase, count), at, setup in itertools.product(work, depths, chosen):
            fixed = fixed_context or setup.context_for(loaded)
            room = fixed or round_up(at + count, CONTEXT_PADDING)
            sizes = batches or [setup.batch or DEFAULT_BATCH]
            if phase == "decode":  # which the batch size does not touch
                sizes = sizes[:1]
            for team, size in itertools.product(teams or [setup.threads_for(phase)], sizes):
                unique[phase, count, at, str(setup.placement), room, team, size] = Case(
                    model=loaded,
                    placement=setup.placement,
                    phase=phase,
                    tokens=count,
                    depth=at,
                    depth_fill=fill,
                    context=room,
                    batch=size,
                    threads=team,
                    mode=mode,
                    vram=budget,
                    cold=cold,
                    is_context_fixed=fixed is not None,
                    text=own,
                    replayed=routing,
                )
        cases += unique.values()
    _require_one_valid(cases)
    return cases


def _read_setup(given: Placement | str, taken: list[str]) -> _Setup:
    """Return a placement with the settings of its pasted line, and warn of all in it that is not among `taken`."""
    if not isinstance(given, str):
        return _Setup(Placement.parse(given))
    command = read_command(given, strict=False)
    placement = command.placement if command.has("-np") else command.single_stream()
    messages = command.caveats(taken)
    if placement.slots > 1:
        messages.append(f"the speed is that of one stream, with the other {placement.slots - 1} slots idle")
    for message in messages:
        warnings.warn(message, WorkbenchWarning, stacklevel=4)
    return _Setup(placement, **{name: getattr(command, name) for name in taken})


def _setups_by_model(model: Source | Iterable[Source] | None, given: list[_Setup]) -> list[tuple[Model, list[_Setup]]]:
    """Return each model with what it is to run. A pasted line that brings its own model runs no other."""
    if model is not None:
        models = [load(source) for source in _several("model", model)]
    elif sources := dict.fromkeys(setup.model for setup in given if setup.model):
        return [
            (_load_pasted(source), [setup for setup in given if setup.model in (None, source)]) for source in sources
        ]
    else:
        models = [load_default()]
    return [(loaded, given or _default_setups(loaded)) for loaded in models]


def _load_pasted(source: str) -> Model:
    try:
        return load(source)
    except ModelError as error:
        raise ModelError(f"the pasted command's model cannot be opened, so name one yourself: {error}") from error


def _default_setups(model: Model) -> list[_Setup]:
    try:
        build_program(model).check_weight_types()
        texts = default_placements(model)
    except WorkbenchError:  # its cases fail one by one, or stop a benchmark that has no others
        texts = [CPU, FIRST_GPU]
    return [_Setup(Placement.parse(text)) for text in texts]


def _require_one_valid(cases: list[Case]) -> None:
    problems = []
    for case in {(case.work, case.context): case for case in cases}.values():
        try:
            return case.check()
        except WorkbenchError as error:
            problems.append(error)
    raise problems[0]


def _several(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise WorkbenchError(f"{name} is an empty list")
    return values


def _counts(name: str, given: Counts, least: int, most: int = MAX_CONTEXT) -> list[int]:
    return list(dict.fromkeys(whole_number(name, value, least, most) for value in _several(name, given)))
