"""What every back end offers: memory, a weight cache, and queues that run calls and copies."""

import ctypes
import math
import threading
import time
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..model import Tensor

STAMP_CAPACITY = 2**17  # clock stamps a queue holds between two readings


class Block:
    """Memory that is released by `free`, or when nothing refers to the Block any more."""

    def __init__(self, address: int, nbytes: int, release: Callable[[], object] | None = None) -> None:
        self.address, self.nbytes = address, nbytes
        self.free: Callable[[], object] = lambda: None
        if release:
            self.free = weakref.finalize(self, release)
            self.free.atexit = False


class HostBlock(Block):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.ctypes.data, array.nbytes)
        self.array = array


@dataclass(frozen=True, eq=False)
class Resident:
    """A tensor on a device. It stays there while this object lives."""

    address: int
    owner: object = field(repr=False)


@dataclass(frozen=True)
class Call:
    kernel: int  # a Kernel of args.h
    args: Any
    formats: tuple[str, ...] = ()
    launches: Callable[[Any], list[Any]] | None = None  # of a KERNEL_OTHER on a GPU, given the chip


@dataclass(frozen=True)
class Copy:
    direction: str  # "h2d" or "d2h"
    target: int
    source: int
    nbytes: int

    @classmethod
    def between(cls, direction: str, host: int, device: int, nbytes: int) -> "Copy":
        return cls(direction, device, host, nbytes) if direction == "h2d" else cls(direction, host, device, nbytes)


@dataclass(frozen=True)
class WeightCopy:
    """Tensors on their way to their addresses, beside the work queued just before.

    It waits only for work that was queued before the previous WeightCopy, so consecutive ones must go to
    different memory. Work queued after it waits for it. With `chosen`, which holds expert numbers once the
    work before has finished, only those experts are copied.
    """

    targets: Iterable[tuple[Tensor, int]]  # read each time that it runs
    chosen: np.ndarray | None = None


@dataclass(frozen=True)
class Fetch:
    """Copies, or kernels that read weights from pinned memory. It is ordered as a WeightCopy is, but needs no host."""

    steps: tuple[Call | Copy, ...]


CompoundStep = Call | Callable[[], None]  # a function is a library's or a user's, and puts its own work on the queue


@dataclass(frozen=True)
class Compound:
    """Steps that are timed as one op, by a stamp before the first and one after the last."""

    steps: tuple[CompoundStep, ...]


Work = Call | Copy | WeightCopy | Fetch | Compound


def in_turn(steps: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def run() -> None:
        for step in steps:
            step()

    return steps[0] if len(steps) == 1 else run


class Queue(ABC):
    """Runs work in order: a thread pool, or a CUDA stream. For one thread at a time."""

    asynchronous = False  # whether a batch returns before its work is done
    device_bytes = 0  # that the queue itself occupies
    tick_ns = 1  # of the clock that the stamps come from
    position = 0  # as given to `begin`
    stream: Any = None  # CuPy's, of a GPU

    @abstractmethod
    def prepare(self, work: Sequence[Work], first_stamp: int | None, repeated: bool) -> Callable[[], None]:
        """A batch that starts `work` each time it is called.

        Unless `first_stamp` is None, item i writes its start and end to stamps `first_stamp + 2i` and
        `+ 2i + 1`, counted from the base given to `begin`. A `repeated` batch is worth recording.
        """

    def prepare_in_range(
        self, work: Work, first_stamp: int | None, name: str, payload: int
    ) -> Callable[[], None] | None:
        """A batch that opens its own NVTX range, closer around the work than Python can, if the queue is able."""
        return None

    def prepare_stamp(self, stamp: int) -> Callable[[], None]:
        """A batch that takes one stamp once the work before it is done. An asynchronous queue has it."""
        raise NotImplementedError

    @abstractmethod
    def begin(self, position: int, stamp_base: int) -> None:
        """Set what the following batches share."""

    @abstractmethod
    def read_stamps(self, count: int) -> np.ndarray:
        """The first `count` stamps, in the nanoseconds of `time.perf_counter_ns`."""

    def view(self, address: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """The device's memory as an array: NumPy's, or on a GPU CuPy's. It does not keep the memory alive."""
        memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)

    def made_current(self) -> AbstractContextManager[Any]:
        """Inside it, work on views runs in this queue's order."""
        return nullcontext()

    def align_clock(self) -> None:  # noqa: B027
        """Called before the first stamp of each reading is taken."""

    synchronize: Callable[[], None]  # of an asynchronous queue: waits for all work
    query: Any  # of an asynchronous queue: a NativeCall whose status says whether work is under way
    activate: Callable[[], None]  # of an asynchronous queue: lets its batches start after another GPU's

    def drain(self) -> None:
        """Wait for whatever is under way, after a batch was interrupted."""
        if self.asynchronous:
            self.synchronize()

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class Upload:
    """Weights that were just copied to a device."""

    count: int
    nbytes: int
    start_ns: int
    end_ns: int


class Backend(ABC):
    """One device. Its counts of seconds and bytes describe this process."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.weights = WeightCache(self)
        self.compile_seconds = 0.0
        self.allocated = 0
        self.runtime_bytes = 0

    def activate(self) -> None:  # noqa: B027
        """Make this the device that the calling thread's libraries work on."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Block:
        """Device memory, aligned to 256 bytes, with any contents."""

    @abstractmethod
    def allocate_host(self, nbytes: int) -> HostBlock:
        """Host memory that this device, and any other GPU, copies from and to at full speed."""

    @abstractmethod
    def place(self, tensors: list[Tensor]) -> tuple[list[Resident], int]:
        """Put tensors where kernels can read them; also returns how many copies that took."""

    def count_copies(self, work: WeightCopy) -> int:
        """How many copies the driver will see. The host makes none."""
        return 0

    def pin(self, tensors: list[Tensor]) -> list[Block]:
        """Let a GPU's kernels read tensors where they are, while the blocks live. Raises OutOfMemoryError if not."""
        raise NotImplementedError

    def exchange_call(self, kernel: str, args: Any) -> Call:
        """A GPU's call of one of the kernels whose arguments exchange_args.h defines."""
        raise NotImplementedError

    def stack(self, tensor: Tensor, experts: int = 1, offset: int = 0) -> Any:
        """The Stack by which a GPU fetches one of so many equal parts of a pinned tensor."""
        raise NotImplementedError

    def keeps_file_order(self, tensor: Tensor) -> bool:
        """Whether the device holds the tensor's bytes as the file has them."""
        return True

    @abstractmethod
    def open_queue(self, threads: int) -> Queue: ...

    @abstractmethod
    def array_call(self, kernel: str, args: Any, weight_type: str = "") -> Call:
        """A call of one of the kernels whose arguments array_args.h defines."""

    @abstractmethod
    def cache_bytes(self) -> int:
        """The size of the device's caches: reading a few times as much displaces what they hold."""

    def take_compile_seconds(self) -> float:
        """The time spent compiling or loading kernels since this was last asked."""
        seconds, self.compile_seconds = self.compile_seconds, 0.0
        return seconds

    def used_bytes(self) -> int | None:
        """The device memory that the system charges to this process, if it says."""
        return None

    def measure_runtime(self) -> int:
        """Device memory that is not our buffers: the CUDA context, loaded kernels and graphs."""
        self.runtime_bytes = max((self.used_bytes() or 0) - self.allocated, 0)
        return self.runtime_bytes

    def free_bytes(self) -> int | None:
        """How much more could be allocated, if there is a hard limit."""
        return None

    def state(self) -> dict[str, Any]:
        """Clocks and whatever else disturbs a measurement, at this moment."""
        return {}

    def describe(self) -> dict[str, Any]:
        return {}


class WeightCache:
    """The weights on one device. A weight stays while a Decoder uses it, or once `keep` has asked for it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._present: weakref.WeakKeyDictionary[Tensor, weakref.ref[Resident]] = weakref.WeakKeyDictionary()
        self._kept: weakref.WeakKeyDictionary[Tensor, Resident] = weakref.WeakKeyDictionary()
        self.hits = self.misses = 0

    def __contains__(self, tensor: Tensor) -> bool:
        return self._find(tensor) is not None

    def acquire(self, tensors: Iterable[Tensor], keep: bool = False) -> tuple[dict[Tensor, Resident], Upload]:
        """Make tensors resident. With `keep`, those placed now stay until `clear`, or until the Tensor is dropped.

        One that a Decoder has placed is only borrowed: it lies in one allocation with all that decoder's weights.
        """
        with self._lock:
            start = time.perf_counter_ns()
            found = {tensor: self._find(tensor) for tensor in tensors}
            residents = {tensor: resident for tensor, resident in found.items() if resident}
            missing = [tensor for tensor in found if tensor not in residents]
            try:
                placed, copies = self._backend.place(missing) if missing else ([], 0)
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # a notebook keeps it, and its frames hold the memory
                raise
            self.hits += len(residents)
            self.misses += len(missing)
            residents.update(zip(missing, placed, strict=True))
            self._present.update((tensor, weakref.ref(residents[tensor])) for tensor in missing)
            if keep:
                self._kept.update((tensor, residents[tensor]) for tensor in missing)
            nbytes = sum(tensor.nbytes for tensor in missing) if copies else 0
            return residents, Upload(copies, nbytes, start, time.perf_counter_ns())

    def clear(self) -> None:
        """Drop the weights that no open Decoder uses, and zero the counts."""
        with self._lock:
            self._kept.clear()
            self.hits = self.misses = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in list(self._present) if tensor in self)

    def _find(self, tensor: Tensor) -> Resident | None:
        reference = self._present.get(tensor)
        return reference() if reference else None

    def __repr__(self) -> str:
        return f"<WeightCache {self._backend.device}: {self.nbytes:,} bytes, {self.hits} hits, {self.misses} misses>"
