"""The Activation: float32 numbers that know where they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends.base import Block, HostBlock
from ..device_names import CPU, device_name
from ..errors import WorkbenchError
from .lanes import lane


def as_floats(values: ArrayLike, what: str) -> np.ndarray:
    """A fresh, contiguous float32 array."""
    try:
        array = np.array(values, dtype=np.float32, order="C", ndmin=1)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"{what} must be an array of numbers: {error}") from None
    if array.size == 0:
        raise WorkbenchError(f"{what} is empty: its shape is {array.shape}")
    return array


class Activation:
    """Its values never change, so a copy left on a device stays valid and nothing crosses twice."""

    def __init__(self, values: ArrayLike, device: str = CPU) -> None:
        array = as_floats(values, "an activation")
        self._adopt(HostBlock(array), array.shape, CPU)
        self.ensure_on(device)

    @classmethod
    def over(cls, block: Block, shape: tuple[int, ...], device: str) -> Activation:
        """An Activation over memory that is already on `device`."""
        activation = cls.__new__(cls)
        activation._adopt(block, shape, device)
        return activation

    def _adopt(self, block: Block, shape: tuple[int, ...], device: str) -> None:
        self._copies, self._shape, self._device = {device: block}, shape, device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def device(self) -> str:
        """Where it was last needed, and where an op on it runs unless told otherwise."""
        return self._device

    def ensure_on(self, device: str) -> Activation:
        """Move to `device`, copying only if no copy is there. Returns itself."""
        device = device_name(device)
        self.address_on(device)
        self._device = device
        return self

    def address_on(self, device: str) -> int:
        if device not in self._copies:
            host = self._host()
            if device != CPU:
                block = lane(device).allocate(host.nbytes)
                lane(device).runner.copy("h2d", "activation", block.address, host)
                self._copies[device] = block
        return self._copies[device].address

    def numpy(self) -> np.ndarray:
        return self._host().copy()

    def _host(self) -> np.ndarray:
        if CPU not in self._copies:
            array = np.empty(self._shape, np.float32)
            lane(self._device).runner.copy("d2h", "activation", self._copies[self._device].address, array)
            self._copies[CPU] = HostBlock(array)
        block = self._copies[CPU]
        assert isinstance(block, HostBlock)
        return block.array.view(np.float32).reshape(self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.numpy().astype(dtype or np.float32, copy=False)

    def __repr__(self) -> str:
        return f"<Activation {self._shape} on {self._device}>"
