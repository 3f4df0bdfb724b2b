"""The hit rate of each engine's expert cache, from the routing that the user gives."""

from weakref import WeakKeyDictionary

from ..common.engines import WORKBENCH
from ..hardware.costs import HitRate
from ..routing import ExpertCounts, ExpertTrace, SteadyCounts
from ..routing.warm import GRID, MOST_TOKENS, Curve, curve_through

_curves: WeakKeyDictionary[ExpertTrace, Curve] = WeakKeyDictionary()


def hit_rate_in(engine: str, routing: ExpertTrace | ExpertCounts | None) -> HitRate | None:
    """Counts have no order, so they stand for a fixed set in either engine."""
    if routing is None:
        return None
    if isinstance(routing, ExpertCounts):
        return lambda share, _: routing.expected_hit_rate(share)
    if engine == WORKBENCH:
        return lambda share, _: _in_our_cache(routing, share)
    return routing.expected_hit_rate


def _in_our_cache(trace: ExpertTrace, share: float) -> float:
    """Interpolate between sizes that are simulated once, on the middle of the trace, after a quarter of that."""
    if trace not in _curves:
        sample = trace[max(len(trace) - MOST_TOKENS, 0) // 2 :][:MOST_TOKENS]
        table = sample.hit_rates(GRID, SteadyCounts(), warm_up=len(sample) // 4, delayed=True)
        _curves[trace] = curve_through(GRID, list(table["simulated_hit_pct"] / 100))
    return _curves[trace](share)
