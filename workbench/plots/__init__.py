"""Plots. Each takes a DataFrame and an optional `ax`, and returns the axes.

Those with a `phase` draw decode unless the frame holds only prefill. A line above each names the model and the
machine, and says whether the figures were measured, recorded, predicted or simulated.
"""

from .capture import ranges
from .crossing import crossover, op_times
from .expert_cache import cache_use, hit_rates
from .ops import expert_use, layer_heatmap, roofline, time_by_op
from .placements import account, depth_curves, throughput, transfers, vram
from .planner import choices, explore, placement_map, predictions, vram_curve
from .style import caption
from .tokens import timeline

__all__ = [
    "account", "cache_use", "caption", "choices", "crossover", "depth_curves", "expert_use", "explore", "hit_rates",
    "layer_heatmap", "op_times", "placement_map", "predictions", "ranges", "roofline", "throughput", "time_by_op",
    "timeline", "transfers", "vram", "vram_curve",
]  # fmt: skip
