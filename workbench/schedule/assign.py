"""Gives each op a device: its weight's, its cache's, or whichever makes the fewest crossings."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..common.device_names import CPU
from ..model import Tensor
from ..opset import Embed, KVSpec, Linear, Op, Value
from ..placement import Placement
from ..program import Program
from ..program.blocks import LOOKUP

# Costs in the cut, in falling order of importance: a crossing, a change of device, a crossing's width.
_CROSSING, _SWITCH = 2**14, 2**8
_UNCUTTABLE = 2**30
_HOST, _DEVICE = 0, 1


@dataclass(frozen=True)
class Assignment:
    devices: list[str]  # of each op
    streamed: set[Tensor]
    naive: set[Op]


def assign(
    program: Program, placement: Placement, offload_to: str | None = None, borrowed: Collection[KVSpec] = ()
) -> Assignment:
    """With `offload_to`, weights that the CPU holds are streamed to that GPU wherever a whole batch meets them.

    That GPU also attends over the `borrowed` caches.
    """
    bound: list[str | None] = []
    streamed: set[Tensor] = set()
    naive: dict[Op, str] = {}
    for op in program.ops:
        device, residency = _bound_site(op, placement, program.blocks)
        if offload_to and device == CPU and op.weights and not isinstance(op, Embed) and not op.outputs[0].last_only:
            device, residency = offload_to if isinstance(op, Linear) else None, "stream"
        if op.cache_or_state in borrowed:
            device = offload_to
        if residency == "stream":
            streamed.update(op.tensors)
        if residency == "naive" and device:
            naive[op], device = device, CPU  # its neighbours meet it on the host
        bound.append(device)
    devices = [naive.get(op, device) for op, device in zip(program.ops, _fill_in(program, bound), strict=True)]
    return Assignment(devices, streamed, set(naive))


def _fill_in(program: Program, bound: list[str | None]) -> list[str]:
    """Return the devices with the free ops placed, by one minimum cut for each GPU against all other devices.

    Every copy is between one GPU and the host, so the copies are the sum of those cuts, and each can be least at once.
    """
    for gpu in dict.fromkeys(device for device in bound if device not in (None, CPU)):
        # One node per op, after the two terminals; an op with a device is one of the terminals.
        nodes = [n + 2 if device is None else _DEVICE if device == gpu else _HOST for n, device in enumerate(bound)]
        on_gpu = _device_side(_cut_graph(program, nodes))
        bound = [gpu if node in on_gpu else device for node, device in zip(nodes, bound, strict=True)]
    return [device or CPU for device in bound]


def _bound_site(op: Op, placement: Placement, blocks: int) -> tuple[str | None, str]:
    if op.cache_or_state and not op.weights:  # a table's last tokens lie with the table
        return placement.kv_device(op.cache_or_state.layer, blocks), "resident"
    if not op.weights or op.weights[0].name.endswith(LOOKUP):  # a few numbers, which go where their readers are
        return None, "resident"
    rule = placement.rule_for(op.weights[0].name)
    if isinstance(op, Embed):  # a residency means nothing to a look-up, so such a rule leaves it alone
        return rule.device if rule and rule.residency == "resident" else CPU, "resident"
    return (rule.device, rule.residency) if rule else (placement.layer_device(op.layer, blocks), "resident")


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
        edges[entry, entry + 1] = _CROSSING + round(4 * math.log2(value.width))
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
