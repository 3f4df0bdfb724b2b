"""Scales groups of an engine's efficiencies, so that they give the times of whole passes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..hardware.facts import Efficiency, is_relative_to_our_rate
from ..hardware.least_squares import Observation, ObservedWork, Parameters, Prior

GPU_DEVIATION, HOST_DEVIATION = 0.03, 0.05  # of a pass's time, on a GPU alone and otherwise
_LENIENT_DEVIATION = 0.15


class Factor(NamedTuple):
    """It scales these fields of the kinds of work that its pattern matches."""

    pattern: str
    fields: tuple[str, ...]
    deviation: float  # of its logarithm, before any measurement


def fit_factors(
    usual: Mapping[str, Efficiency], observations: Sequence[Observation], factors: Mapping[str, Factor]
) -> dict[str, Efficiency]:
    """Return the `usual` efficiencies, scaled so that they give the observed times."""
    scaled_kinds = {
        label: [name for name in usual if re.fullmatch(factor.pattern, name)] for label, factor in factors.items()
    }

    def scaled(sizes: Parameters, group: object = None) -> dict[str, Efficiency]:
        values = {name: dict(vars(efficiency)) for name, efficiency in usual.items()}
        for label, factor in factors.items():
            for name in scaled_kinds[label]:
                for field in factor.fields:
                    values[name][field] *= sizes[label]
        return {name: _within_limits(name, Efficiency(**fields)) for name, fields in values.items()}

    priors = {label: Prior(1.0, factor.deviation, 1e-4, 1e4) for label, factor in factors.items()}
    # A lenient fit comes first, or every pass that is missed by far would be taken for an outlier.
    lenient = [replace(seen, deviation=_LENIENT_DEVIATION) for seen in observations]
    start = ObservedWork(lenient, scaled).fit(priors)
    return scaled(ObservedWork(observations, scaled).fit(priors, start=start))


def _within_limits(name: str, efficiency: Efficiency) -> Efficiency:
    compute = efficiency.compute if is_relative_to_our_rate(name) else min(efficiency.compute, 1.0)
    return replace(efficiency, bandwidth=min(efficiency.bandwidth, 1.0), compute=compute)
