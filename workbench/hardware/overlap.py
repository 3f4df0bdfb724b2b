"""Work that runs side by side, as demands that add up: each keeps only the part of its time that is exposed."""

from collections.abc import Callable, Iterable, Sequence

from .demands import Demand

Timer = Callable[[Iterable[Demand]], float]  # the microseconds of some demands in one pass


def scaled(demands: Iterable[Demand], factor: float) -> list[Demand]:
    """Return demands that take `factor` times as long."""
    return [
        Demand(name, factor * launches, factor * memory, factor * compute)
        for name, launches, memory, compute in demands
    ]


def partly(demands: Iterable[Demand], share: float) -> list[Demand]:
    """Return the same launches with a `share` of the work."""
    return [Demand(name, launches, share * memory, share * compute) for name, launches, memory, compute in demands]


def exposed(demands: Sequence[Demand], hidden_us: float, us: Timer) -> list[Demand]:
    """Return what is left of the demands once `hidden_us` of them have run beside other work."""
    whole_us = us(demands)
    return scaled(demands, 1 - hidden_us / whole_us) if whole_us > hidden_us else []
