"""Makes the routers choose the experts of a trace, to time a model of the same shape on real routing."""

from typing import NamedTuple

import numpy as np

from ..backends.base import Backend, Call
from ..errors import WorkbenchError
from ..model import Model
from ..opset import Route, Routing
from ..opset.operands import VALUE_BYTES
from ..program import Program
from ..routing import ExpertTrace
from .choices import routings_of


class Forced(NamedTuple):
    """All that the work of a pass knows of a trace."""

    layers: tuple[int, ...]
    choices: int  # in each block


def check_replay(trace: object, model: Model, program: Program) -> ExpertTrace:
    if not isinstance(trace, ExpertTrace):
        raise WorkbenchError(f"only an ExpertTrace has choices in order to replay, not {trace!r:.60}")
    trace.check_fits(model)
    if not len(trace):
        raise WorkbenchError("the trace holds no tokens")
    used = min(routing.used for routing in routings_of(program))
    if trace.experts_used > used:
        raise WorkbenchError(f"the trace has {trace.experts_used} choices in a block, and {model.name} makes {used}")
    return trace


class Replay:
    """Each token takes the trace's next, and its first again after its last. The routers fill up what it lacks."""

    def __init__(self, routings: list[Routing], batch: int, backend: Backend) -> None:
        """`backend` is a GPU's if the pass uses one, so that the choices are pinned."""
        memory = backend.allocate_host(len(routings) * batch * routings[0].used * VALUE_BYTES)
        self._rows = memory.array.view(np.int32).reshape(len(routings), -1)

    def start(self, trace: ExpertTrace) -> None:
        self._experts, self._next = trace.experts, 0
        self.forced = Forced(trace.blocks, trace.experts_used)

    def before_pass(self, tokens: int) -> None:
        chosen = self._experts.take(range(self._next, self._next + tokens), axis=0, mode="wrap")
        self._rows[: chosen.shape[1], : tokens * self.forced.choices] = chosen.swapaxes(0, 1).reshape(
            chosen.shape[1], -1
        )
        self._next = (self._next + tokens) % len(self._experts)

    def force(self, route: Route, call: Call, tokens: int) -> None:
        layers, count = self.forced
        if route.layer in layers:
            skipped = tokens - route.outputs[0].rows(tokens)
            call.args.forced = self._rows[layers.index(route.layer), skipped * count :].ctypes.data
            call.args.forced_count = count
