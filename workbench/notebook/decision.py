"""The start notebook's page: from a model, a command or a log, and some hardware, to a plan and its check."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from .. import plots
from ..calibration.local import installed_card_name, local_card
from ..common.display import sentence
from ..common.topology import default_threads, ram_bytes
from ..common.units import GIB
from ..errors import DeviceUnavailableError, WorkbenchError, WorkbenchWarning
from ..explaining import Explanation, explain
from ..hardware import Machine
from ..llamacpp.commands import read_command
from ..llamacpp.server_log import is_log, read_log
from ..planning import Plan, plan
from ..sources.outline import outline
from . import findings
from .output import Note, Slot

EXAMPLE_CARD = "RTX 3060 12GB"
_CURVE_POINTS = 6
_PARTS = ("notes", "explanation", "plan", "map", "curve", "verified", "verdict")


@dataclass(frozen=True)
class Settings:
    """The hardware's fields are those of `Machine.describe`. `pasted` is a llama-server command or its log."""

    model: str
    pasted: str = ""
    gpu: str | None = None
    cores: int | None = None
    memory: str | None = None
    channels: int | None = None
    ram: str | None = None
    pcie: str | None = None
    vram: str | None = None
    context: int = 8192
    llama_bench: str | None = None

    @property
    def host(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("cores", "memory", "channels", "ram", "pcie")}


def detected() -> dict[str, Any]:
    """Return what this machine says of itself. The kind of its RAM is not among that."""
    return {"gpu": installed_card_name() or "none", "cores": default_threads(), "ram": f"{ram_bytes() / GIB:.3g}GiB"}


class Decision:
    """Takes the fields of `Settings`. What the page shows is in `plan`, `command`, `explanation` and `verified`.

    Settings that lead to no plan leave `plan` None and say why in `notes`, so that a form can correct them.
    """

    def __init__(self, model: str, **settings: Any) -> None:
        self.settings = Settings(model)
        self._slots: dict[str, Slot] = {}
        self.on_update: Callable[[], None] = lambda: None  # a form follows the settings
        self.update(**settings)

    @property
    def command(self) -> str | None:
        return self.plan.command() if self.plan else None

    def update(self, **changes: Any) -> None:
        """Plan again with these settings changed, and redraw the page if it is shown."""
        names = [field.name for field in fields(Settings)]
        if unknown := [name for name in changes if name not in names]:
            raise WorkbenchError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(names)}")
        self.settings = replace(self.settings, **changes)
        self.on_update()
        self.notes: list[str] = []
        self.plan: Plan | None = None
        self.explanation: Explanation | None = None
        self.verified: pd.DataFrame | None = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", WorkbenchWarning)
            try:
                self._decide()
            except WorkbenchError as error:
                self.notes.insert(0, sentence(str(error)))
        self.notes += dict.fromkeys(sentence(str(warning.message)) for warning in caught)
        if self._slots:
            self._draw()

    def _decide(self) -> None:
        settings, pasted = self.settings, self.settings.pasted.strip()
        self._model = (pasted and self._pasted_model(pasted)) or settings.model
        logged = None
        if pasted and settings.gpu is None and is_log(pasted) and read_log(pasted).gpus:
            self.explanation = explain(pasted, self._model or None, **settings.host)
            logged = self.explanation.machine
        if logged:
            self.notes.append("The card is the one that the log names.")
        self._machine = logged or self._described()
        if pasted and not logged:
            self.explanation = explain(pasted, self._model or None, self._machine)
        self.plan = self._plan("llama.cpp")

    def _pasted_model(self, pasted: str) -> str | None:
        """Return the model that the text names, if it can be opened here."""
        with suppress(WorkbenchError):
            named = read_log(pasted).model.path if is_log(pasted) else read_command(pasted, strict=False).model
            if named:
                self.notes.append(f"The model is the one that the pasted text names, {outline(named).name}.")
                return named
        self.notes.append(
            f"The pasted text names no model that opens here, so it is taken to run {self.settings.model}."
        )
        return None

    def _described(self) -> Machine:
        settings = self.settings
        if settings.gpu is not None:
            return Machine.describe(settings.gpu, **settings.host)
        if installed_card_name():
            given = {name: value for name, value in settings.host.items() if value is not None}
            self.notes.append("The card is this machine's, as are the cores and the RAM's size unless you gave them.")
            return Machine.describe(**detected() | given)
        self.notes.append(f"No card was named and none was found here, so an {EXAMPLE_CARD} stands in. Pick yours.")
        return Machine.describe(EXAMPLE_CARD, **settings.host)

    def _plan(self, engine: str) -> Plan:
        settings = self.settings
        program = settings.llama_bench if engine == "llama.cpp" else None
        return plan(
            self._model, settings.vram, settings.context, machine=self._machine, engine=engine, llama_bench=program
        )

    def verify(self, rounds: int = 3, tokens: int = 32) -> pd.DataFrame:
        """Run the plan and its rivals on this machine's GPU: in llama.cpp with `llama_bench`, else in our engine."""
        if self.plan is None:
            raise WorkbenchError("there is no plan to verify")
        if local_card() is None:
            raise DeviceUnavailableError("there is no usable GPU here to verify on; `workbench doctor` says why")
        checked = self.plan if self.settings.llama_bench else self._plan("workbench")
        self.verified = checked.verify(rounds, tokens, prefill=False)
        if self._slots:
            self._draw_verification()
        return self.verified

    def show(self) -> None:
        """Show the page. It is redrawn in place whenever the settings change."""
        self._slots = {part: Slot() for part in _PARTS}
        self._draw()

    def _draw(self) -> None:
        slots, found = self._slots, self.plan
        if any(slot.is_placed for slot in slots.values()):  # the pictures take a while, and old ones would mislead
            for part in _PARTS[3:]:
                slots[part].show(None)
        heading = "What this page rests on" if found else "There is no plan"
        slots["notes"].show(Note(heading, tuple(self.notes)) if self.notes else None)
        slots["explanation"].show(self.explanation)
        slots["plan"].show(found)
        slots["map"].show(plots.placement_map(found.layout) if found else None)
        slots["curve"].show(_curve(found) if found and found.machine.gpu else None)
        self._draw_verification()

    def _draw_verification(self) -> None:
        table = self.verified
        self._slots["verified"].show(None if table is None else plots.predictions(table))
        self._slots["verdict"].show(None if table is None else findings.verification(table))


def _curve(found: Plan) -> Any:
    """Draw few budgets, since each is a search, from none to one that holds everything, with the plan's own."""
    everything = 1.05 * found.layout["bytes"].sum() + 1.5 * GIB
    budgets = {found.vram, *np.linspace(0, everything, _CURVE_POINTS).astype(int).tolist()}
    return plots.vram_curve(found.curve(sorted(budgets)), budget=found.vram)
