"""Fits the numbers behind an engine's efficiencies to measured times, by the cost model's own formula."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from .demands import Demand, work_us
from .facts import Efficiency

_OUTLIER = 1.0  # in deviations; measurements have a long tail of slow ones

Parameters = dict[str, float]
EfficienciesOf = Callable[[Parameters, Any], Mapping[str, Efficiency]]  # given the parameters and a group


class Prior(NamedTuple):
    """What a parameter is before any measurement, and the standard deviation of its logarithm."""

    value: float
    deviation: float
    least: float = 1e-9
    most: float = 1e9


@dataclass(frozen=True)
class Observation:
    """Work, with how often each demand occurs in it, and its measured time."""

    demands: Mapping[Demand, float]
    us: float
    deviation: float = 0.05  # of its logarithm, as expected
    weight: float = 1.0
    group: Hashable = None  # observations of one group share their efficiencies

    @classmethod
    def of(cls, demands: Iterable[Demand], us: float, deviation: float = 0.05, weight: float = 1.0) -> "Observation":
        return cls(Counter(demands), us, deviation, weight)


class ObservedWork:
    """Observations as arrays, so that all are priced at once."""

    def __init__(self, observations: Sequence[Observation], efficiencies_of: EfficienciesOf) -> None:
        self._efficiencies_of = efficiencies_of
        rows = [(n, seen.group, *item) for n, seen in enumerate(observations) for item in seen.demands.items()]
        self._kinds = list(dict.fromkeys((group, demand.name) for _, group, demand, _ in rows))
        self._kind = np.array([self._kinds.index((group, demand.name)) for _, group, demand, _ in rows])
        self._owner = np.array([number for number, _, _, _ in rows])
        self._count = np.array([count for _, _, _, count in rows])
        self._demands = np.array([demand[1:] for _, _, demand, _ in rows], float).T.copy()
        self._measured_us = np.array([seen.us for seen in observations])
        self._deviations = np.array([seen.deviation for seen in observations])
        self._weights = np.array([seen.weight for seen in observations])

    def _demand_us(self, parameters: Parameters) -> np.ndarray:
        tables = {group: self._efficiencies_of(parameters, group) for group in {group for group, _ in self._kinds}}
        by_kind = np.array([list(vars(tables[group][name]).values()) for group, name in self._kinds])
        return self._count * work_us(*self._demands, *(column[self._kind] for column in by_kind.T))

    def errors(self, parameters: Parameters) -> np.ndarray:
        """Return the logarithm of each predicted time over the measured one."""
        return np.log(np.bincount(self._owner, self._demand_us(parameters)) / self._measured_us)

    def shares(self, parameters: Parameters, prefixes: tuple[str, ...]) -> np.ndarray:
        """Return the share of each predicted time that goes to the kinds of work whose names start so."""
        is_counted = np.array([name.startswith(prefixes) for _, name in self._kinds])[self._kind]
        us = self._demand_us(parameters)
        return np.bincount(self._owner, us * is_counted) / np.bincount(self._owner, us)

    def fit(
        self, priors: Mapping[str, Prior], chosen: np.ndarray | None = None, start: Parameters | None = None
    ) -> Parameters:
        """Return the likeliest parameters, from all observations or those `chosen`. Outliers count less."""
        expected, deviations, least, most = np.array(list(priors.values()), float).T
        weights = np.sqrt(self._weights if chosen is None else self._weights * chosen)

        def residuals(logarithms: np.ndarray) -> np.ndarray:
            scaled = self.errors(dict(zip(priors, np.exp(logarithms), strict=True))) / self._deviations
            softened = np.sign(scaled) * _OUTLIER * np.sqrt(np.log1p((scaled / _OUTLIER) ** 2))  # Cauchy's loss
            return np.concatenate([weights * softened, (logarithms - np.log(expected)) / deviations])

        first = np.log(
            np.clip(expected if start is None else [start[name] for name in priors], least * 1.001, most / 1.001)
        )
        solution = least_squares(residuals, first, bounds=(np.log(least), np.log(most)), ftol=1e-5)
        return dict(zip(priors, np.exp(solution.x).tolist(), strict=True))
