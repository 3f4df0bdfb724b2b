"""Room for an op's intermediate results, enough for either back end. args.h says what goes there."""

from ..common.units import round_up
from .definitions import Linear, Op
from .experts import most_slot_groups
from .operands import VALUE_BYTES, is_dense


def input_bytes(op: Linear, tokens: int) -> int:
    """For the input in the form that the kernel multiplies, with a scale per row."""
    per_number = VALUE_BYTES if op.norm and is_dense(op.weights[0]) else 2
    return op.input_rows(tokens) * (round_up(op.weights[0].columns, 256) * per_number + VALUE_BYTES)


def workspace_bytes(op: Op, tokens: int) -> int:
    if isinstance(op, Linear) and op.is_stacked:
        slots = op.slots(tokens)
        groups = most_slot_groups(slots, op.weights[0].shape[0])
        return input_bytes(op, tokens) + (slots + 3 * (1 + groups)) * VALUE_BYTES
    if isinstance(op, Linear):
        return input_bytes(op, tokens)
    return op.workspace_bytes(tokens)
