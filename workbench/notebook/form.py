"""The widgets that change a Decision."""

from collections.abc import Callable
from html import escape
from typing import Any

from ..calibration.local import local_card
from ..common.progress import in_notebook
from ..errors import WorkbenchError
from ..hardware.cards import all_cards
from ..sources.shapes import SHAPES
from .decision import Decision, detected

_MEMORY = ["DDR4-2666", "DDR4-3200", "DDR4-3600", "DDR5-4800", "DDR5-5600", "DDR5-6000", "DDR5-6400"]
_COUNTS = ("cores", "channels", "context")


def _fields() -> dict[str, tuple[str, str, list[str]]]:
    """Return each setting's label, what it says while it is empty, and its suggestions."""
    return {
        "model": (
            "Model",
            "a path, hf:OWNER/REPO:QUANT or random:SHAPE:QUANT",
            [f"random:{shape}" for shape in SHAPES],
        ),
        "gpu": ("Card", "this machine's", sorted(card.name for card in all_cards())),
        "cores": ("Cores", "performance cores", []),
        "ram": ("RAM", "such as 32GiB", ["16GiB", "32GiB", "64GiB", "128GiB"]),
        "memory": ("RAM type", "such as DDR5-6000", _MEMORY),
        "channels": ("Channels", "2 in most PCs", []),
        "pcie": ("PCIe", "such as 4.0x16", ["3.0x16", "4.0x8", "4.0x16", "5.0x16"]),
        "vram": ("VRAM to use", "all that is spare", []),
        "context": ("Context", "tokens", [str(2**power) for power in range(12, 19)]),
        "llama_bench": ("llama-bench", "its path, to verify in llama.cpp", []),
    }


def _value(name: str, text: str) -> Any:
    """Return a box's text as its setting. What is no number is passed on, for the planner to refuse in its words."""
    text = text.strip()
    if name in _COUNTS and text.replace(",", "").isdecimal():
        return int(text.replace(",", ""))
    return text if name in ("model", "pasted", "context") else text or None


class Form:
    """`boxes` and `buttons` are the widgets by name, and `widget` holds them all."""

    def __init__(self, decision: Decision) -> None:
        import ipywidgets as widgets  # type: ignore[import-untyped]

        self._decision = decision
        self.boxes: dict[str, Any] = {}
        lazily = {"continuous_update": False, "style": {"description_width": "7em"}}
        for name, (label, hint, options) in _fields().items():
            layout = {"width": "98%" if name == "model" else "23em"}
            self.boxes[name] = widgets.Combobox(
                description=label, placeholder=hint, options=options, layout=layout, **lazily
            )
        hint = "optional: your llama-server command or its log, to learn why it is slow"
        self.boxes["pasted"] = widgets.Textarea(
            description="Paste", placeholder=hint, layout={"width": "98%"}, **lazily
        )
        self._is_filling = False
        self._fill()
        decision.on_update = self._fill
        for box in self.boxes.values():
            box.observe(self._on_change, "value")

        has_gpu = local_card() is not None
        hint = "Fetches the model, and times the plan and its rivals" if has_gpu else "There is no usable GPU here"
        self.buttons = {
            "detect": widgets.Button(description="Detect hardware"),
            "verify": widgets.Button(description="Verify on this GPU", disabled=not has_gpu, tooltip=hint),
        }
        self.buttons["detect"].on_click(lambda _: self._run("Planning…", lambda: decision.update(**detected())))
        self.buttons["verify"].on_click(
            lambda _: self._run("Verifying; the result goes below the plots…", decision.verify)
        )
        self.status, self._progress = widgets.HTML(), widgets.Output()
        wide = [self.boxes["model"], self.boxes["pasted"]]
        narrow = widgets.HBox([box for box in self.boxes.values() if box not in wide], layout={"flex_flow": "wrap"})
        self.widget = widgets.VBox([*wide, narrow, widgets.HBox([*self.buttons.values(), self.status]), self._progress])

    def _fill(self) -> None:
        self._is_filling = True
        for name, box in self.boxes.items():
            setting = getattr(self._decision.settings, name)
            if _value(name, box.value) != setting:
                box.value = "" if setting is None else str(setting)
        self._is_filling = False

    def _on_change(self, change: Any) -> None:
        if not self._is_filling:
            name = next(name for name, box in self.boxes.items() if box is change.owner)
            self._run("Planning…", lambda: self._decision.update(**{name: _value(name, change.new)}))

    def _run(self, status: str, action: Callable[[], object]) -> None:
        self.status.value, outcome = escape(status), "Interrupted."
        self._progress.clear_output()
        with self._progress:
            try:
                action()
                outcome = ""
            except WorkbenchError as error:
                outcome = str(error)
            finally:
                self.status.value = escape(outcome)


def form(decision: Decision) -> Any:
    """Return the widgets that change `decision`; outside a notebook, None."""
    return Form(decision).widget if in_notebook() else None
