"""The options that describe a server, from a caller's arguments and from a pasted command."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..common.display import printable
from ..common.units import parse_budget
from ..errors import ModelError, WorkbenchError, whole_number
from ..llamacpp.commands import DRAFT_TOKENS, Command, Draft, Projector
from ..model import Model
from ..placement import Placement
from ..placement.placement import MAX_SLOTS
from ..sources import Source
from ..sources.outline import outline, repository_projector
from .server import Server, check_has_mtp, is_mtp_file, mtp_blocks

MTP = "mtp"  # as `draft`: the model's own blocks


@dataclass(frozen=True)
class ServerOptions:
    """As `plan` and `footprint` take them. None leaves an option to the pasted command, if there is one."""

    slots: int | None = None
    kv_unified: bool | None = None
    swa_full: bool | None = None
    mmproj: Source | None = None
    draft: Source | None = None
    loras: Source | Iterable[Source] | None = None
    cache_ram: int | str | None = None
    checkpoints: int | None = None

    @property
    def is_given(self) -> bool:
        """Whether these ask for more than one plain stream."""
        sizes = (self.cache_ram, self.checkpoints)
        switches = (self.slots not in (None, 1), self.kv_unified, self.swa_full)
        return any(switches) or any(value is not None for value in (self.mmproj, self.draft, self.loras, *sizes))

    def placed(self, placement: Placement) -> Placement:
        """Return the placement with these slots and caches. As -np does, giving slots ends a server's own choice."""
        changes: dict[str, object] = {}
        if self.slots is not None:
            changes = {"slots": whole_number("slots", self.slots, most=MAX_SLOTS), "kv_unified": False}
        changes |= {name: value for name in ("kv_unified", "swa_full") if (value := getattr(self, name)) is not None}
        changed = replace(placement, **changes)  # type: ignore[arg-type]
        return placement if changed == placement else replace(changed, label="")

    def server(self, model: Model, command: Command | None = None) -> tuple[Server, list[str]]:
        """Return the server, and what is missing from it: a pasted command's files may be on another machine."""
        missing: list[str] = []
        server = self._pasted(model, command, missing) if command else Server()
        if self.mmproj is not None:
            server = replace(server, projector=_projector(self.mmproj))
        if self.draft is not None:
            is_own = isinstance(self.draft, str) and self.draft.strip().lower() == MTP
            holder = None if is_own else outline(self.draft)
            if is_own:
                check_has_mtp(model)
            kinds = ("draft-mtp",) if holder is None or is_mtp_file(holder) else ()
            draft = server.draft or Draft(None, None, ("f16", "f16"), kinds, DRAFT_TOKENS)
            server = replace(server, draft=draft, draft_model=holder)
        if self.loras is not None:
            sources = [self.loras] if isinstance(self.loras, str | os.PathLike | Model) else self.loras
            server = replace(server, loras=tuple(map(_adapter, sources)))
        if self.cache_ram is not None:
            server = replace(server, cache_ram_bytes=parse_budget(self.cache_ram))
        if self.checkpoints is not None:
            server = replace(server, checkpoints=whole_number("checkpoints", self.checkpoints, least=0, most=2**16))
        return server, missing

    def _pasted(self, model: Model, command: Command, missing: list[str]) -> Server:
        def opened(what: str, source: str | Projector) -> Model | None:
            try:
                if isinstance(source, Projector):
                    return repository_projector(source.source) if source.is_unasked else outline(source.source)
                return outline(source)
            except WorkbenchError as error:
                missing.append(printable(f"{what} is not counted, so more memory is needed than is shown ({error})"))
                return None

        server = Server(
            is_projector_offloaded=command.mmproj is None or command.mmproj.is_offloaded,
            cache_ram_bytes=command.cache_ram_bytes,
            checkpoints=command.checkpoints,
            is_other_program=command.program is not None and not command.is_server,
        )
        if command.cache_ram_bytes is None and self.cache_ram is None:
            missing.append("the prompt cache has no limit, and is not counted")
        if command.mmproj and self.mmproj is None:
            what = "any projector that -hf fetches" if command.mmproj.is_unasked else "the projector"
            server = replace(server, projector=opened(what, command.mmproj))
        if command.draft and self.draft is not None:
            server = replace(server, draft=command.draft)
        elif command.draft and command.draft.model:
            holder = opened("the draft", command.draft.model)
            server = replace(server, draft=command.draft if holder else None, draft_model=holder)
        elif command.draft and command.draft.is_mtp and mtp_blocks(model):
            server = replace(server, draft=command.draft)
        elif command.draft:
            missing.append("the draft is not counted, so more memory is needed than is shown (no file holds it)")
        if self.loras is None:
            server = replace(server, loras=tuple(filter(None, (opened("a LoRA", path) for path in command.loras))))
        return server


def _projector(source: Source) -> Model:
    projector = outline(source)
    if projector.architecture != "clip":
        raise ModelError(
            f"{projector.name} is no projector: its architecture is {projector.architecture!r}, not 'clip'"
        )
    return projector


def _adapter(source: Source) -> Model:
    adapter = outline(source)
    if not any(name.endswith(".lora_a") for name in adapter.tensors):
        raise ModelError(f"{adapter.name} is no LoRA: it has no tensor that ends in .lora_a")
    return adapter
