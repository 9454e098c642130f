"""The issue slots that turning one of an operand's elements into a 16-bit value takes."""

from functools import lru_cache

from qgemm.frontend.ir.ops import OPS
from qgemm.lowering.problem import GemmDesc
from qgemm.lowering.prologue import variations
from qgemm.planner.config.kernel import KernelConfig

_FORMAT_SLOTS = {4: 3.2, 6: 5.5, 8: 3.6}  # by the element's bits

# Fitted on an H200: the share that codes in the fragments' order take, and of that, with one FMA.
_REPACKED_SHARE, _ONE_FMA_SHARE = 0.8, 0.85

# Those of prologues are counted in SASS.
_AFFINE_SLOTS, _INT8_SLOTS, _FP8_SLOTS = 3.0, 0.75, 1.5
_UNPACK_AND_PACK_SLOTS = 2.5
_LEAF_SLOTS = {"per_row": 3, "per_column": 3, "tile": 3, "table": 10, "blocks": 10, "cast": 2}


@lru_cache(maxsize=256)
def decoding_slots(desc: GemmDesc, name: str) -> float:
    operand = desc.arithmetic.operand(name)
    if (program := operand.program) is None:
        return _FORMAT_SLOTS[operand.bits]
    if name == "b" and desc.arithmetic.decodes_to_bytes:
        return _INT8_SLOTS if operand.staged.integer else _FP8_SLOTS
    if name == "b" and desc.packed_affine:
        return _AFFINE_SLOTS
    slots = _UNPACK_AND_PACK_SLOTS + operand.takes_codes  # a shuffle gives any function of a code
    for node, varies in zip(program.nodes, variations(program, name), strict=True):
        if varies.by_place or not operand.takes_codes:
            each = OPS[node.op].cycles if node.op in OPS else _LEAF_SLOTS.get(node.op, 0)
            slots += each if varies.by_element else each / varies.step
    return slots


def fragment_slots(config: KernelConfig) -> float:
    """The same for B in registers."""
    share = _REPACKED_SHARE if config.decodes_repacked else 1
    return decoding_slots(config.desc, "b") * share * _ONE_FMA_SHARE**config.decodes_in_one_fma
