"""What the notebooks are made of: `from workbench import notebook as nb`. All but `form` works without Jupyter."""

from . import findings
from .decision import Decision
from .examples import cache_run, example_capture, example_ops, example_routing, or_example
from .experiments import (
    capture,
    expert_placements,
    hit_rates,
    load,
    mixed_run,
    predict_skipped,
    quants,
    record_routing,
    splits,
    this_machine,
)
from .form import form
from .output import Note, show

__all__ = [
    "Decision", "Note", "cache_run", "capture", "example_capture", "example_ops", "example_routing",
    "expert_placements", "findings", "form", "hit_rates", "load", "mixed_run", "or_example", "predict_skipped",
    "quants", "record_routing", "show", "splits", "this_machine",
]  # fmt: skip
