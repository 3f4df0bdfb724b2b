"""Gives each op a device: its weight's, its cache's, or whichever makes the fewest crossings."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from ..device_names import CPU
from ..opset import Attention, Embed, Op, Value
from ..placement import Placement
from ..program import Program

# Costs in the cut, in falling order of importance: a crossing, a change of device, a crossing's width.
_CROSSING, _SWITCH, _WIDEST = 2**14, 2**8, 2**7
_UNCUTTABLE = 2**30
_HOST, _DEVICE = 0, 1


def assign_devices(program: Program, placement: Placement) -> list[str]:
    bound = [_bound_device(op, placement, program.blocks) for op in program.ops]
    gpu = next((device for device in bound if device not in (None, CPU)), None)
    if gpu is None:
        return [CPU] * len(bound)
    # One node per op, after the two terminals; an op with a device is that device's terminal.
    nodes = [n + 2 if device is None else _HOST if device == CPU else _DEVICE for n, device in enumerate(bound)]
    on_gpu = _device_side(_cut_graph(program, nodes))
    return [gpu if node in on_gpu else CPU for node in nodes]


def _bound_device(op: Op, placement: Placement, blocks: int) -> str | None:
    if isinstance(op, Attention):
        return placement.kv_device(op.layer, blocks)
    if not op.weights:
        return None
    default = CPU if isinstance(op, Embed) else placement.layer_device(op.layer, blocks)
    return placement.weight_device(op.weights[0].name, default)


def _cut_graph(program: Program, nodes: list[int]) -> dict[tuple[int, int], int]:
    """Edge capacities such that a cut costs what its placement of the ops costs."""
    touching: dict[Value, set[int]] = defaultdict(set, {program.tokens: {_HOST}, program.logits: {_HOST}})
    for op, node in zip(program.ops, nodes, strict=True):
        for value in op.inputs + op.outputs:
            touching[value.base].add(node)
    edges: dict[tuple[int, int], int] = defaultdict(int)
    for before, after in pairwise(nodes):
        edges[before, after] += _SWITCH
        edges[after, before] += _SWITCH
    # A value crosses once however many ops read it, so all of them share one edge: entry -> exit.
    for index, (value, members) in enumerate(touching.items()):
        entry = len(nodes) + 2 + 2 * index
        edges[entry, entry + 1] = _CROSSING + min(value.width // 512, _WIDEST)
        for node in members:
            edges[node, entry] = edges[entry + 1, node] = _UNCUTTABLE
    return edges


def _device_side(edges: dict[tuple[int, int], int]) -> set[int]:
    """The GPU's side of a minimum cut. Ties go to the GPU."""
    from scipy.sparse import csgraph, csr_array

    ends = np.array(list(edges), dtype=np.int32).T
    size = int(ends.max()) + 1
    capacity = csr_array((np.array(list(edges.values()), dtype=np.int32), (ends[0], ends[1])), (size, size))
    spare = capacity - csgraph.maximum_flow(capacity, _HOST, _DEVICE).flow
    spare.eliminate_zeros()
    return set(range(size)) - set(csgraph.breadth_first_order(spare, _HOST, return_predecessors=False))
