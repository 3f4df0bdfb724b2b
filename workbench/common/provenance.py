"""Where a table's figures come from. It travels in the table's `attrs`, so that a plot of any part can say it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

MEASURED, RECORDED, EXAMPLE = "Measured", "Recorded", "Recorded example"
PREDICTED, SIMULATED = "Predicted", "Simulated"
_KEY, _ALL_ROWS = "provenance", ""


class Provenance(NamedTuple):
    basis: str
    model: str = ""
    machine: str = ""
    noise_pct: float = 0.0  # between the repeats of a run


class _ByRun(dict[str, Provenance]):
    """Is never changed, so it need not be copied, which pandas would do in every operation."""

    def __deepcopy__(self, memo: Any) -> "_ByRun":
        return self


def with_provenance(table: "pd.DataFrame", source: Provenance | Mapping[str, Provenance]) -> "pd.DataFrame":
    """Return `table`, marked with one source or with one for each `run_id`."""
    table.attrs[_KEY] = _ByRun({_ALL_ROWS: source} if isinstance(source, Provenance) else source)
    return table


def has_provenance(table: "pd.DataFrame") -> bool:
    return _KEY in table.attrs


def provenance_of(table: "pd.DataFrame", basis: str = MEASURED) -> list[Provenance]:
    """Return the sources of a table's rows. Its own columns outrank its mark, and without a mark it has `basis`."""
    marks = table.attrs.get(_KEY, {})
    unmarked = marks.get(_ALL_ROWS, Provenance(basis))
    columns = [name for name in ("run_id", "model", "machine") if name in table]
    found = []
    for row in table[columns].fillna("").drop_duplicates().to_dict("records") or [{}]:
        found.append(marks.get(row.pop("run_id", None), unmarked)._replace(**row))
    return found


def in_words(sources: Iterable[Provenance]) -> str:
    """Return `Measured: MODEL on MACHINE`, with a line for each basis."""
    by_basis: dict[str, list[Provenance]] = {}
    for source in sources:
        by_basis.setdefault(source.basis, []).append(source)
    lines = []
    for basis, same in by_basis.items():
        models = _listed([source.model for source in same], "models")
        machines = _listed([source.machine for source in same], "machines")
        subject = " on ".join(filter(None, [models, machines]))
        lines.append(f"{basis}: {subject}" if subject else basis)
    return "\n".join(lines)


def _listed(names: list[str], plural: str, most: int = 4) -> str:
    distinct = list(dict.fromkeys(map(str, filter(None, names))))
    return "; ".join(distinct) if len(distinct) <= most else f"{len(distinct)} {plural}"
