"""Gives a model's pages back to the system. Nothing but the model's own files is touched."""

import ctypes
import mmap
import os
from pathlib import Path

from ..errors import UnsupportedError
from .tensor import Tensor


def release(tensor: Tensor) -> None:
    """Take a mapped tensor out of this process's working set. It is read again if it is needed again."""
    start = tensor.data.ctypes.data
    first, end = start + -start % mmap.PAGESIZE, (start + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.mapped and end > first:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)


def evict(path: Path, mapping: mmap.mmap) -> None:
    """Drop a file from the page cache too. Pages that another mapping holds stay."""
    if not hasattr(os, "posix_fadvise"):
        raise UnsupportedError("a cold start needs posix_fadvise, which this system lacks")
    mapping.madvise(mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # pages not yet written cannot be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
