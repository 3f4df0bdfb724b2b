"""A trace that a benchmark replays in place of the model's own routing."""

import hashlib
import warnings
from dataclasses import dataclass, field

from ..decoder.replay import check_replay
from ..errors import WorkbenchError, WorkbenchWarning
from ..model import Model
from ..program import build_program
from ..routing import ExpertTrace, RoutingSource, read_routing

SETTING = "replayed="  # before the digest, in the `settings` of a run
WARMING_TOKENS = 128  # that an expert cache sees before those that are timed


@dataclass(frozen=True)
class Replayed:
    setting: str
    warming: ExpertTrace = field(compare=False, repr=False)
    timed: ExpertTrace = field(compare=False, repr=False)


def replayed(source: RoutingSource, model: Model, needed: int) -> Replayed:
    """The start of the trace, at most half of it, is kept to warm an expert cache."""
    trace = check_replay(read_routing(source), model, build_program(model))
    if len(trace) < 2:
        raise WorkbenchError("a trace needs 2 tokens or more to be replayed")
    cut = min(WARMING_TOKENS, len(trace) // 2)
    if len(trace) - cut < needed:
        message = (
            f"the trace has {len(trace) - cut:,} tokens for the {needed:,} that are timed, after {cut} that warm a "
            "cache, so it is repeated, which flatters the cache"
        )
        warnings.warn(message, WorkbenchWarning, stacklevel=4)
    return Replayed(SETTING + hashlib.sha256(trace.experts.tobytes()).hexdigest()[:8], trace[:cut], trace[cut:])
