"""The Decoder: one model, one placement, one sequence."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..backends.lowering import MAX_TOKENS
from ..common.provenance import MEASURED, Provenance, with_provenance
from ..common.topology import default_threads
from ..errors import ContextFullError, WorkbenchError, WorkbenchWarning, whole_number
from ..placement import Placement
from ..profile import timers
from ..program import build_program
from ..routing import ExpertTrace
from ..routing.simulator import AnyPolicy
from ..schedule import Buffer, build_schedule
from ..schedule.expert_cache import unusable_cache
from ..sources import Source, load
from .budgets import Sizes, leaving_headroom, parse_budgets, with_free_shares
from .choices import routings_of
from .engine import Engine
from .expert_cache import ExpertCache, Warm
from .history import History
from .replay import check_replay
from .residence import UnpinnableCacheError
from .sampling import Sampler
from .snapshot import Snapshot, random_snapshot

if TYPE_CHECKING:
    import pandas as pd

MODES = ("replay", "eager")
MAX_THREADS = 1024
MAX_CONTEXT = 2**24

TokenIds = Sequence[int] | np.ndarray


def check_mode(mode: str) -> str:
    if mode not in MODES:
        raise WorkbenchError(f"mode must be 'replay' or 'eager', not {mode!r}")
    return mode


class Decoder:
    """Holds its weights, caches and threads until it is closed; use it in a `with` block.

    `batch` is the prefill chunk. `vram` caps the process's memory on each GPU, the CUDA context included; a list has
    a cap for cuda:0, cuda:1 and so on. In `replay` mode ops are fused and run without Python between them; in `eager`
    mode each is its own call. Unless `pin` is False, weights that a GPU reads from the host are pinned in place.
    """

    def __init__(
        self,
        model: Source,
        placement: Placement | str = "cpu",
        context: int = 4096,
        batch: int = 512,
        threads: int | None = None,
        mode: str = "replay",
        vram: Sizes = None,
        pin: bool = True,
    ) -> None:
        self._engine: Engine | None = None
        self._trace: ExpertTrace | None = None
        self._lock, self._pid = threading.RLock(), os.getpid()
        self.placement = asked = Placement.parse(placement)
        asked.check_runs_here()
        self.mode = check_mode(mode)
        self.context = whole_number("context", context, most=MAX_CONTEXT)
        self.batch = min(whole_number("batch", batch), self.context, MAX_TOKENS)
        self.threads = default_threads() if threads is None else whole_number("threads", threads, most=MAX_THREADS)
        budgets = parse_budgets(vram)
        self.model = load(model)
        program = build_program(self.model)
        program.check_weight_types()
        for warning in self.placement.warnings(self.model):
            warnings.warn(warning, WorkbenchWarning, stacklevel=2)
        if reason := unusable_cache(program, asked):
            warnings.warn(reason, WorkbenchWarning, stacklevel=2)
            asked = asked.without_expert_cache()
        schedule_for = partial(
            build_schedule,
            program,
            context=self.context,
            batch=self.batch,
            fused=mode == "replay",
            expert_cache=True,
            borrows_caches=pin,
        )
        self.placement = leaving_headroom(with_free_shares(asked, budgets), program.blocks, budgets, schedule_for)
        self.schedule = schedule_for(self.placement)
        if asked.headroom is not None and self.schedule.gpu is None:
            warnings.warn(f"{asked}: nothing fits on the GPU, so all runs on the CPU", WorkbenchWarning, stacklevel=2)
        open_engine = partial(Engine, eager=mode == "eager", threads=self.threads, vram=budgets, pin=pin)
        try:
            self._engine = open_engine(self.schedule)
        except UnpinnableCacheError as error:
            message = f"{error}; prompts attend on the CPU where it has the KV cache, which is slower"
            warnings.warn(message, WorkbenchWarning, stacklevel=2)
        if self._engine is None:  # only now is the failed attempt's memory free
            self.schedule = schedule_for(self.placement, borrows_caches=False)
            self._engine = open_engine(self.schedule)
        self._position, self._vocab_size = 0, self.model.config.vocab_size
        self._caches = [spec for device in self.schedule.devices for spec in self.schedule.caches(device)]
        self._history = History(self._caches, self.schedule.capacity)
        self.expert_cache: ExpertCache | None = self._engine.cache
        self._unpinned = self._engine.unpinned
        residences = self._engine.residences.values()
        self.buffers: list[Buffer] = self.schedule.buffers() + [b for home in residences for b in home.runtime]
        # What opening cost: compiling, uploading, and the weight cache's hits and misses.
        self.startup: dict[str, float] = {
            name: sum(home.startup[name] for home in residences) for name in next(iter(residences)).startup
        }

    @property
    def position(self) -> int:
        """How many tokens the caches hold."""
        return self._position

    def prefill(self, ids: TokenIds, copy: bool = True) -> np.ndarray:
        """Continue the sequence with `ids`, and return the float32 logits after the last.

        Without `copy` the array is the decoder's own buffer, which must not be used after the next call.
        """
        with timers.span("prefill", "phase"):
            return self._advance(self._checked(ids), copy)

    def step(self, token: int, copy: bool = True) -> np.ndarray:
        """Continue the sequence with one token, and return the float32 logits after it."""
        if type(token) is not int or not 0 <= token < self._vocab_size:
            (token,) = self._checked([token]).tolist()
        return self._advance([token], copy)

    def reset(self, position: int = 0) -> None:
        """Forget everything after the first `position` tokens.

        Recurrent states and sliding windows forget the past. With them, 0 and the position of the last snapshot
        that was taken or restored can be reached, and others may not.
        """
        with self._own_lock():
            self._open_engine()
            self._go_back(whole_number("position", position, least=0, most=self._position))

    def generate(
        self,
        prompt: str | TokenIds,
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        reset: bool = True,
    ) -> str:
        """The text that follows `prompt`, up to an end token. Starts a new sequence unless told not to."""
        tokens = self.generate_ids(prompt, max_tokens, Sampler(temperature, top_k, top_p, seed), reset)
        return "".join(self.model.tokenizer.stream(tokens))

    def generate_ids(
        self, prompt: str | TokenIds, max_tokens: int = 64, sampler: Sampler | None = None, reset: bool = True
    ) -> Iterator[int]:
        """Yield each new token as soon as it is chosen."""
        sampler, max_tokens = sampler or Sampler(), whole_number("max_tokens", max_tokens, least=0)
        self.model.check_unchanged()
        start = 0 if reset else self._position
        if isinstance(prompt, str):
            prompt = self.model.tokenizer.encode(prompt, add_bos=False if start else None)
        ids = self._checked(prompt)
        self._check_room(start, len(ids) + max_tokens)
        stop_ids = self.model.tokenizer.stop_ids if self.model.has_tokenizer else frozenset()
        self.reset(start)
        logits = self.prefill(ids)
        for _ in range(max_tokens):
            with timers.span("Sample", "sample"):
                token = sampler(logits)
            if token in stop_ids:
                return
            yield token
            with timers.span("decode", "phase"):
                logits = self.step(token)

    def snapshot(self) -> Snapshot:
        """A host copy of the caches, which any placement of this model can restore."""
        with self._own_lock():
            self._go_back(self._position)
            caches = {}
            for home in self._open_engine().residences.values():
                for spec in home.caches:
                    shape = spec.heads, spec.needed(self._position)
                    caches[spec.name] = {n: np.empty((*shape, width), kind) for n, (width, kind) in spec.planes.items()}
                    home.copy_cache("d2h", spec, caches[spec.name], self._position)
            snapshot = Snapshot(self.model.fingerprint, self._position, caches)
            self._history.keep(snapshot)
            return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        if snapshot.fingerprint != self.model.fingerprint:
            raise WorkbenchError("the snapshot was taken of another model")
        self._check_room(0, snapshot.position)
        with self._own_lock():
            self._go_back(0)
            self._write(snapshot)
            self._history.keep(snapshot)
            self._position = snapshot.position

    def fill_random(self, depth: int) -> None:
        """Jump to position `depth` over caches of noise: right for timing, meaningless for text."""
        self._check_room(0, whole_number("depth", depth, least=0))
        self.restore(random_snapshot(self.model.fingerprint, self._caches, depth))

    def memory(self) -> pd.DataFrame:
        """One row per buffer: device, kind, layer, name, bytes, and whether it is host memory that is pinned."""
        import pandas as pd

        table = pd.DataFrame(map(asdict, self.buffers)).astype({"layer": "Int64"})
        return table.assign(pinned=table["pinned"] & ~table["name"].isin([tensor.name for tensor in self._unpinned]))

    def expert_use(self, clear: bool = False) -> pd.DataFrame:
        """How many tokens chose each expert of each layer, since the decoder was opened or last cleared.

        In the last block only the tokens whose logits were asked for are routed.
        """
        import pandas as pd

        counts: dict[int | None, np.ndarray] = {}
        with self._own_lock():
            for home in self._open_engine().residences.values():
                for routing, chosen in home.expert_use().items():
                    counts[routing.layer] = counts.get(routing.layer, 0) + chosen.astype(np.int64)
                if clear:
                    home.clear_expert_use()
        rows = [(layer, expert, tokens) for layer, chosen in counts.items() for expert, tokens in enumerate(chosen)]
        table = pd.DataFrame(sorted(rows), columns=["layer", "expert", "tokens"])
        return with_provenance(table, Provenance(MEASURED, self.model.name))

    @contextmanager
    def record_experts(self) -> Iterator[ExpertTrace]:
        """Yield a trace that gains the experts chosen by each token that is run inside the block.

        A prompt then runs a token at a time, at the speed of decoding: in a batch, the last block routes only one.
        """
        with self._own_lock():
            routings = routings_of(self._open_engine().schedule.program)
            if not routings:
                raise WorkbenchError(f"{self.model.name} has no experts, so there is no routing to record")
            if len({(routing.experts, routing.used) for routing in routings}) > 1:
                raise WorkbenchError(
                    f"the blocks of {self.model.name} differ in their counts of experts, unlike a trace's"
                )
            if self._trace is not None:
                raise WorkbenchError("this Decoder is already recording its experts")
            self._trace = trace = ExpertTrace(
                np.empty((0, len(routings), routings[0].used), np.int16),
                experts_per_block=routings[0].experts,
                blocks=[routing.layer or 0 for routing in routings],
                model_name=self.model.name,
                source="recorded from random weights" if self.model.is_random else "recorded",
                model_blocks=self.model.config.blocks,
            )
        try:
            yield trace
        finally:
            self._trace = None

    @contextmanager
    def replay_experts(self, trace: ExpertTrace) -> Iterator[None]:
        """Make the tokens that run inside the block choose the trace's experts: right for timing, meaningless for text.

        The trace starts again when it ends. Where it has fewer choices than the model makes, the routers add the rest.
        """
        with self._own_lock():
            engine = self._open_engine()
            if engine.is_replaying:
                raise WorkbenchError("this Decoder is already replaying a trace")
            check_replay(trace, self.model, self.schedule.program)
            engine.replay.start(trace)
            engine.is_replaying = True
        try:
            yield
        finally:
            engine.is_replaying = False

    def start_expert_cache(
        self, policy: AnyPolicy | str = "workbench", warm: Warm = None, slots: int | None = None
    ) -> ExpertCache:
        """Empty the expert cache, fill it as the routing in `warm` would have, and return it.

        `policy` is "workbench", which adapts, "fixed", which keeps the most chosen experts of `warm`, or an object that
        follows `routing.Policy` and sees only the cached blocks. `slots` leaves the rest of the cache unused.
        """
        with self._own_lock():
            if (cache := self._open_engine().cache) is None:
                raise WorkbenchError(
                    "this Decoder has no expert cache; place it as in '--cpu-moe --moe-cache-mib 4000'"
                )
            cache.start(policy, warm, slots)
            return cache

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                engine, self._engine = self._engine, None
                if engine:
                    engine.close()

    def __enter__(self) -> Decoder:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = f"position {self._position} of {self.context}" if self._engine else "closed"
        return f"<Decoder {self.model.name}, {self.placement}, {self.mode}, {where}>"

    def _advance(self, ids: np.ndarray | list[int], copy: bool) -> np.ndarray:
        with self._own_lock():
            engine, count, state = self._open_engine(), len(ids), timers.state
            self._check_room(self._position, count)
            if self._history.forgets:
                self._go_back(self._position)  # an interrupted call may have run ahead
                self._history.reach(self._position + count)
            # Replay keeps its timers off unless a `profile.record()` block asks for them.
            profile = state.profile
            if profile is timers.AMBIENT and self.mode == "replay":
                state.profile = None
            try:
                if self._trace is not None:
                    logits = self._run_recording(engine, ids, self._trace)
                else:
                    for first in range(0, count, self.batch):
                        chunk = ids[first : first + self.batch]
                        logits = engine.run(chunk, self._position + first, with_logits=first + self.batch >= count)
            finally:
                state.profile = profile
            self._position += count  # only now, so that an interrupted call changes nothing
            return logits.copy() if copy else logits

    def _run_recording(self, engine: Engine, ids: np.ndarray | list[int], trace: ExpertTrace) -> np.ndarray:
        trace.check_room(len(ids))
        chosen = np.empty((len(ids), *engine.choices.rows.shape), np.int16)
        for index in range(len(ids)):
            logits = engine.run(ids[index : index + 1], self._position + index, with_logits=True, keeps_choices=True)
            chosen[index] = engine.choices.rows
        trace.extend(chosen)
        return logits

    def _go_back(self, position: int) -> None:
        if kept := self._history.return_to(position):
            with timers.recording_into(None):  # it is no part of the work that follows
                self._write(kept)
        self._position = position

    def _write(self, snapshot: Snapshot) -> None:
        for home in self._open_engine().residences.values():
            for spec in home.caches:
                if spec.name in snapshot.caches:
                    home.copy_cache("h2d", spec, snapshot.planes(spec), snapshot.position)
        self._history.restored(snapshot.position)

    def _own_lock(self) -> threading.RLock:
        if os.getpid() != self._pid:
            raise WorkbenchError("a Decoder cannot be used after a fork; open a new one in this process")
        return self._lock

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise WorkbenchError("this Decoder is closed")
        return self._engine

    def _check_room(self, position: int, count: int) -> None:
        if position + count > self.context:
            raise ContextFullError(
                f"the context is full: {count} more tokens do not fit after {position} in a context of "
                f"{self.context}; reset the decoder or give it a larger context"
            )

    def _checked(self, ids: TokenIds) -> np.ndarray:
        if isinstance(ids, str | bytes) or not hasattr(ids, "__iter__"):
            raise WorkbenchError(f"a sequence of token ids is expected, not {ids!r:.40}; see tokenizer.encode")
        tokens = [whole_number("a token id", token, least=-(2**256), most=2**256) for token in ids]
        if not tokens:
            raise WorkbenchError("the prompt is empty: at least one token is needed")
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise WorkbenchError(f"token id {token} is out of range: the vocabulary has {self._vocab_size} tokens")
        return np.array(tokens, np.int32)
