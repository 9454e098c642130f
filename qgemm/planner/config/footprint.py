"""What an epilogue program costs a thread: registers and issue slots, counted from its IR."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from qgemm.frontend.ir.ops import OPS
from qgemm.frontend.ir.program import KEPT, RESHAPES, Columns, Program
from qgemm.frontend.ir.reductions import REDUCTIONS
from qgemm.frontend.ir.sweeps import sweeps_within_tile

# Each kind of node's issue slots, and the registers that it holds all along a strip.
_COSTS = {name: (op.cycles, 0) for name, op in OPS.items()}
_COSTS |= dict.fromkeys(("accumulator", "constant", "group_index", *RESHAPES, *KEPT), (0, 0))
_COSTS |= {"scalar": (0, 1), "per_row": (0, 3), "per_column": (3, 2), "tile": (2, 2)}
_COSTS |= {"table": (10, 8), "row_index": (0, 2), "column_index": (1, 0), "cast": (2, 0)}
_COSTS["blocks"] = _COSTS["table"]
_STORE_CYCLES, _LIGHT_CYCLES = 2, 12
_QUANTIZING_CYCLES, _QUANTIZING_REGISTERS = 8, 8  # for each of its two results

SECOND_PRODUCT_COLUMNS = 64  # of b2, whose fragments a thread loads together
SECOND_PRODUCT_REGISTERS, SECOND_PRODUCT_CYCLES = 40, 3  # as in a `Footprint`, at a rank of 16


class Footprint(NamedTuple):
    registers: int  # beyond the accumulator and the kernel's own state
    cycles: float  # for each accumulator element of a thread
    operations: float  # that are traced and compiled for each

    @property
    def is_light(self) -> bool:
        """No longer than a gate."""
        return self.cycles <= _LIGHT_CYCLES


@lru_cache(maxsize=256)
def footprint(program: Program) -> Footprint:
    nodes = program.nodes
    last_use = {i: user for user, node in enumerate(nodes) for i in node.inputs}
    last_use |= {output.node: len(nodes) for output in program.outputs}
    # The accumulator, and any rearrangement of values, takes no registers of its own.
    temporary = [
        i for i, node in enumerate(nodes) if i and node.columns and node.op not in RESHAPES
    ]
    changes = [0] * (len(nodes) + 1)
    for i in temporary:
        changes[i] += 1
        changes[max(last_use.get(i, 0), i)] -= 1
    peak = max(accumulate(changes))
    held = sum(_COSTS[node.op][1] for node in nodes)
    registers = 4 * peak + held + 4 * len(program.outputs)

    cycles = sum(2.0**node.columns.exponent * _COSTS[node.op][0] for node in nodes if node.columns)
    for output in program.outputs:
        if output.quantized:
            cycles += 2.0**output.columns.exponent * _QUANTIZING_CYCLES
            registers += _QUANTIZING_REGISTERS
        each = REDUCTIONS[output.reduction].cycles if output.reduction else _STORE_CYCLES
        cycles += 2.0**output.columns.exponent * each * (3 if output.axis == 0 else 1)
    operations = sum(2.0 ** (nodes[i].columns or Columns()).exponent for i in temporary)
    for made, read in sweeps_within_tile(program):  # each computes again what it reduces
        costs = [(i, _COSTS[nodes[i].op][0]) for i in read]
        costs += [(nodes[i].inputs[0], REDUCTIONS[nodes[i].reduction].cycles) for i in made]
        for index, each in costs:
            if columns := nodes[index].columns:
                cycles += 2.0**columns.exponent * each
                operations += 2.0**columns.exponent
    return Footprint(registers, cycles, operations)
