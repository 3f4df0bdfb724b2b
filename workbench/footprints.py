"""`wb.footprint`: the memory that a placement needs, from the header alone."""

from dataclasses import asdict

import pandas as pd

from .errors import whole_number
from .placement import Placement
from .program import build_program
from .schedule import build_schedule
from .sources import Source, load


def footprint(model: Source, placement: Placement | str = "gpu", context: int = 4096, batch: int = 512) -> pd.DataFrame:
    """One row per buffer: device, kind, layer, name and bytes. Needs no GPU and reads no weights.

    The CUDA context is not among them: its size depends on the card and the driver.
    """
    sizes = whole_number("context", context), whole_number("batch", batch)
    schedule = build_schedule(build_program(load(model)), Placement.parse(placement), *sizes, fused=True)
    return pd.DataFrame(map(asdict, schedule.buffers())).astype({"layer": "Int64"})
