"""The look-up tables of the IQ and FP4 formats as C source, taken from the gguf package."""

from functools import cache

import numpy as np
from gguf import quants
from numpy.typing import ArrayLike

TABLES_HEADER = "tables.h"


@cache
def tables() -> dict[str, np.ndarray]:
    """Each table as words of signed bytes. A word of a grid is one point: 4 or 8 weights."""
    made = {"IQ4_VALUES": _words(quants.IQ4_NL.kvalues, 4), "FP4_VALUES": _words(quants.MXFP4.kvalues, 4)}
    for name in ("IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S"):
        grid = _grid(name)
        made[f"{name}_GRID"] = _words(grid, grid.shape[-1])
    for name in ("IQ3_XXS", "IQ3_S"):
        made[f"{name}_SIZES"], made[f"{name}_CODES"] = _coded(_grid(name))
    # In eighths, the unit of these formats' offset, and raised to be unsigned: -1, 0, 1 become 0, 8, 16.
    made["IQ1_GRID"] = _words(8 * (_grid("IQ1_S") + 1), 8)
    return made


def grid_bytes(dtype: str) -> int:
    """The size of the grid in which a weight type looks its points up, or 0."""
    grid = tables().get("IQ1_GRID" if dtype.startswith("IQ1_") else f"{dtype}_GRID")
    return 0 if grid is None else grid.nbytes


def tables_header() -> str:
    """The text of `tables.h`. Its includer defines TABLE, the storage class of a table."""
    types = {4: "unsigned int", 8: "unsigned long long"}
    return "".join(
        f"TABLE {types[words.itemsize]} {name}[{len(words)}] = {{{','.join(map(hex, words.tolist()))}}};\n"
        for name, words in tables().items()
    )


def _grid(dtype: str) -> np.ndarray:
    codec = getattr(quants, dtype)
    codec.init_grid()
    return np.asarray(codec.grid)


def _coded(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8 sizes that occur in a grid, and its points as 12 bits: the numbers of their four sizes.

    The low bytes of all points come first. Then each byte has the top bits of two points that are half the grid apart.
    """
    sizes, numbers = np.unique(grid, return_inverse=True)
    codes = numbers.reshape(-1, 4) @ 8 ** np.arange(4)
    early, late = np.split(codes >> 8, 2)
    return _words(sizes, 8), _words(np.concatenate([codes & 0xFF, early | late << 4]), 4)


def _words(values: ArrayLike, size: int) -> np.ndarray:
    return np.asarray(values).astype(np.int8).reshape(-1).view(f"<u{size}")
