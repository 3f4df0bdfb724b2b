"""The tensors that a configuration implies, found by building its program over tensors without data."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ..model import Model, Tensor
from ..model.config import read_config
from ..model.metadata import Metadata
from . import ARCHITECTURES
from .builder import Builder


class _Blank(Tensor):
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        vars(self).update(name=name, dtype="F32", shape=shape)

    def dequantize(self) -> np.ndarray:
        return np.ones(self.shape, np.float32)


class _Survey(Builder):
    def __init__(self, model: Model, optional: tuple[str, ...]) -> None:
        super().__init__(model)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._optional = optional

    def has(self, name: str) -> bool:
        return any(re.search(pattern, self.full_name(name)) for pattern in self._optional)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.shapes[self.full_name(name)] = shape
        return _Blank(self.full_name(name), shape)


def implied_tensors(
    architecture: str, values: Mapping[str, Any], vocab_size: int, optional: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    """Names and shapes in order of use. Of the tensors that a file may lack, those that `optional` finds."""
    arrays = {key: np.array(value) if isinstance(value, list) else value for key, value in values.items()}
    metadata = Metadata(arrays | {"general.architecture": architecture}, architecture)
    config = read_config(metadata, vocab_size)
    model = SimpleNamespace(name=architecture, architecture=architecture, metadata=metadata, config=config, tensors={})
    survey = _Survey(cast(Model, model), optional)
    ARCHITECTURES[architecture](survey)
    return survey.shapes
