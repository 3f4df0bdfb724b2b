"""Runs a Schedule: prefill, decode and sampling."""

from .decoder import MODES, Decoder
from .sampling import Sampler
from .snapshot import Snapshot

__all__ = ["MODES", "Decoder", "Sampler", "Snapshot"]
