"""The cache folder, and writes that appear whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from .errors import WorkbenchError


def cache_dir() -> Path:
    """`$WORKBENCH_CACHE`, or `workbench` in the user's cache folder."""
    if chosen := os.environ.get("WORKBENCH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "workbench"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a refused write under the name of what was being written."""
    try:
        yield
    except OSError as error:
        raise WorkbenchError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def cached(relative: str, build: Callable[[Path], None]) -> Path:
    """The cache entry `relative`, written by `build` if absent. Processes take turns."""
    path = cache_dir() / relative
    if not path.exists():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    with replacing(path) as partial:
                        build(partial)
    return path
